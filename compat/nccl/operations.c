/* Collectives and messages. NCCL's in-place forms are addresses that commsvc takes as such too. */
#include "layer.h"

typedef enum { ALLREDUCE, REDUCE, REDUCE_SCATTER, BROADCAST, ALLGATHER, ALLTOALL, GATHER, SCATTER, SEND, RECV } kind;

typedef struct {
    kind kind;
    const void *send;
    void *recv;
    size_t count;
    nc_type type;
    nc_op op;
    int peer; /* or the root */
    nc_stream stream;
} call;

/* NCCL's messages match in order. The layer's own go from a rank to itself, and must not mix with those. */
enum { USER_TAG, COPY_TAG };

static nc_result reduce(comm *c, const call *k, commsvc_datatype_t type) {
    commsvc_op_t op;
    nc_result result;
    TRY(operator_open(c, k->op, k->type, k->stream, &op));
    if (k->kind == ALLREDUCE) result = SERVICE(allreduce, k->send, k->recv, k->count, type, op, c->service, k->stream);
    else if (k->kind == REDUCE_SCATTER) result = SERVICE(reduce_scatter, k->send, k->recv, k->count, type, op, c->service, k->stream);
    else result = SERVICE(reduce, k->send, c->rank == k->peer ? k->recv : NULL, k->count, type, op, k->peer, c->service, k->stream);
    operator_close(k->op, op);
    return result;
}

/* commsvc's broadcast has one buffer. A root with two also sends to itself, in the same hand-off. */
static nc_result broadcast(comm *c, const call *k, size_t bytes) {
    if (c->rank != k->peer || k->send == k->recv) return SERVICE(bcast, k->recv, bytes, COMMSVC_BYTE, k->peer, c->service, k->stream);
    bool alone = !in_group();
    if (alone) TRY(from_service(lib.commsvc_group_start()));
    nc_result result = SERVICE(bcast, (void *)k->send, bytes, COMMSVC_BYTE, k->peer, c->service, k->stream);
    if (result == NC_OK)
        result = SERVICE(sendrecv, k->send, bytes, c->rank, COPY_TAG, k->recv, bytes, COMMSVC_BYTE, c->rank, COPY_TAG, c->service, NULL, k->stream);
    if (alone && result == NC_OK) return from_service(lib.commsvc_group_end());
    if (alone) lib.commsvc_group_discard();
    return result;
}

/* What is only moved goes as bytes, since NCCL lets the ranks' datatypes differ there. */
static nc_result issue(comm *c, const call *k, datatype type) {
    size_t bytes = k->count * type.bytes;
    bool root = c->rank == k->peer;
    switch (k->kind) {
    case BROADCAST: return broadcast(c, k, bytes);
    case ALLGATHER: return SERVICE(allgather, k->send, k->recv, bytes, COMMSVC_BYTE, c->service, k->stream);
    case ALLTOALL: return SERVICE(alltoall, k->send, k->recv, bytes, COMMSVC_BYTE, c->service, k->stream);
    case GATHER: return SERVICE(gather, k->send, root ? k->recv : NULL, bytes, COMMSVC_BYTE, k->peer, c->service, k->stream);
    case SCATTER: return SERVICE(scatter, root ? k->send : NULL, k->recv, bytes, COMMSVC_BYTE, k->peer, c->service, k->stream);
    case SEND: return SERVICE(send, k->send, bytes, COMMSVC_BYTE, k->peer, USER_TAG, c->service, k->stream);
    case RECV: return SERVICE(recv, k->recv, bytes, COMMSVC_BYTE, k->peer, USER_TAG, c->service, NULL, k->stream);
    default: return reduce(c, k, type.service);
    }
}

/* In a group the call only joins its communicator's launch, which the group's end begins and ends. */
static nc_result issue_in_order(comm *c, call *k, datatype type) {
    launch alone = {.comm = c}, *l = &alone;
    if (in_group()) TRY(group_launch(c, &l));
    TRY(launch_add_stream(l, k->stream));
    k->stream = l->stream;
    if (in_group()) return issue(c, k, type);
    TRY(launch_begin(l));
    TRY(issue(c, k, type));
    return launch_end(l);
}

