// Any MPI, with the caller's own copies through pinned memory.
#include "join_mpi.h"

template <class Call> void staged(const float *in, float *out, size_t count, cudaStream_t stream, Call call) {
    static float *host;
    if (!host) check(cudaMallocHost(&host, most_bytes));
    check(cudaMemcpyAsync(host, in, count * sizeof(float), cudaMemcpyDefault, stream));
    check(cudaStreamSynchronize(stream));
    call(host);
    check(cudaMemcpyAsync(out, host, count * sizeof(float), cudaMemcpyDefault, stream));
}

inline void allreduce(const float *in, float *out, size_t count, cudaStream_t stream) {
    staged(in, out, count, stream, [&](float *host) { MPI_Allreduce(MPI_IN_PLACE, host, (int)count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD); });
}

inline void sendrecv(const float *in, int to, float *out, int from, size_t count, cudaStream_t stream) {
    staged(in, out, count, stream, [&](float *host) {
        MPI_Sendrecv_replace(host, (int)count, MPI_FLOAT, to, 0, from, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    });
}
