package collectives

// Whether buffers share bytes. Strided and irregular buffers may interleave without doing so, as the faces of a halo do.

import (
	"cmp"
	"slices"
	"sync"
	"weak"

	"github.com/commsvc/commsvc/collectives/typemap"
)

// Overlap reports whether a buffer that is read shares a byte with one that is written. Where only lists of their runs
// could tell, and one would be longer than typemap.MaxRuns, it says that they do.
func Overlap(in, out *Buffer) bool {
	switch {
	case max(in.Addr, out.Addr) >= min(in.Addr+uintptr(in.Extent), out.Addr+uintptr(out.Extent)), !stridesMeet(in, out):
		return false
	case in.Blocks.Table != nil || out.Blocks.Table != nil:
		return runsMeet(in, out)
	case in.Map != nil || out.Map != nil:
		return mapsMeet(in, out)
	}
	return true
}

// term is any multiple of a stride, up to `most` times.
type term struct{ stride, most uint64 }

// stridesMeet is Overlap by arithmetic. It takes a Map for one run without gaps, and ignores the Blocks.
//
// If two bytes coincide, then the offset of one from the start of `a`, and that of the other from the end of `b`, add up
// to the distance between those. A Layout is the same from both ends, so each offset is a sum of multiples of its strides.
func stridesMeet(a, b *Buffer) bool {
	var room [2*MaxDims + 1]term
	terms := append(room[:0], term{stride: 1})
	for _, buffer := range [2]*Buffer{a, b} {
		switch {
		case buffer.Layout.Dense():
			terms[0].most += buffer.Extent - 1
		case buffer.Map != nil:
			terms[0].most += buffer.Map.Span - 1
		default:
			terms[0].most += buffer.Layout.Run - 1
		}
		for _, d := range buffer.Layout.Dims {
			if d.Stride != 0 {
				terms = append(terms, term{d.Stride, d.Count - 1})
			}
		}
	}
	slices.SortFunc(terms, func(x, y term) int { return cmp.Compare(x.stride, y.stride) })
	// Terms that together give every multiple of the smaller stride become one, so views of one array need little search.
	merged := terms[:1]
	for _, t := range terms[1:] {
		if last := &merged[len(merged)-1]; t.stride%last.stride == 0 && t.stride/last.stride <= last.most+1 {
			last.most += t.stride / last.stride * t.most
		} else {
			merged = append(merged, t)
		}
	}
	return addUpTo(merged, uint64(b.Addr-a.Addr)+b.Extent-1)
}

// addUpTo reports whether terms, in rising order of their strides, can have a sum.
func addUpTo(terms []term, sum uint64) bool {
	if len(terms) == 0 {
		return sum == 0
	}
	rest, largest := terms[:len(terms)-1], terms[len(terms)-1]
	var reach uint64
	for _, t := range rest {
		reach += t.stride * t.most
	}
	for left := sum - min(sum/largest.stride, largest.most)*largest.stride; left <= min(reach, sum); left += largest.stride {
		if addUpTo(rest, left) {
			return true
		}
	}
	return false
}

// placement is all that decides whether two buffers overlap, unless they have tables of blocks.
type placement struct {
	distance uintptr
	extents  [2]uint64
	layouts  [2]Layout
	maps     [2]weak.Pointer[typemap.Map]
}

// mostVerdicts bounds the memory of verdicts.
const mostVerdicts = 1 << 13

// verdicts has the answers of mapsMeet, since sorting the runs would take much longer than moving them.
var verdicts = struct {
	sync.Mutex
	meet map[placement]bool
}{meet: map[placement]bool{}}

// mapsMeet is runsMeet for buffers without tables of blocks.
func mapsMeet(in, out *Buffer) bool {
	key := placement{
		out.Addr - in.Addr, [2]uint64{in.Extent, out.Extent}, [2]Layout{in.Layout, out.Layout},
		[2]weak.Pointer[typemap.Map]{weak.Make(in.Map), weak.Make(out.Map)},
	}
	verdicts.Lock()
	meet, known := verdicts.meet[key]
	verdicts.Unlock()
	if known {
		return meet
	}
	meet = runsMeet(in, out)
	verdicts.Lock()
	defer verdicts.Unlock()
	if len(verdicts.meet) == mostVerdicts {
		clear(verdicts.meet)
	}
	verdicts.meet[key] = meet
	return meet
}

// runsMeet is Overlap by comparing every run.
func runsMeet(in, out *Buffer) bool {
	read, ok := in.listRuns(in.Addr, in.Blocks)
	if !ok {
		return true
	}
	written, ok := out.listRuns(out.Addr, out.Blocks)
	return !ok || intersect(written, read)
}

// listRuns returns the runs of memory that hold some blocks, in order, or false if there are more than typemap.MaxRuns.
func (s *Shape) listRuns(addr uintptr, blocks Blocks) (runs []Span, ok bool) {
	for i := range blocks.Count {
		for at, bytes := range s.Runs(blocks.At(i)) {
			switch at, last := at+uint64(addr), len(runs)-1; {
			case last >= 0 && runs[last].End() == at:
				runs[last].Bytes += bytes
			case len(runs) == typemap.MaxRuns:
				return nil, false
			default:
				runs = append(runs, Span{at, bytes})
			}
		}
	}
	return runs, true
}

// coincide reports whether a buffer is the same bytes, in the same order, as some blocks of another.
func coincide(whole, other *Buffer, blocks Blocks) bool {
	first, ok := whole.listRuns(whole.Addr, whole.Blocks)
	second, _ := other.listRuns(other.Addr, blocks)
	return ok && slices.Equal(first, second)
}

// disjoint reports whether each byte of some blocks, which do not overlap in the packed form, is known to have a place
// of its own in so many bytes of memory.
func (s *Shape) disjoint(blocks Blocks, extent uint64) bool {
	hull := s.Layout
	if s.Map != nil {
		if hull.Run = s.Map.Span; !s.Map.Disjoint || hull.Dims[0].Count == 1 {
			return s.Map.Disjoint
		}
	}
	if hull.Disjoint() {
		return true
	}
	// The elements interleave, so only their runs can tell. Those between the blocks are not written, and do not count.
	if bytes, _, _ := blocks.Measure(); bytes > extent {
		return false
	}
	runs, ok := s.listRuns(0, blocks)
	return ok && !intersect(runs, nil)
}

// intersect reports whether a written span shares a byte with any other.
func intersect(written, read []Span) bool {
	type use struct {
		Span
		side Side
	}
	var uses []use
	for side, spans := range [][]Span{Send: read, Recv: written} {
		for _, s := range spans {
			if s.Bytes > 0 {
				uses = append(uses, use{s, Side(side)})
			}
		}
	}
	slices.SortFunc(uses, func(a, b use) int { return cmp.Compare(a.Offset, b.Offset) })
	var ends [2]uint64
	for _, u := range uses {
		if u.Offset < ends[Recv] || u.side == Recv && u.Offset < ends[Send] {
			return true
		}
		ends[u.side] = max(ends[u.side], u.End())
	}
	return false
}
