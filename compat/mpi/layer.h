/* libcommsvc_mpi.so: device buffers and streams for any MPI, by taking over its entry points.
 *
 *   memory.h       finds device memory, and copies any datatype to and from the host
 *   requests.h     attaches the layer's work to the MPI's requests
 *   notes.h        the cheap stand-in for that work, for host-only programs
 *   messages.h     sends, receives and probes
 *   collectives.h  collectives, and the commsvc communicators behind MPI's
 *   streams.h      MPICH's stream extension
 *
 * Unless they say otherwise, functions that return int return one of MPI's codes. */
#ifndef LAYER_H
#define LAYER_H
#define _GNU_SOURCE
#define OMPI_OMIT_MPI1_COMPAT_DECLS 1
#include <mpi.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#ifdef OPEN_MPI
#include <mpi-ext.h>
#endif

#include "library.h"

/* Open MPI 5 has MPI 4's calls, except for the large counts, but declares version 3.1. */
#if MPI_VERSION >= 4 || OMPI_MAJOR_VERSION >= 5
#define HAS_MPI_4_CALLS 1
#endif
#if MPI_VERSION > 4 || (MPI_VERSION == 4 && MPI_SUBVERSION >= 1)
#define HAS_MPI_4_1_CALLS 1
#endif

#define LENGTH(array) (sizeof(array) / sizeof *(array))
#define LESSER(a, b) ((a) < (b) ? (a) : (b))
#define THREAD_LOCAL _Thread_local __attribute__((tls_model("initial-exec"))) /* needs no call */
#define UNPACK(...) __VA_ARGS__
#define JOIN(a, b) JOIN_(a, b)
#define JOIN_(a, b) a##b

/* These mark the way of a host-only program. Its calls take so few instructions that each jump shows in bench/mpi/overhead.c. */
#define likely(condition) __builtin_expect(!!(condition), 1)
#define unlikely(condition) __builtin_expect(!!(condition), 0)

/* ---- Entry points ---- */

/* Begins the definition of MPI_name, which is PMPI_name too. Fortran bindings and profilers call the second, and a
 * receive that missed the layer would take a placeholder for the data. */
