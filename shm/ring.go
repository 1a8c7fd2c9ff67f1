package shm

import "sync/atomic"

// RingSize is the capacity of a Ring.
const RingSize = 1 << 18

// Ring is a queue of numbers from one process to another. The reader keeps its position in its own
// memory, and the writer must know by other means that there is room.
type Ring struct {
	tail  atomic.Uint32
	_     [60]byte
	items [RingSize]atomic.Uint32
}

// Push appends v. Its store to the tail publishes v and all that was written before it. Only one
// thread at a time may push.
func (r *Ring) Push(v uint32) {
	tail := r.tail.Load()
	r.items[tail%RingSize].Store(v)
	r.tail.Store(tail + 1)
}

// Reset empties a ring that has no reader.
func (r *Ring) Reset() { r.tail.Store(0) }

// Pop returns the item at *head and advances it, if there is one.
func (r *Ring) Pop(head *uint32) (uint32, bool) {
	if r.tail.Load() == *head {
		return 0, false
	}
	v := r.items[*head%RingSize].Load()
	*head++
	return v, true
}
