package engine

import (
	"math"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/cuda"
)

// Code is a job as the ranks' own kernel takes it: its factors, and then its steps in the form of kernels/program.h.
// Its addresses are this process's, so whoever passes it on must relocate them.
type Code struct {
	Words       []uint64
	Relocations []Relocation
	// Format is 1 plus the number of a reduction's format, or 0 for copies.
	Format, Op, Factors int
	// Ordered says that for each element the steps must take effect in order.
	Ordered bool
	// Moved counts the bytes that are read and written.
	Moved uint64
}

// Relocation says that a word is an address within one of the job's buffers.
type Relocation struct {
	Word int32
	Rank int16
	Side collectives.Side
}

// Encode replaces the code by that of a job which has no Stage.
func (e *Executor) Encode(job *Job, code *Code) {
	*code = Code{Words: code.Words[:0], Relocations: code.Relocations[:0]}
	if isStrided(job) {
		code.addStrided(job)
		return
	}
	if job.reduces() {
		r := reductionOf(job)
		code.Format, code.Op, code.Factors = 1+r.cpu, int(r.op), len(r.factors)
		for _, factor := range r.factors {
			code.Words = append(code.Words, math.Float64bits(factor))
		}
	}
	for s := range e.steps(job) {
		// In place, a later step of a reduction overwrites what an earlier one reads. No copy does.
		code.Ordered = code.Format != 0 && code.Moved > 0
		code.Moved += s.bytes * uint64(len(s.from)+len(s.to))
		code.Words = append(code.Words, uint64(len(s.from))|uint64(len(s.to))<<32, s.bytes)
		code.addOperands(s.from)
		code.addOperands(s.to)
	}
}

func (c *Code) addOperands(operands []operand) {
	for i := range operands {
		o := &operands[i]
		c.Relocations = append(c.Relocations, Relocation{int32(len(c.Words)), int16(o.Rank), o.Side})
		c.Words = append(c.Words, uint64(o.addr))
	}
}

// addStrided adds a step that has no sources, and holds a strided copy instead.
func (c *Code) addStrided(message *Job) {
	copied := stridedCopyOf(message)
	if copied.Bytes == 0 {
		return
	}
	copied.Word, c.Moved = wordOf(copied), 2*copied.Bytes
	c.Words = append(c.Words, cuda.StridedWords<<32, copied.Bytes)
	for rank, side := range [2]*cuda.StridedSide{&copied.From, &copied.To} {
		c.Relocations = append(c.Relocations, Relocation{int32(len(c.Words)), int16(rank), collectives.Side(rank)})
		c.Words = append(append(append(c.Words, side.Addr, side.Offset, side.Run), side.Count[:]...), side.Stride[:]...)
	}
	c.Words = append(c.Words, copied.Bytes, uint64(copied.Word))
}
