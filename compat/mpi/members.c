/* The layer's life from MPI_Init to MPI_Finalize, and the commsvc communicator of each MPI one. */
#define _GNU_SOURCE
#include <inttypes.h>
#include <link.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "layer.h"

static bool active;
static int member_key;
static _Atomic uint64_t calls_on_commsvc, calls_on_mpi;

static pthread_mutex_t members_lock = PTHREAD_MUTEX_INITIALIZER;
static Member *members;

void count_call(bool on_commsvc) {
    atomic_fetch_add_explicit(on_commsvc ? &calls_on_commsvc : &calls_on_mpi, 1, memory_order_relaxed);
}

/* Exported, for dlsym. Either may be NULL. */
void commsvc_mpi_counts(uint64_t *on_commsvc, uint64_t *on_mpi) {
    if (on_commsvc) *on_commsvc = calls_on_commsvc;
    if (on_mpi) *on_mpi = calls_on_mpi;
}

static int join(MPI_Comm mpi, Member **joined) {
    const char *failure = load_library();
    if (failure) {
        /* The other ranks may be waiting for this one inside the MPI, so it cannot just return. */
        fprintf(stderr, "commsvc: %s\n", failure);
        PMPI_Abort(MPI_COMM_WORLD, 1);
        _Exit(1); /* MPICH's can return before the launcher has ended the job */
    }
    Member *member = calloc(1, sizeof *member);
    if (!member) return out_of_memory();
    Hook before = drive_mpi(&mpi);
    int code = commsvc_comm_from_mpi(mpi, NULL, &member->comm);
    restore(before);
    if (code) {
        free(member);
        if (code != COMMSVC_ERR_UNSUPPORTED) return code;
        member = NULL;
    } else {
        PMPI_Comm_rank(mpi, &member->rank);
        PMPI_Comm_size(mpi, &member->size);
        pthread_mutex_lock(&members_lock);
        member->next = members;
        members = member;
        pthread_mutex_unlock(&members_lock);
    }
    PMPI_Comm_set_attr(mpi, member_key, *joined = member);
    return COMMSVC_SUCCESS;
}

int find_member(MPI_Comm mpi, Member **member) {
    int known = 0;
    *member = NULL;
    if (!active || mpi == MPI_COMM_NULL || PMPI_Comm_get_attr(mpi, member_key, member, &known) || known) return COMMSVC_SUCCESS;
    return join(mpi, member);
}

/* The MPI calls this when it frees a communicator, perhaps after on_finalize has freed the member. */
static int on_free(MPI_Comm mpi, int key, void *value, void *unused) {
    (void)mpi, (void)key, (void)unused;
    pthread_mutex_lock(&members_lock);
    Member **link = &members;
    while (*link && *link != value) link = &(*link)->next;
    Member *member = *link;
    if (member) *link = member->next;
    pthread_mutex_unlock(&members_lock);
    /* Nothing is in flight, and every error has been returned. */
    if (member) library.comm_free(&member->comm);
    free(member);
    return MPI_SUCCESS;
}

/* MPI_Finalize deletes the attributes of MPI_COMM_SELF, the oldest last. So this runs after the
 * program's own callbacks, which may still make collective calls. */
static int on_finalize(MPI_Comm self, int key, void *value, void *unused) {
    (void)value;
    active = false;
    while (members) on_free(self, key, members, unused);
    const char *report = getenv("COMMSVC_MPI_REPORT");
    if (report && *report && strcmp(report, "0") != 0) {
        int rank;
        PMPI_Comm_rank(MPI_COMM_WORLD, &rank);
        fprintf(stderr, "commsvc: rank %d: %" PRIu64 " collectives ran on commsvc, %" PRIu64 " on the MPI\n", rank,
                (uint64_t)calls_on_commsvc, (uint64_t)calls_on_mpi);
    }
    return MPI_SUCCESS;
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

/* The MPIs' handles differ, so with two of them the first call would crash. */
static void check_one_mpi(void) { dl_iterate_phdr(refuse_second_mpi, &(const char *){NULL}); }

static int activate(int result) {
    int final_key;
    if (!result) result = PMPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, on_free, &member_key, NULL);
    if (!result) result = PMPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, on_finalize, &final_key, NULL);
    if (!result) result = PMPI_Comm_set_attr(MPI_COMM_SELF, final_key, NULL);
    if (!result) active = true;
    return result;
}

int MPI_Init(int *argc, char ***argv) {
    check_one_mpi();
    return activate(PMPI_Init(argc, argv));
}

int MPI_Init_thread(int *argc, char ***argv, int required, int *provided) {
    check_one_mpi();
    return activate(PMPI_Init_thread(argc, argv, required, provided));
}
