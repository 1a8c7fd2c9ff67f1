/* Collectives and messages in CUDA graphs. Run with three ranks. */
#include "catalogue.h"

static void replay_catalogue(Kind kind, Form form, int replays) {
    Catalogue c = new_catalogue(kind, kind);
    Buffer eager = allocate(PLAIN, 100);
    fill_catalogue(c, 0);
    begin_capture(stream);
    issue_all(form, c, world, stream);
    void *graph = end_capture(stream);
    meet();
    EXPECT_WORDS(c.out, word(~0u, rank, i));

    for (int seed = 1; seed <= replays; seed++) {
        fill_catalogue(c, seed);
        replay(graph, seed % 2 ? stream : other_stream);
        check_sum(eager, seed, world, stream);
        OK(commsvc_stream_synchronize(other_stream));
        expect_catalogue(c, seed);
    }
    destroy(graph);
    discard_catalogue(c), discard(eager);
}

static void direct_memory(void) {
    for (Form form = 0; form < FORMS; form++) replay_catalogue(PLAIN, form, 100);
}

static void staged_memory(void) {
    const Kind kinds[] = {POOLED, MANAGED, PAGEABLE};
    for (Form form = 0; form < FORMS; form++) replay_catalogue(kinds[(rank + form) % 3], form, 100);
}

static void ranks_differ_in_memory_and_form(void) {
    for (int turn = 0; turn < KINDS; turn++) replay_catalogue((turn + 3 * rank) % KINDS, (turn + rank) % FORMS, 3);
}

static void check_replay(void *graph, Buffer b, uint32_t seed) {
    fill(b, seed);
    replay_and_wait(graph);
    EXPECT_WORDS(b, total(seed, size, i));
}

static void long_buffers(void) {
    for (int turn = 0; turn < KINDS; turn++) {
        Buffer b = allocate((turn + rank) % KINDS, LONG);
        OK(commsvc_trim());
        set_crowded(rank == 1);
        void *graph = capture_sum(b, world);
        set_crowded(false);
        EXPECT(path_of(world).send == (b.kind == VIRTUAL ? COMMSVC_PATH_STAGED : path_for(b.kind)));
        for (int seed = 0; seed < 3; seed++) check_replay(graph, b, seed);
        destroy(graph);
        discard(b);
    }
}

/* Each replay adds to the last one's result. The instance is destroyed while they are pending. */
static void replays_ahead(void) {
    enum { REPLAYS = 1500 };
    Buffer b = allocate(rank ? POOLED : PLAIN, 16);
    fill(b, 1);
    begin_capture(stream);
    OK(commsvc_scan(COMMSVC_IN_PLACE, b.at, b.count, COMMSVC_UINT32, COMMSVC_SUM, world, stream));
    void *graph = end_capture(stream);
    if (rank == 1) come_late();
    for (int i = 0; i < REPLAYS; i++) replay(graph, stream);
    destroy(graph);
    OK(commsvc_stream_synchronize(stream));
    const uint32_t firsts[] = {0, REPLAYS, REPLAYS * (REPLAYS + 1) / 2}, seconds[] = {0, 0, REPLAYS};
    EXPECT_WORDS(b, word(1, rank, i) + firsts[rank] * word(1, 0, i) + seconds[rank] * word(1, 1, i));
    discard(b);
}

/* The sidecar plans each call while the one before runs, and each needs that one's result. Ranks fall behind in turn. */
static void calls_that_follow_each_other(void) {
    enum { REPLAYS = 20 };
    for (size_t count = 10; count <= 20000; count *= 2000) {
        Buffer a = allocate(PLAIN, count), b = allocate(PLAIN, count), sum = allocate(PLAIN, count);
        fill(a, 1), fill(sum, 2);
        begin_capture(stream);
        for (int i = 0; i < 2; i++) {
            OK(commsvc_sendrecv((i ? b : a).at, count, next, i, (i ? a : b).at, count, COMMSVC_UINT32, previous, i, world, NULL, stream));
            OK(sum_in_place(sum, world, stream));
        }
        void *graph = end_capture(stream);
        uint32_t factor = 1;
        for (int i = 0; i < REPLAYS; i++) {
            if (i % 6 == 5) OK(commsvc_stream_synchronize(stream));
            if (i == 6 * rank + 5) come_late();
            replay(graph, stream);
            factor *= i ? size * size : size;
        }
        OK(commsvc_stream_synchronize(stream));
        EXPECT_WORDS(a, word(1, (rank + 2 * REPLAYS * (size - 1)) % size, i));
        EXPECT_WORDS(sum, factor * total(2, size, i));
        destroy(graph);
        discard(a), discard(b), discard(sum);
    }
}

