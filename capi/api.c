/* The functions of commsvc.h. Each enters Go, unless this process is the child of a fork.
 *
 * Handles and buffers cross as integers, since Go must not mistake them for its own pointers. */
#define _DEFAULT_SOURCE
#include <stdlib.h>

#include "_cgo_export.h"

#define GO(call) (shim_refuse_if_forked() ? COMMSVC_ERR_FORKED : (call))
#define N(pointer) ((uintptr_t)(pointer))

static void on_process_exit(int status, void *unused) {
    (void)unused;
    if (status == 0 && !shim_refuse_if_forked()) goExiting();
}

__attribute__((constructor)) static void watch_exit(void) { on_exit(on_process_exit, NULL); }

int commsvc_get_version(int *version) {
    static const char text[] = "version is NULL";
    if (!version) {
        shim_set_error(text, sizeof text - 1);
        return COMMSVC_ERR_ARG;
    }
    *version = COMMSVC_VERSION;
    return COMMSVC_SUCCESS;
}

const char *commsvc_error_name(int code) {
#define NAME(name) case name: return #name;
    switch (code) {
        NAME(COMMSVC_SUCCESS)
        NAME(COMMSVC_ERR_ARG)
        NAME(COMMSVC_ERR_MISMATCH)
        NAME(COMMSVC_ERR_PEER_LOST)
        NAME(COMMSVC_ERR_TIMEOUT)
        NAME(COMMSVC_ERR_ABORTED)
        NAME(COMMSVC_ERR_INTERRUPTED)
        NAME(COMMSVC_ERR_FORKED)
        NAME(COMMSVC_ERR_SIDECAR)
        NAME(COMMSVC_ERR_CUDA)
        NAME(COMMSVC_ERR_SYSTEM)
        NAME(COMMSVC_ERR_UNSUPPORTED)
        NAME(COMMSVC_ERR_INTERNAL)
    }
    return "an unknown code";
}

int commsvc_type_size(commsvc_datatype_t type, size_t *size) { return GO(goTypeSize(type, size)); }

int commsvc_stream_create(commsvc_stream_t *stream) { return GO(goStreamCreate((uintptr_t *)stream)); }

int commsvc_stream_enqueue(commsvc_stream_t stream, void (*fn)(void *), void *arg) {
    return GO(goStreamEnqueue(N(stream), N(fn), N(arg)));
}

int commsvc_stream_synchronize(commsvc_stream_t stream) { return GO(goStreamSynchronize(N(stream))); }

int commsvc_stream_destroy(commsvc_stream_t *stream) { return GO(goStreamDestroy((uintptr_t *)stream)); }

int commsvc_init(commsvc_comm_t *world) { return GO(goInit((uintptr_t *)world)); }

int commsvc_finalize(void) { return GO(goFinalize()); }

int commsvc_comm_join(const char *name, int rank, int size, const commsvc_config_t *config,
                      commsvc_comm_t *comm) {
    return GO(goCommJoin((char *)name, rank, size, (commsvc_config_t *)config, (uintptr_t *)comm));
}

int commsvc_join_abort(const char *name) { return GO(goJoinAbort((char *)name)); }

int commsvc_comm_rank(commsvc_comm_t comm, int *rank) { return GO(goCommRank(N(comm), rank)); }

int commsvc_comm_size(commsvc_comm_t comm, int *size) { return GO(goCommSize(N(comm), size)); }

int commsvc_comm_error(commsvc_comm_t comm) { return GO(goCommError(N(comm))); }

int commsvc_comm_synchronize(commsvc_comm_t comm) { return GO(goCommSynchronize(N(comm))); }

int commsvc_comm_abort(commsvc_comm_t comm) { return GO(goCommAbort(N(comm))); }

int commsvc_comm_free(commsvc_comm_t *comm) { return GO(goCommFree((uintptr_t *)comm)); }

int commsvc_comm_stats(commsvc_comm_t comm, commsvc_stats_t *stats) { return GO(goCommStats(N(comm), stats)); }

#define COLLECTIVE(kind, send, recv, count, type, op, root) \
    GO(goCollective(kind, N(send), N(recv), count, type, op, root, N(comm), N(stream)))

/* The values of collectives.Kind. */
enum { BARRIER = 1, BCAST, REDUCE, ALLREDUCE, ALLGATHER, REDUCE_SCATTER, GATHER, SCATTER, ALLTOALL };

int commsvc_barrier(commsvc_comm_t comm, commsvc_stream_t stream) {
    return COLLECTIVE(BARRIER, NULL, NULL, 0, 0, 0, 0);
}

int commsvc_bcast(void *buf, size_t count, commsvc_datatype_t type, int root, commsvc_comm_t comm,
                  commsvc_stream_t stream) {
    return COLLECTIVE(BCAST, buf, buf, count, type, 0, root);
}

int commsvc_reduce(const void *send, void *recv, size_t count, commsvc_datatype_t type,
                   commsvc_op_t op, int root, commsvc_comm_t comm, commsvc_stream_t stream) {
    return COLLECTIVE(REDUCE, send, recv, count, type, op, root);
}

int commsvc_allreduce(const void *send, void *recv, size_t count, commsvc_datatype_t type,
                      commsvc_op_t op, commsvc_comm_t comm, commsvc_stream_t stream) {
    return COLLECTIVE(ALLREDUCE, send, recv, count, type, op, 0);
}

int commsvc_allgather(const void *send, void *recv, size_t count, commsvc_datatype_t type,
                      commsvc_comm_t comm, commsvc_stream_t stream) {
    return COLLECTIVE(ALLGATHER, send, recv, count, type, 0, 0);
}

int commsvc_reduce_scatter(const void *send, void *recv, size_t count, commsvc_datatype_t type,
                           commsvc_op_t op, commsvc_comm_t comm, commsvc_stream_t stream) {
    return COLLECTIVE(REDUCE_SCATTER, send, recv, count, type, op, 0);
}

int commsvc_gather(const void *send, void *recv, size_t count, commsvc_datatype_t type, int root,
                   commsvc_comm_t comm, commsvc_stream_t stream) {
    return COLLECTIVE(GATHER, send, recv, count, type, 0, root);
}

int commsvc_scatter(const void *send, void *recv, size_t count, commsvc_datatype_t type, int root,
                    commsvc_comm_t comm, commsvc_stream_t stream) {
    return COLLECTIVE(SCATTER, send, recv, count, type, 0, root);
}

int commsvc_alltoall(const void *send, void *recv, size_t count, commsvc_datatype_t type,
                     commsvc_comm_t comm, commsvc_stream_t stream) {
    return COLLECTIVE(ALLTOALL, send, recv, count, type, 0, 0);
}
