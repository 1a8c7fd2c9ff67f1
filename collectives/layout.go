package collectives

import (
	"cmp"
	"errors"
	"iter"
	"slices"
)

// MaxDims is how many strides a Layout has room for.
const MaxDims = 4

// Dim repeats all that is inside it Count times, Stride bytes apart.
type Dim struct{ Count, Stride uint64 }

// Layout says where a buffer's data lies in memory. Read in order, that data is the buffer's
// packed form, to which the offsets of Blocks and Pieces refer.
//
// The zero Layout is dense: the packed form is the memory itself, whatever its length.
type Layout struct {
	Run  uint64       // adjacent bytes
	Dims [MaxDims]Dim // innermost first; those in use have a Count above 1, the others are zero
}

// Dense reports whether the packed form is the memory itself.
func (l *Layout) Dense() bool { return l.Dims[0].Count == 0 }

// Depth returns the number of Dims in use.
func (l *Layout) Depth() int {
	n := 0
	for n < MaxDims && l.Dims[n].Count != 0 {
		n++
	}
	return n
}

var errHuge = errors.New("it is larger than any buffer: was a number negative?")

// Measure returns the length of a strided layout's packed form, and of the memory that it spans.
// The other methods need a Layout that is dense or has passed it.
func (l Layout) Measure() (bytes, extent uint64, err error) {
	if l.Run == 0 || l.Run > maxBytes {
		return 0, 0, errHuge
	}
	bytes, extent = l.Run, l.Run
	for _, d := range l.Dims[:l.Depth()] {
		if d.Count > maxBytes/bytes || d.Stride > (maxBytes-extent)/d.Count {
			return 0, 0, errHuge
		}
		bytes, extent = bytes*d.Count, extent+(d.Count-1)*d.Stride
	}
	return bytes, extent, nil
}

// Locate returns where a byte of the packed form lies, from the start of the buffer.
func (l Layout) Locate(offset uint64) uint64 {
	if l.Dense() {
		return offset
	}
	at, index := offset%l.Run, offset/l.Run
	for _, d := range l.Dims[:l.Depth()] {
		at, index = at+index%d.Count*d.Stride, index/d.Count
	}
	return at
}

// Disjoint reports whether the strides leave no doubt that each byte occurs once.
func (l Layout) Disjoint() bool {
	dims, covered := l.Dims[:l.Depth()], l.Run
	slices.SortFunc(dims, func(a, b Dim) int { return cmp.Compare(a.Stride, b.Stride) })
	for _, d := range dims {
		if d.Stride < covered {
			return false
		}
		covered += (d.Count - 1) * d.Stride
	}
	return true
}

// Rows is the same Span of each of Count runs of a Layout. The first starts At this place, and the others follow Pitch bytes apart.
type Rows struct {
	Span
	At, Count, Pitch uint64
}

// EachRows covers a part of the packed form, in order, for a copy by the CPU. Shape.Runs does not build on it, because the
// nested closures would move its callers' buffers to the heap.
func (l *Layout) EachRows(part Span, visit func(Rows)) {
	if l.Dense() {
		visit(Rows{Span: part, Count: 1})
		return
	}
	index, skip, inner := part.Offset/l.Run, part.Offset%l.Run, l.Dims[0]
	for left := part.Bytes; left > 0; skip = 0 {
		rows := Rows{Span{skip, min(l.Run-skip, left)}, l.Locate(index * l.Run), 1, inner.Stride}
		if rows.Bytes == l.Run {
			rows.Count = min(inner.Count-index%inner.Count, left/l.Run)
		}
		visit(rows)
		left, index = left-rows.Count*rows.Bytes, index+rows.Count
	}
}

// Box is memory that one three-dimensional copy can move: Planes planes, Slab bytes apart, of Rows
// rows, Pitch bytes apart, of Run bytes. Rows do not overlap, and Slab is a multiple of Pitch.
type Box struct{ Run, Rows, Pitch, Planes, Slab uint64 }

// Bytes returns the length of the box's packed form.
func (b Box) Bytes() uint64 { return b.Run * b.Rows * b.Planes }

// maxPitch is the largest that the CUDA driver copies.
const maxPitch = 1<<31 - 1

// Boxes covers a part of the packed form, in order, with few boxes. It gives each with its place
// in the buffer.
func (l Layout) Boxes(part Span) iter.Seq2[uint64, Box] {
	return func(yield func(uint64, Box) bool) {
		for at := part.Offset; at < part.End(); {
			box := l.largestBox(at, part.End()-at)
			if !yield(l.Locate(at), box) {
				return
			}
			at += box.Bytes()
		}
	}
}

func (l Layout) largestBox(at, limit uint64) Box {
	if l.Dense() {
		return Box{limit, 1, limit, 1, limit}
	}
	run := min(l.Run-at%l.Run, limit)
	rows, planes := l.Dims[0], l.Dims[1]
	if run < l.Run || rows.Stride < run || rows.Stride > maxPitch {
		return Box{run, 1, run, 1, run}
	}
	row := at / run
	box := Box{Run: run, Rows: min(rows.Count-row%rows.Count, limit/run), Pitch: rows.Stride, Planes: 1}
	box.Slab = box.Rows * box.Pitch
	if box.Rows == rows.Count && planes.Stride >= box.Slab && planes.Stride%box.Pitch == 0 {
		box.Planes, box.Slab = min(planes.Count-row/rows.Count%planes.Count, limit/box.Bytes()), planes.Stride
	}
	return box
}
