/* NCCL's collectives, messages, operators and graphs. Run with two to four ranks. */
#include "nccl.h"

/* A block is short enough for an eager message, or too long for one. */
enum { SHORT = 5, LONG = 20011, MOST = 4 * LONG + 1, UNTOUCHED = -7 };
static int32_t *in, *out, host[MOST];

static int32_t word(int of, size_t i) { return 1000003 * (of + 1) + (int32_t)i; }
static int32_t total(size_t i) { return size * word(0, i) + 1000003 * size * (size - 1) / 2; }

static void reset(void) {
    for (size_t i = 0; i < MOST; i++) host[i] = word(rank, i);
    copy(in, host, sizeof host);
    for (size_t i = 0; i < MOST; i++) host[i] = UNTOUCHED;
    copy(out, host, sizeof host);
}

/* Checks words against an expression of their index, i. */
#define EXPECT_WORDS(at, count, expression) \
    copy(host, at, 4 * (count));            \
    for (size_t i = 0; i < (count); i++) EXPECT(host[i] == (expression))

typedef enum { ALLREDUCE, REDUCE, REDUCE_SCATTER, BROADCAST, ALLGATHER, GATHER, SCATTER, ALLTOALL, RING, BY_MESSAGES, KINDS } Kind;

/* Returns where the result will be. What a rank does not use overlaps what it does, as in PyTorch. */
static int32_t *issue(Kind kind, size_t n, bool in_place, nc_stream on) {
    int root = size - 1;
    int32_t *to = in_place ? in : out, *own = in + rank * n;
    switch (kind) {
    case ALLREDUCE: OK(ncclAllReduce(in, to, n, NC_INT32, NC_SUM, world, on)); return to;
    case REDUCE: OK(ncclReduce(in, rank == root ? to : in + 1, n, NC_INT32, NC_SUM, root, world, on)); return to;
    case REDUCE_SCATTER: OK(ncclReduceScatter(in, to = in_place ? own : out, n, NC_INT32, NC_SUM, world, on)); return to;
    case BROADCAST:
        OK(in_place ? ncclBcast(in, n, NC_INT32, root, world, on) : ncclBroadcast(rank == root ? in : NULL, out, n, NC_INT32, root, world, on));
        return to;
    case ALLGATHER: OK(ncclAllGather(own, to, rank ? n : 4 * n, rank ? NC_FLOAT32 : NC_UINT8, world, on)); return to;
    case GATHER: OK(ncclGather(own, rank == root ? to : in + 1, n, NC_INT32, root, world, on)); return to;
    case SCATTER: OK(ncclScatter(in, to = in_place ? own : out, n, NC_INT32, root, world, on)); return to;
    case ALLTOALL: OK(ncclAlltoAll(in, to, n, NC_INT32, world, on)); return to;
    case RING:
        OK(ncclGroupStart());
        OK(ncclRecv(out, n, NC_INT32, previous, world, on));
        OK(ncclSend(in, 2 * n, NC_FLOAT16, next, world, on));
        OK(ncclGroupEnd());
        return out;
    default:
        OK(ncclGroupStart());
        for (int peer = 0; peer < size; peer++) {
            OK(ncclSend(in + peer * n, n, NC_INT32, peer, world, on));
            OK(ncclRecv(out + peer * n, n, NC_INT32, peer, world, on));
        }
        OK(ncclGroupEnd());
        return out;
    }
}

static void expect(Kind kind, size_t n, const int32_t *result) {
    int root = size - 1;
    bool wide = kind == ALLGATHER || kind == GATHER || kind == ALLTOALL || kind == BY_MESSAGES;
    size_t count = (kind == REDUCE || kind == GATHER) && rank != root ? 0 : wide ? size * n : n;
    OK(state_of(world));
    if (result == out) EXPECT(read_word(out + count) == UNTOUCHED);
    if (count == 0) {
        EXPECT_WORDS(in, size * n, word(rank, i));
        return;
    }
    EXPECT_WORDS(result, count,
                 kind == ALLREDUCE || kind == REDUCE   ? total(i)
                 : kind == REDUCE_SCATTER              ? total(rank * n + i)
                 : kind == BROADCAST                   ? word(root, i)
                 : kind == ALLGATHER || kind == GATHER ? word(i / n, i)
                 : kind == SCATTER                     ? word(root, rank * n + i)
                 : kind == RING                        ? word(previous, i)
                                                       : word(i / n, rank * n + i % n));
}

