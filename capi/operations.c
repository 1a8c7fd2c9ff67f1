/* Groups, and the entry points of commsvc.h that can be in a group. */
#include "_cgo_export.h"

static _Thread_local struct {
    uintptr_t handle;
    unsigned depth;
} group __attribute__((tls_model("initial-exec")));

static int open_group(void) {
    if (group.depth++ == 0) group.handle = goGroupOpen();
    return COMMSVC_SUCCESS;
}

static int close_group(int discard) {
    uintptr_t handle = group.handle;
    group.handle = group.depth = 0;
    return goGroupClose(handle, discard);
}

int commsvc_group_start(void) { return GO(open_group()); }

int commsvc_group_end(void) { return GO(group.depth > 1 ? (group.depth--, COMMSVC_SUCCESS) : close_group(0)); }

int commsvc_group_discard(void) { return GO(group.depth ? close_group(1) : COMMSVC_SUCCESS); }

int commsvc_group_depth(int *depth) {
    if (!depth) return commsvc_set_last_error(COMMSVC_ERR_ARG, "depth is NULL");
    *depth = (int)group.depth;
    return COMMSVC_SUCCESS;
}

static int record_group(commsvc_persistent_t *persistent) {
    uintptr_t handle = group.handle;
    unsigned depth = group.depth;
    group.handle = group.depth = 0;
    return goGroupRecord(handle, depth, (uintptr_t *)persistent);
}

int commsvc_group_record(commsvc_persistent_t *persistent) { return GO(record_group(persistent)); }

#define PLAIN(on, stream) (shim_how){N(on), N(stream), group.handle, 0, NULL}
#define DETACHED(on) (shim_how){N(on), N(stream), group.handle, 1, (uintptr_t *)request}

/* ---- Communicators ---- */

int commsvc_comm_dup(commsvc_comm_t comm, commsvc_comm_t *out) {
    return GO(goCommDup(PLAIN(comm, COMMSVC_BLOCKING), (uintptr_t *)out));
}

int commsvc_comm_split(commsvc_comm_t comm, int color, int key, commsvc_comm_t *out) {
    return GO(goCommSplit(PLAIN(comm, COMMSVC_BLOCKING), color, key, (uintptr_t *)out));
}

int commsvc_comm_split_type(commsvc_comm_t comm, int by, int key, commsvc_comm_t *out) {
    return GO(goCommSplitType(PLAIN(comm, COMMSVC_BLOCKING), by, key, (uintptr_t *)out));
}

int commsvc_comm_create_endpoints(commsvc_comm_t parent, int count, commsvc_comm_t out[]) {
    return GO(goCommCreateEndpoints(PLAIN(parent, COMMSVC_BLOCKING), count, (uintptr_t *)out));
}

int commsvc_cart_create(commsvc_comm_t comm, int ndims, const int dims[], const int periods[], commsvc_comm_t *out) {
    return GO(goCartCreate(PLAIN(comm, COMMSVC_BLOCKING), ndims, N(dims), N(periods), (uintptr_t *)out));
}

int commsvc_cart_sub(commsvc_comm_t comm, const int remain[], commsvc_comm_t *out) {
    return GO(goCartSub(PLAIN(comm, COMMSVC_BLOCKING), N(remain), (uintptr_t *)out));
}

int commsvc_dist_graph_create_adjacent(commsvc_comm_t comm, int indegree, const int sources[], int outdegree,
                                       const int destinations[], commsvc_comm_t *out) {
    return GO(goGraphCreate(PLAIN(comm, COMMSVC_BLOCKING), indegree, N(sources), outdegree, N(destinations), (uintptr_t *)out));
}

/* ---- Messages ---- */

/* The values of collectives.Verb. */
enum { SEND = 1, SSEND, RECV, PROBE, IPROBE, PUT, ACCUMULATE, GET, WAIT_SIGNAL };

#define END(verb, buf, count, peer, tag) &(shim_end){verb, N(buf), count, peer, tag}

