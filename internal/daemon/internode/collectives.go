package internode

import (
	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/collectives/schedule"
	"github.com/commsvc/commsvc/internal/daemon/progress"
	"github.com/commsvc/commsvc/internal/engine"
	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/internal/layout"
	"github.com/commsvc/commsvc/internal/wire"
)

// keptSchedules bounds a communicator's memory when a program goes through many sizes.
const keptSchedules = 64

// collectiveSet implements progress.Collectives. Every data message of a collective carries its call, and no node can
// end a collective before it has heard of every other. So calls that differ fail everywhere, with no exchange of their own.
type collectiveSet struct {
	*peers
	transfers *transfers
	liveness  *liveness
	schedules map[scheduleKey]*schedule.Schedule
	// summaryExchange is made at its first use.
	summaryExchange *schedule.Schedule
	// partless is the operation of a collective on the host path, and lastOffered the number of the last.
	partless    progress.Operation
	lastOffered uint64
}

// scheduleKey is all that the schedule of a call depends on, unless the call's blocks vary in length.
type scheduleKey struct {
	call  collectives.Call
	bytes uint64
	first bool
}

func (cs *collectiveSet) FirstCalled(o *progress.Operation) *fault.Error {
	cs.begin(progress.LabelOf(o.First), o)
	return cs.comm.DueFailure()
}

// begin gives a collective's operation its transfer, and holds the call against what has come already.
func (cs *collectiveSet) begin(label wire.Label, o *progress.Operation) *transfer {
	t := cs.transfers.bind(label.Flow, o, collectivePlan{cs})
	if t.offered != nil {
		cs.comm.FailSoon(t.adopt(label))
	}
	t.label = label
	for _, a := range t.early {
		cs.comm.FailSoon(t.agree(a.Label))
	}
	return t
}

func (cs *collectiveSet) AllCalled(o *progress.Operation) error {
	if !o.Call.Kind.Varies() {
		return nil
	}
	return cs.checkOwnLengths(o)
}

func (cs *collectiveSet) AllReached(o *progress.Operation) {
	t := o.Transfer.(*transfer)
	if t.cut(o.First.Pieces(o.Longest(), len(cs.ranks)), cs.nodes.Count()); o.Call.Kind.Varies() {
		cs.exchangeSummaries(t)
	} else {
		t.release()
	}
}

// startOpeningBarrier runs collective number 0, a barrier with no ranks, which ends once every node has formed the communicator.
func (cs *collectiveSet) startOpeningBarrier() {
	o := &progress.Operation{Call: collectives.Call{Kind: collectives.Barrier}}
	t := cs.transfers.bind(wire.Flow{Owner: wire.Collective}, o, collectivePlan{cs})
	t.label.Call = o.Call
	t.cut(collectives.Cut(0, 1), cs.nodes.Count())
	t.release()
}

// desertion returns the error of a collective that other nodes have begun, and that a rank of this node has left.
func (cs *collectiveSet) desertion() *fault.Error {
	left := cs.comm.FirstLeft
	if left == nil || left.Remote != nil {
		return nil
	}
	for flow, t := range cs.transfers.byFlow {
		if flow.Owner == wire.Collective && len(t.early) > 0 && t.operation == nil {
			return left.NeverCalled(&layout.Description{Sequence: flow.Number, Call: t.early[0].Call})
		}
	}
	return nil
}

// collectivePlan is the plan of every collective. The parts of its operation are this node's.
type collectivePlan struct{ *collectiveSet }

func (p collectivePlan) schedule(k *chunk) *schedule.Schedule {
	o := k.transfer.operation
	call, chunk := o.Call.Essence(), schedule.Chunk{First: k.number == 0, Bytes: k.span.Bytes}
	if call.Kind.Varies() {
		if chunk.First = false; k.number == 0 {
			chunk.RelayedBytes = k.transfer.relayedBytes
		}
		chunk.Length = func(b collectives.Block) uint64 {
			return o.Parts[b.Rank].Buffers[b.Side].Blocks.At(b.Index).Within(k.span).Bytes
		}
		return schedule.New(call, p.nodes, p.me, chunk)
	}
	key := scheduleKey{call, chunk.Bytes, chunk.First}
	s := p.schedules[key]
	if s == nil {
		if p.schedules == nil || len(p.schedules) == keptSchedules {
			p.schedules = map[scheduleKey]*schedule.Schedule{}
		}
		s = schedule.New(call, p.nodes, p.me, chunk)
		p.schedules[key] = s
	}
	return s
}

func (collectivePlan) cellsOf(k *chunk, place int) []collectives.Block {
	return k.CellsOf(place, k.side())
}

func (p collectivePlan) start(k *chunk, job *engine.Job, workspace engine.Buffer) error {
	stages := k.Load
	if k.loaded {
		stages = k.Unload
	}
	job.Buffers = append(job.Buffers, [2]engine.Buffer{collectives.Send: workspace})
	for i := range stages {
		job.Stage = &stages[i]
		if err := p.comm.Runner.Start(k.transfer.operation, job); err != nil {
			return err
		}
	}
	return nil
}

func (p collectivePlan) end(t *transfer) {
	t.operation.Finish()
	if p.liveness.markFinished(&t.label); t.operation.First == nil {
		p.liveness.markOpen()
	}
}