#define EACH_CASE                                         \
    for (Kind kind = 0; kind < KINDS; kind++)             \
        for (size_t n = SHORT; n <= LONG; n += LONG - SHORT) \
            for (int in_place = 0; in_place < 2; in_place++)

static void every_operation(void) {
    EACH_CASE {
        nc_stream on = (rank + in_place) % 2 ? stream : NULL;
        reset();
        int32_t *result = issue(kind, n, in_place, on);
        finish(on);
        expect(kind, n, result);
    }
}

static void every_operation_in_a_graph(void) {
    EACH_CASE {
        begin_capture();
        issue(kind, n, in_place, stream);
        issue(kind, n, false, stream);
        OK(state_of(world));
        void *twice = end_capture();
        begin_capture();
        int32_t *result = issue(kind, n, in_place, stream);
        void *once = end_capture();
        CU(cuGraphLaunch, twice, stream, 0, 0);
        finish(stream);
        for (int replay = 0; replay < 2; replay++) {
            reset();
            CU(cuGraphLaunch, once, stream, 0, 0);
            finish(stream);
            expect(kind, n, result);
        }
        CU(cuGraphExecDestroy, once, 0, 0, 0);
        CU(cuGraphExecDestroy, twice, 0, 0, 0);
    }
}

/* Benchmarks do this for its time alone. The data is undefined, but it must not fail. */
static void one_buffer_for_both_ways(void) {
    for (int captured = 0; captured < 2; captured++) {
        if (captured) begin_capture();
        for (size_t n = SHORT; n <= LONG; n += LONG - SHORT) {
            OK(ncclGroupStart());
            OK(ncclSend(in, n, NC_INT32, next, world, stream));
            OK(ncclRecv(in, n, NC_INT32, previous, world, stream));
            OK(ncclGroupEnd());
        }
    }
    void *graph = end_capture();
    CU(cuGraphLaunch, graph, stream, 0, 0);
    EXPECT(sum_over(world, 1) == size);
    CU(cuGraphExecDestroy, graph, 0, 0, 0);
}

static void empty_calls(void) {
    if (rank == 0) OK(ncclAllReduce(NULL, NULL, 0, NC_FLOAT32, NC_SUM, world, stream));
    OK(ncclGroupStart());
    OK(ncclSend(NULL, 0, NC_INT8, next, world, stream));
    OK(ncclRecv(NULL, 0, NC_INT8, previous, world, stream));
    OK(ncclGroupEnd());
    EXPECT(sum_over(world, 1) == size);
}

/* The bits of a few numbers in each datatype. */
static const struct {
    uint64_t minus_one, two, four, six, eight;
} numbers[NC_TYPES] = {
    [NC_INT8] = {0xff, 2, 4, 6, 8},
    [NC_UINT8] = {0xff, 2, 4, 6, 8},
    [NC_INT32] = {0xffffffff, 2, 4, 6, 8},
    [NC_UINT32] = {0xffffffff, 2, 4, 6, 8},
    [NC_INT64] = {~0ull, 2, 4, 6, 8},
    [NC_UINT64] = {~0ull, 2, 4, 6, 8},
    [NC_FLOAT16] = {0xbc00, 0x4000, 0x4400, 0x4600, 0x4800},
    [NC_FLOAT32] = {0xbf800000, 0x40000000, 0x40800000, 0x40c00000, 0x41000000},
    [NC_FLOAT64] = {0xbff0ull << 48, 0x4000ull << 48, 0x4010ull << 48, 0x4018ull << 48, 0x4020ull << 48},
    [NC_BFLOAT16] = {0xbf80, 0x4000, 0x4080, 0x40c0, 0x4100},
    [NC_FLOAT8_E4M3] = {0xb8, 0x40, 0x48, 0x4c, 0x50},
    [NC_FLOAT8_E5M2] = {0xbc, 0x40, 0x44, 0x46, 0x48},
};

