package internode

import (
	"bytes"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/daemon/progress"
	"github.com/commsvc/commsvc/internal/hostpath"
	"github.com/commsvc/commsvc/internal/layout"
	"github.com/commsvc/commsvc/tests/fakeranks"
)

// ringPair plays rank 0, which writes its ring on node 0, and rank 1, which reads the ring from rank 0 on node 1. A message
// with tag k has bytes of the value k.
type ringPair struct {
	*cluster
	t       *testing.T
	out     hostpath.Feed
	in      hostpath.Drain
	inbound *layout.EagerRing
}

func newRingPair(t *testing.T) *ringPair {
	c := newCluster(t, 0, 1)
	here, there := &c.nodes[0].Segment.Host, &c.nodes[1].Segment.Host
	here.Ranks[1].Senders.Or(1)
	return &ringPair{c, t, hostpath.NewFeed(here, 0, 1), hostpath.NewDrain(there, 0, 1), there.Ring(0, 1)}
}

func (p *ringPair) write(tag, length int) {
	m := hostpath.Drained{Message: message(sends, 1, uint64(length)).Message, Data: bytes.Repeat([]byte{byte(tag)}, length)}
	m.Message.Tag = int32(tag)
	require.True(p.t, p.out.Put(&m))
	p.nodes[0].Segment.Doorbell.Ring()
}

// post has rank 0 give a send to the sidecar, whose stream has not reached it.
func (p *ringPair) post(verb collectives.Verb, tag int) *layout.Slot {
	send := message(verb, 1, 8)
	send.Message.Tag = int32(tag)
	fill(p.ranks[0], byte(tag))
	p.nodes[0].Segment.Host.Ring(0, 1).Diverted.Add(1)
	return p.ranks[0].Post(send)
}

func (p *ringPair) requireInRing(tag, length int) {
	require.False(p.t, p.inbound.Backlogged())
	m, ok := p.in.Next()
	require.True(p.t, ok)
	p.in.Matched()
	require.EqualValues(p.t, tag, m.Message.Tag)
	require.Equal(p.t, bytes.Repeat([]byte{byte(tag)}, length), m.Data)
}

func (p *ringPair) callAtSidecar(verb collectives.Verb, source int32, room uint64) *layout.Slot {
	receive := message(verb, source, room)
	receive.Message.Tag = collectives.AnyTag
	return p.ranks[1].Call(receive)
}

func (p *ringPair) requireAtSidecar(tag, length int) {
	receive := p.callAtSidecar(receives, 0, collectives.EagerBytes)
	p.settle()
	require.True(p.t, isDone(receive), p.ranks[1].Failure())
	require.EqualValues(p.t, tag, receive.Outcome.Found.Tag)
	require.Equal(p.t, bytes.Repeat([]byte{byte(tag)}, length), p.ranks[1].Memory[:receive.Outcome.Found.Bytes])
}

func TestShortMessagesGoFromRingToRingAndShareANetworkMessage(t *testing.T) {
	p, lengths := newRingPair(t), []int{0, 24, 25, 9000, mostDrafted}
	for tag, length := range lengths {
		p.write(tag, length)
	}
	p.settle()
	assert.Equal(t, 1, p.controlMessages+p.dataMessages)
	for tag, length := range lengths {
		p.requireInRing(tag, length)
	}
	require.Positive(t, p.ranks[0].Session.EagerBytes())
	require.Nil(t, p.nets[1].Check())
	p.settle()
	assert.Zero(t, p.ranks[0].Session.EagerBytes())
}

func TestRingKeepsItsOrderWithPostedSends(t *testing.T) {
	p := newRingPair(t)
	p.write(1, 100)
	send := p.post(sends, 2)
	p.write(3, 100)
	p.settle()
	require.True(t, p.inbound.Backlogged(), "the receiver must not take the third before the second")
	send.Ready.Store(layout.All)
	p.requireAtSidecar(1, 100)
	p.requireAtSidecar(2, 8)
	p.requireAtSidecar(3, 100)
	p.write(4, 100)
	p.settle()
	p.requireInRing(4, 100)
}

// The sidecar sees the doorbell before the posting, and so first finds a message that must wait for that.
func TestMessageBehindAPostedSendNeedsNoOtherRing(t *testing.T) {
	p := newRingPair(t)
	p.nodes[0].Segment.Host.Ring(0, 1).Diverted.Add(1)
	p.write(2, 100)
	p.settle()
	require.Zero(t, p.controlMessages)
	p.ranks[0].Call(message(sends, 1, 0))
	p.requireAtSidecar(0, 0)
	p.requireAtSidecar(2, 100)
}

func TestCallsAtTheSidecarFindMessagesThatCameBeforeOrAfterThem(t *testing.T) {
	for _, verb := range []collectives.Verb{receives, collectives.Probes, collectives.Peeks} {
		for _, source := range []int32{0, collectives.AnySource} {
			for _, messageIsFirst := range []bool{true, verb == collectives.Peeks} {
				p := newRingPair(t)
				if messageIsFirst {
					p.write(7, 0)
					p.settle()
				}
				call := p.callAtSidecar(verb, source, 0)
				if p.settle(); !messageIsFirst {
					p.write(7, 0)
					p.settle()
				}
				require.True(t, isDone(call), "%v from %d", verb, source)
				require.EqualValues(t, 7, call.Outcome.Found.Tag)
			}
		}
	}
}

func TestMessagesBeyondAFullRingKeepTheirSendersRoom(t *testing.T) {
	const length, fit, all = collectives.EagerBytes, layout.RingBytes / collectives.EagerBytes, 20
	p := newRingPair(t)
	for tag := range all {
		p.write(tag, length)
		p.settle()
	}
	require.Nil(t, p.nets[1].Check())
	p.settle()
	assert.GreaterOrEqual(t, p.ranks[0].Session.EagerBytes(), int64((all-fit)*length))
	for tag := range all {
		p.requireAtSidecar(tag, length)
	}
	require.Nil(t, p.nets[1].Check())
	p.settle()
	assert.Zero(t, p.ranks[0].Session.EagerBytes())
	p.write(all, length)
	p.settle()
	p.requireInRing(all, length)
}

func TestCancelledSendLeavesNoBacklog(t *testing.T) {
	p := newRingPair(t)
	send := p.post(collectives.SendsSynchronously, 1)
	send.Ready.Store(layout.All)
	p.settle()
	require.True(t, p.inbound.Backlogged())
	p.ranks[0].Mailbox.Posted.Push(layout.Cancel)
	p.settle()
	require.True(t, send.Outcome.Cancelled)
	p.write(2, 8)
	p.settle()
	p.requireInRing(2, 8)
}

func TestRingIsForwardedBeforeItsSenderLeaves(t *testing.T) {
	p := newRingPair(t)
	p.write(1, 100)
	p.nodes[0].Depart(progress.Departure{Member: p.ranks[0].Member})
	p.settle()
	assert.True(t, p.nodes[1].Segment.Host.Ranks[0].Left.Load())
	p.requireInRing(1, 100)
}

func TestRankCannotMakeTheSidecarKeepMoreThanItsRingHad(t *testing.T) {
	p := newRingPair(t)
	for tag := range layout.RingEnvelopes {
		p.write(tag, 0)
	}
	p.settle()
	for i := range p.inbound.Envelopes {
		p.inbound.Envelopes[i].Bytes = collectives.EagerBytes
	}
	p.callAtSidecar(receives, 0, 8)
	fakeranks.Settle(p.nodes[1])
	assert.Contains(t, p.ranks[1].Failure(), "a message in its ring has changed")
}
