/* Short messages from a device, which go through the sender's bounce buffer on the host while that has room. Rank 0 sends, and
 * rank 1 receives. With an argument, the ranks cannot share memory, and every short message must be staged. */
#include "arrays.h"

enum { UNITS = 64, UNIT_INTS = (32 << 10) / sizeof(int), LEAST_INTS = 1024 / sizeof(int) + 1, MOST_INTS = 2 * UNIT_INTS };

static bool unshared;

static void expect_message(int memory, int length, int tag, bool bounced) {
    const Array room = new_room(memory, length + 3);
    MPI_Status status;
    OWN(Probe)(0, tag, WORLD, &status);
    EXPECT(describes(&status, 0, tag, bounced && !unshared ? LIKE_A_PLACEHOLDER : length));
    OK(MPI_Recv(room.at, room.length, MPI_INT, 0, tag, WORLD, &status));
    EXPECT(describes(&status, 0, tag, length) && holds(room, tag, length));
}

/* All are sent before any is received, and the first `fitting` have room. */
static void send_many(int count, int length, int fitting) {
    MPI_Request requests[count];
    snprintf(context, sizeof context, "%d messages of %d ints", count, length);
    for (int i = 0; i < count && rank == 0; i++) OK(MPI_Isend(new_array(DEVICE, length, i).at, length, MPI_INT, 1, i, WORLD, &requests[i]));
    MPI_Barrier(WORLD);
    for (int i = count - 1; i >= 0 && rank == 1; i--) expect_message(i % 2, length, i, i < fitting);
    for (int i = 0; i < count && rank == 0; i++) OK(MPI_Wait(&requests[i], MPI_STATUS_IGNORE));
    MPI_Barrier(WORLD);
    forget_arrays();
}

static void truncation(void) {
    strcpy(context, "truncation");
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    for (int memory = HOST; memory <= DEVICE; memory++) {
        const Array a = rank ? new_room(memory, SHORT - 1) : new_array(DEVICE, SHORT, 1);
        if (rank == 0) OK(MPI_Send(a.at, SHORT, MPI_INT, 1, 0, WORLD));
        else EXPECT(class_of(MPI_Recv(a.at, a.length, MPI_INT, 0, 0, WORLD, MPI_STATUS_IGNORE)) == MPI_ERR_TRUNCATE);
    }
    MPI_Barrier(WORLD);
}

/* A program may free the request of a receive, and learn from a later call that a short message has come. */
static void freed_receives(void) {
    enum { BY_RECV, BY_WAIT, BY_TEST, BY_PROBE, BY_SENDRECV, BY_BARRIER, WAYS };
    for (int way = 0; way < WAYS; way++, forget_arrays()) {
        const Array a = rank ? new_room(HOST, LEAST_INTS) : new_array(DEVICE, LEAST_INTS, way);
        MPI_Request request;
        int done = 0;
        snprintf(context, sizeof context, "a freed receive, way %d", way);
        if (rank == 1) OK(MPI_Irecv(a.at, a.length, MPI_INT, 0, 0, WORLD, &request) ?: MPI_Request_free(&request));
        OWN(Barrier)(WORLD);
        if (rank == 0) OK(MPI_Send(a.at, a.length, MPI_INT, 1, 0, WORLD) ?: MPI_Send(NULL, 0, MPI_INT, 1, 1, WORLD));
        if (way == BY_BARRIER) OK(MPI_Barrier(WORLD));
        if (rank == 0) continue;
        OWN(Probe)(0, 1, WORLD, MPI_STATUS_IGNORE);
        if (way == BY_RECV) OK(MPI_Recv(NULL, 0, MPI_INT, 0, 1, WORLD, MPI_STATUS_IGNORE));
        if (way == BY_WAIT || way == BY_TEST) OK(MPI_Irecv(NULL, 0, MPI_INT, 0, 1, WORLD, &request));
        if (way == BY_WAIT) OK(MPI_Wait(&request, MPI_STATUS_IGNORE));
        while (way == BY_TEST && !done) OK(MPI_Test(&request, &done, MPI_STATUS_IGNORE));
        if (way == BY_PROBE) OK(MPI_Probe(0, 1, WORLD, &(MPI_Status){0}));
        if (way == BY_SENDRECV) OK(MPI_Sendrecv(NULL, 0, MPI_INT, MPI_PROC_NULL, 0, NULL, 0, MPI_INT, 0, 1, WORLD, MPI_STATUS_IGNORE));
        EXPECT(holds(a, way, a.length));
        if (way == BY_PROBE || way == BY_BARRIER) OK(MPI_Recv(NULL, 0, MPI_INT, 0, 1, WORLD, MPI_STATUS_IGNORE));
    }
    MPI_Barrier(WORLD);
}

int main(int argc, char **argv) {
    (void)argv;
    unshared = argc > 1;
    start(MPI_THREAD_SINGLE);
    freed_receives();
    send_many(2, LEAST_INTS - 1, 0);
    send_many(UNITS + 2, LEAST_INTS, UNITS);
    send_many(UNITS + 2, UNIT_INTS, UNITS);
    send_many(UNITS / 2 + 2, UNIT_INTS + 1, UNITS / 2);
    truncation();
    send_many(UNITS / 2 + 2, MOST_INTS, UNITS / 2);
    /* The sidecar takes a long one, and its receiver must still know it for a placeholder. */
    unshared = false;
    send_many(1, LONG, 1);
    return end();
}
