// Enough of the CUDA runtime to build a .cu program as plain C++ and run it on the fake driver, with
// FAKE_CUDA_OPEN_MEMORY=1. Kernels are launched with cudaLaunchKernelEx.
#pragma once

#include "threads.h"

enum cudaError_t { cudaSuccess };
enum cudaMemcpyKind { cudaMemcpyDeviceToHost };
enum cudaStreamCaptureMode { cudaStreamCaptureModeGlobal };
enum { cudaStreamNonBlocking = 1 };
using cudaStream_t = struct CUstream_st *;
using cudaGraph_t = struct CUgraph_st *;
using cudaGraphExec_t = struct CUgraphExec_st *;

// These are the driver's own calls under other names.
cudaError_t cudaStreamCreateWithFlags(cudaStream_t *, unsigned) __asm__("cuStreamCreate");
cudaError_t cudaStreamSynchronize(cudaStream_t) __asm__("cuStreamSynchronize");
cudaError_t cudaStreamBeginCapture(cudaStream_t, cudaStreamCaptureMode) __asm__("cuStreamBeginCapture_v2");
cudaError_t cudaStreamEndCapture(cudaStream_t, cudaGraph_t *) __asm__("cuStreamEndCapture");
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *, cudaGraph_t, unsigned long long) __asm__("cuGraphInstantiateWithFlags");
cudaError_t cudaGraphLaunch(cudaGraphExec_t, cudaStream_t) __asm__("cuGraphLaunch");
cudaError_t cudaGraphDestroy(cudaGraph_t) __asm__("cuGraphDestroy");
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t) __asm__("cuGraphExecDestroy");
cudaError_t cudaFree(void *) __asm__("cuMemFree_v2");

extern "C" {
cudaError_t cuInit(unsigned);
cudaError_t cuGetErrorName(cudaError_t, const char **);
cudaError_t cuDeviceGetCount(int *);
cudaError_t cuDevicePrimaryCtxRetain(void **, int);
cudaError_t cuCtxPushCurrent_v2(void *);
cudaError_t cuMemAlloc_v2(void *, size_t);
cudaError_t cuMemAllocAsync(void *, size_t, cudaStream_t);
cudaError_t cuMemcpyAsync(void *, const void *, size_t, cudaStream_t);
cudaError_t cuMemsetD32Async(void *, unsigned, size_t, cudaStream_t);
cudaError_t fakeLaunchCompiled(const void *, cudaStream_t, const std::function<void()> &);
}

inline const char *cudaGetErrorString(cudaError_t code) {
    const char *name = "an error of the fake driver";
    return cuGetErrorName(code, &name), name;
}

inline cudaError_t cudaGetDeviceCount(int *count) { return cuInit(0), cuDeviceGetCount(count); }

inline cudaError_t cudaSetDevice(int device) {
    void *context = nullptr;
    return cuInit(0), cuDevicePrimaryCtxRetain(&context, device), cuCtxPushCurrent_v2(context);
}

template <class T> cudaError_t cudaMalloc(T **at, size_t bytes) { return cuMemAlloc_v2(at, bytes); }
template <class T> cudaError_t cudaMallocAsync(T **at, size_t bytes, cudaStream_t stream) { return cuMemAllocAsync(at, bytes, stream); }

// Whole words only.
inline cudaError_t cudaMemsetAsync(void *at, int value, size_t bytes, cudaStream_t stream) {
    return cuMemsetD32Async(at, (value & 0xff) * 0x01010101u, bytes / 4, stream);
}

inline cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, cudaMemcpyKind, cudaStream_t stream) {
    return cuMemcpyAsync(to, from, bytes, stream);
}

struct cudaLaunchConfig_t {
    dim3 gridDim, blockDim;
    cudaStream_t stream;
};

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t *config, void (*kernel)(Parameters...), Arguments... arguments) {
    return fakeLaunchCompiled((const void *)kernel, config->stream, [=, shape = *config] {
        fake_threads::run_grid(shape.gridDim, shape.blockDim, [&] { kernel(arguments...); });
    });
}
