package client

import (
	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/engine"
	"github.com/commsvc/commsvc/internal/wire"
	"github.com/commsvc/commsvc/shm"
)

// collector runs collectives at the desks. A rank shows a piece of its input, and computes its own output
// from everybody's. A long all-reduce among several does that twice, so that each reads a byte only twice.
type collector struct {
	rounds
	// recent saves a loop the checks of its calls.
	recent [4]hostCall
	oldest int
	plans  map[collectives.Call][]collectives.Step // by Kind and Root
	from   []uintptr
	to     [2]uintptr

	borrowed map[lender]*shm.Segment
	buffers  [][2]uintptr // every rank's, by side, once they are borrowed
}

// givenCall is the arguments of a collective on a built-in datatype.
type givenCall struct {
	call  collectives.Call
	addrs [2]uintptr
}

// hostCall is a collective on dense host memory that has been checked.
type hostCall struct {
	given    givenCall // zero if it is not to be repeated
	call     collectives.Call
	addrs    [2]uintptr // by side
	blocks   [2]uint64
	length   uint64 // of a block
	piece    uint64 // the bytes of each block that a round takes
	widest   uint64 // the most blocks in any rank's input
	sliced   bool   // an all-reduce in which each rank reduces a slice
	lends    bool
	loans    [2]wire.Loan
	steps    []collectives.Step
	combiner engine.Combiner
	path     shortPath
}

// leastSaving is how many bytes less a rank must have to read, for another round to pay. Where ranks take
// turns on a core, a round costs more.
func leastSaving(pace shm.Pace) uint64 {
	if pace == shm.Roomy {
		return 8 << 10
	}
	return 32 << 10
}

// Repeat does a blocking collective, if the same call was made a moment ago and can be done at the
// desks. Otherwise it has no effect that the caller need know of.
func (c *Comm) Repeat(call collectives.Call, send, recv uintptr) (done bool, _ error) {
	given, k := givenCall{call, [2]uintptr{send, recv}}, &c.desks.collector
	c.p.mu.Lock()
	if c.desks.held&collecting == 0 && call.Kind != 0 {
		for i := range k.recent {
			if k.recent[i].given == given {
				return c.collectAndUnlock(&k.recent[i], nil)
			}
		}
	}
	c.p.mu.Unlock()
	return false, nil
}

func (w *Work) collectAtDesks() (done bool, _ error) {
	if call := w.ops[0].Call; call.Kind > collectives.Exscan || call.Kind.Reduces() && call.Op == collectives.PremulSum {
		return false, nil
	}
	w.comm.p.mu.Lock()
	return w.comm.collectAndUnlock(nil, w)
}

// collectAndUnlock takes a recent call, or else new work.
func (c *Comm) collectAndUnlock(h *hostCall, w *Work) (done bool, _ error) {
	k, sequence := &c.desks.collector, c.collectives+1
	seated := !c.freed && c.desks.of(c.rank).Posted.Load() < sequence && c.sitLocked(collecting)
	if c.p.mu.Unlock(); !seated {
		return false, nil
	}
	if h == nil {
		h = k.prepare(w)
	}
	ledger, offered := &c.mailbox.Ledger, false
	ledger.Collecting.SetCollective(h.call.Kind, sequence, h.bytes())
	err := shm.Guard(func() {
		cell := k.cell(c.rank)
		if h.length >= leastLoan {
			cell.Lends, cell.Loans = h.lends, h.loans
		}
		if !h.lends {
			k.show(h, 0)
		}
		cell.Call, offered = h.call, true
		if done = k.agree(sequence); done {
			k.run(h)
		}
	})
	if err != nil {
		// The memory may have been freed, and its address given to a GPU.
		if h.given = (givenCall{}); offered {
			k.trouble = copyFailure(err)
		}
	}
	var failure error
	if k.trouble != nil {
		done, failure = true, c.strike((&wire.Description{Call: h.call, Sequence: sequence}).Label(), k.trouble)
	}

	c.p.mu.Lock()
	if ledger.Collecting.Clear(); done {
		c.collectives = sequence
		ledger.Enter(wire.AtDesks, h.bytes()).SetCollective(h.call.Kind, sequence, h.bytes())
		c.countShortcutLocked(&h.path)
	}
	c.riseLocked(collecting)
	c.p.mu.Unlock()
	return done, failure
}

func (k *collector) prepare(w *Work) *hostCall {
	c, o := w.comm, w.ops[0]
	k.comm, k.oldest = c, (k.oldest+1)%len(k.recent)
	h := &k.recent[k.oldest]
	*h = hostCall{call: o.Call.Essence(), length: o.Call.BlockBytes(), widest: 1, combiner: engine.CombinerOf(o.Call)}
	for side := range o.buffers {
		if b := &o.buffers[side]; b.Extent > 0 {
			h.addrs[side], h.blocks[side] = b.Addr, uint64(b.Blocks.Count)
		}
	}
	h.widest = max(1, h.call.Blocks(collectives.Send, int(h.call.Root), c.size))
	h.piece = min(h.length, wire.PadBytes/h.widest&^63)
	// Slicing saves reading all but two ranks' data, and costs a round.
	h.sliced = h.call.Kind == collectives.Allreduce && c.size > 2 && uint64(c.size-2)*h.length >= leastSaving(c.pace)
	if h.loans, h.lends = o.loans(c); h.length == h.piece && !h.lends {
		h.given = w.given
	}
	h.path = o.pathAtDesks()

	shape := collectives.Call{Kind: h.call.Kind, Root: h.call.Root}
	if _, known := k.plans[shape]; !known {
		if k.plans == nil {
			k.plans, k.from = map[collectives.Call][]collectives.Step{}, make([]uintptr, c.size)
			k.borrowed, k.buffers = map[lender]*shm.Segment{}, make([][2]uintptr, c.size)
		}
		k.plans[shape] = shape.PlanFor(c.rank, c.size)
	}
	h.steps = k.plans[shape]
	return h
}

