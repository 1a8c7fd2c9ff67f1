package main

import (
	"math"
	"sync"
	"sync/atomic"
)

// handles gives C programs numbers for Go values. A number is not used again, so a stale one is
// caught; except that a table with a limit starts over when it gets there.
type handles[T any] struct {
	mu                       sync.RWMutex
	first, next, step, limit uintptr
	values                   map[uintptr]*T
	// early repeats some long-lived entries, for get to find without the lock.
	early [16]atomic.Pointer[entry[T]]
}

type entry[T any] struct {
	handle uintptr
	value  *T
}

func (h *handles[T]) earlyFor(handle uintptr) *atomic.Pointer[entry[T]] {
	return &h.early[handle%uintptr(len(h.early))]
}

func newHandles[T any](first, step uintptr) *handles[T] {
	return &handles[T]{first: first, next: first, step: step, limit: math.MaxInt, values: map[uintptr]*T{}}
}

func (h *handles[T]) within(limit uintptr) *handles[T] {
	h.limit = limit
	return h
}

func (h *handles[T]) add(value *T) uintptr {
	h.mu.Lock()
	defer h.mu.Unlock()
	for {
		handle := h.next
		if h.next += h.step; h.next > h.limit {
			h.next = h.first
		}
		if h.values[handle] == nil {
			h.values[handle] = value
			h.earlyFor(handle).CompareAndSwap(nil, &entry[T]{handle, value})
			return handle
		}
	}
}

// get returns nil for a handle that is not live.
func (h *handles[T]) get(handle uintptr) *T {
	if e := h.earlyFor(handle).Load(); e != nil && e.handle == handle {
		return e.value
	}
	h.mu.RLock()
	defer h.mu.RUnlock()
	return h.values[handle]
}

// remove reports whether the handle was live.
func (h *handles[T]) remove(handle uintptr) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	_, live := h.values[handle]
	delete(h.values, handle)
	if e := h.earlyFor(handle).Load(); e != nil && e.handle == handle {
		h.earlyFor(handle).Store(nil)
	}
	return live
}
