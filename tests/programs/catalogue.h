/* Every collective and kind of message, with its right answer, for two to four ranks. All read the
 * same input, and each has a slot of the output, in which the words that it must not write are checked too. */
#ifndef CATALOGUE_H
#define CATALOGUE_H
#include "buffers.h"

typedef enum {
    BARRIER, BCAST, REDUCE, ALLREDUCE, IN_PLACE, ALLGATHER, REDUCE_SCATTER, GATHER, SCATTER, ALLTOALL, SCAN, EXSCAN,
    GATHERV, SCATTERV, ALLGATHERV, ALLTOALLV, REDUCE_SCATTERV, SENDRECV, SHORT_MESSAGE, STRIDED_SSEND, OPERATIONS
} Operation;

typedef enum { PLAIN_CALLS, REQUESTS, ONE_GROUP, FORMS } Form;

enum { BLOCK = 50, SLOT = 4 * BLOCK + 1, ROOT = 1 };

typedef struct {
    Buffer in, out;
} Catalogue;

static inline Catalogue new_catalogue(Kind in, Kind out) { return (Catalogue){allocate(in, SLOT), allocate(out, OPERATIONS * SLOT)}; }
static inline void discard_catalogue(Catalogue c) { discard(c.in), discard(c.out); }
static inline void fill_catalogue(Catalogue c, uint32_t seed) { fill(c.in, seed), fill(c.out, ~seed); }

/* The lengths of the `v` forms' blocks, and where they start. */
static const size_t counts[] = {BLOCK, BLOCK - 1, BLOCK - 2, BLOCK - 3}, displs[] = {0, BLOCK, 2 * BLOCK, 3 * BLOCK};

