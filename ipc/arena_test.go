package ipc

import (
	"bytes"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// The model has a byte for each cache line, which is 1 while the line is leased.
func TestArenaGivesTheLowestRangeThatFits(t *testing.T) {
	const line, lines = 64, 200
	rng := rand.New(rand.NewPCG(1, 0))
	var arena Arena
	var leases []Lease
	model := make([]byte, lines)
	mark := func(l Lease, state byte) { copy(model[l.Offset/line:], bytes.Repeat([]byte{state}, int(l.Bytes/line))) }
	refusals := 0
	for step := range 20_000 {
		if len(leases) > 0 && rng.IntN(5) < 2 {
			i := rng.IntN(len(leases))
			arena.Return(leases[i])
			mark(leases[i], 0)
			leases = slices.Delete(leases, i, i+1)
			continue
		}
		length, limit := 1+rng.Uint64N(12*line), uint64(lines*line>>rng.IntN(2))
		needed := (length + line - 1) / line
		first := bytes.Index(model[:limit/line], make([]byte, needed))
		got, ok := arena.Take(length, limit)
		require.Equal(t, first >= 0, ok, "step %d", step)
		if !ok {
			require.Zero(t, got)
			refusals++
			continue
		}
		require.Equal(t, Lease{uint64(first) * line, needed * line}, got, "step %d", step)
		mark(got, 1)
		leases = append(leases, got)
	}
	assert.Positive(t, refusals)

	for _, l := range leases {
		arena.Return(l)
	}
	whole, _ := arena.Take(lines*line, lines*line)
	assert.Equal(t, Lease{0, lines * line}, whole)
}

func TestReturningNoLeaseFreesNothing(t *testing.T) {
	var arena Arena
	_, ok := arena.Take(64, 64)
	require.True(t, ok)
	arena.Return(Lease{})
	_, ok = arena.Take(1, 64)
	assert.False(t, ok)
}
