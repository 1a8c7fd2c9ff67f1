/* Copies the data of any datatype between the host and any memory. */
#include "memory.h"

/* From MPI_BOTTOM, any part of a datatype may be in either kind of memory. */
static const void *find_device_run(MPI_Datatype handle) {
    Type *type = retain_type(handle);
    const Layout *layout = layout_of(type);
    const char *found = NULL;
    for (const Run *run = layout->runs; run < layout->runs + layout->length && !found; run++) {
        const char *first = (const char *)run->offset, *last = first + (run->count - 1) * run->stride + run->length - 1;
        found = is_device_address(first) ? first : is_device_address(last) ? last : NULL;
    }
    release_type(type);
    return found;
}

const void *find_device_data(const void *buf, MPI_Count count, MPI_Datatype type) {
    MPI_Count lb, extent;
    if (buf == MPI_IN_PLACE || bytes_in(count, type) == 0 || PMPI_Type_get_true_extent_x(type, &lb, &extent)) return NULL;
    const char *first = (const char *)buf + lb;
    return is_device_address(first) ? first : buf == MPI_BOTTOM ? find_device_run(type) : NULL;
}

Block open_block(const void *buf, MPI_Count count, MPI_Datatype type, const void *device) {
    /* The type of an empty block need not be a real one. */
    return bytes_in(count, type) ? (Block){(char *)buf, count, retain_type(type), device} : (Block){0};
}

void close_block(Block *block) {
    if (block->type) release_type(block->type);
    *block = (Block){0};
}

bool is_dense(const Block *block, char **first) {
    *first = block->at;
    if (!block->type) return true;
    const Layout *layout = layout_of(block->type);
    *first += layout->runs[0].offset;
    return layout->length == 1 && layout->runs[0].count == 1 && (block->count == 1 || layout->extent == block->type->size);
}

bool spans_allocations(const Block *block) {
    if (!block->device) return false;
    const Layout *layout = layout_of(block->type);
    if (layout->element == block->type->handle) return false;
    const MPI_Aint to_last = (block->count - 1) * layout->extent;
    const char *first = block->at + layout->true_lb + LESSER(to_last, 0);
    const Allocation own = allocation_of(first);
    return own.bytes == 0 || first + layout->true_extent + labs(to_last) > own.start + own.bytes;
}

/* One copy between a block and host memory. */
typedef struct {
    Copies *copies;
    char *at, *host;
    bool packed;
    Direction direction;
    bool spans_allocations;
} Copy;

static void copy_in_allocation(const Copy *copy, char *own, MPI_Aint pitch, char *host, MPI_Aint host_pitch, size_t width, size_t rows) {
    if (copy->direction == TO_BLOCK) copy_rows(copy->copies, own, pitch, host, host_pitch, width, rows);
    else copy_rows(copy->copies, host, host_pitch, own, pitch, width, rows);
}

/* Allocations of one size lie at even distances, or side by side, so a run or even a row may go from one into the next. */
static void copy_by_allocation(const Copy *copy, char *own, MPI_Aint pitch, char *host, MPI_Aint host_pitch, size_t width, size_t rows) {
    for (size_t taken; rows > 0; rows -= taken, own += (MPI_Aint)taken * pitch, host += (MPI_Aint)taken * host_pitch) {
        const Allocation in = allocation_of(own);
        const size_t room = in.bytes ? (size_t)(in.start + in.bytes - own) : width;
        taken = 1;
        if (in.bytes && room >= width && pitch != 0) taken = LESSER(rows, 1 + (pitch > 0 ? room - width : (size_t)(own - in.start)) / (size_t)labs(pitch));
        copy_in_allocation(copy, own, pitch, host, host_pitch, LESSER(width, room), taken);
        if (room < width) copy_by_allocation(copy, own + room, 0, host + room, 0, width - room, 1);
    }
}

/* Copies rows that begin at `offset` in the block, and at `position` in its data. `step` is their pitch in the data. */
static void copy_run(const Copy *copy, MPI_Aint offset, MPI_Aint pitch, size_t position, size_t step, size_t width, size_t rows) {
    if (width == 0 || rows == 0) return;
    char *own = copy->at + offset, *host = copy->host + (copy->packed ? (MPI_Aint)position : offset);
    MPI_Aint host_pitch = copy->packed ? (MPI_Aint)step : pitch;
    (copy->spans_allocations ? copy_by_allocation : copy_in_allocation)(copy, own, pitch, host, host_pitch, width, rows);
}

