package staging

import (
	"errors"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/client/operation"
	"github.com/commsvc/commsvc/internal/cuda"
	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/internal/pack"
	"github.com/commsvc/commsvc/streams"
)

// copiesBackAll reports whether a CUDA stream may copy the batch's outputs. That cannot know a message's length, so
// the staged copy must start with the buffer's bytes, of which a short message changes few.
func copiesBackAll(batch *operation.Batch) bool {
	return batch.On.IsCUDA() || batch.IsRequest && !batch.StagesHostOutput || batch.Recorded
}

// CopyIn adds the steps that stage piece k of a batch's inputs.
func (s *Stager) CopyIn(q streams.Queue, batch *operation.Batch, k uint32) {
	if !batch.NeedsStaging {
		return
	}
	piece := batch.Pieces.Span(k)
	for _, o := range batch.Ops {
		if o.StreamCopies(collectives.Send) {
			copyPiece(q, s.Mailbox, o, collectives.Send, piece, true)
		}
		if o.FactorInSlot && k == 0 {
			q.Copy(o.FactorContext, slotFactorAddr(o), o.FactorAddr, cuda.DenseBox(o.Call.Type.FactorType().Size()), true)
		}
		// No message of a neighborhood collective is short.
		if o.Message.Verb == collectives.Receives && o.StreamCopies(collectives.Recv) && copiesBackAll(batch) && !o.InNeighborhood() {
			copyPiece(q, s.Mailbox, o, collectives.Recv, piece, true)
		}
	}
}

// CopyOut adds the steps that bring piece k of a batch's staged outputs into its buffers. They follow the wait for Done.
func (s *Stager) CopyOut(q streams.Queue, batch *operation.Batch, k uint32) {
	if !batch.NeedsStaging {
		return
	}
	for _, o := range batch.Ops {
		if !o.StreamCopies(collectives.Recv) {
			continue
		}
		piece := batch.Pieces.Span(k)
		if o.Message.Verb == collectives.Receives && !copiesBackAll(batch) {
			piece.Bytes = o.Slot.Outcome.Found.Bytes
		}
		copyPiece(q, s.Mailbox, o, collectives.Recv, piece, false)
	}
}

// copyPiece copies a piece of each block of a buffer into its staging memory if `inbound` is set, or else out of it.
func copyPiece(q streams.Queue, mailbox *Mailbox, o *operation.Operation, side collectives.Side, piece collectives.Span, inbound bool) {
	b := &o.Buffers[side]
	staged, blocks := b.Staging.Addr, b.Blocks.Cut(piece)
	if b.Combiner != nil {
		combine(q, b, blocks.At(0))
		return
	}
	for i := 0; i < blocks.Count; {
		span := blocks.At(i)
		for i++; i < blocks.Count && blocks.At(i).Offset == span.End(); i++ {
			span.Bytes += blocks.At(i).Bytes
		}
		for span.Bytes > 0 {
			part := span
			if !inWorkspace(o, side) {
				// No copy by a GPU may span two pinned chunks.
				part = span.Within(collectives.Span{Bytes: mailbox.Chunk(staged).End() - uint64(staged)})
			}
			copyPart(q, b, part, staged, inbound)
			staged += uintptr(part.Bytes)
			span = collectives.Span{Offset: part.End(), Bytes: span.Bytes - part.Bytes}
		}
	}
}

func combine(q streams.Queue, b *operation.Buffer, piece collectives.Span) {
	q.Do(0, func(cuda.Stream) error { return b.Combiner.Take(b.Staging.Addr, piece) })
}

// copyPart copies between a part of a buffer's packed form and the memory at `staged`.
func copyPart(q streams.Queue, b *operation.Buffer, part collectives.Span, staged uintptr, inbound bool) {
	if b.Map != nil {
		pack.Copy{Shape: &b.Shape, Addr: b.Addr, Part: part, Packed: staged, Unpacks: !inbound}.AddTo(q, b.Context)
		return
	}
	for at, box := range b.Layout.Boxes(part) {
		q.Copy(b.Context, staged, b.Addr+uintptr(at), cuda.Box(box), inbound)
		staged += uintptr(box.Bytes())
	}
}

// CopyFailure returns the error of an operation whose buffer could not be copied.
func CopyFailure(err error) *fault.Error {
	if own, ok := errors.AsType[*fault.Error](err); ok { // of a user-defined operator
		return own
	}
	code := fault.Arg
	if _, ok := errors.AsType[*cuda.Error](err); ok {
		code = fault.CUDA
	}
	return fault.New(code, "cannot copy a buffer: %v", err)
}
