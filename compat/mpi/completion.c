/* The families of MPI_Wait, MPI_Test and MPI_Request_get_status, over any mix of requests with and without operations. */
#include "messages.h"

typedef enum { ONE, ALL, ANY, SOME } Family;
typedef enum { WAIT, TEST, GET_STATUS } Mode;

/* A call's arguments. `indices` is the one index of ANY, and `flag` is the count of SOME. */
typedef struct {
    Family family;
    Mode mode;
    int count;
    MPI_Request *requests;
    int *flag, *indices;
    MPI_Status *statuses;
} Completion;

__attribute__((always_inline)) static inline int call_mpi(const Completion *c, Mode mode) {
    const int n = c->count;
    MPI_Request *r = c->requests;
    MPI_Status *s = c->statuses;
    switch (c->family + 4 * mode) {
    case ONE + 4 * WAIT: return *c->flag = 1, NEXT(Wait)(r, s);
    case ALL + 4 * WAIT: return *c->flag = 1, NEXT(Waitall)(n, r, s);
    case ANY + 4 * WAIT: return *c->flag = 1, NEXT(Waitany)(n, r, c->indices, s);
    case SOME + 4 * WAIT: return NEXT(Waitsome)(n, r, c->flag, c->indices, s);
    case ONE + 4 * TEST: return NEXT(Test)(r, c->flag, s);
    case ALL + 4 * TEST: return NEXT(Testall)(n, r, c->flag, s);
    case ANY + 4 * TEST: return NEXT(Testany)(n, r, c->indices, c->flag, s);
    case SOME + 4 * TEST: return NEXT(Testsome)(n, r, c->flag, c->indices, s);
#ifdef HAS_MPI_4_1_CALLS
    case ALL + 4 * GET_STATUS: return NEXT(Request_get_status_all)(n, r, c->flag, s);
    case ANY + 4 * GET_STATUS: return NEXT(Request_get_status_any)(n, r, c->indices, c->flag, s);
    case SOME + 4 * GET_STATUS: return NEXT(Request_get_status_some)(n, r, c->flag, c->indices, s);
#endif
    default: return NEXT(Request_get_status)(*r, c->flag, s);
    }
}

static bool is_in_status(int result) {
    int class = MPI_SUCCESS;
    return result && !PMPI_Error_class(result, &class) && class == MPI_ERR_IN_STATUS;
}

/* Gives the number of statuses that the MPI has filled in. */
__attribute__((always_inline)) static inline int reported(const Completion *c, int result) {
    if (c->family == ALL) return (result ? is_in_status(result) : *c->flag) ? c->count : 0;
    if (c->family == SOME) return *c->flag == MPI_UNDEFINED ? 0 : *c->flag;
    return (result || *c->flag) && (c->family == ONE || *c->indices != MPI_UNDEFINED);
}

static int index_of(const Completion *c, int k) { return c->family == ANY || c->family == SOME ? c->indices[k] : k; }

/* Gives the MPI the requests that run in place of persistent ones. Any `progress` may add such a request. */
static void substitute_requests(const Completion *c, Operation *const ops[]) {
    for (int i = 0; i < c->count; i++)
        if (ops[i] && ops[i]->current != ops[i]->handle) c->requests[i] = ops[i]->current;
}

/* A placeholder can come long before its data, if the sender's copy is behind other work. So a call that need not wait for every request
 * must not let the MPI complete a long receive until that has finished. */
static inline bool must_hide_receives(const Completion *c) { return (c->mode != WAIT || c->family == ANY || c->family == SOME) && layer.maps_bounce_buffers; }

static bool is_hidden(const Operation *op) { return op && op->long_receive && !op->finished; }

