package main

import "sync"

// handles gives C programs numbers for Go values. No number is used twice, so a stale one is caught.
type handles[T any] struct {
	mu     sync.RWMutex
	next   uintptr
	step   uintptr
	values map[uintptr]*T
}

func newHandles[T any](first, step uintptr) *handles[T] {
	return &handles[T]{next: first, step: step, values: map[uintptr]*T{}}
}

func (h *handles[T]) add(value *T) uintptr {
	h.mu.Lock()
	defer h.mu.Unlock()
	handle := h.next
	h.next += h.step
	h.values[handle] = value
	return handle
}

// get returns nil for a handle that is not live.
func (h *handles[T]) get(handle uintptr) *T {
	h.mu.RLock()
	defer h.mu.RUnlock()
	return h.values[handle]
}

func (h *handles[T]) remove(handle uintptr) {
	h.mu.Lock()
	defer h.mu.Unlock()
	delete(h.values, handle)
}
