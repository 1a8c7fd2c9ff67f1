package streams

import (
	"errors"

	"github.com/commsvc/commsvc/internal/cuda"
	"github.com/commsvc/commsvc/shm"
)

// Inline is the Queue that performs each step at once, on the calling goroutine.
type Inline struct {
	// Bell is rung after each Post, to wake whoever watches the flag.
	Bell *shm.Flag
	// OnTick, if set, is called every shm.Tick of a Wait. It can end the wait only by having the flag set.
	OnTick func()

	err error
}

// Copy implements Queue.
func (q *Inline) Copy(owner cuda.Context, to, from uintptr, bytes uint64) {
	switch {
	case q.err != nil:
	case owner == 0:
		q.err = shm.Copy(to, from, bytes)
	default:
		// A stream of its own orders the copy after nothing of the application's.
		q.err = owner.Do(func() error {
			stream, err := cuda.NewStream()
			if err != nil {
				return err
			}
			return errors.Join(stream.Copy(to, from, bytes), stream.Synchronize(), stream.Destroy())
		})
	}
}

// Post implements Queue.
func (q *Inline) Post(f *shm.Flag, value uint32) {
	if q.err == nil {
		f.Store(value)
		q.Bell.Ring()
	}
}

// Wait implements Queue.
func (q *Inline) Wait(f *shm.Flag, value uint32) {
	var backoff shm.Backoff
	for seen := f.Load(); seen < value && q.err == nil; seen = f.Load() {
		f.Pause(seen, &backoff, shm.Tick)
		if backoff.Ticked() && q.OnTick != nil {
			q.OnTick()
		}
	}
}

// Flush implements Queue.
func (q *Inline) Flush() error { return q.err }
