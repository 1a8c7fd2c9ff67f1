package engine

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/cuda/kernels"
	"github.com/commsvc/commsvc/internal/reference"
	"github.com/commsvc/commsvc/internal/scratch"
)

// The kernels' results are checked in tests/, where they run on the GPU too.
func TestEveryReductionHasBothKernels(t *testing.T) {
	for pair, r := range reductions {
		assert.GreaterOrEqual(t, r.cpu, 0, "%v", pair)
		assert.True(t, strings.Contains(kernels.PTX, ".entry "+r.kernel+"("), r.kernel)
	}
}

// Either would make the GPU round differently from the CPU.
func TestPTXNeitherFusesNorFlushes(t *testing.T) {
	for _, instruction := range []string{"fma.", ".ftz", "div.approx", "div.full", "add.f32", "mul.f32", "add.f64", "mul.f64"} {
		assert.False(t, strings.Contains(kernels.PTX, instruction), instruction)
	}
}

// BenchmarkCPU reduces four inputs that fit the cache, and counts the bytes that it reads.
func BenchmarkCPU(b *testing.B) {
	const ranks, bytes = 4, 64 << 10
	for _, t := range collectives.Datatypes() {
		for _, op := range t.Ops()[:min(3, len(t.Ops()))] {
			b.Run(fmt.Sprint(t, "/", op), func(b *testing.B) {
				call := collectives.Call{Kind: collectives.Reduce, Count: bytes / t.Size(), Type: t, Op: op}
				job := Job{Call: call, Buffers: make([][2]Buffer, ranks)}
				memory, err := (*scratch.GPU)(nil).Alloc(scratch.Host, (ranks+1)*bytes)
				require.NoError(b, err)
				for rank := range ranks {
					input, _ := reference.Example(call, rank, ranks, 1)
					require.NoError(b, memory.Write(uint64(rank)*bytes, input))
					job.Buffers[rank][collectives.Send] = Buffer{Addr: memory.Addr + uintptr(rank)*bytes, Blocks: collectives.Uniform(1, bytes)}
				}
				job.Buffers[0][collectives.Recv] = Buffer{Addr: memory.Addr + ranks*bytes, Blocks: collectives.Uniform(1, bytes)}
				b.SetBytes(ranks * bytes)
				var e Executor
				for b.Loop() {
					_, _ = e.Run(job)
				}
				require.NoError(b, memory.Free())
			})
		}
	}
}
