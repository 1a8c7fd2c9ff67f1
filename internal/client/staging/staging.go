// Package staging makes a rank's buffers reachable by whoever runs its operations. It shares a buffer as it is where it
// can, and otherwise finds memory for a copy, and decides who makes that copy.
//
// A batch goes through these steps, of which all but the first are needed only if it NeedsStaging:
//
//	Share    offers each buffer to the sidecar, or notes why it is staged, and gives staged device buffers their
//	         Workspaces. It may wait for the sidecar.
//	Lease    takes host memory for the other copies and for tables, and gives those buffers their routes. It never waits.
//	Map      pins that memory for the GPU.
//	CopyIn   and CopyOut are the copies by the rank's stream or caller. The CopyThread makes the others.
//	Return   gives the memory back.
//
// The choices need no word from other ranks, because the sidecar takes any mix of routes.
//
// Each type has its own lock, under which it makes no driver call and takes no lock of another package.
package staging

import (
	"slices"
	"sync"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/collectives/path"
	"github.com/commsvc/commsvc/internal/client/operation"
	"github.com/commsvc/commsvc/internal/cuda"
	"github.com/commsvc/commsvc/internal/layout"
	"github.com/commsvc/commsvc/ipc"
)

// A stream's own copy is quicker than a turn of the sidecar on the GPU up to this many bytes in a buffer, and in the
// batches of all ranks.
const smallBytes, smallBytesInAll = 128 << 10, 2 << 20

// Config is what a Stager knows of its rank.
type Config struct {
	Mailbox     *Mailbox
	Workspaces  *Workspaces
	Rank, Ranks int
	// Forced says that every buffer is staged through host memory.
	Forced bool
	// Export shares memory with the sidecar.
	Export func(*ipc.Memory) (ipc.Export, error)
	// LeavesNode, if set, reports whether an operation's data may go to or come from another node.
	LeavesNode func(*operation.Operation) bool
}

// Stager stages the buffers of one rank.
type Stager struct {
	Config

	mu         sync.Mutex
	arena      arena
	registered []collectives.Span
	// hostOutputs counts the batches that have StagesHostOutput.
	hostOutputs int
}

// New returns a Stager that has leased nothing.
func New(config Config) *Stager {
	return &Stager{Config: config, arena: arena{mailbox: config.Mailbox, scratch: map[sequenceKey][2]*scratch{}}}
}

// onePiece covers any buffer.
var onePiece = collectives.Whole(1 << 62)

// Share lets the sidecar use each buffer of a batch directly if it can, and otherwise notes why not.
func (s *Stager) Share(batch *operation.Batch) error {
	var common path.BufferFacts
	if s.Forced {
		common = path.StagingForced
	} else if s.isSmallInternode(batch) {
		common = path.SmallInternode
	}
	batch.Pieces = onePiece
	for _, o := range batch.Ops {
		var wantsWorkspace [2]bool
		for side := range o.Buffers {
			b := &o.Buffers[side]
			if b.Extent > 0 {
				facts := common | s.factsOf(o, collectives.Side(side), batch.Recorded)
				whyPrivate := b.WhyPrivate()
				if whyPrivate != "" {
					facts |= path.Private
				}
				b.WhyStaged = facts.WhyStaged(whyPrivate)
				wantsWorkspace[side] = b.WhyStaged != "" && facts.StagesOnDevice()
				if err := s.share(o, collectives.Side(side)); err != nil {
					return err
				}
			} else if b.Blocks.Count == 0 {
				o.Places[side].Route = layout.Omitted
			}
			batch.NeedsStaging = batch.NeedsStaging || b.WhyStaged != "" || b.Blocks.Table != nil || o.FactorInSlot
		}
		if wantsWorkspace != [2]bool{} {
			if err := s.stageOnDevice(o, wantsWorkspace, &batch.On); err != nil {
				return err
			}
		}
	}
	return nil
}

// share offers a buffer to the sidecar, unless it is known to be staged. If the sidecar refuses, it is staged through the host.
func (s *Stager) share(o *operation.Operation, side collectives.Side) error {
	b := &o.Buffers[side]
	if b.WhyStaged == "" {
		export, err := s.Export(&b.Memory)
		if err != nil {
			return err
		}
		if b.WhyStaged = export.Refusal; b.WhyStaged == "" {
			o.Places[side] = layout.Place{Route: layout.Direct, Region: export.Region, Offset: uint64(b.Addr - b.Start)}
			o.Layout = b.Layout
			return nil
		}
	}
	if b.OnHost() && b.Layout.Dense() {
		o.Places[side].Region = layout.Plain
	}
	return nil
}

func (s *Stager) factsOf(o *operation.Operation, side collectives.Side, recorded bool) (facts path.BufferFacts) {
	b := &o.Buffers[side]
	if b.Context == 0 {
		facts |= path.OnHost
	}
	if o.Message.Verb.OneSided() {
		facts |= path.OneSided
	}
	switch {
	case b.Layout.Dense():
	case b.Reduction != nil:
		facts |= path.UserReduction
	case b.Map != nil:
		facts |= path.Irregular
	case !o.IsMessage():
		facts |= path.StridedCollective
	case o.Message.Verb == collectives.Accumulates:
		facts |= path.StridedAccumulate
	}
	if recorded && b.Allocator == cuda.Virtual && b.Exportable && !o.IsWindow() && !s.isRegistered(b.Addr, b.Extent) {
		facts |= path.Remappable
	}
	if side == collectives.Send && b.Blocks.Table != nil && o.Call.Shifts(&b.Buffer, &o.Buffers[collectives.Recv].Buffer) {
		facts |= path.Shifted
	}
	return facts
}

// isSmallInternode goes by what the other ranks know too, since a mix of routes is slower than either.
func (s *Stager) isSmallInternode(batch *operation.Batch) bool {
	if s.LeavesNode == nil || !batch.On.IsCUDA() || batch.IsRequest || batch.Recorded || !slices.ContainsFunc(batch.Ops, s.LeavesNode) {
		return false
	}
	var total uint64
	for _, o := range batch.Ops {
		bytes, ranks := o.Message.Bytes, uint64(2)
		if !o.IsMessage() {
			bytes, ranks = o.Call.BlockBytes()*o.Call.Widest(s.Ranks), uint64(s.Ranks)
		}
		if total += bytes * ranks; bytes > smallBytes || o.Message.Verb.OneSided() || o.Call.Kind.Varies() || !o.IsDenseIn(batch.On.Context) {
			return false
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	return total <= smallBytesInAll && s.arena.top() < optionalLimit
}

// Register notes that a range keeps its pages.
func (s *Stager) Register(addr uintptr, bytes uint64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.registered = append(s.registered, collectives.Span{Offset: uint64(addr), Bytes: bytes})
}

// Deregister undoes the latest Register of an address, and reports whether there was one.
func (s *Stager) Deregister(addr uintptr) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	for i, span := range slices.Backward(s.registered) {
		if span.Offset == uint64(addr) {
			s.registered = slices.Delete(s.registered, i, i+1)
			return true
		}
	}
	return false
}

func (s *Stager) isRegistered(addr uintptr, bytes uint64) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.ContainsFunc(s.registered, func(span collectives.Span) bool {
		return span.Offset <= uint64(addr) && uint64(addr)+bytes <= span.End()
	})
}
