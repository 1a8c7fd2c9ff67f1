/* The few calls of the CUDA driver that the layer makes itself, because they are on the path of every message. */
#include "memory.h"

#include <dlfcn.h>

#define DECLARE(name, ...) static int (*name)(__VA_ARGS__);
DRIVER_FUNCTIONS(DECLARE)

int (*driver_current_context)(void **context);
THREAD_LOCAL void *ignored_context;

bool load_driver(void) {
    void *driver = dlopen("libcuda.so.1", RTLD_NOW);
#define RESOLVE(name, ...) &&(*(void **)&name = dlsym(driver, #name))
    if (driver DRIVER_FUNCTIONS(RESOLVE)) driver_current_context = cuCtxGetCurrent;
    return driver_current_context != NULL;
}

bool is_device_address(const void *address) {
    unsigned type = 0, managed = 0;
    int names[] = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_IS_MANAGED};
    if (cuPointerGetAttributes(LENGTH(names), names, (void *[]){&type, &managed}, address) || (type != CU_MEMORYTYPE_DEVICE && !managed)) return false;
    if (!layer.devices_in_use) layer.devices_in_use = true;
    return true;
}

Allocation allocation_of(const void *address) {
    Allocation found = {0};
    int names[] = {CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, CU_POINTER_ATTRIBUTE_RANGE_SIZE};
    return cuPointerGetAttributes(LENGTH(names), names, (void *[]){&found.start, &found.bytes}, address) ? (Allocation){0} : found;
}

/* The layer's stream in one context. A context's id is never used again, though its handle may be. */
typedef struct CopyStream {
    Entry entry;
    Handle context, stream, event;
    int ordinal, under_mps;
    Uuid gpu;
    ReadSlots read_slots;
} CopyStream;

static Table copy_streams;

/* Memory from a pool, and virtual memory, belong to no context. */
static int find_context(const void *device, Handle *context) {
    int ordinal = 0, names[] = {CU_POINTER_ATTRIBUTE_CONTEXT, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL};
    int error = cuPointerGetAttributes(LENGTH(names), names, (void *[]){context, &ordinal}, device);
    if (!error && !*context) error = cuCtxGetCurrent(context);
    return error || *context ? error : cuDevicePrimaryCtxRetain(context, ordinal);
}

/* A driver before CUDA 12.3 cannot tell whether MPS is on. */
static int open_stream(CopyStream *own, Handle context) {
    own->context = context;
    if (cuCtxGetDevice(&own->ordinal) || cuDeviceGetAttribute(&own->under_mps, CU_DEVICE_ATTRIBUTE_MPS_ENABLED, own->ordinal)) own->under_mps = 0;
    return cuDeviceGetUuid_v2(&own->gpu, own->ordinal) ?: cuStreamCreate(&own->stream, 0) ?: cuEventCreate(&own->event, CU_EVENT_DISABLE_TIMING);
}

/* `error` is that of finding the context. */
static Copies begin_in_context(Handle context, int error) {
    Copies copies = {.capture_mode = CU_STREAM_CAPTURE_MODE_RELAXED};
    uint64_t id;
    if ((copies.error = error ?: cuCtxGetId(context, &id) ?: cuCtxPushCurrent_v2(context))) return copies;
    /* Otherwise a wait for the copies would break any thread's capture of a graph. */
    cuThreadExchangeStreamCaptureMode(&copies.capture_mode);
    lock();
    CopyStream *own = copies.stream = table_find(&copy_streams, id);
    if (!own) table_add(&copy_streams, &(own = copies.stream = allocate(sizeof *own))->entry, id);
    if (!own->event) copies.error = open_stream(own, context);
    unlock();
    return copies;
}

Copies begin_copies(const void *device) {
    if (!device) return (Copies){0};
    Handle context = NULL;
    const int error = find_context(device, &context);
    return begin_in_context(context, error);
}

Copies begin_copies_near(const SharedMemory *memory) {
    Handle context = memory->context;
    uint64_t id;
    const int error = cuCtxGetId(context, &id) || id != memory->context_id ? cuDevicePrimaryCtxRetain(&context, memory->ordinal) : 0;
    return begin_in_context(context, error);
}

static SharedMemory in_context_of(const Copies *copies, char *at) {
    return (SharedMemory){at, copies->stream->context, copies->stream->entry.key, copies->stream->ordinal};
}

int share_new_memory(const Copies *copies, SharedMemory *memory, size_t bytes, IpcHandle *handle) {
    char *at;
    return cuMemAlloc_v2(&at, bytes) ?: cuIpcGetMemHandle(handle, at) ?: (*memory = in_context_of(copies, at), 0);
}

int map_shared_memory(const Copies *copies, SharedMemory *memory, IpcHandle handle) {
    char *at;
    return cuIpcOpenMemHandle_v2(&at, handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS) ?: (*memory = in_context_of(copies, at), 0);
}

bool reaches(const Copies *copies, const SharedMemory *memory) { return memory->at && copies->stream && copies->stream->entry.key == memory->context_id; }

