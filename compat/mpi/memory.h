/* Buffers in any memory and of any datatype, and their copies on the host. The MPI is only ever given host memory. */
#ifndef MEMORY_H
#define MEMORY_H
#include "layer.h"

#include "driver_abi.h"
#pragma GCC visibility push(hidden)

/* Device data of up to this many bytes goes through pinned host memory, which is quicker than a turn of the sidecar. */
enum { SHORT_BYTES = COMMSVC_EAGER_BYTES };

/* ---- driver.c ---- */

/* Loads the CUDA driver, without initialising it, and returns whether there is one. */
bool load_driver(void);

extern int (*driver_current_context)(void **context);

/* Where the driver puts an answer that nobody reads. On the stack it would bring a compiler's stack protector into every entry point. */
extern THREAD_LOCAL void *ignored_context;

/* Says whether the process can have device memory at all. This is all that a host-only program pays to find out. */
static inline bool cuda_is_initialized(void) { return likely(driver_current_context) && unlikely(driver_current_context(&ignored_context) == 0); }

/* Managed memory counts as device memory. */
bool is_device_address(const void *address);

typedef struct {
    const char *start;
    size_t bytes; /* 0 for memory that CUDA does not know */
} Allocation;

Allocation allocation_of(const void *address);

/* A series of copies. They run on a stream of the layer's in the context of some device memory, behind the legacy
 * default stream as under Open MPI, so that they see the result of a cudaMemcpy or cudaMemset that has returned. */
typedef struct {
    struct CopyStream *stream; /* NULL if all the memory is on the host */
    bool enqueued;             /* the stream may have work, which the end waits for */
    bool left;                 /* see leave_copies */
    int capture_mode;
    int error;  /* CUDA's */
    int result; /* of any other failure */
} Copies;

/* `device` is an address in the device memory, or NULL. Errors show only at the end, which waits for the copies. */
Copies begin_copies(const void *device);
void copy_rows(Copies *copies, char *to, MPI_Aint to_pitch, const char *from, MPI_Aint from_pitch, size_t width, size_t rows);
int end_copies(Copies *copies);

/* Gives the thread its context back without that wait, so that the copies can overlap with others. end_copies must still follow. */
void leave_copies(Copies *copies);

/* Makes the context of a series that has been left current again. */
void resume_copies(Copies *copies);

/* These are for a series on a device. The third says whether its work takes turns with that of another process on `gpu`. */
commsvc_stream_t stream_of(Copies *copies);
Uuid gpu_of(const Copies *copies);
bool takes_turns_with(const Copies *copies, Uuid gpu);

/* What short_reads.c keeps for the stream of a series on a device. Only the thread that has set `taken` uses the rest. */
typedef struct {
    atomic_bool taken;
    unsigned char *at;
    int turn;
} ReadSlots;

ReadSlots *read_slots_of(const Copies *copies);

/* Within a series on a device, pins host memory for good, and returns whether it has. */
bool pin(void *at, size_t bytes);

/* These add to a series on a device the write of a pinned word, or a wait until the word has at least the value, counted modulo 2^32.
 * They return false if they cannot, as when the context that pinned the word has gone. */
bool enqueue_write(Copies *copies, _Atomic uint32_t *word, uint32_t value);
bool enqueue_wait(Copies *copies, _Atomic uint32_t *word, uint32_t value);

/* Gives commsvc's use of some device memory the same order as a copy has. With NULL it does nothing. */
int await_default_stream(const void *device);

/* Device memory that several processes use, as one context has it. The zero value is none. */
typedef struct {
    char *at;
    Handle context;
    uint64_t context_id;
    int ordinal;
} SharedMemory;

/* Within a series on a device, these allocate or map memory for good, and return CUDA's error. */
int share_new_memory(const Copies *copies, SharedMemory *memory, size_t bytes, IpcHandle *handle);
int map_shared_memory(const Copies *copies, SharedMemory *memory, IpcHandle handle);

/* Says whether a series runs in the memory's context. */
bool reaches(const Copies *copies, const SharedMemory *memory);

/* Begins a series in the memory's context or, if that has been destroyed, in the primary context of its device. */
Copies begin_copies_near(const SharedMemory *memory);

bool is_capturing(commsvc_stream_t stream);

/* ---- staging.c ---- */

/* Host memory from a pool. */
typedef struct Staging {
    char *at;
    int size_class;
    bool reused, pinned;
    struct Staging *next;
} Staging;

int take_staging(size_t bytes, Staging **staging);

/* Begins copies between a staging buffer and other memory, and pins the buffer if that will pay. */
Copies begin_staged_copies(Staging *staging, const void *device);

/* The buffer may be NULL. */
void return_staging(Staging *staging);

/* ---- datatypes.c and layouts.c ---- */

/* `count` pieces of `length` bytes that start `stride` bytes apart, and do not overlap. */
typedef struct {
    MPI_Aint offset, stride;
    size_t length, count;
} Run;

/* Where the bytes of one element of a datatype are, in the order in which they are sent. */
typedef struct {
    Run *runs;
    size_t length, room;
    MPI_Count extent, true_lb, true_extent;
    MPI_Datatype element; /* the one predefined type that the datatype is made of, or MPI_DATATYPE_NULL */
    bool plain;           /* the datatype is an array of those, in order */
} Layout;

