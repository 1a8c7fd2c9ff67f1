/* The part of the CUDA driver's interface that commsvc calls, so that building needs no toolkit. Constants and fields have
 * the names of cuda.h, by which tests/interfaces holds each declaration against that header. */
#ifndef COMMSVC_DRIVER_H
#define COMMSVC_DRIVER_H

#include <stddef.h>
#include <stdint.h>

/* Contexts, streams, modules and addresses. Go must not take them for its own pointers. */
typedef uintptr_t handle;

enum {
    CUDA_ERROR_INVALID_VALUE = 1,
    CUDA_ERROR_OUT_OF_MEMORY = 2,
    CUDA_ERROR_NOT_INITIALIZED = 3,
    CUDA_ERROR_NOT_READY = 600,
    CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED = 704,
    CUDA_ERROR_NOT_SUPPORTED = 801,

    CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT = 16,
    CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM = 91,
    CU_DEVICE_ATTRIBUTE_MPS_ENABLED = 133,

    CU_MEMORYTYPE_DEVICE = 2,
    CU_MEMORYTYPE_UNIFIED = 4,
    CU_MEM_ATTACH_GLOBAL = 1,
    CU_MEMHOSTREGISTER_PORTABLE = 1,
    CU_MEMHOSTREGISTER_DEVICEMAP = 2,
    CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS = 1,
    CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR = 1,
    CU_MEM_ALLOCATION_TYPE_PINNED = 1,
    CU_MEM_ALLOC_GRANULARITY_MINIMUM = 0,
    CU_MEM_LOCATION_TYPE_DEVICE = 1,
    CU_MEM_ACCESS_FLAGS_PROT_READWRITE = 3,

    CU_STREAM_PER_THREAD = 2,
    CU_STREAM_NON_BLOCKING = 1,
    CU_STREAM_CAPTURE_STATUS_NONE = 0,
    CU_STREAM_CAPTURE_STATUS_ACTIVE = 1,
    CU_STREAM_MEM_OP_WAIT_VALUE_32 = 1,
    CU_STREAM_MEM_OP_WRITE_VALUE_32 = 2,

    CU_GRAPH_NODE_TYPE_MEM_ALLOC = 10,
};

typedef struct { unsigned char bytes[64]; } ipc_handle;
typedef struct { unsigned char bytes[16]; } gpu_uuid;

/* One entry of a cuStreamBatchMemOp, in the layout that 32-bit waits and writes share. */
typedef struct {
    uint32_t operation;
    uint64_t address;
    uint64_t value64;
    uint32_t flags;
    uint64_t reserved[2];
} mem_op;

/* A CUDA_MEMCPY3D. */
typedef struct {
    size_t srcXInBytes, srcY, srcZ, srcLOD;
    unsigned srcMemoryType;
    handle srcHost, srcDevice, srcArray, reserved0;
    size_t srcPitch, srcHeight;
    size_t dstXInBytes, dstY, dstZ, dstLOD;
    unsigned dstMemoryType;
    handle dstHost, dstDevice, dstArray, reserved1;
    size_t dstPitch, dstHeight;
    size_t WidthInBytes, Height, Depth;
} copy_3d;

/* A CUmemAccessDesc. */
typedef struct {
    int type, id; /* of the location */
    int flags;
} mem_access;

/* A CUmemAllocationProp. */
typedef struct {
    int type, requestedHandleTypes;
    struct { int type, id; } location;
    handle win32HandleMetaData;
    unsigned char compressionType, gpuDirectRDMACapable;
    unsigned short usage;
    unsigned char reserved[4];
} mem_properties;

