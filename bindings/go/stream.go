package commsvc

import (
	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/streams"
)

// Stream says when an operation takes effect. The zero value is Blocking.
type Stream struct {
	cuda   uintptr
	onCUDA bool
	host   *streams.Host
}

// Blocking runs an operation now, ordered after no stream, and returns when its result is there.
var Blocking Stream

// CUDAStream returns the stream of a CUstream. Operations take effect after its earlier work and
// before its later work, and their calls return at once. 0 is the legacy stream of the thread's current
// context, so with it the goroutine must be locked to its thread.
func CUDAStream(handle uintptr) Stream { return Stream{cuda: handle, onCUDA: true} }

// NewHostStream returns a queue that orders operations in the same way, without a GPU. It needs no closing.
func NewHostStream() Stream { return Stream{host: &streams.Host{}} }

func (s Stream) resolve() (streams.Stream, error) {
	const perThread, firstPage = 2, 4096
	switch {
	case s.host != nil:
		return s.host, nil
	case !s.onCUDA:
		return streams.Blocking{}, nil
	case s.cuda > perThread && (s.cuda < firstPage || s.cuda%2 == 1):
		return nil, fault.New(fault.Arg, "%#x is not a CUDA stream", s.cuda)
	}
	return streams.CUDA(s.cuda), nil
}

// Enqueue runs f in a host stream's order: behind a failed operation, once that has let the stream go.
// f must not wait for that stream.
func (s Stream) Enqueue(f func()) error {
	if s.host == nil || f == nil {
		return convert(fault.New(fault.Arg, "Enqueue needs a host stream and a function"))
	}
	s.host.Enqueue(f)
	return nil
}

// Synchronize waits for the stream's work, and returns the first error of its operations since the
// last call. A failed operation holds its stream until then; see OnFailure.
func (s Stream) Synchronize() error {
	stream, err := s.resolve()
	if err == nil {
		_, err = process.Synchronize(stream)
	}
	return convert(err)
}
