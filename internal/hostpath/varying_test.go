package hostpath

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"runtime"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/layout"
	"github.com/commsvc/commsvc/shm"
)

// varyingCall is one rank's arguments for a v collective on bytes, with what its output should become.
type varyingCall struct {
	Given
	in, out, want []byte
}

// newVaryingCalls lays out each rank's blocks in reverse order, with gaps. `length` gives that of the block from one rank to another.
func newVaryingCalls(kind collectives.Kind, size int, alloc func(bytes int) []byte, length func(from, to int) int) []varyingCall {
	const root = 0
	calls := make([]varyingCall, size)
	index := func(side collectives.Side, peer int) int { return peer * map[bool]int{true: 1}[kind.Wide(side)] }
	if kind == collectives.Allgatherv || kind == collectives.ReduceScatterv {
		given := length
		length = func(from, to int) int { return given(index(collectives.Recv, from), index(collectives.Send, to)) }
	}
	flows := func(from, to int) bool {
		return (!kind.RootOnly(collectives.Send) || from == root) && (!kind.RootOnly(collectives.Recv) || to == root)
	}
	starts := make([][2][]uint64, size)
	for rank := range calls {
		c := &calls[rank]
		c.Call = collectives.Call{Kind: kind, Type: collectives.Uint8, Op: collectives.Sum, Root: root}
		for side, buffer := range []*[]byte{&c.in, &c.out} {
			counts, displs, end := make([]uint64, size), make([]uint64, size), 0
			for i := range size {
				peer := map[bool]int{true: i, false: size - 1 - i}[kind.Reduces()]
				from, to := []int{rank, peer}[side], []int{peer, rank}[side]
				if n := length(from, to); flows(from, to) && !kind.Wide(collectives.Side(side)) {
					c.Call.Count, end = uint64(n), n
				} else if flows(from, to) {
					counts[peer], displs[peer], end = uint64(n), uint64(end), end+n+map[bool]int{false: 3}[kind.Reduces()]
				}
			}
			*buffer, starts[rank][side] = alloc(end), displs
			c.Addrs[side], c.Tables.Counts[side], c.Tables.Displs[side] = shm.AddressOf(*buffer), counts, displs
		}
		copy(c.in, pattern(len(c.in), rank))
	}
	for to := range calls {
		calls[to].want = make([]byte, len(calls[to].out))
		for from := range calls {
			if !flows(from, to) {
				continue
			}
			want := calls[to].want[starts[to][collectives.Recv][from]:]
			for i, value := range calls[from].in[starts[from][collectives.Send][to]:][:length(from, to)] {
				want[i] += value
			}
		}
	}
	return calls
}

func (r *rank) varying(c *varyingCall) (done bool, _ error) {
	defer runtime.KeepAlive(c)
	if done, err := r.Repeat(&c.Call, c.Addrs[0], c.Addrs[1], &c.Tables); done {
		return done, err
	}
	call, buffers := c.Call, [2]*collectives.Buffer{{}, {}}
	err := call.Resolve(&collectives.Arguments{Addrs: c.Addrs, Counts: c.Tables.Counts, Displs: c.Tables.Displs}, r.rank, r.size, buffers)
	if err != nil {
		return false, err
	}
	return r.Run(&Collective{Call: call, Buffers: buffers, Given: c.Given}, new(uint64))
}

