package client

import (
	"errors"
	"time"

	"github.com/commsvc/commsvc/internal/cuda"
	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/shm"
	"github.com/commsvc/commsvc/streams"
)

// Synchronize waits for a stream's work, and returns the first error of its operations since the
// last call. `finished` is false if the stream may still have work.
func (p *Process) Synchronize(stream streams.Stream) (finished bool, err error) {
	var key streamKey
	switch s := stream.(type) {
	case *streams.Host:
		key, err = s, p.awaitHost(s)
	case streams.CUDA:
		key, err = p.awaitCUDA(s)
	}
	if err != nil {
		return false, err
	}

	p.mu.Lock()
	failures := p.streamFailures[key]
	delete(p.streamFailures, key)
	for _, f := range failures {
		f.seen = true
	}
	p.mu.Unlock()
	if len(failures) > 0 {
		return true, failures[0].report()
	}
	return true, nil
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
func (p *Process) awaitCUDA(stream streams.CUDA) (streamKey, error) {
	ctx, err := stream.Context()
	if err != nil {
		return nil, fault.From(err, fault.Arg)
	}
	var key streamKey
	err = ctx.Do(func() error {
		id, err := stream.ID()
		if err != nil {
			return err
		}
		key = cudaStreamID(id)
		backoff := shm.Backoff{Polled: true}
		for ; ; backoff.Pause() {
			if idle, err := cuda.Stream(stream).Idle(); idle || err != nil {
				return err
			}
			if backoff.Ticked() && p.env.Interrupted() {
				return errInterrupted
			}
		}
	})
	if errors.Is(err, streams.ErrCapturing) {
		return nil, fault.From(err, fault.Unsupported)
	}
	if _, ok := errors.AsType[*cuda.Error](err); ok {
		return nil, p.orphanContext(ctx, err)
	}
	return key, err
}

// orphanContext fails the operations on the streams of a context that has failed. Those streams
// will never say "ready", and other ranks should not wait for the timeout to learn that.
func (p *Process) orphanContext(ctx cuda.Context, err error) *fault.Error {
	cause := fault.New(fault.CUDA, "the stream's CUDA context has failed: %v", err)
	var stranded []*operation
	p.mu.Lock()
	for _, c := range p.comms {
		c.retireLocked()
		for _, o := range c.inflight {
			if o.context == ctx {
				stranded = append(stranded, o)
			}
		}
	}
	p.mu.Unlock()
	for _, o := range stranded {
		o.orphan(cause)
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
	if !c.drain(0) {
		return errInterrupted
	}
	c.p.mu.Lock()
	f := c.failure
	struck := f != nil && f.operation != ""
	c.p.mu.Unlock()
	if struck {
		return f.report()
	}
	return nil
}

// drain waits until the operations so far have retired, or have failed a while ago. It returns
// false if it is interrupted first. Until some rank is ready no other clock runs, so unless `limit`
// is 0, an operation fails if its stream takes longer than that to reach it.
func (c *Comm) drain(limit time.Duration) bool {
	last := c.Stats().Issued
	var oldest *operation
	var sinceFailure, ticks shm.Backoff
	for backoff := (shm.Backoff{Polled: true}); ; backoff.Pause() {
		c.p.mu.Lock()
		c.retireOldestLocked()
		if len(c.inflight) == 0 || c.inflight[0].sequence > last {
			c.p.mu.Unlock()
			return true
		}
		if c.inflight[0] != oldest {
			oldest = c.inflight[0]
			backoff.Reset()
		}
		failed, reached := c.failure != nil, oldest.slot.ReadyFor(0)
		c.p.mu.Unlock()

		switch {
		case failed:
			if sinceFailure.Waited() > leaveLimit {
				return true
			}
		case !ticks.Ticked():
		case c.p.env.Interrupted():
			return false
		case limit != 0 && !reached && backoff.Waited() > limit+grace:
			c.fail(fault.New(fault.Timeout, "its stream had not reached it %v after the communicator was freed", limit))
		case oldest.context != 0:
			if err := oldest.context.Check(); err != nil {
				_ = c.p.orphanContext(oldest.context, err)
			}
		}
	}
}
