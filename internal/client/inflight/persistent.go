package inflight

import (
	"errors"
	"slices"

	"github.com/commsvc/commsvc/internal/client/operation"
	"github.com/commsvc/commsvc/internal/client/program"
	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/shm"
)

// Step is a start or a wait of a persistent operation, on its stream. Outside graphs, the steps take turns: each waits
// until the Turn flag shows the one before, and then sets it to its own number.
type Step struct {
	On    operation.Stream
	Waits bool
	// Turn is the step's number, or 0 if it is captured. Follows says that the step before is on another stream, and
	// may not have been passed.
	Turn    uint32
	Follows bool
	// Replayable says that a graph or a kernel may run the submission too.
	Replayable bool
	// Launches says that the step is a start with a kernel of the device path.
	Launches bool

	thread program.Thread
	ticket uint64
	mark   uint64 // as a Submission's, for a wait
	run    uint32
	// dead says that the step's stream will never pass it.
	dead bool
}

// Persistent is a recorded submission whose runs the program starts and waits for by calls.
type Persistent struct{ s *Submission }

// Persistent returns that view of a recorded submission.
func (s *Submission) Persistent() Persistent { return Persistent{s} }

// Check reports whether a start or a wait is to be taken.
func (p Persistent) Check(on *operation.Stream, waits bool) (needed bool, _ error) {
	s := p.s
	q, r, t := s.queue, s.recording, s.lock()
	if earlier := t.failures.Untold(on.ID); earlier != nil && !waits {
		t.failLocked([]*Queue{q}, earlier.Consequence(), earlier)
	}
	if f := q.failures.Sticky(); f != nil && !waits {
		f.Strike(s.Ops[0].Label())
		t.failures.TellCaller(on.ID, t.env.CurrentThread())
		return false, t.reportAndUnlock(f)
	}
	defer t.mu.Unlock()
	switch {
	case r.kernels:
		return true, nil
	case r.started && !waits:
		return false, q.history.Refuse("persistent_start", errors.New("its previous start has not been waited for"))
	case r.started && r.capture != on.Capture.ID:
		return false, q.history.Refuse("persistent_wait", errors.New("a start and its wait must be in the same capture, or both outside any"))
	}
	return r.started == waits, nil
}

// Begin numbers a step, which the graph captures unless that is nil. `then`, if set, runs under the lock at that moment.
// The caller must put the step on its stream, and then call End.
func (p Persistent) Begin(step *Step, graph *Graph, then func()) {
	s := p.s
	r, t := s.recording, s.lock()
	defer t.mu.Unlock()
	r.started, r.capture, step.thread = !step.Waits, step.On.Capture.ID, t.env.CurrentThread()
	if graph != nil {
		graph.holdLocked(s, step.thread)
	} else {
		p.addLocked(step)
	}
	if step.Replayable = r.canReplay(); then != nil {
		then()
	}
}

func (p Persistent) addLocked(step *Step) {
	s, r := p.s, p.s.recording
	step.Follows = !s.passStepsLocked() && r.steps[len(r.steps)-1].On.ID != step.On.ID
	if r.turn++; step.Waits {
		step.mark = s.queue.history.AddIssued(1)
	} else {
		r.starts++
	}
	step.ticket, step.Turn, step.run = s.queue.tracker.nextTicketLocked(), r.turn, r.starts
	if r.steps = append(r.steps, *step); s.stopped {
		s.strikeStepLocked(*step)
	}
	if f := s.Flags; step.Launches && !r.uncounted && (f.Enqueued.Load() == step.run-1 || s.succeededLocked(step.run-1)) {
		f.Enqueued.Store(step.run)
		s.queue.mailbox.Doorbell(s.Ops[0].Index).Store(1)
	}
}

// End returns the error of a step that has been put on its stream, if its run is known not to succeed.
func (p Persistent) End(step *Step) error {
	s, q := p.s, p.s.queue
	if !step.Waits && q.endpoint != nil {
		q.tracker.announcements.Ring()
	}
	if q.cause.Load() == nil {
		return nil
	}
	t := s.lock()
	if !s.recording.abandoned && s.succeededLocked(step.run) {
		return t.reportAndUnlock(nil)
	}
	q.failures.Sticky().Strike(s.Ops[0].Label())
	s.holds.Tell()
	return t.reportAndUnlock(q.failures.Sticky())
}

