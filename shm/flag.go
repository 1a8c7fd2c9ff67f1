package shm

import (
	"sync/atomic"
	"time"
)

// Flag is a counter in shared memory that a CPU or a GPU advances and others wait for. It fills a
// cache line, so that polling it does not slow the writers of its neighbours.
type Flag struct {
	value    atomic.Uint32
	sleepers atomic.Uint32
	_        [56]byte
}

// Load returns the value.
func (f *Flag) Load() uint32 { return f.value.Load() }

// Store sets the value, and wakes those who sleep on it.
//
// Go's atomics are sequentially consistent on every architecture. So whoever loads this value also
// sees all that was written before it; and either this sees a sleeper, or the kernel shows that
// sleeper the new value.
func (f *Flag) Store(v uint32) {
	f.value.Store(v)
	f.wakeSleepers()
}

// Ring adds one to the value, as Store would. Any number of writers may ring at once.
func (f *Flag) Ring() {
	f.value.Add(1)
	f.wakeSleepers()
}

func (f *Flag) wakeSleepers() {
	if f.sleepers.Load() != 0 {
		f.Wake()
	}
}

// Pause takes the next step of a wait for the value to differ from seen. It lasts at most limit.
func (f *Flag) Pause(seen uint32, b *Backoff, limit time.Duration) {
	if nap := b.next(limit); nap > 0 {
		f.sleep(seen, nap)
	}
}
