package inflight

import (
	"slices"
	"sync/atomic"
	"time"

	"github.com/commsvc/commsvc/internal/client/history"
	"github.com/commsvc/commsvc/internal/client/inflight/failure"
	"github.com/commsvc/commsvc/internal/client/operation"
	"github.com/commsvc/commsvc/internal/client/staging"
	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/internal/layout"
	"github.com/commsvc/commsvc/shm"
)

// Sidecar is what a queue needs of its link.Member, which has the methods' meanings. Only Leave waits.
type Sidecar interface {
	Ring()
	Fail(cause *fault.Error)
	Gone() bool
	Probe()
	CheckOverdue(waited time.Duration, awaited bool, timeout operation.Timeout) *fault.Error
	Leave() (await func() *fault.Error)
}

// Mover is anything besides the sidecar that moves a rank's data. Its methods are called under the tracker's lock, so
// they must not wait, call the driver, or call this package.
type Mover interface {
	// Posted comes before the sidecar can see the operation.
	Posted(o *operation.Operation)
	// Stop follows every pass that cancels the slots of a failed communicator, before any stream is released. It is also
	// called when the rank has left.
	Stop(cause *fault.Error)
	// Touches reports whether the mover may still touch the operation's buffers, after Stop or while it is dropped.
	Touches(o *operation.Operation) bool
	Retired(o *operation.Operation)
}

// Config describes a rank that is about to join.
type Config struct {
	Member  uint64
	Sidecar Sidecar
	Mailbox *layout.Mailbox
	History *history.History
	Policy  failure.Policy
	// HoldTimeout is how long a failure may hold a stream before the process ends, or 0 for ever.
	HoldTimeout time.Duration
	// Close is called under the tracker's lock, when the rank has left and nothing uses its memory. `tainted` says that
	// the sidecar or a broken stream may yet write to the mailbox.
	Close func(tainted bool)
	// Keep, if set, is offered a freed rank that has posted nothing and need not wait for the sidecar. If it returns true,
	// the owner must either call Leave, or put another queue of the same member in this one's place.
	Keep func() bool
}

// Membership describes a rank that has joined.
type Membership struct {
	Communicator Communicator
	// LocalRanks are those of the communicator in this process, in order.
	LocalRanks []int32
	Stager     *staging.Stager
	Movers     []Mover
}

// Queue holds the submissions of one rank of a communicator.
type Queue struct {
	tracker  *Tracker
	member   uint64
	sidecar  Sidecar
	mailbox  *layout.Mailbox
	history  *history.History
	failures *failure.Rank
	onClose  func(tainted bool)
	keep     func() bool
	// These are constant once the rank has joined.
	stager   *staging.Stager
	movers   []Mover
	endpoint *endpoint // nil unless the process has other ranks of the communicator

	// users counts the handle, and each call or goroutine that may still touch the mailbox.
	users atomic.Int32
	freed atomic.Bool
	// cause is that of the sticky failure, for those who do not take the lock.
	cause atomic.Pointer[fault.Error]

	// The submissions that run once: with a waiter, in the order of their marks; and without. And the recorded ones.
	waited, unwaited, recorded list
	// sweepAt is the number of submissions at which Post looks at all of them.
	sweepAt  int
	slots    slots
	pairings pairings
	// lingers says that the rank is freed, and leaves when its graphs and device handles are gone.
	lingers, left, tainted bool
	// posted says that the sidecar has been given an operation. reusable says that Free has found the rank fit for
	// Config.Keep, after which an abort must not reach the communicator that may reuse it.
	posted, reusable bool
}

// ErrFreed is the error of any use of a queue after Free.
var ErrFreed = fault.New(fault.Arg, "the communicator has been freed")

// NewQueue returns the queue of a rank that is about to join. It lasts until Leave or Free.
func (t *Tracker) NewQueue(c Config) *Queue {
	q := &Queue{tracker: t, member: c.Member, sidecar: c.Sidecar, mailbox: c.Mailbox, history: c.History, onClose: c.Close, keep: c.Keep}
	q.slots.mailbox = c.Mailbox
	q.users.Store(1)
	q.history.SetRecorder(&c.Mailbox.FlightRecorder)
	t.mu.Lock()
	defer t.mu.Unlock()
	q.failures = t.failures.NewRank(failureOwner{q.history, q}, c.Policy, c.HoldTimeout)
	t.queues[q.member] = q
	return q
}

