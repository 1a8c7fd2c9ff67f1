package engine

import (
	"errors"
	"sync"

	"github.com/commsvc/commsvc/internal/cuda"
	"github.com/commsvc/commsvc/internal/cuda/kernels"
)

// modules holds each context's loading of the kernels, as a func() (cuda.Module, error).
var modules sync.Map

// Prepare loads the kernels into a context, once. That can take a second the first time on a
// machine, so it is best done before any rank waits.
func Prepare(ctx cuda.Context) (cuda.Module, error) {
	load, _ := modules.LoadOrStore(ctx, sync.OnceValues(func() (module cuda.Module, err error) {
		err = ctx.Do(func() error {
			module, err = cuda.LoadModule(kernels.PTX)
			return err
		})
		return module, err
	}))
	return load.(func() (cuda.Module, error))()
}

// gpu is an executor's own stream in one context. That stream never waits for anything, so no
// driver call of the sidecar can deadlock.
type gpu struct {
	ctx     cuda.Context
	stream  cuda.Stream
	kernels map[string]cuda.Kernel
}

// on runs f with ctx current.
func (e *Executor) on(ctx cuda.Context, f func(*gpu) error) error {
	return ctx.Do(func() error {
		if e.gpus[ctx] == nil {
			stream, err := cuda.NewStream()
			if err != nil {
				return err
			}
			if e.gpus == nil {
				e.gpus = map[cuda.Context]*gpu{}
			}
			e.gpus[ctx] = &gpu{ctx, stream, map[string]cuda.Kernel{}}
		}
		return f(e.gpus[ctx])
	})
}

func (g *gpu) close() { _ = g.ctx.Do(g.stream.Destroy) }

func (g *gpu) kernel(name string) (cuda.Kernel, error) {
	if k, ok := g.kernels[name]; ok {
		return k, nil
	}
	module, err := Prepare(g.ctx)
	if err != nil {
		return 0, err
	}
	k, err := module.Kernel(name)
	if err == nil {
		g.kernels[name] = k
	}
	return k, err
}

// drain waits until the stream is idle or its context has failed.
func (e *Executor) drain(g *gpu) error {
	for {
		if idle, err := g.stream.Idle(); idle || err != nil {
			return err
		}
		if e.Pause != nil {
			e.Pause()
		}
	}
}

// runFused runs the whole plan in one launch, or in as few as its addresses need.
func (e *Executor) runFused(ctx cuda.Context, job Job) error {
	return e.on(ctx, func(g *gpu) error {
		return errors.Join(e.launchPlan(g, job), e.drain(g))
	})
}

func (e *Executor) launchPlan(g *gpu, job Job) error {
	r := reductionOf(job.Call)
	kernel, err := g.kernel(r.kernel)
	if err != nil {
		return err
	}
	e.program.Reset(job.Bytes, int32(r.op))
	for _, step := range e.plan {
		if !e.step.bind(step, job) {
			continue
		}
		for !e.program.Add(e.step.from, e.step.to) {
			if err := g.stream.Launch(kernel, &e.program); err != nil {
				return err
			}
			e.program.Reset(job.Bytes, int32(r.op))
		}
	}
	if e.program.Empty() {
		return nil
	}
	return g.stream.Launch(kernel, &e.program)
}