static int copy_2d(Handle stream, char *to, size_t to_pitch, const char *from, size_t from_pitch, size_t width, size_t rows) {
    Copy3D copy = {{.memory_type = CU_MEMORYTYPE_UNIFIED, .device = from, .pitch = from_pitch, .height = rows},
                   {.memory_type = CU_MEMORYTYPE_UNIFIED, .device = to, .pitch = to_pitch, .height = rows}, width, rows, 1};
    return cuMemcpy3DAsync_v2(&copy, stream);
}

/* The driver gives a short copy to a device to the compute engine, where it waits for this process's turn: about 140 us
 * if another has just run a kernel. A copy of two rows always goes to a copy engine, and takes 7 us. */
static int copy_1d(Copies *copies, char *to, const char *from, size_t bytes) {
    enum { MOST_INLINE_BYTES = 32 << 10 };
    const size_t half = bytes / 2;
    const Handle stream = stream_of(copies);
    if (copies->stream->under_mps || half == 0 || bytes > MOST_INLINE_BYTES) return cuMemcpyAsync(to, from, bytes, stream);
    return copy_2d(stream, to, half, from, half, half, 2) ?: bytes % 2 ? copy_2d(stream, to + bytes - 2, 1, from + bytes - 2, 1, 1, 2) : 0;
}

void copy_rows(Copies *copies, char *to, MPI_Aint to_pitch, const char *from, MPI_Aint from_pitch, size_t width, size_t rows) {
    if (copies->error) return;
    if (to_pitch == (MPI_Aint)width && from_pitch == (MPI_Aint)width) width *= rows, rows = 1;
    if (!copies->stream) {
        for (size_t i = 0; i < rows; i++) memcpy(to + i * to_pitch, from + i * from_pitch, width);
    } else if (rows > 1 && LESSER(to_pitch, from_pitch) >= (MPI_Aint)width && to_pitch <= INT32_MAX && from_pitch <= INT32_MAX) {
        copies->error = copy_2d(stream_of(copies), to, to_pitch, from, from_pitch, width, rows);
    } else {
        for (size_t i = 0; i < rows && !copies->error; i++) copies->error = copy_1d(copies, to + i * to_pitch, from + i * from_pitch, width);
    }
}

void leave_copies(Copies *copies) {
    if (!copies->stream || copies->left) return;
    cuThreadExchangeStreamCaptureMode(&copies->capture_mode);
    cuCtxPopCurrent_v2(&(Handle){NULL});
    copies->left = true;
}

void resume_copies(Copies *copies) {
    Copies again = begin_in_context(copies->stream->context, 0);
    again.enqueued = copies->enqueued && !again.error, again.error = copies->error ?: again.error, again.result = copies->result;
    *copies = again;
}

int end_copies(Copies *copies) {
    if (copies->left && copies->enqueued) resume_copies(copies);
    const int error = copies->enqueued ? cuStreamSynchronize(copies->stream->stream) : 0;
    copies->error = copies->error ?: error, copies->enqueued = false;
    leave_copies(copies);
    if (!copies->error) return copies->result;
    const char *name = NULL;
    cuGetErrorName(copies->error, &name);
    return fail(MPI_ERR_BUFFER, "CUDA cannot copy a device buffer (%s): is it long enough, and has no kernel failed?", name ?: "an unknown error");
}

ReadSlots *read_slots_of(const Copies *copies) { return &copies->stream->read_slots; }

Uuid gpu_of(const Copies *copies) { return copies->stream->gpu; }

bool takes_turns_with(const Copies *copies, Uuid gpu) { return !copies->stream->under_mps && memcmp(&gpu, &copies->stream->gpu, sizeof gpu) == 0; }

commsvc_stream_t stream_of(Copies *copies) { return copies->enqueued = true, copies->stream->stream; }

bool pin(void *at, size_t bytes) { return cuMemHostRegister_v2(at, bytes, CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP) == 0; }

bool enqueue_write(Copies *copies, _Atomic uint32_t *word, uint32_t value) {
    void *at;
    return !copies->error && !cuMemHostGetDevicePointer_v2(&at, word, 0) && !cuStreamWriteValue32_v2(stream_of(copies), at, value, 0);
}

bool enqueue_wait(Copies *copies, _Atomic uint32_t *word, uint32_t value) {
    void *at;
    return !copies->error && !cuMemHostGetDevicePointer_v2(&at, word, 0) && !cuStreamWaitValue32_v2(stream_of(copies), at, value, CU_STREAM_WAIT_VALUE_GEQ);
}

int await_default_stream(const void *device) {
    Copies copies = begin_copies(device);
    if (copies.stream && !copies.error) copies.error = cuEventRecord(copies.stream->event, stream_of(&copies));
    return end_copies(&copies);
}

bool is_capturing(commsvc_stream_t stream) {
    int status = 0;
    return cuda_is_initialized() && cuStreamIsCapturing(stream, &status) == 0 && status != 0;
}
