package inflight

import (
	"time"

	"github.com/commsvc/commsvc/internal/client/operation"
	"github.com/commsvc/commsvc/internal/layout"
	"github.com/commsvc/commsvc/shm"
)

// recording is the state of a submission that is posted once and runs many times: in a graph, or as a persistent
// operation. The exposure of a window is recorded too, and never runs. layout.Slot has the steps of a run.
type recording struct {
	// These keep the submission: the application's handle, a device handle, and the graphs that hold its steps.
	handle, kernels bool
	graphs          int
	// uncounted says that the submission may have had runs that no call has seen.
	uncounted bool
	// replayed says that a graph or a kernel has reached the submission since its communicator failed.
	replayed bool
	// dropping says that the sidecar has been asked to forget the submission.
	dropping bool

	// The starts and waits of a persistent operation, outside graphs.
	turn, starts uint32
	steps        []Step // those that streams have yet to pass
	started      bool   // and not waited for
	capture      uint64 // of that start, or 0
	abandoned    bool   // a step could not be taken
}

// canReplay reports whether the submission can run without a call, and so on any CUDA stream.
func (r *recording) canReplay() bool { return r.graphs > 0 || r.kernels }

func (r *recording) letGo() { r.handle, r.kernels = false, false }

func (q *Queue) canReplayLocked() bool {
	return !q.recorded.each(func(s *Submission) bool { return !s.recording.canReplay() })
}

func (s *Submission) beginRecordedLocked(graph *Graph) {
	q, f := s.queue, s.Flags
	for _, flag := range [...]*shm.Flag{&f.Ready, &f.Done, &f.Turn, &f.Starting, &f.Waiting, &f.Error, &f.Overdue} {
		flag.Store(0)
	}
	f.Passed.Store(1)
	f.Runs.Store(0)
	f.Enqueued.Store(0)
	f.Follows.Store(0)
	f.Dropped.Store(false)
	f.Awaited.Store(true)
	f.ResetWait(s.IsRequest || s.recording.handle)
	q.recorded.push(s)
	q.tracker.recordings++
	if graph != nil {
		graph.holdLocked(s, s.thread)
		graph.linkLocked(s)
		s.waiter, s.attached = s.On, !s.IsRequest
	}
	for _, o := range s.Ops {
		q.pairings.number(posted{o, s})
	}
}

// succeededLocked reports whether the run with this number is known to have finished.
func (s *Submission) succeededLocked(run uint32) bool {
	return !s.recording.uncounted && int32(s.Flags.Runs.Load()-run) >= 0
}

// dropLocked takes the next step in retiring a recorded submission that nothing keeps, and reports whether it is over.
func (s *Submission) dropLocked() bool {
	q, r := s.queue, s.recording
	if !s.passStepsLocked() || r.canReplay() || r.handle && !q.left {
		return false
	}
	if !r.dropping && !q.left && q.cause.Load() == nil {
		r.dropping = true
		q.mailbox.Posted.Push(layout.Drop | s.Ops[0].Index)
		q.sidecar.Ring()
	}
	return (q.left || s.stopped || s.Flags.Dropped.Load()) && !s.isTouchedLocked()
}

// strikeReplayLocked fails every CUDA stream once a graph has reached a submission of a failed communicator, since
// nothing says on which stream that was launched.
func (s *Submission) strikeReplayLocked() {
	q, r, f := s.queue, s.recording, s.Flags
	reached := r.graphs > 0 && f.Ready.Load()|f.Starting.Load()|f.Waiting.Load()|f.Overdue.Load() != 0
	if !r.replayed && (reached || r.kernels && r.graphs == 0) {
		r.replayed = true
		s.strikeLocked(q.failures.Sticky(), s.Ops[0], operation.EveryStream, s.thread)
		q.tracker.spreadLocked(q.failures.Sticky(), operation.EveryStream, 0)
	}
}

// GiveToKernels says that the application's kernels have a handle of the recorded submission.
func (s *Submission) GiveToKernels() {
	t, r := s.lock(), s.recording
	defer t.mu.Unlock()
	if r.kernels, r.uncounted = true, true; r.graphs == 0 {
		s.thread = t.env.CurrentThread()
	}
	// A kernel does not say when it waits.
	s.Flags.Detached.Store(false)
}

// LetGo ends the hold of a recorded submission's handles.
func (s *Submission) LetGo() {
	defer s.lock().mu.Unlock()
	s.recording.letGo()
	s.tryRetireLocked()
}

// Withdraw is LetGo, and returns when nothing of the library's touches the submission's buffers.
func (s *Submission) Withdraw() {
	q := s.queue
	s.LetGo()
	// The submission may retire at any time, and the queue must not close under the checks.
	q.Retain()
	defer q.Exit()
	_ = q.tracker.poll(shm.Wait{OnTick: func(waited time.Duration) error {
		q.CheckOverdue(waited)
		return nil
	}}, s.tryRetireLocked)
}
