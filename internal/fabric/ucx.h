/* The few calls of UCX that the sidecar needs, on a library that is loaded at run time. All calls on one
 * worker must be made one at a time. A status is UCX's: 0, or below 0 for an error. */
#ifndef COMMSVC_UCX_H
#define COMMSVC_UCX_H

#include <stddef.h>
#include <stdint.h>

#define UCX_HEADER_BYTES 104
/* The longest message that comes without being fetched. */
#define UCX_UNPACED_BYTES (4 << 20)
/* A shorter message is copied again in less time than it takes to ask where it goes. */
#define UCX_LEAST_LANDING (4 << 10)

enum { UCX_ARRIVED, UCX_LANDED, UCX_OFFERED, UCX_DONE, UCX_BROKEN };

typedef struct {
    uint64_t header[UCX_HEADER_BYTES / 8];
    /* What has arrived, for the caller to free; or what names an offer, until it is fetched or dropped. */
    uintptr_t data;
    size_t length;
    uint64_t cookie; /* of the transfer that is done, or of the link that is broken */
    int kind, status;
} ucx_event;

typedef struct {
    void *context, *worker;
    int fd;           /* readable when there may be news, after ucx_arm */
    int takes_device; /* whether it can move CUDA memory */
    uintptr_t owner;  /* for ucxLanding */
    /* The news. The caller sets `count` to 0 when it has read them. */
    ucx_event *events;
    size_t count, capacity;
    int overflowed; /* some were lost, for lack of memory */
} ucx_worker;

typedef struct ucx_link ucx_link;

/* The caller provides this. It is asked about a long message as that arrives, and returns 0 or where its data is to
 * go. It must not call the worker. */
extern uintptr_t ucxLanding(uintptr_t owner, uint64_t *header, size_t length);

/* Returns NULL, or why it has failed. */
const char *ucx_load(const char *path, unsigned *major, unsigned *minor);
const char *ucx_status_text(int status);

/* `devices` may be NULL. */
int ucx_open(ucx_worker *w, const char *devices);
void ucx_close(ucx_worker *w);
/* The caller frees the address. */
int ucx_address(ucx_worker *w, void **address, size_t *length);

int ucx_connect(ucx_worker *w, const void *address, uint64_t cookie, ucx_link **link);
/* Ends the link's transfers with an error. The link itself is to be freed after ucx_close. */
void ucx_cut(ucx_link *link);

/* Each of these two gives one UCX_DONE, unless its cookie is 0. The data of a `paced` send moves only once
 * it is fetched. */
void ucx_send(ucx_link *link, const void *header, uintptr_t data, size_t length, int paced, uint64_t cookie);
void ucx_fetch(ucx_worker *w, uintptr_t offer, uintptr_t data, size_t length, uint64_t cookie);
void ucx_drop(ucx_worker *w, uintptr_t offer);

/* Does some of what can be done now, and reports whether there may be more. */
int ucx_progress(ucx_worker *w);
/* Reports whether it is safe to sleep until `fd` is readable. */
int ucx_arm(ucx_worker *w);

#endif
