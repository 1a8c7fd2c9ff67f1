package engine

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/cuda"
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

func TestStridedCopiesUseTheWidestWord(t *testing.T) {
	rows := func(run, stride uint64) *Buffer {
		return &Buffer{Addr: 4096, Layout: collectives.Layout{Run: run, Dims: [4]collectives.Dim{{Count: 8, Stride: stride}}}}
	}
	for want, c := range map[uint32]cuda.StridedCopy{
		16: {From: sideOf(rows(64, 256), 32), To: sideOf(&Buffer{Addr: 4104}, 8), Bytes: 256},
		8:  {From: sideOf(rows(8, 256), 0), To: sideOf(rows(64, 256), 0), Bytes: 64},
		4:  {From: sideOf(rows(64, 256), 0), To: sideOf(rows(64, 260), 0), Bytes: 64},
		2:  {From: sideOf(rows(64, 256), 2), To: sideOf(rows(64, 256), 0), Bytes: 64},
		1:  {From: sideOf(rows(64, 256), 0), To: sideOf(rows(64, 256), 0), Bytes: 63},
	} {
		assert.Equal(t, want, wordOf(c))
	}
}

func TestAlternatingJobsKeepTheirPlans(t *testing.T) {
	var e Executor
	message := Job{Call: collectives.Call{Kind: collectives.Bcast}, Buffers: make([][2]Buffer, 2)}
	bcast := Job{Call: message.Call, Buffers: make([][2]Buffer, 5)}
	assert.Len(t, e.plan(&message)[0].To, 1)
	assert.Len(t, e.plan(&bcast)[0].To, 4)
	assert.Zero(t, testing.AllocsPerRun(10, func() {
		e.plan(&message)
		e.plan(&bcast)
	}))
}

// BenchmarkFace packs the face of a 64-cube of float64 in which no two elements are adjacent.
func BenchmarkFace(b *testing.B) {
	const side, row, bytes = 64, 66 * 8, 64 * 64 * 8
	memory, err := (*scratch.GPU)(nil).Alloc(scratch.Host, bytes+side*66*row)
	require.NoError(b, err)
	face := collectives.Layout{Run: 8, Dims: [4]collectives.Dim{{Count: side, Stride: row}, {Count: side, Stride: 66 * row}}}
	job := Job{Call: collectives.Call{Kind: collectives.Bcast}, Buffers: [][2]Buffer{
		{collectives.Send: {Addr: memory.Addr + bytes, Layout: face, Blocks: collectives.Uniform(1, bytes)}},
		{collectives.Recv: {Addr: memory.Addr, Blocks: collectives.Uniform(1, bytes)}},
	}}
	require.NoError(b, memory.Write(0, make([]byte, bytes+side*66*row)))
	b.SetBytes(bytes)
	var e Executor
	for b.Loop() {
		_, _ = e.Run(&job)
	}
	require.NoError(b, memory.Free())
}

// BenchmarkCPU reduces four inputs that fit the cache, and counts the bytes that it reads.
func BenchmarkCPU(b *testing.B) {
	const ranks, bytes = 4, 64 << 10
	for _, t := range collectives.Datatypes() {
		for _, op := range t.Ops()[:min(5, len(t.Ops()))] {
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
					_, _ = e.Run(&job)
				}
				require.NoError(b, memory.Free())
			})
		}
	}
}
