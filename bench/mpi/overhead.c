/* What the MPI layer costs a program that has only host memory. Each workload is timed through the layer and through the
 * MPI's own functions in turns, in one process, so that both see the same machine.
 *
 *   mpicc -O2 bench/mpi/overhead.c -o overhead -ldl && commsvc run --mpi mpirun -n 2 ./overhead [threads] [WORKLOAD ...]
 *
 * With `threads` it asks for MPI_THREAD_MULTIPLE, as mpi4py does.
 * A line has, for each size, the MPI's microseconds and the layer's time over the MPI's: medians of several turns. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CALLS(F)                                                                                                        \
    F(Send) F(Recv) F(Isend) F(Irecv) F(Waitall) F(Sendrecv) F(Probe) F(Barrier) F(Bcast) F(Gather) F(Gatherv) F(Scatter) \
    F(Scatterv) F(Allgather) F(Allgatherv) F(Alltoall) F(Alltoallv) F(Reduce) F(Allreduce) F(Scan) F(Exscan)              \
    F(Reduce_scatter_block) F(Reduce_scatter) F(Iallreduce) F(Send_init) F(Recv_init) F(Startall) F(Request_free)
#define FIELD(name) __typeof__(MPI_##name) *name;
#define THROUGH_LAYER(name) sides[LAYER].name = dlsym(RTLD_DEFAULT, "MPI_" #name);
#define OF_MPI(name) sides[OWN].name = dlsym(library, "MPI_" #name);

enum { OWN, LAYER, TURNS = 31, WINDOW = 32, MOST_RANKS = 64, MOST_BYTES = 4 << 20 };
static struct { CALLS(FIELD) } sides[2], *mpi;
static int rank, size, n, counts[MOST_RANKS], displs[MOST_RANKS];
static float *in, *out;
static MPI_Request requests[WINDOW];
static MPI_Status statuses[WINDOW];

#define W MPI_COMM_WORLD
#define F MPI_FLOAT

/* Messages go between ranks 0 and 1, 2 and 3, and so on. */
static void round_trip(int probes) {
    if (rank % 2 == 0) mpi->Send(in, n, F, rank ^ 1, 0, W);
    if (probes) mpi->Probe(rank ^ 1, 0, W, statuses);
    mpi->Recv(out, n, F, rank ^ 1, 0, W, MPI_STATUS_IGNORE);
    if (rank % 2) mpi->Send(in, n, F, rank ^ 1, 0, W);
}

static void halo(int room) {
    mpi->Irecv(out, room, F, rank ^ 1, 0, W, &requests[0]);
    mpi->Isend(in, n, F, rank ^ 1, 0, W, &requests[1]);
    mpi->Waitall(2, requests, statuses);
}

/* Every second float, as in a column of a grid. */
static void run_strided(int steps) {
    MPI_Datatype column;
    MPI_Type_vector(n, 1, 2, F, &column);
    MPI_Type_commit(&column);
    while (steps--) {
        mpi->Irecv(out, 1, column, rank ^ 1, 0, W, &requests[0]);
        mpi->Isend(in, 1, column, rank ^ 1, 0, W, &requests[1]);
        mpi->Waitall(2, requests, statuses);
    }
    MPI_Type_free(&column);
}

static void persistent(int steps, int room) {
    mpi->Recv_init(out, room, F, rank ^ 1, 0, W, &requests[0]);
    mpi->Send_init(in, n, F, rank ^ 1, 0, W, &requests[1]);
    while (steps--) mpi->Startall(2, requests), mpi->Waitall(2, requests, statuses);
    mpi->Request_free(&requests[0]), mpi->Request_free(&requests[1]);
}

static void run_persistent(int steps) { persistent(steps, n); }
static void run_persistent_with_room(int steps) { persistent(steps, MOST_BYTES / sizeof(float)); }

static void window(void) {
    for (int i = 0; i < WINDOW; i++) rank % 2 ? mpi->Irecv(out, n, F, rank ^ 1, 0, W, &requests[i]) : mpi->Isend(in, n, F, rank ^ 1, 0, W, &requests[i]);
    mpi->Waitall(WINDOW, requests, statuses);
    rank % 2 ? mpi->Send(in, 0, F, rank ^ 1, 0, W) : mpi->Recv(out, 0, F, rank ^ 1, 0, W, MPI_STATUS_IGNORE);
}

