package collectives

import (
	"fmt"
	"iter"
)

// Item is a block that one node has for another: a block of some ranks, or one block's partial over them.
type Item struct {
	From, To   []int // the ranks on the two nodes
	Send, Recv int   // the index of the block in their buffers
}

// Items yields what one node has for another, or for itself, in a gather, a scatter, an alltoall, an
// allgather or a reduce_scatter. An allgather's are the same for every node.
func (c Call) Items(nodes Nodes, from, to int) iter.Seq[Item] {
	sides := kinds[c.Kind].sides
	ranksOf := func(node int, side Side) []int {
		switch root := int(c.Root); {
		case sides[side].who != rootOnly:
			return nodes.Ranks[node]
		case nodes.Of[root] == node:
			return nodes.Ranks[node][nodes.Place[root]:][:1]
		}
		return nil
	}
	sources, destinations := ranksOf(from, Send), ranksOf(to, Recv)
	return func(yield func(Item) bool) {
		// A buffer with a block for each rank of the other side makes an item with each of those.
		perSource, perDestination := len(sources), len(destinations)
		if sides[Recv].wide {
			perSource = 1
		}
		if sides[Send].wide {
			perDestination = 1
		}
		for i := 0; i < len(sources); i += perSource {
			for j := 0; j < len(destinations); j += perDestination {
				item := Item{From: sources[i : i+perSource], To: destinations[j : j+perDestination]}
				if sides[Send].wide {
					item.Send = destinations[j]
				}
				if sides[Recv].wide {
					item.Recv = sources[i]
				}
				if !yield(item) {
					return
				}
			}
		}
	}
}

// SentLengths returns the lengths of a varying call's Items, as the node that sends them knows them.
// `blocks` gives those of its ranks.
func (c Call) SentLengths(nodes Nodes, from, to int, blocks func(rank int, side Side) Blocks) (lengths []uint64, err error) {
	for item := range c.Items(nodes, from, to) {
		first := Block{item.From[0], Send, item.Send}
		lengths = append(lengths, blocks(first.Rank, Send).At(item.Send).Bytes)
		if err := c.agreeOnLength(first, lengths[len(lengths)-1], item.From[1:], Send, item.Send, blocks); err != nil {
			return nil, err
		}
	}
	return lengths, nil
}

// AgreeOnSentLengths returns an error unless the receiving node's ranks expect those lengths.
func (c Call) AgreeOnSentLengths(nodes Nodes, from, to int, lengths []uint64, blocks func(rank int, side Side) Blocks) error {
	for item := range c.Items(nodes, from, to) {
		if len(lengths) == 0 {
			return fmt.Errorf("the node of rank %d has told too few counts", item.From[0])
		}
		if err := c.agreeOnLength(Block{item.From[0], Send, item.Send}, lengths[0], item.To, Recv, item.Recv, blocks); err != nil {
			return err
		}
		lengths = lengths[1:]
	}
	return nil
}

func (c Call) agreeOnLength(first Block, bytes uint64, ranks []int, side Side, index int, blocks func(rank int, side Side) Blocks) error {
	for _, rank := range ranks {
		if own := blocks(rank, side); own.Count > 0 && own.At(index).Bytes != bytes {
			return c.differentLengths(first, bytes, Block{rank, side, index}, own.At(index).Bytes)
		}
	}
	return nil
}

// itemBytes returns an item's length in this chunk. If the call varies, one of its ends must be here.
func (b *builder) itemBytes(item Item) uint64 {
	switch {
	case !b.Kind.Varies():
		return b.chunk.Bytes
	case b.nodes.Of[item.From[0]] == b.me:
		return b.chunk.Length(Block{b.nodes.Place[item.From[0]], Send, item.Send})
	}
	return b.chunk.Length(Block{b.nodes.Place[item.To[0]], Recv, item.Recv})
}

// pairBytes returns the length of all that one node has for another.
func (b *builder) pairBytes(from, to int) (bytes uint64) {
	if b.Kind == Alltoall {
		return uint64(len(b.nodes.Ranks[from])*len(b.nodes.Ranks[to])) * b.chunk.Bytes
	}
	for item := range b.Items(b.nodes, from, to) {
		bytes += b.itemBytes(item)
	}
	return bytes
}