static nc_result check_and_issue(comm *c, call *k) {
    datatype type;
    bool pushed, message = k->kind == SEND || k->kind == RECV;
    TRY(datatype_of(k->type, &type));
    /* commsvc would take some negative peers for wildcards. */
    if (k->peer < 0 || k->peer >= c->size)
        return fail(NC_BAD_ARGUMENT, "%s %d is not one of the ranks 0 to %d", message ? "peer" : "root", k->peer, c->size - 1);
    if (k->count > SIZE_MAX / type.bytes) return fail(NC_BAD_ARGUMENT, "count %zu is larger than any buffer: was it negative?", k->count);
    /* In NCCL an empty collective waits for nobody, so a rank may leave it out. */
    if (k->count == 0 && !message) return NC_OK;
    this_thread.issued = true;
    await_delayed_releases();

    /* A default stream is that of the communicator's GPU, whichever the thread has chosen. */
    TRY(enter_gpu(c->gpu, &pushed));
    nc_result result = issue_in_order(c, k, type);
    leave_gpu(pushed);
    return result;
}

static nc_result enqueue(nc_comm handle, call k) {
    comm *c;
    TRY(group_note(comm_acquire(handle, OPEN, &c)));
    nc_result result = check_and_issue(c, &k);
    comm_release(c);
    return group_note(result);
}

nc_result ncclAllReduce(const void *send, void *recv, size_t count, nc_type type, nc_op op, nc_comm handle, nc_stream stream) {
    return enqueue(handle, (call){ALLREDUCE, send, recv, count, type, op, 0, stream});
}

nc_result ncclReduce(const void *send, void *recv, size_t count, nc_type type, nc_op op, int root, nc_comm handle, nc_stream stream) {
    return enqueue(handle, (call){REDUCE, send, recv, count, type, op, root, stream});
}

nc_result ncclReduceScatter(const void *send, void *recv, size_t count, nc_type type, nc_op op, nc_comm handle, nc_stream stream) {
    return enqueue(handle, (call){REDUCE_SCATTER, send, recv, count, type, op, 0, stream});
}

nc_result ncclBroadcast(const void *send, void *recv, size_t count, nc_type type, int root, nc_comm handle, nc_stream stream) {
    return enqueue(handle, (call){BROADCAST, send, recv, count, type, 0, root, stream});
}

nc_result ncclBcast(void *buf, size_t count, nc_type type, int root, nc_comm handle, nc_stream stream) {
    return ncclBroadcast(buf, buf, count, type, root, handle, stream);
}

nc_result ncclAllGather(const void *send, void *recv, size_t count, nc_type type, nc_comm handle, nc_stream stream) {
    return enqueue(handle, (call){ALLGATHER, send, recv, count, type, 0, 0, stream});
}

nc_result ncclAlltoAll(const void *send, void *recv, size_t count, nc_type type, nc_comm handle, nc_stream stream) {
    return enqueue(handle, (call){ALLTOALL, send, recv, count, type, 0, 0, stream});
}

nc_result ncclGather(const void *send, void *recv, size_t count, nc_type type, int root, nc_comm handle, nc_stream stream) {
    return enqueue(handle, (call){GATHER, send, recv, count, type, 0, root, stream});
}

nc_result ncclScatter(const void *send, void *recv, size_t count, nc_type type, int root, nc_comm handle, nc_stream stream) {
    return enqueue(handle, (call){SCATTER, send, recv, count, type, 0, root, stream});
}

nc_result ncclSend(const void *buf, size_t count, nc_type type, int peer, nc_comm handle, nc_stream stream) {
    return enqueue(handle, (call){SEND, buf, NULL, count, type, 0, peer, stream});
}

nc_result ncclRecv(void *buf, size_t count, nc_type type, int peer, nc_comm handle, nc_stream stream) {
    return enqueue(handle, (call){RECV, NULL, buf, count, type, 0, peer, stream});
}
