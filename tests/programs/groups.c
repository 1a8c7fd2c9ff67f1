/* Groups. Run with three ranks. */
#include <pthread.h>

#include "check.h"

enum { N = 3 };
static const commsvc_stream_t now = COMMSVC_BLOCKING;
static const commsvc_datatype_t T = COMMSVC_INT32;
static commsvc_comm_t world;
static int32_t rank, next, previous;

/* Outside a group, the ring of ssends would never end. */
static void nesting(void) {
    commsvc_status_t status;
    int32_t got = -1;
    status.source = -7;
    OK(commsvc_group_start());
    OK(commsvc_group_start());
    OK(commsvc_ssend(&rank, 1, T, next, 4, world, now));
    OK(commsvc_group_end());
    OK(commsvc_recv(&got, 1, T, COMMSVC_ANY_SOURCE, COMMSVC_ANY_TAG, world, &status, now));
    EXPECT(got == -1 && status.source == -7);
    OK(commsvc_group_end());
    EXPECT(got == previous && status.source == previous && status.tag == 4 && status.count == 1);
    FAILS(commsvc_group_end(), COMMSVC_ERR_ARG, "group");
    OK(commsvc_group_start());
    OK(commsvc_group_end());
}

/* Each rank takes the communicators in another order, on one stream. */
static void any_order(commsvc_stream_t stream) {
    commsvc_comm_t comms[N];
    int32_t sums[N];
    OK(commsvc_group_start());
    for (int i = 0; i < N; i++) OK(commsvc_comm_dup(world, &comms[i]));
    OK(commsvc_group_end());
    OK(commsvc_group_start());
    for (int i = rank; i < rank + N; i++) {
        sums[i % N] = i % N + 10 * rank;
        OK(commsvc_allreduce(COMMSVC_IN_PLACE, &sums[i % N], 1, T, COMMSVC_SUM, comms[i % N], stream));
    }
    OK(commsvc_group_end());
    for (int i = 0; i < N; i++) OK(commsvc_comm_free(&comms[i]));
    for (int i = 0; i < N; i++) EXPECT(sums[i] == N * i + 30);
}

static void requests_come_early(void) {
    commsvc_request_t requests[2];
    commsvc_status_t statuses[2];
    int32_t got;
    int number;
    OK(commsvc_group_start());
    OK(commsvc_irecv(&got, 1, T, previous, 0, world, now, &requests[0]));
    OK(commsvc_isend(&rank, 1, T, next, 0, world, now, &requests[1]));
    EXPECT(requests[0] != COMMSVC_REQUEST_NULL);
    FAILS(commsvc_wait(&requests[0], NULL, now), COMMSVC_ERR_ARG, "group");
    FAILS(commsvc_waitall(2, requests, NULL, now), COMMSVC_ERR_ARG, "group");
    FAILS(commsvc_waitany(2, requests, &number, NULL), COMMSVC_ERR_ARG, "group");
    FAILS(commsvc_test(&requests[0], &number, NULL), COMMSVC_ERR_ARG, "group");
    FAILS(commsvc_cancel(requests[0]), COMMSVC_ERR_ARG, "group");
    OK(commsvc_group_end());
    OK(commsvc_waitall(2, requests, statuses, now));
    EXPECT(got == previous && statuses[0].source == previous);
}

static void discarding(void) {
    commsvc_request_t request;
    commsvc_status_t status;
    commsvc_comm_t never = COMMSVC_COMM_NULL;
    int found;
    OK(commsvc_group_discard());
    OK(commsvc_group_start());
    OK(commsvc_isend(&rank, 1, T, next, 0, world, now, &request));
    OK(commsvc_group_start());
    /* Had these started, rank 0's later collectives would not match the others'. */
    if (rank == 0) OK(commsvc_bcast(&rank, 1, T, 0, world, now));
    if (rank == 0) OK(commsvc_comm_dup(world, &never));
    OK(commsvc_group_discard());
    FAILS(commsvc_group_end(), COMMSVC_ERR_ARG, "group");
    OK(commsvc_wait(&request, &status, now));
    OK(commsvc_barrier(world, now));
    OK(commsvc_iprobe(COMMSVC_ANY_SOURCE, COMMSVC_ANY_TAG, world, &found, NULL));
    EXPECT(status.cancelled && !found && never == COMMSVC_COMM_NULL);
    OK(commsvc_barrier(world, now));
}

/* A refused call is left out, and a truncation spares the rest. */
static void errors(void) {
    commsvc_status_t cut, whole;
    int32_t pair[2] = {rank, 9}, first[2] = {-1, -1}, second[2];
    OK(commsvc_group_start());
    OK(commsvc_recv(first, 1, T, previous, 0, world, &cut, now));
    FAILS(commsvc_send(pair, 2, T, N, 0, world, now), COMMSVC_ERR_ARG, "3");
    OK(commsvc_sendrecv(pair, 2, next, 0, second, 2, T, previous, 0, world, &whole, now));
    OK(commsvc_send(pair, 2, T, next, 0, world, now));
    FAILS(commsvc_group_end(), COMMSVC_ERR_TRUNCATE, "");
    EXPECT(cut.error == COMMSVC_ERR_TRUNCATE && cut.count == 1 && first[0] == previous && first[1] == -1);
    EXPECT(whole.error == COMMSVC_SUCCESS && whole.count == 2 && second[0] == previous && second[1] == 9);
    OK(commsvc_comm_error(world));
}

/* A call in a group starts later, but what it needs of its arguments is taken at once. */
static void arguments_are_kept(void) {
    size_t counts[N] = {1, 1, 1}, displs[N] = {2, 1, 0};
    int32_t all[N];
    commsvc_datatype_t type;
    OK(commsvc_type_vector(1, 1, 1, T, &type));
    OK(commsvc_group_start());
    OK(commsvc_allgatherv(&rank, 1, all, counts, displs, type, world, now));
    OK(commsvc_type_free(&type));
    memset(counts, 0, sizeof counts);
    memset(displs, 0, sizeof displs);
    OK(commsvc_group_end());
    EXPECT(all[0] == 2 && all[1] == 1 && all[2] == 0);
}

static void *use_outside_the_group(void *unused) {
    int32_t got = -1;
    FAILS(commsvc_group_end(), COMMSVC_ERR_ARG, "group");
    OK(commsvc_sendrecv(&rank, 1, rank, 0, &got, 1, T, rank, 0, world, NULL, now));
    EXPECT(got == rank);
    return unused;
}

static void each_thread_has_its_own(void) {
    pthread_t thread;
    OK(commsvc_group_start());
    EXPECT(pthread_create(&thread, NULL, use_outside_the_group, NULL) == 0 && pthread_join(thread, NULL) == 0);
    OK(commsvc_group_end());
}

int main(void) {
    commsvc_stream_t stream;
    OK(commsvc_init(&world));
    OK(commsvc_stream_create(&stream));
    rank = rank_in(world);
    next = (rank + 1) % N;
    previous = (rank + N - 1) % N;
    nesting();
    any_order(now);
    any_order(stream);
    requests_come_early();
    discarding();
    errors();
    arguments_are_kept();
    each_thread_has_its_own();
    OK(commsvc_stream_destroy(&stream));
    return passed(rank);
}
