package collectives

import (
	"fmt"
	"slices"
)

// Datatype is an element type, with the values of commsvc.h.
type Datatype int32

// The built-in datatypes.
const (
	Int8 Datatype = iota + 1
	Uint8
	Int16
	Uint16
	Int32
	Uint32
	Int64
	Uint64
	Float8E4M3
	Float8E5M2
	Float16
	BFloat16
	Float32
	Float64
	Complex64
	Complex128
	Bool
	Byte
	Float32Int32
	Float64Int32
	Int32Int32
	Int64Int32
	Float8E4M3Satfinite
	Float8E5M2Satfinite
)

var (
	logicalOps = []Op{LAnd, LOr, LXor}
	bitwiseOps = []Op{BAnd, BOr, BXor}
	complexOps = []Op{Sum, Prod, Avg}
	floatOps   = []Op{Sum, Prod, Min, Max, Avg, FMin, FMax}
	boolOps    = append(append([]Op{Sum, Prod, Min, Max}, logicalOps...), bitwiseOps...)
	integerOps = append(append([]Op{Sum, Prod, Min, Max, Avg, WrappedAvg}, logicalOps...), bitwiseOps...)
	pairOps    = []Op{MinLoc, MaxLoc}
)

var datatypes = [...]struct {
	name string
	size uint64
	ops  []Op
}{
	Int8:         {"int8", 1, integerOps},
	Uint8:        {"uint8", 1, integerOps},
	Int16:        {"int16", 2, integerOps},
	Uint16:       {"uint16", 2, integerOps},
	Int32:        {"int32", 4, integerOps},
	Uint32:       {"uint32", 4, integerOps},
	Int64:        {"int64", 8, integerOps},
	Uint64:       {"uint64", 8, integerOps},
	Float8E4M3:   {"float8_e4m3", 1, floatOps},
	Float8E5M2:   {"float8_e5m2", 1, floatOps},
	Float16:      {"float16", 2, floatOps},
	BFloat16:     {"bfloat16", 2, floatOps},
	Float32:      {"float32", 4, floatOps},
	Float64:      {"float64", 8, floatOps},
	Complex64:    {"complex64", 8, complexOps},
	Complex128:   {"complex128", 16, complexOps},
	Bool:         {"bool", 1, boolOps},
	Byte:         {"byte", 1, bitwiseOps},
	Float32Int32: {"float32_int32", 8, pairOps},
	Float64Int32: {"float64_int32", 16, pairOps},
	Int32Int32:   {"int32_int32", 8, pairOps},
	Int64Int32:   {"int64_int32", 16, pairOps},

	Float8E4M3Satfinite: {"float8_e4m3_satfinite", 1, floatOps},
	Float8E5M2Satfinite: {"float8_e5m2_satfinite", 1, floatOps},
}

// Datatypes lists the built-in datatypes.
func Datatypes() []Datatype { return span(Int8, Float8E5M2Satfinite) }

// Check returns an error unless t is a datatype.
func (t Datatype) Check() error {
	if !t.Known() {
		return fmt.Errorf("%d is not a datatype: pass a constant such as COMMSVC_FLOAT32", int32(t))
	}
	return nil
}

// Known reports whether t passes Check.
func (t Datatype) Known() bool { return t >= Int8 && int(t) < len(datatypes) }

// Size returns the bytes of one element, padding included. t must pass Check.
func (t Datatype) Size() uint64 { return datatypes[t].size }

// Unsaturated returns the datatype with the same encoding whose results do not saturate. For most, that is t.
func (t Datatype) Unsaturated() Datatype {
	switch t {
	case Float8E4M3Satfinite:
		return Float8E4M3
	case Float8E5M2Satfinite:
		return Float8E5M2
	}
	return t
}

// Takes reports whether op is defined on t, which must pass Check.
func (t Datatype) Takes(op Op) bool {
	return slices.Contains(t.Ops(), op) || op == PremulSum && t.Unsaturated() <= Complex128
}

// Ops lists the built-in operators that are defined on t, which must pass Check.
func (t Datatype) Ops() []Op { return datatypes[t].ops }

func (t Datatype) String() string {
	if t.Check() != nil {
		return fmt.Sprintf("datatype %d", int32(t))
	}
	return datatypes[t].name
}

func span[T ~int32](first, last T) []T {
	var all []T
	for v := first; v <= last; v++ {
		all = append(all, v)
	}
	return all
}
