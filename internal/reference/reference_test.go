package reference

import (
	"math"
	"testing"

	"github.com/stretchr/testify/assert"

	c "github.com/commsvc/commsvc/collectives"
)

// All else is checked against the reference, and that against values worked out from the formats' definitions.
func TestKnownResults(t *testing.T) {
	f32 := func(x float64) uint64 { return uint64(math.Float32bits(float32(x))) }
	pair := func(low, high uint64) uint64 { return low | high<<32 }
	const negativeZero, nan = 0x80000000, 0x7fc00000
	for _, known := range []struct {
		why  string
		t    c.Datatype
		op   c.Op
		in   []uint64
		want uint64
	}{
		{"sums wrap", c.Int8, c.Sum, []uint64{127, 1}, 0x80},
		{"products wrap", c.Uint16, c.Prod, []uint64{0xffff, 0xffff}, 1},
		{"signed order", c.Int8, c.Min, []uint64{1, 0xff}, 0xff},
		{"unsigned order", c.Uint8, c.Min, []uint64{1, 0xff}, 1},
		{"averages do not overflow", c.Uint64, c.Avg, []uint64{math.MaxUint64, math.MaxUint64 - 2}, math.MaxUint64 - 1},
		{"unless they are asked to", c.Int8, c.WrappedAvg, []uint64{100, 101}, 0xe5},
		{"averages round toward zero", c.Int8, c.Avg, []uint64{0xfd, 0}, 0xff},
		{"logical results are 0 or 1", c.Int32, c.LAnd, []uint64{2, 256}, 1},
		{"even alone", c.Int32, c.LXor, []uint64{256}, 1},
		{"bitwise", c.Byte, c.BXor, []uint64{0b110, 0b011}, 0b101},
		{"a sum of bools is their or", c.Bool, c.Sum, []uint64{1, 1, 0}, 1},
		{"rank order", c.Float32, c.Sum, []uint64{f32(1e8), f32(1), f32(-1e8)}, 0},
		{"one rounding", c.BFloat16, c.Sum, []uint64{0x4380, 0x3f80, 0x3f80, 0x3f80, 0x3f80}, 0x4382},
		{"2049 ties to even", c.Float16, c.Sum, []uint64{0x6800, 0x3c00}, 0x6800},
		{"2051 ties to even", c.Float16, c.Sum, []uint64{0x6801, 0x3c00}, 0x6802},
		{"65520 overflows", c.Float16, c.Sum, []uint64{0x7bff, 0x4c00}, 0x7c00},
		{"but not inside an average", c.Float16, c.Avg, []uint64{0x7bff, 0x7bff}, 0x7bff},
		{"subnormals are kept", c.Float32, c.Sum, []uint64{1, 1}, 2},
		{"464 rounds to 448", c.Float8E4M3, c.Sum, []uint64{0x7e, 0x58}, 0x7e},
		{"-480 is NaN", c.Float8E4M3, c.Sum, []uint64{0xfe, 0xe0}, 0x7f},
		{"1.5 times 1.5", c.Float8E4M3, c.Prod, []uint64{0x3c, 0x3c}, 0x41},
		{"e5m2 has infinity", c.Float8E5M2, c.Sum, []uint64{0xfb, 0xfb}, 0xfc},
		{"NaN wins", c.Float32, c.Max, []uint64{f32(math.Inf(1)), 0xffc00001}, nan},
		{"unless it is asked to lose", c.Float32, c.FMax, []uint64{0xffc00001, f32(-3), nan}, f32(-3)},
		{"unless it is asked to lose", c.Float16, c.FMin, []uint64{0x4200, 0x7c01}, 0x4200},
		{"but it may be alone", c.Float32, c.FMin, []uint64{0xffc00001, 0x7f800001}, nan},
		{"256 + 256 saturates", c.Float8E4M3Satfinite, c.Sum, []uint64{0x78, 0x78}, 0x7e},
		{"infinity saturates", c.Float8E5M2Satfinite, c.FMin, []uint64{0xfc, 0x3c}, 0xfb},
		{"NaN does not saturate", c.Float8E4M3Satfinite, c.Prod, []uint64{0xff, 0x78}, 0x7f},
		{"averages do not overflow", c.Float32, c.Avg, []uint64{f32(3e38), f32(3e38)}, f32(3e38)},
		{"averages do not overflow", c.BFloat16, c.Avg, []uint64{0xff7f, 0xff7f, 0xff7f}, 0xff7f},
		{"averages do not overflow", c.Complex64, c.Avg, []uint64{pair(f32(3e38), 1), pair(f32(3e38), 1)}, pair(f32(3e38), 1)},
		{"or underflow", c.Float64, c.Avg, []uint64{1, 1, 1}, 1},
		{"an infinite average", c.Float32, c.Avg, []uint64{f32(3e38), f32(3e38), f32(math.Inf(-1))}, f32(math.Inf(-1))},
		{"zeros are ordered", c.Float32, c.Min, []uint64{0, negativeZero}, negativeZero},
		{"zeros are ordered", c.Float32, c.Max, []uint64{negativeZero, 0}, 0},
		{"(1+2i)(3+4i)", c.Complex64, c.Prod, []uint64{pair(f32(1), f32(2)), pair(f32(3), f32(4))}, pair(f32(-5), f32(10))},
		{"the least index", c.Int32Int32, c.MaxLoc, []uint64{pair(7, 5), pair(7, 3), pair(6, 1)}, pair(7, 3)},
		{"NaN wins", c.Float32Int32, c.MinLoc, []uint64{pair(f32(-1), 0), pair(0x7f800001, 9)}, pair(nan, 9)},
	} {
		var inputs [][]byte
		for _, v := range known.in {
			inputs = append(inputs, make([]byte, known.t.Size()))
			put(inputs[len(inputs)-1], v)
		}
		assert.Equal(t, known.want, unsigned(Reduce(known.t, known.op, inputs)), "%v %v: %s", known.t, known.op, known.why)
	}
}
