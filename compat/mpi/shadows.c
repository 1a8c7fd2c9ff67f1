/* Stand-ins on the host for device buffers, for calls in which the MPI must see the buffer's own layout. */
#include "memory.h"

int open_shadow_of_blocks(Shadow *shadow, const void *buf, Block *blocks, int length) {
    /* The MPI may copy the padding after the last element too, and a user's operator expects the buffer's alignment. */
    enum { ALIGNMENT = 64 };
    shadow->at = (void *)buf, shadow->buf = buf, shadow->blocks = blocks, shadow->length = length;
    shadow->device = shadow->staging = NULL;
    for (int i = 0; i < length; i++) shadow->device = shadow->device ?: blocks[i].device;
    if (!shadow->device) return MPI_SUCCESS;

    uintptr_t start = UINTPTR_MAX, end = 0;
    for (const Block *block = blocks; block < blocks + length; block++) {
        if (!block->type) continue;
        const Layout *layout = layout_of(block->type);
        MPI_Count to_last = (block->count - 1) * layout->extent; /* an extent may be negative */
        uintptr_t first = (uintptr_t)block->at + layout->true_lb + LESSER(to_last, 0), after = first + layout->true_extent + llabs(to_last);
        start = LESSER(start, first), end = after > end ? after : end;
    }
    start -= start % ALIGNMENT;
    int result = take_staging(end - start + sizeof(long double), &shadow->staging);
    if (!result) shadow->at = (void *)((uintptr_t)shadow->staging->at - (start - (uintptr_t)buf));
    return result;
}

int open_shadow(Shadow *shadow, const void *buf, MPI_Count count, MPI_Datatype type) {
    const void *device = on_device(buf, count, type);
    shadow->only = device ? open_block(buf, count, type, device) : (Block){0};
    return open_shadow_of_blocks(shadow, buf, &shadow->only, 1);
}

int open_filled_shadow(Shadow *shadow, const void *buf, MPI_Count count, MPI_Datatype type) {
    return open_shadow(shadow, buf, count, type) ?: copy_shadow(shadow, FROM_BLOCK);
}

static char *twin_of(const Shadow *shadow, const char *at) { return (char *)((uintptr_t)shadow->at + ((uintptr_t)at - (uintptr_t)shadow->buf)); }

int copy_shadow(const Shadow *shadow, Direction direction) {
    char *first;
    if (!shadow->staging) return MPI_SUCCESS;
    if (direction == FROM_BLOCK && shadow->length == 1 && is_short_read(shadow->blocks) && is_dense(shadow->blocks, &first))
        return read_short(shadow->blocks, twin_of(shadow, first));
    Copies copies = begin_staged_copies(shadow->staging, shadow->device);
    for (const Block *block = shadow->blocks; block < shadow->blocks + shadow->length; block++) copy_alike(&copies, block, twin_of(shadow, block->at), direction);
    return end_copies(&copies);
}

void close_shadow(Shadow *shadow) {
    for (int i = 0; i < shadow->length; i++) close_block(&shadow->blocks[i]);
    if (shadow->blocks != &shadow->only) free(shadow->blocks);
    return_staging(shadow->staging);
    *shadow = (Shadow){0};
}
