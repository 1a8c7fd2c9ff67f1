/* The calls of bench/host.c on an MPI. All data is float32. */
#include "join_mpi.h"

typedef MPI_Request request;
typedef int table[MOST_RANKS];
#define WORLD MPI_COMM_WORLD

static inline void allocate(size_t bytes, void *buffer) { MPI_Alloc_mem((MPI_Aint)bytes, MPI_INFO_NULL, buffer); }

static inline void send_to(int peer, float *buf, size_t count) { MPI_Send(buf, (int)count, MPI_FLOAT, peer, 0, WORLD); }
static inline void receive(int peer, float *buf, size_t count) { MPI_Recv(buf, (int)count, MPI_FLOAT, peer, 0, WORLD, MPI_STATUS_IGNORE); }
static inline void isend(int peer, int tag, float *buf, size_t count, request *r) { MPI_Isend(buf, (int)count, MPI_FLOAT, peer, tag, WORLD, r); }
static inline void irecv(int peer, int tag, float *buf, size_t count, request *r) { MPI_Irecv(buf, (int)count, MPI_FLOAT, peer, tag, WORLD, r); }
static inline void waitall(int count, request *r) { MPI_Waitall(count, r, MPI_STATUSES_IGNORE); }

typedef MPI_Datatype column;
static inline void make_column(size_t rows, size_t width, column *c) { MPI_Type_vector((int)rows, 1, (int)width, MPI_FLOAT, c), MPI_Type_commit(c); }
static inline void free_column(column *c) { MPI_Type_free(c); }
static inline void isend_column(int peer, int tag, float *top, column c, request *r) { MPI_Isend(top, 1, c, peer, tag, WORLD, r); }
static inline void irecv_column(int peer, int tag, float *top, column c, request *r) { MPI_Irecv(top, 1, c, peer, tag, WORLD, r); }

typedef struct {
    int count;
    MPI_Request requests[4];
} recording;
static inline void record_begin(recording *r) { r->count = 0; }
static inline void record_send(recording *r, int peer, int tag, float *buf, size_t count) {
    MPI_Send_init(buf, (int)count, MPI_FLOAT, peer, tag, WORLD, &r->requests[r->count++]);
}
static inline void record_receive(recording *r, int peer, int tag, float *buf, size_t count) {
    MPI_Recv_init(buf, (int)count, MPI_FLOAT, peer, tag, WORLD, &r->requests[r->count++]);
}
static inline void record_end(recording *r) { (void)r; }
static inline void start_and_wait(recording *r) { MPI_Startall(r->count, r->requests), waitall(r->count, r->requests); }
static inline void free_recording(recording *r) {
    while (r->count) MPI_Request_free(&r->requests[--r->count]);
}

static inline void allreduce(float *in, float *out, size_t count) { MPI_Allreduce(in, out, (int)count, MPI_FLOAT, MPI_SUM, WORLD); }
static inline void gatherv(float *in, float *out, table counts, table displs) {
    MPI_Gatherv(in, counts[rank], MPI_FLOAT, out, counts, displs, MPI_FLOAT, 0, WORLD);
}
static inline void scatterv(float *in, float *out, table counts, table displs) {
    MPI_Scatterv(in, counts, displs, MPI_FLOAT, out, counts[rank], MPI_FLOAT, 0, WORLD);
}
static inline void allgatherv(float *in, float *out, table counts, table displs) {
    MPI_Allgatherv(in, counts[rank], MPI_FLOAT, out, counts, displs, MPI_FLOAT, WORLD);
}
static inline void alltoallv(float *in, float *out, table counts, table displs) {
    MPI_Alltoallv(in, counts, displs, MPI_FLOAT, out, counts, displs, MPI_FLOAT, WORLD);
}
static inline void reduce_scatterv(float *in, float *out, table counts) { MPI_Reduce_scatter(in, out, counts, MPI_FLOAT, MPI_SUM, WORLD); }

static inline void dup_barrier_free(void) {
    MPI_Comm copy;
    MPI_Comm_dup(WORLD, &copy);
    MPI_Barrier(copy);
    MPI_Comm_free(&copy);
}
