/* NVML's view of the virtual GPUs. Like the real one, it ignores CUDA_VISIBLE_DEVICES.
 *
 * Each virtual GPU has a handle of its own, so that its index, UUID and PCI address can differ from its neighbours'.
 * What is not changed here, such as load, temperature and processes, is the real GPU's. */
#include <stdio.h>
#include <string.h>

#include "gpus.h"
#include "nvml_layouts.h"

struct library nvml = {.soname = "libnvidia-ml.so.1", .missing = NVML_FUNCTION_NOT_FOUND};

/* Only their addresses count. */
static const word handles[MAX_GPUS];

/* Returns -1 for a handle of NVML's own, such as that of a MIG device. */
static int index_of_handle(word handle) {
    word offset = handle - (word)handles;
    return offset < sizeof handles ? (int)(offset / sizeof *handles) : -1;
}

static int real_handle(int index, word *handle) {
    function find = library_function(&nvml, "nvmlDeviceGetHandleByUUID");
    return find ? find(real_uuid_text(index), handle) : nvml.missing;
}

int make_handle_real(word *handle) { return index_of_handle(*handle) < 0 ? SUCCESS : real_handle(index_of_handle(*handle), handle); }

int unknown_nvml_call(void) { return NVML_NOT_SUPPORTED; }

static int get_count(struct call *call, unsigned *count) {
    TRY(REAL(call, count));
    *count = index_count();
    return SUCCESS;
}

static int get_by_index(struct call *call, unsigned index, word *handle) {
    (void)call;
    if (index >= (unsigned)index_count()) return NVML_INVALID_ARGUMENT;
    TRY(real_handle(index, handle));
    *handle = (word)&handles[index];
    return SUCCESS;
}

/* Real GPUs that are not the job's keep their handles. */
static int get_by_uuid(struct call *call, const char *uuid, word *handle) {
    int index = uuid ? index_of_uuid(uuid, UUID_TEXT) : -1;
    return index < 0 ? REAL(call, uuid, handle) : get_by_index(call, index, handle);
}

static int get_by_uuid_structure(struct call *call, const struct nvml_uuid *uuid, word *handle) {
    for (int index = 0; uuid && index < index_count(); index++) {
        char text[UUID_TEXT];
        struct uuid bytes;
        uuid_text(index, text);
        for (size_t i = 0, at = strlen("GPU-"); i < sizeof bytes; i++, at += 2 + (text[at + 2] == '-')) sscanf(text + at, "%2hhx", &bytes.bytes[i]);
        bool same = uuid->type == NVML_UUID_BINARY ? !memcmp(uuid->value, &bytes, sizeof bytes) : !strncmp(uuid->value, text, sizeof text);
        if (same) return get_by_index(call, index, handle);
    }
    return REAL(call, uuid, handle);
}

static void make_pci_unique(int index, unsigned *domain, unsigned *bus) {
    *domain = unique_pci_domain(index, *domain);
    *bus = unique_pci_bus(index, *bus);
}

static int get_by_pci_bus_id(struct call *call, const char *text, word *handle) {
    struct pci_address wanted;
    for (int index = 0; parse_pci_address(text, &wanted) && index < index_count(); index++) {
        struct nvml_pci its;
        word real;
        TRY(real_handle(index, &real));
        TRY(SIBLING(call, "nvmlDeviceGetPciInfo_v3", real, &its));
        make_pci_unique(index, &its.domain, &its.bus);
        if (its.domain == wanted.domain && its.bus == wanted.bus && its.device == wanted.device) return get_by_index(call, index, handle);
    }
    return REAL(call, text, handle);
}

/* Makes the real call, and returns from the handler unless that has succeeded for a virtual GPU, whose index it names `index`. */
#define ASK_REAL_GPU(call, handle, ...)       \
    int index = index_of_handle(handle);      \
    TRY(make_handle_real(&handle));           \
    TRY(REAL(call, handle, __VA_ARGS__));     \
    if (index < 0) return SUCCESS

static int get_index(struct call *call, word handle, unsigned *found) {
    ASK_REAL_GPU(call, handle, found);
    *found = index;
    return SUCCESS;
}

static int get_uuid(struct call *call, word handle, char *text, unsigned size) {
    ASK_REAL_GPU(call, handle, text, size);
    uuid_text(index, text);
    return SUCCESS;
}

