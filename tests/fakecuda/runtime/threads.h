// A kernel's language, on the CPU. Blocks run one after another, and a block's threads take turns
// between barriers. So a thread may wait for another kernel or process, but not for its own grid.
#pragma once

#include <ucontext.h>
#include <unistd.h>

#include <atomic>
#include <cstdint>
#include <cstring>
#include <functional>
#include <memory>
#include <vector>

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline

// Only x may be more than 1.
struct dim3 {
    unsigned x, y, z;
    dim3(unsigned length = 1) : x(length), y(1), z(1) {}
};

struct alignas(16) uint4 {
    unsigned x, y, z, w;
};

inline thread_local dim3 gridDim, blockDim;
inline thread_local struct Index {
    unsigned x, y, z;
} blockIdx, threadIdx;

namespace fake_threads {

struct Fiber {
    static constexpr size_t stack_bytes = 64 << 10;
    std::unique_ptr<char[]> stack{new char[stack_bytes]};
    ucontext_t context;
    bool at_barrier;
};

inline thread_local ucontext_t scheduler;
inline thread_local std::vector<Fiber> fibers;
inline thread_local const std::function<void()> *body;

// Runs a thread up to its next barrier or its end.
inline void resume(unsigned thread, bool first) {
    Fiber &fiber = fibers[threadIdx.x = thread];
    if (first) {
        getcontext(&fiber.context);
        fiber.context.uc_stack = {fiber.stack.get(), 0, Fiber::stack_bytes};
        fiber.context.uc_link = &scheduler;
        makecontext(&fiber.context, [] { (*body)(); }, 0);
    }
    fiber.at_barrier = false;
    swapcontext(&scheduler, &fiber.context);
}

// Thread 0 goes first, so that a barrier which should hold it back is missed if it is not there.
inline void run_block() {
    resume(0, true);
    if (!fibers[0].at_barrier) {
        // Then no thread meets one, and the rest need no fiber.
        for (threadIdx.x = 1; threadIdx.x < blockDim.x; threadIdx.x++) (*body)();
        return;
    }
    for (unsigned thread = 1; thread < blockDim.x; thread++) resume(thread, true);
    while (fibers[0].at_barrier)
        for (unsigned thread = 0; thread < blockDim.x; thread++) resume(thread, false);
}

inline void run_grid(dim3 blocks, dim3 threads, const std::function<void()> &kernel) {
    gridDim = blocks, blockDim = threads, body = &kernel;
    if (fibers.size() < threads.x) fibers.resize(threads.x);
    for (blockIdx.x = blocks.x; blockIdx.x--;) run_block();
}

}  // namespace fake_threads

inline void __syncthreads() {
    fake_threads::Fiber &fiber = fake_threads::fibers[threadIdx.x];
    fiber.at_barrier = true;
    swapcontext(&fiber.context, &fake_threads::scheduler);
}

inline void __threadfence() { std::atomic_thread_fence(std::memory_order_seq_cst); }
inline void __threadfence_system() { __threadfence(); }
inline void __nanosleep(unsigned nanoseconds) { usleep(100 + nanoseconds / 1000); }

inline int __float_as_int(float value) {
    int bits;
    return memcpy(&bits, &value, sizeof bits), bits;
}

template <class T, class Change> T atomically(T *at, Change change) {
    T old = __atomic_load_n(at, __ATOMIC_RELAXED);
    while (!__atomic_compare_exchange_n(at, &old, change(old), true, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) continue;
    return old;
}

inline unsigned atomicAdd(unsigned *at, unsigned value) { return atomically(at, [=](unsigned old) { return old + value; }); }
inline unsigned atomicExch(unsigned *at, unsigned value) { return atomically(at, [=](unsigned) { return value; }); }
inline unsigned atomicInc(unsigned *at, unsigned last) { return atomically(at, [=](unsigned old) { return old >= last ? 0 : old + 1; }); }
inline int atomicMax(int *at, int value) { return atomically(at, [=](int old) { return old > value ? old : value; }); }
