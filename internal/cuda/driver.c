#include "driver.h"

#include <dlfcn.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { OUT_OF_MEMORY = 2, NOT_INITIALIZED = 3 };

static int loaded;

#define DEFINE(name, parameters, arguments) \
    static int(*p_##name) parameters;       \
    int drv_##name parameters { return loaded ? p_##name arguments : NOT_INITIALIZED; }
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

int driver_pointer_info(handle address, pointer_info *info) {
    /* Values of CUpointer_attribute. */
    enum {
        CONTEXT = 1, TYPE = 2, BUFFER_ID = 7, MANAGED = 8, ORDINAL = 9, LEGACY_IPC = 10, START = 11, SIZE = 12,
        HANDLE_TYPES = 14, POOL = 17, MAPPING_SIZE = 18, MAPPING_START = 19
    };
    int names[] = {CONTEXT, TYPE, BUFFER_ID, MANAGED, ORDINAL, LEGACY_IPC, START, SIZE,
                   HANDLE_TYPES, POOL, MAPPING_SIZE, MAPPING_START};
    void *values[] = {&info->context,      &info->memory_type, &info->buffer_id,    &info->managed,
                      &info->ordinal,      &info->exportable,  &info->start,        &info->size,
                      &info->handle_types, &info->pool,        &info->mapping_size, &info->mapping_start};
    memset(info, 0, sizeof *info);
    return drv_cuPointerGetAttributes(sizeof names / sizeof *names, names, values, address);
}

int driver_enter(handle ctx, int *mode) {
    enum { RELAXED = 2 };
    int code = drv_cuCtxPushCurrent_v2(ctx);
    *mode = RELAXED;
    if (!code) drv_cuThreadExchangeStreamCaptureMode(mode);
    return code;
}

void driver_leave(int mode) {
    handle popped;
    drv_cuThreadExchangeStreamCaptureMode(&mode);
    drv_cuCtxPopCurrent_v2(&popped);
}

/* The driver's own thread runs this, and must not enter Go or wait. */
static void note_gone(void *watch) { atomic_store((atomic_int *)watch, 1); }

int driver_watch_graph(handle graph, handle *watch) {
    enum { NO_DESTRUCTOR_SYNC = 1, MOVE_REFERENCE = 1 };
    handle object;
    atomic_int *gone = calloc(1, sizeof *gone);
    int code = gone ? drv_cuUserObjectCreate(&object, gone, note_gone, 1, NO_DESTRUCTOR_SYNC) : OUT_OF_MEMORY;
    if (code) {
        free(gone);
        return code;
    }
    /* After a failure the word stays allocated, because the destructor runs later. */
    if ((code = drv_cuGraphRetainUserObject(graph, object, 1, MOVE_REFERENCE))) drv_cuUserObjectRelease(object, 1);
    *watch = (handle)gone;
    return code;
}

int driver_graph_is_gone(handle watch) {
    if (!atomic_load((atomic_int *)watch)) return 0;
    free((void *)watch);
    return 1;
}

int driver_launch(handle function, unsigned blocks, unsigned threads, handle stream, void *argument) {
    return drv_cuLaunchKernel(function, blocks, 1, 1, threads, 1, 1, 0, stream, &argument, NULL);
}
