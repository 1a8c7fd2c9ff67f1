package progress

import (
	"slices"
	"time"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/collectives/path"
	"github.com/commsvc/commsvc/internal/cuda"
	"github.com/commsvc/commsvc/internal/devicepath/planner"
	"github.com/commsvc/commsvc/internal/engine"
	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/internal/layout"
	"github.com/commsvc/commsvc/shm"
)

// Runner moves the data of active operations, piece by piece, through the executor and the ranks' copy threads.
type Runner struct {
	roster   *Roster
	executor *engine.Executor
	backoff  shm.Backoff // paces the wait for a kernel
	// moved follows the end of a message's operation.
	moved  func(*Operation)
	offers offers

	// active holds the operations that every stream has reached, except those that are queued for a copy thread.
	active []*Operation
	// accesses counts the one-sided operations of this node's ranks that are moving data, for which a fence waits.
	accesses int
	// batchingSince is when a launch began to wait for more messages.
	batchingSince time.Time

	// These only save allocations.
	job     engine.Job
	spare   spareOperations
	polling []*Operation
}

func (r *Runner) init(roster *Roster, config *Config, messages *Messages) {
	*r = Runner{roster: roster, executor: config.Executor, backoff: shm.Backoff{Polled: true, Pace: config.Pace}, moved: messages.moved}
	r.offers = offers{Planner: &planner.Planner{Executor: config.Executor}, runner: r, returned: messages.returned}
	r.executor.Pause = r.backoff.Pause
}

// activate takes an operation within this node that every stream has reached.
func (r *Runner) activate(o *Operation) {
	if o.offered {
		r.offers.watch(o)
		return
	}
	r.cutIntoPieces(o)
	r.active = append(r.active, o)
}

func (r *Runner) cutIntoPieces(o *Operation) {
	var longest uint64
	switch {
	case o.message == nil:
		longest = o.Longest()
	case o.Parts[1] != nil && o.Parts[1].NeedsEveryPiece():
		longest = o.Parts[1].Message.Bytes
	default:
		longest = o.message.Moving()
	}
	o.pieces = collectives.Whole(longest)
	for p := range o.Present {
		if p.uses(layout.Pipelined) || p.uses(layout.Bounced) {
			o.pieces = o.First.Pieces(longest, len(r.roster.Members))
			break
		}
	}
}

// Resume runs the next step of an operation's Transfer, once the streams are ready for the piece that the step is in.
func (r *Runner) Resume(o *Operation, piece uint32) {
	o.piece, o.phase = piece, waiting
	r.active = append(r.active, o)
}

// stop returns when the executor touches no buffer any more, and forgets all operations.
func (r *Runner) stop() {
	_ = r.executor.Wait()
	r.active = nil
	r.offers.stop()
}

// poll starts a piece of every operation that can run, and then waits for them together, so that they share one turn
// on the GPU.
func (r *Runner) poll() (progress bool, _ *fault.Error) {
	progress = r.offers.poll()
	if r.lendCopyThreads(); r.awaitsBatch() || len(r.active) == 0 {
		return progress, nil
	}
	r.active = slices.DeleteFunc(r.active, func(o *Operation) (queued bool) {
		if o.phase == waiting && o.ReadyFor(o.piece) && (r.accesses == 0 || !o.Call.Kind.Fences()) {
			progress = true
			return !borrowCopyThreads(o)
		}
		return false
	})

	var started *Operation
	for _, o := range r.active {
		if o.phase == copyingIn && copiesAreDone(o) && o.claim() {
			if err := r.startPiece(o); err != nil {
				return true, o.CannotRun(err)
			}
			started = o
		}
	}
	if started != nil {
		r.backoff.Reset()
		if err := r.executor.Wait(); err != nil {
			return true, started.CannotRun(err)
		}
	}
	return r.endPieces() || progress || started != nil, nil
}

// endPieces ends the pieces whose outputs are in place. That can activate other operations.
func (r *Runner) endPieces() (progress bool) {
	r.polling, r.active = r.active, r.polling[:0]
	r.polling = slices.DeleteFunc(r.polling, func(o *Operation) (inactive bool) {
		if o.phase == executing {
			if askCopyThreads(o, collectives.Recv); !copiesAreDone(o) {
				o.Unclaim()
				return false
			}
		} else if o.phase != copyingOut || !copiesAreDone(o) || !o.claim() {
			return false
		}
		progress = true
		return r.endPiece(o)
	})
	r.active, r.polling = append(r.polling, r.active...), r.active
	clear(r.polling)
	return progress
}

