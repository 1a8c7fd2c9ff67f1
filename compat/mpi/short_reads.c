/* Copies of a few bytes from a device to the host, as for the sum of a dot product.
 *
 * Such data lands about 3 us before a wait for its stream would return. So it goes to a pinned slot that is full of a marker, and the thread
 * polls that. A byte that differs from the marker has its final value. If the data itself has the marker, the thread waits for the stream after all.
 *
 * A copy may still write a byte again after that. So reads take two slots in turns, and by the stream's order a slot's last copy has ended. */
#include "memory.h"

#include <unistd.h>

enum { SLOT_BYTES = 32, MARKER = 0xa5 };

/* In seconds. A copy that takes longer is behind other work. */
static const double patience = 20e-6;

static size_t bytes_landed(const volatile unsigned char *slot, size_t bytes) {
    size_t landed = 0;
    for (size_t i = 0; i < bytes; i++) landed += slot[i] != MARKER;
    return landed;
}

static bool await_landing(const unsigned char *slot, size_t bytes) {
    for (const double deadline = seconds_now() + patience; !bytes_landed(slot, bytes) && seconds_now() < deadline;) {}
    const bool landed = bytes_landed(slot, bytes) == bytes;
    /* The caller's plain reads of the slot must not come before these. */
    atomic_thread_fence(memory_order_acquire);
    return landed;
}

/* If the page cannot be pinned, each copy is merely slower. */
static unsigned char *new_slots(void) {
    const size_t page = getpagesize();
    unsigned char *memory = allocate(2 * page), *slots = memory + -(uintptr_t)memory % page;
    return pin(slots, page), slots;
}

bool is_short_read(const Block *block) { return block->device && bytes_of(block) <= SLOT_BYTES && is_dense(block, &(char *){NULL}); }

int read_short(const Block *block, char *to) {
    const size_t bytes = bytes_of(block);
    Copies copies = begin_copies(block->device);
    ReadSlots *own = copies.error ? NULL : read_slots_of(&copies);
    if (!own || atomic_exchange(&own->taken, true)) return copy_packed(&copies, block, to, bytes, FROM_BLOCK), end_copies(&copies);
    if (!own->at) own->at = new_slots();
    unsigned char *slot = memset(own->at + own->turn * SLOT_BYTES, MARKER, bytes);
    copy_packed(&copies, block, (char *)slot, bytes, FROM_BLOCK);
    if (!copies.error && !copies.result && await_landing(slot, bytes)) copies.enqueued = false;
    const int result = end_copies(&copies);
    if (!result) memcpy(to, slot, bytes), own->turn = !own->turn;
    own->taken = false;
    return result;
}
