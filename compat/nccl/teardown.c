/* The calls that stop and end communicators. As in NCCL, only these let a failed operation's stream go on. */
#include <errno.h>
#include <time.h>

#include "layer.h"

/* An abort in commsvc fails every rank, and drops the messages that they have yet to receive. NCCL's
 * is local, and programs use it for an ordinary end. So a rank with nothing in flight only leaves.
 * Returns whether an operation may have been stopped. */
static bool stop_operations(comm *c) {
    commsvc_stats_t stats = {.size = sizeof stats};
    if (lib.commsvc_comm_stats(c->service, &stats) == COMMSVC_SUCCESS && stats.retired == stats.issued && !c->captured) return false;
    lib.commsvc_comm_abort(c->service);
    windows_abort(c);
    return true;
}

/* This lets its streams go. */
static nc_result leave(comm *c) {
    verdict outcome = {0};
    keep(&outcome, SERVICE(comm_free, &(commsvc_comm_t){c->service}));
    windows_close(c);
    return repeat(&outcome);
}

void comm_revoke(comm *c) {
    pthread_mutex_lock(&state_lock);
    c->revoked = true;
    pthread_mutex_unlock(&state_lock);
    lib.commsvc_comm_abort(c->service);
    windows_abort(c);
    lib.commsvc_comm_set_on_failure(c->service, COMMSVC_FAILURE_RELEASE);
}

nc_result ncclCommRevoke(nc_comm handle, int flags) {
    comm *c;
    if (!handle) return NC_OK;
    if (flags) return fail(NC_BAD_ARGUMENT, "%#x is not NCCL_REVOKE_DEFAULT", (unsigned)flags);
    TRY(comm_acquire(handle, SETTLED, &c));
    comm_revoke(c);
    lib.commsvc_comm_synchronize(c->service);
    comm_release(c);
    return NC_OK;
}

static nc_result run_finalize(job *j) { return SERVICE(comm_synchronize, j->on->service); }

nc_result ncclCommFinalize(nc_comm handle) {
    comm *c;
    if (!handle) return NC_OK;
    TRY(group_note(comm_acquire(handle, OPEN, &c)));
    pthread_mutex_lock(&state_lock);
    c->finalized = true;
    pthread_mutex_unlock(&state_lock);
    nc_result result = job_submit(&(job){.run = run_finalize, .on = c});
    comm_release(c);
    return group_note(result);
}

/* The handle outlives the wait, so that a watchdog can still poll it and abort it. */
static nc_result run_destroy(job *j) {
    comm *c = j->on;
    pthread_mutex_lock(&state_lock);
    while (c->forming) pthread_cond_wait(&state_changed, &state_lock);
    pthread_mutex_unlock(&state_lock);
    nc_result result = c->service ? leave(c) : NC_OK;
    return comm_unlist(c) ? result : NC_OK;
}

nc_result ncclCommDestroy(nc_comm handle) {
    comm *c;
    if (!handle) return NC_OK;
    TRY(group_note(comm_acquire(handle, EXISTS, &c)));
    nc_result result = job_submit(&(job){.run = run_destroy, .on = c, .waits = true});
    comm_release(c);
    return group_note(result);
}

/* Makes the job that forms the communicator, or the one that it is running, fail soon. Call it with
 * the lock, which it drops meanwhile. */
static void interrupt_job(comm *c) {
    commsvc_comm_t own = c->forming ? NULL : c->service, other = c->forming_on;
    uint64_t joining = c->joining;
    pthread_mutex_unlock(&state_lock);

    lib.commsvc_join_abort(name_of(joining).text);
    if (own) lib.commsvc_comm_abort(own);
    if (other) lib.commsvc_comm_abort(other);
    windows_abort(c);
    nanosleep(&(struct timespec){.tv_nsec = 1000000}, NULL);
    pthread_mutex_lock(&state_lock);
}

/* A watchdog such as PyTorch's aborts, and then ends the process. If the streams went on at once, the other
 * threads would meanwhile take garbage for a result, step an optimizer and write a checkpoint. */
enum { WATCHDOG_DELAY_SECONDS = 2 };
static atomic_uint delayed_releases;

static void *release_after_delay(void *argument) {
    comm *c = argument;
    struct timespec left = {.tv_sec = WATCHDOG_DELAY_SECONDS};
    while (nanosleep(&left, &left) && errno == EINTR) continue;
    leave(c);
    pthread_mutex_lock(&state_lock);
    delayed_releases--;
    pthread_cond_broadcast(&state_changed);
    pthread_mutex_unlock(&state_lock);
    comm_release(c);
    return NULL;
}

static void release_later(comm *c) {
    pthread_t thread;
    comm_retain(c);
    delayed_releases++;
    if (spawn(&thread, release_after_delay, c) == 0) pthread_detach(thread);
    else release_after_delay(c);
}

/* An operation behind a stream that is still held would fail too. */
void await_delayed_releases(void) {
    if (delayed_releases == 0) return;
    pthread_mutex_lock(&state_lock);
    while (delayed_releases > 0) pthread_cond_wait(&state_changed, &state_lock);
    pthread_mutex_unlock(&state_lock);
}

nc_result ncclCommAbort(nc_comm handle) {
    comm *c;
    if (!handle) return NC_OK;
    TRY(comm_acquire(handle, EXISTS, &c));
    if (comm_unlist(c)) {
        pthread_mutex_lock(&state_lock);
        c->aborted = true;
        /* Again and again, since a join that is just about to begin cannot be aborted yet. A job
         * that is still in an open group will find `aborted`. */
        while (c->forming ? c->started : c->jobs != c->served) interrupt_job(c);
        commsvc_comm_t service = c->service;
        pthread_mutex_unlock(&state_lock);
        bool by_watchdog = this_thread.polled && !this_thread.issued;
        if (service && stop_operations(c) && by_watchdog) release_later(c);
        else if (service) leave(c);
    }
    comm_release(c);
    return NC_OK;
}
