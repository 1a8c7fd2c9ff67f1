/* What the layer does when the MPI starts and ends. */
#include "collectives.h"

#include <dlfcn.h>
#include <inttypes.h>
#include <link.h>
#include <unistd.h>

#include "../../internal/settings/text.h"

struct Layer layer = {.bypassed_length = UINTPTR_MAX};
atomic_flag layer_lock = ATOMIC_FLAG_INIT;
THREAD_LOCAL unsigned lock_depth;
pthread_mutex_t handles_mutex = PTHREAD_MUTEX_INITIALIZER;
_Atomic uint64_t statistics[STATISTICS];
static bool reports;

void *next_symbol(const char *name) {
    void *function = dlsym(RTLD_NEXT, name);
    if (function) return function;
    fprintf(stderr, "commsvc: the MPI has no %s: libcommsvc_mpi.so was built for another version of it\n", name);
    _Exit(1);
}

/* Exported, for dlsym. Either may be NULL. */
void commsvc_mpi_counts(uint64_t *on_commsvc, uint64_t *on_mpi) {
    if (on_commsvc) *on_commsvc = statistics[COLLECTIVES_ON_COMMSVC];
    if (on_mpi) *on_mpi = statistics[COLLECTIVES_ON_MPI];
}

int MPIX_Query_cuda_support(void) { return 1; }

#ifdef MPIX_GPU_SUPPORT_CUDA
int MPIX_GPU_query_support(int kind, int *is_supported) {
    if (kind != MPIX_GPU_SUPPORT_CUDA || !is_supported) return PMPIX_GPU_query_support(kind, is_supported);
    return *is_supported = 1, MPI_SUCCESS;
}
#endif

static int world_rank(void) {
    int rank = 0;
    PMPI_Comm_rank(MPI_COMM_WORLD, &rank);
    return rank;
}

/* MPI_Finalize deletes the attributes of MPI_COMM_SELF, the oldest last. So this runs after the
 * program's own callbacks, which may still make any call. */
static int on_finalize(MPI_Comm self, int key, void *value, void *unused) {
    (void)key, (void)value, (void)unused;
    /* Not every MPI looks at what such a callback returns. */
    int result = stop_members();
    if (result) PMPI_Comm_call_errhandler(self, result);
    result = raise_on_comm("MPI_Finalize", self, stop_placeholders()) ?: result;
    if (reports)
        fprintf(stderr, "commsvc: rank %d: %" PRIu64 " collectives ran on commsvc, %" PRIu64 " on the MPI; "
                        "%" PRIu64 " device sends were direct, %" PRIu64 " staged\n",
                world_rank(), (uint64_t)statistics[COLLECTIVES_ON_COMMSVC], (uint64_t)statistics[COLLECTIVES_ON_MPI],
                (uint64_t)statistics[SENDS_DIRECT], (uint64_t)statistics[SENDS_STAGED]);
    return result;
}

static int refuse_second_mpi(struct dl_phdr_info *object, size_t size, void *seen) {
    (void)size;
    const char **first = seen, *slash = strrchr(object->dlpi_name, '/');
    if (!slash || (strncmp(slash, "/libmpi.so", 10) != 0 && strncmp(slash, "/libmpich.so", 12) != 0 && strncmp(slash, "/libmpi_abi.so", 14) != 0)) return 0;
    if (*first) {
        fprintf(stderr, "commsvc: libcommsvc_mpi.so was built for another MPI than the program's (%s and %s are both loaded): "
                        "set MPICC to the program's mpicc, for commsvc run --mpi or make mpi\n", *first, object->dlpi_name);
        exit(1);
    }
    *first = object->dlpi_name;
    return 0;
}

static void read_switch(const char *name, bool *on) {
    if (setting_switch(name, on)) return;
    fprintf(stderr, "commsvc: %s is \"%s\": set it to on or off\n", name, getenv(name));
    exit(1);
}

