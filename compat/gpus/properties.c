/* The calls that count devices and describe them. Most handlers serve both the driver and the runtime. */
#include <stdio.h>

#include "gpus.h"

static int get_count(struct call *call, int *count) {
    TRY(REAL(call, count));
    *count = device_count();
    return SUCCESS;
}

static int get_device(struct call *call, int *device, int ordinal) {
    TRY(REAL(call, device, real_of(ordinal)));
    *device = ordinal;
    return SUCCESS;
}

static int get_uuid(struct call *call, struct uuid *uuid, int device) {
    TRY(REAL(call, uuid, real_of(device)));
    make_uuid_unique(index_of(device), uuid);
    return SUCCESS;
}

static int get_real_uuid(struct call *call, struct uuid *uuid, int device) { return REAL(call, uuid, real_of(device)); }

static int get_attribute(struct call *call, int *value, int attribute, int device) {
    TRY(REAL(call, value, attribute, real_of(device)));
    if (attribute == ATTRIBUTE_PCI_BUS) *value = unique_pci_bus(index_of(device), *value);
    if (attribute == ATTRIBUTE_PCI_DOMAIN) *value = unique_pci_domain(index_of(device), *value);
    /* A real GPU can join a multicast object only once. */
    if (attribute == ATTRIBUTE_MULTICAST && index_count() > real_gpu_count()) *value = 0;
    return SUCCESS;
}

static int get_total_memory(struct call *call, size_t *bytes, int device) {
    TRY(REAL(call, bytes, real_of(device)));
    *bytes = share_of(index_of(device), *bytes);
    return SUCCESS;
}

static int get_properties(struct call *call, struct device_properties *properties, int device) {
    TRY(REAL(call, properties, real_of(device)));
    int index = index_of(device);
    struct pci_properties *pci = (void *)((char *)properties + (call->library == &runtime12 ? PCI_PROPERTIES_IN_12 : PCI_PROPERTIES_IN_13));
    make_uuid_unique(index, &properties->uuid);
    properties->total_memory = share_of(index, properties->total_memory);
    pci->bus = unique_pci_bus(index, pci->bus);
    pci->domain = unique_pci_domain(index, pci->domain);
    return SUCCESS;
}

static int pci_address_of(int device, struct pci_address *address) {
    char text[32];
    TRY(DRIVER(cuDeviceGetPCIBusId, text, (int)sizeof text, real_of(device)));
    if (!parse_pci_address(text, address)) return INVALID_VALUE;
    address->domain = unique_pci_domain(index_of(device), address->domain);
    address->bus = unique_pci_bus(index_of(device), address->bus);
    return SUCCESS;
}

static int get_pci_bus_id(struct call *call, char *text, int size, int device) {
    struct pci_address address;
    TRY(REAL(call, text, size, real_of(device)));
    TRY(pci_address_of(device, &address));
    snprintf(text, size, "%04X:%02X:%02X.0", address.domain, address.bus, address.device);
    return SUCCESS;
}

static int get_by_pci_bus_id(struct call *call, int *found, const char *text) {
    struct pci_address wanted, its;
    if (!found || !parse_pci_address(text, &wanted)) return REAL(call, found, text);
    for (int device = 0; device < device_count(); device++) {
        TRY(pci_address_of(device, &its));
        if (its.domain == wanted.domain && its.bus == wanted.bus && its.device == wanted.device) return *found = device, SUCCESS;
    }
    return INVALID_DEVICE;
}

DRIVER_CALL(cuDeviceGetCount, HANDLER(get_count))
DRIVER_CALL(cuDeviceGet, HANDLER(get_device))
DRIVER_CALL(cuDeviceGetUuid, HANDLER(get_uuid))
DRIVER_CALL(cuDeviceGetUuid_v2, HANDLER(get_uuid), .callers = PROGRAM)
DRIVER_CALL(cuDeviceGetAttribute, HANDLER(get_attribute))
DRIVER_CALL(cuDeviceTotalMem_v2, HANDLER(get_total_memory))
DRIVER_CALL(cuDeviceGetPCIBusId, HANDLER(get_pci_bus_id))
DRIVER_CALL(cuDeviceGetByPCIBusId, HANDLER(get_by_pci_bus_id))

/* commsvc shares the program's ordinals, but names GPUs to the sidecar by their real UUIDs. So ranks on one real GPU take its fast paths. */
INTERCEPT(unlisted_cuDeviceGetUuid_v2, "cuDeviceGetUuid_v2", driver, HANDLER(get_real_uuid), .callers = COMMSVC)

RUNTIME_CALL(cudaGetDeviceCount, HANDLER(get_count))
RUNTIME_CALL(cudaDeviceGetAttribute, HANDLER(get_attribute))
RUNTIME_CALL(cudaGetDeviceProperties, HANDLER(get_properties))
RUNTIME_12_CALL(cudaGetDeviceProperties_v2, HANDLER(get_properties))
RUNTIME_CALL(cudaDeviceGetPCIBusId, HANDLER(get_pci_bus_id))
RUNTIME_CALL(cudaDeviceGetByPCIBusId, HANDLER(get_by_pci_bus_id))
