package internode

import (
	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/collectives/schedule"
	"github.com/commsvc/commsvc/internal/daemon/progress"
	"github.com/commsvc/commsvc/internal/engine"
	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/internal/hostpath"
	"github.com/commsvc/commsvc/internal/wire"
)

// A collective that all of this node's ranks have offered on the host path is a transfer of one chunk, whose operation has no
// parts. It is loaded from the offers and unloaded into the answer at once, without the Runner. If the ranks withdraw it, the
// operation that they hand over takes the transfer, which has been loaded, and unloads it as usual.

func (cs *collectiveSet) offerOf(place int) hostpath.Offer {
	return hostpath.Offer{Segment: cs.comm.Segment, Rank: cs.comm.Local[place].Rank}
}

// startOffered begins the node's next collective if every rank has offered it, and reports whether it has done anything.
func (cs *collectiveSet) startOffered() bool {
	comm := cs.comm
	if len(comm.Segment.Host.Ranks) == 0 || len(comm.Local) == 0 || comm.Failed() || comm.Local[0].Collectives < cs.lastOffered {
		return false
	}
	sequence, call, agreed := comm.Local[0].Collectives+1, collectives.Call{}, true
	for place, m := range comm.Local {
		own, offered := cs.offerOf(place).Call(sequence)
		if !offered || m.Collectives+1 != sequence {
			return false
		}
		call, agreed = own, agreed && (place == 0 || own == call)
	}
	// The operation in slots will say what is wrong.
	if cs.lastOffered = sequence; !agreed || call.Check(len(cs.ranks)) != nil || !hostpath.SpansNodes(&call) || comm.Segment.Answer.Decided(sequence) {
		comm.Segment.Answer.Refuse(sequence)
		comm.Segment.StepDoorbell.Nudge()
		return true
	}
	if cs.partless.Call = call; cs.partless.Parts == nil {
		cs.partless.Parts = make([]*progress.Part, len(comm.Local))
	}
	t := cs.begin(wire.Label{Flow: wire.Flow{Number: sequence, Owner: wire.Collective}, Rank: int32(comm.Local[0].Rank), Call: call}, &cs.partless)
	t.offered = cs
	t.cut(collectives.Cut(call.BlockBytes(), 1), cs.nodes.Count())
	t.release()
	return true
}

// adopt gives the transfer of a collective that has been withdrawn to its first part in a slot.
func (t *transfer) adopt(label wire.Label) *fault.Error {
	t.offered, t.released = nil, false
	return progress.Mismatch(label.Number, progress.Agree(t.label, label))
}

// runOfferedStep loads or unloads the chunk of such a transfer.
func (cs *collectiveSet) runOfferedStep(k *chunk) {
	comm, t, bytes := cs.comm, k.transfer, k.span.Bytes
	job, stages := comm.Runner.NewJob(t.label.Call, len(comm.Local)+1), k.Load
	job.Buffers[len(comm.Local)][collectives.Send] = k.asBuffer(0)
	if k.loaded {
		job.Buffers[0][collectives.Recv], stages = engine.Buffer{Addr: cs.offerOf(0).Result(bytes), Blocks: collectives.Uniform(1, bytes)}, k.Unload
	}
	for place := 0; place < len(comm.Local) && !k.loaded; place++ {
		job.Buffers[place][collectives.Send] = engine.Buffer{Addr: cs.offerOf(place).Input(bytes), Blocks: collectives.Uniform(1, bytes)}
	}
	if !cs.runStages(job, stages) {
		return
	}
	switch {
	case !k.loaded:
		k.loaded = true
		k.proceed()
	case comm.Segment.Answer.Give(t.label.Number):
		comm.Segment.StepDoorbell.Nudge()
		for _, m := range comm.Local {
			m.Collectives = t.label.Number
		}
		t.endChunk(k)
		cs.liveness.markFinished(&t.label)
		cs.transfers.spare = t
	default:
		t.released = false
	}
}

func (cs *collectiveSet) runStages(job *engine.Job, stages []schedule.Stage) bool {
	for i := range stages {
		job.Stage = &stages[i]
		if err := cs.comm.Runner.Run(job); err != nil {
			cs.comm.FailSoon(fault.From(err, fault.Internal))
			return false
		}
	}
	return true
}
