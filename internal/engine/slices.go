package engine

import (
	"slices"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/cuda"
)

const (
	// leastSlice is about what a link moves in the time of one more launch.
	leastSlice = 128 << 10
	// sliceGrain holds whole elements of any type, and keeps a block's slices equally aligned.
	sliceGrain = 512
)

// launch is a kernel with its argument, and where it is to run.
type launch struct {
	lane    lane
	kernel  string
	program *cuda.Program
}

func (e *Executor) laneOf(ctx cuda.Context, rank int) lane {
	if e.SliceByRank {
		return lane{ctx: ctx, rank: rank}
	}
	return lane{ctx: ctx}
}

// findLanes lists the lanes of a job's buffers in rank order, and reports whether a kernel on any
// of them may reach all the buffers.
func (e *Executor) findLanes(job Job) bool {
	e.lanes = e.lanes[:0]
	for rank := range job.Buffers {
		for side := range job.Buffers[rank] {
			b := &job.Buffers[rank][side]
			l := e.laneOf(b.Context, rank)
			if b.Addr == 0 || slices.Contains(e.lanes, l) {
				continue
			}
			if l.ctx == 0 {
				return false
			}
			for _, other := range e.lanes {
				if other.ctx != l.ctx && (e.Peers == nil || !e.Peers(other.ctx, l.ctx)) {
					return false
				}
			}
			e.lanes = append(e.lanes, l)
		}
	}
	return len(e.lanes) > 0
}

// division says which lane does what.
//
// A reduction or a broadcast is cut into slices: a lane takes the same bytes of every block. So the
// steps keep their order for each element, with no synchronisation between lanes, and a byte crosses
// one link to its lane and one from it. The other plans are copies that do not depend on each other,
// and each runs whole beside its source, so that its bytes cross one link.
type division struct {
	whole bool
	slice uint64 // the bytes for each lane, unless whole
	lanes int    // how many of them take part
}

func (e *Executor) divide(job Job) division {
	const everything = 1 << 62
	if len(e.lanes) == 1 {
		return division{slice: everything, lanes: 1}
	}
	var total, longest uint64
	for s := range e.steps(job) {
		total, longest = total+s.bytes, max(longest, s.bytes)
	}
	least := uint64(leastSlice)
	if e.SliceByRank {
		least = 1
	}
	fansOut := job.Call.Kind == collectives.Bcast && len(job.Buffers) > 2
	if !job.reduces() && !fansOut && total >= least {
		return division{whole: true, lanes: len(e.lanes)}
	}
	lanes := min(uint64(len(e.lanes)), max(1, longest/least))
	return division{slice: (longest + lanes*sliceGrain - 1) / (lanes * sliceGrain) * sliceGrain, lanes: int(lanes)}
}

// part returns the bytes of a step's blocks that the i-th lane takes.
func (e *Executor) part(d division, i int, s *step) collectives.Span {
	all := collectives.Span{Bytes: s.bytes}
	if !d.whole {
		return all.Within(collectives.Span{Offset: uint64(i) * d.slice, Bytes: d.slice})
	}
	source := s.from[0]
	// Either end can run an exchange. This gives every rank half of its own.
	if s.action == collectives.Exchange && (source.Rank+s.from[1].Rank)%2 == 0 {
		source = s.from[1]
	}
	if e.laneOf(source.ctx, source.Rank) != e.lanes[i] {
		return collectives.Span{}
	}
	return all
}

// compile adds a job's launches on the lanes that findLanes has listed: one on each, or as few
// as its addresses need. It launches nothing, so that the CPU can still take a job if it fails.
func (e *Executor) compile(job Job, r reduction) bool {
	d := e.divide(job)
	for i, l := range e.lanes[:d.lanes] {
		var program *cuda.Program
		for s := range e.steps(job) {
			part := e.part(d, i, s)
			if part.Bytes == 0 {
				continue
			}
			if !e.reachAll(&e.from, job, s.from, l.ctx, part.Offset) || !e.reachAll(&e.to, job, s.to, l.ctx, part.Offset) {
				return false
			}
			if program != nil && program.Add(e.from, e.to, part.Bytes) {
				continue
			}
			if program = e.newLaunch(l, r); !program.Add(e.from, e.to, part.Bytes) {
				return false
			}
		}
	}
	return true
}

func (e *Executor) newLaunch(l lane, r reduction) *cuda.Program {
	e.launches = slices.Grow(e.launches, 1)[:len(e.launches)+1]
	next := &e.launches[len(e.launches)-1]
	if next.lane, next.kernel = l, r.kernel; next.program == nil {
		next.program = &cuda.Program{}
	}
	next.program.Reset(int32(r.op), r.factors)
	return next.program
}

// reachAll sets addrs to where a kernel in ctx finds the operands, from an offset on.
func (e *Executor) reachAll(addrs *[]uintptr, job Job, operands []operand, ctx cuda.Context, offset uint64) bool {
	*addrs = (*addrs)[:0]
	for _, o := range operands {
		delta, ok := e.shift(job.buffer(o.Block), ctx)
		if !ok {
			return false
		}
		*addrs = append(*addrs, o.at(offset)+delta)
	}
	return true
}

// shift returns what to add to a buffer's addresses for a kernel in ctx.
func (e *Executor) shift(b *Buffer, ctx cuda.Context) (delta uintptr, ok bool) {
	if b.Context == ctx {
		return 0, true
	}
	if b.Peers == nil {
		return 0, false
	}
	delta, err := b.Peers.Shift(ctx)
	if err != nil && e.Unmapped != nil {
		e.Unmapped(err)
	}
	return delta, err == nil
}
