/* How NCCL's communicators are made and end. Run with three ranks. */
#include "nccl.h"

static void several_in_one_group_in_any_order(void) {
    nc_id ids[2];
    nc_comm comms[2];
    ids[0] = shared_id(), ids[1] = shared_id();
    OK(ncclGroupStart());
    for (int turn = rank; turn < rank + 2; turn++) OK(ncclCommInitRankScalable(&comms[turn % 2], size, rank, 1, &ids[turn % 2], NULL));
    OK(ncclGroupEnd());
    for (int i = 0; i < 2; i++) EXPECT(sum_over(comms[i], rank + i) == 3 + 3 * i);
    OK(ncclGroupStart());
    for (int i = 0; i < 2; i++) OK(ncclCommFinalize(comms[i]));
    OK(ncclGroupEnd());
    REFUSED(ncclCommFinalize(comms[0]), "finalized");
    REFUSED(ncclBcast(NULL, 0, NC_INT8, 0, comms[0], stream), "finalized");
    for (int i = 0; i < 2; i++) OK(ncclCommDestroy(comms[i]));
    REFUSED(ncclCommDestroy(comms[0]), "destroyed");
}

static void an_id_from_the_environment(void) {
    nc_id id;
    nc_comm comm;
    char place[32];
    snprintf(place, sizeof place, "127.0.0.1:%s", getenv("MASTER_PORT"));
    setenv("NCCL_COMM_ID", place, 1);
    OK(ncclGetUniqueId(&id));
    unsetenv("NCCL_COMM_ID");
    OK(ncclCommInitRank(&comm, size, id, rank));
    EXPECT(sum_over(comm, 1) == size);
    OK(ncclCommDestroy(comm));
}

static void non_blocking(void) {
    nc_config config = config_of(0);
    nc_id id = shared_id();
    nc_comm comm, child;
    int count;
    if (rank != 0) meet();
    EXPECT(ncclCommInitRankConfig(&comm, size, id, rank, &config) == NC_IN_PROGRESS);
    if (rank == 0) {
        EXPECT(state_of(comm) == NC_IN_PROGRESS);
        REFUSED(ncclCommCount(comm, &count), "not ready");
        meet();
    }
    OK(settled(comm));
    EXPECT(sum_over(comm, 1) == size);

    if (rank != 0) meet();
    EXPECT(ncclCommSplit(comm, 0, -rank, &child, NULL) == NC_IN_PROGRESS);
    if (rank == 0) {
        EXPECT(state_of(comm) == NC_IN_PROGRESS && state_of(child) == NC_IN_PROGRESS);
        meet();
    }
    /* PyTorch waits only for the parent. */
    OK(settled(comm));
    expect_place(child, size - 1 - rank, size);

    EXPECT(ncclCommFinalize(child) == NC_IN_PROGRESS);
    OK(settled(child));
    OK(ncclCommDestroy(child));
    OK(ncclCommDestroy(comm));
}

static void splits_in_one_group(void) {
    nc_comm by_parity, without_first = world;
    OK(ncclGroupStart());
    OK(ncclCommSplit(world, rank % 2, -rank, &by_parity, NULL));
    OK(ncclCommSplit(world, rank ? 5 : NC_NO_COLOR, 0, &without_first, NULL));
    OK(ncclGroupEnd());
    expect_place(by_parity, rank == 0, rank == 1 ? 1 : 2);
    EXPECT(sum_over(by_parity, 10 + rank) == (rank == 1 ? 11 : 22));
    EXPECT(rank ? sum_over(without_first, rank) == 3 : without_first == NULL);
    OK(ncclCommDestroy(by_parity));
    OK(ncclCommDestroy(without_first));
}

static void equal_keys_keep_the_parents_order(void) {
    nc_comm reversed, same;
    OK(ncclCommSplit(world, 0, -rank, &reversed, NULL));
    OK(ncclCommSplit(reversed, 0, 7, &same, NULL));
    OK(ncclCommDestroy(reversed));
    expect_place(same, size - 1 - rank, size);
    OK(ncclCommDestroy(same));
}

static void *poll_and_sum(void *comm) {
    use_device(0);
    OK(settled(comm));
    EXPECT(sum_over(comm, 1) == size);
    return NULL;
}