#define SEND_FORMS(name, verb)                                                                            \
    int commsvc_##name(const void *buf, size_t count, commsvc_datatype_t type, int dest, int tag,         \
                       commsvc_comm_t comm, commsvc_stream_t stream) {                                    \
        return GO(goMessages(&PLAIN(comm, stream), END(verb, buf, count, dest, tag), NULL, type, NULL));  \
    }                                                                                                     \
    int commsvc_i##name(const void *buf, size_t count, commsvc_datatype_t type, int dest, int tag,        \
                        commsvc_comm_t comm, commsvc_stream_t stream, commsvc_request_t *request) {       \
        return GO(goMessages(&DETACHED(comm), END(verb, buf, count, dest, tag), NULL, type, NULL));       \
    }
SEND_FORMS(send, SEND)
SEND_FORMS(ssend, SSEND)

int commsvc_recv(void *buf, size_t count, commsvc_datatype_t type, int source, int tag,
                 commsvc_comm_t comm, commsvc_status_t *status, commsvc_stream_t stream) {
    return GO(goMessages(&PLAIN(comm, stream), END(RECV, buf, count, source, tag), NULL, type, status));
}

int commsvc_irecv(void *buf, size_t count, commsvc_datatype_t type, int source, int tag,
                  commsvc_comm_t comm, commsvc_stream_t stream, commsvc_request_t *request) {
    return GO(goMessages(&DETACHED(comm), END(RECV, buf, count, source, tag), NULL, type, NULL));
}

#define BOTH_ENDS END(SEND, send, send_count, dest, send_tag), END(RECV, recv, recv_count, source, recv_tag)

int commsvc_sendrecv(const void *send, size_t send_count, int dest, int send_tag, void *recv,
                     size_t recv_count, commsvc_datatype_t type, int source, int recv_tag,
                     commsvc_comm_t comm, commsvc_status_t *status, commsvc_stream_t stream) {
    return GO(goMessages(&PLAIN(comm, stream), BOTH_ENDS, type, status));
}

int commsvc_isendrecv(const void *send, size_t send_count, int dest, int send_tag, void *recv,
                      size_t recv_count, commsvc_datatype_t type, int source, int recv_tag,
                      commsvc_comm_t comm, commsvc_stream_t stream, commsvc_request_t *request) {
    return GO(goMessages(&DETACHED(comm), BOTH_ENDS, type, NULL));
}

int commsvc_probe(int source, int tag, commsvc_comm_t comm, commsvc_status_t *status) {
    int found;
    return GO(goProbe(N(comm), PROBE, source, tag, &found, status));
}

int commsvc_iprobe(int source, int tag, commsvc_comm_t comm, int *found, commsvc_status_t *status) {
    return GO(goProbe(N(comm), IPROBE, source, tag, found, status));
}

/* ---- Collectives ---- */

/* The values of collectives.Kind. */
enum {
    BARRIER = 1, BCAST, REDUCE, ALLREDUCE, ALLGATHER, REDUCE_SCATTER, GATHER, SCATTER, ALLTOALL, SCAN, EXSCAN,
    GATHERV, SCATTERV, ALLGATHERV, ALLTOALLV, REDUCE_SCATTERV
};

/* Defines the plain and `i` forms of a collective, from its parameters before `comm` and the fields that they fill. */
#define OPEN(...) __VA_ARGS__
#define COLLECTIVE(name, parameters, ...)                                                             \
    int commsvc_##name(OPEN parameters commsvc_comm_t comm, commsvc_stream_t stream) {                \
        return GO(goCollective(&PLAIN(comm, stream), &(shim_collective){__VA_ARGS__}));               \
    }                                                                                                 \
    int commsvc_i##name(OPEN parameters commsvc_comm_t comm, commsvc_stream_t stream,                 \
                        commsvc_request_t *request) {                                                 \
        return GO(goCollective(&DETACHED(comm), &(shim_collective){__VA_ARGS__}));                    \
    }

