/* The calls that join, order and end, and the even collectives, on host memory. Run with three ranks. */
#define _POSIX_C_SOURCE 200809L
#include <pthread.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "check.h"

enum { N = 3 };
static commsvc_comm_t world;
static int rank;

static int equal(const int32_t *got, int32_t a, int32_t b, int32_t c) { return got[0] == a && got[1] == b && got[2] == c; }

static void collectives(commsvc_stream_t s) {
    const int root = 1;
    int32_t in[N] = {10 * rank + 1, 10 * rank + 2, 10 * rank + 3}, shared = rank;
    int32_t reduced[N] = {0}, total[N], all[N], part, gathered[N] = {0}, dealt, traded[N];
    OK(commsvc_barrier(world, s));
    OK(commsvc_bcast(&shared, 1, COMMSVC_INT32, root, world, s));
    OK(commsvc_reduce(in, rank == root ? reduced : NULL, N, COMMSVC_INT32, COMMSVC_MAX, root, world, s));
    OK(commsvc_allreduce(in, total, N, COMMSVC_INT32, COMMSVC_SUM, world, s));
    OK(commsvc_allgather(in, all, 1, COMMSVC_INT32, world, s));
    OK(commsvc_reduce_scatter(in, &part, 1, COMMSVC_INT32, COMMSVC_AVG, world, s));
    OK(commsvc_gather(in, rank == root ? gathered : NULL, 1, COMMSVC_INT32, root, world, s));
    OK(commsvc_scatter(rank == root ? in : NULL, &dealt, 1, COMMSVC_INT32, root, world, s));
    OK(commsvc_alltoall(in, traded, 1, COMMSVC_INT32, world, s));
    OK(commsvc_allreduce(NULL, NULL, 0, COMMSVC_INT32, COMMSVC_SUM, world, s));
    struct { double value; int32_t index; } best = {rank == 0 ? 5.0 : 2.0, rank};
    OK(commsvc_allreduce(COMMSVC_IN_PLACE, &best, 1, COMMSVC_FLOAT64_INT32, COMMSVC_MINLOC, world, s));
    OK(commsvc_comm_synchronize(world));

    EXPECT(shared == root && part == 11 + rank && dealt == 11 + rank);
    EXPECT(equal(total, 33, 36, 39) && equal(all, 1, 11, 21) && equal(traded, 1 + rank, 11 + rank, 21 + rank));
    EXPECT(rank != root || (equal(reduced, 21, 22, 23) && equal(gathered, 1, 11, 21)));
    EXPECT(best.value == 2.0 && best.index == 1);
}

/* As after -ffast-math, or torch.set_flush_denormal. */
static void flushing_to_zero(void) {
#ifdef __x86_64__
    enum { COUNT = 100000, FLUSHES = 0x8040 };
    static uint32_t least[COUNT];
    unsigned before = __builtin_ia32_stmxcsr();
    __builtin_ia32_ldmxcsr(before | FLUSHES);
    for (int count = 1; count <= COUNT; count *= 10) {
        for (int i = 0; i < count; i++) least[i] = 1;
        OK(commsvc_allreduce(COMMSVC_IN_PLACE, least, (size_t)count, COMMSVC_FLOAT32, COMMSVC_SUM, world, COMMSVC_BLOCKING));
        EXPECT((__builtin_ia32_stmxcsr() & FLUSHES) == FLUSHES && least[0] == N && least[count - 1] == N);
    }
    __builtin_ia32_ldmxcsr(before);
#endif
}

static commsvc_stream_t queue;

static void twice(void *value) {
    *(int32_t *)value *= 2;
    FAILS(commsvc_stream_synchronize(queue), COMMSVC_ERR_ARG, "its own stream");
}

static void host_streams(void) {
    OK(commsvc_stream_create(&queue));
    collectives(queue);
    int32_t value = rank;
    OK(commsvc_stream_enqueue(queue, twice, &value));
    OK(commsvc_allreduce(&value, &value, 1, COMMSVC_INT32, COMMSVC_SUM, world, queue));
    OK(commsvc_stream_enqueue(queue, twice, &value));
    FAILS(commsvc_stream_enqueue(queue, NULL, NULL), COMMSVC_ERR_ARG, "fn is NULL");
    commsvc_stream_t stale = queue, copy = queue;
    OK(commsvc_stream_destroy(&copy));
    EXPECT(value == 12 && copy == COMMSVC_BLOCKING);
    FAILS(commsvc_barrier(world, stale), COMMSVC_ERR_ARG, "destroyed");
    FAILS(commsvc_stream_destroy(&copy), COMMSVC_ERR_ARG, "not a host stream");
}

