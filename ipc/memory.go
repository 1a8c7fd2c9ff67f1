// Package ipc makes one process's buffers reachable by another: it exports and imports memory, and
// provides the segments through which everything else is staged.
//
// Like every Go package outside bindings/go, it is not a public interface.
package ipc

import (
	"errors"
	"fmt"
	"sync/atomic"

	"github.com/commsvc/commsvc/internal/cuda"
	"github.com/commsvc/commsvc/shm"
)

// Memory describes the allocation that a buffer lies in. Its Context is 0 exactly for host memory.
type Memory struct {
	// Allocation holds the buffer's first byte.
	cuda.Allocation
	// More has the further pieces of a buffer in virtual memory.
	More []cuda.Allocation
	// Segment is set for host memory from a Heap, which also has a Start, a Size and an ID.
	Segment *shm.Segment
}

// OnHost reports whether the CPU must move the buffer's bytes.
func (m *Memory) OnHost() bool { return m.Context == 0 }

func (m *Memory) last() *cuda.Allocation {
	if len(m.More) > 0 {
		return &m.More[len(m.More)-1]
	}
	return &m.Allocation
}

func (m *Memory) pieces(yield func(cuda.Allocation) bool) {
	for i, more := 0, yield(m.Allocation); more && i < len(m.More); i++ {
		more = yield(m.More[i])
	}
}

// Holds reports whether a range lies within the memory's first piece, and that is device memory.
func (m *Memory) Holds(addr uintptr, bytes uint64) bool {
	offset := uint64(addr - m.Start)
	return m.Context != 0 && offset < m.Size && bytes <= m.Size-offset
}

// WhyPrivate returns why no other process can map the memory, or "".
func (m *Memory) WhyPrivate() string {
	switch {
	case m.Segment != nil, m.Allocator == cuda.Plain && m.Exportable:
		return ""
	case m.OnHost():
		return "it is host memory, and not from commsvc_alloc"
	case m.Allocator == cuda.Managed:
		return "it is managed memory"
	case m.Allocator == cuda.Pooled:
		return "it is from a memory pool (cudaMallocAsync), which does not support CUDA IPC"
	}
	for piece := range m.pieces {
		switch {
		case piece.Ordinal != m.Ordinal:
			return "it is virtual memory that spans several GPUs"
		case piece.Exportable:
		case piece.Allocator == cuda.Virtual:
			return "it is virtual memory that was created without CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR"
		default:
			return "its allocator does not support CUDA IPC"
		}
	}
	return ""
}

// ErrUnknown is Inspect's error for an address that neither the driver nor the CPU knows.
var ErrUnknown = errors.New("live host or device memory")

// Inspect finds out what memory a buffer lies in. It returns an error if part of the buffer is not allocated.
func (h *Heap) Inspect(addr uintptr, bytes uint64) (m Memory, err error) {
	err = h.InspectInto(&m, 0, addr, bytes)
	return m, err
}

// InspectInto is Inspect for a zero Memory. `live` is 0, or a context that is known to be alive, which may save some driver calls.
func (h *Heap) InspectInto(m *Memory, live cuda.Context, addr uintptr, bytes uint64) error {
	var found bool
	if own := h.find(addr); own != nil {
		*m = *own
	} else if m.Allocation, found = cuda.Lookup(addr); !found {
		if err := shm.Probe(addr, bytes); err != nil {
			return fmt.Errorf("is not %d bytes of %w: %w", bytes, ErrUnknown, err)
		}
		return nil
	}
	// Each piece of virtual memory can be unmapped or replaced at any time.
	for m.Allocator == cuda.Virtual && uint64(m.last().End()-addr) < bytes {
		next, _ := cuda.Lookup(m.last().End())
		if next.Allocator != cuda.Virtual || next.Start != m.last().End() {
			break
		}
		m.More = append(m.More, next)
	}
	if have := uint64(m.last().End() - addr); have < bytes {
		kind := map[bool]string{true: "allocation", false: "device allocation"}[m.Segment != nil]
		return fmt.Errorf("needs %d bytes, but its %s ends after %d: check the count", bytes, kind, have)
	}
	if m.Context == 0 && m.Segment == nil {
		var err error
		if m.Context, err = contextFor(m.Ordinal, live); err != nil {
			return fmt.Errorf("cannot be reached: %w", err)
		}
	}
	return nil
}

// OnHost reports whether Inspect would find a buffer to be valid host memory. It is quicker than Inspect.
func (h *Heap) OnHost(addr uintptr, bytes uint64) bool {
	if m := h.find(addr); m != nil {
		return bytes <= uint64(m.End()-addr)
	}
	_, onDevice := cuda.Lookup(addr)
	return !onDevice && addr != 0 && addr+uintptr(bytes) > addr && shm.Probe(addr, bytes) == nil
}

// primaryContexts has, by ordinal, the handles that the GPUs' primary contexts had when they were last seen.
var primaryContexts [64]atomic.Uintptr

// contextFor returns a context for memory that belongs to none, such as a pool's. It never starts a context.
func contextFor(ordinal int, live cuda.Context) (cuda.Context, error) {
	known := ordinal >= 0 && ordinal < len(primaryContexts)
	if known && live != 0 && primaryContexts[ordinal].Load() == uintptr(live) {
		return live, nil
	}
	device, err := cuda.DeviceAt(ordinal)
	if err != nil {
		return 0, err
	}
	ctx, err := device.ActiveContext()
	if err == nil && known {
		primaryContexts[ordinal].Store(uintptr(ctx))
	} else if current := cuda.CurrentContext(); err != nil && current != 0 {
		return current, nil
	}
	return ctx, err
}
