// Devices and contexts.
#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <sstream>

#include "fake.h"

static constexpr int max_devices = 16;
// The primary contexts come first, by ordinal. Those of cuCtxCreate follow them, and are never used again.
static Context contexts[4 * max_devices];
static std::atomic<int> created{max_devices};
static std::atomic<int> visible{-1};
static thread_local Context *stack[16];
static thread_local int depth;

bool initialized() { return visible > 0; }

Context *current_context() { return depth ? stack[depth - 1] : nullptr; }

Context *context_of(int ordinal) { return ordinal >= 0 && ordinal < visible ? &contexts[ordinal] : nullptr; }

static bool is_context(Context *ctx) { return (ctx >= contexts && ctx < contexts + visible) || (ctx >= contexts + max_devices && ctx < contexts + created); }

int setting(const char *name, int otherwise) {
    const char *value = getenv(name);
    return value ? atoi(value) : otherwise;
}

bool file_is_there(const char *setting) {
    const char *path = getenv(setting);
    return path && access(path, F_OK) == 0;
}

bool peers(int physical, int other) {
    int group = std::max(setting("FAKE_CUDA_PEER_GROUP", max_devices), 1);
    return physical != other && physical / group == other / group;
}

void trace(const std::string &line) {
    static const char *path = getenv("FAKE_CUDA_TRACE");
    if (!path) return;
    static int fd = open(path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
    if (write(fd, (line + "\n").c_str(), line.size() + 1) < 0) abort();
}

static void find_devices() {
    int physical = setting("FAKE_CUDA_DEVICES", 4), count = 0;
    auto add = [&](int device) {
        contexts[count].ordinal = count;
        contexts[count++].physical = device;
    };
    if (const char *list = getenv("CUDA_VISIBLE_DEVICES")) {
        std::istringstream in(list);
        for (std::string entry; count < max_devices && getline(in, entry, ',');) {
            int device = -1;
            if (sscanf(entry.c_str(), "GPU-fafafafa-fafa-fafa-fafa-fafafafafa%x", (unsigned *)&device) != 1) sscanf(entry.c_str(), "%d", &device);
            if (device < 0 || device >= physical) break;
            add(device);
        }
    } else {
        while (count < physical && count < max_devices) add(count);
    }
    visible = count;
}

static Result check_device(int device) {
    if (!initialized()) return NOT_INITIALIZED;
    return device >= 0 && device < visible ? SUCCESS : INVALID_DEVICE;
}

#define NEED_DEVICE(device) \
    if (Result refused = check_device(device)) return refused

API cuInit(unsigned) {
    static std::once_flag once;
    std::call_once(once, find_devices);
    return initialized() ? SUCCESS : NO_DEVICE;
}

API cuGetErrorName(Result code, const char **name) {
#define NAME(code) case code: *name = "CUDA_ERROR_" #code; return SUCCESS;
    switch (code) {
        NAME(INVALID_VALUE) NAME(OUT_OF_MEMORY) NAME(NOT_INITIALIZED) NAME(NO_DEVICE) NAME(INVALID_DEVICE)
        NAME(INVALID_CONTEXT) NAME(ALREADY_MAPPED) NAME(INVALID_HANDLE) NAME(NOT_FOUND) NAME(ILLEGAL_ADDRESS)
        NAME(PEER_ACCESS_UNSUPPORTED) NAME(TOO_MANY_PEERS) NAME(PEER_ACCESS_ALREADY_ENABLED) NAME(NOT_SUPPORTED)
        NAME(ILLEGAL_STATE) NAME(STREAM_CAPTURE_UNSUPPORTED) NAME(STREAM_CAPTURE_INVALIDATED)
    default: return INVALID_VALUE;
    }
}

API cuDeviceGetCount(int *count) {
    NEED_DEVICE(0);
    *count = visible;
    return SUCCESS;
}

API cuDeviceGet(int *device, int ordinal) {
    NEED_DEVICE(ordinal);
    *device = ordinal;
    return SUCCESS;
}

API cuDeviceGetUuid_v2(unsigned char *uuid, int device) {
    NEED_DEVICE(device);
    memset(uuid, 0xfa, 16);
    uuid[15] = (unsigned char)contexts[device].physical;
    return SUCCESS;
}

API cuDeviceGetName(char *name, int size, int device) {
    NEED_DEVICE(device);
    snprintf(name, size, "fake GPU %d", contexts[device].physical);
    return SUCCESS;
}

API cuDeviceGetAttribute(int *value, int attribute, int device) {
    enum { CU_DEVICE_ATTRIBUTE_PCI_BUS_ID = 33, CU_DEVICE_ATTRIBUTE_MPS_ENABLED = 133, CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM = 91 };
    NEED_DEVICE(device);
    if (attribute == CU_DEVICE_ATTRIBUTE_PCI_BUS_ID) return *value = contexts[device].physical + 1, SUCCESS;
    enum { CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT = 16 };
    if (attribute == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT) return *value = 16, SUCCESS;
    bool host_pointers = attribute == CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM;
    *value = host_pointers || setting("FAKE_CUDA_MPS", 0);
    return host_pointers || attribute == CU_DEVICE_ATTRIBUTE_MPS_ENABLED ? SUCCESS : INVALID_VALUE;
}

API cuDeviceGetPCIBusId(char *text, int size, int device) {
    NEED_DEVICE(device);
    snprintf(text, size, "0000:%02X:00.0", contexts[device].physical + 1);
    return SUCCESS;
}

API cuDeviceTotalMem_v2(size_t *bytes, int device) {
    NEED_DEVICE(device);
    *bytes = size_t(setting("FAKE_CUDA_MEMORY_MIB", 16 << 10)) << 20;
    return SUCCESS;
}

static std::atomic<bool> crowded = setting("FAKE_CUDA_CROWDED", 0);

API fake_cuda_set_crowded(int value) { return crowded = value, SUCCESS; }

// The free memory counts no allocation.
API cuMemGetInfo_v2(size_t *free_bytes, size_t *total_bytes) {
    NEED_CONTEXT();
    *free_bytes = crowded ? 0 : size_t{15} << 30, *total_bytes = size_t{16} << 30;
    return SUCCESS;
}

API cuDeviceGetByPCIBusId(int *device, const char *text) {
    unsigned bus = 0;
    sscanf(text, "%*x:%x:", &bus);
    for (*device = 0; *device < visible; ++*device)
        if (contexts[*device].physical + 1 == int(bus)) return SUCCESS;
    return INVALID_DEVICE;
}

API cuDeviceCanAccessPeer(int *can, int device, int peer) {
    NEED_DEVICE(device);
    NEED_DEVICE(peer);
    *can = peers(contexts[device].physical, contexts[peer].physical);
    return SUCCESS;
}

API cuDevicePrimaryCtxRetain(Context **ctx, int device) {
    NEED_DEVICE(device);
    if (setting("FAKE_CUDA_NO_CONTEXT", 0)) return OUT_OF_MEMORY;
    *ctx = &contexts[device];
    contexts[device].holders++;
    return SUCCESS;
}

API cuDevicePrimaryCtxRelease_v2(int device) {
    NEED_DEVICE(device);
    contexts[device].holders--;
    return SUCCESS;
}

API cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
    NEED_DEVICE(device);
    *flags = 0;
    *active = contexts[device].holders > 0;
    return SUCCESS;
}

