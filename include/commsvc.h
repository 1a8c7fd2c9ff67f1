/* commsvc: MPI's messages and collectives, in the order of a CUDA stream.
 *
 * This header is the reference manual. It is C99 and C++17, and needs no CUDA header.
 *
 * Errors.   Every call returns COMMSVC_SUCCESS or an error code, and commsvc_last_error() explains
 *           the code. A refused argument changes nothing, and a truncation concerns one receive.
 *           Any other failure of an operation sticks to its communicator, on every rank: free it
 *           and join a new one, or shrink it. A failed operation holds its stream until the program
 *           has been told; see "Failure on a stream".
 * Threads.  Every call may be made from any thread. Operations on one communicator match in the
 *           order in which each rank calls them.
 * Fork.     The library does not survive fork(): in the child of a process that has loaded it,
 *           calls return COMMSVC_ERR_FORKED. Exec first, or load the library after the fork.
 * Signals.  They stay the program's: handlers need no flag, and the library's threads take none. A
 *           host function runs with the signal mask of the thread that enqueued it. A handler must
 *           not call commsvc, or jump out of a call.
 */
#ifndef COMMSVC_H
#define COMMSVC_H

#ifdef __CUDACC_RTC__ /* NVRTC has size_t, but no standard headers. */
typedef int int32_t;
typedef long int64_t;
typedef unsigned uint32_t;
typedef unsigned long uint64_t;
#else
#include <stddef.h>
#include <stdint.h>
#endif

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Version ---- */

#define COMMSVC_VERSION_MAJOR 0
#define COMMSVC_VERSION_MINOR 2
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
    COMMSVC_ERR_INTERNAL = 12,    /* a bug in commsvc */
    COMMSVC_ERR_TRUNCATE = 13     /* a message was longer than its receive's buffer */
};

/* This thread's last failure, as a sentence; "" if there was none. Never NULL. The text belongs to
 * the library and lasts until the thread's next failing call. */
const char *commsvc_last_error(void);

/* For layers on this interface: makes a copy of `text` this thread's last error, and returns `code`. */
int commsvc_set_last_error(int code, const char *text);

/* The name of a code, such as "COMMSVC_ERR_ARG". Never NULL. */
const char *commsvc_error_name(int code);

/* Sets the calling thread's interrupt check, or removes it (NULL). While a call of this thread
 * waits, the library runs check(arg) on it about ten times a second. A result other than 0 ends the
 * call with COMMSVC_ERR_INTERRUPTED. An interrupted join, operation, probe or free aborts its
 * communicator. An interrupted synchronize, or wait for requests, leaves the operations running
 * and the requests valid. */
int commsvc_set_interrupt_check(int (*check)(void *arg), void *arg);

/* Sets the calling thread's progress hook, or removes it (NULL). While a call of this thread waits
 * for operations, the library runs hook(arg) on it about every 100 microseconds or sooner; in other
 * waits, about ten times a second. That keeps another library's transfers moving, at the cost of
 * CPU time. The hook must not call commsvc. */
typedef void (*commsvc_hook_t)(void *arg);
int commsvc_set_progress_hook(commsvc_hook_t hook, void *arg);
int commsvc_get_progress_hook(commsvc_hook_t *hook, void **arg);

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
    COMMSVC_INT64_INT32 = 22,
    /* The 8-bit floats again, but saturating, as in CUDA and NCCL: a result beyond the largest number
     * (448, or 57344), infinity included, is that number with the result's sign. */
    COMMSVC_FLOAT8_E4M3_SATFINITE = 23,
    COMMSVC_FLOAT8_E5M2_SATFINITE = 24
};

/* A reduction combines the ranks' values in rank order, and gives the same bits on every rank, at
 * every size, on CPU and GPU. Across nodes it combines each node's, and then the nodes'.
 * Floats of 8 and 16 bits accumulate in float32 and are rounded once.
 * Every NaN result is the positive quiet NaN.
 *
 * An average does not overflow, even if its sum would. For that, across nodes each value is first
 * divided by the least power of two that is at least the number of ranks, which rounds only a float32
 * or float64 that becomes subnormal. */
typedef int commsvc_op_t;
enum {
    COMMSVC_SUM = 257,    /* integers (wrapping), floats, complex; on bool, LOR */
    COMMSVC_PROD = 258,   /* integers (wrapping), floats, complex; on bool, LAND */
    COMMSVC_MIN = 259,    /* integers, floats (NaN wins, -0 < +0); on bool, LAND */
    COMMSVC_MAX = 260,    /* integers, floats (NaN wins, -0 < +0); on bool, LOR */
    COMMSVC_AVG = 261,    /* integers (rounded toward zero), floats, complex */
    COMMSVC_LAND = 262,   /* integers, bool; gives 0 or 1 */
    COMMSVC_LOR = 263,    /* likewise */
    COMMSVC_LXOR = 264,   /* likewise */
    COMMSVC_BAND = 265,   /* integers, byte; on bool, LAND */
    COMMSVC_BOR = 266,    /* integers, byte; on bool, LOR */
    COMMSVC_BXOR = 267,   /* integers, byte; on bool, LXOR */
    COMMSVC_MINLOC = 268, /* pairs: the least value and, among equals, the least index */
    COMMSVC_MAXLOC = 269, /* pairs: the greatest value and, among equals, the least index */
    COMMSVC_WRAPPED_AVG = 270, /* integers: as AVG, but the sum wraps before it is divided, as in NCCL */
    COMMSVC_FMIN = 271,   /* floats: as MIN, but NaN loses to any number, as in C's fmin and in NCCL */
    COMMSVC_FMAX = 272    /* floats: likewise for MAX */
};

/* Gives the bytes of data in one element. A pair's padding counts. */
int commsvc_type_size(commsvc_datatype_t type, size_t *size);

/* Gives how many bytes apart the elements of an array are. */
int commsvc_type_extent(commsvc_datatype_t type, size_t *extent);

/* Gives MPI's other bounds, in bytes from a buffer's address: where an element's extent starts, where
 * its lowest byte of data lies, and the length from there to its highest. Any may be NULL. */
int commsvc_type_bounds(commsvc_datatype_t type, ptrdiff_t *lower, ptrdiff_t *true_lower,
                        size_t *true_extent);

/* The next calls make datatypes from others, as MPI's of the same names do. None needs a commit, and
 * their arrays are read during the call. Every operation takes these types, and counts only the built-in
 * elements in them, so the ranks' layouts may differ. One whose elements overlap cannot be written to.
 *
 * A type that at most three strides can describe is used in place, however it was made. Any other is
 * irregular: it is packed, on a GPU by a kernel, and staged. Its irregular part has at most 2^24 separate
 * runs of bytes, but may be repeated without limit. Making the first in a CUDA context may load that
 * kernel, which waits for the context's work as any first launch does, but never for an operation. */

/* `count` elements of `old`, one after another. */
int commsvc_type_contiguous(size_t count, commsvc_datatype_t old, commsvc_datatype_t *type);

/* `count` blocks of `length` elements, which start `stride` elements apart, or for hvector `stride` bytes. */
int commsvc_type_vector(size_t count, size_t length, size_t stride, commsvc_datatype_t old,
                        commsvc_datatype_t *type);
