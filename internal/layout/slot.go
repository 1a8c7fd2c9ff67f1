package layout

import (
	"fmt"
	"sync/atomic"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/collectives/path"
	"github.com/commsvc/commsvc/shm"
)

// The states of a Slot. Only a compare-and-swap leaves Posted, so the sidecar and the owner cannot
// both win: the sidecar touches an operation's buffers only while it is Claimed, and the owner
// releases its stream only once it is Cancelled or Finished, or the sidecar has exited.
const (
	Posted    uint32 = iota // the sidecar may claim it, or the owner cancel it
	Claimed                 // the sidecar runs a piece; then Posted again, or Finished
	Finished                // every piece has succeeded; never for a recorded operation
	Cancelled               // the sidecar will not touch it again
)

// Slot is one operation in flight, or one that is recorded.
//
// Operations reach the sidecar in submissions: one or more that a stream starts together. A submission
// uses the flags of its first Slot, and its owner reuses none of its Slots until all are over.
//
// A recorded submission runs any number of times, on steps that a graph can replay:
//
//	start    wait for Passed; clear it; stage inputs; set Ready; set Doorbell
//	sidecar  run it; clear Ready; set Done
//	wait     wait for Done; stage outputs; clear Done; set Passed
//
// commsvc_device.cuh takes the same steps.
type Slot struct {
	Description Description
	Outcome     Outcome // set before Finished
	State       atomic.Uint32
	// Awaited says that the rank waits for the submission, so will not cancel it.
	Awaited atomic.Bool
	// Partner says what a message has been matched with.
	Partner Partner
	// Runs counts a recorded submission's finished runs.
	Runs atomic.Uint32
	// Enqueued and Follows let the sidecar plan a run before its stream gets there, as it does a plain call. Enqueued is the number of a
	// persistent operation's start, if every unfinished run up to that has a kernel of the device path. A ring of the Doorbell follows it,
	// and the sidecar clears it after that run.
	Enqueued atomic.Uint32
	// Follows is 0, or 1 plus the first slot of a submission that is in the same graph, and so runs as often. It is set before the posting.
	Follows atomic.Uint32
	// Dropped answers an entry with Drop.
	Dropped atomic.Bool
	// Detached says that Ready does not mean that something waits, as for a request or a persistent operation.
	Detached atomic.Bool
	// HoldsStream says that the stream which has set Ready goes no further before Done.
	HoldsStream atomic.Bool
	// Polled says that the rank has tested the request.
	Polled atomic.Bool
	// PeerLeft is set by the sidecar when a request that nothing waits for can end only by a cancel.
	PeerLeft atomic.Bool
	// CallersWait is not 0 while a call waits for a Detached submission. Each such wait has another number.
	CallersWait atomic.Uint32
	// Factor is set before Ready if the description has FactorInSlot, as an element of the call's FactorType.
	Factor [8]byte
	_      [60]byte // to a power of two, so that no slot spans two pinned chunks

	// Ready counts the pieces whose input is in place and whose output may be written.
	Ready shm.Flag
	// Done counts the finished pieces, and becomes All at the end. After a failure or a truncation
	// only the owner sets it, once the program has been told.
	Done shm.Flag
	// Delivered takes Done's place for a CUDA stream that waits for a request's staged host memory. Only the owner uses it.
	Delivered shm.Flag
	// Passed becomes 1 when the stream that waits for Done has gone on.
	Passed shm.Flag
	// Doorbell counts only in the first Slot of each SlotsPerDoorbell. It says that one of those may have become ready.
	Doorbell shm.Flag

	// Turn counts the starts and waits that streams have passed, outside graphs and kernels.
	Turn shm.Flag
	// Starting and Waiting are 1 while a stream is held in a start, or in a wait.
	Starting, Waiting shm.Flag
	// Error is the code of the communicator's failure, for kernels.
	Error shm.Flag
	// Overdue is set by a kernel that has waited for longer than the timeout.
	Overdue shm.Flag
}

// FirstCallersWait is the least CallersWait of a call that waits.
const FirstCallersWait = 2

// CurrentWait returns 0 if nothing waits for a submission that is ready, and otherwise a number that stays the
// same through one wait. Only that time counts towards a timeout.
func (s *Slot) CurrentWait() uint32 {
	if !s.Detached.Load() || s.Starting.Load()|s.Waiting.Load() != 0 {
		return 1
	}
	return s.CallersWait.Load()
}

// ResetWait readies the first Slot of a new submission.
func (s *Slot) ResetWait(detached bool) {
	s.HoldsStream.Store(false)
	if s.Detached.Store(detached); detached {
		s.Polled.Store(false)
		s.PeerLeft.Store(false)
		s.CallersWait.Store(0)
		s.Starting.Store(0)
		s.Waiting.Store(0)
	}
}

