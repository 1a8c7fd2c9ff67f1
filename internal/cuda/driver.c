#include "driver.h"

#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

enum { NOT_INITIALIZED = 3 };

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
    enum { CONTEXT = 1, TYPE = 2, BUFFER_ID = 7, MANAGED = 8, ORDINAL = 9, LEGACY_IPC = 10, START = 11, SIZE = 12 };
    int names[] = {CONTEXT, TYPE, BUFFER_ID, MANAGED, ORDINAL, LEGACY_IPC, START, SIZE};
    void *values[] = {&info->context, &info->memory_type, &info->buffer_id, &info->managed,
                      &info->ordinal, &info->exportable,  &info->start,     &info->size};
    memset(info, 0, sizeof *info);
    return drv_cuPointerGetAttributes(sizeof names / sizeof *names, names, values, address);
}

int driver_launch(handle function, unsigned blocks, unsigned threads, handle stream, void *argument) {
    return drv_cuLaunchKernel(function, blocks, 1, 1, threads, 1, 1, 0, stream, &argument, NULL);
}