int commsvc_type_hvector(size_t count, size_t length, size_t stride, commsvc_datatype_t old,
                         commsvc_datatype_t *type);

/* `count` blocks, in any order in memory. Block i has lengths[i] elements, or `length`. It starts
 * displs[i] elements from the buffer's address, or in the `h` forms displs[i] bytes. */
int commsvc_type_indexed(size_t count, const size_t lengths[], const ptrdiff_t displs[],
                         commsvc_datatype_t old, commsvc_datatype_t *type);
int commsvc_type_hindexed(size_t count, const size_t lengths[], const ptrdiff_t displs[],
                          commsvc_datatype_t old, commsvc_datatype_t *type);
int commsvc_type_indexed_block(size_t count, size_t length, const ptrdiff_t displs[],
                               commsvc_datatype_t old, commsvc_datatype_t *type);
int commsvc_type_hindexed_block(size_t count, size_t length, const ptrdiff_t displs[],
                                commsvc_datatype_t old, commsvc_datatype_t *type);

/* As hindexed, but block i has elements of types[i]. The extent is rounded up as a C struct's is; but
 * if some blocks are resized or subarrays, it spans just those. If the built-in elements are of several
 * types, they all count as COMMSVC_BYTE. */
int commsvc_type_struct(size_t count, const size_t lengths[], const ptrdiff_t displs[],
                        const commsvc_datatype_t types[], commsvc_datatype_t *type);

/* A box in an array of `ndims` dimensions. In dimension d the array has sizes[d] elements, of which the
 * box has lengths[d] from starts[d] on. A buffer's address, and the extent, are the whole array's. */
int commsvc_type_subarray(int ndims, const size_t sizes[], const size_t lengths[], const size_t starts[],
                          int order, commsvc_datatype_t old, commsvc_datatype_t *type);
#define COMMSVC_ORDER_C 1       /* the last dimension is contiguous */
#define COMMSVC_ORDER_FORTRAN 2 /* the first is */

/* The data of `old`, with other bounds. So the elements of an array can skip padding, or interleave. */
int commsvc_type_resized(commsvc_datatype_t old, ptrdiff_t lower, size_t extent, commsvc_datatype_t *type);

/* Frees a datatype that was made, and sets *type to 0. Operations and types that use it go on. */
int commsvc_type_free(commsvc_datatype_t *type);

/* Makes an operator for numbers: each rank's values are multiplied by that rank's `factor`, and then
 * summed. The factor, each product and each sum are rounded to float32, or to float64 for float64
 * and complex128. Integers wrap, and need a whole factor from -2^53 to 2^53. */
int commsvc_op_create_premul_sum(double factor, commsvc_op_t *op);

/* The same, but each operation reads the factor when its stream gets there, and so does each replay. It is
 * one element of the operation's datatype, or for a complex one a real number, in any memory. A CUDA
 * stream may block the caller to read host memory. An integer beyond 2^53 fails the communicator. */
int commsvc_op_create_premul_sum_indirect(const void *factor, commsvc_op_t *op);

/* Sets inout[i] to in[i] combined with inout[i], in that order, for `count` elements. They are laid out as
 * `type` says, which is the operation's own. It returns 0; any other result fails the communicator with
 * COMMSVC_ERR_ABORTED, and with the text that it has given to commsvc_set_last_error.
 *
 * It runs on copies of the data, on a thread of the library, and for several communicators at once. It must
 * not wait for commsvc, or start an operation. */
typedef int (*commsvc_op_function_t)(const void *in, void *inout, size_t count, commsvc_datatype_t type,
                                     void *arg);

/* Makes a user-defined operator, for any datatype, in reduce, allreduce, the reduce_scatters and the scans.
 * Every rank of such a call must pass one. Its buffers must be host memory, else COMMSVC_ERR_UNSUPPORTED.
 * `function` and `arg` must stay valid while an operation uses them.
 *
 * The values are combined from the left in rank order, also across nodes, and whether or not the operator
 * is `commutative`. So a function that depends on its operands alone gives every rank the same bits.
 * A rank receives every input of its result: an allreduce or a scan moves as much as an allgather. */
int commsvc_op_create(commsvc_op_function_t function, void *arg, int commutative, commsvc_op_t *op);

/* Gives 0 for a user-defined operator that was not made as commutative, and 1 for any other. */
int commsvc_op_commutative(commsvc_op_t op, int *commutative);

/* Frees an operator that was made, and sets *op to 0. Operations that use it go on. */
int commsvc_op_free(commsvc_op_t *op);

/* ---- Streams ---- */

/* The last argument of an operation says when it takes effect:
 *
 *   a cudaStream_t     After the stream's earlier work and before its later work. The call returns
 *                      at once. NULL is the legacy stream of the thread's current CUDA context,
 *                      and an error where there is none; for the per-thread default stream pass
 *                      cudaStreamPerThread. If the stream is capturing, see "Recorded operations".
 *   a host stream      The same, on a queue that the library runs on the CPU.
 *   COMMSVC_BLOCKING   Now, ordered after no stream. The call returns when the result is there.
 *
 * Host and device buffers work with all three. A buffer must stay allocated until the stream has
 * passed the operation. */
typedef struct CUstream_st *commsvc_stream_t;
#define COMMSVC_BLOCKING ((commsvc_stream_t)3)

/* Makes a host stream. */
int commsvc_stream_create(commsvc_stream_t *stream);

/* Runs fn(arg) in a host stream's order, on a thread of the library. If an operation before it
 * fails, it runs once the program has been told. It must not wait for its own stream. */
int commsvc_stream_enqueue(commsvc_stream_t stream, void (*fn)(void *arg), void *arg);

/* Failure on a stream. CUDA has no way to fail a stream, so one that goes on looks like a success.
 * An operation that fails, or a receive that is truncated, therefore holds the stream that waits for
 * it, and its error is printed. The stream goes on once the program has been told:
 *
 *   - a call returns the error to the thread that enqueued the operation or its wait, or that
 *     captured it in a graph;
 *   - any thread waits for it with commsvc_stream_synchronize or commsvc_comm_synchronize; or
 *   - any thread aborts, shrinks or frees the communicator.
 *
 * The work behind it then runs on undefined data, except that the operations among it fail too, with
 * their communicators. If nobody is told within $COMMSVC_HOLD_TIMEOUT (5 s), or before the process
 * exits, the process ends with the message and status 1. So a program that is to survive a failure
 * waits with these calls rather than with CUDA's, or chooses COMMSVC_FAILURE_RELEASE. */

/* Waits for the work on any stream, and returns the first error of its operations since the last
 * such call. If the stream seems to lie behind another that a failure of this thread's holds, it
 * returns that error. */
int commsvc_stream_synchronize(commsvc_stream_t stream);

/* Synchronizes a host stream, frees it and sets *stream to COMMSVC_BLOCKING. It is freed even if
 * an operation's error is returned; after COMMSVC_ERR_INTERRUPTED it is not. */
int commsvc_stream_destroy(commsvc_stream_t *stream);