// endPiece tells the ranks of a claimed operation that a piece is done, and reports whether it has no more to run now.
func (r *Runner) endPiece(o *Operation) bool {
	returnCopyThreads(o)
	switch o.phase = waiting; {
	case o.Transfer != nil:
		o.Transfer.EndStep()
	case o.piece+1 < o.pieces.Count():
		o.PassPiece()
		return false
	case o.message != nil:
		o.Finish()
		r.moved(o)
	case o.First.Message.Verb.OneSided():
		r.accesses--
		o.First.Signal()
		o.Finish()
	default:
		o.Finish()
		r.spare.keep(o)
	}
	return true
}

// NewJob returns an empty job with room for the buffers of so many ranks. It is valid until the next call.
func (r *Runner) NewJob(call collectives.Call, ranks int) *engine.Job {
	r.job = engine.Job{Call: call, Buffers: slices.Grow(r.job.Buffers[:0], ranks)[:ranks], Factors: r.job.Factors[:0]}
	clear(r.job.Buffers)
	return &r.job
}

// startPiece gives the executor the current piece of a claimed operation.
func (r *Runner) startPiece(o *Operation) error {
	o.phase = executing
	if r.backoff.Reset(); o.Transfer != nil {
		return o.Transfer.StartStep()
	}
	job := r.jobOf(o)
	if o.missing == nil {
		return r.Start(o, job)
	}
	for _, rank := range o.missing {
		job.Part = engine.Part{Rank: rank, Of: len(o.Parts)}
		if err := r.Start(o, job); err != nil {
			return err
		}
	}
	return nil
}

// jobOf returns the current piece of an operation within this node. It is valid until the next NewJob.
func (r *Runner) jobOf(o *Operation) *engine.Job {
	piece, job := o.pieces.Span(o.piece), r.NewJob(o.Call, len(o.Parts))
	for place, p := range o.Parts {
		if p == nil {
			kept := o.message.Kept
			job.Buffers[place][place] = engine.Buffer{Addr: shm.AddressOf(kept), Blocks: collectives.Uniform(1, uint64(len(kept))).Cut(piece)}
		} else {
			p.CutBuffers(&job.Buffers[place], piece, piece)
			job.Factors = append(job.Factors, p.Factor)
		}
	}
	return job
}

// Start gives the executor a job on the buffers of a claimed operation. The poll waits for its end.
func (r *Runner) Start(o *Operation, job *engine.Job) error {
	processor, err := r.executor.Start(job)
	var why path.WhyCPU
	if processor == engine.CPU {
		why = whyCPU(o, job)
	}
	for p := range o.Present {
		p.outcome.OnGPU, p.outcome.WhyCPU = processor == engine.GPU, why
	}
	// Jobs that run together may not write the same bytes, but accumulates may.
	if err == nil && o.First.Message.Verb == collectives.Accumulates {
		err = r.executor.Wait()
	}
	return err
}

// whyCPU returns what has kept an operation's job off the GPUs.
func whyCPU(o *Operation, job *engine.Job) path.WhyCPU {
	switch {
	case o.Transfer != nil:
		return path.Internode
	case o.message != nil && slices.Contains(o.Parts, nil):
		return path.MessageKept
	}
	why, first := path.NoDataMoved, cuda.Context(0)
	for rank := range job.Buffers {
		for side := range job.Buffers[rank] {
			switch b := &job.Buffers[rank][side]; {
			case b.Addr == 0:
			case b.Context == 0:
				return path.PeerInHostMemory
			case first == 0:
				why, first = path.TooManyRanks, b.Context
			case b.Context != first:
				why = path.NoPeerAccess
			}
		}
	}
	return why
}

// Run runs a job on the sidecar's own memory to its end.
func (r *Runner) Run(job *engine.Job) error {
	r.backoff.Reset()
	_, err := r.executor.Run(job)
	return err
}

// batchPatience is about what a launch and its wait take.
const batchPatience = 30 * time.Microsecond

// awaitsBatch reports whether to put off a launch for a moment. The messages of a halo exchange become ready one by
// one, and no rank can go on before its last, so they had better share a launch.
func (r *Runner) awaitsBatch() bool {
	if !slices.ContainsFunc(r.active, expectsCompany) {
		r.batchingSince = time.Time{}
		return false
	}
	if r.batchingSince.IsZero() {
		r.batchingSince = time.Now()
	}
	return time.Since(r.batchingSince) < batchPatience
}

// expectsCompany reports whether o moves a message on a GPU, in whose submissions another matched message has yet to move.
func expectsCompany(o *Operation) bool {
	const longestSubmission = 64
	for p := range o.Present {
		if o.message == nil || p.Buffers[p.Message.Verb.Side()].Context == 0 || len(p.submission.parts) > longestSubmission {
			return false
		}
		if slices.ContainsFunc(p.submission.parts, func(p *Part) bool { return p.message != nil && p.message.Receiver != nil && !p.message.Busy }) {
			return true
		}
	}
	return false
}
