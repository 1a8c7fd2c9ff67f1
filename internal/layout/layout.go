// Package layout defines the memory that ranks share with their sidecar and with each other. A change to any of
// its structures needs a new wire.Version.
package layout

import (
	"strings"
	"sync/atomic"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/shm"
)

// All is the value of a Slot's flag that stands for every piece. It is above every piece number,
// also in the GPU's cyclic comparison.
const All = 1<<31 - 1

// Control is the part of a Mailbox that belongs to no one operation.
type Control struct {
	CopyRequest CopyRequest
	Failure     FailureNote
	// Exiting is set when the process exits with status 0, or postpones its Leave. Its end is then a Leave, not a death, so
	// ranks that are still checking their last results see no error.
	Exiting atomic.Bool
	// Heartbeat advances every shm.Tick while the rank's process runs and has something in flight. A timeout counts only
	// that time.
	Heartbeat atomic.Uint32
	// Truncated says that the sidecar has sent news of truncated receives, which the rank has yet to look for.
	Truncated atomic.Bool
	// GPUStarts says that a GPU may start the rank's recorded submissions. That wakes nobody, so the sidecar must poll for it.
	// The rank rings after it has set this.
	GPUStarts      atomic.Bool
	DeviceAdvice   DeviceAdvice
	FlightRecorder FlightRecorder
}

// DeviceAdvice is how the sidecar thinks that a rank should launch its next kernels of the device path. Any choice is correct.
type DeviceAdvice struct {
	// Stay says that the rank has peers on other GPUs, and can wait in a kernel without taking another process's turn.
	Stay atomic.Bool
	// Warm says that the rank's last operation was offered to the kernels, so the next will hardly need the sidecar's.
	Warm atomic.Bool
}

// The marks of an entry of Mailbox.Posted.
const (
	Cancel = 1 << 30 // take back a message
	Record = 2 << 30 // a submission that runs whenever it becomes ready, or the exposure of a window
	Drop   = 3 << 30 // forget that, once it is not in use
	Marks  = 3 << 30
	// Grow is a whole entry. See Mailbox.GrowSlots.
	Grow = Cancel | Slots
)

// CopyRequest is what the sidecar asks of a rank's copy thread: to copy a piece of an input into its bounce buffer,
// or of an output out of it. It asks only once the operation's other ranks are ready, and for one
// operation at a time, so a waiting one holds no staging memory and delays no other.
type CopyRequest struct {
	// Asked counts the requests, and publishes the latest. Served follows it.
	Asked, Served shm.Flag
	Copies        [2]Copy // by side
}

// Copy is the part of a CopyRequest that uses one bounce buffer. With an empty Piece it is none.
type Copy struct {
	Piece   collectives.Span
	Slot    uint32
	Inbound bool
	// Cells are offsets in the communicator segment's SharedWorkspace that take the bounce buffer's place for a Plain buffer, or else 0. With
	// two, the output is their reduction.
	Cells [2]uint64
}

// FailureNote is how a rank says that it has given up on the communicator.
type FailureNote struct {
	code atomic.Int32
	text [1020]byte
}

// Set writes the note, once. The store of the code publishes the text.
func (n *FailureNote) Set(err *fault.Error) {
	clear(n.text[copy(n.text[:], err.Text):])
	n.code.Store(int32(err.Code))
}

// Get returns the note, or nil.
func (n *FailureNote) Get() *fault.Error {
	code := fault.Code(n.code.Load())
	if code == fault.Success {
		return nil
	}
	text, _, _ := strings.Cut(string(n.text[:]), "\x00")
	return &fault.Error{Code: code, Text: text}
}
