/* Chooses between commsvc and the MPI, and makes one collective call. */
#include <stdlib.h>

#include "layer.h"

typedef enum { NOBODY, EVERYONE, ROOT, NOT_ROOT, NOT_FIRST } Who;
typedef enum { ONE, EACH, LISTED } Shape; /* one block; one for each rank; those with their own counts */

typedef struct {
    Who who;
    Shape shape;
} Role;

static const struct {
    Role send, recv;
} roles[] = {
    [BARRIER] = {{NOBODY, ONE}, {NOBODY, ONE}},
    [BCAST] = {{ROOT, ONE}, {NOT_ROOT, ONE}},
    [GATHER] = {{EVERYONE, ONE}, {ROOT, EACH}},
    [GATHERV] = {{EVERYONE, ONE}, {ROOT, LISTED}},
    [SCATTER] = {{ROOT, EACH}, {EVERYONE, ONE}},
    [SCATTERV] = {{ROOT, LISTED}, {EVERYONE, ONE}},
    [ALLGATHER] = {{EVERYONE, ONE}, {EVERYONE, EACH}},
    [ALLGATHERV] = {{EVERYONE, ONE}, {EVERYONE, LISTED}},
    [ALLTOALL] = {{EVERYONE, EACH}, {EVERYONE, EACH}},
    [ALLTOALLV] = {{EVERYONE, LISTED}, {EVERYONE, LISTED}},
    [REDUCE] = {{EVERYONE, ONE}, {ROOT, ONE}},
    [ALLREDUCE] = {{EVERYONE, ONE}, {EVERYONE, ONE}},
    [SCAN] = {{EVERYONE, ONE}, {EVERYONE, ONE}},
    [EXSCAN] = {{EVERYONE, ONE}, {NOT_FIRST, ONE}},
    [REDUCE_SCATTER_BLOCK] = {{EVERYONE, EACH}, {EVERYONE, ONE}},
    [REDUCE_SCATTER] = {{EVERYONE, LISTED}, {EVERYONE, ONE}},
};

static bool reduces(const Call *call) { return call->kind >= REDUCE; }

/* The number of blocks that this rank has in a role. */
static int blocks_in(const Call *call, Role role) {
    int rank = call->member->rank;
    bool has = role.who == EVERYONE || (role.who == ROOT && rank == call->root) || (role.who == NOT_ROOT && rank != call->root) ||
               (role.who == NOT_FIRST && rank != 0);
    return !has ? 0 : role.shape == ONE ? 1 : call->member->size;
}

/* This rank's part in a call. A side that it does not use, or passes as MPI_IN_PLACE, has no blocks. */
typedef struct {
    Side send, recv;
    int sends, recvs;
    bool in_place; /* the input is in recv */
    bool written;  /* recv is */
} Part;

static int refuse(int class, const char *text) { return library.set_last_error(class, text); }

/* These two return one of MPI's error classes. */
static int check_side(const Side *side, int blocks, Role role, bool reduction) {
    if (blocks && side->buf == MPI_IN_PLACE) return refuse(MPI_ERR_BUFFER, "this rank cannot pass MPI_IN_PLACE for that buffer");
    if (blocks && role.shape == LISTED && (!side->counts.at || (!reduction && !side->displs.at)))
        return refuse(MPI_ERR_ARG, "an array of counts or displacements is NULL");
    for (int i = 0; i < blocks; i++) {
        MPI_Count count = side->counts.at ? number_at(side->counts, i) : side->count;
        if (count < 0) return refuse(MPI_ERR_COUNT, "a count is negative");
        if ((count || reduction) && (side->types ? side->types[i] : side->type) == MPI_DATATYPE_NULL)
            return refuse(MPI_ERR_TYPE, "a datatype is MPI_DATATYPE_NULL");
    }
    return MPI_SUCCESS;
}

