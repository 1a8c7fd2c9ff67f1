package inflight

import (
	"slices"
	"sync/atomic"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/client/inflight/failure"
	"github.com/commsvc/commsvc/internal/client/operation"
	"github.com/commsvc/commsvc/internal/client/program"
	"github.com/commsvc/commsvc/internal/layout"
)

// Owner is the call that has made a submission.
type Owner interface {
	// Collect does the second half of a request that is done and has no waiter, and returns when it has retired or failed.
	Collect()
	// Recycle says that nothing will use the submission or its operations again. It may be called under the tracker's lock.
	Recycle()
}

// Submission is a batch on its way through the state machine.
//
// It has two halves, the same on every kind of stream. The first stages the inputs and sets Ready. The second waits for
// Done, stages the outputs and sets Passed. A plain call does both on its own stream. A request leaves the second to whoever
// waits for it, its waiter.
type Submission struct {
	operation.Batch
	queue *Queue
	owner Owner
	// holders counts those who may look at the submission: its call, its queue until it retires, and others who Retain it.
	holders atomic.Int32
	// enqueuing says that a call which puts a half of the submission on a CUDA stream has yet to look for its error.
	enqueuing atomic.Bool
	// dueTruncation is for that call to return. Only the lock's holder changes it.
	dueTruncation atomic.Pointer[failure.Failure]
	recording     *recording // if the batch is Recorded

	place  place
	ticket uint64
	// announced counts, as Ready does, the pieces whose first half needs no further driver call.
	announced uint32
	// thread has enqueued the wait, or captured it.
	thread program.Thread
	// The next four are constant once attached is set. Stats.Retired stays below the mark until the submission retires.
	attached   bool
	waiter     operation.Stream
	waitTicket uint64
	mark       uint64
	// callers counts the calls that wait for the submission without being its waiter. Those that are also watchers read
	// its flags without the lock, and keep it from retiring.
	callers, watchers int
	deadline          deadline

	cancelling bool                 // the sidecar has been asked to take the message back
	failed     *operation.Operation // the first that has failed
	stopped    bool                 // it has failed or was truncated, and nothing uses its buffers any more
	heldEarly  bool                 // the monitor has seen a truncation hold its stream during such a call
	orphaned   bool                 // a stream of its is broken, and may never pass it
	retired    bool
	holds      failure.Holds
}

// Init readies a zero submission whose Batch has been filled in. `caller` is the thread that puts it on a stream.
func (s *Submission) Init(q *Queue, owner Owner, caller program.Thread) {
	s.queue, s.owner, s.thread = q, owner, caller
	if s.holders.Store(1); s.Recorded {
		s.recording = &recording{handle: !s.On.Capture.Active()}
	}
}

// Retain keeps the submission from being recycled until Release.
func (s *Submission) Retain() { s.holders.Add(1) }

// Release undoes Retain, or ends the use of the call that has made the submission.
func (s *Submission) Release() {
	if s.holders.Add(-1) == 0 {
		s.owner.Recycle()
	}
}

// Waiter returns the stream that does the second half. The submission must have one.
func (s *Submission) Waiter() *operation.Stream { return &s.waiter }

// lock takes the tracker's lock, and returns it for a deferred Unlock.
func (s *Submission) lock() *Tracker {
	s.queue.tracker.mu.Lock()
	return s.queue.tracker
}

// doneLocked reports whether a wait for the submission would be over at once.
func (s *Submission) doneLocked() bool { return s.retired || s.Flags.Done.Load() == layout.All }

// overLocked reports whether nothing will touch the submission's slots or buffers again.
func (s *Submission) overLocked() bool {
	switch {
	case s.Recorded:
		return s.dropLocked()
	case s.watchers > 0:
		return false
	case s.orphaned:
		return s.stopped
	case !s.doneLocked():
		return false
	case !s.attached || s.Buffered:
		return s.Flags.Ready.Load() == layout.All && (s.failed != nil || !s.NeedsStaging || !slices.ContainsFunc(s.Ops, waiterCopies))
	}
	// A failure can release a waiter before the stream that starts the submission has reached it.
	return s.Flags.Passed.Load() != 0 && s.Flags.Ready.Load() != 0
}

func waiterCopies(o *operation.Operation) bool { return o.StreamCopies(collectives.Recv) }

// tryRetireLocked takes back all that the submission holds, if it is over. It reports whether it has retired.
func (s *Submission) tryRetireLocked() bool {
	if s.retired || !s.overLocked() {
		return s.retired
	}
	q, t := s.queue, s.queue.tracker
	s.readOutcomesLocked()
	s.retired = true
	s.place.leave()
	if s.Recorded {
		t.recordings--
	} else if t.lastWaitOn[s.waiter.ID] == s {
		delete(t.lastWaitOn, s.waiter.ID)
	}
	for _, o := range s.Ops {
		q.slots.owners[o.Index] = posted{}
		q.pairings.forget(o)
		q.endpoint.forget(o)
		for _, m := range q.movers {
			m.Retired(o)
		}
	}
	q.history.Retired(&s.Batch, s.failed == nil && !s.Recorded)
	s.giveBackLocked()
	// The passes that stop a failed communicator keep its submissions in lists of their own.
	if q.cause.Load() == nil {
		s.Release()
	}
	return true
}

// readOutcomesLocked copies the outcomes that the slots hold so far.
func (s *Submission) readOutcomesLocked() {
	for _, o := range s.Ops {
		if !s.retired && s.HasRun(o) {
			o.Outcome = o.Slot.Outcome
		}
	}
}

// giveBackLocked returns the slots and the staging memory, but for those to which a broken stream may still write.
func (s *Submission) giveBackLocked() {
	q := s.queue
	if s.orphaned {
		q.tainted = true
		return
	}
	if s.NeedsStaging {
		q.stager.Return(&s.Batch)
	}
	if s.Flags != nil {
		q.slots.giveBack(s.Ops)
	}
}

// Retire retires the submission if it is over.
func (s *Submission) Retire() {
	defer s.lock().mu.Unlock()
	s.tryRetireLocked()
}

// RetireOldest retires the oldest submissions, as far as they are over.
func (q *Queue) RetireOldest() {
	q.tracker.mu.Lock()
	defer q.tracker.mu.Unlock()
	q.retireOldestLocked()
	q.closeIfUnusedLocked()
}

func (q *Queue) retireOldestLocked() {
	for _, l := range [...]*list{&q.waited, &q.unwaited} {
		for retired := true; retired && l.length > 0; {
			retired = l.first.tryRetireLocked()
		}
	}
}

// RetireAll retires every submission of the process that is over.
func (t *Tracker) RetireAll() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.forgetGraphsLocked()
	for _, q := range t.queues {
		for s := range q.allLocked {
			s.tryRetireLocked()
		}
	}
}

// retireAllLocked retires every submission that runs once and is over.
func (q *Queue) retireAllLocked() {
	for s := range q.oneShotsLocked {
		s.tryRetireLocked()
	}
	q.sweepAt = 2*q.countLocked() + 64
}
