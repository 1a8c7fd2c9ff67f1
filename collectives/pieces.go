package collectives

// PieceBytes bounds the part of one buffer that a piece covers, over all its blocks.
const PieceBytes = 4 << 20

// Pieces cuts every block of a call at the same offsets, so that a rank can stage buffers of any
// length through a bounded window. The cuts follow from the Call alone: ranks that agree on it
// agree on them, without having heard from each other.
type Pieces struct {
	total, each uint64
}

// Pieces returns the cuts of c.
func (c Call) Pieces(size int) Pieces {
	// 64 bytes hold whole elements of any type, and keep the pieces of a buffer equally aligned.
	return Pieces{total: c.BlockBytes(), each: PieceBytes / c.Widest(size) &^ 63}
}

// Whole returns c as one piece, for when no rank stages.
func (c Call) Whole() Pieces {
	return Pieces{total: c.BlockBytes(), each: max(c.BlockBytes(), 1)}
}

// Count returns the number of pieces. A call without data has one, which is empty.
func (p Pieces) Count() uint32 { return uint32(max(1, (p.total+p.each-1)/p.each)) }

// Span returns the bytes of each block that piece k covers.
func (p Pieces) Span(k uint32) (offset, length uint64) {
	offset = uint64(k) * p.each
	return offset, min(p.each, p.total-offset)
}
