/* The arguments of the kernels that run on a rank's own stream. */
#ifndef COMMSVC_RANK_H
#define COMMSVC_RANK_H

#include <stdint.h>

#define FERRY_COPIES 128
/* About one turn. */
#define LINGER_NANOSECONDS 150000

typedef struct {
    uint32_t count;
    uint32_t blocks_each;
    struct ferry_copy {
        uint64_t to, from, bytes;
    } copies[FERRY_COPIES];
} ferry_load;

typedef struct {
    uint64_t beacon, ticket;
    uint64_t ready, done, passed; /* flags in pinned memory */
    uint64_t pulse;               /* a word there that the rank and the sidecar advance */
    uint64_t patience;            /* nanoseconds without that */
    uint32_t all;                 /* the value of `ready` and `done` */
} vigil;

typedef struct {
    uint64_t last, done; /* flags in pinned memory */
    uint32_t all;
} lingering;

#endif
