/* Bounce buffers: messages from a device that need neither the sidecar nor a mapping of the program's memory.
 *
 * The sender copies a message into some units of a buffer of its own, and is done. The placeholder names the place. The receiver
 * copies from there, and frees the units. A rank has two buffers:
 *
 * - Short messages go through host memory that the node's ranks share, which spares them the MPI's copy from one rank to the other.
 * - Long ones go through device memory, which its peers map once and for good. Two copies there take less time than the way through
 *   the sidecar, unless the message is very long, or the two ranks take turns on a GPU and each copy costs a turn. After a pair's
 *   first message the receiver asks for the buffer, and with the second it maps that. Only then is it used, since a sender cannot
 *   take a message back. The two copies overlap, as fills.c describes. That would make those through the host slower.
 *
 * The memory stays until its context or the process ends, because freeing, unmapping and unpinning block while any stream waits. */
#include "messages.h"

enum { UNITS = 64, HOST_UNIT_BYTES = 32 << 10, DEVICE_UNIT_BYTES = 512 << 10, MOST_BYTES = 8 << 20, MOST_RANKS = 1024 };

typedef enum { HOST_BUFFER, DEVICE_BUFFER, BUFFERS } Kind;

static const size_t unit_bytes[BUFFERS] = {HOST_UNIT_BYTES, DEVICE_UNIT_BYTES};

/* A rank's part of the node's segment. It is whole pages of any size, since pages are what is pinned. */
typedef union {
    struct {
        char host_buffer[UNITS * HOST_UNIT_BYTES];
        _Atomic uint32_t flags[UNITS];  /* of the device buffer, by a message's first unit */
        _Atomic uint64_t busy[BUFFERS]; /* sets of units, to which only the owner adds */
        _Alignas(64) atomic_bool gets_placeholders;
        atomic_bool wanted, mapped_by[MOST_RANKS]; /* of the device buffer */
    };
    char pages[UNITS * HOST_UNIT_BYTES + (64 << 10)];
} Shared;

/* What this process has of a rank, itself included. */
typedef struct {
    SharedMemory device_buffer;
    bool asked, tried;         /* for that, and to map it */
    bool pinned, pinned_flags; /* the host buffer and the rest, or at least that was tried */
} Peer;

static Shared *shared, *own; /* NULL if the ranks cannot share memory */
const atomic_bool *gets_placeholders = &(const atomic_bool){true};

/* The lock guards these. */
static Peer *peers;
static struct {
    SharedMemory memory;
    IpcHandle handle;
    bool tried;
} device_buffer;

int start_bounce_buffers(MPI_Comm node, int rank, int size) {
    const int result = size > MOST_RANKS ? MPI_SUCCESS : share_segment(node, size * sizeof *shared, (void **)&shared);
    if (shared) own = &shared[rank], gets_placeholders = &own->gets_placeholders, peers = allocate(size * sizeof *peers);
    return result;
}

static Kind kind_of(const Placeholder *placeholder) { return placeholder->bytes > SHORT_BYTES ? DEVICE_BUFFER : HOST_BUFFER; }

static uint64_t units_of(const Placeholder *placeholder, int first) {
    const size_t each = unit_bytes[kind_of(placeholder)], count = (placeholder->bytes + each - 1) / each;
    return first + count > UNITS ? 0 : ((UINT64_C(1) << count) - 1) << first;
}

static char *place_in(char *buffer, const Placeholder *placeholder) { return buffer + placeholder->unit * unit_bytes[kind_of(placeholder)]; }

/* Takes the first of enough free units in a row, if there are any. It needs the lock. */
static void take_units(Placeholder *placeholder) {
    _Atomic uint64_t *busy = &own->busy[kind_of(placeholder)];
    const uint64_t before = *busy;
    for (uint64_t first = 0, units; (units = units_of(placeholder, first)); first++)
        if (!(before & units)) {
            *busy |= units;
            placeholder->unit = first;
            return;
        }
}

/* Every copy from the units has ended by now, so their owner may write them as soon as it sees this. */
void free_units(const Placeholder *placeholder) { shared[placeholder->sender].busy[kind_of(placeholder)] &= ~units_of(placeholder, placeholder->unit); }

/* Pins memory in the first series of copies that is on a device. This and the next two need the lock. */
static void pin_once(bool *tried, const Copies *copies, void *at, size_t bytes) {
    if (!*tried && copies->stream && !copies->error) *tried = true, pin(at, bytes);
}

static char *host_buffer_of(int rank, const Copies *copies) {
    pin_once(&peers[rank].pinned, copies, shared[rank].host_buffer, sizeof shared->host_buffer);
    return shared[rank].host_buffer;
}

static Flag flag_of(const Placeholder *placeholder, const Copies *copies) {
    Shared *sender = &shared[placeholder->sender];
    pin_once(&peers[placeholder->sender].pinned_flags, copies, sender->flags, sizeof *sender - sizeof sender->host_buffer);
    return (Flag){&sender->flags[placeholder->unit], (uint32_t)placeholder->tag * STAGES};
}