static void one_thread_makes_it_and_another_uses_it(void) {
    nc_config config = config_of(0);
    nc_id ids[2];
    nc_comm comm;
    pthread_t thread;
    ids[0] = shared_id(), ids[1] = shared_id();
    OK(ncclGroupStart());
    OK(ncclCommInitRankScalable(&comm, size, rank, 2, ids, &config));
    EXPECT(ncclGroupEnd() == NC_IN_PROGRESS);
    EXPECT(!pthread_create(&thread, NULL, poll_and_sum, comm) && !pthread_join(thread, NULL));
    OK(ncclCommDestroy(comm));
}

static void expect_address(const char *filter, bool loopback) {
    nc_id id;
    setenv("NCCL_SOCKET_IFNAME", filter, 1);
    OK(ncclGetUniqueId(&id));
    EXPECT((memmem(id.bytes, sizeof id, "@127.0.0.1", 11) != NULL) == loopback);
}

/* Making an id opens nothing. */
static void an_id_has_the_address_that_the_filter_chooses(void) {
    nc_id usual;
    char *chosen = strdup(getenv("COMMSVC_INTERFACE") ? getenv("COMMSVC_INTERFACE") : "");
    unsetenv("COMMSVC_INTERFACE");
    OK(ncclGetUniqueId(&usual));
    bool only_loopback = memmem(usual.bytes, sizeof usual, "@127.0.0.1", 11);
    expect_address("nothing, lo\r", true);
    expect_address("=lo", true);
    expect_address("=l", only_loopback);
    expect_address("^lo", only_loopback);
    unsetenv("NCCL_SOCKET_IFNAME");
    setenv("COMMSVC_INTERFACE", chosen, 1);
    free(chosen);
}

static void shrink_after_a_rank_has_left(void) {
    nc_comm comm = new_comm(), smaller;
    int excluded[] = {1};
    if (rank == 1) {
        REFUSED(ncclCommShrink(comm, excluded, 1, &smaller, NULL, 0), "is excluded");
        OK(ncclCommAbort(comm));
    }
    meet();
    if (rank == 1) return;
    OK(ncclCommShrink(comm, excluded, 1, &smaller, NULL, 0));
    OK(state_of(comm));
    OK(ncclCommDestroy(comm));
    expect_place(smaller, rank / 2, 2);
    EXPECT(sum_over(smaller, rank + 1) == 4);
    OK(ncclCommDestroy(smaller));
}

static void shrink_out_of_a_stuck_operation(void) {
    nc_comm comm = new_comm(), smaller;
    int32_t *word = new_words(1);
    int excluded[] = {0};
    if (rank != 0) OK(ncclAllReduce(word, word, 1, NC_INT32, NC_SUM, comm, stream));
    meet();
    if (rank != 0) {
        OK(ncclCommShrink(comm, excluded, 1, &smaller, NULL, NC_SHRINK_ABORTS));
        OK(state_of(comm));
        EXPECT(sum_over(smaller, rank) == 3);
        OK(ncclCommDestroy(smaller));
    }
    meet();
    OK(ncclCommDestroy(comm));
}

static void split_after_a_revoke(void) {
    nc_comm comm = new_comm(), child;
    int32_t *word = new_words(1);
    if (rank == 0) OK(ncclRecv(word, 1, NC_INT32, 1, comm, stream));
    meet();
    OK(ncclCommRevoke(comm, 0));
    finish(stream);
    OK(state_of(comm));
    FAILS(ncclBcast(word, 1, NC_INT32, 0, comm, stream), NC_BAD_USAGE, "revoked");
    OK(ncclCommSplit(comm, 0, rank, &child, NULL));
    OK(ncclCommDestroy(comm));
    EXPECT(sum_over(child, 1) == size);
    OK(ncclCommDestroy(child));
}

static void *abort_when_known(void *place) {
    EVENTUALLY(*(volatile nc_comm *)place != NULL);
    usleep(50000);
    OK(ncclCommAbort(*(nc_comm *)place));
    return NULL;
}

