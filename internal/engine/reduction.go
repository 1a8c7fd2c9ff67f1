package engine

import (
	"math"
	"slices"
	"strings"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/collectives/schedule"
	"github.com/commsvc/commsvc/internal/cuda"
)

// reduction is how the kernels compute one operator on one datatype.
type reduction struct {
	kernel string // the name of the GPU's kernel
	cpu    int    // the number of the CPU's kernel
	op     collectives.Op
	// factors has each rank's factor in a pre-multiplied sum, and is nil otherwise.
	factors []float64
}

type typedOp struct {
	datatype collectives.Datatype
	op       collectives.Op
}

var reductions = func() map[typedOp]reduction {
	all := map[typedOp]reduction{}
	for _, t := range collectives.Datatypes() {
		for _, op := range append(collectives.Ops(), collectives.PremulSum) {
			if t.Takes(op) {
				format, lowered := lower(t, op)
				all[typedOp{t, op}] = reduction{kernel: "reduce_" + format, cpu: cpuFormat(format), op: lowered}
			}
		}
	}
	return all
}()

// reductionOf returns the kernels of a job whose call has passed Check.
func reductionOf(job *Job) reduction {
	if !job.reduces() {
		return reduction{kernel: mover}
	}
	if job.Stage != nil {
		return reductionOfStage(job)
	}
	r := reductions[typedOp{job.Call.Type, job.Call.Op}]
	if job.Call.Op == collectives.PremulSum {
		r.factors = job.Factors[:len(job.Buffers)]
	}
	return r
}

func (j *Job) reduces() bool {
	return j.Call.Kind.Reduces() && (j.Stage == nil || j.Stage.Form != schedule.Moves)
}

// partials has the kernels of partials.cu, each by the name of the whole reduction's kernel for the same format.
var partials = func() map[string]reduction {
	all := map[string]reduction{}
	for _, r := range reductions {
		name := partialPrefix + strings.TrimPrefix(r.kernel, "reduce_")
		if cpu := cpuFormat(name); cpu >= 0 {
			all[r.kernel] = reduction{kernel: name, cpu: cpu}
		}
	}
	return all
}()

const partialPrefix = "partial_"

// reductionOfStage returns the kernels for a stage of an internode schedule. Where an element can serve as a partial,
// those are the kernels of a whole reduction.
func reductionOfStage(job *Job) reduction {
	call, stage := job.Call, job.Stage
	op, factors := call.Op, []float64(nil)
	switch {
	case op == collectives.PremulSum && stage.Form == schedule.Begins:
		factors = job.Factors[stage.Steps[0].From[0].Rank:]
	case op == collectives.PremulSum:
		op = collectives.Sum
	case stage.Halvings > 0 && stage.Form == schedule.Begins:
		op, factors = collectives.PremulSum, slices.Repeat([]float64{math.Ldexp(1, -stage.Halvings)}, len(job.Buffers))
	}
	narrow, divides := schedule.PartialSize(call) == call.Type.Size(), op == collectives.Avg && stage.Form == schedule.Finishes
	if narrow && op == collectives.Avg && !divides || !narrow && op == collectives.PremulSum {
		op = collectives.Sum
	}
	r := reductions[typedOp{call.Type, op}]
	if !narrow || divides {
		task := cuda.Task(int(r.op), int(stage.Form), stage.Halvings, stage.Ranks)
		// The partials of a float's average are those of its sum.
		if op == collectives.Avg && call.Type > collectives.Uint64 {
			r = reductions[typedOp{call.Type, collectives.Sum}]
		}
		r = partials[r.kernel]
		r.op = collectives.Op(task)
	}
	r.factors = factors
	return r
}

// lower maps a valid pair to a format of arithmetic.h and one of that format's operators. Pairs
// that give the same bits share a kernel, which keeps the GPU's module small.
func lower(t collectives.Datatype, op collectives.Op) (string, collectives.Op) {
	integer := t >= collectives.Int8 && t <= collectives.Uint64
	switch {
	case t != t.Unsaturated():
		format, lowered := lower(t.Unsaturated(), op)
		return format, lowered | cuda.Saturates
	case op == collectives.PremulSum:
		format, _ := lower(t, collectives.Sum)
		return "premul_" + format, collectives.Sum
	case t == collectives.Bool:
		return "uint8", asLogical(op)
	case t == collectives.Byte:
		return "uint8", op
	case t == collectives.Complex64 && op != collectives.Prod:
		return lower(collectives.Float32, op)
	case t == collectives.Complex128 && op != collectives.Prod:
		return lower(collectives.Float64, op)
	case op == collectives.WrappedAvg, op == collectives.Avg && (integer || t >= collectives.BFloat16):
		return "mean_" + t.String(), op
	case integer && op != collectives.Min && op != collectives.Max:
		return "u" + strings.TrimPrefix(t.String(), "u"), op
	}
	return t.String(), op
}

func asLogical(op collectives.Op) collectives.Op {
	switch op {
	case collectives.Sum, collectives.Max, collectives.BOr:
		return collectives.LOr
	case collectives.Prod, collectives.Min, collectives.BAnd:
		return collectives.LAnd
	case collectives.BXor:
		return collectives.LXor
	}
	return op
}