static void request_on_a_branch(void) {
    Buffer b = allocate(rank ? POOLED : PLAIN, 100), copy = allocate(PLAIN, 100);
    commsvc_request_t request;
    begin_capture(stream);
    follow(other_stream, stream);
    OK(commsvc_iallreduce(COMMSVC_IN_PLACE, b.at, b.count, COMMSVC_UINT32, COMMSVC_SUM, world, other_stream, &request));
    OK(commsvc_wait(&request, NULL, stream));
    CU(cuMemcpyAsync, copy.at, b.at, 4 * b.count, stream);
    follow(stream, other_stream);
    void *graph = end_capture(stream);
    for (int seed = 0; seed < 10; seed++) {
        check_replay(graph, b, seed);
        EXPECT_WORDS(copy, total(seed, size, i));
    }
    destroy(graph);
    discard(b), discard(copy);
}

static void memory_of_the_graph(void) {
    Buffer b = allocate(PLAIN, 5000), inner = b;
    begin_capture(stream);
    CU(cuMemAllocAsync, &inner.at, 4 * b.count, stream, 0);
    CU(cuMemcpyAsync, inner.at, b.at, 4 * b.count, stream);
    OK(sum_in_place(inner, world, stream));
    CU(cuMemcpyAsync, b.at, inner.at, 4 * b.count, stream);
    CU(cuMemFreeAsync, inner.at, stream, 0, 0);
    void *graph = end_capture(stream);
    EXPECT(path_of(world).send == COMMSVC_PATH_STAGED);
    for (int seed = 0; seed < 3; seed++) check_replay(graph, b, seed);
    destroy(graph);
    discard(b);
}

static void virtual_memory(void) {
    Buffer b = allocate(VIRTUAL, LONG);
    void *graph = capture_sum(b, world);
    EXPECT(path_of(world).send == COMMSVC_PATH_STAGED && strstr(path_of(world).reason, "regist"));
    for (size_t i = 0; i < pieces_of(b); i++) {
        check_replay(graph, b, (uint32_t)i);
        unmap_piece(b, i), map_piece(b, i);
    }
    check_replay(graph, b, 9);
    destroy(graph);

    /* A part is not enough. */
    OK(commsvc_register(b.at, 4 * b.count - 4, world));
    destroy(capture_sum(b, world));
    EXPECT(path_of(world).send == COMMSVC_PATH_STAGED);
    OK(commsvc_deregister(b.at, world));

    OK(commsvc_register(b.at, 4 * b.count, world));
    graph = capture_sum(b, world);
    OK(commsvc_deregister(b.at, world));
    for (int seed = 0; seed < 3; seed++) check_replay(graph, b, seed);
    EXPECT(path_of(world).send == COMMSVC_PATH_DIRECT && path_of(world).processor == COMMSVC_ON_GPU);
    destroy(graph);
    discard(b);
}

/* With one tag: two recorded messages pair up in order, and an eager one takes neither's place. */
static void recorded_messages_match_only_each_other(void) {
    Buffer in = allocate(PLAIN, 3), out = allocate(PLAIN, 3);
    void *graphs[2];
    for (int i = 0; i < 2; i++) {
        begin_capture(stream);
        OK(commsvc_sendrecv(in.at + i, 1, next, 5, out.at + i, 1, COMMSVC_UINT32, previous, 5, world, NULL, stream));
        graphs[i] = end_capture(stream);
    }
    fill(in, 1), fill(out, 2);
    OK(commsvc_send(in.at + 2, 1, COMMSVC_UINT32, next, 5, world, COMMSVC_BLOCKING));
    replay_and_wait(graphs[1]);
    EXPECT_WORDS(out, i == 1 ? word(1, previous, i) : word(2, rank, i));
    replay_and_wait(graphs[0]);
    OK(commsvc_recv(out.at + 2, 1, COMMSVC_UINT32, previous, 5, world, NULL, COMMSVC_BLOCKING));
    EXPECT_WORDS(out, word(1, previous, i));
    destroy(graphs[0]), destroy(graphs[1]);
    discard(in), discard(out);
}

/* In all they take more operations than a rank can have, and more staging memory. */
static void captured_and_destroyed_many_times(void) {
    enum { CYCLES = 280, MESSAGES = 125 };
    Buffer b = allocate(POOLED, 1 << 18), small = allocate(PLAIN, 1 + MESSAGES);
    OK(commsvc_trim());
    set_crowded(rank == 0);
    for (int cycle = 0; cycle < CYCLES; cycle++) {
        begin_capture(stream);
        OK(commsvc_group_start());
        for (int i = 1; i <= MESSAGES; i++)
            OK(commsvc_sendrecv(small.at, 1, next, 0, small.at + i, 1, COMMSVC_UINT32, previous, 0, world, NULL, stream));
        OK(commsvc_group_end());
        OK(sum_in_place(b, world, stream));
        void *graph = end_capture(stream);
        if (cycle % 40 == 39) {
            fill(small, cycle);
            check_replay(graph, b, cycle);
            EXPECT_WORDS(small, word(cycle, i ? previous : rank, 0));
        }
        destroy(graph);
    }
    set_crowded(false);
    discard(b), discard(small);
}