/* ---- Packing ----
 *
 * These copy between `count` elements and their packed form: their data in order, without gaps, as a
 * receive of COMMSVC_BYTE would get it. It takes `count` times the type's size, and `packed` must have at
 * least that many `bytes`. They need no communicator, and act at once even inside a group.
 *
 * Each buffer may be any memory. A CUDA stream does the work itself if `buf` is device memory, and `packed`
 * is that too or is pinned. Otherwise the call waits for the stream as commsvc_stream_synchronize does,
 * and cannot be captured. A host stream that can no longer reach a buffer ends the process. */
int commsvc_pack(const void *buf, size_t count, commsvc_datatype_t type, void *packed, size_t bytes,
                 commsvc_stream_t stream);
int commsvc_unpack(const void *packed, size_t bytes, void *buf, size_t count, commsvc_datatype_t type,
                   commsvc_stream_t stream);

/* ---- Communicators ---- */

/* One rank's handle on a communicator. A freed or invented handle is COMMSVC_ERR_ARG. */
typedef struct commsvc_comm *commsvc_comm_t;
#define COMMSVC_COMM_NULL ((commsvc_comm_t)0)

/* Start from COMMSVC_CONFIG_INIT, then set fields. Later versions add fields at the end. */
typedef struct {
    size_t size;    /* sizeof(commsvc_config_t) */
    double timeout; /* seconds that a wait for other ranks may last; 0: $COMMSVC_TIMEOUT, or else
                       600; COMMSVC_NO_TIMEOUT: for ever, and without a warning;
                       COMMSVC_NO_DEFAULT_TIMEOUT: $COMMSVC_TIMEOUT, or else for ever */
    int64_t device; /* the CUDA ordinal of this rank's GPU, which the sidecar then opens during the
                       join instead of the first operation; or COMMSVC_NO_DEVICE */
    const char *rendezvous; /* where ranks on several nodes meet, as for commsvc_rendezvous_create;
                               or NULL if they are on one */
    const char *name;       /* as for commsvc_comm_set_name, from the start of the join; or NULL */
} commsvc_config_t;
#define COMMSVC_NO_TIMEOUT (-1.0)
#define COMMSVC_NO_DEFAULT_TIMEOUT (-2.0)
#define COMMSVC_NO_DEVICE (-1)
#define COMMSVC_CONFIG_INIT {sizeof(commsvc_config_t), 0.0, COMMSVC_NO_DEVICE, 0, 0}

/* Joins the processes that `commsvc run`, mpirun, hydra, srun or torchrun started, on any nodes,
 * and waits for them all. Without a launcher the world has one rank. Further calls give the
 * same handle, and each needs its own commsvc_finalize. A program that also uses MPI calls
 * MPI_Init first. */
int commsvc_init(commsvc_comm_t *world);

/* Undoes one commsvc_init. The last one frees the world, as commsvc_comm_free does. Other
 * communicators and host streams are not affected. */
int commsvc_finalize(void);

/* Joins the communicator called `name` (1 to 255 bytes) as `rank` of `size` (at most 1024), and
 * waits for the other ranks: any processes or threads of this user that reach the same sidecar,
 * or that give the same rendezvous. It needs no launcher and no commsvc_init. The name is free again
 * once the communicator has formed or failed. `config` may be NULL. */
int commsvc_comm_join(const char *name, int rank, int size, const commsvc_config_t *config,
                      commsvc_comm_t *comm);

/* A rendezvous is "SECRET@HOST" or "SECRET@HOST:PORT". HOST is a node that has a rank of the join.
 * Without a PORT, one follows from the join's name. A SECRET has at least 16 bytes. If
 * $COMMSVC_SECRET is set, the nodes must prove that too, and need no SECRET.
 *
 * This makes one on this node, with a new secret, for the program to give to the other ranks. It
 * opens nothing, and serves any number of joins. `text` needs room for COMMSVC_MAX_RENDEZVOUS. */
int commsvc_rendezvous_create(char *text, size_t size);
#define COMMSVC_MAX_RENDEZVOUS 128

/* Gives a rendezvous on the node of `rank`, the same on every rank of `comm`, also after a failure: for
 * joining again. It is "" if the ranks are all on one node, which a join takes as NULL. */
int commsvc_comm_rendezvous(commsvc_comm_t comm, int rank, char *text, size_t size);

/* Ends this process's waiting joins of `name`, or with NULL all of them and commsvc_init. They and
 * the other ranks that have arrived get COMMSVC_ERR_ABORTED. NULL also ends this process's shrinks,
 * which the other ranks finish without it. */
int commsvc_join_abort(const char *name);

int commsvc_comm_rank(commsvc_comm_t comm, int *rank);
int commsvc_comm_size(commsvc_comm_t comm, int *size);

/* The next four calls are collective: every rank of the parent makes the same one, and waits for
 * the others. A new communicator has the parent's timeout and action on failure, and from then on is
 * independent of it: its operations match, fail and are freed on their own. If some rank or its sidecar
 * has no room for it, every rank gets an error that names the limit, and the parent stays usable. */

/* Makes a communicator of the same ranks. */
int commsvc_comm_dup(commsvc_comm_t comm, commsvc_comm_t *out);

/* Makes a communicator for each `color` (0 or more), with its ranks in the order of `key` and then
 * of the parent. The color COMMSVC_UNDEFINED gets COMMSVC_COMM_NULL. */
int commsvc_comm_split(commsvc_comm_t comm, int color, int key, commsvc_comm_t *out);
#define COMMSVC_UNDEFINED (-32766)

/* Splits by what the ranks share: `by` is one of these, or COMMSVC_UNDEFINED. A rank's GPU is that
 * of its configuration, or else of the thread's current CUDA context. With neither it gets
 * COMMSVC_COMM_NULL. */
int commsvc_comm_split_type(commsvc_comm_t comm, int by, int key, commsvc_comm_t *out);
#define COMMSVC_SPLIT_NODE 1
#define COMMSVC_SPLIT_DEVICE 2

/* Makes one communicator in which this rank of `parent` has `count` ranks, or none with 0. They are
 * numbered one after another, in the parent's order, and `out` gets a handle for each.
 *
 * Each endpoint acts as a process does, and is freed on its own. Give each a thread, or make one
 * thread's calls for all of them inside a group. The reason is that a call does not make a CUDA
 * stream wait until this process's other ranks have made the calls that it waits for. */
int commsvc_comm_create_endpoints(commsvc_comm_t parent, int count, commsvc_comm_t out[]);

/* This rank's name for the communicator, which its errors show: at most COMMSVC_MAX_NAME bytes, the
 * final 0 included. At first it is that of the join, "world", or one made from the parent's. A
 * `size` too small for it is an error. */
int commsvc_comm_set_name(commsvc_comm_t comm, const char *name);
int commsvc_comm_get_name(commsvc_comm_t comm, char *name, size_t size);
#define COMMSVC_MAX_NAME 256

/* Returns the communicator's sticky error, or COMMSVC_SUCCESS, without waiting. It releases only the
 * streams on which the calling thread has enqueued the failed work, so a watchdog may poll it.
 *
 * This call, commsvc_comm_synchronize and commsvc_comm_free also return the truncation of a receive
 * on a stream, if no call has returned it yet. */
