package hostpath

import (
	"slices"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/layout"
)

// Drain is the sidecar's end of one eager ring. It gives the sidecar the ring's messages in their order among the sends that
// the sender posts there. A rank can write anything into a ring, so no call takes long or goes out of bounds, and the
// sidecar must check each Drained message.
type Drain struct {
	ring             *layout.EagerRing
	sender, receiver *layout.HostRank
	source           int
	// head is the first envelope that may not have been taken.
	head uint64
	// admitted counts the sender's posted sends, as the ring's Diverted does.
	admitted uint32
	// blocked says that the envelope at head is Diverted, and that its send has yet to be posted.
	blocked bool
	// scratch is set if the receiver is on another node. It takes the Data of each message in turn.
	scratch *[]byte
}

// Drained is an eager message that the sidecar has taken. The ring is Backlogged until Matched is called for it.
type Drained struct {
	// Message has the sender as its Peer.
	Message collectives.Message
	Pairing uint32
	Data    []byte
}

// NewDrain returns the sidecar's end of the ring from one rank to another.
func NewDrain(area *layout.HostArea, from, to int) Drain {
	return Drain{ring: area.Ring(from, to), sender: &area.Ranks[from], receiver: &area.Ranks[to], source: from}
}

// ToRemote is for a ring whose receiver is on another node. The Data of a Drained is then in `scratch`, until the next is taken.
func (d *Drain) ToRemote(scratch *[]byte) { d.scratch = scratch }

// Next takes the next message, if it is eager and no posted send that is still to be admitted comes before it. If the next
// is a proposal, it asks the sender to post that.
func (d *Drain) Next() (_ Drained, ok bool) {
	d.blocked = false
	for range 2 * layout.RingEnvelopes {
		d.head = d.ring.SkipClaimed(d.head)
		envelope, state := d.ring.At(d.head)
		header := envelope.MessageHeader
		switch {
		case d.ring.Claimed(d.head):
		case state == layout.Unwritten, int32(header.After-d.admitted) > 0, d.incomplete(state, &header):
			return Drained{}, false
		case state == layout.Whole || state == layout.Streaming:
			if m, ok := d.take(d.head, envelope, &header); ok {
				return m, true
			}
		case state == layout.Proposed:
			if d.ring.Decide(d.head, layout.Proposed, layout.Diverted) {
				d.sender.Alert()
			}
		case state == layout.Diverted && !d.sender.Left.Load():
			d.blocked = true
			return Drained{}, false
		default:
			d.head++
		}
	}
	return Drained{}, false
}

// Each yields what Next gives, up to as many messages as the ring can hold.
func (d *Drain) Each(yield func(Drained) bool) {
	for range layout.RingEnvelopes + 1 {
		if m, ok := d.Next(); !ok || !yield(m) {
			return
		}
	}
}

// Blocked reports whether the last Next has stopped at a send that its sender is about to post.
func (d *Drain) Blocked() bool { return d.blocked }

func (d *Drain) incomplete(state layout.EnvelopeState, h *layout.MessageHeader) bool {
	return state == layout.Streaming && d.ring.Written.Load() < h.Start+h.Bytes
}

// take copies an eager message, and reports whether it was quicker than the receiver. Otherwise the sender may have been
// reusing the envelope.
func (d *Drain) take(position uint64, envelope *layout.Envelope, h *layout.MessageHeader) (_ Drained, ok bool) {
	data := d.roomFor(int(min(h.Bytes, collectives.EagerBytes)))
	if len(data) <= len(envelope.Inline) {
		copy(data, envelope.Inline[:])
	} else {
		copy(data[copy(data, d.ring.Data[h.Start%layout.RingBytes:]):], d.ring.Data[:])
	}
	m := Drained{collectives.Message{Verb: collectives.Sends, Bytes: h.Bytes, Type: h.Type, Peer: int32(d.source), Tag: h.Tag}, h.Pairing, data}
	// A remote receiver reads no count, and the sender would have to fetch its cache line again.
	if d.scratch != nil {
		return m, d.ring.ClaimAndRelease(position)
	}
	if d.ring.Drained.Add(1); !d.ring.ClaimAndRelease(position) {
		d.Matched()
		return Drained{}, false
	}
	d.receiver.Doorbell.Nudge()
	return m, true
}

func (d *Drain) roomFor(bytes int) []byte {
	if d.scratch == nil {
		return make([]byte, bytes)
	}
	*d.scratch = slices.Grow((*d.scratch)[:0], bytes)
	return (*d.scratch)[:bytes]
}

// Admit comes before the sidecar offers a send that has been posted with this sequence number. It yields the messages that
// come before that send. The loop must not stop early unless the communicator fails.
func (d *Drain) Admit(sequence uint64, yield func(Drained) bool) {
	d.Each(yield)
	if envelope, _ := d.ring.At(d.head); d.blocked && envelope.Rendezvous().Sequence == uint32(sequence) {
		d.ring.Release(d.head)
		d.blocked = false
	}
	d.admitted++
}

// AdmitRun is Admit for a run of a recorded send, which no call has counted. It yields the earlier runs that are in the ring.
func (d *Drain) AdmitRun(pairing uint32, yield func(Drained) bool) {
	d.ring.Drained.Add(1)
	if d.receiver.Senders.Load()>>d.source&1 == 0 {
		d.receiver.Senders.Or(1 << d.source)
	}
	d.receiver.Alert()
	d.head = d.ring.SkipClaimed(d.head)
	for i := range uint64(layout.RingEnvelopes) {
		envelope, state := d.ring.At(d.head + i)
		header := envelope.MessageHeader
		switch {
		case d.ring.Claimed(d.head + i):
		case state == layout.Unwritten:
			return
		case (state == layout.Whole || state == layout.Streaming) && header.Pairing == pairing && !d.incomplete(state, &header):
			if m, ok := d.take(d.head+i, envelope, &header); ok && !yield(m) {
				return
			}
		}
	}
}

// Backlogged reports whether the sidecar has an unmatched message of this ring, or is about to.
func (d *Drain) Backlogged() bool { return d.ring.Backlogged() }

// Matched notes that a message which was drained or admitted no longer awaits a receive.
func (d *Drain) Matched() { d.ring.Matched.Add(1) }

// ShowLeft sends whoever waits on the path for a rank that has left to the sidecar.
func ShowLeft(segment *layout.CommSegment, rank int) {
	segment.Host.Ranks[rank].Left.Store(true)
	segment.Answer.Close()
	segment.StepDoorbell.Nudge()
	for i := range segment.Host.Ranks {
		segment.Host.Ranks[i].Alert()
	}
}
