/* The entry points of sends and receives. A host message that needs nothing of the layer costs a few comparisons. */
#include "messages.h"

static inline bool sends_are_plain(bool blocks) { return likely(!layer.stream_comms) && !(blocks && must_poll()); }

/* With threads, a probe could take a message between this check and the MPI's call. */
static inline bool receives_are_plain(bool blocks) { return sends_are_plain(blocks) && likely(!layer.held) && !(layer.threaded && layer.direct); }

#define MESSAGE(of_verb, at, elements, of_type, rank, with_tag, in_comm, ...) \
    &(Message){.name = __func__, .verb = of_verb, .buf = at, .count = elements, .type = of_type, .peer = rank, .tag = with_tag, .comm = in_comm, __VA_ARGS__}

/* It is a function of its own so that the entry points of requests have nothing on their stacks. */
__attribute__((noinline)) static int start_message(const char *name, Verb verb, const void *buf, MPI_Count count, MPI_Datatype type, int peer, int tag,
                                                   MPI_Comm comm, const void *device, bool persistent, MPI_Request *request) {
    return (verb == RECEIVE ? start_receive : start_send)(&(Message){name, verb, buf, count, type, peer, tag, comm, device, .persistent = persistent}, request);
}

/* Does what start_receive would, but in fewer steps for host memory. `is_long` is may_get_placeholder. */
__attribute__((always_inline)) static inline int start_usual_receive(const char *name, void *buf, MPI_Count count, MPI_Datatype type, int source, int tag,
                                                                    MPI_Comm comm, const void *device, bool is_long, MPI_Request *request) {
    if (likely(!device && !layer.stream_comms)) {
        lock();
        if (likely(!layer.held)) {
            const int result = NEXT_WIDE(Irecv)(buf, count, type, source, tag, comm, request);
            if (is_long && likely(!result && source != MPI_PROC_NULL) && unlikely(!add_note(*request, buf, count, type, comm)))
                watch_receive(*request, buf, count, type, comm);
            return unlock(), result;
        }
        unlock();
    }
    return start_message(name, RECEIVE, buf, count, type, source, tag, comm, device, false, request);
}

#define SEND_PARAMETERS const void *buf, COUNT count, MPI_Datatype type, int dest, int tag, MPI_Comm comm

#define BLOCKING_SEND(call, verb)                                                                                      \
    ENTRY(COUNTED(call), SEND_PARAMETERS) {                                                                            \
        const void *device;                                                                                            \
        if (BYPASSED || (!(device = on_device(buf, count, type)) && sends_are_plain(true)))                            \
            return NEXT(COUNTED(call))(buf, count, type, dest, tag, comm);                                             \
        MPI_Request request;                                                                                           \
        return wait_for_one(start_send(MESSAGE(verb, buf, count, type, dest, tag, comm, .device = device), &request), &request, MPI_STATUS_IGNORE); \
    }

#define REQUESTED_SEND(call, verb, is_persistent)                                                                      \
    ENTRY(COUNTED(call), SEND_PARAMETERS, MPI_Request *request) {                                                      \
        const void *device;                                                                                            \
        if (BYPASSED || (!(device = on_device(buf, count, type)) && sends_are_plain(false)))                           \
            return NEXT(COUNTED(call))(buf, count, type, dest, tag, comm, request);                                    \
        return start_message(__func__, verb, buf, count, type, dest, tag, comm, device, is_persistent, request);       \
    }

#define SENDS(blocking, immediate, verb) BLOCKING_SEND(blocking, verb) REQUESTED_SEND(immediate, verb, false) REQUESTED_SEND(blocking##_init, verb, true)

/* Makes the MPI's own blocking call, which receives into `receive` on the host and fills in `status`. It needs `is_long`. */
#define ON_HOST(receive, call)                                                \
    ({                                                                        \
        MPI_Status own;                                                       \
        if (is_long && status == MPI_STATUS_IGNORE) status = &own;            \
        (call) ?: is_long && may_be_placeholder(status) ? finish_host_receive(receive, status) : MPI_SUCCESS; \
    })

#define ENTRIES "message_entries.h"
#include "widths.h"
