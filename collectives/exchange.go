package collectives

// Nodes exchange data in one of two ways. Directly, each sends to all at once: one round, and every byte
// crosses one link. Relayed, as Bruck et al. describe, each sends in round k to the node 2^k before it:
// log2(nodes) rounds and links, and a byte crosses up to as many.

// directBytes is about what a link moves in the time that one more message costs.
const directBytes = 8 << 10

// relays reports whether to relay, if the whole operation has so many bytes for each pair of nodes.
func (b *builder) relays(pairBytes uint64) bool {
	return b.nodes.Count() > 3 && pairBytes < directBytes && !b.Kind.Varies()
}

// away returns the node at a distance from this one, which may be negative.
func (b *builder) away(distance int) int {
	n := b.nodes.Count()
	return ((b.me+distance)%n + n) % n
}

// transfer adds one that has bytes, or by which nodes hear from each other.
func (b *builder) transfer(to *[]Transfer, node int, s Span) {
	if s.Bytes > 0 || b.unheard {
		*to = append(*to, Transfer{node, s})
	}
}

// rollCall lets every node hear of every other, unless that has happened.
func (b *builder) rollCall() {
	if b.unheard {
		b.share(make([]Span, b.nodes.Count()), b.relays(0), nobodysNode)
	}
}

// direct is one round in which each node has a span for each other, and a place for that of each.
func (b *builder) direct(dense bool, out, in func(node int) Span) {
	// Few nodes can all hear from each other in this round. So can many, if they are all to talk anyway.
	if b.unheard && !dense && b.nodes.Count() > 3 {
		b.relayShares(make([]Span, b.nodes.Count()))
	}
	var r Round
	// Each node starts with another, so that none gets all the first messages.
	for distance := 1; distance < b.nodes.Count(); distance++ {
		b.transfer(&r.Sends, b.away(-distance), out(b.away(-distance)))
		b.transfer(&r.Receives, b.away(distance), in(b.away(distance)))
	}
	b.endRound(r)
	b.unheard = false
}

// nobodysNode is for a share that no node can do without.
const nobodysNode = -1

// share gives every node the span of every node, in the same place. The `exempt` one may go without.
func (b *builder) share(spans []Span, relayed bool, exempt int) {
	if relayed {
		b.relayShares(spans)
		return
	}
	unless := func(node int, s Span) Span {
		if node == exempt {
			return Span{}
		}
		return s
	}
	b.direct(b.dense(), func(to int) Span { return unless(to, spans[b.me]) }, func(from int) Span { return unless(b.me, spans[from]) })
}

// dense reports whether the call has data for every pair of nodes.
func (b *builder) dense() bool { return !b.Kind.Rooted() && !b.Kind.Varies() && !b.Kind.Bare() }

// Before round k, a node has the spans of the 2^k nodes from itself on.
func (b *builder) relayShares(spans []Span) {
	for n, reach := b.nodes.Count(), 1; reach < n; reach *= 2 {
		var out, in []Span
		for i := range min(reach, n-reach) {
			out, in = joined(out, spans[b.away(i)]), joined(in, spans[b.away(reach+i)])
		}
		var r Round
		b.transfer(&r.Sends, b.away(-reach), b.pack(out))
		landing := b.oneSpanFor(in)
		b.transfer(&r.Receives, b.away(reach), landing)
		b.endRound(r)
		if len(in) > 1 {
			// A stage of its own, since the next round's packing reads it.
			unpack := Stage{Form: Moves}
			for _, s := range in {
				unpack.Steps = append(unpack.Steps, Step{Copy, b.cells(landing.cut(s.Bytes)), b.cells(s)})
			}
			b.stages = append(b.stages, unpack)
		}
	}
	b.unheard = false
}

// exchange gives each node what `out` has for it. It returns by node what has come, and this node's own.
// Unless it is relayed, `bytes` is only asked about this node's pairs. `into`, if set, says where that goes.
func (b *builder) exchange(out []Span, bytes func(from, to int) uint64, relayed bool, into []Span) []Span {
	in := make([]Span, b.nodes.Count())
	if relayed {
		b.relayExchange(out, in, bytes)
		return b.placed(in, into)
	}
	for from := range in {
		switch {
		case from == b.me:
			in[from] = out[from]
		case into != nil:
			in[from] = into[from]
		default:
			in[from] = b.alloc(bytes(from, b.me))
		}
	}
	b.direct(b.dense(), func(to int) Span { return out[to] }, func(from int) Span { return in[from] })
	return b.placed(in, into)
}

// placed copies spans to where they belong, unless that is nil.
func (b *builder) placed(spans, into []Span) []Span {
	if into == nil {
		return spans
	}
	moves := Stage{Form: Moves}
	for i, s := range spans {
		if s.Bytes > 0 && s != into[i] {
			moves.Steps = append(moves.Steps, Step{Copy, b.cells(s), b.cells(into[i])})
		}
	}
	if len(moves.Steps) > 0 {
		b.stages = append(b.stages, moves)
	}
	return into
}

// What has to go a distance d moves in round k if d has bit k. So a node holds one thing for each distance.
func (b *builder) relayExchange(out, in []Span, bytes func(from, to int) uint64) {
	n := b.nodes.Count()
	held := make([]Span, n)
	for d := range held {
		held[d] = out[b.away(-d)]
	}
	for bit := 1; bit < n; bit *= 2 {
		var leaving []Span
		for d := bit; d < n; d = (d + 1) | bit {
			leaving = joined(leaving, held[d])
		}
		var r Round
		b.transfer(&r.Sends, b.away(-bit), b.pack(leaving))
		landing := b.alloc(0)
		for d := bit; d < n; d = (d + 1) | bit {
			gone := d % (2 * bit)
			held[d] = Span{landing.End(), bytes(b.away(gone), b.away(gone-d))}
			landing.Bytes += held[d].Bytes
		}
		b.built.Bytes = landing.End()
		b.transfer(&r.Receives, b.away(bit), landing)
		b.endRound(r)
	}
	for d, s := range held {
		in[b.away(d)] = s
	}
	b.unheard = false
}

// joined appends a span, as a part of the last if it follows that.
func joined(spans []Span, s Span) []Span {
	switch last := len(spans) - 1; {
	case s.Bytes == 0:
	case last >= 0 && spans[last].End() == s.Offset:
		spans[last].Bytes += s.Bytes
	default:
		spans = append(spans, s)
	}
	return spans
}

// oneSpanFor returns the only one of the spans, or else new space for them all.
func (b *builder) oneSpanFor(spans []Span) Span {
	if len(spans) == 1 {
		return spans[0]
	}
	var bytes uint64
	for _, s := range spans {
		bytes += s.Bytes
	}
	return b.alloc(bytes)
}

// pack returns a span that has the bytes of several by the time of the next round's sends.
func (b *builder) pack(spans []Span) Span {
	packed := b.oneSpanFor(spans)
	if len(spans) > 1 {
		into, rest := make([]Span, len(spans)), packed
		for i, s := range spans {
			into[i] = rest.cut(s.Bytes)
		}
		b.placed(spans, into)
	}
	return packed
}
