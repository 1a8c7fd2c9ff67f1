/* The steps that send messages. Each receives all that it sends. */
#include <inttypes.h>

#include "program.h"

/* Tags below COMMON_TAGS recur. Each from RARE_TAG on is used once in a program. */
enum { MAX_MESSAGES = 12, COMMON_TAGS = 3, UNSENT_TAG = 50, RARE_TAG = 100 };

struct message {
    int source, dest, tag;
    commsvc_datatype_t builtin;
    size_t elements;
};

/* `take` is the message that MPI's rules give to a receive with this source and tag. */
struct receive {
    struct message take;
    int source, tag;
};

static struct message agreed_message(int source, int dest, int tag, int large) {
    commsvc_datatype_t builtin = agreed_builtin();
    return (struct message){source, dest, tag, builtin, agreed_elements(builtin, large)};
}

/* Open MPI can miss the truncation of a rank's message to itself. */
static int may_truncate(int source) { return source != self.me; }

/* Room for a message: exact, more than it needs, or too little. */
static size_t own_room(struct message m) {
    size_t elements = m.elements;
    switch (own(6)) {
    case 0: return elements + 1 + own(48);
    case 1: return elements + (own(4) ? 24 : COMMSVC_EAGER_BYTES / 4);
    case 2: return !may_truncate(m.source) ? elements : own(2) ? elements / 2 : elements - (elements > 0);
    default: return elements;
    }
}

static void send_message(struct message m, int synchronous, commsvc_request_t *request) {
    struct layout layout = own_layout(m.builtin, m.elements);
    size_t count = m.elements / layout.elements;
    char *data = new_buffer(layout, count, 0)->data;
    note("%s%ssend of %zu to %d with tag %d", request ? "i" : "", synchronous ? "s" : "", m.elements, m.dest, m.tag);
    if (request) OK((synchronous ? commsvc_issend : commsvc_isend)(data, count, layout.type, m.dest, m.tag, self.comm, either(), request));
    else OK((synchronous ? commsvc_ssend : commsvc_send)(data, count, layout.type, m.dest, m.tag, self.comm, either()));
}

static void receive_message(struct receive r, commsvc_request_t *request) {
    size_t room = own_room(r.take);
    struct layout layout = own_layout(r.take.builtin, room);
    size_t count = room / layout.elements;
    char *data = new_buffer(layout, count, 0)->data;
    commsvc_status_t status;
    self.truncates |= count * layout.elements < r.take.elements;
    note("%srecv of %zu from %d with tag %d", request ? "i" : "", room, r.source, r.tag);
    if (request) {
        OK(commsvc_irecv(data, count, layout.type, r.source, r.tag, self.comm, either(), request));
    } else if (own(3) == 0) {
        on_stream(commsvc_recv(data, count, layout.type, r.source, r.tag, self.comm, NULL, self.stream));
        expect_truncation(count * layout.elements < r.take.elements);
    } else {
        note_status("recv", commsvc_recv(data, count, layout.type, r.source, r.tag, self.comm, &status, now()), &status);
    }
}

static void probe_and_receive(struct receive r) {
    if (own(2)) {
        commsvc_status_t status = find_message(r.source, r.tag);
        note("found source %d, tag %d, %zu bytes", status.source, status.tag, status.bytes);
        int found;
        OK(commsvc_iprobe(COMMSVC_ANY_SOURCE, UNSENT_TAG, self.comm, &found, NULL));
        note("found %d with a tag that nobody sends", found);
    }
    receive_message(r, NULL);
}

/* A receive that fits `m`. Only a rare tag leaves no doubt about the source. */
static struct receive own_receive(struct message m) {
    if (m.tag >= RARE_TAG && m.source != COMMSVC_PROC_NULL && own(2)) return (struct receive){m, COMMSVC_ANY_SOURCE, m.tag};
    return (struct receive){m, m.source, own(3) ? m.tag : COMMSVC_ANY_TAG};
}

