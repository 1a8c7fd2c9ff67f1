/* Makes one collective call on commsvc, or prepares it for the MPI. */
#include "streams.h"

/* Returns a code of commsvc.h. */
static int issue(const Call *call, const Buffer *send, const Buffer *recv, Unit unit, commsvc_comm_t comm, commsvc_stream_t stream) {
    const Buffer *input = send->length ? send : recv;
    const size_t count = input->count;
    const commsvc_datatype_t type = unit.type;
    const commsvc_op_t op = unit.op;
    const int root = call->root;
    void *in = send->at, *out = recv->at;
    if (send->length && recv->length && !send->counts && !recv->counts && send->count != recv->count)
        return library.set_last_error(COMMSVC_ERR_ARG, "the blocks that this rank sends and receives differ in length");

    switch (call->kind) {
    case BARRIER: return library.barrier(comm, stream);
    case BCAST: return library.bcast(input->at, count, type, root, comm, stream);
    case GATHER: return library.gather(in, out, count, type, root, comm, stream);
    case GATHERV: return library.gatherv(in, send->count, out, recv->counts, recv->displs, type, root, comm, stream);
    case SCATTER: return library.scatter(in, out, count, type, root, comm, stream);
    case SCATTERV: return library.scatterv(in, send->counts, send->displs, out, recv->count, type, root, comm, stream);
    case ALLGATHER: return library.allgather(in, out, count, type, comm, stream);
    case ALLGATHERV: return library.allgatherv(in, send->count, out, recv->counts, recv->displs, type, comm, stream);
    case ALLTOALL: return library.alltoall(in, out, count, type, comm, stream);
    case ALLTOALLV: return library.alltoallv(in, send->counts, send->displs, out, recv->counts, recv->displs, type, comm, stream);
    case REDUCE: return library.reduce(in, out, count, type, op, root, comm, stream);
    case ALLREDUCE: return library.allreduce(in, out, count, type, op, comm, stream);
    case SCAN: return library.scan(in, out, count, type, op, comm, stream);
    case EXSCAN: return library.exscan(in, out, count, type, op, comm, stream);
    case REDUCE_SCATTER_BLOCK: return library.reduce_scatter(in, out, count, type, op, comm, stream);
    case REDUCE_SCATTER: return library.reduce_scatterv(in, out, input->counts, type, op, comm, stream);
    default: return COMMSVC_ERR_INTERNAL;
    }
}

static int open_buffers(const Part *part, Unit unit, Buffer *send, Buffer *recv) {
    *send = (Buffer){.at = part->in_place ? COMMSVC_IN_PLACE : NULL}, *recv = (Buffer){.at = part->written ? COMMSVC_IN_PLACE : NULL};
    return (part->sends ? open_buffer(&part->send, part->sends, unit, send) : 0) ?: part->recvs ? open_buffer(&part->recv, part->recvs, unit, recv) : 0;
}

/* A call of commsvc's has one datatype. If that can be the program's own for every block, nothing needs packing here. */
static void count_whole_elements(const Part *part, Unit *unit, Buffer *send, Buffer *recv) {
    const Buffer *packed = send->packed ? send : recv;
    const Block *block = packed->blocks;
    while (!block->type) block++;
    const Unit whole = {translate_block(block), 0, block->type->size, layout_of(block->type)->extent, block->type};
    if (!whole.type || whole.stride == 0) return;
    Buffer other[2];
    if (open_buffers(part, whole, &other[0], &other[1])) {
        free(take_reason());
    } else if (!other[0].packed && !other[1].packed) {
        const Buffer before[] = {*send, *recv};
        *unit = whole, *send = other[0], *recv = other[1], other[0] = before[0], other[1] = before[1];
    }
    close_buffer(&other[0]), close_buffer(&other[1]);
}

static int run(const Call *call, const Part *part, Unit unit, commsvc_comm_t comm, commsvc_stream_t stream) {
    Buffer send, recv;
    int result = open_buffers(part, unit, &send, &recv);
    if (!result && stream != COMMSVC_BLOCKING && !reduces(call) && (send.packed || recv.packed)) count_whole_elements(part, &unit, &send, &recv);
    /* The host packs, so then the caller waits for the stream. */
    if (!result && stream != COMMSVC_BLOCKING && (send.packed || recv.packed))
        result = synchronize_stream(stream), stream = COMMSVC_BLOCKING;
    if (!result && stream == COMMSVC_BLOCKING) result = await_default_stream(send.device ?: recv.device);
    result = result ?: copy_buffer(part->in_place ? &recv : &send, unit, FROM_BLOCK) ?: from_commsvc(issue(call, &send, &recv, unit, comm, stream));
    if (!result && part->written) result = copy_buffer(&recv, unit, TO_BLOCK);
    close_buffer(&send);
    close_buffer(&recv);
    return result;
}

