/* Operations: the layer's work behind a request of the MPI's.
 *
 * The program holds the MPI's own request, so the MPI decides what a wait or a test completes. The layer then finishes
 * its part, such as a copy to the device, before the call returns. That part never waits for a call of another rank, though it may
 * wait for a copy on the sender's GPU.
 *
 *   started --(the MPI's request is complete)--> arrived --(`advance` returns true)--> finished
 *
 * Work for which the MPI has no request gets a generalized one. It counts as arrived from the start, and the layer
 * completes the request when the work has finished. */
#ifndef REQUESTS_H
#define REQUESTS_H
#include "memory.h"
#pragma GCC visibility push(hidden)

typedef struct Operation Operation;

/* They are called with the lock held. Only `release` is required. */
typedef struct {
    /* Prepares a run of a persistent operation. It may start another request in place of the persistent one, by
     * setting `current`. */
    int (*start)(Operation *);
    /* Does what it can of the layer's part, and returns true when that is over. It may change `status`. */
    bool (*advance)(Operation *);
    /* Of a receive that has arrived. Says whether all that is left is a copy of a short message between host buffers. */
    bool (*needs_only_cpu)(Operation *);
    /* Cancels the work behind a generalized request. */
    int (*cancel)(Operation *);
    /* Frees what the operation holds, but not the operation. */
    void (*release)(Operation *);
} Methods;

/* It is the first member of a larger structure, from new_operation. */
struct Operation {
    Entry entry;
    const Methods *methods;
    const char *name; /* of the call that has made it */
    MPI_Comm comm;    /* whose handler gets its error */
    MPI_Request handle, current;
    bool persistent, generalized;
    bool unique;  /* its handle cannot be one that the MPI gives to every request that is complete at once */
    bool eager;   /* another rank gains if it advances before the program waits for it */
    bool long_receive; /* its message may come through a bounce buffer on a GPU */
    bool dormant; /* a persistent receive that has not needed the layer yet. It does if probes hold messages when it starts */
    bool watched; /* it has a note while it is dormant and runs */
    bool freed;   /* the program has no handle on it */
    bool started, arrived, finished, busy;
    MPI_Status status;
    int error;
    char *reason;
    Operation *previous, *next; /* among those that `progress` advances */
};

/* ---- requests.c ---- */

void *new_operation(size_t bytes, const Methods *methods, const char *name, MPI_Comm comm);

/* Attaches an operation to the request that the MPI has made with `result`, and returns the call's result. After an
 * error it frees the operation. */
int attach(Operation *op, int result, MPI_Request *request);

/* The same, with a new generalized request. With `request` NULL, the operation goes on by itself. */
int attach_generalized(Operation *op, int result, MPI_Request *request);

/* Finishes and frees an operation whose part in the MPI has ended with `status`, which it updates. */
int finish_at_once(Operation *op, MPI_Status *status);

/* Keeps an error for the call that completes the operation, and returns true. `result` may be success. */
bool finish_with(Operation *op, int result);

/* Advances a few pending operations. Every call that waits does so between its tests of the MPI, if must_poll. */
void progress(void);

/* A host-only program rarely polls. If it turns out to get placeholders, the sender's fallback may serve the first. */
static inline bool must_poll(void) { return unlikely(layer.pending) && (layer.devices_in_use || layer.frees_receives); }

/* A program that has freed the request of a receive may learn from any later message that the data has come, as the MPI delivers
 * a short one at once. So each call that can tell of a message ends with this. It does not call commsvc. */
void finish_short_freed_receives(void);

static inline void update_freed_receives(void) {
    if (layer.frees_receives && layer.pending) finish_short_freed_receives();
}

/* What a polling loop does in each round, without the lock. */
void pause_polling(unsigned *rounds);

/* BYPASSED, for a call on requests. One that has an operation is the program's, wherever the call seems to come from. */
bool have_operations(int count, const MPI_Request requests[]);
#define BYPASSED_FOR(count, requests) (BYPASSED && !have_operations(count, requests))

