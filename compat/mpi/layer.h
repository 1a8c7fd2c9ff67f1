/* libcommsvc_mpi.so: MPI's blocking collectives on commsvc, through the profiling interface.
 *
 * Every rank of a call must make the same choice between commsvc and the MPI, without asking the
 * others. So the choice rests only on what MPI makes them agree on: the communicator, and for a
 * reduction the operator and the predefined type of the elements. It never rests on counts, layouts or
 * kinds of memory. Data that is only moved travels as bytes, and each rank packs its own if need be.
 *
 * Unless they say otherwise, functions that return int return a code of commsvc.h. */
#ifndef LAYER_H
#define LAYER_H
#include "library.h"

/* ---- calls.c ---- */

typedef enum {
    BARRIER, BCAST, GATHER, GATHERV, SCATTER, SCATTERV, ALLGATHER, ALLGATHERV, ALLTOALL, ALLTOALLV,
    REDUCE, ALLREDUCE, SCAN, EXSCAN, REDUCE_SCATTER_BLOCK, REDUCE_SCATTER
} Kind;

/* An array of int, MPI_Aint or MPI_Count. */
typedef struct {
    const void *at;
    size_t width;
} Numbers;

/* The arguments that describe one buffer. Without `counts`, each block has `count` elements; without
 * `displs`, the blocks follow one another; with `types`, displacements are in bytes. */
typedef struct {
    const void *buf;
    MPI_Count count;
    MPI_Datatype type;
    Numbers counts, displs;
    const MPI_Datatype *types;
} Side;

typedef struct {
    const char *name;
    Kind kind;
    Side send, recv;
    MPI_Op op;
    int root;
    MPI_Comm mpi;

    int result; /* MPI's code, once the call is taken */
    struct Member *member;
    struct Staging *staging; /* NULL unless the MPI gets the call */
} Call;

/* Makes the call on commsvc, or refuses it, and returns true. Otherwise the caller gives it to the MPI,
 * with the buffers that it now has, and the MPI's code to `passed`, which returns the final one. */
bool taken(Call *call);
int passed(Call *call, int result);

/* ---- init.c ---- */

void count_call(bool on_commsvc);

/* ---- members.c ---- */

/* This rank of an MPI intracommunicator. */
typedef struct Member {
    commsvc_comm_t comm; /* NULL if commsvc has refused it, so that it is left to the MPI */
    MPI_Comm mpi;
    int rank, size;
    struct Member *next;
} Member;

/* Finds it, or gives NULL if the layer has no part in the communicator. The first call for one is collective. */
int find_member(MPI_Comm mpi, Member **member);

/* Gives a communicator of one rank, for the copies of a member that has none. Unlock it after an error too. */
int lock_copier(const Member **member);
void unlock_copier(void);

/* These two return MPI's code. */
int start_members(void);
int stop_members(void);

/* Makes this thread's waits in commsvc drive the MPI, and returns the hook that it had. */
typedef struct {
    commsvc_hook_t hook;
    void *arg;
} Hook;

static inline Hook drive_mpi(void) {
    Hook before;
    library.get_progress_hook(&before.hook, &before.arg);
    library.set_progress_hook(commsvc_mpi_progress, NULL);
    return before;
}

static inline void restore(Hook before) { library.set_progress_hook(before.hook, before.arg); }

/* ---- datatypes.c ---- */

typedef struct {
    MPI_Datatype handle;
    MPI_Count size, extent, true_lb, true_extent;
    MPI_Datatype element; /* the one predefined type that it is made of, or MPI_DATATYPE_NULL */
    bool plain;           /* it is an array of those, in order */
} Type;

Type describe_type(MPI_Datatype handle);

/* Translates a reduction, and returns false if commsvc has none like it. */
bool translate_reduction(MPI_Datatype element, MPI_Op mpi, commsvc_datatype_t *type, commsvc_op_t *op);

/* ---- packing.c ---- */

/* `count` elements of a type, in any memory. */
typedef struct {
    char *at;
    MPI_Count count;
    Type type;
} Block;

static inline size_t bytes_of(const Block *block) { return (size_t)block->count * block->type.size; }

/* Copy between a block and its data alone, which is on the host. */
int pack(const Member *member, const Block *block, char *packed);
int unpack(const Member *member, const Block *block, char *packed);

/* A stand-in on the host for device memory, with the same layout. */
typedef struct {
    char *allocation; /* NULL if the memory needs none */
    char *host, *device;
} Shadow;

/* Makes a shadow of the buffer at `buf` if its blocks are device memory. The caller frees its allocation. */
int make_shadow(const void *buf, const Block *blocks, int length, Shadow *shadow);

/* Copies the block's own bytes, and none between them, from the device to its shadow or back. */
int copy_shadow(const Member *member, const Block *block, const Shadow *shadow, bool to_device);

static inline int out_of_memory(void) {
    return library.set_last_error(COMMSVC_ERR_SYSTEM, "there is no memory for a copy of a buffer");
}

/* ---- buffers.c ---- */

/* A Side as commsvc takes it. The zero value is one that the rank does not use. */
typedef struct {
    void *at;
    size_t count;            /* of its first block */
    size_t *counts, *displs; /* if it has one for each rank */
    int length;
    Block *blocks;
    char *packed; /* what `at` points to, if not to the caller's memory */
    Block only;
} Buffer;

/* What commsvc counts: a byte, or a reduction's element, of which a pair may end in padding. */
typedef struct {
    size_t data, stride;
} Unit;

static inline MPI_Count number_at(Numbers numbers, int i) {
    return numbers.width == sizeof(int) ? ((const int *)numbers.at)[i] : ((const MPI_Count *)numbers.at)[i];
}

/* Fills in only the buffer's blocks. Close it in any case. */
int find_blocks(const Side *side, int length, Buffer *buffer);

/* Describes `length` blocks. With `read`, a packed copy gets the caller's data. Close it in any case. */
int open_buffer(const Member *member, const Side *side, int length, Unit unit, bool read, Buffer *buffer);

/* Gives the caller what commsvc has written to a packed copy. */
int write_back(const Member *member, const Buffer *buffer, Unit unit);

void close_buffer(Buffer *buffer);

/* ---- staging.c ---- */

/* A Side of a call that the MPI runs. It starts as zero. */
typedef struct {
    Buffer buffer;
    Shadow shadow;
} Staged;

/* Points the side at a shadow, if it is device memory. Close it in any case. */
int open_staged(Side *side, int blocks, Staged *staged);
int copy_staged(const Member *member, const Staged *staged, bool to_device);
void close_staged(Staged *staged);

#endif
