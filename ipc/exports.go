package ipc

import (
	"maps"
	"sync"
	"sync/atomic"
	"time"

	"github.com/commsvc/commsvc/internal/cuda"
)

// sweepEvery bounds how long the sidecar holds memory that the application has freed.
const sweepEvery = 500 * time.Millisecond

// Offer is a device allocation on its way to the sidecar.
type Offer struct {
	Region uint32
	GPU    cuda.UUID
	Handle cuda.IPCHandle
	Size   uint64
}

// Export is what became of an allocation: a region of the sidecar, or the reason why not.
type Export struct {
	Region  uint32
	Refusal string
	start   uintptr
}

// Exports remembers the allocations that a process has shared with one sidecar, by buffer id,
// because an address comes back after a free and an id never does.
type Exports struct {
	// Withdraw tells the sidecar to drop a region.
	Withdraw func(region uint32)

	regions atomic.Uint32
	// sweeping is held through a sweep, so that a withdrawal cannot be overtaken by the offer of the
	// next allocation at the same address.
	sweeping sync.Mutex

	mu     sync.Mutex
	known  map[uint64]Export
	timer  *time.Timer
	closed bool
}

// NewRegion returns a region number that has not been used.
func (e *Exports) NewRegion() uint32 { return e.regions.Add(1) }

// Share returns the region of m's allocation. The first time, it calls deliver, which returns the
// sidecar's reason to refuse, if any.
func (e *Exports) Share(m Memory, deliver func(Offer) (refusal string, err error)) (Export, error) {
	switch {
	case m.Managed:
		return Export{Refusal: "it is managed memory"}, nil
	case !m.Exportable:
		return Export{Refusal: "its allocator does not support CUDA IPC (a memory pool, or virtual memory)"}, nil
	}
	e.mu.Lock()
	export, ok := e.known[m.ID]
	e.mu.Unlock()
	if ok {
		return export, nil
	}

	// A new allocation often follows a free, and the application may need that memory back.
	e.sweep()
	export = Export{start: m.Start}
	offer, err := e.offer(m)
	if err != nil {
		export.Refusal = "it cannot be exported: " + err.Error()
	} else if export.Refusal, err = deliver(offer); err != nil {
		e.Withdraw(offer.Region)
		return Export{}, err
	}
	if export.Refusal == "" {
		export.Region = offer.Region
	}
	return e.remember(m.ID, export), nil
}

func (e *Exports) offer(m Memory) (Offer, error) {
	offer := Offer{Region: e.NewRegion(), Size: m.Size}
	err := m.Context.Do(func() (err error) {
		if offer.GPU, err = cuda.UUIDAt(m.Ordinal); err == nil {
			offer.Handle, err = cuda.Export(m.Start)
		}
		return err
	})
	return offer, err
}

// remember returns export, or that of another thread which has shared the allocation meanwhile.
func (e *Exports) remember(id uint64, export Export) Export {
	e.mu.Lock()
	earlier, raced := e.known[id]
	if !raced {
		if e.known == nil {
			e.known = map[uint64]Export{}
		}
		e.known[id] = export
		e.schedule()
	}
	e.mu.Unlock()
	if raced {
		e.withdraw(export)
		return earlier
	}
	return export
}

func (e *Exports) withdraw(export Export) {
	if export.Region != 0 {
		e.Withdraw(export.Region)
	}
}

// schedule needs mu.
func (e *Exports) schedule() {
	if e.timer != nil || e.closed || len(e.known) == 0 {
		return
	}
	e.timer = time.AfterFunc(sweepEvery, func() {
		e.sweep()
		e.mu.Lock()
		defer e.mu.Unlock()
		e.timer = nil
		e.schedule()
	})
}

// sweep withdraws the allocations that have been freed. The driver reports no free, so it asks.
func (e *Exports) sweep() {
	e.sweeping.Lock()
	defer e.sweeping.Unlock()
	e.mu.Lock()
	known := maps.Clone(e.known)
	e.mu.Unlock()
	for id, export := range known {
		if a, ok := cuda.Lookup(export.start); ok && a.ID == id {
			continue
		}
		e.mu.Lock()
		delete(e.known, id)
		e.mu.Unlock()
		e.withdraw(export)
	}
}

// Close stops the sweeps. The sidecar drops the regions when the connection ends.
func (e *Exports) Close() {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.closed = true
	if e.timer != nil {
		e.timer.Stop()
	}
}
