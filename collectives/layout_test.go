package collectives

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// byteMap lists where each byte of a packed form lies.
type byteMap []uint64

func (m byteMap) extent() uint64 { return slices.Max(m) + 1 }

func (m byteMap) repeat(count, stride uint64) (all byteMap) {
	for i := range count {
		for _, at := range m {
			all = append(all, i*stride+at)
		}
	}
	return all
}

func (m byteMap) distinct() bool {
	return len(slices.Compact(slices.Sorted(slices.Values(m)))) == len(m)
}

// randomArray returns an array of a type with up to two levels of vectors, whose blocks may touch,
// have gaps, interleave or overlap.
func randomArray(t *testing.T, rng *rand.Rand) (Type, byteMap) {
	element := []Datatype{Byte, Int16, Float32}[rng.IntN(3)].Type()
	bytes := byteMap{0}.repeat(element.Bytes, 1)
	var err error
	for range rng.IntN(3) {
		count, length := 1+rng.Uint64N(4), 1+rng.Uint64N(3)
		stride, unit := length+rng.Uint64N(3), bytes.extent()
		if rng.IntN(3) == 0 {
			stride, unit = rng.Uint64N(2*stride*unit), 1
		}
		element, err = element.Vector(count, length, stride, unit)
		require.NoError(t, err, "two levels always fit")
		bytes = bytes.repeat(length, bytes.extent()).repeat(count, stride*unit)
	}
	count := 1 + rng.Uint64N(3)
	element, err = element.Array(count)
	require.NoError(t, err)
	return element, bytes.repeat(count, bytes.extent())
}

func TestTypesLocateEveryByte(t *testing.T) {
	rng := rand.New(rand.NewPCG(1, 0))
	depths := map[int]bool{}
	for range 2000 {
		array, want := randomArray(t, rng)
		require.EqualValues(t, len(want), array.Bytes, "%+v", array)
		require.Equal(t, want.extent(), array.Extent, "%+v", array)
		got := make(byteMap, len(want))
		for i := range got {
			got[i] = array.Layout.Locate(uint64(i))
		}
		require.Equal(t, want, got, "%+v", array)
		require.Equal(t, slices.Equal(want, byteMap{0}.repeat(array.Bytes, 1)), array.Layout.Dense(), "%+v", array)
		if array.Layout.Disjoint() {
			require.True(t, want.distinct(), "%+v", array)
		} else {
			require.False(t, want.distinct() && slices.IsSorted(want), "%+v", array)
		}
		depths[array.Layout.Depth()] = true
	}
	assert.Len(t, depths, MaxDims+1)
}

func TestBoxesAndRowsCoverAnyPartInOrder(t *testing.T) {
	rng := rand.New(rand.NewPCG(2, 0))
	for range 2000 {
		array, want := randomArray(t, rng)
		part := Span{0, array.Bytes}
		if rng.IntN(4) > 0 {
			part = part.Within(Span{rng.Uint64N(array.Bytes), rng.Uint64N(array.Bytes + 1)})
		}
		got := byteMap{}
		for start, box := range array.Layout.Boxes(part) {
			require.True(t, box.Bytes() > 0 && box.Pitch >= box.Run && box.Slab >= box.Rows*box.Pitch && box.Slab%box.Pitch == 0,
				"the driver cannot copy %+v", box)
			got = append(got, byteMap{start}.repeat(box.Run, 1).repeat(box.Rows, box.Pitch).repeat(box.Planes, box.Slab)...)
		}
		require.Equal(t, want[part.Offset:part.End()], got, "%+v of %+v", part, array)

		got = got[:0]
		array.Layout.EachRows(part, func(rows Rows) {
			got = append(got, byteMap{rows.At + rows.Offset}.repeat(rows.Bytes, 1).repeat(rows.Count, rows.Pitch)...)
		})
		require.Equal(t, want[part.Offset:part.End()], got, "rows: %+v of %+v", part, array)
	}
}

func countBoxes(t Type) (n int) {
	for range t.Layout.Boxes(Span{0, t.Bytes}) {
		n++
	}
	return n
}

func TestEachInnerFaceOfAnArrayIsOneBox(t *testing.T) {
	const nx, ny = 30, 20
	for _, size := range [][3]uint64{{1, 18, 8}, {28, 1, 8}, {28, 18, 1}} {
		plane, err := Float64.Type().Vector(size[1], size[0], nx, 8)
		require.NoError(t, err)
		face, err := plane.Vector(size[2], 1, nx*ny, 8)
		require.NoError(t, err)
		assert.Equal(t, 1, countBoxes(face), size)
	}
}

func TestRowsTooFarApartForTheDriverAreBoxesOfTheirOwn(t *testing.T) {
	for stride, boxes := range map[uint64]int{maxPitch: 1, maxPitch + 1: 3} {
		rows, err := Byte.Type().Vector(3, 5, stride, 1)
		require.NoError(t, err)
		assert.Equal(t, boxes, countBoxes(rows))
	}
}

func TestVectorsThatAreEmptyOrHuge(t *testing.T) {
	const minusOne = ^uint64(0)
	for _, v := range [][2]uint64{{0, 3}, {3, 0}} {
		empty, err := Int32.Type().Vector(v[0], v[1], 5, 4)
		require.NoError(t, err)
		assert.Equal(t, Type{Base: Int32}, empty)
	}
	for _, v := range [][3]uint64{{minusOne, 1, 2}, {2, minusOne, 2}, {2, 1, minusOne}, {1 << 32, 1, 1 << 32}, {1 << 32, 1 << 32, 0}} {
		_, err := Int32.Type().Vector(v[0], v[1], v[2], 4)
		assert.ErrorIs(t, err, errHuge, v)
	}
}
