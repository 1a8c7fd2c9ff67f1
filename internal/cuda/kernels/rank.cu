// The kernels that run on a rank's own stream. `make generate` compiles this file to rank.ptx.
#include "rank.h"
#include "threads.h"

#ifndef __CUDACC__  // The tests compile the kernels for the CPU.
#define __trap __builtin_trap
#endif

// Copies small buffers to or from pinned memory. A kernel does that within the turn on the GPU that
// its process has anyway.
KERNEL(ferry, ferry_load) {
    uint32_t i = blockIdx.x / p.blocks_each;
    if (i >= p.count) return;
    Share share = share_of(blockIdx.x % p.blocks_each * PROGRAM_THREADS + threadIdx.x, p.copies[i].bytes);
    if (share.bytes) store(p.copies[i].to, share, load(p.copies[i].from, share));
}

// A stream that waits gives up its turn on the GPU at once. If every other rank is ready, the CPU answers
// far sooner than the next turn would come, so one thread keeps this one for a moment.
KERNEL(linger, lingering) {
    if (!p.last || !shared_word<uint32_t>(p.last)) return;
    for (uint64_t start = nanoseconds(); shared_word<uint32_t>(p.done) != p.all && nanoseconds() - start < LINGER_NANOSECONDS;) {
    }
}

// One thread hands an operation over, and waits for it: under MPS that is quicker than a stream's
// own writes and waits. The sidecar's kernel answers in the beacon. Its CPU, and a failure, answer in
// host memory, which is slow to read.
KERNEL(keep_vigil, vigil) {
    if (!p.beacon) return;
    shared_word<uint64_t>(p.beacon + BEACON_READY) = p.ticket;
    shared_word<uint32_t>(p.ready) = p.all;
    uint64_t start = nanoseconds();
    for (uint32_t polls = 1, pulse = 0; shared_word<uint64_t>(p.beacon + BEACON_DONE) != p.ticket; polls++) {
        if (polls % 32) continue;
        if (shared_word<uint32_t>(p.done) == p.all) break;
        if (nanoseconds() - start <= p.patience) continue;
        // If neither the rank nor the sidecar has run for so long, the spin ends. To return would let the stream
        // go on without a result.
        uint32_t before = pulse;
        pulse = shared_word<uint32_t>(p.pulse);
        if (pulse == before) __trap();
        start = nanoseconds();
    }
    shared_word<uint32_t>(p.passed) = 1;
}
