// A stand-in for libcuda.so.1, for tests on machines without a GPU. It proves nothing about one.
//
// It has several devices, IPC between processes and asynchronous streams, and it runs the
// project's own kernel source on the CPU. It is strict where the driver is: the CPU cannot touch
// device memory, a kernel that strays breaks its context, and flags must be pinned. It also has the
// driver's hazards: see streams.cpp.
//
//   FAKE_CUDA_DEVICES=N        how many devices there are (default 4)
//   CUDA_VISIBLE_DEVICES       as in the driver, by ordinals
//   CUDA_DEVICE_MAX_CONNECTIONS  as in the driver
//   FAKE_CUDA_NO_CONTEXT=1     no context can be started
//   FAKE_CUDA_LAUNCH_MS=N      each kernel first takes this long
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>

enum Result {
    SUCCESS = 0,
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    NOT_INITIALIZED = 3,
    NO_DEVICE = 100,
    INVALID_DEVICE = 101,
    INVALID_CONTEXT = 201,
    INVALID_HANDLE = 400,
    NOT_FOUND = 500,
    NOT_READY = 600,
    ILLEGAL_ADDRESS = 700,
    ALREADY_REGISTERED = 712,
    NOT_REGISTERED = 713,
};

#define API extern "C" __attribute__((visibility("default"))) Result

struct Context {
    int ordinal = 0, physical = 0;
    std::atomic<int> holders{0};
    std::atomic<Result> error{SUCCESS};  // sticky
};

// Returns from the calling function unless the thread has a working context, which it names `ctx`.
#define NEED_CONTEXT()                                        \
    Context *ctx = current_context();                         \
    if (!initialized()) return NOT_INITIALIZED;               \
    if (!ctx) return INVALID_CONTEXT;                         \
    if (ctx->error) return ctx->error

// devices.cpp
bool initialized();
Context *current_context();
int setting(const char *name, int otherwise);

// memory.cpp
struct Range {
    char *bytes = nullptr;  // where the CPU reaches it; null if it is not all within one allocation
    bool known = false;     // whether its start is device, managed or pinned memory
    int physical = -1;      // its device; -1 if every device can reach it
};
Range resolve(uintptr_t address, size_t bytes);

// streams.cpp
struct Stream;
Result enqueue(Stream *stream, std::function<void()> work);
void wait_for_all_streams();