static void graph_outlives_its_communicator(void) {
    /* The world, and on several nodes that of the launchers. */
    const unsigned others = *rendezvous_of(world) ? 2 : 1;
    EVENTUALLY(sidecar().communicators == others);
    commsvc_comm_t comm = copy_of_world();
    Buffer b = allocate(rank ? PLAIN : PAGEABLE, 100);
    void *graph, *instances[2];
    begin_capture(stream);
    OK(sum_in_place(b, comm, stream));
    CU(cuStreamEndCapture, stream, &graph, 0, 0);
    OK(commsvc_comm_free(&comm));
    for (int i = 0; i < 2; i++) CU(cuGraphInstantiateWithFlags, &instances[i], graph, 0, 0);
    CU(cuGraphDestroy, graph, 0, 0, 0);
    for (int i = 0; i < 2; i++) {
        EXPECT(sidecar().communicators == others + 1);
        check_replay(instances[i], b, i);
        destroy(instances[i]);
    }
    EVENTUALLY(sidecar().communicators == others);
    discard(b);
}

/* One thread drives two: first in a group on one stream, and then with a graph and a stream for each. */
static void endpoints(void) {
    const commsvc_stream_t streams[] = {stream, other_stream};
    Buffer b[] = {allocate(PLAIN, 100), allocate(rank ? POOLED : PLAIN, 100)};
    commsvc_comm_t comms[2];
    void *together, *apart[2];
    OK(commsvc_comm_create_endpoints(world, 2, comms));
    begin_capture(stream);
    OK(commsvc_group_start());
    for (int e = 0; e < 2; e++) OK(sum_in_place(b[e], comms[e], stream));
    OK(commsvc_group_end());
    together = end_capture(stream);
    for (int e = 0; e < 2; e++) apart[e] = capture_sum(b[e], comms[e]);

    for (uint32_t seed = 0; seed < 10; seed++) {
        fill(b[0], seed), fill(b[1], 2 * seed);
        if (seed % 2) replay(together, stream);
        else replay(apart[0], streams[0]), replay(apart[1], streams[1]);
        for (int e = 0; e < 2; e++) OK(commsvc_stream_synchronize(streams[e]));
        for (int e = 0; e < 2; e++) EXPECT_WORDS(b[e], total(seed, size, i) + total(2 * seed, size, i));
    }
    destroy(together);
    for (int e = 0; e < 2; e++) {
        destroy(apart[e]), discard(b[e]);
        OK(commsvc_comm_free(&comms[e]));
    }
}

/* None of these harms the capture, the request or the communicator. */
static void refusals(void) {
    const commsvc_datatype_t type = COMMSVC_UINT32;
    Buffer b = allocate(PLAIN, 100);
    commsvc_request_t outside, inside;
    commsvc_status_t status;
    int done;
    OK(commsvc_ibarrier(world, COMMSVC_BLOCKING, &outside));
    begin_capture(stream);
    REFUSED(commsvc_recv(b.at, 1, type, COMMSVC_ANY_SOURCE, 0, world, NULL, stream), "a source and a tag");
    REFUSED(commsvc_recv(b.at, 1, type, previous, COMMSVC_ANY_TAG, world, NULL, stream), "a source and a tag");
    REFUSED(commsvc_recv(b.at, 1, type, previous, 0, world, &status, stream), "status");
    REFUSED(commsvc_bcast(b.at, 1, type, size, world, stream), "root");
    REFUSED(commsvc_wait(&outside, NULL, stream), "captur");
    REFUSED(commsvc_stream_synchronize(stream), "captur");
    OK(commsvc_iallreduce(COMMSVC_IN_PLACE, b.at, b.count, type, COMMSVC_SUM, world, stream, &inside));
    REFUSED(commsvc_wait(&inside, NULL, COMMSVC_BLOCKING), "captur");
    REFUSED(commsvc_wait(&inside, NULL, host_stream), "captur");
    REFUSED(commsvc_wait(&inside, NULL, other_stream), "captur");
    REFUSED(commsvc_test(&inside, &done, NULL), "captur");
    OK(commsvc_wait(&inside, NULL, stream));
    void *graph = end_capture(stream);
    OK(commsvc_wait(&outside, NULL, COMMSVC_BLOCKING));
    check_replay(graph, b, 1);
    destroy(graph);
    discard(b);
}

int main(int argc, char *argv[]) {
    open_device(0);
    join_world();
    RUN(direct_memory);
    RUN(staged_memory);
    RUN(ranks_differ_in_memory_and_form);
    RUN(long_buffers);
    RUN(replays_ahead);
    RUN(calls_that_follow_each_other);
    RUN(request_on_a_branch);
    RUN(memory_of_the_graph);
    RUN(virtual_memory);
    RUN(recorded_messages_match_only_each_other);
    RUN(captured_and_destroyed_many_times);
    RUN(graph_outlives_its_communicator);
    RUN(endpoints);
    RUN(refusals);
    return passed(rank);
}
