package engine

import (
	"bytes"
	"fmt"
	"math/bits"
	"math/rand/v2"
	"os"
	"runtime"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	c "github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/collectives/schedule"
	"github.com/commsvc/commsvc/internal/reference"
	"github.com/commsvc/commsvc/shm"
)

// simulation runs every node's schedule for one chunk, with the real executor and a network of slices.
type simulation struct {
	*testing.T
	call     c.Call
	nodes    c.Nodes
	chunk    schedule.Chunk
	executor Executor
	// These are of the busiest node.
	sent, received uint64
	links          int
	// rounds is the longest chain of transfers.
	rounds int
}

type simulatedNode struct {
	*schedule.Schedule
	workspace []byte
	round     int
	begun     bool
	depth     int
	heard     []uint64 // a bit for each node
}

type simulatedMessage struct {
	data  []byte
	depth int
	heard []uint64
}

type messageKey struct{ from, to, label int }

func (s *simulation) stages(n *simulatedNode, stages []schedule.Stage, ranks [][2]Buffer) {
	workspace := [2]Buffer{{Addr: shm.AddressOf(n.workspace), Blocks: c.Listed(n.Cells)}}
	for i := range stages {
		_, err := s.executor.Run(&Job{Call: s.call, Buffers: append(ranks, workspace), Stage: &stages[i]})
		if err != nil {
			s.Fatal(err)
		}
	}
}

func (s *simulation) buffers(node int, side c.Side, data func(rank int) []byte) [][2]Buffer {
	buffers := make([][2]Buffer, len(s.nodes.Ranks[node]))
	for i, rank := range s.nodes.Ranks[node] {
		if blocks := int(s.call.Blocks(side, rank, len(s.nodes.Of))); blocks > 0 && s.chunk.Bytes > 0 {
			buffers[i][side] = Buffer{Addr: shm.AddressOf(data(rank)), Blocks: c.Uniform(blocks, s.chunk.Bytes)}
		}
	}
	return buffers
}

// measure builds a node's schedule, and counts its traffic without running it.
func (s *simulation) measure(node int) *schedule.Schedule {
	own := schedule.New(s.call, s.nodes, node, s.chunk)
	var sent, received uint64
	peers := map[int]bool{}
	for _, r := range own.Rounds {
		for _, t := range r.Sends {
			sent, peers[t.Node] = sent+t.Bytes, true
		}
		for _, t := range r.Receives {
			received, peers[t.Node] = received+t.Bytes, true
		}
	}
	s.sent, s.received, s.links = max(s.sent, sent), max(s.received, received), max(s.links, len(peers))
	return own
}

func (s *simulation) run(input func(rank int) []byte, check func(rank int, output []byte)) {
	count := s.nodes.Count()
	nodes := make([]simulatedNode, count)
	for i := range nodes {
		n := &nodes[i]
		n.Schedule, n.heard = s.measure(i), make([]uint64, (count+63)/64)
		n.workspace, n.heard[i/64] = bytes.Repeat([]byte{0xee}, int(n.Bytes)+1), 1<<(i%64)
		inputs := map[int][]byte{}
		s.stages(n, n.Load, s.buffers(i, c.Send, func(rank int) []byte { inputs[rank] = input(rank); return inputs[rank] }))
		runtime.KeepAlive(inputs)
		// Many nodes' steps would not fit the memory, so they are made again.
		n.Load, n.Unload = nil, nil
	}
	network := map[messageKey]simulatedMessage{}
	for progress := true; progress; {
		progress = false
		for i := range nodes {
			for s.advance(&nodes[i], i, network) {
				progress = true
			}
		}
	}
	require.Empty(s, network, "every transfer has two ends")
	for i := range nodes {
		n := &nodes[i]
		require.Len(s, n.Rounds, n.round, "node %d gets through its rounds", i)
		heard := 0
		for _, word := range n.heard {
			heard += bits.OnesCount64(word)
		}
		require.True(s, !s.chunk.First || heard == count, "node %d hears of every other", i)
		s.rounds = max(s.rounds, n.depth)
		outputs := map[int][]byte{}
		s.stages(n, schedule.New(s.call, s.nodes, i, s.chunk).Unload, s.buffers(i, c.Recv, func(rank int) []byte {
			outputs[rank] = make([]byte, s.call.Blocks(c.Recv, rank, len(s.nodes.Of))*s.chunk.Bytes)
			return outputs[rank]
		}))
		for _, rank := range s.nodes.Ranks[i] {
			check(rank, outputs[rank])
		}
		*n = simulatedNode{}
	}
}

