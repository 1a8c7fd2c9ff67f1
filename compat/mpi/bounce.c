/* Bounce buffers: direct messages that need neither the sidecar nor a mapping of the program's memory.
 *
 * A rank has one buffer of device memory, which its peers map once and for good. The sender copies a message into some of its
 * units, and is done. The placeholder names the place, and the receiver copies from there. Two such copies take less time than
 * the way through the sidecar, unless the message is very long, or the two ranks take turns on a GPU and each copy costs a turn.
 *
 * Receivers answer placeholders with *notices*: empty messages whose tag says it all. After a pair's first message the receiver
 * asks for the buffer, and with the second it maps that. Only then is it used, since a sender cannot take a message back. */
#include "messages.h"

enum { UNITS = 64, UNIT_BYTES = 512 << 10, MOST_BYTES = 8 << 20 };

/* The tag of a notice is the first unit of a message that has been taken, or one of these. */
enum { ASKS = UNITS, HAS_MAPPED };

typedef struct {
    SharedMemory buffer; /* the peer's, as mapped here */
    bool asked, tried;   /* for that, and to map it */
    bool has_mapped;     /* this rank's buffer */
} Peer;

/* The lock guards all of these. */
static MPI_Comm node;
static Peer *peers;
static uint64_t *notices_sent; /* by peer */
static uint64_t notices_received;
static struct {
    SharedMemory memory;
    IpcHandle handle;
    bool wanted, tried;
    uint64_t busy, taken_from[UNITS]; /* sets of units: all that are in use, and those of the message that begins at each */
} own;

void start_bounce_buffers(MPI_Comm of_node, int size) {
    node = of_node, peers = allocate(size * sizeof *peers), notices_sent = allocate(size * sizeof *notices_sent);
}

static int send_notice(int peer, int tag) {
    MPI_Request request;
    notices_sent[peer]++;
    return NEXT(Isend)(NULL, 0, MPI_BYTE, peer, tag, node, &request) ?: NEXT(Request_free)(&request);
}

static int receive_notice(int source, int tag) {
    MPI_Status status;
    int result = NEXT(Recv)(NULL, 0, MPI_BYTE, source, tag, node, &status);
    if (result) return result;
    if (notices_received++, status.MPI_TAG == HAS_MAPPED) peers[status.MPI_SOURCE].has_mapped = true;
    else if (status.MPI_TAG == ASKS) own.wanted = true;
    else own.busy &= ~own.taken_from[status.MPI_TAG];
    return MPI_SUCCESS;
}

static int receive_arrived_notices(void) {
    MPI_Status status;
    int found, result;
    while (!(result = NEXT(Iprobe)(MPI_ANY_SOURCE, MPI_ANY_TAG, node, &found, &status)) && found)
        if ((result = receive_notice(status.MPI_SOURCE, status.MPI_TAG))) break;
    return result;
}

/* The memory stays until its context ends, because freeing and unmapping block while any stream waits. */
int stop_bounce_buffers(void) {
    uint64_t due = 0;
    int result = NEXT(Reduce_scatter_block)(notices_sent, &due, 1, MPI_UINT64_T, MPI_SUM, node);
    while (!result && notices_received < due) result = receive_notice(MPI_ANY_SOURCE, MPI_ANY_TAG);
    free(peers), free(notices_sent);
    return result;
}

/* Returns the first of enough free units in a row, or NOT_BOUNCED. */
static int take_units(size_t bytes) {
    const int count = (bytes + UNIT_BYTES - 1) / UNIT_BYTES;
    for (int first = 0; first + count <= UNITS; first++) {
        const uint64_t units = ((UINT64_C(1) << count) - 1) << first;
        if (!(own.busy & units)) return own.busy |= own.taken_from[first] = units, first;
    }
    return NOT_BOUNCED;
}

void take_back_bounced(const Placeholder *placeholder) {
    lock();
    own.busy &= ~own.taken_from[placeholder->unit];
    unlock();
}

