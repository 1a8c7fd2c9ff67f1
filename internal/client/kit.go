package client

import (
	"errors"
	"time"

	"github.com/commsvc/commsvc/internal/cuda"
	"github.com/commsvc/commsvc/internal/cuda/kernels"
	"github.com/commsvc/commsvc/internal/engine"
	"github.com/commsvc/commsvc/ipc"
	"github.com/commsvc/commsvc/shm"
	"github.com/commsvc/commsvc/streams"
)

// kit is what the library has in one of the application's contexts, to be quicker than it can without.
//
// Loading blocks for as long as any stream of the process waits or works. So it is done only when none
// seems to, and until then operations do without.
type kit struct {
	context cuda.Context
	mps     bool

	// Guarded by p.mu.
	parts       [2]kitPart
	tries       int
	freeBeacons []uint32

	// Constant once their part is loaded.
	ferry, linger, vigil cuda.Kernel
	beacons              ipc.Memory
	plans                engine.Kernels
}

type kitPart struct{ wanted, loaded, broken bool }

// The parts of a kit.
const (
	rankKernels = iota
	planKernels
)

const (
	// The first few calls that lack a part wait this long for their streams to become idle.
	patientTries = 4
	idlePatience = 2 * time.Millisecond
)

// kitOf returns the kit of a stream's context, which may have nothing loaded.
func (p *Process) kitOf(on target) *kit {
	p.mu.Lock()
	k := p.kits[on.contextID]
	p.mu.Unlock()
	if k != nil {
		return k
	}
	device, err := on.context.Device()
	k = &kit{context: on.context, mps: err == nil && device.UnderMPS()}
	if err != nil || !device.TakesHostPointers() {
		k.parts = [2]kitPart{{broken: true}, {broken: true}}
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.kits[on.contextID] == nil {
		p.kits[on.contextID] = k
	}
	return p.kits[on.contextID]
}

// equip reports whether a part is loaded, and loads it if that is safe and the streams are idle.
func (p *Process) equip(k *kit, part int, ons ...target) bool {
	state := &k.parts[part]
	p.mu.Lock()
	state.wanted = true
	loaded, possible, patience := state.loaded, false, time.Duration(0)
	if possible = !loaded && !state.broken && !p.waitsLocked(); possible && k.tries < patientTries {
		k.tries, patience = k.tries+1, idlePatience
	}
	p.mu.Unlock()
	if !possible {
		return loaded
	}
	_ = k.context.Do(func() error {
		if !becomeIdle(ons, patience) {
			return nil
		}
		p.loading.Lock()
		defer p.loading.Unlock()
		p.mu.Lock()
		loaded, possible = state.loaded, !state.broken && !p.waitsLocked()
		p.mu.Unlock()
		if !loaded && possible {
			loaded = k.load(part, &p.heap) == nil
			p.mu.Lock()
			state.loaded, state.broken = loaded, !loaded
			p.mu.Unlock()
		}
		return nil
	})
	return loaded
}

func becomeIdle(ons []target, patience time.Duration) bool {
	for backoff := (shm.Backoff{Polled: true}); len(ons) > 0; {
		switch idle, err := cuda.Stream(ons[0].stream.(streams.CUDA)).Idle(); {
		case idle:
			ons = ons[1:]
		case err != nil || backoff.Waited() >= patience:
			return false
		default:
			backoff.Pause()
		}
	}
	return true
}

// awaitLoading comes between the bookkeeping of a wait and its enqueueing. So a loader either knows of
// the wait, or finishes before it.
func (p *Process) awaitLoading() {
	p.loading.RLock()
	defer p.loading.RUnlock()
}

// load needs the context. It launches each kernel once, since a first launch can block as loading does.
func (k *kit) load(part int, heap *ipc.Heap) (err error) {
	s, err := cuda.NewStream()
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, s.Destroy()) }()
	if part == planKernels {
		if k.plans, err = engine.LoadKernels(); err != nil {
			return err
		}
		return k.plans.Warm(s)
	}
	module, err := cuda.LoadModule(kernels.RankPTX)
	if err != nil {
		return err
	}
	for name, kernel := range map[string]*cuda.Kernel{"ferry": &k.ferry, "linger": &k.linger, "keep_vigil": &k.vigil} {
		if *kernel, err = module.Kernel(name); err != nil {
			return err
		}
	}
	if k.mps {
		return errors.Join(k.allocateBeacons(heap), s.KeepVigil(k.vigil, cuda.Vigil{}))
	}
	return errors.Join(s.Ferry(k.ferry, &cuda.FerryLoad{}), s.Linger(k.linger, 0, 0, 0))
}

// equipCurrentContext is for a join, when the application most likely has nothing running.
func (c *Comm) equipCurrentContext() {
	if ctx := cuda.CurrentContext(); c.kernels && ctx != 0 {
		if id, err := ctx.ID(); err == nil {
			c.p.equip(c.p.kitOf(target{context: ctx, contextID: id}), rankKernels)
		}
	}
}

// equipIfWanted is for when a stream has just been seen idle.
func (p *Process) equipIfWanted(on target) {
	for part := range 2 {
		p.mu.Lock()
		k := p.kits[on.contextID]
		wanted := on.onCUDA() && k != nil && k.parts[part].wanted
		p.mu.Unlock()
		if wanted {
			p.equip(k, part)
		}
	}
}
