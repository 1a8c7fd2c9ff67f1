/* What the sidecar, a rank and the rank's kernel share on the device path. Package worklist describes the protocol. */
#ifndef COMMSVC_WORKLIST_H
#define COMMSVC_WORKLIST_H

#include <stdint.h>

#define LIST_THREADS 512

/* A table has this many units. A list takes some in a row: their words, and the header and control of the first. */
#define TABLE_UNITS 6144
#define UNIT_WORDS 32
#define UNIT_OPERATIONS 4
#define LIST_WORDS 2048
#define LIST_OPERATIONS (LIST_WORDS / UNIT_WORDS * UNIT_OPERATIONS)

/* The header of a list, in pinned memory. */
typedef struct {
    uint32_t entered;      /* by the kernel, before it reads `closed` */
    uint32_t closed;       /* by a CPU: if not 0, the kernel begins nothing more */
    uint64_t ticket;       /* rises with each use of the list */
    uint32_t left;         /* by the kernel, once it will touch no buffer again: 1 plus the entries that it has run */
    uint32_t launching;    /* by the rank's CPU, for other CPUs */
    uint64_t communicator;
    uint64_t padding[4];
} list_header;

/* A list's first word is 0 until the sidecar has seen the submission. Then it has the number of words, and these flags. */
#define LIST_LENGTH(word) ((uint32_t)(word))
#define LIST_COMPLETE 0x100000000ull /* no entry will be added */
#define LIST_REMOTE 0x200000000ull   /* some entry has an end on another GPU */

/* In pinned memory the other words are inverted, so that nearly none is 0 once it has been written. Only the kernel's
 * ENTRY_RAN is not. */

/* An entry is an operation. It begins with these words. Its ends follow, then a double for each source of a
 * pre-multiplied sum, and then its steps in the form of program.h. A step without sources holds a strided_copy. */
enum {
    ENTRY_STATE, /* ENTRY_OFFERED, until the kernel has run it */
    ENTRY_SHAPE, /* 16 bits each: its words, its ends, which of those is the list's own, and its flags */
    ENTRY_TASK,  /* 16 bits each: 1 plus its format or else 0 for copies, its operator, and its factors */
    ENTRY_ENDS
};
enum { ENTRY_OFFERED = 1, ENTRY_RAN, ENTRY_CLAIMED };
enum {
    ENTRY_SLICED = 1, /* each end runs a part. Otherwise the last to arrive runs all of it. */
    ENTRY_ORDERED = 2 /* for each element, its steps must take effect in order */
};

/* An end is a submission that takes part in an entry: two addresses in its device memory, and its ticket. */
enum { END_ARRIVED, END_PROGRESS, END_TICKET, END_WORDS };

/* A list's control, in device memory. */
typedef struct {
    uint64_t arrived; /* the ticket, once the stream has got there */
    uint32_t round;   /* how block 0 gives the others work; 0 between launches */
    uint32_t helped;  /* the rounds that the other blocks have ended, summed; 0 between launches */
    uint64_t carried; /* what the first of two launches tells the second */
    uint64_t ticket;  /* likewise */
} list_control;

/* The device memory of a table. */
typedef struct {
    list_control controls[TABLE_UNITS];
    /* A word for each operation of a submission: twice the ticket when it has been claimed, or its slice has been run;
     * and one more when all of it has. */
    uint64_t progress[TABLE_UNITS * UNIT_OPERATIONS];
    uint64_t copies[TABLE_UNITS * UNIT_WORDS];
} device_table;

/* A write of a flag in pinned memory, or a wait for it. */
typedef struct {
    uint64_t address;
    uint32_t value, kind;
} flag_step;
enum { STEP_WRITE, STEP_WRITE_AT_ONCE, STEP_WAIT }; /* only the first is sure to be seen after the earlier writes */

#define FLAG_STEPS 10

enum {
    LIST_ARRIVES = 1,    /* the launch announces the stream's arrival, and claims entries */
    LIST_RUNS = 2,       /* it runs those */
    LIST_STAYS = 4,      /* it waits for the other ends of sliced entries, for a while */
    LIST_HOLDS = 8,      /* it is the stream's only wait, so it stays for as long as it takes */
    LIST_NEEDS_DONE = 16 /* its later steps wait for the sidecar, even if it knows that all has run */
};

typedef struct {
    uint64_t header, words, control, progress, copy; /* the list's parts. With no header, there are only the steps. */
    uint64_t ticket;    /* the list's, or 0 if that rises with each run */
    uint64_t done;      /* the submission's flag */
    uint64_t heartbeat; /* a pinned word that the process advances while it runs */
    uint32_t capacity, operations, mode;
    uint32_t before, count; /* so many of the steps come before the list, and so many are there */
    flag_step steps[FLAG_STEPS];
} list_launch;

#endif