#define EVEN const void *send, void *recv, size_t count, commsvc_datatype_t type
#define DATA(which) .kind = which, .send = N(send), .recv = N(recv), .datatype = type

COLLECTIVE(barrier, (), .kind = BARRIER)
COLLECTIVE(bcast, (void *buf, size_t count, commsvc_datatype_t type, int root,),
           .kind = BCAST, .send = N(buf), .recv = N(buf), .count = count, .datatype = type, .root = root)
COLLECTIVE(reduce, (EVEN, commsvc_op_t op, int root,), DATA(REDUCE), .count = count, .op = op, .root = root)
COLLECTIVE(allreduce, (EVEN, commsvc_op_t op,), DATA(ALLREDUCE), .count = count, .op = op)
COLLECTIVE(allgather, (EVEN,), DATA(ALLGATHER), .count = count)
COLLECTIVE(reduce_scatter, (EVEN, commsvc_op_t op,), DATA(REDUCE_SCATTER), .count = count, .op = op)
COLLECTIVE(gather, (EVEN, int root,), DATA(GATHER), .count = count, .root = root)
COLLECTIVE(scatter, (EVEN, int root,), DATA(SCATTER), .count = count, .root = root)
COLLECTIVE(alltoall, (EVEN,), DATA(ALLTOALL), .count = count)
COLLECTIVE(scan, (EVEN, commsvc_op_t op,), DATA(SCAN), .count = count, .op = op)
COLLECTIVE(exscan, (EVEN, commsvc_op_t op,), DATA(EXSCAN), .count = count, .op = op)

#define SEND_BLOCKS const void *send, const size_t send_counts[], const size_t send_displs[]
#define RECV_BLOCKS void *recv, const size_t recv_counts[], const size_t recv_displs[]
#define SEND_TABLE .counts[0] = N(send_counts), .displs[0] = N(send_displs)
#define RECV_TABLE .counts[1] = N(recv_counts), .displs[1] = N(recv_displs)

COLLECTIVE(gatherv, (const void *send, size_t send_count, RECV_BLOCKS, commsvc_datatype_t type, int root,),
           DATA(GATHERV), .count = send_count, RECV_TABLE, .root = root)
COLLECTIVE(scatterv, (SEND_BLOCKS, void *recv, size_t recv_count, commsvc_datatype_t type, int root,),
           DATA(SCATTERV), SEND_TABLE, .count = recv_count, .root = root)
COLLECTIVE(allgatherv, (const void *send, size_t send_count, RECV_BLOCKS, commsvc_datatype_t type,),
           DATA(ALLGATHERV), .count = send_count, RECV_TABLE)
COLLECTIVE(alltoallv, (SEND_BLOCKS, RECV_BLOCKS, commsvc_datatype_t type,), DATA(ALLTOALLV), SEND_TABLE, RECV_TABLE)
COLLECTIVE(reduce_scatterv,
           (const void *send, void *recv, const size_t counts[], commsvc_datatype_t type, commsvc_op_t op,),
           DATA(REDUCE_SCATTERV), .counts[0] = N(counts), .op = op)

/* ---- Neighborhood collectives ---- */

