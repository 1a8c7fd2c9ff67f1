/* Two threads of a host-only rank meet where the layer has no lock. It needs hooks.c. Rank 0 sends, and rank 1 receives. */
#include "arrays.h"

#include <pthread.h>
#include <unistd.h>

static pthread_t other;

static void set_hook(const char *name, void (*function)(void)) {
    void (*_Atomic *hook)(void) = dlsym(RTLD_DEFAULT, name);
    EXPECT(hook != NULL);
    *hook = function;
}

static void *probe_and_receive(void *tag) {
    const int length = tag ? LIKE_A_PLACEHOLDER : TINY;
    const Array room = new_room(HOST, length);
    MPI_Status status;
    OK(MPI_Probe(0, (intptr_t)tag, WORLD, &status));
    EXPECT(describes(&status, 0, (intptr_t)tag, length));
    OK(MPI_Recv(room.at, length, MPI_INT, 0, (intptr_t)tag, WORLD, MPI_STATUS_IGNORE));
    EXPECT(holds(room, (intptr_t)tag, length));
    return NULL;
}

/* The other thread must wait for this one, so the pause can only be a length of time. */
static void let_other_probe(void) { pthread_create(&other, NULL, probe_and_receive, (void *)1), usleep(300000); }

/* To read the second message, a probe must hold the first too, for which another call is on its way into the MPI. */
static void probe_overtakes(const char *hook) {
    sprintf(context, "a probe comes %s", hook);
    for (int tag = 0; tag < 2 && rank == 0; tag++) OK(MPI_Send(new_array(HOST, LIKE_A_PLACEHOLDER, tag).at, tag ? LIKE_A_PLACEHOLDER : TINY, MPI_INT, 1, tag, WORLD));
    if (rank == 0) return;
    set_hook(hook, let_other_probe);
    probe_and_receive(0);
    EXPECT(other && pthread_join(other, NULL) == 0);
    other = 0;
}

static MPI_Request first_handle;

static void *receive_from_device(void *unused) {
    const Array room = new_room(HOST, LONG);
    MPI_Request request;
    OK(MPI_Irecv(room.at, LONG, MPI_INT, 0, 3, WORLD, &request));
    if (request == first_handle) puts("the handle was used again");
    OK(MPI_Wait(&request, MPI_STATUS_IGNORE));
    EXPECT(holds(room, 3, LONG));
    return unused;
}

static void let_other_receive(void) { pthread_create(&other, NULL, receive_from_device, NULL), pthread_join(other, NULL); }

/* The MPI has freed a request, and gives its handle to another receive before the layer has heard of that. */
static void handle_is_used_again(void) {
    strcpy(context, "a handle is used again");
    if (rank == 0) OK(MPI_Send(new_array(HOST, TINY, 2).at, TINY, MPI_INT, 1, 2, WORLD) ?: MPI_Send(new_array(DEVICE, LONG, 3).at, LONG, MPI_INT, 1, 3, WORLD));
    if (rank == 0) return;
    const Array room = new_room(HOST, LONG);
    MPI_Request request;
    OK(MPI_Irecv(room.at, LONG, MPI_INT, 0, 2, WORLD, &request));
    first_handle = request;
    set_hook("after_waitall", let_other_receive);
    OK(MPI_Waitall(1, &request, &(MPI_Status){0}));
    EXPECT(holds(room, 2, TINY));
}

int main(void) {
    start(MPI_THREAD_MULTIPLE);
    /* Until it has been sent a placeholder, a rank reads no message. */
    const Array first = new_array(rank ? HOST : DEVICE, SHORT, 0);
    OK(rank ? MPI_Recv(first.at, SHORT, MPI_INT, 0, 0, WORLD, MPI_STATUS_IGNORE) : MPI_Send(first.at, SHORT, MPI_INT, 1, 0, WORLD));
    probe_overtakes("before_probe");
    probe_overtakes("before_recv");
    handle_is_used_again();
    return end();
}
