package engine

import (
	"errors"
	"iter"
	"math/bits"
	"os"
	"slices"
	"time"

	"github.com/commsvc/commsvc/internal/cuda"
	"github.com/commsvc/commsvc/shm"
)

const (
	// earlyPatience bounds the wait of a kernel that is launched before its ranks are ready.
	earlyPatience = 100 * time.Microsecond
	// A kernel that faults leaves no report, so its stream is asked this often.
	askEvery = 10 * time.Millisecond

	// Beyond this, a kernel gains more from all its blocks than it loses by two more launches.
	enclosedBytes = 32 << 20

	gateCount  = 32
	gateStride = 128 // a line of the GPU's cache
)

// gates is what an executor needs for jobs that release their ranks' streams by themselves. It serves
// the first context that asks.
type gates struct {
	ctx     cuda.Context
	states  uintptr
	page    *shm.Segment
	reports *[gateCount]shm.Flag
	shift   uintptr // from a report's address to the GPU's
	taken   uint32
	asked   time.Time
}

// Gated is jobs that have been started with beacons.
type Gated int

// Pass is how a job meets its ranks' streams.
type Pass struct {
	Context cuda.Context // of the beacons
	Beacons []cuda.Beacon
	// Early says that the ranks may not be ready yet.
	Early bool
}

// StartGated begins jobs that light their beacons when all have run, unless it cannot be done so.
// Wait does not cover them: poll their Verdict, or Settle.
func (e *Executor) StartGated(jobs iter.Seq[Job], pass Pass) (_ Gated, started bool, _ error) {
	s := &e.gates
	index := bits.TrailingZeros32(^s.taken)
	if index == gateCount || !e.compileFor(pass.Context, jobs) || !s.open(pass.Context) {
		return 0, false, nil
	}
	l := lane{ctx: pass.Context, kind: urgent}
	gate := cuda.Gate{State: s.states + uintptr(index*gateStride), Report: s.reports[index].Addr() + s.shift}
	if pass.Early {
		l.kind, gate.Patience = ahead, earlyPatience
	}
	if len(e.launches) == 0 {
		e.newLaunch(l, reduction{kernel: mover})
	}
	if only := e.launches[0].program; len(e.launches) == 1 && only.Longest() <= enclosedBytes && only.Enclose(gate, pass.Beacons) {
		only.Narrow()
	} else if l.kind = bulk; !e.surround(gate, pass.Beacons) {
		return 0, false, nil
	}
	s.taken |= 1 << index
	s.reports[index].Store(uint32(cuda.Pending))
	return Gated(index), true, e.onLane(l, func(g *gpu) error { return e.launchOn(g.stream, g.kernels) })
}

// surround gives the launches an empty one that lights the beacons, and if need be one that waits for them.
func (e *Executor) surround(gate cuda.Gate, beacons []cuda.Beacon) bool {
	empty, waits := reduction{kernel: mover}, gate.Patience != 0
	for i := 0; waits && i < len(e.launches); i++ {
		e.launches[i].program.Enclose(cuda.Gate{State: gate.State}, nil)
	}
	if waits {
		e.newLaunch(lane{}, empty).Enclose(cuda.Gate{State: gate.State, Patience: gate.Patience}, beacons)
		e.launches = slices.Insert(e.launches[:len(e.launches)-1], 0, e.launches[len(e.launches)-1])
	}
	gate.Patience = 0
	return e.newLaunch(lane{}, empty).Enclose(gate, beacons)
}

// Verdict tells what has become of a job. Once that is not Pending, it must not be asked again.
func (e *Executor) Verdict(job Gated) (v cuda.Verdict, err error) {
	s := &e.gates
	if v = cuda.Verdict(s.reports[job].Load()); v != cuda.Pending {
		s.taken &^= 1 << job
	} else if time.Since(s.asked) > askEvery {
		s.asked = time.Now()
		for _, g := range e.gpus {
			err = errors.Join(err, g.ctx.Do(func() error { _, err := g.stream.Idle(); return err }))
		}
	}
	return v, err
}

// Settle returns when no gated job is running or waiting.
func (e *Executor) Settle() {
	for _, g := range e.gpus {
		if e.gates.taken != 0 {
			_ = g.drain(e.Pause) // Verdict reports it
		}
	}
}

// open reports whether the gates can be used in a context.
func (s *gates) open(ctx cuda.Context) bool {
	if s.ctx != 0 {
		return s.ctx == ctx && s.reports != nil
	}
	s.ctx = ctx
	return ctx.Do(func() (err error) {
		if s.page, err = shm.Create("gates", os.Getpagesize()); err != nil {
			return err
		}
		pinned, err := cuda.Pin(s.page.Addr(), os.Getpagesize())
		if err != nil {
			return err
		}
		if s.states, err = cuda.Alloc(gateCount * gateStride); err != nil {
			return err
		}
		// No other work is on the legacy stream, and the page is still zeros.
		var legacy cuda.Stream
		if err = errors.Join(legacy.Copy(s.states, s.page.Addr(), gateCount*gateStride), legacy.Synchronize()); err == nil {
			s.reports, s.shift = shm.View[[gateCount]shm.Flag](s.page), pinned-s.page.Addr()
		}
		return err
	}) == nil
}

func (s *gates) close() {
	if s.page != nil {
		_ = s.ctx.Do(func() error { return errors.Join(cuda.Unpin(s.page.Addr()), cuda.Free(s.states)) })
		s.page.Close()
	}
}
