/* The calls of the runtime that need only a real GPU in place of a virtual one, and its way to the driver's calls. */
#include "gpus.h"

struct library runtime12 = {.soname = "libcudart.so.12", .versioned = true, .missing = SYMBOL_NOT_FOUND, .ready = runtime_is_ready};
struct library runtime13 = {.soname = "libcudart.so.13", .versioned = true, .missing = SYMBOL_NOT_FOUND, .ready = runtime_is_ready};

#define ON_DEVICE_AT(position, name) RUNTIME_CALL(name, RULES(DEVICE(position)))

ON_DEVICE_AT(2, cudaArrayGetMemoryRequirements)
ON_DEVICE_AT(1, cudaDeviceGetDefaultMemPool)
ON_DEVICE_AT(0, cudaDeviceGetGraphMemAttribute)
ON_DEVICE_AT(1, cudaDeviceGetMemPool)
ON_DEVICE_AT(1, cudaDeviceGetNvSciSyncAttributes)
ON_DEVICE_AT(2, cudaDeviceGetTexture1DLinearMaxWidth)
ON_DEVICE_AT(0, cudaDeviceGraphMemTrim)
ON_DEVICE_AT(0, cudaDeviceRegisterAsyncNotification)
ON_DEVICE_AT(0, cudaDeviceSetGraphMemAttribute)
ON_DEVICE_AT(0, cudaDeviceSetMemPool)
ON_DEVICE_AT(0, cudaDeviceUnregisterAsyncNotification)
ON_DEVICE_AT(3, cudaKernelSetAttributeForDevice)
ON_DEVICE_AT(2, cudaMipmappedArrayGetMemoryRequirements)

RUNTIME_CALL(cudaChooseDevice, RULES(RETURNS_DEVICE(0)))
RUNTIME_CALL(cudaMemPoolCreate, RULES(ONE(pool_properties_shape, 1)))
RUNTIME_CALL(cudaMemPoolGetAccess, RULES(ONE(location_shape, 2)))
WITH_PTSZ(RUNTIME_CALL, cudaMemcpy3DBatchAsync, RULES(MANY(copy_operation_shape, 1, 0)))
WITH_PTSZ(RUNTIME_CALL, cudaMemcpyBatchAsync, RULES(MANY(copy_attributes_shape, 4, 6)))

RUNTIME_12_CALL(cudaMemAdvise, RULES(DEVICE(3)))
RUNTIME_12_CALL(cudaMemAdvise_v2, RULES(LOCATION(3)))
WITH_PTSZ(RUNTIME_12_CALL, cudaMemPrefetchAsync, RULES(DEVICE(2)))
WITH_PTSZ(RUNTIME_12_CALL, cudaMemPrefetchAsync_v2, RULES(LOCATION(2)))

RUNTIME_13_CALL(cudaDeviceGetDevResource, RULES(DEVICE(0)))
RUNTIME_13_CALL(cudaDeviceGetExecutionCtx, RULES(DEVICE(1)))
RUNTIME_13_CALL(cudaDeviceGetHostAtomicCapabilities, RULES(DEVICE(3)))
RUNTIME_13_CALL(cudaExecutionCtxGetDevice, RULES(RETURNS_DEVICE(0)))
RUNTIME_13_CALL(cudaGreenCtxCreate, RULES(DEVICE(2)))
RUNTIME_13_CALL(cudaMemAdvise, RULES(LOCATION(3)))
RUNTIME_13_CALL(cudaMemGetDefaultMemPool, RULES(ONE(location_shape, 1)))
RUNTIME_13_CALL(cudaMemGetMemPool, RULES(ONE(location_shape, 1)))
RUNTIME_13_CALL(cudaMemSetMemPool, RULES(ONE(location_shape, 0)))
WITH_PTSZ(RUNTIME_13_CALL, cudaMemDiscardAndPrefetchBatchAsync, RULES(MANY(location_shape, 3, 5)))
WITH_PTSZ(RUNTIME_13_CALL, cudaMemPrefetchAsync, RULES(LOCATION(2)))
WITH_PTSZ(RUNTIME_13_CALL, cudaMemPrefetchBatchAsync, RULES(MANY(location_shape, 3, 5)))
WITH_PTSZ(RUNTIME_13_CALL, cudaMemcpy3DWithAttributesAsync, RULES(ONE(copy_operation_shape, 0)))
WITH_PTSZ(RUNTIME_13_CALL, cudaMemcpyWithAttributesAsync, RULES(ONE(copy_attributes_shape, 3)))

/* The runtime hands out the real driver's function, but whoever asks it for one sees virtual GPUs. */
static int get_entry_point(struct call *call, const char *name, void **found, word third, word fourth, word fifth) {
    TRY(REAL(call, name, found, third, fourth, fifth));
    *found = replace_entry_point(name, *found, NULL);
    return SUCCESS;
}

WITH_PTSZ(RUNTIME_CALL, cudaGetDriverEntryPoint, HANDLER(get_entry_point), .early = true)
WITH_PTSZ(RUNTIME_CALL, cudaGetDriverEntryPointByVersion, HANDLER(get_entry_point), .early = true)
