package shm

import "sync/atomic"

// Ring is one end's view of a queue of numbers from one process to another. The reader keeps its position
// in its own memory, and the writer must know by other means that there is room.
type Ring struct {
	Tail *atomic.Uint32
	// Items has a length that is a power of two. Both ends may change it for another, at the same position.
	Items []atomic.Uint32
}

func (r *Ring) at(position uint32) *atomic.Uint32 { return &r.Items[position&uint32(len(r.Items)-1)] }

// Push appends v. Its store to the tail publishes v and all that was written before it. Only one
// thread at a time may push.
func (r *Ring) Push(v uint32) {
	tail := r.Tail.Load()
	r.at(tail).Store(v)
	r.Tail.Store(tail + 1)
}

// Pop returns the item at *head and advances it, if there is one.
func (r *Ring) Pop(head *uint32) (uint32, bool) {
	if r.Tail.Load() == *head {
		return 0, false
	}
	v := r.at(*head).Load()
	*head++
	return v, true
}
