// The two ends of a program that has beacons, so that no CPU stands between the ranks' streams and it.
//
// It may be launched before the ranks are ready. Its blocks then wait for the beacons, briefly, and
// all follow one verdict: to run, or to give up without having touched a buffer.
//
// A kernel that fills the GPU would be slowed by that. So it only follows the verdict of an empty program
// before it, and another after it leaves.
//
// These are inlined, because a kernel that passes on its argument's address reads all of it more slowly.
#pragma once

#include "threads.h"

INLINE bool await_beacons(const program &p) {
    gate *g = (gate *)p.gate;
    uint32_t verdict = GATE_OPEN;
    for (uint32_t start = (uint32_t)nanoseconds(); verdict == GATE_OPEN;) {
        uint64_t dark = 0;
        uint32_t decided = shared_word<uint32_t>((uint64_t)&g->verdict);
        // Two loads are in flight together.
#pragma unroll 1
        for (int i = p.length, j = i + 2 * p.beacons - 2; i <= j; i += 2, j -= 2)
            dark |= (shared_word<uint64_t>(p.words[i] + BEACON_READY) ^ p.words[i + 1]) |
                    (shared_word<uint64_t>(p.words[j] + BEACON_READY) ^ p.words[j + 1]);
        if (!dark)
            verdict = GATE_RAN;
        else if (decided != GATE_OPEN || (uint32_t)nanoseconds() - start > p.patience)
            verdict = GATE_GAVE_UP;
    }
    uint32_t earlier = atomicCAS(&g->verdict, GATE_OPEN, verdict);
    // A rank's kernel that lights a beacon starts after its input is written. This keeps our loads after that.
    __threadfence();
    return (earlier == GATE_OPEN ? verdict : earlier) == GATE_RAN;
}

// Reports whether the program is to run.
INLINE bool enter(const program &p) {
    if (p.patience) return BLOCK_FINDS(await_beacons(p));
    return !p.gate || ((const gate *)p.gate)->verdict != GATE_GAVE_UP;
}

// The last block lets the ranks go on, and then tells the CPU.
INLINE void leave(const program &p) {
    if (!p.report) return;
    __syncthreads();
    if (threadIdx.x) return;
    gate *g = (gate *)p.gate;
    bool ran = shared_word<uint32_t>((uint64_t)&g->verdict) != GATE_GAVE_UP;
    // Each block's results are published before it is counted, and so before any beacon is lit.
    __threadfence();
    if (gridDim.x > 1) {
        if (atomicInc(&g->finished, gridDim.x - 1) != gridDim.x - 1) return;
        __threadfence();
    }
#pragma unroll 1
    for (uint32_t i = p.length; ran && i < p.length + 2 * p.beacons; i += 2)
        shared_word<uint64_t>(p.words[i] + BEACON_DONE) = p.words[i + 1];
    shared_word<uint32_t>((uint64_t)&g->verdict) = GATE_OPEN;
    // The CPU may now reuse the gate, and let the ranks reuse their beacons.
    __threadfence_system();
    shared_word<uint32_t>(p.report) = ran ? GATE_RAN : GATE_GAVE_UP;
}
