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

func TestOverlapIsExactForRandomTypes(t *testing.T) {
	const addr = 1 << 40
	rng := rand.New(rand.NewPCG(5, 0))
	seen := map[[2]bool]int{}
	for range 1000 {
		sent, read := reference.RandomType(rng, rng.IntN(3), collectives.Int8, collectives.Int16)
		received, written := reference.RandomType(rng, rng.IntN(3), collectives.Int8, collectives.Int16)
		counts := [2]int{1 + rng.IntN(3), 1 + rng.IntN(3)}
		out := &collectives.Buffer{}
		err := (&collectives.Message{Verb: collectives.Receives}).Resolve(addr, uint64(counts[1]), &received, 1, out)
		if err != nil {
			continue
		}
		isWritten := map[int64]bool{}
		for _, at := range written.Array(counts[1]) {
			isWritten[at] = true
		}
		for range 10 {
			shift := rng.Int64N(41) - 20
			in := &collectives.Buffer{}
			err := (&collectives.Message{Verb: collectives.Sends}).Resolve(uintptr(addr+shift), uint64(counts[0]), &sent, 1, in)
			require.NoError(t, err)
			want := slices.ContainsFunc(read.Array(counts[0]), func(at int64) bool { return isWritten[at+shift] })
			require.Equal(t, want, collectives.Overlap(in, out), "%+v and %+v", in, out)
			if max(in.Addr, out.Addr) < min(in.Addr+uintptr(in.Extent), out.Addr+uintptr(out.Extent)) {
				seen[[2]bool{in.Map != nil || out.Map != nil, want}]++
			}
		}
	}
	assert.Len(t, seen, 4)
}

func TestColumnsOfAnyLengthInterleave(t *testing.T) {
	column, err := collectives.Int32.Type().Vector(1<<40, 1, 3, 4)
	require.NoError(t, err)
	for shift, overlaps := range map[uintptr]bool{4: false, 8: false, 9: true, 12: true, 12 << 39: true, 12<<39 + 4: false} {
		arguments := collectives.Arguments{Addrs: [2]uintptr{4096, 4096 + shift}, Type: column}
		call := collectives.Call{Kind: collectives.Allreduce, Op: collectives.Sum, Count: 1}
		err := call.Resolve(&arguments, 0, 2, [2]*collectives.Buffer{{}, {}})
		assert.Equal(t, overlaps, err != nil, "%d: %v", shift, err)
	}
}

func TestOnlyTheListedBlocksCanOverlap(t *testing.T) {
	// The tiles of a matrix of 6 by 6, as MPI programs gather them.
	tile, err := collectives.Int32.Type().Vector(3, 3, 6, 4)
	require.NoError(t, err)
	tile, err = tile.Resized(0, 12)
	require.NoError(t, err)
	resolve := func(send, recv []uint64) error {
		ones := []uint64{1, 1}
		return (&collectives.Call{Kind: collectives.Alltoallv}).Resolve(&collectives.Arguments{
			Addrs: [2]uintptr{4096, 4096}, Type: tile, Counts: [2][]uint64{ones, ones}, Displs: [2][]uint64{send, recv},
		}, 0, 2, [2]*collectives.Buffer{{}, {}})
	}
	require.NoError(t, resolve([]uint64{1, 6}, []uint64{0, 7}))
	require.ErrorContains(t, resolve([]uint64{1, 7}, []uint64{0, 2}), "may overlap")
	require.ErrorContains(t, resolve([]uint64{1, 4}, []uint64{0, 7}), "overlap: pass separate buffers")
}
