package streams

import (
	"errors"
	"fmt"
	"sync"

	"github.com/commsvc/commsvc/internal/cuda"
	"github.com/commsvc/commsvc/shm"
)

// Context returns the stream's context.
func (s CUDA) Context() (cuda.Context, error) {
	stream := cuda.Stream(s)
	if err := cuda.Load(); err != nil {
		return 0, fmt.Errorf("the stream is a CUDA stream (NULL is one too), but there is %w; "+
			"pass COMMSVC_BLOCKING or a host stream", err)
	}
	if stream.IsDefault() && cuda.CurrentContext() == 0 {
		return 0, errors.New("the stream is a default CUDA stream (NULL is one), but this thread has no " +
			"CUDA context: call cudaSetDevice first, or pass COMMSVC_BLOCKING or a host stream")
	}
	ctx, err := stream.Context()
	if err != nil {
		return 0, fmt.Errorf("the stream %#x is not a live CUDA stream: %w", uintptr(s), err)
	}
	return ctx, nil
}

// Identify returns a number that no other stream of the process ever has; or else the stream's
// capture, during which the driver gives no such number. It needs the stream's context.
func (s CUDA) Identify() (id uint64, capture cuda.Capture, err error) {
	if capture, err = cuda.Stream(s).Capture(); err == nil && !capture.Active() {
		id, err = cuda.Stream(s).ID()
	}
	return id, capture, err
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
	if q.err == nil && (q.load.Empty() || q.Flush() == nil) {
		q.batch = append(q.batch, op)
	}
}

// KeepVigil puts a kernel's hand-off on the stream.
func (q *Enqueued) KeepVigil(k cuda.Kernel, v cuda.Vigil) {
	if q.Flush() == nil {
		q.err = cuda.Stream(q.Stream).KeepVigil(k, v)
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