func TestVaryingCollectives(t *testing.T) {
	const size = 3
	for name, memory := range map[string]struct{ attaches, allocated bool }{"copied": {}, "attached": {attaches: true}, "mapped": {allocated: true}} {
		w, rng := newWorld(t, size), rand.New(rand.NewPCG(1, 1))
		w.separate(memory.attaches)
		alloc := map[bool]func(int) []byte{true: w.alloc, false: func(n int) []byte { return make([]byte, n) }}[memory.allocated]
		for _, kind := range collectives.VaryingKinds() {
			least := int(w.ranks[0].leastInPlace(kind))
			for _, longest := range []int{2, 12, 3000, layout.ChunkBytes + 9000, least + 1} {
				var lengths [size][size]int
				for i := range size * size {
					lengths[i/size][i%size] = rng.IntN(longest)
				}
				// Every kind has a block from one rank to another among these.
				if longest > least {
					lengths = [size][size]int{{5000, longest, 0}, {longest, 7, 3000}, {9, 40000, 2}}
				}
				calls := newVaryingCalls(kind, size, alloc, func(from, to int) int { return lengths[from][to] })
				w.run(func(r *rank) {
					for range 2 {
						c, what := &calls[r.rank], fmt.Sprint(name, " ", kind, lengths, " on rank ", r.rank)
						clear(c.out)
						done, err := r.varying(c)
						assert.True(t, done && err == nil && bytes.Equal(c.want, c.out), "%s: %v, %v", what, done, err)
					}
				})
				direct := slices.ContainsFunc(w.ranks, func(r *rank) bool { return r.Stats().Last.Direct })
				assert.Equal(t, longest > least && !kind.Reduces() && (memory.attaches || memory.allocated), direct, "%s %v %d", name, kind, longest)
			}
		}
	}
}

// Rank 0 is in place, and so shows its input, while the others' is read directly. Then rank 2's can no longer be read.
func TestLongAlltoallvMixesItsMethods(t *testing.T) {
	const size = 3
	w := newWorld(t, size)
	w.separate(true)
	for round := range 3 {
		calls := newVaryingCalls(collectives.Alltoallv, size, func(n int) []byte { return make([]byte, n) }, func(int, int) int { return layout.ChunkBytes })
		first := &calls[0]
		for i := range size {
			at := first.Tables.Displs[collectives.Recv][i]
			copy(first.out[at:][:layout.ChunkBytes], first.in[at:])
		}
		if first.Addrs[collectives.Send] = collectives.InPlace; round == 2 {
			w.ranks[2].self.Process.PID = -1
		}
		w.run(func(r *rank) {
			done, err := r.varying(&calls[r.rank])
			assert.True(t, done && err == nil && bytes.Equal(calls[r.rank].want, calls[r.rank].out), "round %d, rank %d", round, r.rank)
			assert.Equal(t, round == 1 && r.rank > 0, r.Stats().Last.Direct)
		})
	}
}

// The call has run before with the right count, from the same arrays.
// A rank copies its own block after it has arrived at the last barrier. A peer that still reads its input must not pass that.
func TestFaultInARanksOwnBlockTakesBackItsArrival(t *testing.T) {
	const page = 64 << 10
	w := newWorld(t, 2)
	calls := newVaryingCalls(collectives.Alltoallv, 2, w.alloc, func(int, int) int { return leastDirectBlock })
	own := calls[0].out[calls[0].Tables.Displs[collectives.Recv][0]/page*page+page:][:page]
	require.NoError(t, unix.Mprotect(own, unix.PROT_NONE))
	w.run(func(r *rank) {
		if done, err := r.varying(&calls[r.rank]); r.rank == 0 {
			assert.True(t, done)
			assert.ErrorContains(t, err, "cannot copy a buffer")
			assert.Zero(t, r.collectives.lastHeader(0).State.Load())
			w.ranks[1].Stop(r.failure.Load())
		}
	})
}

func TestRanksThatDisagreeOnALengthAllGoToTheSidecar(t *testing.T) {
	for _, kind := range collectives.VaryingKinds() {
		w := newWorld(t, 3)
		calls := newVaryingCalls(kind, 3, func(n int) []byte { return make([]byte, n) }, func(int, int) int { return 5 })
		w.run(func(r *rank) {
			c := &calls[r.rank]
			for _, agree := range []bool{true, false} {
				done, err := r.varying(c)
				assert.NoError(t, err)
				if assert.Equal(t, agree, done, kind); r.rank == 0 {
					c.Tables.Counts[0][2]--
					c.Tables.Counts[1][1]--
				}
			}
		})
	}
}
