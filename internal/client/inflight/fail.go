package inflight

import (
	"cmp"
	"slices"
	"time"

	"github.com/commsvc/commsvc/internal/client/history"
	"github.com/commsvc/commsvc/internal/client/inflight/failure"
	"github.com/commsvc/commsvc/internal/client/operation"
	"github.com/commsvc/commsvc/internal/client/program"
	"github.com/commsvc/commsvc/internal/fault"
)

// failureOwner is a queue as package failure sees it.
type failureOwner struct {
	*history.History
	queue *Queue
}

func (o failureOwner) Prints(code fault.Code) bool {
	return code != fault.Aborted || !o.QuietAborts.Load()
}

func (o failureOwner) CanReplay() bool { return !o.queue.Freed() && o.queue.canReplayLocked() }

func (o failureOwner) ReleaseStreams() {
	for s := range o.queue.allLocked {
		s.releaseLocked()
	}
}

// Fail fails the communicator on every rank, unless it has failed.
func (q *Queue) Fail(cause *fault.Error) {
	q.tracker.mu.Lock()
	defer q.tracker.mu.Unlock()
	q.failLocked(cause)
}

func (q *Queue) failLocked(cause *fault.Error) { q.tracker.failLocked([]*Queue{q}, cause, nil) }

// Cause returns why the communicator has failed, or nil. That does not count as telling the program.
func (q *Queue) Cause() *fault.Error { return q.cause.Load() }

// CheckInterrupt fails the communicator if the calling thread's wait should end.
func (q *Queue) CheckInterrupt() {
	if q.tracker.env.Interrupted() {
		q.Fail(program.ErrInterrupted)
	}
}

// FailOnInterrupt is the OnTick of a wait that ends when the communicator fails.
func (q *Queue) FailOnInterrupt(time.Duration) error {
	q.CheckInterrupt()
	return nil
}

// CheckOverdue is for a call that has waited so long for an answer of the sidecar.
func (q *Queue) CheckOverdue(waited time.Duration) {
	q.CheckInterrupt()
	if stuck := q.sidecar.CheckOverdue(waited, true, q.history.Timeout()); stuck != nil {
		q.Fail(stuck)
	}
}

var errAborted = fault.New(fault.Aborted, "the application aborted the communicator")

// Abort is Fail by the program's own wish, so that no stream is held.
func (q *Queue) Abort() {
	q.tracker.mu.Lock()
	defer q.tracker.mu.Unlock()
	if q.isOpenLocked() && !q.reusable {
		q.failLocked(errAborted)
		q.failures.Accept()
	}
}

// Err returns the communicator's sticky error, or else a truncation, without waiting.
func (q *Queue) Err() error {
	t := q.tracker
	t.mu.Lock()
	return t.reportAndUnlock(q.failures.Poll(t.env.CurrentThread()))
}

// Report returns the error of a communicator that has failed or been freed, as that of an operation which was never posted.
func (q *Queue) Report(label string) error {
	q.tracker.mu.Lock()
	if q.failures.Sticky() == nil {
		q.tracker.mu.Unlock()
		return ErrFreed
	}
	q.failures.Sticky().Strike(label)
	return q.tracker.reportAndUnlock(q.failures.Sticky())
}

// Strike is Report for a thread that cannot tell the program.
func (q *Queue) Strike(label string) {
	q.tracker.mu.Lock()
	defer q.tracker.mu.Unlock()
	if f := q.failures.Sticky(); f != nil {
		f.Strike(label)
	}
}

// Policy returns what the rank's failed operations do with their streams.
func (q *Queue) Policy() failure.Policy {
	q.tracker.mu.Lock()
	defer q.tracker.mu.Unlock()
	return q.failures.Policy()
}

// SetPolicy changes the policy, also for the streams that are held.
func (q *Queue) SetPolicy(policy failure.Policy) {
	q.tracker.mu.Lock()
	defer q.tracker.mu.Unlock()
	q.failures.SetPolicy(policy)
}