static nc_comm pair;

static uint64_t combine(nc_type type, nc_op op, uint64_t first, uint64_t second) {
    uint64_t value = rank ? second : first, result = 0;
    copy(in, &value, sizeof value);
    copy(out, &result, sizeof result);
    OK(ncclAllReduce(in, out, 1, type, op, pair, stream));
    finish(stream);
    copy(&result, out, sizeof result);
    return result;
}

static void extreme_values(void) {
    const uint64_t three = 0x40400000, nan = 0x7fc00000, near_the_largest = 0x7f61b1e6; /* 3e38 */
    for (nc_op op = NC_MAX; op <= NC_MIN; op++) {
        EXPECT(combine(NC_FLOAT32, op, three, nan) == three && combine(NC_FLOAT32, op, nan, three) == three);
        EXPECT(combine(NC_FLOAT16, op, 0x7e00, 0x4200) == 0x4200 && combine(NC_FLOAT32, op, nan, nan) == nan);
    }
    /* 256 + 256 is 448, and twice the largest e5m2 is itself. */
    EXPECT(combine(NC_FLOAT8_E4M3, NC_SUM, 0x78, 0x78) == 0x7e && combine(NC_FLOAT8_E5M2, NC_SUM, 0xfb, 0xfb) == 0xfb);
    EXPECT(combine(NC_FLOAT32, NC_AVG, near_the_largest, near_the_largest) == near_the_largest);
    EXPECT(combine(NC_FLOAT16, NC_AVG, 0x7bff, 0x7bff) == 0x7bff && combine(NC_BFLOAT16, NC_AVG, 0x7f7f, 0x7f7f) == 0x7f7f);
}

static void datatypes_and_operators(void) {
    OK(ncclCommSplit(world, rank < 2 ? 0 : NC_NO_COLOR, rank, &pair, NULL));
    for (nc_type type = 0; type < NC_TYPES && pair; type++) {
#define IS(number) numbers[type].number
        bool is_unsigned = type == NC_UINT8 || type == NC_UINT32 || type == NC_UINT64;
        EXPECT(combine(type, NC_SUM, IS(two), IS(four)) == IS(six));
        EXPECT(combine(type, NC_PROD, IS(two), IS(four)) == IS(eight));
        EXPECT(combine(type, NC_AVG, IS(two), IS(six)) == IS(four));
        /* An integer's sum wraps before it is divided. */
        if (is_unsigned) EXPECT(combine(type, NC_AVG, IS(minus_one), 9) == 4);
        EXPECT(combine(type, NC_MAX, IS(minus_one), IS(two)) == (is_unsigned ? IS(minus_one) : IS(two)));
        EXPECT(combine(type, NC_MIN, IS(minus_one), IS(two)) == (is_unsigned ? IS(two) : IS(minus_one)));

        nc_op scaled;
        uint64_t factor = rank ? IS(minus_one) : IS(two);
        OK(ncclRedOpCreatePreMulSum(&scaled, &factor, type, NC_SCALAR_ON_HOST, pair));
        factor = 0;
        EXPECT(combine(type, scaled, IS(four), IS(two)) == IS(six));
        OK(ncclRedOpDestroy(scaled, pair));

        /* The bytes behind the scalar do not count. */
        uint64_t bytes = type == NC_INT8 || type == NC_UINT8 || type >= NC_FLOAT8_E4M3 ? 1 : type == NC_FLOAT16 || type == NC_BFLOAT16 ? 2 : 0;
        void *scalar = new_bytes(sizeof factor);
        factor = (rank ? IS(minus_one) : IS(two)) | (bytes ? 0x55ull << 8 * bytes : 0);
        copy(scalar, &factor, sizeof factor);
        OK(ncclRedOpCreatePreMulSum(&scaled, scalar, type, NC_SCALAR_ON_DEVICE, pair));
        EXPECT(combine(type, scaled, IS(four), IS(two)) == IS(six));
        OK(ncclRedOpDestroy(scaled, pair));
    }
    if (pair) extreme_values();
    OK(ncclCommDestroy(pair));
}

