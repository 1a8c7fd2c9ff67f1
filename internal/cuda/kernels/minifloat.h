/* Conversions between float32 and the floats of 8 and 16 bits, for the CPU and the GPU alike.
 * They select instead of branching, so that a C compiler can vectorise loops over them. */
#ifndef COMMSVC_MINIFLOAT_H
#define COMMSVC_MINIFLOAT_H

#include <stdint.h>
#include <string.h>

#ifdef __CUDACC__
#define INLINE static __device__ __forceinline__
#else
#define INLINE static inline __attribute__((always_inline))
#endif

#define BIT_CAST(name, From, To)  \
    INLINE To name(From from) {   \
        To to;                    \
        memcpy(&to, &from, sizeof to); \
        return to;                \
    }
BIT_CAST(float_bits, float, uint32_t)
BIT_CAST(bits_float, uint32_t, float)
BIT_CAST(double_bits, double, uint64_t)
BIT_CAST(bits_double, uint64_t, double)

#define FLOAT_SIGN 0x80000000u
#define FLOAT_INF 0x7f800000u
#define FLOAT_NAN 0x7fc00000u
#define DOUBLE_NAN 0x7ff8000000000000ull

/* Below, a format has a sign, e exponent bits and m mantissa bits. */

INLINE uint32_t exponent_gap(int e) { return 127u - ((1u << (e - 1)) - 1); }

/* The bits of the float32 that equals a magnitude, reading the top exponent like any other. Placed
 * in a float32's fields it is too small by the gap between the biases, subnormal or not. */
INLINE uint32_t widen_magnitude(uint32_t magnitude, int e, int m) {
    return float_bits(bits_float(magnitude << (23 - m)) * bits_float((127 + exponent_gap(e)) << 23));
}

/* The magnitude nearest to |x|, ties to even, with no upper bound. */
INLINE uint32_t round_magnitude(float x, int e, int m) {
    uint32_t bits = float_bits(x) & ~FLOAT_SIGN, gap = exponent_gap(e), cut = 23 - m;
    uint32_t normal = (bits - (gap << 23) + (1u << (cut - 1)) - 1 + ((bits >> cut) & 1)) >> cut;
    /* The last place of this power of two is the least subnormal, so adding it does the rounding. */
    uint32_t anchor = (gap + 1 + cut) << 23;
    uint32_t subnormal = float_bits(bits_float(bits) + bits_float(anchor)) - anchor;
    return bits < (gap + 1) << 23 ? subnormal : normal;
}

INLINE float widen_ieee(uint32_t code, int e, int m) {
    uint32_t magnitude = code & ((1u << (e + m)) - 1), inf = ((1u << e) - 1) << m;
    uint32_t bits = widen_magnitude(magnitude, e, m) | (magnitude >= inf ? FLOAT_INF : 0);
    return bits_float(bits | (code >> (e + m)) << 31);
}

/* Below, `saturate` is 1 if what lies beyond the largest number becomes that number, and else 0. Only
 * the 8-bit floats are ever asked to. */

INLINE uint32_t narrow_ieee(float x, int e, int m, uint32_t saturate) {
    uint32_t magnitude = round_magnitude(x, e, m), inf = ((1u << e) - 1) << m, most = inf - saturate;
    uint32_t code = (magnitude < most ? magnitude : most) | (float_bits(x) >> 31) << (e + m);
    return x != x ? inf | 1u << (m - 1) : code;
}

/* e4m3 has no infinity, and one magnitude for NaN. */
INLINE float widen_float8_e4m3(uint8_t code) {
    uint32_t magnitude = code & 0x7fu;
    uint32_t bits = widen_magnitude(magnitude, 4, 3) | (magnitude == 0x7f ? FLOAT_NAN : 0);
    return bits_float(bits | (uint32_t)(code >> 7) << 31);
}

INLINE uint8_t narrow_float8_e4m3(float x, uint32_t saturate) {
    uint32_t magnitude = round_magnitude(x, 4, 3), most = x != x ? 0x7f : 0x7f - saturate;
    magnitude = magnitude < most ? magnitude : most;
    return (uint8_t)(magnitude < 0x7f ? magnitude | (float_bits(x) >> 31) << 7 : 0x7f);
}

#ifdef __CUDA_ARCH__
INLINE float widen_float16(uint16_t code) {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(code));
    return x;
}

INLINE uint16_t narrow_float16(float x) {
    uint16_t code;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(code) : "f"(x));
    return x != x ? 0x7e00 : code;
}
#else
INLINE float widen_float16(uint16_t code) { return widen_ieee(code, 5, 10); }
INLINE uint16_t narrow_float16(float x) { return (uint16_t)narrow_ieee(x, 5, 10, 0); }
#endif

/* e5m2 is the upper half of a float16, and bfloat16 the upper half of a float32. */
INLINE float widen_float8_e5m2(uint8_t code) { return widen_float16((uint16_t)(code << 8)); }
INLINE uint8_t narrow_float8_e5m2(float x, uint32_t saturate) { return (uint8_t)narrow_ieee(x, 5, 2, saturate); }
INLINE float widen_bfloat16(uint16_t code) { return bits_float((uint32_t)code << 16); }

INLINE uint16_t narrow_bfloat16(float x) {
    uint32_t bits = float_bits(x);
    return (uint16_t)((x != x ? FLOAT_NAN : bits + 0x7fff + ((bits >> 16) & 1)) >> 16);
}

/* The wide floats have nothing to round, but their NaNs become the canonical one too. */
INLINE float widen_float32(float x) { return x; }
INLINE float narrow_float32(float x) { return x != x ? bits_float(FLOAT_NAN) : x; }
INLINE double widen_float64(double x) { return x; }
INLINE double narrow_float64(double x) { return x != x ? bits_double(DOUBLE_NAN) : x; }

#endif
