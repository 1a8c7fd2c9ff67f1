/* The job's virtual GPUs, and what tells them apart.
 *
 * `commsvc run` sets COMMSVC_GPUS to their number, a colon, and the UUIDs of the real GPUs with commas between.
 * The virtual ones are dealt out over these in turn. The first on each real GPU keeps its UUID and PCI address. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "gpus.h"

static struct {
    int count, real_count;
    char real_uuids[MAX_GPUS][UUID_TEXT];
} job;

static void read_setting(void) {
    const char *text = getenv("COMMSVC_GPUS") ?: "";
    int count, used = 0;
    if (sscanf(text, "%d%n", &count, &used) == 1 && count > 0 && count <= MAX_GPUS) {
        for (text += used; job.real_count < count && sscanf(text, "%*1[:,]%40[^,]%n", job.real_uuids[job.real_count], &used) == 1; text += used)
            job.real_count++;
    }
    if (job.real_count > 0)
        job.count = count;
    else
        fputs("commsvc: this process has no GPU, because it has kept LD_PRELOAD from `commsvc run`, but not COMMSVC_GPUS\n", stderr);
}

int index_count(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, read_setting);
    return job.count;
}

int real_gpu_count(void) { return index_count() ? job.real_count : 0; }

static int gpu_of(int index) { return index % job.real_count; }

/* Counts the virtual GPUs of one real GPU, from 0. */
static unsigned slot_of(int index) { return index / job.real_count; }

const char *real_uuid_text(int index) { return job.real_uuids[gpu_of(index)]; }

bool share_a_gpu(int index, int other) { return gpu_of(index) == gpu_of(other); }

uint64_t share_of(int index, uint64_t bytes) { return bytes / ((job.count - gpu_of(index) - 1) / job.real_count + 1); }

/* The first byte differs, since programs and people shorten a UUID to its start. */
void make_uuid_unique(int index, struct uuid *uuid) { uuid->bytes[0] ^= slot_of(index); }

unsigned unique_pci_domain(int index, unsigned domain) { return domain ^ slot_of(index) << 8; }

unsigned unique_pci_bus(int index, unsigned bus) { return (bus + slot_of(index)) & 0xff; }

void uuid_text(int index, char text[UUID_TEXT]) {
    enum { PREFIX = sizeof "GPU-" - 1 };
    struct uuid start = {0};
    char digits[3];
    strcpy(text, real_uuid_text(index));
    sscanf(text + PREFIX, "%2hhx", start.bytes);
    make_uuid_unique(index, &start);
    snprintf(digits, sizeof digits, "%02x", start.bytes[0]);
    memcpy(text + PREFIX, digits, 2);
}

int index_of_uuid(const char *text, size_t length) {
    int found = -1;
    for (int index = 0; index < index_count(); index++) {
        char uuid[UUID_TEXT];
        uuid_text(index, uuid);
        if (strncasecmp(uuid, text, length) != 0) continue;
        if (found >= 0) return -1;
        found = index;
    }
    return found;
}

/* The text is [DOMAIN:]BUS:DEVICE[.FUNCTION]. */
bool parse_pci_address(const char *text, struct pci_address *a) {
    int fields = text ? sscanf(text, "%x:%x:%x", &a->domain, &a->bus, &a->device) : 0;
    if (fields == 2) *a = (struct pci_address){0, a->domain, a->bus};
    return fields >= 2;
}
