package internode

import (
	"slices"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/collectives/schedule"
	"github.com/commsvc/commsvc/internal/cuda"
	"github.com/commsvc/commsvc/internal/daemon/progress"
	"github.com/commsvc/commsvc/internal/engine"
	"github.com/commsvc/commsvc/internal/fabric"
	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/internal/wire"
)

const (
	// usualDepth is how many chunks of one transfer can be in flight.
	usualDepth = 4
	// Once a communicator's workspaces exceed workspaceBudget, each transfer has only one. Without that one, two nodes
	// could each wait for an operation that the other has no room to begin.
	workspaceBudget = 256 << 20
)

// transfers is the data that is on its way between this node and the others.
type transfers struct {
	*peers
	byFlow map[wire.Flow]*transfer
	// workspaceBytes is what the chunks in flight have.
	workspaceBytes uint64
	// spare has ended, and saves allocating the next.
	spare *transfer
}

// transfer is this node's side of one operation whose data goes between nodes. The data goes in chunks. Each chunk is
// loaded from the ranks' buffers into a workspace, goes through the rounds of a schedule, and is unloaded.
//
// Loading and unloading are the steps that a transfer gives the Runner, one at a time. So no buffer is claimed, and no
// copy thread borrowed, while the network is awaited.
type transfer struct {
	all *transfers
	// label is this node's. Until the operation is here, only its Flow is set.
	label     wire.Label
	operation *progress.Operation
	plan      plan
	// released says that the transfer may begin, and unconfirmed that it must wait before it ends.
	released, unconfirmed bool
	// offered is set while the collective is on the host path, and takes its steps.
	offered *collectiveSet
	// The prologue of a varying collective is a chunk that is neither loaded nor unloaded. It finds the relayedBytes.
	prologue     *chunk
	endPrologue  func()
	relayedBytes uint64

	chunks   collectives.Chunks
	begun    uint64   // how many chunks
	inFlight []*chunk // in order
	step     *chunk   // the chunk that the Runner is loading or unloading, if any
	// awaitedChunks is how many of the first chunks the other node is known to want.
	awaitedChunks uint64
	// These save allocations for the first chunk.
	first         chunk
	firstInFlight [1]*chunk
	// early holds what has come before its chunk has begun.
	early []arrival
}

// plan is what differs between collectives, messages and accesses.
type plan interface {
	schedule(k *chunk) *schedule.Schedule
	// cellsOf is schedule.Schedule's, for the chunk's next step.
	cellsOf(k *chunk, place int) []collectives.Block
	// start gives the executor a step. The job has the buffers of the operation's parts.
	start(k *chunk, job *engine.Job, workspace engine.Buffer) error
	// end comes while the parts are claimed, and must finish them.
	end(t *transfer)
}

type arrival struct {
	node int
	*fabric.DataMessage
}

// of returns the transfer of a flow, which may be new.
func (ts *transfers) of(flow wire.Flow) *transfer {
	t := ts.byFlow[flow]
	if t == nil {
		if ts.byFlow == nil {
			ts.byFlow = map[wire.Flow]*transfer{}
		}
		if t, ts.spare = ts.spare, nil; t == nil {
			t = &transfer{}
		}
		*t = transfer{all: ts, label: wire.Label{Flow: flow}, early: t.early[:0]}
		ts.byFlow[flow] = t
	}
	return t
}

// bind makes an operation that of a flow.
func (ts *transfers) bind(flow wire.Flow, o *progress.Operation, p plan) *transfer {
	t := ts.of(flow)
	t.operation, t.plan, o.Transfer = o, p, t
	return t
}

// take acts on a data message.
func (ts *transfers) take(node int, data *fabric.DataMessage) {
	t, a := ts.of(data.Flow), arrival{node, data}
	k := t.chunkInFlight(data.Chunk)
	if ts.comm.FailSoon(t.agree(data.Label)); k == nil || ts.comm.DueFailure() != nil {
		t.early = append(t.early, a)
		return
	}
	k.receive(a)
	k.proceed()
}

// runsCollective reports whether a collective that matches is under way, and needs no further call.
func (ts *transfers) runsCollective(matches func(*wire.Label) bool) bool {
	for flow, t := range ts.byFlow {
		if flow.Owner == wire.Collective && matches(&t.label) && flow.Number != 0 && (t.released || t.begun > 0 || t.prologue != nil) {
			return true
		}
	}
	return false
}

func (ts *transfers) abandon() {
	ts.port.CancelReceives()
	for _, t := range ts.byFlow {
		for _, a := range t.early {
			ts.port.Discard(a.DataMessage)
		}
		for _, k := range t.inFlight {
			k.workspace.Release()
		}
		if t.prologue != nil {
			t.prologue.workspace.Release()
		}
		// The target of an access is in no member's list of parts, so nothing else would unclaim it.
		if t.operation != nil {
			t.operation.Unclaim()
		}
	}
	ts.byFlow, ts.workspaceBytes = nil, 0
}

// agree returns an error if another node has called a different collective.
func (t *transfer) agree(theirs wire.Label) *fault.Error {
	if t.operation == nil || t.label.Owner != wire.Collective {
		return nil
	}
	return progress.Mismatch(t.label.Number, progress.Agree(t.label, theirs))
}

// cut divides the pieces of a transfer among some nodes into chunks.
func (t *transfer) cut(pieces collectives.Pieces, nodes int) {
	// Channels work while the steps do, so what is left to wait for is the first load and the last unload.
	if t.chunks = pieces.Among(nodes); nodes == 2 && t.all.port.Channels() > 0 {
		t.chunks = t.chunks.Halved()
	}
}

