/* Notes: what the layer keeps of a host-only program's receives that are long enough for a placeholder.
 *
 * Nearly all of them get none, and an operation for each would be a good part of a short message's time. So a receive is only noted, until
 * anything else needs to know of it. Notes are made under the lock, but a wait or a test needs none:
 *
 *   free --(a start)--> filed under its request <--(a wait or a test)--> claimed --(the request is complete)--> free
 *
 * A claimed note cannot be found, because the MPI may already have given its request's handle to another thread. */
#ifndef NOTES_H
#define NOTES_H
#include "requests.h"
#pragma GCC visibility push(hidden)

typedef struct {
    _Atomic uintptr_t key; /* NOTE_FREE, NOTE_CLAIMED, or key_of its request */
    MPI_Request request;
    void *buf;
    MPI_Count count;
    MPI_Datatype type;
    MPI_Comm comm;
    Type *retained; /* unless the datatype is predefined */
    Operation *op;  /* of a persistent receive, which is dormant. The fields above are then unused */
} Note;

enum { NOTE_FREE = 0, NOTE_CLAIMED = 2, NOTE_BUCKETS = 256, NOTES_IN_A_BUCKET = 2 };
extern Note notes[NOTE_BUCKETS][NOTES_IN_A_BUCKET];

static inline uintptr_t key_of(MPI_Request request) { return (uintptr_t)request << 1 | 1; }

/* The release lets another thread overwrite a note that is now free. */
static inline void set_key(Note *note, uintptr_t key) { atomic_store_explicit(&note->key, key, memory_order_release); }

static inline Note *find_in_bucket(MPI_Request request, uintptr_t key) {
    Note *bucket = notes[hash((uintptr_t)request, NOTE_BUCKETS)];
    for (int i = 0; i < NOTES_IN_A_BUCKET; i++)
        if (likely(bucket[i].key == key)) return &bucket[i];
    return NULL;
}

static inline Note *find_note(MPI_Request request) { return find_in_bucket(request, key_of(request)); }

static inline void file_note(Note *note, MPI_Request request) {
    if (!layer.threaded || !layer.noted) adjust(&layer.noted, 1);
    set_key(note, key_of(request));
}

static inline Note *find_free_note(MPI_Request request) { return unlikely(layer.devices_in_use) ? NULL : find_in_bucket(request, NOTE_FREE); }

/* These two need the lock, and return false if the receive cannot have a note. */
static inline bool add_note(MPI_Request request, void *buf, MPI_Count count, MPI_Datatype type, MPI_Comm comm) {
    Note *note = find_free_note(request);
    if (!note) return false;
    note->request = request, note->buf = buf, note->count = count, note->type = type, note->comm = comm, note->op = NULL;
    note->retained = unlikely(!predefined_size(type)) ? retain_type(type) : NULL;
    file_note(note, request);
    return true;
}

static inline bool add_persistent_note(Operation *op) {
    Note *note = find_free_note(op->handle);
    if (note) note->op = op, note->retained = NULL, file_note(note, op->handle);
    return note != NULL;
}

static inline Note *claim_note(MPI_Request request) {
    Note *note = find_note(request);
    if (note) set_key(note, NOTE_CLAIMED);
    return note;
}

static inline void free_note(Note *note) {
    Type *retained = note->retained;
    set_key(note, NOTE_FREE);
    if (!layer.threaded) adjust(&layer.noted, -1);
    if (unlikely(retained)) release_type(retained);
}

/* In receives.c. Puts an operation in the place of a note. It needs the lock. */
Operation *promote_note(Note *note);

#pragma GCC visibility pop
#endif
