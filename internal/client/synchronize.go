package client

import (
	"cmp"
	"errors"
	"slices"
	"time"

	"github.com/commsvc/commsvc/internal/cuda"
	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/shm"
	"github.com/commsvc/commsvc/streams"
)

// Synchronize waits for a stream's work, and returns the first error of its operations since the
// last call. `finished` is false if the stream may still have work.
func (p *Process) Synchronize(stream streams.Stream) (finished bool, err error) {
	t, err := targetOf(stream)
	if _, broken := errors.AsType[*cuda.Error](err); broken && t.onCUDA() {
		return false, p.orphanContext(t.context, err)
	}
	if err != nil {
		return false, refusal(err)
	}
	if t.capture.Active() {
		return false, fault.New(fault.Arg, "the stream is capturing a graph, so it has nothing to wait for: end the capture first")
	}
	me := p.currentThread()
	p.mu.Lock()
	p.synchronizing[t.id]++
	p.tellWaiterLocked(func(s *streamFailure) bool { return s.stream == t.id })
	p.mu.Unlock()

	// The stream may also lie behind a graph, an event or a hardware queue that a failure holds.
	var blocker *failure
	var waited shm.Stopwatch
	onTick := func() error {
		p.mu.Lock()
		long := waited.Elapsed() >= blockedAfter
		p.tellLocked(func(s *streamFailure) bool {
			blocks := s.holds && (s.stream == everyStream && t.onCUDA() && (s.thread == me || long) || long && s.thread == me && me != noThread)
			if blocks {
				blocker = cmp.Or(blocker, s.failure)
			}
			return blocks
		})
		p.mu.Unlock()
		if p.env.Interrupted() {
			return errInterrupted
		}
		return nil
	}
	switch s := stream.(type) {
	case *streams.Host:
		err = awaitHost(s, onTick)
	case streams.CUDA:
		if err = p.awaitCUDA(t.context, cuda.Stream(s), onTick); err == nil {
			err = p.awaitVerdicts(t.id)
		}
	}
	finished = err == nil

	p.mu.Lock()
	if p.synchronizing[t.id]--; p.synchronizing[t.id] == 0 {
		delete(p.synchronizing, t.id)
	}
	failures := p.takeFailuresLocked(t, me, finished)
	p.mu.Unlock()
	if finished {
		p.equipIfWanted(t)
	}
	// An interrupted call may have released the stream too, so a failure comes first.
	var first error
	for _, f := range append(failures, blocker) {
		first = cmp.Or(first, f.report())
	}
	return finished, cmp.Or(first, err)
}

// blockedAfter is how long a wait for a stream lasts before it takes the errors that may be holding it from elsewhere.
const blockedAfter = 3 * shm.Tick

// takeFailuresLocked returns the failures on a stream that Synchronize has yet to return to this thread. Each stays
// until the thread that has enqueued the work has had it, and a graph's for as long as a later replay can fail.
func (p *Process) takeFailuresLocked(t target, me thread, finished bool) (failures []*failure) {
	if len(p.streamFailures) == 0 {
		return nil
	}
	for _, s := range p.streamFailures[t.id] {
		if !slices.Contains(s.returnedTo, me) && (s.sticky() || s.due || !s.returned || s.thread == me && me != noThread && !s.knownTo(me)) {
			failures = append(failures, s.failure)
		}
		if finished {
			s.returnedTo, s.due = append(s.returnedTo, me), s.due && s.comm.waiters > 0
		}
	}
	p.forgetGraphsLocked()
	p.forgetLocked(func(s *streamFailure) bool {
		if s.stream == everyStream {
			return s.told && s.returned && (s.comm.freed || !s.comm.blindLocked())
		}
		return s.stream == t.id && finished && s.thread == me
	})
	for _, s := range p.streamFailures[everyStream] {
		if t.onCUDA() {
			failures = append(failures, s.failure)
		}
	}
	p.tellLocked(func(s *streamFailure) bool { return s.stream == everyStream && t.onCUDA() && s.thread == me })
	return failures
}

func awaitHost(stream *streams.Host, onTick func() error) error {
	reached := stream.Mark()
	for {
		select {
		case <-reached:
			return nil
		case <-time.After(shm.Tick):
			if err := onTick(); err != nil {
				return err
			}
		}
	}
}

// awaitCUDA polls, because nothing can interrupt the driver's own wait.
func (p *Process) awaitCUDA(ctx cuda.Context, stream cuda.Stream, onTick func() error) error {
	err := ctx.Do(func() error {
		for backoff := (shm.Backoff{Polled: true}); ; backoff.Pause() {
			if idle, err := stream.Idle(); idle || err != nil {
				return err
			}
			if !backoff.Ticked() {
				continue
			}
			if err := onTick(); err != nil {
				return err
			}
		}
	})
	if _, ok := errors.AsType[*cuda.Error](err); ok {
		return p.orphanContext(ctx, err)
	}
	return err
}

