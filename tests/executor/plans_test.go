package executor

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/engine"
	"github.com/commsvc/commsvc/internal/reference"
	"github.com/commsvc/commsvc/tests/harness"
)

// evenForm maps each collective with uneven blocks to the one that means the same.
var evenForm = map[collectives.Kind]collectives.Kind{
	collectives.Gatherv: collectives.Gather, collectives.Scatterv: collectives.Scatter,
	collectives.Allgatherv: collectives.Allgather, collectives.Alltoallv: collectives.Alltoall,
	collectives.ReduceScatterv: collectives.ReduceScatter,
}

// planCase is one collective, as every rank's input blocks.
type planCase struct {
	collectives.Call // in its even form
	uneven           bool
	inputs           [][][]byte
	factors          []float64
}

// newPlanCase makes blocks of `count` elements or, if they are uneven, of any number up to that.
func newPlanCase(rng *rand.Rand, call collectives.Call, ranks, count int, inPlace bool) planCase {
	c := planCase{Call: call, inputs: make([][][]byte, ranks)}
	if even, ok := evenForm[call.Kind]; ok {
		c.Kind, c.uneven = even, true
	}
	counts := map[[2]int]int{}
	add := func(rank int, key [2]int) {
		if _, known := counts[key]; !known {
			counts[key] = count
			if c.uneven {
				counts[key] = []int{0, count, rng.IntN(count), rng.IntN(count)}[rng.IntN(4)]
			}
		}
		// Random is slow, so long blocks repeat. The period is prime, so that no misplaced slice fits.
		data := reference.Random(rng, c.Type, min(counts[key], 1009))
		c.inputs[rank] = append(c.inputs[rank], bytes.Repeat(data, counts[key]/1009+1)[:counts[key]*int(c.Type.Size())])
	}
	for rank := range ranks {
		c.factors = append(c.factors, randomFactor(rng, call.Type))
		for other := range ranks {
			switch {
			case c.Kind == collectives.Alltoall && inPlace:
				add(rank, [2]int{min(rank, other), max(rank, other)})
			case c.Kind == collectives.Alltoall:
				add(rank, [2]int{rank, other})
			case c.Kind == collectives.ReduceScatter, c.Kind == collectives.Scatter && rank == int(c.Root):
				add(rank, [2]int{other})
			case other == rank && c.Kind != collectives.Scatter && (c.Kind != collectives.Bcast || rank == int(c.Root)):
				add(rank, [2]int{rank})
			}
		}
	}
	return c
}

// outputs returns the blocks that a rank must get.
func (c planCase) outputs(rank int) [][]byte {
	column := func(index, ranks int) (blocks [][]byte) {
		for _, input := range c.inputs[:ranks] {
			blocks = append(blocks, input[index])
		}
		return blocks
	}
	reduce := func(index, ranks int) [][]byte {
		if c.Op == collectives.PremulSum {
			return [][]byte{premulReference(c.Type, c.factors, column(index, ranks))}
		}
		return [][]byte{reference.Reduce(c.Type, c.Op, column(index, ranks))}
	}
	switch all, isRoot := len(c.inputs), rank == int(c.Root); {
	case c.Kind == collectives.Bcast && !isRoot:
		return c.inputs[c.Root]
	case c.Kind == collectives.Allreduce, c.Kind == collectives.Reduce && isRoot:
		return reduce(0, all)
	case c.Kind == collectives.Allgather, c.Kind == collectives.Gather && isRoot:
		return column(0, all)
	case c.Kind == collectives.ReduceScatter:
		return reduce(rank, all)
	case c.Kind == collectives.Scatter:
		return c.inputs[c.Root][rank : rank+1]
	case c.Kind == collectives.Alltoall:
		return column(rank, all)
	case c.Kind == collectives.Scan:
		return reduce(0, rank+1)
	case c.Kind == collectives.Exscan && rank > 0:
		return reduce(0, rank)
	}
	return nil
}

// layOut lays blocks out in any order, with gaps of any length between them.
func layOut(rng *rand.Rand, blocks [][]byte) (image []byte, table []collectives.Span) {
	table = make([]collectives.Span, len(blocks))
	grain := []int{1, 4, 16, 16}[rng.IntN(4)]
	for _, i := range rng.Perm(len(blocks)) {
		image = append(image, harness.Unwritten(-len(image)&(grain-1)+rng.IntN(3)*grain)...)
		table[i] = collectives.Span{Offset: uint64(len(image)), Bytes: uint64(len(blocks[i]))}
		image = append(image, blocks[i]...)
	}
	return image, table
}

