/* The arithmetic of every reduction. The CPU and GPU kernels both compile it, which is why they
 * give the same bits. Compile it without fused multiply-add and without flush to zero.
 *
 * A format F has an element type, an accumulator type, and three functions:
 *
 *   F_load(element)           gives an accumulator
 *   F_combine(op, a, b)       folds the next rank's accumulator b into a
 *   F_store(op, a, ranks)     gives the element of the result; only this `op` may have OP_SATURATES
 *
 * The formats with partials also have F_finish(op, a, task), which is F_store for a task of program.h.
 */
#ifndef COMMSVC_ARITHMETIC_H
#define COMMSVC_ARITHMETIC_H

#include "../../../include/commsvc.h"
#include "minifloat.h"
#include "program.h"

/* The operators of each family of formats, as lists for a macro X(op, ...). */
#define PROD_OPS(X, ...) X(COMMSVC_PROD, __VA_ARGS__)
#define MEAN_OPS(X, ...) X(COMMSVC_AVG, __VA_ARGS__) X(COMMSVC_WRAPPED_AVG, __VA_ARGS__)
#define PAIR_OPS(X, ...) X(COMMSVC_MINLOC, __VA_ARGS__) X(COMMSVC_MAXLOC, __VA_ARGS__)
#define REAL_OPS(X, ...) \
    X(COMMSVC_SUM, __VA_ARGS__) X(COMMSVC_PROD, __VA_ARGS__) \
    X(COMMSVC_MIN, __VA_ARGS__) X(COMMSVC_MAX, __VA_ARGS__)
#define AVG_OPS(X, ...) X(COMMSVC_AVG, __VA_ARGS__)
#define FLOAT_OPS(X, ...) REAL_OPS(X, __VA_ARGS__) X(COMMSVC_FMIN, __VA_ARGS__) X(COMMSVC_FMAX, __VA_ARGS__)
#define SHORT_RANGE_OPS(X, ...) FLOAT_OPS(X, __VA_ARGS__) AVG_OPS(X, __VA_ARGS__)
#define SIGNED_OPS(X, ...) X(COMMSVC_MIN, __VA_ARGS__) X(COMMSVC_MAX, __VA_ARGS__)
#define UNSIGNED_OPS(X, ...) \
    REAL_OPS(X, __VA_ARGS__) \
    X(COMMSVC_LAND, __VA_ARGS__) X(COMMSVC_LOR, __VA_ARGS__) X(COMMSVC_LXOR, __VA_ARGS__) \
    X(COMMSVC_BAND, __VA_ARGS__) X(COMMSVC_BOR, __VA_ARGS__) X(COMMSVC_BXOR, __VA_ARGS__)

/* Every format, for a macro X(F, its operators). The engine maps each valid pair of a datatype and
 * an operator to one of these by name. */
#define FORMATS(X) \
    X(uint8, UNSIGNED_OPS) X(uint16, UNSIGNED_OPS) X(uint32, UNSIGNED_OPS) X(uint64, UNSIGNED_OPS) \
    X(int8, SIGNED_OPS) X(int16, SIGNED_OPS) X(int32, SIGNED_OPS) X(int64, SIGNED_OPS) \
    X(mean_uint8, MEAN_OPS) X(mean_uint16, MEAN_OPS) X(mean_uint32, MEAN_OPS) \
    X(mean_uint64, MEAN_OPS) X(mean_int8, MEAN_OPS) X(mean_int16, MEAN_OPS) \
    X(mean_int32, MEAN_OPS) X(mean_int64, MEAN_OPS) \
    X(float8_e4m3, SHORT_RANGE_OPS) X(float8_e5m2, SHORT_RANGE_OPS) X(float16, SHORT_RANGE_OPS) \
    X(bfloat16, FLOAT_OPS) X(float32, FLOAT_OPS) X(float64, FLOAT_OPS) \
    X(mean_bfloat16, AVG_OPS) X(mean_float32, AVG_OPS) X(mean_float64, AVG_OPS) \
    X(complex64, PROD_OPS) X(complex128, PROD_OPS) \
    X(float32_int32, PAIR_OPS) X(float64_int32, PAIR_OPS) \
    X(int32_int32, PAIR_OPS) X(int64_int32, PAIR_OPS)

