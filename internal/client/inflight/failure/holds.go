package failure

import (
	"slices"

	"github.com/commsvc/commsvc/internal/client/operation"
	"github.com/commsvc/commsvc/internal/client/program"
	"github.com/commsvc/commsvc/shm"
)

// streamFailure says that a Failure has cost operations which one thread has put on one stream.
type streamFailure struct {
	*Failure
	stream operation.StreamID
	thread program.Thread
	// told says that the program knows. Until then, later operations on the stream fail too.
	told bool
	// due says that the program counts as told because a call that waits is to return the failure, whatever a poll has
	// done meanwhile.
	due bool
	// holds says that the stream is held. holdEnded is closed when that ends.
	holds     bool
	holdEnded chan struct{}
	heldFor   shm.Stopwatch
	// synchronizedBy lists the threads to which a synchronization of the stream has returned the failure.
	synchronizedBy []program.Thread
}

// endHold reports whether the stream was held.
func (s *streamFailure) endHold() bool {
	held := s.holds
	if s.holds = false; held {
		close(s.holdEnded)
	}
	return held
}

// Holds is the failures of the streams that wait for one submission. The zero value has none.
type Holds struct {
	failures []*streamFailure
	// ErrorDue says that the call which enqueues the submission returns its error, so a later strike holds nothing.
	ErrorDue bool
}

// Waiter is who waits for a submission.
type Waiter struct {
	// Stream is 0 for a blocking caller, which returns the error itself.
	Stream operation.StreamID
	Thread program.Thread
	// InKernel says that the wait is in a kernel. That is not held, since it gets the error's code.
	InKernel bool
}

// Strike records that a failure has cost an operation of the submission, and holds its waiter's stream if need be.
func (h *Holds) Strike(f *Failure, operation string, waiter Waiter) {
	if f.Strike(operation); waiter.Stream == 0 {
		return
	}
	s := f.onStream(waiter)
	if !s.told && !s.holds && f.rank.policy != Release && !waiter.InKernel {
		s.holds, s.holdEnded = true, make(chan struct{})
	}
	if !slices.Contains(h.failures, s) {
		// A persistent operation can be waited for any number of times.
		h.failures = slices.DeleteFunc(h.failures, func(s *streamFailure) bool { return s.told })
		if h.failures = append(h.failures, s); h.ErrorDue {
			h.Tell()
		}
	}
}

// onStream returns the failure's record for a stream and a thread, which it makes the first time.
func (f *Failure) onStream(waiter Waiter) *streamFailure {
	r := f.rank.registry
	for _, s := range r.byStream[waiter.Stream] {
		if s.Failure == f && s.thread == waiter.Thread {
			return s
		}
	}
	s := &streamFailure{Failure: f, stream: waiter.Stream, thread: waiter.Thread}
	if f.rank.policy != HoldUntilFree {
		s.due = !f.knownTo(s.thread) && f.rank.waiters+r.synchronizing[s.stream] > 0
		s.told = f.knownTo(s.thread) || s.due
	}
	r.byStream[s.stream] = append(r.byStream[s.stream], s)
	return s
}

// Holder returns the latest failure that holds a stream, with a channel that is closed when that hold ends; or nil.
func (h *Holds) Holder() (_ *Failure, ended <-chan struct{}) {
	for _, s := range slices.Backward(h.failures) {
		if s.holds {
			return s.Failure, s.holdEnded
		}
	}
	return nil, nil
}

// Held reports whether the submission's streams must not go on.
func (h *Holds) Held() bool {
	f, _ := h.Holder()
	return f != nil
}

// Tell is for a call that returns the submission's error to the thread that waits for it.
func (h *Holds) Tell() {
	if len(h.failures) > 0 {
		h.failures[0].rank.registry.tell(func(s *streamFailure) bool { return slices.Contains(h.failures, s) })
	}
}