static void wrong_arguments(void) {
    const commsvc_stream_t now = COMMSVC_BLOCKING;
    float x[8] = {0};
    uint64_t issued = stats_of(world).issued;
    FAILS(commsvc_allreduce(x, x, 1, COMMSVC_SUM, COMMSVC_FLOAT32, world, now), COMMSVC_ERR_ARG, "not a datatype");
    FAILS(commsvc_allreduce(x, x, 1, COMMSVC_FLOAT32, 0, world, now), COMMSVC_ERR_ARG, "not an operator");
    FAILS(commsvc_allreduce(x, x, 1, COMMSVC_FLOAT32, COMMSVC_BXOR, world, now), COMMSVC_ERR_ARG, "bxor is not defined on float32");
    FAILS(commsvc_allreduce(x, x, (size_t)-1, COMMSVC_FLOAT32, COMMSVC_SUM, world, now), COMMSVC_ERR_ARG, "negative");
    FAILS(commsvc_allreduce(x, x + 1, 2, COMMSVC_FLOAT32, COMMSVC_SUM, world, now), COMMSVC_ERR_ARG, "overlap");
    FAILS(commsvc_allreduce(x, (void *)0x7000, 1, COMMSVC_FLOAT32, COMMSVC_SUM, world, now), COMMSVC_ERR_ARG, "cannot be accessed");
    FAILS(commsvc_bcast(NULL, 1, COMMSVC_FLOAT32, 0, world, now), COMMSVC_ERR_ARG, "buf is NULL");
    FAILS(commsvc_bcast(x, 1, COMMSVC_FLOAT32, N, world, now), COMMSVC_ERR_ARG, "root 3");
    FAILS(commsvc_barrier(world, NULL), COMMSVC_ERR_ARG, "COMMSVC_BLOCKING");
    FAILS(commsvc_barrier(COMMSVC_COMM_NULL, now), COMMSVC_ERR_ARG, "NULL");
    FAILS(commsvc_barrier((commsvc_comm_t)x, now), COMMSVC_ERR_ARG, "not a communicator");
    FAILS(commsvc_comm_rank(world, NULL), COMMSVC_ERR_ARG, "rank is NULL");
    FAILS(commsvc_init(NULL), COMMSVC_ERR_ARG, "world is NULL");
    EXPECT(stats_of(world).issued == issued);
    OK(commsvc_comm_error(world));

    commsvc_comm_t comm;
    commsvc_config_t config = COMMSVC_CONFIG_INIT;
    FAILS(commsvc_comm_join(NULL, 0, 1, NULL, &comm), COMMSVC_ERR_ARG, "name is NULL");
    FAILS(commsvc_comm_join("", 0, 1, NULL, &comm), COMMSVC_ERR_ARG, "1 to 255 bytes");
    FAILS(commsvc_comm_join("x", 1, 1, NULL, &comm), COMMSVC_ERR_ARG, "rank 1");
    FAILS(commsvc_comm_join("x", 0, 1025, NULL, &comm), COMMSVC_ERR_ARG, "1024");
    config.timeout = -3;
    FAILS(commsvc_comm_join("x", 0, 1, &config, &comm), COMMSVC_ERR_ARG, "timeout");
    config.size = 0;
    FAILS(commsvc_comm_join("x", 0, 1, &config, &comm), COMMSVC_ERR_ARG, "COMMSVC_CONFIG_INIT");
    /* Settings are read when they are needed, not when the library was loaded. */
    setenv("COMMSVC_TIMEOUT", "soon", 1);
    FAILS(commsvc_comm_join("x", 0, 1, NULL, &comm), COMMSVC_ERR_ARG, "COMMSVC_TIMEOUT");
    setenv("COMMSVC_TIMEOUT", "60s", 1);
    EXPECT(comm == COMMSVC_COMM_NULL);
}

static void joins(void) {
    /* As a program that was compiled with a later header passes it. */
    struct { commsvc_config_t known; int64_t later; } config = {COMMSVC_CONFIG_INIT, 1};
    config.known.size = sizeof config;
    commsvc_comm_t comm;
    FAILS(commsvc_comm_join("reversed", N - 1 - rank, N, &config.known, &comm), COMMSVC_ERR_UNSUPPORTED, "upgrade");
    config.later = 0;
    config.known.rendezvous = rendezvous_of(world);
    OK(commsvc_comm_join("reversed", N - 1 - rank, N, &config.known, &comm));
    int32_t mine = rank, all[N];
    OK(commsvc_allgather(&mine, all, 1, COMMSVC_INT32, comm, COMMSVC_BLOCKING));
    EXPECT(equal(all, 2, 1, 0) && strstr(stats_of(comm).reason, "host memory"));

    /* The library prints this failure, to a pipe that nobody reads. */
    int ends[2], saved = dup(STDERR_FILENO);
    EXPECT(pipe(ends) == 0 && close(ends[0]) == 0 && dup2(ends[1], STDERR_FILENO) >= 0);
    if (rank == 0) OK(commsvc_comm_abort(comm));
    FAILS(commsvc_barrier(comm, COMMSVC_BLOCKING), COMMSVC_ERR_ABORTED, "barrier #2");
    dup2(saved, STDERR_FILENO);
    FAILS(commsvc_comm_error(comm), COMMSVC_ERR_ABORTED, "aborted");
    commsvc_comm_t stale = comm;
    OK(commsvc_comm_free(&comm));
    EXPECT(comm == COMMSVC_COMM_NULL);
    FAILS(commsvc_comm_free(&stale), COMMSVC_ERR_ARG, "freed");
}

