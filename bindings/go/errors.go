package commsvc

import (
	"errors"

	"github.com/commsvc/commsvc/internal/fault"
)

// The kinds of error, for errors.Is. ErrArg has changed nothing, and ErrTruncate concerns one
// receive. Any other failure of an operation sticks to its communicator, on every rank.
var (
	ErrArg         = errors.New("commsvc: a wrong argument or setting")
	ErrMismatch    = errors.New("commsvc: the ranks' calls disagree")
	ErrPeerLost    = errors.New("commsvc: another rank died or left")
	ErrTimeout     = errors.New("commsvc: a wait outlasted the timeout")
	ErrAborted     = errors.New("commsvc: a rank aborted")
	ErrSidecar     = errors.New("commsvc: the sidecar cannot be reached")
	ErrCUDA        = errors.New("commsvc: the CUDA driver reported an error")
	ErrSystem      = errors.New("commsvc: the operating system refused a resource")
	ErrUnsupported = errors.New("commsvc: this version cannot serve the request")
	ErrTruncate    = errors.New("commsvc: a message was longer than its buffer")
)

var kinds = map[fault.Code]error{
	fault.Arg: ErrArg, fault.Mismatch: ErrMismatch, fault.PeerLost: ErrPeerLost, fault.Timeout: ErrTimeout,
	fault.Aborted: ErrAborted, fault.Sidecar: ErrSidecar, fault.CUDA: ErrCUDA, fault.System: ErrSystem,
	fault.Unsupported: ErrUnsupported, fault.Truncate: ErrTruncate,
}

type failure struct {
	text string
	kind error
}

func (f *failure) Error() string { return "commsvc: " + f.text }
func (f *failure) Unwrap() error { return f.kind }

// convert makes one of the client's errors one of this package's.
func convert(err error) error {
	if err == nil {
		return nil
	}
	return &failure{err.Error(), kinds[fault.CodeOf(err)]}
}
