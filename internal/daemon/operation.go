package daemon

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/engine"
	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/internal/wire"
	"github.com/commsvc/commsvc/ipc"
)

// operation is one collective, from the first rank's call until its last piece has run.
type operation struct {
	sequence uint64
	call     collectives.Call
	first    int    // the rank whose call that is
	parts    []part // by rank
	arrived  int

	pieces collectives.Pieces
	piece  uint32 // the next to run
	// The ranks below these are known to be ready for that piece, and are claimed for it.
	readyBelow, claimedBelow int
	// waitingSince is when some rank was first seen ready for that piece.
	waitingSince time.Time
}

// part is one rank's share of an operation. Its slot is nil until the rank has called.
type part struct {
	slot    *wire.Slot
	places  [2]wire.Place
	regions [2]*ipc.Region
}

func (o *operation) String() string { return fmt.Sprintf("%v #%d", o.call.Kind, o.sequence) }

// admit checks the description that a member has posted, and matches it with the other ranks'.
func (c *communicator) admit(m *member, index uint32) *fault.Error {
	malformed := func(err error) *fault.Error {
		return fault.New(fault.Arg, "%v described its operation #%d wrongly: %v", m, m.posted, err)
	}
	m.posted++
	if m.open++; index >= wire.Slots || m.open > wire.Slots {
		return malformed(fmt.Errorf("slot %d, with %d in flight", index, m.open))
	}
	slot := &m.mailbox.Slots[index]
	d := slot.Description
	if d.Sequence != m.posted {
		return malformed(fmt.Errorf("it is numbered %d", d.Sequence))
	}
	if err := d.Call.Check(len(c.members)); err != nil {
		return malformed(err)
	}

	at, found := slices.BinarySearchFunc(c.pending, d.Sequence, func(o *operation, sequence uint64) int {
		return cmp.Compare(o.sequence, sequence)
	})
	if !found {
		c.pending = append(c.pending, &operation{
			sequence: d.Sequence, call: d.Call, first: m.rank, parts: make([]part, len(c.members)), pieces: d.Call.Whole(),
		})
	}
	o := c.pending[at]
	if err := collectives.Agree(o.first, o.call, m.rank, d.Call); err != nil {
		return fault.New(fault.Mismatch, "in operation #%d %v", o.sequence, err)
	}
	o.parts[m.rank] = part{slot: slot, places: d.Places}
	o.arrived++
	for side := range d.Places {
		if err := o.holdRegion(m, collectives.Side(side)); err != nil {
			return malformed(err)
		}
	}
	return nil
}

// holdRegion checks that a buffer lies in memory that its rank has shared, and keeps that mapped.
func (o *operation) holdRegion(m *member, side collectives.Side) (err error) {
	p, size := &o.parts[m.rank], len(o.parts)
	place := p.places[side]
	bytes := o.call.BlockBytes() * o.call.Blocks(side, m.rank, size)
	// The root of a scatter in place receives nothing.
	optional := o.call.Kind == collectives.Scatter && side == collectives.Recv && m.rank == int(o.call.Root)
	if bytes == 0 || optional && place.Region == 0 {
		return nil
	}
	if place.Staged != 0 {
		bytes, o.pieces = collectives.PieceBytes, o.call.Pieces(size)
	}
	p.regions[side], err = m.session.imports.Hold(place.Region, place.Offset, bytes)
	return err
}

func (o *operation) releaseRegions() {
	for rank := range o.parts {
		for _, region := range o.parts[rank].regions {
			if region != nil {
				region.Release()
			}
		}
		o.parts[rank].regions = [2]*ipc.Region{}
	}
}

// ready reports whether every rank is ready for the next piece. All must have arrived.
func (o *operation) ready() bool {
	for o.readyBelow < len(o.parts) && o.parts[o.readyBelow].slot.ReadyFor(o.piece) {
		o.readyBelow++
	}
	return o.readyBelow == len(o.parts)
}

// claim takes every rank's slot, or none. A rank that has cancelled has also left a note, which the
// next poll finds.
func (o *operation) claim() bool {
	for ; o.claimedBelow < len(o.parts); o.claimedBelow++ {
		if !o.parts[o.claimedBelow].slot.State.CompareAndSwap(wire.Posted, wire.Claimed) {
			o.unclaim()
			return false
		}
	}
	return true
}

func (o *operation) unclaim() {
	for _, p := range o.parts[:o.claimedBelow] {
		p.slot.State.CompareAndSwap(wire.Claimed, wire.Posted)
	}
	o.claimedBelow = 0
}

// runPiece runs the next piece of a claimed operation, and tells the ranks if it succeeds.
func (c *communicator) runPiece(o *operation) *fault.Error {
	offset, length := o.pieces.Span(o.piece)
	for rank, p := range o.parts {
		for side, region := range p.regions {
			b := engine.Buffer{}
			if region != nil {
				b = engine.Buffer{Addr: region.Addr + uintptr(p.places[side].Offset), Context: region.Context, Peers: region}
				b.Blocks = collectives.Uniform(int(o.call.Blocks(collectives.Side(side), rank, len(o.parts))), o.call.BlockBytes()).
					Cut(collectives.Span{Offset: offset, Bytes: length})
				if p.places[side].Staged != 0 {
					b.Blocks = b.Blocks.Closed()
				}
			}
			c.buffers[rank][side] = b
		}
	}
	c.running.Reset()
	processor, err := c.executor.Run(engine.Job{Call: o.call, Buffers: c.buffers})
	if err != nil {
		return fault.New(fault.CUDA, "the sidecar could not run %v: %v", o, err)
	}

	o.piece, o.readyBelow, o.waitingSince = o.piece+1, 0, time.Time{}
	if o.piece < o.pieces.Count() {
		// While the slots are claimed, so that this cannot overwrite an owner's release.
		for _, p := range o.parts {
			p.slot.Done.Store(o.piece)
		}
		o.unclaim()
		return nil
	}
	// An owner may free its buffers, and reuse its slot, as soon as it sees Done.
	o.releaseRegions()
	for rank, p := range o.parts {
		p.slot.OnGPU.Store(processor == engine.GPU)
		p.slot.State.Store(wire.Finished)
		p.slot.Done.Store(wire.All)
		c.members[rank].open--
	}
	return nil
}
