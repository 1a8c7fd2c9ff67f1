/* Receives that the layer must finish: on a device, long enough for a placeholder, or of a held message. */
#include "streams.h"

typedef struct {
    Operation op;
    Message message;
    Block block;
    Staging *landing; /* what the MPI receives into, in place of device memory */
    Held *held;
    bool examined;
    /* The data is on its way by one of these. */
    Transfer transfer;
    Copies copies;
    bool bounced;  /* they read the units of `placeholder` */
    bool unfilled; /* the sender's copy into those has yet to end */
    Placeholder placeholder;
} Receive;

/* Gives the MPI a receive into the program's buffer or the landing buffer. */
static int post(const Message *m, const Receive *r, MPI_Message *matched, MPI_Request *request) {
    Bytes bytes = describe_bytes(r && r->landing ? bytes_of(&r->block) : 0);
    void *buf = bytes.count ? r->landing->at : (void *)m->buf;
    MPI_Count count = bytes.count ?: m->count;
    MPI_Datatype type = bytes.count ? bytes.type : r && !r->block.type ? MPI_BYTE : m->type;
    int result = matched ? NEXT_WIDE(Imrecv)(buf, count, type, matched, request)
                         : (m->persistent ? NEXT_WIDE(Recv_init) : NEXT_WIDE(Irecv))(buf, count, type, m->peer, m->tag, m->comm, request);
    free_bytes(bytes);
    return result;
}

static void let_go_of_held(Receive *r) {
    if (r->held) free_held(r->held);
    r->held = NULL;
}

static int start(Operation *op) {
    Receive *r = (Receive *)op;
    let_go_of_held(r);
    r->examined = false, r->message.comm = op->comm;
    return (r->held = take_held(&r->message)) ? post(&r->message, r, &r->held->message, &op->current) : MPI_SUCCESS;
}

static bool read_placeholder(const Receive *r, Placeholder *placeholder) {
    if (r->landing) memcpy(placeholder, r->landing->at, sizeof *placeholder);
    else copy_packed(&(Copies){0}, &r->block, (char *)placeholder, sizeof *placeholder, FROM_BLOCK);
    return is_placeholder(placeholder);
}

static int truncated(const MPI_Status *status, size_t bytes, size_t room) {
    return fail(MPI_ERR_TRUNCATE, "the message from rank %d with tag %d has %zu bytes, but the buffer only %zu",
                status->MPI_SOURCE, status->MPI_TAG, bytes, room);
}

/* Deals with what the MPI has delivered, which may begin copies or start a transfer. */
static int examine(Receive *r) {
    MPI_Status *status = &r->op.status;
    const size_t bytes = bytes_in_status(status), room = bytes_of(&r->block);
    Placeholder *placeholder = &r->placeholder;
    if (r->held && r->held->contents) {
        status->MPI_SOURCE = r->held->status.MPI_SOURCE, status->MPI_TAG = r->held->status.MPI_TAG;
        if (room < PLACEHOLDER_BYTES) return truncated(status, bytes_in_status(&r->held->status), room);
    }
    if (bytes == 0 || (!r->landing && bytes != PLACEHOLDER_BYTES) || is_cancelled(status)) return MPI_SUCCESS;
    if (bytes != PLACEHOLDER_BYTES || room < bytes || !read_placeholder(r, placeholder)) {
        if (!r->landing) return MPI_SUCCESS;
        r->copies = begin_staged_copies(r->landing, r->block.device);
        return copy_packed(&r->copies, &r->block, r->landing->at, LESSER(bytes, room), TO_BLOCK), MPI_SUCCESS;
    }
    if (placeholder->bytes > SHORT_BYTES) layer.devices_in_use = true;
    PMPI_Status_set_elements_x(status, MPI_BYTE, LESSER(placeholder->bytes, room));
    if (placeholder->bytes > room) finish_with(&r->op, truncated(status, placeholder->bytes, room));
    if ((r->unfilled = r->bounced = placeholder->unit != NOT_BOUNCED)) return MPI_SUCCESS;
    return prepare_for_bounces(placeholder, &r->block)
        ?: start_transfer(&r->transfer, &r->block, direct_route(RECEIVE, placeholder->sender, placeholder->tag));
}

static int await_copies(Receive *r) {
    const int result = end_copies(&r->copies);
    if (r->bounced) free_units(&r->placeholder);
    r->copies = (Copies){0}, r->bounced = false;
    return result;
}

