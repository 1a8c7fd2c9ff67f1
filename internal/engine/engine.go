// Package engine executes the plans of package collectives. If all of a job's buffers are on GPUs that reach each
// other, the job runs as one kernel on each GPU. Otherwise it runs on the CPU. Both give the same bits.
package engine

import (
	"cmp"
	"errors"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/collectives/schedule"
	"github.com/commsvc/commsvc/internal/cuda"
)

// Mapper makes device memory reachable from other GPUs.
type Mapper interface {
	// Shift returns what to add to the memory's addresses so that a kernel in ctx reaches them.
	Shift(ctx cuda.Context) (delta uintptr, err error)
}

// Buffer is one rank's input or output, at the address that it has in this process. The zero Buffer is absent.
type Buffer struct {
	Addr    uintptr
	Context cuda.Context       // 0 for host memory
	Peers   Mapper             // nil if no other GPU can reach it
	Layout  collectives.Layout // dense, except on the two buffers of a message
	Blocks  collectives.Blocks // cut to this piece; their offsets refer to the packed form
}

// Job is one piece of one call, or of a message: a Bcast from rank 0 to rank 1.
type Job struct {
	// Call must have passed Check. Its Count is not used.
	Call collectives.Call
	// Buffers is indexed by rank and side. Every block that the plan reads must be there or be empty,
	// and every block that is there must be valid memory. An absent output is not written. The blocks
	// of a step must be equally long, but for the two halves of an Exchange. A block that is written
	// may overlap another only by starting at the same address.
	Buffers [][2]Buffer
	// Factors is indexed by rank, for PremulSum.
	Factors []float64
	// Stage, if set, takes the place of the Call's plan. The last of the Buffers is then its workspace.
	Stage *schedule.Stage
	// Part, unless it is zero, limits the job to what one of its ranks runs when each has a GPU of its own.
	Part Part
}

// Part is one of as many parts of a job as it has ranks. They may run in any order, or at once.
type Part struct{ Rank, Of int }

// Processor says what ran a job.
type Processor uint32

// The processors.
const (
	CPU Processor = iota
	GPU
)

// Executor runs one communicator's jobs, from one goroutine at a time. The zero value is ready.
type Executor struct {
	// Pause, if set, is called between polls of a running kernel.
	Pause func()
	// Peers, if set, reports whether kernels in either of two contexts can reach the other's memory.
	Peers func(a, b cuda.Context) bool
	// Atomics, if set, reports whether their atomics do too.
	Atomics func(a, b cuda.Context) bool
	// Unmapped, if set, is told why a job goes through the host although its GPUs are peers.
	Unmapped func(error)
	// SliceByRank treats each rank as if it had a GPU of its own, and cuts even small jobs.
	SliceByRank bool

	plans   map[shape][]collectives.Step
	gpus    map[streamKey]*gpu
	busy    []*gpu
	failure error
	bounce  bounce

	// These are scratch space, kept to save allocations.
	step     step
	from, to []uintptr
	streams  []streamKey
	launches []launch
}

// Start begins a job, and may leave kernels to run, even if it fails. Jobs that are started before
// one Wait run in any order, so none may write what another touches. Start keeps no reference to
// the job's slices.
func (e *Executor) Start(job *Job) (Processor, error) {
	if isStrided(job) {
		return e.startStrided(job)
	}
	r := reductionOf(job)
	if e.launches = e.launches[:0]; e.findStreams(job) && e.compile(job, r) {
		return GPU, e.hold()
	}
	for s := range e.steps(job) {
		if err := e.runOnHost(s, r); err != nil {
			return CPU, err
		}
	}
	return CPU, nil
}

// Wait returns when nothing touches the buffers of any started job, even after an error.
func (e *Executor) Wait() error {
	err := e.drain()
	e.failure = nil
	return err
}

// drain waits for every stream. It keeps its error for Wait, since that may be an earlier job's.
func (e *Executor) drain() error {
	for _, g := range e.busy {
		if g.heldFor != "" {
			e.failure = errors.Join(e.failure, g.ctx.Do(g.launchHeld))
			g.heldFor = ""
		}
	}
	for _, g := range e.busy {
		e.failure, g.busy = errors.Join(e.failure, g.drain(e.Pause)), false
	}
	e.busy = e.busy[:0]
	return e.failure
}

// Run is Start and then Wait.
func (e *Executor) Run(job *Job) (Processor, error) {
	processor, err := e.Start(job)
	return processor, cmp.Or(err, e.Wait())
}

// Close frees the executor's streams and memory. Every job must have been waited for.
func (e *Executor) Close() {
	e.bounce.close()
	for _, g := range e.gpus {
		g.close()
	}
}
