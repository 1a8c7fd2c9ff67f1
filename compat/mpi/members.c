/* The commsvc communicator of each MPI one, from its first collective until it is freed. */
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "layer.h"

static bool active;
static int member_key;

static pthread_mutex_t members_lock = PTHREAD_MUTEX_INITIALIZER;
static Member *members;

/* Frees a member, unless stop_members has. Returns MPI's code for a failure that no call has returned. */
static int leave(Member *member) {
    pthread_mutex_lock(&members_lock);
    Member **link = &members;
    while (*link && *link != member) link = &(*link)->next;
    if ((member = *link)) *link = member->next;
    pthread_mutex_unlock(&members_lock);
    bool failed = member && member->comm && library.comm_free(&member->comm);
    if (failed) fprintf(stderr, "commsvc: MPI_Comm_free: %s\n", library.last_error());
    free(member);
    return failed ? MPI_ERR_OTHER : MPI_SUCCESS;
}

/* ---- Copies for communicators that are left to the MPI ---- */

static pthread_mutex_t copier_lock = PTHREAD_MUTEX_INITIALIZER;
static Member copier = {.size = 1};

int lock_copier(const Member **member) {
    pthread_mutex_lock(&copier_lock);
    *member = &copier;
    return copier.comm ? COMMSVC_SUCCESS : library.comm_join("the MPI layer's copies", 0, 1, NULL, &copier.comm);
}

void unlock_copier(void) { pthread_mutex_unlock(&copier_lock); }

/* A process that has reached a limit could not join any more. If this fails, so does the copy that needs it. */
static void reserve_copier(void) {
    lock_copier(&(const Member *){NULL});
    unlock_copier();
}

/* ---- Joining ---- */

/* Decides, alike on every rank, whether a join that has failed leaves the communicator to the MPI. That is for a
 * limit or a lack of resources on any rank, but not for a wrong setting. */
static bool falls_back(MPI_Comm mpi, int code) {
    static atomic_flag warned = ATOMIC_FLAG_INIT;
    enum { REFUSED = 1, WRONG = 2 };
    int own = code == COMMSVC_ERR_UNSUPPORTED || code == COMMSVC_ERR_SYSTEM ? REFUSED : code == COMMSVC_ERR_ARG ? WRONG : 0, all, rank, size;
    if (PMPI_Allreduce(&own, &all, 1, MPI_INT, MPI_BOR, mpi) || all != REFUSED) return false;
    PMPI_Comm_rank(mpi, &rank);
    PMPI_Comm_size(mpi, &size);
    bool knows_why = size > COMMSVC_MPI_MOST_RANKS_ ? rank == 0 : own && !strstr(library.last_error(), COMMSVC_MPI_ELSEWHERE_);
    if (knows_why && !atomic_flag_test_and_set(&warned))
        fprintf(stderr, "commsvc warning: the MPI runs the collectives of a communicator, because commsvc cannot: %s\n", library.last_error());
    return true;
}

/* MPICH puts off the delete callbacks of a communicator until its requests are done. If one of them then makes a
 * collective call, the new member's attribute is never deleted. That shows when the MPI uses the handle again. */
static Member *earlier_member_of(MPI_Comm mpi) {
    pthread_mutex_lock(&members_lock);
    Member *member = members;
    while (member && member->mpi != mpi) member = member->next;
    pthread_mutex_unlock(&members_lock);
    return member;
}