static void a_scalar_on_the_device_is_read_in_stream_order(void) {
    int32_t *scalar = new_words(0), *word = new_words(10);
    nc_op scaled;
    OK(ncclRedOpCreatePreMulSum(&scaled, scalar, NC_INT32, NC_SCALAR_ON_DEVICE, world));
    begin_capture();
    OK(ncclAllReduce(word, word, 1, NC_INT32, scaled, world, stream));
    void *graph = end_capture();

    /* The other ranks' calls return, though their scalars wait for rank 0. */
    int32_t *ones = new_words(1);
    if (rank == 0) meet();
    OK(ncclAllReduce(ones, scalar, 1, NC_INT32, NC_SUM, world, stream));
    /* PyTorch destroys the operator before its group ends. */
    OK(ncclGroupStart());
    OK(ncclAllReduce(word, word, 1, NC_INT32, scaled, world, stream));
    OK(ncclRedOpDestroy(scaled, world));
    OK(ncclGroupEnd());
    if (rank != 0) meet();
    finish(stream);
    EXPECT(read_word(word) == 10 * size * size);

    for (int32_t factor = 2; factor < 4; factor++) {
        copy(scalar, &factor, sizeof factor);
        copy(word, ones, sizeof factor);
        CU(cuGraphLaunch, graph, stream, 0, 0);
        finish(stream);
        EXPECT(read_word(word) == factor * size);
    }
    CU(cuGraphExecDestroy, graph, 0, 0, 0);
}

/* The first message is the longer, so it would end last. */
static void messages_to_one_peer_take_effect_in_order(void) {
    for (int captured = 0; captured < 2; captured++) {
        reset();
        if (captured) begin_capture();
        OK(ncclGroupStart());
        OK(ncclSend(in, 2 * LONG, NC_INT32, next, world, stream));
        OK(ncclSend(in + LONG, SHORT, NC_INT32, next, world, stream));
        OK(ncclSend(in + 7, SHORT, NC_INT32, next, world, stream));
        OK(ncclRecv(out, 2 * LONG, NC_INT32, previous, world, stream));
        OK(ncclRecv(out + 2 * LONG - 1, SHORT, NC_INT32, previous, world, stream));
        OK(ncclRecv(out + 3 * LONG, SHORT, NC_INT32, previous, world, stream));
        OK(ncclGroupEnd());
        void *graph = captured ? end_capture() : NULL;
        if (graph) CU(cuGraphLaunch, graph, stream, 0, 0);
        finish(stream);
        EXPECT_WORDS(out, 2 * LONG - 1 + SHORT, word(previous, i < 2 * LONG - 1 ? i : i + 1 - LONG));
        EXPECT_WORDS(out + 3 * LONG, SHORT, word(previous, 7 + i));
        if (graph) CU(cuGraphExecDestroy, graph, 0, 0, 0);
    }
}

static void pinned_and_managed_memory(void) {
    enum { PORTABLE_AND_MAPPED = 3, ATTACH_GLOBAL = 1 };
    static _Alignas(4096) int32_t pinned[1024] = {1, 0, 3};
    int32_t *mapped, *managed;
    nc_op scaled;
    CU(cuMemHostRegister_v2, pinned, sizeof pinned, PORTABLE_AND_MAPPED, 0);
    CU(cuMemHostGetDevicePointer_v2, &mapped, pinned, 0, 0);
    CU(cuMemAllocManaged, &managed, 4, ATTACH_GLOBAL, 0);
    OK(ncclRedOpCreatePreMulSum(&scaled, mapped + 2, NC_INT32, NC_SCALAR_ON_DEVICE, world));
    OK(ncclAllReduce(mapped, managed, 1, NC_INT32, NC_SUM, world, stream));
    OK(ncclAllReduce(managed, mapped + 1, 1, NC_INT32, scaled, world, stream));
    finish(stream);
    EXPECT(pinned[1] == 3 * size * size);
}

