/* Included once for each width of counts, with ENTRY, NEXT, COUNT and DISPL defined. */

#define CALL(of_kind, ...) Call c = {.name = __func__, .kind = of_kind, .mpi = mpi, __VA_ARGS__}
#define UNIFORM(at, each, of) {.buf = at, .count = each, .type = of}
#define LISTED(at, lengths, places, of) {.buf = at, .type = of, .counts = NUMBERS(lengths), .displs = NUMBERS(places)}
#define REDUCTION(of_kind, ...) CALL(of_kind, .send = UNIFORM(send, count, type), .recv = UNIFORM(recv, count, type), __VA_ARGS__)
/* The buffers that the MPI gets, which may be copies on the host. */
#define SEND c.send.buf
#define RECV (void *)c.recv.buf
#define OR_ELSE(name, ...) taken(&c) ? c.result : passed(&c, NEXT(name)(__VA_ARGS__, mpi))

int ENTRY(Bcast)(void *buf, COUNT count, MPI_Datatype type, int root, MPI_Comm mpi) {
    CALL(BCAST, .send = UNIFORM(buf, count, type), .recv = UNIFORM(buf, count, type), .root = root);
    return OR_ELSE(Bcast, SEND == buf ? RECV : (void *)SEND, count, type, root);
}

int ENTRY(Gather)(const void *send, COUNT scount, MPI_Datatype stype, void *recv, COUNT rcount, MPI_Datatype rtype, int root, MPI_Comm mpi) {
    CALL(GATHER, .send = UNIFORM(send, scount, stype), .recv = UNIFORM(recv, rcount, rtype), .root = root);
    return OR_ELSE(Gather, SEND, scount, stype, RECV, rcount, rtype, root);
}

int ENTRY(Gatherv)(const void *send, COUNT scount, MPI_Datatype stype, void *recv, const COUNT rcounts[], const DISPL rdispls[],
                   MPI_Datatype rtype, int root, MPI_Comm mpi) {
    CALL(GATHERV, .send = UNIFORM(send, scount, stype), .recv = LISTED(recv, rcounts, rdispls, rtype), .root = root);
    return OR_ELSE(Gatherv, SEND, scount, stype, RECV, rcounts, rdispls, rtype, root);
}

int ENTRY(Scatter)(const void *send, COUNT scount, MPI_Datatype stype, void *recv, COUNT rcount, MPI_Datatype rtype, int root, MPI_Comm mpi) {
    CALL(SCATTER, .send = UNIFORM(send, scount, stype), .recv = UNIFORM(recv, rcount, rtype), .root = root);
    return OR_ELSE(Scatter, SEND, scount, stype, RECV, rcount, rtype, root);
}

int ENTRY(Scatterv)(const void *send, const COUNT scounts[], const DISPL sdispls[], MPI_Datatype stype, void *recv, COUNT rcount,
                    MPI_Datatype rtype, int root, MPI_Comm mpi) {
    CALL(SCATTERV, .send = LISTED(send, scounts, sdispls, stype), .recv = UNIFORM(recv, rcount, rtype), .root = root);
    return OR_ELSE(Scatterv, SEND, scounts, sdispls, stype, RECV, rcount, rtype, root);
}

int ENTRY(Allgather)(const void *send, COUNT scount, MPI_Datatype stype, void *recv, COUNT rcount, MPI_Datatype rtype, MPI_Comm mpi) {
    CALL(ALLGATHER, .send = UNIFORM(send, scount, stype), .recv = UNIFORM(recv, rcount, rtype));
    return OR_ELSE(Allgather, SEND, scount, stype, RECV, rcount, rtype);
}

int ENTRY(Allgatherv)(const void *send, COUNT scount, MPI_Datatype stype, void *recv, const COUNT rcounts[], const DISPL rdispls[],
                      MPI_Datatype rtype, MPI_Comm mpi) {
    CALL(ALLGATHERV, .send = UNIFORM(send, scount, stype), .recv = LISTED(recv, rcounts, rdispls, rtype));
    return OR_ELSE(Allgatherv, SEND, scount, stype, RECV, rcounts, rdispls, rtype);
}

