package sidecar

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/internal/layout"
	"github.com/commsvc/commsvc/internal/wire"
	"github.com/commsvc/commsvc/shm"
	"github.com/commsvc/commsvc/tests/harness"
)

func newSegment(t *testing.T, size int) *shm.Segment {
	segment, err := shm.Create("test", size)
	require.NoError(t, err)
	t.Cleanup(segment.Close)
	return segment
}

func newMailbox(t testing.TB) *layout.Mailbox {
	mailbox, err := layout.MapMailbox(new(shm.Store).Take(layout.MailboxBytes()))
	require.NoError(t, err)
	t.Cleanup(mailbox.Close)
	return mailbox
}

func joinRequest(name string, rank, size int32) *wire.Request {
	return &wire.Request{Body: &wire.Request_Join{Join: &wire.Join{Member: 1, Name: []byte(name), Rank: rank, Size: size}}}
}

func assertRefused(t *testing.T, reply *wire.Reply, code fault.Code, phrase string) {
	t.Helper()
	assert.EqualValues(t, code, reply.GetFailure().GetCode())
	assert.Contains(t, reply.GetFailure().GetText(), phrase)
}

// A faulty client fails its own communicator, and the sidecar goes on.
func TestFaultyDescriptions(t *testing.T) {
	s := harness.NewSandbox(t)
	s.Serve()
	staged := layout.Place{Route: layout.Staged}
	message := func(d *layout.Description) *collectives.Message {
		d.Call, d.Message = collectives.Call{}, collectives.Message{Verb: collectives.Sends, Type: collectives.Byte, Bytes: 8}
		return &d.Message
	}
	for phrase, spoil := range map[string]func(*layout.Description, *uint32){
		"slot 500000":              func(_ *layout.Description, slot *uint32) { *slot = 500000 },
		"slot 64":                  func(_ *layout.Description, slot *uint32) { *slot = 64 },
		"40 bytes at offset 32760": func(d *layout.Description, _ *uint32) { d.Places[1].Offset = layout.ArenaTier(0).End() - 8 },
		"slot 0 is not free":       func(d *layout.Description, _ *uint32) { d.Next = 1 },
		"it is numbered 0":         func(d *layout.Description, _ *uint32) { d.Sequence = 0 },
		"collective 99":            func(d *layout.Description, _ *uint32) { d.Call.Kind = 99 },
		"-1 is not a datatype":     func(d *layout.Description, _ *uint32) { d.Call.Type = -1 },
		"root 3":                   func(d *layout.Description, _ *uint32) { d.Call.Kind, d.Call.Root = collectives.Reduce, 3 },
		"larger than any buffer":   func(d *layout.Description, _ *uint32) { d.Call.Count = 1 << 62 },
		"but route 0":              func(d *layout.Description, _ *uint32) { d.Places[0] = layout.Place{} },
		"but route 1":              func(d *layout.Description, _ *uint32) { d.Places[1].Route = layout.Omitted },
		"has freed or remapped":    func(d *layout.Description, _ *uint32) { d.Places[1] = layout.Place{Route: layout.Direct, Region: 2} },
		"do not fit the arena":     func(d *layout.Description, _ *uint32) { d.Places[1].Offset = layout.ArenaBytes - 39 },
		"at offset 184467":         func(d *layout.Description, _ *uint32) { d.Places[1].Offset = 1<<64 - 8 },
		"1073741824 bytes":         func(d *layout.Description, _ *uint32) { d.Call.Count = 1 << 28 },
		"table of blocks": func(d *layout.Description, _ *uint32) {
			d.Call.Kind, d.Places[1].Table = collectives.Gatherv, layout.ArenaBytes-8
		},
		"a block has 3 bytes":   func(d *layout.Description, _ *uint32) { d.Call.Kind = collectives.Gatherv },
		"verb 99":               func(d *layout.Description, _ *uint32) { message(d).Verb = 99 },
		"dest -2":               func(d *layout.Description, _ *uint32) { message(d).Peer = collectives.ProcNull },
		"tag -1":                func(d *layout.Description, _ *uint32) { message(d).Tag = collectives.AnyTag },
		"a probe has no buffer": func(d *layout.Description, _ *uint32) { message(d).Verb = collectives.Probes },
		"layout does not hold": func(d *layout.Description, _ *uint32) {
			message(d)
			d.Places[0].Route, d.Layout.Run, d.Layout.Dims[0] = layout.Direct, 4, collectives.Dim{Count: 2, Stride: 1 << 63}
		},
		"there is no slot 500000": func(_ *layout.Description, slot *uint32) { *slot = layout.Record | 500000 },
		"recorded in one respect": func(d *layout.Description, _ *uint32) {
			m := message(d)
			m.Verb, m.Bytes, d.Pairing = collectives.Probes, 0, 1
		},
		"signal 4": func(d *layout.Description, _ *uint32) {
			m := message(d)
			m.Verb, m.Tag = collectives.Puts, collectives.Signals
		},
		"a window has no stream": func(d *layout.Description, slot *uint32) { message(d).Verb, *slot = collectives.Exposes, layout.Record },
	} {
		p := s.Connect()
		// Posted before the join, so that no doorbell is needed.
		mailbox, slot := newMailbox(t), uint32(0)
		table, err := mailbox.Table(0, 1)
		require.NoError(t, err)
		table[0].Bytes = 3
		mailbox.Slot(0).Description = layout.Description{Sequence: 1, Call: harness.SumOf(10), Places: [2]layout.Place{staged, staged}}
		spoil(&mailbox.Slot(0).Description, &slot)
		mailbox.Posted.Push(slot)
		require.NotNil(t, p.Ask(joinRequest("faulty", 0, 1), mailbox.Extent.FD()).GetJoined())
		assertRefused(t, p.Next(), fault.Arg, phrase)
		p.Close()
	}
	harness.Eventually(t, "the sidecar has no communicator left", func() bool { return s.Status().GetCommunicators() == 0 })
}