// release lets the chunks begin, once every stream of this node has reached the operation.
func (t *transfer) release() {
	t.released = true
	t.nextStep()
}

// nextStep gives the Runner a chunk to load or to unload, if there is one now.
func (t *transfer) nextStep() {
	comm := t.all.comm
	if k := t.prologue; k != nil && k.isComplete() {
		t.prologue = nil
		t.endPrologue()
		k.workspace.Release()
	}
	if !t.released || t.step != nil || comm.DueFailure() != nil {
		return
	}
	// Chunks begin ahead of their loading, so that a node which is ahead of this node finds their places.
	count := t.chunks.Count()
	for t.begun < count && (len(t.inFlight) == 0 || len(t.inFlight) < t.depth() && t.all.workspaceBytes < workspaceBudget) {
		if t.beginChunk(); comm.DueFailure() != nil {
			return
		}
	}
	switch next := slices.IndexFunc(t.inFlight, func(k *chunk) bool { return !k.loaded }); {
	// Unloading comes first, while the workspace is in the cache.
	case len(t.inFlight) > 0 && t.inFlight[0].isComplete() && (t.inFlight[0].number+1 < count || !t.unconfirmed):
		t.step = t.inFlight[0]
	// A pipelined piece is ready only when the piece before has been unloaded.
	case next == 0 || next > 0 && t.operation.ReadyFor(t.chunks.Piece(t.inFlight[next].number)):
		t.step = t.inFlight[next]
	default:
		return
	}
	if k := t.step; t.offered == nil {
		comm.Runner.Resume(t.operation, t.chunks.Piece(k.number))
	} else {
		t.step = nil
		t.offered.runOfferedStep(k)
	}
}

// depth returns how many chunks can be in flight. A swap over TCP waits for no round trip, so each thread needs only
// one chunk on the link and one in a step. More would only lie in the sockets, and go cold in the cache.
func (t *transfer) depth() int {
	if r := t.inFlight[0].Rounds; t.all.port.OverTCP() && len(r) == 1 && len(r[0].Sends) == 1 && len(r[0].Receives) == 1 {
		return 2 * min(max(t.all.port.Channels(), 1), usualDepth)
	}
	return usualDepth
}

func (t *transfer) beginChunk() {
	k := &t.first
	if t.begun == 0 {
		t.inFlight = t.firstInFlight[:0]
	} else {
		k = &chunk{}
	}
	k.transfer, k.number, k.span = t, t.begun, t.chunks.Span(t.begun)
	k.Schedule = t.plan.schedule(k)
	if err := k.allocate(); err != nil {
		t.all.comm.FailSoon(fault.From(err, fault.System))
		return
	}
	t.begun, t.inFlight, t.all.workspaceBytes = t.begun+1, append(t.inFlight, k), t.all.workspaceBytes+k.Bytes
	k.expect()
}

// chunkInFlight returns the chunk with a number, or nil.
func (t *transfer) chunkInFlight(number uint64) *chunk {
	if number == prologueNumber {
		return t.prologue
	}
	if len(t.inFlight) == 0 || number-t.inFlight[0].number >= uint64(len(t.inFlight)) {
		return nil
	}
	return t.inFlight[number-t.inFlight[0].number]
}

// Bounce implements progress.Transfer. A step has one side, but an accumulate reads what it unloads into.
func (t *transfer) Bounce(place int, side collectives.Side) (span collectives.Span, cells [2]uint64, ok bool) {
	k := t.step
	if ok = side == k.side(); t.operation.Parts[place].AccumulatesInto() {
		ok = k.loaded
	}
	return k.span, k.sharedCells(place), ok
}

// StartStep implements progress.Transfer.
func (t *transfer) StartStep() error {
	k, o := t.step, t.operation
	job, piece := t.all.comm.Runner.NewJob(o.Call, len(o.Parts)), t.chunks.Pieces.Span(t.chunks.Piece(k.number))
	var ctx cuda.Context
	onHost := false
	for place, p := range o.Parts {
		if p == nil {
			continue
		}
		buffers := &job.Buffers[place]
		p.CutBuffers(buffers, piece, k.span)
		job.Factors = append(job.Factors, p.Factor)
		b := &buffers[k.side()]
		if k.skipSharedCell(b, place); b.Addr != 0 {
			ctx, onHost = b.Context, onHost || b.Context == 0
		}
		if !p.AccumulatesInto() {
			buffers[1-k.side()] = engine.Buffer{}
		}
	}
	if onHost {
		ctx = 0
	}
	return t.plan.start(k, job, k.asBuffer(ctx))
}

// EndStep implements progress.Transfer.
func (t *transfer) EndStep() {
	k, o := t.step, t.operation
	if t.step = nil; !k.loaded {
		o.Unclaim()
		k.loaded = true
		k.proceed()
		return
	}
	switch {
	case t.endChunk(k):
		t.plan.end(t)
		return
	case t.chunks.Piece(k.number+1) != t.chunks.Piece(k.number):
		o.PassPiece()
	default:
		o.Unclaim()
	}
	t.nextStep()
}

// endChunk lets go of a chunk that has been unloaded, and reports whether it was the transfer's last.
func (t *transfer) endChunk(k *chunk) (last bool) {
	k.workspace.Release()
	t.inFlight, t.all.workspaceBytes = slices.Delete(t.inFlight, 0, 1), t.all.workspaceBytes-k.Bytes
	if last = k.number+1 == t.chunks.Count(); last {
		delete(t.all.byFlow, t.label.Flow)
	}
	return last
}