/* X(exported name, parameters, arguments); each returns a CUresult. */
#define DRIVER_CALLS(X) \
    X(cuInit, (unsigned flags), (flags)) \
    X(cuGetErrorName, (int code, const char **name), (code, name)) \
    X(cuDeviceGetCount, (int *count), (count)) \
    X(cuDeviceGet, (int *device, int ordinal), (device, ordinal)) \
    X(cuDeviceGetUuid_v2, (gpu_uuid *uuid, int device), (uuid, device)) \
    X(cuDeviceGetName, (char *name, int size, int device), (name, size, device)) \
    X(cuDeviceTotalMem_v2, (size_t *bytes, int device), (bytes, device)) \
    X(cuDeviceGetAttribute, (int *value, int attribute, int device), (value, attribute, device)) \
    X(cuDeviceCanAccessPeer, (int *can, int device, int peer), (can, device, peer)) \
    X(cuDevicePrimaryCtxRetain, (handle *ctx, int device), (ctx, device)) \
    X(cuDevicePrimaryCtxRelease_v2, (int device), (device)) \
    X(cuDevicePrimaryCtxGetState, (int device, unsigned *flags, int *active), (device, flags, active)) \
    X(cuCtxGetCurrent, (handle *ctx), (ctx)) \
    X(cuCtxGetId, (handle ctx, unsigned long long *id), (ctx, id)) \
    X(cuCtxGetDevice, (int *device), (device)) \
    X(cuCtxPushCurrent_v2, (handle ctx), (ctx)) \
    X(cuCtxPopCurrent_v2, (handle *ctx), (ctx)) \
    X(cuCtxEnablePeerAccess, (handle peer, unsigned flags), (peer, flags)) \
    X(cuThreadExchangeStreamCaptureMode, (int *mode), (mode)) \
    X(cuMemAlloc_v2, (handle *address, size_t bytes), (address, bytes)) \
    X(cuMemAllocManaged, (handle *address, size_t bytes, unsigned flags), (address, bytes, flags)) \
    X(cuMemFree_v2, (handle address), (address)) \
    X(cuMemGetAddressRange_v2, (handle *base, size_t *bytes, handle address), (base, bytes, address)) \
    X(cuMemHostRegister_v2, (handle address, size_t bytes, unsigned flags), (address, bytes, flags)) \
    X(cuMemHostUnregister, (handle address), (address)) \
    X(cuMemHostGetDevicePointer_v2, (handle *device, handle host, unsigned flags), (device, host, flags)) \
    X(cuMemcpyAsync, (handle to, handle from, size_t bytes, handle stream), (to, from, bytes, stream)) \
    X(cuMemcpy3DAsync_v2, (const copy_3d *copy, handle stream), (copy, stream)) \
    X(cuPointerGetAttributes, (unsigned count, int *names, void **values, handle address), (count, names, values, address)) \
    X(cuIpcGetMemHandle, (ipc_handle *out, handle address), (out, address)) \
    X(cuIpcOpenMemHandle_v2, (handle *address, ipc_handle in, unsigned flags), (address, in, flags)) \
    X(cuIpcCloseMemHandle, (handle address), (address)) \
    X(cuMemRetainAllocationHandle, (uint64_t *piece, handle address), (piece, address)) \
    X(cuMemExportToShareableHandle, (int *fd, uint64_t piece, int type, uint64_t flags), (fd, piece, type, flags)) \
    X(cuMemImportFromShareableHandle, (uint64_t *piece, handle fd, int type), (piece, fd, type)) \
    X(cuMemGetInfo_v2, (size_t *unused, size_t *total), (unused, total)) \
    X(cuMemGetAllocationGranularity, (size_t *bytes, const mem_properties *properties, int option), (bytes, properties, option)) \
    X(cuMemCreate, (uint64_t *piece, size_t bytes, const mem_properties *properties, uint64_t flags), \
      (piece, bytes, properties, flags)) \
    X(cuMemRelease, (uint64_t piece), (piece)) \
    X(cuMemAddressReserve, (handle *address, size_t bytes, size_t alignment, handle hint, uint64_t flags), \
      (address, bytes, alignment, hint, flags)) \
    X(cuMemAddressFree, (handle address, size_t bytes), (address, bytes)) \
    X(cuMemMap, (handle address, size_t bytes, size_t offset, uint64_t piece, uint64_t flags), \
      (address, bytes, offset, piece, flags)) \
    X(cuMemUnmap, (handle address, size_t bytes), (address, bytes)) \
    X(cuMemSetAccess, (handle address, size_t bytes, const mem_access *list, size_t count), (address, bytes, list, count)) \
    X(cuStreamCreate, (handle *stream, unsigned flags), (stream, flags)) \
    X(cuStreamCreateWithPriority, (handle *stream, unsigned flags, int priority), (stream, flags, priority)) \
    X(cuStreamDestroy_v2, (handle stream), (stream)) \
    X(cuStreamGetCtx, (handle stream, handle *ctx), (stream, ctx)) \
    X(cuStreamGetId, (handle stream, unsigned long long *id), (stream, id)) \
    X(cuStreamGetCaptureInfo_v2, (handle stream, int *status, uint64_t *id, handle *graph, void *nodes, size_t *count), \
      (stream, status, id, graph, nodes, count)) \
    X(cuUserObjectCreate, (handle *object, void *data, void (*destroy)(void *), unsigned references, unsigned flags), \
      (object, data, destroy, references, flags)) \
    X(cuUserObjectRelease, (handle object, unsigned references), (object, references)) \
    X(cuGraphRetainUserObject, (handle graph, handle object, unsigned references, unsigned flags), \
      (graph, object, references, flags)) \
    X(cuGraphClone, (handle *clone, handle graph), (clone, graph)) \
    X(cuGraphDestroy, (handle graph), (graph)) \
    X(cuGraphGetNodes, (handle graph, handle *nodes, size_t *count), (graph, nodes, count)) \
    X(cuGraphNodeGetType, (handle node, int *type), (node, type)) \
    X(cuStreamQuery, (handle stream), (stream)) \
    X(cuStreamSynchronize, (handle stream), (stream)) \
    X(cuStreamBatchMemOp_v2, (handle stream, unsigned count, mem_op *ops, unsigned flags), (stream, count, ops, flags)) \
    X(cuModuleLoadData, (handle *module, const void *image), (module, image)) \
    X(cuModuleUnload, (handle module), (module)) \
    X(cuModuleGetFunction, (handle *function, handle module, const char *name), (function, module, name)) \
    X(cuLaunchKernel, \
      (handle function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz, \
       unsigned shared, handle stream, void **params, void **extra), \
      (function, gx, gy, gz, bx, by, bz, shared, stream, params, extra))

