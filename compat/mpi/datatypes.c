/* What an MPI datatype is made of, and which reductions commsvc has. */
#include <limits.h>
#include <stdlib.h>

#include "layer.h"

/* How a datatype was made, and from how many others. */
typedef struct {
    int combiner;
    MPI_Count integers, addresses, large_counts, types;
} Envelope;

/* Where there are large counts, the older calls refuse a type that was made with them. */
static Envelope envelope_of(MPI_Datatype handle) {
    Envelope e = {.combiner = MPI_COMBINER_NAMED};
#if MPI_VERSION >= 4
    PMPI_Type_get_envelope_c(handle, &e.integers, &e.addresses, &e.large_counts, &e.types, &e.combiner);
#else
    int integers = 0, addresses = 0, types = 0;
    PMPI_Type_get_envelope(handle, &integers, &addresses, &types, &e.combiner);
    e.integers = integers, e.addresses = addresses, e.types = types;
#endif
    return e;
}

/* Returns the types that one was made from, followed by its other arguments. */
static MPI_Datatype *parts_of(MPI_Datatype handle, Envelope e) {
    MPI_Count *room = malloc((e.types + e.addresses + e.large_counts + e.integers) * sizeof(MPI_Count));
    if (!room) {
        /* A guess could differ from the other ranks' choice. */
        fputs("commsvc: there is no memory to read a datatype\n", stderr);
        PMPI_Abort(MPI_COMM_WORLD, 1);
        _Exit(1);
    }
    MPI_Count *addresses = room + e.types, *large_counts = addresses + e.addresses, *integers = large_counts + e.large_counts;
#if MPI_VERSION >= 4
    PMPI_Type_get_contents_c(handle, e.integers, e.addresses, e.large_counts, e.types, (int *)integers, (MPI_Aint *)addresses,
                             large_counts, (MPI_Datatype *)room);
#else
    PMPI_Type_get_contents(handle, e.integers, e.addresses, e.types, (int *)integers, (MPI_Aint *)addresses, (MPI_Datatype *)room);
#endif
    return (MPI_Datatype *)room;
}

/* Finds the type's element, and whether it is plain. Returns whether it is a derived type. */
static bool decompose(Type *type) {
    Envelope e = envelope_of(type->handle);
    type->element = type->handle;
    type->plain = e.types == 0;
    if (e.types == 0) return false;

    MPI_Datatype *parts = parts_of(type->handle, e);
    for (MPI_Count i = 0; i < e.types; i++) {
        Type part = {.handle = parts[i]};
        if (decompose(&part)) PMPI_Type_free(&parts[i]);
        type->element = i == 0 || part.element == type->element ? part.element : MPI_DATATYPE_NULL;
        type->plain = part.plain && (e.combiner == MPI_COMBINER_DUP || e.combiner == MPI_COMBINER_CONTIGUOUS);
    }
    free(parts);
    return true;
}

Type describe_type(MPI_Datatype handle) {
    Type type = {.handle = handle};
    MPI_Count lb;
    PMPI_Type_size_x(handle, &type.size);
    PMPI_Type_get_extent_x(handle, &lb, &type.extent);
    PMPI_Type_get_true_extent_x(handle, &type.true_lb, &type.true_extent);
    decompose(&type);
    return type;
}

typedef enum { SIGNED = 1, UNSIGNED = 2, REAL = 4, COMPLEX = 8, LOGICAL = 16, BYTE = 32, PAIR = 64 } Class;

#define LENGTH(array) (sizeof(array) / sizeof *(array))

