/* The virtual GPUs that this process sees, by its CUDA_VISIBLE_DEVICES.
 *
 * The driver reads that variable too, when it starts. It gets the real GPUs under the chosen ones instead, and the environment
 * stays as it is, for the program and its children. */
#include <ctype.h>
#include <dlfcn.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "gpus.h"

#define VISIBLE_DEVICES "CUDA_VISIBLE_DEVICES"

/* The lock guards `visible` until it is `settled`, which it is once the driver is known to have started. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static atomic_bool settled;
static struct {
    bool chosen;
    int count, index[MAX_GPUS], real[MAX_GPUS];
    char real_uuids[MAX_GPUS * UUID_TEXT];
} visible;

static char *find_variable(const char *name) {
    size_t length = strlen(name);
    for (char **entry = environ; entry && *entry; entry++)
        if (strncmp(*entry, name, length) == 0 && (*entry)[length] == '=') return *entry + length + 1;
    return NULL;
}

/* Returns the index that an entry of the list names, by number or by UUID, or -1. */
static int parse_entry(const char *entry) {
    while (isspace((unsigned char)*entry)) entry++;
    if (isalpha((unsigned char)*entry)) return index_of_uuid(entry, strcspn(entry, ", \t\r\n"));
    char *end;
    long index = strtol(entry, &end, 10);
    return end != entry && index >= 0 && index < index_count() ? (int)index : -1;
}

/* As in the driver, the list ends at an entry that names no GPU, and one that names a GPU twice is empty. */
static int parse_list(const char *list, int indexes[MAX_GPUS]) {
    int count = 0;
    for (int index; list && (index = parse_entry(list)) >= 0; indexes[count++] = index) {
        for (int i = 0; i < count; i++)
            if (indexes[i] == index) return 0;
        list = strchr(list, ',') ? strchr(list, ',') + 1 : NULL;
    }
    return count;
}

/* Needs the lock. */
static void choose(void) {
    const char *list = find_variable(VISIBLE_DEVICES);
    visible.chosen = true;
    visible.count = list ? parse_list(list, visible.index) : index_count();
    visible.real_uuids[0] = 0;
    for (int device = 0, reals = 0; device < visible.count; device++) {
        if (!list) visible.index[device] = device;
        int first = 0;
        while (!share_a_gpu(visible.index[first], visible.index[device])) first++;
        visible.real[device] = first < device ? visible.real[first] : reals++;
        if (first == device) strcat(strcat(visible.real_uuids, device ? "," : ""), real_uuid_text(visible.index[device]));
    }
}

static bool is_in_driver(const void *address) {
    Dl_info object;
    return dladdr(address, &object) && strstr(object.dli_fname, "libcuda.so");
}

EXPORT char *getenv(const char *name) {
    if (strcmp(name, VISIBLE_DEVICES) != 0 || !is_in_driver(__builtin_return_address(0))) return find_variable(name);
    pthread_mutex_lock(&lock);
    if (!settled) choose();
    pthread_mutex_unlock(&lock);
    return visible.real_uuids;
}

static bool settle_after(struct library *library, const char *count_call) {
    if (settled) return true;
    int count;
    function ask = library_function(library, count_call);
    if (!ask || ask(&count) != SUCCESS) return false;
    pthread_mutex_lock(&lock);
    if (!visible.chosen) choose();
    settled = true;
    pthread_mutex_unlock(&lock);
    return true;
}

bool driver_is_ready(struct library *self) { return settle_after(self, "cuDeviceGetCount"); }

/* The runtime starts the driver by itself. */
bool runtime_is_ready(struct library *self) { return settle_after(self, "cudaGetDeviceCount"); }

int device_count(void) { return visible.count; }

bool is_device(int device) { return device >= 0 && device < visible.count; }

int index_of(int device) { return visible.index[device]; }

int real_of(int device) { return device < 0 ? device : is_device(device) ? visible.real[device] : SHRT_MAX; }

int first_device_on(int real) {
    for (int device = 0; device < visible.count; device++)
        if (visible.real[device] == real) return device;
    return real;
}

void note_hidden_runtime(const char *file) {
    static atomic_flag said = ATOMIC_FLAG_INIT;
    if (index_count() == real_gpu_count() || atomic_flag_test_and_set(&said)) return;
    fprintf(stderr,
            "commsvc warning: %s has a CUDA runtime that is linked statically or older than 12.0, so it sees %d real GPU%s and not the "
            "%d virtual ones. Link it with `nvcc -cudart shared`; or, if it chooses its GPU by LOCAL_RANK, use "
            "`commsvc run --nccl --local-rank-modulo -n N`\n",
            file, real_gpu_count(), real_gpu_count() == 1 ? "" : "s", index_count());
}
