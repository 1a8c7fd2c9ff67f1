// Arrays and parallel loops for jacobi.cu: on a CUDA stream under nvcc, and else on a host stream.
#pragma once
#include <commsvc.h>

#include <algorithm>
#include <stdexcept>
#include <vector>

inline void check(int code) {
    if (code != COMMSVC_SUCCESS) throw std::runtime_error(commsvc_last_error());
}

#ifdef __CUDACC__
#include <commsvc_device.cuh>
#include <cuda_runtime.h>
#define BOTH __host__ __device__
#define IN_LOOP __device__

inline void check(cudaError_t code) {
    if (code != cudaSuccess) throw std::runtime_error(cudaGetErrorString(code));
}

// Ranks take the GPUs in turn.
inline commsvc_stream_t new_stream(int rank) {
    int devices;
    cudaStream_t stream;
    check(cudaGetDeviceCount(&devices));
    check(cudaSetDevice(rank % devices));
    check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    return stream;
}

inline float *zeros(int count, commsvc_stream_t stream) {
    float *array;
    check(cudaMalloc(&array, count * sizeof(float)));
    check(cudaMemsetAsync(array, 0, count * sizeof(float), stream));
    return array;
}

inline std::vector<float> to_host(const float *array, int count, commsvc_stream_t stream) {
    std::vector<float> copy(count);
    check(cudaMemcpyAsync(copy.data(), array, count * sizeof(float), cudaMemcpyDeviceToHost, stream));
    check(cudaStreamSynchronize(stream));
    return copy;
}

inline void release(float *array) { check(cudaFree(array)); }

// Floats that are not negative have the order of their bits.
IN_LOOP inline void raise_to(float *most, float value) { atomicMax(reinterpret_cast<int *>(most), __float_as_int(value)); }

inline int blocks_for(int count) { return (count + 255) / 256; }

// Launches at least `count` threads.
template <class Kernel, class... Arguments>
void launch(Kernel kernel, int count, commsvc_stream_t stream, Arguments... arguments) {
    cudaLaunchConfig_t config = {};
    config.gridDim = blocks_for(count);
    config.blockDim = 256;
    config.stream = stream;
    check(cudaLaunchKernelEx(&config, kernel, arguments...));
}

template <class Body>
__global__ void loop(int count, Body body) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < count) body(i);
}

template <class Body>
void for_each(int count, Body body, commsvc_stream_t stream) {
    launch(loop<Body>, count, stream, count, body);
}

#else
#define BOTH
#define IN_LOOP

inline commsvc_stream_t new_stream(int) {
    commsvc_stream_t stream;
    check(commsvc_stream_create(&stream));
    return stream;
}

inline float *zeros(int count, commsvc_stream_t) { return new float[count](); }
inline std::vector<float> to_host(const float *array, int count, commsvc_stream_t) { return {array, array + count}; }
inline void release(float *array) { delete[] array; }
inline void raise_to(float *most, float value) { *most = std::max(*most, value); }

template <class Body>
void for_each(int count, Body body, commsvc_stream_t stream) {
    struct Loop {
        int count;
        Body body;
    };
    auto run = [](void *argument) {
        Loop *loop = static_cast<Loop *>(argument);
        for (int i = 0; i < loop->count; i++) loop->body(i);
        delete loop;
    };
    check(commsvc_stream_enqueue(stream, run, new Loop{count, body}));
}

#endif
