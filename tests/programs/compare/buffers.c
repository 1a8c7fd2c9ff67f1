/* A step's datatypes and buffers. */
#include <inttypes.h>

#include "program.h"

enum { GUARD = 64, PIECE_BYTES = 4 << 20 };

static _Thread_local struct buffer buffers[MAX_PENDING];
static _Thread_local commsvc_datatype_t types[MAX_TYPES];
static _Thread_local size_t buffer_count, type_count, arena_used;

commsvc_datatype_t agreed_builtin(void) {
    static const commsvc_datatype_t builtins[] = {COMMSVC_BYTE,    COMMSVC_INT16,   COMMSVC_INT32,
                                                  COMMSVC_FLOAT32, COMMSVC_FLOAT64, COMMSVC_COMPLEX128};
    return builtins[agreed(LENGTH(builtins))];
}

size_t agreed_elements(commsvc_datatype_t builtin, int large) {
    size_t size = plain_layout(builtin).extent;
    if (large) return PIECE_BYTES / size + 24 * (1 + agreed(1000));
    switch (agreed(8)) {
    case 0: return agreed(2);
    case 1: return COMMSVC_EAGER_BYTES / size - 1 + agreed(3);
    case 2: return (COMMSVC_EAGER_BYTES + agreed(100000)) / size / 24 * 24;
    case 3:
    case 4: return 24 * (1 + agreed(100));
    default: return 1 + agreed(48);
    }
}

struct layout plain_layout(commsvc_datatype_t builtin) {
    struct layout layout = {builtin, 1, 0, 0};
    OK(commsvc_type_extent(builtin, &layout.extent));
    layout.alignment = layout.extent;
    return layout;
}

static size_t own_divisor(size_t n) {
    size_t divisor = 1 + own(12);
    while (n % divisor) divisor--;
    return divisor;
}

static struct layout keep(struct layout made, const char *what, size_t count, size_t length) {
    size_t size, true_extent;
    ptrdiff_t lower, true_lower;
    OK(commsvc_type_size(made.type, &size));
    OK(commsvc_type_extent(made.type, &made.extent));
    OK(commsvc_type_bounds(made.type, &lower, &true_lower, &true_extent));
    note("%s of %zu by %zu: size %zu, extent %zu from %td, data %zu from %td", what, count, length, size, made.extent, lower,
         true_extent, true_lower);
    EXPECT(type_count < LENGTH(types));
    types[type_count++] = made.type;
    return made;
}

/* Blocks in any order, with gaps, from an indexed type or a struct. The result is resized to start at its buffer. */
static struct layout own_irregular(struct layout old, size_t elements) {
    enum { MOST = 12 };
    size_t total = own_divisor(elements / old.elements), lengths[MOST] = {0}, count = 1 + own(MOST), end = 0;
    ptrdiff_t displs[MOST];
    commsvc_datatype_t olds[MOST], bare;
    int by_bytes = own(2);
    for (size_t i = 0; i < total; i++) lengths[own(count)]++;
    for (size_t i = 0, first = own(count), backwards = own(2); i < count; i++) {
        size_t block = (first + (backwards ? count - i : i)) % count;
        end += lengths[block] && own(2);
        displs[block] = end * (by_bytes ? old.extent : 1), olds[block] = old.type;
        end += lengths[block];
    }
    if (by_bytes) OK(commsvc_type_struct(count, lengths, displs, olds, &bare));
    else OK(commsvc_type_indexed(count, lengths, displs, old.type, &bare));
    struct layout made = {bare, total * old.elements, 0, old.alignment};
    keep(made, by_bytes ? "struct" : "indexed", count, total);
    OK(commsvc_type_resized(bare, 0, end * old.extent, &made.type));
    return keep(made, "resized", 1, end);
}

static struct layout own_subarray(struct layout old, size_t elements) {
    size_t left = elements / old.elements, lengths[2] = {own_divisor(left)}, sizes[2], starts[2];
    lengths[1] = own_divisor(left / lengths[0]);
    for (int d = 0; d < 2; d++) sizes[d] = lengths[d] + own(lengths[d] / 3 + 1), starts[d] = own(sizes[d] - lengths[d] + 1);
    struct layout made = {0, lengths[0] * lengths[1] * old.elements, 0, old.alignment};
    OK(commsvc_type_subarray(2, sizes, lengths, starts, own(2) ? COMMSVC_ORDER_C : COMMSVC_ORDER_FORTRAN, old.type, &made.type));
    return keep(made, "subarray", lengths[0], lengths[1]);
}

/* A gap is at most as long as a block, so each level at most doubles the room that is needed. */
static struct layout own_vector(struct layout old, size_t elements, int outermost) {
    size_t left = elements / old.elements, length = own_divisor(left);
    size_t count = outermost && left && own(2) ? left / length : own_divisor(left / length);
    struct layout made = {0, count * length * old.elements, 0, old.alignment};
    if (own(2)) {
        OK(commsvc_type_vector(count, length, length + own(length + 1), old.type, &made.type));
    } else {
        size_t gap = own(length + 1) * old.alignment;
        OK(commsvc_type_hvector(count, length, length * old.extent + gap, old.type, &made.type));
    }
    return keep(made, "vector", count, length);
}

