package main

import (
	"math"
	"sync"
	"sync/atomic"
)

// handles gives C programs numbers for Go values. A number is not reused, so a stale handle is caught. Only a table
// with a limit starts over, when it reaches that limit.
type handles[T any] struct {
	mu                       sync.RWMutex
	first, next, step, limit uintptr
	values                   map[uintptr]*T
	// cache repeats some long-lived entries, which get can then find without the lock.
	cache [16]atomic.Pointer[entry[T]]
}

type entry[T any] struct {
	handle uintptr
	value  *T
}

// cacheFor also spreads handles whose step is 16.
func (h *handles[T]) cacheFor(handle uintptr) *atomic.Pointer[entry[T]] {
	return &h.cache[(handle^handle>>4)%uintptr(len(h.cache))]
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
			h.cacheFor(handle).CompareAndSwap(nil, &entry[T]{handle, value})
			return handle
		}
	}
}

// get returns nil for a handle that is not live.
func (h *handles[T]) get(handle uintptr) *T {
	if e := h.cacheFor(handle).Load(); e != nil && e.handle == handle {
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
	if e := h.cacheFor(handle).Load(); e != nil && e.handle == handle {
		h.cacheFor(handle).Store(nil)
	}
	return live
}
