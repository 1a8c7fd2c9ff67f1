package collectives

import "fmt"

// Span is a range of bytes.
type Span struct{ Offset, Bytes uint64 }

// End returns the offset after the last byte.
func (s Span) End() uint64 { return s.Offset + s.Bytes }

// Within returns the part of s that a piece covers. A piece's offset counts from the start of s.
func (s Span) Within(piece Span) Span {
	start := min(piece.Offset, s.Bytes)
	return Span{s.Offset + start, min(piece.Bytes, s.Bytes-start)}
}

// Blocks says where a buffer's blocks are, in its packed form. The zero Blocks has none.
type Blocks struct {
	Count int
	// Without a Table, block i is First moved on by i*Stride.
	First  Span
	Stride uint64
	Table  []Span
}

// Uniform returns blocks of one length, one after another.
func Uniform(count int, bytes uint64) Blocks {
	return Blocks{Count: count, First: Span{0, bytes}, Stride: bytes}
}

// Listed returns blocks that lie anywhere.
func Listed(table []Span) Blocks { return Blocks{Count: len(table), Table: table} }

// Check returns an error unless the blocks are whole elements within the bounds of any buffer.
func (b Blocks) Check(t Datatype) error {
	for _, s := range b.Table {
		if s.Offset > maxBytes || s.Bytes > maxBytes || s.Bytes%t.Size() != 0 {
			return fmt.Errorf("a block has %d bytes at offset %d", s.Bytes, s.Offset)
		}
	}
	return nil
}

// At returns block i.
func (b Blocks) At(i int) Span {
	if b.Table != nil {
		return b.Table[i]
	}
	return Span{b.First.Offset + uint64(i)*b.Stride, b.First.Bytes}
}

// Measure returns the blocks' total length, the longest one's, and where the last byte ends.
func (b *Blocks) Measure() (total, longest, end uint64) {
	if b.Table == nil && b.Count > 0 && b.First.Bytes > 0 {
		return uint64(b.Count) * b.First.Bytes, b.First.Bytes, b.First.End() + uint64(b.Count-1)*b.Stride
	}
	for _, s := range b.Table {
		if s.Bytes > 0 {
			total, longest, end = total+s.Bytes, max(longest, s.Bytes), max(end, s.End())
		}
	}
	return total, longest, end
}

// Cut returns the part of each block that a piece covers.
func (b Blocks) Cut(piece Span) Blocks {
	if b.Table == nil {
		b.First = b.First.Within(piece)
		return b
	}
	table := make([]Span, b.Count)
	for i, s := range b.Table {
		table[i] = s.Within(piece)
	}
	return Listed(table)
}

// Closed returns the same blocks one after another, as they lie in staging memory.
func (b Blocks) Closed() Blocks {
	if b.Table == nil {
		return Uniform(b.Count, b.First.Bytes)
	}
	table := make([]Span, b.Count)
	var at uint64
	for i, s := range b.Table {
		table[i] = Span{at, s.Bytes}
		at += s.Bytes
	}
	return Listed(table)
}
