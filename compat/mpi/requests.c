/* The life of an operation, from its request's creation to its completion. */
#include "notes.h"

static Table operations; /* changed under both locks, so either is enough to read it */

/* A ring of those that `progress` advances. */
static Operation pending = {.previous = &pending, .next = &pending};

static void enlist(Operation *op) {
    op->previous = pending.previous, op->next = &pending;
    pending.previous = pending.previous->next = op;
    adjust(&layer.pending, 1);
}

static void delist(Operation *op) {
    if (!op->next) return;
    op->previous->next = op->next, op->next->previous = op->previous;
    op->next = NULL;
    adjust(&layer.pending, -1);
}

static Operation *find_in_table(MPI_Request request) { return table_find(&operations, (uintptr_t)request); }

Operation *find_operation(MPI_Request request) {
    Note *note = find_note(request);
    return note ? promote_note(note) : find_in_table(request);
}

bool have_operations(int count, const MPI_Request requests[]) {
    bool found = false;
    lock_handles();
    for (int i = 0; i < count && !found; i++) found = find_note(requests[i]) || find_in_table(requests[i]);
    unlock_handles();
    return found;
}

static void unregister(Operation *op) {
    lock_handles(), table_remove(&operations, &op->entry), unlock_handles();
    if (!op->dormant) adjust(&layer.attended, -1);
    op->handle = MPI_REQUEST_NULL;
}

static void destroy(Operation *op) {
    delist(op);
    op->methods->release(op);
    free(op->reason);
    free(op);
}

/* ---- Statuses ---- */

void set_status(MPI_Status *status, int source, int tag, size_t bytes, bool cancelled) {
    if (status == MPI_STATUS_IGNORE) return;
    status->MPI_SOURCE = source, status->MPI_TAG = tag;
    PMPI_Status_set_elements_x(status, MPI_BYTE, bytes);
    PMPI_Status_set_cancelled(status, cancelled);
}

bool is_cancelled(const MPI_Status *status) {
    int cancelled = 0;
    PMPI_Test_cancelled(status, &cancelled);
    return cancelled;
}

void give_status(MPI_Status *to, const MPI_Status *from) {
    if (to == MPI_STATUS_IGNORE) return;
    int error = to->MPI_ERROR;
    *to = *from;
    to->MPI_ERROR = error;
}

/* ---- Starting ---- */

void *new_operation(size_t bytes, const Methods *methods, const char *name, MPI_Comm comm) {
    Operation *op = allocate(bytes);
    op->methods = methods, op->name = name, op->comm = comm;
    op->handle = op->current = MPI_REQUEST_NULL;
    return op;
}

static void note_start(Operation *op) {
    op->started = true, op->arrived = op->generalized, op->finished = false;
    if (op->eager) enlist(op);
}

void add_operation(Operation *op, MPI_Request request) {
    lock_handles(), table_add(&operations, &op->entry, (uintptr_t)(op->handle = op->current = request)), unlock_handles();
    if (!op->dormant) adjust(&layer.attended, 1);
    if (!op->persistent) note_start(op);
}

void wake(Operation *op) { op->dormant = false, adjust(&layer.attended, 1), note_start(op); }

int finish_at_once(Operation *op, MPI_Status *status) {
    lock();
    note_completion(op, status, false);
    for (unsigned rounds = 0; !step(op); lock()) unlock(), pause_polling(&rounds);
    give_status(status, &op->status);
    int result = raise_error_of(op);
    destroy(op);
    unlock();
    return result;
}

int attach(Operation *op, int result, MPI_Request *request) {
    int done = 0;
    MPI_Status status = {0};
    /* A request that is complete at once may share its handle with others, so its operation ends here. */
    if (!result && !op->persistent && !op->unique && !NEXT(Request_get_status)(*request, &done, &status) && done) return finish_at_once(op, &status);
    lock();
    result ? destroy(op) : add_operation(op, *request);
    unlock();
    return result;
}

static int query_nothing(void *state, MPI_Status *status) {
    (void)state;
    set_status(status, MPI_ANY_SOURCE, MPI_ANY_TAG, 0, false);
    return MPI_SUCCESS;
}

static int free_nothing(void *state) { return (void)state, MPI_SUCCESS; }

static int cancel_nothing(void *state, int complete) { return (void)state, (void)complete, MPI_SUCCESS; }

