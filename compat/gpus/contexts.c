/* Gives each virtual GPU a context of its own, and so its own default stream, __device__ variables and synchronization.
 *
 * The first device that a process uses on a real GPU gets that GPU's primary context. So a process with one device,
 * as a rank usually is, runs exactly as it would without this layer. Each further device gets a *secondary* context,
 * an ordinary one that stands in for its primary context. The runtime works in whichever context is current. */
#include <pthread.h>

#include "gpus.h"

/* Guards the writes to the two tables. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

/* By real ordinal: the device that has the primary context, plus one. It never changes once it is set. */
static atomic_int primary_users[MAX_GPUS];

/* By device. */
static struct secondary {
    _Atomic(context) ctx;
    unsigned flags;
    int holders; /* by cuDevicePrimaryCtxRetain */
    atomic_bool kept; /* for the runtime, which never releases it */
} secondaries[MAX_GPUS];

/* Reports whether calls about the device's primary context are for the real GPU's. A claim reserves that, if it is free. */
static bool uses_primary(int device, bool claim) {
    if (!is_device(device)) return true;
    int real = real_of(device);
    if (!primary_users[real]) {
        unsigned flags;
        int active = 0;
        pthread_mutex_lock(&lock);
        DRIVER(cuDevicePrimaryCtxGetState, real, &flags, &active);
        /* A runtime starts it unasked, for a thread that has chosen no device. */
        if (!primary_users[real] && (active || claim)) primary_users[real] = 1 + (active ? first_device_on(real) : device);
        pthread_mutex_unlock(&lock);
    }
    return !primary_users[real] || primary_users[real] == 1 + device;
}

static int open_secondary(int device, bool keep, context *ctx) {
    struct secondary *s = &secondaries[device];
    int result = SUCCESS;
    pthread_mutex_lock(&lock);
    if (!s->ctx && (result = DRIVER(cuCtxCreate_v2, ctx, s->flags, real_of(device))) == SUCCESS) {
        DRIVER(cuCtxPopCurrent_v2, ctx);
        s->ctx = *ctx;
    }
    if (result == SUCCESS) {
        *ctx = s->ctx;
        if (keep) s->kept = true;
        s->holders += !keep;
    }
    pthread_mutex_unlock(&lock);
    return result;
}

static void forget(int device) {
    forget_memory(device);
    forget_peers(device);
}

/* Needs the lock. */
static int close_secondary(int device) {
    context ctx = atomic_exchange(&secondaries[device].ctx, NULL);
    forget(device);
    return ctx ? DRIVER(cuCtxDestroy_v2, ctx) : SUCCESS;
}

int context_of(int device, context *ctx) {
    return uses_primary(device, true) ? DRIVER(cuDevicePrimaryCtxRetain, ctx, real_of(device)) : open_secondary(device, true, ctx);
}

int device_of_context(context ctx, int real) {
    if (real < 0 || real >= MAX_GPUS) return real;
    for (int device = 0; ctx && device < device_count(); device++)
        if (secondaries[device].ctx == ctx) return device;
    int maker = ctx ? handle_owner((uintptr_t)ctx) : -1;
    if (real_of(maker) == real) return maker;
    return primary_users[real] ? primary_users[real] - 1 : first_device_on(real);
}

static context current_context(void) {
    context ctx = NULL;
    DRIVER(cuCtxGetCurrent, &ctx);
    return ctx;
}

int device_on(int real) {
    int current;
    bool here = DRIVER(cuCtxGetDevice, &current) == SUCCESS && current == real;
    return device_of_context(here ? current_context() : NULL, real);
}

int look_up_device(context ctx, int *device) {
    context popped;
    TRY(DRIVER(cuCtxPushCurrent_v2, ctx));
    int result = DRIVER(cuCtxGetDevice, device);
    DRIVER(cuCtxPopCurrent_v2, &popped);
    if (result == SUCCESS) *device = device_of_context(ctx, *device);
    return result;
}

/* Returns the device whose secondary context is current, or -1. */
static int current_secondary(void) {
    context ctx = current_context();
    for (int device = 0; ctx && device < device_count(); device++)
        if (secondaries[device].ctx == ctx) return device;
    return -1;
}