/* The step that begins copies does not wait for them, so that they overlap with those of a send or of other receives. */
static bool advance(Operation *op) {
    Receive *r = (Receive *)op;
    int result = MPI_SUCCESS;
    if (!r->examined || r->unfilled) {
        if (!r->examined) result = examine(r), r->examined = true;
        /* Whatever holds up the sender's copy may be waiting for another message of this rank's. */
        if (r->unfilled && (r->unfilled = !receive_bounced(&r->placeholder, &r->block, &r->copies))) return poll_mpi(), false;
        if (r->copies.enqueued && !r->copies.error && !r->copies.result) return leave_copies(&r->copies), false;
    }
    if (r->transfer.request) return test_transfer(&r->transfer, &r->block, &result) && finish_with(op, result);
    return finish_with(op, await_copies(r) ?: result);
}

static bool needs_only_cpu(Operation *op) {
    Receive *r = (Receive *)op;
    Placeholder placeholder;
    return !r->block.device && !r->examined && bytes_in_status(&op->status) == PLACEHOLDER_BYTES && bytes_of(&r->block) >= PLACEHOLDER_BYTES &&
           read_placeholder(r, &placeholder) && placeholder.bytes <= SHORT_BYTES;
}

static void release(Operation *op) {
    Receive *r = (Receive *)op;
    /* Only a receive that has already failed can still have copies. */
    if (await_copies(r)) free(take_reason());
    let_go_of_held(r);
    close_block(&r->block);
    return_staging(r->landing);
}

/* ---- A plain MPI_Irecv on the host ---- */

static Operation *watch(MPI_Request request, void *buf, MPI_Count count, MPI_Datatype type, MPI_Comm comm, bool eager) {
    static const Methods methods = {.advance = advance, .needs_only_cpu = needs_only_cpu, .release = release};
    Receive *r = new_operation(sizeof *r, &methods, "MPI_Irecv", comm);
    r->block = open_block(buf, count, type, NULL);
    r->op.long_receive = bytes_of(&r->block) > SHORT_BYTES, r->op.eager = eager && r->op.long_receive;
    add_operation(&r->op, request);
    if (r->op.eager) step(&r->op);
    return &r->op;
}

void watch_receive(MPI_Request request, void *buf, MPI_Count count, MPI_Datatype type, MPI_Comm comm) {
    watch(request, buf, count, type, comm, layer.devices_in_use);
}

Note notes[NOTE_BUCKETS][NOTES_IN_A_BUCKET];

Operation *promote_note(Note *note) {
    Operation *op = note->op ?: watch(note->request, note->buf, note->count, note->type, note->comm, false);
    if (note->op) wake(op);
    free_note(note);
    return op;
}

/* ---- Any other ---- */

static Receive *new_receive(const Message *m) {
    static const Methods methods = {.start = start, .advance = advance, .needs_only_cpu = needs_only_cpu, .release = release};
    Receive *r = new_operation(sizeof *r, &methods, m->name, m->comm);
    r->message = *m, r->block = open_block(m->buf, m->count, m->type, m->device);
    r->op.persistent = m->persistent, r->op.unique = true, r->op.eager = r->op.long_receive = layer.direct && bytes_of(&r->block) > SHORT_BYTES;
    return r;
}

int start_receive(const Message *m, MPI_Request *request) {
    const bool has_no_source = m->matched ? *m->matched == MPI_MESSAGE_NO_PROC : m->peer == MPI_PROC_NULL || m->comm == MPI_COMM_NULL;
    if (has_no_source || !request || m->count < 0 || (m->count && m->type == MPI_DATATYPE_NULL)) return post(m, NULL, m->matched, request);
    const StreamComm *streams = m->matched ? NULL : stream_messages_of(m->comm);
    if (streams) return start_stream_message(streams, m, request);

    /* No probe may take a message between the look at the held ones and the MPI's call. */
    lock();
    Held *held = m->persistent || !layer.held ? NULL : take_held(m);
    const bool watched = m->device || may_get_placeholder(m->count, m->type);
    int result;
    if (!watched && !held && !(m->persistent && layer.direct)) {
        result = post(m, NULL, m->matched, request);
    } else {
        Receive *r = new_receive(m);
        r->op.dormant = m->persistent && !m->device, r->op.watched = watched;
        if (r->op.dormant && watched) layer.starts_make_notes = true;
        if ((r->held = held)) r->op.comm = held->comm;
        const bool starts_early = r->op.eager && !m->persistent && !m->precedes_send && layer.devices_in_use;
        result = m->device ? raise_on_comm(m->name, m->comm, take_staging(bytes_of(&r->block), &r->landing)) : MPI_SUCCESS;
        result = attach(&r->op, result ?: post(m, r, m->matched ?: held ? &held->message : NULL, request), request);
        /* If the placeholder is already here, the data moves while the program does something else. */
        if (!result && starts_early) step(&r->op);
    }
    unlock();
    return result;
}

int finish_host_receive(const Message *m, MPI_Status *status) { return finish_at_once(&new_receive(m)->op, status); }
