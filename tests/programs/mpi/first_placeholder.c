/* A host-only rank meets its first direct message, until which the layer only notes its receives. That happens once in a
 * process, so the first argument numbers the way. A second is "threads" or "persistent". Rank 0 sends, and rank 1 receives. */
#include "completion.h"

/* The ways are the wait families, and then those of this list. */
enum { BY_WAIT = 5, BY_WAITALL, AFTER_FREEING_HANDLES, AFTER_A_CANCEL, AMONG_MANY, IN_A_CALLBACK, OF_A_DERIVED_TYPE };

static void first_placeholder(int way, bool persistent) {
    enum { MOST = 130 };
    const int count = way == AMONG_MANY ? MOST : 4;
    MPI_Request requests[MOST];
    MPI_Status statuses[MOST];
    Array arrays[MOST];
    int indices[MOST];
    /* A host message of a placeholder's length comes before and after the first placeholder, which is for a short message. */
    const int odd_one[] = {LONG - 1, LIKE_A_PLACEHOLDER, SHORT, LIKE_A_PLACEHOLDER, LONG};
    for (int round = 0; round < LENGTH(odd_one); round++, forget_arrays()) {
        MPI_Comm comm;
        MPI_Datatype type;
        snprintf(context, sizeof context, "first placeholder, way %d, round %d", way, round);
        MPI_Comm_dup(WORLD, &comm);
        MPI_Type_contiguous(LONG, MPI_INT, &type);
        MPI_Type_commit(&type);
        for (int i = 0; i < count && rank == 1; i++) {
            const bool derived = way == OF_A_DERIVED_TYPE && i > 1;
            OK((persistent ? MPI_Recv_init : MPI_Irecv)((arrays[i] = new_room(HOST, LONG)).at, derived ? 1 : LONG, derived ? type : MPI_INT, 0, i, comm, &requests[i]));
        }
        /* A first run that gets no placeholder must leave the second watched. */
        if (persistent && rank == 1) OK(MPI_Startall(count, requests) ?: MPI_Waitall(count, requests, statuses) ?: MPI_Startall(count, requests));
        for (int i = 0; i < count && persistent && rank == 0; i++) OK(MPI_Send(NULL, 0, MPI_INT, 1, i, comm));
        for (int i = 0, n; i < count && rank == 0; i++) {
            n = i == 2 ? odd_one[round] : TINY;
            OK(MPI_Isend(new_array(n == LONG || n == SHORT ? DEVICE : HOST, n, round + i).at, n, MPI_INT, 1, i, comm, &requests[i]));
        }
        if (way == AFTER_FREEING_HANDLES || way == OF_A_DERIVED_TYPE) MPI_Type_free(&type), MPI_Type_vector(2, 1, 5, MPI_INT, &type), MPI_Comm_free(&comm);
        if (way == AFTER_A_CANCEL) {
            MPI_Request other;
            OK(MPI_Irecv(new_room(HOST, LONG).at, LONG, MPI_INT, !rank, MOST, comm, &other) ?: MPI_Cancel(&other) ?: MPI_Wait(&other, MPI_STATUS_IGNORE));
        }
        if (way == IN_A_CALLBACK) call_back(WORLD, wait_for_request, &requests[2]);
        for (int i = 0; i < count && way == BY_WAIT; i++) OK(MPI_Wait(&requests[i], MPI_STATUS_IGNORE));
        if (way > BY_WAIT) OK(MPI_Waitall(count, requests, statuses));
        for (int left = way < BY_WAIT ? count : 0; left > 0;)
            for (int k = complete_some(way, count, requests, indices, statuses) - 1; k >= 0; k--, left--)
                EXPECT(rank == 0 || describes(&statuses[k], 0, indices[k], indices[k] == 2 ? odd_one[round] : TINY));
        for (int i = 0; i < count && rank == 1; i++) EXPECT(holds(arrays[i], round + i, i == 2 ? odd_one[round] : TINY));
        for (int i = 0; i < count && persistent && rank == 1; i++) OK(MPI_Request_free(&requests[i]));
        if (comm != MPI_COMM_NULL) MPI_Comm_free(&comm);
        MPI_Type_free(&type);
    }
}

int main(int argc, char **argv) {
    const char *mode = argc > 2 ? argv[2] : "";
    start(strcmp(mode, "threads") == 0 ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE);
    EXPECT(argc >= 2 && size == 2);
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    first_placeholder(atoi(argv[1]), strcmp(mode, "persistent") == 0);
    return end();
}