static int third_time(void *calls) { return ++*(int *)calls >= 3; }

static pthread_mutex_t joining = PTHREAD_MUTEX_INITIALIZER;

static void *abort_join(void *name) {
    EXPECT(commsvc_last_error()[0] == 0); /* each thread has its own */
    for (struct timespec pause = {0, 50000000}; pthread_mutex_trylock(&joining); nanosleep(&pause, NULL))
        OK(commsvc_join_abort((const char *)name));
    pthread_mutex_unlock(&joining);
    return NULL;
}

static void ending_waits(void) {
    char name[] = {'n', (char)('0' + rank), 0};
    commsvc_comm_t comm;
    int calls = 0;
    OK(commsvc_set_interrupt_check(third_time, &calls));
    FAILS(commsvc_comm_join(name, 0, 2, NULL, &comm), COMMSVC_ERR_INTERRUPTED, "interrupted");
    OK(commsvc_set_interrupt_check(NULL, NULL));

    pthread_t thread;
    pthread_mutex_lock(&joining);
    EXPECT(pthread_create(&thread, NULL, abort_join, name) == 0);
    FAILS(commsvc_comm_join(name, 0, 2, NULL, &comm), COMMSVC_ERR_ABORTED, "aborted");
    pthread_mutex_unlock(&joining);
    pthread_join(thread, NULL);
}

static void count_call(void *calls) { ++*(int *)calls; }

static void calls_for_layers(void) {
    char name[] = {'h', (char)('0' + rank), 0};
    int checks = 0, calls = 0, kind = 0;
    commsvc_comm_t comm;
    commsvc_hook_t hook;
    void *arg;
    OK(commsvc_set_interrupt_check(third_time, &checks));
    OK(commsvc_set_progress_hook(count_call, &calls));
    FAILS(commsvc_comm_join(name, 0, 2, NULL, &comm), COMMSVC_ERR_INTERRUPTED, "interrupted");
    OK(commsvc_get_progress_hook(&hook, &arg));
    EXPECT(calls >= 3 && hook == count_call && arg == &calls);
    OK(commsvc_set_interrupt_check(NULL, NULL));
    OK(commsvc_set_progress_hook(NULL, NULL));
    FAILS(commsvc_get_progress_hook(NULL, &arg), COMMSVC_ERR_ARG, "NULL");

    OK(commsvc_memory_kind(name, &kind));
    EXPECT(kind == COMMSVC_MEMORY_HOST);
    FAILS(commsvc_memory_kind(name, NULL), COMMSVC_ERR_ARG, "NULL");
    FAILS(commsvc_set_last_error(COMMSVC_ERR_SYSTEM, "a layer's words"), COMMSVC_ERR_SYSTEM, "a layer's words");
}

static void forking(void) {
    pid_t child = fork();
    if (child == 0) {
        FAILS(commsvc_barrier(world, COMMSVC_BLOCKING), COMMSVC_ERR_FORKED, "fork");
        FAILS(commsvc_finalize(), COMMSVC_ERR_FORKED, "fork");
        exit(0);
    }
    int status;
    EXPECT(waitpid(child, &status, 0) == child && status == 0);
    OK(commsvc_barrier(world, COMMSVC_BLOCKING));
}

int main(void) {
    int version, size;
    size_t bytes;
    commsvc_comm_t again;
    OK(commsvc_get_version(&version));
    OK(commsvc_type_size(COMMSVC_FLOAT64_INT32, &bytes));
    EXPECT(version == COMMSVC_VERSION && bytes == 16);
    EXPECT(strcmp(commsvc_error_name(COMMSVC_ERR_PEER_LOST), "COMMSVC_ERR_PEER_LOST") == 0);
    FAILS(commsvc_finalize(), COMMSVC_ERR_ARG, "no commsvc_init");

    OK(commsvc_init(&world));
    OK(commsvc_init(&again));
    OK(commsvc_finalize());
    OK(commsvc_comm_rank(world, &rank));
    OK(commsvc_comm_size(world, &size));
    EXPECT(again == world && size == N);

    collectives(COMMSVC_BLOCKING);
    flushing_to_zero();
    host_streams();
    wrong_arguments();
    joins();
    ending_waits();
    calls_for_layers();
    forking();

    OK(commsvc_finalize());
    FAILS(commsvc_comm_size(world, &size), COMMSVC_ERR_ARG, "freed");
    OK(commsvc_init(&world));
    OK(commsvc_barrier(world, COMMSVC_BLOCKING));
    /* The others exit without finalizing, which is no failure for a rank that outlasts them. */
    if (rank == 0) {
        sleep(1);
        OK(commsvc_comm_error(world));
    }
    printf("rank %d passed\n", rank);
    return 0;
}
