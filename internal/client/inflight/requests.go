package inflight

import (
	"slices"
	"time"

	"github.com/commsvc/commsvc/internal/client/inflight/failure"
	"github.com/commsvc/commsvc/internal/client/operation"
	"github.com/commsvc/commsvc/internal/layout"
	"github.com/commsvc/commsvc/shm"
)

// Request is a submission that had no waiter when it was posted.
type Request struct{ s *Submission }

// Request returns that view of a submission.
func (s *Submission) Request() Request { return Request{s} }

// tryAttachLocked reports whether the request needed a waiter. If so, the caller must do the second half, and then Exit the queue.
func (r Request) tryAttachLocked(waiter *operation.Stream) bool {
	s, t := r.s, r.s.queue.tracker
	if s.retired || s.attached {
		return false
	}
	s.queue.Retain()
	if s.Recorded {
		s.waiter, s.attached = *waiter, true
	} else if s.attachLocked(waiter, t.nextTicketLocked(), s.queue.history.AddIssued(0)); !waiter.Blocking() {
		s.thread = t.env.CurrentThread()
		s.enqueuing.Store(waiter.IsCUDA())
	}
	return true
}

// AttachCaller is for a request that is done. It reports whether the request has retired or failed; and if not, whether the
// caller has become its waiter, and so must do the second half and then Exit the queue.
func (r Request) AttachCaller() (over, attached bool) {
	s := r.s
	defer s.lock().mu.Unlock()
	if s.tryRetireLocked() || s.failed != nil {
		s.queue.closeIfUnusedLocked()
		return true, false
	}
	return false, r.tryAttachLocked(&operation.Stream{})
}

// AttachStream reports whether a stream has become the request's waiter. If so, the caller must enqueue the second half, ask
// for the submission's Err, and then Exit the queue. It is too late to hold the stream for a truncation that has already
// happened, so the caller must Report that.
func (r Request) AttachStream(waiter *operation.Stream) (attached bool, truncation *failure.Failure) {
	s := r.s
	t := s.lock()
	defer t.mu.Unlock()
	attached = !s.tryRetireLocked() && r.tryAttachLocked(waiter)
	if s.stopped && s.failed == nil && !s.Recorded && s.strikeTruncationLocked(waiter, t.env.CurrentThread()) && s.holds.Held() {
		truncation, _ = s.holds.Holder()
		s.holds.Tell()
	}
	return attached, truncation
}

// Report returns a failure, which may be nil, for the calling thread to see.
func (t *Tracker) Report(f *failure.Failure) error {
	if f == nil {
		return nil
	}
	t.mu.Lock()
	return t.reportAndUnlock(f)
}

// beginWaitLocked starts the sidecar's clock of a submission that a call waits for without being its waiter.
func (s *Submission) beginWaitLocked() {
	if s.callers++; s.callers == 1 && !s.retired {
		t := s.queue.tracker
		t.lastCallersWait = max(t.lastCallersWait+1, layout.FirstCallersWait)
		s.Flags.CallersWait.Store(t.lastCallersWait)
	}
}

func (s *Submission) endWaitLocked() {
	if s.callers--; s.callers == 0 && !s.retired {
		s.Flags.CallersWait.Store(0)
	}
}

// Await blocks until the request is done, or the caller is interrupted. The caller does not become its waiter.
func (r Request) Await(pace shm.Pace) error {
	s, t := r.s, r.s.lock()
	defer t.mu.Unlock()
	if s.doneLocked() {
		return nil
	}
	s.watchers++
	s.Flags.Awaited.Store(true)
	s.beginWaitLocked()
	t.mu.Unlock()
	err := shm.Wait{Wakes: &s.Flags.Done, Pace: pace, OnTick: t.env.CheckInterrupt}.Until(func() bool { return s.Flags.Done.Load() == layout.All })
	t.mu.Lock()
	s.endWaitLocked()
	s.watchers--
	s.Flags.Awaited.Store(s.attached)
	return err
}

// AwaitAny blocks until one of the submissions that are not nil is done, and returns its index. It polls, since no futex
// covers several flags.
func (t *Tracker) AwaitAny(requests []*Submission) (index int, _ error) {
	forEach := func(f func(*Submission)) {
		t.mu.Lock()
		defer t.mu.Unlock()
		for _, s := range requests {
			if s != nil {
				f(s)
			}
		}
	}
	timed, deserted := false, false
	onTick := func(waited time.Duration) error {
		// A short wait is spared this.
		if !timed {
			timed = true
			forEach((*Submission).beginWaitLocked)
		}
		deserted = deserted || t.awaitIfDeserted(requests)
		return t.env.CheckInterrupt(waited)
	}
	err := t.poll(shm.Wait{OnTick: onTick}, func() bool {
		index = slices.IndexFunc(requests, func(s *Submission) bool { return s != nil && s.doneLocked() })
		return index >= 0
	})
	if timed {
		forEach(func(s *Submission) {
			if s.endWaitLocked(); deserted && !s.retired {
				s.Flags.Awaited.Store(s.attached)
			}
		})
	}
	return index, err
}

// awaitIfDeserted reports whether the peers of all the requests have left. A wait for any is then a wait for each, which the
// sidecar fails.
func (t *Tracker) awaitIfDeserted(requests []*Submission) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	if slices.ContainsFunc(requests, func(s *Submission) bool { return s != nil && (s.doneLocked() || !s.Flags.PeerLeft.Load()) }) {
		return false
	}
	for _, s := range requests {
		if s != nil {
			s.Flags.Awaited.Store(true)
		}
	}
	return true
}

// IsDone reports whether a wait for the request would return at once. If not, `polls` tells the sidecar that the program tests it.
func (r Request) IsDone(polls bool) bool {
	s := r.s
	defer s.lock().mu.Unlock()
	done := s.doneLocked()
	if !done && polls {
		s.Flags.Polled.Store(true)
	}
	return done
}

// Cancel asks the sidecar to take back a send or a receive.
func (r Request) Cancel() {
	s := r.s
	defer s.lock().mu.Unlock()
	if !s.doneLocked() && !s.cancelling {
		s.cancelling = true
		s.queue.mailbox.Posted.Push(layout.Cancel | s.Ops[0].Index)
		s.queue.sidecar.Ring()
	}
}