#define WORKLOADS(X)                                                                        \
    X(pingpong, round_trip(0))                                                              \
    X(probed, round_trip(1))                                                                \
    X(sendrecv, mpi->Sendrecv(in, n, F, rank ^ 1, 0, out, n, F, rank ^ 1, 0, W, statuses))  \
    X(halo, halo(n))                                                                        \
    X(halo_with_room, halo(MOST_BYTES / sizeof(float)))                                     \
    X(window, window())                                                                     \
    X(barrier, mpi->Barrier(W))                                                             \
    X(bcast, mpi->Bcast(out, n, F, 0, W))                                                   \
    X(gather, mpi->Gather(in, n, F, out, n, F, 0, W))                                       \
    X(gatherv, mpi->Gatherv(in, n, F, out, counts, displs, F, 0, W))                        \
    X(scatter, mpi->Scatter(in, n, F, out, n, F, 0, W))                                     \
    X(scatterv, mpi->Scatterv(in, counts, displs, F, out, n, F, 0, W))                      \
    X(allgather, mpi->Allgather(in, n, F, out, n, F, W))                                    \
    X(allgatherv, mpi->Allgatherv(in, n, F, out, counts, displs, F, W))                     \
    X(alltoall, mpi->Alltoall(in, n, F, out, n, F, W))                                      \
    X(alltoallv, mpi->Alltoallv(in, counts, displs, F, out, counts, displs, F, W))          \
    X(reduce, mpi->Reduce(in, out, n, F, MPI_SUM, 0, W))                                    \
    X(allreduce, mpi->Allreduce(in, out, n, F, MPI_SUM, W))                                 \
    X(scan, mpi->Scan(in, out, n, F, MPI_SUM, W))                                           \
    X(exscan, mpi->Exscan(in, out, n, F, MPI_SUM, W))                                       \
    X(reduce_scatter_block, mpi->Reduce_scatter_block(in, out, n, F, MPI_SUM, W))           \
    X(reduce_scatter, mpi->Reduce_scatter(in, out, counts, F, MPI_SUM, W))                  \
    X(iallreduce, (mpi->Iallreduce(in, out, n, F, MPI_SUM, W, requests), mpi->Waitall(1, requests, statuses)))
#define DEFINE(name, call) static void run_##name(int steps) { while (steps--) call; }
#define ROW(name, call) {#name, run_##name},
WORKLOADS(DEFINE)

static const struct {
    const char *name;
    void (*run)(int steps);
} workloads[] = {{"strided", run_strided}, {"persistent", run_persistent}, {"persistent_with_room", run_persistent_with_room}, WORKLOADS(ROW)};

/* Returns the slowest rank's seconds a step. */
static double time_of(void (*run)(int), int side, int steps) {
    mpi = &sides[side];
    sides[OWN].Barrier(W);
    double seconds = -MPI_Wtime();
    run(steps);
    seconds += MPI_Wtime();
    sides[OWN].Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, W);
    return seconds / steps;
}

static int ascending(const void *a, const void *b) { return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b); }

static double median(double values[TURNS]) { return qsort(values, TURNS, sizeof *values, ascending), values[TURNS / 2]; }

static void measure(void (*run)(int), int bytes) {
    const double seconds_a_turn = 4e-4;
    n = bytes / sizeof(float);
    for (int r = 0; r < size; r++) counts[r] = n, displs[r] = r * n;
    time_of(run, LAYER, 2);
    int steps = 1 + seconds_a_turn / time_of(run, OWN, bytes < 1 << 16 ? 50 : 2);
    double own[TURNS], ratios[TURNS];
    for (int turn = 0; turn < TURNS; turn++) {
        double times[2];
        for (int i = 0; i < 2; i++) times[(turn + i) % 2] = time_of(run, (turn + i) % 2, steps);
        own[turn] = times[OWN], ratios[turn] = times[LAYER] / times[OWN];
    }
    if (rank == 0) printf(" %8.2f (%4.2f)", median(own) * 1e6, median(ratios));
}

int main(int argc, char **argv) {
    const int sizes[] = {8, 512, 4096, 64 << 10, 68 << 10, 512 << 10, MOST_BYTES}, size_count = sizeof sizes / sizeof *sizes;
    const int threads = argc > 1 && strcmp(argv[1], "threads") == 0;
    MPI_Init_thread(&argc, &argv, threads ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE, &(int){0});
    MPI_Comm_rank(W, &rank);
    MPI_Comm_size(W, &size);
    Dl_info found;
    void *library = dladdr(dlsym(RTLD_DEFAULT, "PMPI_Comm_rank"), &found) ? dlopen(found.dli_fname, RTLD_NOW | RTLD_NOLOAD) : NULL;
    if (!library || !dlsym(RTLD_DEFAULT, "commsvc_mpi_counts") || size % 2 || size > MOST_RANKS) {
        fprintf(stderr, "run this under commsvc run --mpi, with an even number of ranks up to %d\n", MOST_RANKS);
        MPI_Abort(W, 2);
    }
    CALLS(THROUGH_LAYER) CALLS(OF_MPI)
    in = malloc((size_t)size * MOST_BYTES), out = calloc(size, MOST_BYTES);
    for (size_t i = 0; i < size * (MOST_BYTES / sizeof *in); i++) in[i] = i % 7;

    for (int s = 0; s < size_count && rank == 0; s++) printf("%s%14d B%s", s ? "" : "                    ", sizes[s], s + 1 < size_count ? "" : "\n");
    for (size_t w = 0; w < sizeof workloads / sizeof *workloads; w++) {
        int wanted = argc == 1 + threads;
        for (int i = 1; i < argc; i++) wanted |= strcmp(argv[i], workloads[w].name) == 0;
        if (!wanted) continue;
        if (rank == 0) printf("%-20s", workloads[w].name);
        for (int s = 0; s < size_count; s++) measure(workloads[w].run, sizes[s]);
        if (rank == 0) puts(""), fflush(stdout);
    }
    return MPI_Finalize();
}