// collective places the buffers of a random instance of a call, and returns its job.
func (b *fixture) collective(rng *rand.Rand, call collectives.Call, ranks, count int, inPlace bool) engine.Job {
	c := newPlanCase(rng, call, ranks, count, inPlace)
	job := engine.Job{Call: call, Buffers: make([][2]engine.Buffer, ranks), Factors: c.factors}
	for rank, inputs := range c.inputs {
		outputs := c.outputs(rank)
		var blanks [][]byte
		for _, block := range outputs {
			blanks = append(blanks, harness.Unwritten(len(block)))
		}
		var places [2]placed
		var tables [2][]collectives.Span
		put := func(side collectives.Side, blocks [][]byte) {
			var image []byte
			image, tables[side] = layOut(rng, blocks)
			places[side] = b.place(rank, 0, image)
		}
		const send, recv = collectives.Send, collectives.Recv
		switch {
		case !inPlace || inputs == nil || outputs == nil:
			put(send, inputs)
			put(recv, blanks)
		case len(outputs) > len(inputs): // the gathers
			blanks[rank] = inputs[0]
			put(recv, blanks)
			places[send], tables[send] = places[recv], tables[recv][rank:rank+1]
		default:
			put(send, inputs)
			first := 0
			// An even reduce_scatter may replace its first block, which another rank's result needs.
			if len(outputs) < len(inputs) && (c.uneven || c.Kind == collectives.Scatter || rng.IntN(2) == 0) {
				first = rank
			}
			places[recv], tables[recv] = places[send], tables[send][first:first+len(outputs)]
		}
		for i, block := range outputs {
			places[recv].expect(tables[recv][i].Offset, block)
		}
		for side, table := range tables {
			if slices.ContainsFunc(table, func(s collectives.Span) bool { return s.Bytes > 0 }) {
				job.Buffers[rank][side] = places[side].with(collectives.Listed(table))
			}
		}
	}
	return job
}

func randomReduction(rng *rand.Rand, kind collectives.Kind, ranks int) collectives.Call {
	types := collectives.Datatypes()
	call := collectives.Call{Kind: kind, Type: types[rng.IntN(len(types))], Root: rng.Int32N(int32(ranks))}
	call.Op = call.Type.Ops()[rng.IntN(len(call.Type.Ops()))]
	if call.Type.Takes(collectives.PremulSum) && rng.IntN(3) == 0 {
		call.Op = collectives.PremulSum
	}
	return call
}

// Every plan, in place and not, with blocks that are uneven, empty, misaligned and out of order.
func TestEveryPlan(t *testing.T) {
	forEachSetup(t, everySetup, func(b *fixture) {
		rng := rand.New(rand.NewPCG(harness.Seed(), 0))
		for kind := collectives.Bcast; kind <= collectives.ReduceScatterv; kind++ {
			for _, ranks := range []int{1, 2, 3, 5, 8} {
				for _, inPlace := range []bool{false, true} {
					call := randomReduction(rng, kind, ranks)
					count := 1 + rng.IntN(1<<(4+rng.IntN(10)))/int(call.Type.Size())
					b.check(fmt.Sprintf("%+v, %d ranks, %d elements, in place: %v", call, ranks, count, inPlace),
						b.collective(rng, call, ranks, count, inPlace))
				}
			}
		}
	})
}

// These plans are long enough to be shared out among GPUs, and the last for several rounds of the bounce.
func TestLongPlans(t *testing.T) {
	forEachSetup(t, everySetup, func(b *fixture) {
		rng := rand.New(rand.NewPCG(harness.Seed(), 0))
		for kind := collectives.Bcast; kind <= collectives.ReduceScatterv; kind++ {
			call := collectives.Call{Kind: kind, Type: collectives.Float64, Op: collectives.Sum, Root: 1}
			b.check(kind, b.collective(rng, call, 3, 50_001, rng.IntN(2) == 0))
		}
		call := collectives.Call{Kind: collectives.Alltoall, Type: collectives.Float64}
		b.check("a long exchange", b.collective(rng, call, 2, 300_001, true))
	})
}

func TestManyJobsShareOneWait(t *testing.T) {
	forEachSetup(t, everySetup, func(b *fixture) {
		rng := rand.New(rand.NewPCG(harness.Seed(), 0))
		var jobs []engine.Job
		for range 60 {
			ranks := 1 + rng.IntN(5)
			kind := collectives.Bcast + collectives.Kind(rng.Int32N(int32(collectives.ReduceScatterv-collectives.Bcast+1)))
			jobs = append(jobs, b.collective(rng, randomReduction(rng, kind, ranks), ranks, 1+rng.IntN(300), rng.IntN(2) == 0))
			jobs = append(jobs, b.randomMessage(rng))
		}
		b.check("a group", jobs...)
	})
}

// An output that is absent is not written, and the other half of its exchange still is.
func TestAbsentOutputs(t *testing.T) {
	forEachSetup(t, everySetup, func(b *fixture) {
		first, second, result := b.place(0, 0, []byte("abcd")), b.place(1, 0, []byte("ABCD")), b.place(1, 0, harness.Unwritten(4))
		result.expect(0, []byte("cdCD"))
		halves := collectives.Uniform(2, 2)
		b.check("alltoall", engine.Job{
			Call:    collectives.Call{Kind: collectives.Alltoall},
			Buffers: [][2]engine.Buffer{{first.with(halves)}, {second.with(halves), result.with(halves)}},
		})
	})
}

// A job that goes through the host waits for earlier kernels, and must not swallow their failure.
func TestWaitReportsAnEarlierJobsFault(t *testing.T) {
	forEachSetup(t, []setup{{name: "no_peers", devices: []int{0, 1, 2}}}, func(b *fixture) {
		message := func(from, to engine.Buffer) engine.Job {
			return engine.Job{Call: collectives.Call{Kind: collectives.Bcast}, Buffers: [][2]engine.Buffer{{from}, {{}, to}}}
		}
		buffer := func(rank int) engine.Buffer { return b.place(rank, 0, harness.Unwritten(8)).whole() }
		stray := buffer(2)
		stray.Addr = 8
		_, err := b.executor.Start(new(message(buffer(2), stray)))
		b.OK(err)
		_, _ = b.executor.Start(new(message(buffer(0), buffer(1))))
		require.ErrorContains(b, b.executor.Wait(), "CUDA_ERROR_ILLEGAL_ADDRESS")
	})
}
