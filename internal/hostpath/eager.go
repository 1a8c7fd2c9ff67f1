package hostpath

// Eager protocol, for sends of up to collectives.EagerBytes: the sender copies the message into the ring, and is done. The
// receiver copies it out once a receive matches. It can begin when the first stretch is there, so the two copies overlap.
//
// Cost: two copies, and no reply. A message that fits its envelope moves one cache line.

import (
	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/layout"
	"github.com/commsvc/commsvc/shm"
)

const (
	// The sender publishes its data in stretches of this length.
	eagerStretch = 8 << 10
	cacheLine    = 64
)

// outbound is what a sender knows of its ring to one peer.
type outbound struct {
	ring *layout.EagerRing
	// The next positions, of an envelope and in Data.
	tail, written uint64
	// The positions before which everything is known to be free.
	freeEnvelopes, freeBytes uint64
	announced                bool // in the peer's Senders
}

// reserveLocked finds out whether a send can have an envelope and so many bytes of Data. If so, the outcome is queued.
func (p *Path) reserveLocked(peer int32, bytes uint64) outcome {
	out, receiver := &p.outbound[peer], p.peer(int(peer))
	if receiver.Left.Load() || p.self.PoolFull.Load() {
		return declined
	}
	if !out.fits(bytes) {
		p.reclaimLocked(peer)
	}
	switch {
	case out.fits(bytes):
	// Nobody is making room: the receiver's next receive will take an earlier message from the sidecar.
	case out.ring.Backlogged() && !receiver.Draining.Load():
		return declined
	default:
		return full
	}
	if !out.announced {
		receiver.Senders.Or(1 << p.rank)
		out.announced = true
	}
	return queued
}

func (o *outbound) fits(bytes uint64) bool {
	return o.tail-o.freeEnvelopes < layout.RingEnvelopes && o.written+bytes-o.freeBytes <= layout.RingBytes
}

// reclaimLocked frees the oldest envelopes to a peer, as far as both ends have finished with them.
func (p *Path) reclaimLocked(peer int32) {
	out := &p.outbound[peer]
	end := out.tail
	for r := range p.outgoing.all {
		if r.Peer == peer {
			end = r.position
			break
		}
	}
	out.reclaim(end)
}

// reclaim frees the oldest envelopes before a position, as far as the receiver has finished with them.
func (o *outbound) reclaim(end uint64) {
	for o.freeEnvelopes < end && o.ring.Released(o.freeEnvelopes) {
		o.freeEnvelopes++
	}
	if o.freeBytes = o.written; o.freeEnvelopes < o.tail {
		o.freeBytes = o.ring.Envelopes[o.freeEnvelopes%layout.RingEnvelopes].Start
	}
}

// publish writes the header of the next envelope, and stamps it.
func (o *outbound) publish(e *End, state layout.EnvelopeState) {
	h := &o.ring.Envelopes[o.tail%layout.RingEnvelopes].MessageHeader
	h.Start, h.Bytes, h.After, h.Pairing, h.Tag, h.Type = o.written, e.Bytes, uint32(o.ring.Diverted.Load()), e.Pairing, e.Tag, e.Type
	o.ring.Stamp(o.tail, state)
	o.tail++
	// The receiver reads an envelope only when it awaits one, so the next two can mostly be had early.
	shm.PrefetchForWrite(o.ring.AddressAt(o.tail))
	shm.PrefetchForWrite(o.ring.AddressAt(o.tail + 1))
}

// notify follows a change to an envelope, which the receiver or the sidecar may be asleep waiting for.
func (p *Path) notify(receiver *layout.HostRank) {
	if receiver.Doorbell.Nudge(); receiver.Draining.Load() {
		p.owner.RingSidecar()
	}
}

func wholeLines(bytes uint64) uint64 { return (bytes + cacheLine - 1) &^ (cacheLine - 1) }

// roomFor returns how much of a ring's Data an eager message takes.
func roomFor(bytes uint64) uint64 {
	if bytes <= uint64(len(layout.Envelope{}.Inline)) {
		return 0
	}
	return wholeLines(bytes)
}

// put writes an eager message that fits. It needs a shm.Guard, and the caller must then add the message's room to `written`.
func (o *outbound) put(e *End, receiver *layout.HostRank) {
	switch data, inline := o.ring.Data[:], o.ring.Envelopes[o.tail%layout.RingEnvelopes].Inline[:]; {
	case e.Bytes <= uint64(len(inline)):
		e.read(0, e.Bytes, shm.AddressOf(inline))
		o.publish(e, layout.Whole)
	case e.Bytes <= eagerStretch:
		e.copyIn(0, e.Bytes, data, o.written)
		o.publish(e, layout.Whole)
	default:
		for moved := uint64(0); moved < e.Bytes; moved += eagerStretch {
			bytes := min(e.Bytes-moved, eagerStretch)
			e.copyIn(moved, bytes, data, o.written+moved)
			if o.ring.Written.Store(o.written + moved + bytes); moved == 0 {
				o.publish(e, layout.Streaming)
				receiver.Doorbell.Nudge()
			}
		}
	}
}

// prefetchNext takes the cache lines for another message like the last. That pays where the sender has the network's time to spare.
// Between two ranks of a node it can cost more than it saves.
func (o *outbound) prefetchNext(room uint64) {
	const mostPrefetched = 16 << 10
	if room > mostPrefetched || !o.fits(room) {
		return
	}
	for at := o.written; at < o.written+room; at += cacheLine {
		line, _ := layout.Stretch(o.ring.Data[:], at, cacheLine)
		shm.PrefetchForWrite(line)
	}
}

