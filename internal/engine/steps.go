package engine

import (
	"iter"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/collectives/schedule"
	"github.com/commsvc/commsvc/internal/cuda"
)

// keptPlans bounds the cache of plans, which grows when a program goes through many roots.
const keptPlans = 32

// shape is all that a plan depends on.
type shape struct {
	call  collectives.Call
	ranks int
}

func (e *Executor) plan(job *Job) []collectives.Step {
	if job.Stage != nil {
		return job.Stage.Steps
	}
	key := shape{collectives.Call{Kind: job.Call.Kind}, len(job.Buffers)}
	if job.Call.Kind.Rooted() {
		key.call.Root = job.Call.Root
	}
	plan, ok := e.plans[key]
	if !ok {
		if e.plans == nil || len(e.plans) == keptPlans {
			e.plans = map[shape][]collectives.Step{}
		}
		plan = key.call.Plan(key.ranks)
		e.plans[key] = plan
	}
	return plan
}

// step is a step of a plan, with its blocks' addresses. It has something to write, and all its blocks have the same
// number of elements.
type step struct {
	action   collectives.Action
	bytes    uint64 // the length of a block, counted in elements' bytes even where it holds partials
	from, to []operand
}

type operand struct {
	collectives.Block
	addr uintptr
	ctx  cuda.Context
	// growth is how many times longer the block is than the step's bytes. It is above 1 only for partials.
	growth uint64
}

// at returns the address that goes with an offset in the step's elements.
func (o operand) at(offset uint64) uintptr { return o.addr + uintptr(offset*o.growth) }

// growths returns the growth of the job's sources, and of its destinations.
func (j *Job) growths() (from, to uint64) {
	if from, to = 1, 1; j.Stage == nil || j.Stage.Form == schedule.Moves {
		return from, to
	}
	growth := schedule.PartialSize(j.Call) / j.Call.Type.Size()
	if j.Stage.Form != schedule.Begins {
		from = growth
	}
	if j.Stage.Form != schedule.Finishes {
		to = growth
	}
	return from, to
}

// steps yields a job's steps in order. Each is valid until the next.
func (e *Executor) steps(job *Job) iter.Seq[*step] {
	return func(yield func(*step) bool) {
		slice := job.sliceOfPart()
		emit := func(action collectives.Action, from, to []collectives.Block) bool {
			return !e.step.bind(job, action, from, to) || !e.step.keep(job.Part, slice) || yield(&e.step)
		}
		for _, s := range e.plan(job) {
			if s.Action == collectives.Exchange && !job.hasEqualHalves(s) {
				if !emit(collectives.Copy, s.From[:1], s.To[:1]) || !emit(collectives.Copy, s.From[1:], s.To[1:]) {
					return
				}
			} else if !emit(s.Action, s.From, s.To) {
				return
			}
		}
	}
}

func (j *Job) buffer(b collectives.Block) *Buffer { return &j.Buffers[b.Rank][b.Side] }

// length returns a block's bytes, or 0 if its buffer is absent.
func (j *Job) length(block collectives.Block) uint64 {
	b := j.buffer(block)
	if b.Addr == 0 {
		return 0
	}
	return b.Blocks.At(block.Index).Bytes
}

// hasEqualHalves reports whether the two blocks of an exchange are equally long. If not, the exchange cannot be in
// place, and runs as two copies.
func (j *Job) hasEqualHalves(exchange collectives.Step) bool {
	return j.length(exchange.To[0]) == j.length(exchange.To[1])
}

func (j *Job) operand(block collectives.Block, growth uint64) operand {
	b := j.buffer(block)
	return operand{block, b.Addr + uintptr(b.Blocks.At(block.Index).Offset), b.Context, growth}
}

// bind looks up a step's addresses, and reports whether it has anything to write.
func (s *step) bind(job *Job, action collectives.Action, from, to []collectives.Block) bool {
	fromGrowth, toGrowth := job.growths()
	s.action, s.bytes, s.from, s.to = action, job.length(from[0])/fromGrowth, s.from[:0], s.to[:0]
	if s.bytes == 0 {
		return false
	}
	for _, block := range from {
		s.from = append(s.from, job.operand(block, fromGrowth))
	}
	for _, block := range to {
		if job.length(block) == 0 {
			continue
		}
		if o := job.operand(block, toGrowth); action != collectives.Copy || o.addr != s.from[0].addr {
			s.to = append(s.to, o)
		}
	}
	return len(s.to) > 0
}
