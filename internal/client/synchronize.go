package client

import (
	"errors"
	"time"

	"github.com/commsvc/commsvc/internal/cuda"
	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/shm"
	"github.com/commsvc/commsvc/streams"
)

var errSyncInterrupted = fault.New(fault.Interrupted, "the wait for the stream was interrupted")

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
				return errSyncInterrupted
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
				return errSyncInterrupted
			}
		}
	})
	if errors.Is(err, streams.ErrCapturing) {
		return nil, fault.From(err, fault.Unsupported)
	}
	if _, ok := errors.AsType[*cuda.Error](err); ok {
		cause := fault.New(fault.CUDA, "the stream has failed: %v", err)
		p.orphanContext(ctx, cause)
		return nil, cause
	}
	return key, err
}

// orphanContext fails the operations on the streams of a context that has failed. Those streams
// will never say "ready", and other ranks should not wait for the timeout to learn that.
func (p *Process) orphanContext(ctx cuda.Context, cause *fault.Error) {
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
}
