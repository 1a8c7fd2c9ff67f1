/* The calls that NCCL has gained since 2.28. Run with three ranks. */
#include "nccl.h"

static nc_call_config call_config(void *launched) {
    return (nc_call_config){.size = sizeof(nc_call_config), .magic = NC_CONFIG_MAGIC, .version = FOLLOWED_VERSION, .launched = launched};
}

static void expect_words(const int32_t *at, int32_t a, int32_t b, int32_t c) {
    int32_t got[3];
    finish(stream);
    copy(got, at, sizeof got);
    EXPECT(got[0] == a && got[1] == b && got[2] == c);
}

static int32_t *three_words(int32_t a, int32_t b, int32_t c) {
    int32_t *words = new_words(0);
    copy(words, (int32_t[]){a, b, c}, 12);
    return words;
}

static void a_collective_with_a_config_is_the_plain_one(void) {
    nc_call_config plain = call_config(NULL), blank = {0};
    for (int given = 0; given < 2; given++) {
        const nc_call_config *config = given ? &plain : NULL;
        int32_t *in = three_words(rank + 1, 10 * (rank + 1), 100 * (rank + 1)), *out = three_words(0, 0, 0);
        OK(ncclAllReduceConfig(in, out, 3, NC_INT32, NC_SUM, world, stream, config));
        expect_words(out, 6, 60, 600);
        OK(ncclReduceConfig(in, out, 3, NC_INT32, NC_MAX, 1, world, stream, config));
        if (rank == 1) expect_words(out, 3, 30, 300);
        OK(ncclBroadcastConfig(in, out, 3, NC_INT32, 1, world, stream, config));
        expect_words(out, 2, 20, 200);
        OK(ncclReduceScatterConfig(in, out, 1, NC_INT32, NC_SUM, world, stream, config));
        OK(ncclScatterConfig(in, out + 1, 1, NC_INT32, 2, world, stream, config));
        int32_t unit = rank == 0 ? 1 : rank == 1 ? 10 : 100;
        expect_words(out, 6 * unit, 3 * unit, 200);
        OK(ncclAllGatherConfig(in, out, 1, NC_INT32, world, stream, config));
        expect_words(out, 1, 2, 3);
        OK(ncclGatherConfig(in + 1, out, 1, NC_INT32, 2, world, stream, config));
        if (rank == 2) expect_words(out, 10, 20, 30);
        OK(ncclAlltoAllConfig(in, out, 1, NC_INT32, world, stream, config));
        expect_words(out, unit, 2 * unit, 3 * unit);
    }
    REFUSED(ncclAllGatherConfig(NULL, NULL, 0, NC_INT32, world, stream, &blank), "NCCL_COLLCONFIG_INITIALIZER");
}

/* Rank 0's event comes after the stream's earlier work, and before the other ranks have called. */
static void a_launch_records_its_event(void) {
    void *event;
    int32_t *word = new_words(1), *earlier = new_words(0);
    CU(cuEventCreate, &event, 2, 0, 0);
    nc_call_config config = call_config(event);
    if (rank == 0) OK(ncclRecv(earlier, 1, NC_INT32, 1, world, stream));
    if (rank == 0) OK(ncclAllReduceConfig(word, word, 1, NC_INT32, NC_SUM, world, stream, &config));
    meet();
    if (rank == 1) OK(ncclSend(word, 1, NC_INT32, 0, world, stream));
    if (rank == 0) CU(cuStreamWaitEvent, copy_stream, event, 0, 0);
    if (rank == 0) EXPECT(read_word(earlier) == 1 && busy(stream));
    meet();
    if (rank != 0) OK(ncclAllReduceConfig(word, word, 1, NC_INT32, NC_SUM, world, stream, &config));
    finish(stream);
    EXPECT(read_word(word) == 3);

    OK(ncclGroupStart());
    OK(ncclAllReduceConfig(word, word, 1, NC_INT32, NC_SUM, world, stream, &config));
    FAILS(ncclAllReduceConfig(earlier, earlier, 1, NC_INT32, NC_SUM, world, stream, &config), NC_BAD_USAGE, "one launchCompletionEvent");
    FAILS(ncclGroupEnd(), NC_BAD_USAGE, "one launchCompletionEvent");
}

static void wait_for_signals(nc_comm comm, int peer, int count) { OK(ncclWaitSignal(1, &(nc_wait){count, peer, 0, 0}, comm, stream)); }