static void a_group_spans_communicators_in_any_order(void) {
    nc_comm comms[2] = {world, new_comm()};
    int32_t *words[2] = {new_words(1), new_words(100)};
    OK(ncclGroupStart());
    for (int turn = rank; turn < rank + 2; turn++) {
        OK(ncclGroupStart());
        OK(ncclAllReduce(words[turn % 2], words[turn % 2], 1, NC_INT32, NC_SUM, comms[turn % 2], stream));
        OK(ncclGroupEnd());
    }
    OK(ncclGroupEnd());
    finish(stream);
    EXPECT(read_word(words[0]) == size && read_word(words[1]) == 100 * size);
    OK(ncclCommDestroy(comms[1]));
}

static void a_group_with_an_error_runs_nothing(void) {
    reset();
    if (rank == 0) {
        OK(ncclGroupStart());
        OK(ncclAllReduce(in, out, 1, NC_INT32, NC_SUM, world, stream));
        REFUSED(ncclSend(in, 1, NC_INT32, size, world, stream), "peer");
        REFUSED(ncclGroupEnd(), "peer");

        OK(ncclGroupStart());
        OK(ncclAllReduce(in, out, 1, NC_INT32, NC_SUM, world, stream));
        FAILS(ncclGroupSimulateEnd(NULL), NC_BAD_USAGE, "ncclGroupSimulateEnd");
        FAILS(ncclGroupEnd(), NC_BAD_USAGE, "no ncclGroupStart");
    }
    EXPECT(sum_over(world, 1) == size && read_word(out) == UNTOUCHED);
}

static void *sum_without_a_context(void *word) {
    void *context;
    OK(ncclAllReduce(word, word, 1, NC_INT32, NC_SUM, world, NULL));
    CU(cuCtxGetCurrent, &context, 0, 0, 0);
    EXPECT(context == NULL);
    return NULL;
}

static void the_default_stream_is_the_communicators(void) {
    pthread_t thread;
    int32_t *word = new_words(2);
    EXPECT(!pthread_create(&thread, NULL, sum_without_a_context, word) && !pthread_join(thread, NULL));
    finish(NULL);
    EXPECT(read_word(word) == 2 * size);
}

static void registration(void) {
    void *plain, *window, *none = in;
    OK(ncclGroupStart());
    OK(ncclCommRegister(world, in, sizeof host, &plain));
    OK(ncclCommWindowRegister(world, out, sizeof host, &window, 1));
    OK(ncclGroupEnd());
    OK(ncclCommRegister(world, NULL, 0, &none));
    EXPECT(plain && window && !none);
    reset();
    int32_t *result = issue(ALLREDUCE, LONG, false, stream);
    finish(stream);
    expect(ALLREDUCE, LONG, result);
    OK(ncclCommDeregister(world, plain));
    OK(ncclCommWindowDeregister(world, window));
    OK(ncclCommDeregister(world, none));
    REFUSED(ncclCommDeregister(world, plain), "regist");
}

/* Both buffers are cut from one registered block, which serves plain calls and graphs alike. */
static void buffers_within_one_registration(void) {
    int32_t *block, *whole_in = in, *whole_out = out;
    OK(ncclMemAlloc((void **)&block, 2 * sizeof host + 4096));
    in = block + 256, out = in + MOST;
    for (int as_window = 0; as_window < 2; as_window++) {
        void *handle;
        size_t bytes = 2 * sizeof host + 4096;
        OK(as_window ? ncclCommWindowRegister(world, block, bytes, &handle, 1) : ncclCommRegister(world, block, bytes, &handle));
        for (Kind kind = 0; kind < KINDS; kind++) {
            bool captured = (kind + as_window) % 2;
            reset();
            if (captured) begin_capture();
            int32_t *result = issue(kind, LONG, false, stream);
            void *graph = captured ? end_capture() : NULL;
            if (graph) CU(cuGraphLaunch, graph, stream, 0, 0);
            finish(stream);
            expect(kind, LONG, result);
            if (graph) CU(cuGraphExecDestroy, graph, 0, 0, 0);
        }
        OK(as_window ? ncclCommWindowDeregister(world, handle) : ncclCommDeregister(world, handle));
    }
    in = whole_in, out = whole_out;
    OK(ncclMemFree(block));
}