// meanPairBytes returns what a pair of nodes that exchange anything have in the whole operation, on average.
func (b *builder) meanPairBytes() uint64 {
	each := uint64(len(b.nodes.Of) / b.nodes.Count())
	if b.Kind == Alltoall {
		each *= each
	}
	return each * b.BlockBytes()
}

func (b *builder) loadItems(to int, into Span) {
	for item := range b.Items(b.nodes, b.me, to) {
		if cell := into.cut(b.itemBytes(item)); cell.Bytes > 0 {
			b.built.Load = b.add(b.built.Load, Moves, 0, Step{Copy, b.blocks(item.From, Send, item.Send), b.cells(cell)})
		}
	}
}

func (b *builder) unloadItems(in []Span) {
	for from, rest := range in {
		for item := range b.Items(b.nodes, from, b.me) {
			b.unload(rest.cut(b.itemBytes(item)), b.blocks(item.To, Recv, item.Recv))
		}
	}
}

// deliverItems is for gathers, scatters and alltoalls. Each block crosses the network once, unless it is small.
func (b *builder) deliverItems() {
	out, _ := b.allocEach(func(to int) uint64 { return b.pairBytes(b.me, to) })
	for to, span := range out {
		b.loadItems(to, span)
	}
	b.unloadItems(b.exchange(out, b.pairBytes, b.relays(b.meanPairBytes()), nil))
}

// Each block reaches each node once.
func (b *builder) allgather() {
	spans, _ := b.allocEach(func(from int) uint64 { return b.pairBytes(from, b.me) })
	b.loadItems(b.me, spans[b.me])
	b.share(spans, b.relays(b.meanPairBytes()), nobodysNode)
	b.unloadItems(spans)
}

// wholeBytes is the most that a node sends or receives to save an exchange.
const wholeBytes = 64 << 10

// A short block goes down a tree. Of a long one, the root's node gives each other a slice, which that gives
// to the rest: so no node sends or receives more than the block.
func (b *builder) bcast() {
	root := int(b.Root)
	home, source := b.nodes.Of[root], Span{}
	if b.me == home {
		if source = b.alloc(b.chunk.Bytes); source.Bytes > 0 {
			b.built.Load = b.add(nil, Moves, 0, Step{Copy, b.blocks([]int{root}, Send, 0), b.cells(source)})
		}
	}
	result := source
	if b.BlockBytes() <= wholeBytes {
		spans := make([]Span, b.nodes.Count())
		if b.me != home {
			result = b.alloc(b.chunk.Bytes)
		}
		spans[home] = result
		b.share(spans, b.nodes.Count() > 3, home)
	} else {
		slice := b.slicer(home, b.Type.Size())
		spans, all := b.allocEach(slice)
		out, into := make([]Span, len(spans)), make([]Span, len(spans))
		if into[home] = spans[b.me]; b.me == home {
			out = slicesOf(source, len(spans), slice)
		} else {
			result = all
		}
		relayed := b.relays(b.BlockBytes() / uint64(len(spans)))
		b.exchange(out, func(from, to int) uint64 { return when(from == home, slice(to)) }, relayed, into)
		b.share(spans, relayed, home)
	}
	others := make([]int, 0, len(b.own))
	for _, rank := range b.own {
		if rank != root {
			others = append(others, rank)
		}
	}
	b.unload(result, b.blocks(others, Recv, 0))
}

// slicer divides the chunk's elements evenly among the nodes but one, and gives a slice's bytes.
func (b *builder) slicer(exempt int, elementBytes uint64) func(node int) uint64 {
	elements, owners := b.chunk.Bytes/b.Type.Size(), uint64(b.nodes.Count())-when(exempt != nobodysNode, 1)
	return func(node int) uint64 {
		owner := uint64(node) - when(exempt != nobodysNode && node > exempt, 1)
		return when(node != exempt, (elements*(owner+1)/owners-elements*owner/owners)*elementBytes)
	}
}

func slicesOf(all Span, nodes int, bytes func(node int) uint64) []Span {
	spans := make([]Span, nodes)
	for node := range spans {
		spans[node] = all.cut(bytes(node))
	}
	return spans
}

func when(condition bool, value uint64) uint64 {
	if condition {
		return value
	}
	return 0
}
