// The device path's kernel on the CPU, for kernels.cpp. Its blocks wait for each other, so each has a thread of the
// process; and each has one thread of the kernel's. So its protocol is tested here, but not the work within a block.
#pragma once

#include <thread>
#include <vector>

namespace {

// An address that a GPU would fault on.
struct Stray {};

struct ListLaunch {
    Context *ctx;
    std::atomic<uint64_t> moved{0}, crossed{0};  // bytes, in all and over links between devices
};
thread_local ListLaunch *list_launch_of_thread;

uint64_t reach_memory(uint64_t address, uint64_t extent, uint64_t moved = 0) {
    ListLaunch &launch = *list_launch_of_thread;
    Range range = resolve(address, extent);
    if (launch.ctx->error || !range.reached_by(launch.ctx)) throw Stray{};
    // Every block comes here for each step.
    if (moved && blockIdx.x == 0) launch.moved += moved;
    if (moved && blockIdx.x == 0 && range.physical != launch.ctx->physical) launch.crossed += moved;
    return (uintptr_t)range.bytes;
}

}  // namespace

static struct {
    unsigned x = 1;
} blockDim;

struct ListStep;
static ListStep reach_step(ListStep step);

#define __shared__ thread_local
#define __trap() throw Stray{}
#define LIST_KERNEL(name) static void name(const list_launch &p)
#define REACH(address, bytes) reach_memory(address, bytes)
#define REACH_STEP(step) reach_step(step)
static bool __syncthreads_or(bool holds) { return holds; }
static uint32_t atomicAdd(uint32_t *word, uint32_t more) { return __sync_fetch_and_add(word, more); }
static uint64_t atomicMax_system(unsigned long long *word, unsigned long long value) {
    unsigned long long seen = __atomic_load_n(word, __ATOMIC_SEQ_CST);
    while (seen < value && !__atomic_compare_exchange_n(word, &seen, value, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST)) {
    }
    return seen;
}
#define ORDER(scope) __threadfence()
static uint32_t load_acquiring(uint64_t address) { return __atomic_load_n((uint32_t *)address, __ATOMIC_ACQUIRE); }
static Chunk load_shared_chunk(uint64_t address) { return {shared_word<uint64_t>(address), shared_word<uint64_t>(address + 8)}; }
static uint64_t raise_acquiring(uint64_t address, uint64_t value) { return atomicMax_system((unsigned long long *)address, value); }

#include "../../internal/cuda/kernels/worklist.cu"

// Returns a copy of a step with the CPU's addresses, which lasts until the next call.
static ListStep reach_step(ListStep step) {
    static thread_local std::vector<uint64_t> words;
    pause_if_told("FAKE_CUDA_PAUSE");
    words.assign(step.words, step.next());
    if (step.sources()) {
        for (size_t i = 2; i < words.size(); i++) words[i] = reach_memory(words[i], step.bytes(), step.bytes());
        return {words.data()};
    }
    strided_copy &copy = *(strided_copy *)&words[2];
    for (strided_side *side : {&copy.from, &copy.to}) {
        uint64_t end = 0;
        for (uint64_t at = 0; at < copy.bytes; at += copy.word) {
            // The CPU forgives a misaligned word, which a GPU does not.
            if (locate(*side, at) % copy.word) throw Stray{};
            end = std::max(end, locate(*side, at) + copy.word);
        }
        side->address = reach_memory(side->address, end - side->address, copy.bytes);
    }
    return {words.data()};
}

// Runs a launch with two blocks at most, which is enough for them to meet.
static void run_list_launch(const list_launch &p, Context *ctx, unsigned blocks) {
    static const int head_start = setting("FAKE_CUDA_HEAD_START_MS", 0);
    ListLaunch launch{ctx};
    blocks = std::min(blocks, 2u);
    auto run_block = [&](unsigned block) {
        list_launch_of_thread = &launch;
        gridDim.x = blocks, blockIdx.x = block, threadIdx.x = 0;
        try {
            run_list(p);
        } catch (Stray) {
            ctx->error = ILLEGAL_ADDRESS;
        }
    };
    std::thread helper = blocks > 1 ? std::thread(run_block, 1) : std::thread();
    if (blocks > 1 && head_start) usleep(1000 * head_start);
    run_block(0);
    if (helper.joinable()) helper.join();
    if (launch.moved) trace("rank-kernel " + std::to_string(ctx->physical) + " " + std::to_string(launch.crossed));
}