/* Copies the first `whole` elements. A run of them has two dimensions, of which the longer gives the rows. */
static void copy_elements(const Copy *copy, const Layout *layout, size_t size, size_t whole) {
    size_t position = 0;
    for (const Run *run = layout->runs; run < layout->runs + layout->length; position += run->length * run->count, run++)
        if (run->count < whole)
            for (size_t i = 0; i < run->count; i++)
                copy_run(copy, run->offset + i * run->stride, layout->extent, position + i * run->length, size, run->length, whole);
        else
            for (size_t i = 0; i < whole; i++)
                copy_run(copy, run->offset + i * layout->extent, run->stride, position + i * size, run->length, run->length, run->count);
}

/* Copies the first `rest` bytes of one more element, since a short message may end anywhere. */
static void copy_rest(const Copy *copy, const Layout *layout, size_t size, size_t whole, size_t rest) {
    size_t position = 0;
    for (const Run *run = layout->runs; position < rest; position += run->length * run->count, run++) {
        size_t part = LESSER(rest - position, run->length * run->count), rows = part / run->length, start = whole * size + position;
        MPI_Aint offset = run->offset + whole * layout->extent;
        copy_run(copy, offset, run->stride, start, run->length, run->length, rows);
        copy_run(copy, offset + rows * run->stride, 0, start + rows * run->length, 0, part % run->length, 1);
    }
}

/* Returns commsvc's datatype if its kernel is quicker than the driver's copies, which cost microseconds each. */
static commsvc_datatype_t type_for_kernel(const Copies *copies, const Block *block, size_t whole) {
    enum { MOST_COPIES = 8 };
    if (!copies->stream || copies->error || copies->result) return 0;
    const Layout *layout = layout_of(block->type);
    size_t calls = 0;
    for (size_t i = 0; i < layout->length && calls <= MOST_COPIES; i++) calls += LESSER(layout->runs[i].count, whole);
    return calls > MOST_COPIES ? translate_block(block) : 0;
}

void copy_packed(Copies *copies, const Block *block, char *packed, size_t bytes, Direction direction) {
    if (bytes == 0) return;
    const Copy copy = {copies, block->at, packed, true, direction, spans_allocations(block)};
    const size_t size = block->type->size, whole = bytes / size;
    const commsvc_datatype_t type = type_for_kernel(copies, block, whole);
    if (!type) copy_elements(&copy, layout_of(block->type), size, whole);
    else if (direction == TO_BLOCK) copies->result = from_commsvc(library.unpack(packed, bytes, block->at, whole, type, stream_of(copies)));
    else copies->result = from_commsvc(library.pack(block->at, whole, type, packed, bytes, stream_of(copies)));
    copy_rest(&copy, layout_of(block->type), size, whole, bytes % size);
}

/* The kernel needs the data without gaps, so the host packs or unpacks the twin. */
static int copy_alike_by_kernel(const Block *block, char *twin, Direction direction) {
    const Block on_host = {twin, block->count, block->type, NULL};
    Staging *packed = NULL;
    int result = take_staging(bytes_of(block), &packed) ?: copy_staged(direction == TO_BLOCK ? &on_host : block, packed, bytes_of(block), FROM_BLOCK)
              ?: copy_staged(direction == TO_BLOCK ? block : &on_host, packed, bytes_of(block), TO_BLOCK);
    return_staging(packed);
    return result;
}

void copy_alike(Copies *copies, const Block *block, char *twin, Direction direction) {
    if (!block->type) return;
    if (type_for_kernel(copies, block, block->count)) copies->result = copy_alike_by_kernel(block, twin, direction);
    else copy_elements(&(Copy){copies, block->at, twin, false, direction, spans_allocations(block)}, layout_of(block->type), block->type->size, block->count);
}

int copy_staged(const Block *block, Staging *staging, size_t bytes, Direction direction) {
    if (bytes == 0) return MPI_SUCCESS;
    if (direction == FROM_BLOCK && bytes == bytes_of(block) && is_short_read(block)) return read_short(block, staging->at);
    Copies copies = begin_staged_copies(staging, block->device);
    copy_packed(&copies, block, staging->at, bytes, direction);
    return end_copies(&copies);
}
