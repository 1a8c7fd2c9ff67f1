package hostpath

import (
	"bytes"
	"fmt"
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/internal/layout"
	"github.com/commsvc/commsvc/internal/reference"
	"github.com/commsvc/commsvc/shm"
)

func (r *rank) collective(call collectives.Call, in, out []byte) (done bool, _ error) {
	defer runtime.KeepAlive([2][]byte{in, out})
	given := Given{Call: call, Addrs: [2]uintptr{shm.AddressOf(in), shm.AddressOf(out)}}
	buffers := [2]*collectives.Buffer{{}, {}}
	err := call.Resolve(&collectives.Arguments{Addrs: given.Addrs}, r.rank, r.size, buffers)
	if err != nil {
		return false, err
	}
	return r.Run(&Collective{Call: call, Buffers: buffers, Given: given}, new(uint64))
}

func TestCollectivesMatchTheReference(t *testing.T) {
	for _, size := range []int{2, 3} {
		w := newWorld(t, size)
		for _, kind := range collectives.Kinds() {
			for _, count := range []uint64{0, 2, 1025, layout.ChunkBytes/4 + 7} {
				// The memory of no rank, of one or of all can be mapped.
				for _, sharers := range []int{0, 1, size} {
					call := collectives.Call{Kind: kind, Count: count, Type: collectives.Int32, Op: collectives.Sum, Root: int32(size - 1)}
					w.checkCollective(call, sharers)
				}
			}
		}
	}
}

func (w *world) checkCollective(call collectives.Call, sharers int) {
	size := len(w.ranks)
	inputs, outputs := make([][]byte, size), make([][]byte, size)
	for rank := range size {
		alloc := func(side collectives.Side) []byte {
			length := int(call.Blocks(side, rank, size) * call.BlockBytes())
			if rank < sharers {
				return w.alloc(length)
			}
			return make([]byte, length)
		}
		inputs[rank], outputs[rank] = alloc(collectives.Send), alloc(collectives.Recv)
		copy(inputs[rank], pattern(len(inputs[rank]), rank))
	}
	w.run(func(r *rank) {
		name := fmt.Sprintf("%+v on rank %d of %d, with %d sharers", call, r.rank, size, sharers)
		done, err := r.collective(call, inputs[r.rank], outputs[r.rank])
		if assert.NoError(w.t, err, name) && assert.True(w.t, done, name) {
			assert.True(w.t, bytes.Equal(reference.Output(call, inputs, r.rank), outputs[r.rank]), name)
			maps := sharers == size && call.BlockBytes() >= r.leastInPlace(call.Kind) && w.ranks[1].mapError == nil
			assert.True(w.t, !maps || r.Stats().Last.Direct, name)
		}
	})
}

func TestRanksThatDisagreeAllGoToTheSidecar(t *testing.T) {
	w := newWorld(t, 3)
	w.run(func(r *rank) {
		call := collectives.Call{Kind: collectives.Allreduce, Count: 1 + uint64(r.rank/2), Type: collectives.Int32, Op: collectives.Sum}
		out := make([]byte, 8)
		done, err := r.collective(call, pattern(8, r.rank), out)
		assert.NoError(t, err)
		assert.False(t, done)
		assert.Equal(t, make([]byte, 8), out)
		assert.Zero(t, r.numbers.Collectives.Load())
	})
}

// A long alltoall takes the steps of an alltoallv, and a short one does not.
func TestAlltoallsThatDisagreeAllGoToTheSidecar(t *testing.T) {
	for _, other := range []uint64{leastDirectBlock - 1, leastDirectBlock + 1} {
		newWorld(t, 2).run(func(r *rank) {
			call := collectives.Call{Kind: collectives.Alltoall, Count: []uint64{leastDirectBlock, other}[r.rank], Type: collectives.Byte}
			out := make([]byte, 2*call.Count)
			done, err := r.collective(call, pattern(len(out), r.rank), out)
			assert.True(t, !done && err == nil && bytes.Equal(make([]byte, len(out)), out), other)
		})
	}
}

func TestCollectiveGoesToTheSidecarWithoutItsPeer(t *testing.T) {
	w, barrier := newWorld(t, 2), collectives.Call{Kind: collectives.Barrier}
	w.ranks[0].patience = time.Nanosecond
	for _, r := range w.ranks { // the first loses patience, and the second follows it
		done, err := r.collective(barrier, nil, nil)
		require.NoError(t, err)
		require.False(t, done)
	}
}

// A frozen rank may thaw after its peer has given up, and read buffers that have been reused since.
func TestRankThatGivesUpLetsNobodyPassItsSteps(t *testing.T) {
	r := newWorld(t, 2).ranks[0]
	r.Stop(fault.New(fault.Aborted, "given up"))
	for range 2 {
		require.False(t, r.collectives.barrier())
		for i := range r.peer(0).Headers {
			require.Zero(t, r.peer(0).Headers[i].State.Load())
		}
	}
}

// The output's memory has been freed, and its address given to a GPU. The rank has no buffer that peers could not map.
func TestRepeatLeavesAnOutputThatHasGoneToTheSidecar(t *testing.T) {
	w, bcast := newWorld(t, 2), collectives.Call{Kind: collectives.Bcast, Count: leastZeroCopy, Type: collectives.Byte}
	out, err := unix.Mmap(-1, 0, leastZeroCopy, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	require.NoError(t, err)
	defer func() { require.NoError(t, unix.Munmap(out)) }()
	buffers := [][]byte{make([]byte, leastZeroCopy), out}
	w.run(func(r *rank) {
		done, err := r.collective(bcast, buffers[r.rank], buffers[r.rank])
		assert.True(t, done && err == nil)
	})
	require.NoError(t, unix.Mprotect(out, unix.PROT_NONE))
	w.run(func(r *rank) {
		addr := shm.AddressOf(buffers[r.rank])
		done, err := r.Repeat(&bcast, addr, addr, nil)
		assert.False(t, done)
		assert.NoError(t, err)
		r.showSubmitted(2)
	})
}
