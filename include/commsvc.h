/* commsvc: MPI's collectives, in the order of a CUDA stream.
 *
 * This header is the reference manual. It is C99 and C++17, and needs no CUDA header.
 *
 * Errors.   Every call returns COMMSVC_SUCCESS or an error code, and commsvc_last_error() explains
 *           the code. A refused argument changes nothing. Any other failure of an operation sticks
 *           to its communicator, on every rank: free it and join a new one.
 * Threads.  Every call may be made from any thread. Collectives on one communicator match in the
 *           order in which each rank calls them.
 * Fork.     The library does not survive fork(): in the child of a process that has loaded it,
 *           calls return COMMSVC_ERR_FORKED. Exec first, or load the library after the fork.
 */
#ifndef COMMSVC_H
#define COMMSVC_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Version ---- */

#define COMMSVC_VERSION_MAJOR 0
#define COMMSVC_VERSION_MINOR 1
#define COMMSVC_VERSION_PATCH 0
#define COMMSVC_VERSION \
    (COMMSVC_VERSION_MAJOR * 10000 + COMMSVC_VERSION_MINOR * 100 + COMMSVC_VERSION_PATCH)

/* Gives the COMMSVC_VERSION of the loaded library. */
int commsvc_get_version(int *version);

/* ---- Errors ---- */

enum {
    COMMSVC_SUCCESS = 0,
    COMMSVC_ERR_ARG = 1,          /* a wrong argument, handle or setting */
    COMMSVC_ERR_MISMATCH = 2,     /* the ranks' calls disagree */
    COMMSVC_ERR_PEER_LOST = 3,    /* another rank died, or left without making the call */
    COMMSVC_ERR_TIMEOUT = 4,      /* a wait outlasted the timeout */
    COMMSVC_ERR_ABORTED = 5,      /* some rank aborted the communicator or the join */
    COMMSVC_ERR_INTERRUPTED = 6,  /* the thread's interrupt check ended a wait */
    COMMSVC_ERR_FORKED = 7,       /* called in the child of a fork */
    COMMSVC_ERR_SIDECAR = 8,      /* the sidecar cannot be started or reached, or it died */
    COMMSVC_ERR_CUDA = 9,         /* the CUDA driver reported an error */
    COMMSVC_ERR_SYSTEM = 10,      /* the operating system refused memory or a descriptor */
    COMMSVC_ERR_UNSUPPORTED = 11, /* a valid request that this version cannot serve */
    COMMSVC_ERR_INTERNAL = 12     /* a bug in commsvc */
};

/* This thread's last failure, as a sentence; "" if there was none. Never NULL. The text belongs to
 * the library and lasts until the thread's next failing call. */
const char *commsvc_last_error(void);

/* The name of a code, such as "COMMSVC_ERR_ARG". Never NULL. */
const char *commsvc_error_name(int code);

/* Sets the calling thread's interrupt check, or removes it (NULL). While a call of this thread
 * waits, the library runs check(arg) on it about ten times a second. A result other than 0 ends the
 * call with COMMSVC_ERR_INTERRUPTED. An interrupted join, collective or free aborts its
 * communicator; an interrupted synchronize leaves the operations running. */
int commsvc_set_interrupt_check(int (*check)(void *arg), void *arg);

/* ---- Datatypes and operators ---- */

