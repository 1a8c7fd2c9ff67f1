/* The calls of bench/host.c on commsvc. All data is float32. */
#include "join_commsvc.h"

typedef commsvc_request_t request;
typedef size_t table[MOST_RANKS];
#define FLOAT COMMSVC_FLOAT32
#define NOW COMMSVC_BLOCKING

static inline void allocate(size_t bytes, void *buffer) { ok(commsvc_alloc(bytes, COMMSVC_MEMORY_HOST, buffer)); }

static inline void send_to(int peer, float *buf, size_t count) { ok(commsvc_send(buf, count, FLOAT, peer, 0, world, NOW)); }
static inline void receive(int peer, float *buf, size_t count) { ok(commsvc_recv(buf, count, FLOAT, peer, 0, world, NULL, NOW)); }
static inline void isend(int peer, int tag, float *buf, size_t count, request *r) { ok(commsvc_isend(buf, count, FLOAT, peer, tag, world, NOW, r)); }
static inline void irecv(int peer, int tag, float *buf, size_t count, request *r) { ok(commsvc_irecv(buf, count, FLOAT, peer, tag, world, NOW, r)); }
static inline void waitall(int count, request *r) { ok(commsvc_waitall(count, r, NULL, NOW)); }

/* A column has one float from each row. */
typedef commsvc_datatype_t column;
static inline void make_column(size_t rows, size_t width, column *c) { ok(commsvc_type_vector(rows, 1, width, FLOAT, c)); }
static inline void free_column(column *c) { ok(commsvc_type_free(c)); }
static inline void isend_column(int peer, int tag, float *top, column c, request *r) { ok(commsvc_isend(top, 1, c, peer, tag, world, NOW, r)); }
static inline void irecv_column(int peer, int tag, float *top, column c, request *r) { ok(commsvc_irecv(top, 1, c, peer, tag, world, NOW, r)); }

/* Between record_begin and record_end, messages are only recorded. */
typedef commsvc_persistent_t recording;
static inline void record_begin(recording *r) { (void)r, ok(commsvc_group_start()); }
static inline void record_send(recording *r, int peer, int tag, float *buf, size_t count) { (void)r, ok(commsvc_send(buf, count, FLOAT, peer, tag, world, NOW)); }
static inline void record_receive(recording *r, int peer, int tag, float *buf, size_t count) {
    (void)r, ok(commsvc_recv(buf, count, FLOAT, peer, tag, world, NULL, NOW));
}
static inline void record_end(recording *r) { ok(commsvc_group_record(r)); }
static inline void start_and_wait(recording *r) { ok(commsvc_persistent_start(*r, NOW)), ok(commsvc_persistent_wait(*r, NOW)); }
static inline void free_recording(recording *r) { ok(commsvc_persistent_free(r)); }

static inline void allreduce(float *in, float *out, size_t count) { ok(commsvc_allreduce(in, out, count, FLOAT, COMMSVC_SUM, world, NOW)); }
static inline void gatherv(float *in, float *out, table counts, table displs) {
    ok(commsvc_gatherv(in, counts[rank], out, counts, displs, FLOAT, 0, world, NOW));
}
static inline void scatterv(float *in, float *out, table counts, table displs) {
    ok(commsvc_scatterv(in, counts, displs, out, counts[rank], FLOAT, 0, world, NOW));
}
static inline void allgatherv(float *in, float *out, table counts, table displs) {
    ok(commsvc_allgatherv(in, counts[rank], out, counts, displs, FLOAT, world, NOW));
}
static inline void alltoallv(float *in, float *out, table counts, table displs) {
    ok(commsvc_alltoallv(in, counts, displs, out, counts, displs, FLOAT, world, NOW));
}
static inline void reduce_scatterv(float *in, float *out, table counts) {
    ok(commsvc_reduce_scatterv(in, out, counts, FLOAT, COMMSVC_SUM, world, NOW));
}

static inline void dup_barrier_free(void) {
    commsvc_comm_t copy;
    ok(commsvc_comm_dup(world, &copy));
    ok(commsvc_barrier(copy, NOW));
    ok(commsvc_comm_free(&copy));
}
