package collectives_test

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/reference"
)

func TestRandomTypesAreWhatTheStandardDefines(t *testing.T) {
	const addr = 1 << 40
	rng := rand.New(rand.NewPCG(3, 0))
	seen := map[[2]bool]int{}
	for range 1500 {
		element, want := reference.RandomType(rng, 1+rng.IntN(4), collectives.Int8, collectives.Int16, collectives.Float64)
		require.Equal(t, []int64{int64(len(want.Bytes)), want.Lower, want.Extent()},
			[]int64{int64(element.Bytes), element.Lower, int64(element.Extent)}, "%+v", element)
		require.Less(t, element.Layout.Depth(), collectives.MaxDims)

		count := 1 + rng.IntN(3)
		bytes := want.Array(count)
		b := &collectives.Buffer{}
		err := (&collectives.Message{Verb: collectives.Sends}).Resolve(addr, uint64(count), &element, 1, b)
		require.NoError(t, err)
		if len(bytes) == 0 {
			continue
		}
		require.Equal(t, []int64{slices.Min(bytes), slices.Max(bytes) + 1}, []int64{int64(b.Addr) - addr, int64(b.Addr) - addr + int64(b.Extent)})
		part := collectives.Span{Bytes: uint64(len(bytes))}
		if rng.IntN(2) == 0 {
			part = part.Within(collectives.Span{Offset: rng.Uint64N(part.Bytes), Bytes: rng.Uint64N(part.Bytes + 1)})
		}
		got := []int64{}
		for at, length := range b.Runs(part) {
			for i := range length {
				got = append(got, int64(b.Addr)-addr+int64(at+i))
			}
		}
		require.True(t, slices.Equal(bytes[part.Offset:part.End()], got), "%+v of %d of %+v", part, count, element)

		err = (&collectives.Message{Verb: collectives.Receives}).Resolve(addr, uint64(count), &element, 1, &collectives.Buffer{})
		require.Equal(t, reference.Distinct(bytes), err == nil, "%v: %d of %+v", err, count, element)
		seen[[2]bool{b.Map != nil, err == nil}]++
	}
	assert.Len(t, seen, 4)
}

func indexed(t *testing.T, old collectives.Type, length uint64, displacements ...int64) collectives.Type {
	made, err := old.Indexed(len(displacements), func(i int) (uint64, int64) { return length, displacements[i] }, old.Extent)
	require.NoError(t, err)
	return made
}

func TestRegularTypesNeedNoMap(t *testing.T) {
	double := collectives.Float64.Type()
	box, err := double.Subarray([]collectives.Axis{{9, 4, 1}, {8, 3, 2}, {7, 2, 3}, {6, 5, 1}}, false)
	require.NoError(t, err)
	assert.Nil(t, box.Map)
	assert.Equal(t, collectives.Layout{Run: 40, Dims: [4]collectives.Dim{{2, 48}, {3, 7 * 48}, {4, 56 * 48}}}, box.Layout)

	twoStrides := indexed(t, double, 2, 5, 8, 11, 25, 28, 31)
	assert.Nil(t, twoStrides.Map)
	assert.Equal(t, collectives.Layout{Run: 16, Dims: [4]collectives.Dim{{3, 24}, {2, 160}}}, twoStrides.Layout)
	assert.True(t, new(indexed(t, double, 2, 3, 5, 7)).Layout.Dense())
	assert.NotNil(t, indexed(t, double, 2, 5, 8, 11, 25, 28, 32).Map)
}

func TestRepeatingAnIrregularTypeTakesNoRoom(t *testing.T) {
	repeated, err := indexed(t, collectives.Int32.Type(), 1, 7, 0, 3).Vector(1<<30, 2, 5, 32)
	require.NoError(t, err)
	assert.Equal(t, 3, repeated.Map.Count())
}

func TestStructsOfSeveralTypesAreBytes(t *testing.T) {
	double, char := collectives.Float64.Type(), collectives.Int8.Type()
	mixed, err := collectives.Struct([]collectives.Field{{1, 0, &double}, {1, 8, &char}})
	require.NoError(t, err)
	assert.Equal(t, []any{collectives.Byte, uint64(9), uint64(16)}, []any{mixed.Base, mixed.Bytes, mixed.Extent})
	same, err := collectives.Struct([]collectives.Field{{1, 0, &double}, {0, 8, &char}, {2, 16, &double}})
	require.NoError(t, err)
	assert.Equal(t, collectives.Float64, same.Base)
}

func TestConstructorsRefuseWhatNoBufferHolds(t *testing.T) {
	double := collectives.Float64.Type()
	for _, f := range []collectives.Field{{^uint64(0), 0, &double}, {1, 1 << 62, &double}, {1, -1 << 63, &double}} {
		_, err := collectives.Struct([]collectives.Field{f})
		require.ErrorContains(t, err, "block 0 is larger than any buffer")
	}
	_, err := double.Subarray([]collectives.Axis{{4, 2, 0}, {4, 2, 3}}, false)
	require.ErrorContains(t, err, "in dimension 1, 2 elements from 3 on do not fit in 4")
	_, err = double.Subarray([]collectives.Axis{{1 << 40, 1, 0}, {1 << 40, 1, 0}}, true)
	require.ErrorContains(t, err, "larger than any buffer")
	_, err = double.Resized(0, ^uint64(7))
	require.ErrorContains(t, err, "negative")
}
