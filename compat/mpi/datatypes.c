/* What the layer remembers of each datatype, until the program frees it. */
#include "memory.h"

static Table types;
static Type *last_retained;

struct Predefined predefined[PREDEFINED_SLOTS];

size_t query_size(MPI_Datatype handle) {
    MPI_Count size = 0;
    return handle == MPI_DATATYPE_NULL || PMPI_Type_size_x(handle, &size) ? 0 : size;
}

void list_predefined_types(void) {
    const MPI_Datatype common[] = {
        MPI_DOUBLE, MPI_FLOAT, MPI_BYTE, MPI_INT, MPI_CHAR, MPI_PACKED, MPI_LONG, MPI_LONG_LONG, MPI_SHORT, MPI_SIGNED_CHAR, MPI_UNSIGNED,
        MPI_UNSIGNED_CHAR, MPI_UNSIGNED_SHORT, MPI_UNSIGNED_LONG, MPI_UNSIGNED_LONG_LONG, MPI_INT8_T, MPI_INT16_T, MPI_INT32_T, MPI_INT64_T,
        MPI_UINT8_T, MPI_UINT16_T, MPI_UINT32_T, MPI_UINT64_T, MPI_C_BOOL, MPI_C_FLOAT_COMPLEX, MPI_C_DOUBLE_COMPLEX,
        MPI_DOUBLE_PRECISION, MPI_REAL, MPI_INTEGER, MPI_COMPLEX, MPI_DOUBLE_COMPLEX, MPI_LOGICAL, MPI_CHARACTER};
    for (size_t i = 0; i < LENGTH(common); i++) *slot_of_type(common[i]) = (struct Predefined){common[i], query_size(common[i])};
}

Type *retain_type(MPI_Datatype handle) {
    const MPI_Count size = bytes_in(1, handle);
    lock_handles();
    Type *type = last_retained && last_retained->handle == handle ? last_retained : table_find(&types, (uintptr_t)handle);
    if (!type) {
        type = allocate(sizeof *type);
        type->handle = handle, type->size = size;
        table_add(&types, &type->entry, (uintptr_t)handle);
    }
    (last_retained = type)->references++;
    unlock_handles();
    return type;
}

const Layout *layout_of(Type *type) {
    if (type->flattened) return &type->layout;
    lock();
    if (!type->flattened) type->layout = flatten(type->handle), type->flattened = true;
    unlock();
    return &type->layout;
}

/* Runs that are not single pieces become vectors. */
static commsvc_datatype_t make_datatype(const Layout *layout) {
    size_t *lengths = allocate(layout->length * sizeof *lengths);
    ptrdiff_t *offsets = allocate(layout->length * sizeof *offsets);
    commsvc_datatype_t *parts = allocate(layout->length * sizeof *parts), whole = 0, made = 0;
    int code = COMMSVC_SUCCESS;
    for (size_t i = 0; i < layout->length && !code; i++) {
        const Run run = layout->runs[i];
        offsets[i] = run.offset, lengths[i] = run.count == 1 ? run.length : 1, parts[i] = COMMSVC_BYTE;
        if (run.count > 1) code = library.type_hvector(run.count, run.length, run.stride, COMMSVC_BYTE, &parts[i]);
    }
    if (!code && !library.type_struct(layout->length, lengths, offsets, parts, &whole)) {
        if (library.type_resized(whole, 0, layout->extent, &made)) made = 0;
        library.type_free(&whole);
    }
    for (size_t i = 0; i < layout->length; i++)
        if (parts[i] && parts[i] != COMMSVC_BYTE) library.type_free(&parts[i]);
    free(lengths), free(offsets), free(parts);
    return made;
}

commsvc_datatype_t translate_layout(Type *type) {
    if (type->translated) return type->in_commsvc;
    const Layout *layout = layout_of(type);
    lock();
    if (!type->translated && layout->extent >= 0 && !load_library()) type->in_commsvc = make_datatype(layout);
    type->translated = true;
    unlock();
    return type->in_commsvc;
}

static void forget(Type *type) {
    table_remove(&types, &type->entry);
    last_retained = NULL;
    if (type->in_commsvc) library.type_free(&type->in_commsvc);
    free(type->layout.runs);
    free(type);
}

void release_type(Type *type) {
    lock_handles();
    MPI_Datatype handle = type->handle;
    int frees = --type->references ? 0 : type->deferred_frees;
    if (frees) forget(type);
    unlock_handles();
    while (frees--) NEXT(Type_free)(&(MPI_Datatype){handle});
}

/* MPICH counts references to one handle, so a datatype may be freed more than once. */
ENTRY(Type_free, MPI_Datatype *handle) {
    if (!handle) return NEXT(Type_free)(handle);
    lock_handles();
    Type *type = table_find(&types, (uintptr_t)*handle);
    bool deferred = type && type->references;
    if (deferred) type->deferred_frees++, *handle = MPI_DATATYPE_NULL;
    else if (type) forget(type);
    unlock_handles();
    return deferred ? MPI_SUCCESS : NEXT(Type_free)(handle);
}