// CheckBlocked is called once in each shm.Tick while the caller itself takes a step. It returns the reason to give up, if any.
func (p Persistent) CheckBlocked(step *Step) error {
	s := p.s
	s.queue.CheckInterrupt()
	defer s.lock().mu.Unlock()
	// After that, a stopped submission can only be waiting for another stream to take its turn.
	if s.holds.Tell(); s.stopped && int32(s.Flags.Turn.Load()+1-step.Turn) < 0 {
		return s.queue.cause.Load()
	}
	return nil
}

// Abandon fails a step that could not be taken.
func (p Persistent) Abandon(step *Step, cause *fault.Error) {
	s, q := p.s, p.s.queue
	defer s.lock().mu.Unlock()
	q.failLocked(cause)
	s.recording.abandoned = true
	s.strikeLocked(q.failures.Sticky(), s.Ops[0], step.On.ID, step.thread)
	q.tracker.spreadLocked(q.failures.Sticky(), step.On.ID, step.ticket)
	s.abandonStepsLocked(func(other Step) bool { return other.Turn == step.Turn })
}

// AwaitHostSteps returns when no step on a host stream has a driver call left to make, which could queue behind the wait of
// a CUDA stream.
func (p Persistent) AwaitHostSteps() {
	s, q := p.s, p.s.queue
	if s.StagesDevice() {
		_ = q.tracker.poll(shm.Wait{OnTick: q.FailOnInterrupt}, func() bool {
			s.passStepsLocked()
			return q.cause.Load() != nil || !slices.ContainsFunc(s.recording.steps, func(step Step) bool { return !step.On.IsCUDA() })
		})
	}
}

// HasRun reports whether a wait would need nothing more from any stream of this rank, or any other rank's call.
func (p Persistent) HasRun() bool {
	defer p.s.lock().mu.Unlock()
	return p.s.ranLocked()
}

// HeldErr returns the communicator's error if that holds a stream of the submission, and so would keep HasRun false for ever.
func (p Persistent) HeldErr() error {
	t := p.s.lock()
	if !p.s.holds.Held() {
		return t.reportAndUnlock(nil)
	}
	return t.reportAndUnlock(p.s.queue.failures.Sticky())
}

// NeedsWait reports whether the last start has not been waited for, and still can be.
func (p Persistent) NeedsWait() bool {
	q, r := p.s.queue, p.s.recording
	defer p.s.lock().mu.Unlock()
	return r.started && !r.kernels && q.cause.Load() == nil && !q.Freed()
}

func (s *Submission) ranLocked() bool {
	r := s.recording
	if r.started && r.capture != 0 {
		return true // and the wait is refused
	}
	return s.passStepsLocked() && (!r.started && !r.kernels || s.Flags.Done.Load() >= s.Through(0))
}

// passStepsLocked forgets the steps that have been passed, and reports whether that is all of them.
func (s *Submission) passStepsLocked() bool {
	r := s.recording
	for ; len(r.steps) > 0; r.steps = r.steps[1:] {
		if step := &r.steps[0]; int32(s.Flags.Turn.Load()-step.Turn) < 0 {
			if !step.dead {
				return false
			}
			s.Flags.Turn.Store(step.Turn)
		}
	}
	return true
}

// abandonStepsLocked gives up on the steps that match, of a submission whose communicator has failed.
func (s *Submission) abandonStepsLocked(match func(Step) bool) {
	for i, step := range s.recording.steps {
		if match(step) {
			s.recording.steps[i].dead = true
			s.queue.tainted = s.queue.tainted || step.On.IsCUDA()
		}
	}
}

// strikeStepLocked fails the stream of a wait whose run has no result.
func (s *Submission) strikeStepLocked(step Step) {
	if f := s.queue.failures.Sticky(); step.Waits && !s.succeededLocked(step.run) {
		s.strikeLocked(f, s.Ops[0], step.On.ID, step.thread)
		s.queue.tracker.spreadLocked(f, step.On.ID, step.ticket)
	}
}
