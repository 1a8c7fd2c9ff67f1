package streams

import (
	"errors"
	"fmt"
	"sync"

	"github.com/commsvc/commsvc/internal/cuda"
	"github.com/commsvc/commsvc/shm"
)

// Identify says what the stream is, or why it is none.
func (s CUDA) Identify() (cuda.Identity, error) {
	if err := cuda.Load(); err != nil {
		return cuda.Identity{}, fmt.Errorf("the stream is a CUDA stream (NULL is one too), but there is %w; "+
			"pass COMMSVC_BLOCKING or a host stream", err)
	}
	who, err := cuda.Stream(s).Identify()
	switch {
	case who.Context != 0:
		return who, err
	case cuda.Stream(s).IsDefault() && cuda.CurrentContext() == 0:
		return who, errors.New("the stream is a default CUDA stream (NULL is one), but this thread has no " +
			"CUDA context: call cudaSetDevice first, or pass COMMSVC_BLOCKING or a host stream")
	}
	return who, fmt.Errorf("the stream %#x is not a live CUDA stream: %w", uintptr(s), err)
}

// Enqueued is the Queue that puts its steps on a CUDA stream, without waiting.
// It needs the stream's context. Its flags must lie in one pinned range, and it copies only
// between device memory and pinned memory.
type Enqueued struct {
	Stream CUDA
	// Shift turns a flag's address into the one that the GPU uses.
	Shift uintptr
	// Ferry, if set, makes the dense copies. Those in a row must not overlap.
	Ferry cuda.Kernel

	// At most one of these has steps.
	batch []cuda.MemOp
	load  *cuda.FerryLoad
	err   error
}

var spareQueues = sync.Pool{New: func() any { return &Enqueued{load: &cuda.FerryLoad{}} }}

// Enqueue returns a queue, for the caller to Close.
func (s CUDA) Enqueue(shift uintptr, ferry cuda.Kernel) *Enqueued {
	q := spareQueues.Get().(*Enqueued)
	q.Stream, q.Shift, q.Ferry, q.err = s, shift, ferry, nil
	return q
}

// Close is the last Flush.
func (q *Enqueued) Close() error {
	defer spareQueues.Put(q)
	return q.Flush()
}

// Copy implements Queue.
func (q *Enqueued) Copy(_ cuda.Context, packed, strided uintptr, box cuda.Box, pack bool) {
	if q.Ferry == 0 || box.Rows*box.Planes > 1 {
		if q.Flush() == nil {
			q.err = cuda.Stream(q.Stream).CopyBox(packed, strided, box, pack)
		}
		return
	}
	to, from := strided, packed
	if pack {
		to, from = from, to
	}
	if q.err == nil && (len(q.batch) > 0 || !q.load.Add(to, from, box.Run)) && q.Flush() == nil {
		q.load.Add(to, from, box.Run)
	}
}

// Post implements Queue.
func (q *Enqueued) Post(f *shm.Flag, value uint32) { q.add(cuda.Write(f.Addr()+q.Shift, value)) }

// Wait implements Queue.
func (q *Enqueued) Wait(f *shm.Flag, value uint32) { q.add(cuda.WaitAtLeast(f.Addr()+q.Shift, value)) }

func (q *Enqueued) add(op cuda.MemOp) {
	if q.err == nil && (q.load.Empty() && len(q.batch) < cuda.MostInBatch || q.Flush() == nil) {
		q.batch = append(q.batch, op)
	}
}

// Launch makes a step of whatever f puts on the stream.
func (q *Enqueued) Launch(f func(cuda.Stream) error) {
	if q.Flush() == nil {
		q.err = f(cuda.Stream(q.Stream))
	}
}

// Flush implements Queue.
func (q *Enqueued) Flush() error {
	switch {
	case len(q.batch) > 0:
		q.err, q.batch = cuda.Stream(q.Stream).Batch(q.batch...), q.batch[:0]
	case !q.load.Empty():
		q.err = cuda.Stream(q.Stream).Ferry(q.Ferry, q.load)
	}
	return q.err
}
