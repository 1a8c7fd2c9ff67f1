package hostpath

import (
	"bytes"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/shm"
)

// startSum starts an all-reduce in place, of bytes that all have one value.
func (r *rank) startSum(length int, value byte) *call { return r.startRun(0, length, value) }

// startRun is startSum for a run of the persistent collective with some number, unless that is 0.
func (r *rank) startRun(recorded uint64, length int, value byte) *call {
	c := &call{rank: r, data: bytes.Repeat([]byte{value}, length)}
	sum := collectives.Call{Kind: collectives.Allreduce, Count: uint64(length), Type: collectives.Uint8, Op: collectives.Sum}
	buffers := [2]*collectives.Buffer{{}, {}}
	err := sum.Resolve(&collectives.Arguments{Addrs: [2]uintptr{collectives.InPlace, shm.AddressOf(c.data)}}, r.rank, r.size, buffers)
	c.Sequence, c.Collective = recorded, &Collective{Call: sum, Buffers: buffers, IsRun: recorded != 0}
	assert.NoError(r.world.t, err)
	r.StartCollective(&c.Request)
	return c
}

// Rank 0 waits for its last request first, rank 1 calls a later collective, and rank 2 makes no call.
func TestDeferredCollectivesRunInOrderOnAnyThread(t *testing.T) {
	w, lengths := newWorld(t, 3), []int{8, 2 * leastOverlapped, 5000, 1}
	w.run(func(r *rank) {
		var calls []*call
		for i, length := range lengths {
			calls = append(calls, r.startSum(length, byte(i+1)))
		}
		switch last := calls[len(calls)-1]; r.rank {
		case 0:
			r.Wait(&last.Request)
		case 2:
			assert.Eventually(t, last.Over, time.Minute, time.Millisecond)
		}
		done, err := r.collective(collectives.Call{Kind: collectives.Barrier}, nil, nil)
		assert.True(t, done && err == nil)
		for i, c := range calls {
			assert.True(t, c.State() == Done && bytes.Equal(bytes.Repeat([]byte{byte(3*i + 3)}, lengths[i]), c.data), "call %d of rank %d", i, r.rank)
		}
	})
}

// The goroutine is waiting for a peer that never comes, with a minute's patience.
func TestDeferredCollectivesPrecedeOneForTheSidecar(t *testing.T) {
	r := newWorld(t, 2).ranks[0]
	first, second := r.startSum(leastOverlapped, 1), r.startSum(8, 1)
	require.Eventually(t, func() bool { return first.State() == Claimed }, time.Minute, time.Millisecond)
	began := time.Now()
	r.LockCollectives()
	defer r.UnlockCollectives()
	require.Less(t, time.Since(began), r.patience)
	require.Equal(t, []State{HandedOver, HandedOver}, []State{first.State(), second.State()})
	require.EqualValues(t, 2, r.self.LastSubmitted.Load())
}
