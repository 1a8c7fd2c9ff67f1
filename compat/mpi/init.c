/* What the layer does in MPI_Init and MPI_Finalize. */
#define _GNU_SOURCE
#include <inttypes.h>
#include <link.h>
#include <stdatomic.h>

#include "../../internal/settings/text.h"
#include "layer.h"

static _Atomic uint64_t calls_on_commsvc, calls_on_mpi;
static bool reports;

void count_call(bool on_commsvc) {
    atomic_fetch_add_explicit(on_commsvc ? &calls_on_commsvc : &calls_on_mpi, 1, memory_order_relaxed);
}

/* Exported, for dlsym. Either may be NULL. */
void commsvc_mpi_counts(uint64_t *on_commsvc, uint64_t *on_mpi) {
    if (on_commsvc) *on_commsvc = calls_on_commsvc;
    if (on_mpi) *on_mpi = calls_on_mpi;
}

static int world_rank(void) {
    int rank = 0;
    PMPI_Comm_rank(MPI_COMM_WORLD, &rank);
    return rank;
}

/* MPI_Finalize deletes the attributes of MPI_COMM_SELF, the oldest last. So this runs after the
 * program's own callbacks, which may still make collective calls. */
static int on_finalize(MPI_Comm self, int key, void *value, void *unused) {
    (void)key, (void)value, (void)unused;
    int result = stop_members();
    /* Not every MPI looks at what such a callback returns. */
    if (result) PMPI_Comm_call_errhandler(self, result);
    if (reports)
        fprintf(stderr, "commsvc: rank %d: %" PRIu64 " collectives ran on commsvc, %" PRIu64 " on the MPI\n", world_rank(),
                (uint64_t)calls_on_commsvc, (uint64_t)calls_on_mpi);
    return result;
}

static int refuse_second_mpi(struct dl_phdr_info *object, size_t size, void *seen) {
    (void)size;
    const char **first = seen, *slash = strrchr(object->dlpi_name, '/');
    if (!slash || (strncmp(slash, "/libmpi.so", 10) != 0 && strncmp(slash, "/libmpich.so", 12) != 0)) return 0;
    if (*first) {
        fprintf(stderr, "commsvc: libcommsvc_mpi.so was built for another MPI than the program's (%s and %s are both loaded): "
                        "run make mpi MPICC=/path/to/the/program's/mpicc\n", *first, object->dlpi_name);
        exit(1);
    }
    *first = object->dlpi_name;
    return 0;
}

static void prepare(void) {
    /* The MPIs' handles differ, so with two of them the first call would crash. */
    dl_iterate_phdr(refuse_second_mpi, &(const char *){NULL});
    if (!setting_switch("COMMSVC_MPI_REPORT", &reports)) {
        fprintf(stderr, "commsvc: COMMSVC_MPI_REPORT is \"%s\": set it to on or off\n", getenv("COMMSVC_MPI_REPORT"));
        exit(1);
    }
}

/* A rank without the layer would take the collectives by which the others join for those of the program. No
 * blocking collective matches a non-blocking one, so such a rank keeps the others here instead. */
static int await_layer_on_every_rank(void) {
    /* Counted in pauses, so that a suspension does not count. */
    enum { QUICK_TESTS = 1000, PAUSE_MICROSECONDS = 1000, PAUSES_TO_WARNING = 5000 };
    MPI_Request request;
    int done = 0, result = PMPI_Ibarrier(MPI_COMM_WORLD, &request);
    for (int64_t pauses = -QUICK_TESTS; !result && !(result = PMPI_Test(&request, &done, MPI_STATUS_IGNORE)) && !done; pauses++) {
        if (pauses >= 0) usleep(PAUSE_MICROSECONDS);
        if (pauses == PAUSES_TO_WARNING)
            fprintf(stderr, "commsvc warning: rank %d waits in MPI_Init for a rank that seems to lack libcommsvc_mpi.so: "
                            "start every rank with it, as in `mpirun -n 4 commsvc run --mpi ./app`\n", world_rank());
    }
    return result;
}

static int activate(int result) {
    int final_key;
    if (!result) result = await_layer_on_every_rank();
    if (!result) result = PMPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, on_finalize, &final_key, NULL);
    if (!result) result = PMPI_Comm_set_attr(MPI_COMM_SELF, final_key, NULL);
    return result ? result : start_members();
}

int MPI_Init(int *argc, char ***argv) {
    prepare();
    return activate(PMPI_Init(argc, argv));
}

int MPI_Init_thread(int *argc, char ***argv, int required, int *provided) {
    prepare();
    return activate(PMPI_Init_thread(argc, argv, required, provided));
}
