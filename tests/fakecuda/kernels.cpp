// Modules and launches. The project's own kernel source is compiled for the CPU, and a launch runs
// its threads one after another. So the kernels' logic is tested here, though not their PTX.
#include <unistd.h>

#include <algorithm>
#include <map>
#include <string>

#include "fake.h"

static thread_local struct {
    unsigned x;
} blockIdx, threadIdx;

#define __device__
#define __forceinline__ inline
#define __noinline__
#define KERNEL(name, Argument) static void name(const Argument &p)
#include "../../internal/cuda/kernels/kernels.cu"

namespace {

// Replaces an address by the CPU's. It fails where a GPU would fault.
bool translate(uint64_t &address, uint64_t extent, const Context *ctx) {
    Range range = resolve(address, extent);
    if (!range.bytes || (range.physical >= 0 && range.physical != ctx->physical)) return false;
    address = (uintptr_t)range.bytes;
    return true;
}

bool translate(program &p, const Context *ctx) {
    for (Step step = {0, 0, p.factors, 0}; step.end < p.length;) {
        step = step_at(p, step.end);
        for (uint32_t i = step.from; i < step.end; i++)
            if (!translate(p.words[i], step.bytes, ctx)) return false;
    }
    return true;
}

// The CPU forgives a misaligned word, which a GPU does not.
bool translate(strided_copy &p, const Context *ctx) {
    for (strided_side *side : {&p.from, &p.to}) {
        uint64_t end = 0;
        for (uint64_t at = 0; at < p.bytes; at += p.word) {
            uint64_t address = locate(*side, at);
            if (address % p.word) return false;
            end = std::max(end, address + p.word);
        }
        if (!translate(side->address, end - side->address, ctx)) return false;
    }
    return true;
}

struct Kernel {
    // Copies the argument, and returns the launch's work.
    std::function<std::function<void()>(const void *argument, Context *, unsigned blocks, unsigned threads)> bind;
    std::atomic<bool> loaded{false};
};

template <class Argument> Kernel *kernel_of(void (*entry)(const Argument &)) {
    return new Kernel{[=](const void *argument, Context *ctx, unsigned blocks, unsigned threads) {
        return [=, p = *(const Argument *)argument]() mutable {
            if (int delay = setting("FAKE_CUDA_LAUNCH_MS", 0)) usleep(delay * 1000);
            if (!translate(p, ctx)) {
                ctx->error = ILLEGAL_ADDRESS;
                return;
            }
            // Backwards, so that a kernel which relies on the order of its threads goes wrong.
            for (blockIdx.x = blocks; blockIdx.x--;)
                for (threadIdx.x = threads; threadIdx.x--;) entry(p);
        };
    }};
}

#define ENTRY(name) {#name, kernel_of(name)},
#define REDUCE_ENTRY(F, OPS) ENTRY(reduce_##F)
#define PREMUL_ENTRY(F) ENTRY(reduce_premul_##F)
const auto &kernels = *new std::map<std::string, Kernel *>{
    ENTRY(move) ENTRY(move_strided) FORMATS(REDUCE_ENTRY) PREMUL_FORMATS(PREMUL_ENTRY)};

}  // namespace

API cuModuleLoadData(std::string **module, const char *ptx) {
    NEED_CONTEXT();
    wait_for_all_streams();
    *module = new std::string(ptx);
    return SUCCESS;
}

API cuModuleGetFunction(Kernel **kernel, const std::string *module, const char *name) {
    if (!kernels.count(name) || module->find(std::string(".entry ") + name + "(") == std::string::npos) return NOT_FOUND;
    *kernel = kernels.at(name);
    return SUCCESS;
}

API cuLaunchKernel(Kernel *kernel, unsigned blocks, unsigned, unsigned, unsigned threads, unsigned, unsigned,
                   unsigned, Stream *stream, void **arguments, void **) {
    NEED_CONTEXT();
    if (blocks == 0 || threads > PROGRAM_THREADS) return INVALID_VALUE;
    if (!kernel->loaded.exchange(true)) wait_for_all_streams();
    return enqueue(stream, kernel->bind(arguments[0], ctx, blocks, threads));
}