static Class class_of(MPI_Datatype element) {
    const struct {
        MPI_Datatype type;
        Class class;
    } known[] = {
        {MPI_DOUBLE, REAL}, {MPI_FLOAT, REAL}, {MPI_INT, SIGNED}, {MPI_LONG, SIGNED}, {MPI_LONG_LONG, SIGNED},
        {MPI_SHORT, SIGNED}, {MPI_SIGNED_CHAR, SIGNED}, {MPI_CHAR, CHAR_MIN < 0 ? SIGNED : UNSIGNED},
        {MPI_INT8_T, SIGNED}, {MPI_INT16_T, SIGNED}, {MPI_INT32_T, SIGNED}, {MPI_INT64_T, SIGNED},
        {MPI_AINT, SIGNED}, {MPI_OFFSET, SIGNED}, {MPI_COUNT, SIGNED},
        {MPI_UNSIGNED_CHAR, UNSIGNED}, {MPI_UNSIGNED_SHORT, UNSIGNED}, {MPI_UNSIGNED, UNSIGNED},
        {MPI_UNSIGNED_LONG, UNSIGNED}, {MPI_UNSIGNED_LONG_LONG, UNSIGNED},
        {MPI_UINT8_T, UNSIGNED}, {MPI_UINT16_T, UNSIGNED}, {MPI_UINT32_T, UNSIGNED}, {MPI_UINT64_T, UNSIGNED},
        {MPI_C_FLOAT_COMPLEX, COMPLEX}, {MPI_C_DOUBLE_COMPLEX, COMPLEX},
        {MPI_CXX_FLOAT_COMPLEX, COMPLEX}, {MPI_CXX_DOUBLE_COMPLEX, COMPLEX},
        {MPI_C_BOOL, LOGICAL}, {MPI_CXX_BOOL, LOGICAL}, {MPI_BYTE, BYTE},
        {MPI_FLOAT_INT, PAIR}, {MPI_DOUBLE_INT, PAIR}, {MPI_2INT, PAIR}, {MPI_LONG_INT, PAIR},
        {MPI_INTEGER, SIGNED}, {MPI_REAL, REAL}, {MPI_DOUBLE_PRECISION, REAL},
        {MPI_COMPLEX, COMPLEX}, {MPI_DOUBLE_COMPLEX, COMPLEX},
    };
    /* An MPI without Fortran or C++ defines their types as null. */
    for (size_t i = 0; i < LENGTH(known) && element != MPI_DATATYPE_NULL; i++)
        if (known[i].type == element) return known[i].class;
    return 0;
}

/* Returns 0 if commsvc has no such type. */
static commsvc_datatype_t translate_type(MPI_Datatype element, Class class) {
    int size;
    PMPI_Type_size(element, &size);
    switch (class) {
    case SIGNED: return size == 1 ? COMMSVC_INT8 : size == 2 ? COMMSVC_INT16 : size == 4 ? COMMSVC_INT32 : size == 8 ? COMMSVC_INT64 : 0;
    case UNSIGNED: return size == 1 ? COMMSVC_UINT8 : size == 2 ? COMMSVC_UINT16 : size == 4 ? COMMSVC_UINT32 : COMMSVC_UINT64;
    case REAL: return size == 4 ? COMMSVC_FLOAT32 : size == 8 ? COMMSVC_FLOAT64 : 0;
    case COMPLEX: return size == 8 ? COMMSVC_COMPLEX64 : size == 16 ? COMMSVC_COMPLEX128 : 0;
    case LOGICAL: return size == 1 ? COMMSVC_BOOL : 0;
    case BYTE: return COMMSVC_BYTE;
    case PAIR:
        if (element == MPI_FLOAT_INT) return COMMSVC_FLOAT32_INT32;
        if (element == MPI_DOUBLE_INT) return COMMSVC_FLOAT64_INT32;
        return size == 8 ? COMMSVC_INT32_INT32 : COMMSVC_INT64_INT32;
    }
    return 0;
}

bool translate_reduction(MPI_Datatype element, MPI_Op mpi, commsvc_datatype_t *type, commsvc_op_t *op) {
    enum { INTEGER = SIGNED | UNSIGNED };
    const struct {
        MPI_Op mpi;
        commsvc_op_t op;
        int classes;
    } known[] = {
        {MPI_SUM, COMMSVC_SUM, INTEGER | REAL | COMPLEX}, {MPI_PROD, COMMSVC_PROD, INTEGER | REAL | COMPLEX},
        {MPI_MIN, COMMSVC_MIN, INTEGER | REAL},           {MPI_MAX, COMMSVC_MAX, INTEGER | REAL},
        {MPI_LAND, COMMSVC_LAND, INTEGER | LOGICAL},      {MPI_LOR, COMMSVC_LOR, INTEGER | LOGICAL},
        {MPI_LXOR, COMMSVC_LXOR, INTEGER | LOGICAL},      {MPI_BAND, COMMSVC_BAND, INTEGER | BYTE},
        {MPI_BOR, COMMSVC_BOR, INTEGER | BYTE},           {MPI_BXOR, COMMSVC_BXOR, INTEGER | BYTE},
        {MPI_MINLOC, COMMSVC_MINLOC, PAIR},               {MPI_MAXLOC, COMMSVC_MAXLOC, PAIR},
    };
    Class class = class_of(element);
    for (size_t i = 0; i < LENGTH(known); i++) {
        if (known[i].mpi != mpi || !(known[i].classes & class)) continue;
        *op = known[i].op;
        return (*type = translate_type(element, class)) != 0;
    }
    return false;
}