/* A receive for any of the messages that are left, which loses the first one that fits it. */
static struct receive take_any(struct message left[], int count) {
    struct receive r = own_receive(left[own(count)]);
    int first = 0;
    while (left[first].source != r.take.source || (r.tag != COMMSVC_ANY_TAG && left[first].tag != r.tag)) first++;
    r.take = left[first];
    memmove(&left[first], &left[first + 1], (count - first - 1) * sizeof *left);
    return r;
}

/* Plain calls cannot wait for each other in a circle when all ranks follow one list. */
static void exchange_in_order(const struct message all[], int count) {
    for (const struct message *m = all; m < all + count; m++) {
        if (m->source == self.me) send_message(*m, own(3) == 0, m->dest == self.me ? new_request() : NULL);
        if (m->dest == self.me) probe_and_receive(own_receive(*m));
    }
}

/* Otherwise receives come in any order, so at least one side must start all its calls at once. */
static void exchange_out_of_order(const struct message all[], int count) {
    enum { RECEIVES_FIRST, SENDS_FIRST, MIXED } order = agreed(3);
    struct message out[MAX_MESSAGES], in[MAX_MESSAGES];
    int sends = 0, receives = 0;
    for (const struct message *m = all; m < all + count; m++) {
        if (m->source == self.me) out[sends++] = *m;
        if (m->dest == self.me) in[receives++] = *m;
    }
    for (int sent = 0; sent < sends || receives > 0;) {
        if (sent < sends && (receives == 0 || order == SENDS_FIRST || (order == MIXED && own(2))))
            send_message(out[sent++], own(3) == 0, order == RECEIVES_FIRST ? NULL : new_request());
        else if (order == SENDS_FIRST) probe_and_receive(take_any(in, receives--));
        else receive_message(take_any(in, receives--), new_request());
    }
}

/* Messages between any ranks, a rank and itself, or a rank and nobody. */
void exchange(void) {
    struct message all[MAX_MESSAGES];
    int count = 1 + agreed(MAX_MESSAGES), large = agreed(5) ? -1 : (int)agreed(count), source = 0, dest = 0;
    for (int i = 0; i < count; i++) {
        /* Runs between one pair give messages a chance to overtake. */
        if (i == 0 || agreed(2)) {
            source = agreed(16) ? (int)agreed(self.size) : COMMSVC_PROC_NULL;
            dest = agreed(16) ? (int)agreed(self.size) : COMMSVC_PROC_NULL;
        }
        int tag = agreed(4) ? (int)agreed(COMMON_TAGS) : RARE_TAG + self.step * MAX_MESSAGES + i;
        all[i] = agreed_message(source, dest, tag, i == large);
    }
    (agreed(4) ? exchange_out_of_order : exchange_in_order)(all, count);
    complete_requests();
}

static int neighbour(int distance, int wraps) {
    int rank = self.me + distance;
    if (wraps) return (rank + self.size) % self.size;
    return rank >= 0 && rank < self.size ? rank : COMMSVC_PROC_NULL;
}

/* Every rank sends along a ring or a line, and receives from the other side. */
void shift(void) {
    int distance = agreed(4) ? 1 : (int)agreed(self.size), wraps = agreed(3) != 0;
    int dest = neighbour(distance, wraps), source = neighbour(-distance, wraps);
    struct message m = agreed_message(source, dest, agreed(COMMON_TAGS), agreed(6) == 0);
    struct layout layout = own_layout(m.builtin, m.elements);
    size_t count = m.elements / layout.elements, room = own(4) ? count : own(2) && may_truncate(source) ? count / 2 : count + 1;
    char *out = new_buffer(layout, count, 0)->data, *in = new_buffer(layout, room, 0)->data;
    int tag = own(2) ? m.tag : COMMSVC_ANY_TAG, form = own(3);
    commsvc_status_t status;
    self.truncates |= room < count;
    note("%ssendrecv of %zu to %d, and of %zu from %d", form ? "" : "i", count, dest, room, source);
#define SHIFT(call, ...) call(out, count, dest, m.tag, in, room, layout.type, source, tag, self.comm, __VA_ARGS__)
    if (form == 0) OK(SHIFT(commsvc_isendrecv, either(), new_request()));
    if (form == 1) on_stream(SHIFT(commsvc_sendrecv, NULL, self.stream));
    if (form == 2) note_status("sendrecv", SHIFT(commsvc_sendrecv, &status, now()), &status);
    complete_requests();
}

