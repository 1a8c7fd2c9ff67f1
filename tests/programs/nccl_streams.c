/* The order of a communicator's operations across streams, groups and graphs. Run with two ranks.
 *
 * The fake driver runs a graph's nodes one by one, so only a real GPU can see a missing edge in one. */
#include "nccl.h"

static nc_stream second, third;
static nc_comm comm;
static int32_t *x, *y, *z;

static _Alignas(4096) volatile uint32_t gate[1024];
static uintptr_t gate_on_device;

/* Blocks a stream, as slow work would, until the next open_gate. */
static void hold(nc_stream on) {
    enum { WAIT_32 = 1 };
    uint64_t operation[6] = {WAIT_32, gate_on_device, gate[0] + 1};
    CU(cuStreamBatchMemOp_v2, on, 1, operation, 0);
}

/* What is not ordered behind the gate has run by then; nothing relies on that to pass. */
static void open_gate(void) {
    meet();
    usleep(30000);
    gate[0]++;
    finish(stream), finish(second), finish(third);
}

static void follow(nc_stream later, nc_stream earlier) {
    void *event;
    CU(cuEventCreate, &event, 2, 0, 0);
    CU(cuEventRecord, event, earlier, 0, 0);
    CU(cuStreamWaitEvent, later, event, 0, 0);
    CU(cuEventDestroy_v2, event, 0, 0, 0);
}

static void sum(const int32_t *from, int32_t *to, nc_stream on) { OK(ncclAllReduce(from, to, 1, NC_INT32, NC_SUM, comm, on)); }

static void *capture_sum(const int32_t *from, int32_t *to) {
    begin_capture();
    sum(from, to, stream);
    return end_capture();
}

static void fresh_words(void) { x = new_words(1), y = new_words(1), z = new_words(1); }

/* Either as they are called, or in one graph in which `second` is a branch. */
static void run_steps(void (*steps)(void), bool captured) {
    void *graph = NULL;
    fresh_words();
    if (captured) begin_capture(), follow(second, stream);
    steps();
    if (captured) {
        follow(stream, second);
        CU(cuGraphLaunch, graph = end_capture(), stream, 0, 0);
    }
    open_gate();
    if (captured) CU(cuGraphExecDestroy, graph, 0, 0, 0);
}

static void chain(void) {
    hold(stream);
    sum(x, y, stream);
    sum(y, z, second);
}

static void operations_run_in_the_order_of_their_calls(void) {
    for (int captured = 1; captured >= 0; captured--) {
        run_steps(chain, captured);
        EXPECT(read_word(z) == 4);
    }
}

static void late_input_on(nc_stream late, nc_stream other) {
    hold(late);
    CU(cuMemsetD32Async, y, 7, 1, late);
    OK(ncclGroupStart());
    sum(x, x, stream);
    sum(y, y, second);
    OK(ncclGroupEnd());
    CU(cuMemcpyAsync, z, y, 4, other);
}

static void late_input_on_the_first(void) { late_input_on(stream, second); }
static void late_input_on_the_second(void) { late_input_on(second, stream); }

static void a_group_waits_for_all_its_streams_and_holds_them(void) {
    for (int captured = 0; captured < 2; captured++)
        for (int first = 0; first < 2; first++) {
            run_steps(first ? late_input_on_the_first : late_input_on_the_second, captured);
            EXPECT(read_word(x) == 2 && read_word(y) == 14 && read_word(z) == 14);
        }
}

/* Nothing starts before the group's end, so what the streams get until then comes first. */
static void input_within_the_group(void) {
    OK(ncclGroupStart());
    sum(x, x, stream);
    sum(y, y, second);
    hold(second);
    CU(cuMemsetD32Async, x, 7, 1, second);
    OK(ncclGroupEnd());
}

static void a_group_starts_at_its_end(void) {
    run_steps(input_within_the_group, false);
    EXPECT(read_word(x) == 14);
}

