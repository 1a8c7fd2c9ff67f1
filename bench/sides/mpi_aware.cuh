// An MPI that takes device buffers. It knows no streams, so each call follows a synchronisation.
#include "join_mpi.h"

inline void allreduce(const float *in, float *out, size_t count, cudaStream_t stream) {
    check(cudaStreamSynchronize(stream));
    MPI_Allreduce(in, out, (int)count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
}

inline void sendrecv(const float *in, int to, float *out, int from, size_t count, cudaStream_t stream) {
    check(cudaStreamSynchronize(stream));
    MPI_Sendrecv(in, (int)count, MPI_FLOAT, to, 0, out, (int)count, MPI_FLOAT, from, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
}