/* ---- The driver ---- */

static int retain(struct call *call, context *ctx, int device) {
    return !ctx || uses_primary(device, true) ? REAL(call, ctx, real_of(device)) : open_secondary(device, false, ctx);
}

static int release(struct call *call, int device) {
    if (uses_primary(device, false)) return REAL(call, real_of(device));
    struct secondary *s = &secondaries[device];
    pthread_mutex_lock(&lock);
    int result = s->holders == 0 ? INVALID_CONTEXT : --s->holders > 0 || s->kept ? SUCCESS : close_secondary(device);
    pthread_mutex_unlock(&lock);
    return result;
}

static int reset_secondary(int device) {
    pthread_mutex_lock(&lock);
    int result = close_secondary(device);
    pthread_mutex_unlock(&lock);
    return result;
}

static int reset(struct call *call, int device) {
    if (!uses_primary(device, false)) return reset_secondary(device);
    forget(device);
    return REAL(call, real_of(device));
}

static int set_secondary_flags(int device, unsigned flags) {
    struct secondary *s = &secondaries[device];
    pthread_mutex_lock(&lock);
    s->flags = flags;
    context ctx = s->ctx;
    if (ctx && DRIVER(cuCtxPushCurrent_v2, ctx) == SUCCESS) {
        /* Before CUDA 12.1 the driver cannot do this. The flags then count from the next reset on. */
        DRIVER(cuCtxSetFlags, flags);
        DRIVER(cuCtxPopCurrent_v2, &ctx);
    }
    pthread_mutex_unlock(&lock);
    return SUCCESS;
}

static int set_flags(struct call *call, int device, unsigned flags) {
    return uses_primary(device, true) ? REAL(call, real_of(device), flags) : set_secondary_flags(device, flags);
}

static int get_state(struct call *call, int device, unsigned *flags, int *active) {
    TRY(REAL(call, real_of(device), flags, active));
    if (!uses_primary(device, false)) {
        *flags = secondaries[device].flags;
        *active = secondaries[device].ctx != NULL;
    }
    return SUCCESS;
}

static int note_context(int result, const context *ctx, int device) {
    if (result == SUCCESS) set_handle_owner((uintptr_t)*ctx, device);
    return result;
}

static int create(struct call *call, context *ctx, unsigned flags, int device) {
    return note_context(REAL(call, ctx, flags, real_of(device)), ctx, device);
}

static int create_v3(struct call *call, context *ctx, void *affinities, int count, unsigned flags, int device) {
    return note_context(REAL(call, ctx, affinities, count, flags, real_of(device)), ctx, device);
}

static int create_v4(struct call *call, context *ctx, void *parameters, unsigned flags, int device) {
    return note_context(REAL(call, ctx, parameters, flags, real_of(device)), ctx, device);
}

static int destroy(struct call *call, context ctx) {
    set_handle_owner((uintptr_t)ctx, -1);
    return REAL(call, ctx);
}

static int get_context_device(struct call *call, int *device, context ctx) {
    TRY(REAL(call, device, ctx));
    *device = device_of_context(ctx ?: current_context(), *device);
    return SUCCESS;
}

static int get_current_device(struct call *call, int *device) { return get_context_device(call, device, NULL); }

static int get_stream_device(struct call *call, void *stream, int *device) {
    context ctx = NULL;
    TRY(REAL(call, stream, device));
    DRIVER(cuStreamGetCtx, stream, &ctx);
    *device = device_of_context(ctx, *device);
    return SUCCESS;
}

