package collectives

// A user-defined operator is code in each rank's process, which the sidecar cannot run. So such a reduction is the
// collective that brings each rank the inputs of its result, and the rank combines them as they arrive, piece by piece.
//
// Cost: that of a gather for reduce, of an alltoall for reduce_scatter, and of an allgather for allreduce and the scans.

// UserFunction sets each of `count` elements at `inout` to its element at `in` combined with itself, in that order.
type UserFunction func(in, inout uintptr, count uint64) error

// Reduction turns the blocks that a Buffer receives, one for each rank, into the one block that its memory holds.
type Reduction struct {
	Function UserFunction
	Element  Type
	// Inputs is how many of the first blocks count. With none, the memory is not touched.
	Inputs int
}

var userKinds = map[Kind]Kind{
	Reduce: UserReduce, Allreduce: UserAllreduce, ReduceScatter: UserReduceScatter, Scan: UserScan, Exscan: UserExscan,
	ReduceScatterv: UserReduceScatterv,
}

// gatherInputs turns a reduction that has been resolved into the collective that delivers its inputs.
func (r *resolver) gatherInputs() {
	c, inputs := r.Call, r.size
	switch c.Kind {
	case Scan:
		inputs = r.rank + 1
	case Exscan:
		inputs = r.rank
	}
	if c.Kind, c.Op = userKinds[c.Kind], 0; c.Blocks(Recv, r.rank, r.size) == 0 {
		return
	}
	out := r.buffers[Recv]
	if inputs == 0 {
		*out = *r.buffers[Send] // any memory will do
	}
	if out.Blocks = Uniform(r.size, r.narrow); c.Kind.Varies() {
		table := make([]Span, r.size)
		for i := range table {
			table[i] = out.Blocks.At(i)
		}
		c.Count, out.Blocks = 0, Listed(table)
	}
	if out.Extent > 0 {
		out.Reduction = &Reduction{r.Function, r.Arguments.Type, inputs}
		// The memory is not the packed form of the blocks, so nothing may take it for dense.
		out.Shape = Shape{Layout: Layout{Run: r.narrow, Dims: [MaxDims]Dim{{Count: uint64(r.size)}}}}
	}
}
