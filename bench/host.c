/* Times calls on host memory, on float32. With -DMPI it uses an MPI, and otherwise commsvc. The arguments name the
 * workloads, which are in the table at the end. With _own_memory after its name, a workload uses the library's allocator.
 * With _rewritten, each step first writes all that it sends, as a solver does. Otherwise only the first element changes,
 * so a peer that reads the buffer in place finds the rest in its own cache. */
#define _GNU_SOURCE
#include <string.h>

#ifdef MPI
#undef MPI
#include "sides/host_mpi.h"
#else
#include "sides/host_commsvc.h"
#endif

#ifndef ROUND_MICROS
#define ROUND_MICROS 20e3
#endif

enum { WINDOW = 64, WIDTH = 16, KIB = 1 << 10, MIB = 1 << 20 };

static float *in, *out;
static int step, rewrites;

/* Small whole numbers, so that every sum is exact. The first changes with each step. */
static float input(size_t i, int of) { return (float)((i * 7 + (size_t)of * 13 + (i ? 0 : (size_t)step)) % 4093); }

/* The rank is about to send the first `count` elements. */
static void next_step(size_t count) {
    typedef float four __attribute__((vector_size(4 * sizeof(float)), may_alias));
    static volatile float one = 1;
    const float factor = one;
    for (four *at = (four *)in, *end = at + (rewrites ? count / 4 : 0); at < end; at++) *at *= factor;
    step++;
    in[0] = input(0, rank);
}

/* Checks that `count` elements of the output, from `at`, are the sum of some ranks' inputs, from `from`. */
static void expect(size_t at, size_t count, size_t from, int first, int last) {
    for (size_t i = 0; i < count; i++) {
        float want = 0;
        for (int r = first; r <= last; r++) want += input(from + i, r);
        if (out[at + i] != want) fail("WRONG RESULT");
        out[at + i] = -1;
    }
}

static void allreduce_steps(size_t count, int steps) {
    while (steps--) {
        next_step(count);
        allreduce(in, out, count);
    }
}

static void allreduce_check(size_t count) { expect(0, count, 0, 0, ranks - 1); }

/* Between ranks 0 and 1. */
static void pingpong_steps(size_t count, int steps) {
    while (steps--) {
        next_step(count);
        if (rank == 0) send_to(1, in, count);
        if (rank < 2) receive(1 - rank, out, count);
        if (rank == 1) send_to(0, in, count);
    }
}

static void pingpong_check(size_t count) { expect(0, rank < 2 ? count : 0, 0, 1 - rank, 1 - rank); }

static int left(void) { return (rank + ranks - 1) % ranks; }
static int right(void) { return (rank + 1) % ranks; }

/* A step of a stencil code on a ring: a face from and to each neighbour, and then an all-reduce of 8 bytes. */
static void halo_steps(size_t count, int steps) {
    request requests[4];
    while (steps--) {
        next_step(2 * count);
        irecv(left(), 0, out, count, &requests[0]);
        irecv(right(), 1, out + count, count, &requests[1]);
        isend(right(), 0, in, count, &requests[2]);
        isend(left(), 1, in + count, count, &requests[3]);
        waitall(4, requests);
        allreduce(in, out + 2 * count, 2);
    }
}

/* The same with persistent messages. The first steps with a count record them, and those are not timed. */
static void halo_persistent_steps(size_t count, int steps) {
    static recording faces;
    static size_t recorded;
    if (count != recorded) {
        if (recorded) free_recording(&faces);
        record_begin(&faces);
        record_receive(&faces, left(), 0, out, count);
        record_receive(&faces, right(), 1, out + count, count);
        record_send(&faces, right(), 0, in, count);
        record_send(&faces, left(), 1, in + count, count);
        record_end(&faces);
        recorded = count;
    }
    while (steps--) {
        next_step(2 * count);
        start_and_wait(&faces);
        allreduce(in, out + 2 * count, 2);
    }
}

