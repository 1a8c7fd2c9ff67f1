/* Sums an array over all ranks, on a host stream, while the caller goes on.
 *
 *   cc -Iinclude examples/allreduce.c -Lbuild/lib -lcommsvc -Wl,-rpath,$PWD/build/lib -o build/allreduce
 *   build/bin/commsvc run -n 4 build/allreduce
 */
#include <commsvc.h>
#include <stdio.h>
#include <stdlib.h>

enum { COUNT = 1000 };

static void check(int code) {
    if (code == COMMSVC_SUCCESS) return;
    fprintf(stderr, "%s: %s\n", commsvc_error_name(code), commsvc_last_error());
    exit(1);
}

int main(void) {
    commsvc_comm_t world;
    commsvc_stream_t stream;
    int rank, size;
    check(commsvc_init(&world));
    check(commsvc_comm_rank(world, &rank));
    check(commsvc_comm_size(world, &size));
    check(commsvc_stream_create(&stream));

    static int32_t data[COUNT];
    for (int i = 0; i < COUNT; i++) data[i] = i + rank;
    check(commsvc_allreduce(COMMSVC_IN_PLACE, data, COUNT, COMMSVC_INT32, COMMSVC_SUM, world, stream));
    /* Other work could go here. */
    check(commsvc_stream_synchronize(stream));

    int wrong = 0;
    for (int i = 0; i < COUNT; i++) wrong += data[i] != i * size + size * (size - 1) / 2;
    printf("rank %d of %d: %s\n", rank, size, wrong ? "WRONG" : "right");
    check(commsvc_stream_destroy(&stream));
    check(commsvc_finalize());
    return wrong != 0;
}
