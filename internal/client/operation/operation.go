// Package operation holds the plain data that the client's packages share: an operation with its buffers, the batch in
// which it is submitted, the stream that a call has named, and what a call reports. Nothing here has a lock.
package operation

import (
	"errors"
	"fmt"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/cuda"
	"github.com/commsvc/commsvc/internal/layout"
	"github.com/commsvc/commsvc/internal/pack"
	"github.com/commsvc/commsvc/ipc"
)

// Operation is one rank's part in a collective, or its end of a message.
type Operation struct {
	layout.Description
	Buffers [2]Buffer // by side
	// ElementBytes is the unit of a receive's count.
	ElementBytes uint64
	// With FactorInSlot, these say where the factor lies. The context is 0 for host memory.
	FactorAddr    uintptr
	FactorContext cuda.Context

	// HandedOver says that the host path has started the operation, and has given it its Sequence.
	HandedOver bool

	// Slot and its Index are set before the operation is posted, and are its own until it retires.
	Slot  *layout.Slot
	Index uint32
	// Outcome is copied from the slot when the operation retires.
	Outcome layout.Outcome
}

// Buffer is one side of an operation.
type Buffer struct {
	collectives.Buffer
	ipc.Memory
	// WhyStaged is empty if the buffer itself is shared, or there is none.
	WhyStaged string
	Staging   Staging
	// Combiner is set if the buffer has a Reduction. Only the copy thread uses it.
	Combiner *pack.Combiner
}

// Staging is the memory that a Buffer has leased. Only package staging uses the fields.
type Staging struct {
	// Addr is that of the buffer's packed copy, or of its bounce buffer.
	Addr uintptr
	// Copy and Table are in the mailbox's arena: the packed copy, and the table of listed blocks.
	Copy, Table ipc.Lease
	// Shared is set if the packed copy lies in a device workspace or a graph's scratch, which operations use in turn.
	Shared interface{ Release() }
}

// Name returns what the operation is called before it has a sequence number.
func (o *Operation) Name() string {
	if o.IsMessage() {
		return o.Message.Verb.String()
	}
	return o.Call.Kind.String()
}

// BufferName returns what the C interface calls a side.
func (o *Operation) BufferName(side collectives.Side) string {
	if o.IsMessage() {
		return "the buffer"
	}
	return o.Call.BufferName(side)
}

// Inspect finds out what memory the buffers are. It does not ask the driver again about an allocation that holds the other
// buffer, or one of the `pending` operations, since the program may not free that before they have run.
func (o *Operation) Inspect(heap *ipc.Heap, on *Stream, pending ...*Operation) error {
	for side := range o.Buffers {
		b := &o.Buffers[side]
		if b.Extent == 0 {
			continue
		}
		known := o.allocationOf(b)
		for i := 0; known == nil && i < len(pending); i++ {
			known = pending[i].allocationOf(b)
		}
		if known != nil {
			b.Allocation = *known
		} else if err := inspect(&b.Memory, heap, b.Addr, b.Extent, on); err != nil {
			return fmt.Errorf("%s %w", o.BufferName(collectives.Side(side)), err)
		}
	}
	return nil
}

// allocationOf returns the device allocation of one of the operation's buffers if that holds b too, or nil.
func (o *Operation) allocationOf(b *Buffer) *cuda.Allocation {
	for side := range o.Buffers {
		if m := &o.Buffers[side].Memory; m.Holds(b.Addr, b.Extent) {
			return &m.Allocation
		}
	}
	return nil
}

// SetFactor takes the factor of a pre-multiplied sum. That may lie in memory which the stream has yet to write. The
// stream then copies it into the slot, where the sidecar reads it once the rank is ready.
func (o *Operation) SetFactor(factor collectives.Factor, heap *ipc.Heap, on *Stream) error {
	if o.Factor = factor.Value; factor.Addr == 0 || !o.Call.Kind.Reduces() {
		return nil
	}
	ctx, err := ContextOf(heap, "the factor", factor.Addr, o.Call.Type.FactorType().Size(), on)
	if err != nil {
		return err
	}
	o.FactorInSlot, o.FactorAddr, o.FactorContext = true, factor.Addr, ctx
	return nil
}

// ContextOf checks the memory of an argument with the given name, and returns its context, or 0 for the host.
func ContextOf(heap *ipc.Heap, name string, addr uintptr, bytes uint64, on *Stream) (cuda.Context, error) {
	var m ipc.Memory
	if err := inspect(&m, heap, addr, bytes, on); err != nil {
		return 0, fmt.Errorf("%s %w", name, err)
	}
	return m.Context, nil
}

// inspect fills in a zero Memory. Its error is the rest of a sentence that begins with the argument's name.
func inspect(m *ipc.Memory, heap *ipc.Heap, addr uintptr, bytes uint64, on *Stream) error {
	switch err := heap.InspectInto(m, on.Context, addr, bytes); {
	case err == nil:
	case on.Capture.Active() && errors.Is(err, ipc.ErrUnknown):
		// What a graph allocates has an address, but no memory until it is launched.
		m.Context, m.Allocator = on.Context, cuda.Pooled
	default:
		return fmt.Errorf("(%#x) %w", addr, err)
	}
	return nil
}

// Uses reports whether either side takes a route.
func (o *Operation) Uses(route layout.Route) bool {
	return o.Places[0].Route == route || o.Places[1].Route == route
}

// IsDenseIn reports whether all buffers are dense memory of a context, or of the host for 0, and the factor is a value.
func (o *Operation) IsDenseIn(ctx cuda.Context) bool {
	for side := range o.Buffers {
		if b := &o.Buffers[side]; b.Extent > 0 && (b.Context != ctx || !b.Layout.Dense()) {
			return false
		}
	}
	return !o.FactorInSlot
}

// IsTwoSided reports whether the operation is a send, a receive or a probe.
func (o *Operation) IsTwoSided() bool { return o.IsMessage() && !o.Message.Verb.OneSided() }

// InNeighborhood reports whether the operation is a message of a neighborhood collective.
func (o *Operation) InNeighborhood() bool { return o.Message.Tag == collectives.NeighborTag }

// IsWindow reports whether the operation is the exposure of a window's range, which never runs.
func (o *Operation) IsWindow() bool { return o.Message.Verb == collectives.Exposes }

// StagesDevice reports whether staging the operation may need driver calls.
func (o *Operation) StagesDevice() bool {
	for side := range o.Buffers {
		if b := &o.Buffers[side]; b.WhyStaged != "" && b.Context != 0 {
			return true
		}
	}
	return o.FactorInSlot
}

// BouncesDevice reports whether the operation needs driver calls of the copy thread. A stream that waits could hold
// those up.
func (o *Operation) BouncesDevice() bool {
	for side := range o.Buffers {
		if o.Places[side].Route == layout.Bounced && o.Buffers[side].Context != 0 {
			return true
		}
	}
	return false
}

// StreamCopies reports whether a side is staged by the rank's own stream or caller, not by the copy thread.
func (o *Operation) StreamCopies(side collectives.Side) bool {
	return o.Buffers[side].WhyStaged != "" && o.Places[side].Route != layout.Bounced
}

// Bytes returns the packed length of the longer buffer.
func (o *Operation) Bytes() uint64 {
	in, _, _ := o.Buffers[collectives.Send].Blocks.Measure()
	out, _, _ := o.Buffers[collectives.Recv].Blocks.Measure()
	return max(in, out)
}
