package progress_test

import (
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/internal/layout"
	"github.com/commsvc/commsvc/shm"
	"github.com/commsvc/commsvc/tests/fakeranks"
)

// exhaust polls, lets the clocks run out, and checks that nothing went wrong but what the ranks are told.
func exhaust(t *testing.T, n *fakeranks.Node) {
	for poll := 0; poll < 8 && !n.Failed(); poll++ {
		n.Age(time.Duration(poll/5) * 40 * time.Minute)
		for _, r := range n.Ranks {
			r.Mailbox.CopyRequest.Served.Store(r.Mailbox.CopyRequest.Asked.Load())
		}
	}
	n.Fail(fault.New(fault.Aborted, "the test is over"))
	n.RequireSound(t)
	for _, r := range n.Ranks {
		require.Zero(t, r.Session.EagerBytes())
	}
}

// overwrite copies the start of data over a value, and returns the rest.
func overwrite[T any](value *T, data []byte) []byte {
	from := make([]byte, shm.SizeOf[T]())
	rest := data[copy(from, data):]
	*value = shm.Elements[T](from)[0]
	return rest
}

func bytesOf[T any](values ...T) []byte {
	data := make([]byte, len(values)*shm.SizeOf[T]())
	copy(shm.Elements[T](data), values)
	return data
}

// The first argument has descriptions, which go to the two ranks in turn; the second, a byte for each entry
// of their rings; and the third, the start of their arenas.
func FuzzDescriptions(f *testing.F) {
	direct, staged := layout.Place{Route: layout.Direct, Region: 1, Offset: 64}, layout.Place{Route: layout.Staged, Offset: 4096}
	table := bytesOf(collectives.Span{Bytes: 8}, collectives.Span{Offset: 8, Bytes: 8})
	for kind := collectives.Barrier; kind <= collectives.ReduceScatterv; kind++ {
		d := layout.Description{Sequence: 1, Call: collectives.Call{Kind: kind, Count: 2, Type: collectives.Float32, Op: collectives.Sum}}
		other := d
		d.Places, other.Places = [2]layout.Place{direct, staged}, [2]layout.Place{{Route: layout.Bounced}, direct}
		f.Add(bytesOf(d, other), []byte{0, 1}, table)
	}
	message := func(verb collectives.Verb, peer int32) layout.Description {
		return layout.Description{Sequence: 1, Message: collectives.Message{Verb: verb, Peer: peer, Type: collectives.Byte, Bytes: 16}, Places: [2]layout.Place{direct, direct}}
	}
	const record, drop, cancel = layout.Record >> 24, layout.Drop >> 24, layout.Cancel >> 24
	send, receive := message(collectives.Sends, 1), message(collectives.Receives, 0)
	f.Add(bytesOf(send, receive), []byte{0, 1}, table)
	f.Add(bytesOf(send, receive), []byte{0, cancel}, table)
	f.Add(bytesOf(message(collectives.Receives, 1), receive), []byte{0, 1}, table)
	send.Layout.Run, send.Layout.Dims[0], send.Pairing, receive.Pairing = 4, collectives.Dim{Count: 4, Stride: 8}, 1, 1
	f.Add(bytesOf(send, receive), []byte{record, record | 1, drop}, table)
	for _, verb := range []collectives.Verb{collectives.Puts, collectives.Gets, collectives.Accumulates, collectives.AwaitsSignal} {
		access := message(verb, 0)
		access.Sequence = 2
		f.Add(bytesOf(message(collectives.Exposes, 0), message(collectives.Exposes, 1), access, access), []byte{record, record | 1, 2, 3, drop}, table)
	}

	f.Fuzz(func(t *testing.T, descriptions, entries, arena []byte) {
		n := fakeranks.NewNode(t, 2, nil)
		for i := 0; i < 64 && len(descriptions) > 0; i++ {
			slot := n.Ranks[i%2].Mailbox.Slot(uint32(i / 2))
			descriptions = overwrite(&slot.Description, descriptions)
			slot.Ready.Store(layout.All)
			slot.Awaited.Store(true)
			slot.Enqueued.Store(uint32(len(entries) % 4))
			slot.Follows.Store(uint32(len(descriptions) % 5))
		}
		for _, entry := range entries {
			n.Ranks[entry&1].Mailbox.Posted.Push(uint32(entry)<<24&layout.Marks | uint32(entry&0x3f>>1))
		}
		for _, r := range n.Ranks {
			first, err := r.Mailbox.Arena(0, layout.ArenaTier(0).Bytes)
			require.NoError(t, err)
			copy(first, arena)
		}
		exhaust(t, n)
	})
}

// ringState is all that rank 0 can write in its eager ring to rank 1, with a few envelopes.
type ringState struct {
	Head, Written, Senders uint64
	Envelopes              [4]struct {
		State layout.EnvelopeState
		layout.MessageHeader
	}
}

// Rank 1 receives at the sidecar, which therefore takes the messages in rank 0's ring.
func FuzzEagerRings(f *testing.F) {
	for _, length := range []uint64{0, 24, 3000, collectives.EagerBytes, 1 << 63} {
		state := ringState{Head: layout.RingEnvelopes - 1, Written: 1 << 20, Senders: 1}
		for i, kind := range []layout.EnvelopeState{layout.Whole, layout.Streaming, layout.Proposed, layout.Whole} {
			state.Envelopes[i].State = kind
			state.Envelopes[i].MessageHeader = layout.MessageHeader{Start: layout.RingBytes - 8, Bytes: length, Tag: int32(i), Type: collectives.Byte}
		}
		f.Add(bytesOf(state), uint16(4096))
	}
	f.Fuzz(func(t *testing.T, data []byte, room uint16) {
		var state ringState
		overwrite(&state, data)
		n := fakeranks.NewNode(t, 2, nil)
		ring, receiver := n.Segment.Host.Ring(0, 1), n.Ranks[1]
		for i := range uint64(layout.RingEnvelopes) {
			ring.Release(state.Head - 1 - i)
		}
		ring.Written.Store(state.Written)
		for i, envelope := range slices.All(state.Envelopes[:]) {
			position := state.Head + uint64(i)
			ring.Envelopes[position%layout.RingEnvelopes].MessageHeader = envelope.MessageHeader
			ring.Stamp(position, envelope.State)

			slot := receiver.Mailbox.Slot(uint32(i))
			slot.Description = layout.Description{
				Sequence: uint64(i + 1), Places: [2]layout.Place{1: {Route: layout.Direct, Region: 1}},
				Message: collectives.Message{Verb: collectives.Receives, Tag: collectives.AnyTag, Type: collectives.Byte, Bytes: uint64(room)},
			}
			slot.Ready.Store(layout.All)
			receiver.Mailbox.Posted.Push(uint32(i))
		}
		n.Segment.Host.Ranks[1].Senders.Store(state.Senders)
		exhaust(t, n)
	})
}
