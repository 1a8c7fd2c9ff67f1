/* Peer access and peer copies. Two devices on one real GPU are peers in every way, though the driver says that a GPU is
 * not its own peer. Between real GPUs the driver's word holds. */
#include <string.h>

#include "gpus.h"

static bool are_neighbours(int device, int peer) { return is_device(device) && is_device(peer) && device != peer && real_of(device) == real_of(peer); }

static int can_access(struct call *call, int *can, int device, int peer) {
    if (!can || !are_neighbours(device, peer)) return REAL(call, can, real_of(device), real_of(peer));
    *can = 1;
    return SUCCESS;
}

static int get_attribute(struct call *call, int *value, int attribute, int device, int peer) {
    if (!value || !are_neighbours(device, peer)) return REAL(call, value, attribute, real_of(device), real_of(peer));
    if (attribute < PEER_RANK || attribute > PEER_SOME_ATOMICS) return INVALID_VALUE;
    *value = attribute == PEER_ACCESS || attribute == PEER_ATOMICS || attribute == PEER_ARRAYS;
    return SUCCESS;
}

static int get_atomics(struct call *call, unsigned *capabilities, const int *operations, unsigned count, int device, int peer) {
    if (!capabilities || !are_neighbours(device, peer)) return REAL(call, capabilities, operations, count, real_of(device), real_of(peer));
    for (unsigned i = 0; i < count; i++) capabilities[i] = EVERY_ATOMIC_CAPABILITY;
    return SUCCESS;
}

DRIVER_CALL(cuDeviceCanAccessPeer, HANDLER(can_access))
DRIVER_CALL(cuDeviceGetP2PAttribute, HANDLER(get_attribute))
DRIVER_CALL(cuDeviceGetP2PAtomicCapabilities, HANDLER(get_atomics))
RUNTIME_CALL(cudaDeviceCanAccessPeer, HANDLER(can_access))
RUNTIME_CALL(cudaDeviceGetP2PAttribute, HANDLER(get_attribute))
RUNTIME_13_CALL(cudaDeviceGetP2PAtomicCapabilities, HANDLER(get_atomics))

/* ---- Enabling access. The runtime's own calls would connect the primary contexts. ---- */

/* Contexts on one real GPU reach each other's memory anyway, and access to another GPU stays once it is enabled, since a
 * neighbour may rely on it. So this table only gives the results that programs check for. */
static atomic_bool enabled[MAX_GPUS][MAX_GPUS];

void forget_peers(int device) {
    for (int peer = 0; is_device(device) && peer < device_count(); peer++) enabled[device][peer] = enabled[peer][device] = false;
}

/* Gives the thread's device and that of another context, and reports whether they are two. */
static bool find_pair(context other, int *device, int *peer) {
    if (!other || DRIVER(cuCtxGetDevice, device) != SUCCESS || look_up_device(other, peer) != SUCCESS) return false;
    *device = device_on(*device);
    return *device != *peer;
}

static int enable_context(struct call *call, context other, unsigned flags) {
    int device, peer;
    (void)call;
    if (flags || !find_pair(other, &device, &peer)) return DRIVER(cuCtxEnablePeerAccess, other, flags);
    int result = are_neighbours(device, peer) ? SUCCESS : DRIVER(cuCtxEnablePeerAccess, other, flags);
    if (result != SUCCESS && result != PEER_ACCESS_ALREADY_ENABLED) return result;
    return atomic_exchange(&enabled[device][peer], true) ? PEER_ACCESS_ALREADY_ENABLED : SUCCESS;
}

static int disable_context(struct call *call, context other) {
    int device, peer;
    (void)call;
    if (!find_pair(other, &device, &peer)) return DRIVER(cuCtxDisablePeerAccess, other);
    return atomic_exchange(&enabled[device][peer], false) ? SUCCESS : PEER_ACCESS_NOT_ENABLED;
}

