/* Turns MPI's description of a buffer into commsvc's: the caller's memory if it can, or a packed copy. */
#include <stdlib.h>
#include <string.h>

#include "layer.h"

/* Fills in the blocks and their counts, and says whether commsvc can use them where they are. */
static bool locate(const Side *side, Unit unit, Buffer *buffer) {
    bool direct = true;
    MPI_Count next = 0;
    for (int i = 0; i < buffer->length; i++) {
        Block *block = &buffer->blocks[i];
        MPI_Datatype handle = side->types ? side->types[i] : side->type;
        block->count = side->counts.at ? number_at(side->counts, i) : side->count;
        /* The type of an empty block need not be a real one. */
        if (block->count == 0) handle = MPI_BYTE;
        block->type = i > 0 && block[-1].type.handle == handle ? block[-1].type : describe_type(handle);

        MPI_Count offset = side->displs.at ? number_at(side->displs, i) : next;
        if (!side->types) offset *= block->type.extent;
        next += block->count;
        block->at = (char *)side->buf + offset;

        size_t count = bytes_of(block) / unit.data;
        if (i == 0) buffer->count = count;
        if (buffer->counts) buffer->counts[i] = count, buffer->displs[i] = count ? offset / unit.stride : 0;
        /* From MPI_BOTTOM, the blocks may be in different kinds of memory. */
        if (count) direct &= block->type.plain && (size_t)block->count * block->type.extent == count * unit.stride && offset >= 0 && side->buf != MPI_BOTTOM;
    }
    return direct;
}

/* MPI packs a pair without its padding, and commsvc reduces it with. */
static void spread(char *data, size_t count, Unit unit) {
    while (unit.data != unit.stride && count--) memmove(data + count * unit.stride, data + count * unit.data, unit.data);
}

static void squeeze(char *data, size_t count, Unit unit) {
    for (size_t i = 0; unit.data != unit.stride && i < count; i++) memmove(data + i * unit.data, data + i * unit.stride, unit.data);
}

static bool make_room(const Side *side, int length, Buffer *buffer) {
    *buffer = (Buffer){.at = (void *)side->buf, .length = length, .blocks = &buffer->only};
    return length == 1 || (buffer->blocks = malloc(length * sizeof(Block)));
}

int find_blocks(const Side *side, int length, Buffer *buffer) {
    if (!make_room(side, length, buffer)) return out_of_memory();
    locate(side, (Unit){1, 1}, buffer);
    return COMMSVC_SUCCESS;
}

int open_buffer(const Member *member, const Side *side, int length, Unit unit, bool read, Buffer *buffer) {
    if (!make_room(side, length, buffer)) return out_of_memory();
    if (side->counts.at) {
        if (!(buffer->counts = malloc(2 * length * sizeof(size_t)))) return out_of_memory();
        buffer->displs = buffer->counts + length;
    }
    if (locate(side, unit, buffer)) return COMMSVC_SUCCESS;

    size_t total = 0;
    for (int i = 0; i < length; i++) {
        const Block *block = &buffer->blocks[i];
        if (bytes_of(block) && side->buf == NULL && block->at == NULL && block->type.true_lb == 0)
            return library.set_last_error(COMMSVC_ERR_ARG, "a buffer is NULL");
        if (buffer->displs) buffer->displs[i] = total;
        total += bytes_of(block) / unit.data;
    }
    if (!(buffer->at = buffer->packed = malloc(total * unit.stride))) return out_of_memory();
    char *next = buffer->packed;
    for (int i = 0; i < length && read; next += bytes_of(&buffer->blocks[i++])) {
        int code = pack(member, &buffer->blocks[i], next);
        if (code) return code;
    }
    if (read) spread(buffer->packed, total, unit);
    return COMMSVC_SUCCESS;
}

int write_back(const Member *member, const Buffer *buffer, Unit unit) {
    int code = COMMSVC_SUCCESS;
    char *next = buffer->packed;
    for (int i = 0; i < buffer->length && next && !code; i++) {
        size_t count = bytes_of(&buffer->blocks[i]) / unit.data;
        squeeze(next, count, unit);
        code = unpack(member, &buffer->blocks[i], next);
        next += count * unit.stride;
    }
    return code;
}

void close_buffer(Buffer *buffer) {
    if (buffer->blocks != &buffer->only) free(buffer->blocks);
    free(buffer->counts);
    free(buffer->packed);
}
