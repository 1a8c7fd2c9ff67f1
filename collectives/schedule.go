package collectives

import (
	"math/bits"
	"slices"
)

// Form says what the steps of a Stage read and write. A partial is an element as it is accumulated:
// nodes exchange those, so that a result is rounded, or divided by the number of ranks, only once.
type Form uint8

// The forms.
const (
	Moves    Form = iota // copies
	Begins               // combines elements into partials
	Extends              // combines partials into partials
	Finishes             // combines partials into elements
)

// Stage is steps of one Form, of which none reads what another writes.
type Stage struct {
	Form  Form
	Ranks int // how many ranks' inputs a result that it Finishes stands for
	// Halvings says that partials are scaled by 2^-Halvings, so that the sum of an average cannot overflow.
	Halvings int
	Steps    []Step
}

// Transfer is bytes of the workspace that go to another node, or come from it.
type Transfer struct {
	Node int
	Span
}

// Round runs its stages, sends, and is over when all that it receives has come.
type Round struct {
	// Label is the same in the rounds at the two ends of a Transfer.
	Label           uint32
	Stages          []Stage
	Sends, Receives []Transfer
}

// Schedule is one node's plan for one chunk of a collective that spans nodes. It loads the inputs of the
// node's ranks into a workspace, goes through its rounds, and unloads the outputs.
//
// In its steps, a block's Rank is a place among the node's ranks. The one after the last is the workspace,
// whose blocks are the Cells. No byte of that is written twice, so data may arrive ahead of its round.
type Schedule struct {
	Bytes        uint64 // of the workspace
	Cells        []Span
	Load, Unload []Stage
	Rounds       []Round
}

// CellsOf returns those that a rank could load or unload by itself, for a buffer of one block: the cell to which
// its input is copied; or that from which its output is copied, or the two of which that is the plain reduction.
func (s *Schedule) CellsOf(place int, side Side) []Block {
	stages, own := s.Load, Block{place, side, 0}
	if side == Recv {
		stages = s.Unload
	}
	for _, stage := range stages {
		for _, step := range stage.Steps {
			switch {
			case side == Send && step.Action == Copy && step.From[0] == own:
				return step.To
			case side == Recv && slices.Contains(step.To, own):
				return step.From
			}
		}
	}
	return nil
}

// Chunk is what a Schedule depends on, besides the call and the nodes.
type Chunk struct {
	// First says that it is chunk 0. That cannot end on any node before every node has begun it, and every
	// node's first transfers lead to each of the others, so that calls which differ are found out.
	First bool
	// Bytes is the length of each block in this chunk, unless the call varies.
	Bytes uint64
	// Length gives, if the call varies, that of a block of one of the node's own ranks.
	Length func(Block) uint64
}

// Schedule returns the plan of one node. Reductions combine each node's ranks in their order, and then
// the nodes in theirs, at every size. A scan does so with the Runs.
func (c Call) Schedule(nodes Nodes, node int, chunk Chunk) *Schedule {
	b := &builder{Call: c, chunk: chunk, nodes: nodes, me: node, own: nodes.Ranks[node], unheard: chunk.First}
	switch sides := kinds[c.Kind].sides; {
	case c.Kind.Bare():
		b.rollCall()
	case c.Kind == Bcast:
		b.bcast()
	case c.Kind == Reduce:
		b.reduce()
	case c.Kind == Allreduce:
		b.allreduce()
	case c.Kind == Scan:
		b.scan(1)
	case c.Kind == Exscan:
		b.scan(0)
	case c.Kind.Reduces():
		b.reduceScatter()
	case !sides[Send].wide && sides[Recv].who == everyone:
		b.allgather()
	default:
		b.deliverItems()
	}
	if len(b.stages) > 0 {
		b.endRound(Round{})
	}
	return &b.built
}

// PartialSize returns the bytes of one partial of a reduction.
func (c Call) PartialSize() uint64 {
	const float32Size = 4
	size := c.Type.Size()
	switch {
	case c.Type <= Uint64 && (c.Op == Avg || c.Op == WrappedAvg):
		return max(2*size, 4)
	case c.Type.Unsaturated() >= Float8E4M3 && c.Type.Unsaturated() <= BFloat16 && !c.Op.Selects():
		return float32Size
	}
	return size
}

// builder makes a Schedule. Every node's takes the same course, whatever its own part is.
type builder struct {
	Call
	chunk Chunk
	nodes Nodes
	me    int
	own   []int // this node's ranks

	built  Schedule
	stages []Stage // of the next round
	label  uint32
	// unheard says that the chunk is the first, and no exchange has involved every node yet.
	unheard bool
}

// alloc takes space, from the start of a cache line.
func (b *builder) alloc(bytes uint64) Span {
	s := Span{(b.built.Bytes + 63) &^ 63, bytes}
	b.built.Bytes = s.End()
	return s
}

// allocEach takes space for something of each node, with no gaps, and returns all of it too.
func (b *builder) allocEach(bytes func(node int) uint64) (each []Span, all Span) {
	each, all = make([]Span, b.nodes.Count()), b.alloc(0)
	for node := range each {
		each[node] = Span{all.End(), bytes(node)}
		all.Bytes += each[node].Bytes
	}
	b.built.Bytes = all.End()
	return each, all
}

// cut takes the first bytes off s.
func (s *Span) cut(bytes uint64) Span {
	first := Span{s.Offset, bytes}
	s.Offset, s.Bytes = s.Offset+bytes, s.Bytes-bytes
	return first
}

// cells returns blocks for spans of the workspace.
func (b *builder) cells(spans ...Span) []Block {
	blocks := make([]Block, len(spans))
	for i, s := range spans {
		blocks[i], b.built.Cells = Block{len(b.own), Send, len(b.built.Cells)}, append(b.built.Cells, s)
	}
	return blocks
}

// blocks returns the same block of some of this node's ranks.
func (b *builder) blocks(ranks []int, side Side, index int) []Block {
	blocks := make([]Block, len(ranks))
	for i, rank := range ranks {
		blocks[i] = Block{b.nodes.Place[rank], side, index}
	}
	return blocks
}

// halvings returns the Halvings of the schedule's stages. Float16 and the 8-bit floats need none, since their
// partials have a far wider range.
func (b *builder) halvings() int {
	if b.Op != Avg || b.Type < BFloat16 || b.Type > Complex128 {
		return 0
	}
	return bits.Len(uint(len(b.nodes.Of) - 1))
}

// add appends a step to the last of the stages, or to a new one.
func (b *builder) add(stages []Stage, form Form, ranks int, step Step) []Stage {
	if last := len(stages) - 1; last >= 0 && stages[last].Form == form && stages[last].Ranks == ranks {
		stages[last].Steps = append(stages[last].Steps, step)
		return stages
	}
	return append(stages, Stage{form, ranks, b.halvings(), []Step{step}})
}

// unload copies a span to blocks of this node's ranks.
func (b *builder) unload(from Span, to []Block) {
	if from.Bytes > 0 && len(to) > 0 {
		b.built.Unload = b.add(b.built.Unload, Moves, 0, Step{Copy, b.cells(from), to})
	}
}

// endRound gives a round the stages since the last one, and a label that every node advances.
func (b *builder) endRound(r Round) {
	if b.label++; len(b.stages)+len(r.Sends)+len(r.Receives) > 0 {
		r.Label, r.Stages = b.label, b.stages
		b.built.Rounds, b.stages = append(b.built.Rounds, r), nil
	}
}