// slice returns the part of a piece that a rank reduces.
func (k *collector) slice(rank int, bytes uint64) collectives.Span {
	each := (bytes/uint64(k.comm.size) + 64) &^ 63
	return collectives.Span{Bytes: bytes}.Within(collectives.Span{Offset: uint64(rank) * each, Bytes: each})
}

// show puts the piece of the input at an offset on the pad, and touches what C code will use of the buffers.
func (k *collector) show(h *hostCall, offset uint64) {
	c, bytes := k.comm, min(h.piece, h.length-offset)
	pad := k.ownPad(bytes * h.widest)
	for i := range h.blocks[collectives.Send] {
		to, from := pad+uintptr(i*bytes), h.addrs[collectives.Send]+uintptr(i*h.length+offset)
		// Nobody else needs this part.
		var own collectives.Span
		switch {
		case h.sliced:
			own = k.slice(c.rank, bytes)
		case h.widest > 1 && int(i) == c.rank:
			own.Bytes = bytes
		}
		if own != (collectives.Span{}) {
			shm.Move(to, from, own.Offset)
			shm.Touch(from+uintptr(own.Offset), own.Bytes, false)
		}
		shm.Move(to+uintptr(own.End()), from+uintptr(own.End()), bytes-own.End())
	}
	h.touchOutput(offset, bytes)
}

func (h *hostCall) touchOutput(offset, bytes uint64) {
	if h.blocks[collectives.Recv] > 0 {
		shm.Touch(h.addrs[collectives.Recv]+uintptr(offset), bytes, true)
	}
}

// run follows the round in which the ranks have agreed.
func (k *collector) run(h *hostCall) {
	switch lenders := k.lenders(h); {
	case lenders == k.comm.size:
		if h.path = h.path.direct(); k.borrowAll(h) {
			k.runOnLoans(h)
		}
		return
	case lenders > 0:
		if k.show(h, 0); !k.next() {
			return
		}
	}
	for offset := uint64(0); offset < h.length; {
		bytes := min(h.piece, h.length-offset)
		if h.sliced {
			k.reduceSlices(h, offset, bytes)
		} else {
			k.followPlan(h, offset, bytes, func(rank int, index uint64) uintptr { return k.pad(rank, bytes*h.widest) + uintptr(index*bytes) })
		}
		if offset += bytes; offset == h.length || k.trouble != nil {
			return
		}
		if k.show(h, offset); !k.next() {
			return
		}
	}
}

// followPlan computes a piece of the output. `input` finds that piece of a block of another rank.
func (k *collector) followPlan(h *hostCall, offset, bytes uint64, input func(rank int, index uint64) uintptr) {
	for i := 0; i < len(h.steps) && h.blocks[collectives.Recv] > 0; i++ {
		s := &h.steps[i]
		from := k.from[:len(s.From)]
		for j, block := range s.From {
			if index := uint64(block.Index); block.Rank == k.comm.rank {
				from[j] = h.addrs[collectives.Send] + uintptr(index*h.length+offset)
			} else {
				from[j] = input(block.Rank, index)
			}
		}
		k.to[0] = h.addrs[collectives.Recv] + uintptr(uint64(s.To[0].Index)*h.length+offset)
		if s.Action == collectives.Combine {
			h.combiner.Combine(from, k.to[:1], bytes)
		} else if k.to[0] != from[0] {
			shm.Move(k.to[0], from[0], bytes)
		}
	}
}

func (k *collector) reduceSlices(h *hostCall, offset, bytes uint64) {
	c := k.comm
	in, out := h.addrs[collectives.Send]+uintptr(offset), h.addrs[collectives.Recv]+uintptr(offset)
	own := k.slice(c.rank, bytes)
	for rank := range k.from {
		k.from[rank] = k.pad(rank, bytes) + uintptr(own.Offset)
	}
	k.from[c.rank] = in + uintptr(own.Offset)
	k.to = [2]uintptr{out + uintptr(own.Offset), k.ownPad(own.Bytes)}
	h.combiner.Combine(k.from, k.to[:], own.Bytes)
	k.gatherSlices(h, offset, bytes, func(rank int, its collectives.Span) uintptr { return k.pad(rank, its.Bytes) })
}

// gatherSlices waits for the other ranks' slices of a piece of the result, and copies them.
func (k *collector) gatherSlices(h *hostCall, offset, bytes uint64, result func(rank int, its collectives.Span) uintptr) {
	c := k.comm
	for i, going := 1, k.next(); going && i < c.size; i++ {
		rank := (c.rank + i) % c.size
		its := k.slice(rank, bytes)
		shm.Move(h.addrs[collectives.Recv]+uintptr(offset+its.Offset), result(rank, its), its.Bytes)
	}
}