static int run_on_commsvc(const Call *call, const Member *member, Unit unit, commsvc_stream_t stream) {
    Part part;
    int result = find_part(call, &part) ?: refuse_in_group();
    Hook before = drive_mpi();
    if (!result) result = is_among_neighbors(call) ? exchange_with_neighbors(&part, member->comm, stream) : run(call, &part, unit, member->comm, stream);
    restore(before);
    close_part(&part);
    if (!result) tally(COLLECTIVES_ON_COMMSVC);
    return result;
}

/* Blocks that follow one another need only one copy. Returns the number of blocks. */
static int merge_blocks(Side *side, int blocks) {
    if (side->displs.at) return blocks;
    MPI_Count total = 0;
    for (int i = 0; i < blocks; i++) total += side->counts.at ? number_at(side->counts, i) : side->count;
    *side = (Side){.buf = side->buf, .count = total, .type = side->type};
    return blocks > 0;
}

/* Points the call at shadows of its device buffers. */
static int shadow_part(Call *call, Part part) {
    Shadowed *shadowed = call->shadowed = new_shadowed(call->name, call->mpi);
    shadowed->op.persistent = call->form == PERSISTENT;
    /* In place, the output may be shorter than the input. */
    if (reduces(call)) shadowed->written_count = call->kind == REDUCE_SCATTER ? number_at(call->send.counts, part.rank) : call->recv.count;

    if ((part.sends = merge_blocks(&part.send, part.sends)))
        call->send.buf = add_shadow_of_blocks(shadowed, part.send.buf, open_blocks(&part.send, part.sends), part.sends, READ);
    /* At the edge of a grid the MPI leaves a block as it is, and so must the copy back. */
    if (!part.recv.peers) part.recvs = merge_blocks(&part.recv, part.recvs);
    const Use use = (part.in_place ? READ : 0) | (part.written ? WRITTEN : 0);
    if (part.recvs) call->recv.buf = add_shadow_of_blocks(shadowed, part.recv.buf, open_blocks(&part.recv, part.recvs), part.recvs, use);
    if (call->kind == BCAST && part.sends) call->recv.buf = call->send.buf;
    int result = call->form == PERSISTENT ? shadowed->op.error : copy_inputs(shadowed);
    return result ? conclude_shadowed(shadowed, result) : MPI_SUCCESS;
}

static int shadow_buffers(Call *call) {
    Part part;
    int result = find_part(call, &part);
    if (!result && (device_of_side(&part.send, part.sends) || device_of_side(&part.recv, part.recvs))) result = shadow_part(call, part);
    close_part(&part);
    return result;
}

bool taken(Call *call) {
    commsvc_stream_t stream = COMMSVC_BLOCKING;
    Member *member = NULL;
    Unit unit;
    int result = call->form == ENQUEUED ? find_cuda_stream(call->mpi, &stream) : MPI_SUCCESS;
    if (!result && call->mpi == MPI_COMM_NULL) return false;
    if (call->form == BLOCKING && must_poll()) progress();
    if (!result && (call->form == BLOCKING || call->form == ENQUEUED)) result = choose(call, &member, &unit);
    if (!result && member) {
        result = run_on_commsvc(call, member, unit, stream);
    } else if (!result) {
        if (call->form == ENQUEUED) result = synchronize_stream(stream);
        if (!result && call->kind != BARRIER && cuda_is_initialized()) result = shadow_buffers(call);
        if (reduces(call) && layer.sums_saturate) call->op = mend_sum(call->op, call->send.type);
        if (!result) return tally(COLLECTIVES_ON_MPI), false;
    }
    call->result = raise_on_comm(call->name, call->mpi, result);
    return true;
}

int passed(Call *call, int result, MPI_Request *request) {
    update_freed_receives();
    if (!call->shadowed) return result;
    if (call->form == IMMEDIATE || call->form == PERSISTENT) return attach(&call->shadowed->op, result, request);
    return raise_on_comm(call->name, call->mpi, conclude_shadowed(call->shadowed, result));
}
