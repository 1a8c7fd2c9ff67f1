// The kernels that run plans. One launch runs a whole plan over every rank's buffers.
//
// A thread owns the same 16 bytes of every block and takes the steps in order, reading a step's
// sources before it writes. So the in-place forms need no synchronisation between threads.
//
// `make generate` compiles this file to kernels.ptx.
#include "arithmetic.h"
#include "gate.h"
#include "strided.h"

INLINE void store_all(const program &p, Step step, Share share, Chunk c) {
#pragma unroll 1
    for (uint32_t i = step.to; i < step.end; i++) store(p.words[i], share, c);
}

// Asks early for bytes that a later thread will load. A thread's own loads are too few to keep the memory busy.
INLINE void prefetch_sources(const program &p, Step step, uint64_t offset) {
#pragma unroll 1
    for (uint32_t i = step.from; offset < step.bytes && i < step.to; i++) PREFETCH(p.words[i] + offset);
}

// Calls run(step, share) for each of this thread's shares. A launch may have fewer blocks than tiles.
// The offset is the only counter: one more spills a register, which costs a tenth of the bandwidth.
template <class Run> INLINE void run_program(const program &p, Run run) {
    uint64_t offset = enter(p) ? my_offset(p) : p.end;
    for (; offset < p.end; offset += (uint64_t)gridDim.x * PROGRAM_TILE)
        for (Step step = {0, 0, p.factors, 0}; step.end < p.length;) {
            step = step_at(p, step.end);
            Share share = share_at(offset, step.bytes);
            if (p.ahead && offset % PREFETCH_BYTES == 0) prefetch_sources(p, step, offset + p.ahead);
            if (share.bytes) run(step, share);
        }
    leave(p);
}

// Steps with one source are copies, and those with two are exchanges.
KERNEL(move, program) {
    run_program(p, [&](Step step, Share share) {
        Chunk first = load(p.words[step.from], share);
        if (step.to - step.from == 1) {
            store_all(p, step, share, first);
        } else {
            store(p.words[step.to + 1], share, load(p.words[step.from + 1], share));
            store(p.words[step.to], share, first);
        }
    });
}

// Returns the address of the byte that is `at` bytes into a copy.
INLINE uint64_t locate(const strided_side &side, uint64_t at) {
    if (!side.count[0]) return side.address + at;
    at += side.offset;
    uint64_t index = at / side.run, address = side.address + (at - index * side.run);
#pragma unroll
    for (int d = 0; d < STRIDED_DIMS; d++) {
        // The outermost dimension needs no division, which is most of a thread's work.
        if (d == STRIDED_DIMS - 1 || !side.count[d + 1]) return address + index * side.stride[d];
        uint64_t outer = index / side.count[d];
        address += (index - outer * side.count[d]) * side.stride[d];
        index = outer;
    }
    return address;
}

// Neighbouring threads take neighbouring words of the packed form, so long runs are coalesced.
KERNEL(move_strided, strided_copy) {
    uint64_t at = my_number() * p.word;
    if (at >= p.bytes) return;
    uint64_t from = locate(p.from, at), to = locate(p.to, at);
    switch (p.word) {
    case 1: *(uint8_t *)to = *(const uint8_t *)from; break;
    case 2: *(uint16_t *)to = *(const uint16_t *)from; break;
    case 4: *(uint32_t *)to = *(const uint32_t *)from; break;
    case 8: *(uint64_t *)to = *(const uint64_t *)from; break;
    default: *(Chunk *)to = *(const Chunk *)from;
    }
}

// A chunk's elements, as accumulators of format F.
template <class F> struct Lanes {
    static constexpr int count = PROGRAM_CHUNK / sizeof(typename F::Element);
    typename F::Acc lane[count];

    __device__ __forceinline__ Lanes(const program &p, uint32_t source, Chunk c) {
        typename F::Element elements[count];
        memcpy(elements, &c, sizeof c);
#pragma unroll
        for (int i = 0; i < count; i++) lane[i] = F::load(p, source, elements[i]);
    }

    __device__ __forceinline__ void combine(int op, const Lanes &next) {
#pragma unroll
        for (int i = 0; i < count; i++) lane[i] = F::combine(op, lane[i], next.lane[i]);
    }

    __device__ __forceinline__ Chunk result(int op, int ranks) const {
        typename F::Element elements[count];
#pragma unroll
        for (int i = 0; i < count; i++) elements[i] = F::store(op, lane[i], ranks);
        Chunk c;
        memcpy(&c, elements, sizeof c);
        return c;
    }
};

template <class F> INLINE void reduce(const program &p) {
    run_program(p, [&](Step step, Share share) {
        // Each load is issued before the previous one is used, so that two are always in flight.
        Chunk current = load(p.words[step.from], share), next = current;
        if (step.from + 1 < step.to) next = load(p.words[step.from + 1], share);
        Lanes<F> total(p, 0, current);
#pragma unroll 1
        for (uint32_t i = step.from + 2; i <= step.to; i++) {
            current = next;
            if (i < step.to) next = load(p.words[i], share);
            F::fold(OPERATOR(p.op), total, Lanes<F>(p, i - 1 - step.from, current));
        }
        // A sum has nothing to finish, and that is known once a chunk. Bytes that accumulate in words
        // take so much code to narrow that their kernels have only one copy of it.
        constexpr bool widened_bytes = sizeof(typename F::Element) == 1 && sizeof(typename F::Acc) > 1;
        bool plain = !widened_bytes && p.op == COMMSVC_SUM;
        int ranks = (int)(step.to - step.from);
        store_all(p, step, share, plain ? total.result(COMMSVC_SUM, ranks) : total.result(p.op, ranks));
    });
}

// The operator is chosen once a chunk, outside the loop over its elements.
#define FOLD_CASE(OP, total, next) case OP: total.combine(OP, next); break;

#define REDUCE_KERNEL(F, OPS)                                                            \
    struct format_##F {                                                                  \
        using Element = F##_element;                                                     \
        using Acc = F##_acc;                                                             \
        INLINE Acc load(const program &, uint32_t, Element x) { return F##_load(x); }    \
        INLINE Acc combine(int op, Acc a, Acc b) { return F##_combine(op, a, b); }       \
        INLINE Element store(int op, Acc a, int ranks) { return F##_store(op, a, ranks); } \
        template <class L> INLINE void fold(int op, L &total, const L &next) {           \
            switch (op) { OPS(FOLD_CASE, total, next) }                                  \
        }                                                                                \
    };                                                                                   \
    KERNEL(reduce_##F, program) { reduce<format_##F>(p); }

FORMATS(REDUCE_KERNEL)

#define PREMUL_KERNEL(F)                                                                 \
    struct format_premul_##F : format_##F {                                              \
        INLINE Acc load(const program &p, uint32_t source, Element x) {                  \
            return F##_combine(COMMSVC_PROD, F##_load(x), F##_factor(bits_double(p.words[source]))); \
        }                                                                                \
        INLINE Element store(int op, Acc a, int ranks) {                                 \
            return F##_store(COMMSVC_SUM | (op & OP_SATURATES), a, ranks);               \
        }                                                                                \
        template <class L> INLINE void fold(int, L &total, const L &next) {              \
            total.combine(COMMSVC_SUM, next);                                            \
        }                                                                                \
    };                                                                                   \
    KERNEL(reduce_premul_##F, program) { reduce<format_premul_##F>(p); }

PREMUL_FORMATS(PREMUL_KERNEL)
