/* The calls that place memory on a device, and those that tell where it is.
 *
 * Most memory belongs to a context, which tells its device. That of cuMemMap, of pools and of graphs does not, so owners.c keeps it. */
#include <stdlib.h>
#include <string.h>

#include "gpus.h"

static int owner_on(int real, int owner) { return owner >= 0 && real_of(owner) == real ? owner : device_on(real); }

static int device_of_address(uintptr_t address, int real) {
    context ctx = NULL;
    if (real < 0) return real;
    DRIVER(cuPointerGetAttributes, 1u, (int[]){POINTER_CONTEXT}, (void *[]){&ctx}, address);
    return ctx ? device_of_context(ctx, real) : owner_on(real, range_owner(address));
}

static int get_pointer_attribute(struct call *call, int *value, int attribute, uintptr_t address) {
    TRY(REAL(call, value, attribute, address));
    if (attribute == POINTER_ORDINAL) *value = device_of_address(address, *value);
    return SUCCESS;
}

static int get_pointer_attributes(struct call *call, unsigned count, const int *attributes, int **values, uintptr_t address) {
    TRY(REAL(call, count, attributes, values, address));
    for (unsigned i = 0; i < count; i++)
        if (attributes[i] == POINTER_ORDINAL) *values[i] = device_of_address(address, *values[i]);
    return SUCCESS;
}

static int describe_pointer(struct call *call, struct pointer_attributes *attributes, uintptr_t address) {
    TRY(REAL(call, attributes, address));
    attributes->device = device_of_address(address, attributes->device);
    return SUCCESS;
}

DRIVER_CALL(cuPointerGetAttribute, HANDLER(get_pointer_attribute))
DRIVER_CALL(cuPointerGetAttributes, HANDLER(get_pointer_attributes))
RUNTIME_CALL(cudaPointerGetAttributes, HANDLER(describe_pointer))

/* ---- Managed memory ---- */

static void make_range_attribute_virtual(int *values, size_t bytes, int attribute, uintptr_t address, size_t length) {
    if (attribute == RANGE_PREFERRED_ID || attribute == RANGE_PREFETCHED_ID) {
        int type = 0, type_attribute = attribute == RANGE_PREFERRED_ID ? RANGE_PREFERRED_TYPE : RANGE_PREFETCHED_TYPE;
        DRIVER(cuMemRangeGetAttribute, &type, sizeof type, type_attribute, address, length);
        if (type != ON_DEVICE) return;
    } else if (attribute != RANGE_PREFERRED && attribute != RANGE_ACCESSED_BY && attribute != RANGE_PREFETCHED) {
        return;
    }
    for (size_t i = 0; i < bytes / sizeof *values; i++) values[i] = device_on(values[i]);
}

static int get_range_attribute(struct call *call, int *values, size_t bytes, int attribute, uintptr_t address, size_t length) {
    TRY(REAL(call, values, bytes, attribute, address, length));
    make_range_attribute_virtual(values, bytes, attribute, address, length);
    return SUCCESS;
}

static int get_range_attributes(struct call *call, int **values, size_t *bytes, int *attributes, size_t count, uintptr_t address, size_t length) {
    TRY(REAL(call, values, bytes, attributes, count, address, length));
    for (size_t i = 0; i < count; i++) make_range_attribute_virtual(values[i], bytes[i], attributes[i], address, length);
    return SUCCESS;
}

DRIVER_CALL(cuMemRangeGetAttribute, HANDLER(get_range_attribute))
DRIVER_CALL(cuMemRangeGetAttributes, HANDLER(get_range_attributes))
RUNTIME_CALL(cudaMemRangeGetAttribute, HANDLER(get_range_attribute))
RUNTIME_CALL(cudaMemRangeGetAttributes, HANDLER(get_range_attributes))

/* ---- Access ---- */

/* Devices on one real GPU have the same access. So the GPU gets the widest that any is given, and a device that shares
 * the owner's GPU cannot lose its own. The caller frees the list, which is NULL if there is no memory for it. */
static struct access *real_accesses(const struct access *accesses, size_t *count, int owner) {
    struct access *merged = calloc(*count + 1, sizeof *merged);
    size_t used = 0;
    for (size_t i = 0; merged && i < *count; i++) {
        struct access next = {real_location(accesses[i].location), accesses[i].flags};
        bool beside_owner = owner >= 0 && next.location.type == ON_DEVICE && next.location.id == real_of(owner) && accesses[i].location.id != owner;
        if (beside_owner && next.flags == 0) continue;
        size_t at = 0;
        while (at < used && memcmp(&merged[at].location, &next.location, sizeof next.location) != 0) at++;
        if (at == used) merged[used++] = next;
        merged[at].flags |= next.flags;
    }
    *count = used;
    return merged;
}

