// Times a step: a tiny kernel on each rank's stream, then a float32 all-reduce on that stream.
//
//   nvcc -O3 -Iinclude bench/step.cu -Lbuild/lib -lcommsvc -Xlinker -rpath=$PWD/build/lib -o build/step
//   build/bin/commsvc run -n 4 build/step
//
// All ranks share GPU 0. For each size it prints the mean time of a step, after it has checked
// every element of the last step's result.
#include <commsvc.h>
#include <cuda_runtime.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <vector>

constexpr size_t sizes[] = {4 << 10, 1 << 20, 16 << 20, 256 << 20};
constexpr size_t most_elements = (256 << 20) / sizeof(float);
constexpr unsigned produced = 32;

static void fail(const char *reason) {
    fprintf(stderr, "step: %s\n", reason);
    exit(1);
}

static void check(int code) {
    if (code != COMMSVC_SUCCESS) fail(commsvc_last_error());
}

static void check(cudaError_t code) {
    if (code != cudaSuccess) fail(cudaGetErrorString(code));
}

// Small whole numbers, so that every sum is exact. The first few change with each step.
__host__ __device__ static float input(size_t i, int rank, int step) {
    return (float)((i * 7 + rank * 13 + (i < produced ? step : 0)) % 4093);
}

__global__ void produce(float *data, int rank, int step) {
    size_t i = (size_t)blockIdx.x * blockDim.x + threadIdx.x;
    data[i] = input(i, rank, step);
}

int main() {
    commsvc_comm_t world;
    int rank, ranks, step = 0;
    check(commsvc_init(&world));
    check(commsvc_comm_rank(world, &rank));
    check(commsvc_comm_size(world, &ranks));

    float *in, *out;
    cudaStream_t stream;
    check(cudaMalloc(&in, most_elements * sizeof(float)));
    check(cudaMalloc(&out, most_elements * sizeof(float)));
    check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    produce<<<most_elements / 256, 256, 0, stream>>>(in, rank, step);

    auto run = [&](size_t count, int steps) {
        auto start = std::chrono::steady_clock::now();
        for (int i = 0; i < steps; i++) {
            produce<<<1, produced, 0, stream>>>(in, rank, ++step);
            check(commsvc_allreduce(in, out, count, COMMSVC_FLOAT32, COMMSVC_SUM, world, stream));
        }
        check(cudaStreamSynchronize(stream));
        std::chrono::duration<double, std::micro> elapsed = std::chrono::steady_clock::now() - start;
        check(commsvc_comm_error(world));
        return elapsed.count() / steps;
    };

    for (size_t bytes : sizes) {
        size_t count = bytes / sizeof(float);
        run(count, 10);
        double micros = run(count, bytes > (16 << 20) ? 30 : 100);
        check(commsvc_barrier(world, COMMSVC_BLOCKING));

        std::vector<float> result(count);
        check(cudaMemcpy(result.data(), out, bytes, cudaMemcpyDeviceToHost));
        for (size_t i = 0; i < count; i++) {
            float want = 0;
            for (int r = 0; r < ranks; r++) want += input(i, r, step);
            if (result[i] != want) fail("wrong result");
        }
        if (rank == 0) printf("%d ranks, %6zu KiB: %7.1f us\n", ranks, bytes >> 10, micros);
    }
    check(commsvc_finalize());
}
