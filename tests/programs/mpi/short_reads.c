/* The layer polls for the bytes of a very short device buffer, in a slot that it has filled with a marker. */
#include "arrays.h"

#include <pthread.h>
#include <unistd.h>

enum { MARKER = 0xa5, MOST_BYTES = 34 };

static void pause_stream(void *unused) { (void)unused, usleep(2000); }

/* The data has the marker from `first` to before `end`. With `late`, it comes behind slow work in the default stream. */
static void read_once(MPI_Comm comm, unsigned char *device, int bytes, int first, int end, bool late) {
    static _Thread_local int serial;
    unsigned char data[MOST_BYTES], got[MOST_BYTES];
    for (int i = 0; i < bytes; i++) data[i] = i >= first && i < end ? MARKER : ++serial % MARKER;
    copy(device + (late ? MOST_BYTES : 0), data, bytes);
    if (late) CU(cuLaunchHostFunc, 0, pause_stream, 0, 0), CU(cuMemcpyAsync, device, device + MOST_BYTES, bytes, 0);
    OK(MPI_Sendrecv(device, bytes, MPI_BYTE, 0, 0, got, bytes, MPI_BYTE, 0, 0, comm, MPI_STATUS_IGNORE));
    EXPECT(memcmp(got, data, bytes) == 0);
    OK(MPI_Allreduce(device, memset(got, 0, bytes), bytes, MPI_BYTE, MPI_BOR, comm));
    EXPECT(memcmp(got, data, bytes) == 0);
}

static void *read_every_length(void *comm) {
    use_gpu();
    unsigned char *device = (unsigned char *)allocate(2 * MOST_BYTES + 1) + 1;
    for (int bytes = 1; bytes <= MOST_BYTES; bytes++) {
        const int markers[][2] = {{0, 0}, {0, 1}, {bytes - 1, bytes}, {1, bytes}, {0, bytes}};
        for (int i = 0; i < LENGTH(markers); i++) read_once(*(MPI_Comm *)comm, device, bytes, markers[i][0], markers[i][1], bytes % 8 == 0);
    }
    return NULL;
}

int main(void) {
    MPI_Comm comms[2];
    pthread_t other;
    start(MPI_THREAD_MULTIPLE);
    on_device = true;
    OK(MPI_Comm_dup(MPI_COMM_SELF, &comms[0]) ?: MPI_Comm_dup(MPI_COMM_SELF, &comms[1]));
    strcpy(context, "one thread");
    read_every_length(&comms[0]);
    strcpy(context, "two threads");
    EXPECT(pthread_create(&other, NULL, read_every_length, &comms[1]) == 0);
    read_every_length(&comms[0]);
    pthread_join(other, NULL);
    return end();
}
