package collectives

import "fmt"

// Op is a reduction operator, with the values of commsvc.h. They differ from every Datatype, so
// that swapped arguments are caught.
type Op int32

// The built-in operators.
const (
	Sum Op = iota + 257
	Prod
	Min
	Max
	Avg
	LAnd
	LOr
	LXor
	BAnd
	BOr
	BXor
	MinLoc
	MaxLoc
	WrappedAvg
	FMin
	FMax
	// PremulSum is what the operators of commsvc_op_create_premul_sum stand for. Each rank has its own factor.
	PremulSum
)

var opNames = [...]string{
	"sum", "prod", "min", "max", "avg", "land", "lor", "lxor", "band", "bor", "bxor", "minloc", "maxloc",
	"wrapped_avg", "fmin", "fmax", "premul_sum",
}

// Ops lists the built-in operators.
func Ops() []Op { return span(Sum, FMax) }

// Selects reports whether o is a minimum or a maximum, whose result is one of its inputs.
func (o Op) Selects() bool { return o == Min || o == Max || o == FMin || o == FMax }

func (o Op) valid() bool { return o >= Sum && o <= PremulSum }

func (o Op) String() string {
	if !o.valid() {
		return fmt.Sprintf("operator %d", int32(o))
	}
	return opNames[o-Sum]
}
