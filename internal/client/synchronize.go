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
	switch s := stream.(type) {
	case *streams.Host:
		err = p.awaitHost(s)
	case streams.CUDA:
		if err = p.awaitCUDA(t.context, cuda.Stream(s)); err == nil {
			err = p.awaitVerdicts(t.id)
		}
	}
	if err != nil {
		return false, err
	}

	p.mu.Lock()
	for _, c := range p.comms {
		c.retireWaitedLocked()
	}
	failures := slices.DeleteFunc(p.streamFailures[t.id], func(f *failure) bool { return f.seen && !f.sticky() })
	delete(p.streamFailures, t.id)
	if blind := p.streamFailures[everyStream]; t.onCUDA() && len(blind) > 0 {
		// These stay for as long as a later replay can fail.
		p.forgetGraphsLocked()
		blind = slices.DeleteFunc(p.streamFailures[everyStream], func(f *failure) bool { return f.seen && (f.comm.freed || !f.comm.blindLocked()) })
		failures, p.streamFailures[everyStream] = append(failures, blind...), blind
	}
	p.mu.Unlock()
	p.equipIfWanted(t)
	for _, f := range failures {
		err = cmp.Or(err, f.report())
	}
	return true, err
}

func (p *Process) awaitHost(stream *streams.Host) error {
	reached := stream.Mark()
	for {
		select {
		case <-reached:
			return nil
		case <-time.After(shm.Tick):
			if p.env.Interrupted() {
				return errInterrupted
			}
		}
	}
}

// awaitCUDA polls, because nothing can interrupt the driver's own wait.
func (p *Process) awaitCUDA(ctx cuda.Context, stream cuda.Stream) error {
	err := ctx.Do(func() error {
		for backoff := (shm.Backoff{Polled: true}); ; backoff.Pause() {
			if idle, err := stream.Idle(); idle || err != nil {
				return err
			}
			if backoff.Ticked() && p.env.Interrupted() {
				return errInterrupted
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
	if !c.drain(0, nil) {
		return errInterrupted
	}
	c.p.mu.Lock()
	f := c.failure
	if f == nil || f.operation == "" {
		f = c.truncation
	}
	c.p.mu.Unlock()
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
	}
	c.p.mu.Unlock()

	var sinceFailure, ticks shm.Backoff
	var turn uint32
	for backoff := (shm.Backoff{Polled: true}); ; backoff.Pause() {
		c.p.mu.Lock()
		for len(remaining) > 0 && remaining[0].settledLocked() {
			remaining = remaining[1:]
			backoff.Reset()
		}
		if len(remaining) == 0 {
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
