/* A copy between two layouts, as the CPU's kernel and the GPU's take it. */
#ifndef COMMSVC_STRIDED_H
#define COMMSVC_STRIDED_H

#include <stdint.h>

#define STRIDED_DIMS 4

/* A collectives.Layout at an address. With count[0] == 0 it is dense, and then offset is 0. */
typedef struct {
    uint64_t address;
    uint64_t offset; /* where the copy starts, in the packed form */
    uint64_t run, count[STRIDED_DIMS], stride[STRIDED_DIMS];
} strided_side;

typedef struct {
    strided_side from, to;
    uint64_t bytes;
    /* What one GPU thread moves: a power of two up to 16 that divides every address, offset, run
     * and stride, and the length. */
    uint32_t word;
} strided_copy;

#endif