static void prepare(void) {
    /* The MPIs' handles differ, so with two of them the first call would crash. */
    dl_iterate_phdr(refuse_second_mpi, &(const char *){NULL});
    read_switch("COMMSVC_MPI_REPORT", &reports);
    read_switch("COMMSVC_MPI_ALL_COLLECTIVES", &layer.all_collectives);
}

static int bypass_code_around(struct dl_phdr_info *object, size_t size, void *function) {
    (void)size;
    for (const ElfW(Phdr) *segment = object->dlpi_phdr; segment < object->dlpi_phdr + object->dlpi_phnum; segment++) {
        uintptr_t start = object->dlpi_addr + segment->p_vaddr;
        if (segment->p_type == PT_LOAD && (uintptr_t)function - start < segment->p_memsz)
            return layer.bypassed_start = start, layer.bypassed_length = segment->p_memsz, 1;
    }
    return 0;
}

/* From now on the layer takes every call but the MPI's own, which may hold the MPI's locks. */
static void turn_on(bool threaded) {
    layer.threaded |= threaded;
    if (layer.bypassed_length == UINTPTR_MAX) list_predefined_types();
    load_driver();
    dl_iterate_phdr(bypass_code_around, NEXT(Init));
}

/* A rank without the layer would take the collectives by which the others join for those of the program. No
 * blocking collective matches a non-blocking one, so such a rank keeps the others here instead. */
static int await_layer_on_every_rank(void) {
    /* Counted in pauses, so that a suspension does not count. */
    enum { QUICK_TESTS = 1000, PAUSE_MICROSECONDS = 1000, PAUSES_TO_WARNING = 5000 };
    MPI_Request request;
    int done = 0, result = PMPI_Ibarrier(MPI_COMM_WORLD, &request);
    for (int64_t pauses = -QUICK_TESTS; !result && !(result = NEXT(Test)(&request, &done, MPI_STATUS_IGNORE)) && !done; pauses++) {
        if (pauses >= 0) usleep(PAUSE_MICROSECONDS);
        if (pauses == PAUSES_TO_WARNING)
            fprintf(stderr, "commsvc warning: rank %d waits in MPI_Init for a rank that seems to lack libcommsvc_mpi.so: "
                            "start every rank with it, as in `mpirun -n 4 commsvc run --mpi ./app`\n", world_rank());
    }
    return result;
}

static int activate(const char *name, int result) {
    int final_key, level;
    if (result || (result = PMPI_Query_thread(&level))) return result;
    turn_on(level == MPI_THREAD_MULTIPLE);
    /* A launcher may have given the setting to only some ranks, and their processors may differ. */
    int facts[] = {layer.all_collectives, finds_saturating_sums()};
    result = await_layer_on_every_rank() ?: NEXT(Allreduce)(MPI_IN_PLACE, facts, LENGTH(facts), MPI_INT, MPI_LOR, MPI_COMM_WORLD);
    layer.all_collectives = facts[0], layer.sums_saturate = facts[1];
    result = result ?: start_members() ?: start_placeholders() ?: PMPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, on_finalize, &final_key, NULL)
          ?: PMPI_Comm_set_attr(MPI_COMM_SELF, final_key, NULL);
    return raise_on_comm(name, MPI_COMM_WORLD, result);
}

ENTRY(Init, int *argc, char ***argv) {
    prepare();
    return activate(__func__, NEXT(Init)(argc, argv));
}

ENTRY(Init_thread, int *argc, char ***argv, int required, int *provided) {
    prepare();
    return activate(__func__, NEXT(Init_thread)(argc, argv, required, provided));
}

#ifdef HAS_MPI_4_CALLS
/* A session has no call in which all ranks could join, so without MPI_Init all device data goes through the host. */
ENTRY(Session_init, MPI_Info info, MPI_Errhandler handler, MPI_Session *session) {
    if (layer.bypassed_length == UINTPTR_MAX) prepare();
    int result = NEXT(Session_init)(info, handler, session);
    if (!result) turn_on(true);
    return result;
}
#endif
