/* Runs the calls whose rows have only rules: it puts real GPUs in place of the virtual ones, in a copy of the arguments. */
#include <stdlib.h>
#include <string.h>

#include "gpus.h"

#define AT(type, field) offsetof(struct type, field)

const struct shape location_shape = {sizeof(struct location), 1, {0}};
const struct shape allocation_properties_shape = {sizeof(struct allocation_properties), 1, {AT(allocation_properties, location)}};
const struct shape pool_properties_shape = {sizeof(struct pool_properties), 1, {AT(pool_properties, location)}};
const struct shape copy_attributes_shape = {sizeof(struct copy_attributes), 2, {AT(copy_attributes, from), AT(copy_attributes, to)}};
const struct shape copy_operation_shape = {sizeof(struct copy_operation), 2, {AT(copy_operation, from.hint), AT(copy_operation, to.hint)}};

struct location real_location(struct location location) {
    if (location.type == ON_DEVICE) location.id = real_of(location.id);
    return location;
}

static void make_location_real(void *place) {
    struct location location;
    memcpy(&location, place, sizeof location);
    location = real_location(location);
    memcpy(place, &location, sizeof location);
}

static int make_structures_real(const struct shape *shape, word *argument, size_t count, void **copy) {
    if (!*argument || count == 0) return SUCCESS;
    char *structures = *copy = calloc(count, shape->size);
    if (!structures) return OUT_OF_MEMORY;
    memcpy(structures, (void *)*argument, count * shape->size);
    for (size_t i = 0; i < count; i++)
        for (unsigned field = 0; field < shape->count; field++) make_location_real(structures + i * shape->size + shape->offsets[field]);
    *argument = (word)structures;
    return SUCCESS;
}

/* The caller frees `copy`. */
static int apply(const struct rule *rule, word arguments[MAX_ARGUMENTS], void **copy) {
    word *argument = &arguments[rule->position];
    switch (rule->kind) {
    case DEVICE_IN: *argument = (word)real_of((int)*argument); return SUCCESS;
    case LOCATION_IN: make_location_real(argument); return SUCCESS;
    case STRUCTURES_IN: return make_structures_real(rule->shape, argument, rule->count < 0 ? 1 : arguments[rule->count], copy);
    case HANDLE_IN: return make_handle_real(argument);
    default: return SUCCESS;
    }
}

int translate(struct call *call, word a[MAX_ARGUMENTS]) {
    void *copies[2] = {NULL, NULL};
    int result = apply(&call->rules[0], a, &copies[0]) ?: apply(&call->rules[1], a, &copies[1]);
    if (result == SUCCESS) result = REAL(call, a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8]);
    if (result == SUCCESS && call->rules[0].kind == DEVICE_OUT) {
        int *device = (int *)a[call->rules[0].position];
        *device = device_on(*device);
    }
    free(copies[0]);
    free(copies[1]);
    return result;
}
