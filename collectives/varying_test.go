package collectives

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

type numbers = []uint64

// varyingCall is a call of int32 by rank 1 of 3, which is the root unless `elsewhere` is set. Both
// sides have the same counts and displacements.
type varyingCall struct {
	kind           Kind
	elsewhere      bool
	send, recv     uintptr
	count          uint64
	counts, displs numbers
	element        Type
}

func (v varyingCall) resolve() (Call, [2]Buffer, error) {
	call := Call{Kind: v.kind, Type: Int32, Op: Sum, Count: v.count, Root: 1}
	if v.elsewhere {
		call.Root = 0
	}
	var buffers [2]Buffer
	err := call.Resolve(&Arguments{
		Addrs: [2]uintptr{v.send, v.recv}, Type: v.element,
		Counts: [2]numbers{v.counts, v.counts}, Displs: [2]numbers{v.displs, v.displs},
	}, 1, 3, [2]*Buffer{&buffers[Send], &buffers[Recv]})
	return call, buffers, err
}

// addresses returns where each block that is not empty starts in memory, with its packed length.
func addresses(b Buffer) (blocks []Span) {
	for i := range b.Blocks.Count {
		if s := b.Blocks.At(i); s.Bytes > 0 {
			blocks = append(blocks, Span{uint64(b.Addr) + b.Layout.Locate(s.Offset), s.Bytes})
		}
	}
	return blocks
}

func TestVaryingCallsFindTheirBlocks(t *testing.T) {
	counts, displs := numbers{1, 2, 3}, numbers{10, 5, 0}
	closed, apart := []Span{{100, 4}, {104, 8}, {112, 12}}, []Span{{140, 4}, {120, 8}, {100, 12}}
	// It holds 8 bytes, and spans 12.
	gapped, err := Int32.Type().Vector(2, 1, 2, 4)
	require.NoError(t, err)

	for name, c := range map[string]struct {
		varyingCall
		in, out []Span
	}{
		"no displacements": {varyingCall{kind: Gatherv, send: 500, recv: 100, count: 2, counts: counts}, []Span{{500, 8}}, closed},
		"displacements":    {varyingCall{kind: Gatherv, send: 500, recv: 100, count: 2, counts: counts, displs: displs}, []Span{{500, 8}}, apart},
		"not the root":     {varyingCall{kind: Gatherv, elsewhere: true, send: 500, count: 2}, []Span{{500, 8}}, nil},
		"nothing at all":   {varyingCall{kind: Alltoallv, counts: numbers{0, 0, 0}}, nil, nil},
		"an empty block lies anywhere": {
			varyingCall{kind: Allgatherv, recv: 100, counts: numbers{1, 0, 1}, displs: numbers{0, ^uint64(0), 1}}, nil, []Span{{100, 4}, {104, 4}}},
		"send lies in a gap": {
			varyingCall{kind: Allgatherv, send: 112, recv: 100, count: 2, counts: counts, displs: displs}, []Span{{112, 8}}, apart},
		"in place ignores the count": {
			varyingCall{kind: Allgatherv, send: InPlace, recv: 100, count: 99, counts: counts, displs: displs}, apart[1:2], apart},
		"in place by address": {
			varyingCall{kind: Gatherv, send: 120, recv: 100, count: 2, counts: counts, displs: displs}, apart[1:2], apart},
		"in place with gaps": {
			varyingCall{kind: Allgatherv, send: InPlace, recv: 100, counts: counts, element: gapped},
			[]Span{{112, 16}}, []Span{{100, 8}, {112, 16}, {136, 24}}},
		"scatterv in place":   {varyingCall{kind: Scatterv, send: 100, recv: InPlace, count: 99, counts: counts}, closed, nil},
		"scatterv by address": {varyingCall{kind: Scatterv, send: 100, recv: 104, count: 2, counts: counts}, closed, nil},
		"inputs may overlap": {
			varyingCall{kind: Scatterv, send: 100, recv: 500, count: 2, counts: counts, displs: numbers{0, 0, 0}},
			[]Span{{100, 4}, {100, 8}, {100, 12}}, []Span{{500, 8}}},
		"alltoallv in place":       {varyingCall{kind: Alltoallv, send: InPlace, recv: 100, counts: counts, displs: displs}, apart, apart},
		"reduce_scatterv":          {varyingCall{kind: ReduceScatterv, send: 100, recv: 500, counts: counts}, closed, []Span{{500, 8}}},
		"reduce_scatterv in place": {varyingCall{kind: ReduceScatterv, send: InPlace, recv: 100, counts: counts}, closed, []Span{{100, 8}}},
	} {
		_, buffers, err := c.resolve()
		if assert.NoError(t, err, name) {
			assert.Equal(t, c.in, addresses(buffers[Send]), name)
			assert.Equal(t, c.out, addresses(buffers[Recv]), name)
		}
	}
}

