package operation

import (
	"slices"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/layout"
)

// Batch is the operations of one submission: those that one stream starts together, and that are waited for together.
// Its fields are constant once it has been posted.
type Batch struct {
	Ops []*Operation
	On  Stream
	// IsRequest says that the stream which starts the batch does not wait for it.
	IsRequest bool
	// Recorded says that the batch is posted once and runs any number of times: in a graph, or as a persistent operation.
	Recorded bool
	// Alone says that the call starts no other batch.
	Alone bool
	// NeedsStaging says that some operation has a staged buffer, a table of blocks or a factor in memory.
	NeedsStaging bool
	// StagesHostOutput says that the batch is a request whose output the waiter copies into host memory, which a CUDA stream cannot.
	StagesHostOutput bool
	// Buffered says that the batch has only small sends whose data is copied at once, and so needs no waiter.
	Buffered bool
	// Pieces has more than one piece only if the batch's one operation is pipelined.
	Pieces collectives.Pieces
	// Flags is the first operation's slot, whose flags serve the whole batch.
	Flags *layout.Slot
}

// Through returns the value of the Ready or Done flag that covers the pieces up to k.
func (b *Batch) Through(k uint32) uint32 {
	if k+1 == b.Pieces.Count() {
		return layout.All
	}
	return k + 1
}

// StagesDevice reports whether Operation.StagesDevice holds for any operation.
func (b *Batch) StagesDevice() bool {
	return b.NeedsStaging && slices.ContainsFunc(b.Ops, (*Operation).StagesDevice)
}

// BouncesDevice reports whether Operation.BouncesDevice holds for any operation.
func (b *Batch) BouncesDevice() bool {
	return b.NeedsStaging && slices.ContainsFunc(b.Ops, (*Operation).BouncesDevice)
}

// HasRun reports whether the slot of an operation that has not retired holds an Outcome.
func (b *Batch) HasRun(o *Operation) bool {
	return o.Slot.State.Load() == layout.Finished || b.Recorded && b.Flags.Runs.Load() > 0
}
