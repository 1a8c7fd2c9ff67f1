package pack

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/reference"
	"github.com/commsvc/commsvc/shm"
)

// kept holds the memory that is known by address, so that it is on the heap and stays there.
var kept [][]byte

func addressOf(data []byte) uintptr {
	kept = append(kept, data)
	return shm.AddressOf(data)
}

func TestCombinerFoldsInRankOrderHoweverThePiecesAreCut(t *testing.T) {
	const ranks, room = 3, 1 << 14
	rng, tried := rand.New(rand.NewPCG(4, 0)), 0
	for range 300 {
		element, model := reference.RandomType(rng, rng.IntN(3), collectives.Int8, collectives.Int32)
		count := 1 + rng.IntN(5)
		places := model.Array(count)
		if len(places) == 0 || !reference.Distinct(places) || slices.Min(places) < -room/2 || slices.Max(places) >= room/2 {
			continue
		}
		operands := make([]byte, 2)
		both := addressOf(operands)
		function := func(in, inout uintptr, n uint64) error {
			require.Zero(t, (in|inout)%operandAlignment)
			for _, place := range model.Array(int(n)) {
				shm.Move(both, in+uintptr(place), 1)
				shm.Move(both+1, inout+uintptr(place), 1)
				shm.Put(inout+uintptr(place), []byte{3*operands[0] + operands[1]})
			}
			return nil
		}
		got, want := make([]byte, room), make([]byte, room)
		arguments := collectives.Arguments{Addrs: [2]uintptr{collectives.InPlace, addressOf(got) + room/2}, Type: element, Function: function}
		buffers := [2]*collectives.Buffer{{}, {}}
		err := (&collectives.Call{Kind: collectives.Allreduce, Count: uint64(count)}).Resolve(&arguments, 0, ranks, buffers)
		require.NoError(t, err)

		var inputs [ranks][]byte
		for rank := range inputs {
			inputs[rank] = reference.Random(rng, collectives.Byte, len(places))
			for k, place := range places {
				want[room/2+place] = 3*want[room/2+place] + inputs[rank][k]
			}
		}
		combiner, pieces := NewCombiner(buffers[collectives.Recv]), 1+rng.IntN(len(places))
		for _, i := range rng.Perm(pieces) {
			start, end := i*len(places)/pieces, (i+1)*len(places)/pieces
			packed := slices.Concat(inputs[0][start:end], inputs[1][start:end], inputs[2][start:end])
			require.NoError(t, combiner.Take(addressOf(packed), collectives.Span{Offset: uint64(start), Bytes: uint64(end - start)}))
		}
		require.True(t, slices.Equal(want, got), "%d of %+v in %d pieces", count, element, pieces)
		require.Empty(t, combiner.split)
		kept, tried = nil, tried+1
	}
	require.Greater(t, tried, 200)
}

// A C function that assigns whole structs writes the members that the datatype leaves out too.
func TestOperandsHaveRoomForWholeExtents(t *testing.T) {
	const lower, extent, count = -300, 1000, 3
	element, err := collectives.Int32.Type().Resized(lower, extent)
	require.NoError(t, err)
	var combiner *Combiner
	calls := 0
	function := func(in, inout uintptr, n uint64) error {
		for i, operand := range [2]uintptr{in, inout} {
			room, first := combiner.operands[1-i], operand-(-lower)
			require.GreaterOrEqual(t, first, shm.AddressOf(room))
			require.LessOrEqual(t, first+uintptr(n*extent), shm.AddressOf(room)+uintptr(len(room)))
		}
		calls++
		return nil
	}
	arguments := collectives.Arguments{Addrs: [2]uintptr{collectives.InPlace, addressOf(make([]byte, count*extent))}, Type: element, Function: function}
	buffers := [2]*collectives.Buffer{{}, {}}
	err = (&collectives.Call{Kind: collectives.Allreduce, Count: count}).Resolve(&arguments, 0, 2, buffers)
	require.NoError(t, err)
	combiner = NewCombiner(buffers[collectives.Recv])
	require.NoError(t, combiner.Take(addressOf(make([]byte, 2*4*count)), collectives.Span{Bytes: 4 * count}))
	require.Equal(t, 1, calls)
}
