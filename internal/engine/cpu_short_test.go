package engine

import (
	"math/rand/v2"
	"runtime"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/reference"
	"github.com/commsvc/commsvc/shm"
)

func TestShortSumsHaveTheKernelsBits(t *testing.T) {
	rng, covered := rand.New(rand.NewPCG(1, 2)), map[string]bool{}
	for pair, r := range reductions {
		sum := shortSumOf(r)
		for trial := 0; sum != nil && trial < 2000; trial++ {
			covered[r.kernel] = true
			inputs := make([][]byte, 1+trial%5)
			from := make([]uintptr, len(inputs))
			for i := range inputs {
				inputs[i] = reference.Random(rng, pair.datatype, int(shortSumBytes/pair.datatype.Size()))
				from[i] = shm.AddressOf(inputs[i])
			}
			want, got := make([]byte, shortSumBytes), make([]byte, shortSumBytes)
			runOnCPU(collectives.Combine, r, from, []uintptr{shm.AddressOf(want)}, shortSumBytes)
			sum(from, shm.AddressOf(got), shortSumBytes)
			require.Equal(t, want, got, "%v", pair)
			runtime.KeepAlive(inputs)
		}
	}
	require.Len(t, covered, len(shortSums))
}
