package collectives

import (
	"fmt"
	"math"
)

// Factor is what one rank multiplies its values by, in a PremulSum.
type Factor struct {
	Value float64
	// Addr, unless it is 0, is where the factor lies when the operation starts. Value then does not count.
	Addr uintptr
}

// checkFactor returns an error unless t, which takes PremulSum, can be multiplied by the factor.
func (t Datatype) checkFactor(factor float64) error {
	if t <= Uint64 && (factor != math.Trunc(factor) || math.Abs(factor) > 1<<53) {
		return fmt.Errorf("on %v the factor must be a whole number from -2^53 to 2^53, not %v", t, factor)
	}
	return nil
}

// FactorType returns the datatype of a factor in memory: t, or if that is complex, the type of its parts.
func (t Datatype) FactorType() Datatype {
	switch t {
	case Complex64:
		return Float32
	case Complex128:
		return Float64
	}
	return t.Unsaturated()
}

// DecodeFactor reads a factor for t, which takes PremulSum, from the low bytes of a word.
func (t Datatype) DecodeFactor(bits uint64) (float64, error) {
	switch t.FactorType() {
	case Float8E4M3:
		return widen(bits, 4, 3, false), nil
	case Float8E5M2:
		return widen(bits, 5, 2, true), nil
	case Float16:
		return widen(bits, 5, 10, true), nil
	case BFloat16:
		return widen(bits, 8, 7, true), nil
	case Float32:
		return float64(math.Float32frombits(uint32(bits))), nil
	case Float64:
		return math.Float64frombits(bits), nil
	}
	// Integers wrap, so a signed factor gives the same bits as an unsigned one.
	unused := 64 - 8*t.Size()
	whole := int64(bits<<unused) >> unused
	if whole < -1<<53 || whole > 1<<53 {
		return 0, fmt.Errorf("on %v the factor must be from -2^53 to 2^53, not %d", t, whole)
	}
	return float64(whole), nil
}

// widen decodes a float that is laid out as IEEE's are. One without infinity has NaN only where all bits are set.
func widen(bits uint64, exponentBits, fractionBits int, hasInfinity bool) float64 {
	top, one := uint64(1)<<exponentBits-1, uint64(1)<<fractionBits
	exponent, fraction := bits>>fractionBits&top, bits&(one-1)
	sign := 1 - 2*float64(bits>>(exponentBits+fractionBits)&1)
	switch {
	case exponent == top && hasInfinity && fraction == 0:
		return math.Inf(int(sign))
	case exponent == top && (hasInfinity || fraction == one-1):
		return math.NaN()
	case exponent > 0:
		fraction += one
	}
	return sign * math.Ldexp(float64(fraction), int(max(exponent, 1))-int(top/2)-fractionBits)
}