int ENTRY(Alltoall)(const void *send, COUNT scount, MPI_Datatype stype, void *recv, COUNT rcount, MPI_Datatype rtype, MPI_Comm mpi) {
    CALL(ALLTOALL, .send = UNIFORM(send, scount, stype), .recv = UNIFORM(recv, rcount, rtype));
    return OR_ELSE(Alltoall, SEND, scount, stype, RECV, rcount, rtype);
}

int ENTRY(Alltoallv)(const void *send, const COUNT scounts[], const DISPL sdispls[], MPI_Datatype stype, void *recv,
                     const COUNT rcounts[], const DISPL rdispls[], MPI_Datatype rtype, MPI_Comm mpi) {
    CALL(ALLTOALLV, .send = LISTED(send, scounts, sdispls, stype), .recv = LISTED(recv, rcounts, rdispls, rtype));
    return OR_ELSE(Alltoallv, SEND, scounts, sdispls, stype, RECV, rcounts, rdispls, rtype);
}

int ENTRY(Alltoallw)(const void *send, const COUNT scounts[], const DISPL sdispls[], const MPI_Datatype stypes[], void *recv,
                     const COUNT rcounts[], const DISPL rdispls[], const MPI_Datatype rtypes[], MPI_Comm mpi) {
    CALL(ALLTOALLV, .send = LISTED(send, scounts, sdispls, MPI_DATATYPE_NULL), .recv = LISTED(recv, rcounts, rdispls, MPI_DATATYPE_NULL));
    c.send.types = stypes, c.recv.types = rtypes;
    return OR_ELSE(Alltoallw, SEND, scounts, sdispls, stypes, RECV, rcounts, rdispls, rtypes);
}

int ENTRY(Reduce)(const void *send, void *recv, COUNT count, MPI_Datatype type, MPI_Op op, int root, MPI_Comm mpi) {
    REDUCTION(REDUCE, .op = op, .root = root);
    return OR_ELSE(Reduce, SEND, RECV, count, type, op, root);
}

int ENTRY(Allreduce)(const void *send, void *recv, COUNT count, MPI_Datatype type, MPI_Op op, MPI_Comm mpi) {
    REDUCTION(ALLREDUCE, .op = op);
    return OR_ELSE(Allreduce, SEND, RECV, count, type, op);
}

int ENTRY(Scan)(const void *send, void *recv, COUNT count, MPI_Datatype type, MPI_Op op, MPI_Comm mpi) {
    REDUCTION(SCAN, .op = op);
    return OR_ELSE(Scan, SEND, RECV, count, type, op);
}

int ENTRY(Exscan)(const void *send, void *recv, COUNT count, MPI_Datatype type, MPI_Op op, MPI_Comm mpi) {
    REDUCTION(EXSCAN, .op = op);
    return OR_ELSE(Exscan, SEND, RECV, count, type, op);
}

int ENTRY(Reduce_scatter_block)(const void *send, void *recv, COUNT count, MPI_Datatype type, MPI_Op op, MPI_Comm mpi) {
    REDUCTION(REDUCE_SCATTER_BLOCK, .op = op);
    return OR_ELSE(Reduce_scatter_block, SEND, RECV, count, type, op);
}

int ENTRY(Reduce_scatter)(const void *send, void *recv, const COUNT counts[], MPI_Datatype type, MPI_Op op, MPI_Comm mpi) {
    CALL(REDUCE_SCATTER, .send = {.buf = send, .type = type, .counts = NUMBERS(counts)}, .recv = UNIFORM(recv, 0, type), .op = op);
    return OR_ELSE(Reduce_scatter, SEND, RECV, counts, type, op);
}

#undef ENTRY
#undef NEXT
#undef COUNT
#undef DISPL