int attach_generalized(Operation *op, int result, MPI_Request *request) {
    op->generalized = op->unique = true;
    query_nothing(NULL, &op->status);
    if (request) return attach(op, result ?: PMPI_Grequest_start(query_nothing, free_nothing, cancel_nothing, NULL, request), request);
    progress(); /* as in free_request */
    lock();
    op->freed = op->eager = true;
    result ? destroy(op) : note_start(op);
    unlock();
    return result;
}

/* Open MPI gives a persistent send a new handle if its last run is complete but still in flight, as a buffered one can be. */
static int start_own_request(Operation *op, MPI_Request *request) {
    int result = NEXT(Start)(request);
    if (*request != op->handle) unregister(op), add_operation(op, *request);
    return result;
}

static int start(MPI_Request *request) {
    Operation *op = find_operation(*request);
    if (op && (!op->persistent || (op->started && !op->finished))) op = NULL; /* the MPI will refuse it */
    int result = op && op->methods->start ? op->methods->start(op) : MPI_SUCCESS;
    if (!result && (!op || op->current == op->handle)) result = op ? start_own_request(op, request) : NEXT(Start)(request);
    if (!result && op && !op->dormant) note_start(op);
    else if (!result && op && (op->current != op->handle || (op->watched && !add_persistent_note(op)))) wake(op);
    if (op) raise_on_comm("MPI_Start", op->comm, result);
    return result;
}

/* With threads, a probe could take a message between this check and the start. */
static bool starts_need_layer(void) { return layer.attended || layer.held || layer.starts_make_notes || (layer.threaded && layer.direct); }

/* Does what `start` would, but in fewer steps while every operation is dormant and no message is held. */
static inline int start_dormant(MPI_Request *request) {
    const int result = NEXT(Start)(request);
    Operation *op = layer.starts_make_notes && likely(!result) ? find_in_table(*request) : NULL;
    if (op && op->watched && unlikely(!add_persistent_note(op))) wake(op);
    return result;
}

static int start_all(int count, MPI_Request requests[]) {
    int result = MPI_SUCCESS;
    lock();
    for (int i = 0; i < count && !result; i++) result = unlikely(layer.attended | layer.held) ? start(&requests[i]) : start_dormant(&requests[i]);
    return unlock(), result;
}

ENTRY(Start, MPI_Request *request) { return BYPASSED || !request || !starts_need_layer() ? NEXT(Start)(request) : start_all(1, request); }

ENTRY(Startall, int count, MPI_Request requests[]) {
    return BYPASSED || count <= 0 || !requests || !starts_need_layer() ? NEXT(Startall)(count, requests) : start_all(count, requests);
}

/* ---- Advancing ---- */

bool finish_with(Operation *op, int result) {
    char *reason = result ? take_reason() : NULL;
    if (op->error) free(reason);
    else op->error = result, op->reason = reason;
    return true;
}

void note_completion(Operation *op, const MPI_Status *status, bool handle_is_gone) {
    if (!op->arrived) op->arrived = true, op->status = *status;
    if (handle_is_gone) unregister(op);
}

/* Says whether the MPI's request is complete, and leaves it to the program's wait. */
static bool has_arrived(Operation *op) {
    int done = 0, result = NEXT(Request_get_status)(op->current, &done, &op->status);
    if (result) finish_with(op, result);
    else if (!done) return false;
    /* MPICH 5.0 makes a persistent request inactive here, so that MPI_Waitany would pass it over. Another then stands in. */
    MPI_Status again;
    if (op->persistent && op->current == op->handle && !op->freed && !NEXT(Request_get_status)(op->handle, &done, &again) &&
        again.MPI_TAG == MPI_ANY_TAG && !is_cancelled(&again) && !PMPI_Grequest_start(query_nothing, free_nothing, cancel_nothing, NULL, &op->current))
        PMPI_Grequest_complete(op->current);
    return true;
}

bool step(Operation *op) {
    if (op->finished || op->busy) return op->finished;
    op->busy = true;
    if (op->arrived || (op->arrived = has_arrived(op))) op->finished = !op->methods->advance || op->methods->advance(op);
    op->busy = false;
    if (!op->finished) return false;
    delist(op);
    if (op->generalized && op->current != MPI_REQUEST_NULL) PMPI_Grequest_complete(op->current);
    return true;
}

int raise_error_of(Operation *op) {
    int error = op->error;
    if (op->reason) raise_on_comm(op->name, op->comm, fail(error, "%s", op->reason));
    free(op->reason);
    op->error = MPI_SUCCESS, op->reason = NULL;
    return error;
}

