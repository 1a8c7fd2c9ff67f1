package client

import (
	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/internal/wire"
	"github.com/commsvc/commsvc/shm"
)

// rounds is how the ranks of a collective keep in step at the desks. In each round a rank fills its cell
// and pad, waits for the others, and reads theirs.
type rounds struct {
	comm *Comm
	// count is that of the rounds that have succeeded, which is the same on every rank.
	count uint64
	// trouble ends a collective that has been agreed on.
	trouble *fault.Error
}

// cell returns a rank's for the next round.
func (r *rounds) cell(rank int) *wire.Cell { return &r.comm.desks.of(rank).Cells[r.count&1] }

// lastCell returns a rank's of the last round.
func (r *rounds) lastCell(rank int) *wire.Cell { return &r.comm.desks.of(rank).Cells[^r.count&1] }

// ownPad returns where this rank shows so many bytes in the next round.
func (r *rounds) ownPad(bytes uint64) uintptr { return r.padIn(r.comm.rank, r.count&1, bytes) }

// pad returns where a rank has shown so many bytes in the last round.
func (r *rounds) pad(rank int, bytes uint64) uintptr { return r.padIn(rank, ^r.count&1, bytes) }

func (r *rounds) padIn(rank int, cell, bytes uint64) uintptr {
	if inline := &r.comm.desks.of(rank).Cells[cell].Inline; bytes <= uint64(len(inline)) {
		return shm.AddressOf(inline[:])
	}
	return shm.AddressOf(r.comm.desks.Pads[rank][cell][:])
}

func (r *rounds) mark(number, phase uint64) {
	r.cell(r.comm.rank).Mark.Store(number*wire.Phases + phase)
	r.comm.desks.round.Nudge()
}

// agree is the first round, with the call in the cell. It reports whether every rank does the
// collective here. Otherwise none does.
func (r *rounds) agree(sequence uint64) bool {
	c := r.comm
	offered, own := sequence*wire.Phases+wire.Offered, r.cell(c.rank)
	r.mark(sequence, wire.Offered)
	backoff := c.deskBackoff()
	for looks, peer := min(c.size-1, 2), 0; looks > 0; {
		if peer == c.size {
			looks, peer = looks-1, 0
			continue
		}
		cell, desk := r.cell(peer), c.desks.of(peer)
		if peer == c.rank || cell.Mark.Load() == offered {
			if peer != c.rank && cell.Call != own.Call {
				return r.withdraw(sequence)
			}
			peer++
			continue
		}
		hopeless := func() bool { return desk.Posted.Load() >= sequence || desk.Left.Load() || c.broken.Load() }
		seen := c.desks.round.Await(func() bool { return cell.Mark.Load() == offered || hopeless() }, &backoff, shm.Tick)
		switch {
		case !seen && backoff.Waited() > deskPatience:
			if !r.waver(sequence, peer, &backoff) {
				return r.withdraw(sequence)
			}
			looks, peer = min(c.size-1, 2), 0
		// A peer that has done this one here may have posted the next, so its cell is read last.
		case seen && cell.Mark.Load() != offered && hopeless() && cell.Mark.Load() != offered:
			return r.withdraw(sequence)
		}
	}
	r.count++
	return true
}

// waver reports whether the rank must go on waiting, because another may have seen everybody's offer.
func (r *rounds) waver(sequence uint64, awaited int, backoff *shm.Backoff) bool {
	c := r.comm
	r.mark(sequence, wire.Wavering)
	for peer := range c.size {
		if mark := r.cell(peer).Mark.Load(); mark/wire.Phases != sequence || mark%wire.Phases == wire.Reached {
			return false
		}
	}
	r.mark(sequence, wire.Offered)
	if cause := c.stalled(awaited, backoff); cause != nil {
		c.fail(cause)
	}
	return true
}

func (r *rounds) withdraw(sequence uint64) bool {
	r.cell(r.comm.rank).Mark.Store(0)
	r.comm.showDetour(sequence)
	return false
}

// next is a later round. It reports whether there is no trouble.
func (r *rounds) next() bool {
	c := r.comm
	if r.trouble != nil {
		return false
	}
	reached := r.count*wire.Phases + wire.Reached
	r.mark(r.count, wire.Reached)
	backoff := c.deskBackoff()
	for peer := 0; peer < c.size && r.trouble == nil; peer++ {
		mark := &r.cell(peer).Mark
		for r.trouble == nil && mark.Load() != reached {
			if c.desks.round.Await(func() bool { return mark.Load() == reached || c.broken.Load() }, &backoff, shm.Tick); mark.Load() != reached {
				r.trouble = c.stalled(peer, &backoff)
			}
		}
	}
	// The caller gets its buffers back, so a rank that has still to read them must not pass this round.
	if r.trouble != nil {
		r.cell(c.rank).Mark.Store(0)
	}
	r.count++
	return r.trouble == nil
}
