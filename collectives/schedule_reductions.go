package collectives

// partialBytes returns the length of the partials of so many bytes of elements.
func (b *builder) partialBytes(bytes uint64) uint64 { return bytes / b.Type.Size() * b.PartialSize() }

// begin combines one block of some of this node's ranks.
func (b *builder) begin(ranks []int, index int, into Span) {
	if into.Bytes == 0 {
		return
	}
	step := Step{Combine, b.blocks(ranks, Send, index), b.cells(into)}
	// One rank's element can serve as its partial, which is combined later.
	if len(ranks) == 1 && b.PartialSize() == b.Type.Size() && b.Op != PremulSum && b.halvings() == 0 {
		b.built.Load = b.add(b.built.Load, Moves, 0, Step{Copy, step.From, step.To})
		return
	}
	// The steps of a stage start with the same rank, since factors go by position.
	if n := len(b.built.Load); n > 0 && b.built.Load[n-1].Steps[0].From[0].Rank != step.From[0].Rank {
		b.built.Load = append(b.built.Load, Stage{Form: Begins, Halvings: b.halvings()})
	}
	b.built.Load = b.add(b.built.Load, Begins, 0, step)
}

// finish makes elements of the partials of so many ranks.
func (b *builder) finish(partials []Span, ranks int, into Span) Span {
	if into.Bytes > 0 {
		b.stages = b.add(b.stages, Finishes, ranks, Step{Combine, b.cells(partials...), b.cells(into)})
	}
	return into
}

// whole reports whether so many partials of a whole block are few enough for one node to get them all.
func (b *builder) whole(partials int) bool {
	return uint64(partials)*b.partialBytes(b.BlockBytes()) <= wholeBytes
}

// Small: every node gets every node's partial, in one exchange. Large: each node finishes a slice, and
// shares it, so that it sends and receives 2*(nodes-1)/nodes of a block.
func (b *builder) allreduce() {
	n, size, outputs := b.nodes.Count(), len(b.nodes.Of), b.blocks(b.own, Recv, 0)
	// Two nodes move no more in one exchange, if partials are elements, and can finish as they unload.
	pair := n == 2 && b.PartialSize() == b.Type.Size() && b.Op != Avg
	if !pair && !b.whole(n-1) {
		partials, relayed := b.scatterPartials(nobodysNode)
		slices, result := b.allocEach(b.slicer(nobodysNode, b.Type.Size()))
		b.finish(partials, size, slices[b.me])
		b.share(slices, relayed, nobodysNode)
		b.unload(result, outputs)
		return
	}
	partials, _ := b.allocEach(func(int) uint64 { return b.partialBytes(b.chunk.Bytes) })
	b.begin(b.own, 0, partials[b.me])
	if b.share(partials, b.relays(0), nobodysNode); pair && b.chunk.Bytes > 0 {
		b.built.Unload = b.add(nil, Finishes, size, Step{Combine, b.cells(partials...), outputs})
	} else {
		b.unload(b.finish(partials, size, b.alloc(b.chunk.Bytes)), outputs)
	}
}

// scatterPartials gives each node but one its slice of every node's partial.
func (b *builder) scatterPartials(exempt int) (partials []Span, relayed bool) {
	slice := b.slicer(exempt, b.PartialSize())
	out, all := b.allocEach(slice)
	b.begin(b.own, 0, all)
	relayed = b.relays(b.BlockBytes() / uint64(len(out)))
	return b.exchange(out, func(_, to int) uint64 { return slice(to) }, relayed, nil), relayed
}

