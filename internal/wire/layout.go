// Package wire defines all that crosses between a process and its sidecar: where they meet, the
// messages on their socket, and the layout of their shared memory.
package wire

import (
	"strings"
	"sync/atomic"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/shm"
)

// Version changes with any incompatible change to a message or a layout.
const Version = 1

const (
	// Slots is how many operations one rank can have in flight on one communicator.
	Slots = shm.RingSize
	// WindowBytes is the size of a staging window: a piece of each side.
	WindowBytes = 2 * collectives.PieceBytes
	// MaxName is the length of the longest communicator name.
	MaxName = 255
	// All is the value of a Slot's flag that stands for every piece. It is above every piece number,
	// also in the GPU's cyclic comparison.
	All = 1<<31 - 1
)

// Board is the segment that the sidecar shares with all ranks of a communicator.
type Board struct {
	// Bell is rung by a rank whose CPU has changed its Mailbox.
	Bell shm.Flag
}

// Mailbox is the segment that one rank shares with the sidecar.
type Mailbox struct {
	// Posted holds the numbers of filled Slots, in call order.
	Posted  shm.Ring
	Failure FailureNote
	// Exiting is set when the process exits with status 0. Its end is then a Leave, not a death, so
	// ranks that are still checking their last results see no error.
	Exiting atomic.Bool
	_       [60]byte
	Slots   [Slots]Slot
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

// Reset readies a mailbox that no sidecar maps for another communicator.
func (m *Mailbox) Reset() {
	m.Posted = shm.Ring{}
	m.Failure.code.Store(0)
	m.Exiting.Store(false)
}

// The states of a Slot. Only a compare-and-swap leaves Posted, so the sidecar and the owner cannot
// both win: the sidecar touches an operation's buffers only while it is Claimed, and the owner
// releases its stream only once it is Cancelled or Finished, or the sidecar has exited.
const (
	Posted    uint32 = iota // the sidecar may claim it, or the owner cancel it
	Claimed                 // the sidecar runs a piece; then Posted again, or Finished
	Finished                // every piece has succeeded
	Cancelled               // the sidecar will not touch it again
)

// The lanes of an operation: up to two things move its data, and each says when it is ready.
const (
	// StreamLane is the operation's stream, or its caller if it blocks.
	StreamLane = iota
	// HelperLane is a thread that stages host buffers for a CUDA stream, which cannot reach them.
	HelperLane
)

// Slot is one operation in flight. Its owner reuses it only after Passed.
type Slot struct {
	Description Description
	State       atomic.Uint32
	OnGPU       atomic.Bool // set before Finished
	_           [56]byte

	// Ready counts, for each lane, the pieces whose input is in place and whose output may be written.
	Ready [2]shm.Flag
	// Done counts the finished pieces, and becomes All at the end. On failure only the owner sets it,
	// after it has recorded the error.
	Done shm.Flag
	// Drained becomes 1 when the HelperLane has finished.
	Drained shm.Flag
	// Passed becomes 1 when the StreamLane has finished.
	Passed shm.Flag
}

// ReadyFor reports whether both lanes are ready for piece k.
func (s *Slot) ReadyFor(k uint32) bool {
	return s.Ready[StreamLane].Load() > k && s.Ready[HelperLane].Load() > k
}

// Description says what a rank has called. The sidecar copies it once, and then checks the copy.
type Description struct {
	Sequence uint64 // from 1
	Call     collectives.Call
	Places   [2]Place // by side
}

// Place says where the sidecar finds one of a rank's buffers.
type Place struct {
	Offset uint64
	Region uint32 // 0 if the rank has no such buffer
	// Staged is 1 if the place holds only the current piece of each block, one after another.
	Staged uint32
}
