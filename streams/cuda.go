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

// Enqueued is the Queue that puts its steps on a CUDA stream, without waiting. Its flags must lie in one pinned range, and
// it copies only between memory that the GPU can reach. One goroutine must take all its steps, and then Close it.
type Enqueued struct {
	stream  cuda.Stream
	context cuda.Context
	// shift turns a flag's address into the one that the GPU uses.
	shift uintptr

	// Writes and waits in a row are enqueued as one batch.
	batch []cuda.MemOp
	// The context is entered only for a step that is not in a batch, and then stays current until Close.
	visit cuda.Visit
	err   error
}

var spareQueues = sync.Pool{New: func() any { return &Enqueued{} }}

// Enqueue returns a queue for the stream, which is in the given context.
func (s CUDA) Enqueue(ctx cuda.Context, shift uintptr) *Enqueued {
	q := spareQueues.Get().(*Enqueued)
	*q = Enqueued{stream: cuda.Stream(s), context: ctx, shift: shift, batch: q.batch}
	return q
}

// Close is the last Flush.
func (q *Enqueued) Close() error {
	defer spareQueues.Put(q)
	defer q.visit.Leave()
	return q.Flush()
}

// Copy implements Queue.
func (q *Enqueued) Copy(_ cuda.Context, packed, strided uintptr, box cuda.Box, pack bool) {
	q.Do(0, func(s cuda.Stream) error { return s.CopyBox(packed, strided, box, pack) })
}

// Post implements Queue.
func (q *Enqueued) Post(f *shm.Flag, value uint32) { q.add(cuda.Write(f.Addr()+q.shift, value)) }

// Wait implements Queue.
func (q *Enqueued) Wait(f *shm.Flag, value uint32) { q.add(cuda.WaitAtLeast(f.Addr()+q.shift, value)) }

func (q *Enqueued) add(op cuda.MemOp) {
	if q.err == nil && (len(q.batch) < cuda.MostInBatch || q.Flush() == nil) {
		q.batch = append(q.batch, op)
	}
}

// Do implements Queue. The stream's own context is current in the step, whatever the memory's owner.
func (q *Enqueued) Do(_ cuda.Context, f func(cuda.Stream) error) {
	if q.Flush() == nil && !q.visit.Entered() {
		q.visit, q.err = q.context.Enter()
	}
	if q.err == nil {
		q.err = f(q.stream)
	}
}

// Launch is Do for a function that enters the context by itself, which saves a kernel's launch two calls of C.
func (q *Enqueued) Launch(f func(cuda.Context, cuda.Stream) error) {
	if q.Flush() == nil {
		q.err = f(q.context, q.stream)
	}
}

// Flush implements Queue.
func (q *Enqueued) Flush() error {
	if len(q.batch) > 0 {
		q.err, q.batch = q.stream.BatchIn(q.context, q.batch), q.batch[:0]
	}
	return q.err
}
