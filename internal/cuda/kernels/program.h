/* The argument of the GPU kernels that run plans: the steps, with their blocks' addresses. */
#ifndef COMMSVC_PROGRAM_H
#define COMMSVC_PROGRAM_H

#include <stdint.h>

/* A launch has blocks of this many threads, and each thread takes this many bytes of every block. */
#define PROGRAM_THREADS 256
#define PROGRAM_CHUNK 16

/* With the fields before them, this many words fit the 4 KiB that a launch can pass. */
#define PROGRAM_WORDS 500

typedef struct {
    int32_t op;       /* a commsvc_op_t, for the reduce kernels */
    uint32_t factors; /* for the premul kernels, the words begin with a double for each source */
    uint32_t length;  /* the words in use */
    /* Each step is a word `sources | destinations << 32`, the length of its blocks, and then the
     * addresses of the sources and of the destinations. */
    uint64_t words[PROGRAM_WORDS];
} program;

#endif
