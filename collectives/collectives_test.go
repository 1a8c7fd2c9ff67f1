package collectives

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestPlansButTheScansTouchEveryBlockOnce(t *testing.T) {
	for _, kind := range append(Kinds(), VaryingKinds()...) {
		if kind == Scan || kind == Exscan {
			continue
		}
		for _, size := range []int{1, 2, 5} {
			call := Call{Kind: kind, Root: int32(size - 1)}
			want, got := map[Block]int{}, map[Block]int{}
			for rank := range size {
				for _, side := range []Side{Send, Recv} {
					for index := range int(call.Blocks(side, rank, size)) {
						want[Block{rank, side, index}] = 1
					}
				}
			}
			for _, step := range call.Plan(size) {
				for _, block := range append(step.From, step.To...) {
					got[block]++
				}
			}
			assert.Equal(t, want, got, "%v of %d", kind, size)
		}
	}
}

func TestPiecesCoverTheBlockAndFitTheWindow(t *testing.T) {
	for _, size := range []int{1, 3, MaxRanks} {
		for _, count := range []uint64{0, 1, PieceBytes / 16, PieceBytes/16 + 1, 1 << 20} {
			pieces, covered := Cut(16*count, uint64(size)), uint64(0)
			for k := range pieces.Count() {
				offset, length := pieces.Span(k).Offset, pieces.Span(k).Bytes
				require.Equal(t, covered, offset)
				require.Zero(t, length%16)
				require.LessOrEqual(t, length*uint64(size), uint64(PieceBytes))
				covered += length
			}
			assert.Equal(t, 16*count, covered)
			assert.EqualValues(t, 1, Whole(16*count).Count())
		}
	}
}

func TestLargestCallHasFewerPiecesThanAFlagCanCount(t *testing.T) {
	for _, size := range []uint64{1, 1000, MaxRanks} {
		call := Call{Kind: Allgather, Type: Byte, Count: maxBytes / size}
		require.NoError(t, call.Check(int(size)))
		assert.Less(t, Cut(call.BlockBytes(), size).Count(), uint32(1<<30))
		call.Count++
		assert.Error(t, call.Check(int(size)))
	}
}

// Rank 1 of 3, with blocks of 16 bytes.
func TestBuffers(t *testing.T) {
	for _, c := range []struct {
		kind       Kind
		root       int32
		send, recv uintptr
		want       [2]Span
		refusal    string
	}{
		{kind: Allreduce, send: 100, recv: 116, want: [2]Span{{100, 16}, {116, 16}}},
		{kind: Allreduce, send: InPlace, recv: 100, want: [2]Span{{100, 16}, {100, 16}}},
		{kind: Allreduce, send: 100, recv: 115, refusal: "overlap"},
		{kind: Allreduce, send: 115, recv: 100, refusal: "overlap"},
		{kind: Allreduce, send: InPlace, recv: 0, refusal: "recv is NULL"},
		{kind: Allreduce, send: 100, recv: InPlace, refusal: "recv cannot be COMMSVC_IN_PLACE"},
		{kind: Allreduce, send: InPlace - 3, recv: 100, refusal: "past the end"},
		{kind: Allgather, send: InPlace, recv: 100, want: [2]Span{{116, 16}, {100, 48}}},
		{kind: Allgather, send: 100, recv: 100, refusal: "overlap"},
		{kind: ReduceScatter, send: InPlace, recv: 100, want: [2]Span{{100, 48}, {100, 16}}},
		{kind: ReduceScatter, send: 100, recv: 116, want: [2]Span{{100, 48}, {116, 16}}},
		{kind: ReduceScatter, send: 100, recv: 132, refusal: "overlap"},
		{kind: Alltoall, send: 100, recv: 116, refusal: "overlap"},
		{kind: Reduce, send: 100, recv: 104, want: [2]Span{{100, 16}, {}}},
		{kind: Reduce, send: InPlace, recv: 100, refusal: "send cannot be COMMSVC_IN_PLACE on this rank"},
		{kind: Gather, root: 1, send: InPlace, recv: 100, want: [2]Span{{116, 16}, {100, 48}}},
		{kind: Scatter, root: 1, send: 100, recv: InPlace, want: [2]Span{{100, 48}, {}}},
		{kind: Scatter, root: 1, send: 100, recv: 100, refusal: "overlap"},
		{kind: Scatter, root: 1, send: InPlace, recv: 100, refusal: "send cannot be"},
		{kind: Scatter, send: 0, recv: InPlace, refusal: "recv cannot be"},
		{kind: Bcast, send: 100, recv: 100, want: [2]Span{{}, {100, 16}}},
		{kind: Bcast, send: InPlace, recv: InPlace, refusal: "buf cannot be"},
	} {
		call := Call{Kind: c.kind, Type: Float32, Op: Sum, Count: 4, Root: c.root}
		buffers := [2]*Buffer{{}, {}}
		err := call.Resolve(&Arguments{Addrs: [2]uintptr{c.send, c.recv}}, 1, 3, buffers)
		got := [2]Span{{uint64(buffers[Send].Addr), buffers[Send].Extent}, {uint64(buffers[Recv].Addr), buffers[Recv].Extent}}
		if c.refusal != "" {
			assert.ErrorContains(t, err, c.refusal, "%+v", c)
		} else if assert.NoError(t, err, "%+v", c) {
			assert.Equal(t, c.want, got, "%+v", c)
		}
	}
}

func TestAgreeIgnoresWhatAKindDoesNotTake(t *testing.T) {
	assert.NoError(t, Agree(0, Call{Kind: Barrier, Count: 1}, 1, Call{Kind: Barrier, Count: 2}))
	assert.NoError(t, Agree(0, Call{Kind: Allgather, Op: Sum, Root: 1}, 1, Call{Kind: Allgather}))
	assert.EqualError(t, Agree(5, Call{Kind: Bcast, Root: 1}, 2, Call{Kind: Bcast}),
		"the ranks disagree on the root: rank 2 has 0, rank 5 has 1")
}