typedef int commsvc_datatype_t;
enum {
    COMMSVC_INT8 = 1,
    COMMSVC_UINT8 = 2,
    COMMSVC_INT16 = 3,
    COMMSVC_UINT16 = 4,
    COMMSVC_INT32 = 5,
    COMMSVC_UINT32 = 6,
    COMMSVC_INT64 = 7,
    COMMSVC_UINT64 = 8,
    COMMSVC_FLOAT8_E4M3 = 9, /* no infinity: a result that rounds beyond 448 is NaN */
    COMMSVC_FLOAT8_E5M2 = 10,
    COMMSVC_FLOAT16 = 11,
    COMMSVC_BFLOAT16 = 12,
    COMMSVC_FLOAT32 = 13,
    COMMSVC_FLOAT64 = 14,
    COMMSVC_COMPLEX64 = 15,  /* two float32: real, imaginary */
    COMMSVC_COMPLEX128 = 16, /* two float64 */
    COMMSVC_BOOL = 17,       /* one byte; any value but 0 is true */
    COMMSVC_BYTE = 18,
    /* Pairs for MINLOC and MAXLOC, laid out as struct { T value; int32_t index; }. */
    COMMSVC_FLOAT32_INT32 = 19,
    COMMSVC_FLOAT64_INT32 = 20,
    COMMSVC_INT32_INT32 = 21,
    COMMSVC_INT64_INT32 = 22
};

/* A reduction combines the ranks' values in rank order, and gives the same bits on every rank, at
 * every size, on CPU and GPU. Floats of 8 and 16 bits accumulate in float32 and are rounded once.
 * Every NaN result is the positive quiet NaN. */
typedef int commsvc_op_t;
enum {
    COMMSVC_SUM = 257,    /* integers (wrapping), floats, complex; on bool, LOR */
    COMMSVC_PROD = 258,   /* integers (wrapping), floats, complex; on bool, LAND */
    COMMSVC_MIN = 259,    /* integers, floats (NaN wins, -0 < +0); on bool, LAND */
    COMMSVC_MAX = 260,    /* integers, floats (NaN wins, -0 < +0); on bool, LOR */
    COMMSVC_AVG = 261,    /* integers (no overflow, rounded toward zero), floats, complex */
    COMMSVC_LAND = 262,   /* integers, bool; gives 0 or 1 */
    COMMSVC_LOR = 263,    /* likewise */
    COMMSVC_LXOR = 264,   /* likewise */
    COMMSVC_BAND = 265,   /* integers, byte; on bool, LAND */
    COMMSVC_BOR = 266,    /* integers, byte; on bool, LOR */
    COMMSVC_BXOR = 267,   /* integers, byte; on bool, LXOR */
    COMMSVC_MINLOC = 268, /* pairs: the least value and, among equals, the least index */
    COMMSVC_MAXLOC = 269  /* pairs: the greatest value and, among equals, the least index */
};

/* Gives the bytes that one element takes, padding included. */
int commsvc_type_size(commsvc_datatype_t type, size_t *size);

/* ---- Streams ---- */

/* The last argument of an operation says when it takes effect:
 *
 *   a cudaStream_t     After the stream's earlier work and before its later work. The call returns
 *                      at once. NULL is the legacy stream of the thread's current CUDA context,
 *                      and an error where there is none. The stream must not be capturing.
 *   a host stream      The same, on a queue that the library runs on the CPU.
 *   COMMSVC_BLOCKING   Now, ordered after no stream. The call returns when the result is there.
 *
 * Host and device buffers work with all three. A buffer must stay allocated until the stream has
 * passed the operation. */
typedef struct CUstream_st *commsvc_stream_t;
#define COMMSVC_BLOCKING ((commsvc_stream_t)3)

/* Makes a host stream. */
int commsvc_stream_create(commsvc_stream_t *stream);

/* Runs fn(arg) in a host stream's order, on a thread of the library. It runs even if an operation
 * before it has failed. It must not wait for its own stream. */
int commsvc_stream_enqueue(commsvc_stream_t stream, void (*fn)(void *arg), void *arg);

/* Waits for the work on any stream, and returns the first error of its operations since the last
 * such call.
 *
 * A failed operation releases its stream like one that succeeded, so cudaStreamSynchronize cannot
 * tell them apart: before you trust a result, call this, commsvc_comm_synchronize or
 * commsvc_comm_error. Until some call has returned the error, operations behind it on the same
 * stream fail too, with their communicators. */
