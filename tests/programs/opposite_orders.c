/* Two communicators on two CUDA streams, which two processes call in opposite orders. Each first
 * call waits for the other process's second, so no call may block and no stream hold up the other.
 * Run with two ranks. */
#include "driver.h"

enum { MOST = 3 << 20 };
static commsvc_comm_t comms[2];
static commsvc_stream_t streams[2];
static int32_t host[MOST];
static int rank;

/* Rank 0 sends on one communicator and receives on the other, so each starts with its ssend. */
static void call(int c, int message, void *buffer, size_t count) {
    if (!message) OK(commsvc_allreduce(COMMSVC_IN_PLACE, buffer, count, COMMSVC_INT32, COMMSVC_SUM, comms[c], streams[c]));
    else if (rank == c) OK(commsvc_ssend(buffer, count, COMMSVC_INT32, 1 - c, 0, comms[c], streams[c]));
    else OK(commsvc_recv(buffer, count, COMMSVC_INT32, c, 0, comms[c], NULL, streams[c]));
}

static void cross(const char *memory, void *buffers[2], int message, int count) {
    printf("rank %d: %s of %d elements in %s memory\n", rank, message ? "messages" : "all-reduces", count, memory);
    fflush(stdout);
    for (int c = 0; c < 2; c++) {
        for (int i = 0; i < count; i++) host[i] = (i + c) * (rank + 1);
        CU(cuMemcpyAsync, buffers[c], host, count * sizeof *host, streams[c]);
        OK(commsvc_stream_synchronize(streams[c]));
    }
    call(rank, message, buffers[rank], count);
    call(1 - rank, message, buffers[1 - rank], count);
    for (int c = 0; c < 2; c++) OK(commsvc_stream_synchronize(streams[c]));
    for (int c = 0; c < 2; c++) {
        CU(cuMemcpyAsync, host, buffers[c], count * sizeof *host, streams[c]);
        OK(commsvc_stream_synchronize(streams[c]));
        for (int i = 0; i < count; i++) EXPECT(host[i] == (i + c) * (message ? c + 1 : 3));
    }
}

int main(void) {
    void *plain[2], *pooled[2];
    use_device(0);
    /* Made in a row, so that they get different hardware queues. */
    for (int c = 0; c < 2; c++) streams[c] = new_cuda_stream();
    OK(commsvc_init(&comms[0]));
    OK(commsvc_comm_dup(comms[0], &comms[1]));
    rank = rank_in(comms[0]);
    for (int c = 0; c < 2; c++) {
        CU(cuMemAlloc_v2, &plain[c], sizeof host, 0, 0);
        CU(cuMemAllocAsync, &pooled[c], sizeof host, streams[c], 0);
    }
    for (int message = 0; message < 2; message++) {
        cross("plain", plain, message, 100);
        cross("plain", plain, message, MOST);
        cross("pooled", pooled, message, 100);
        cross("pooled", pooled, message, MOST);
    }
    OK(commsvc_comm_free(&comms[1]));
    return passed(rank);
}
