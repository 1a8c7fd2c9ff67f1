/* Messages between any kinds of memory.
 *
 * The MPI matches every message, so its order, wildcards and errors hold whatever the memory. A send from the host goes
 * to the MPI untouched. A receive on a device gives the MPI a host buffer, and copies what lands there.
 *
 * A send from a device is *staged*: it is copied to the host too. But within a node, unless it is very short, the MPI carries only a
 * *placeholder* that says where the data is. That is in one of the sender's bounce buffers, or else in a send of commsvc's. A send of
 * over SHORT_BYTES that has a placeholder is *direct*, since its data never leaves the GPUs.
 * Whichever receive gets the placeholder fetches the data over it. A placeholder is long enough for a short receive to fail
 * by truncation as it should, so the layer need not watch short receives, which is where its cost would show.
 *
 * A receiver may be blocked in a call that the layer does not see. So once the placeholder of a send of commsvc's has been
 * matched, its sender waits only a moment, and then finishes by moving the data to a host buffer from which it can be fetched later. */
#ifndef MESSAGES_H
#define MESSAGES_H
#include "notes.h"
#pragma GCC visibility push(hidden)

typedef enum { STANDARD, SYNCHRONOUS, READY, BUFFERED, RECEIVE } Verb;

/* The arguments of a send or a receive. */
typedef struct {
    const char *name;
    Verb verb;
    const void *buf;
    MPI_Count count;
    MPI_Datatype type;
    int peer, tag;
    MPI_Comm comm;
    const void *device; /* as in a Block */
    bool persistent;
    bool copied;          /* a send's buffer is about to be overwritten */
    bool precedes_send;   /* a receive's copies would hold up the send of the same call, for which another rank waits */
    MPI_Message *matched; /* what a matched receive takes, in place of a source, a tag and a communicator */
} Message;

/* ---- transfers.c ---- */

/* A block's way through commsvc. */
typedef struct {
    commsvc_comm_t comm;
    Verb verb;
    int peer, tag;
    commsvc_stream_t stream;
    bool plain; /* it has no request */
} Route;

/* A message of commsvc's. The zero value is one that has ended. */
typedef struct {
    commsvc_request_t request;
    commsvc_status_t status;
    Staging *packed; /* the data, if commsvc has no datatype for its layout */
    bool receives;
} Transfer;

/* Says whether commsvc can use the block where it is. Otherwise a transfer packs it now, and unpacks it at its end. */
bool is_describable(const Block *block);

/* Fails if the thread is inside a group of commsvc's, where calls would only be noted. */
int refuse_in_group(void);

int start_transfer(Transfer *transfer, const Block *block, Route route);

/* If the transfer's request is complete, ends the transfer, sets *result and returns true. */
bool test_transfer(Transfer *transfer, const Block *block, int *result);

/* Ends a transfer that has had `result` and moved `bytes`. */
int end_transfer(Transfer *transfer, const Block *block, size_t bytes, int result);

/* Ends a transfer by taking it back, or by waiting for it if that is too late. `status.cancelled` says which. */
int withdraw_transfer(Transfer *transfer, const Block *block);

/* ---- placeholders.c ---- */

/* It is a multiple of most elements' sizes. One of 4 KiB would take the MPI 2 us longer. Up to 256 bytes Open MPI is so quick that
 * to watch a receive would add over a tenth. */
enum { PLACEHOLDER_BYTES = 480 };

/* A placeholder's first bytes. A host message of the same length is told apart by the job's random key. */
typedef struct {
    uint64_t key[2], bytes;
    int32_t sender, tag; /* of commsvc's send */
    int32_t unit;        /* where the data begins in the sender's bounce buffer for its length, or NOT_BOUNCED */
    int32_t has_buffer;
    IpcHandle buffer;
    Uuid gpu; /* the sender's */
} Placeholder;

_Static_assert(sizeof(Placeholder) <= PLACEHOLDER_BYTES, "a placeholder holds its fields");

enum { NOT_BOUNCED = -1 };

/* Both are collective over MPI_COMM_WORLD. The first sets layer.direct, if all the node's ranks have a CUDA driver. */
int start_placeholders(void);
int stop_placeholders(void);

bool is_within_node(MPI_Comm comm);

/* Returns the receiver's rank on the node if the send can have a placeholder, or else -1. */
int placeholder_receiver(const Message *send, const Block *block);

Placeholder new_placeholder(size_t bytes);
bool is_placeholder(const Placeholder *candidate);
Route direct_route(Verb verb, int peer, int tag);

static inline bool may_get_placeholder(MPI_Count count, MPI_Datatype type) { return layer.direct && bytes_in(count, type) >= PLACEHOLDER_BYTES; }

/* ---- fills.c ---- */

/* Tells a message's receiver how far its sender has filled the units of a bounce buffer. */
typedef struct {
    _Atomic uint32_t *word; /* in pinned memory that both share */
    uint32_t base;          /* the word holds this plus a Stage, until the units serve another message */
} Flag;

typedef enum { FILLING, NOT_AWAITED, FILLED, FILL_FAILED, STAGES } Stage;

static inline uint32_t stage_of(Flag flag) { return *flag.word - flag.base; }

