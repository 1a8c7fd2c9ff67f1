/* Times what a large job has many of, at one number and at ten times that. Each figure is the
 * microseconds for one, so it stays level where the cost grows no faster than the job. */
#define _GNU_SOURCE
#include "sides/join_commsvc.h"

static void communicators(size_t count, int steps) {
    static commsvc_comm_t all[4000];
    while (steps--) {
        for (size_t i = 0; i < count; i++) {
            float x = 1;
            ok(commsvc_comm_dup(world, &all[i]));
            ok(commsvc_allreduce(COMMSVC_IN_PLACE, &x, 1, COMMSVC_FLOAT32, COMMSVC_SUM, all[i], COMMSVC_BLOCKING));
            if (x != (float)ranks) fail("a wrong sum");
        }
        for (size_t i = 0; i < count; i++) ok(commsvc_comm_free(&all[i]));
    }
}

static void buffers(size_t count, int steps) {
    static void *all[10000];
    while (steps--) {
        for (size_t i = 0; i < count; i++) {
            ok(commsvc_alloc(4096, COMMSVC_MEMORY_HOST, &all[i]));
            ok(commsvc_register(all[i], 4096, world));
        }
        for (size_t i = 0; i < count; i++) {
            ok(commsvc_deregister(all[i], world));
            ok(commsvc_free(all[i]));
        }
    }
}

static void waitany(size_t count, int steps) {
    static commsvc_request_t all[30000];
    static int received[30000];
    while (steps--) {
        int index;
        for (int i = 0; i < (int)count; i++)
            ok(commsvc_irecv(&received[i], 1, COMMSVC_INT32, (rank + ranks - 1) % ranks, i, world, COMMSVC_BLOCKING, &all[i]));
        for (int i = 0; i < (int)count; i++) ok(commsvc_send(&i, 1, COMMSVC_INT32, (rank + 1) % ranks, i, world, COMMSVC_BLOCKING));
        for (size_t i = 0; i < count; i++) {
            ok(commsvc_waitany((int)count, all, &index, NULL));
            if (received[index] != index) fail("a wrong message");
        }
    }
}

static void at_two_sizes(const char *name, workload *run, size_t count) {
    report(name, count / 10, time_of(run, count / 10, 10) / (double)(count / 10));
    report(name, count, time_of(run, count, 1) / (double)count);
}

int main(void) {
    open_side();
    at_two_sizes("communicators", communicators, 4000);
    at_two_sizes("buffers", buffers, 10000);
    at_two_sizes("waitany", waitany, 30000);
    close_side();
    return 0;
}
