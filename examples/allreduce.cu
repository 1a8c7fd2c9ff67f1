// Kernels and all-reduces on one CUDA stream, with no synchronisation until the end.
//
//   nvcc -Iinclude examples/allreduce.cu -Lbuild/lib -lcommsvc -Xlinker -rpath=$PWD/build/lib -o build/allreduce-cuda
//   build/bin/commsvc run -n 4 build/allreduce-cuda
#include <commsvc.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <cstdio>
#include <stdexcept>
#include <vector>

constexpr int count = 1 << 20, steps = 10;

static void check(int code) {
    if (code != COMMSVC_SUCCESS) throw std::runtime_error(commsvc_last_error());
}

static void check(cudaError_t code) {
    if (code != cudaSuccess) throw std::runtime_error(cudaGetErrorString(code));
}

__global__ void add(float *data, float amount) { data[blockIdx.x * blockDim.x + threadIdx.x] += amount; }

int main() try {
    commsvc_comm_t world;
    int rank, size;
    check(commsvc_init(&world));
    check(commsvc_comm_rank(world, &rank));
    check(commsvc_comm_size(world, &size));

    float *data;
    cudaStream_t stream;
    check(cudaMalloc(&data, count * sizeof(float)));
    check(cudaStreamCreate(&stream));
    check(cudaMemsetAsync(data, 0, count * sizeof(float), stream));
    for (int step = 0; step < steps; step++) {
        add<<<count / 256, 256, 0, stream>>>(data, 2.0f * rank);
        check(commsvc_allreduce(COMMSVC_IN_PLACE, data, count, COMMSVC_FLOAT32, COMMSVC_AVG, world, stream));
    }
    check(commsvc_stream_synchronize(stream));

    std::vector<float> result(count);
    check(cudaMemcpy(result.data(), data, count * sizeof(float), cudaMemcpyDeviceToHost));
    bool right = std::all_of(result.begin(), result.end(), [&](float x) { return x == steps * (size - 1); });
    commsvc_stats_t stats = {};
    stats.size = sizeof stats;
    check(commsvc_comm_stats(world, &stats));
    printf("rank %d of %d: %s, %d all-reduces on the GPU\n", rank, size, right ? "right" : "WRONG", (int)stats.on_gpu);
    check(commsvc_finalize());
    return right ? 0 : 1;
} catch (const std::exception &error) {
    fprintf(stderr, "%s\n", error.what());
    return 1;
}