func (s *simulation) advance(n *simulatedNode, me int, network map[messageKey]simulatedMessage) bool {
	if n.round == len(n.Rounds) {
		return false
	}
	r := n.Rounds[n.round]
	if !n.begun {
		s.stages(n, r.Stages, make([][2]Buffer, len(s.nodes.Ranks[me])))
		heard := append([]uint64{}, n.heard...)
		for _, t := range r.Sends {
			// Not a copy, so that a schedule which writes it again goes wrong.
			network[messageKey{me, t.Node, int(r.Label)}] = simulatedMessage{n.workspace[t.Offset:t.End()], n.depth + 1, heard}
		}
		n.begun = true
		return true
	}
	for _, t := range r.Receives {
		if _, there := network[messageKey{t.Node, me, int(r.Label)}]; !there {
			return false
		}
	}
	for _, t := range r.Receives {
		name := messageKey{t.Node, me, int(r.Label)}
		p := network[name]
		if delete(network, name); len(p.data) != int(t.Bytes) {
			s.Fatalf("%+v has %d bytes, not %d", name, len(p.data), t.Bytes)
		}
		copy(n.workspace[t.Offset:], p.data)
		n.depth = max(n.depth, p.depth)
		for i, word := range p.heard {
			n.heard[i] |= word
		}
	}
	n.round, n.begun = n.round+1, false
	return true
}

// A chunk's result depends neither on the length of the whole, which picks the algorithm, nor on its place.
func TestSchedulesGiveTheReferencesBits(t *testing.T) {
	rng := rand.New(rand.NewPCG(1, 2))
	for trial := range 660 {
		homes := make([]int, 2+rng.IntN(14)+trial%7/6*16)
		for nodes, rank := 2+rng.IntN(12), 1; rank < len(homes); rank++ {
			if homes[rank] = homes[rank-1] + rng.IntN(2); trial%2 == 0 {
				homes[rank] = rng.IntN(nodes)
			}
		}
		homes[len(homes)-1] += 1 + homes[0]
		kinds, types := c.Kinds(), c.Datatypes()
		short := c.Call{Kind: kinds[trial%len(kinds)], Type: types[rng.IntN(len(types))], Root: rng.Int32N(int32(len(homes)))}
		short.Op, short.Count = short.Type.Ops()[rng.IntN(len(short.Type.Ops()))], rng.Uint64N(40)
		inputs := make([][]byte, len(homes))
		for rank := range inputs {
			inputs[rank], _ = reference.Example(short, rank, len(homes), 1)
		}
		for _, count := range []uint64{short.Count, 1500, 10000, 1 << 30} {
			s := simulation{T: t, call: short, nodes: c.NodesOf(homes), chunk: schedule.Chunk{First: rng.IntN(2) == 0, Bytes: short.BlockBytes()}}
			s.call.Count = count
			s.run(func(rank int) []byte { return inputs[rank] }, func(rank int, output []byte) {
				if short.BlockBytes() > 0 && !bytes.Equal(reference.Output(short, inputs, rank, homes...), output) {
					t.Fatalf("rank %d of %v in %+v", rank, homes, s.call)
				}
			})
		}
	}
}

func TestAveragesAcrossNodesDoNotOverflow(t *testing.T) {
	homes := []int{0, 0, 0, 1, 2, 2, 0, 1}
	// In each, every element is a power of two in the type's highest binade.
	for datatype, element := range map[c.Datatype][]byte{
		c.BFloat16: {0, 0x7f}, c.Float32: {0, 0, 0, 0xff}, c.Complex64: {0, 0, 0, 0x7f, 0, 0, 0, 0xff}, c.Float64: {6: 0xe0, 0x7f},
	} {
		for _, kind := range []c.Kind{c.Allreduce, c.Reduce, c.ReduceScatter, c.Scan} {
			for _, count := range []uint64{16, 1 << 30} {
				call, block := c.Call{Kind: kind, Type: datatype, Op: c.Avg, Count: count}, bytes.Repeat(element, 16)
				s := simulation{T: t, call: call, nodes: c.NodesOf(homes), chunk: schedule.Chunk{Bytes: uint64(len(block))}}
				s.run(func(int) []byte { return bytes.Repeat(block, len(homes)) }, func(rank int, output []byte) {
					if kind != c.Reduce || rank == 0 {
						assert.Equal(t, block, output, "rank %d in %+v", rank, call)
					}
				})
			}
		}
	}
}

// simulatedNodes have 8 ranks each. Only an all-reduce gets as many as it asks for, unless
// COMMSVC_TEST_SIMULATION is set: all collectives on 1,024 nodes take minutes.
func simulatedNodes(kind c.Kind, count int) c.Nodes {
	const each = 8
	if os.Getenv("COMMSVC_TEST_SIMULATION") == "" && (kind != c.Allreduce || testing.Short()) {
		count = max(count/16, 6)
	}
	homes := make([]int, count*each)
	for rank := range homes {
		homes[rank] = rank / each
	}
	return c.NodesOf(homes)
}