int commsvc_stream_synchronize(commsvc_stream_t stream);

/* Synchronizes a host stream, frees it and sets *stream to COMMSVC_BLOCKING. It is freed even if
 * an operation's error is returned; after COMMSVC_ERR_INTERRUPTED it is not. */
int commsvc_stream_destroy(commsvc_stream_t *stream);

/* ---- Communicators ---- */

/* One rank's handle on a communicator. A freed or invented handle is COMMSVC_ERR_ARG. */
typedef struct commsvc_comm *commsvc_comm_t;
#define COMMSVC_COMM_NULL ((commsvc_comm_t)0)

/* Start from COMMSVC_CONFIG_INIT, then set fields. Later versions add fields at the end. */
typedef struct {
    size_t size;    /* sizeof(commsvc_config_t) */
    double timeout; /* seconds that a wait for other ranks may last; 0: $COMMSVC_TIMEOUT, or else
                       600; COMMSVC_NO_TIMEOUT: for ever */
    int64_t device; /* the CUDA ordinal of this rank's GPU, which the sidecar then opens during the
                       join instead of the first operation; or COMMSVC_NO_DEVICE */
} commsvc_config_t;
#define COMMSVC_NO_TIMEOUT (-1.0)
#define COMMSVC_NO_DEVICE (-1)
#define COMMSVC_CONFIG_INIT {sizeof(commsvc_config_t), 0.0, COMMSVC_NO_DEVICE}

/* Joins the processes that `commsvc run`, mpirun, hydra, srun or torchrun started, and waits for
 * them all. Without a launcher the world has one rank. Further calls give the same handle, and
 * each needs its own commsvc_finalize. */
int commsvc_init(commsvc_comm_t *world);

/* Undoes one commsvc_init. The last one frees the world, as commsvc_comm_free does. Other
 * communicators and host streams are not affected. */
int commsvc_finalize(void);

/* Joins the communicator called `name` (1 to 255 bytes) as `rank` of `size` (at most 1024), and
 * waits for the other ranks: any processes or threads of this user that reach the same sidecar.
 * It needs no launcher and no commsvc_init. The name is free again once the communicator has formed
 * or failed. `config` may be NULL. */
int commsvc_comm_join(const char *name, int rank, int size, const commsvc_config_t *config,
                      commsvc_comm_t *comm);

/* Ends this process's waiting joins of `name`, or with NULL all of them and commsvc_init. They and
 * the other ranks that have arrived get COMMSVC_ERR_ABORTED. */
int commsvc_join_abort(const char *name);

int commsvc_comm_rank(commsvc_comm_t comm, int *rank);
int commsvc_comm_size(commsvc_comm_t comm, int *size);

/* Returns the communicator's sticky error, or COMMSVC_SUCCESS, without waiting. An error is always
 * recorded before the streams that it affects are released. */
int commsvc_comm_error(commsvc_comm_t comm);

/* Waits until their streams have passed this rank's operations so far, and returns the sticky
 * error if it has cost an operation. Once the communicator has failed, it waits at most a second. */
int commsvc_comm_synchronize(commsvc_comm_t comm);

/* Fails the communicator on every rank with COMMSVC_ERR_ABORTED, which releases its streams and
 * waiting callers. It does not wait. The handle must still be freed. */
int commsvc_comm_abort(commsvc_comm_t comm);

/* Waits for this rank's operations, leaves, and sets *comm to COMMSVC_COMM_NULL. It does not wait
 * for other ranks to leave. If an operation failed and no call has returned that error yet, this
 * one does; the handle is freed all the same. A process that exits with status 0, with nothing in
 * flight, leaves its communicators in the same way; any other end fails them. */
int commsvc_comm_free(commsvc_comm_t *comm);

