package inflight

import (
	"cmp"
	"slices"
	"time"

	"github.com/commsvc/commsvc/internal/client/link"
	"github.com/commsvc/commsvc/internal/client/operation"
	"github.com/commsvc/commsvc/internal/client/staging"
	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/internal/layout"
	"github.com/commsvc/commsvc/shm"
)

// requestPatience is how long a request waits for one of a full mailbox's other requests to finish.
const requestPatience = 5 * time.Second

var (
	errTooManyRequests = fault.New(fault.Unsupported, "a rank can have at most %d operations pending on a communicator: "+
		"wait for some requests before starting more", layout.Slots)
	errNoRoom = fault.New(fault.Unsupported, "there is no room to record it: the rank's graphs and persistent operations can have %d operations, "+
		"and keep %d MiB for staging device memory; destroy some, or use memory that is not staged", layout.Slots, staging.RecordedLimit>>20)
)

// Reserve takes slots and staging memory ahead of Post, for a caller that has more to prepare. While earlier operations
// hold what the submission cannot do without, it waits: they finish, fail or time out.
func (s *Submission) Reserve() error {
	defer s.lock().mu.Unlock()
	return s.reserveLocked()
}

// reserveLocked lets go of the lock while it waits.
func (s *Submission) reserveLocked() error {
	q, t := s.queue, s.queue.tracker
	// This costs little on average, and keeps up even if the oldest submission stands for ever.
	if q.retireOldestLocked(); q.countLocked() >= q.sweepAt {
		q.retireAllLocked()
	}
	final, err := s.tryReserveLocked()
	if final {
		return err
	}
	t.mu.Unlock()
	defer t.mu.Lock()
	gaveUp := t.poll(shm.Wait{OnTick: s.checkWaitForRoom}, func() bool {
		// A graph that has just been destroyed takes a moment to go.
		t.forgetGraphsLocked()
		for other := range q.recorded.all {
			other.tryRetireLocked()
		}
		q.retireOldestLocked()
		final, err = s.tryReserveLocked()
		return final
	})
	return cmp.Or(gaveUp, err)
}

// tryReserveLocked reports whether it has reserved, or never will.
func (s *Submission) tryReserveLocked() (final bool, _ error) {
	q := s.queue
	if q.slots.hasRoom(len(s.Ops)) && (!s.NeedsStaging || q.stager.Lease(&s.Batch)) {
		err := q.slots.take(s.Ops)
		s.Flags = s.Ops[0].Slot
		return true, err
	}
	if cause := q.cause.Load(); cause != nil {
		return true, cause
	}
	return false, nil
}

func (s *Submission) checkWaitForRoom(waited time.Duration) error {
	q := s.queue
	q.CheckInterrupt()
	defer s.lock().mu.Unlock()
	switch timeout := q.history.Timeout().Limit; {
	// A request must not block, and those before it may be waiting for this thread.
	case s.IsRequest && !q.slots.hasRoom(len(s.Ops)) && q.waited.length == 0 && q.unwaited.length > 0 && waited > requestPatience:
		return errTooManyRequests
	// What is recorded does not finish.
	case q.countLocked() == 0 && waited > link.Grace:
		return errNoRoom
	case timeout != 0 && waited > timeout+link.Grace:
		q.failLocked(fault.New(fault.Timeout, "too many operations are in flight, and none has finished in %v", timeout))
	}
	return nil
}

