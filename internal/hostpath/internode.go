package hostpath

// A short all-reduce or a barrier whose ranks span nodes. Each rank shows its input, and the sidecar combines those of its node,
// exchanges the sum with the other nodes, and answers with one result for all. That is what it does for operations in slots, so
// each node chooses its path alone.
//
// A rank withdraws if a local peer has gone to the sidecar, or after the path's patience. All of the node's ranks then hand the
// collective over, and the sidecar goes on with it from where it was.
//
// Cost: that of the schedule between the nodes, and a cache line each way for each rank.

import (
	"math/bits"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/layout"
	"github.com/commsvc/commsvc/shm"
)

// SpansNodes reports whether the path takes a blocking call with dense buffers even if some ranks are on other nodes.
func SpansNodes(call *collectives.Call) bool {
	return call.Kind == collectives.Barrier || call.Kind == collectives.Allreduce && call.Op != collectives.PremulSum && call.BlockBytes() <= collectives.EagerBytes
}

// Offer is the place where a rank shows such a call.
type Offer struct {
	Segment *layout.CommSegment
	Rank    int
}

func (o Offer) header() *layout.StepHeader { return o.Segment.Host.Header(o.Rank, 0) }

// Call returns what the rank has offered under a number, if anything. The sidecar must check it.
func (o Offer) Call(sequence uint64) (call collectives.Call, offered bool) {
	header := o.header()
	if header.State.Load() != sequence*layout.Phases+layout.Offered {
		return call, false
	}
	call = header.Shape.Call()
	call.Count = header.Length
	return call, true
}

// Input returns the address of the rank's input.
func (o Offer) Input(bytes uint64) uintptr {
	return o.Segment.Host.Chunk(o.Rank, 0, bytes <= layout.InlineBytes)
}

// Result returns the address of the result. The offer must be that of the node's first rank.
func (o Offer) Result(bytes uint64) uintptr {
	if bytes <= layout.InlineBytes {
		return shm.AddressOf(o.Segment.Answer.Inline[:])
	}
	return o.Segment.Host.Chunk(o.Rank, 1, false)
}

// offerToSidecar needs a shm.Guard.
func (s *collectiveState) offerToSidecar(c *collective, sequence uint64) {
	offer := Offer{s.path.segment, s.path.rank}
	header := offer.header()
	c.touchOutput(0, c.length)
	shm.Move(offer.Input(c.length), c.addrs[collectives.Send], c.length)
	header.Shape, header.Length = c.shape, c.call.Count
	shm.Publish(&header.State, sequence*layout.Phases+layout.Offered)
}

// takeAnswer reports whether the sidecar has answered the offer. Otherwise it has been withdrawn. It needs a shm.Guard.
func (s *collectiveState) takeAnswer(c *collective, sequence uint64) bool {
	p, answer := s.path, &s.path.segment.Answer
	p.owner.RingSidecar()
	over := func() bool { return answer.Decided(sequence) || p.stopped() || p.localPeerHasSubmitted(sequence) }
	_ = shm.Wait{Wakes: p.stepDoorbell, Pace: p.pace, KeepsProcessor: p.keepsCore, Limit: p.patience}.Until(over)
	if s.withdrawn = answer.Withdraw(sequence); s.withdrawn {
		p.stepDoorbell.Nudge()
		return false
	}
	shm.Move(c.addrs[collectives.Recv], Offer{p.segment, bits.TrailingZeros64(p.local)}.Result(c.length), c.length)
	return true
}

func (p *Path) localPeerHasSubmitted(sequence uint64) bool {
	for peers := p.local; peers != 0; peers &= peers - 1 {
		if p.peer(bits.TrailingZeros64(peers)).LastSubmitted.Load() >= sequence {
			return true
		}
	}
	return false
}

// handOverWithdrawn finishes a collective at the sidecar, which may have sent its input already. So no other thread's call may
// take its number. The caller holds p.collecting, which is free during the wait.
func (p *Path) handOverWithdrawn(c *collective) error {
	r := &Request{Collective: &Collective{Call: c.call, Buffers: [2]*collectives.Buffer{&c.resolved[0], &c.resolved[1]}}}
	p.collectives.withdrawn = false
	p.mu.Lock()
	p.numberCollectiveLocked(r)
	p.handOverLocked(r)
	p.mu.Unlock()
	p.collecting.Unlock()
	defer p.collecting.Lock()
	return p.owner.Await(r)
}