static int find_part(const Call *call, Part *part) {
    Role send = roles[call->kind].send, recv = roles[call->kind].recv;
    if ((send.who == ROOT || recv.who == ROOT) && (call->root < 0 || call->root >= call->member->size))
        return refuse(MPI_ERR_ROOT, "the root is not a rank of the communicator");
    *part = (Part){call->send, call->recv, blocks_in(call, send), blocks_in(call, recv), false, blocks_in(call, recv) > 0};
    if (call->kind == REDUCE_SCATTER && call->send.counts.at) part->recv.count = number_at(call->send.counts, call->member->rank);

    if (send.who == ROOT) {
        if (part->sends && call->recv.buf == MPI_IN_PLACE) part->recvs = 0;
    } else if (call->send.buf == MPI_IN_PLACE && (part->recvs || call->kind == EXSCAN)) {
        if (reduces(call)) {
            part->recv = call->send, part->recv.buf = call->recv.buf;
            part->recvs = part->sends, recv = send;
        }
        part->sends = 0, part->in_place = true;
    }
    int class = check_side(&part->send, part->sends, send, reduces(call));
    return class ? class : check_side(&part->recv, part->recvs, recv, reduces(call));
}

static int issue(const Call *call, const Buffer *send, const Buffer *recv, commsvc_datatype_t type, commsvc_op_t op) {
    commsvc_comm_t comm = call->member->comm;
    const commsvc_stream_t now = COMMSVC_BLOCKING;
    const Buffer *input = send->length ? send : recv;
    size_t count = input->count;
    void *in = send->at, *out = recv->at;
    int root = call->root;
    if (send->length && recv->length && !send->counts && !recv->counts && send->count != recv->count)
        return library.set_last_error(COMMSVC_ERR_ARG, "the blocks that this rank sends and receives differ in length");

    switch (call->kind) {
    case BARRIER: return library.barrier(comm, now);
    case BCAST: return library.bcast(input->at, count, type, root, comm, now);
    case GATHER: return library.gather(in, out, count, type, root, comm, now);
    case GATHERV: return library.gatherv(in, send->count, out, recv->counts, recv->displs, type, root, comm, now);
    case SCATTER: return library.scatter(in, out, count, type, root, comm, now);
    case SCATTERV: return library.scatterv(in, send->counts, send->displs, out, recv->count, type, root, comm, now);
    case ALLGATHER: return library.allgather(in, out, count, type, comm, now);
    case ALLGATHERV: return library.allgatherv(in, send->count, out, recv->counts, recv->displs, type, comm, now);
    case ALLTOALL: return library.alltoall(in, out, count, type, comm, now);
    case ALLTOALLV: return library.alltoallv(in, send->counts, send->displs, out, recv->counts, recv->displs, type, comm, now);
    case REDUCE: return library.reduce(in, out, count, type, op, root, comm, now);
    case ALLREDUCE: return library.allreduce(in, out, count, type, op, comm, now);
    case SCAN: return library.scan(in, out, count, type, op, comm, now);
    case EXSCAN: return library.exscan(in, out, count, type, op, comm, now);
    case REDUCE_SCATTER_BLOCK: return library.reduce_scatter(in, out, count, type, op, comm, now);
    case REDUCE_SCATTER: return library.reduce_scatterv(in, out, input->counts, type, op, comm, now);
    }
    return COMMSVC_ERR_INTERNAL;
}

static int run(const Call *call, const Part *part, Unit unit, commsvc_datatype_t type, commsvc_op_t op) {
    Buffer send = {.at = part->in_place ? COMMSVC_IN_PLACE : NULL};
    Buffer recv = {.at = part->written ? COMMSVC_IN_PLACE : NULL};
    int code = COMMSVC_SUCCESS;
    if (part->sends) code = open_buffer(call->member, &part->send, part->sends, unit, true, &send);
    if (part->recvs && !code) code = open_buffer(call->member, &part->recv, part->recvs, unit, part->in_place, &recv);
    if (!code) code = issue(call, &send, &recv, type, op);
    if (!code && part->written) code = write_back(call->member, &recv, unit);
    close_buffer(&send);
    close_buffer(&recv);
    return code;
}