Layout flatten(MPI_Datatype handle);

/* A datatype that the layer has met. Its handle stays valid while it has references, even if the program frees it. */
typedef struct {
    Entry entry;
    MPI_Datatype handle;
    MPI_Count size;
    int references, deferred_frees;
    atomic_bool flattened, translated;
    Layout layout;
    commsvc_datatype_t in_commsvc;
} Type;

Type *retain_type(MPI_Datatype handle);
void release_type(Type *type);
const Layout *layout_of(Type *type);

/* Returns commsvc's datatype with the same bytes and extent, or 0 if it cannot have one. */
commsvc_datatype_t translate_layout(Type *type);

/* The sizes of the common predefined datatypes, in a hash table that never changes once the layer is on. */
enum { PREDEFINED_SLOTS = 256 };
extern struct Predefined {
    MPI_Datatype handle;
    size_t size; /* 0 in an empty slot */
} predefined[PREDEFINED_SLOTS];

void list_predefined_types(void);

static inline struct Predefined *slot_of_type(MPI_Datatype handle) {
    size_t i = hash((uintptr_t)handle, PREDEFINED_SLOTS);
    while (unlikely(predefined[i].handle != handle) && predefined[i].size) i = (i + 1) % PREDEFINED_SLOTS;
    return &predefined[i];
}

/* Returns 0 for any other datatype. */
static inline size_t predefined_size(MPI_Datatype handle) { return slot_of_type(handle)->size; }

size_t query_size(MPI_Datatype handle) __attribute__((cold));

/* The bytes in `count` elements. Arguments that the MPI will refuse have none. */
static inline size_t bytes_in(MPI_Count count, MPI_Datatype handle) { return unlikely(count <= 0) ? 0 : count * (predefined_size(handle) ?: query_size(handle)); }

/* ---- blocks.c ---- */

/* `count` elements of a type, in any memory. The zero value is an empty block. */
typedef struct {
    char *at;
    MPI_Count count;
    Type *type;
    const void *device; /* an address of its data that is in device memory, or NULL */
} Block;

/* Returns an address of the buffer's data that is in device memory, or NULL. */
const void *find_device_data(const void *buf, MPI_Count count, MPI_Datatype type);

static inline const void *on_device(const void *buf, MPI_Count count, MPI_Datatype type) {
    return cuda_is_initialized() ? find_device_data(buf, count, type) : NULL;
}

/* A block holds a reference to its type until it is closed. */
Block open_block(const void *buf, MPI_Count count, MPI_Datatype type, const void *device);
void close_block(Block *block);

static inline size_t bytes_of(const Block *block) { return block->type ? (size_t)block->count * block->type->size : 0; }

/* Says whether the block's data is one range of bytes, in order, and gives the address of its first byte. */
bool is_dense(const Block *block, char **first);

/* Says whether a derived datatype takes device data from more than one allocation. Neither a buffer of commsvc's nor one
 * copy of the driver's may do so. */
bool spans_allocations(const Block *block);

/* Returns commsvc's datatype for the block's elements, or 0. From MPI_BOTTOM they may be in several kinds of memory. */
static inline commsvc_datatype_t translate_block(const Block *block) {
    return block->at == MPI_BOTTOM || spans_allocations(block) ? 0 : translate_layout(block->type);
}

typedef enum { FROM_BLOCK, TO_BLOCK } Direction;

/* Copies the first `bytes` of a block's data to or from memory that has no gaps. The block's own gaps are never
 * written, since kernels may be using them. */
void copy_packed(Copies *copies, const Block *block, char *packed, size_t bytes, Direction direction);

/* The same for all its data and host memory of the same layout, in which `twin` stands for block->at. */
void copy_alike(Copies *copies, const Block *block, char *twin, Direction direction);

/* copy_packed as a series of its own. */
int copy_staged(const Block *block, Staging *staging, size_t bytes, Direction direction);

/* ---- short_reads.c ---- */

/* The second copies a block for which the first holds to the host, sooner than a series would. */
bool is_short_read(const Block *block);
int read_short(const Block *block, char *to);

/* ---- shadows.c ---- */

/* A stand-in on the host for a buffer, with the same layout. It must stay where it was opened. */
typedef struct {
    void *at;         /* what the MPI gets in place of the buffer: the buffer itself, if that is host memory */
    Staging *staging; /* NULL for host memory */
    const char *buf;
    const void *device;
    Block *blocks, only;
    int length;
} Shadow;

/* These two need close_shadow even after an error. The second takes over an array of open blocks, from `allocate`. */
int open_shadow(Shadow *shadow, const void *buf, MPI_Count count, MPI_Datatype type);
int open_shadow_of_blocks(Shadow *shadow, const void *buf, Block *blocks, int length);

/* open_shadow, and then a copy of the buffer's data into the shadow. */
int open_filled_shadow(Shadow *shadow, const void *buf, MPI_Count count, MPI_Datatype type);

int copy_shadow(const Shadow *shadow, Direction direction);
void close_shadow(Shadow *shadow);

#pragma GCC visibility pop
#endif