int commsvc_comm_error(commsvc_comm_t comm);

/* Waits until this rank's operations so far, requests included, have finished and their streams
 * have passed them. Returns the sticky error if it has cost an operation. Once the communicator has
 * failed, it waits at most a second. */
int commsvc_comm_synchronize(commsvc_comm_t comm);

/* Fails the communicator on every rank with COMMSVC_ERR_ABORTED, which releases this rank's streams
 * and every rank's waiting callers. It does not wait. The handle must still be freed. */
int commsvc_comm_abort(commsvc_comm_t comm);

/* Makes a communicator of the ranks that survive, in their old order. It works whether or not `comm`
 * has failed, acts at once even inside a group, and leaves `comm` to be freed.
 *
 * It waits until every rank has called it, died, or freed `comm`. At the timeout it goes on without
 * the rest, which get COMMSVC_ERR_TIMEOUT if they call it later. So all that succeed have the same
 * ranks. Unless it is NULL, `survivors` needs room for the size of `comm`, and gets each new rank's
 * old number. If the rank's own sidecar has died, it cannot know who survives: join again instead.
 * Nodes that have lost each other go on apart, so check that enough ranks are left. */
int commsvc_comm_shrink(commsvc_comm_t comm, int survivors[], commsvc_comm_t *out);

/* This rank's timeout, as in commsvc_config_t. It counts only time in which a stream or a caller waits
 * and the process runs, so a request has no clock until something waits for it. A change also holds for
 * the waits that have begun, but not for device handles that exist, or communicators that have been made
 * from this one. */
int commsvc_comm_set_timeout(commsvc_comm_t comm, double seconds);
int commsvc_comm_get_timeout(commsvc_comm_t comm, double *seconds);

/* What this rank's failed operations do with their streams: at first $COMMSVC_ON_FAILURE, or else hold.
 * With COMMSVC_FAILURE_RELEASE a stream goes on at once, like one that has succeeded, and the process is
 * never ended. As with MPI_ERRORS_RETURN, the program must then ask before it trusts a result, by
 * commsvc_stream_synchronize, commsvc_comm_synchronize or commsvc_comm_error.
 *
 * COMMSVC_FAILURE_HOLD_UNTIL_FREE is for a layer that cannot know what its caller does with an error.
 * Only commsvc_comm_free, or another action, then lets a stream go, so commsvc_stream_synchronize waits
 * for those. From commsvc_comm_abort until then, the process is not ended. */
int commsvc_comm_set_on_failure(commsvc_comm_t comm, int action);
int commsvc_comm_get_on_failure(commsvc_comm_t comm, int *action);
#define COMMSVC_FAILURE_HOLD 1
#define COMMSVC_FAILURE_RELEASE 2
#define COMMSVC_FAILURE_HOLD_UNTIL_FREE 3

/* If `quiet` is not 0, this rank does not print COMMSVC_ERR_ABORTED, which its calls still return. It
 * is for a program that aborts because of an error of its own, and reports that one. A communicator
 * that is made from this one has the same choice. */
int commsvc_comm_set_quiet_aborts(commsvc_comm_t comm, int quiet);

/* Waits for this rank's operations, leaves, and sets *comm to COMMSVC_COMM_NULL. It does not wait
 * for other ranks to leave, and they can still receive what it has sent. If an operation failed and
 * no call has returned that error yet, this one does; the handle is freed all the same. A process
 * that exits with status 0, with nothing in flight, leaves its communicators in the same way; any
 * other end fails them.
 *
 * Its windows and persistent operations can then only be freed. Its graphs and device handles go on
 * working, and the rank leaves when the last is gone. */
int commsvc_comm_free(commsvc_comm_t *comm);

/* What a rank's operations have done so far. */
typedef struct {
    size_t size;      /* set to sizeof(commsvc_stats_t) before the call */
    uint64_t issued;  /* operations accepted; each half of a sendrecv is one, and so are a probe and a
                         persistent operation's wait. What graphs and kernels run is not counted. */
    uint64_t retired; /* once this reaches an earlier value of `issued`, the plain calls and the
                         waits made until then no longer use their buffers */
    uint64_t on_gpu;  /* finished operations that ran as GPU kernels */
    uint64_t on_cpu;  /* finished operations that ran on a CPU */
    uint64_t staged;  /* accepted operations whose data this rank has staged */
    char reason[256]; /* why the latest of those was staged, or "" */
} commsvc_stats_t;

int commsvc_comm_stats(commsvc_comm_t comm, commsvc_stats_t *stats);

/* ---- Memory ----
 *
 * Any memory works. The sidecar uses these directly: cudaMalloc memory; virtual memory that was
 * created with CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, such as PyTorch's expandable segments; and
 * commsvc_alloc memory. All else is staged. Device memory is copied into a workspace on its GPU,
 * which is freed after a second without use. Host memory, and device memory for which the GPU has no
 * room, is copied in pieces through at most 256 MiB for each rank of a communicator. So are small
 * buffers where that is faster, and host memory in a short message.
 *
 * The sidecar lets go of memory within 2 s of the application's freeing it. Other ranks map cudaMalloc
 * memory too, and may keep some of it until commsvc_trim: docs/paths.md says when. */

/* Allocates memory that can be used directly, aligned to at least 256 bytes. Device memory comes from the
 * thread's current CUDA context. Host memory is not pinned, is not inherited by a fork, and takes
 * whole pages. For 0 bytes, *buf is NULL. */
int commsvc_alloc(size_t bytes, int kind, void **buf);
#define COMMSVC_MEMORY_HOST 1
#define COMMSVC_MEMORY_DEVICE 2

/* Frees it, unless it is NULL. No operation may still use it. Device memory waits as cudaFree does. */
int commsvc_free(void *buf);

/* Gives COMMSVC_MEMORY_DEVICE for an address in device or managed memory, and COMMSVC_MEMORY_HOST for
 * any other. It needs no CUDA context, and no GPU. */
int commsvc_memory_kind(const void *buf, int *kind);

/* Optional. Shares a range with the sidecar now, instead of at its first use. It also promises that
 * the range keeps its pages until it is deregistered and the operations recorded meanwhile are gone,
 * which lets those use virtual memory directly. Memory that is staged is accepted too. */
int commsvc_register(const void *buf, size_t bytes, commsvc_comm_t comm);

/* Undoes the latest commsvc_register of this address. Freeing the communicator undoes them all. */
int commsvc_deregister(const void *buf, commsvc_comm_t comm);

/* Frees the library's idle workspaces, and returns once the sidecar has let go of all that this
 * process has freed. It also has the other ranks unmap that, as far as their streams allow now. */
int commsvc_trim(void);

/* The way that one operation's data takes on this rank. */
typedef struct {
    size_t size;      /* set to sizeof(commsvc_path_t) before the call */
    int send, recv;   /* for each buffer: COMMSVC_PATH_NONE, _DIRECT or _STAGED */
    int processor;    /* what ran it: COMMSVC_ON_GPU, _ON_CPU, or 0 if nothing has yet */
    int reserved;
    char reason[256]; /* why a buffer is staged, or why the CPU ran it on device memory; or "" */
} commsvc_path_t;
#define COMMSVC_PATH_NONE 0
#define COMMSVC_PATH_DIRECT 1
#define COMMSVC_PATH_STAGED 2
#define COMMSVC_ON_CPU 1
#define COMMSVC_ON_GPU 2