func TestVaryingCallsThatAreRefused(t *testing.T) {
	counts := numbers{1, 2, 3}
	for _, c := range []struct {
		varyingCall
		says string
	}{
		{varyingCall{kind: Gatherv, send: 500, recv: 100, count: 2}, "the counts of recv are NULL"},
		{varyingCall{kind: Scatterv, send: 500, recv: 100, count: 2}, "the counts of send are NULL"},
		{varyingCall{kind: Gatherv, send: 500, count: 2, counts: counts}, "recv is NULL"},
		{varyingCall{kind: Gatherv, elsewhere: true, send: InPlace, recv: 100, count: 2}, "send cannot be COMMSVC_IN_PLACE"},
		{varyingCall{kind: Scatterv, elsewhere: true, recv: InPlace, count: 2}, "recv cannot be COMMSVC_IN_PLACE"},
		{varyingCall{kind: Alltoallv, send: 500, recv: 100, counts: numbers{1, ^uint64(0), 1}}, "was it negative?"},
		{varyingCall{kind: Alltoallv, send: 500, recv: 100, counts: counts, displs: numbers{0, ^uint64(0), 9}}, "displacement"},
		{varyingCall{kind: Alltoallv, send: 500, recv: 100, counts: counts, displs: numbers{5, 0, 1}}, "blocks that overlap"},
		{varyingCall{kind: Alltoallv, send: 100, recv: 120, counts: counts}, "overlap"},
		{varyingCall{kind: Allgatherv, send: 108, recv: 100, count: 2, counts: counts}, "overlap"},
		{varyingCall{kind: Allgatherv, send: 104, recv: 100, count: 1, counts: counts}, "overlap"},
		{varyingCall{kind: ReduceScatterv, send: 100, recv: 112, counts: counts}, "overlap"},
	} {
		_, _, err := c.resolve()
		assert.ErrorContains(t, err, c.says, "%+v", c.varyingCall)
	}
}

func TestResultInPlaceShiftsIfItOutgrowsTheFirstBlock(t *testing.T) {
	for counts, shifts := range map[[3]uint64]bool{{1, 2, 3}: true, {2, 2, 3}: false, {0, 2, 1}: false, {3, 0, 1}: false} {
		call, buffers, err := varyingCall{kind: ReduceScatterv, send: InPlace, recv: 100, counts: counts[:]}.resolve()
		require.NoError(t, err)
		assert.Equal(t, shifts, call.Shifts(&buffers[Send], &buffers[Recv]), counts)
	}
}

func TestEveryBlocksEndsMustAgree(t *testing.T) {
	const size = 3
	for _, kind := range VaryingKinds() {
		call := Call{Kind: kind, Type: Int32, Op: Sum, Root: 1}
		withLonger := func(odd Block) error {
			return call.AgreeOnLengths(size, func(rank int, side Side) Blocks {
				table := make([]Span, call.Blocks(side, rank, size))
				for i := range table {
					if table[i].Bytes = 8; odd == (Block{rank, side, i}) {
						table[i].Bytes = 28
					}
				}
				return Listed(table)
			})
		}
		assert.NoError(t, withLonger(Block{Rank: -1}), kind)
		for rank := range size {
			for _, side := range []Side{Send, Recv} {
				for i := range int(call.Blocks(side, rank, size)) {
					assert.ErrorContains(t, withLonger(Block{rank, side, i}), "has 7 in block", "%v, rank %d, %v %d", kind, rank, side, i)
				}
			}
		}
	}
}
