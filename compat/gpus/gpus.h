/* Virtual GPUs: what the files of libcommsvc_gpus.so share.
 *
 * A GPU has three numbers here. An *index* counts the job's virtual GPUs, as NVML does. A *device* is a virtual GPU's ordinal in
 * this process, after CUDA_VISIBLE_DEVICES. A *real* ordinal is the driver's own. Device 0 always lies on real GPU 0. */
#ifndef COMMSVC_GPUS_GPUS_H
#define COMMSVC_GPUS_GPUS_H

#include "calls.h"
#include "layouts.h"

#define TRY(call)                            \
    do {                                     \
        int tried = (call);                  \
        if (tried != SUCCESS) return tried;  \
    } while (0)

/* Calls a function of the real driver. */
#define DRIVER(name, ...)                                                  \
    ({                                                                     \
        static struct call cached = {#name, &driver, .replacement = NULL}; \
        real_function(&cached) ? REAL(&cached, ##__VA_ARGS__) : driver.missing; \
    })

typedef void *context;

/* ---- identity.c: the job's virtual GPUs ---- */

enum { MAX_GPUS = 256, UUID_TEXT = 41 };

int index_count(void);
int real_gpu_count(void);

/* The real GPU's UUID, as CUDA_VISIBLE_DEVICES and NVML take it. */
const char *real_uuid_text(int index);
bool share_a_gpu(int index, int other);

/* A virtual GPU's part of the real one's memory. */
uint64_t share_of(int index, uint64_t bytes);

/* These turn a property of the real GPU into that of the virtual one. */
void make_uuid_unique(int index, struct uuid *uuid);
unsigned unique_pci_domain(int index, unsigned domain);
unsigned unique_pci_bus(int index, unsigned bus);

void uuid_text(int index, char text[UUID_TEXT]);

/* Returns the one index whose UUID starts with the text, or -1. */
int index_of_uuid(const char *text, size_t length);

struct pci_address {
    unsigned domain, bus, device;
};
bool parse_pci_address(const char *text, struct pci_address *address);

/* ---- devices.c: this process's. These need a library that is ready. ---- */

bool runtime_is_ready(struct library *self);

int device_count(void);
bool is_device(int device);
int index_of(int device);

/* For a device that does not exist, this gives a real ordinal that does not, so the real call fails in its usual way.
 * Negative ordinals, such as that of the CPU, stay as they are. */
int real_of(int device);
int first_device_on(int real);

/* ---- contexts.c ---- */

int device_of_context(context ctx, int real);

/* The same, for a context whose real GPU is not known. */
int look_up_device(context ctx, int *device);

/* The device that a real ordinal stands for when nothing else tells: the thread's, if it lies on that GPU. */
int device_on(int real);

/* Starts the device's context if need be, and keeps it. */
int context_of(int device, context *ctx);

/* ---- owners.c: the devices of things that the driver knows only by their real GPU ---- */

void set_handle_owner(uint64_t handle, int device);
void set_range_owner(uintptr_t start, size_t bytes, int device);

/* These return -1 if they do not know. A record outlives its subject, until the handle or the address is used again. */
int handle_owner(uint64_t handle);
int range_owner(uintptr_t address);

/* ---- usage.c: what this process has allocated on each device. These ignore a device that does not exist. ---- */

void count_memory(int device, int64_t bytes);
void forget_memory(int device);

/* ---- peers.c ---- */

/* Ends the access to and from a device whose context is gone. */
void forget_peers(int device);

/* ---- translate.c ---- */

struct location real_location(struct location location);

extern const struct shape location_shape, allocation_properties_shape, pool_properties_shape, copy_attributes_shape, copy_operation_shape;

/* ---- nvml.c ---- */

extern struct library nvml;
#define NVML_CALL(name, ...) INTERCEPT(name, #name, nvml, __VA_ARGS__)

/* Replaces a virtual GPU's handle by the real one's. Any other stays as it is. */
int make_handle_real(word *handle);

/* ---- The runtime's rows. The same name can have other arguments in each version. ---- */

extern struct library runtime12, runtime13;

#define VERSIONED_CALL(major, name, ...)                                     \
    INTERCEPT(runtime##major##_##name, #name, runtime##major, __VA_ARGS__) \
    __asm__(".symver runtime" #major "_" #name ", " #name "@libcudart.so." #major);
#define RUNTIME_12_CALL(name, ...) VERSIONED_CALL(12, name, __VA_ARGS__)
#define RUNTIME_13_CALL(name, ...) VERSIONED_CALL(13, name, __VA_ARGS__)
#define RUNTIME_CALL(name, ...) RUNTIME_12_CALL(name, __VA_ARGS__) RUNTIME_13_CALL(name, __VA_ARGS__)

/* Adds the row of the call's form for per-thread default streams. */
#define WITH_PTSZ(ROW, name, ...) ROW(name, __VA_ARGS__) ROW(name##_ptsz, __VA_ARGS__)

/* Calls another function of the real library that a row belongs to. */
#define SIBLING(call, name, ...) (library_function((call)->library, name)(__VA_ARGS__))

#endif
