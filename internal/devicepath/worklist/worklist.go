// Package worklist defines the memory through which the sidecar gives operations to the ranks' own kernels.
//
// A process has a Table for each of its CUDA contexts: pinned memory that the sidecar and the process's peers map too,
// and device memory that the peers' kernels map. Each submission on the device path takes a List of that table, and
// launches one kernel, internal/cuda/kernels/worklist.cu.
//
//	rank     takes a list, posts the submission as usual, and launches the kernel
//	sidecar  offers each operation whose ends are all known, by appending an entry to the list of every end;
//	         then acknowledges the submission, by storing the list's first word
//	kernel   enters, and announces its arrival in device memory; waits for the acknowledgement; unless the list is
//	         closed, runs the entries whose ends have all arrived, and marks them; leaves
//	sidecar  finishes the marked operations; once the kernel has left, clears the list and sets the submission's Done
//
// On one GPU the last end to arrive runs the whole entry, and no kernel waits for another. Between GPUs an entry is
// sliced: every end's kernel stays until all have arrived, and runs its part.
//
// Nothing depends on a kernel's running an entry. Whoever wants the buffers back closes the lists of the entry's ends,
// and waits until each of their kernels is Out. The sidecar does that to run an operation itself, and a rank does it
// when its communicator fails, with no help from the sidecar.
//
// A change to these structures needs a new wire.Version.
package worklist

// #include "../../cuda/kernels/worklist.h"
import "C"

import (
	"sync/atomic"
	"time"

	_ "github.com/commsvc/commsvc/internal/cuda/kernels" // for its headers
	"github.com/commsvc/commsvc/shm"
)

// The sizes of a table and of its lists.
const (
	Units          = C.TABLE_UNITS
	UnitWords      = C.UNIT_WORDS
	UnitOperations = C.UNIT_OPERATIONS
	MostUnits      = C.LIST_WORDS / UnitWords
	// DeviceBytes is the size of a table's device memory.
	DeviceBytes = C.sizeof_device_table
)

// Table is the pinned part of a table.
type Table struct {
	Headers [Units]Header
	Words   [Units * UnitWords]uint64
}

// TableBytes is the size of a Table.
var TableBytes = shm.WholePages(uint64(shm.SizeOf[Table]()))

// Header is list_header of worklist.h.
type Header struct {
	entered, closed atomic.Uint32
	// Ticket tells one use of the list from all others. The rank sets it, and the sidecar raises it after each run.
	Ticket atomic.Uint64
	left   atomic.Uint32
	// Launching is not 0 while the rank is between the two launches of a list. If it is stopped there, the second can come at any time.
	Launching atomic.Int32
	// Communicator is the sidecar's number for that of the submission, or 0 if the list is free.
	Communicator atomic.Uint64
	_            [32]byte
}

// Closer says who has closed a list.
type Closer uint32

// The sidecar closes a list for one run. A rank closes it for good.
const (
	BySidecar Closer = 1 << iota
	ByRank
)

// Close keeps the list's kernel from beginning anything more, and reports whether this closer had not done so yet.
func (h *Header) Close(by Closer) bool { return h.closed.Or(uint32(by))&uint32(by) == 0 }

// Closed reports whether anybody has closed the list.
func (h *Header) Closed() bool { return h.closed.Load() != 0 }

// Entered reports whether the list's kernel has started.
func (h *Header) Entered() bool { return h.entered.Load() != 0 }

// Left reports whether the kernel will touch no buffer again, and if so how many entries it has run.
func (h *Header) Left() (ran int, left bool) {
	n := h.left.Load()
	return int(n) - 1, n != 0
}

// Settling is how long after a Close a kernel that has missed it is sure to show as Entered. The kernel's load of the
// two words cannot overtake its store to one of them, so this is only a margin for a store that is on its way.
const Settling = 200 * time.Microsecond

// Out reports whether the kernel of a list that has been closed for so long will never touch a buffer.
func (h *Header) Out(closedFor time.Duration) bool {
	_, left := h.Left()
	return left || closedFor >= Settling && !h.Entered()
}

// Rearm readies the header for the next run of a kernel that has left.
func (h *Header) Rearm() {
	// In this order, since whoever waits for the kernel to be Out may look at any moment.
	h.entered.Store(0)
	h.left.Store(0)
	if h.Closed() {
		h.closed.And(^uint32(BySidecar))
	}
	// Last, since the rank may then give the list another use, which must keep any close of its own.
	h.Ticket.Add(1)
}

// Reset readies a header that nobody uses for another submission.
func (h *Header) Reset() {
	h.entered.Store(0)
	h.left.Store(0)
	h.closed.Store(0)
}

// List is some units of a table.
type List struct {
	*Header
	Words []uint64
}

// List returns a range that the caller has checked.
func (t *Table) List(unit, units uint32) List {
	return List{&t.Headers[unit], t.Words[unit*UnitWords:][:units*UnitWords]}
}

// ArrivedAt returns where in a table's device memory a list's kernel announces its arrival.
func ArrivedAt(unit uint32) uintptr { return uintptr(unit) * C.sizeof_list_control }

// ProgressAt returns where in a table's device memory an operation of a list has its word.
func ProgressAt(unit uint32, operation int) uintptr {
	return ArrivedAt(Units) + 8*(uintptr(unit)*UnitOperations+uintptr(operation))
}

func copyAt(unit uint32) uintptr { return ProgressAt(Units, 0) + 8*UnitWords*uintptr(unit) }