/* Makes the plain calls, or with `requests` the `i` forms, which fill in one or two. */
static inline void issue(Operation operation, Catalogue c, commsvc_comm_t comm, commsvc_stream_t on, commsvc_request_t *requests) {
#define CALL(name, ...) \
    OK(requests ? commsvc_i##name(__VA_ARGS__, on, requests++) : commsvc_##name(__VA_ARGS__, on))
#define RECEIVE(name, ...) \
    OK(requests ? commsvc_i##name(__VA_ARGS__, on, requests++) : commsvc_##name(__VA_ARGS__, NULL, on))
    const commsvc_datatype_t type = COMMSVC_UINT32;
    const size_t mine = counts[rank], all_mine[] = {mine, mine, mine, mine};
    uint32_t *in = c.in.at, *out = c.out.at + operation * SLOT;
    commsvc_datatype_t every_other;
    switch (operation) {
    case BARRIER: CALL(barrier, comm); break;
    case BCAST: CALL(bcast, out, BLOCK, type, ROOT, comm); break;
    case REDUCE: CALL(reduce, in, out, BLOCK, type, COMMSVC_SUM, ROOT, comm); break;
    case ALLREDUCE: CALL(allreduce, in, out, BLOCK, type, COMMSVC_SUM, comm); break;
    case IN_PLACE: CALL(allreduce, COMMSVC_IN_PLACE, out, BLOCK, type, COMMSVC_SUM, comm); break;
    case ALLGATHER: CALL(allgather, in, out, BLOCK, type, comm); break;
    case REDUCE_SCATTER: CALL(reduce_scatter, in, out, BLOCK, type, COMMSVC_SUM, comm); break;
    case GATHER: CALL(gather, in, out, BLOCK, type, ROOT, comm); break;
    case SCATTER: CALL(scatter, in, out, BLOCK, type, ROOT, comm); break;
    case ALLTOALL: CALL(alltoall, in, out, BLOCK, type, comm); break;
    case SCAN: CALL(scan, in, out, BLOCK, type, COMMSVC_SUM, comm); break;
    case EXSCAN: CALL(exscan, in, out, BLOCK, type, COMMSVC_SUM, comm); break;
    case GATHERV: CALL(gatherv, in, mine, out, counts, displs, type, ROOT, comm); break;
    case SCATTERV: CALL(scatterv, in, counts, displs, out, mine, type, ROOT, comm); break;
    case ALLGATHERV: CALL(allgatherv, in, mine, out, counts, displs, type, comm); break;
    case ALLTOALLV: CALL(alltoallv, in, counts, displs, out, all_mine, displs, type, comm); break;
    case REDUCE_SCATTERV: CALL(reduce_scatterv, in, out, counts, type, COMMSVC_SUM, comm); break;
    case SENDRECV: RECEIVE(sendrecv, in, BLOCK, next, 0, out, BLOCK, type, previous, 0, comm); break;
    /* Around the ring, from rank 0. */
    case SHORT_MESSAGE:
        if (rank != 0) RECEIVE(recv, out, 2 * BLOCK, type, previous, 1, comm);
        CALL(send, in, BLOCK, type, next, 1, comm);
        if (rank == 0) RECEIVE(recv, out, 2 * BLOCK, type, previous, 1, comm);
        break;
    default:
        OK(commsvc_type_vector(BLOCK, 1, 2, type, &every_other));
        if (rank != 0) RECEIVE(recv, out, BLOCK, type, previous, 1, comm);
        CALL(ssend, in, 1, every_other, next, 1, comm);
        if (rank == 0) RECEIVE(recv, out, BLOCK, type, previous, 1, comm);
        OK(commsvc_type_free(&every_other));
    }
#undef CALL
#undef RECEIVE
}

static inline void issue_all(Form form, Catalogue c, commsvc_comm_t comm, commsvc_stream_t on) {
    commsvc_request_t requests[2 * OPERATIONS] = {0};
    if (form == ONE_GROUP) OK(commsvc_group_start());
    for (Operation o = 0; o < OPERATIONS; o++) issue(o, c, comm, on, form == REQUESTS ? requests + 2 * o : NULL);
    if (form == ONE_GROUP) OK(commsvc_group_end());
    if (form == REQUESTS) OK(commsvc_waitall(2 * OPERATIONS, requests, NULL, on));
}

static inline uint32_t answer(uint32_t seed, size_t at) {
    const size_t i = at % SLOT, j = i % BLOCK, own = (size_t)rank * BLOCK, packed = own - (size_t)(rank * (rank - 1) / 2);
    const int from = (int)(i / BLOCK);
    const bool first = from == 0, any = from < size, root = rank == ROOT;
    const uint32_t same = word(~seed, rank, at);
    switch ((Operation)(at / SLOT)) {
    case BARRIER: return same;
    case BCAST: return first ? word(~seed, ROOT, at) : same;
    case REDUCE: return first && root ? total(seed, size, i) : same;
    case ALLREDUCE: return first ? total(seed, size, i) : same;
    case IN_PLACE: return first ? total(~seed, size, at) : same;
    case ALLGATHER: return any ? word(seed, from, j) : same;
    case REDUCE_SCATTER: return first ? total(seed, size, own + i) : same;
    case GATHER: return any && root ? word(seed, from, j) : same;
    case SCATTER: return first ? word(seed, ROOT, own + i) : same;
    case ALLTOALL: return any ? word(seed, from, own + j) : same;
    case SCAN: return first ? total(seed, rank + 1, i) : same;
    case EXSCAN: return first && rank > 0 ? total(seed, rank, i) : same;
    case GATHERV: return any && root && j < counts[from] ? word(seed, from, j) : same;
    case SCATTERV: return i < counts[rank] ? word(seed, ROOT, own + i) : same;
    case ALLGATHERV: return any && j < counts[from] ? word(seed, from, j) : same;
    case ALLTOALLV: return any && j < counts[rank] ? word(seed, from, own + j) : same;
    case REDUCE_SCATTERV: return i < counts[rank] ? total(seed, size, packed + i) : same;
    case STRIDED_SSEND: return first ? word(seed, previous, 2 * i) : same;
    default: return first ? word(seed, previous, i) : same;
    }
}

static inline void expect_catalogue(Catalogue c, uint32_t seed) {
    EXPECT_WORDS(c.in, word(seed, rank, i));
    EXPECT_WORDS(c.out, answer(seed, i));
}

#endif
