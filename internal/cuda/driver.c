#include "driver.h"

#include <dlfcn.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static int loaded;

#define DEFINE(name, parameters, arguments) \
    static int(*p_##name) parameters;       \
    int drv_##name parameters { return loaded ? p_##name arguments : CUDA_ERROR_NOT_INITIALIZED; }
DRIVER_CALLS(DEFINE)

const char *driver_load(void) {
    static char reason[256];
    void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
    if (!library) {
        snprintf(reason, sizeof reason, "%s", dlerror());
        return reason;
    }
#define RESOLVE(name, parameters, arguments)             \
    if (!(*(void **)&p_##name = dlsym(library, #name))) \
        return "the driver lacks " #name ": commsvc needs one for CUDA 12.0 or later";
    DRIVER_CALLS(RESOLVE)
    loaded = 1;
    return NULL;
}

enum {
    CU_POINTER_ATTRIBUTE_CONTEXT = 1,
    CU_POINTER_ATTRIBUTE_MEMORY_TYPE = 2,
    CU_POINTER_ATTRIBUTE_BUFFER_ID = 7,
    CU_POINTER_ATTRIBUTE_IS_MANAGED = 8,
    CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL = 9,
    CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE = 10,
    CU_POINTER_ATTRIBUTE_RANGE_START_ADDR = 11,
    CU_POINTER_ATTRIBUTE_RANGE_SIZE = 12,
    CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES = 14,
    CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE = 17,
    CU_POINTER_ATTRIBUTE_MAPPING_SIZE = 18,
    CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR = 19,
};

int driver_pointer_info(handle address, pointer_info *info) {
    int names[] = {
        CU_POINTER_ATTRIBUTE_CONTEXT, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_BUFFER_ID,
        CU_POINTER_ATTRIBUTE_IS_MANAGED, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE,
        CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, CU_POINTER_ATTRIBUTE_RANGE_SIZE, CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES,
        CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE, CU_POINTER_ATTRIBUTE_MAPPING_SIZE, CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR,
    };
    void *values[] = {&info->context,      &info->memory_type, &info->buffer_id,    &info->managed,
                      &info->ordinal,      &info->exportable,  &info->start,        &info->size,
                      &info->handle_types, &info->pool,        &info->mapping_size, &info->mapping_start};
    memset(info, 0, sizeof *info);
    return drv_cuPointerGetAttributes(sizeof names / sizeof *names, names, values, address);
}

uint64_t driver_buffer_id(handle address) {
    int names[] = {CU_POINTER_ATTRIBUTE_BUFFER_ID, CU_POINTER_ATTRIBUTE_MEMORY_TYPE};
    uint64_t id = 0;
    unsigned type = 0;
    void *values[] = {&id, &type};
    if (drv_cuPointerGetAttributes(2, names, values, address)) return 0;
    return id || !type ? id : UINT64_MAX;
}

enum { CU_STREAM_CAPTURE_MODE_RELAXED = 2 };

int driver_enter(handle ctx, visit *v) {
    handle current;
    v->mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    v->pushed = drv_cuCtxGetCurrent(&current) || current != ctx || !ctx;
    int code = v->pushed ? drv_cuCtxPushCurrent_v2(ctx) : 0;
    if (!code) drv_cuThreadExchangeStreamCaptureMode(&v->mode);
    return code;
}

void driver_leave(visit v) {
    handle popped;
    drv_cuThreadExchangeStreamCaptureMode(&v.mode);
    if (v.pushed) drv_cuCtxPopCurrent_v2(&popped);
}

int driver_stream_info(handle stream, stream_info *info) {
    visit v;
    memset(info, 0, sizeof *info);
    int code = drv_cuStreamGetCtx(stream, &info->context);
    if (code) info->context = 0;
    if (code || (code = driver_enter(info->context, &v))) return code;
    code = drv_cuStreamGetCaptureInfo_v2(stream, &info->capture_status, &info->capture_id, &info->graph, NULL, NULL);
    if (!code && !info->capture_status) code = drv_cuStreamGetId(stream, &info->id);
    if (!code) code = drv_cuCtxGetId(info->context, &info->context_id);
    driver_leave(v);
    return code;
}

int driver_batch_in(handle ctx, handle stream, unsigned count, mem_op *ops) {
    visit v;
    int code = driver_enter(ctx, &v);
    if (code) return code;
    code = drv_cuStreamBatchMemOp_v2(stream, count, ops, 0);
    driver_leave(v);
    return code;
}

int driver_free_virtual(handle address, size_t bytes) {
    int mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    drv_cuThreadExchangeStreamCaptureMode(&mode);
    int code = drv_cuMemUnmap(address, bytes);
    if (!code) code = drv_cuMemAddressFree(address, bytes);
    drv_cuThreadExchangeStreamCaptureMode(&mode);
    return code;
}

/* The driver's own thread runs this, and must not enter Go or wait. */
static void note_gone(void *watch) { atomic_store((atomic_int *)watch, 1); }

int driver_watch_graph(handle graph, handle *watch) {
    enum { CU_USER_OBJECT_NO_DESTRUCTOR_SYNC = 1, CU_GRAPH_USER_OBJECT_MOVE = 1 };
    handle object;
    atomic_int *gone = calloc(1, sizeof *gone);
    int code = gone ? drv_cuUserObjectCreate(&object, gone, note_gone, 1, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC) : CUDA_ERROR_OUT_OF_MEMORY;
    if (code) {
        free(gone);
        return code;
    }
    /* After a failure the word stays allocated, because the destructor runs later. */
    if ((code = drv_cuGraphRetainUserObject(graph, object, 1, CU_GRAPH_USER_OBJECT_MOVE))) drv_cuUserObjectRelease(object, 1);
    *watch = (handle)gone;
    return code;
}

int driver_graph_is_gone(handle watch) {
    if (!atomic_load((atomic_int *)watch)) return 0;
    free((void *)watch);
    return 1;
}

int driver_launch(handle ctx, handle function, unsigned blocks, unsigned threads, handle stream, void *argument) {
    visit v = {0};
    int code = ctx ? driver_enter(ctx, &v) : 0;
    if (code) return code;
    code = drv_cuLaunchKernel(function, blocks, 1, 1, threads, 1, 1, 0, stream, &argument, NULL);
    if (ctx) driver_leave(v);
    return code;
}
