/* What the steps of a random program share.
 *
 * All ranks take the same steps in the same order, and a step finishes even if every send waits for
 * its receive, so no program deadlocks. A step logs nothing that MPI leaves open. */
#ifndef PROGRAM_H
#define PROGRAM_H
#include "adapter.h"

#define LENGTH(array) (sizeof(array) / sizeof *(array))

/* ---- program.c ---- */

extern _Thread_local struct rank {
    commsvc_comm_t comm; /* this step's, in which the rank is `me` of `size` */
    int me, size;
    int step;
    commsvc_stream_t stream;
    char *arena;
    int truncates; /* the step has a receive that is too short */
} self;

uint64_t next_random(uint64_t *state);

/* A number below `limit`. Every rank of a step must make the same draws of `agreed`. */
size_t agreed(size_t limit);
size_t own(size_t limit);

__attribute__((format(printf, 1, 2))) void note(const char *format, ...);

/* Takes the result of a call on the stream. Which call reports a truncation depends on timing, so
 * the log only says whether the step had one. */
void on_stream(int code);

/* Waits for the stream, which a blocking call does not, and returns COMMSVC_BLOCKING. */
commsvc_stream_t now(void);

/* The rank's stream, or now(). */
commsvc_stream_t either(void);

/* A truncation holds its stream until the program has been told. So if a plain receive there may be truncated, the rank
 * synchronizes before it blocks for anything that may need the work behind that receive. */
void expect_truncation(int expected);
void before_blocking(void);

/* ---- buffers.c ---- */

struct layout {
    commsvc_datatype_t type;
    size_t elements; /* built-in ones, in each of `type` */
    size_t extent, alignment;
};

struct buffer {
    char *data; /* for operations */
    char *part; /* in the arena, with guard bytes before and after */
    size_t guard, bytes, total;
    size_t defined; /* how many of `bytes` MPI says anything about */
    char after[8];  /* the first guard bytes after it, as they were made */
    int unlisted;   /* its step logs it, not log_buffers */
};

commsvc_datatype_t agreed_builtin(void);

/* A number of elements, around the sizes at which the library changes its ways. Only a `large` one
 * is more than a staged piece. */
size_t agreed_elements(commsvc_datatype_t builtin, int large);

struct layout plain_layout(commsvc_datatype_t builtin);

/* A type of this rank's own choice, with gaps, of which `elements` make a whole number. */
struct layout own_layout(commsvc_datatype_t builtin, size_t elements);

/* Room for `count` of a layout, filled with bytes that follow from `pattern` alone. */
struct buffer *patterned_buffer(struct layout layout, size_t count, uint64_t pattern);

/* The same with new bytes, or unless `op` is 0, with values that it reduces exactly in any order. */
struct buffer *new_buffer(struct layout layout, size_t count, commsvc_op_t op);

/* The same with new bytes, which stay in host memory. */
struct buffer *host_buffer(struct layout layout, size_t count);

/* Brings back the step's buffers, and waits for the stream. */
void fetch_buffers(void);
uint64_t checksum(const struct buffer *buffer);

/* Logs the fetched buffers, and frees them and the step's types. */
void log_buffers(void);

/* ---- requests.c ---- */

/* Returns the place for the request of a call that is about to be made. */
commsvc_request_t *new_request(void);

/* Completes the requests made so far in one of the ways that there are, and logs their statuses. */
void complete_requests(void);

/* Logs the result of a blocking call. */
void note_status(const char *call, int code, const commsvc_status_t *status);

/* Finds a message that is on its way, by probe or by iprobe. */
commsvc_status_t find_message(int source, int tag);

/* ---- The steps: messages.c, collectives.c and neighbors.c ---- */

void exchange(void);
void shift(void);
void race(void);
void cancel(void);
void collectives(void);
void neighbors(void);

#endif
