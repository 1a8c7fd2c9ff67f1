// Modules and launches. The project's own kernel source is compiled for the CPU, and a launch runs
// its threads one after another. So the kernels' logic is tested here, though not their PTX.
#include <unistd.h>

#include <map>
#include <string>

#include "fake.h"

static thread_local struct {
    unsigned x;
} blockIdx, threadIdx;

#define __device__
#define __forceinline__ inline
#define __noinline__
#define KERNEL(name) static void name(const program &p)
#include "../../internal/cuda/kernels/kernels.cu"

namespace {

struct Kernel {
    void (*entry)(const program &);
    std::atomic<bool> loaded{false};
};

#define ENTRY(F, OPS) {"reduce_" #F, new Kernel{reduce_##F}},
const auto &kernels = *new std::map<std::string, Kernel *>{{"move", new Kernel{move}}, FORMATS(ENTRY)};

// Replaces a program's addresses by the CPU's. It fails where a GPU would fault.
bool translate(program &p, const Context *ctx) {
    for (Step step = {0, 0, 0}; step.end < p.length;) {
        step = step_at(p, step.end);
        for (uint32_t i = step.from; i < step.end; i++) {
            Range range = resolve(p.words[i], p.bytes);
            if (!range.bytes || (range.physical >= 0 && range.physical != ctx->physical)) return false;
            p.words[i] = (uintptr_t)range.bytes;
        }
    }
    return true;
}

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
    return enqueue(stream, [=, p = *(const program *)arguments[0]]() mutable {
        if (int delay = setting("FAKE_CUDA_LAUNCH_MS", 0)) usleep(delay * 1000);
        if (!translate(p, ctx)) {
            ctx->error = ILLEGAL_ADDRESS;
            return;
        }
        // Backwards, so that a kernel which relies on the order of its threads goes wrong.
        for (blockIdx.x = blocks; blockIdx.x--;)
            for (threadIdx.x = threads; threadIdx.x--;) kernel->entry(p);
    });
}
