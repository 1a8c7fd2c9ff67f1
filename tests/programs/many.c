/* Thousands of communicators, buffers and requests. The test runs it under a batch system's limits. */
#include "job.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/mman.h>

enum { MOST = 4096, WORDS = 256 };
static commsvc_comm_t comms[MOST];

static long threads_of(long pid) {
    char path[64];
    snprintf(path, sizeof path, "/proc/%ld/task", pid);
    DIR *tasks = opendir(path);
    long count = 0;
    EXPECT(tasks);
    while (readdir(tasks)) count++;
    closedir(tasks);
    return count;
}

static void sums(commsvc_comm_t comm, uint32_t *words, size_t count, uint32_t seed) {
    for (size_t i = 0; i < count; i++) words[i] = word(seed, rank, i);
    OK(commsvc_allreduce(COMMSVC_IN_PLACE, words, count, COMMSVC_UINT32, COMMSVC_SUM, comm, COMMSVC_BLOCKING));
    for (size_t i = 0; i < count; i++) EXPECT(words[i] == total(seed, size, i));
}

static void works(commsvc_comm_t comm) {
    uint32_t words[WORDS];
    sums(comm, words, WORDS, 7);
}

static void communicators(void) {
    static commsvc_request_t requests[MOST];
    static int received[MOST];
    comms[0] = world;
    for (int i = 1; i < MOST; i++) comms[i] = copy_of_world();
    for (int i = 0; i < MOST; i++) works(comms[i]);

    commsvc_comm_t more;
    FAILS(commsvc_comm_dup(world, &more), COMMSVC_ERR_UNSUPPORTED, "at most 4096 communicators");
    /* A freed dup that is kept for reuse takes nobody's place. */
    OK(commsvc_comm_free(&comms[1]));
    comms[1] = copy_of_world();
    OK(commsvc_comm_free(&comms[1]));
    comms[1] = impatient_copy(world);
    OK(commsvc_comm_set_timeout(comms[1], 0));

    /* A pending receive keeps a copy thread and the sidecar on the watch. */
    enum { PENDING = 512 };
    for (int i = 0; i < PENDING; i++) OK(commsvc_irecv(&received[i], 1, COMMSVC_INT32, previous, 0, comms[i], COMMSVC_BLOCKING, &requests[i]));
    come_late();
    EXPECT(threads_of(getpid()) < PENDING / 2 && threads_of(sidecar().pid) < PENDING / 2);
    meet();
    for (int i = 0; i < PENDING; i++) OK(commsvc_send(&i, 1, COMMSVC_INT32, next, 0, comms[i], COMMSVC_BLOCKING));
    OK(commsvc_waitall(PENDING, requests, NULL, COMMSVC_BLOCKING));
    for (int i = 0; i < PENDING; i++) EXPECT(received[i] == i);
    for (int i = 1; i < MOST; i++) OK(commsvc_comm_free(&comms[i]));
}

static void is_refused_for(const char *limit) {
    commsvc_comm_t comm;
    FAILS(commsvc_comm_dup(world, &comm), COMMSVC_ERR_SYSTEM, limit);
    EXPECT(strstr(commsvc_last_error(), "rank 1 has no room"));
    works(world);
}

static void refusals_name_the_limit_and_spare_the_parent(void) {
    static int fds[1024];
    int count = 0;
    while (rank == 1 && (fds[count] = open("/dev/null", O_RDONLY)) >= 0) count++;
    is_refused_for("1024 descriptors (ulimit -n)");
    while (count > 0) close(fds[--count]);

    size_t pages;
    FILE *usage = fopen("/proc/self/statm", "r");
    EXPECT(fscanf(usage, "%zu", &pages) == 1 && fclose(usage) == 0);
    size_t most = rank == 1 ? ((8192UL - 370) << 20) - pages * (size_t)getpagesize() : 1;
    void *filler = mmap(NULL, most, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    is_refused_for("8192 MiB (ulimit -v)");
    EXPECT(munmap(filler, most) == 0);

    commsvc_comm_t comm = copy_of_world();
    works(comm);
    OK(commsvc_comm_free(&comm));
}

static void buffers(void) {
    enum { BUFFERS = 2000 };
    static void *all[BUFFERS];
    for (int i = 0; i < BUFFERS; i++) {
        OK(commsvc_alloc(16 << 10, COMMSVC_MEMORY_HOST, &all[i]));
        OK(commsvc_register(all[i], 16 << 10, world));
    }
    EXPECT(sidecar().host_allocations > BUFFERS / 2);
    for (int i = 0; i < BUFFERS; i += 5) sums(world, (uint32_t *)all[i], 4 << 10, (uint32_t)i);
    for (int i = 0; i < BUFFERS; i++) OK(commsvc_deregister(all[i], world) || commsvc_free(all[i]));
    EVENTUALLY(sidecar().host_allocations == 0);
}

static void waitany_drains_each_request_once(void) {
    enum { REQUESTS = 3000 };
    static commsvc_request_t requests[REQUESTS];
    static int received[REQUESTS];
    int index;
    for (int i = 0; i < REQUESTS; i++) OK(commsvc_irecv(&received[i], 1, COMMSVC_INT32, previous, i, world, COMMSVC_BLOCKING, &requests[i]));
    for (int i = REQUESTS - 1; i >= 0; i--) OK(commsvc_send(&i, 1, COMMSVC_INT32, next, i, world, COMMSVC_BLOCKING));
    for (int i = 0; i < REQUESTS; i++) {
        commsvc_status_t status;
        OK(commsvc_waitany(REQUESTS, requests, &index, &status));
        EXPECT(status.tag == index && received[index] == index && requests[index] == COMMSVC_REQUEST_NULL);
        received[index] = -1;
    }
    OK(commsvc_waitany(REQUESTS, requests, &index, NULL));
    EXPECT(index == COMMSVC_UNDEFINED);
}

/* Each length needs another tier of staging memory. */
static void every_length(void) {
    uint32_t *words = (uint32_t *)malloc(8 << 20);
    commsvc_stream_t stream;
    OK(commsvc_stream_create(&stream));
    for (size_t count = 1; count <= 2 << 20; count *= 8) {
        sums(world, words, count, 3);
        OK(commsvc_bcast(words, count, COMMSVC_UINT32, 0, world, stream));
        OK(commsvc_stream_synchronize(stream));
        EXPECT(words[count - 1] == total(3, size, count - 1));
    }
    OK(commsvc_stream_destroy(&stream));
    free(words);
}

int main(int argc, char *argv[]) {
    join_world();
    RUN(refusals_name_the_limit_and_spare_the_parent);
    RUN(buffers);
    RUN(waitany_drains_each_request_once);
    RUN(every_length);
    RUN(communicators);
    return passed(rank);
}