/* Gives the context of a peer of the thread's device, and makes sure that the thread has its own. */
static int peer_context(struct call *call, int peer, context *ctx) {
    int real;
    TRY(SIBLING(call, "cudaGetDevice", &real));
    TRY(DRIVER(cuCtxGetCurrent, ctx));
    if (!*ctx) TRY(SIBLING(call, "cudaSetDevice", real));
    return is_device(peer) && peer != device_on(real) ? context_of(peer, ctx) : INVALID_DEVICE;
}

static int enable_access(struct call *call, int peer, unsigned flags) {
    context ctx;
    return peer_context(call, peer, &ctx) ?: enable_context(call, ctx, flags);
}

static int disable_access(struct call *call, int peer) {
    context ctx;
    return peer_context(call, peer, &ctx) ?: disable_context(call, ctx);
}

DRIVER_CALL(cuCtxEnablePeerAccess, HANDLER(enable_context))
DRIVER_CALL(cuCtxDisablePeerAccess, HANDLER(disable_context))
RUNTIME_CALL(cudaDeviceEnablePeerAccess, HANDLER(enable_access))
RUNTIME_CALL(cudaDeviceDisablePeerAccess, HANDLER(disable_access))

/* ---- Copies ---- */

static int copy(struct call *call, void *to, int to_device, const void *from, int from_device, size_t bytes) {
    context to_context, from_context, current;
    if (!is_device(to_device) || !is_device(from_device)) return REAL(call, to, real_of(to_device), from, real_of(from_device), bytes);
    TRY(DRIVER(cuCtxGetCurrent, &current));
    /* This gives the thread a context. */
    if (!current) TRY(SIBLING(call, "cudaFree", NULL));
    TRY(context_of(to_device, &to_context));
    TRY(context_of(from_device, &from_context));
    return DRIVER(cuMemcpyPeer, to, to_context, from, from_context, bytes);
}

/* On a stream the addresses say all that the devices do. */
static int copy_async(struct call *call, void *to, int to_device, const void *from, int from_device, size_t bytes, void *stream) {
    if (!is_device(to_device) || !is_device(from_device)) return REAL(call, to, real_of(to_device), from, real_of(from_device), bytes, stream);
    return SIBLING(call, "cudaMemcpyAsync", to, from, bytes, COPY_BY_ADDRESSES, stream);
}

static int synchronize(int device) {
    context ctx;
    TRY(context_of(device, &ctx));
    TRY(DRIVER(cuCtxPushCurrent_v2, ctx));
    int result = DRIVER(cuCtxSynchronize);
    DRIVER(cuCtxPopCurrent_v2, &ctx);
    return result;
}

/* Runs the call whose name is this one's without "Peer". */
static int copy_3d_async(struct call *call, const struct peer_copy_3d *peer, void *stream) {
    if (!peer) return REAL(call, peer, stream);
    if (!is_device(peer->from_device) || !is_device(peer->to_device)) return INVALID_DEVICE;
    struct copy_3d plain = {peer->from, peer->to, {peer->extent[0], peer->extent[1], peer->extent[2]}, COPY_BY_ADDRESSES};
    char name[32] = "cudaMemcpy3D";
    return SIBLING(call, strcat(name, call->name + strlen("cudaMemcpy3DPeer")), &plain, stream);
}

/* This one is ordered with all work of both devices. */
static int copy_3d(struct call *call, const struct peer_copy_3d *peer) {
    if (!peer) return REAL(call, peer);
    if (!is_device(peer->from_device) || !is_device(peer->to_device)) return INVALID_DEVICE;
    TRY(synchronize(peer->from_device));
    TRY(synchronize(peer->to_device));
    TRY(copy_3d_async(call, peer, NULL));
    return SIBLING(call, "cudaDeviceSynchronize", NULL);
}

RUNTIME_CALL(cudaMemcpyPeer, HANDLER(copy))
RUNTIME_CALL(cudaMemcpyPeerAsync, HANDLER(copy_async))
RUNTIME_CALL(cudaMemcpy3DPeer, HANDLER(copy_3d))
RUNTIME_CALL(cudaMemcpy3DPeer_ptds, HANDLER(copy_3d))
WITH_PTSZ(RUNTIME_CALL, cudaMemcpy3DPeerAsync, HANDLER(copy_3d_async))
