/* Wrong arguments and stale handles in messages, requests and uneven collectives. Each is refused
 * and changes nothing. Run with three ranks. */
#include "check.h"

enum { N = 3 };
static const commsvc_stream_t now = COMMSVC_BLOCKING;
static const commsvc_datatype_t T = COMMSVC_INT32;
static commsvc_comm_t world;
static commsvc_stream_t stream;
static int32_t x[8], y[8];

#define REFUSED(call, phrase) FAILS(call, COMMSVC_ERR_ARG, phrase)

static void messages(void) {
    commsvc_status_t status;
    int found;
    REFUSED(commsvc_send(x, 1, T, N, 0, world, now), "3");
    REFUSED(commsvc_send(x, 1, T, COMMSVC_ANY_SOURCE, 0, world, now), "-1");
    REFUSED(commsvc_send(x, 1, T, 0, COMMSVC_ANY_TAG, world, now), "tag");
    REFUSED(commsvc_send(NULL, 1, T, 0, 0, world, now), "NULL");
    REFUSED(commsvc_send(COMMSVC_IN_PLACE, 1, T, 0, 0, world, now), "");
    REFUSED(commsvc_send(x, (size_t)-1, T, 0, 0, world, now), "negative");
    REFUSED(commsvc_ssend(x, 1, 0, 0, 0, world, now), "datatype");
    REFUSED(commsvc_recv(x, 1, T, -3, 0, world, NULL, now), "-3");
    REFUSED(commsvc_recv(x, 1, T, 0, -2, world, NULL, now), "tag");
    REFUSED(commsvc_recv(NULL, 1, T, 0, 0, world, NULL, now), "NULL");
    REFUSED(commsvc_recv(x, 1, T, 0, 0, world, &status, stream), "status");
    REFUSED(commsvc_sendrecv(x, 2, 0, 0, x + 1, 2, T, 0, 0, world, NULL, now), "overlap");
    REFUSED(commsvc_sendrecv(x, 1, 0, 0, y, 1, T, 0, 0, world, &status, stream), "status");
    /* The good half must not start either. */
    REFUSED(commsvc_sendrecv(x, 1, 0, 0, y, 1, T, N, 0, world, NULL, now), "3");
    REFUSED(commsvc_sendrecv(x, 1, N, 0, y, 1, T, 0, 0, world, NULL, now), "3");
    REFUSED(commsvc_probe(N, 0, world, &status), "3");
    REFUSED(commsvc_iprobe(0, -2, world, &found, &status), "tag");
    REFUSED(commsvc_iprobe(0, 0, world, NULL, &status), "NULL");
}

static void uneven_collectives(void) {
    const size_t ones[N] = {1, 1, 1}, twos[N] = {2, 2, 2}, steps[N] = {0, 1, 2}, huge[N] = {1, (size_t)-1, 1};
    const int me = rank_in(world);
    REFUSED(commsvc_gatherv(x, 1, y, NULL, NULL, T, me, world, now), "NULL");
    REFUSED(commsvc_gatherv(x, 1, y, ones, NULL, T, N, world, now), "root 3");
    REFUSED(commsvc_scatterv(x, NULL, steps, y, 1, T, me, world, now), "NULL");
    REFUSED(commsvc_scatterv(x, ones, huge, y, 1, T, me, world, now), "");
    REFUSED(commsvc_allgatherv(x, 2, y, twos, steps, T, world, now), "overlap");
    REFUSED(commsvc_allgatherv(x, 1, NULL, ones, NULL, T, world, now), "NULL");
    REFUSED(commsvc_alltoallv(x, huge, NULL, y, ones, NULL, T, world, now), "");
    REFUSED(commsvc_alltoallv(x, ones, NULL, x + 1, ones, NULL, T, world, now), "overlap");
    REFUSED(commsvc_reduce_scatterv(x, y, NULL, T, COMMSVC_SUM, world, now), "NULL");
    REFUSED(commsvc_reduce_scatterv(x, y, ones, T, COMMSVC_MINLOC, world, now), "minloc");
    REFUSED(commsvc_scan(x, x + 1, 2, T, COMMSVC_SUM, world, now), "overlap");
    REFUSED(commsvc_exscan(x, y, 1, T, 0, world, now), "operator");
}

