/* A stand-in for libcudart.so, on CUDA's own header, for the tests of virtual GPUs. As in the real one, a thread's device is
 * that of its context, and the driver's calls come from cuGetProcAddress. */
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <stdint.h>
#include <string.h>

typedef int (*function)();

static function find(const char *name) {
    static function look_up;
    function found;
    if (!look_up) {
        look_up = (function)dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuGetProcAddress_v2");
        look_up("cuGetProcAddress", &found, 11030, (uint64_t)0, NULL);
        find("cuInit")(0);
    }
    look_up(name, &found, CUDART_VERSION, (uint64_t)0, NULL);
    return found;
}

#define CU(name, ...) ((cudaError_t)find("cu" #name)(__VA_ARGS__))
#define IN_CONTEXT(name, ...) (CU(CtxGetDevice, &(int){0}) ? cudaSetDevice(0) ?: CU(name, __VA_ARGS__) : CU(name, __VA_ARGS__))

cudaError_t cudaSetDevice(int device) {
    void *context;
    return CU(DevicePrimaryCtxRetain, &context, device) ?: CU(CtxSetCurrent, context);
}

cudaError_t cudaGetDevice(int *device) {
    if (CU(CtxGetDevice, device)) *device = 0;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *p, int device) {
    memset(p, 0, sizeof *p);
    CU(DeviceGetName, p->name, (int)sizeof p->name, device);
    CU(DeviceGetUuid, &p->uuid, device);
    CU(DeviceTotalMem, &p->totalGlobalMem, device);
    return cudaDeviceGetAttribute(&p->pciBusID, cudaDevAttrPciBusId, device);
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *pointer) {
    enum { ORDINAL = 9 };
    return CU(PointerGetAttribute, &attributes->device, ORDINAL, pointer);
}

cudaError_t cudaMemcpyPeerAsync(void *to, int to_device, const void *from, int from_device, size_t bytes, cudaStream_t stream) {
    return CU(DeviceGet, &to_device, to_device) ?: CU(DeviceGet, &from_device, from_device) ?: IN_CONTEXT(MemcpyAsync, to, from, bytes, stream);
}

cudaError_t cudaMemcpyPeer(void *to, int to_device, const void *from, int from_device, size_t bytes) {
    return cudaMemcpyPeerAsync(to, to_device, from, from_device, bytes, NULL);
}

cudaError_t cudaGetDeviceCount(int *count) { return CU(DeviceGetCount, count); }
cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int device) { return CU(DeviceGetAttribute, value, attribute, device); }
cudaError_t cudaDeviceGetPCIBusId(char *text, int size, int device) { return CU(DeviceGetPCIBusId, text, size, device); }
cudaError_t cudaDeviceCanAccessPeer(int *can, int device, int peer) { return CU(DeviceCanAccessPeer, can, device, peer); }
cudaError_t cudaDeviceSynchronize(void) { return IN_CONTEXT(CtxSynchronize, NULL); }
cudaError_t cudaMemGetInfo(size_t *free_bytes, size_t *total_bytes) { return IN_CONTEXT(MemGetInfo, free_bytes, total_bytes); }
cudaError_t cudaMalloc(void **pointer, size_t bytes) { return IN_CONTEXT(MemAlloc, pointer, bytes); }
cudaError_t cudaMallocAsync(void **pointer, size_t bytes, cudaStream_t stream) { return IN_CONTEXT(MemAllocAsync, pointer, bytes, stream); }
cudaError_t cudaFree(void *pointer) { return IN_CONTEXT(MemFree, pointer); }
cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind, cudaStream_t stream) { return IN_CONTEXT(MemcpyAsync, to, from, bytes, stream); }
cudaError_t cudaMemcpy(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind) { return cudaMemcpyAsync(to, from, bytes, kind, NULL); }

cudaError_t cudaDeviceReset(void) { return cudaSuccess; }

/* Among virtual GPUs these must not get here. */
cudaError_t cudaDeviceEnablePeerAccess(int peer, unsigned flags) { return cudaErrorNotSupported; }
cudaError_t cudaDeviceDisablePeerAccess(int peer) { return cudaErrorNotSupported; }
