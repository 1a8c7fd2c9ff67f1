/* How much memory a device has free.
 *
 * That is its share of what the real GPU has free, so if every device takes what it is told, together they take no more than
 * there is. It is also at most its share of the total, less what this process has allocated on it, so a program that
 * allocates until nothing is free leaves the other devices theirs. Nothing stops one that takes more. */
#include <string.h>

#include "gpus.h"

/* By device. */
static _Atomic int64_t allocated[MAX_GPUS];

void count_memory(int device, int64_t bytes) {
    if (is_device(device)) allocated[device] += bytes;
}

void forget_memory(int device) {
    if (is_device(device)) allocated[device] = 0;
}

/* Returns the size of the plain allocation at an address, or 0 if it is of another kind. */
static size_t find_allocation(word address, int *device) {
    context ctx = NULL;
    size_t bytes = 0;
    int real = -1, managed = 0;
    DRIVER(cuPointerGetAttributes, 4u, (int[]){POINTER_CONTEXT, POINTER_RANGE_SIZE, POINTER_ORDINAL, POINTER_MANAGED},
           (void *[]){&ctx, &bytes, &real, &managed}, address);
    *device = device_of_context(ctx, real);
    return ctx && !managed ? bytes : 0;
}

static int allocate(struct call *call, word *address, word b, word c, word d, word e) {
    int device;
    TRY(REAL(call, address, b, c, d, e));
    size_t bytes = find_allocation(*address, &device);
    count_memory(device, bytes);
    return SUCCESS;
}

int counted_free(struct call *call, word address, size_t bytes) {
    if (!driver_is_ready(&driver)) return REAL(call, address, bytes);
    int device = range_owner(address);
    if (strcmp(call->name, "cuMemUnmap") != 0) bytes = find_allocation(address, &device);
    TRY(REAL(call, address, bytes));
    count_memory(device, -(int64_t)bytes);
    return SUCCESS;
}

static int get_memory_info(struct call *call, size_t *free_bytes, size_t *total_bytes) {
    size_t real_free, real_total;
    int real;
    TRY(REAL(call, &real_free, &real_total));
    TRY(DRIVER(cuCtxGetDevice, &real));
    int device = device_on(real);
    int64_t total = share_of(index_of(device), real_total), share = share_of(index_of(device), real_free), left = total - allocated[device];
    if (free_bytes) *free_bytes = left < 0 ? 0 : left < share ? left : share;
    if (total_bytes) *total_bytes = total;
    return SUCCESS;
}

DRIVER_CALL(cuMemAlloc_v2, HANDLER(allocate), .callers = PROGRAM | NVIDIA)
DRIVER_CALL(cuMemAllocPitch_v2, HANDLER(allocate), .callers = PROGRAM | NVIDIA)
DRIVER_CALL(cuMemGetInfo_v2, HANDLER(get_memory_info))
RUNTIME_CALL(cudaMemGetInfo, HANDLER(get_memory_info))