/* The formats that have a pre-multiplied sum, for a macro X(F). It is the sum of F_load(element) *
 * F_factor(factor), and has kernels of its own so that the other operators do not pay for it. */
#define PREMUL_FORMATS(X) \
    X(uint8) X(uint16) X(uint32) X(uint64) \
    X(float8_e4m3) X(float8_e5m2) X(float16) X(bfloat16) X(float32) X(float64)

/* The formats whose partials, which nodes exchange, need kernels of their own, for a macro X(F, its
 * operators). A partial is an F_acc. For other formats and operators, an element serves as one. */
#define FLOAT_PARTIAL_OPS(X, ...) X(COMMSVC_SUM, __VA_ARGS__) X(COMMSVC_PROD, __VA_ARGS__)
#define MEAN_PARTIAL_OPS(X, ...) X(COMMSVC_SUM, __VA_ARGS__)
#define PARTIAL_FORMATS(X) \
    X(mean_uint8, MEAN_PARTIAL_OPS) X(mean_uint16, MEAN_PARTIAL_OPS) X(mean_uint32, MEAN_PARTIAL_OPS) \
    X(mean_uint64, MEAN_PARTIAL_OPS) X(mean_int8, MEAN_PARTIAL_OPS) X(mean_int16, MEAN_PARTIAL_OPS) \
    X(mean_int32, MEAN_PARTIAL_OPS) X(mean_int64, MEAN_PARTIAL_OPS) \
    X(float8_e4m3, FLOAT_PARTIAL_OPS) X(float8_e5m2, FLOAT_PARTIAL_OPS) X(float16, FLOAT_PARTIAL_OPS) \
    X(bfloat16, FLOAT_PARTIAL_OPS) X(float32, FLOAT_PARTIAL_OPS) X(float64, FLOAT_PARTIAL_OPS)

/* Averages are sums until they are finished. */
#define TASK_FOLDS(task) (OPERATOR(task) == COMMSVC_PROD ? COMMSVC_PROD : COMMSVC_SUM)

/* ---- Integers ---- */

/* `Wrap` is an unsigned type that C does not promote, so that overflow wraps. */
#define INTEGER(F, T, Wrap)                                     \
    typedef T F##_element;                                      \
    typedef T F##_acc;                                          \
    INLINE T F##_load(T x) { return x; }                        \
    INLINE T F##_factor(double x) { return (T)(int64_t)x; }     \
    INLINE T F##_combine(int op, T a, T b) {                    \
        switch (op) {                                           \
        case COMMSVC_SUM: return (T)((Wrap)a + (Wrap)b);        \
        case COMMSVC_PROD: return (T)((Wrap)a * (Wrap)b);       \
        case COMMSVC_MIN: return b < a ? b : a;                 \
        case COMMSVC_MAX: return b > a ? b : a;                 \
        case COMMSVC_LAND: return (T)((a != 0) & (b != 0));     \
        case COMMSVC_LXOR: return (T)((a != 0) ^ (b != 0));     \
        case COMMSVC_BAND: return (T)(a & b);                   \
        case COMMSVC_BXOR: return (T)(a ^ b);                   \
        default: return (T)(a | b);                             \
        }                                                       \
    }                                                           \
    INLINE T F##_store(int op, T a, int ranks) {                \
        (void)ranks;                                            \
        return op >= COMMSVC_LAND && op <= COMMSVC_LXOR ? (T)(a != 0) : a; \
    }

/* An average sums in a type that is wide enough for 32,768 ranks. */
#define MEAN(F, T, Wide)                                        \
    typedef T F##_element;                                      \
    typedef Wide F##_acc;                                       \
    INLINE Wide F##_load(T x) { return x; }                     \
    /* An average has no factors. */                            \
    INLINE Wide F##_factor(double x) { return (void)x, 1; }     \
    INLINE Wide F##_combine(int op, Wide a, Wide b) {           \
        (void)op;                                               \
        return a + b;                                           \
    }                                                           \
    INLINE T F##_store(int op, Wide a, int ranks) {             \
        if (op == COMMSVC_WRAPPED_AVG) a = (T)a;                \
        return (T)(a / (Wide)ranks);                            \
    }                                                           \
    INLINE T F##_finish(int op, Wide a, int task) { return F##_store(op, a, TASK_RANKS(task)); }