/* Both forms of one, from its parameters before `comm` and its two sides. */
#define NEIGHBORHOOD(name, parameters, ...)                                                           \
    int commsvc_##name(OPEN parameters commsvc_comm_t comm, commsvc_stream_t stream) {                \
        return GO(goNeighborhood(PLAIN(comm, stream), #name, __VA_ARGS__));                           \
    }                                                                                                 \
    int commsvc_i##name(OPEN parameters commsvc_comm_t comm, commsvc_stream_t stream,                 \
                        commsvc_request_t *request) {                                                 \
        return GO(goNeighborhood(DETACHED(comm), #name, __VA_ARGS__));                                \
    }

#define SIDE(side, which, ...) (shim_neighbor_side){.form = which, .buf = N(side), __VA_ARGS__}
#define ONE_BLOCK(side, elements) SIDE(side, SHIM_ONE_BLOCK, .count = elements, .datatype = type)
#define EQUAL_BLOCKS(side) SIDE(side, SHIM_EQUAL_BLOCKS, .count = count, .datatype = type)
#define BLOCKS_V(side) SIDE(side, SHIM_BLOCKS_V, .counts = N(side##_counts), .displs = N(side##_displs), .datatype = type)
#define BLOCKS_W(side) SIDE(side, SHIM_BLOCKS_W, .counts = N(side##_counts), .displs = N(side##_displs), .types = N(side##_types))
#define TYPED_BLOCKS(side) const size_t side##_counts[], const ptrdiff_t side##_displs[], const commsvc_datatype_t side##_types[]

NEIGHBORHOOD(neighbor_allgather, (EVEN,), ONE_BLOCK(send, count), EQUAL_BLOCKS(recv))
NEIGHBORHOOD(neighbor_alltoall, (EVEN,), EQUAL_BLOCKS(send), EQUAL_BLOCKS(recv))
NEIGHBORHOOD(neighbor_allgatherv, (const void *send, size_t send_count, RECV_BLOCKS, commsvc_datatype_t type,),
             ONE_BLOCK(send, send_count), BLOCKS_V(recv))
NEIGHBORHOOD(neighbor_alltoallv, (SEND_BLOCKS, RECV_BLOCKS, commsvc_datatype_t type,), BLOCKS_V(send), BLOCKS_V(recv))
NEIGHBORHOOD(neighbor_alltoallw, (const void *send, TYPED_BLOCKS(send), void *recv, TYPED_BLOCKS(recv),), BLOCKS_W(send), BLOCKS_W(recv))

/* ---- One-sided operations ---- */

int commsvc_win_create(void *base, size_t bytes, commsvc_comm_t comm, commsvc_win_t *win) {
    return GO(goWinCreate(PLAIN(comm, COMMSVC_BLOCKING), N(base), bytes, (uintptr_t *)win));
}

int commsvc_win_free(commsvc_win_t *win) { return GO(goWinFree(PLAIN(0, COMMSVC_BLOCKING), (uintptr_t *)win)); }

int commsvc_win_fence(commsvc_win_t win, commsvc_stream_t stream) { return GO(goWinFence(PLAIN(win, stream))); }

int commsvc_win_ifence(commsvc_win_t win, commsvc_stream_t stream, commsvc_request_t *request) {
    return GO(goWinFence(DETACHED(win)));
}

/* Defines the plain and `i` forms of an access, from its parameters before `win` and the fields that they fill. */
#define ACCESS(name, parameters, ...)                                                                 \
    int commsvc_##name(OPEN parameters commsvc_win_t win, commsvc_stream_t stream) {                  \
        return GO(goAccess(PLAIN(win, stream), (shim_access){__VA_ARGS__}));                          \
    }                                                                                                 \
    int commsvc_i##name(OPEN parameters commsvc_win_t win, commsvc_stream_t stream,                   \
                        commsvc_request_t *request) {                                                 \
        return GO(goAccess(DETACHED(win), (shim_access){__VA_ARGS__}));                               \
    }

#define ELEMENTS size_t count, commsvc_datatype_t type
#define MOVES(which) .verb = which, .buf = N(buf), .count = count, .datatype = type, .peer = target, .offset = offset

ACCESS(put, (const void *buf, ELEMENTS, int target, size_t offset,), MOVES(PUT))
ACCESS(get, (void *buf, ELEMENTS, int target, size_t offset,), MOVES(GET))
ACCESS(accumulate, (const void *buf, ELEMENTS, commsvc_op_t op, int target, size_t offset,), MOVES(ACCUMULATE), .op = op)
ACCESS(put_signal, (const void *buf, ELEMENTS, int target, size_t offset, int signal,), MOVES(PUT), .signals = 1, .signal = signal)
ACCESS(wait_signal, (int source, int signal, size_t count,),
       .verb = WAIT_SIGNAL, .datatype = COMMSVC_BYTE, .peer = source, .offset = count, .signals = 1, .signal = signal)
