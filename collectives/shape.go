package collectives

import (
	"iter"

	"github.com/commsvc/commsvc/collectives/typemap"
)

// Shape says where the bytes of any datatype lie, from its lowest byte on.
//
// Without a Map, that is what the Layout says. With one, each of the Layout's runs is scattered as the Map says, so
// that an irregular type takes no more room when it is repeated. Such a Layout always has a Dim, if only with a Count
// of 1, and so is never taken for a dense one. It means nothing to the sidecar, which does not have the Map.
type Shape struct {
	Layout Layout
	Map    *typemap.Map
}

func mapped(m *typemap.Map) Shape {
	return Shape{Layout{Run: m.Bytes, Dims: [MaxDims]Dim{{Count: 1}}}, m}
}

// Runs yields the place and length of each run of adjacent bytes in a part of the packed form, in order.
func (s *Shape) Runs(part Span) iter.Seq2[uint64, uint64] {
	return func(yield func(at, bytes uint64) bool) {
		l := &s.Layout
		if l.Dense() {
			_ = part.Bytes == 0 || yield(part.Offset, part.Bytes)
			return
		}
		index, skip := part.Offset/l.Run, part.Offset%l.Run
		base, row := l.Locate(index*l.Run), index%l.Dims[0].Count
		for left := part.Bytes; left > 0; skip = 0 {
			bytes := min(l.Run-skip, left)
			if s.Map == nil {
				if !yield(base+skip, bytes) {
					return
				}
			} else {
				for at, length := range s.Map.Runs(skip, skip+bytes) {
					if !yield(base+at, length) {
						return
					}
				}
			}
			// Locate divides, so it is only for the outer strides.
			left, index, row, base = left-bytes, index+1, row+1, base+l.Dims[0].Stride
			if row == l.Dims[0].Count {
				base, row = l.Locate(index*l.Run), 0
			}
		}
	}
}

// Boxes is Layout.Boxes for any Shape. With a Map, each run is a box.
func (s *Shape) Boxes(part Span) iter.Seq2[uint64, Box] {
	return func(yield func(uint64, Box) bool) {
		if s.Map == nil {
			s.Layout.Boxes(part)(yield)
			return
		}
		s.Runs(part)(func(at, bytes uint64) bool { return yield(at, Box{bytes, 1, bytes, 1, bytes}) })
	}
}

// span returns the length of the memory from the lowest byte to the highest, given that of the packed form.
func (s *Shape) span(bytes uint64) uint64 {
	if s.Layout.Dense() {
		return bytes
	}
	span := s.Layout.Run
	if s.Map != nil {
		span = s.Map.Span
	}
	for _, d := range s.Layout.Dims[:s.Layout.Depth()] {
		span += (d.Count - 1) * d.Stride
	}
	return span
}

// addTo gives a builder the runs of the first packed bytes, moved by an offset.
func (s *Shape) addTo(b *typemap.Builder, offset int64, bytes uint64) error {
	for at, length := range s.Runs(Span{0, bytes}) {
		if err := b.Add(offset+int64(at), length); err != nil {
			return err
		}
	}
	return nil
}

// shapeOf returns the Shape of a Map, which is a Layout alone if that can express it and leave a stride for the count
// of a call.
func shapeOf(m *typemap.Map) (s Shape) {
	run, strides, regular := m.Regular(MaxDims - 1)
	if !regular {
		return mapped(m)
	}
	for i, stride := range strides {
		s.Layout.Run, s.Layout.Dims[i] = run, Dim{stride.Count, stride.Bytes}
	}
	return s
}

// freeStride makes sure that a stride is left, by turning the innermost into a Map.
func (s *Shape) freeStride() error {
	l := &s.Layout
	if l.Depth() < MaxDims {
		return nil
	}
	var inner typemap.Builder
	if err := s.addTo(&inner, 0, l.Run*l.Dims[0].Count); err != nil {
		return err
	}
	s.Map, _ = inner.Finish()
	copy(l.Dims[:], l.Dims[1:])
	l.Run, l.Dims[MaxDims-1] = s.Map.Bytes, Dim{}
	return nil
}
