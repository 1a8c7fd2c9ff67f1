// Package inflight follows every submission of a process from its posting to its retirement, and ends every wait when
// something fails. A submission is a batch of operations that share one set of flags. Plain calls, requests, groups, graphs
// and persistent operations all go through this one state machine, whose state lies in the slots (see layout.Slot):
//
//	state    shown by               entered by
//	posted   State is Posted        the caller, in Post, which gives the operations their place in the call order
//	ready    Ready                  the stream that starts the submission, once the inputs are in place
//	claimed  State is Claimed       the sidecar, by compare-and-swap. Only now may it touch the buffers. A Mover needs no claim.
//	done     Finished, then Done    the sidecar, and only on success
//	failed   State is Cancelled     this package, by compare-and-swap, so never while an operation is claimed
//	retired  Submission.retired     this package, once Ready, Done and the waiter's Passed are all set
//
// A recorded submission goes from done back to posted after each run, and retires when nothing can start it again.
//
// A failed submission is *stopped* once neither the sidecar nor a Mover can touch its buffers, and *held* until the program
// has been told (see package failure). When it is stopped and not held, releaseLocked sets Done in the sidecar's place. Each
// submission has one deadline, which the monitor checks.
//
// Tracker.mu guards all that is not atomic or constant. It is never held during a driver call or a wait, so an abort always
// works. Under it the package may take the locks of link, staging and history, and never the other way round.
package inflight

import (
	"sync"
	"sync/atomic"

	"github.com/commsvc/commsvc/internal/client/inflight/failure"
	"github.com/commsvc/commsvc/internal/client/operation"
	"github.com/commsvc/commsvc/internal/client/program"
	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/shm"
)

// Tracker holds the queues of a process's ranks. They share its lock, because a failure spreads along streams from one
// communicator to another. It is a link.Handler.
type Tracker struct {
	env *program.Env
	// announcements is rung when a submission that other endpoints may wait for has been posted or announced.
	announcements shm.Flag
	// addingGraph is held while a graph is added, and noNewWaits by WhileNoStreamWaits. Both come before mu.
	addingGraph sync.Mutex
	noNewWaits  sync.RWMutex
	// leaving counts the queues that are freed, and wait for the sidecar in the background.
	leaving atomic.Int32

	mu        sync.Mutex
	queues    map[uint64]*Queue // by member
	failures  *failure.Registry
	endpoints map[Communicator]*endpoints
	graphs    map[uint64]*Graph // by capture
	// lastWaitOn has the last submission that each CUDA stream has to wait for, until that retires.
	lastWaitOn      map[operation.StreamID]*Submission
	recordings      int    // how many have not retired
	lastTicket      uint64 // tickets order all that the process puts on streams
	lastCallersWait uint32
	monitoring      bool
}

// NewTracker returns a tracker without queues.
func NewTracker(env *program.Env) *Tracker {
	return &Tracker{
		env: env, failures: failure.NewRegistry(env.Print), queues: map[uint64]*Queue{}, endpoints: map[Communicator]*endpoints{},
		graphs: map[uint64]*Graph{}, lastWaitOn: map[operation.StreamID]*Submission{},
	}
}

func (t *Tracker) nextTicketLocked() uint64 {
	t.lastTicket++
	return t.lastTicket
}

// IsLive reports whether a member has a queue that has not been freed.
func (t *Tracker) IsLive(member uint64) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.queues[member] != nil && !t.queues[member].Freed()
}

// Failed fails the communicators of some members in one step.
func (t *Tracker) Failed(members []uint64, cause *fault.Error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	var queues []*Queue
	for _, member := range members {
		if q := t.queues[member]; q != nil {
			queues = append(queues, q)
		}
	}
	t.failLocked(queues, cause, nil)
}

// Warned prints the sidecar's warning for a member, without waiting for standard error.
func (t *Tracker) Warned(member uint64, text string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if q := t.queues[member]; q != nil {
		go t.env.Print("commsvc warning: " + q.history.String() + ": " + text)
	}
}

// Exiting says that the process is about to exit successfully, perhaps without freeing its communicators. They go on
// working until it does. If it returns false, the program has never been told of a failure, and must exit with an error instead.
func (t *Tracker) Exiting() (succeeds bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if !t.failures.MayExitSuccessfully() {
		return false
	}
	for _, q := range t.queues {
		q.mailbox.Exiting.Store(true)
	}
	return true
}

// reportAndUnlock returns a failure, which may be nil, for the calling thread to see.
func (t *Tracker) reportAndUnlock(f *failure.Failure) error {
	if f == nil {
		t.mu.Unlock()
		return nil
	}
	awaitPrint, err := f.ReturnTo(t.env.CurrentThread()), f.Err()
	t.mu.Unlock()
	awaitPrint()
	return err
}

// poll is a wait's condition that needs the lock.
func (t *Tracker) poll(w shm.Wait, holdsLocked func() bool) error {
	return w.Until(func() bool {
		t.mu.Lock()
		defer t.mu.Unlock()
		return holdsLocked()
	})
}
