package engine

import (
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

// lane names one of an executor's streams. It has one in each context, unless it slices by rank.
type lane struct {
	ctx  cuda.Context
	rank int
}

// gpu is a lane's stream. That stream never waits for anything, so no driver call of the sidecar
// can deadlock.
type gpu struct {
	ctx     cuda.Context
	stream  cuda.Stream
	kernels map[string]cuda.Kernel
	busy    bool // not seen idle since it was last given work
}

// enqueue runs f with the lane's context current. Wait covers whatever f puts on the stream.
func (e *Executor) enqueue(l lane, f func(*gpu) error) error {
	return l.ctx.Do(func() error {
		g := e.gpus[l]
		if g == nil {
			stream, err := cuda.NewStream()
			if err != nil {
				return err
			}
			if e.gpus == nil {
				e.gpus = map[lane]*gpu{}
			}
			g = &gpu{ctx: l.ctx, stream: stream, kernels: map[string]cuda.Kernel{}}
			e.gpus[l] = g
		}
		if !g.busy {
			g.busy, e.busy = true, append(e.busy, g)
		}
		return f(g)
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
func (g *gpu) drain(pause func()) error {
	return g.ctx.Do(func() error {
		for {
			if idle, err := g.stream.Idle(); idle || err != nil {
				return err
			}
			if pause != nil {
				pause()
			}
		}
	})
}