/* One of `c` and `s` is wrong. */
static void plain_forms(commsvc_comm_t c, commsvc_stream_t s, const char *phrase) {
    const size_t ones[N] = {1, 1, 1};
    REFUSED(commsvc_send(x, 1, T, 0, 0, c, s), phrase);
    REFUSED(commsvc_ssend(x, 1, T, 0, 0, c, s), phrase);
    REFUSED(commsvc_recv(x, 1, T, 0, 0, c, NULL, s), phrase);
    REFUSED(commsvc_sendrecv(x, 1, 0, 0, y, 1, T, 0, 0, c, NULL, s), phrase);
    REFUSED(commsvc_scan(x, y, 1, T, COMMSVC_SUM, c, s), phrase);
    REFUSED(commsvc_exscan(x, y, 1, T, COMMSVC_SUM, c, s), phrase);
    REFUSED(commsvc_gatherv(x, 1, y, ones, NULL, T, 0, c, s), phrase);
    REFUSED(commsvc_scatterv(x, ones, NULL, y, 1, T, 0, c, s), phrase);
    REFUSED(commsvc_allgatherv(x, 1, y, ones, NULL, T, c, s), phrase);
    REFUSED(commsvc_alltoallv(x, ones, NULL, y, ones, NULL, T, c, s), phrase);
    REFUSED(commsvc_reduce_scatterv(x, y, ones, T, COMMSVC_SUM, c, s), phrase);
}

static void request_forms(commsvc_comm_t c, commsvc_stream_t s, commsvc_request_t *r, const char *phrase) {
    const size_t ones[N] = {1, 1, 1};
    REFUSED(commsvc_isend(x, 1, T, 0, 0, c, s, r), phrase);
    REFUSED(commsvc_issend(x, 1, T, 0, 0, c, s, r), phrase);
    REFUSED(commsvc_irecv(x, 1, T, 0, 0, c, s, r), phrase);
    REFUSED(commsvc_isendrecv(x, 1, 0, 0, y, 1, T, 0, 0, c, s, r), phrase);
    REFUSED(commsvc_ibarrier(c, s, r), phrase);
    REFUSED(commsvc_ibcast(x, 1, T, 0, c, s, r), phrase);
    REFUSED(commsvc_ireduce(x, y, 1, T, COMMSVC_SUM, 0, c, s, r), phrase);
    REFUSED(commsvc_iallreduce(x, y, 1, T, COMMSVC_SUM, c, s, r), phrase);
    REFUSED(commsvc_iallgather(x, y, 1, T, c, s, r), phrase);
    REFUSED(commsvc_ireduce_scatter(x, y, 1, T, COMMSVC_SUM, c, s, r), phrase);
    REFUSED(commsvc_igather(x, y, 1, T, 0, c, s, r), phrase);
    REFUSED(commsvc_iscatter(x, y, 1, T, 0, c, s, r), phrase);
    REFUSED(commsvc_ialltoall(x, y, 1, T, c, s, r), phrase);
    REFUSED(commsvc_iscan(x, y, 1, T, COMMSVC_SUM, c, s, r), phrase);
    REFUSED(commsvc_iexscan(x, y, 1, T, COMMSVC_SUM, c, s, r), phrase);
    REFUSED(commsvc_igatherv(x, 1, y, ones, NULL, T, 0, c, s, r), phrase);
    REFUSED(commsvc_iscatterv(x, ones, NULL, y, 1, T, 0, c, s, r), phrase);
    REFUSED(commsvc_iallgatherv(x, 1, y, ones, NULL, T, c, s, r), phrase);
    REFUSED(commsvc_ialltoallv(x, ones, NULL, y, ones, NULL, T, c, s, r), phrase);
    REFUSED(commsvc_ireduce_scatterv(x, y, ones, T, COMMSVC_SUM, c, s, r), phrase);
    EXPECT(!r || *r == COMMSVC_REQUEST_NULL);
}

static void wrong_communicator(commsvc_comm_t c, const char *phrase) {
    commsvc_request_t request = COMMSVC_REQUEST_NULL;
    commsvc_comm_t out;
    char name[COMMSVC_MAX_NAME];
    int found;
    plain_forms(c, now, phrase);
    request_forms(c, now, &request, phrase);
    REFUSED(commsvc_probe(0, 0, c, NULL), phrase);
    REFUSED(commsvc_iprobe(0, 0, c, &found, NULL), phrase);
    REFUSED(commsvc_comm_dup(c, &out), phrase);
    REFUSED(commsvc_comm_split(c, 0, 0, &out), phrase);
    REFUSED(commsvc_comm_split_type(c, COMMSVC_SPLIT_NODE, 0, &out), phrase);
    REFUSED(commsvc_comm_create_endpoints(c, 1, &out), phrase);
    REFUSED(commsvc_comm_set_name(c, "name"), phrase);
    REFUSED(commsvc_comm_get_name(c, name, sizeof name), phrase);
}

