/* Direct messages through the sender's bounce buffer. Only such a send can end before its receive has been posted, as
 * all but the first two here must. Rank 0 sends, and rank 1 receives.
 * It needs MPS, or else an argument, with which each rank takes a GPU of its own. With a second, the sender's GPU ends in a fault. */
#include "arrays.h"

#include <stdatomic.h>
#include <unistd.h>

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

/* The receiver must get the sender's next message, and nothing of the one that has failed. */
static void past_the_end(void) {
    strcpy(context, "past the end of an allocation");
    if (rank == 1) return expect_message(DEVICE, LONG, 8);
    const Array last = new_array(DEVICE, LONG, 8);
    EXPECT(class_of(MPI_Send(arenas[DEVICE] + ARENA_INTS - 1, LONG, MPI_INT, 1, 8, WORLD)) == MPI_ERR_BUFFER);
    send(last.at, LONG, MPI_INT, 8);
    forget_arrays();
}

static atomic_int *may_copy; /* in memory that both ranks share */

static void hold_stream(void *unused) {
    for ((void)unused; !*may_copy;) usleep(1000);
}

static void expect_incomplete(MPI_Request request) {
    MPI_Request both[] = {request, MPI_REQUEST_NULL};
    MPI_Status statuses[2];
    int flag = 1, indices[2];
    EXPECT(!MPI_Test(both, &flag, statuses) && !flag);
    EXPECT(!MPI_Request_get_status(request, &flag, statuses) && !flag);
    EXPECT(!MPI_Testall(2, both, &flag, statuses) && !flag);
    EXPECT(!MPI_Testany(2, both, indices, &flag, statuses) && !flag);
    EXPECT(!MPI_Testsome(2, both, &flag, indices, statuses) && flag == 0);
    OK(MPI_Ibarrier(MPI_COMM_SELF, &both[1]));
    EXPECT(!MPI_Waitany(2, both, indices, statuses) && indices[0] == 1);
    OK(MPI_Ibarrier(MPI_COMM_SELF, &both[1]));
    EXPECT(!MPI_Waitsome(2, both, &flag, indices, statuses) && flag == 1 && indices[0] == 1);
    EXPECT(both[0] == request);
}

/* The sender's copy is behind work that ends only once the receiver has tested the request, and has seen all its own streams finish. So the
 * receiver must not wait for the data, nor keep the bytes that the bounce buffer had before. With `fails`, that work ends in a fault. */
static void late_copy(int memory, int seed, bool fails) {
    snprintf(context, sizeof context, "a late copy, seed %d", seed);
    const Array a = rank ? new_room(memory, LONG) : new_array(DEVICE, LONG, seed);
    MPI_Request request;
    int done = 0, result;
    if (rank == 0) {
        void *freed;
        *may_copy = false;
        CU(cuMemAllocAsync, &freed, sizeof(int), 0, 0);
        CU(cuLaunchHostFunc, 0, hold_stream, 0, 0);
        CU(cuMemFreeAsync, freed, 0, 0, 0);
        if (fails) CU(cuMemsetD32Async, freed, 0, 1, 0);
        result = MPI_Send(a.at, a.length, MPI_INT, 1, seed, WORLD);
    } else {
        OK(OWN(Probe)(0, seed, WORLD, MPI_STATUS_IGNORE) ?: MPI_Irecv(a.at, a.length, MPI_INT, 0, seed, WORLD, &request));
        expect_incomplete(request);
        CU(cuCtxSynchronize, 0, 0, 0, 0);
        *may_copy = true;
        while (!(result = MPI_Test(&request, &done, MPI_STATUS_IGNORE)) && !done) {}
    }
    EXPECT(fails ? class_of(result) == (rank ? MPI_ERR_OTHER : MPI_ERR_BUFFER) : result == MPI_SUCCESS && holds(a, seed, LONG));
    MPI_Barrier(WORLD);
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

    MPI_Win window;
    OK(MPI_Win_allocate_shared(sizeof *may_copy, 1, MPI_INFO_NULL, WORLD, &may_copy, &window));
    OK(MPI_Win_shared_query(window, 0, &(MPI_Aint){0}, &(int){0}, &may_copy));
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    past_the_end();
    late_copy(HOST, 5, false), late_copy(DEVICE, 6, false);
    if (argc > 2) late_copy(DEVICE, 7, true);
    MPI_Win_free(&window);
    if (argc > 2) return end();
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);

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
