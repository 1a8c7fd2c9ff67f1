/* One thread calls for one of its two endpoints, outside a group. Whichever way the call waits, the
 * error names the cure. With the argument "cuda" the calls are on a CUDA stream. Run alone. */
#include "driver.h"

enum { COLLECTIVE, RECEIVE, SEND, SPLIT, CALLS };

static int call(int which, commsvc_comm_t comm, void *buffer, commsvc_stream_t stream) {
    commsvc_comm_t never;
    switch (which) {
    case COLLECTIVE: return commsvc_allreduce(COMMSVC_IN_PLACE, buffer, 1, COMMSVC_INT32, COMMSVC_SUM, comm, stream);
    case RECEIVE: return commsvc_recv(buffer, 1, COMMSVC_INT32, 1, 0, comm, NULL, stream);
    case SEND: return commsvc_ssend(buffer, 1, COMMSVC_INT32, 1, 0, comm, stream);
    default: return commsvc_comm_split(comm, 0, 0, &never);
    }
}

int main(int argc, char *argv[]) {
    commsvc_comm_t world, alone;
    commsvc_config_t config = COMMSVC_CONFIG_INIT;
    commsvc_stream_t stream = COMMSVC_BLOCKING;
    int32_t value = 0;
    void *buffer = &value;
    if (argc > 1 && strcmp(argv[1], "cuda") == 0) {
        use_device(0);
        stream = new_cuda_stream();
        CU(cuMemAlloc_v2, &buffer, sizeof value, 0, 0);
    }
    /* The sidecar's start and its first use of the GPU must not count against the short timeout. */
    OK(commsvc_init(&world));
    OK(call(COLLECTIVE, world, buffer, stream));
    OK(commsvc_comm_synchronize(world));
    config.timeout = 1;
    OK(commsvc_comm_join("alone", 0, 1, &config, &alone));

    for (int which = 0; which < CALLS; which++) {
        commsvc_comm_t pair[2];
        printf("call %d\n", which);
        OK(commsvc_comm_create_endpoints(alone, 2, pair));
        FAILS(call(which, pair[0], buffer, stream), COMMSVC_ERR_TIMEOUT, "group");
        OK(commsvc_comm_free(&pair[0]));
        OK(commsvc_comm_free(&pair[1]));
    }
    OK(commsvc_comm_free(&alone));
    return passed(0);
}