struct layout own_layout(commsvc_datatype_t builtin, size_t elements) {
    struct layout layout = plain_layout(builtin);
    for (size_t levels = own(2) ? 0 : 1 + own(2); levels > 0; levels--) {
        size_t kind = own(4);
        layout = kind == 0 ? own_irregular(layout, elements) : kind == 1 ? own_subarray(layout, elements) : own_vector(layout, elements, levels == 1);
    }
    return layout;
}

static struct buffer *place(struct layout layout, size_t count, uint64_t pattern) {
    EXPECT(buffer_count < LENGTH(buffers));
    struct buffer *b = &buffers[buffer_count++];
    *b = (struct buffer){.part = self.arena + arena_used, .guard = GUARD + pattern % 4 * layout.alignment};
    b->defined = b->bytes = count * layout.extent;
    b->total = (b->guard + b->bytes + GUARD + 15) / 16 * 16;
    EXPECT((arena_used += b->total) <= ARENA_BYTES);
    for (size_t at = 0; at < b->total; at += 8) memcpy(b->part + at, &(uint64_t){next_random(&pattern)}, 8);
    return b;
}

static struct buffer *publish(struct buffer *b) {
    memcpy(b->after, b->part + b->guard + b->bytes, sizeof b->after);
    b->data = upload(b->part, b->total) + b->guard;
    return b;
}

struct buffer *patterned_buffer(struct layout layout, size_t count, uint64_t pattern) {
    return publish(place(layout, count, pattern));
}

struct buffer *host_buffer(struct layout layout, size_t count) {
    struct buffer *b = place(layout, count, own(SIZE_MAX));
    memcpy(b->after, b->part + b->guard + b->bytes, sizeof b->after);
    b->data = b->part + b->guard;
    return b;
}

/* Logical operators get only 0 and 1, because MPI hands back a lone rank's input as it is. */
static int exact_value(commsvc_op_t op, unsigned char random) {
    switch (op) {
    case COMMSVC_LAND: return random % 8 != 0;
    case COMMSVC_LOR: return random % 8 == 0;
    case COMMSVC_LXOR: return random % 2;
    case COMMSVC_PROD: return random % 4 - 1;
    default: return random % 15 - 7;
    }
}

/* Replaces a random element. A pair's padding becomes 0, so it does not matter who copies it. */
static void make_exact(char *element, struct layout layout, commsvc_op_t op) {
    int value = exact_value(op, (unsigned char)element[0]), other = element[layout.extent - 1] & 7;
    memset(element, 0, layout.extent);
#define VALUE(T, x) memcpy(element, &(T){x}, sizeof(T))
#define PAIR(T, Second) VALUE(T, value), memcpy(element + sizeof(T), &(Second){other}, sizeof(Second))
    switch (layout.type) {
    case COMMSVC_FLOAT32: VALUE(float, value); break;
    case COMMSVC_FLOAT64: VALUE(double, value); break;
    case COMMSVC_COMPLEX64: PAIR(float, float); break;
    case COMMSVC_COMPLEX128: PAIR(double, double); break;
    case COMMSVC_FLOAT32_INT32: PAIR(float, int32_t); break;
    case COMMSVC_FLOAT64_INT32: PAIR(double, int32_t); break;
    case COMMSVC_INT32_INT32: PAIR(int32_t, int32_t); break;
    case COMMSVC_INT64_INT32: PAIR(int64_t, int32_t); break;
    case COMMSVC_UINT8:
    case COMMSVC_UINT16:
    case COMMSVC_UINT32:
    case COMMSVC_UINT64: VALUE(uint8_t, abs(value)); break;
    default: memcpy(element, &(int64_t){value}, layout.extent);
    }
}

struct buffer *new_buffer(struct layout layout, size_t count, commsvc_op_t op) {
    struct buffer *b = place(layout, count, own(SIZE_MAX));
    for (size_t i = 0; op && i < count; i++) make_exact(b->part + b->guard + i * layout.extent, layout, op);
    return publish(b);
}

void fetch_buffers(void) {
    /* The copies of a receive with gaps may have filled the stream that its truncation holds. */
    if (self.truncates) self.truncates = 0, now();
    for (struct buffer *b = buffers; b < buffers + buffer_count; b++) download(b->part, b->data - b->guard, b->total);
    now();
}

uint64_t checksum(const struct buffer *b) {
    /* Two checksums that differ would not say which library overran the buffer. */
    EXPECT(memcmp(b->after, b->part + b->guard + b->bytes, sizeof b->after) == 0);
    memset(b->part + b->guard + b->defined, 0, b->bytes - b->defined);
    uint64_t sum = 0, word;
    for (size_t at = 0; at < b->total; at += 8) {
        memcpy(&word, b->part + at, 8);
        sum = (sum ^ word) * 0xd6e8feb86659fd93;
        sum ^= sum >> 29;
    }
    return sum;
}

void log_buffers(void) {
    for (size_t i = 0; i < buffer_count; i++)
        if (!buffers[i].unlisted) note("buffer %zu of %zu bytes: %016" PRIx64, i, buffers[i].bytes, checksum(&buffers[i]));
    for (size_t i = 0; i < type_count; i++) OK(commsvc_type_free(&types[i]));
    buffer_count = type_count = arena_used = 0;
}
