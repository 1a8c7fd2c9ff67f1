package hostpath

import (
	"bytes"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/collectives/path"
)

// sumInPlace runs an all-reduce on buffers that can be mapped, checks it, and returns its steps and rank 0's route.
func (w *world) sumInPlace(buffers [][]byte) (uint64, Route) {
	call, want, before := sumOfBytes(len(buffers[0])), make([]byte, len(buffers[0])), w.ranks[0].collectives.count
	for rank, buffer := range buffers {
		copy(buffer, pattern(len(buffer), rank))
		for i, value := range buffer {
			want[i] += value
		}
	}
	w.run(func(r *rank) {
		done, err := r.collective(call, buffers[r.rank], buffers[r.rank])
		assert.NoError(w.t, err)
		assert.True(w.t, done && bytes.Equal(want, buffers[r.rank]), "rank %d", r.rank)
	})
	return w.ranks[0].collectives.count - before, w.ranks[0].Stats().Last.Route
}

func (w *world) allocForEach(bytes int) (buffers [][]byte) {
	for range w.ranks {
		buffers = append(buffers, w.alloc(bytes))
	}
	return buffers
}

func TestCollectivesAreStagedIfOneRankCannotMap(t *testing.T) {
	for _, w := range []*world{newWorld(t, 2), newWorld(t, 3), newChainWorld(t)} {
		w.ranks[1].mapError = unix.ENOMEM
		for _, length := range []int{directSlice + 1, chainBatch * directSlice} {
			_, route := w.sumInPlace(w.allocForEach(length))
			require.False(t, route.Direct)
			require.Equal(t, path.HostUnmapped, route.Why)
		}
		for _, kind := range collectives.Kinds() {
			w.checkCollective(collectives.Call{Kind: kind, Count: leastZeroCopy / 4, Type: collectives.Int32, Op: collectives.Sum}, len(w.ranks))
		}
	}
}

func TestOnlyANewMappingTakesAStep(t *testing.T) {
	w := newWorld(t, 3)
	buffers, others := w.allocForEach(directSlice+1), w.allocForEach(directSlice+1)
	cold, _ := w.sumInPlace(buffers)
	w.sumInPlace(others)
	warm, route := w.sumInPlace(buffers)
	require.Equal(t, cold-1, warm)
	require.True(t, route.Direct)

	// The rank maps one set again, and then cannot map the other, which it has had before.
	w.ranks[2].collectives.mappings.closeAll()
	_, route = w.sumInPlace(others)
	require.True(t, route.Direct)
	w.ranks[2].mapError = unix.EMFILE
	_, route = w.sumInPlace(buffers)
	require.False(t, route.Direct)

	w.ranks[2].mapError = nil
	_, route = w.sumInPlace(buffers)
	require.True(t, route.Direct)
}
