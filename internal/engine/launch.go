package engine

import (
	"errors"
	"slices"
	"strings"

	"github.com/commsvc/commsvc/internal/cuda"
)

// hold puts a compiled job's launches behind those that wait for the next drain. Jobs that are started
// together share a launch where they can, since one costs more than a short job.
func (e *Executor) hold() error {
	// The launches of one job must keep their order.
	kind := urgent
	if slices.ContainsFunc(e.launches, func(l launch) bool { return l.program.Longest() > shortBytes }) {
		kind = bulk
	}
	for i := range e.launches {
		next := &e.launches[i]
		next.lane.kind = kind
		err := e.enqueue(next.lane, func(g *gpu) (err error) {
			if g.heldFor != next.kernel || !g.held.Append(next.program) {
				err = g.launchHeld()
				g.held, next.program, g.heldFor = next.program, g.held, next.kernel
			}
			return err
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// launchHeld needs the context.
func (g *gpu) launchHeld() (err error) {
	kernel, kernels := g.heldFor, g.kernels
	if g.heldFor = ""; kernel == "" {
		return nil
	}
	if strings.HasPrefix(kernel, partialPrefix) {
		if g.partials == nil {
			if g.partials, err = loadedPartials.once(g.ctx, loadPartials); err != nil {
				return err
			}
		}
		kernels = g.partials
	}
	return g.stream.Launch(kernels[kernel], g.held)
}

// compileFor is compile for a job that must be all on one lane of a context, or have no data.
func (e *Executor) compileFor(ctx cuda.Context, job Job, r reduction) bool {
	if e.findLanes(job) {
		return len(e.lanes) == 1 && e.lanes[0].ctx == ctx && e.compile(job, r)
	}
	e.launches = e.launches[:0]
	return !slices.ContainsFunc(job.Buffers, func(b [2]Buffer) bool { return b[0].Addr != 0 || b[1].Addr != 0 })
}

func (e *Executor) launchOn(s cuda.Stream, kernels Kernels) error {
	for _, l := range e.launches {
		if err := s.Launch(kernels[l.kernel], l.program); err != nil {
			return err
		}
	}
	return nil
}

// MostRanksOnStream is the most for which Enqueue's programs always have room.
const MostRanksOnStream = 128

// Enqueue puts a job on the caller's own stream. All its buffers must be dense and in the current context.
func (e *Executor) Enqueue(job Job, ctx cuda.Context, s cuda.Stream, kernels Kernels) error {
	if !e.compileFor(ctx, job, reductionOf(job)) {
		return errors.New("the operation does not fit a kernel")
	}
	return e.launchOn(s, kernels)
}