static int test_without_hidden(const Completion *c, Operation *const ops[], Mode mode) {
    bool any = false;
    for (int i = 0; i < c->count; i++) any |= is_hidden(ops[i]) && !step(ops[i]);
    substitute_requests(c, ops);
    if (!any) return call_mpi(c, mode);
    if (c->family == ONE || c->family == ALL) return *c->flag = 0, MPI_SUCCESS;
    for (int i = 0; i < c->count; i++)
        if (is_hidden(ops[i])) c->requests[i] = MPI_REQUEST_NULL;
    const int result = call_mpi(c, mode);
    for (int i = 0; i < c->count; i++)
        if (is_hidden(ops[i])) c->requests[i] = ops[i]->current;
    if (*(c->family == ANY ? c->indices : c->flag) == MPI_UNDEFINED) *c->flag = 0;
    return result;
}

/* Makes the MPI's call, or tests in its place. An operation's request is completed only under the lock, if there are
 * threads, since another thread's `progress` could otherwise test a handle that is gone. */
static int complete_in_mpi(const Completion *c, Operation *const ops[], bool any, bool generalized) {
    const bool awaits_all_pending = c->count == 1 && layer.pending == 1 && ops[0] && ops[0]->next;
    if (c->mode == WAIT && !generalized && !(any && must_hide_receives(c)) && (!must_poll() || awaits_all_pending) && !(any && layer.threaded)) {
        substitute_requests(c, ops);
        unlock();
        int result = call_mpi(c, WAIT);
        lock();
        return result;
    }
    for (unsigned rounds = 0;; lock()) {
        for (int i = 0; generalized && i < c->count; i++)
            if (ops[i] && ops[i]->generalized) step(ops[i]);
        /* A test of other requests may come from commsvc's progress hook, which must not call commsvc. */
        if (c->mode != WAIT && any && must_poll()) progress();
        const Mode mode = c->mode == WAIT ? TEST : c->mode;
        int result = must_hide_receives(c) ? test_without_hidden(c, ops, mode) : (substitute_requests(c, ops), call_mpi(c, mode));
        if (result || *c->flag || c->mode != WAIT) return result;
        unlock();
        pause_polling(&rounds);
    }
}

/* Finishes the operations whose requests the MPI has reported, and returns the call's result. */
static int finish_reported(const Completion *c, Operation *ops[], int result) {
    const bool lists_errors = c->family == ALL || c->family == SOME, has_errors = lists_errors && result;
    const int length = reported(c, result);
    bool any = false;
    for (int k = 0; k < length; k++) {
        int i = index_of(c, k);
        Operation *op = ops[i];
        if (!op) continue;
        const bool gone = c->requests[i] == MPI_REQUEST_NULL, own = op->current == op->handle;
        /* MPICH's MPI_Testall gives the status of a request that it has not completed, if another has failed. */
        if (has_errors && (c->statuses[k].MPI_ERROR == MPI_ERR_PENDING || (c->mode != GET_STATUS && !gone && !(op->persistent && own)))) {
            ops[i] = NULL;
            if (!own) c->requests[i] = op->handle;
            continue;
        }
        if (!own) c->requests[i] = op->handle;
        note_completion(op, &c->statuses[k], gone && own), any = true;
    }
    if (!any) return result;
    /* All their transfers start before the call waits for any. */
    for (unsigned rounds = 0;; lock()) {
        bool finished = true;
        for (int k = 0; k < length; k++) finished &= !ops[index_of(c, k)] || step(ops[index_of(c, k)]);
        if (finished) break;
        unlock();
        pause_polling(&rounds);
    }
    for (int k = 0; k < length; k++) {
        Operation **op = &ops[index_of(c, k)];
        if (!*op) continue;
        give_status(&c->statuses[k], &(*op)->status);
        int error = c->mode == GET_STATUS ? MPI_SUCCESS : raise_error_of(*op);
        if (c->mode != GET_STATUS) retire(*op);
        *op = NULL;
        if (!error) continue;
        for (int other = 0; lists_errors && !result && other < length; other++) c->statuses[other].MPI_ERROR = MPI_SUCCESS;
        if (lists_errors) c->statuses[k].MPI_ERROR = error;
        result = result ?: lists_errors ? MPI_ERR_IN_STATUS : error;
    }
    return result;
}