// Join readies the queue for submissions.
func (q *Queue) Join(m Membership) {
	q.tracker.mu.Lock()
	defer q.tracker.mu.Unlock()
	q.stager, q.movers = m.Stager, m.Movers
	if len(m.LocalRanks) > 1 {
		q.joinEndpointsLocked(m)
	}
	// An abort that came too late for the join must still reach the movers and the sidecar.
	if cause := q.cause.Load(); cause != nil {
		q.stopMovers(cause)
		q.sidecar.Ring()
	}
}

// Enter keeps the rank's memory mapped until Exit, unless the rank has been freed.
func (q *Queue) Enter() error {
	// Either this sees that the rank is freed, or closeIfUnusedLocked sees this user.
	if q.users.Add(1); q.freed.Load() {
		q.Exit()
		return ErrFreed
	}
	return nil
}

// Retain is Enter for a caller that knows the memory to be in use. It takes no lock.
func (q *Queue) Retain() { q.users.Add(1) }

// Exit undoes Enter or Retain.
func (q *Queue) Exit() {
	if q.users.Add(-1) == 0 {
		q.RetireOldest()
	}
}

// Freed reports whether Free has begun.
func (q *Queue) Freed() bool { return q.freed.Load() }

func (q *Queue) isOpenLocked() bool { return q.tracker.queues[q.member] == q }

// closeIfUnusedLocked gives back what a rank that has left holds, once nothing uses it.
func (q *Queue) closeIfUnusedLocked() {
	if q.users.Load() > 0 || q.countLocked()+q.recorded.length > 0 || !q.isOpenLocked() {
		return
	}
	delete(q.tracker.queues, q.member)
	q.leaveEndpointsLocked()
	q.history.SetRecorder(nil)
	q.onClose(q.tainted)
}

// Leave tells the sidecar, and gives up the handle's use of the rank's memory. Only a failed join, and a rank that
// Config.Keep has taken, need the call. `later` leaves the wait for the sidecar's answer, and the giving back of the memory,
// to another goroutine.
func (q *Queue) Leave(later bool) {
	await, leaving := q.sidecar.Leave(), &q.tracker.leaving
	if !later {
		q.finishLeaving(await())
		// The program may be about to look for what is left, or to unload the library.
		_ = shm.Wait{Limit: time.Second}.Until(func() bool { return leaving.Load() == 0 })
		return
	}
	leaving.Add(1)
	go func() {
		defer leaving.Add(-1)
		q.finishLeaving(await())
	}()
}

func (q *Queue) finishLeaving(unanswered *fault.Error) {
	defer q.Exit()
	q.tracker.mu.Lock()
	defer q.tracker.mu.Unlock()
	if unanswered == nil {
		q.left = true
	} else if q.tainted = true; q.recorded.length > 0 {
		// Only a failure takes a window back without the sidecar's help.
		q.failLocked(unanswered)
	}
	q.stopMovers(ErrFreed)
	for s := range q.recorded.all {
		if unanswered != nil {
			s.recording.letGo()
		}
		s.tryRetireLocked()
	}
}

func (q *Queue) stopMovers(cause *fault.Error) {
	for _, m := range q.movers {
		m.Stop(cause)
	}
}

// Stats returns what the rank's operations have done so far.
func (q *Queue) Stats() history.Stats {
	q.tracker.mu.Lock()
	defer q.tracker.mu.Unlock()
	q.retireOldestLocked()
	stats := q.history.Stats()
	if oldest := q.waited.first; oldest != nil {
		stats.Retired = oldest.mark - 1
	}
	for s := range q.recorded.all {
		s.passStepsLocked()
		if i := slices.IndexFunc(s.recording.steps, func(step Step) bool { return step.Waits }); i >= 0 {
			stats.Retired = min(stats.Retired, s.recording.steps[i].mark-1)
		}
	}
	return stats
}

// oneShotsLocked yields the submissions that run once and have not retired. The loop may retire the one that it has.
func (q *Queue) oneShotsLocked(yield func(*Submission) bool) {
	_ = q.waited.each(yield) && q.unwaited.each(yield)
}

// allLocked is oneShotsLocked and then the recorded submissions.
func (q *Queue) allLocked(yield func(*Submission) bool) {
	_ = q.waited.each(yield) && q.unwaited.each(yield) && q.recorded.each(yield)
}

// countLocked counts the submissions of oneShotsLocked.
func (q *Queue) countLocked() int { return q.waited.length + q.unwaited.length }

// anyLocked reports whether some submission of allLocked matches.
func (q *Queue) anyLocked(match func(*Submission) bool) bool {
	for s := range q.allLocked {
		if match(s) {
			return true
		}
	}
	return false
}
