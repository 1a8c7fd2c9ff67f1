/* The structures and numbers of NVML that this layer reads. tests/programs/gpus/layouts.c holds them against NVML's header. */
#ifndef COMMSVC_GPUS_NVML_LAYOUTS_H
#define COMMSVC_GPUS_NVML_LAYOUTS_H

#include <stdint.h>

enum { NVML_INVALID_ARGUMENT = 2, NVML_NOT_SUPPORTED = 3, NVML_FUNCTION_NOT_FOUND = 13 };
enum { NVML_PEER_NVLINK = 2, NVML_PEER_OK = 0, NVML_PEER_NOT_SUPPORTED = 5, NVML_SAME_BOARD = 0, NVML_UUID_BINARY = 2 };

/* nvmlPciInfo_t */
struct nvml_pci {
    char short_text[16];
    unsigned domain, bus, device, ids[2];
    char text[32];
};

/* nvmlPciInfoExt_t */
struct nvml_extended_pci {
    unsigned version, domain, bus, device, ids[4];
    char text[32];
};

/* nvmlMemory_t */
struct nvml_memory {
    uint64_t total, free, used;
};

/* nvmlMemory_v2_t */
struct nvml_memory_v2 {
    unsigned version;
    uint64_t total, reserved, free, used;
};

/* nvmlUUID_t */
struct nvml_uuid {
    unsigned version, type;
    char value[41];
};

#endif
