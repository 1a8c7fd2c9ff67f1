/* Returns 0 from main after a receive on a stream has failed, which only another thread has heard of. */
#include "job.h"

#include <pthread.h>

static void *watchdog(void *unused) {
    EVENTUALLY(commsvc_comm_error(world) == COMMSVC_ERR_TIMEOUT);
    return unused;
}

int main(void) {
    static char byte;
    commsvc_stream_t stream;
    pthread_t thread;
    OK(commsvc_init(&world));
    OK(commsvc_stream_create(&stream));
    OK(commsvc_recv(&byte, 1, COMMSVC_BYTE, 0, 0, world, NULL, stream));
    OK(commsvc_comm_set_timeout(world, 0.1));
    EXPECT(pthread_create(&thread, NULL, watchdog, NULL) == 0 && pthread_join(thread, NULL) == 0);
    printf("buffered output\n");
    return 0;
}