static void halo_check(size_t count) {
    expect(0, count, 0, left(), left());
    expect(count, count, count, right(), right());
    expect(2 * count, 2, 0, 0, ranks - 1);
}

/* The same with faces that are columns of a grid, which has `count` rows of one cache line. */
static void halo_columns_steps(size_t count, int steps) {
    request requests[4];
    column face;
    make_column(count, WIDTH, &face);
    while (steps--) {
        next_step(0);
        irecv_column(left(), 0, out, face, &requests[0]);
        irecv_column(right(), 1, out + WIDTH - 1, face, &requests[1]);
        isend_column(right(), 0, in, face, &requests[2]);
        isend_column(left(), 1, in + WIDTH - 1, face, &requests[3]);
        waitall(4, requests);
        allreduce(in, out + 1, 2);
    }
    free_column(&face);
}

static void halo_columns_check(size_t count) {
    for (size_t at = 0; at < count * WIDTH; at += WIDTH) {
        expect(at, 1, at, left(), left());
        expect(at + WIDTH - 1, 1, at + WIDTH - 1, right(), right());
    }
    expect(1, 2, 0, 0, ranks - 1);
}

/* Rank 0 has WINDOW messages to rank 1 in flight, each with its own buffers, and then waits for an empty reply. */
static void window_steps(size_t count, int steps) {
    request requests[WINDOW];
    while (steps--) {
        next_step(rank == 0 ? WINDOW * count : 0);
        if (rank >= 2) continue;
        for (size_t i = 0; i < WINDOW; i++) {
            if (rank == 0) isend(1, 1, in + i * count, count, &requests[i]);
            if (rank == 1) irecv(0, 1, out + i * count, count, &requests[i]);
        }
        waitall(WINDOW, requests);
        if (rank == 0) receive(1, out, 0);
        if (rank == 1) send_to(0, in, 0);
    }
}

static void window_check(size_t count) { expect(0, rank == 1 ? WINDOW * count : 0, 0, 0, 0); }

/* In the v collectives, every block has `count` elements, and rank 0 is the root. `sent` counts the blocks of a rank's input. */
static table counts, displs;

#define V_STEPS(name, sent, ...)                                             \
    static void name##_steps(size_t count, int steps) {                      \
        for (int r = 0; r < ranks; r++) {                                    \
            counts[r] = (__typeof__(*counts))count;                          \
            displs[r] = (__typeof__(*displs))(count * (size_t)r);            \
        }                                                                    \
        while (steps--) {                                                    \
            next_step(count * (size_t)(sent));                               \
            name(in, out, __VA_ARGS__);                                      \
        }                                                                    \
    }
V_STEPS(gatherv, 1, counts, displs)
V_STEPS(scatterv, rank == 0 ? ranks : 0, counts, displs)
V_STEPS(allgatherv, 1, counts, displs)
V_STEPS(alltoallv, ranks, counts, displs)
V_STEPS(reduce_scatterv, ranks, counts)

static void expect_block_of_each(size_t count, size_t from) {
    for (int r = 0; r < ranks; r++) expect((size_t)r * count, count, from, r, r);
}

static void gatherv_check(size_t count) { expect_block_of_each(rank == 0 ? count : 0, 0); }
static void scatterv_check(size_t count) { expect(0, count, (size_t)rank * count, 0, 0); }
static void allgatherv_check(size_t count) { expect_block_of_each(count, 0); }
static void alltoallv_check(size_t count) { expect_block_of_each(count, (size_t)rank * count); }
static void reduce_scatterv_check(size_t count) { expect(0, count, (size_t)rank * count, 0, ranks - 1); }

static void dup_steps(size_t count, int steps) {
    (void)count;
    while (steps--) dup_barrier_free();
}

static void no_check(size_t count) { (void)count; }

static double cpu_micros(void) {
    struct timespec t;
    clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &t);
    return (double)t.tv_sec * 1e6 + (double)t.tv_nsec / 1e3;
}

