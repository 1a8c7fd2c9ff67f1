/* See message_entries.c and widths.h. */

SENDS(Send, Isend, STANDARD)
SENDS(Ssend, Issend, SYNCHRONOUS)
SENDS(Rsend, Irsend, READY)
SENDS(Bsend, Ibsend, BUFFERED)

#define RECEIVED(...) MESSAGE(RECEIVE, buf, count, type, source, tag, comm, .device = device, __VA_ARGS__)
#define START_RECEIVE(request) start_usual_receive(__func__, buf, count, type, source, tag, comm, device, is_long, request)
#define MATCHED MESSAGE(RECEIVE, buf, count, type, 0, 0, MPI_COMM_NULL, .device = device, .matched = message)

ENTRY(COUNTED(Recv), void *buf, COUNT count, MPI_Datatype type, int source, int tag, MPI_Comm comm, MPI_Status *status) {
#define CALL NEXT(COUNTED(Recv))(buf, count, type, source, tag, comm, status)
    if (BYPASSED) return CALL;
    const void *device = on_device(buf, count, type);
    const bool is_long = may_get_placeholder(count, type);
    if (!device && receives_are_plain(true)) return ON_HOST(RECEIVED(), CALL);
    Blocked *thread = !device && sends_are_plain(true) ? begin_blocking(source, tag, comm) : NULL;
    MPI_Request request;
    return thread ? ON_HOST(RECEIVED(), end_blocking(thread, CALL)) : wait_for_one(START_RECEIVE(&request), &request, status);
#undef CALL
}

ENTRY(COUNTED(Mrecv), void *buf, COUNT count, MPI_Datatype type, MPI_Message *message, MPI_Status *status) {
#define CALL NEXT(COUNTED(Mrecv))(buf, count, type, message, status)
    if (BYPASSED || !message) return CALL;
    const void *device = on_device(buf, count, type);
    MPI_Request request;
    /* The probe has held the message if it is a placeholder. */
    return !device && !layer.held && !must_poll() ? CALL : wait_for_one(start_receive(MATCHED, &request), &request, status);
#undef CALL
}

ENTRY(COUNTED(Irecv), void *buf, COUNT count, MPI_Datatype type, int source, int tag, MPI_Comm comm, MPI_Request *request) {
#define CALL NEXT(COUNTED(Irecv))(buf, count, type, source, tag, comm, request)
    if (BYPASSED) return CALL;
    const void *device = on_device(buf, count, type);
    const bool is_long = may_get_placeholder(count, type);
    return !device && !is_long && receives_are_plain(false) ? CALL : START_RECEIVE(request);
#undef CALL
}

ENTRY(COUNTED(Imrecv), void *buf, COUNT count, MPI_Datatype type, MPI_Message *message, MPI_Request *request) {
    const void *device;
    if (BYPASSED || !message || (!(device = on_device(buf, count, type)) && !layer.held)) return NEXT(COUNTED(Imrecv))(buf, count, type, message, request);
    return start_receive(MATCHED, request);
}

ENTRY(COUNTED(Recv_init), void *buf, COUNT count, MPI_Datatype type, int source, int tag, MPI_Comm comm, MPI_Request *request) {
    if (BYPASSED) return NEXT(COUNTED(Recv_init))(buf, count, type, source, tag, comm, request);
    const void *device = on_device(buf, count, type);
    return start_receive(RECEIVED(.persistent = true), request);
}

#define EXCHANGE_PARAMETERS                                                                                                              \
    const void *send, COUNT scount, MPI_Datatype stype, int dest, int stag, void *buf, COUNT count, MPI_Datatype type, int source, int tag, \
        MPI_Comm comm
#define REPLACE_PARAMETERS void *buf, COUNT count, MPI_Datatype type, int dest, int stag, int source, int tag, MPI_Comm comm
#define SENT MESSAGE(STANDARD, send, scount, stype, dest, stag, comm, .device = from_device)
#define REPLACED MESSAGE(STANDARD, buf, count, type, dest, stag, comm, .device = device, .copied = true)

ENTRY(COUNTED(Sendrecv), EXCHANGE_PARAMETERS, MPI_Status *status) {
#define CALL NEXT(COUNTED(Sendrecv))(send, scount, stype, dest, stag, buf, count, type, source, tag, comm, status)
    if (BYPASSED) return CALL;
    const void *from_device = NULL, *device = NULL;
    if (cuda_is_initialized()) from_device = find_device_data(send, scount, stype), device = find_device_data(buf, count, type);
    if (from_device || device || !sends_are_plain(true)) return exchange(SENT, RECEIVED(), status);
    const bool is_long = may_get_placeholder(count, type);
    if (receives_are_plain(true)) return ON_HOST(RECEIVED(), CALL);
    if (unlikely(layer.devices_in_use)) return exchange(SENT, RECEIVED(), status);
    MPI_Request received;
    int result = START_RECEIVE(&received);
    if (!result && (result = NEXT(COUNTED(Send))(send, scount, stype, dest, stag, comm))) cancel_request(&received), free_request(&received);
    return wait_for_one(result, &received, status);
#undef CALL
}

ENTRY(COUNTED(Sendrecv_replace), REPLACE_PARAMETERS, MPI_Status *status) {
#define CALL NEXT(COUNTED(Sendrecv_replace))(buf, count, type, dest, stag, source, tag, comm, status)
    if (BYPASSED) return CALL;
    const void *device = on_device(buf, count, type);
    const bool is_long = may_get_placeholder(count, type);
    return !device && receives_are_plain(true) ? ON_HOST(RECEIVED(), CALL) : exchange(REPLACED, RECEIVED(), status);
#undef CALL
}

#ifdef HAS_MPI_4_CALLS
ENTRY(COUNTED(Isendrecv), EXCHANGE_PARAMETERS, MPI_Request *request) {
    const void *from_device = on_device(send, scount, stype), *device = on_device(buf, count, type);
    if (BYPASSED || !request || (!from_device && !device && receives_are_plain(false) && !may_get_placeholder(count, type)))
        return NEXT(COUNTED(Isendrecv))(send, scount, stype, dest, stag, buf, count, type, source, tag, comm, request);
    return start_exchange(SENT, RECEIVED(), request);
}

ENTRY(COUNTED(Isendrecv_replace), REPLACE_PARAMETERS, MPI_Request *request) {
    const void *device = on_device(buf, count, type);
    if (BYPASSED || !request || (!device && receives_are_plain(false) && !may_get_placeholder(count, type)))
        return NEXT(COUNTED(Isendrecv_replace))(buf, count, type, dest, stag, source, tag, comm, request);
    return start_exchange(REPLACED, RECEIVED(), request);
}
#endif