/* Describes the operation that this rank has started or recorded last. It does not wait. */
int commsvc_comm_last_path(commsvc_comm_t comm, commsvc_path_t *path);

/* ---- Requests ----
 *
 * Every operation has an `i` form, which takes the same arguments and then a request. It starts
 * after its stream's earlier work, or with COMMSVC_BLOCKING now, but holds back neither that stream
 * nor the caller. It makes progress without any further call. Its buffers belong to it until a wait
 * or a test has completed the request, which also frees it and sets it to COMMSVC_REQUEST_NULL.
 *
 * A request outlives its communicator. One call at a time may wait for it or test it. For
 * COMMSVC_REQUEST_NULL, waits and tests succeed at once with an empty status. */
typedef struct commsvc_request *commsvc_request_t;
#define COMMSVC_REQUEST_NULL ((commsvc_request_t)0)

/* What a receive or a probe found. The status of anything else is empty: COMMSVC_ANY_SOURCE,
 * COMMSVC_ANY_TAG and zeros, but for `error` and `cancelled`. Wherever one is asked for, NULL will
 * do. */
typedef struct {
    int source;
    int tag;
    int error;               /* this operation's own result */
    int cancelled;           /* 1 if commsvc_cancel took it back */
    commsvc_datatype_t type; /* the built-in type that was sent */
    int reserved;
    size_t count; /* whole elements received, of the receive's type; from a probe, of `type` */
    size_t bytes; /* the bytes received; from a probe, those of the message */
} commsvc_status_t;

/* With COMMSVC_BLOCKING, waits for the operation and returns its result. With any other stream, not
 * necessarily the one that started it, holds back that stream's later work instead. Then `status`
 * must be NULL. An error or a truncation that is known is returned, and any other shows as that of a
 * plain call on the stream. */
int commsvc_wait(commsvc_request_t *request, commsvc_status_t *status, commsvc_stream_t stream);

/* commsvc_wait for each. It completes them all, even if some fail, and returns the first error. */
int commsvc_waitall(int count, commsvc_request_t requests[], commsvc_status_t statuses[],
                    commsvc_stream_t stream);

/* Blocks until one has finished, and completes it; of several, any one. If all are null, *index is
 * COMMSVC_UNDEFINED. */
int commsvc_waitany(int count, commsvc_request_t requests[], int *index, commsvc_status_t *status);

/* If the operation has finished, completes the request and sets *done to 1; else sets it to 0. */
int commsvc_test(commsvc_request_t *request, int *done, commsvc_status_t *status);

/* Asks to take back a send or a receive, and does not wait. The request must still be completed.
 * That then needs no other rank if the status says `cancelled`; otherwise it was too late, and the
 * operation finishes as usual. A collective or a sendrecv cannot be cancelled. */
int commsvc_cancel(commsvc_request_t request);

/* ---- Groups ----
 *
 * Between these two calls, a thread's operations and its calls that make communicators are only
 * checked and noted. commsvc_group_end starts them all before it waits for any, so they cannot
 * deadlock among themselves, whatever their order, communicators and streams. Those in a row on
 * one communicator and stream cost that stream one submission. None may write what another uses.
 *
 * commsvc_group_end waits for the blocking ones, fills in their statuses and the new communicators,
 * and returns the first error. A request is given out at once, but cannot be used before that.
 * Groups nest, and the outermost one counts. */
int commsvc_group_start(void);
int commsvc_group_end(void);

/* Ends this thread's group, with those around it, and starts none of its operations. Their requests
 * count as cancelled. Outside a group it does nothing. */
int commsvc_group_discard(void);

/* Gives the number of groups that this thread has started and not ended. */
int commsvc_group_depth(int *depth);

/* ---- Messages ----
 *
 * A receive takes the message with its source and tag, on its communicator. Of two messages from
 * one rank that both fit, the one whose send was called first is taken first; and of two receives
 * that fit, the one called first takes it. That holds across streams. A receive from any source
 * considers only sends that their streams have reached.
 *
 * A message may be shorter than the buffer, and then changes only its own bytes. Of a longer one
 * the start arrives, and the receive has COMMSVC_ERR_TRUNCATE. Both sides must have the same
 * built-in type, unless one has COMMSVC_BYTE or the message is empty; else COMMSVC_ERR_MISMATCH.
 *
 * A tag is 0 or more. A rank may send to itself. With the peer COMMSVC_PROC_NULL a call does
 * nothing, and a status has that source. `status` must be NULL unless the call blocks. */
#define COMMSVC_ANY_SOURCE (-1)
#define COMMSVC_PROC_NULL (-2)
#define COMMSVC_ANY_TAG (-1)

/* Finishes when the buffer may be used again. A message of at most COMMSVC_EAGER_BYTES needs no
 * receiver for that, while the rank has under 64 MiB and 2,097,152 of them waiting on this
 * communicator. Beyond that, and for longer ones, it waits for the receive. */
int commsvc_send(const void *buf, size_t count, commsvc_datatype_t type, int dest, int tag,
                 commsvc_comm_t comm, commsvc_stream_t stream);
#define COMMSVC_EAGER_BYTES 65536

/* A send that finishes only once its receive has started. */
int commsvc_ssend(const void *buf, size_t count, commsvc_datatype_t type, int dest, int tag,
                  commsvc_comm_t comm, commsvc_stream_t stream);

int commsvc_recv(void *buf, size_t count, commsvc_datatype_t type, int source, int tag,
                 commsvc_comm_t comm, commsvc_status_t *status, commsvc_stream_t stream);

/* A send and a receive at once, as in a group. The buffers must not overlap. */
int commsvc_sendrecv(const void *send, size_t send_count, int dest, int send_tag, void *recv,
                     size_t recv_count, commsvc_datatype_t type, int source, int recv_tag,
                     commsvc_comm_t comm, commsvc_status_t *status, commsvc_stream_t stream);

/* Waits for a message that a receive called now would take, and describes it without taking it. */
int commsvc_probe(int source, int tag, commsvc_comm_t comm, commsvc_status_t *status);

/* The same if there is one now, with *found set to 1; else sets it to 0. */
int commsvc_iprobe(int source, int tag, commsvc_comm_t comm, int *found, commsvc_status_t *status);

int commsvc_isend(const void *buf, size_t count, commsvc_datatype_t type, int dest, int tag,
                  commsvc_comm_t comm, commsvc_stream_t stream, commsvc_request_t *request);
int commsvc_issend(const void *buf, size_t count, commsvc_datatype_t type, int dest, int tag,
                   commsvc_comm_t comm, commsvc_stream_t stream, commsvc_request_t *request);
int commsvc_irecv(void *buf, size_t count, commsvc_datatype_t type, int source, int tag,
                  commsvc_comm_t comm, commsvc_stream_t stream, commsvc_request_t *request);
