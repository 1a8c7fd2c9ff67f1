/* Probes, which must give the length of the message that a placeholder stands for. */
#include "streams.h"

static Held *queue;   /* what any receive or probe may match, oldest first */
static Table claimed; /* what the program has an MPI_Message for */
static MPI_Comm self = MPI_COMM_NULL;

int start_probes(void) { return NEXT(Comm_dup)(MPI_COMM_SELF, &self) ?: PMPI_Comm_set_errhandler(self, MPI_ERRORS_RETURN); }

void stop_probes(void) { NEXT(Comm_free)(&self); }

/* Returns the link to the first held message that fits, or to the end of the queue. */
static Held **find_held(MPI_Comm comm, int source, int tag) {
    Held **link = &queue;
    for (Held *h; (h = *link); link = &h->next)
        if (h->comm == comm && (source == MPI_ANY_SOURCE || source == h->status.MPI_SOURCE) && (tag == MPI_ANY_TAG || tag == h->status.MPI_TAG)) break;
    return link;
}

static Held *hold(MPI_Comm comm, MPI_Message message, const MPI_Status *status) {
    Held *held = allocate(sizeof *held);
    held->comm = comm, held->message = message, held->status = *status;
    adjust(&layer.held, 1);
    return held;
}

Held *take_held(const Message *receive) {
    Held *held;
    if (receive->matched) {
        if ((held = table_find(&claimed, (uintptr_t)*receive->matched))) table_remove(&claimed, &held->entry);
    } else {
        Held **link = find_held(receive->comm, receive->peer, receive->tag);
        if ((held = *link)) *link = held->next;
    }
    if (held) adjust(&layer.held, -1);
    return held;
}

void free_held(Held *held) {
    if (held->contents) NEXT(Request_free)(&held->resend);
    free(held->contents);
    free(held);
}

void forget_held_of(MPI_Comm comm) {
    lock();
    for (Held *held; (held = take_held(&(Message){.comm = comm, .peer = MPI_ANY_SOURCE, .tag = MPI_ANY_TAG}));) free_held(held);
    for (size_t i = 0; i < claimed.size && claimed.count; i++)
        for (Entry *entry = claimed.buckets[i]; entry; entry = entry->next)
            if (((Held *)entry)->comm == comm) ((Held *)entry)->comm = MPI_COMM_NULL;
    unlock();
}

/* Makes a held message's status true, if it is a placeholder. */
static void read_held(Held *held) {
    if (held->contents || !may_be_placeholder(&held->status)) return;
    held->contents = allocate(PLACEHOLDER_BYTES);
    if (NEXT(Mrecv)(held->contents, PLACEHOLDER_BYTES, MPI_PACKED, &held->message, MPI_STATUS_IGNORE) ||
        NEXT(Isend)(held->contents, PLACEHOLDER_BYTES, MPI_PACKED, 0, 0, self, &held->resend) || NEXT(Mprobe)(0, 0, self, &held->message, MPI_STATUS_IGNORE))
        abort_job("the MPI has failed while a probe read a message, which is now lost");
    const Placeholder *placeholder = (Placeholder *)held->contents;
    if (is_placeholder(placeholder)) PMPI_Status_set_elements_x(&held->status, MPI_BYTE, placeholder->bytes);
}

/* Holds the message that a probe has found, and those before it from the same source, which a wildcard must get first. */
static int hold_through(MPI_Comm comm, const MPI_Status *found) {
    Held **end = &queue;
    while (*end) end = &(*end)->next;
    for (MPI_Status status = {.MPI_TAG = MPI_ANY_TAG}; status.MPI_TAG != found->MPI_TAG; end = &(*end)->next) {
        MPI_Message message;
        int result = NEXT(Mprobe)(found->MPI_SOURCE, MPI_ANY_TAG, comm, &message, &status);
        if (result) return result;
        *end = hold(comm, message, &status);
    }
    return MPI_SUCCESS;
}

/* A probe's arguments. `message` is NULL unless it is a matched probe. */
typedef struct {
    const char *name;
    int source, tag;
    MPI_Comm comm;
    MPI_Message *message;
} Probe;

Blocked blocked[MOST_BLOCKED];

/* Says whether a message has come for a blocked thread. That call then needs no other call of any rank to return. */
static bool has_message_for_blocked(MPI_Comm comm) {
    int found = 0;
    for (const Blocked *b = blocked; b < blocked + LENGTH(blocked) && !found; b++)
        if (b->used && b->comm == comm) NEXT(Iprobe)(b->source, b->tag, comm, &found, MPI_STATUS_IGNORE);
    return found;
}