API cuCtxCreate_v2(Context **ctx, unsigned, int device) {
    NEED_DEVICE(device);
    if (created == int(std::size(contexts)) || depth == 16) return OUT_OF_MEMORY;
    *ctx = stack[depth++] = &contexts[created++];
    (*ctx)->ordinal = device, (*ctx)->physical = contexts[device].physical, (*ctx)->holders = 1;
    return SUCCESS;
}

API cuCtxDestroy_v2(Context *ctx) {
    if (!is_context(ctx) || ctx < contexts + max_devices || ctx->holders.exchange(0) == 0) return INVALID_CONTEXT;
    depth -= current_context() == ctx;
    return SUCCESS;
}

API cuCtxSetCurrent(Context *ctx) {
    if (ctx && (!is_context(ctx) || ctx->holders <= 0)) return INVALID_CONTEXT;
    depth -= depth > 0;
    if (ctx) stack[depth++] = ctx;
    return SUCCESS;
}

API cuCtxGetCurrent(Context **ctx) {
    NEED_DEVICE(0);
    *ctx = current_context();
    return SUCCESS;
}

API cuCtxGetId(Context *ctx, unsigned long long *id) {
    if (!is_context(ctx) || (ctx >= contexts + max_devices && ctx->holders == 0)) return INVALID_CONTEXT;
    *id = ctx - contexts + 1;
    return SUCCESS;
}

API cuCtxGetDevice(int *device) {
    NEED_CONTEXT();
    *device = ctx->ordinal;
    return SUCCESS;
}

API cuCtxPushCurrent_v2(Context *ctx) {
    NEED_DEVICE(0);
    if (!is_context(ctx) || ctx->holders <= 0 || depth == 16) return INVALID_CONTEXT;
    stack[depth++] = ctx;
    return SUCCESS;
}

API cuCtxPopCurrent_v2(Context **ctx) {
    if (!depth) return INVALID_CONTEXT;
    *ctx = stack[--depth];
    return SUCCESS;
}

API cuCtxEnablePeerAccess(Context *peer, unsigned flags) {
    NEED_CONTEXT();
    if (flags) return INVALID_VALUE;
    if (!is_context(peer) || peer->holders <= 0) return INVALID_CONTEXT;
    if (!peers(ctx->physical, peer->physical)) return PEER_ACCESS_UNSUPPORTED;
    if (setting("FAKE_CUDA_NO_PEER_MAPPING", 0)) return TOO_MANY_PEERS;
    uint32_t bit = 1u << peer->ordinal;
    return ctx->enabled_peers.fetch_or(bit) & bit ? PEER_ACCESS_ALREADY_ENABLED : SUCCESS;
}
