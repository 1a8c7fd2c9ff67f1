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

// runAcrossNodes is runBlocking for such a call. Once that has been offered it keeps its number, since its input may be on its way.
func (p *Path) runAcrossNodes(c *collective, sequence uint64) (done bool, _ error) {
	offer := Offer{p.segment, p.rank}
	header := offer.header()
	faulted := shm.Guard(func() {
		c.touchOutput(0, c.length)
		shm.Move(offer.Input(c.length), c.addrs[collectives.Send], c.length)
	})
	if faulted != nil {
		c.given = Given{} // the memory may have been freed, and its address given to a GPU
		return false, nil //nolint:nilerr // the call goes to the sidecar, which reports a bad buffer
	}
	p.sequences.Collectives.Store(sequence)
	p.mu.Lock()
	call := p.recordCollectiveLocked(&c.route, sequence, c.bytes)
	p.mu.Unlock()
	header.Shape, header.Length = c.shape, c.call.Count
	shm.Publish(&header.State, sequence*layout.Phases+layout.Offered)
	if p.owner.RingSidecar(); !p.awaitAnswer(c, sequence) {
		return true, p.handOverWithdrawn(c, sequence)
	}
	if err := shm.Copy(c.addrs[collectives.Recv], Offer{p.segment, bits.TrailingZeros64(p.local)}.Result(c.length), c.length); err != nil {
		p.owner.Fail(copyFailure(err))
		return true, p.owner.Report(labelOf(c.call, sequence))
	}
	p.mu.Lock()
	p.countLocked(&c.route, call, c.bytes)
	p.mu.Unlock()
	return true, nil
}

// awaitAnswer reports whether the sidecar has answered the offer. Otherwise it has been withdrawn.
func (p *Path) awaitAnswer(c *collective, sequence uint64) bool {
	answer, shown := &p.segment.Answer, &p.recorder.Collective
	shown.SetCollective(c.call.Kind, sequence, c.bytes)
	shown.Way = layout.OnHostPath
	defer shown.Clear()
	over := func() bool { return answer.Decided(sequence) || p.stopped() || p.localPeerHasSubmitted(sequence) }
	_ = shm.Wait{Wakes: p.stepDoorbell, Pace: p.pace, KeepsProcessor: p.keepsCore, Limit: p.patience}.Until(over)
	if !answer.Withdraw(sequence) {
		return true
	}
	p.stepDoorbell.Nudge()
	return false
}

func (p *Path) localPeerHasSubmitted(sequence uint64) bool {
	for peers := p.local; peers != 0; peers &= peers - 1 {
		if p.peer(bits.TrailingZeros64(peers)).LastSubmitted.Load() >= sequence {
			return true
		}
	}
	return false
}

// handOverWithdrawn finishes a collective at the sidecar. The caller holds p.collecting, which is free during the wait.
func (p *Path) handOverWithdrawn(c *collective, sequence uint64) error {
	r := &Request{End: End{Sequence: sequence}, Collective: &Collective{Call: c.call, Buffers: [2]*collectives.Buffer{&c.resolved[0], &c.resolved[1]}}}
	p.mu.Lock()
	p.handOverLocked(r)
	p.mu.Unlock()
	p.collecting.Unlock()
	defer p.collecting.Lock()
	return p.owner.Await(r)
}