func TestFaultyRequests(t *testing.T) {
	s := harness.NewSandbox(t)
	s.Serve()
	p := s.Connect()
	defer p.Close()
	mailbox := newMailbox(t)
	unsealed, err := unix.MemfdCreate("unsealed", unix.MFD_CLOEXEC)
	require.NoError(t, err)
	defer wire.CloseFD(unsealed)
	require.NoError(t, unix.Ftruncate(unsealed, int64(layout.MailboxBytes())))

	assertRefused(t, p.Ask(joinRequest("x", 0, 1), wire.NoFD), fault.System, "not sealed")
	assertRefused(t, p.Ask(joinRequest("x", 0, 1), unsealed), fault.System, "not sealed")
	assertRefused(t, p.Ask(joinRequest("x", 0, 1), newSegment(t, 4096).FD()), fault.System, "has 4096 bytes")
	assertRefused(t, p.Ask(joinRequest("x", -1, 1), mailbox.Extent.FD()), fault.Arg, "malformed")
	assertRefused(t, p.Ask(joinRequest("x", 0, 1<<30), mailbox.Extent.FD()), fault.Arg, "malformed")
	assertRefused(t, p.Ask(&wire.Request{}, wire.NoFD), fault.Unsupported, "does not know")
	device := &wire.Request{Body: &wire.Request_Share{Share: &wire.Share{Region: 1}}}
	assertRefused(t, p.Ask(device, wire.NoFD), fault.Internal, "IPC handle")
	renew := &wire.Renew{Member: joinRequest("x", 0, 1).GetJoin().GetMember(), Title: make([]byte, wire.MaxName+1)}
	assertRefused(t, p.Ask(&wire.Request{Body: &wire.Request_Renew{Renew: renew}}, wire.NoFD), fault.Arg, "malformed renewal")
	assert.NotNil(t, p.Ask(joinRequest("x", 0, 1), mailbox.Extent.FD()).GetJoined())
	assertRefused(t, p.Ask(&wire.Request{Body: &wire.Request_Renew{Renew: renew}}, wire.NoFD), fault.Arg, "malformed timeout or name")
}

func TestOtherVersionIsToldWhatToUpgrade(t *testing.T) {
	s := harness.NewSandbox(t)
	s.Serve()
	for version, older := range map[uint32]string{wire.Version - 1: "library", wire.Version + 1: "sidecar"} {
		p := s.Dial()
		hello := &wire.Request{Body: &wire.Request_Hello{Hello: &wire.Hello{Version: version}}}
		assertRefused(t, p.Ask(hello, wire.NoFD), fault.Sidecar, "upgrade the "+older)
		p.Close()
	}
}

func TestRankThatGoesDuringAJoinFailsTheOthers(t *testing.T) {
	s := harness.NewSandbox(t)
	s.Serve()
	for code, end := range map[fault.Code]func(*harness.RawClient){
		fault.PeerLost: (*harness.RawClient).Close,
		fault.Aborted: func(p *harness.RawClient) {
			p.Ask(&wire.Request{Body: &wire.Request_Leave{Leave: &wire.Leave{Member: 1}}}, wire.NoFD)
			p.Close()
		},
	} {
		peers := []*harness.RawClient{s.Connect(), s.Connect()}
		for rank, p := range peers {
			request := joinRequest("three", int32(rank), 3)
			request.Id = 2
			require.NoError(t, p.Send(request, newMailbox(t).Extent.FD()))
			// Requests are handled in order, so the join has been once this is answered.
			p.Ask(&wire.Request{Body: &wire.Request_Ping{Ping: &wire.Ping{}}}, wire.NoFD)
		}
		end(peers[1])
		assertRefused(t, peers[0].Next(), code, "rank 1 (pid ")
		peers[0].Close()
	}
}
