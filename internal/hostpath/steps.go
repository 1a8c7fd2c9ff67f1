package hostpath

// A collective runs in steps. In each, a rank fills its header and its chunk buffer, waits for all others to have done
// so, and reads theirs. That is a flat barrier.
//
// Cost: for p ranks, one cache line written and p-1 read by each rank in each step.

import (
	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/internal/layout"
	"github.com/commsvc/commsvc/shm"
)

// steps is a rank's place in the sequence of steps.
type steps struct {
	path *Path
	// count is the number of steps that have succeeded, which is the same on every rank.
	count uint64
	// failure ends a collective that the ranks have agreed on.
	failure *fault.Error
}

// nextHeader returns a rank's header for the next step.
func (s *steps) nextHeader(rank int) *layout.StepHeader { return s.path.area.Header(rank, s.count) }

// lastHeader returns a rank's header of the last step.
func (s *steps) lastHeader(rank int) *layout.StepHeader { return s.path.area.Header(rank, s.count-1) }

// nextChunk returns where this rank shows its data in the next step.
func (s *steps) nextChunk(inline bool) uintptr {
	return s.path.area.Chunk(s.path.rank, s.count, inline)
}

// lastChunk returns where a rank has shown its data in the last step.
func (s *steps) lastChunk(rank int, inline bool) uintptr {
	return s.path.area.Chunk(rank, s.count-1, inline)
}

// publish wakes the ranks that sleep only if this one is the last to come. Waking them for each would take p² wake-ups. Of
// the last two to store their states, at least one sees the other's.
func (s *steps) publish(number, phase uint64) {
	p, state := s.path, number*layout.Phases+phase
	if shm.Publish(&s.nextHeader(p.rank).State, state); !p.stepDoorbell.HasSleepers() {
		return
	}
	for rank := range p.size {
		if s.nextHeader(rank).State.Load() != state {
			return
		}
	}
	p.stepDoorbell.Ring()
}

// barrier is a later step. It reports whether the collective can go on.
func (s *steps) barrier() bool {
	if s.failure != nil {
		return false
	}
	s.arrive()
	return s.awaitArrivals()
}

// arrive is the first half of a barrier. Whatever happens then, awaitArrivals must follow.
func (s *steps) arrive() { s.publish(s.count, layout.Reached) }

func (s *steps) awaitArrivals() bool {
	p, reached := s.path, s.count*layout.Phases+layout.Reached
	backoff := p.backoff()
	for peer := 0; peer < p.size && s.failure == nil; peer++ {
		state := &s.nextHeader(peer).State
		for peer != p.rank && s.failure == nil && !p.pace.Sees(state, reached) {
			if p.stepDoorbell.Await(func() bool { return state.Load() == reached || p.stopped() }, &backoff, shm.Tick); state.Load() != reached {
				s.failure = p.checkStall(peer, &backoff, func() bool { return state.Load() != reached })
			}
		}
	}
	// The caller gets its buffers back, so a rank that has still to read them must not pass this step.
	if s.failure != nil {
		s.nextHeader(p.rank).State.Store(0)
	}
	s.count++
	return s.failure == nil
}
