package inflight

import (
	"slices"
	"time"

	"github.com/commsvc/commsvc/internal/client/operation"
	"github.com/commsvc/commsvc/internal/client/program"
	"github.com/commsvc/commsvc/internal/cuda"
	"github.com/commsvc/commsvc/shm"
)

// failedPatience bounds the wait for a failed communicator's streams. What is still in use after that is given back later.
const failedPatience = time.Second

// Synchronize waits until their streams have passed the rank's operations so far, and returns the communicator's error if
// that has cost an operation.
func (q *Queue) Synchronize() error {
	if err := q.Enter(); err != nil {
		return err
	}
	defer q.Exit()
	t := q.tracker
	q.beginTelling()
	interrupted := (&drain{queue: q}).run()
	t.mu.Lock()
	if err := t.reportAndUnlock(q.failures.EndSynchronize(t.env.CurrentThread())); err != nil {
		return err
	}
	return interrupted
}

func (q *Queue) beginTelling() {
	q.tracker.mu.Lock()
	defer q.tracker.mu.Unlock()
	q.failures.BeginWait()
}

// WhileTelling runs a call that will return the communicator's error, or that ends the program's use of its results.
// No stream is held for the communicator meanwhile.
func (q *Queue) WhileTelling(call func()) {
	q.beginTelling()
	defer func() {
		q.tracker.mu.Lock()
		defer q.tracker.mu.Unlock()
		q.failures.EndWait()
	}()
	call()
}

// DrainWindow waits for the rank's operations on a window that is being freed. The caller must return any error.
func (q *Queue) DrainWindow(window uint32) {
	q.WhileTelling(func() { q.drainToFree(func(o *operation.Operation) bool { return o.Access.Window == window }) })
}

// drainToFree cannot give up, so an interrupt fails the communicator.
func (q *Queue) drainToFree(filter func(*operation.Operation) bool) {
	for (&drain{queue: q, filter: filter, freeing: true}).run() != nil {
		q.Fail(program.ErrInterrupted)
	}
}

// Free waits for the rank's operations, and leaves. It returns the error of a failed operation if no call has yet.
// `closeFastPaths` is called when no new call can begin. With `hurries`, a rank that has nothing left does not wait for
// the sidecar, unless it is the last of its process.
func (q *Queue) Free(closeFastPaths func(), hurries bool) error {
	t := q.tracker
	t.mu.Lock()
	if q.freed.Swap(true) {
		t.mu.Unlock()
		return ErrFreed
	}
	q.failures.BeginFree()
	t.mu.Unlock()
	closeFastPaths()
	q.drainToFree(nil)

	t.mu.Lock()
	unreported := q.failures.EndFree()
	t.forgetGraphsLocked()
	lingers := q.canReplayLocked()
	q.lingers = lingers
	hurries = hurries && q.cause.Load() == nil && q.countLocked()+q.recorded.length == 0 && len(t.queues)-int(t.leaving.Load()) > 1
	reusable := hurries && q.keep != nil && !q.posted && q.users.Load() == 1
	q.reusable = reusable
	t.mu.Unlock()
	if kept := reusable && q.keep(); !kept && !lingers {
		q.Leave(hurries)
	}
	return t.Report(unreported)
}

// drain is a wait until a rank's operations so far have retired, or have failed a while ago.
type drain struct {
	queue *Queue
	// filter, if set, limits the wait to the submissions that have an operation which matches.
	filter func(*operation.Operation) bool
	// freeing says that an operation fails if its stream takes longer than the timeout to reach it. Until some rank is
	// ready, no other clock runs.
	freeing bool

	remaining    []*Submission
	context      cuda.Context // of the stream that the oldest of those is waiting for
	sinceFailure shm.Stopwatch
}

// run returns an error if the caller is interrupted.
func (d *drain) run() error {
	t := d.queue.tracker
	t.mu.Lock()
	for s := range d.queue.allLocked {
		if d.filter == nil || slices.ContainsFunc(s.Ops, d.filter) {
			s.Retain()
			s.Flags.Awaited.Store(true)
			s.beginWaitLocked()
			d.remaining = append(d.remaining, s)
		}
	}
	t.mu.Unlock()
	defer func(all []*Submission) {
		t.mu.Lock()
		defer t.mu.Unlock()
		for _, s := range all {
			s.deadline.freeing = false
			s.endWaitLocked()
			s.Release()
		}
	}(d.remaining)

	return shm.Wait{OnTick: d.check}.Until(func() bool {
		over, uncollected := d.advance()
		for ; uncollected != nil; over, uncollected = d.advance() {
			uncollected.owner.Collect()
		}
		return over
	})
}

// advance reports whether the wait is over. Otherwise it may return a request whose second half the caller must do.
func (d *drain) advance() (over bool, uncollected *Submission) {
	q := d.queue
	q.tracker.mu.Lock()
	defer q.tracker.mu.Unlock()
	for len(d.remaining) > 0 && d.remaining[0].settledLocked() {
		d.remaining[0].deadline.freeing, d.remaining = false, d.remaining[1:]
	}
	if len(d.remaining) == 0 || q.failures.HoldsUntilFree() {
		return true, nil
	}
	oldest := d.remaining[0]
	oldest.deadline.freeing = oldest.deadline.freeing || d.freeing
	if d.context = oldest.On.Context; oldest.Recorded && len(oldest.recording.steps) > 0 {
		d.context = oldest.recording.steps[0].On.Context
	}
	switch f := q.failures.Sticky(); {
	case !oldest.Recorded && !oldest.attached && oldest.failed == nil && oldest.doneLocked():
		return false, oldest
	case f != nil && d.sinceFailure.Elapsed() > failedPatience:
		// The operation has no result, even if the sidecar has yet to let go of it.
		f.Strike(oldest.Ops[0].Label())
		return true, nil
	}
	return false, nil
}

// check looks for an interrupt, and for a CUDA context whose streams will never go on.
func (d *drain) check(waited time.Duration) error {
	t := d.queue.tracker
	if d.queue.cause.Load() != nil {
		return nil //nolint:nilerr // the wait ends by itself, after failedPatience
	}
	if err := t.env.CheckInterrupt(waited); err != nil || d.context == 0 {
		return err
	}
	if err := d.context.Check(); err != nil {
		_ = t.OrphanContext(d.context, err)
	}
	return nil
}

// settledLocked reports whether all that calls have started of the submission is over.
func (s *Submission) settledLocked() bool {
	if s.tryRetireLocked() || !s.Recorded {
		return s.retired
	}
	// A kernel may have taken the wait.
	return s.passStepsLocked() && (s.recording.kernels || s.ranLocked())
}