static void new_communicators(void) {
    commsvc_comm_t out;
    REFUSED(commsvc_comm_dup(world, NULL), "NULL");
    REFUSED(commsvc_comm_split(world, 0, 0, NULL), "NULL");
    REFUSED(commsvc_comm_split(world, -1, 0, &out), "color");
    REFUSED(commsvc_comm_split_type(world, COMMSVC_SPLIT_NODE, 0, NULL), "NULL");
    REFUSED(commsvc_comm_split_type(world, 7, 0, &out), "7");
    REFUSED(commsvc_comm_create_endpoints(world, 1, NULL), "NULL");
    REFUSED(commsvc_comm_create_endpoints(world, -1, &out), "-1");
}

static void wrong_request(commsvc_request_t request) {
    int number;
    REFUSED(commsvc_wait(&request, NULL, now), "request");
    REFUSED(commsvc_wait(&request, NULL, stream), "request");
    REFUSED(commsvc_waitall(1, &request, NULL, now), "request");
    REFUSED(commsvc_waitany(1, &request, &number, NULL), "request");
    REFUSED(commsvc_test(&request, &number, NULL), "request");
    REFUSED(commsvc_cancel(request), "request");
}

static void requests(void) {
    commsvc_request_t barrier, trade;
    commsvc_status_t status;
    int number, me = rank_in(world);
    OK(commsvc_ibarrier(world, now, &barrier));
    OK(commsvc_isendrecv(x, 1, me, 0, y, 1, T, me, 0, world, now, &trade));
    REFUSED(commsvc_cancel(barrier), "cancel");
    REFUSED(commsvc_cancel(trade), "cancel");
    REFUSED(commsvc_cancel(COMMSVC_REQUEST_NULL), "");
    REFUSED(commsvc_wait(NULL, NULL, now), "NULL");
    REFUSED(commsvc_wait(&barrier, &status, stream), "status");
    REFUSED(commsvc_waitall(1, &barrier, &status, stream), "status");
    REFUSED(commsvc_waitall(-1, &barrier, NULL, now), "-1");
    REFUSED(commsvc_waitall(1, NULL, NULL, now), "NULL");
    REFUSED(commsvc_waitany(-1, &barrier, &number, NULL), "-1");
    REFUSED(commsvc_waitany(1, &barrier, NULL, NULL), "NULL");
    REFUSED(commsvc_test(NULL, &number, NULL), "NULL");
    REFUSED(commsvc_test(&barrier, NULL, NULL), "NULL");
    commsvc_request_t twice[] = {barrier, barrier}, mixed[] = {barrier, (commsvc_request_t)x};
    REFUSED(commsvc_waitall(2, twice, NULL, now), "request");
    REFUSED(commsvc_waitall(2, mixed, NULL, now), "request");

    commsvc_request_t both[] = {barrier, trade};
    OK(commsvc_waitall(2, both, NULL, now));
    wrong_request(barrier);
    wrong_request((commsvc_request_t)x);
    wrong_request((commsvc_request_t)world);
}

int main(void) {
    commsvc_comm_t freed;
    commsvc_stream_t destroyed;
    commsvc_request_t request = COMMSVC_REQUEST_NULL;
    OK(commsvc_init(&world));
    OK(commsvc_stream_create(&stream));
    OK(commsvc_stream_create(&destroyed));
    OK(commsvc_comm_dup(world, &freed));
    commsvc_comm_t stale_comm = freed;
    commsvc_stream_t stale_stream = destroyed;
    OK(commsvc_comm_free(&freed));
    OK(commsvc_stream_destroy(&destroyed));

    uint64_t issued = stats_of(world).issued;
    messages();
    uneven_collectives();
    new_communicators();
    wrong_communicator(stale_comm, "freed");
    wrong_communicator(COMMSVC_COMM_NULL, "NULL");
    wrong_communicator((commsvc_comm_t)x, "not a communicator");
    plain_forms(world, stale_stream, "destroyed");
    request_forms(world, stale_stream, &request, "destroyed");
    request_forms(world, now, NULL, "request is NULL");
    EXPECT(stats_of(world).issued == issued);
    requests();

    int found;
    OK(commsvc_barrier(world, now));
    OK(commsvc_iprobe(COMMSVC_ANY_SOURCE, COMMSVC_ANY_TAG, world, &found, NULL));
    EXPECT(!found);
    OK(commsvc_stream_destroy(&stream));
    return passed(rank_in(world));
}
