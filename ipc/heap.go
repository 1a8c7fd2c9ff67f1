package ipc

import (
	"cmp"
	"errors"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/commsvc/commsvc/internal/cuda"
	"github.com/commsvc/commsvc/shm"
)

// Heap holds the memory that the library has allocated for the application, all of which the
// sidecar can map. The zero value is ready.
type Heap struct {
	Store shm.Store

	mu     sync.RWMutex
	host   []*Memory // by address
	device map[uintptr]cuda.Allocation
	lastID uint64
	used   atomic.Bool // whether host memory has ever been allocated
}

// hostID keeps the IDs of host memory apart from the driver's.
const hostID = 1 << 63

// AllocHost returns host memory.
func (h *Heap) AllocHost(bytes int) (uintptr, error) {
	segment, err := h.Store.Create(uint64(bytes))
	if err != nil {
		return 0, err
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	h.lastID++
	h.used.Store(true)
	m := &Memory{Allocation: cuda.Allocation{Start: segment.Addr(), Size: uint64(bytes), ID: hostID | h.lastID}, Segment: segment}
	i, _ := h.searchLocked(m.Start)
	h.host = slices.Insert(h.host, i, m)
	return m.Start, nil
}

// AllocDevice returns device memory of a context.
func (h *Heap) AllocDevice(ctx cuda.Context, bytes uint64) (addr uintptr, err error) {
	if err = ctx.Do(func() (err error) { addr, err = cuda.Alloc(bytes); return err }); err != nil {
		return 0, err
	}
	a, _ := cuda.Lookup(addr)
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.device == nil {
		h.device = map[uintptr]cuda.Allocation{}
	}
	h.device[addr] = a
	return addr, nil
}

// ErrNotAllocated is Free's error for an address that the heap has not given out.
var ErrNotAllocated = errors.New("it is not from commsvc_alloc, or it has been freed")

// Free frees memory of either kind. Freeing device memory blocks while any stream of the process waits.
func (h *Heap) Free(addr uintptr) error {
	h.mu.Lock()
	if i, found := h.searchLocked(addr); found {
		defer h.mu.Unlock()
		h.host[i].Segment.Purge()
		h.host[i].Segment.Close()
		h.host = slices.Delete(h.host, i, i+1)
		return nil
	}
	a, found := h.device[addr]
	delete(h.device, addr)
	h.mu.Unlock()
	if now, _ := cuda.Lookup(addr); !found || now.ID != a.ID {
		return ErrNotAllocated
	}
	return a.Context.Do(func() error { return cuda.Free(addr) })
}

func (h *Heap) searchLocked(addr uintptr) (int, bool) {
	return slices.BinarySearchFunc(h.host, addr, func(m *Memory, addr uintptr) int { return cmp.Compare(m.Start, addr) })
}

// find returns the host allocation that holds an address.
func (h *Heap) find(addr uintptr) *Memory {
	if !h.used.Load() {
		return nil
	}
	h.mu.RLock()
	defer h.mu.RUnlock()
	i, found := h.searchLocked(addr)
	if !found {
		i--
	}
	if i < 0 || addr >= h.host[i].End() {
		return nil
	}
	return h.host[i]
}

// live reports whether memory from Inspect is still allocated and mapped as it was.
func (h *Heap) live(m Memory) bool {
	if m.Segment != nil {
		now := h.find(m.Start)
		return now != nil && now.ID == m.ID
	}
	for piece := range m.pieces {
		if now, _ := cuda.Lookup(piece.Start); now.ID != piece.ID {
			return false
		}
	}
	return true
}
