package client

import (
	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/client/operation"
	"github.com/commsvc/commsvc/internal/cuda"
	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/internal/pack"
	"github.com/commsvc/commsvc/streams"
)

// PrepareToPack loads the pack kernel into the thread's current context, if it has one and no stream waits.
func (p *Process) PrepareToPack() { p.loadPackKernel(cuda.CurrentContext(), &operation.Stream{}) }

// loadPackKernel is PrepareToPack for any context, or 0. A call that is about to use a CUDA stream must not wait for
// that, so then it does nothing unless the stream is idle. Whatever goes wrong, the driver's copies do the kernel's work.
func (p *Process) loadPackKernel(ctx cuda.Context, on *operation.Stream) {
	if ctx == 0 || pack.Loaded(ctx) || on.Capture.Active() {
		return
	}
	_ = ctx.Do(func() (err error) {
		idle := true
		if on.IsCUDA() {
			idle, err = cuda.Stream(on.CUDA).Idle()
		}
		if idle {
			p.tracker.WhileNoStreamWaits(false, func() { err = pack.Load() })
		}
		return err
	})
}

// inspect finds out what memory an operation's buffers are, and prepares for those that only this process can pack.
func (c *Comm) inspect(o *operation.Operation, w *Work) error {
	err := o.Inspect(&c.p.heap, &w.On, w.Pending...)
	for side := range o.Buffers {
		if b := &o.Buffers[side]; b.Map != nil && err == nil {
			c.p.loadPackKernel(b.Context, &w.On)
		}
	}
	return err
}

// prepareUserReduction gives a reduction with a user-defined operator its Combiner, and refuses device memory.
func (c *Comm) prepareUserReduction(name string, o *operation.Operation) error {
	for side := range o.Buffers {
		if b := &o.Buffers[side]; b.Context != 0 {
			return fault.New(fault.Unsupported, "%v, %s: %v is device memory, but a user-defined operator runs on the host: "+
				"copy the data there, or use a built-in operator", c, name, collectives.Side(side))
		} else if b.Reduction != nil {
			b.Combiner = pack.NewCombiner(&b.Buffer)
		}
	}
	return nil
}

// Pack does a call of commsvc_pack or commsvc_unpack in a stream's order.
func (p *Process) Pack(request pack.Request, stream streams.Stream) error {
	on, err := operation.Identify(stream)
	if err != nil {
		return fault.From(err, fault.Arg)
	}
	call, err := request.Check(func(name string, addr uintptr, bytes uint64) (cuda.Context, error) {
		return operation.ContextOf(&p.heap, name, addr, bytes, &on)
	})
	if err != nil || call.Part.Bytes == 0 {
		return err
	}
	if !call.Shape.Layout.Dense() {
		p.loadPackKernel(call.Owner, &on)
	}
	if on.Host != nil {
		on.Host.Enqueue(func() { call.RunOrExit(p.env.Print) })
		return nil
	}
	if on.IsCUDA() {
		if enqueued, err := call.TryEnqueue(on.Context, cuda.Stream(on.CUDA), on.Capture); enqueued || err != nil {
			return err
		}
		if _, err := p.Synchronize(stream); err != nil {
			return err
		}
	}
	return call.Run()
}