/* Returns the CPU time that a step takes of all ranks together. */
static double measure_cpu(workload *run, size_t count) {
    enum { STEPS = 1 };
    double times[ROUNDS];
    run(count, 2);
    for (int round = 0; round < ROUNDS; round++) {
        double start = cpu_micros();
        run(count, STEPS);
        team->values[rank] = (cpu_micros() - start) / STEPS;
        meet();
        times[round] = 0;
        for (int r = 0; r < ranks; r++) times[round] += team->values[r];
        meet();
    }
    return median(times);
}

#define BLOCKING_SIZES {8, 4 * KIB, 64 * KIB, 256 * KIB, MIB, 16 * MIB}
#define SIZES_FROM(least) {least, 4 * KIB, 64 * KIB, MIB}
#define V_WORKLOAD(name) {#name, name##_steps, name##_check, SIZES_FROM(16), 0, 1, 0}

static const struct {
    const char *name;
    workload *run; /* which is given a count of elements */
    void (*check)(size_t count);
    size_t sizes[6]; /* in bytes, of a message or a block; 0 is none */
    size_t blocks;   /* in the longer buffer; 0 is one for each rank */
    int divisor;     /* of a step's time */
    int cpu;         /* it reports CPU time, not elapsed time */
} workloads[] = {
    {"allreduce", allreduce_steps, allreduce_check, BLOCKING_SIZES, 1, 1, 0},
    {"allreduce_cpu", allreduce_steps, allreduce_check, {16 * MIB}, 1, 1, 1},
    {"pingpong", pingpong_steps, pingpong_check, BLOCKING_SIZES, 1, 2, 0},
    {"halo", halo_steps, halo_check, SIZES_FROM(8), 3, 1, 0},
    {"halo_persistent", halo_persistent_steps, halo_check, SIZES_FROM(8), 3, 1, 0},
    {"halo_columns", halo_columns_steps, halo_columns_check, SIZES_FROM(8), WIDTH, 1, 0},
    {"window", window_steps, window_check, SIZES_FROM(8), WINDOW, WINDOW, 0},
    {"dup", dup_steps, no_check, {4}, 1, 1, 0},
    V_WORKLOAD(gatherv),
    V_WORKLOAD(scatterv),
    V_WORKLOAD(allgatherv),
    V_WORKLOAD(alltoallv),
    V_WORKLOAD(reduce_scatterv),
};

static void run_workload(const char *name) {
    const char *own_memory = strstr(name, "_own_memory"), *rewritten = strstr(name, "_rewritten"), *suffix = own_memory ? own_memory : rewritten;
    rewrites = rewritten != NULL;
    size_t w = 0, length = suffix ? (size_t)(suffix - name) : strlen(name), bytes = 0;
    while (strlen(workloads[w].name) != length || strncmp(workloads[w].name, name, length))
        if (++w == sizeof workloads / sizeof *workloads) fail("there is no such workload");
    const size_t *sizes = workloads[w].sizes, *end = sizes;
    while (end < sizes + sizeof workloads[w].sizes / sizeof *sizes && *end) bytes = *end++;
    bytes *= workloads[w].blocks ? workloads[w].blocks : (size_t)ranks;
    if (own_memory) {
        allocate(bytes, &in);
        allocate(bytes, &out);
    } else if (!(in = aligned_alloc(4096, bytes)) || !(out = aligned_alloc(4096, bytes))) {
        fail("out of memory");
    }
    for (size_t i = 0; i < bytes / sizeof(float); i++) in[i] = input(i, rank);
    for (const size_t *size = sizes; size < end; size++) {
        size_t count = *size / sizeof(float);
        double time = workloads[w].cpu ? measure_cpu(workloads[w].run, count) : measure(workloads[w].run, count, ROUND_MICROS);
        workloads[w].check(count);
        report(name, *size, time / workloads[w].divisor);
    }
}

int main(int argc, char **argv) {
    open_side();
    for (int w = 1; w < argc; w++) run_workload(argv[w]);
    close_side();
}