// Prefetch begins to fetch what the rank or the sidecar needs of a slot that the other has used last. Each locked instruction
// would otherwise wait for its cache line in turn. `description` is shm.Prefetch or shm.PrefetchForWrite.
func (s *Slot) Prefetch(description func(uintptr)) {
	shm.EachLine(&s.Description, description)
	shm.PrefetchForWrite(shm.AddressOfWord(&s.State))
}

// SlotsPerDoorbell is how many Slots share a Doorbell, so that a poll need not read every recorded submission.
const SlotsPerDoorbell = 64

// Description says what a rank has called. The sidecar copies it once, and then checks the copy.
type Description struct {
	// Sequence counts from 1: the rank's collectives, or apart from them its messages. Those that take
	// the host path leave gaps.
	Sequence uint64
	// Stream is the same for submissions that become ready in call order, or else 0.
	Stream uint64
	// Next is 1 plus the number of the submission's next Slot, or 0.
	Next uint32
	// Pairing counts from 1 the rank's recorded messages that have this side, peer and tag.
	Pairing uint32

	// One of these two is zero.
	Call    collectives.Call
	Message collectives.Message
	// Access completes a one-sided Message. A collective on a window has its Window.
	Access collectives.Access

	Factor float64            // for PremulSum
	Places [2]Place           // by side
	Layout collectives.Layout // of a message's Direct buffer
	// List is set in the first operation of a submission that is on the device path.
	List WorkList
	// FactorInSlot says that the Slot's Factor counts instead.
	FactorInSlot bool
	// IsRun marks one run of a recorded operation that the host path has handed over. It has the recording's Sequence and Pairing.
	IsRun bool
}

// WorkList says where a submission's kernel looks for its work; see package worklist. The zero WorkList is none.
type WorkList struct {
	Table uint32
	Unit  uint16
	Units uint8
	// Stays says that the kernel waits for the other ends of its operations, and so can run slices.
	Stays bool
}

// IsMessage tells a message, or a one-sided operation, from a collective.
func (d *Description) IsMessage() bool { return d.Message.Verb != 0 }

// Label names the operation, for errors.
func (d *Description) Label() string {
	if d.IsMessage() {
		return d.Message.Label(d.Sequence)
	}
	return fmt.Sprintf("%v #%d", d.Call.Kind, d.Sequence)
}

// Pieces returns how the operation is cut if a rank stages piece by piece.
func (d *Description) Pieces(longest uint64, ranks int) collectives.Pieces {
	if d.IsMessage() {
		return collectives.Cut(longest, 1)
	}
	return collectives.Cut(longest, d.Call.Widest(ranks))
}

// Route is the way by which the sidecar gets at a buffer. All but Direct hold the packed form, with
// the blocks one after another.
type Route uint32

// The routes.
const (
	Absent    Route = iota // the buffer has no bytes
	Omitted                // it is an output that stays in place
	Direct                 // the buffer itself, in a shared region
	Staged                 // a copy in the arena, made by the rank's stream
	Pipelined              // the same, but only the current piece
	Bounced                // the current piece in a bounce buffer, copied by the copy thread on request
)

// Plain is the Region of a staged buffer that is dense host memory.
const Plain = 1

// Place says where the sidecar finds one of a rank's buffers.
type Place struct {
	Route  Route
	Region uint32
	Offset uint64 // in the region or the arena
	Table  uint64 // where in the arena a buffer with listed blocks has them
}

// Outcome is what became of an operation.
type Outcome struct {
	// Of the message that a receive or a probe has found. Its Peer is the sender.
	Found collectives.Message
	OnGPU bool
	// ByRanks says that the ranks' own kernels have run it, on the device path.
	ByRanks   bool
	WhyCPU    path.WhyCPU // unless OnGPU
	Cancelled bool
}

// Partner is the other end of a message. Its zero value is none yet.
type Partner struct{ packed atomic.Uint64 }

// NoSlot is the Slot of a partner that has finished.
const NoSlot = Slots

// Set publishes the partner.
func (p *Partner) Set(rank int, slot uint32) { p.packed.Store(uint64(rank+1)<<32 | uint64(slot)) }

// Clear forgets the partner.
func (p *Partner) Clear() { p.packed.Store(0) }

// Get returns the partner, if there is one.
func (p *Partner) Get() (rank int, slot uint32, ok bool) {
	packed := p.packed.Load()
	return int(packed>>32) - 1, uint32(packed), packed != 0
}
