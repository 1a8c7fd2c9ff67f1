package streams

import (
	"errors"
	"fmt"

	"github.com/commsvc/commsvc/internal/cuda"
	"github.com/commsvc/commsvc/shm"
)

// ErrCapturing is ID's error for a stream that is recording a graph.
var ErrCapturing = errors.New("the stream is capturing a graph, which commsvc does not support: " +
	"make the call outside the capture")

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

// ID returns a number that no other stream of the process ever has. It needs the stream's context.
func (s CUDA) ID() (uint64, error) {
	capturing, err := cuda.Stream(s).Capturing()
	if capturing {
		return 0, ErrCapturing
	}
	if err != nil {
		return 0, err
	}
	return cuda.Stream(s).ID()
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
