/* The CUDA driver without its header, so that a program runs on the fake one and on the real one. */
#ifndef DRIVER_H
#define DRIVER_H
#include <dlfcn.h>

#include "check.h"

/* Calls the driver, whose parameters all fit a pointer-sized integer. */
static inline int cu_result(const char *name, uintptr_t a, uintptr_t b, uintptr_t c, uintptr_t d, uintptr_t e) {
    int (*function)(uintptr_t, uintptr_t, uintptr_t, uintptr_t, uintptr_t);
    void *driver = dlopen("libcuda.so.1", RTLD_NOW);
    EXPECT(driver != NULL);
    void *symbol = dlsym(driver, name);
    memcpy(&function, &symbol, sizeof function);
    return symbol ? function(a, b, c, d, e) : -1;
}

static inline void cu(const char *file, int line, const char *name, uintptr_t a, uintptr_t b, uintptr_t c, uintptr_t d, uintptr_t e) {
    int result = cu_result(name, a, b, c, d, e);
    if (result) printf("%s:%d: %s returned %d\n", file, line, name, result), exit(1);
}
#define CU5(name, a, b, c, d, e) \
    cu(__FILE__, __LINE__, #name, (uintptr_t)(a), (uintptr_t)(b), (uintptr_t)(c), (uintptr_t)(d), (uintptr_t)(e))
#define CU(name, a, b, c, d) CU5(name, a, b, c, d, 0)

static inline int device_count(void) {
    int count;
    CU(cuInit, 0, 0, 0, 0);
    CU(cuDeviceGetCount, &count, 0, 0, 0);
    return count;
}

/* Makes a device's primary context the thread's current one, and returns it. */
static inline void *use_device(int ordinal) {
    void *context;
    int device;
    CU(cuInit, 0, 0, 0, 0);
    CU(cuDeviceGet, &device, ordinal, 0, 0);
    CU(cuDevicePrimaryCtxRetain, &context, device, 0, 0);
    CU(cuCtxPushCurrent_v2, context, 0, 0, 0);
    return context;
}

static inline commsvc_stream_t new_cuda_stream(void) {
    enum { NON_BLOCKING = 1 };
    commsvc_stream_t stream;
    CU(cuStreamCreate, &stream, NON_BLOCKING, 0, 0);
    return stream;
}

#endif
