// Package engine executes plans: in one GPU kernel where every buffer is on the same GPU, and
// otherwise on the CPU. Both give the same bits.
package engine

import (
	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/cuda"
)

// Buffer is one side of one rank, as this process reaches it. The zero Buffer is absent.
type Buffer struct {
	Addr    uintptr
	Stride  uint64       // from one block to the next
	Context cuda.Context // 0 for host memory
}

// Job is one piece of one call.
type Job struct {
	Call collectives.Call
	// Bytes is how much of each block to process.
	Bytes uint64
	// Buffers is indexed by rank and side. Every block that the plan reads must be there, and every
	// block that is there must be valid memory. An absent output is not written.
	Buffers [][2]Buffer
}

// Processor says what ran a job.
type Processor uint32

// The processors.
const (
	CPU Processor = iota
	GPU
)

// Executor runs one communicator's jobs, one at a time. The zero value is ready.
type Executor struct {
	// Pause, if set, is called between polls of a running kernel.
	Pause func()

	planned collectives.Call
	plan    []collectives.Step
	step    boundStep
	program cuda.Program
	gpus    map[cuda.Context]*gpu
	bounce  bounce
}

// boundStep is a step with its blocks' addresses.
type boundStep struct {
	from, to     []uintptr
	fromOn, toOn []cuda.Context
}

// Run executes a job. When it returns, nothing touches the buffers any more, even after an error.
func (e *Executor) Run(job Job) (Processor, error) {
	if job.Bytes == 0 {
		return CPU, nil
	}
	if shape := (collectives.Call{Kind: job.Call.Kind, Root: job.Call.Root}); shape != e.planned {
		e.planned, e.plan = shape, shape.Plan(len(job.Buffers))
	}
	if ctx := soleContext(job); ctx != 0 && e.fitsPrograms() {
		return GPU, e.runFused(ctx, job)
	}
	r := reductionOf(job.Call)
	for _, step := range e.plan {
		if !e.step.bind(step, job) {
			continue
		}
		if !e.step.onDevice() {
			runOnCPU(step.Action, r, e.step.from, e.step.to, job.Bytes)
		} else if err := e.runBounced(step.Action, r, job.Bytes); err != nil {
			return CPU, err
		}
	}
	return CPU, nil
}

// Close frees the executor's streams and memory.
func (e *Executor) Close() {
	e.bounce.close()
	for _, g := range e.gpus {
		g.close()
	}
}

// soleContext returns the context that holds all of a job's buffers, or 0.
func soleContext(job Job) cuda.Context {
	var sole cuda.Context
	for _, sides := range job.Buffers {
		for _, b := range sides {
			if b.Addr == 0 {
				continue
			}
			if b.Context == 0 || sole != 0 && b.Context != sole {
				return 0
			}
			sole = b.Context
		}
	}
	return sole
}

func (e *Executor) fitsPrograms() bool {
	for _, step := range e.plan {
		if len(step.From)+len(step.To) > cuda.MaxOperands {
			return false
		}
	}
	return true
}

// bind looks up a step's addresses, and reports whether it has anything to write.
func (s *boundStep) bind(step collectives.Step, job Job) bool {
	s.from, s.to, s.fromOn, s.toOn = s.from[:0], s.to[:0], s.fromOn[:0], s.toOn[:0]
	for _, block := range step.From {
		b := job.Buffers[block.Rank][block.Side]
		s.from, s.fromOn = append(s.from, b.block(block.Index)), append(s.fromOn, b.Context)
	}
	for _, block := range step.To {
		b := job.Buffers[block.Rank][block.Side]
		addr := b.block(block.Index)
		if b.Addr != 0 && (step.Action != collectives.Copy || addr != s.from[0]) {
			s.to, s.toOn = append(s.to, addr), append(s.toOn, b.Context)
		}
	}
	return len(s.to) > 0
}

func (b Buffer) block(index int) uintptr { return b.Addr + uintptr(index)*uintptr(b.Stride) }

func (s *boundStep) onDevice() bool {
	for _, contexts := range [][]cuda.Context{s.fromOn, s.toOn} {
		for _, ctx := range contexts {
			if ctx != 0 {
				return true
			}
		}
	}
	return false
}
