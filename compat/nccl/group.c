/* Groups, and the jobs that make and end communicators. */
#include <signal.h>
#include <stdlib.h>
#include <string.h>

#include "layer.h"

static _Thread_local struct {
    int depth;
    bool joined; /* commsvc's group is open, and holds the operations */
    job *first, *last;
    verdict spoiled;
} group;

nc_result group_join(void) {
    if (group.depth == 0 || group.joined) return NC_OK;
    TRY(from_service(lib.commsvc_group_start()));
    group.joined = true;
    return NC_OK;
}

nc_result group_note(nc_result result) {
    if (group.depth > 0) keep(&group.spoiled, result);
    return result;
}

static void end_forming(comm *c, const verdict *outcome) {
    c->forming = false;
    c->splitting = NULL;
    c->failure = *outcome;
    pthread_cond_broadcast(&state_changed);
}

/* Fails the communicator, if any, of a job that will not run. */
static void drop(comm *made, const verdict *why) {
    pthread_mutex_lock(&state_lock);
    if (made) end_forming(made, why);
    pthread_mutex_unlock(&state_lock);
}

/* Publishes the outcome. The parent and its child become ready at once, since programs poll either. */
static void conclude(job *j) {
    pthread_mutex_lock(&state_lock);
    if (j->made) end_forming(j->made, &j->outcome);
    if (!j->waits && j->on->failure.result == NC_OK) j->on->failure = j->outcome;
    j->on->served++;
    pthread_cond_broadcast(&state_changed);
    pthread_mutex_unlock(&state_lock);
}

static void dispose(job *j) {
    if (j->made) comm_release(j->made);
    comm_release(j->on);
    free(j);
}

static void *perform(void *argument) {
    job *j = argument;
    pthread_mutex_lock(&state_lock);
    while (j->on->served != j->turn) pthread_cond_wait(&state_changed, &state_lock);
    if (j->made && j->made->aborted) keep(&j->outcome, fail(NC_BAD_USAGE, "the communicator was aborted before it had formed"));
    else if (j->made) j->made->started = true;
    pthread_mutex_unlock(&state_lock);
    if (j->outcome.result == NC_OK) keep(&j->outcome, j->run(j));
    conclude(j);
    if (!j->waits) dispose(j);
    return NULL;
}

/* The thread takes none of the application's signals, but those of its own faults. */
static int spawn(pthread_t *thread, job *j) {
    sigset_t most, usual;
    sigfillset(&most);
    sigdelset(&most, SIGSEGV);
    sigdelset(&most, SIGBUS);
    sigdelset(&most, SIGFPE);
    pthread_sigmask(SIG_SETMASK, &most, &usual);
    int error = pthread_create(thread, NULL, perform, j);
    pthread_sigmask(SIG_SETMASK, &usual, NULL);
    return error;
}

/* Starts every job, since they may wait for each other, and then waits for those that block. */
static nc_result run(job *jobs) {
    job *awaited = NULL, **end = &awaited;
    bool alone = jobs && !jobs->next, pending = false;
    for (job *j = jobs, *next; j; j = next) {
        bool blocking = j->waits;
        next = j->next;
        j->next = NULL;
        pthread_mutex_lock(&state_lock);
        j->turn = j->on->jobs++;
        pthread_mutex_unlock(&state_lock);
        if (blocking) *end = j, end = &j->next;
        pending |= !blocking;

        pthread_t thread;
        int error = 0;
        if ((alone && blocking) || (error = spawn(&thread, j))) {
            if (error) keep(&j->outcome, fail(NC_SYSTEM_ERROR, "cannot start a thread: %s", strerror(error)));
            perform(j);
        } else if (blocking) {
            j->thread = thread;
            j->threaded = true;
        } else {
            pthread_detach(thread);
        }
    }

    verdict first = {0};
    for (job *j = awaited, *next; j; j = next) {
        next = j->next;
        if (j->threaded) pthread_join(j->thread, NULL);
        if (first.result == NC_OK) first = j->outcome;
        dispose(j);
    }
    TRY(repeat(&first));
    return pending ? NC_IN_PROGRESS : NC_OK;
}

nc_result job_submit(const job *model) {
    job *j = malloc(sizeof *j);
    if (!j) {
        verdict why = {0};
        keep(&why, fail(NC_SYSTEM_ERROR, "there is no memory for the call"));
        drop(model->made, &why);
        return why.result;
    }
    *j = *model;
    j->waits |= j->on->blocking;
    comm_retain(j->on);
    if (j->made) comm_retain(j->made);
    if (group.depth == 0) return run(j);
    *(group.first ? &group.last->next : &group.first) = j;
    group.last = j;
    return NC_OK;
}

nc_result ncclGroupStart(void) {
    group.depth++;
    return NC_OK;
}

nc_result ncclGroupEnd(void) {
    if (group.depth == 0) return fail(NC_BAD_USAGE, "ncclGroupEnd has no ncclGroupStart on this thread");
    if (--group.depth > 0) return NC_OK;

    if (group.joined && group.spoiled.result != NC_OK) lib.commsvc_group_discard();
    else if (group.joined) keep(&group.spoiled, from_service(lib.commsvc_group_end()));
    job *jobs = group.first;
    group.first = NULL;
    group.joined = false;
    if (group.spoiled.result == NC_OK) return run(jobs);

    for (job *j = jobs, *next; j; j = next) {
        next = j->next;
        drop(j->made, &group.spoiled);
        dispose(j);
    }
    nc_result result = repeat(&group.spoiled);
    group.spoiled.result = NC_OK;
    return result;
}

/* As in NCCL, it ends the group and runs nothing. */
nc_result ncclGroupSimulateEnd(void *estimate) {
    (void)estimate;
    group_note(fail(NC_BAD_USAGE, "commsvc does not offer ncclGroupSimulateEnd: it has no model of an operation's time"));
    if (group.depth > 0) ncclGroupEnd();
    return NC_BAD_USAGE;
}