int commsvc_isendrecv(const void *send, size_t send_count, int dest, int send_tag, void *recv,
                      size_t recv_count, commsvc_datatype_t type, int source, int recv_tag,
                      commsvc_comm_t comm, commsvc_stream_t stream, commsvc_request_t *request);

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

/* Gives rank r the reduction of the `send` of ranks 0 to r. In place: the input is in `recv`. */
int commsvc_scan(const void *send, void *recv, size_t count, commsvc_datatype_t type,
                 commsvc_op_t op, commsvc_comm_t comm, commsvc_stream_t stream);

/* The same over ranks 0 to r - 1. Rank 0's `recv` is not written. */
int commsvc_exscan(const void *send, void *recv, size_t count, commsvc_datatype_t type,
                   commsvc_op_t op, commsvc_comm_t comm, commsvc_stream_t stream);

/* In the `v` forms each block has its own length. Block r of a buffer has counts[r] elements, and
 * starts displs[r] elements into it; with `displs` NULL, the blocks follow one another. The arrays
 * have N entries, and are read during the call. Blocks that are written must not overlap. Where the
 * two ends of a block disagree on its length, all ranks get COMMSVC_ERR_MISMATCH. In place, the
 * counts of the side that is COMMSVC_IN_PLACE are ignored. */
int commsvc_gatherv(const void *send, size_t send_count, void *recv, const size_t recv_counts[],
                    const size_t recv_displs[], commsvc_datatype_t type, int root,
                    commsvc_comm_t comm, commsvc_stream_t stream);
int commsvc_scatterv(const void *send, const size_t send_counts[], const size_t send_displs[],
                     void *recv, size_t recv_count, commsvc_datatype_t type, int root,
                     commsvc_comm_t comm, commsvc_stream_t stream);
int commsvc_allgatherv(const void *send, size_t send_count, void *recv, const size_t recv_counts[],
                       const size_t recv_displs[], commsvc_datatype_t type, commsvc_comm_t comm,
                       commsvc_stream_t stream);
int commsvc_alltoallv(const void *send, const size_t send_counts[], const size_t send_displs[],
                      void *recv, const size_t recv_counts[], const size_t recv_displs[],
                      commsvc_datatype_t type, commsvc_comm_t comm, commsvc_stream_t stream);

/* MPI_Reduce_scatter: the blocks of `send` follow one another, and rank r gets block r. */
int commsvc_reduce_scatterv(const void *send, void *recv, const size_t counts[],
                            commsvc_datatype_t type, commsvc_op_t op, commsvc_comm_t comm,
                            commsvc_stream_t stream);

/* The `i` forms. They match the plain ones, so each rank may choose. */
int commsvc_ibarrier(commsvc_comm_t comm, commsvc_stream_t stream, commsvc_request_t *request);
int commsvc_ibcast(void *buf, size_t count, commsvc_datatype_t type, int root, commsvc_comm_t comm,
                   commsvc_stream_t stream, commsvc_request_t *request);
int commsvc_ireduce(const void *send, void *recv, size_t count, commsvc_datatype_t type,
                    commsvc_op_t op, int root, commsvc_comm_t comm, commsvc_stream_t stream,
                    commsvc_request_t *request);
int commsvc_iallreduce(const void *send, void *recv, size_t count, commsvc_datatype_t type,
                       commsvc_op_t op, commsvc_comm_t comm, commsvc_stream_t stream,
                       commsvc_request_t *request);
int commsvc_iallgather(const void *send, void *recv, size_t count, commsvc_datatype_t type,
                       commsvc_comm_t comm, commsvc_stream_t stream, commsvc_request_t *request);
int commsvc_ireduce_scatter(const void *send, void *recv, size_t count, commsvc_datatype_t type,
                            commsvc_op_t op, commsvc_comm_t comm, commsvc_stream_t stream,
                            commsvc_request_t *request);
int commsvc_igather(const void *send, void *recv, size_t count, commsvc_datatype_t type, int root,
                    commsvc_comm_t comm, commsvc_stream_t stream, commsvc_request_t *request);
int commsvc_iscatter(const void *send, void *recv, size_t count, commsvc_datatype_t type, int root,
                     commsvc_comm_t comm, commsvc_stream_t stream, commsvc_request_t *request);
int commsvc_ialltoall(const void *send, void *recv, size_t count, commsvc_datatype_t type,
                      commsvc_comm_t comm, commsvc_stream_t stream, commsvc_request_t *request);
int commsvc_iscan(const void *send, void *recv, size_t count, commsvc_datatype_t type,
                  commsvc_op_t op, commsvc_comm_t comm, commsvc_stream_t stream,
                  commsvc_request_t *request);
int commsvc_iexscan(const void *send, void *recv, size_t count, commsvc_datatype_t type,
                    commsvc_op_t op, commsvc_comm_t comm, commsvc_stream_t stream,
                    commsvc_request_t *request);
int commsvc_igatherv(const void *send, size_t send_count, void *recv, const size_t recv_counts[],
                     const size_t recv_displs[], commsvc_datatype_t type, int root,
                     commsvc_comm_t comm, commsvc_stream_t stream, commsvc_request_t *request);
int commsvc_iscatterv(const void *send, const size_t send_counts[], const size_t send_displs[],
                      void *recv, size_t recv_count, commsvc_datatype_t type, int root,
                      commsvc_comm_t comm, commsvc_stream_t stream, commsvc_request_t *request);
int commsvc_iallgatherv(const void *send, size_t send_count, void *recv, const size_t recv_counts[],
                        const size_t recv_displs[], commsvc_datatype_t type, commsvc_comm_t comm,
                        commsvc_stream_t stream, commsvc_request_t *request);
int commsvc_ialltoallv(const void *send, const size_t send_counts[], const size_t send_displs[],
                       void *recv, const size_t recv_counts[], const size_t recv_displs[],
                       commsvc_datatype_t type, commsvc_comm_t comm, commsvc_stream_t stream,
                       commsvc_request_t *request);
int commsvc_ireduce_scatterv(const void *send, void *recv, const size_t counts[],
                             commsvc_datatype_t type, commsvc_op_t op, commsvc_comm_t comm,
                             commsvc_stream_t stream, commsvc_request_t *request);

/* ---- Topologies ----
 *
 * A topology gives each rank of a communicator its neighbors. The three calls that make one are collective,
 * as commsvc_comm_split is, and never reorder the ranks. If the ranks' arguments disagree, all get
 * COMMSVC_ERR_MISMATCH, and the parent stays usable. Of the other derived communicators, only a dup has its
 * parent's topology. Where an array is filled, `room` is its length, and too little is an error. */

/* Replaces the zeros of `dims`, so that its product is `ranks`. The new lengths are as close to each other
 * as they can be, and do not rise. */
int commsvc_dims_create(int ranks, int ndims, int dims[]);

/* Makes a Cartesian grid of the first ranks, in row-major order; the others get COMMSVC_COMM_NULL.
 * Dimension d wraps round if periods[d] is not 0; with `periods` NULL, none does. `ndims` is at most 64.
 * A rank's neighbors are, for each dimension in turn, the rank before it and the rank after it. Beyond an
 * edge that is COMMSVC_PROC_NULL. */