static void abort_of_an_init_or_a_split(void) {
    nc_config config = config_of(0);
    nc_comm comm = NULL, child;
    nc_id id;
    pthread_t thread;
    OK(ncclGetUniqueId(&id));
    EXPECT(!pthread_create(&thread, NULL, abort_when_known, &comm));
    FAILS(ncclCommInitRank(&comm, 2, id, 0), NC_REMOTE_ERROR, "rank 0 cannot join \"2 ranks\": the join was aborted");
    EXPECT(!pthread_join(thread, NULL) && comm == NULL);

    for (int pause = 0; pause < 4000; pause += 200) {
        OK(ncclGetUniqueId(&id));
        EXPECT(ncclCommInitRankConfig(&comm, 2, id, 0, &config) == NC_IN_PROGRESS);
        if (pause) usleep(pause);
        OK(ncclCommAbort(comm));
    }

    EXPECT(ncclCommInitRankConfig(&comm, size, shared_id(), rank, &config) == NC_IN_PROGRESS);
    OK(settled(comm));
    meet();
    if (rank == 0) {
        EXPECT(ncclCommSplit(comm, 0, 0, &child, NULL) == NC_IN_PROGRESS);
        OK(ncclCommAbort(child));
        EXPECT(settled(comm) != NC_OK);
    }
    meet();
    OK(ncclCommAbort(comm));

    /* The guide's way: the parent first. */
    EXPECT(ncclCommInitRankConfig(&comm, size, shared_id(), rank, &config) == NC_IN_PROGRESS);
    OK(settled(comm));
    meet();
    if (rank == 0) EXPECT(ncclCommSplit(comm, 0, 0, &child, NULL) == NC_IN_PROGRESS);
    meet();
    OK(ncclCommAbort(comm));
    if (rank == 0) OK(ncclCommAbort(child));
}

static void abort_as_an_ordinary_end_loses_nothing(void) {
    nc_comm comm = new_comm();
    int32_t *word = new_words(rank + 40);
    if (rank == 0) {
        OK(ncclSend(word, 1, NC_INT32, 1, comm, stream));
        finish(stream);
    }
    if (rank != 1) OK(ncclCommAbort(comm));
    meet();
    if (rank != 1) return;
    OK(ncclRecv(word, 1, NC_INT32, 0, comm, stream));
    finish(stream);
    EXPECT(state_of(comm) == NC_OK && read_word(word) == 40);
    OK(ncclCommAbort(comm));
}

static void one_thread_with_several_ranks(void) {
    if (rank != 0) return;
    int devices[3] = {0, device_count() - 1, 0}, device;
    nc_comm comms[3];
    int32_t *words[3];
    nc_stream streams[3];
    OK(ncclCommInitAll(comms, 3, devices));
    for (int i = 0; i < 3; i++) {
        void *context = use_device(devices[i]);
        CU(cuMemAlloc_v2, &words[i], 4, 0, 0);
        streams[i] = new_cuda_stream();
        CU(cuMemsetD32Async, words[i], i + 1, 1, streams[i]);
        CU(cuCtxPopCurrent_v2, &context, 0, 0, 0);
        expect_place(comms[i], i, 3);
        EXPECT(ncclCommCuDevice(comms[i], &device) == NC_OK && device == devices[i]);
    }
    OK(ncclGroupStart());
    for (int i = 0; i < 3; i++) OK(ncclAllReduce(words[i], words[i], 1, NC_INT32, NC_SUM, comms[i], streams[i]));
    OK(ncclGroupEnd());
    for (int i = 0; i < 3; i++) {
        OK(ncclCommDestroy(comms[i]));
        EXPECT(read_word(words[i]) == 6);
    }

    devices[2] = 999;
    REFUSED(ncclCommInitAll(comms, 3, devices), "device 999");
    EXPECT(!comms[0] && !comms[1] && !comms[2]);
}