void retire(Operation *op) {
    delist(op);
    op->started = false, op->current = op->handle;
    if (op->handle == MPI_REQUEST_NULL) destroy(op);
}

/* Frees an operation that is not running, and on which the program has no handle. */
static void dispose(Operation *op) {
    raise_error_of(op);
    if (op->current != op->handle && op->current != MPI_REQUEST_NULL) NEXT(Request_free)(&op->current);
    if (op->handle != MPI_REQUEST_NULL) NEXT(Request_free)(&op->handle);
    destroy(op);
}

/* Each test of a request makes the MPI poll, so a long ring is served in turns. */
enum { OPERATIONS_IN_A_TURN = 16 };

void progress(void) {
    static bool running;
    lock();
    if (!running) {
        running = true;
        for (int left = LESSER(layer.pending, OPERATIONS_IN_A_TURN); left > 0 && layer.pending; left--) {
            Operation *op = pending.next;
            delist(op), enlist(op);
            if (step(op) && op->freed) dispose(op);
        }
        running = false;
    }
    unlock();
}

void finish_short_freed_receives(void) {
    lock();
    for (int left = layer.pending; left > 0 && layer.pending; left--) {
        Operation *op = pending.next;
        delist(op), enlist(op);
        if (!op->freed || op->busy || !op->methods->needs_only_cpu) continue;
        if ((op->arrived = op->arrived || has_arrived(op)) && op->methods->needs_only_cpu(op) && step(op)) dispose(op);
    }
    unlock();
}

void pause_polling(unsigned *rounds) {
    enum { ROUNDS_BEFORE_YIELDING = 100 };
    if (must_poll()) progress();
    if (++*rounds > ROUNDS_BEFORE_YIELDING) sched_yield();
}

/* ---- Cancelling and freeing ---- */

/* It leaves a note alone, which another thread's wait may be claiming. */
int cancel_request(MPI_Request *request) {
    lock();
    Operation *op = find_in_table(*request);
    int result = MPI_SUCCESS;
    if (!op || !op->generalized) result = NEXT(Cancel)(op ? &op->current : request);
    else if (!op->finished) result = raise_on_comm("MPI_Cancel", op->comm, op->methods->cancel(op));
    unlock();
    return result;
}

int free_request(MPI_Request *request) {
    lock();
    Operation *op = find_operation(*request);
    if (op) {
        unregister(op);
        op->handle = *request, op->freed = true, *request = MPI_REQUEST_NULL;
        if (!op->started || step(op)) {
            dispose(op);
        } else {
            if (!op->next) enlist(op);
            if (op->methods->needs_only_cpu) layer.frees_receives = true;
        }
        /* A program that never waits must not pile up finished operations. */
        progress();
    }
    unlock();
    return op ? MPI_SUCCESS : NEXT(Request_free)(request);
}

ENTRY(Cancel, MPI_Request *request) { return !request || BYPASSED_FOR(1, request) ? NEXT(Cancel)(request) : cancel_request(request); }

ENTRY(Request_free, MPI_Request *request) { return !request || BYPASSED_FOR(1, request) ? NEXT(Request_free)(request) : free_request(request); }

void forget_comm_in_operations(MPI_Comm comm) {
    lock();
    for (int i = 0; layer.noted && i < NOTE_BUCKETS; i++)
        for (Note *note = notes[i]; note < notes[i] + NOTES_IN_A_BUCKET; note++)
            if (note->comm == comm) note->comm = MPI_COMM_NULL;
    for (size_t i = 0; i < operations.size && operations.count; i++)
        for (Entry *entry = operations.buckets[i]; entry; entry = entry->next)
            if (((Operation *)entry)->comm == comm) ((Operation *)entry)->comm = MPI_COMM_NULL;
    for (Operation *op = pending.next; op != &pending; op = op->next)
        if (op->comm == comm) op->comm = MPI_COMM_NULL;
    unlock();
}

void finish_arrived_operations(void) {
    unsigned rounds = 0;
    for (bool waiting = true; waiting; pause_polling(&rounds)) {
        for (int left = layer.pending; left > 0; left -= OPERATIONS_IN_A_TURN) progress();
        waiting = false;
        for (Operation *op = pending.next; op != &pending; op = op->next) waiting |= op->arrived && !op->generalized;
    }
}

void cancel_pending_operations(void) {
    for (Operation *op = pending.next; op != &pending; op = op->next)
        if (op->generalized) op->methods->cancel(op);
}
