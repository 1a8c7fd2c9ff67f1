/* The adapter for commsvc.
 *
 *   program FOLDER SEED STEPS MEMORY ENDPOINTS
 *
 * MEMORY is "host", on a host stream; or on a CUDA stream "device", "managed", or "mixed", which
 * takes the three in turn. Each process runs ENDPOINTS ranks with a thread each, or with 0 is one. */
#include <pthread.h>

#include "../driver.h"
#include "adapter.h"

enum memory { HOST, DEVICE, MANAGED, MIXED };
static enum memory memory;
static char **program_args;

static _Thread_local char *arenas[MIXED];
static _Thread_local commsvc_stream_t stream;
static _Thread_local unsigned uploads;

char *upload(char *part, size_t bytes) {
    char *address = arenas[memory == MIXED ? uploads++ % MIXED : memory] + (part - arenas[HOST]);
    if (address != part) CU(cuMemcpyAsync, address, part, bytes, stream);
    return address;
}

void download(char *part, const char *address, size_t bytes) {
    if (address != part) CU(cuMemcpyAsync, part, address, bytes, stream);
}

/* The memory lasts until the process exits, since freeing it would wait for other ranks' streams. */
static void *run_rank(void *world) {
    enum { PAGE = 4096, ATTACH_GLOBAL = 1 };
    EXPECT((arenas[HOST] = aligned_alloc(PAGE, ARENA_BYTES)) != NULL);
    if (memory == HOST) {
        OK(commsvc_stream_create(&stream));
    } else {
        use_device(0);
        stream = new_cuda_stream();
        /* Pinned, so that only the stream orders the copies and the operations. */
        CU(cuMemHostRegister_v2, arenas[HOST], ARENA_BYTES, 0, 0);
        if (memory != MANAGED) CU(cuMemAlloc_v2, &arenas[DEVICE], ARENA_BYTES, 0, 0);
        if (memory != DEVICE) CU(cuMemAllocManaged, &arenas[MANAGED], ARENA_BYTES, ATTACH_GLOBAL, 0);
    }
    run_program(program_args, world, stream, arenas[HOST]);
    if (memory == HOST) OK(commsvc_stream_destroy(&stream));
    return NULL;
}

static void run_endpoints(commsvc_comm_t world, int count) {
    commsvc_comm_t endpoints[MAX_RANKS];
    pthread_t threads[MAX_RANKS];
    EXPECT(count <= MAX_RANKS);
    OK(commsvc_comm_create_endpoints(world, count, endpoints));
    for (int i = 0; i < count; i++) EXPECT(pthread_create(&threads[i], NULL, run_rank, endpoints[i]) == 0);
    for (int i = 0; i < count; i++) {
        EXPECT(pthread_join(threads[i], NULL) == 0);
        OK(commsvc_comm_free(&endpoints[i]));
    }
}

int main(int argc, char *argv[]) {
    static const char *const names[] = {"host", "device", "managed", "mixed"};
    EXPECT(argc == 6);
    program_args = argv + 1;
    while (strcmp(argv[4], names[memory]) != 0) EXPECT(memory++ < MIXED);
    commsvc_comm_t world;
    OK(commsvc_init(&world));
    if (atoi(argv[5]) > 0) run_endpoints(world, atoi(argv[5]));
    else run_rank(world);
    OK(commsvc_finalize());
    return 0;
}
