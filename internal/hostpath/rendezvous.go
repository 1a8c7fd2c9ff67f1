package hostpath

// Rendezvous protocol, for long and synchronous sends: the sender proposes the message with an envelope alone, and the data
// moves once a receive has accepted it. The receiver then either reads the sender's buffer itself (single_copy.go), or
// requests the data through the ring's pipeline, where it copies one chunk out while the sender copies the next in.
//
// Cost of the pipeline: one round trip, and two copies that overlap if each rank has a core and nothing else to do.

import (
	"github.com/commsvc/commsvc/internal/layout"
)

const pipelineChunk = 32 << 10

func (p *Path) proposeLocked(r *Request) outcome {
	out, receiver := &p.outbound[r.Peer], p.peer(int(r.Peer))
	if receiver.Draining.Load() {
		return declined // the sidecar would only send the proposal back
	}
	if result := p.reserveLocked(r.Peer, 0); result != queued {
		return result
	}
	p.numberLocked(&r.End)
	rendezvous := layout.Rendezvous{Sequence: uint32(r.Sequence), Addr: uint64(r.Addr)}
	if p.stages(&r.End) {
		rendezvous.Addr = 0
	} else if place, shared := p.shareIfLong(&r.End); shared {
		rendezvous.Shared = place
	} else if r.Blocks && p.hasOwnCore() && p.idle() {
		rendezvous.Addr = 0 // the sender has nothing to do but its half of the pipeline
	}
	out.ring.Envelopes[out.tail%layout.RingEnvelopes].SetRendezvous(rendezvous)
	r.position = out.tail
	out.publish(&r.End, layout.Proposed)
	p.enqueueLocked(&p.outgoing, r)
	p.notify(receiver)
	return queued
}

// advanceOutgoingLocked acts on the receivers' answers to the rank's proposals.
func (p *Path) advanceOutgoingLocked() (progress bool) {
	for r := range p.outgoing.all {
		ring := p.outbound[r.Peer].ring
		switch envelope, state := ring.At(r.position); {
		case state == layout.Diverted, state == layout.Proposed && p.peer(int(r.Peer)).Left.Load():
			p.handOverSendsLocked(r.Peer)
			return true // which has changed the queue
		case state == layout.Accepted && r.State() == Posted:
			r.setState(Claimed)
		case state == layout.Pulled:
			r.method, r.moved, progress = mappedRead, r.Bytes, true
			p.finishLocked(r, Done)
		case state == layout.Requested:
			if r.method != pipelined {
				r.method, r.start = pipelined, envelope.Rendezvous().Addr
				r.setState(Claimed)
			}
			progress = p.produceLocked(r, ring) || progress
		}
	}
	return progress
}

// produceLocked writes a requested message into the pipeline, if its turn has come and as far as there is room.
func (p *Path) produceLocked(r *Request, ring *layout.EagerRing) (progress bool) {
	for at := r.start + r.moved; at == ring.Produced.Load(); at = r.start + r.moved {
		bytes := min(r.Bytes-r.moved, pipelineChunk)
		if at+wholeLines(bytes)-ring.Consumed.Load() > layout.PipelineBytes {
			break
		}
		r.copyIn(r.moved, bytes, ring.Pipeline[:], at)
		ring.Produced.Store(at + wholeLines(bytes))
		p.peer(int(r.Peer)).Doorbell.Nudge()
		if r.moved, progress = r.moved+bytes, true; r.moved == r.Bytes {
			p.finishLocked(r, Done)
			break
		}
	}
	return progress
}

// acceptLocked matches a proposal with a receive, and reports whether it still was one.
func (p *Path) acceptLocked(r *Request, in *inbound) bool {
	if !in.ring.Decide(r.position, layout.Proposed, layout.Accepted) {
		return false
	}
	in.ring.Release(r.position)
	p.claimLocked(r)
	return true
}

// advanceIncomingLocked moves what it can of the claimed receives. It does at most one single copy for each source, so
// that the method for the next message is chosen as late as possible.
func (p *Path) advanceIncomingLocked() (progress bool) {
	var busy uint64 // sources
	for r := range p.incoming.all {
		source := int(r.Found.Peer)
		in := &p.inbound[source]
		if r.method == undecided && busy>>source&1 == 0 {
			p.chooseMethodLocked(r, in)
			progress = true
		}
		switch r.method {
		case eager:
			progress = p.readEagerLocked(r, in.ring.Written.Load()) || progress
		case pipelined:
			progress = p.consumeLocked(r, in.ring) || progress
		case mappedRead, crossMemRead:
			if busy>>source&1 == 0 || r.moved == r.Found.Bytes {
				progress, busy = p.pullLocked(r, in) || progress, busy|1<<source
			}
		}
	}
	return progress
}

// requestLocked asks for an accepted message through the pipeline, behind those that have been asked for already.
func (p *Path) requestLocked(r *Request, in *inbound) {
	r.method, r.start, r.moved = pipelined, in.requested, 0
	in.requested += wholeLines(r.Found.Bytes)
	in.ring.Envelopes[r.position%layout.RingEnvelopes].SetRendezvous(layout.Rendezvous{Addr: r.start})
	in.ring.Decide(r.position, layout.Accepted, layout.Requested)
	p.peer(int(r.Found.Peer)).Doorbell.Nudge()
}

// consumeLocked reads what the pipeline has of a message, if its turn has come. It stops after one pipeline's worth, so
// that the rank's own sends get their turn.
func (p *Path) consumeLocked(r *Request, ring *layout.EagerRing) (progress bool) {
	for at, end := r.start+r.moved, ring.Produced.Load(); at < end && at == ring.Consumed.Load(); at = r.start + r.moved {
		bytes := min(r.Found.Bytes-r.moved, pipelineChunk)
		r.copyOut(r.moved, bytes, ring.Pipeline[:], at)
		ring.Consumed.Store(at + wholeLines(bytes))
		p.peer(int(r.Found.Peer)).Doorbell.Nudge()
		if r.moved, progress = r.moved+bytes, true; r.moved == r.Found.Bytes {
			p.finishLocked(r, Done)
			break
		}
	}
	return progress
}
