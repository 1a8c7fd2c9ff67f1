// NCCL 2.30 or later, with NCCL_MULTI_RANK_GPU_ENABLE=1. `commsvc run` only starts the processes.
#include <nccl.h>

static ncclComm_t world;

inline void ok(ncclResult_t code) {
    if (code != ncclSuccess) fail(ncclGetErrorString(code));
}

inline void open_side() {
    rank = atoi(getenv("RANK"));
    ranks = atoi(getenv("WORLD_SIZE"));
    join_team();
    auto *id = (ncclUniqueId *)team->note;
    if (rank == 0) ok(ncclGetUniqueId(id));
    meet();
    ok(ncclCommInitRank(&world, ranks, *id, rank));
}

inline void close_side() { ok(ncclCommDestroy(world)); }

inline void allreduce(const float *in, float *out, size_t count, cudaStream_t stream) {
    ok(ncclAllReduce(in, out, count, ncclFloat, ncclSum, world, stream));
}

inline void sendrecv(const float *in, int to, float *out, int from, size_t count, cudaStream_t stream) {
    ok(ncclGroupStart());
    ok(ncclSend(in, count, ncclFloat, to, world, stream));
    ok(ncclRecv(out, count, ncclFloat, from, world, stream));
    ok(ncclGroupEnd());
}
