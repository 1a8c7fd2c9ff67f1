package collectives

import (
	"errors"
	"fmt"
	"slices"
)

// InPlace is the address COMMSVC_IN_PLACE.
const InPlace = ^uintptr(0)

// Buffer is a rank's memory for one side of an operation. The zero Buffer is one that it does not use.
type Buffer struct {
	Addr   uintptr // of the lowest byte that its datatype covers
	Extent uint64  // from Addr to the last byte; 0 if every block is empty
	Shape
	Blocks Blocks
	// Reduction is set for the output of a user-defined operator.
	Reduction *Reduction
}

// Arguments are those of a collective that concern one rank alone.
type Arguments struct {
	// Addrs holds the pointers of the C interface, by Side. A bcast has its buffer as both.
	Addrs [2]uintptr
	// Type is the unit of the counts. If it is zero, that is the Call's.
	Type Type
	// Counts and Displs describe, by Side, the buffers of a varying collective that have a block for
	// each rank.
	Counts, Displs [2][]uint64
	Factor         Factor
	// Views has, by Side, nil or a Type that is the whole buffer. The counts then refer to its packed form, and Type must be
	// built in. In place, such a buffer must have one block, or the same blocks on both sides.
	Views [2]*Type
	// Function, if it is set, is the operator of a reduction, and the Call's does not count.
	Function UserFunction
}

// Resolve checks a rank's call, and turns it into one in built-in elements. It sets the zero buffers, by Side, to the memory
// that the call reads and writes. It resolves InPlace in the arguments, and refuses every overlap but the in-place forms.
//
// Everything comes by address, because copies of these structures would double its time.
func (c *Call) Resolve(a *Arguments, rank, size int, buffers [2]*Buffer) error {
	if a.Type.Base != 0 {
		c.Type = a.Type.Base
	}
	count, kind := c.Count, c.Kind
	if c.Count = 0; a.Function != nil {
		c.Op, c.Kind = 0, userKinds[kind]
	}
	err := c.Check(size)
	if c.Kind = kind; err != nil || kind.Bare() {
		return err
	}
	if c.Op == PremulSum && kind.Reduces() {
		if err := c.Type.checkFactor(a.Factor.Value); err != nil {
			return err
		}
	}
	if a.Type.Base == 0 {
		a.Type = c.Type.Type()
	}
	r := resolver{Call: c, Arguments: a, rank: rank, size: size, buffers: buffers}
	if err := r.findBlocks(count); err != nil {
		return err
	}
	c.Count = r.narrow / c.Type.Size()
	if err := r.resolveInPlace(); err != nil {
		return err
	}
	// Recv first, because in place it is the one that the caller has passed.
	for _, side := range [2]Side{Recv, Send} {
		if err := buffers[side].place(a.Addrs[side], &a.Type, a.Views[side], side); err != nil {
			return fmt.Errorf("%s %w", c.BufferName(side), err)
		}
	}
	if err = r.checkOverlap(); err == nil && a.Function != nil {
		r.gatherInputs()
	}
	return err
}

type resolver struct {
	*Call
	*Arguments
	rank, size int

	buffers [2]*Buffer
	narrow  uint64 // the length of a block that is alone in its buffer
}

// bytes turns a count or a displacement into a length.
func (r *resolver) bytes(elements uint64) (uint64, error) {
	if elements > maxBytes/max(r.Arguments.Type.Bytes, 1)/r.Widest(r.size) {
		return 0, fmt.Errorf("count %d is larger than any buffer: was it negative?", elements)
	}
	return elements * r.Arguments.Type.Bytes, nil
}

func (r *resolver) wide(side Side) bool { return kinds[r.Kind].sides[side].wide }

func (r *resolver) has(side Side) bool { return r.Blocks(side, r.rank, r.size) > 0 }

// gathers and scatters tell the collectives whose in-place form is a block of the other buffer.
func (r *resolver) gathers() bool  { return r.wide(Recv) && !r.wide(Send) }
func (r *resolver) scatters() bool { return r.wide(Send) && !r.wide(Recv) }

// omitted returns the side that the rank may pass as InPlace, and whether it has.
func (r *resolver) omitted() (Side, bool) {
	if r.Omissible(Recv, r.rank) {
		return Recv, r.Addrs[Recv] == InPlace
	}
	return Send, r.Addrs[Send] == InPlace && r.Kind != Bcast && r.has(Send) && (r.has(Recv) || r.Kind == Exscan)
}

func (r *resolver) findBlocks(count uint64) (err error) {
	if _, inPlace := r.omitted(); inPlace && r.Kind == Alltoallv {
		r.Counts[Send], r.Displs[Send] = r.Counts[Recv], r.Displs[Recv]
	}
	for _, side := range []Side{Recv, Send} {
		if !r.Listed(side, r.rank, r.size) {
			continue
		}
		if r.buffers[side].Blocks, err = r.table(side); err != nil {
			return err
		}
		if _, inPlace := r.omitted(); inPlace || r.Kind == ReduceScatterv {
			count = r.Counts[side][r.rank]
		}
	}
	if r.narrow, err = r.bytes(count); err != nil {
		return err
	}
	for side, b := range r.buffers {
		if b.Blocks.Table == nil {
			b.Blocks = Uniform(int(r.Blocks(Side(side), r.rank, r.size)), r.narrow)
		}
	}
	return nil
}

