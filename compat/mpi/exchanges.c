/* A send and a receive in one call. */
#include "messages.h"

enum { RECEIVED, SENT, HALVES };

static int start_both(const Message *send, const Message *receive, MPI_Request halves[HALVES]) {
    halves[RECEIVED] = halves[SENT] = MPI_REQUEST_NULL;
    /* A receive is the easier to take back, but a shared buffer must be read first. */
    const int first = send->copied ? SENT : RECEIVED;
    Message early = *receive;
    early.precedes_send = true;
    int result = first == SENT ? start_send(send, &halves[SENT]) : start_receive(&early, &halves[RECEIVED]);
    if (result) return result;
    result = first == SENT ? start_receive(receive, &halves[RECEIVED]) : start_send(send, &halves[SENT]);
    if (result) cancel_request(&halves[first]), free_request(&halves[first]);
    return result;
}

int exchange(const Message *send, const Message *receive, MPI_Status *status) {
    MPI_Request halves[HALVES];
    int result = start_both(send, receive, halves);
    if (result) return result;
    result = wait_for_one(MPI_SUCCESS, &halves[RECEIVED], status);
    int sent = wait_for_one(MPI_SUCCESS, &halves[SENT], MPI_STATUS_IGNORE);
    return result ?: sent;
}

typedef struct {
    Operation op;
    MPI_Request halves[HALVES];
} Exchange;

static bool advance(Operation *op) {
    MPI_Request *halves = ((Exchange *)op)->halves;
    for (int i = 0; i < HALVES; i++)
        if (halves[i] != MPI_REQUEST_NULL) finish_with(op, test_one(&halves[i], i == RECEIVED ? &op->status : MPI_STATUS_IGNORE));
    return halves[RECEIVED] == MPI_REQUEST_NULL && halves[SENT] == MPI_REQUEST_NULL;
}

static int cancel(Operation *op) { return (void)op, fail(MPI_ERR_REQUEST, "the request of an MPI_Isendrecv cannot be cancelled"); }

static void release(Operation *op) { (void)op; }

int start_exchange(const Message *send, const Message *receive, MPI_Request *request) {
    static const Methods methods = {.advance = advance, .cancel = cancel, .release = release};
    Exchange *both = new_operation(sizeof *both, &methods, send->name, send->comm);
    return attach_generalized(&both->op, start_both(send, receive, both->halves), request);
}
