/* Runs each of the sidecar's kernels up to the last byte of an allocation, aligned and not, for a
 * memory checker to watch. Run with two ranks. */
#include "buffers.h"

enum { WORDS = PIECE / 4, COUNT = 1001 };
static Buffer in, out;

static char *end_of(Buffer b) { return (char *)(b.at + b.count); }

static void expect_zeros_at_the_end(size_t bytes) {
    static uint32_t got[WORDS], want[WORDS];
    for (size_t i = 0; i < WORDS; i++) want[i] = word(1, rank, i);
    memset((char *)want + sizeof want - bytes, 0, bytes);
    transfer(PLAIN, got, out.at, WORDS);
    EXPECT(!memcmp(got, want, sizeof got) && path_of(world).processor == COMMSVC_ON_GPU);
    fill(out, 1);
}

static void reduce(commsvc_datatype_t type, commsvc_op_t op) {
    size_t element;
    OK(commsvc_type_size(type, &element));
    for (size_t count = COUNT; count <= 1024; count += 1024 - COUNT) {
        size_t bytes = count * element;
        OK(commsvc_allreduce(end_of(in) - bytes - (count == COUNT), end_of(out) - bytes, count, type, op, world, COMMSVC_BLOCKING));
        expect_zeros_at_the_end(bytes);
    }
}

int main(void) {
    open_device(0);
    join_world();
    in = allocate(PLAIN, WORDS), out = allocate(PLAIN, WORDS);
    CU(cuMemsetD32Async, in.at, 0, WORDS, copy_stream);
    fill(out, 1);

    commsvc_op_t scaled;
    OK(commsvc_op_create_premul_sum(2, &scaled));
    for (commsvc_datatype_t type = COMMSVC_INT8; type <= COMMSVC_INT64_INT32; type++) {
        reduce(type, type > COMMSVC_BYTE ? COMMSVC_MAXLOC : type == COMMSVC_BYTE ? COMMSVC_BOR : COMMSVC_SUM);
        if (type <= COMMSVC_COMPLEX128) reduce(type, scaled);
    }

    for (size_t run = 1; run <= 16; run++) {
        commsvc_datatype_t gapped;
        size_t bytes = COUNT * run, extent;
        OK(commsvc_allgather(end_of(in) - bytes, end_of(out) - 2 * bytes, bytes, COMMSVC_BYTE, world, COMMSVC_BLOCKING));
        expect_zeros_at_the_end(2 * bytes);

        OK(commsvc_type_vector(COUNT, run, 2 * run, COMMSVC_BYTE, &gapped));
        OK(commsvc_type_extent(gapped, &extent));
        OK(commsvc_group_start());
        OK(commsvc_ssend(end_of(in) - extent, 1, gapped, next, 0, world, COMMSVC_BLOCKING));
        OK(commsvc_recv(end_of(out) - bytes, bytes, COMMSVC_BYTE, previous, 0, world, NULL, COMMSVC_BLOCKING));
        OK(commsvc_group_end());
        expect_zeros_at_the_end(bytes);
    }
    return passed(rank);
}
