// Package ipc makes one process's buffers reachable by another: it exports and imports device
// memory, and provides the segments through which everything else is staged.
//
// Like every Go package outside bindings/go, it is not a public interface.
package ipc

import (
	"fmt"

	"github.com/commsvc/commsvc/internal/cuda"
	"github.com/commsvc/commsvc/shm"
)

// Memory is what a buffer turns out to be. Its Context is 0 exactly for host memory.
type Memory struct{ cuda.Allocation }

// OnHost reports whether the CPU must move the buffer's bytes.
func (m Memory) OnHost() bool { return m.Context == 0 }

// Inspect finds out what a buffer is, and returns an error if it is not all there.
func Inspect(addr uintptr, bytes uint64) (Memory, error) {
	a, onDevice := cuda.Lookup(addr)
	if !onDevice {
		if err := shm.Probe(addr, bytes); err != nil {
			return Memory{}, fmt.Errorf("is not %d bytes of live host or device memory: %w", bytes, err)
		}
		return Memory{}, nil
	}
	if a.Context == 0 {
		var err error
		if a.Context, err = contextFor(a.Ordinal); err != nil {
			return Memory{}, fmt.Errorf("cannot be reached: %w", err)
		}
	}
	if have := extent(a, addr, bytes); have < bytes {
		return Memory{}, fmt.Errorf("needs %d bytes, but its device allocation ends after %d: check the count", bytes, have)
	}
	return Memory{a}, nil
}

// contextFor returns a context, without starting one, for memory that belongs to none.
func contextFor(ordinal int) (cuda.Context, error) {
	device, err := cuda.DeviceAt(ordinal)
	if err != nil {
		return 0, err
	}
	ctx, err := device.ActiveContext()
	if current := cuda.CurrentContext(); err != nil && current != 0 {
		return current, nil
	}
	return ctx, err
}

// extent returns how many bytes from addr on are mapped, counting until it has enough.
func extent(a cuda.Allocation, addr uintptr, enough uint64) uint64 {
	if a.Exportable || a.Managed {
		return uint64(a.Start) + a.Size - uint64(addr)
	}
	// A virtual-memory range is made of pieces, each of which can be unmapped at any time.
	var have uint64
	_ = a.Context.Do(func() error {
		for have < enough {
			piece, err := cuda.MappedBytes(addr + uintptr(have))
			if err != nil || piece == 0 {
				return err
			}
			have += piece
		}
		return nil
	})
	return have
}
