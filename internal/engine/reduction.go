package engine

import (
	"strings"

	"github.com/commsvc/commsvc/collectives"
)

// reduction is how the kernels compute one operator on one datatype.
type reduction struct {
	kernel string // the GPU's
	cpu    int    // the CPU's
	op     collectives.Op
	// factors has one for each rank in a pre-multiplied sum, and is nil otherwise.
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
func reductionOf(job Job) reduction {
	if !job.Call.Kind.Reduces() {
		return reduction{kernel: mover}
	}
	r := reductions[typedOp{job.Call.Type, job.Call.Op}]
	if job.Call.Op == collectives.PremulSum {
		r.factors = job.Factors[:len(job.Buffers)]
	}
	return r
}

// lower maps a valid pair to a format of arithmetic.h and one of that format's operators. Pairs
// that give the same bits share a kernel, which keeps the GPU's module small.
func lower(t collectives.Datatype, op collectives.Op) (string, collectives.Op) {
	integer := t >= collectives.Int8 && t <= collectives.Uint64
	switch {
	case op == collectives.PremulSum:
		format, _ := lower(t, collectives.Sum)
		return "premul_" + format, collectives.Sum
	case t == collectives.Bool:
		return "uint8", asLogical(op)
	case t == collectives.Byte:
		return "uint8", op
	case t == collectives.Complex64 && op != collectives.Prod:
		return "float32", op
	case t == collectives.Complex128 && op != collectives.Prod:
		return "float64", op
	case integer && (op == collectives.Avg || op == collectives.WrappedAvg):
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
