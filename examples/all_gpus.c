/* One thread of one process drives all its GPUs, each as a rank of its own: an endpoint. With fewer
 * than four GPUs, endpoints share them. Each holds the histogram of its part of some samples, and
 * an all-reduce gives every GPU the histogram of them all. It needs no launcher.
 *
 *   nvcc -Iinclude examples/all_gpus.c -Lbuild/lib -lcommsvc -lcuda -Xlinker -rpath=$PWD/build/lib -o build/all-gpus
 *   build/all-gpus
 */
#include <commsvc.h>
#include <cuda.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MIN_ENDPOINTS = 4, MAX_ENDPOINTS = 64, BINS = 1000, SAMPLES = 1000000 };

static void check(int code) {
    if (code == COMMSVC_SUCCESS) return;
    fprintf(stderr, "%s: %s\n", commsvc_error_name(code), commsvc_last_error());
    exit(1);
}

static void check_cuda(CUresult code) {
    if (code == CUDA_SUCCESS) return;
    fprintf(stderr, "CUDA error %d\n", (int)code);
    exit(1);
}

static void count_samples(uint32_t histogram[BINS], int rank, int size) {
    memset(histogram, 0, BINS * sizeof *histogram);
    for (uint32_t sample = rank; sample < SAMPLES; sample += size) histogram[sample * sample / 7 % BINS]++;
}

struct gpu {
    CUcontext context;
    CUstream stream;
    CUdeviceptr histogram;
};

/* Copies between pageable memory and a GPU, and waits for the GPU's stream. */
static void copy(struct gpu *gpu, CUdeviceptr to, CUdeviceptr from) {
    check_cuda(cuCtxPushCurrent(gpu->context));
    check_cuda(cuMemcpyAsync(to, from, BINS * sizeof(uint32_t), gpu->stream));
    check(commsvc_stream_synchronize(gpu->stream));
    check_cuda(cuCtxPopCurrent(&gpu->context));
}

static struct gpu open_gpu(int ordinal) {
    struct gpu gpu;
    CUdevice device;
    check_cuda(cuDeviceGet(&device, ordinal));
    check_cuda(cuDevicePrimaryCtxRetain(&gpu.context, device));
    check_cuda(cuCtxPushCurrent(gpu.context));
    check_cuda(cuStreamCreate(&gpu.stream, CU_STREAM_NON_BLOCKING));
    check_cuda(cuMemAlloc(&gpu.histogram, BINS * sizeof(uint32_t)));
    check_cuda(cuCtxPopCurrent(&gpu.context));
    return gpu;
}

int main(void) {
    int devices;
    check_cuda(cuInit(0));
    check_cuda(cuDeviceGetCount(&devices));
    int count = devices < MIN_ENDPOINTS ? MIN_ENDPOINTS : devices < MAX_ENDPOINTS ? devices : MAX_ENDPOINTS;

    commsvc_comm_t world, endpoints[MAX_ENDPOINTS];
    struct gpu gpus[MAX_ENDPOINTS];
    uint32_t histogram[BINS], alone[BINS];
    check(commsvc_init(&world));
    check(commsvc_comm_create_endpoints(world, count, endpoints));
    for (int i = 0; i < count; i++) {
        gpus[i] = open_gpu(i % devices);
        count_samples(histogram, i, count);
        copy(&gpus[i], gpus[i].histogram, (CUdeviceptr)histogram);
    }

    /* Without the group, the first call would wait for the others, which this thread has yet to make.
     * Streams and buffers bring their own context, so none need be current. */
    check(commsvc_group_start());
    for (int i = 0; i < count; i++)
        check(commsvc_allreduce(COMMSVC_IN_PLACE, (void *)gpus[i].histogram, BINS, COMMSVC_UINT32, COMMSVC_SUM,
                                endpoints[i], gpus[i].stream));
    check(commsvc_group_end());

    int wrong = 0;
    count_samples(alone, 0, 1);
    for (int i = 0; i < count; i++) {
        copy(&gpus[i], (CUdeviceptr)histogram, gpus[i].histogram);
        int right = memcmp(histogram, alone, sizeof alone) == 0;
        printf("endpoint %d of %d, on GPU %d: %s\n", i, count, i % devices, right ? "right" : "WRONG");
        wrong += !right;
        check(commsvc_comm_free(&endpoints[i]));
    }
    check(commsvc_finalize());
    return wrong != 0;
}