/* Follows the MPI's call, if any of the requests has an operation. */
static int conclude(const Completion *c, Operation *ops[], int result) {
    result = finish_reported(c, ops, result);
    for (int i = 0; i < c->count; i++) {
        Operation *op = ops[i];
        if (!op) continue;
        const bool gone = c->requests[i] == MPI_REQUEST_NULL, own = op->current == op->handle;
        if (!own) c->requests[i] = op->handle;
        /* Open MPI frees every request that has failed, though it may report only one. */
        if (gone) note_completion(op, &op->status, own), retire(op);
    }
    return result;
}

static Operation *find_started(MPI_Request request) {
    Operation *op = find_operation(request);
    return op && op->started ? op : NULL;
}

static inline bool ignores_statuses(const Completion *c) {
    return c->statuses == (c->family == ONE || c->family == ANY ? MPI_STATUS_IGNORE : MPI_STATUSES_IGNORE);
}

enum { FEW = 128 };

static int complete(Completion c) {
    Operation *few_ops[FEW], **ops = c.count <= FEW ? few_ops : allocate(c.count * sizeof *ops);
    MPI_Status few_statuses[FEW], *own_statuses = NULL;
    bool any = false, generalized = false;
    int flag = 0;
    c.flag = c.flag ?: &flag;

    lock();
    for (int i = 0; i < c.count; i++)
        if ((ops[i] = find_started(c.requests[i]))) any = true, generalized |= ops[i]->generalized;
    if (any && ignores_statuses(&c)) c.statuses = c.count <= FEW ? few_statuses : (own_statuses = allocate(c.count * sizeof *own_statuses));
    if (any && c.family == ANY) *c.indices = MPI_UNDEFINED;
    int result = complete_in_mpi(&c, ops, any, generalized);
    if (any) result = conclude(&c, ops, result);
    unlock();
    update_freed_receives();

    if (ops != few_ops) free(ops);
    if (own_statuses) free(own_statuses);
    return result;
}

int test_one(MPI_Request *request, MPI_Status *status) { return complete((Completion){ONE, TEST, 1, request, NULL, NULL, status}); }

/* Follows the MPI's call, if that has failed or a noted receive may have got a placeholder. */
__attribute__((noinline)) static int conclude_claimed(const Completion *c, Note *const claimed[], int result) {
    Operation *ops[FEW];
    lock();
    for (int i = 0; i < c->count; i++) ops[i] = claimed[i] ? promote_note(claimed[i]) : NULL;
    result = conclude(c, ops, result);
    unlock();
    return result;
}

/* Does what `complete` would, but in fewer steps for a host-only program, whose requests have at most notes. To pass its
 * argument in memory would cost as much as all the rest. */
__attribute__((always_inline)) static inline int complete_noted(Completion c) {
    Note *claimed[FEW];
    MPI_Status own_statuses[FEW];
    bool any = false;
    int flag = 0;
    if (unlikely((layer.attended | layer.pending) || must_hide_receives(&c) || c.mode == GET_STATUS || c.count > FEW))
        return complete((Completion){c.family, c.mode, c.count, c.requests, c.flag, c.indices, c.statuses});
    for (int i = 0; i < c.count; i++) any |= (claimed[i] = claim_note(c.requests[i])) != NULL;
    c.flag = c.flag ?: &flag;
    if (!any) return call_mpi(&c, c.mode);
    if (ignores_statuses(&c)) c.statuses = own_statuses;
    if (c.family == ANY) *c.indices = MPI_UNDEFINED;
    if (c.family == SOME) *c.flag = MPI_UNDEFINED;
    int result = call_mpi(&c, c.mode);
    bool plain = !result;
    const int length = reported(&c, result);
    if (unlikely(may_have_got_placeholder()))
        for (int k = 0; k < length && plain; k++) plain = !claimed[index_of(&c, k)] || !may_be_placeholder(&c.statuses[k]);
    if (likely(plain)) {
        for (int k = 0; k < length; k++)
            if (claimed[index_of(&c, k)]) free_note(claimed[index_of(&c, k)]), claimed[index_of(&c, k)] = NULL;
        for (int i = 0; i < c.count && length < c.count; i++)
            if (claimed[i]) set_key(claimed[i], key_of(c.requests[i]));
        return MPI_SUCCESS;
    }
    return conclude_claimed(&(Completion){c.family, c.mode, c.count, c.requests, c.flag, c.indices, c.statuses}, claimed, result);
}