int commsvc_cart_create(commsvc_comm_t comm, int ndims, const int dims[], const int periods[],
                        commsvc_comm_t *out);

/* Splits a grid into grids of the dimensions d for which remain[d] is not 0, such as its rows. */
int commsvc_cart_sub(commsvc_comm_t comm, const int remain[], commsvc_comm_t *out);

/* Makes a graph of the same ranks. Each lists those that it receives from and those that it sends to, at
 * most 4096 of each. Both ends must list an edge. It may be listed repeatedly, and then pairs up in order. */
int commsvc_dist_graph_create_adjacent(commsvc_comm_t comm, int indegree, const int sources[],
                                       int outdegree, const int destinations[], commsvc_comm_t *out);

/* Gives one of these, or COMMSVC_UNDEFINED. */
int commsvc_topo_test(commsvc_comm_t comm, int *kind);
#define COMMSVC_CART 1
#define COMMSVC_DIST_GRAPH 2

/* Describe a grid, and this rank's place in it. Any of the arrays may be NULL. */
int commsvc_cartdim_get(commsvc_comm_t comm, int *ndims);
int commsvc_cart_get(commsvc_comm_t comm, int room, int dims[], int periods[], int coords[]);

/* Translate between ranks and coordinates. A coordinate of a periodic dimension may be out of range. */
int commsvc_cart_coords(commsvc_comm_t comm, int rank, int room, int coords[]);
int commsvc_cart_rank(commsvc_comm_t comm, const int coords[], int *rank);

/* Gives the ranks that lie `steps` before and after this one in a dimension, or COMMSVC_PROC_NULL. */
int commsvc_cart_shift(commsvc_comm_t comm, int dim, int steps, int *source, int *dest);

/* Give this rank's neighbors, in a graph or a grid. Either array may be NULL. */
int commsvc_dist_graph_neighbors_count(commsvc_comm_t comm, int *indegree, int *outdegree);
int commsvc_dist_graph_neighbors(commsvc_comm_t comm, int sources_room, int sources[],
                                 int destinations_room, int destinations[]);

/* ---- Neighborhood collectives ----
 *
 * Each rank of a topology sends to its destinations, and block i of `recv` gets what its source i has sent.
 * On a grid, what goes to the rank after arrives there from the rank before, even if one rank is both. A block
 * of COMMSVC_PROC_NULL has its place in the buffer, but is neither read nor written. There is no
 * COMMSVC_IN_PLACE, but `send` and `recv` may be one array if no block that is written overlaps another.
 *
 * A call is a message for each block, all started together, and waits for no rank but the neighbors. No
 * receive or probe of the program's ever finds those. Every rank makes these calls in the same order. Where
 * the two ends of a block disagree on its length or type, all ranks get COMMSVC_ERR_MISMATCH. */

/* Sends all of `send` to each destination. */
int commsvc_neighbor_allgather(const void *send, void *recv, size_t count, commsvc_datatype_t type,
                               commsvc_comm_t comm, commsvc_stream_t stream);

/* Sends block i of `send` to destination i. */
int commsvc_neighbor_alltoall(const void *send, void *recv, size_t count, commsvc_datatype_t type,
                              commsvc_comm_t comm, commsvc_stream_t stream);

/* The `v` forms have their blocks as other collectives' do, but one for each neighbor. */
int commsvc_neighbor_allgatherv(const void *send, size_t send_count, void *recv,
                                const size_t recv_counts[], const size_t recv_displs[],
                                commsvc_datatype_t type, commsvc_comm_t comm, commsvc_stream_t stream);
int commsvc_neighbor_alltoallv(const void *send, const size_t send_counts[], const size_t send_displs[],
                               void *recv, const size_t recv_counts[], const size_t recv_displs[],
                               commsvc_datatype_t type, commsvc_comm_t comm, commsvc_stream_t stream);

/* Here each block has its own type, and its displacement counts bytes. With subarrays, that is a halo
 * exchange. From a NULL buffer the displacements are addresses, so each block may be any memory. */
int commsvc_neighbor_alltoallw(const void *send, const size_t send_counts[], const ptrdiff_t send_displs[],
                               const commsvc_datatype_t send_types[], void *recv,
                               const size_t recv_counts[], const ptrdiff_t recv_displs[],
                               const commsvc_datatype_t recv_types[], commsvc_comm_t comm,
                               commsvc_stream_t stream);

/* The `i` forms. They match the plain ones, and cannot be cancelled. */
int commsvc_ineighbor_allgather(const void *send, void *recv, size_t count, commsvc_datatype_t type,
                                commsvc_comm_t comm, commsvc_stream_t stream, commsvc_request_t *request);
int commsvc_ineighbor_alltoall(const void *send, void *recv, size_t count, commsvc_datatype_t type,
                               commsvc_comm_t comm, commsvc_stream_t stream, commsvc_request_t *request);
int commsvc_ineighbor_allgatherv(const void *send, size_t send_count, void *recv,
                                 const size_t recv_counts[], const size_t recv_displs[],
                                 commsvc_datatype_t type, commsvc_comm_t comm, commsvc_stream_t stream,
                                 commsvc_request_t *request);
int commsvc_ineighbor_alltoallv(const void *send, const size_t send_counts[], const size_t send_displs[],
                                void *recv, const size_t recv_counts[], const size_t recv_displs[],
                                commsvc_datatype_t type, commsvc_comm_t comm, commsvc_stream_t stream,
                                commsvc_request_t *request);
int commsvc_ineighbor_alltoallw(const void *send, const size_t send_counts[], const ptrdiff_t send_displs[],
                                const commsvc_datatype_t send_types[], void *recv,
                                const size_t recv_counts[], const ptrdiff_t recv_displs[],
                                const commsvc_datatype_t recv_types[], commsvc_comm_t comm,
                                commsvc_stream_t stream, commsvc_request_t *request);

/* ---- Recorded operations ----
 *
 * An operation is recorded when it is called on a CUDA stream that is capturing a graph, or when its
 * group ends with commsvc_group_record. It is then matched once, and runs at each replay or start.
 *
 * A collective takes its place in the call order when it is recorded, and every rank must record it.
 * A rank's n-th recorded send to a peer with a tag matches that peer's n-th recorded receive from it
 * with that tag, and nothing else. So a recorded receive has no wildcard, and a message that is too
 * long for it is COMMSVC_ERR_MISMATCH. The ranks may mix graphs with persistent operations, and each
 * runs its part as often as the others. One run of an operation must end before its next begins.
 *
 * The buffers must stay allocated for as long as the operation is run. A request that is made in a
 * capture must be waited for on a stream of that capture, and nothing else can be waited for there.
 * A graph gives back what it holds soon after it and its instances are destroyed. A replay makes no
 * call and cannot see that pages were remapped, so all that is recorded stages virtual memory that is
 * not registered. It keeps its staging memory; if there is no room, the communicator fails.
 *
 * After a failure, a replay holds its stream as a plain call does. Once the program has been told, every
 * replay passes at once, and does nothing. A graph or a kernel can run on any stream, so while a
 * communicator has graphs or device handles, it counts as having an operation on every CUDA stream of the
 * process. See commsvc_stream_synchronize. */
