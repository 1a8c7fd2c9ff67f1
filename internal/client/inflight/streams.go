package inflight

import (
	"cmp"
	"slices"
	"time"

	"github.com/commsvc/commsvc/internal/client/inflight/failure"
	"github.com/commsvc/commsvc/internal/client/operation"
	"github.com/commsvc/commsvc/internal/cuda"
	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/shm"
)

// blockedAfter is how long a wait for a stream lasts before it takes the errors that may be holding it from elsewhere.
const blockedAfter = 3 * shm.Tick

// Synchronize has `await` wait for a stream's work in the given way, and returns the first error of the stream's operations
// since the last call. `finished` is false if the stream may still have work.
func (t *Tracker) Synchronize(stream operation.StreamID, await func(shm.Wait) error) (finished bool, _ error) {
	caller := t.env.CurrentThread()
	t.mu.Lock()
	t.failures.BeginSynchronize(stream)
	t.mu.Unlock()

	var blocker *failure.Failure
	wait := shm.Wait{OnTick: func(waited time.Duration) error {
		t.mu.Lock()
		blocker = cmp.Or(blocker, t.failures.TellBlockers(stream, caller, waited >= blockedAfter))
		t.mu.Unlock()
		return t.env.CheckInterrupt(waited)
	}}
	err := await(wait)
	if err == nil {
		// A kernel may let its stream pass before the sidecar has recorded the outcome.
		err = t.poll(wait, func() bool {
			last := t.lastWaitOn[stream]
			return last == nil || last.Flags.Passed.Load() == 0 || last.doneLocked()
		})
	}

	t.mu.Lock()
	if t.failures.Any() {
		t.forgetGraphsLocked()
	}
	failures := t.failures.EndSynchronize(stream, caller, err == nil)
	t.mu.Unlock()
	// An interrupted call may have released the stream too, so a failure comes first.
	var first error
	for _, f := range failures {
		first = cmp.Or(first, t.Report(f))
	}
	return err == nil, cmp.Or(first, t.Report(blocker), err)
}

// OrphanContext fails the operations on the streams of a context that has failed, and returns their error. Those streams will
// never set Ready, and other ranks should not wait for the timeout to learn that.
func (t *Tracker) OrphanContext(ctx cuda.Context, err error) *fault.Error {
	cause := fault.New(fault.CUDA, "the stream's CUDA context has failed: %v", err)
	inContext := func(step Step) bool { return step.On.Context == ctx }
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, q := range t.queues {
		q.retireAllLocked()
		for _, s := range slices.Collect(q.allLocked) {
			switch {
			case s.retired:
			case !s.Recorded:
				if s.On.Context == ctx || s.waiter.Context == ctx {
					s.orphanLocked(cause)
				}
			case s.On.Context == ctx || !s.passStepsLocked() && slices.ContainsFunc(s.recording.steps, inContext):
				q.failLocked(cause)
				s.abandonStepsLocked(inContext)
				s.holds.Tell()
			}
		}
	}
	return cause
}

// streamsMayWait reports whether any CUDA stream of the process may be waiting for an operation. With `unseen`, that includes
// the graphs and kernels that can come to without a call.
func (t *Tracker) streamsMayWait(unseen bool) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	// A stream's last submission is not enough, since threads that share the stream enqueue their waits in any order.
	for _, q := range t.queues {
		for s := range q.oneShotsLocked {
			// A request holds no stream, but one that has not reached it may be in a wait of the program's own.
			if (s.waiter.IsCUDA() || s.On.IsCUDA() && s.Flags.Ready.Load() == 0) && !s.tryRetireLocked() {
				return true
			}
		}
	}
	if t.recordings == 0 {
		return false
	}
	t.forgetGraphsLocked()
	for _, q := range t.queues {
		for s := range q.recorded.all {
			if !s.passStepsLocked() || unseen && s.recording.canReplay() {
				return true
			}
		}
	}
	return false
}

// WhileNoStreamWaits implements devicepath.Streams.
func (t *Tracker) WhileNoStreamWaits(justSynchronized bool, f func()) bool {
	t.noNewWaits.Lock()
	defer t.noNewWaits.Unlock()
	if t.streamsMayWait(!justSynchronized) {
		return false
	}
	f()
	return true
}

// AdmitWait comes between the bookkeeping of a CUDA stream's wait and its enqueueing. So WhileNoStreamWaits either knows of the
// wait, or returns before it.
func (t *Tracker) AdmitWait() {
	t.noNewWaits.RLock()
	defer t.noNewWaits.RUnlock()
}
