/* The CPU's copy between two layouts. It moves equal pieces at constant distances for as long as
 * both sides allow, so that a face of an array is a tight loop of loads and stores. */
#include <string.h>

#include "cpu.h"

typedef struct {
    const strided_side *side;
    uintptr_t row;       /* where the current run starts */
    uint64_t run, taken; /* its length, and how much of it is done */
    uint64_t index[STRIDED_DIMS];
} cursor;

static uint64_t least(uint64_t a, uint64_t b) { return a < b ? a : b; }

static cursor start(const strided_side *side) {
    cursor c = {.side = side, .row = side->address, .run = UINT64_MAX};
    if (!side->count[0]) return c;
    c.run = side->run;
    c.taken = side->offset % c.run;
    uint64_t index = side->offset / c.run;
    for (int d = 0; d < STRIDED_DIMS && side->count[d]; d++) {
        c.index[d] = index % side->count[d];
        c.row += c.index[d] * side->stride[d];
        index /= side->count[d];
    }
    return c;
}

/* A piece is either a whole run, and the next is in the next row, or the next follows it at once. */
static uint64_t pieces_ahead(const cursor *c, uint64_t piece) {
    return piece == c->run ? c->side->count[0] - c->index[0] : (c->run - c->taken) / piece;
}

static uint64_t distance(const cursor *c, uint64_t piece) { return piece == c->run ? c->side->stride[0] : piece; }

static void advance(cursor *c, uint64_t piece, uint64_t pieces) {
    const strided_side *side = c->side;
    uint64_t rows = pieces;
    if (piece != c->run) {
        c->taken += piece * pieces;
        if (c->taken < c->run) return;
        c->taken = 0;
        rows = 1;
    }
    c->index[0] += rows;
    c->row += rows * side->stride[0];
    for (int d = 0; d + 1 < STRIDED_DIMS && c->index[d] == side->count[d]; d++) {
        c->index[d] = 0;
        c->index[d + 1]++;
        c->row += side->stride[d + 1] - side->count[d] * side->stride[d];
    }
}

/* memmove, because a faulty client can describe buffers that overlap. With a constant length it is
 * one load and one store. */
#define MOVE_PIECES(length) \
    for (uint64_t i = 0; i < pieces; i++) memmove(out + i * out_distance, in + i * in_distance, length)

static void move_pieces(const cursor *from, const cursor *to, uint64_t piece, uint64_t pieces) {
    const char *in = (const char *)(from->row + from->taken);
    char *out = (char *)(to->row + to->taken);
    uint64_t in_distance = distance(from, piece), out_distance = distance(to, piece);
    switch (piece) {
    case 1: MOVE_PIECES(1); break;
    case 2: MOVE_PIECES(2); break;
    case 4: MOVE_PIECES(4); break;
    case 8: MOVE_PIECES(8); break;
    case 16: MOVE_PIECES(16); break;
    default: MOVE_PIECES(piece);
    }
}

void cpu_copy_strided(const strided_copy *copy) {
    cursor from = start(&copy->from), to = start(&copy->to);
    for (uint64_t left = copy->bytes; left > 0;) {
        uint64_t piece = least(left, least(from.run - from.taken, to.run - to.taken));
        uint64_t pieces = least(left / piece, least(pieces_ahead(&from, piece), pieces_ahead(&to, piece)));
        move_pieces(&from, &to, piece, pieces);
        advance(&from, piece, pieces);
        advance(&to, piece, pieces);
        left -= piece * pieces;
    }
}