static int join(MPI_Comm mpi, Member **joined) {
    int inter;
    if (PMPI_Comm_test_inter(mpi, &inter) || inter) return COMMSVC_SUCCESS;
    const char *failure = load_library();
    Member *member = calloc(1, sizeof *member);
    if (failure || !member) {
        /* The other ranks may be waiting for this one inside the MPI, so it cannot just return. */
        fprintf(stderr, "commsvc: %s\n", failure ? failure : "there is no memory for a communicator");
        PMPI_Abort(MPI_COMM_WORLD, 1);
        _Exit(1); /* MPICH's can return before the launcher has ended the job */
    }
    /* Its error is printed, but is not this communicator's. */
    leave(earlier_member_of(member->mpi = mpi));
    Hook before = drive_mpi();
    /* The ranks meet in the MPI first, so the join's timeout can only run out on a fault. After that the layer has
     * none by default, like an MPI. */
    int code = commsvc_comm_from_mpi(mpi, NULL, &member->comm);
    if (!code) reserve_copier();
    restore(before);
    if (code && !falls_back(mpi, code)) return free(member), code;
    code = member->comm ? library.comm_set_timeout(member->comm, COMMSVC_NO_DEFAULT_TIMEOUT) : COMMSVC_SUCCESS;
    PMPI_Comm_rank(mpi, &member->rank);
    PMPI_Comm_size(mpi, &member->size);
    pthread_mutex_lock(&members_lock);
    member->next = members;
    members = *joined = member;
    pthread_mutex_unlock(&members_lock);
    return code;
}

/* A communicator that this thread is freeing. The delete callbacks of its attributes may make collective calls on it,
 * and an attribute that was set then would never be deleted. A callback may also free another communicator. */
static _Thread_local struct Freeing {
    MPI_Comm mpi;
    Member *member;
    struct Freeing *outer;
} *freeing;

int find_member(MPI_Comm mpi, Member **member) {
    int known = 0;
    *member = NULL;
    if (!active || mpi == MPI_COMM_NULL) return COMMSVC_SUCCESS;
    for (struct Freeing *f = freeing; f; f = f->outer) {
        if (f->mpi != mpi) continue;
        int code = f->member ? COMMSVC_SUCCESS : join(mpi, &f->member);
        return *member = f->member, code;
    }
    if (PMPI_Comm_get_attr(mpi, member_key, member, &known) || known) return COMMSVC_SUCCESS;
    int code = join(mpi, member);
    if (!code && PMPI_Comm_set_attr(mpi, member_key, *member))
        return library.set_last_error(COMMSVC_ERR_SYSTEM, "the MPI cannot set an attribute of the communicator");
    return code;
}

/* ---- Leaving ---- */

/* The MPI gives this callback's error to the communicator's handler. */
static int on_delete(MPI_Comm mpi, int key, void *member, void *unused) {
    (void)mpi, (void)key, (void)unused;
    return leave(member);
}

static int free_communicator(int (*mpi_free)(MPI_Comm *), MPI_Comm *mpi) {
    if (!active || !mpi || *mpi == MPI_COMM_NULL) return mpi_free(mpi);
    /* An MPI deletes attributes in any order, and perhaps later. With ours gone first, every rank's callbacks find the same. */
    int known = 0, result = PMPI_Comm_get_attr(*mpi, member_key, &(Member *){NULL}, &known);
    if (!result && known) result = PMPI_Comm_delete_attr(*mpi, member_key);
    if (result) return result;
    struct Freeing this = {*mpi, NULL, freeing};
    freeing = &this;
    result = mpi_free(mpi);
    freeing = this.outer;
    int left = this.member ? leave(this.member) : MPI_SUCCESS;
    if (left) PMPI_Comm_call_errhandler(MPI_COMM_SELF, left);
    return result ? result : left;
}

int MPI_Comm_free(MPI_Comm *mpi) { return free_communicator(PMPI_Comm_free, mpi); }

int MPI_Comm_disconnect(MPI_Comm *mpi) { return free_communicator(PMPI_Comm_disconnect, mpi); }

int start_members(void) {
    int result = PMPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, on_delete, &member_key, NULL);
    active = !result;
    return result;
}

int stop_members(void) {
    int result = MPI_SUCCESS;
    active = false;
    while (members)
        if (leave(members)) result = MPI_ERR_OTHER;
    /* Each of its copies has blocked, and returned its error. */
    if (copier.comm) library.comm_free(&copier.comm);
    return result;
}
