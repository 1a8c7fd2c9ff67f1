/* UCX keeps its ABI: each structure starts with a mask of the fields that are set, and only grows at its
 * end. So these declarations stop at the last field in use, and building needs no header of UCX. */
#include "ucx.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#define BIT(n) (1u << (n))

/* Statuses have one byte. Where a call returns a request, NULL is success and the last addresses are errors. */
typedef int8_t status_t;
enum { OK = 0, IN_PROGRESS = 1, NO_MEMORY = -4, LAST_ERROR = -100 };

typedef struct {
    uint64_t mask, features;
} context_params;
enum { FEATURE_WAKEUP = BIT(4), FEATURE_MESSAGES = BIT(6) };

typedef struct {
    uint64_t mask;
    size_t request_size;
    int thread_mode;
    uint64_t memory_types;
} context_attributes;
enum { HAS_MEMORY_TYPES = BIT(2), MEMORY_CUDA = BIT(1) };

typedef struct {
    uint64_t mask;
    int thread_mode;
} worker_params;
enum { ONE_THREAD_AT_A_TIME = 1 };

typedef struct {
    uint64_t attributes;
} arrival;
enum { ARRIVAL_IS_OFFER = BIT(17) };

typedef struct {
    uint64_t mask;
    unsigned id;
    uint32_t flags;
    status_t (*handler)(void *arg, const void *header, size_t header_length, void *data, size_t length, const arrival *);
    void *arg;
} handler_params;
enum { WHOLE_MESSAGES = BIT(0), MESSAGE_ID = 0 };

typedef struct {
    uint64_t mask;
    const void *address;
    int error_mode;
    void (*on_error)(void *arg, void *endpoint, status_t);
    void *arg;
} endpoint_params;
enum { REPORT_PEER_FAILURE = 1 };

typedef struct {
    uint32_t mask, flags;
    void *request;
    union {
        void (*sent)(void *request, status_t, void *arg);
        void (*fetched)(void *request, status_t, size_t length, void *arg);
    } done;
    uint64_t datatype;
    void *arg;
    uint64_t unset[16]; /* UCX may copy the whole structure */
} request_params;
enum { HAS_CALLBACK = BIT(1), HAS_ARG = BIT(2), HAS_FLAGS = BIT(4) };
enum { SEND_AT_ONCE = BIT(1), SEND_WHEN_FETCHED = BIT(2), CLOSE_BY_FORCE = BIT(0) };

#define FUNCTIONS(X)                                                                                      \
    X(void, ucp_get_version, unsigned *, unsigned *, unsigned *)                                          \
    X(const char *, ucs_status_string, status_t)                                                          \
    X(status_t, ucp_config_read, const char *, const char *, void **)                                     \
    X(status_t, ucp_config_modify, void *, const char *, const char *)                                    \
    X(void, ucp_config_release, void *)                                                                   \
    X(status_t, ucp_init_version, unsigned, unsigned, const context_params *, void *, void **)            \
    X(status_t, ucp_context_query, void *, context_attributes *)                                          \
    X(void, ucp_cleanup, void *)                                                                          \
    X(status_t, ucp_worker_create, void *, const worker_params *, void **)                                \
    X(status_t, ucp_worker_set_am_recv_handler, void *, const handler_params *)                           \
    X(status_t, ucp_worker_get_efd, void *, int *)                                                        \
    X(status_t, ucp_worker_get_address, void *, void **, size_t *)                                        \
    X(void, ucp_worker_release_address, void *, void *)                                                   \
    X(unsigned, ucp_worker_progress, void *)                                                              \
    X(status_t, ucp_worker_arm, void *)                                                                   \
    X(void, ucp_worker_destroy, void *)                                                                   \
    X(status_t, ucp_ep_create, void *, const endpoint_params *, void **)                                  \
    X(void *, ucp_ep_close_nbx, void *, const request_params *)                                           \
    X(void *, ucp_am_send_nbx, void *, unsigned, const void *, size_t, const void *, size_t, const request_params *) \
    X(void *, ucp_am_recv_data_nbx, void *, void *, void *, size_t, const request_params *)               \
    X(void, ucp_am_data_release, void *, void *)                                                          \
    X(void, ucp_request_free, void *)