// Small: the root's node gets every partial. Large: each other node finishes a slice for it, so that no node
// sends or receives more than a block.
func (b *builder) reduce() {
	n, size, root := b.nodes.Count(), len(b.nodes.Of), int(b.Root)
	home, out := b.nodes.Of[root], make([]Span, b.nodes.Count())
	var result Span
	if n == 2 || b.whole(n-1) {
		out[home] = b.alloc(b.partialBytes(b.chunk.Bytes))
		b.begin(b.own, 0, out[home])
		partials := b.exchange(out, func(_, to int) uint64 { return when(to == home, out[home].Bytes) }, b.relays(0), nil)
		result = b.finish(partials, size, b.alloc(when(b.me == home, b.chunk.Bytes)))
	} else {
		partials, relayed := b.scatterPartials(home)
		slice := b.slicer(home, b.Type.Size())
		out[home] = b.finish(partials, size, b.alloc(slice(b.me)))
		bytes := func(from, to int) uint64 { return when(to == home, slice(from)) }
		var slices []Span
		slices, result = b.allocEach(func(from int) uint64 { return bytes(from, b.me) })
		b.exchange(out, bytes, relayed, slices)
	}
	if b.me == home {
		b.unload(result, b.blocks([]int{root}, Recv, 0))
	}
}

// Each node gets every node's partials of its own ranks' blocks.
func (b *builder) reduceScatter() {
	bytes := func(from, to int) uint64 { return b.partialBytes(b.pairBytes(from, to)) }
	out, _ := b.allocEach(func(to int) uint64 { return bytes(b.me, to) })
	for to, rest := range out {
		for item := range b.Items(b.nodes, b.me, to) {
			b.begin(item.From, item.Send, rest.cut(b.partialBytes(b.itemBytes(item))))
		}
	}
	partials := b.exchange(out, bytes, b.relays(b.meanPairBytes()), nil)
	results := b.finish(partials, len(b.nodes.Of), b.alloc(b.pairBytes(b.me, b.me)))
	for item := range b.Items(b.nodes, b.me, b.me) {
		b.unload(results.cut(b.itemBytes(item)), b.blocks(item.To, Recv, 0))
	}
}

// scan gives rank r the first r+own inputs: those of the runs before its own, and then of its run. Small:
// every node gets the total of every run. Large: each run passes one partial to the next.
func (b *builder) scan(own int) {
	runs, bytes := b.nodes.Runs(), b.partialBytes(b.chunk.Bytes)
	counts := make([]uint64, b.nodes.Count())
	for _, run := range runs {
		counts[b.nodes.Of[run[0]]]++
	}
	whole := b.whole(len(runs) - 1)
	shares, _ := b.allocEach(func(node int) uint64 { return when(whole || node == b.me, counts[node]*bytes) })
	totals, rest := make([]Span, len(runs)), append([]Span{}, shares...)
	for i, run := range runs {
		if node := b.nodes.Of[run[0]]; whole || node == b.me {
			totals[i] = rest[node].cut(bytes)
		}
	}
	if whole {
		b.share(shares, b.relays(0), nobodysNode)
	} else {
		b.rollCall()
	}

	var passed Span // what goes to the next run
	for i, run := range runs {
		mine, before := b.nodes.Of[run[0]] == b.me, totals[:i:i]
		if !whole && i > 0 {
			var r Round
			if previous := b.nodes.Of[runs[i-1][0]]; previous == b.me {
				b.transfer(&r.Sends, b.nodes.Of[run[0]], passed)
			} else if mine {
				before = []Span{b.alloc(bytes)}
				b.transfer(&r.Receives, previous, before[0])
			}
			b.endRound(r)
		}
		if !mine {
			continue
		}
		if passed = totals[i]; !whole && i > 0 && i+1 < len(runs) && bytes > 0 {
			passed = b.alloc(bytes)
			b.stages = b.add(b.stages, Extends, 0, Step{Combine, b.cells(before[0], totals[i]), b.cells(passed)})
		}
		b.scanRun(run, own, before, totals[i])
	}
}

// scanRun computes a run's total, and its ranks' outputs from the partials that come before it.
func (b *builder) scanRun(run []int, own int, before []Span, total Span) {
	b.begin(run, 0, total)
	for i, rank := range run {
		partials := before
		switch taken := i + own; {
		case taken == len(run):
			partials = append(partials, total)
		case taken > 0:
			partials = append(partials, b.alloc(total.Bytes))
			b.begin(run[:taken], 0, partials[len(partials)-1])
		case rank == 0:
			continue
		}
		b.unload(b.finish(partials, rank+own, b.alloc(b.chunk.Bytes)), b.blocks(run[i:i+1], Recv, 0))
	}
}
