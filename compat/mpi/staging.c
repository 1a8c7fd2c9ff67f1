/* Gives a call that is left to the MPI host memory in place of device memory. */
#include <stdlib.h>

#include "layer.h"

int open_staged(Side *side, int blocks, Staged *staged) {
    int code = blocks ? find_blocks(side, blocks, &staged->buffer) : COMMSVC_SUCCESS;
    if (!code) code = make_shadow(side->buf, staged->buffer.blocks, blocks, &staged->shadow);
    if (!code) side->buf = staged->shadow.host;
    return code;
}

int copy_staged(const Member *member, const Staged *staged, bool to_device) {
    if (!staged->shadow.allocation) return COMMSVC_SUCCESS;
    const bool borrows = !member->comm;
    int code = borrows ? lock_copier(&member) : COMMSVC_SUCCESS;
    for (int i = 0; i < staged->buffer.length && !code; i++) code = copy_shadow(member, &staged->buffer.blocks[i], &staged->shadow, to_device);
    if (borrows) unlock_copier();
    return code;
}

void close_staged(Staged *staged) {
    close_buffer(&staged->buffer);
    free(staged->shadow.allocation);
}