static void a_reduce_scatter_and_an_allgather_are_an_allreduce(void) {
    size_t each = (LONG + size - 1) / size;
    reset();
    OK(ncclReduceScatter(in, out + rank * each, each, NC_INT32, NC_SUM, world, stream));
    OK(ncclAllGather(out + rank * each, out, each, NC_INT32, world, stream));
    finish(stream);
    expect(ALLREDUCE, size * each, out);
}

/* As beside an MPI that needs its progress: the others call only after they have heard from rank 0, which has called. */
static void a_rank_can_serve_another_library_while_it_polls_its_stream(void) {
    reset();
    if (rank == 0) {
        issue(ALLREDUCE, LONG, false, stream);
        EXPECT(busy(stream));
    }
    meet();
    if (rank != 0) issue(ALLREDUCE, LONG, false, stream);
    OK(poll_stream(stream, world));
    expect(ALLREDUCE, LONG, out);
}

nc_result ncclDevCommCreate(nc_comm comm, const void *requirements, void *out);

static void wrong_arguments(void) {
    nc_op scaled;
    int64_t huge = INT64_MAX;
    REFUSED(ncclAllReduce(in, out, 1, NC_TYPES, NC_SUM, world, stream), "datatype");
    REFUSED(ncclAllReduce(in, out, 1, NC_INT32, 99999, world, stream), "operator");
    REFUSED(ncclAllReduce(in, out, 1, NC_INT32, NC_SUM, NULL, stream), "NULL");
    REFUSED(ncclAllReduce(NULL, out, 1, NC_INT32, NC_SUM, world, stream), "NULL");
    REFUSED(ncclAllReduce(in, in + 1, 2, NC_INT32, NC_SUM, world, stream), "overlap");
    REFUSED(ncclAllGather(in, out, (size_t)-1, NC_INT32, world, stream), "negative");
    REFUSED(ncclBroadcast(in, NULL, 1, NC_INT32, rank, world, stream), "NULL");
    REFUSED(ncclBcast(in, 1, NC_INT32, size, world, stream), "root");
    REFUSED(ncclRecv(in, 1, NC_INT32, -1, world, stream), "peer");
    REFUSED(ncclRedOpDestroy(NC_SUM, world), "operator");
    REFUSED(ncclRedOpCreatePreMulSum(&scaled, &huge, NC_INT32, 2, world), "ncclScalarDevice");
    FAILS(ncclRedOpCreatePreMulSum(&scaled, &huge, NC_INT64, NC_SCALAR_ON_HOST, world), NC_BAD_USAGE, "2^53");
    OK(ncclRedOpCreatePreMulSum(&scaled, &huge, NC_FLOAT32, NC_SCALAR_ON_HOST, world));
    REFUSED(ncclAllReduce(in, out, 1, NC_FLOAT64, scaled, world, stream), "was made for");
    FAILS(ncclDevCommCreate(world, NULL, NULL), NC_BAD_USAGE, "device API");
    EXPECT(sum_over(world, 1) == size && strstr(ncclGetLastError(world), "device API"));
}

int main(int argc, char *argv[]) {
    open_gpu();
    world = new_comm();
    OK(ncclMemAlloc((void **)&in, sizeof host));
    OK(ncclMemAlloc((void **)&out, sizeof host));
    RUN(every_operation);
    RUN(every_operation_in_a_graph);
    RUN(one_buffer_for_both_ways);
    RUN(empty_calls);
    RUN(datatypes_and_operators);
    RUN(a_scalar_on_the_device_is_read_in_stream_order);
    RUN(messages_to_one_peer_take_effect_in_order);
    RUN(pinned_and_managed_memory);
    RUN(a_group_spans_communicators_in_any_order);
    RUN(a_group_with_an_error_runs_nothing);
    RUN(the_default_stream_is_the_communicators);
    RUN(registration);
    RUN(buffers_within_one_registration);
    RUN(a_reduce_scatter_and_an_allgather_are_an_allreduce);
    RUN(a_rank_can_serve_another_library_while_it_polls_its_stream);
    RUN(wrong_arguments);
    OK(ncclMemFree(in));
    OK(ncclMemFree(out));
    return done();
}
