package streams

import (
	"errors"
	"fmt"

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

// Enqueued is the Queue that puts its steps on a CUDA stream, without a kernel and without waiting.
// It needs the stream's context. Its flags must lie in one pinned range, and it copies only
// between device memory and pinned memory.
type Enqueued struct {
	Stream CUDA
	// Shift turns a flag's address into the one that the GPU uses.
	Shift uintptr

	batch []cuda.MemOp
	err   error
}

func (q *Enqueued) onDevice(f *shm.Flag) uintptr { return f.Addr() + q.Shift }

// Copy implements Queue.
func (q *Enqueued) Copy(_ cuda.Context, packed, strided uintptr, box cuda.Box, pack bool) {
	if q.Flush() == nil {
		q.err = cuda.Stream(q.Stream).CopyBox(packed, strided, box, pack)
	}
}

// Post implements Queue.
func (q *Enqueued) Post(f *shm.Flag, value uint32) {
	q.batch = append(q.batch, cuda.Write(q.onDevice(f), value))
}

// Wait implements Queue.
func (q *Enqueued) Wait(f *shm.Flag, value uint32) {
	q.batch = append(q.batch, cuda.WaitAtLeast(q.onDevice(f), value))
}

// Flush implements Queue.
func (q *Enqueued) Flush() error {
	if q.err == nil && len(q.batch) > 0 {
		q.err = cuda.Stream(q.Stream).Batch(q.batch...)
	}
	q.batch = q.batch[:0]
	return q.err
}
