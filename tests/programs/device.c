/* commsvc.h with the CUDA driver's own streams and memory. Run with two ranks. */
#define _POSIX_C_SOURCE 200809L
#include "driver.h"

enum { COUNT = 5000, BYTES = COUNT * sizeof(float) };
static commsvc_comm_t world;
static int rank;

static void *current_context(void) {
    void *current;
    CU(cuCtxGetCurrent, &current, 0, 0, 0);
    return current;
}

static float host[COUNT];

static void fill(void *buffer, commsvc_stream_t stream) {
    for (int i = 0; i < COUNT; i++) host[i] = (float)(i * (rank + 1));
    CU(cuMemcpyAsync, buffer, host, BYTES, stream);
}

static void expect_sum(void *buffer, commsvc_stream_t stream) {
    CU(cuMemcpyAsync, host, buffer, BYTES, stream);
    OK(commsvc_stream_synchronize(stream));
    for (int i = 0; i < COUNT; i++) EXPECT(host[i] == (float)(3 * i));
}

static int sum(void *buffer, commsvc_stream_t stream) {
    return commsvc_allreduce(COMMSVC_IN_PLACE, buffer, COUNT, COMMSVC_FLOAT32, COMMSVC_SUM, world, stream);
}

int main(void) {
    CU(cuInit, 0, 0, 0, 0);
    OK(commsvc_init(&world));
    OK(commsvc_comm_rank(world, &rank));

    /* The library starts no context. */
    unsigned flags;
    int active;
    FAILS(commsvc_barrier(world, NULL), COMMSVC_ERR_ARG, "no CUDA context");
    OK(sum(host, COMMSVC_BLOCKING));
    CU(cuDevicePrimaryCtxGetState, 0, &flags, &active, 0);
    EXPECT(!active && !current_context());

    void *context = use_device(0), *plain, *pooled, *graph;
    commsvc_stream_t own = new_cuda_stream();
    CU(cuMemAlloc_v2, &plain, BYTES, 0, 0);
    commsvc_stream_t streams[] = {own, NULL, (commsvc_stream_t)1, (commsvc_stream_t)2};
    for (int i = 0; i < 4; i++) {
        fill(plain, streams[i]);
        OK(sum(plain, streams[i]));
        expect_sum(plain, streams[i]);
    }
    EXPECT(stats_of(world).on_gpu + stats_of(world).on_cpu == 5 && current_context() == context);

    CU(cuMemAllocAsync, &pooled, BYTES, own, 0);
    fill(pooled, own);
    OK(sum(pooled, own));
    expect_sum(pooled, own);
    EXPECT(strstr(stats_of(world).reason, "memory pool"));

    /* Streams and buffers bring their own context, and the thread is left without one. */
    fill(plain, own);
    fill(pooled, own);
    CU(cuCtxPopCurrent_v2, &context, 0, 0, 0);
    OK(sum(plain, own));
    OK(commsvc_stream_synchronize(own));
    OK(sum(pooled, COMMSVC_BLOCKING));
    EXPECT(!current_context());
    CU(cuCtxPushCurrent_v2, context, 0, 0, 0);
    expect_sum(plain, own);
    expect_sum(pooled, own);

    /* A call that blocks is no part of a capture, and does not break it. */
    void *instance;
    fill(plain, own);
    fill(pooled, own);
    OK(commsvc_stream_synchronize(own));
    CU(cuStreamBeginCapture_v2, own, 0, 0, 0);
    OK(sum(plain, own));
    OK(sum(pooled, COMMSVC_BLOCKING));
    CU(cuStreamEndCapture, own, &graph, 0, 0);
    expect_sum(pooled, own);
    CU(cuGraphInstantiateWithFlags, &instance, graph, 0, 0);
    CU(cuGraphLaunch, instance, own, 0, 0);
    expect_sum(plain, own);

    return passed(rank);
}
