/* Overlaps the two copies of a message through a bounce buffer on the GPU.
 *
 * A copy takes about 10 us from its call to its end, nearly all of them in the launch and the completion. So the sender posts the placeholder
 * before it launches its copy, and meanwhile the receiver enqueues its own behind a stream wait for a flag, which the sender's stream writes:
 *
 *   FILLING --(the sender's stream)--> FILLED, or else --(the sender's thread)--> FILL_FAILED
 *   FILLING --(the receiver's thread)--> NOT_AWAITED, and on as from FILLING
 *
 * No stream may go on waiting after the call that made it wait, since the sender's copy can be behind work that needs the receiver's next
 * kernel. So if the flag is late, the receiver ends the wait itself. Its copy then takes stale bytes, and it copies again after FILLED. */
#include "messages.h"

/* In seconds. It is several times what the longest copy takes on a GPU that has room for it. */
static const double patience = 100e-6;

/* Changes the flag unless it has left the stage. */
static bool change_stage(Flag flag, Stage from, Stage to) { return atomic_compare_exchange_strong(flag.word, &(uint32_t){flag.base + from}, flag.base + to); }

/* Any other copy starts before the placeholder goes, so that a buffer that is too short fails in its sender alone. */
static bool is_valid_single_copy(const Block *block) {
    char *first;
    if (!is_dense(block, &first)) return false;
    const Allocation own = allocation_of(first);
    return own.bytes && first + bytes_of(block) <= own.start + own.bytes;
}

int begin_fill(Fill *fill, Copies copies, Flag flag, const Block *block, char *units) {
    const bool later = is_valid_single_copy(block);
    if (!later) copy_packed(&copies, block, units, bytes_of(block), FROM_BLOCK);
    if (copies.error || copies.result) return end_copies(&copies);
    *flag.word = flag.base + FILLING;
    leave_copies(&copies);
    return *fill = (Fill){copies, flag, later ? block : NULL, units}, MPI_SUCCESS;
}

int end_fill(Fill *fill) {
    const Flag flag = fill->flag;
    Copies copies = fill->copies;
    if (!flag.word) return MPI_SUCCESS;
    resume_copies(&copies);
    if (fill->block) copy_packed(&copies, fill->block, fill->units, bytes_of(fill->block), FROM_BLOCK);
    *fill = (Fill){0};
    /* A stream's write is a release at system scope, so whoever sees it also sees the data, from any GPU. */
    const bool stream_writes = enqueue_write(&copies, flag.word, flag.base + FILLED);
    leave_copies(&copies);
    /* Meanwhile this rank's receives enqueue their copies, for which a send need not wait. Only a wait for the stream shows an error. */
    unsigned rounds = 0;
    for (const double deadline = seconds_now() + patience; stream_writes && seconds_now() < deadline; pause_polling(&rounds))
        if (stage_of(flag) >= FILLED) return MPI_SUCCESS;
    const int result = end_copies(&copies);
    const Stage last = result ? FILL_FAILED : FILLED;
    if (!change_stage(flag, FILLING, last)) change_stage(flag, NOT_AWAITED, last);
    return result;
}

bool enqueue_wait_for_fill(Copies *copies, Flag flag) { return enqueue_wait(copies, flag.word, flag.base + NOT_AWAITED); }

bool settle_wait_for_fill(Flag flag) {
    for (const double deadline = seconds_now() + patience; stage_of(flag) == FILLING && seconds_now() < deadline;) {}
    return !change_stage(flag, FILLING, NOT_AWAITED) && stage_of(flag) == FILLED;
}
