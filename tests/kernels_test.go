package tests

import (
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/engine"
	"github.com/commsvc/commsvc/internal/reference"
	"github.com/commsvc/commsvc/internal/scratch"
)

// onEachProcessor runs body with an executor, in a process of its own for the driver's sake.
func onEachProcessor(t *testing.T, body func(*bench)) {
	for memory, processor := range map[scratch.Memory]engine.Processor{scratch.Host: engine.CPU, scratch.Device: engine.GPU} {
		t.Run(string(memory), func(t *testing.T) {
			if processor == engine.GPU {
				needGPU(t)
			}
			newSite(t).runRanks(1, func(r *rank) { body(&bench{r, memory, processor}) })
		})
	}
}

type bench struct {
	*rank
	memory    scratch.Memory
	processor engine.Processor
}

// execute runs a call on the inputs, placed at the offset, and checks every rank's output.
func (b *bench) execute(call collectives.Call, inputs [][]byte, offset int) {
	job := engine.Job{Call: call, Buffers: make([][2]engine.Buffer, len(inputs))}
	var image, want []byte
	var starts []int
	for rank, input := range inputs {
		output := reference.Output(call, inputs, rank)
		for _, side := range [][2][]byte{{input, input}, {make([]byte, len(output)), output}} {
			gap := make([]byte, -len(image)&63+offset)
			starts = append(starts, len(image)+len(gap))
			image, want = append(append(image, gap...), side[0]...), append(append(want, gap...), side[1]...)
		}
	}
	all := b.alloc(b.memory, image)
	for i, start := range starts {
		if n := call.Blocks(collectives.Side(i%2), i/2, len(inputs)); n > 0 {
			job.Buffers[i/2][i%2] = engine.Buffer{Addr: all.Addr + uintptr(start), Blocks: collectives.Uniform(int(n), call.BlockBytes())}
			if b.memory == scratch.Device {
				job.Buffers[i/2][i%2].Context = b.gpu().Context
			}
		}
	}
	var executor engine.Executor
	defer executor.Close()
	processor, err := executor.Run(job)
	b.ok(err)
	require.Equal(b, b.processor, processor)
	b.same(want, b.read(all, len(image)), fmt.Sprintf("%+v of %d ranks at offset %d", call, len(inputs), offset))
	b.ok(all.Free())
}

func (b *bench) reduce(datatype collectives.Datatype, op collectives.Op, offset int, inputs ...[]byte) {
	count := uint64(len(inputs[0])) / datatype.Size()
	b.execute(collectives.Call{Kind: collectives.Reduce, Count: count, Type: datatype, Op: op}, inputs, offset)
}

// Both processors give the reference's bits, at any length and alignment.
func TestEveryReduction(t *testing.T) {
	onEachProcessor(t, func(b *bench) {
		rng := rand.New(rand.NewPCG(seed(), 0))
		for _, datatype := range collectives.Datatypes() {
			for _, op := range datatype.Ops() {
				for i, ranks := range []int{1, 2, 3, 7} {
					inputs, count := make([][]byte, ranks), 1+rng.IntN(5000)/int(datatype.Size())
					for rank := range inputs {
						inputs[rank] = reference.Random(rng, datatype, count)
					}
					b.reduce(datatype, op, []int{4, 0, 1, 0}[i], inputs...)
				}
			}
		}
	})
}

// Every pair of 8-bit floats, and every 16-bit one with itself and with others.
func TestSmallFloatsExhaustively(t *testing.T) {
	onEachProcessor(t, func(b *bench) {
		var high, low, every, shuffled []byte
		for i, other := range rand.New(rand.NewPCG(seed(), 0)).Perm(1 << 16) {
			high, low = append(high, byte(i>>8)), append(low, byte(i))
			every = binary.LittleEndian.AppendUint16(every, uint16(i))
			shuffled = binary.LittleEndian.AppendUint16(shuffled, uint16(i&^0x7ff|other&0x87ff))
		}
		ops := collectives.Float16.Ops()
		if testing.Short() {
			ops = ops[:1]
		}
		for _, op := range ops {
			b.reduce(collectives.Float8E4M3, op, 0, high, low)
			b.reduce(collectives.Float8E5M2, op, 0, high, low)
			for _, datatype := range []collectives.Datatype{collectives.Float16, collectives.BFloat16} {
				b.reduce(datatype, op, 0, every)
				b.reduce(datatype, op, 0, every, shuffled)
			}
		}
	})
}

// These plans have more addresses than one launch can take.
func TestPlansOfManyRanks(t *testing.T) {
	onEachProcessor(t, func(b *bench) {
		rng := rand.New(rand.NewPCG(seed(), 0))
		inputsOf := func(ranks, count int) (inputs [][]byte) {
			for range ranks {
				inputs = append(inputs, reference.Random(rng, collectives.Int16, count))
			}
			return inputs
		}
		for _, kind := range []collectives.Kind{collectives.Alltoall, collectives.ReduceScatter} {
			b.execute(collectives.Call{Kind: kind, Count: 9, Type: collectives.Int16, Op: collectives.Avg}, inputsOf(40, 9*40), 0)
		}
		// Here even one step has, so the CPU runs it.
		b.processor = engine.CPU
		b.reduce(collectives.Int16, collectives.Avg, 0, inputsOf(collectives.MaxRanks, 9)...)
	})
}

func TestBFloat16SumKeepsSmallTerms(t *testing.T) {
	const one, is256, is260 = 0x3f80, 0x4380, 0x4382
	onEach(t, slices.Concat(mainPaths[:1], hostPaths[:1]), 5, func(r *rank, p path) {
		value := uint16(one)
		if r.me == 0 {
			value = is256
		}
		b, s := r.alloc(p.memory, binary.LittleEndian.AppendUint16(nil, value)), r.stream(p.order)
		call := collectives.Call{Kind: collectives.Allreduce, Count: 1, Type: collectives.BFloat16, Op: collectives.Sum}
		r.ok(r.join("bfloat16").Issue(call, b.Addr, b.Addr, s))
		r.ok(r.synchronize(s))
		require.EqualValues(r, is260, binary.LittleEndian.Uint16(r.read(b, 2)))
	})
}