// failLocked fails those of the queues that have not failed yet: it records the cause, tells the sidecar, and stops
// their submissions. `earlier` is the failure that has led to this one, or nil.
func (t *Tracker) failLocked(queues []*Queue, cause *fault.Error, earlier *failure.Failure) {
	queues = slices.DeleteFunc(queues, func(q *Queue) bool { return q.cause.Load() != nil || !q.isOpenLocked() })
	for _, q := range queues {
		q.failures.Fail(cause, earlier)
		q.cause.Store(cause)
		q.mailbox.Failure.Set(cause)
		q.sidecar.Ring()
		q.sidecar.Fail(cause)
	}
	stopLocked(queues, false)
	for _, q := range queues {
		if q.recorded.length > 0 || q.anyLocked(isInUse) {
			q.Retain()
			go q.keepStopping()
		}
	}
}

// spreadLocked fails the communicators that start an operation on a stream after a ticket, which would otherwise take
// the garbage of a failure for input.
func (t *Tracker) spreadLocked(f *failure.Failure, stream operation.StreamID, ticket uint64) {
	if stream == 0 {
		return
	}
	var behind []*Queue
	for _, q := range t.queues {
		if q.cause.Load() == nil && q.anyLocked(func(s *Submission) bool { return s.startsBehindLocked(stream, ticket) }) {
			behind = append(behind, q)
		}
	}
	t.failLocked(behind, f.Consequence(), f)
}

// startsBehindLocked reports whether the submission may start on a stream after a ticket, and has yet to finish.
func (s *Submission) startsBehindLocked(stream operation.StreamID, ticket uint64) bool {
	if !s.Recorded {
		return s.On.ID.Overlaps(stream) && s.ticket > ticket && !s.doneLocked()
	}
	s.passStepsLocked()
	return s.recording.canReplay() && stream.IsCUDA() || slices.ContainsFunc(s.recording.steps, func(step Step) bool {
		return !step.Waits && step.On.ID.Overlaps(stream) && step.ticket > ticket
	})
}

// Fail fails a submission that runs once, and its communicator, for a reason on this side. The sidecar may have
// finished it already.
func (s *Submission) Fail(cause *fault.Error) {
	defer s.lock().mu.Unlock()
	s.failLocked(cause)
}

func (s *Submission) failLocked(cause *fault.Error) {
	q := s.queue
	q.failLocked(cause)
	s.failed = cmp.Or(s.failed, s.Ops[0])
	s.strikeLocked(q.failures.Sticky(), s.failed, s.waiter.ID, s.thread)
	q.tracker.spreadLocked(q.failures.Sticky(), s.waiter.ID, s.waitTicket)
}

// Orphan is Fail for a submission whose stream is broken. The caller returns an error, and nothing is left to hold.
func (s *Submission) Orphan(cause *fault.Error) {
	defer s.lock().mu.Unlock()
	s.orphanLocked(cause)
}

func (s *Submission) orphanLocked(cause *fault.Error) {
	s.failLocked(cause)
	s.orphaned = true
	s.holds.Tell()
}

// UnlessOrphaned makes a short copy between host buffers in the place of the submission's stream. The program may have an
// orphan's buffers back already.
func (s *Submission) UnlessOrphaned(shortCopy func()) {
	defer s.lock().mu.Unlock()
	if !s.orphaned {
		shortCopy()
	}
}

// strikeLocked records that a failure has cost an operation of the submission, for which a stream or a blocking caller waits.
func (s *Submission) strikeLocked(f *failure.Failure, o *operation.Operation, stream operation.StreamID, by program.Thread) {
	inKernel := stream == operation.EveryStream && s.recording.graphs == 0
	if s.holds.Strike(f, o.Label(), failure.Waiter{Stream: stream, Thread: by, InKernel: inKernel}); s.holds.Held() {
		s.queue.tracker.startMonitorLocked()
	}
}

// AwaitTelling holds a host stream from within, after one of its own steps has failed.
func (s *Submission) AwaitTelling() {
	for {
		t := s.lock()
		holder, ended := s.holds.Holder()
		if t.mu.Unlock(); holder == nil {
			return
		}
		<-ended
	}
}