int wait_for_one(int result, MPI_Request *request, MPI_Status *status) {
    return result ?: complete_noted((Completion){ONE, WAIT, 1, request, NULL, NULL, status});
}

/* `usable` says that no pointer is NULL, which the MPI must be left to report. The first function keeps its large frame out of the second. */
#define COMPLETION(name, parameters, arguments, usable, ...)                                                             \
    __attribute__((noinline)) static int complete_##name parameters { return complete_noted((Completion){__VA_ARGS__}); } \
    ENTRY(name, UNPACK parameters) {                                                                                     \
        if (!(layer.attended | layer.pending | layer.noted) || !(usable)) return NEXT(name) arguments;                  \
        const Completion c = {__VA_ARGS__};                                                                              \
        return BYPASSED_FOR(c.count, c.requests) ? NEXT(name) arguments : complete_##name arguments;                     \
    }

COMPLETION(Wait, (MPI_Request *r, MPI_Status *s), (r, s), r, ONE, WAIT, 1, r, NULL, NULL, s)
COMPLETION(Waitall, (int n, MPI_Request r[], MPI_Status *s), (n, r, s), r, ALL, WAIT, n, r, NULL, NULL, s)
COMPLETION(Waitany, (int n, MPI_Request r[], int *i, MPI_Status *s), (n, r, i, s), r && i, ANY, WAIT, n, r, NULL, i, s)
COMPLETION(Waitsome, (int n, MPI_Request r[], int *out, int i[], MPI_Status *s), (n, r, out, i, s), r && out && i, SOME, WAIT, n, r, out, i, s)
COMPLETION(Test, (MPI_Request *r, int *flag, MPI_Status *s), (r, flag, s), r && flag, ONE, TEST, 1, r, flag, NULL, s)
COMPLETION(Testall, (int n, MPI_Request r[], int *flag, MPI_Status *s), (n, r, flag, s), r && flag, ALL, TEST, n, r, flag, NULL, s)
COMPLETION(Testany, (int n, MPI_Request r[], int *i, int *flag, MPI_Status *s), (n, r, i, flag, s), r && i && flag, ANY, TEST, n, r, flag, i, s)
COMPLETION(Testsome, (int n, MPI_Request r[], int *out, int i[], MPI_Status *s), (n, r, out, i, s), r && out && i, SOME, TEST, n, r, out, i, s)
COMPLETION(Request_get_status, (MPI_Request r, int *flag, MPI_Status *s), (r, flag, s), flag, ONE, GET_STATUS, 1, &r, flag, NULL, s)

#ifdef HAS_MPI_4_1_CALLS
/* The array is written only while another request runs in place of a persistent one, and is put back. */
COMPLETION(Request_get_status_all, (int n, const MPI_Request r[], int *flag, MPI_Status *s), (n, r, flag, s), r && flag,
           ALL, GET_STATUS, n, (MPI_Request *)r, flag, NULL, s)
COMPLETION(Request_get_status_any, (int n, const MPI_Request r[], int *i, int *flag, MPI_Status *s), (n, r, i, flag, s), r && i && flag,
           ANY, GET_STATUS, n, (MPI_Request *)r, flag, i, s)
COMPLETION(Request_get_status_some, (int n, const MPI_Request r[], int *out, int i[], MPI_Status *s), (n, r, out, i, s), r && out && i,
           SOME, GET_STATUS, n, (MPI_Request *)r, out, i, s)
#endif
