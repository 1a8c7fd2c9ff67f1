package collectives

// PieceBytes bounds the part of one buffer that a piece covers, over all its blocks.
const PieceBytes = 4 << 20

// Pieces cuts every block of an operation at the same offsets, so that a rank can stage buffers of
// any length through a bounded window. The offsets follow from the kind of operation alone, so
// ranks agree on them without having heard from each other. A rank with shorter blocks has fewer.
type Pieces struct {
	longest, each uint64
}

// Cut returns the pieces of an operation whose buffers have at most `blocks` blocks.
func Cut(longest, blocks uint64) Pieces {
	// 64 bytes hold whole elements of any type, and keep the pieces of a buffer equally aligned.
	return Pieces{longest, PieceBytes / blocks &^ 63}
}

// Whole returns one piece, for when no rank needs more.
func Whole(longest uint64) Pieces { return Pieces{longest, max(longest, 1)} }

// Count returns the number of pieces. An operation without data has one, which is empty.
func (p Pieces) Count() uint32 { return uint32(max(1, (p.longest+p.each-1)/p.each)) }

// Span returns the bytes of each block that piece k covers.
func (p Pieces) Span(k uint32) Span {
	return Span{0, p.longest}.Within(Span{uint64(k) * p.each, p.each})
}
