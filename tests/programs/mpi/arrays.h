/* Arrays of ints in either kind of memory, with contents that can be checked. */
#ifndef ARRAYS_H
#define ARRAYS_H
#include "common.h"

#define OK(call) EXPECT((call) == MPI_SUCCESS)

enum { HOST, DEVICE };
enum { UNWRITTEN = -1, GUARD_INTS = 16 };
/* Lengths in ints: below a placeholder's, exactly that, staged, and direct. */
enum { TINY = 5, LIKE_A_PLACEHOLDER = 480 / sizeof(int), SHORT = 3000, LONG = 20000 };

typedef struct {
    int *at, length, memory;
} Array;

static inline int value_at(int seed, int i) { return seed * 1000003 + i; }

static inline void write_array(Array a, const int *values) {
    if (a.memory == HOST) memcpy(a.at, values, (a.length + GUARD_INTS) * sizeof(int));
    else CU(cuMemcpyAsync, a.at, values, (a.length + GUARD_INTS) * sizeof(int), 0), CU(cuStreamSynchronize, 0, 0, 0, 0);
}

/* The caller frees the copy, which includes the guard. */
static inline int *read_array(Array a) {
    int *values = malloc((a.length + GUARD_INTS) * sizeof(int));
    if (a.memory == HOST) memcpy(values, a.at, (a.length + GUARD_INTS) * sizeof(int));
    else CU(cuMemcpyAsync, values, a.at, (a.length + GUARD_INTS) * sizeof(int), 0), CU(cuStreamSynchronize, 0, 0, 0, 0);
    return values;
}

/* With the seed UNWRITTEN, that is every value. */
static inline void fill(Array a, int seed) {
    int *values = malloc((a.length + GUARD_INTS) * sizeof(int));
    for (int i = 0; i < a.length + GUARD_INTS; i++) values[i] = seed == UNWRITTEN || i >= a.length ? UNWRITTEN : value_at(seed, i);
    write_array(a, values);
    free(values);
}

/* Arrays come from one allocation of each kind, whose first use alone costs a mapping. They last until forget_arrays. */
enum { ARENA_INTS = 4 << 20 };
static _Thread_local int *arenas[2], arena_used[2];

static inline Array new_array(int memory, int length, int seed) {
    if (!arenas[memory] && memory == HOST) arenas[memory] = malloc(ARENA_INTS * sizeof(int));
    if (!arenas[memory]) CU(cuMemAlloc_v2, &arenas[memory], ARENA_INTS * sizeof(int), 0, 0);
    Array a = {arenas[memory] + arena_used[memory], length, memory};
    EXPECT((arena_used[memory] += length + GUARD_INTS) <= ARENA_INTS);
    fill(a, seed);
    return a;
}

static inline Array new_room(int memory, int length) { return new_array(memory, length, UNWRITTEN); }

static inline void forget_arrays(void) { arena_used[HOST] = arena_used[DEVICE] = 0; }

/* Says whether the array starts with `length` values of a seed, and has nothing else written. */
static inline bool holds(Array a, int seed, int length) {
    int *values = read_array(a), right = 0;
    while (right < a.length + GUARD_INTS && values[right] == (right < length ? value_at(seed, right) : UNWRITTEN)) right++;
    if (right < a.length + GUARD_INTS) printf("rank %d: int %d is %d\n", rank, right, values[right]);
    free(values);
    return right == a.length + GUARD_INTS;
}

static inline bool describes(const MPI_Status *status, int source, int tag, int ints) {
    int count, cancelled;
    MPI_Get_count(status, MPI_INT, &count);
    MPI_Test_cancelled(status, &cancelled);
    return status->MPI_SOURCE == source && status->MPI_TAG == tag && count == ints && !cancelled;
}

static inline int class_of(int code) {
    int class;
    MPI_Error_class(code, &class);
    return class;
}

static inline void start(int level) {
    int provided;
    MPI_Init_thread(NULL, NULL, level, &provided);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &size);
    EXPECT(provided == level && size >= 2 && size <= MAX_RANKS);
    use_gpu();
}

#endif
