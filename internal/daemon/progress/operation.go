package progress

import (
	"slices"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/daemon/diagnose"
	"github.com/commsvc/commsvc/internal/daemon/monitor"
	"github.com/commsvc/commsvc/internal/devicepath/planner"
	"github.com/commsvc/commsvc/internal/fault"
)

// phase is how far an active operation has got with its current piece.
type phase uint8

const (
	waiting    phase = iota // for the streams to be ready, and for the copy threads to be free
	copyingIn               // copy threads put inputs into their bounce buffers
	executing               // the executor has the piece, and the parts are claimed
	copyingOut              // copy threads take outputs from their bounce buffers
)

// Operation moves the data of a collective, from the first rank's call until its last piece has run. It also moves that
// of a message or a one-sided access, as a collective between the two ends.
type Operation struct {
	Call collectives.Call
	// Parts is indexed as the plan's ranks are, and for a collective has only this node's. An entry is nil until that
	// rank has called, or where another node or a message's kept data takes its place.
	Parts []*Part
	// First stands for the operation in messages. It is the first part to be called, or the origin of an access.
	First *Part
	// Transfer is set if the data goes between nodes.
	Transfer Transfer

	message *Message
	ends    [2]*Part // the memory of Parts, for a message or an access
	// These count the ranks of a collective that have not called it, and those whose streams have not reached it.
	absent, awaited int
	allReached      monitor.Moment

	pieces collectives.Pieces
	piece  uint32 // the current piece
	phase  phase
	// bounces says that the operation has borrowed copy threads. queuedFor is the one that it waits to borrow, if any.
	bounces   bool
	queuedFor *copyThread

	// offered says that the ranks' kernels may run it. If they give it back, missing lists the slices that are left, unless all are.
	offered bool
	offer   planner.Offer
	missing []int
}

// spareOperations has those of finished collectives, which nothing may use after that poll.
type spareOperations []*Operation

func (s *spareOperations) keep(finished *Operation) {
	if len(*s) < mostSpares {
		*s = append(*s, finished)
	}
}

// newCollective returns the operation of a first part, for so many ranks on this node.
func (s *spareOperations) newCollective(first *Part, ranks int) *Operation {
	o := popOrNew((*[]*Operation)(s))
	parts := slices.Grow(o.Parts[:0], ranks)[:ranks]
	clear(parts)
	*o = Operation{Call: first.Call, First: first, Parts: parts, absent: ranks, awaited: ranks, offer: o.offer}
	return o
}

// SetEnds makes o a copy from one part to another. One of them may be nil.
func (o *Operation) SetEnds(from, to *Part) *Operation {
	*o = Operation{Call: collectives.Call{Kind: collectives.Bcast}, ends: [2]*Part{from, to}}
	o.Parts = o.ends[:]
	for p := range o.Present {
		o.First, p.operation = p, o
	}
	return o
}

// Present yields the parts that are not nil.
func (o *Operation) Present(yield func(*Part) bool) {
	for _, p := range o.Parts {
		if p != nil && !yield(p) {
			return
		}
	}
}

// AllCalled reports whether every rank of this node has called the operation.
func (o *Operation) AllCalled() bool { return o.absent == 0 }

// Longest returns the bytes of the longest block.
func (o *Operation) Longest() (longest uint64) {
	for p := range o.Present {
		for side := range p.Buffers {
			_, bytes, _ := p.Buffers[side].Blocks.Measure()
			longest = max(longest, bytes)
		}
	}
	return longest
}

// ReadyFor reports whether every stream is ready for a piece.
func (o *Operation) ReadyFor(piece uint32) bool {
	for p := range o.Present {
		if !p.readyFor(piece) {
			return false
		}
	}
	return true
}

// claim takes every part, or none.
func (o *Operation) claim() bool {
	for p := range o.Present {
		if !p.claim() {
			o.Unclaim()
			return false
		}
	}
	return true
}

// Unclaim gives the slots back to their owners, who may then cancel them.
func (o *Operation) Unclaim() {
	for p := range o.Present {
		p.unclaim()
	}
}

// PassPiece ends a piece that is not the last, and unclaims the parts.
func (o *Operation) PassPiece() {
	o.piece++
	for p := range o.Present {
		// Done is stored while the slot is claimed, so that it cannot overwrite the owner's release.
		if p.window == nil {
			p.submission.flags.Done.Store(o.piece)
		}
		p.clock = diagnose.WaitClock{}
		p.unclaim()
	}
}

// Finish ends every part of a claimed operation.
func (o *Operation) Finish() {
	for p := range o.Present {
		p.Finish()
	}
}

// CannotRun returns the failure for an error of the executor.
func (o *Operation) CannotRun(err error) *fault.Error {
	return fault.New(fault.CUDA, "the sidecar could not run %s: %v", o.First.Label(), err)
}
