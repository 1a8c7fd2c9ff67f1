// Package reference computes collectives slowly and obviously, to check the real ones. It shares no
// arithmetic and no plan with them.
package reference

import (
	"bytes"
	"slices"

	"github.com/commsvc/commsvc/collectives"
)

// Output returns what a call leaves in a rank's recv buffer, given every rank's send buffer; or nil
// if the rank receives nothing.
func Output(call collectives.Call, inputs [][]byte, rank int) []byte {
	n, root := int(call.BlockBytes()), int(call.Root)
	column := func() [][]byte {
		blocks := make([][]byte, len(inputs))
		for r, in := range inputs {
			blocks[r] = in[rank*n : (rank+1)*n]
		}
		return blocks
	}
	switch kind := call.Kind; {
	case kind == collectives.Bcast && rank != root:
		return slices.Clone(inputs[root])
	case kind == collectives.Allreduce, kind == collectives.Reduce && rank == root:
		return Reduce(call.Type, call.Op, inputs)
	case kind == collectives.Allgather, kind == collectives.Gather && rank == root:
		return bytes.Join(inputs, nil)
	case kind == collectives.ReduceScatter:
		return Reduce(call.Type, call.Op, column())
	case kind == collectives.Scatter:
		return slices.Clone(inputs[root][rank*n : (rank+1)*n])
	case kind == collectives.Scan:
		return Reduce(call.Type, call.Op, inputs[:rank+1])
	case kind == collectives.Exscan && rank > 0:
		return Reduce(call.Type, call.Op, inputs[:rank])
	case kind == collectives.Alltoall:
		return bytes.Join(column(), nil)
	}
	return nil
}

// Reduce combines equally long buffers, element by element, in their order.
func Reduce(t collectives.Datatype, op collectives.Op, inputs [][]byte) []byte {
	size := int(t.Size())
	out := make([]byte, len(inputs[0]))
	elements := make([][]byte, len(inputs))
	for at := 0; at < len(out); at += size {
		for r, in := range inputs {
			elements[r] = in[at : at+size]
		}
		reduceElement(t, op, elements, out[at:at+size])
	}
	return out
}

func reduceElement(t collectives.Datatype, op collectives.Op, in [][]byte, out []byte) {
	switch t {
	case collectives.Int8, collectives.Int16, collectives.Int32, collectives.Int64:
		reduceIntegers(op, true, in, out)
	case collectives.Uint8, collectives.Uint16, collectives.Uint32, collectives.Uint64, collectives.Byte:
		reduceIntegers(op, false, in, out)
	case collectives.Bool:
		reduceBools(op, in, out)
	case collectives.Float64:
		reduceFloats[float64](floats[t], op, in, out)
	case collectives.Complex64:
		reduceComplex[float32](floats[collectives.Float32], op, in, out)
	case collectives.Complex128:
		reduceComplex[float64](floats[collectives.Float64], op, in, out)
	case collectives.Float32Int32, collectives.Float64Int32, collectives.Int32Int32, collectives.Int64Int32:
		reducePairs(t, op, in, out)
	default:
		reduceFloats[float32](floats[t], op, in, out)
	}
}