/* drv_NAME calls the driver's NAME. Until driver_load has succeeded it returns CUDA_ERROR_NOT_INITIALIZED. */
#define DECLARE(name, parameters, arguments) int drv_##name parameters;
DRIVER_CALLS(DECLARE)
#undef DECLARE

/* Loads libcuda.so.1 without initialising it. Returns NULL, or the reason why it cannot. */
const char *driver_load(void);

typedef struct {
    handle context, pool, start, mapping_start;
    size_t size, mapping_size;
    uint64_t buffer_id, handle_types;
    unsigned memory_type, managed, exportable;
    int ordinal;
} pointer_info;

int driver_pointer_info(handle address, pointer_info *info);

/* Makes a context current and relaxes the thread's capture mode, until driver_leave. */
typedef struct {
    int mode, pushed;
} visit;
int driver_enter(handle ctx, visit *v);
void driver_leave(visit v);

typedef struct {
    handle context, graph;
    unsigned long long context_id, id;
    uint64_t capture_id;
    int capture_status;
} stream_info;

/* Leaves `context` 0 if it cannot find that. A capturing stream gets no id: asking would break the capture. */
int driver_stream_info(handle stream, stream_info *info);

/* Enqueues memory operations between driver_enter and driver_leave. */
int driver_batch_in(handle ctx, handle stream, unsigned count, mem_op *ops);

/* Unmaps virtual memory and frees its addresses. It needs no context, and cannot break a capture. */
int driver_free_virtual(handle address, size_t bytes);

/* Returns the id of the allocation at an address, or 0 if the driver does not know the address. */
uint64_t driver_buffer_id(handle address);

/* Gives a watch that driver_graph_is_gone can poll. */
int driver_watch_graph(handle graph, handle *watch);

/* Reports whether the graph, its instances and their launches are all gone, and then frees the watch. */
int driver_graph_is_gone(handle watch);

/* Launches a kernel that takes one argument: between driver_enter and driver_leave, unless `ctx` is 0. */
int driver_launch(handle ctx, handle function, unsigned blocks, unsigned threads, handle stream, void *argument);

#endif
