/* Sends: untouched from the host; staged or direct from a device. See messages.h. */
#include "streams.h"

#include <limits.h>

Bytes describe_bytes(size_t bytes) {
    enum { CHUNK = 1 << 30 };
    if (bytes <= INT_MAX) return (Bytes){bytes, MPI_PACKED};
    MPI_Datatype parts[] = {MPI_DATATYPE_NULL, MPI_PACKED}, whole = MPI_DATATYPE_NULL;
    PMPI_Type_contiguous(CHUNK, MPI_PACKED, &parts[0]);
    PMPI_Type_create_struct(2, (int[]){bytes / CHUNK, bytes % CHUNK}, (MPI_Aint[]){0, bytes - bytes % CHUNK}, parts, &whole);
    PMPI_Type_commit(&whole);
    NEXT(Type_free)(&parts[0]);
    return (Bytes){1, whole};
}

void free_bytes(Bytes bytes) {
    if (bytes.type != MPI_PACKED) NEXT(Type_free)(&bytes.type);
}

/* Gives the MPI a send with the envelope of `m`. */
static int post(const Message *m, Verb verb, const void *buf, MPI_Count count, MPI_Datatype type, MPI_Request *request) {
#define FORM(immediate, initial) (m->persistent ? NEXT_WIDE(initial) : NEXT_WIDE(immediate))
    return (verb == STANDARD      ? FORM(Isend, Send_init)
            : verb == SYNCHRONOUS ? FORM(Issend, Ssend_init)
            : verb == READY       ? FORM(Irsend, Rsend_init)
                                  : FORM(Ibsend, Bsend_init))(buf, count, type, m->peer, m->tag, m->comm, request);
}

typedef struct {
    Operation op;
    Block block;
    Staging *staging; /* the data, or the placeholder */
    /* Of a direct send: */
    Fill fill;
    Route route;
    Transfer transfer;
    double deadline; /* for the receiver to fetch the data, or 0 until the placeholder has been matched */
} Send;

static void release(Operation *op) {
    Send *send = (Send *)op;
    /* Only a send that has already failed still has a transfer. */
    if (withdraw_transfer(&send->transfer, &send->block)) free(take_reason());
    close_block(&send->block);
    return_staging(send->staging);
}

/* ---- Staged ---- */

static int start_staged(Operation *op) {
    Send *send = (Send *)op;
    tally(SENDS_STAGED);
    return copy_staged(&send->block, send->staging, bytes_of(&send->block), FROM_BLOCK);
}

static const Methods staged = {.start = start_staged, .release = release};

/* ---- The host copy of a direct send whose receiver is late ---- */

static bool advance_late(Operation *op) {
    Send *late = (Send *)op;
    int result;
    return test_transfer(&late->transfer, &late->block, &result) && finish_with(op, result);
}

static int cancel_late(Operation *op) { return withdraw_transfer(&((Send *)op)->transfer, &((Send *)op)->block); }

static int send_from_copy(const Send *send) {
    static const Methods methods = {.advance = advance_late, .cancel = cancel_late, .release = release};
    Send *late = new_operation(sizeof *late, &methods, send->op.name, send->op.comm);
    size_t bytes = bytes_of(&send->block);
    int result = take_staging(bytes, &late->staging) ?: copy_staged(&send->block, late->staging, bytes, FROM_BLOCK);
    if (!result) late->block = open_block(late->staging->at, bytes, MPI_BYTE, NULL);
    return attach_generalized(&late->op, result ?: start_transfer(&late->transfer, &late->block, send->route), NULL);
}

/* ---- With a placeholder ---- */

static Placeholder *placeholder_of(const Send *send) { return (Placeholder *)send->staging->at; }

static bool is_bounced(const Send *send) { return placeholder_of(send)->unit != NOT_BOUNCED; }

static bool is_short(const Send *send) { return bytes_of(&send->block) <= SHORT_BYTES; }

static int start_direct(Operation *op) {
    Send *send = (Send *)op;
    Placeholder *placeholder = memset(placeholder_of(send), 0, PLACEHOLDER_BYTES);
    *placeholder = new_placeholder(bytes_of(&send->block));
    send->route.tag = placeholder->tag, send->deadline = 0;
    const int result = try_bounce(&send->block, send->route.peer, placeholder, &send->fill);
    if (op->persistent) finish_with(op, end_fill(&send->fill));
    if (result || is_bounced(send)) return result;
    return is_short(send) ? (op->methods = &staged)->start(op) : start_transfer(&send->transfer, &send->block, send->route);
}

static bool advance_direct(Operation *op) {
    /* The wait is a few times what the way through the host would cost. */
    const double patience = 1e-3, patience_for_a_byte = 1e-9;
    Send *send = (Send *)op;
    int result;
    if (is_bounced(send)) return is_cancelled(&op->status) ? free_units(placeholder_of(send)) : tally(is_short(send) ? SENDS_STAGED : SENDS_DIRECT), true;
    if (is_cancelled(&op->status)) return finish_with(op, withdraw_transfer(&send->transfer, &send->block));
    if (test_transfer(&send->transfer, &send->block, &result)) return tally(SENDS_DIRECT), finish_with(op, result);
    if (send->deadline == 0) send->deadline = seconds_now() + patience + patience_for_a_byte * bytes_of(&send->block);
    if (seconds_now() < send->deadline) return false;
    result = withdraw_transfer(&send->transfer, &send->block);
    tally(send->transfer.status.cancelled ? SENDS_STAGED : SENDS_DIRECT);
    return finish_with(op, result || !send->transfer.status.cancelled ? result : send_from_copy(send));
}

static const Methods direct = {.start = start_direct, .advance = advance_direct, .release = release};

int start_send(const Message *m, MPI_Request *request) {
    if (m->peer == MPI_PROC_NULL || m->comm == MPI_COMM_NULL || !request) return post(m, m->verb, m->buf, m->count, m->type, request);
    const StreamComm *streams = stream_messages_of(m->comm);
    if (streams) return start_stream_message(streams, m, request);
    if (!m->device && !(m->copied && bytes_in(m->count, m->type))) return post(m, m->verb, m->buf, m->count, m->type, request);

    Block block = open_block(m->buf, m->count, m->type, m->device);
    int receiver = placeholder_receiver(m, &block);
    Send *send = new_operation(sizeof *send, receiver < 0 ? &staged : &direct, m->name, m->comm);
    send->op.persistent = m->persistent, send->block = block, send->route = direct_route(STANDARD, receiver, 0);
    int result = take_staging(receiver < 0 || is_short(send) ? bytes_of(&block) : PLACEHOLDER_BYTES, &send->staging);
    if (!result && !m->persistent) result = send->op.methods->start(&send->op);
    if (!result) {
        /* A synchronous placeholder tells the sender when its receive has been posted. */
        const bool is_staged = send->op.methods == &staged, bounced = !is_staged && !m->persistent && is_bounced(send);
        Bytes bytes = describe_bytes(is_staged ? bytes_of(&block) : PLACEHOLDER_BYTES);
        result = post(m, is_staged || bounced ? m->verb : SYNCHRONOUS, send->staging->at, bytes.count, bytes.type, request);
        free_bytes(bytes);
        if (bounced) finish_with(&send->op, end_fill(&send->fill));
        if (bounced && result) free_units(placeholder_of(send));
    }
    return attach(&send->op, raise_on_comm(m->name, m->comm, result), request);
}