static int get_pci(struct call *call, word handle, struct nvml_pci *pci) {
    ASK_REAL_GPU(call, handle, pci);
    make_pci_unique(index, &pci->domain, &pci->bus);
    snprintf(pci->short_text, sizeof pci->short_text, "%04X:%02X:%02X.0", pci->domain & 0xffff, pci->bus, pci->device & 0xff);
    /* The earlier versions end before it. */
    if (strstr(call->name, "_v3")) snprintf(pci->text, sizeof pci->text, "%08X:%02X:%02X.0", pci->domain, pci->bus, pci->device);
    return SUCCESS;
}

static int get_extended_pci(struct call *call, word handle, struct nvml_extended_pci *pci) {
    ASK_REAL_GPU(call, handle, pci);
    make_pci_unique(index, &pci->domain, &pci->bus);
    snprintf(pci->text, sizeof pci->text, "%08X:%02X:%02X.0", pci->domain, pci->bus, pci->device);
    return SUCCESS;
}

static int get_memory(struct call *call, word handle, struct nvml_memory *memory) {
    ASK_REAL_GPU(call, handle, memory);
    *memory = (struct nvml_memory){share_of(index, memory->total), share_of(index, memory->free), share_of(index, memory->used)};
    return SUCCESS;
}

static int get_memory_v2(struct call *call, word handle, struct nvml_memory_v2 *m) {
    ASK_REAL_GPU(call, handle, m);
    *m = (struct nvml_memory_v2){m->version, share_of(index, m->total), share_of(index, m->reserved), share_of(index, m->free), share_of(index, m->used)};
    return SUCCESS;
}

static bool are_neighbours(word handle, word other) {
    return index_of_handle(handle) >= 0 && index_of_handle(other) >= 0 && handle != other &&
           share_a_gpu(index_of_handle(handle), index_of_handle(other));
}

/* Without NVLink, libraries keep to NCCL. Their own kernels for it would spin, on a GPU that runs one process at a time. */
static int get_peer_status(struct call *call, word handle, word other, int capability, int *status) {
    if (!status || !are_neighbours(handle, other)) return make_handle_real(&handle) ?: make_handle_real(&other) ?: REAL(call, handle, other, capability, status);
    *status = capability == NVML_PEER_NVLINK ? NVML_PEER_NOT_SUPPORTED : NVML_PEER_OK;
    return SUCCESS;
}

static int get_common_ancestor(struct call *call, word handle, word other, int *level) {
    if (!level || !are_neighbours(handle, other)) return make_handle_real(&handle) ?: make_handle_real(&other) ?: REAL(call, handle, other, level);
    *level = NVML_SAME_BOARD;
    return SUCCESS;
}

NVML_CALL(nvmlDeviceGetCount, HANDLER(get_count))
NVML_CALL(nvmlDeviceGetCount_v2, HANDLER(get_count))
NVML_CALL(nvmlDeviceGetHandleByIndex, HANDLER(get_by_index))
NVML_CALL(nvmlDeviceGetHandleByIndex_v2, HANDLER(get_by_index))
NVML_CALL(nvmlDeviceGetHandleByUUID, HANDLER(get_by_uuid))
NVML_CALL(nvmlDeviceGetHandleByUUIDV, HANDLER(get_by_uuid_structure))
NVML_CALL(nvmlDeviceGetHandleByPciBusId, HANDLER(get_by_pci_bus_id))
NVML_CALL(nvmlDeviceGetHandleByPciBusId_v2, HANDLER(get_by_pci_bus_id))
NVML_CALL(nvmlDeviceGetIndex, HANDLER(get_index))
NVML_CALL(nvmlDeviceGetUUID, HANDLER(get_uuid))
NVML_CALL(nvmlDeviceGetPciInfo, HANDLER(get_pci))
NVML_CALL(nvmlDeviceGetPciInfo_v2, HANDLER(get_pci))
NVML_CALL(nvmlDeviceGetPciInfo_v3, HANDLER(get_pci))
NVML_CALL(nvmlDeviceGetPciInfoExt, HANDLER(get_extended_pci))
NVML_CALL(nvmlDeviceGetMemoryInfo, HANDLER(get_memory))
NVML_CALL(nvmlDeviceGetMemoryInfo_v2, HANDLER(get_memory_v2))
NVML_CALL(nvmlDeviceGetP2PStatus, HANDLER(get_peer_status))
NVML_CALL(nvmlDeviceGetTopologyCommonAncestor, HANDLER(get_common_ancestor))
NVML_CALL(nvmlDeviceOnSameBoard, RULES(HANDLE(0), HANDLE(1)))
