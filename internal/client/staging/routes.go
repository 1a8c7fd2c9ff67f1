package staging

import (
	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/client/operation"
	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/internal/layout"
	"github.com/commsvc/commsvc/ipc"
	"github.com/commsvc/commsvc/shm"
	"github.com/commsvc/commsvc/streams"
)

// Lease takes the arena memory of a batch, and reports whether there was room. If not, it can be called again.
func (s *Stager) Lease(batch *operation.Batch) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case !s.writeTables(batch):
		return false
	case batch.Recorded:
		return s.routeRecorded(batch)
	}
	s.routeOnce(batch)
	return true
}

// writeTables writes the tables of listed blocks into the arena, and reports whether all fit.
func (s *Stager) writeTables(batch *operation.Batch) bool {
	for _, o := range batch.Ops {
		for side := range o.Buffers {
			b := &o.Buffers[side]
			if b.Blocks.Table == nil || b.Staging.Table.Bytes != 0 {
				continue
			}
			var ok bool
			if b.Staging.Table, ok = s.arena.take(layout.TableBytes(s.Ranks), tableLimit); !ok {
				return false
			}
			o.Places[side].Table = b.Staging.Table.Offset
			table, _ := s.Mailbox.Table(b.Staging.Table.Offset, s.Ranks) // a lease is mapped
			if copy(table, b.Blocks.Table); inWorkspace(o, collectives.Side(side)) {
				copy(table, b.Blocks.Closed().Table)
			}
		}
	}
	return true
}

// piecesOf returns how an operation is cut if it is pipelined. A workspace is filled all at once.
func (s *Stager) piecesOf(o *operation.Operation) collectives.Pieces {
	if inWorkspace(o, collectives.Send) || inWorkspace(o, collectives.Recv) {
		return onePiece
	}
	_, in, _ := o.Buffers[collectives.Send].Blocks.Measure()
	_, out, _ := o.Buffers[collectives.Recv].Blocks.Measure()
	return o.Pieces(max(in, out), s.Ranks)
}

// firstPieceBytes returns how much memory a buffer needs, to be staged piece by piece.
func firstPieceBytes(b *operation.Buffer, pieces collectives.Pieces) uint64 {
	blocks := b.Blocks
	if pieces != onePiece {
		blocks = blocks.Cut(pieces.Span(0))
	}
	bytes, _, _ := blocks.Measure()
	return bytes
}

// throughHost yields the staged buffers of a batch that go through host memory.
func throughHost(batch *operation.Batch) func(func(*operation.Operation, collectives.Side) bool) {
	return func(yield func(*operation.Operation, collectives.Side) bool) {
		for _, o := range batch.Ops {
			for side := range o.Buffers {
				if o.Buffers[side].WhyStaged != "" && !inWorkspace(o, collectives.Side(side)) && !yield(o, collectives.Side(side)) {
					return
				}
			}
		}
	}
}

// routeOnce chooses who copies each staged buffer of a batch that runs once. A stream does if it can reach the memory
// and there is room; the copy thread always can.
//
// Only a lone operation may be pipelined: its stream waits between pieces, which would hold back anything that started with it.
func (s *Stager) routeOnce(batch *operation.Batch) {
	pieces, onCUDA := s.piecesOf(batch.Ops[0]), batch.On.IsCUDA()
	pipelined := batch.Alone && len(batch.Ops) == 1 && !batch.IsRequest && onCUDA && pieces.Count() > 1
	for o, side := range throughHost(batch) {
		b := &o.Buffers[side]
		route, bytes, limit := layout.Staged, firstPieceBytes(b, onePiece), uint64(0)
		isAwaited := batch.IsRequest && side == collectives.Recv
		switch {
		case b.Reduction != nil:
			// The function then runs before any rank has finished, and never on a thread of the program.
		case b.OnHost():
			if !onCUDA && bytes <= collectives.EagerBytes && (!isAwaited || s.mayStageHostOutput(batch)) {
				limit = hostLimit
			}
		case pipelined:
			route, bytes, limit = layout.Pipelined, firstPieceBytes(b, pieces), deviceLimit
		case onCUDA || batch.IsRequest || !batch.Alone || pieces.Count() == 1:
			// The copy thread's driver calls could queue behind a wait that the application enqueues later.
			limit = deviceLimit
		}
		var ok bool
		if b.Staging.Copy, ok = s.arena.take(bytes, limit); !ok {
			route = layout.Bounced
		} else if route == layout.Pipelined {
			batch.Pieces = pieces
		} else if isAwaited && b.OnHost() && !batch.StagesHostOutput {
			batch.StagesHostOutput = true
			s.hostOutputs++
		}
		o.Places[side].Route, o.Places[side].Offset = route, b.Staging.Copy.Offset
	}
}

// mayStageHostOutput reports whether a request's output can stay in the arena until the request is waited for. It cannot retire
// before that. So it keeps its slots, and a receive keeps the rank's others from the host path, which within a node is the greater loss.
//
// In the place of a CUDA stream that waits, a goroutine copies the outputs. Its driver calls could queue behind that wait.
func (s *Stager) mayStageHostOutput(batch *operation.Batch) bool {
	const mostHostOutputs = 1024
	return s.hostOutputs < mostHostOutputs && (s.LeavesNode != nil || !batch.Ops[0].HandedOver) && !batch.StagesDevice()
}