/* What a rank's operations have done so far. */
typedef struct {
    size_t size;      /* set to sizeof(commsvc_stats_t) before the call */
    uint64_t issued;  /* operations accepted; they are numbered from 1, as in error messages */
    uint64_t retired; /* operations 1 to `retired` no longer use their buffers */
    uint64_t on_gpu;  /* finished operations that the sidecar ran as one GPU kernel */
    uint64_t on_cpu;  /* finished operations that the sidecar ran on the CPU */
    uint64_t staged;  /* accepted operations whose data this rank copies through shared memory */
    char reason[256]; /* why the latest of those was staged, or "" */
} commsvc_stats_t;

int commsvc_comm_stats(commsvc_comm_t comm, commsvc_stats_t *stats);

/* ---- Collectives ----
 *
 * Every rank makes the same call with the same count, type, op and root; else all get
 * COMMSVC_ERR_MISMATCH. Each rank chooses its own memory and stream. A buffer may come from any
 * allocator and have any alignment. One that a rank does not use, or whose count is 0, may be NULL.
 *
 * `count` is in elements, for one rank's block. Below, N is the number of ranks.
 *
 * COMMSVC_IN_PLACE works as in MPI. Passing the address that it stands for means the same. Any
 * other overlap of `send` and `recv` is refused.
 *
 * After a failure the contents of `recv` are undefined. */
#define COMMSVC_IN_PLACE ((void *)-1)

/* No rank's stream passes until every rank's stream has arrived. */
int commsvc_barrier(commsvc_comm_t comm, commsvc_stream_t stream);

/* Copies the root's `buf` into every other rank's. */
int commsvc_bcast(void *buf, size_t count, commsvc_datatype_t type, int root, commsvc_comm_t comm,
                  commsvc_stream_t stream);

/* Combines every `send` into the root's `recv`. In place, at the root: its input is in `recv`. */
int commsvc_reduce(const void *send, void *recv, size_t count, commsvc_datatype_t type,
                   commsvc_op_t op, int root, commsvc_comm_t comm, commsvc_stream_t stream);

/* Combines every `send` into every `recv`. In place: the input is in `recv`. */
int commsvc_allreduce(const void *send, void *recv, size_t count, commsvc_datatype_t type,
                      commsvc_op_t op, commsvc_comm_t comm, commsvc_stream_t stream);

/* Copies rank r's `send` into block r of every `recv`, which holds N blocks. In place: the input
 * is already in the rank's own block. */
int commsvc_allgather(const void *send, void *recv, size_t count, commsvc_datatype_t type,
                      commsvc_comm_t comm, commsvc_stream_t stream);

/* Combines block r of every `send`, which holds N blocks, into rank r's `recv`. In place: `recv`
 * holds the N input blocks, and the result replaces the first. `recv` may also be the rank's own
 * block of `send`, as in NCCL. */
int commsvc_reduce_scatter(const void *send, void *recv, size_t count, commsvc_datatype_t type,
                           commsvc_op_t op, commsvc_comm_t comm, commsvc_stream_t stream);

/* Copies rank r's `send` into block r of the root's `recv`, which holds N blocks. In place, at the
 * root: its input is already in its own block. */
int commsvc_gather(const void *send, void *recv, size_t count, commsvc_datatype_t type, int root,
                   commsvc_comm_t comm, commsvc_stream_t stream);

/* Copies block r of the root's `send`, which holds N blocks, into rank r's `recv`. In place, at the
 * root: pass COMMSVC_IN_PLACE as `recv`, and its own block stays where it is. */
int commsvc_scatter(const void *send, void *recv, size_t count, commsvc_datatype_t type, int root,
                    commsvc_comm_t comm, commsvc_stream_t stream);

/* Copies block j of rank i's `send` into block i of rank j's `recv`; both hold N blocks. In place:
 * the input is in `recv`. */
int commsvc_alltoall(const void *send, void *recv, size_t count, commsvc_datatype_t type,
                     commsvc_comm_t comm, commsvc_stream_t stream);

#ifdef __cplusplus
}
#endif

#endif /* COMMSVC_H */
