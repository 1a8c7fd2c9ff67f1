/* Two ranks on two slices of one card, without peer access. No other process can map the second's memory. */
#include "catalogue.h"

int main(void) {
    join_world();
    open_device(rank);
    commsvc_comm_t slice;
    OK(commsvc_comm_split_type(world, COMMSVC_SPLIT_DEVICE, 0, &slice));
    EXPECT(size_of(slice) == 1);
    OK(commsvc_comm_free(&slice));

    for (Kind kind = PLAIN; kind <= OWN_DEVICE; kind++) {
        Buffer b = allocate(kind, LONG);
        check_sum(b, kind, world, stream);
        commsvc_path_t path = path_of(world);
        EXPECT(path.send == (rank == 0 ? COMMSVC_PATH_DIRECT : COMMSVC_PATH_STAGED) && path.processor == COMMSVC_ON_CPU);
        EXPECT(rank == 0 || strstr(path.reason, "CUDA_ERROR_NOT_SUPPORTED"));

        commsvc_win_t win;
        commsvc_device_win_t handle;
        fill(b, 7);
        OK(commsvc_win_create(b.at, 4 * b.count, world, &win));
        if (rank == 0) FAILS(commsvc_win_device(win, &handle), COMMSVC_ERR_UNSUPPORTED, "rank 1");
        if (rank == 0) OK(commsvc_accumulate(b.at, b.count, COMMSVC_UINT32, COMMSVC_SUM, 1, 0, win, COMMSVC_BLOCKING));
        OK(commsvc_win_free(&win));
        EXPECT_WORDS(b, total(7, rank + 1, i));

        Catalogue c = new_catalogue(kind, kind);
        begin_capture(stream);
        issue_all(PLAIN_CALLS, c, world, stream);
        void *graph = end_capture(stream);
        fill_catalogue(c, kind);
        replay_and_wait(graph);
        expect_catalogue(c, kind);
        destroy(graph);
        discard_catalogue(c), discard(b);
    }
    return passed(rank);
}