static void puts_and_signals(void) {
    nc_comm comm = new_comm();
    int32_t *mine = three_words(rank + 1, 0, 0), *exposed = three_words(0, 0, 0);
    void *window, *base;
    nc_wait from_all[3] = {{1, 0, 0, 0}, {1, 1, 0, 0}, {1, 2, 0, 0}};
    OK(ncclCommWindowRegister(comm, exposed, 12 + 4 * rank, &window, 1));
    EXPECT(ncclWinGetUserPtr(comm, window, &base) == NC_OK && base == exposed);

    /* The guide's barrier and all-to-all. The latter's wait comes first in its group, which must not matter. */
    OK(ncclGroupStart());
    for (int peer = 0; peer < size; peer++) OK(ncclSignal(peer, 0, 0, 0, comm, stream));
    OK(ncclGroupEnd());
    OK(ncclWaitSignal(size, from_all, comm, stream));
    for (int captured = 0; captured < 2; captured++) {
        if (captured) begin_capture();
        OK(ncclGroupStart());
        OK(ncclWaitSignal(size, from_all, comm, stream));
        for (int peer = 0; peer < size; peer++) OK(ncclPutSignal(mine, 1, NC_INT32, peer, window, 4 * rank, 0, 0, 0, comm, stream));
        OK(ncclGroupEnd());
        void *graph = captured ? end_capture() : NULL;
        if (graph) CU(cuGraphLaunch, graph, stream, 0, 0);
        expect_words(exposed, 1 + captured, 2 + captured, 3 + captured);
        if (graph) CU(cuGraphExecDestroy, graph, 0, 0, 0);
        copy(mine, (int32_t[]){rank + 2, 50}, 8);
        meet();
    }

    REFUSED(ncclPutSignal(mine, 2, NC_INT32, 0, window, 8, 0, 0, 0, comm, stream), "beyond rank 0's window of 12");
    REFUSED(ncclPutSignal(mine, 1, NC_INT32, 0, window, 0, 0, 0, 0, world, stream), "not a window of this communicator");
    REFUSED(ncclSignal(0, 0, 0, 1, comm, stream), "flags");
    REFUSED(ncclSignal(3, 0, 0, 0, comm, stream), "peer 3");
    REFUSED(ncclWaitSignal(1, &(nc_wait){0}, comm, stream), "1 or more signals");

    /* A rank deregisters on its own. Puts to one peer take effect in order, and need no call of its. */
    if (rank == 0) OK(ncclCommWindowDeregister(comm, window));
    meet();
    if (rank == 1) {
        OK(ncclGroupStart());
        for (int i = 0; i < 2; i++) OK(ncclPutSignal(mine + i, 1, NC_INT32, 2, window, 0, 0, 0, 0, comm, stream));
        OK(ncclGroupEnd());
        finish(stream);
    }
    meet();
    if (rank == 2) wait_for_signals(comm, 1, 2), expect_words(exposed, 50, 3, 4);
    if (rank == 1) OK(ncclCommWindowDeregister(comm, window));
    OK(state_of(comm));
    OK(ncclCommDestroy(comm));
}

/* The ranks also share a stream. */
static void one_thread_puts_for_several_ranks(void) {
    if (rank != 0) return;
    nc_comm comms[2];
    void *windows[2];
    int32_t *words[2] = {three_words(1, 0, 0), three_words(2, 0, 0)};
    OK(ncclCommInitAll(comms, 2, (int[]){0, 0}));
    OK(ncclGroupStart());
    for (int i = 0; i < 2; i++) OK(ncclCommWindowRegister(comms[i], words[i], 12, &windows[i], 0));
    OK(ncclGroupEnd());
    OK(ncclGroupStart());
    for (int i = 0; i < 2; i++) {
        OK(ncclAllReduce(words[i], words[i] + 2, 1, NC_INT32, NC_SUM, comms[i], stream));
        OK(ncclPutSignal(words[i], 1, NC_INT32, 1 - i, windows[i], 4, 0, 0, 0, comms[i], stream));
        wait_for_signals(comms[i], 1 - i, 1);
    }
    OK(ncclGroupEnd());
    expect_words(words[0], 1, 2, 3), expect_words(words[1], 2, 1, 3);
    for (int i = 0; i < 2; i++) OK(ncclCommDestroy(comms[i]));
}

static void an_abort_ends_a_registration_or_a_wait_for_a_signal(void) {
    nc_config config = config_of(0);
    nc_comm comm;
    void *window;
    EXPECT(ncclCommInitRankConfig(&comm, size, shared_id(), rank, &config) == NC_IN_PROGRESS);
    OK(settled(comm));
    if (rank == 1) wait_for_signals(comm, 2, 1);
    meet();
    if (rank == 0) EXPECT(ncclCommWindowRegister(comm, new_words(0), 4, &window, 0) == NC_IN_PROGRESS);
    meet();
    OK(ncclCommAbort(comm));
    finish(stream);
}