typedef struct commsvc_persistent *commsvc_persistent_t;
#define COMMSVC_PERSISTENT_NULL ((commsvc_persistent_t)0)

/* Ends this thread's group, which must not be nested, by recording its operations instead of starting
 * them. They must be plain forms without a status, and their streams are ignored: pass
 * COMMSVC_BLOCKING. It waits for no other rank. After an error the group is discarded. */
int commsvc_group_record(commsvc_persistent_t *persistent);

/* Starts a run after the stream's earlier work, and holds back nothing. Each start needs a wait, or
 * a test that finds it done, before the next. These calls act at once, even inside a group. They can
 * be captured, except for the test; a start and its wait must then be in the same capture. */
int commsvc_persistent_start(commsvc_persistent_t persistent, commsvc_stream_t stream);

/* Holds back a stream, or the caller, until the run has finished. Without a start it does nothing. */
int commsvc_persistent_wait(commsvc_persistent_t persistent, commsvc_stream_t stream);

/* If the run has finished, does a blocking wait and sets *done to 1; else sets it to 0. */
int commsvc_persistent_test(commsvc_persistent_t persistent, int *done);

/* Sets *persistent to COMMSVC_PERSISTENT_NULL. The runs that have been enqueued or captured go on. A
 * start that lacks its wait is an error. If it has a device handle, this waits as cudaFree does. */
int commsvc_persistent_free(commsvc_persistent_t *persistent);

/* For the functions of commsvc_device.cuh, which alone read its fields. Pass it to a kernel by value. */
typedef struct {
    uint32_t *idle, *ready, *knock, *done, *error, *overdue, *marks;
    uint64_t timeout_ns;
    uint32_t parts, reserved;
} commsvc_device_persistent_t;

/* Lets kernels in the thread's current CUDA context start it and wait for it. With
 * commsvc_device_ready, a run starts when each of `parts` parts (1 or more) has been marked. Every
 * call for one operation must give the same number. It must have one communicator, and no staged
 * device memory. Kernels and streams may then share the starts and the waits, so the library can no
 * longer check that they alternate: a wait without a start ends at the timeout. */
int commsvc_persistent_device(commsvc_persistent_t persistent, size_t parts,
                              commsvc_device_persistent_t *device);

/* ---- One-sided operations ----
 *
 * A window is a range of each rank's memory that the others read and write without a call of its
 * owner. `offset` is in bytes, and the data lies there packed: `type` describes only `buf`. An access
 * beyond the target's range is refused. When one has finished, it is complete at the target too.
 *
 * Accesses to the same bytes need an order: a stream's, a signal or a fence. Only accumulates need
 * none, since each is atomic for every element against the window's others. With the target or
 * source COMMSVC_PROC_NULL a call does nothing. Errors belong to the window's communicator.
 *
 * A range that is staged is copied by a thread of its owner. For device memory that takes a hardware
 * queue, which a stream of the owner that waits can hold up: prefer memory that is used directly. */
typedef struct commsvc_win *commsvc_win_t;
#define COMMSVC_WIN_NULL ((commsvc_win_t)0)

/* Collective, and waits for the other ranks. Each gives its own kind of memory and length, 0 included.
 * The range must keep its pages until it is freed. A communicator has at most 256 windows at a time. */
int commsvc_win_create(void *base, size_t bytes, commsvc_comm_t comm, commsvc_win_t *win);

/* Collective. Waits for the rank's operations on the window, except in graphs, and for the other
 * ranks. Afterwards nothing touches the memory, even if an error is returned, and *win is
 * COMMSVC_WIN_NULL. If it has a device handle, this also waits as cudaFree does. */
int commsvc_win_free(commsvc_win_t *win);

/* Gives the length of a rank's range. */
int commsvc_win_size(commsvc_win_t win, int rank, size_t *bytes);

int commsvc_put(const void *buf, size_t count, commsvc_datatype_t type, int target, size_t offset,
                commsvc_win_t win, commsvc_stream_t stream);
int commsvc_get(void *buf, size_t count, commsvc_datatype_t type, int target, size_t offset,
                commsvc_win_t win, commsvc_stream_t stream);

/* Combines the target's elements with `buf`, by any built-in operator but the averages. */
int commsvc_accumulate(const void *buf, size_t count, commsvc_datatype_t type, commsvc_op_t op,
                       int target, size_t offset, commsvc_win_t win, commsvc_stream_t stream);

/* Each rank has this many counters in a window for each rank, which start at 0. */
#define COMMSVC_SIGNALS 4

/* A put, which may be empty, and then adds 1 to the target's counter `signal` for this rank. */
int commsvc_put_signal(const void *buf, size_t count, commsvc_datatype_t type, int target,
                       size_t offset, int signal, commsvc_win_t win, commsvc_stream_t stream);

/* Finishes when this rank's counter `signal` for `source` has reached `count` (below 2^31), and takes
 * that much off. If `source` is another rank of this process, a call that makes a CUDA stream wait
 * returns only then. */
int commsvc_wait_signal(int source, int signal, size_t count, commsvc_win_t win,
                        commsvc_stream_t stream);

/* A barrier that also waits for every access that has started before it or with it. */
int commsvc_win_fence(commsvc_win_t win, commsvc_stream_t stream);

int commsvc_iput(const void *buf, size_t count, commsvc_datatype_t type, int target, size_t offset,
                 commsvc_win_t win, commsvc_stream_t stream, commsvc_request_t *request);
int commsvc_iget(void *buf, size_t count, commsvc_datatype_t type, int target, size_t offset,
                 commsvc_win_t win, commsvc_stream_t stream, commsvc_request_t *request);
int commsvc_iaccumulate(const void *buf, size_t count, commsvc_datatype_t type, commsvc_op_t op,
                        int target, size_t offset, commsvc_win_t win, commsvc_stream_t stream,
                        commsvc_request_t *request);
int commsvc_iput_signal(const void *buf, size_t count, commsvc_datatype_t type, int target,
                        size_t offset, int signal, commsvc_win_t win, commsvc_stream_t stream,
                        commsvc_request_t *request);
int commsvc_iwait_signal(int source, int signal, size_t count, commsvc_win_t win,
                         commsvc_stream_t stream, commsvc_request_t *request);
int commsvc_win_ifence(commsvc_win_t win, commsvc_stream_t stream, commsvc_request_t *request);

/* For the functions of commsvc_device.cuh, which alone read its fields. Pass it to a kernel by value. */
typedef struct {
    const uint64_t *ranges;
    uint32_t *signals, *error, *overdue;
    uint64_t timeout_ns;
    int32_t rank, size;
} commsvc_device_win_t;

/* Lets kernels in the thread's current CUDA context put, get and signal. It is not collective. Every
 * range that is not empty must be device memory that this GPU can reach, and in another process it
 * must come from cudaMalloc or commsvc_alloc; else COMMSVC_ERR_UNSUPPORTED. */
int commsvc_win_device(commsvc_win_t win, commsvc_device_win_t *device);

#ifdef __cplusplus
}
#endif

#endif /* COMMSVC_H */
