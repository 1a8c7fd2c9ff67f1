/* A stand-in for libnvidia-ml.so.1 that knows the links between the fake driver's devices. Devices
 * 0 and 1, 2 and 3, and so on have an NVLink; any other two are in different NUMA nodes.
 *
 *   FAKE_NVML_NO_INIT=1   nvmlInit fails, and any later call kills the process
 *   FAKE_NVML_NO_PEERS=1  peers cannot write to each other, whatever the driver says
 *   FAKE_NVML_PROCESS=PID  that process has 300 MiB on device 0
 */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SUCCESS = 0, NOT_FOUND = 6, DRIVER_NOT_LOADED = 9 };

/* A device's number, plus one. */
typedef uintptr_t device;

static int initialized;

int nvmlInit_v2(void) {
    initialized = !getenv("FAKE_NVML_NO_INIT");
    return initialized ? SUCCESS : DRIVER_NOT_LOADED;
}

int nvmlDeviceGetHandleByUUID(const char *uuid, device *found) {
    static const char prefix[] = "GPU-fafafafa-fafa-fafa-fafa-fafafafafa";
    if (!initialized) abort();
    if (strncmp(uuid, prefix, strlen(prefix)) != 0) return NOT_FOUND;
    *found = strtoul(uuid + strlen(prefix), NULL, 16) + 1;
    return SUCCESS;
}

static int paired(device a, device b) { return (a - 1) / 2 == (b - 1) / 2; }

int nvmlDeviceGetP2PStatus(device a, device b, int capability, int *status) {
    enum { WRITE = 1, NVLINK = 2, OK = 0, NOT_SUPPORTED = 5 };
    int lacking = capability == NVLINK ? !paired(a, b) : capability == WRITE && getenv("FAKE_NVML_NO_PEERS");
    *status = lacking ? NOT_SUPPORTED : OK;
    return SUCCESS;
}

int nvmlDeviceGetTopologyCommonAncestor(device a, device b, int *level) {
    enum { SINGLE = 10, SYSTEM = 50 };
    *level = paired(a, b) ? SINGLE : SYSTEM;
    return SUCCESS;
}

/* For `commsvc top` there are two devices, and the second tells no load, as under MIG. */
int nvmlDeviceGetCount_v2(unsigned *count) {
    if (!initialized) abort();
    *count = 2;
    return SUCCESS;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, device *found) {
    *found = index + 1;
    return SUCCESS;
}

int nvmlDeviceGetIndex(device d, unsigned *index) {
    *index = (unsigned)d - 1;
    return SUCCESS;
}

int nvmlDeviceGetUUID(device d, char *uuid, unsigned size) {
    snprintf(uuid, size, "GPU-fafafafa-fafa-fafa-fafa-fafafafafa%02x", (unsigned)d - 1);
    return SUCCESS;
}

int nvmlDeviceGetName(device d, char *name, unsigned size) {
    snprintf(name, size, "fake GPU %u", (unsigned)d - 1);
    return SUCCESS;
}

int nvmlDeviceGetMemoryInfo(device d, uint64_t memory[3]) {
    enum { TOTAL, FREE, USED };
    memory[TOTAL] = 16ull << 30;
    memory[USED] = (uint64_t)d << 30;
    memory[FREE] = memory[TOTAL] - memory[USED];
    return SUCCESS;
}

int nvmlDeviceGetUtilizationRates(device d, unsigned percent[2]) {
    enum { NOT_SUPPORTED = 3 };
    percent[0] = percent[1] = 25;
    return d == 1 ? SUCCESS : NOT_SUPPORTED;
}

struct process {
    unsigned pid;
    uint64_t bytes;
    unsigned instances[2];
};

int nvmlDeviceGetComputeRunningProcesses_v3(device d, unsigned *count, struct process *processes) {
    const char *pid = getenv("FAKE_NVML_PROCESS");
    *count = d == 1 && pid;
    if (*count) processes[0] = (struct process){.pid = (unsigned)atoi(pid), .bytes = 300 << 20};
    return SUCCESS;
}