#define DECLARE(result, name, ...) static result (*name)(__VA_ARGS__);
FUNCTIONS(DECLARE)

static unsigned version[3];

const char *ucx_load(const char *path, unsigned *major, unsigned *minor) {
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (!library) return dlerror();
#define FIND(result, name, ...) \
    if (!(*(void **)&name = dlsym(library, #name))) return "it has no " #name;
    FUNCTIONS(FIND)
    ucp_get_version(&version[0], &version[1], &version[2]);
    *major = version[0], *minor = version[1];
    return NULL;
}

const char *ucx_status_text(int status) { return ucs_status_string((status_t)status); }

/* Returns NULL if there is no memory for it. */
static ucx_event *add_event(ucx_worker *w, int kind, uint64_t cookie, int status) {
    if (w->count == w->capacity) {
        ucx_event *more = realloc(w->events, (2 * w->capacity + 16) * sizeof *more);
        if (!more) return w->overflowed = 1, NULL;
        w->events = more, w->capacity = 2 * w->capacity + 16;
    }
    w->events[w->count] = (ucx_event){.kind = kind, .cookie = cookie, .status = status};
    return &w->events[w->count++];
}

/* Whoever can reach the worker can send this. So it only copies, and only what has the right lengths. */
static status_t on_arrival(void *arg, const void *header, size_t header_length, void *data, size_t length, const arrival *a) {
    ucx_worker *w = arg;
    int offered = (a->attributes & ARRIVAL_IS_OFFER) != 0;
    if (header_length != UCX_HEADER_BYTES || (!offered && length > UCX_UNPACED_BYTES)) return OK;
    ucx_event *e = add_event(w, offered ? UCX_OFFERED : UCX_ARRIVED, 0, OK);
    if (!e) return OK;
    memcpy(e->header, header, UCX_HEADER_BYTES);
    e->length = length;
    if (offered) return e->data = (uintptr_t)data, IN_PROGRESS;
    uintptr_t place = length >= UCX_LEAST_LANDING ? ucxLanding(w->owner, e->header, length) : 0;
    if (place) return memcpy((void *)place, data, length), e->kind = UCX_LANDED, OK;
    if (length && (e->data = (uintptr_t)malloc(length)))
        memcpy((void *)e->data, data, length);
    else if (length)
        w->count--, w->overflowed = 1;
    return OK;
}

int ucx_open(ucx_worker *w, const char *devices) {
    void *config;
    context_attributes attributes = {.mask = HAS_MEMORY_TYPES};
    status_t status = ucp_config_read(NULL, NULL, &config);
    if (status) return status;
    if (devices) status = ucp_config_modify(config, "NET_DEVICES", devices);
    if (!status) status = ucp_init_version(version[0], version[1], &(context_params){BIT(0), FEATURE_WAKEUP | FEATURE_MESSAGES}, config, &w->context);
    ucp_config_release(config);
    if (!status) status = ucp_context_query(w->context, &attributes);
    if (!status) status = ucp_worker_create(w->context, &(worker_params){BIT(0), ONE_THREAD_AT_A_TIME}, &w->worker);
    if (!status) status = ucp_worker_set_am_recv_handler(w->worker, &(handler_params){BIT(4) - 1, MESSAGE_ID, WHOLE_MESSAGES, on_arrival, w});
    if (!status) status = ucp_worker_get_efd(w->worker, &w->fd);
    w->takes_device = (attributes.memory_types & MEMORY_CUDA) != 0;
    return status;
}

void ucx_close(ucx_worker *w) {
    if (w->worker) ucp_worker_destroy(w->worker);
    if (w->context) ucp_cleanup(w->context);
    for (size_t i = 0; i < w->count; i++)
        if (w->events[i].kind == UCX_ARRIVED) free((void *)w->events[i].data);
    free(w->events);
}

int ucx_address(ucx_worker *w, void **address, size_t *length) {
    void *own;
    status_t status = ucp_worker_get_address(w->worker, &own, length);
    if (status) return status;
    if ((*address = malloc(*length))) memcpy(*address, own, *length);
    ucp_worker_release_address(w->worker, own);
    return *address ? OK : NO_MEMORY;
}

struct ucx_link {
    ucx_worker *w;
    void *endpoint;
    uint64_t cookie;
};

static void on_error(void *arg, void *endpoint, status_t status) {
    ucx_link *link = arg;
    (void)endpoint;
    add_event(link->w, UCX_BROKEN, link->cookie, status);
}

int ucx_connect(ucx_worker *w, const void *address, uint64_t cookie, ucx_link **link) {
    if (!(*link = calloc(1, sizeof **link))) return NO_MEMORY;
    **link = (ucx_link){w, NULL, cookie};
    status_t status = ucp_ep_create(w->worker, &(endpoint_params){BIT(3) - 1, address, REPORT_PEER_FAILURE, on_error, *link}, &(*link)->endpoint);
    if (status) free(*link), *link = NULL;
    return status;
}

static int is_request(void *result) { return result && (uintptr_t)result < (uintptr_t)LAST_ERROR; }

void ucx_cut(ucx_link *link) {
    void *result = ucp_ep_close_nbx(link->endpoint, &(request_params){.mask = HAS_FLAGS, .flags = CLOSE_BY_FORCE});
    if (is_request(result)) ucp_request_free(result);
}

/* A header must last as long as its send. */
typedef struct {
    ucx_worker *w;
    uint64_t cookie;
    char header[UCX_HEADER_BYTES];
} transfer;

static transfer *begin(ucx_worker *w, uint64_t cookie) {
    transfer *t = malloc(sizeof *t);
    if (t)
        t->w = w, t->cookie = cookie;
    else if (cookie)
        add_event(w, UCX_DONE, cookie, NO_MEMORY);
    return t;
}

static void on_sent(void *request, status_t status, void *arg) {
    transfer *t = arg;
    if (t->cookie) add_event(t->w, UCX_DONE, t->cookie, status);
    if (request) ucp_request_free(request);
    free(t);
}

static void on_fetched(void *request, status_t status, size_t length, void *arg) {
    (void)length;
    on_sent(request, status, arg);
}

void ucx_send(ucx_link *link, const void *header, uintptr_t data, size_t length, int paced, uint64_t cookie) {
    transfer *t = begin(link->w, cookie);
    if (!t) return;
    memcpy(t->header, header, UCX_HEADER_BYTES);
    request_params params = {
        .mask = HAS_CALLBACK | HAS_ARG | HAS_FLAGS, .flags = paced ? SEND_WHEN_FETCHED : SEND_AT_ONCE, .done.sent = on_sent, .arg = t};
    void *result = ucp_am_send_nbx(link->endpoint, MESSAGE_ID, t->header, UCX_HEADER_BYTES, (void *)data, length, &params);
    if (!is_request(result)) on_sent(NULL, (status_t)(intptr_t)result, t);
}

void ucx_fetch(ucx_worker *w, uintptr_t offer, uintptr_t data, size_t length, uint64_t cookie) {
    transfer *t = begin(w, cookie);
    if (!t) {
        ucx_drop(w, offer);
        return;
    }
    request_params params = {.mask = HAS_CALLBACK | HAS_ARG, .done.fetched = on_fetched, .arg = t};
    void *result = ucp_am_recv_data_nbx(w->worker, (void *)offer, (void *)data, length, &params);
    if (!is_request(result)) on_sent(NULL, (status_t)(intptr_t)result, t);
}

void ucx_drop(ucx_worker *w, uintptr_t offer) { ucp_am_data_release(w->worker, (void *)offer); }

int ucx_progress(ucx_worker *w) {
    enum { MOST_TURNS = 16 };
    int turns = 0;
    while (!w->count && turns < MOST_TURNS && ucp_worker_progress(w->worker)) turns++;
    return turns > 0 || w->count > 0;
}

int ucx_arm(ucx_worker *w) { return !w->count && ucp_worker_arm(w->worker) == OK; }