int cancel_request(MPI_Request *request);
int free_request(MPI_Request *request);

/* Makes later errors of a communicator's operations go to MPI_COMM_SELF. */
void forget_comm_in_operations(MPI_Comm comm);

/* At the end, finishes the operations that the program has freed, as far as the MPI has completed their requests. */
void finish_arrived_operations(void);

/* At the end, takes back the work behind generalized requests, which would make commsvc wait for ever. */
void cancel_pending_operations(void);

void set_status(MPI_Status *status, int source, int tag, size_t bytes, bool cancelled);
bool is_cancelled(const MPI_Status *status);

static inline size_t bytes_in_status(const MPI_Status *status) {
#ifdef OPEN_MPI
    return status->_ucount; /* every long receive asks, and the call would be a good part of the layer's cost */
#else
    int count = 0;
    PMPI_Get_count(status, MPI_BYTE, &count);
    MPI_Count bytes = count;
    if (count == MPI_UNDEFINED) PMPI_Get_elements_x(status, MPI_BYTE, &bytes);
    return bytes;
#endif
}

/* Copies a status to one that may be MPI_STATUS_IGNORE, except for MPI_ERROR, which few calls may write. */
void give_status(MPI_Status *to, const MPI_Status *from);

/* The rest need the lock. */

/* A receive that has only a note gets its operation here. */
Operation *find_operation(MPI_Request request);

/* Advances an operation as far as it can go now, and returns whether it has finished. */
bool step(Operation *op);

/* Says that the MPI has completed the operation's request with `status`. Unless the request is persistent, its handle
 * may now stand for another. */
void note_completion(Operation *op, const MPI_Status *status, bool handle_is_gone);

/* The part of `attach` for a request that is known to be unique. */
void add_operation(Operation *op, MPI_Request request);

/* Makes a dormant operation an ordinary one, whose request has been started. */
void wake(Operation *op);

/* Hands a finished operation's error to its handler, and returns it. */
int raise_error_of(Operation *op);

/* Ends the run of a finished operation. Unless it is still attached to a persistent request, this frees it. */
void retire(Operation *op);

/* ---- completion.c ---- */

/* MPI_Test for a request that is not persistent, which becomes MPI_REQUEST_NULL if it is complete. */
int test_one(MPI_Request *request, MPI_Status *status);

/* Waits for the request that a call has made with `result`. The status may be MPI_STATUS_IGNORE. */
int wait_for_one(int result, MPI_Request *request, MPI_Status *status);

/* ---- shadowed.c ---- */

/* A call of the MPI on shadows of its buffers. Inputs are copied when it starts, and outputs when it has finished. */
enum { MOST_SHADOWS = 3 };
typedef struct Shadowed {
    Operation op;
    Shadow shadows[MOST_SHADOWS];
    bool read[MOST_SHADOWS], written[MOST_SHADOWS];
    int length;
    MPI_Count written_count; /* if not negative, the elements that are written of a longer shadow with one block */
} Shadowed;

Shadowed *new_shadowed(const char *name, MPI_Comm comm);

/* Adds a buffer, and returns what the MPI must get in its place. After an error, that of `op` is set. */
typedef enum { READ = 1, WRITTEN = 2 } Use;
void *add_shadow(Shadowed *call, const void *buf, MPI_Count count, MPI_Datatype type, Use use);
void *add_shadow_of_blocks(Shadowed *call, const void *buf, Block *blocks, int length, Use use);

/* Copies the inputs, and returns the first error so far. A persistent call needs only `op.error`. */
int copy_inputs(Shadowed *call);

/* Ends a blocking call that has had `result`, and frees it. One that has a request ends with `attach`. */
int conclude_shadowed(Shadowed *call, int result);

#pragma GCC visibility pop
#endif
