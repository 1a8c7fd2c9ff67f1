// A stand-in for libcuda.so.1, for tests on machines without a GPU. It proves nothing about one.
//
// It has several devices, IPC between processes and asynchronous streams, and it runs the
// project's own kernel source on the CPU. It is strict where the driver is: the CPU cannot touch
// device memory, a kernel that strays breaks its context, flags must be pinned, and kernels reach an
// import only in the context that opened it. It also has the driver's hazards: see streams.cpp.
//
//   FAKE_CUDA_DEVICES=N        how many devices there are (default 4)
//   CUDA_VISIBLE_DEVICES       as in the driver, by ordinals
//   CUDA_DEVICE_MAX_CONNECTIONS  as in the driver
//   FAKE_CUDA_NO_CONTEXT=1     no context can be started
//   FAKE_CUDA_LAUNCH_MS=N      each kernel first takes this long
//   FAKE_CUDA_PEER_GROUP=N     devices reach each other in groups of N, so 1 is no peer access (default: all)
//   FAKE_CUDA_NO_PEER_MAPPING=1  opening another device's handle fails, although the two are peers
//   FAKE_CUDA_TRACE=FILE       every process appends lines to it:
//                                kernel DEVICE STREAM BYTES    a kernel moved BYTES over links between devices
//                                open DEVICE, close DEVICE     it mapped or unmapped another device's memory
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>

enum Result {
    SUCCESS = 0,
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    NOT_INITIALIZED = 3,
    NO_DEVICE = 100,
    INVALID_DEVICE = 101,
    INVALID_CONTEXT = 201,
    PEER_ACCESS_UNSUPPORTED = 217,
    INVALID_HANDLE = 400,
    NOT_FOUND = 500,
    NOT_READY = 600,
    ILLEGAL_ADDRESS = 700,
    TOO_MANY_PEERS = 711,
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
bool peers(int physical, int other);
void trace(const std::string &line);

// memory.cpp
struct Range {
    char *bytes = nullptr;  // where the CPU reaches it; null if it is not all within one allocation
    bool known = false;     // whether its start is device, managed or pinned memory
    Context *ctx = nullptr; // the one whose kernels reach it; null if all do
    int physical = -1;      // the device that holds it, if ctx is set
};
Range resolve(uintptr_t address, size_t bytes);

// streams.cpp
struct Stream;
Result enqueue(Stream *stream, std::function<void()> work);
void wait_for_all_streams();