DRIVER_CALL(cuDevicePrimaryCtxRetain, HANDLER(retain))
DRIVER_CALL(cuDevicePrimaryCtxRelease, HANDLER(release))
DRIVER_CALL(cuDevicePrimaryCtxRelease_v2, HANDLER(release))
DRIVER_CALL(cuDevicePrimaryCtxReset, HANDLER(reset))
DRIVER_CALL(cuDevicePrimaryCtxReset_v2, HANDLER(reset))
DRIVER_CALL(cuDevicePrimaryCtxSetFlags, HANDLER(set_flags))
DRIVER_CALL(cuDevicePrimaryCtxSetFlags_v2, HANDLER(set_flags))
DRIVER_CALL(cuDevicePrimaryCtxGetState, HANDLER(get_state))
DRIVER_CALL(cuCtxCreate, HANDLER(create))
DRIVER_CALL(cuCtxCreate_v2, HANDLER(create))
DRIVER_CALL(cuCtxCreate_v3, HANDLER(create_v3))
DRIVER_CALL(cuCtxCreate_v4, HANDLER(create_v4))
DRIVER_CALL(cuCtxDestroy, HANDLER(destroy))
DRIVER_CALL(cuCtxDestroy_v2, HANDLER(destroy))
DRIVER_CALL(cuCtxGetDevice, HANDLER(get_current_device))
DRIVER_CALL(cuCtxGetDevice_v2, HANDLER(get_context_device))
WITH_PTSZ(DRIVER_CALL, cuStreamGetDevice, HANDLER(get_stream_device))

/* ---- The runtime ---- */

static int enter_secondary(int device) {
    context ctx = secondaries[device].kept ? secondaries[device].ctx : NULL;
    if (!ctx) TRY(open_secondary(device, true, &ctx));
    return DRIVER(cuCtxSetCurrent, ctx);
}

static int set_device(struct call *call, int device) { return uses_primary(device, true) ? REAL(call, real_of(device)) : enter_secondary(device); }

/* A thread that has chosen no device is about to get the primary context, so its device is the one that has that. */
static int get_device(struct call *call, int *device) {
    TRY(REAL(call, device));
    context ctx = current_context();
    int real = *device;
    *device = device_of_context(ctx, real);
    /* Code that asks the driver would take a thread without a context to be on the first device. */
    return ctx || *device == first_device_on(real) ? SUCCESS : SIBLING(call, "cudaSetDevice", real);
}

static int init_device(struct call *call, int device, unsigned device_flags, unsigned flags) {
    context ctx;
    if (uses_primary(device, true)) return REAL(call, real_of(device), device_flags, flags);
    if (flags & DEVICE_FLAGS_ARE_VALID) set_secondary_flags(device, device_flags);
    return open_secondary(device, true, &ctx);
}

static int set_device_flags(struct call *call, unsigned flags) {
    int device = current_secondary();
    return device < 0 ? REAL(call, flags) : set_secondary_flags(device, flags);
}

/* The thread stays on its device, so it needs the next context at once. */
static int reset_device(struct call *call) {
    int device = current_secondary(), real;
    if (device < 0) {
        if (SIBLING(call, "cudaGetDevice", &real) == SUCCESS) forget(device_on(real));
        return REAL(call);
    }
    TRY(reset_secondary(device));
    return enter_secondary(device);
}

/* The runtime would take the first that works, and here they all do. */
static int set_valid_devices(struct call *call, const int *devices, int count) {
    if (!devices || count <= 0) return REAL(call, devices, count);
    for (int i = 0; i < count; i++)
        if (!is_device(devices[i])) return REAL(call, &(int){real_of(devices[i])}, 1);
    if (!uses_primary(devices[0], true)) return current_context() ? SUCCESS : enter_secondary(devices[0]);
    return REAL(call, &(int){real_of(devices[0])}, 1);
}

RUNTIME_CALL(cudaSetDevice, HANDLER(set_device))
RUNTIME_CALL(cudaGetDevice, HANDLER(get_device))
RUNTIME_CALL(cudaInitDevice, HANDLER(init_device))
RUNTIME_CALL(cudaSetDeviceFlags, HANDLER(set_device_flags))
RUNTIME_CALL(cudaDeviceReset, HANDLER(reset_device))
RUNTIME_12_CALL(cudaThreadExit, HANDLER(reset_device))
RUNTIME_CALL(cudaSetValidDevices, HANDLER(set_valid_devices))
WITH_PTSZ(RUNTIME_CALL, cudaStreamGetDevice, HANDLER(get_stream_device))