/* Fills in the placeholder, and returns the buffer if the receiver can read that. It needs the lock. */
static char *offer_device_buffer(const Copies *copies, int receiver, Placeholder *placeholder) {
    if (own->wanted && !device_buffer.tried)
        device_buffer.tried = true, share_new_memory(copies, &device_buffer.memory, UNITS * DEVICE_UNIT_BYTES, &device_buffer.handle);
    placeholder->gpu = gpu_of(copies), placeholder->buffer = device_buffer.handle, placeholder->has_buffer = reaches(copies, &device_buffer.memory);
    return placeholder->has_buffer && own->mapped_by[receiver] ? device_buffer.memory.at : NULL;
}

int try_bounce(const Block *block, int receiver, Placeholder *placeholder, Fill *fill) {
    if (!shared) return MPI_SUCCESS;
    /* The MPI's delivery of the placeholder makes this visible. */
    if (!shared[receiver].gets_placeholders) shared[receiver].gets_placeholders = true;
    if (placeholder->bytes > MOST_BYTES) return MPI_SUCCESS;
    Copies copies = begin_copies(block->device);
    if (copies.error) return end_copies(&copies);
    lock();
    char *buffer = kind_of(placeholder) == HOST_BUFFER ? host_buffer_of(placeholder->sender, &copies) : offer_device_buffer(&copies, receiver, placeholder);
    if (buffer) take_units(placeholder);
    const Flag flag = placeholder->unit != NOT_BOUNCED && kind_of(placeholder) == DEVICE_BUFFER ? flag_of(placeholder, &copies) : (Flag){0};
    unlock();
    if (placeholder->unit != NOT_BOUNCED && !flag.word) copy_packed(&copies, block, place_in(buffer, placeholder), placeholder->bytes, FROM_BLOCK);
    const int result = flag.word ? begin_fill(fill, copies, flag, block, place_in(buffer, placeholder)) : end_copies(&copies);
    if (result && placeholder->unit != NOT_BOUNCED) free_units(placeholder);
    return result;
}

int prepare_for_bounces(const Placeholder *placeholder, const Block *block) {
    if (!shared || placeholder->bytes > MOST_BYTES || !block->device) return MPI_SUCCESS;
    Peer *sender = &peers[placeholder->sender];
    bool *done = placeholder->has_buffer ? &sender->tried : &sender->asked;
    if (*done) return MPI_SUCCESS;
    *done = true;
    Copies copies = begin_copies(block->device);
    if (copies.error || takes_turns_with(&copies, placeholder->gpu)) return end_copies(&copies);
    if (!placeholder->has_buffer) {
        shared[placeholder->sender].wanted = true;
    } else if (!map_shared_memory(&copies, &sender->device_buffer, placeholder->buffer)) {
        layer.maps_bounce_buffers = true;
        shared[placeholder->sender].mapped_by[own - shared] = true;
    }
    return end_copies(&copies);
}

/* This serves a block that the context of the mapping cannot write, and maps the buffer again if that context has gone. */
static int receive_through_host(const Placeholder *placeholder, SharedMemory *buffer, const Block *block, size_t bytes) {
    Staging *staging = NULL;
    int result = take_staging(bytes, &staging);
    if (result) return result;
    Copies copies = begin_copies_near(buffer);
    if (!copies.error && !reaches(&copies, buffer) && map_shared_memory(&copies, buffer, placeholder->buffer))
        copies.result = fail(MPI_ERR_OTHER, "the message is lost, because both its sender and its receiver have reset their GPUs");
    else copy_rows(&copies, staging->at, 0, place_in(buffer->at, placeholder), 0, bytes, 1);
    result = end_copies(&copies) ?: copy_staged(block, staging, bytes, TO_BLOCK);
    return_staging(staging);
    return result;
}

static bool receive_from_device(const Placeholder *placeholder, const Block *block, size_t bytes, Copies *copies) {
    SharedMemory *mapped = &peers[placeholder->sender].device_buffer;
    const Flag flag = flag_of(placeholder, copies);
    const Stage stage = stage_of(flag);
    if (stage == FILL_FAILED) return copies->result = fail(MPI_ERR_OTHER, "the message is lost, because CUDA has failed in its sender"), true;
    if (!reaches(copies, mapped) || !is_describable(block)) {
        if (stage == FILLED) *copies = (Copies){.result = end_copies(copies) ?: receive_through_host(placeholder, mapped, block, bytes)};
        return stage == FILLED;
    }
    /* Only a single copy of the driver's goes behind a wait. Many could fill the stream, and a kernel's first launch would block. */
    const bool waits = stage == FILLING && is_dense(block, &(char *){NULL}) && enqueue_wait_for_fill(copies, flag);
    if (waits || stage == FILLED) copy_packed(copies, block, place_in(mapped->at, placeholder), bytes, TO_BLOCK);
    return waits ? settle_wait_for_fill(flag) : stage == FILLED;
}

bool receive_bounced(const Placeholder *placeholder, const Block *block, Copies *copies) {
    const size_t bytes = LESSER(placeholder->bytes, bytes_of(block));
    bool filled = true;
    if (copies->stream) resume_copies(copies);
    else *copies = begin_copies(block->device);
    if (kind_of(placeholder) == DEVICE_BUFFER) filled = receive_from_device(placeholder, block, bytes, copies);
    else copy_packed(copies, block, place_in(host_buffer_of(placeholder->sender, copies), placeholder), bytes, TO_BLOCK);
    return leave_copies(copies), filled;
}