static int set_range_access(struct call *call, uintptr_t address, size_t bytes, const struct access *accesses, size_t count) {
    if (!accesses || count == 0) return REAL(call, address, bytes, accesses, count);
    struct access *real = real_accesses(accesses, &count, range_owner(address));
    int result = !real ? OUT_OF_MEMORY : count ? REAL(call, address, bytes, real, count) : SUCCESS;
    free(real);
    return result;
}

/* The devices of a real GPU share its pools. A program sets the access of a pool's peers, never of its own device. */
static int set_pool_access(struct call *call, void *pool, const struct access *accesses, size_t count) {
    if (!accesses || count == 0) return REAL(call, pool, accesses, count);
    for (size_t i = 0; i < count; i++) {
        struct access real = {real_location(accesses[i].location), accesses[i].flags};
        /* The driver refuses to narrow the access of the pool's own GPU, which here is a peer's too. */
        int result = DRIVER(cuMemPoolSetAccess, pool, &real, (size_t)1);
        if (result != SUCCESS && !(result == INVALID_DEVICE && real.location.type == ON_DEVICE && is_device(accesses[i].location.id) && real.flags == 0))
            return REAL(call, pool, &real, (size_t)1);
    }
    return SUCCESS;
}

DRIVER_CALL(cuMemSetAccess, HANDLER(set_range_access))
DRIVER_CALL(cuMemPoolSetAccess, HANDLER(set_pool_access))
RUNTIME_CALL(cudaMemPoolSetAccess, HANDLER(set_pool_access))

/* ---- Virtual memory ---- */

static int device_at(struct location location) { return location.type == ON_DEVICE ? location.id : -1; }

static int create(struct call *call, uint64_t *handle, size_t bytes, const struct allocation_properties *properties, uint64_t flags) {
    if (!properties) return REAL(call, handle, bytes, properties, flags);
    struct allocation_properties real = *properties;
    real.location = real_location(real.location);
    TRY(REAL(call, handle, bytes, &real, flags));
    set_handle_owner(*handle, device_at(properties->location));
    return SUCCESS;
}

static int import(struct call *call, uint64_t *handle, void *shared, int type) {
    TRY(REAL(call, handle, shared, type));
    set_handle_owner(*handle, -1);
    return SUCCESS;
}

static int map(struct call *call, uintptr_t address, size_t bytes, size_t offset, uint64_t handle, uint64_t flags) {
    TRY(REAL(call, address, bytes, offset, handle, flags));
    set_range_owner(address, bytes, handle_owner(handle));
    count_memory(handle_owner(handle), bytes);
    return SUCCESS;
}

static int get_handle_properties(struct call *call, struct allocation_properties *properties, uint64_t handle) {
    TRY(REAL(call, properties, handle));
    if (properties->location.type == ON_DEVICE) properties->location.id = owner_on(properties->location.id, handle_owner(handle));
    return SUCCESS;
}

static int map_arrays(struct call *call, const struct array_mapping *mappings, unsigned count, void *stream) {
    if (!mappings || count == 0) return REAL(call, mappings, count, stream);
    struct array_mapping *real = calloc(count, sizeof *real);
    if (!real) return OUT_OF_MEMORY;
    for (unsigned i = 0; i < count; i++) {
        /* The mask has one bit. */
        unsigned mask = mappings[i].device_mask;
        real[i] = mappings[i];
        if (mask && is_device(__builtin_ctz(mask))) real[i].device_mask = 1u << real_of(__builtin_ctz(mask));
    }
    int result = REAL(call, real, count, stream);
    free(real);
    return result;
}

DRIVER_CALL(cuMemCreate, HANDLER(create))
DRIVER_CALL(cuMemImportFromShareableHandle, HANDLER(import))
DRIVER_CALL(cuMemMap, HANDLER(map))
DRIVER_CALL(cuMemGetAllocationPropertiesFromHandle, HANDLER(get_handle_properties))
WITH_PTSZ(DRIVER_CALL, cuMemMapArrayAsync, HANDLER(map_arrays))

/* ---- Pools ---- */