// runExactly gives each element a small whole number, so that the result is the same in any order.
func (s *simulation) runExactly() {
	size, elements, root := len(s.nodes.Of), int(s.chunk.Bytes/4), int(s.call.Root)
	rankPart, placePart := func(rank int) int { return rank % 251 }, func(block, i int) int { return (block*3 + i) % 509 }
	sums := make([]int, size+1)
	for rank := range size {
		sums[rank+1] = sums[rank] + rankPart(rank)
	}
	s.run(func(rank int) []byte {
		data := make([]byte, s.call.Blocks(c.Send, rank, size)*s.chunk.Bytes)
		for i, values := 0, shm.Elements[float32](data); i < len(values); i++ {
			values[i] = float32(rankPart(rank) + placePart(i/elements, i%elements))
		}
		return data
	}, func(rank int, output []byte) {
		require.Len(s, output, int(s.call.Blocks(c.Recv, rank, size)*s.chunk.Bytes))
		first, last, from := 0, size, 0 // the ranks that are summed, and their block
		for at, got := range shm.Elements[float32](output) {
			switch block := at / elements; s.call.Kind {
			case c.Bcast:
				first, last = root, root+1
			case c.Scatter:
				first, last, from = root, root+1, rank
			case c.Gather, c.Allgather:
				first, last = block, block+1
			case c.Alltoall:
				first, last, from = block, block+1, rank
			case c.ReduceScatter:
				from = rank
			case c.Scan:
				last = rank + 1
			case c.Exscan:
				last = rank
			}
			if want := sums[last] - sums[first] + (last-first)*placePart(from, at%elements); got != float32(want) {
				s.Fatalf("element %d of rank %d is %v, not %d", at, rank, got, want)
			}
		}
	})
}

func float32Call(kind c.Kind, count uint64) c.Call {
	return c.Call{Kind: kind, Type: c.Float32, Op: c.Sum, Root: 13, Count: count}
}

func TestSmallCollectivesTakeLogarithmicRoundsAndLinks(t *testing.T) {
	for _, kind := range c.Kinds() {
		for _, count := range []int{100, 1024} {
			s := simulation{T: t, call: float32Call(kind, 1), nodes: simulatedNodes(kind, count)}
			s.chunk = schedule.Chunk{First: true, Bytes: s.call.BlockBytes()}
			s.runExactly()
			log := bits.Len(uint(s.nodes.Count() - 1))
			t.Logf("%v on %d nodes: %d rounds, %d links", kind, s.nodes.Count(), s.rounds, s.links)
			if kind == c.Scan || kind == c.Exscan {
				s.rounds /= 2 // it has two exchanges
			}
			assert.LessOrEqual(t, s.rounds, log, kind)
			assert.LessOrEqual(t, s.links, len(s.nodes.Neighbours(0)), kind)
			assert.LessOrEqual(t, s.links, 2*log, kind)
		}
	}
}

func TestLargeCollectivesMoveTheFewestBytes(t *testing.T) {
	for _, kind := range c.Kinds()[1:] {
		for _, count := range []int{48, 1024} {
			t.Run(fmt.Sprint(kind, "_", count), func(t *testing.T) {
				s := simulation{T: t, call: float32Call(kind, 1<<30), nodes: simulatedNodes(kind, count)}
				size, nodes := float64(len(s.nodes.Of)), float64(s.nodes.Count())
				s.chunk = schedule.Chunk{First: true, Bytes: c.Cut(s.call.BlockBytes(), s.call.Widest(int(size))).Among(int(nodes)).Span(0).Bytes}
				for node := range int(nodes) {
					s.measure(node)
				}
				// What some node must send or receive, in blocks.
				own := size / nodes
				least := map[c.Kind]float64{
					c.Bcast: 1, c.Reduce: 1, c.Scan: 1, c.Exscan: 1, c.Allreduce: 2 * (nodes - 1) / nodes, c.Alltoall: own * (size - own),
					c.Gather: size - own, c.Scatter: size - own, c.Allgather: size - own, c.ReduceScatter: size - own,
				}[kind]
				ratio := float64(max(s.sent, s.received)) / float64(s.chunk.Bytes) / least
				t.Logf("%v nodes: %.4f times the lower bound", nodes, ratio)
				assert.InDelta(t, 1, ratio, 0.05)

				// The same algorithm, on a last chunk with an element or two for each node.
				if s.chunk = (schedule.Chunk{Bytes: 4}); s.call.Widest(2) == 1 {
					s.chunk.Bytes *= uint64(nodes) * 3 / 2
				}
				s.runExactly()
			})
		}
	}
}
