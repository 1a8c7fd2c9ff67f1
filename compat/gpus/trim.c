/* Makes memory that a program frees available at once. The sidecar's mapping would keep it until libcommsvc next looks,
 * and a program that was written for NCCL does not know to call commsvc_trim.
 *
 * Every CUDA runtime frees through these calls of the driver, so this reaches one that is linked statically too. */
#include "calls.h"

_Atomic(function) trim;

static int free_and_trim(struct call *call, word address, size_t bytes) {
    int result = counted_free ? counted_free(call, address, bytes) : REAL(call, address, bytes);
    /* The memory is freed whatever becomes of this. */
    if (result == SUCCESS && trim) trim();
    return result;
}

DRIVER_CALL(cuMemFree_v2, HANDLER(free_and_trim), .callers = PROGRAM | NVIDIA, .early = true)
DRIVER_CALL(cuMemUnmap, HANDLER(free_and_trim), .callers = PROGRAM | NVIDIA, .early = true)