/* A sender's copies into a bounce buffer. The zero value is one that has ended. */
typedef struct {
    Copies copies;
    Flag flag;
    const Block *block; /* if its copy has yet to be enqueued */
    char *units;
} Fill;

/* Takes over a series, in which it copies a block to the units. If it succeeds, end_fill must follow within the same call of the
 * program, since after a failure of CUDA nothing else would tell the receiver. */
int begin_fill(Fill *fill, Copies copies, Flag flag, const Block *block, char *units);

/* Waits for the copies, and tells the receiver how they have ended. */
int end_fill(Fill *fill);

/* The receiver calls these around its copies, at the stage FILLING. The second returns false if they may run too early. */
bool enqueue_wait_for_fill(Copies *copies, Flag flag);
bool settle_wait_for_fill(Flag flag);

/* ---- bounce.c ---- */

/* Collective. */
int start_bounce_buffers(MPI_Comm node, int rank, int size);

/* It is false until some rank has sent this one a placeholder, so that a job without GPUs never has to read a message. */
extern const atomic_bool *gets_placeholders;
static inline bool may_have_got_placeholder(void) { return *gets_placeholders; }

static inline bool may_be_placeholder(const MPI_Status *status) {
    return unlikely(bytes_in_status(status) == PLACEHOLDER_BYTES) && layer.direct && may_have_got_placeholder();
}

/* Comes before every placeholder. Copies the data to a bounce buffer of this rank's if it can, and fills in the placeholder.
 * The copy may be left to *fill. */
int try_bounce(const Block *block, int receiver, Placeholder *placeholder, Fill *fill);

/* Undoes that, once the message has been received or if it never will be. */
void free_units(const Placeholder *placeholder);

/* These two need the lock. The first is for a message that has not been bounced, so that the sender's later ones can be. */
int prepare_for_bounces(const Placeholder *placeholder, const Block *block);

/* Returns false if the sender has yet to fill the units, and must then be called again. Either way it may add to *copies,
 * which it leaves. Once they have ended, the caller frees the units. */
bool receive_bounced(const Placeholder *placeholder, const Block *block, Copies *copies);

/* ---- sends.c, receives.c and exchanges.c ---- */

/* These hand their errors to the communicator's handler. */
int start_send(const Message *send, MPI_Request *request);
int start_receive(const Message *receive, MPI_Request *request);
int exchange(const Message *send, const Message *receive, MPI_Status *status);
int start_exchange(const Message *send, const Message *receive, MPI_Request *request);

/* Follows a receive on the host that the MPI has started, and that may get a placeholder. It needs the lock. */
void watch_receive(MPI_Request request, void *buf, MPI_Count count, MPI_Datatype type, MPI_Comm comm);

/* Follows a blocking receive that the MPI has made into the program's own buffer, and that may have got a placeholder. */
int finish_host_receive(const Message *receive, MPI_Status *status);

/* Describes bytes to the MPI, which may count only in an int. Free the description once the call has been made. */
typedef struct {
    int count;
    MPI_Datatype type;
} Bytes;

Bytes describe_bytes(size_t bytes);
void free_bytes(Bytes bytes);

/* ---- probes.c ---- */

/* A message that the layer has taken out of the MPI's queue, with a matched probe. Only its contents tell how long a
 * placeholder's message is, so a probe that finds one holds it, and all that its source has sent before. */
typedef struct Held {
    Entry entry;
    MPI_Comm comm;
    MPI_Status status; /* as a probe gives it */
    MPI_Message message;
    /* To read a message, the layer receives it and sends it to itself, so that it still has an MPI_Message. */
    char *contents;
    MPI_Request resend;
    struct Held *next;
} Held;

/* Takes the held message that a receive must get, or returns NULL. It needs the lock. */
Held *take_held(const Message *receive);
void free_held(Held *held);

void forget_held_of(MPI_Comm comm);

/* A thread that is in the MPI's own MPI_Probe or MPI_Recv, without the lock. It would miss a message that another thread holds, so
 * a probe holds none while one has come for it. Only `used` changes without the lock, and only to false. */
typedef struct {
    atomic_bool used;
    int source, tag;
    MPI_Comm comm;
} Blocked;

enum { MOST_BLOCKED = 8 };
extern Blocked blocked[MOST_BLOCKED];

/* Returns NULL if the thread must not block in the MPI. A probe of the null source would always find a message. */
static inline Blocked *begin_blocking(int source, int tag, MPI_Comm comm) {
    Blocked *b = blocked;
    lock();
    while (b < blocked + MOST_BLOCKED && unlikely(b->used)) b++;
    if (unlikely(b == blocked + MOST_BLOCKED || layer.held || source == MPI_PROC_NULL)) return unlock(), NULL;
    b->source = source, b->tag = tag, b->comm = comm;
    atomic_store_explicit(&b->used, true, memory_order_relaxed);
    return unlock(), b;
}

static inline int end_blocking(Blocked *b, int result) { return atomic_store_explicit(&b->used, false, memory_order_release), result; }

/* Makes and frees the communicator on which messages are sent again. */
int start_probes(void);
void stop_probes(void);

#pragma GCC visibility pop
#endif