static int note_pooled(int result, const uintptr_t *address, size_t bytes, void *stream) {
    context ctx;
    int device;
    if (result == SUCCESS && DRIVER(cuStreamGetCtx, stream, &ctx) == SUCCESS && look_up_device(ctx, &device) == SUCCESS)
        set_range_owner(*address, bytes, device);
    return result;
}

static int allocate_async(struct call *call, uintptr_t *address, size_t bytes, void *stream) {
    return note_pooled(REAL(call, address, bytes, stream), address, bytes, stream);
}

static int allocate_from_pool(struct call *call, uintptr_t *address, size_t bytes, void *pool, void *stream) {
    return note_pooled(REAL(call, address, bytes, pool, stream), address, bytes, stream);
}

WITH_PTSZ(DRIVER_CALL, cuMemAllocAsync, HANDLER(allocate_async))
WITH_PTSZ(DRIVER_CALL, cuMemAllocFromPoolAsync, HANDLER(allocate_from_pool))
WITH_PTSZ(RUNTIME_CALL, cudaMallocAsync, HANDLER(allocate_async))
WITH_PTSZ(RUNTIME_CALL, cudaMallocFromPoolAsync, HANDLER(allocate_from_pool))

/* ---- Graphs. The parameters of a node are input and output at once, so these change them in place and back. ---- */

static int add_with(struct call *call, struct allocation_node *node, word a, word b, word c, word d, word e, word f) {
    if (!node) return REAL(call, a, b, c, d, e, f);
    struct allocation_node given = *node;
    int owner = device_at(given.pool.location);
    struct access *real = given.accesses ? real_accesses(given.accesses, &node->access_count, owner) : NULL;
    node->accesses = real;
    node->pool.location = real_location(given.pool.location);
    int result = given.accesses && !real ? OUT_OF_MEMORY : REAL(call, a, b, c, d, e, f);
    free(real);
    given.address = node->address;
    *node = given;
    if (result == SUCCESS) set_range_owner(node->address, node->bytes, owner);
    return result;
}

static struct allocation_node *allocation_in(struct node *node) { return node && node->type == ALLOCATION_NODE ? &node->allocation : NULL; }

static int add_allocation_node(struct call *call, word made, word graph, word dependencies, word count, struct allocation_node *node) {
    return add_with(call, node, made, graph, dependencies, count, (word)node, 0);
}

static int add_node(struct call *call, word made, word graph, word dependencies, word count, struct node *node) {
    return add_with(call, allocation_in(node), made, graph, dependencies, count, (word)node, 0);
}

static int add_node_with_edges(struct call *call, word made, word graph, word dependencies, word edges, word count, struct node *node) {
    return add_with(call, allocation_in(node), made, graph, dependencies, edges, count, (word)node);
}

/* The list of accesses belongs to the driver, and keeps its real ordinals. */
static int make_node_virtual(struct allocation_node *node) {
    if (node && node->pool.location.type == ON_DEVICE) node->pool.location.id = owner_on(node->pool.location.id, range_owner(node->address));
    return SUCCESS;
}

static int get_allocation_node(struct call *call, void *handle, struct allocation_node *node) {
    return REAL(call, handle, node) ?: make_node_virtual(node);
}

static int get_node(struct call *call, void *handle, struct node *node) { return REAL(call, handle, node) ?: make_node_virtual(allocation_in(node)); }

DRIVER_CALL(cuGraphAddMemAllocNode, HANDLER(add_allocation_node))
DRIVER_CALL(cuGraphAddNode, HANDLER(add_node))
DRIVER_CALL(cuGraphAddNode_v2, HANDLER(add_node_with_edges))
DRIVER_CALL(cuGraphMemAllocNodeGetParams, HANDLER(get_allocation_node))
DRIVER_CALL(cuGraphNodeGetParams, HANDLER(get_node))
RUNTIME_CALL(cudaGraphAddMemAllocNode, HANDLER(add_allocation_node))
RUNTIME_12_CALL(cudaGraphAddNode, HANDLER(add_node))
RUNTIME_12_CALL(cudaGraphAddNode_v2, HANDLER(add_node_with_edges))
RUNTIME_13_CALL(cudaGraphAddNode, HANDLER(add_node_with_edges))
RUNTIME_CALL(cudaGraphMemAllocNodeGetParams, HANDLER(get_allocation_node))
RUNTIME_13_CALL(cudaGraphNodeGetParams, HANDLER(get_node))
