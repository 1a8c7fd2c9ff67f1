/* Remembers the virtual GPU of handles and of address ranges. Both are kept in trees of ranges that do not overlap. */
#include <pthread.h>
#include <search.h>
#include <stdlib.h>

#include "gpus.h"

struct range {
    uint64_t first, last;
    int device;
};

static pthread_rwlock_t lock = PTHREAD_RWLOCK_INITIALIZER;
static void *handles, *addresses;

/* Ranges that overlap are equal. */
static int compare(const void *left, const void *right) {
    const struct range *a = left, *b = right;
    return a->last < b->first ? -1 : a->first > b->last;
}

/* A device of -1 only forgets. So does a lack of memory, after which the thread's device is assumed. */
static void set_owner(void **tree, struct range range) {
    pthread_rwlock_wrlock(&lock);
    for (struct range **found; (found = tfind(&range, tree, compare));) {
        struct range *stale = *found;
        tdelete(stale, tree, compare);
        free(stale);
    }
    struct range *kept = range.device >= 0 ? malloc(sizeof *kept) : NULL;
    if (kept) {
        *kept = range;
        if (!tsearch(kept, tree, compare)) free(kept);
    }
    pthread_rwlock_unlock(&lock);
}

static int owner(void **tree, uint64_t key) {
    pthread_rwlock_rdlock(&lock);
    struct range **found = tfind(&(struct range){key, key, 0}, tree, compare);
    int device = found ? (*found)->device : -1;
    pthread_rwlock_unlock(&lock);
    return device;
}

void set_handle_owner(uint64_t handle, int device) { set_owner(&handles, (struct range){handle, handle, device}); }

void set_range_owner(uintptr_t start, size_t bytes, int device) {
    if (bytes > 0) set_owner(&addresses, (struct range){start, start + bytes - 1, device});
}

int handle_owner(uint64_t handle) { return owner(&handles, handle); }

int range_owner(uintptr_t address) { return owner(&addresses, address); }