func (r *resolver) table(side Side) (_ Blocks, err error) {
	if len(r.Counts[side]) != r.size {
		return Blocks{}, fmt.Errorf("the counts of %v are NULL", side)
	}
	table := make([]Span, r.size)
	for i, count := range r.Counts[side] {
		if table[i].Bytes, err = r.bytes(count); err != nil {
			return Blocks{}, err
		}
		if r.Displs[side] == nil || count == 0 {
			continue
		}
		if table[i].Offset, err = r.bytes(r.Displs[side][i]); err != nil {
			return Blocks{}, fmt.Errorf("displacement %d is larger than any buffer: was it negative?", r.Displs[side][i])
		}
	}
	if r.Displs[side] == nil {
		return Listed(table).Closed(), nil
	}
	return Listed(table), nil
}

// own returns the address of the rank's own block in a wide buffer.
func (r *resolver) own(side Side) uintptr {
	t := &r.Arguments.Type
	return r.Addrs[side] + uintptr(r.buffers[side].Blocks.At(r.rank).Offset/max(t.Bytes, 1)*t.Extent)
}

// viewed reports whether a buffer has a view, and so no address of its own for each block.
func (r *resolver) viewed() bool { return r.Views != [2]*Type{} }

func (r *resolver) resolveInPlace() error {
	side, inPlace := r.omitted()
	switch recv := r.Addrs[Recv]; {
	case side == Recv && (inPlace || !r.viewed() && recv == r.own(Send) && r.narrow == r.buffers[Send].Blocks.At(r.rank).Bytes):
		r.buffers[Recv].Blocks = Blocks{}
	case !inPlace:
	case r.gathers() && r.Views[Recv] != nil:
		return errors.New("recv is strided, so the rank's own block cannot be in place: pass it as send")
	case r.gathers() && recv != 0 && recv != InPlace:
		r.Addrs[Send] = r.own(Recv)
	default:
		r.Addrs[Send], r.Views[Send] = recv, r.Views[Recv]
	}
	return nil
}

// place puts a buffer that has only its blocks at an address: as such elements, or in a view unless that is nil. Its
// errors are the rest of a sentence that begins with the buffer's name.
func (b *Buffer) place(addr uintptr, t, view *Type, side Side) error {
	blocks := &b.Blocks
	_, _, end := blocks.Measure()
	if end == 0 {
		return nil
	}
	// The usual buffer, which passes every check below, is spared the copies of its datatype.
	if view == nil && blocks.Table == nil && t.Contiguous() && addr != 0 && addr+uintptr(end) > addr {
		b.Addr, b.Extent = addr, end
		return nil
	}
	all, err := t.Array(end / t.Bytes)
	if view != nil {
		all = *view
	}
	lowest, extent := addr+uintptr(all.TrueLower), all.TrueExtent()
	switch {
	case err != nil:
		err = fmt.Errorf("cannot be described: %w", err)
	case addr == 0:
		err = errors.New("is NULL")
	case addr == InPlace:
		err = errors.New("cannot be COMMSVC_IN_PLACE on this rank")
	case lowest+uintptr(extent) < lowest || (lowest < addr) != (all.TrueLower < 0):
		err = errors.New("runs past the end of memory")
	case side == Recv && blocks.Table != nil && intersect(blocks.Table, nil):
		err = errors.New("has blocks that overlap: check the displacements")
	case side == Recv && !all.Layout.Dense() && !all.disjoint(*blocks, extent):
		err = errors.New("has a datatype whose elements may overlap, so it cannot be written")
	}
	b.Addr, b.Extent, b.Shape = lowest, extent, all.Shape
	return err
}

func (r *resolver) checkOverlap() error {
	in, out := r.buffers[Send], r.buffers[Recv]
	var inPlace bool
	switch {
	case in.Extent == 0 || out.Extent == 0:
		return nil
	case r.viewed():
		inPlace = in.Addr == out.Addr && in.Shape == out.Shape && !r.gathers() &&
			(r.Kind.Reduces() || !r.scatters() && slices.Equal(in.Blocks.Table, out.Blocks.Table))
	case r.gathers():
		inPlace = r.Addrs[Send] == r.own(Recv) && r.narrow == out.Blocks.At(r.rank).Bytes
	case r.scatters():
		inPlace = r.Kind.Reduces() && (out.Addr == in.Addr || r.Addrs[Recv] == r.own(Send))
	default:
		inPlace = in.Addr == out.Addr && slices.Equal(in.Blocks.Table, out.Blocks.Table)
	}
	if !inPlace && Overlap(in, out) && !r.viewsInPlace(in, out) {
		return fmt.Errorf("send (%d bytes at %#x) and recv (%d bytes at %#x) overlap: "+
			"pass separate buffers, or COMMSVC_IN_PLACE", in.Extent, in.Addr, out.Extent, out.Addr)
	}
	return nil
}

// viewsInPlace reports whether buffers with views are an in-place form, although each describes the memory in its own way.
func (r *resolver) viewsInPlace(in, out *Buffer) bool {
	switch {
	case !r.viewed():
		return false
	case r.gathers():
		return coincide(in, out, Listed([]Span{out.Blocks.At(r.rank)}))
	case r.scatters():
		return coincide(out, in, Listed([]Span{in.Blocks.At(r.rank)}))
	}
	return slices.Equal(in.Blocks.Table, out.Blocks.Table) && coincide(in, out, out.Blocks)
}

// Shifts reports whether an in-place call writes its result over input at other offsets of their
// blocks. Plans are not safe for that, so the input must be copied first.
func (c *Call) Shifts(in, out *Buffer) bool {
	if c.Kind != ReduceScatterv || out.Extent == 0 || in.Addr != out.Addr {
		return false
	}
	for _, s := range in.Blocks.Table {
		if s.Bytes > 0 {
			return s.Bytes < out.Blocks.First.Bytes
		}
	}
	return false
}

// BufferName returns what the C interface calls a side of c.
func (c Call) BufferName(side Side) string {
	if c.Kind == Bcast {
		return "buf"
	}
	return side.String()
}