#define INTEGERS(bits, Wrap, Signed, Unsigned)  \
    INTEGER(int##bits, int##bits##_t, Wrap)     \
    INTEGER(uint##bits, uint##bits##_t, Wrap)   \
    MEAN(mean_int##bits, int##bits##_t, Signed) \
    MEAN(mean_uint##bits, uint##bits##_t, Unsigned)

INTEGERS(8, uint32_t, int32_t, uint32_t)
INTEGERS(16, uint32_t, int32_t, uint32_t)
INTEGERS(32, uint32_t, int64_t, uint64_t)
INTEGERS(64, uint64_t, __int128_t, __uint128_t)

/* ---- Floats ---- */

/* T_ahead says whether b is a number that strictly beats the number a for the least (or else the greatest)
 * value, with -0 less than +0. In T_beats, NaN also beats every number. */
#define BEATS(T, Signed)                                                                            \
    INLINE int T##_ahead(int least, T a, T b) {                                                     \
        T low = least ? b : a, high = least ? a : b;                                                \
        return (low < high) | ((low == high) & ((Signed)T##_bits(low) < (Signed)T##_bits(high)));   \
    }                                                                                               \
    INLINE int T##_beats(int least, T a, T b) { return T##_ahead(least, a, b) | ((b != b) & (a == a)); }
BEATS(float, int32_t)
BEATS(double, int64_t)

/* These call the function that rounds to format F. */
#define ROUND(F, op, a) narrow_##F(a)
#define ROUND_OR_SATURATE(F, op, a) narrow_##F(a, ((op) & OP_SATURATES) != 0)

/* `averages` says whether the format has COMMSVC_AVG among its own operators. */
#define FLOAT(F, T, Acc, round, averages)                                        \
    typedef T F##_element;                                                       \
    typedef Acc F##_acc;                                                         \
    INLINE Acc F##_load(T x) { return widen_##F(x); }                            \
    INLINE Acc F##_factor(double x) { return (Acc)x; }                           \
    INLINE Acc F##_combine(int op, Acc a, Acc b) {                               \
        switch (op) {                                                            \
        case COMMSVC_PROD: return a * b;                                         \
        case COMMSVC_MIN: return Acc##_beats(1, a, b) ? b : a;                   \
        case COMMSVC_MAX: return Acc##_beats(0, a, b) ? b : a;                   \
        case COMMSVC_FMIN: return Acc##_ahead(1, a, b) | (a != a) ? b : a;       \
        case COMMSVC_FMAX: return Acc##_ahead(0, a, b) | (a != a) ? b : a;       \
        default: return a + b;                                                   \
        }                                                                        \
    }                                                                            \
    INLINE T F##_store(int op, Acc a, int ranks) {                               \
        int divides = averages && OPERATOR(op) == COMMSVC_AVG;                   \
        return round(F, op, divides ? a / (Acc)ranks : a);                       \
    }                                                                            \
    INLINE T F##_finish(int op, Acc a, int task) {                               \
        Acc divisor = (Acc)TASK_RANKS(task) / (Acc)(1 << TASK_HALVINGS(task));   \
        return round(F, op, OPERATOR(op) == COMMSVC_AVG ? a / divisor : a);      \
    }

FLOAT(float8_e4m3, uint8_t, float, ROUND_OR_SATURATE, 1)
FLOAT(float8_e5m2, uint8_t, float, ROUND_OR_SATURATE, 1)
FLOAT(float16, uint16_t, float, ROUND, 1)
FLOAT(bfloat16, uint16_t, float, ROUND, 0)
FLOAT(float32, float, float, ROUND, 0)
FLOAT(float64, double, double, ROUND, 0)

/* ---- Averages of the floats whose sum could overflow its accumulator ---- */

/* Scaled by this, the values of 65,536 ranks have a finite sum. */
#define MEAN_SCALE (1.0f / 65536)

/* Float32 has 16 more bits than bfloat16, so the scaling is exact even for subnormals. */
typedef uint16_t mean_bfloat16_element;
typedef float mean_bfloat16_acc;
INLINE float mean_bfloat16_load(uint16_t x) { return widen_bfloat16(x) * MEAN_SCALE; }
INLINE float mean_bfloat16_combine(int op, float a, float b) { return (void)op, a + b; }
INLINE uint16_t mean_bfloat16_store(int op, float a, int ranks) {
    return (void)op, narrow_bfloat16(a / ((float)ranks * MEAN_SCALE));
}

/* Scaling would round the smallest values of these, so the scaled sum counts only if the plain one is not finite. */
#define FLOAT_MEAN(F, T, narrow)                                                       \
    typedef T F##_element;                                                             \
    typedef struct { T sum, scaled; } F##_acc;                                         \
    INLINE F##_acc F##_load(T x) {                                                     \
        F##_acc c = {x, x * MEAN_SCALE};                                               \
        return c;                                                                      \
    }                                                                                  \
    INLINE F##_acc F##_combine(int op, F##_acc a, F##_acc b) {                         \
        F##_acc c = {a.sum + b.sum, a.scaled + b.scaled};                              \
        (void)op;                                                                      \
        return c;                                                                      \
    }                                                                                  \
    INLINE T F##_store(int op, F##_acc a, int ranks) {                                 \
        int finite = a.sum - a.sum == 0;                                               \
        (void)op;                                                                      \
        return narrow((finite ? a.sum : a.scaled) / ((T)ranks * (finite ? 1 : MEAN_SCALE))); \
    }