/* Fills in the placeholder as far as the notices so far allow. */
static void choose_place(const Copies *copies, int receiver, Placeholder *placeholder) {
    if (own.wanted && !own.tried) own.tried = true, share_new_memory(copies, &own.memory, UNITS * UNIT_BYTES, &own.handle);
    if (!(placeholder->has_buffer = reaches(copies, &own.memory))) return;
    placeholder->buffer = own.handle;
    if (peers[receiver].has_mapped) placeholder->unit = take_units(placeholder->bytes);
}

/* To look for notices takes a microsecond, so that is done during the copy if it can be. */
int try_bounce(const Block *block, int receiver, Placeholder *placeholder) {
    if (placeholder->bytes > MOST_BYTES) return MPI_SUCCESS;
    Copies copies = begin_copies(block->device);
    if (copies.error) return end_copies(&copies);
    placeholder->gpu = gpu_of(&copies);
    int result = MPI_SUCCESS;
    lock();
    choose_place(&copies, receiver, placeholder);
    if (placeholder->unit == NOT_BOUNCED && !(result = receive_arrived_notices())) choose_place(&copies, receiver, placeholder);
    unlock();
    if (placeholder->unit == NOT_BOUNCED) return end_copies(&copies) ?: result;
    copy_packed(&copies, block, own.memory.at + placeholder->unit * UNIT_BYTES, placeholder->bytes, FROM_BLOCK);
    lock(), result = receive_arrived_notices(), unlock();
    if ((result = end_copies(&copies) ?: result)) take_back_bounced(placeholder);
    return result;
}

int prepare_for_bounces(const Placeholder *placeholder, const Block *block) {
    Peer *sender = &peers[placeholder->sender];
    if (placeholder->bytes > MOST_BYTES || !block->device || (placeholder->has_buffer ? sender->tried : sender->asked)) return MPI_SUCCESS;
    *(placeholder->has_buffer ? &sender->tried : &sender->asked) = true;
    Copies copies = begin_copies(block->device);
    const bool answers = !copies.error && !takes_turns_with(&copies, placeholder->gpu) &&
                         (!placeholder->has_buffer || !map_shared_memory(&copies, &sender->buffer, placeholder->buffer));
    return end_copies(&copies) ?: answers ? send_notice(placeholder->sender, placeholder->has_buffer ? HAS_MAPPED : ASKS) : MPI_SUCCESS;
}

/* This serves a block that the context of the mapping cannot write, and maps the buffer again if that context has gone. */
static int receive_through_host(const Placeholder *placeholder, SharedMemory *buffer, const Block *block, size_t bytes) {
    Staging *staging = NULL;
    int result = take_staging(bytes, &staging);
    if (result) return result;
    Copies copies = begin_copies_near(buffer);
    if (!copies.error && !reaches(&copies, buffer) && map_shared_memory(&copies, buffer, placeholder->buffer))
        copies.result = fail(MPI_ERR_OTHER, "the message is lost, because both its sender and its receiver have reset their GPUs");
    else copy_rows(&copies, staging->at, 0, buffer->at + placeholder->unit * UNIT_BYTES, 0, bytes, 1);
    result = end_copies(&copies) ?: copy_staged(block, staging, bytes, TO_BLOCK);
    return_staging(staging);
    return result;
}

int receive_bounced(const Placeholder *placeholder, const Block *block) {
    SharedMemory *buffer = &peers[placeholder->sender].buffer;
    const size_t bytes = LESSER(placeholder->bytes, bytes_of(block));
    Copies copies = begin_copies(block->device);
    const bool straight = reaches(&copies, buffer) && is_describable(block);
    if (straight) copy_packed(&copies, block, buffer->at + placeholder->unit * UNIT_BYTES, bytes, TO_BLOCK);
    const int result = end_copies(&copies) ?: straight ? MPI_SUCCESS : receive_through_host(placeholder, buffer, block, bytes);
    return send_notice(placeholder->sender, placeholder->unit) ?: result;
}
