/* Packs any datatype in any memory. The MPI knows the layouts, but may only be given host memory. */
#include <limits.h>
#include <stdlib.h>
#include <string.h>

#include "layer.h"

/* MPI_Pack counts bytes in an int, so a long block takes several calls. */
static int convert(const Block *block, char *at, char *packed, bool unpacking) {
    const Type *type = &block->type;
    if (type->size > INT_MAX)
        return library.set_last_error(COMMSVC_ERR_UNSUPPORTED, "one element of the datatype has 2 GiB or more, and gaps: pass several smaller ones");
    for (MPI_Count done = 0, most = INT_MAX / type->size; done < block->count; done += most) {
        int count = block->count - done < most ? block->count - done : most, bytes = count * type->size, position = 0;
        char *elements = at + done * type->extent, *data = packed + done * type->size;
        int result = unpacking ? PMPI_Unpack(data, bytes, &position, elements, count, type->handle, MPI_COMM_SELF)
                               : PMPI_Pack(elements, count, type->handle, data, bytes, &position, MPI_COMM_SELF);
        if (result || position != bytes) return library.set_last_error(COMMSVC_ERR_ARG, "the MPI cannot pack the datatype: is it committed?");
    }
    return COMMSVC_SUCCESS;
}

/* The range of a block's bytes, relative to its address. An extent may be negative. */
static MPI_Count span_of(const Block *block, MPI_Count *lowest) {
    MPI_Count to_last = (block->count - 1) * block->type.extent;
    *lowest = block->type.true_lb + (to_last < 0 ? to_last : 0);
    return block->type.true_extent + llabs(to_last);
}

int make_shadow(const void *buf, const Block *blocks, int length, Shadow *shadow) {
    *shadow = (Shadow){.host = (char *)buf};
    uintptr_t start = UINTPTR_MAX, end = 0;
    for (const Block *block = blocks; block < blocks + length; block++) {
        if (bytes_of(block) == 0) continue;
        MPI_Count lowest, span = span_of(block, &lowest);
        uintptr_t first = (uintptr_t)block->at + lowest;
        if (first < start) start = first;
        if (first + span > end) end = first + span;
    }
    if (end == 0) return COMMSVC_SUCCESS;
    int kind, code = library.memory_kind((void *)start, &kind);
    if (code || kind == COMMSVC_MEMORY_HOST) return code;
    /* The MPI may copy the padding after the last element too. */
    if (!(shadow->allocation = malloc(end - start + sizeof(long double)))) return out_of_memory();
    shadow->host = shadow->allocation - (start - (uintptr_t)buf);
    shadow->device = (char *)buf;
    return COMMSVC_SUCCESS;
}

/* Runs of bytes at even distances, which one message can copy. */
typedef struct {
    size_t start, length, count, stride;
} Runs;

static int copy_runs(const Member *member, const char *from, char *to, Runs runs) {
    commsvc_datatype_t type;
    int code = library.type_hvector(runs.count, runs.length, runs.stride, COMMSVC_BYTE, &type);
    if (code) return code;
    code = library.sendrecv(from + runs.start, 1, member->rank, 0, to + runs.start, 1, type, member->rank, 0, member->comm, NULL,
                            COMMSVC_BLOCKING);
    library.type_free(&type);
    return code;
}

/* Takes the next runs of marked bytes, from *next on. Their count is 0 at the end. */
static Runs next_runs(const char *marks, size_t span, size_t *next) {
    Runs runs = {0};
    for (const char *start; (start = memchr(marks + *next, 1, span - *next)); runs.count++) {
        const char *end = memchr(start, 0, marks + span - start);
        size_t offset = start - marks, length = (end ? end : marks + span) - start;
        if (runs.count == 0) runs = (Runs){offset, length, 0, length};
        else if (length != runs.length) break;
        else if (runs.count == 1) runs.stride = offset - runs.start;
        else if (offset != runs.start + runs.count * runs.stride) break;
        *next = offset + length;
    }
    return runs;
}

static int copy_marked(const Member *member, const char *from, char *to, const char *marks, size_t span) {
    enum { MESSAGES_IN_A_GROUP = 64 };
    int code = COMMSVC_SUCCESS;
    size_t next = 0;
    for (Runs runs = next_runs(marks, span, &next); runs.count && !code;) {
        code = library.group_start();
        for (int i = 0; i < MESSAGES_IN_A_GROUP && runs.count && !code; i++, runs = next_runs(marks, span, &next))
            code = copy_runs(member, from, to, runs);
        if (code) library.group_discard();
        else code = library.group_end();
    }
    return code;
}

int copy_shadow(const Member *member, const Block *block, const Shadow *shadow, bool to_device) {
    if (!shadow->allocation || bytes_of(block) == 0) return COMMSVC_SUCCESS;
    MPI_Count lowest, span = span_of(block, &lowest);
    char *device = block->at + lowest, *host = shadow->host + (device - shadow->device);
    char *from = to_device ? host : device, *to = to_device ? device : host;
    if (block->type.plain && block->type.size == block->type.extent) return copy_runs(member, from, to, (Runs){0, span, 1, span});

    /* Kernels may be using the gaps. Unpacking ones over zeros shows which bytes are the block's. */
    char *marks = calloc(span, 1), *ones = malloc(bytes_of(block));
    int code = marks && ones ? convert(block, marks - lowest, memset(ones, 1, bytes_of(block)), true) : out_of_memory();
    if (!code) code = copy_marked(member, from, to, marks, span);
    free(marks);
    free(ones);
    return code;
}

static int transfer(const Member *member, const Block *block, char *packed, bool unpacking) {
    if (bytes_of(block) == 0) return COMMSVC_SUCCESS;
    Shadow shadow;
    int code = make_shadow(block->at, block, 1, &shadow);
    if (!code && !unpacking) code = copy_shadow(member, block, &shadow, false);
    if (!code) code = convert(block, shadow.host, packed, unpacking);
    if (!code && unpacking) code = copy_shadow(member, block, &shadow, true);
    free(shadow.allocation);
    return code;
}

int pack(const Member *member, const Block *block, char *packed) { return transfer(member, block, packed, false); }

int unpack(const Member *member, const Block *block, char *packed) { return transfer(member, block, packed, true); }