FLOAT_MEAN(mean_float32, float, narrow_float32)
FLOAT_MEAN(mean_float64, double, narrow_float64)

/* ---- Complex products. Sums and averages are those of twice as many floats. ---- */

#define COMPLEX(F, T, narrow)                                                \
    typedef struct { T re, im; } F##_element;                                \
    typedef F##_element F##_acc;                                             \
    INLINE F##_acc F##_load(F##_element x) { return x; }                     \
    INLINE F##_acc F##_combine(int op, F##_acc a, F##_acc b) {               \
        F##_acc c = {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};  \
        (void)op;                                                            \
        return c;                                                            \
    }                                                                        \
    INLINE F##_element F##_store(int op, F##_acc a, int ranks) {             \
        F##_element c = {narrow(a.re), narrow(a.im)};                        \
        (void)op, (void)ranks;                                               \
        return c;                                                            \
    }

COMPLEX(complex64, float, narrow_float32)
COMPLEX(complex128, double, narrow_float64)

/* ---- Pairs of a value and an index ---- */

INLINE int integer_beats(int least, int64_t a, int64_t b) { return least ? b < a : b > a; }

/* `Index` covers the index and the padding behind it, which a result has as zeros. That takes a
 * little-endian machine, as every host of a CUDA device is. */
#define PAIR(F, T, Index, beats, narrow)                                            \
    typedef struct { T value; Index index; } F##_element;                           \
    typedef F##_element F##_acc;                                                    \
    INLINE F##_acc F##_load(F##_element x) { return x; }                            \
    INLINE F##_acc F##_combine(int op, F##_acc a, F##_acc b) {                      \
        int least = op == COMMSVC_MINLOC, earlier = (int32_t)b.index < (int32_t)a.index; \
        int take = beats(least, a.value, b.value) | (earlier & !beats(least, b.value, a.value)); \
        F##_acc c = {take ? b.value : a.value, take ? b.index : a.index};           \
        return c;                                                                   \
    }                                                                               \
    INLINE F##_element F##_store(int op, F##_acc a, int ranks) {                    \
        F##_element c = {narrow(a.value), (uint32_t)a.index};                       \
        (void)op, (void)ranks;                                                      \
        return c;                                                                   \
    }

PAIR(float32_int32, float, uint32_t, float_beats, narrow_float32)
PAIR(float64_int32, double, uint64_t, double_beats, narrow_float64)
PAIR(int32_int32, int32_t, uint32_t, integer_beats, int32_load)
PAIR(int64_int32, int64_t, uint64_t, integer_beats, int64_load)

#endif
