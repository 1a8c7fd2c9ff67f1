/* What the layer uses of the CUDA driver, so that compiling it needs no CUDA. A test holds this against cuda.h. */
#ifndef DRIVER_ABI_H
#define DRIVER_ABI_H
#include <stddef.h>
#include <stdint.h>

typedef void *Handle;

/* CUDA_MEMCPY3D. */
typedef struct {
    size_t x, y, z, level;
    unsigned memory_type;
    const void *host, *device, *array, *reserved;
    size_t pitch, height;
} CopySide;

typedef struct {
    CopySide from, to;
    size_t width, height, depth;
} Copy3D;

/* CUipcMemHandle. */
typedef struct {
    char reserved[64];
} IpcHandle;

/* CUuuid. */
typedef struct {
    char bytes[16];
} Uuid;

enum {
    CU_POINTER_ATTRIBUTE_CONTEXT = 1,
    CU_POINTER_ATTRIBUTE_MEMORY_TYPE = 2,
    CU_POINTER_ATTRIBUTE_IS_MANAGED = 8,
    CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL = 9,
    CU_POINTER_ATTRIBUTE_RANGE_START_ADDR = 11,
    CU_POINTER_ATTRIBUTE_RANGE_SIZE = 12,
    CU_MEMORYTYPE_DEVICE = 2,
    CU_MEMORYTYPE_UNIFIED = 4,
    CU_STREAM_CAPTURE_MODE_RELAXED = 2,
    CU_EVENT_DISABLE_TIMING = 2,
    CU_MEMHOSTREGISTER_PORTABLE = 1,
    CU_MEMHOSTREGISTER_DEVICEMAP = 2,
    CU_STREAM_WAIT_VALUE_GEQ = 0,
    CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS = 1,
    CU_DEVICE_ATTRIBUTE_MPS_ENABLED = 133,
};

#define DRIVER_FUNCTIONS(F)                                        \
    F(cuGetErrorName, int, const char **)                          \
    F(cuPointerGetAttributes, unsigned, int *, void **, const void *) \
    F(cuCtxGetCurrent, Handle *)                                   \
    F(cuCtxGetDevice, int *)                                       \
    F(cuDeviceGetAttribute, int *, int, int)                       \
    F(cuDeviceGetUuid_v2, Uuid *, int)                             \
    F(cuCtxGetId, Handle, uint64_t *)                              \
    F(cuCtxPushCurrent_v2, Handle)                                 \
    F(cuCtxPopCurrent_v2, Handle *)                                \
    F(cuDevicePrimaryCtxRetain, Handle *, int)                     \
    F(cuThreadExchangeStreamCaptureMode, int *)                    \
    F(cuStreamCreate, Handle *, unsigned)                          \
    F(cuStreamSynchronize, Handle)                                 \
    F(cuStreamIsCapturing, Handle, int *)                          \
    F(cuStreamWaitValue32_v2, Handle, void *, uint32_t, unsigned)  \
    F(cuStreamWriteValue32_v2, Handle, void *, uint32_t, unsigned) \
    F(cuEventCreate, Handle *, unsigned)                           \
    F(cuEventRecord, Handle, Handle)                               \
    F(cuMemcpyAsync, void *, const void *, size_t, Handle)         \
    F(cuMemcpy3DAsync_v2, const Copy3D *, Handle)                  \
    F(cuMemAlloc_v2, char **, size_t)                              \
    F(cuIpcGetMemHandle, IpcHandle *, char *)                      \
    F(cuIpcOpenMemHandle_v2, char **, IpcHandle, unsigned)         \
    F(cuMemHostGetDevicePointer_v2, void **, void *, unsigned)     \
    F(cuMemHostRegister_v2, void *, size_t, unsigned)

#endif