/* A reduction's blocks follow one another, so this makes them one. Returns the number of blocks. */
static int merge_blocks(Side *side, int blocks) {
    MPI_Count total = 0;
    for (int i = 0; i < blocks; i++) total += side->counts.at ? number_at(side->counts, i) : side->count;
    *side = (Side){.buf = side->buf, .count = total, .type = side->type};
    return blocks > 0;
}

struct Staging {
    Staged send, recv;
};

/* Prepares a call for the MPI, which may know nothing of device memory. */
static int stage(Call *call, Part part) {
    struct Staging *s = call->staging = calloc(1, sizeof *s);
    if (!s) return out_of_memory();
    if (reduces(call)) part.sends = merge_blocks(&part.send, part.sends), part.recvs = merge_blocks(&part.recv, part.recvs);
    int code = open_staged(&part.send, part.sends, &s->send);
    if (!code) code = open_staged(&part.recv, part.recvs, &s->recv);
    if (!code) code = copy_staged(call->member, part.in_place ? &s->recv : &s->send, false);
    call->send.buf = part.send.buf, call->recv.buf = part.recv.buf;
    /* What remains is the output, which in place may be shorter than the input. */
    if (!part.written) s->recv.buffer.length = 0;
    if (reduces(call)) s->recv.buffer.only.count = call->kind == REDUCE_SCATTER ? number_at(call->send.counts, call->member->rank) : call->recv.count;
    return code;
}

/* In a group the collective would only be noted, and the call would return without a result. */
static int refuse_in_group(void) {
    int depth = 0, code = library.group_depth(&depth);
    return code || !depth ? code : library.set_last_error(COMMSVC_ERR_ARG, "this thread is inside a commsvc_group_start: end the group first");
}

/* Hands this thread's last error to the communicator's error handler. */
static int report(const Call *call, int class) {
    fprintf(stderr, "commsvc: %s: %s\n", call->name, library.last_error());
    PMPI_Comm_call_errhandler(call->mpi, class);
    return class;
}

static int conclude(Call *call, int code) {
    if (call->staging) close_staged(&call->staging->send), close_staged(&call->staging->recv);
    free(call->staging);
    return !code ? MPI_SUCCESS : report(call, code == COMMSVC_ERR_ARG ? MPI_ERR_ARG : MPI_ERR_OTHER);
}

bool taken(Call *call) {
    int code = find_member(call->mpi, &call->member);
    if (!code && call->member) code = refuse_in_group();
    if (code) return call->result = conclude(call, code), true;
    if (!call->member) return false;

    Part part;
    int class = find_part(call, &part);
    if (class) return call->result = report(call, class), true;

    bool ours = call->member->comm != NULL;
    Unit unit = {1, 1};
    commsvc_datatype_t type = COMMSVC_BYTE;
    commsvc_op_t op = 0;
    if (ours && reduces(call)) {
        Type whole = describe_type(call->send.type);
        if ((ours = translate_reduction(whole.element, call->op, &type, &op))) {
            Type element = whole.element == whole.handle ? whole : describe_type(whole.element);
            unit = (Unit){element.size, element.extent};
        }
    }
    Hook before = drive_mpi();
    code = ours ? run(call, &part, unit, type, op) : stage(call, part);
    restore(before);
    if (!ours && !code) return false;
    if (!code) count_call(true);
    return call->result = conclude(call, code), true;
}

int passed(Call *call, int result) {
    count_call(false);
    int code = !result && call->staging ? copy_staged(call->member, &call->staging->recv, true) : COMMSVC_SUCCESS;
    int own = conclude(call, code);
    return result ? result : own;
}