// Post describes the submission to the sidecar, which gives it its place in the call order. `graph` is the one that
// captures it, or nil. `then`, if set, runs under the lock at that moment.
//
// If the preparation has failed with `prepared`, or the communicator or the stream has, Post gives back what was reserved
// and returns the communicator's error, so that no other rank is left waiting.
func (s *Submission) Post(prepared error, graph *Graph, then func()) error {
	q, t := s.queue, s.lock()
	if prepared == nil && s.Flags == nil {
		prepared = s.reserveLocked()
	}
	switch earlier := t.failures.Untold(s.On.ID); {
	case q.Freed():
		s.giveBackLocked()
		t.mu.Unlock()
		return ErrFreed
	case prepared != nil:
		q.failLocked(fault.From(prepared, fault.System))
	case earlier != nil:
		t.failLocked([]*Queue{q}, earlier.Consequence(), earlier)
	}
	if f := q.failures.Sticky(); f != nil {
		// Any thread may hand an operation over, and its error is for the call that waits for it.
		if s.giveBackLocked(); s.Ops[0].HandedOver {
			t.mu.Unlock()
			return q.cause.Load()
		}
		s.Ops[0].Sequence = q.history.NextSequence(s.Ops[0])
		f.Strike(s.Ops[0].Label())
		t.failures.TellCaller(s.On.ID, s.thread)
		return t.reportAndUnlock(f)
	}

	s.Retain()
	if mark := q.history.Posted(&s.Batch); s.Recorded {
		s.beginRecordedLocked(graph)
	} else {
		s.beginOneShotLocked(mark)
	}
	q.posted = true
	s.describeLocked()
	if then != nil {
		then()
	}
	t.startMonitorLocked()
	t.mu.Unlock()
	if q.sidecar.Ring(); q.endpoint != nil {
		t.announcements.Ring()
	}
	return nil
}

func (s *Submission) beginOneShotLocked(mark uint64) {
	f, onCUDA := s.Flags, s.On.IsCUDA()
	s.Buffered = !s.IsRequest && !onCUDA && !slices.ContainsFunc(s.Ops, func(o *operation.Operation) bool {
		return !o.Message.Eager() || o.Uses(layout.Direct) || o.Uses(layout.Bounced)
	})
	f.Ready.Store(0)
	f.Done.Store(0)
	f.Passed.Store(0)
	f.ResetWait(s.IsRequest || s.Buffered)
	if s.enqueuing.Store(onCUDA); !onCUDA && !s.StagesDevice() {
		s.announced = layout.All
	}
	if s.ticket = s.queue.tracker.nextTicketLocked(); s.IsRequest {
		f.Awaited.Store(false)
		s.queue.unwaited.push(s)
	} else {
		s.attachLocked(&s.On, s.ticket, mark)
	}
}

// attachLocked gives a submission that runs once its waiter, which must then do the second half.
func (s *Submission) attachLocked(waiter *operation.Stream, ticket, mark uint64) {
	s.queue.waited.push(s)
	s.waiter, s.waitTicket, s.mark, s.attached = *waiter, ticket, mark, true
	if s.Flags.Awaited.Store(true); waiter.IsCUDA() {
		s.queue.tracker.lastWaitOn[waiter.ID] = s
	}
}

// describeLocked writes the slots, and then shows them to the sidecar.
func (s *Submission) describeLocked() {
	q := s.queue
	for i, o := range s.Ops {
		if o.Stream = uint64(s.On.ID); i+1 < len(s.Ops) {
			o.Next = s.Ops[i+1].Index + 1
		}
		o.Slot.Description = o.Description
		o.Slot.Partner.Clear()
		o.Slot.State.Store(layout.Posted)
		q.slots.owners[o.Index] = posted{o, s}
		q.endpoint.note(posted{o, s})
		for _, m := range q.movers {
			m.Posted(o)
		}
	}
	if s.Recorded {
		q.mailbox.Posted.Push(layout.Record | s.Ops[0].Index)
	} else {
		q.mailbox.Posted.Push(s.Ops[0].Index)
	}
}

// Err returns the submission's failure, if it has had one so far, to a call that has enqueued its wait or has waited for it.
func (s *Submission) Err() error { return s.takeErr(true) }

// StartErr is Err for the call that starts a request. The request's wait returns the error, unless it is due here.
func (s *Submission) StartErr() error { return s.takeErr(false) }

func (s *Submission) takeErr(waits bool) error {
	// Either this sees the failure, or stopLocked sees that the call has ended.
	if s.enqueuing.Store(false); s.queue.cause.Load() == nil && s.dueTruncation.Load() == nil {
		return nil
	}
	t := s.lock()
	if s.failed == nil || !waits && !s.holds.ErrorDue {
		return t.reportAndUnlock(s.dueTruncation.Swap(nil))
	}
	s.holds.Tell()
	s.holds.ErrorDue = true // its stream's failure may be yet to come
	return t.reportAndUnlock(s.queue.failures.Sticky())
}