/* Any receive may get any message, so all have the same room and start with the same bytes. */
static void receive_from_anyone(int count, commsvc_datatype_t builtin, size_t room, int tag) {
    enum { AT_ONCE, ONE_BY_ONE, PROBED } way = own(3);
    struct layout layout = own_layout(builtin, room);
    struct buffer *in[MAX_MESSAGES];
    commsvc_request_t requests[MAX_MESSAGES];
    commsvc_status_t statuses[MAX_MESSAGES];
    for (int i = 0; i < count; i++) {
        in[i] = patterned_buffer(layout, room / layout.elements, self.step);
        in[i]->unlisted = 1;
        commsvc_status_t found = {.source = COMMSVC_ANY_SOURCE, .tag = tag};
        if (way == PROBED) found = find_message(COMMSVC_ANY_SOURCE, tag);
#define RECEIVE(call, ...) call(in[i]->data, room / layout.elements, layout.type, found.source, found.tag, self.comm, __VA_ARGS__)
        if (way == AT_ONCE) OK(RECEIVE(commsvc_irecv, either(), &requests[i]));
        else OK(RECEIVE(commsvc_recv, &statuses[i], now()));
        EXPECT(way != PROBED || statuses[i].bytes == found.bytes);
    }
    if (way == AT_ONCE) OK(commsvc_waitall(count, requests, statuses, COMMSVC_BLOCKING));

    /* The order among sources is open. That of one source's messages is not, and stays in the log. */
    fetch_buffers();
    for (int source = 0; source < self.size; source++)
        for (int i = 0; i < count; i++) {
            if (statuses[i].source != source) continue;
            note_status("from any source", COMMSVC_SUCCESS, &statuses[i]);
            note("its buffer: %016" PRIx64, checksum(in[i]));
        }
}

/* Several ranks send to one, which takes what comes. */
void race(void) {
    int count = 1 + agreed(MAX_MESSAGES), dest = agreed(self.size), any_tag = agreed(2);
    commsvc_datatype_t builtin = agreed_builtin();
    size_t room = 0;
    for (int i = 0; i < count; i++) {
        struct message m = {.source = agreed(self.size), .dest = dest, .builtin = builtin};
        m.tag = any_tag ? agreed(COMMON_TAGS) : 0;
        m.elements = agreed_elements(builtin, 0);
        if (m.elements > room) room = m.elements;
        if (m.source == self.me) send_message(m, own(3) == 0, self.me == dest || own(2) ? new_request() : NULL);
    }
    if (self.me == dest) receive_from_anyone(count, builtin, room, any_tag ? COMMSVC_ANY_TAG : 0);
    complete_requests();
    /* Keeps the next step's messages from these receives. */
    OK(commsvc_barrier(self.comm, now()));
}

/* One receive is cancelled before its message is sent, which must go to the next. That one is
 * cancelled after an ssend has shown that it started, which is too late. */
void cancel(void) {
    struct message m = agreed_message(neighbour(-1, 1), neighbour(1, 1), agreed(COMMON_TAGS), 0);
    struct receive r = {m, own(2) ? m.source : COMMSVC_ANY_SOURCE, RARE_TAG + self.step * MAX_MESSAGES};
    m.tag = r.tag;
    commsvc_request_t *request = new_request();
    receive_message(r, request);
    OK(commsvc_cancel(*request));
    complete_requests();
    OK(commsvc_barrier(self.comm, now()));

    request = new_request();
    receive_message(r, request);
    send_message(m, 1, NULL);
    OK(commsvc_barrier(self.comm, now()));
    note("cancel, too late");
    OK(commsvc_cancel(*request));
    complete_requests();
}