#define ENTRY(name, ...) ENTRY_(name, __VA_ARGS__)
#define ENTRY_(name, ...)                                                      \
    extern __typeof__(PMPI_##name) PMPI_##name __attribute__((alias("MPI_" #name))); \
    int MPI_##name(__VA_ARGS__)

/* The MPI's own PMPI_name. The layer must call every function that it takes over by this. */
#define NEXT(name) NEXT_(name)
#define NEXT_(name)                                        \
    ({                                                     \
        static __typeof__(PMPI_##name) *_Atomic next;      \
        next ?: (next = next_symbol("PMPI_" #name));       \
    })

/* The same, for a function whose counts the layer holds as MPI_Count. */
#if MPI_VERSION >= 4
#define NEXT_WIDE(name) NEXT(name##_c)
#else
#define NEXT_WIDE(name) NEXT(name)
#endif

/* In an entry point: the call is not the layer's concern, because the MPI is not running or calls itself. A callback of the
 * program's that ends in a tail call looks the same, so calls that end a datatype or a request look at the handle too. */
#define BYPASSED unlikely((uintptr_t)__builtin_return_address(0) - layer.bypassed_start < layer.bypassed_length)

#pragma GCC visibility push(hidden)

/* What entry points read without the lock, to decide whether a call can go straight to the MPI. */
extern struct Layer {
    uintptr_t bypassed_start, bypassed_length; /* the MPI's own code, or all addresses while the layer is off */
    bool threaded;                             /* several threads may be in MPI calls */
    bool direct;                               /* messages on this node may come as placeholders */
    bool all_collectives;                      /* COMMSVC_MPI_ALL_COLLECTIVES */
    bool sums_saturate;                        /* see narrow_sums.c */
    atomic_bool devices_in_use;                /* this process has used device memory, or received from it */
    atomic_bool maps_bounce_buffers;           /* it has mapped another rank's, on a GPU */
    atomic_bool frees_receives;                /* it has freed the request of a watched receive that had yet to finish */
    atomic_int attended;                       /* requests that starts, waits and tests must look up */
    atomic_int noted;                          /* receives that have a note; with threads, 1 once any has had one */
    atomic_bool starts_make_notes;             /* some persistent receive has been watched */
    atomic_int pending;                        /* operations that `progress` can advance */
    atomic_int held;                           /* messages that probes have taken out of the MPI's queue */
    atomic_int stream_comms;                   /* communicators that have a CUDA stream on some rank */
} layer;

/* Changes one of those counts. The caller holds the lock, so this spares it an atomic addition. */
static inline void adjust(atomic_int *count, int by) { atomic_store_explicit(count, *count + by, memory_order_relaxed); }

/* One lock guards the layer's state. It is recursive, since the MPI's callbacks may call the MPI. Nothing waits
 * for another rank's call while it holds the lock. Every receive takes it, and a recursive pthread mutex would double what the layer
 * adds to a short one. So it is a flag, for which threads poll as they do for their messages. */
extern atomic_flag layer_lock;
extern THREAD_LOCAL unsigned lock_depth;

static inline void lock(void) {
    if (layer.threaded && likely(lock_depth++ == 0))
        while (unlikely(atomic_flag_test_and_set_explicit(&layer_lock, memory_order_acquire))) sched_yield();
}

static inline void unlock(void) {
    if (layer.threaded && likely(--lock_depth == 0)) atomic_flag_clear_explicit(&layer_lock, memory_order_release);
}

/* An inner lock, for the tables of datatypes and operations. No call of the MPI is made under it, so the MPI's own calls,
 * which may hold the MPI's locks, can take it. */
extern pthread_mutex_t handles_mutex;
static inline void lock_handles(void) { layer.threaded ? pthread_mutex_lock(&handles_mutex) : 0; }
static inline void unlock_handles(void) { layer.threaded ? pthread_mutex_unlock(&handles_mutex) : 0; }

static inline double seconds_now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

/* ---- init.c ---- */

void *next_symbol(const char *name) __attribute__((cold));

typedef enum { COLLECTIVES_ON_COMMSVC, COLLECTIVES_ON_MPI, SENDS_DIRECT, SENDS_STAGED, STATISTICS } Statistic;
extern _Atomic uint64_t statistics[STATISTICS];

static inline void tally(Statistic which) {
    if (layer.threaded) statistics[which]++;
    else atomic_store_explicit(&statistics[which], statistics[which] + 1, memory_order_relaxed);
}

/* ---- errors.c ---- */

/* Notes why this thread's call fails, and returns `class`. An error that the MPI has returned needs no note, because
 * the MPI has called the handler. */
int fail(int class, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* The same for a code of commsvc.h, which may be success. */
int from_commsvc(int code);

/* Takes the note of this thread's failure, for the caller to free. Without one it returns NULL. */
char *take_reason(void);

/* Prints and drops the note, and returns whether there was one. */
bool print_reason(const char *call);

/* An entry point ends with one of these. If `result` is a failure that has a note, they print the note and call the
 * object's error handler. They return `result`. */
int raise_on_comm(const char *call, MPI_Comm comm, int result);
int raise_on_window(const char *call, MPI_Win window, int result);
int raise_on_file(const char *call, MPI_File file, int result);

/* Like `fail`, but returns a code of that class for which MPI_Error_string gives `text`. *code keeps it for next time. */
int refuse(int class, const char *text, int *code);

/* Ends the job, where a rank cannot return an error because the others would wait for it. */
_Noreturn void abort_job(const char *text);

/* Zeroed memory for bookkeeping. Without any, the job ends. */
void *allocate(size_t bytes);

/* ---- segment.c ---- */

/* Collective. Gives the same zeroed memory to every rank, or else NULL to all. Pages take no memory until they are touched. */
int share_segment(MPI_Comm node, size_t bytes, void **segment);

/* ---- table.c ---- */

/* A hash table of MPI handles, which are integers or pointers. An Entry is the first member of what it stands for. */
typedef struct Entry {
    uintptr_t key;
    struct Entry *next;
} Entry;

typedef struct {
    Entry **buckets;
    size_t size, count;
} Table;

/* `buckets` is a power of two. */
static inline size_t hash(uintptr_t key, size_t buckets) { return key * UINT64_C(0x9e3779b97f4a7c15) >> 32 >> (32 - __builtin_ctzl(buckets)); }

static inline void *table_find(const Table *table, uintptr_t key) {
    Entry *entry = table->count ? table->buckets[hash(key, table->size)] : NULL;
    while (entry && entry->key != key) entry = entry->next;
    return entry;
}

void table_add(Table *table, Entry *entry, uintptr_t key);
void table_remove(Table *table, Entry *entry);

#pragma GCC visibility pop
#endif