// routeRecorded is routeOnce for a recorded batch, and reports whether there was room. Device memory is never bounced:
// no call could hold back the wait that may block the copy thread.
func (s *Stager) routeRecorded(batch *operation.Batch) bool {
	pieces, lone := s.piecesOf(batch.Ops[0]), len(batch.Ops) == 1
	mayPipeline := lone && pieces.Count() > 1 && batch.StagesDevice()
	// Nothing comes between the two halves of such a call, so later calls can use its memory after it.
	inTurn := batch.Alone && lone && batch.On.Capture.Active() && !batch.IsRequest
	return (!inTurn || !mayPipeline) && s.leaseRecorded(batch, layout.Staged, onePiece, inTurn) ||
		mayPipeline && s.leaseRecorded(batch, layout.Pipelined, pieces, inTurn)
}

// leaseRecorded gives the route to every staged device buffer of a recorded batch, or to none of them.
func (s *Stager) leaseRecorded(batch *operation.Batch, route layout.Route, pieces collectives.Pieces, inTurn bool) bool {
	batch.Pieces = onePiece
	for o, side := range throughHost(batch) {
		b, ok := &o.Buffers[side], false
		switch bytes := firstPieceBytes(b, pieces); {
		case b.OnHost() || o.IsWindow():
			o.Places[side].Route = layout.Bounced
			continue
		case !inTurn:
			b.Staging.Copy, ok = s.arena.take(bytes, RecordedLimit)
		default:
			if scratch := s.arena.takeScratch(sequenceOf(&batch.On), side, bytes); scratch != nil {
				b.Staging.Copy, b.Staging.Shared, ok = scratch.Lease, scratch, true
			}
		}
		if !ok {
			for o, side := range throughHost(batch) {
				s.returnCopy(&o.Buffers[side].Staging)
			}
			return false
		}
		o.Places[side].Route, o.Places[side].Offset, batch.Pieces = route, b.Staging.Copy.Offset, pieces
	}
	return true
}

// Return gives back the memory of a batch that nothing will touch again.
func (s *Stager) Return(batch *operation.Batch) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if batch.StagesHostOutput {
		s.hostOutputs--
	}
	for _, o := range batch.Ops {
		for side := range o.Buffers {
			s.returnCopy(&o.Buffers[side].Staging)
			s.arena.giveBack(o.Buffers[side].Staging.Table)
		}
	}
}

func (s *Stager) returnCopy(staging *operation.Staging) {
	if staging.Shared != nil {
		staging.Shared.Release()
	} else {
		s.arena.giveBack(staging.Copy)
	}
	staging.Copy, staging.Shared = ipc.Lease{}, nil
}

// Map finds the host memory through which a batch is staged, and lets the GPUs reach the part that they copy. The
// operations must have their slots.
func (s *Stager) Map(batch *operation.Batch) error {
	for o, side := range throughHost(batch) {
		if err := s.mapCopy(o, side, &batch.On); err != nil {
			return err
		}
	}
	for _, o := range batch.Ops {
		if err := prepareCopies(o, batch); err != nil {
			return fault.New(fault.CUDA, "cannot make a stream for staging: %v", err)
		}
		if err := s.pinFactor(o, batch); err != nil {
			return fault.New(fault.CUDA, "cannot pin memory for the factor: %v", err)
		}
	}
	return nil
}

// prepareCopies is for the device memory of an operation that the copy thread or a host stream may copy.
func prepareCopies(o *operation.Operation, batch *operation.Batch) (err error) {
	inline := batch.On.Host != nil || batch.IsRequest || batch.Recorded
	for side := 0; side < len(o.Buffers) && err == nil; side++ {
		if b := &o.Buffers[side]; b.Context != 0 && b.WhyStaged != "" && (inline || o.Places[side].Route == layout.Bounced) {
			err = streams.PrepareCopies(b.Context)
		}
	}
	if err == nil && inline && o.FactorContext != 0 {
		err = streams.PrepareCopies(o.FactorContext)
	}
	return err
}

func (s *Stager) mapCopy(o *operation.Operation, side collectives.Side, on *operation.Stream) (err error) {
	b := &o.Buffers[side]
	if o.Places[side].Route == layout.Bounced {
		b.Staging.Addr, err = s.Mailbox.BounceBuffer(side, firstPieceBytes(b, onePiece))
	} else {
		var data []byte
		data, err = s.Mailbox.Arena(b.Staging.Copy.Offset, b.Staging.Copy.Bytes)
		b.Staging.Addr = shm.AddressOf(data)
	}
	if err != nil || b.OnHost() {
		return err
	}
	var contextID uint64
	if b.Context == on.Context {
		contextID = on.ContextID
	}
	if _, err := s.Mailbox.Pin(b.Context, contextID, b.Staging.Addr, max(b.Staging.Copy.Bytes, 1)); err != nil {
		return fault.New(fault.CUDA, "cannot pin memory for staging: %v", err)
	}
	return nil
}

// pinFactor pins the slot of an operation whose factor a CUDA stream may copy there.
func (s *Stager) pinFactor(o *operation.Operation, batch *operation.Batch) (err error) {
	switch on := &batch.On; {
	case !o.FactorInSlot:
	case on.IsCUDA():
		_, err = s.Mailbox.Pin(on.Context, on.ContextID, slotFactorAddr(o), 1)
	case batch.Recorded && o.FactorContext != 0:
		_, err = s.Mailbox.Pin(o.FactorContext, 0, slotFactorAddr(o), 1)
	}
	return err
}

func slotFactorAddr(o *operation.Operation) uintptr { return shm.AddressOf(o.Slot.Factor[:]) }
