package inflight

import (
	"slices"

	"github.com/commsvc/commsvc/internal/client/operation"
	"github.com/commsvc/commsvc/internal/client/program"
	"github.com/commsvc/commsvc/internal/layout"
)

// Truncated follows the sidecar's news of a member's truncated receives. The sidecar does not set Done for their
// submissions, and the rank treats each as a failure that concerns only the receive's waiter.
func (t *Tracker) Truncated(member uint64) {
	t.mu.Lock()
	defer t.mu.Unlock()
	q := t.queues[member]
	if q == nil {
		return
	}
	// Cleared first, so that a truncation which the loop misses brings more news.
	q.mailbox.Truncated.Store(false)
	unfinished := func(o *operation.Operation) bool { return o.Slot.State.Load() != layout.Finished }
	for s := range q.oneShotsLocked {
		if !s.stopped && !slices.ContainsFunc(s.Ops, unfinished) && s.strikeTruncationLocked(&s.waiter, s.thread) {
			s.stopped = true
			s.releaseLocked()
		}
	}
}

// unblockCallLocked is for each round of the monitor. A call with many copies to enqueue behind its wait can fill the
// stream that its own truncation holds. That call then counts as told, and returns the truncation.
func (s *Submission) unblockCallLocked() {
	truncation, _ := s.holds.Holder()
	if truncation == nil || s.failed != nil || !s.enqueuing.Load() {
		return
	}
	if !s.heldEarly {
		s.heldEarly = true
		return
	}
	// Either the call sees this store, or the swap sees that the call has ended.
	if s.dueTruncation.Store(truncation); s.enqueuing.Swap(false) {
		s.holds.Tell()
	} else {
		s.dueTruncation.Store(nil)
	}
}

// strikeTruncationLocked reports whether a submission that has finished has a truncated receive. If the waiter is a stream,
// that becomes a failure on it. A blocking call returns its own.
func (s *Submission) strikeTruncationLocked(waiter *operation.Stream, by program.Thread) bool {
	s.readOutcomesLocked()
	for _, o := range s.Ops {
		if cause := o.Truncation(); cause != nil {
			if !waiter.Blocking() {
				s.strikeLocked(s.queue.failures.Truncation(cause, waiter.ID), o, waiter.ID, by)
			}
			return true
		}
	}
	return false
}
