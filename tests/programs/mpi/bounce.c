/* Direct messages through the sender's bounce buffer. Only such a send can end before its receive has been posted, as
 * all but the first two here must. Rank 0 sends, and rank 1 receives.
 * It needs MPS, or else an argument, with which each rank takes a GPU of its own. */
#include "arrays.h"

enum { UNIT_INTS = (512 << 10) / sizeof(int), MOST_INTS = (8 << 20) / sizeof(int) };

static void send(const void *buf, int count, MPI_Datatype type, int tag) {
    enum { PATIENCE_SECONDS = 60 };
    MPI_Request request;
    MPI_Isend(buf, count, type, 1, tag, WORLD, &request);
    const double start = MPI_Wtime();
    for (int done = 0; !done; MPI_Test(&request, &done, MPI_STATUS_IGNORE)) EXPECT(MPI_Wtime() - start < PATIENCE_SECONDS);
}

static void send_and_overwrite(int length, int seed) {
    const Array a = new_array(DEVICE, length, seed);
    send(a.at, length, MPI_INT, seed);
    fill(a, seed + 1);
    forget_arrays();
}

static void expect_message(int memory, int length, int seed) {
    const Array room = new_room(memory, length + 3);
    MPI_Status status;
    MPI_Recv(room.at, room.length, MPI_INT, 0, seed, WORLD, &status);
    EXPECT(describes(&status, 0, seed, length) && holds(room, seed, length));
    forget_arrays();
}

/* Together the rounds have more than the buffer holds, so its units are used again. */
static void lengths_around_units(void) {
    const int lengths[] = {UNIT_INTS - 1, UNIT_INTS, UNIT_INTS + 1, LONG + 1, MOST_INTS};
    for (int round = 0; round < 4; round++) {
        snprintf(context, sizeof context, "lengths around units, round %d", round);
        for (int i = 0; i < LENGTH(lengths) && rank == 0; i++) send_and_overwrite(lengths[i], round + i);
        MPI_Barrier(WORLD);
        for (int i = LENGTH(lengths) - 1; i >= 0 && rank == 1; i--) expect_message(round % 2, lengths[i], round + i);
        MPI_Barrier(WORLD);
    }
}

/* The sender takes every second int, and the receiver leaves two between any two of them. */
static void gaps_at_both_ends(void) {
    strcpy(context, "gaps at both ends");
    const int stride = 2 + rank;
    const Array a = new_array(DEVICE, stride * LONG, rank ? UNWRITTEN : 1);
    MPI_Datatype type;
    MPI_Type_vector(LONG, 1, stride, MPI_INT, &type);
    MPI_Type_commit(&type);
    if (rank == 0) send(a.at, 1, type, 0);
    MPI_Barrier(WORLD);
    if (rank == 1) MPI_Recv(a.at, 1, type, 0, 0, WORLD, MPI_STATUS_IGNORE);
    int *values = read_array(a);
    for (int i = 0; i < a.length && rank == 1; i++) EXPECT(values[i] == (i % stride ? UNWRITTEN : value_at(1, i / stride * 2)));
    free(values);
    MPI_Type_free(&type);
    forget_arrays();
}

static void *new_context(int gpu) {
    void *made;
    CU(cuCtxCreate_v2, &made, 0, gpu, 0);
    arenas[DEVICE] = NULL;
    return made;
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(WORLD, &rank);
    CU(cuInit, 0, 0, 0, 0);
    const int gpu = argc > 1 ? rank : 0;
    void *first = new_context(gpu);
    strcpy(context, "the messages after which the buffer is mapped");
    for (int i = 0; i < 2; i++, MPI_Barrier(WORLD)) rank ? expect_message(DEVICE, LONG, i) : send_and_overwrite(LONG, i);
    lengths_around_units();
    gaps_at_both_ends();

    for (int seed = 1; seed <= 4 && rank == 0; seed++) send_and_overwrite(LONG, seed);
    MPI_Barrier(WORLD);
    if (rank == 1) {
        strcpy(context, "into another context");
        new_context(gpu);
        expect_message(DEVICE, LONG, 1);
        strcpy(context, "after the context of the mapping has gone");
        CU(cuCtxDestroy_v2, first, 0, 0, 0);
        expect_message(HOST, LONG, 2), expect_message(DEVICE, LONG, 3);
    }
    MPI_Barrier(WORLD);
    if (rank == 0) CU(cuCtxDestroy_v2, first, 0, 0, 0);
    MPI_Barrier(WORLD);
    strcpy(context, "after the sender's context has gone");
    if (rank == 1) expect_message(DEVICE, LONG, 4);
    return end();
}