// orphanContext fails the operations on the streams of a context that has failed. Those streams
// will never say "ready", and other ranks should not wait for the timeout to learn that.
func (p *Process) orphanContext(ctx cuda.Context, err error) *fault.Error {
	cause := fault.New(fault.CUDA, "the stream's CUDA context has failed: %v", err)
	var stranded []*handoff
	p.mu.Lock()
	for _, c := range p.comms {
		c.retireLocked()
		for h := range c.inflightLocked {
			if h.on.context == ctx || h.waiter.context == ctx {
				h.kept, stranded = true, append(stranded, h)
			}
		}
		inContext := func(s step) bool { return s.on.context == ctx }
		for h := range c.recordingsLocked {
			if h.passStepsLocked(); h.on.context == ctx || slices.ContainsFunc(h.recording.steps, inContext) {
				c.failLocked(cause)
				h.abandonStepsLocked(inContext)
				h.tellLocked()
			}
		}
	}
	p.mu.Unlock()
	for _, h := range stranded {
		h.orphan(cause)
	}
	return cause
}

// Synchronize waits until their streams have passed the rank's operations so far, and returns the
// communicator's error if that has cost an operation.
func (c *Comm) Synchronize() error {
	if err := c.enter(); err != nil {
		return err
	}
	defer c.exit()
	c.beginTelling()
	drained := c.drain(0, nil)

	c.p.mu.Lock()
	f, due := c.failure, c.endTellingLocked()
	if f == nil || f.operation == "" {
		f = cmp.Or(due, c.truncationForLocked(c.p.currentThread()))
	}
	c.p.mu.Unlock()
	if f == nil && !drained {
		return errInterrupted
	}
	return f.report()
}

// drain waits until the operations so far have retired, or have failed a while ago. It returns
// false if it is interrupted first. Until some rank is ready no other clock runs, so unless `limit`
// is 0, an operation fails if its stream takes longer than that to reach it.
// With a filter, it waits only for the hand-offs of the operations that match.
func (c *Comm) drain(limit time.Duration, filter func(*operation) bool) bool {
	c.p.mu.Lock()
	remaining := slices.AppendSeq(slices.Collect(c.inflightLocked), c.recordingsLocked)
	remaining = slices.DeleteFunc(remaining, func(h *handoff) bool { return filter != nil && !slices.ContainsFunc(h.ops, filter) })
	for _, h := range remaining {
		h.kept = true
		h.flags.Awaited.Store(true)
		h.beginWaitLocked()
	}
	c.p.mu.Unlock()
	defer func(all []*handoff) {
		c.p.mu.Lock()
		defer c.p.mu.Unlock()
		for _, h := range all {
			h.endWaitLocked()
		}
	}(remaining)

	var sinceFailure, ticks shm.Backoff
	var turn uint32
	for backoff := (shm.Backoff{Polled: true}); ; backoff.Pause() {
		c.p.mu.Lock()
		for len(remaining) > 0 && remaining[0].settledLocked() {
			remaining = remaining[1:]
			backoff.Reset()
		}
		if len(remaining) == 0 || c.holdsUntilFree && c.holdsLocked() {
			c.p.mu.Unlock()
			return true
		}
		oldest := remaining[0]
		failed, reached := c.failure != nil, oldest.flags.Ready.Load() > 0
		uncollected := oldest.recording == nil && !oldest.attached && oldest.spoiled == nil && oldest.doneLocked()
		on := oldest.on
		if r := oldest.recording; r != nil && len(r.steps) > 0 {
			if on = r.steps[0].on; turn != r.steps[0].turn {
				turn = r.steps[0].turn
				backoff.Reset()
			}
		}
		c.p.mu.Unlock()

		switch {
		case uncollected:
			oldest.collect()
		case failed:
			if sinceFailure.Waited() > leaveLimit {
				// The operation has no result, even if the sidecar has yet to let go of it.
				c.p.mu.Lock()
				c.failure.strikeLocked(oldest.ops[0].Label())
				c.p.mu.Unlock()
				return true
			}
		case !ticks.Ticked():
		case c.p.env.Interrupted():
			return false
		case limit != 0 && !reached && backoff.Waited() > limit+grace:
			c.fail(fault.New(fault.Timeout, "its stream had not reached it %v after the call that frees its communicator or window", limit))
		case on.onCUDA():
			if err := on.context.Check(); err != nil {
				_ = c.p.orphanContext(on.context, err)
			}
		}
	}
}

// settledLocked reports whether all that calls have started of the hand-off is over.
func (h *handoff) settledLocked() bool {
	if h.comm.retireIfOverLocked(h) || h.recording == nil {
		return h.retired
	}
	// A kernel may have taken the wait.
	return h.passStepsLocked() && (h.recording.kernels || h.ranLocked())
}