static void replays_take_their_place_in_the_order(void) {
    for (int replayed = 1; replayed < 4; replayed++) {
        fresh_words();
        void *first = capture_sum(x, y), *then = capture_sum(y, z);
        hold(second);
        if (replayed & 1) CU(cuGraphLaunch, first, second, 0, 0);
        else sum(x, y, second);
        if (replayed & 2) CU(cuGraphLaunch, then, third, 0, 0);
        else sum(y, z, third);
        open_gate();
        EXPECT(read_word(z) == 4);
        CU(cuGraphExecDestroy, first, 0, 0, 0);
        CU(cuGraphExecDestroy, then, 0, 0, 0);
    }
}

static void *sum_on_the_threads_stream(void *unused) {
    nc_stream per_thread = (nc_stream)2;
    use_device(0);
    sum(y, z, per_thread);
    follow(third, per_thread);
    return unused;
}

/* One handle stands for two streams here. */
static void threads_take_turns(void) {
    pthread_t thread;
    fresh_words();
    hold((nc_stream)2);
    sum(x, y, (nc_stream)2);
    EXPECT(!pthread_create(&thread, NULL, sum_on_the_threads_stream, NULL));
    open_gate();
    EXPECT(!pthread_join(thread, NULL));
    finish(third);
    EXPECT(read_word(z) == 4);
}

static void communicators_do_not_wait_for_each_other(void) {
    fresh_words();
    hold(second);
    sum(x, y, second);
    EXPECT(sum_over(world, 5) == 10 && read_word(y) == 1);
    open_gate();
    EXPECT(read_word(y) == 2);
}

static void a_group_is_captured_whole_or_not_at_all(void) {
    fresh_words();
    begin_capture();
    OK(ncclGroupStart());
    sum(x, x, stream);
    FAILS(ncclAllReduce(y, y, 1, NC_INT32, NC_SUM, comm, second), NC_BAD_USAGE, "same capture");
    FAILS(ncclGroupEnd(), NC_BAD_USAGE, "same capture");
    CU(cuGraphExecDestroy, end_capture(), 0, 0, 0);
    EXPECT(sum_over(comm, 1) == 2);
}

static void graphs_can_leave_the_order_to_the_program(void) {
    nc_comm usual = comm;
    setenv("NCCL_GRAPH_MIXING_SUPPORT", " 0\r", 1);
    comm = new_comm();
    fresh_words();
    void *graph = capture_sum(y, z);
    hold(second);
    sum(x, y, second);
    CU(cuGraphLaunch, graph, third, 0, 0);
    finish(third);
    open_gate();
    EXPECT(read_word(z) == 2);
    CU(cuGraphExecDestroy, graph, 0, 0, 0);
    OK(ncclCommDestroy(comm));

    setenv("NCCL_GRAPH_MIXING_SUPPORT", "no", 1);
    REFUSED(ncclCommSplit(world, 0, 0, &comm, NULL), "NCCL_GRAPH_MIXING_SUPPORT is \"no\"");
    unsetenv("NCCL_GRAPH_MIXING_SUPPORT");
    comm = usual;
}

int main(int argc, char *argv[]) {
    enum { PORTABLE_AND_MAPPED = 3 };
    open_gpu();
    second = new_cuda_stream(), third = new_cuda_stream();
    CU(cuMemHostRegister_v2, gate, sizeof gate, PORTABLE_AND_MAPPED, 0);
    CU(cuMemHostGetDevicePointer_v2, &gate_on_device, gate, 0, 0);
    /* A kernel's first launch would wait for the gate. */
    fresh_words();
    CU(cuMemsetD32Async, x, 1, 1, stream);
    CU(cuMemcpyAsync, y, x, 4, stream);
    finish(stream);
    world = new_comm(), comm = new_comm();
    RUN(operations_run_in_the_order_of_their_calls);
    RUN(a_group_waits_for_all_its_streams_and_holds_them);
    RUN(a_group_starts_at_its_end);
    RUN(replays_take_their_place_in_the_order);
    RUN(threads_take_turns);
    RUN(communicators_do_not_wait_for_each_other);
    RUN(a_group_is_captured_whole_or_not_at_all);
    RUN(graphs_can_leave_the_order_to_the_program);
    OK(ncclCommDestroy(comm));
    return done();
}
