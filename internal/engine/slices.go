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
	streamKey streamKey
	kernel    string
	program   *cuda.Program
}

func (e *Executor) streamFor(ctx cuda.Context, rank int) streamKey {
	if e.SliceByRank {
		return streamKey{ctx: ctx, rank: rank}
	}
	return streamKey{ctx: ctx}
}

// findStreams lists the streams of a job's buffers in rank order, and reports whether a kernel on any
// of them may reach all the buffers.
func (e *Executor) findStreams(job *Job) bool {
	e.streams = e.streams[:0]
	for rank := range job.Buffers {
		for side := range job.Buffers[rank] {
			b := &job.Buffers[rank][side]
			l := e.streamFor(b.Context, rank)
			if b.Addr == 0 || slices.Contains(e.streams, l) {
				continue
			}
			if l.ctx == 0 {
				return false
			}
			for _, other := range e.streams {
				if other.ctx != l.ctx && (e.Peers == nil || !e.Peers(other.ctx, l.ctx)) {
					return false
				}
			}
			e.streams = append(e.streams, l)
		}
	}
	return len(e.streams) > 0
}

// division says which stream does what.
//
// A reduction or a broadcast is cut into slices: a stream takes the same bytes of every block. So the
// steps keep their order for each element, with no synchronisation between streams, and a byte crosses
// one link to its stream's GPU and one from it. The other plans are copies that do not depend on each other,
// and each runs whole beside its source, so that its bytes cross one link.
type division struct {
	whole   bool
	slice   uint64 // the bytes for each stream, unless whole
	streams int    // how many of them take part
}

func (e *Executor) divide(job *Job) division {
	const everything = 1 << 62
	if len(e.streams) == 1 {
		return division{slice: everything, streams: 1}
	}
	var total, longest uint64
	for s := range e.steps(job) {
		total, longest = total+s.bytes, max(longest, s.bytes)
	}
	least := uint64(leastSlice)
	if e.SliceByRank {
		least = 1
	}
	if job.copiesStayWhole() && total >= least {
		return division{whole: true, streams: len(e.streams)}
	}
	streams := min(uint64(len(e.streams)), max(1, longest/least))
	return division{slice: sliceOf(longest, streams), streams: int(streams)}
}

// part returns the bytes of a step's blocks that the i-th stream takes.
func (e *Executor) part(d division, i int, s *step) collectives.Span {
	all := collectives.Span{Bytes: s.bytes}
	if !d.whole {
		return all.Within(collectives.Span{Offset: uint64(i) * d.slice, Bytes: d.slice})
	}
	if source := s.runner(); e.streamFor(source.ctx, source.Rank) != e.streams[i] {
		return collectives.Span{}
	}
	return all
}

func (j *Job) copiesStayWhole() bool {
	fansOut := j.Call.Kind == collectives.Bcast && len(j.Buffers) > 2
	return !j.reduces() && !fansOut
}

func sliceOf(longest, slices uint64) uint64 {
	return (longest + slices*sliceGrain - 1) / (slices * sliceGrain) * sliceGrain
}

// runner returns the source beside which a whole copy runs.
func (s *step) runner() operand {
	// Either end can run an exchange. This gives every rank half of its own.
	if s.action == collectives.Exchange && (s.from[0].Rank+s.from[1].Rank)%2 == 0 {
		return s.from[1]
	}
	return s.from[0]
}

// sliceOfPart returns the bytes of each block that the job's Part takes, or 0 if it takes whole steps.
func (j *Job) sliceOfPart() uint64 {
	if j.Part.Of == 0 || j.copiesStayWhole() {
		return 0
	}
	longest := uint64(1)
	for rank := range j.Buffers {
		_, bytes, _ := j.Buffers[rank][collectives.Send].Blocks.Measure()
		longest = max(longest, bytes)
	}
	return sliceOf(longest, uint64(j.Part.Of))
}

// keep cuts a step down to a part of its job, and reports whether anything is left.
func (s *step) keep(part Part, slice uint64) bool {
	if slice == 0 {
		return part.Of == 0 || s.runner().Rank == part.Rank
	}
	kept := collectives.Span{Bytes: s.bytes}.Within(collectives.Span{Offset: uint64(part.Rank) * slice, Bytes: slice})
	for _, operands := range [2][]operand{s.from, s.to} {
		for i := range operands {
			operands[i].addr = operands[i].at(kept.Offset)
		}
	}
	s.bytes = kept.Bytes
	return s.bytes > 0
}

// compile adds a job's launches on the streams that findStreams has listed: one on each, or as few
// as its addresses need. It launches nothing, so that the CPU can still take a job if it fails.
func (e *Executor) compile(job *Job, r reduction) bool {
	d := e.divide(job)
	for i, l := range e.streams[:d.streams] {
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

func (e *Executor) newLaunch(l streamKey, r reduction) *cuda.Program {
	e.launches = slices.Grow(e.launches, 1)[:len(e.launches)+1]
	next := &e.launches[len(e.launches)-1]
	if next.streamKey, next.kernel = l, r.kernel; next.program == nil {
		next.program = &cuda.Program{}
	}
	next.program.Reset(int32(r.op), r.factors)
	return next.program
}

// reachAll sets addrs to where a kernel in ctx finds the operands, from an offset on.
func (e *Executor) reachAll(addrs *[]uintptr, job *Job, operands []operand, ctx cuda.Context, offset uint64) bool {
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