func (p *Path) sendEagerLocked(e *End) outcome {
	out, receiver, room := &p.outbound[e.Peer], p.peer(int(e.Peer)), roomFor(e.Bytes)
	if result := p.reserveLocked(e.Peer, room); result != queued {
		return result
	}
	position := out.tail
	err := shm.Guard(func() { out.put(e, receiver) })
	if err != nil && out.tail == position {
		return declined
	}
	out.written += room
	p.notify(receiver)
	if p.numberLocked(e); err != nil {
		p.owner.Fail(copyFailure(err))
		return torn
	}
	if p.countMessageLocked(e, e.Bytes, false); p.isRemote(e.Peer) {
		out.prefetchNext(room)
	}
	return sent
}

// ReceiveAtOnce does a blocking receive if the rank has no other, and its message is short and is the next from its source,
// now or after a brief spin. Otherwise it has no effect. It is Start and Wait without a Request.
func (p *Path) ReceiveAtOnce(e *End, found *collectives.Message) (done bool, _ error) {
	if e.Peer == collectives.AnySource {
		return false, nil
	}
	p.mu.Lock()
	var err error
	if e.Eligible = e.Eligible || p.admitsLocked(e); e.Eligible && p.Usable() && p.idle() && !p.ReceivesAtSidecar(e.Peer) {
		err = shm.Guard(func() { p.inbound[e.Peer].receiveNext(e, found, p.pace == shm.Roomy, &done) })
	}
	if done {
		p.numberLocked(e)
		p.countMessageLocked(e, found.Bytes, false)
	}
	if p.mu.Unlock(); err != nil {
		p.owner.Fail(copyFailure(err))
		return true, p.owner.Report(e.Label())
	}
	return done, nil
}

// receiveInOrderLocked finishes the oldest posted receives, as long as the next message from each one's source is for it.
// Unlike a search, it reads no envelope that no receive awaits, whose cache line the sender would then have to take back.
func (p *Path) receiveInOrderLocked() {
	err := shm.Guard(func() {
		spins := p.pace == shm.Roomy && p.incoming.length+p.outgoing.length == 0
		for r := p.posted.first; r != nil && r.Peer != collectives.AnySource; r, spins = p.posted.first, false {
			var claimed bool
			if p.inbound[r.Peer].receiveNext(&r.End, &r.Found, spins, &claimed); !claimed {
				return
			}
			r.moved = r.Found.Bytes
			p.unpostLocked(r)
			p.finishLocked(r, Done)
			p.activity++
		}
	})
	if err != nil {
		p.owner.Fail(copyFailure(err))
		p.failAllLocked()
	}
}

// receiveNext gives the rank's oldest receive the ring's oldest message, if that is Whole and plainly fits. It sets `claimed`
// before it writes the buffer, which may fault.
func (in *inbound) receiveNext(e *End, found *collectives.Message, spins bool, claimed *bool) {
	position := in.ring.SkipClaimed(in.head)
	if in.receives > 1 {
		shm.Prefetch(in.ring.AddressAt(position + 1)) // so that the two cache misses overlap
	}
	envelope, state := in.ring.At(position)
	for i := 0; state == layout.Unwritten && spins && i < shm.ShortSpin; i++ {
		shm.Relax()
		_, state = in.ring.At(position)
	}
	// As in read, Backlogged covers the envelopes that have been skipped. All that is read here is valid if the claim succeeds.
	if state != layout.Whole || in.ring.Backlogged() {
		return
	}
	found.Verb, found.Bytes, found.Type, found.Peer, found.Tag = collectives.Sends, envelope.Bytes, envelope.Type, e.Peer, envelope.Tag
	if envelope.Pairing != e.Pairing || !e.Selects(found.Tag) || found.Bytes > e.Bytes || !e.Takes(found) {
		return
	}
	if found.Bytes <= uint64(len(in.inline)) {
		in.inline = envelope.Inline
		if *claimed = in.ring.ClaimAndRelease(position); *claimed {
			e.write(0, found.Bytes, shm.AddressOf(in.inline[:]))
		}
	} else if *claimed = in.ring.Claim(position); *claimed {
		e.copyOut(0, found.Bytes, in.ring.Data[:], envelope.Start)
		in.ring.Release(position)
	}
	if *claimed {
		in.head = position + 1
		in.tail = max(in.tail, in.head)
	}
}

// takeEagerLocked claims an eager envelope for a receive, and reports whether it was the first to.
func (p *Path) takeEagerLocked(r *Request, in *inbound, envelope *layout.Envelope, state layout.EnvelopeState) bool {
	if r.Found.Bytes <= uint64(len(envelope.Inline)) {
		in.inline = envelope.Inline
		if !in.ring.ClaimAndRelease(r.position) {
			return false
		}
		r.write(0, r.Found.Bytes, shm.AddressOf(in.inline[:]))
		r.method, r.moved = eager, r.Found.Bytes
		p.unpostLocked(r)
		p.finishLocked(r, Done)
		return true
	}
	if !in.ring.Claim(r.position) {
		return false
	}
	r.method, r.start = eager, envelope.Start
	if p.claimLocked(r); state == layout.Whole {
		p.readEagerLocked(r, r.start+r.Found.Bytes)
	}
	return true
}

// readEagerLocked copies a claimed message as far as a position in Data, and reports whether there was anything new.
func (p *Path) readEagerLocked(r *Request, written uint64) (progress bool) {
	ring := p.inbound[r.Found.Peer].ring
	bytes := min(written-r.start, r.Found.Bytes) - r.moved
	r.copyOut(r.moved, bytes, ring.Data[:], r.start+r.moved)
	if r.moved += bytes; r.moved == r.Found.Bytes {
		ring.Release(r.position)
		p.finishLocked(r, Done)
	}
	return bytes > 0
}
