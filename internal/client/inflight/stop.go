package inflight

import (
	"cmp"
	"slices"

	"github.com/commsvc/commsvc/internal/client/link"
	"github.com/commsvc/commsvc/internal/client/operation"
	"github.com/commsvc/commsvc/internal/layout"
	"github.com/commsvc/commsvc/shm"
)

// releaseLocked is the one place that lets a stream, or a caller, go on past a submission that has failed or was
// truncated. It does nothing unless that is due, so it may follow any change. It reports whether it has set Done.
func (s *Submission) releaseLocked() bool {
	// A graph's flags stay as they are until a replay shows itself, so that an idle graph fails no stream.
	if s.retired || !s.stopped || s.holds.Held() || s.Recorded && s.recording.graphs > 0 && !s.recording.replayed {
		return false
	}
	waits := !s.doneLocked()
	if s.Flags.Done.Store(layout.All); s.Recorded {
		s.Flags.Passed.Store(1)
	}
	return waits
}

// stopLocked is one pass over failed queues. It stops the submissions that nothing uses any more, makes sure that their
// errors cannot be missed, and only then releases those whose streams need not be held. It reports whether it has released any.
func stopLocked(queues []*Queue, sidecarGone bool) (released bool) {
	// Every operation is cancelled before any is released, so that none can start behind another.
	for _, q := range queues {
		for s := range q.allLocked {
			s.cancelLocked(sidecarGone)
		}
		q.stopMovers(q.cause.Load())
	}
	var ended []*Submission
	for _, q := range queues {
		for s := range q.allLocked {
			if s.stopped || s.isClaimedLocked() {
				continue
			}
			// The program may ask for the error while a mover is still stopping, and must get the operation's name.
			if s.failed != nil && !s.Recorded {
				q.failures.Sticky().Strike(s.failed.Label())
			}
			// A finished submission is among these too, in case the sidecar died before it could set Done.
			if !s.isTouchedLocked() {
				ended = append(ended, s)
			}
		}
		for s := range q.recorded.all {
			s.strikeReplayLocked()
		}
	}
	strikeAllLocked(ended)
	for _, q := range queues {
		q.showErrorToKernelsLocked()
	}

	for _, s := range ended {
		// The call that is enqueuing it will return the error, but a full stream may block that call until the release.
		if s.stopped = true; s.failed != nil && s.enqueuing.Swap(false) {
			s.holds.ErrorDue = true
			s.queue.failures.Sticky().ReturnTo(s.thread)
			s.queue.tracker.failures.TellCaller(cmp.Or(s.waiter.ID, s.On.ID), s.thread)
		}
		released = s.releaseLocked() || released
	}
	for _, q := range queues {
		for s := range q.recorded.all {
			released = s.releaseLocked() || released
			s.tryRetireLocked()
		}
	}
	return released
}

// cancelLocked takes back the operations that the sidecar has not claimed, or that it had claimed when it ended.
func (s *Submission) cancelLocked(sidecarGone bool) {
	// A kernel of the device path lets its stream pass once all has run, which can be before the sidecar knows.
	succeeded := !s.Recorded && !s.stopped && s.Flags.Passed.Load() != 0
	for _, o := range s.Ops {
		state := &o.Slot.State
		cancelled := state.CompareAndSwap(layout.Posted, layout.Cancelled) || sidecarGone && state.CompareAndSwap(layout.Claimed, layout.Cancelled)
		if cancelled && !succeeded {
			s.failed = cmp.Or(s.failed, o)
		}
	}
}

// isClaimedLocked follows cancelLocked. An operation that is Posted now was claimed then, and can be claimed again.
func (s *Submission) isClaimedLocked() bool {
	return slices.ContainsFunc(s.Ops, func(o *operation.Operation) bool {
		state := o.Slot.State.Load()
		return state != layout.Finished && state != layout.Cancelled
	})
}

func (s *Submission) isTouchedLocked() bool {
	return slices.ContainsFunc(s.queue.movers, func(m Mover) bool { return slices.ContainsFunc(s.Ops, m.Touches) })
}

// strikeAllLocked tells the waiters' streams what has become of submissions that have ended, and fails what is behind them.
func strikeAllLocked(ended []*Submission) {
	var struck []*Submission
	for _, s := range ended {
		switch {
		case s.Recorded:
			s.passStepsLocked()
			for _, step := range slices.Clone(s.recording.steps) {
				s.strikeStepLocked(step)
			}
		case s.failed != nil:
			s.strikeLocked(s.queue.failures.Sticky(), s.failed, s.waiter.ID, s.thread)
			struck = append(struck, s)
		default:
			s.strikeTruncationLocked(&s.waiter, s.thread)
		}
	}
	// The first on each stream has the most behind it.
	slices.SortFunc(struck, func(a, b *Submission) int { return cmp.Compare(a.waitTicket, b.waitTicket) })
	spread := map[operation.StreamID]bool{}
	for _, s := range struck {
		if !spread[s.waiter.ID] {
			spread[s.waiter.ID] = true
			s.queue.tracker.spreadLocked(s.queue.failures.Sticky(), s.waiter.ID, s.waitTicket)
		}
	}
}

// showErrorToKernelsLocked sets the Error flags, and those of windows last. A kernel that a window's error has woken may
// start a persistent operation at once, and must find that failed too.
func (q *Queue) showErrorToKernelsLocked() {
	for _, windows := range [...]bool{false, true} {
		for s := range q.recorded.all {
			if s.Ops[0].IsWindow() == windows {
				s.Flags.Error.Store(uint32(q.cause.Load().Code))
			}
		}
	}
}

func isInUse(s *Submission) bool { return !s.stopped }

// keepStopping repeats stopLocked for a queue whose submissions were in use when it failed. It lasts as long as any is
// recorded, since each run resets the flags. It makes no driver call, so nothing can block it.
func (q *Queue) keepStopping() {
	defer q.Exit()
	var sinceFailure shm.Stopwatch
	// Each release begins a new wait, because the next run of a graph may follow closely.
	for more := true; more; {
		_ = q.tracker.poll(shm.Wait{}, func() bool {
			released := stopLocked([]*Queue{q}, q.sidecar.Gone())
			inUse := q.anyLocked(isInUse)
			if inUse && sinceFailure.Elapsed() > link.Grace {
				q.sidecar.Probe()
			}
			more = inUse || q.recorded.length > 0
			return released || !more
		})
	}
}
