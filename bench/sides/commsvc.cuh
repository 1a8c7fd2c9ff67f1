#include "join_commsvc.h"

inline void allreduce(const float *in, float *out, size_t count, cudaStream_t stream) {
    ok(commsvc_allreduce(in, out, count, COMMSVC_FLOAT32, COMMSVC_SUM, world, stream));
}

inline void sendrecv(const float *in, int to, float *out, int from, size_t count, cudaStream_t stream) {
    ok(commsvc_sendrecv(in, count, to, 0, out, count, COMMSVC_FLOAT32, from, 0, world, nullptr, stream));
}