static void wrong_arguments(void) {
    nc_config config = config_of(2), blank = {0};
    nc_id id, foreign = {{0}};
    nc_comm comm = world;
    int excluded[] = {size};
    OK(ncclGetUniqueId(&id));
    REFUSED(ncclCommInitRank(&comm, 1, foreign, 0), "unique id");
    EXPECT(comm == NULL);
    REFUSED(ncclCommInitRank(NULL, 1, id, 0), "NULL");
    REFUSED(ncclCommInitRank(&comm, 0, id, 0), "1 to 1024");
    REFUSED(ncclCommInitRank(&comm, 2, id, 2), "rank 2");
    REFUSED(ncclCommInitRankConfig(&comm, 1, id, 0, &blank), "NCCL_CONFIG_INITIALIZER");
    REFUSED(ncclCommInitRankConfig(&comm, 1, id, 0, &config), "blocking");
    REFUSED(ncclCommInitRankScalable(&comm, 1, 0, 0, &id, NULL), "unique ids");
    REFUSED(ncclCommSplit(world, -2, 0, &comm, NULL), "color");
    REFUSED(ncclCommShrink(world, excluded, 1, &comm, NULL, 0), "excluded rank 3");
    REFUSED(ncclCommShrink(world, excluded, 1, &comm, NULL, 2), "NCCL_SHRINK_ABORT");
    REFUSED(ncclCommCount((nc_comm)&id, excluded), "not a communicator");
    REFUSED(ncclCommGetAsyncError(world, NULL), "NULL");

    OK(ncclGroupStart());
    OK(ncclCommInitRank(&comm, 1, id, 0));
    REFUSED(ncclBcast(NULL, 0, NC_INT8, 0, comm, stream), "not ready");
    REFUSED(ncclGroupEnd(), "not ready");
    EXPECT(state_of(comm) == NC_BAD_ARGUMENT);
    OK(ncclCommDestroy(comm));
}

static bool go_is_loaded(void) { return dlopen("libcommsvc.so.1", RTLD_NOW | RTLD_NOLOAD) != NULL; }

static void in_a_fork(void (*body)(void)) {
    int status;
    pid_t child = fork();
    if (child == 0) body(), _exit(0);
    EXPECT(waitpid(child, &status, 0) == child && status == 0);
}

/* With no context, it takes that of GPU 0. */
static void make_a_communicator(void) {
    nc_id id;
    nc_comm comm;
    int device;
    OK(ncclGetUniqueId(&id));
    OK(ncclCommInitRank(&comm, 1, id, 0));
    EXPECT(go_is_loaded() && ncclCommCuDevice(comm, &device) == NC_OK && device == 0);
    OK(ncclCommDestroy(comm));
}

static void be_refused(void) {
    nc_id id;
    nc_comm comm;
    OK(ncclGetUniqueId(&id));
    FAILS(ncclCommInitRank(&comm, 1, id, 0), NC_BAD_USAGE, "fork");
    FAILS(ncclCommAbort(world), NC_BAD_USAGE, "fork");
}

static void a_fork_before_first_use_works(void) {
    int version;
    nc_id id;
    EXPECT(ncclGetVersion(&version) == NC_OK && version == 23203);
    OK(ncclGetUniqueId(&id));
    OK(ncclGroupStart());
    OK(ncclGroupEnd());
    EXPECT(!go_is_loaded());
    in_a_fork(make_a_communicator);
}

static void a_later_fork_harms_nothing(void) {
    in_a_fork(be_refused);
    EXPECT(sum_over(world, 1) == size);
}

int main(int argc, char *argv[]) {
    setvbuf(stdout, NULL, _IOLBF, 0);
    a_fork_before_first_use_works();
    open_gpu();
    world = new_comm();
    RUN(several_in_one_group_in_any_order);
    RUN(an_id_from_the_environment);
    RUN(non_blocking);
    RUN(splits_in_one_group);
    RUN(equal_keys_keep_the_parents_order);
    RUN(one_thread_makes_it_and_another_uses_it);
    RUN(an_id_has_the_address_that_the_filter_chooses);
    RUN(shrink_after_a_rank_has_left);
    RUN(shrink_out_of_a_stuck_operation);
    RUN(split_after_a_revoke);
    RUN(abort_of_an_init_or_a_split);
    RUN(abort_as_an_ordinary_end_loses_nothing);
    RUN(one_thread_with_several_ranks);
    RUN(wrong_arguments);
    RUN(a_later_fork_harms_nothing);
    return done();
}
