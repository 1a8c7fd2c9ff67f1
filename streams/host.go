package streams

import (
	"sync"
	"sync/atomic"
)

// Host is a queue of functions that run one after another, off the caller's thread. It has a
// goroutine only while it has work, so it needs no closing. The zero value is ready.
type Host struct {
	mu      sync.Mutex
	queue   []func()
	running bool
	id      uint64
}

var hosts atomic.Uint64

// ID returns a number that no other Host ever has.
func (h *Host) ID() uint64 {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.id == 0 {
		h.id = hosts.Add(1)
	}
	return h.id
}

// Enqueue adds f to the queue. It never blocks.
func (h *Host) Enqueue(f func()) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.queue = append(h.queue, f)
	if !h.running {
		h.running = true
		go h.run()
	}
}

func (h *Host) run() {
	for batch := h.take(); len(batch) > 0; batch = h.take() {
		for _, f := range batch {
			f()
		}
	}
}

func (h *Host) take() []func() {
	h.mu.Lock()
	defer h.mu.Unlock()
	batch := h.queue
	h.queue, h.running = nil, len(batch) > 0
	return batch
}

// Mark returns a channel that is closed when everything enqueued so far has run.
func (h *Host) Mark() <-chan struct{} {
	reached := make(chan struct{})
	h.Enqueue(func() { close(reached) })
	return reached
}
