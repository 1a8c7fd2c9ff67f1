/* What the C shim does for the Go side of the library. */
#ifndef COMMSVC_SHIM_H
#define COMMSVC_SHIM_H

#include <stdbool.h>

#include "../include/commsvc.h"
#include "sanitizer.h"
#include "signals.h"

/* How an operation is called. Handles and buffers are passed as integers, since Go must not mistake them for its own
 * pointers. */
typedef struct {
    uintptr_t handle; /* of its communicator or window */
    uintptr_t stream;
    uintptr_t group; /* the thread's open group, or 0 */
    int detached;    /* whether it is an `i` form */
    uintptr_t *request;
} shim_how;

/* The arguments of any collective. Arrays are indexed by side. */
typedef struct {
    int kind, datatype, op, root;
    uintptr_t send, recv;
    size_t count;
    uintptr_t counts[2], displs[2];
} shim_collective;

/* One end of a message. */
typedef struct {
    int verb;
    uintptr_t buf;
    size_t count;
    int peer, tag;
} shim_end;

/* One side of a neighborhood collective. Its form says which fields count. */
enum { SHIM_ONE_BLOCK, SHIM_EQUAL_BLOCKS, SHIM_BLOCKS_V, SHIM_BLOCKS_W };
typedef struct {
    int form, datatype;
    uintptr_t buf;
    size_t count;
    uintptr_t counts, displs, types;
} shim_neighbor_side;

/* The arguments of any constructor of an indexed datatype. */
typedef struct {
    size_t count, length;
    uintptr_t lengths, displs;
    int old;
    bool one_length, in_bytes;
} shim_indexed;

/* A one-sided operation. For a wait for a signal, `offset` is the count. */
typedef struct {
    int verb, datatype, op, peer;
    int signals, signal;
    uintptr_t buf;
    size_t count, offset;
} shim_access;

/* The device handles of commsvc.h, with integers for their pointers. */
typedef struct {
    uintptr_t idle, ready, knock, done, error, overdue, marks;
    uint64_t timeout_ns;
    uint32_t parts, reserved;
} shim_device_persistent;
_Static_assert(sizeof(shim_device_persistent) == sizeof(commsvc_device_persistent_t), "they differ");

typedef struct {
    uintptr_t ranges, signals, error, overdue;
    uint64_t timeout_ns;
    int32_t rank, size;
} shim_device_win;
_Static_assert(sizeof(shim_device_win) == sizeof(commsvc_device_win_t), "they differ");

/* GO makes the body of a function of commsvc.h: it calls into Go, unless the thread cannot. N turns a pointer into
 * an integer. */
#define GO(call) (shim_enter() ?: shim_leave(call))
#define N(pointer) ((uintptr_t)(pointer))

/* Every call into Go must pass through GO. The first two functions return 0, or the code of the error that they have
 * set. */
int shim_prepare_thread(void);

static inline int shim_enter(void) {
    int code = signals_thread_is_ready ? COMMSVC_SUCCESS : shim_prepare_thread();
    if (!code) sanitizer_to_library();
    return code;
}

static inline int shim_leave(int code) { return sanitizer_to_program(), code; }

/* Sets whether the child of a fork closes a descriptor. Only one thread at a time may call it. */
void shim_close_on_fork(int fd, bool closes);

/* Makes `length` bytes of text the calling thread's last error. */
void shim_set_error(const char *text, size_t length);

/* Set and run the calling thread's progress hook. The second returns whether there is one. */
void shim_set_hook(void (*hook)(void *), void *arg);
int shim_progress(void);

/* Runs the calling thread's progress hook and interrupt check, if it has them. */
int shim_interrupted(void);

/* Returns a number from 1 that only the calling thread has. Every call on a stream asks, and gettid would be a tenth of its time. */
long shim_thread(void);

/* Writes to standard error, without raising SIGPIPE. */
void shim_print(const char *text, size_t length);

/* The path of this library, as it was when it was loaded; or "". */
const char *shim_library_path(void);

/* Entry i of the process's environment as it is now, or NULL after the last. */
const char *shim_environment(size_t i);

/* Calls the function of a user-defined operator. If that fails, `text` gets what it has made the last error. */
int shim_apply(uintptr_t function, uintptr_t arg, uintptr_t in, uintptr_t inout, size_t count, int datatype, char *text, size_t size);

/* Runs a host function of a stream, with the signals blocked that its enqueuer had blocked. Meanwhile
 * shim_running_stream gives that stream on this thread. */
void shim_run(uintptr_t stream, uintptr_t fn, uintptr_t arg, uint64_t blocked);
uintptr_t shim_running_stream(void);

#endif
