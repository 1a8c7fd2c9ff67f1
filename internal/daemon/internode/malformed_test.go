package internode

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/encoding/prototext"
	"google.golang.org/protobuf/proto"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/fabric"
	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/internal/layout"
	"github.com/commsvc/commsvc/internal/wire"
	"github.com/commsvc/commsvc/tests/fakeranks"
)

// newTarget has ranks 0 and 1 on node 0, the first with a window of its region, and rank 2 on node 1.
func newTarget(t *testing.T) *cluster {
	c := newCluster(t, 0, 0, 1)
	exposure := &c.ranks[0].Mailbox.Slot(0).Description
	*exposure = message(collectives.Exposes, 0, fakeranks.RegionBytes)
	exposure.Sequence, exposure.Access.Window = 1, 1
	c.ranks[0].Mailbox.Posted.Push(layout.Record)
	c.settle()
	require.False(t, c.nodes[0].Failed())
	return c
}

const aPut = "origin: 2 verb: 6 type: 18 signal: -1 window: 1 "

func note(text string) []byte {
	var note wire.Note
	if err := prototext.Unmarshal([]byte(text), &note); err != nil {
		panic(err)
	}
	payload, _ := proto.Marshal(&note)
	return packet(nil, wire.Packet{Kind: wire.PacketNote}, string(payload))
}

func packet(after []byte, p wire.Packet, payload string) []byte {
	return append(wire.AppendPacket(after, p, len(payload)), payload...)
}

func envelope(source, dest int32, verb collectives.Verb, bytes uint64) []byte {
	return packet(nil, wire.Packet{Kind: wire.PacketEnvelope, Sent: message(verb, source, bytes).Message, Rank: dest}, "")
}

func whole(source int32, verb collectives.Verb, bytes uint64, data string) []byte {
	return packet(nil, wire.Packet{Kind: wire.PacketWholeMessage, Sent: message(verb, source, bytes).Message}, data)
}

// wrongMessages has control messages, and what a sidecar must say of each.
var wrongMessages = []struct {
	data      []byte
	complaint string
}{
	{envelope(0, 0, sends, 0), "rank 0 is not on node 1"},
	{envelope(2, 2, sends, 0), "rank 2 is not on node 0"},
	{envelope(2, 0, receives, 0), "no send"},
	{envelope(2, 0, sends, 1<<64-1), "larger than any buffer"},
	{envelope(2, 0, sends, 0)[:20], "a packet is cut short"},
	{packet(envelope(2, 0, sends, 4), wire.Packet{Kind: wire.PacketEagerData}, "12345"), "wrong length"},
	{packet(nil, wire.Packet{Kind: wire.PacketEagerData}, "12345")[:58], "a payload is cut short"},
	{whole(2, sends, 4, "12345"), "wrong length"},
	{whole(2, collectives.SendsSynchronously, 1, "1"), "wrong length"},
	{whole(1, sends, 1, "1"), "rank 1 is not on node 1"},
	{packet(nil, wire.Packet{Kind: wire.PacketCredit, ID: 1}, ""), "room that was not taken"},
	{packet(nil, wire.Packet{Kind: 99}, ""), "no packet of kind 99"},
	{packet(nil, wire.Packet{Kind: wire.PacketNote}, "\xff"), "malformed"},
	{note("access { " + aPut + "bytes: 262145 }"), "out of bounds"},
	{note("access { " + aPut + "bytes: 2 offset: 18446744073709551615 }"), "out of bounds"},
	{note("access { origin: 2 verb: 6 type: 18 signal: 4 window: 1 }"), "signal 4"},
	{note("access { origin: 2 verb: 7 type: 13 signal: -1 window: 1 op: 9 }"), "not an operator"},
	{note("access { origin: 2 verb: 10 type: 18 window: 1 }"), "no access"},
	{note("lengths { sequence: 1 }"), "no varying collective"},
	{note("left { rank: 3 }"), "no rank 3"},
	{note("lost_node: -1"), "no node -1"},
	{note("status_reply { ranks { rank: 1 } }"), "rank 1 is not on node 1"},
	{note("shrink_vote { called: 2 out: 3 }"), "out of range"},
	{note("shrink_decision { survivors: 1 survivors: 1 }"), "out of order"},
	{note("failure {}"), ""},
}

func TestWrongMessagesFailTheCommunicator(t *testing.T) {
	for _, wrong := range wrongMessages {
		t.Run(wrong.complaint, func(t *testing.T) {
			c := newTarget(t)
			c.nets[0].read(1, wrong.data)
			require.True(t, c.nodes[0].Failed())
			assert.Contains(t, c.ranks[0].Failure(), wrong.complaint)
		})
	}
}

func TestDataOfTheWrongLengthIsRefused(t *testing.T) {
	c := newTarget(t)
	c.nets[0].read(1, note("access { id: 5 "+aPut+"bytes: 8 }"))
	c.nets[0].transfers.take(1, &fabric.DataMessage{Label: wire.Label{Flow: flowOf(1, 5)}, Bytes: 9})
	c.settle()
	assert.Contains(t, c.ranks[0].Failure(), "no place for 9 bytes")
}

// Nothing that another sidecar says may make this sidecar panic, or write beyond a window.
func FuzzControlMessages(f *testing.F) {
	for _, wrong := range wrongMessages {
		f.Add(wrong.data)
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		c := newTarget(t)
		c.nets[0].read(1, data)
		fakeranks.Settle(c.nodes[0])
		c.nodes[0].Fail(fault.New(fault.Aborted, "the test is over"))
		c.nodes[0].RequireSound(t)
	})
}