/* Rank 1 coordinates, and rank 2 is new. */
static void a_communicator_grows(void) {
    nc_comm pair, grown;
    nc_id id, *shared = (nc_id *)new_bytes(sizeof id);
    OK(ncclCommSplit(world, rank < 2 ? 0 : NC_NO_COLOR, 0, &pair, NULL));
    if (pair) REFUSED(ncclCommGrow(pair, 2, NULL, -1, &grown, NULL), "cannot grow");
    if (pair) FAILS(ncclCommGrow(pair, 3, NULL, -1, &grown, NULL), NC_BAD_USAGE, "ncclCommGetUniqueId");
    if (rank == 1) OK(ncclCommGetUniqueId(pair, &id));
    if (rank == 1) copy(shared, &id, sizeof id);
    OK(ncclBcast(shared, sizeof id, NC_INT8, 1, world, stream));
    finish(stream);
    copy(&id, shared, sizeof id);
    OK(ncclCommGrow(pair, 3, rank ? &id : NULL, pair ? -1 : 2, &grown, NULL));
    OK(ncclCommDestroy(pair));
    expect_place(grown, rank, 3);
    EXPECT(sum_over(grown, rank + 1) == 6);
    OK(ncclCommDestroy(grown));
}

static void a_suspended_communicator_refuses_operations(void) {
    uint64_t suspended, bytes = 1;
    OK(ncclCommSuspend(world, NC_SUSPEND_MEMORY));
    EXPECT(ncclCommMemStats(world, NC_IS_SUSPENDED, &suspended) == NC_OK && suspended == 1);
    EXPECT(ncclCommMemStats(world, NC_BYTES_IN_ALL, &bytes) == NC_OK && bytes == 0);
    FAILS(ncclBcast(NULL, 0, NC_INT8, 0, world, stream), NC_BAD_USAGE, "suspended");
    OK(ncclCommResume(world));
    FAILS(ncclCommResume(world), NC_BAD_USAGE, "not suspended");
    EXPECT(sum_over(world, 1) == size);
}

static void properties_say_that_there_is_no_device_api(void) {
    nc_properties p = {.size = sizeof p, .magic = NC_CONFIG_MAGIC, .version = FOLLOWED_VERSION, .device_api = true}, blank = {0};
    OK(ncclCommQueryProperties(world, &p));
    EXPECT(p.rank == rank && p.size_in_ranks == size && p.device == 0 && p.nvml_device >= -1 && !p.device_api && p.one_sided);
    EXPECT(sum_over(world, (int32_t)(p.hash % 1000)) == size * (int32_t)(p.hash % 1000));
    FAILS(ncclCommQueryProperties(world, &blank), NC_BAD_USAGE, "INITIALIZER");
    nc_team team = ncclTeamWorld(world);
    EXPECT(team.size == size && team.rank == rank && ncclTeamRankToWorld(world, team, 2) == 2);

    nc_encryption encryption = {.size = sizeof encryption, .magic = NC_CONFIG_MAGIC};
    OK(ncclSetEncryption(&encryption));
    encryption.mode = 1;
    FAILS(ncclSetEncryption(&encryption), NC_BAD_USAGE, "encryption");
}

static void parameters_tell_the_settings(void) {
    nc_parameter p = NULL;
    const char *text, **keys;
    int64_t number;
    uint8_t small;
    int length;
    REFUSED(ncclParamBind(&p, "NCCL_NOTHING"), "NCCL_NOTHING");
    OK(ncclParamBind(&p, "NCCL_P2P_DISABLE"));
    EXPECT(ncclParamGetU8(p, &small) == NC_OK && small == 0);
    setenv("NCCL_P2P_DISABLE", "300", 1);
    REFUSED(ncclParamGetU8(p, &small), "300");
    EXPECT(ncclParamGet(p, &number, sizeof number, &length) == NC_OK && number == 300 && length == 8);
    REFUSED(ncclParamGet(p, &small, 1, &length), "8 bytes");
    EXPECT(ncclParamGetStr(p, &text) == NC_OK && !strcmp(text, "300"));
    unsetenv("NCCL_P2P_DISABLE");
    OK(ncclParamGetAllParameterKeys(&keys, &length));
    for (int count = length, i = 0; i < count; i++)
        EXPECT(ncclParamGetParameter(keys[i], &text, &length) == NC_OK && length == (int)strlen(text));
}

int main(int argc, char *argv[]) {
    open_gpu();
    world = new_comm();
    RUN(a_collective_with_a_config_is_the_plain_one);
    RUN(a_launch_records_its_event);
    RUN(puts_and_signals);
    RUN(one_thread_puts_for_several_ranks);
    RUN(an_abort_ends_a_registration_or_a_wait_for_a_signal);
    RUN(a_communicator_grows);
    RUN(a_suspended_communicator_refuses_operations);
    RUN(properties_say_that_there_is_no_device_api);
    RUN(parameters_tell_the_settings);
    return done();
}
