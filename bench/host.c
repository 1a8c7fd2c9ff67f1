/* Times blocking calls on host memory: a float32 all-reduce, and a ping-pong between ranks 0 and 1, one
 * way. With -DMPI it uses an MPI, and otherwise commsvc. The arguments name the workloads. */
#define _GNU_SOURCE
#include <string.h>

static float *in, *out;

#ifdef MPI
#undef MPI
#include "sides/join_mpi.h"

static void allreduce(size_t count) { MPI_Allreduce(in, out, (int)count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD); }
static void send_to(int peer, size_t count) { MPI_Send(in, (int)count, MPI_FLOAT, peer, 0, MPI_COMM_WORLD); }
static void receive(int peer, size_t count) { MPI_Recv(out, (int)count, MPI_FLOAT, peer, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE); }
static void allocate(size_t bytes, void *buffer) { MPI_Alloc_mem((MPI_Aint)bytes, MPI_INFO_NULL, buffer); }
#else
#include "sides/join_commsvc.h"

static void allreduce(size_t count) { ok(commsvc_allreduce(in, out, count, COMMSVC_FLOAT32, COMMSVC_SUM, world, COMMSVC_BLOCKING)); }
static void send_to(int peer, size_t count) { ok(commsvc_send(in, count, COMMSVC_FLOAT32, peer, 0, world, COMMSVC_BLOCKING)); }
static void receive(int peer, size_t count) { ok(commsvc_recv(out, count, COMMSVC_FLOAT32, peer, 0, world, NULL, COMMSVC_BLOCKING)); }
static void allocate(size_t bytes, void *buffer) { ok(commsvc_alloc(bytes, COMMSVC_MEMORY_HOST, buffer)); }
#endif

static const size_t sizes[] = {8, 4 << 10, 64 << 10, 1 << 20, 16 << 20}, most_bytes = 16 << 20;
static int step;

/* Small whole numbers, so that every sum is exact. The first changes with each step. */
static float input(size_t i, int of) { return (float)((i * 7 + (size_t)of * 13 + (i ? 0 : (size_t)step)) % 4093); }

static void allreduce_steps(size_t bytes, int steps) {
    while (steps--) {
        step++;
        in[0] = input(0, rank);
        allreduce(bytes / sizeof(float));
    }
}

static void pingpong_steps(size_t bytes, int steps) {
    while (steps--) {
        step++;
        in[0] = input(0, rank);
        if (rank == 0) send_to(1, bytes / sizeof(float));
        if (rank < 2) receive(1 - rank, bytes / sizeof(float));
        if (rank == 1) send_to(0, bytes / sizeof(float));
    }
}

static void expect(size_t bytes, int first, int last) {
    for (size_t i = 0; i < bytes / sizeof(float); i++) {
        float want = 0;
        for (int r = first; r <= last; r++) want += input(i, r);
        if (out[i] != want) fail("WRONG RESULT");
        out[i] = -1;
    }
}

int main(int argc, char **argv) {
    open_side();
    for (int w = 1; w < argc; w++) {
        int pingpong = strcmp(argv[w], "pingpong") == 0;
        if (strcmp(argv[w], "allreduce_own_memory") == 0) {
            allocate(most_bytes, &in);
            allocate(most_bytes, &out);
        } else if (!(in = aligned_alloc(4096, most_bytes)) || !(out = aligned_alloc(4096, most_bytes))) {
            fail("out of memory");
        }
        for (size_t i = 0; i < most_bytes / sizeof(float); i++) in[i] = input(i, rank);
        for (size_t s = 0; s < sizeof sizes / sizeof *sizes; s++) {
            double time = measure(pingpong ? pingpong_steps : allreduce_steps, sizes[s], 20e3);
            if (!pingpong) expect(sizes[s], 0, ranks - 1);
            if (pingpong && rank < 2) expect(sizes[s], 1 - rank, 1 - rank);
            report(argv[w], sizes[s], pingpong ? time / 2 : time);
        }
    }
    close_side();
}
