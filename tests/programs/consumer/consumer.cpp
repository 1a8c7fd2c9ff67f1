// A user's program, which knows only an installed commsvc. It is C too.
#include <commsvc.h>
#include <stdio.h>

int main(void) {
    commsvc_comm_t world;
    int rank, version, ranks = 1;
    if (commsvc_get_version(&version) || commsvc_init(&world) || commsvc_comm_rank(world, &rank) ||
        commsvc_allreduce(COMMSVC_IN_PLACE, &ranks, 1, COMMSVC_INT32, COMMSVC_SUM, world, COMMSVC_BLOCKING) ||
        commsvc_finalize()) {
        fprintf(stderr, "%s\n", commsvc_last_error());
        return 1;
    }
    printf("rank %d of %d: header %d.%d.%d, library %d.%d.%d\n", rank, ranks, COMMSVC_VERSION_MAJOR, COMMSVC_VERSION_MINOR,
           COMMSVC_VERSION_PATCH, version / 10000, version / 100 % 100, version % 100);
    return 0;
}
