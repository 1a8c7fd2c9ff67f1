package client

import (
	"errors"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/cuda"
	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/internal/wire"
	"github.com/commsvc/commsvc/shm"
	"github.com/commsvc/commsvc/streams"
)

// relay is the hand-off, for every kind of stream and memory: for each piece, stage the input, say
// "ready", wait for "done", and stage the output. A lane that stages nothing has one piece.
//
// `announced`, if set, runs after each "ready" and before its wait, with the count of ready pieces.
func (o *operation) relay(q streams.Queue, lane int, announced func(pieces uint32)) {
	pieces := o.call.Whole()
	if o.stages(lane) {
		pieces = o.call.Pieces(o.comm.size)
	}
	for k := uint32(0); k < pieces.Count() && !o.cancelled(); k++ {
		reached := k + 1
		if reached == pieces.Count() {
			reached = wire.All
		}
		offset, length := pieces.Span(k)
		o.stage(q, lane, collectives.Send, offset, length)
		q.Post(&o.slot.Ready[lane], reached)
		if announced != nil {
			announced(reached)
		}
		q.Wait(&o.slot.Done, reached)
		if !o.cancelled() {
			o.stage(q, lane, collectives.Recv, offset, length)
		}
	}
}

func (o *operation) cancelled() bool { return o.slot.State.Load() == wire.Cancelled }

// relayInline plays a lane on the calling goroutine, and then sets the flag that ends it.
func (o *operation) relayInline(lane int, announced func(uint32), finished *shm.Flag) {
	q := &streams.Inline{Bell: o.comm.bell, OnTick: o.comm.checkInterrupt}
	o.relay(q, lane, announced)
	if err := q.Flush(); err != nil {
		code := fault.Arg
		if _, ok := errors.AsType[*cuda.Error](err); ok {
			code = fault.CUDA
		}
		o.spoil(fault.New(code, "cannot copy a buffer: %v", err))
	}
	// The relay can end early, and the sidecar may still be using a buffer that is not staged.
	new(streams.Inline).Wait(&o.slot.Done, wire.All)
	finished.Store(1)
}

// announceInline returns relay's `announced` for a StreamLane that the CPU plays. Siblings wait for
// it only while it has driver calls to make.
func (o *operation) announceInline() func(uint32) {
	s := o.comm.siblings
	if s == nil {
		return nil
	}
	if o.stagesDevice() == 0 {
		s.announce(o, wire.All)
		return nil
	}
	return func(pieces uint32) { s.announce(o, pieces) }
}

func (o *operation) issueBlocking() error {
	c := o.comm
	o.stream = o
	c.order.Lock()
	err := o.post(nil)
	c.order.Unlock()
	if err != nil {
		return err
	}
	o.relayInline(wire.StreamLane, o.announceInline(), &o.slot.Passed)
	return o.outcome()
}

// outcome returns the operation's error, if it has failed so far.
func (o *operation) outcome() error {
	c := o.comm
	c.p.mu.Lock()
	spoiled := o.spoiled
	c.p.mu.Unlock()
	if spoiled {
		return c.failure.report()
	}
	return nil
}

func (o *operation) issueOnHost(stream *streams.Host) error {
	c := o.comm
	o.stream = stream
	c.order.Lock()
	defer c.order.Unlock()
	// Enqueued under p.mu, so that the order of tickets is the order of the stream.
	return o.post(func() {
		announced := o.announceInline()
		c.users++
		stream.Enqueue(func() {
			defer c.exit()
			o.relayInline(wire.StreamLane, announced, &o.slot.Passed)
		})
	})
}

// issueOnCUDA needs the stream's context. It enqueues everything on the caller's thread: while a
// stream waits, the driver can block any other thread's call behind the application's.
func (o *operation) issueOnCUDA(stream streams.CUDA) error {
	c := o.comm
	id, err := stream.ID()
	if err != nil {
		return c.refuse(o.call, err)
	}
	o.stream = cudaStreamID(id)
	for side := range o.buffers {
		if b := &o.buffers[side]; b.OnHost() {
			b.lane = wire.HelperLane
		}
	}

	c.order.Lock()
	defer c.order.Unlock()
	q := &streams.Enqueued{Stream: stream, HostBase: c.segment.Addr()}
	if q.DeviceBase, err = c.segment.Pin(); err != nil {
		return c.commit(o, fault.New(fault.CUDA, "cannot pin the communicator's flags: %v", err), nil)
	}
	if err := o.post(o.startHelperLocked); err != nil {
		return err
	}

	var announced func(uint32)
	if c.siblings != nil {
		announced = func(pieces uint32) {
			_ = q.Flush() // its error is kept
			c.siblings.announce(o, pieces)
			c.siblings.await(o, pieces)
		}
	}
	o.relay(q, wire.StreamLane, announced)
	if o.stages(wire.HelperLane) {
		q.Wait(&o.slot.Drained, 1)
	}
	q.Post(&o.slot.Passed, 1)
	if err := q.Flush(); err != nil {
		o.orphan(fault.New(fault.CUDA, "cannot enqueue on its stream: %v", err))
	}
	return o.outcome()
}

// startHelperLocked has a thread stage the operation's host buffers, once its stream gets there.
func (o *operation) startHelperLocked() {
	if !o.stages(wire.HelperLane) {
		return
	}
	o.comm.users++
	o.staging.helper.Enqueue(func() {
		defer o.comm.exit()
		backoff := shm.Backoff{Polled: true}
		for o.slot.Ready[wire.StreamLane].Load() == 0 && !o.cancelled() {
			backoff.Pause()
		}
		o.relayInline(wire.HelperLane, nil, &o.slot.Drained)
	})
}

// orphan fails an operation whose stream is broken.
func (o *operation) orphan(cause *fault.Error) {
	o.spoil(cause)
	o.comm.p.mu.Lock()
	defer o.comm.p.mu.Unlock()
	o.orphaned = true
}
