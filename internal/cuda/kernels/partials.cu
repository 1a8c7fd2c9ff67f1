// The kernels for the stages of a reduction across nodes whose partials are not elements. They are a module
// of their own, so that a job on one node does not load them.
//
// A step's length is that of its elements. A thread owns 16 bytes of those, and their partials.
//
// `make generate` compiles this file to partials.ptx.
#include "arithmetic.h"
#include "threads.h"

template <class F> struct Partials {
    using Element = typename F::Element;
    using Acc = typename F::Acc;
    static constexpr int count = PROGRAM_CHUNK / sizeof(Element), chunks = sizeof(Acc) / sizeof(Element);
    Acc lane[count];

    // Returns the i-th 16 bytes of the partials of a share.
    INLINE Share part(Share share, int i) {
        return share_of(share.offset / PROGRAM_CHUNK * chunks + i, (share.offset + share.bytes) * chunks);
    }

    __device__ __forceinline__ Partials(const program &p, uint32_t source, uint64_t block, Share share) {
        if (TASK_FORM(p.op) != FORM_BEGINS) {
            Chunk c[chunks];
#pragma unroll
            for (int i = 0; i < chunks; i++) c[i] = load(block, part(share, i));
            memcpy(lane, c, sizeof c);
            return;
        }
        Element elements[count];
        Chunk c = load(block, share);
        memcpy(elements, &c, sizeof c);
#pragma unroll
        for (int i = 0; i < count; i++) {
            lane[i] = F::load(elements[i]);
            if (p.factors) lane[i] = F::scale(lane[i], bits_double(p.words[source]));
        }
    }

    __device__ __forceinline__ void write(const program &p, uint64_t block, Share share) const {
        Chunk c[chunks];
        if (TASK_FORM(p.op) != FORM_FINISHES) {
            memcpy(c, lane, sizeof c);
#pragma unroll
            for (int i = 0; i < chunks; i++) store(block, part(share, i), c[i]);
            return;
        }
        Element elements[count];
#pragma unroll
        for (int i = 0; i < count; i++) elements[i] = F::finish(lane[i], p.op);
        memcpy(c, elements, sizeof elements);
        store(block, share, c[0]);
    }
};

// Each step has one destination.
template <class F> INLINE void combine_partials(const program &p) {
    for (Step step = {0, 0, p.factors, 0}; step.end < p.length;) {
        step = step_at(p, step.end);
        Share share = share_at(my_offset(p), step.bytes);
        if (!share.bytes) continue;
        Partials<F> total(p, 0, p.words[step.from], share);
#pragma unroll 1
        for (uint32_t s = step.from + 1; s < step.to; s++) {
            Partials<F> next(p, s - step.from, p.words[s], share);
#pragma unroll
            for (int i = 0; i < total.count; i++) total.lane[i] = F::combine(TASK_FOLDS(p.op), total.lane[i], next.lane[i]);
        }
        total.write(p, p.words[step.to], share);
    }
}

#define PARTIAL_KERNEL(F, OPS)                                                                 \
    struct partial_format_##F {                                                                \
        using Element = F##_element;                                                           \
        using Acc = F##_acc;                                                                   \
        INLINE Acc load(Element x) { return F##_load(x); }                                     \
        INLINE Acc scale(Acc a, double factor) { return a * F##_factor(factor); }              \
        INLINE Acc combine(int op, Acc a, Acc b) { return F##_combine(op, a, b); }             \
        INLINE Element finish(Acc a, int task) { return F##_finish(TASK_OP(task), a, task); }  \
    };                                                                                         \
    KERNEL(partial_##F, program) { combine_partials<partial_format_##F>(p); }

PARTIAL_FORMATS(PARTIAL_KERNEL)