static int probe_mpi(const Probe *p, bool blocks, int *found, MPI_Status *status) {
    if (blocks) return *found = 1, p->message ? NEXT(Mprobe)(p->source, p->tag, p->comm, p->message, status) : NEXT(Probe)(p->source, p->tag, p->comm, status);
    return p->message ? NEXT(Improbe)(p->source, p->tag, p->comm, found, p->message, status) : NEXT(Iprobe)(p->source, p->tag, p->comm, found, status);
}

/* Looks among the held messages, and then in the MPI. It needs the lock. */
static int look(const Probe *p, bool blocks, int *found, MPI_Status *status) {
    Held **link = find_held(p->comm, p->source, p->tag);
    if (!*link) {
        int result = probe_mpi(p, blocks, found, status);
        if (result || !*found || !may_be_placeholder(status)) return result;
        if (p->message) *link = hold(p->comm, *p->message, status);
        else if (has_message_for_blocked(p->comm)) return *found = 0, MPI_SUCCESS;
        else if ((result = hold_through(p->comm, status))) return result;
        link = find_held(p->comm, p->source, p->tag);
    }
    Held *held = *link;
    read_held(held);
    *found = 1, *status = held->status;
    if (p->message) {
        *link = held->next;
        table_add(&claimed, &held->entry, (uintptr_t)(*p->message = held->message));
    }
    return MPI_SUCCESS;
}

/* With `flag` NULL it waits for a message. */
static int probe(const Probe *p, int *flag, MPI_Status *given) {
    const StreamComm *streams = p->source == MPI_PROC_NULL ? NULL : stream_messages_of(p->comm);
    MPI_Status status = {0};
    int found = 0, result;
    if (streams && p->message) return raise_on_comm(p->name, p->comm, refuse_on_stream_comm());
    for (unsigned rounds = 0;;) {
        lock();
        if (streams) result = probe_stream_message(streams, p->source, p->tag, &found, &status);
        else result = look(p, !flag && !layer.threaded && !must_poll(), &found, &status);
        unlock();
        if (result || found) break;
        pause_polling(&rounds);
        if (flag) break;
    }
    if (flag) *flag = found;
    if (found) give_status(given, &status), update_freed_receives();
    return raise_on_comm(p->name, p->comm, result);
}

static bool probes_need_layer(void) { return layer.direct || layer.stream_comms; }

/* Says whether the MPI's own answer stands, unless a message is held or it has a placeholder's length. */
static inline bool may_ask_mpi(const MPI_Status *status) { return status != MPI_STATUS_IGNORE && !layer.stream_comms && !must_poll(); }

ENTRY(Probe, int source, int tag, MPI_Comm comm, MPI_Status *status) {
    if (BYPASSED || !probes_need_layer()) return NEXT(Probe)(source, tag, comm, status);
    /* The MPI's MPI_Probe is quicker than any loop of tests. */
    Blocked *own = may_ask_mpi(status) ? begin_blocking(source, tag, comm) : NULL;
    if (own) {
        const int result = end_blocking(own, NEXT(Probe)(source, tag, comm, status));
        if (result || !may_be_placeholder(status)) return result;
    }
    return probe(&(Probe){__func__, source, tag, comm, NULL}, NULL, status);
}

ENTRY(Iprobe, int source, int tag, MPI_Comm comm, int *flag, MPI_Status *status) {
    if (BYPASSED || !probes_need_layer() || !flag) return NEXT(Iprobe)(source, tag, comm, flag, status);
    if (!layer.threaded && !layer.held && may_ask_mpi(status)) {
        int result = NEXT(Iprobe)(source, tag, comm, flag, status);
        if (result || !*flag || !may_be_placeholder(status)) return result;
    }
    return probe(&(Probe){__func__, source, tag, comm, NULL}, flag, status);
}

ENTRY(Mprobe, int source, int tag, MPI_Comm comm, MPI_Message *message, MPI_Status *status) {
    if (BYPASSED || !probes_need_layer() || !message) return NEXT(Mprobe)(source, tag, comm, message, status);
    return probe(&(Probe){__func__, source, tag, comm, message}, NULL, status);
}

ENTRY(Improbe, int source, int tag, MPI_Comm comm, int *flag, MPI_Message *message, MPI_Status *status) {
    if (BYPASSED || !probes_need_layer() || !flag || !message) return NEXT(Improbe)(source, tag, comm, flag, message, status);
    return probe(&(Probe){__func__, source, tag, comm, message}, flag, status);
}
