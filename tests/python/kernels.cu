// The kernels of test_gpu_graphs.py. Each block has one part of each array, and notes any error code.
#include <commsvc_device.cuh>

static __device__ float *own_part(float *array, int length) { return array + blockIdx.x * length; }

static __device__ void fill(float *part, int length, float start) {
    for (int i = threadIdx.x; i < length; i += blockDim.x) part[i] = start + blockIdx.x;
    __syncthreads();
}

static __device__ void copy(float *to, const float *from, int length) {
    __syncthreads();
    for (int i = threadIdx.x; i < length; i += blockDim.x) to[i] = from[i];
}

extern "C" __global__ void produce(commsvc_device_persistent_t step, float *src, int length, float start, int *code) {
    fill(own_part(src, length), length, start);
    if (threadIdx.x == 0) atomicMax(code, commsvc_device_ready(step, blockIdx.x));
}

// For one block.
extern "C" __global__ void run_whole(commsvc_device_persistent_t step, float *src, float *dst, float *seen, int length,
                                     float start, int *code) {
    fill(src, length, start);
    if (threadIdx.x == 0) {
        atomicMax(code, commsvc_device_start(step));
        atomicMax(code, commsvc_device_wait(step));
    }
    copy(seen, dst, length);
}

extern "C" __global__ void push(commsvc_device_win_t window, int target, float *src, int length, float start, int *code) {
    float *part = own_part(src, length);
    size_t bytes = length * sizeof(float);
    fill(part, length, start);
    atomicMax(code, commsvc_device_put_block(part, bytes, target, blockIdx.x * bytes, window));
    if (threadIdx.x == 0) atomicMax(code, commsvc_device_signal(target, 0, window));
}

// For one block.
extern "C" __global__ void pull(commsvc_device_win_t window, int source, float *seen, int length, int *code) {
    if (threadIdx.x == 0) atomicMax(code, commsvc_device_wait_signal(source, 1, 1, window));
    atomicMax(code, commsvc_device_get_block(seen, length * sizeof(float), source, 0, window));
}
