/* Every kind of message call, between every two kinds of memory. Rank 0 sends, and rank 1 receives.
 * With the argument "threads" it runs under MPI_THREAD_MULTIPLE, "huge" adds messages of 2 GiB, and with "ring" it only
 * passes messages around. */
#include "completion.h"

#include <pthread.h>

#if MPI_VERSION >= 4 || OMPI_MAJOR_VERSION >= 5
#define HAS_MPI_4_CALLS
#endif

static const int lengths[] = {0, TINY, LIKE_A_PLACEHOLDER, SHORT, LONG};
static int own;       /* this rank's kind of memory */
static MPI_Comm pair; /* of ranks 0 and 1, whose errors return */

#define FOR_EACH_LENGTH(n) for (const int *at_ = lengths, *end_ = lengths + LENGTH(lengths); at_ < end_; at_++) for (int n = *at_, once_ = 1; once_; once_ = 0)

static void send_new(int length, int seed, int tag) { OK(MPI_Send(new_array(own, length, seed).at, length, MPI_INT, 1, tag, pair)); }

static MPI_Request isend_new(int length, int seed, int tag) {
    MPI_Request request;
    OK(MPI_Isend(new_array(own, length, seed).at, length, MPI_INT, 1, tag, pair, &request));
    return request;
}

/* Receives with wildcards, and checks which message that is. */
static void expect_next(int length, int seed, int tag) {
    Array room = new_room(own, LONG + 7);
    MPI_Status status;
    OK(MPI_Recv(room.at, room.length, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, pair, &status));
    EXPECT(describes(&status, 0, tag, length) && holds(room, seed, length));
}

static void send_modes(void) {
    __typeof__(MPI_Send) *blocking[] = {MPI_Send, MPI_Ssend, MPI_Bsend, MPI_Rsend};
    __typeof__(MPI_Isend) *immediate[] = {MPI_Isend, MPI_Issend, MPI_Ibsend, MPI_Irsend};
    __typeof__(MPI_Isend) *persistent[] = {MPI_Send_init, MPI_Ssend_init, MPI_Bsend_init, MPI_Rsend_init};
    for (int mode = 0; mode < 4; mode++)
        FOR_EACH_LENGTH(n) {
            MPI_Request requests[3];
            MPI_Status statuses[3];
            Array arrays[3];
            for (int i = 0; i < 3; i++) arrays[i] = rank == 0 ? new_array(own, n, i) : new_room(own, n + 3);
            for (int i = 0; i < 3 && rank == 1; i++) OK(MPI_Irecv(arrays[i].at, n + 3, MPI_INT, 0, 7, pair, &requests[i]));
            MPI_Barrier(pair);
            if (rank == 0) {
                OK(blocking[mode](arrays[0].at, n, MPI_INT, 1, 7, pair));
                OK(immediate[mode](arrays[1].at, n, MPI_INT, 1, 7, pair, &requests[1]));
                OK(persistent[mode](arrays[2].at, n, MPI_INT, 1, 7, pair, &requests[2]));
                OK(MPI_Start(&requests[2]));
                OK(MPI_Waitall(2, requests + 1, statuses));
                OK(MPI_Request_free(&requests[2]));
            }
            /* The last first, so that the order of waits is not that of matching. */
            for (int i = 2; i >= 0 && rank == 1; i--) {
                OK(MPI_Wait(&requests[i], &statuses[i]));
                EXPECT(requests[i] == MPI_REQUEST_NULL && describes(&statuses[i], 0, 7, n) && holds(arrays[i], i, n));
            }
            forget_arrays();
        }
}

/* The sender changes its memory and length from one message to the next. */
static void order_and_wildcards(void) {
    enum { MESSAGES = 20 };
    MPI_Request requests[MESSAGES];
    MPI_Status statuses[MESSAGES];
    for (int i = 0; i < MESSAGES; i++) {
        int n = lengths[i * 3 % LENGTH(lengths)];
        if (rank == 0) OK(MPI_Isend(new_array((own + i) % 2, n, i).at, n, MPI_INT, 1, i % 3, pair, &requests[i]));
        else expect_next(n, i, i % 3);
    }
    if (rank == 0) OK(MPI_Waitall(MESSAGES, requests, statuses));
}

static void probes(void) {
    const int sent[] = {TINY, LONG, LIKE_A_PLACEHOLDER, LONG + 1, SHORT, LONG + 2};
    MPI_Request requests[LENGTH(sent)], request;
    MPI_Status status, statuses[LENGTH(sent)];
    MPI_Message message;
    int found = 0;
    if (rank == 0) {
        for (int tag = 0; tag < LENGTH(sent); tag++) requests[tag] = isend_new(sent[tag], tag, tag);
        OK(MPI_Waitall(LENGTH(sent), requests, statuses));
        return;
    }
    /* A probe for a later message must leave the earlier ones to be received first. */
    for (int twice = 0; twice < 2; twice++) OK(MPI_Probe(0, 3, pair, &status));
    EXPECT(describes(&status, 0, 3, sent[3]));
    while (!found) OK(MPI_Iprobe(MPI_ANY_SOURCE, 2, pair, &found, &status));
    EXPECT(describes(&status, 0, 2, sent[2]));
    OK(MPI_Iprobe(0, 99, pair, &found, MPI_STATUS_IGNORE));
    EXPECT(!found);

    Array room = new_room(own, TINY);
    OK(MPI_Recv_init(room.at, TINY, MPI_INT, 0, MPI_ANY_TAG, pair, &request));
    OK(MPI_Start(&request));
    OK(MPI_Waitany(1, &request, &found, &status));
    EXPECT(found == 0 && request != MPI_REQUEST_NULL && describes(&status, 0, 0, TINY) && holds(room, 0, TINY));
    OK(MPI_Request_free(&request));

    OK(MPI_Mprobe(0, MPI_ANY_TAG, pair, &message, &status));
    EXPECT(describes(&status, 0, 1, sent[1]));
    expect_next(sent[2], 2, 2);
    OK(MPI_Mrecv((room = new_room(own, sent[1])).at, sent[1], MPI_INT, &message, &status));
    EXPECT(message == MPI_MESSAGE_NULL && describes(&status, 0, 1, sent[1]) && holds(room, 1, sent[1]));
    expect_next(sent[3], 3, 3);

    for (int tag = 4; tag < 6; tag++) {
        for (found = 0; !found;) OK(MPI_Improbe(MPI_ANY_SOURCE, MPI_ANY_TAG, pair, &found, &message, &status));
        EXPECT(describes(&status, 0, tag, sent[tag]));
        OK(MPI_Imrecv((room = new_room(own, sent[tag])).at, sent[tag], MPI_INT, &message, &request));
        OK(MPI_Wait(&request, &status));
        EXPECT(describes(&status, 0, tag, sent[tag]) && holds(room, tag, sent[tag]));
    }
}

/* The requests are a mix: of both kinds of memory, persistent, and a collective's. */
static void wait_families(void) {
    enum { MESSAGES = 6 };
    for (int family = 0; family < 5; family++) {
        MPI_Request requests[MESSAGES + 1];
        MPI_Status statuses[MESSAGES + 1];
        Array arrays[MESSAGES];
        int indices[MESSAGES + 1];
        snprintf(context, sizeof context, "wait family %d, memory %d", family, own);
        for (int i = 0; i < MESSAGES; i++) {
            int n = i % 3 ? LONG : TINY;
            arrays[i] = new_array((own + i) % 2, n, rank ? UNWRITTEN : i);
            if (rank == 0) OK((i < 4 ? MPI_Isend : MPI_Send_init)(arrays[i].at, n, MPI_INT, 1, i, pair, &requests[i]));
            else OK((i < 4 ? MPI_Irecv : MPI_Recv_init)(arrays[i].at, n, MPI_INT, 0, i, pair, &requests[i]));
        }
        OK(MPI_Startall(2, requests + 4));
        OK(MPI_Ibarrier(pair, &requests[MESSAGES]));
        for (int left = MESSAGES + 1; left > 0;)
            for (int k = complete_some(family, MESSAGES + 1, requests, indices, statuses) - 1; k >= 0; k--, left--) {
                int i = indices[k];
                EXPECT((requests[i] == MPI_REQUEST_NULL) == (i != 4 && i != 5));
                EXPECT(rank == 0 || i == MESSAGES || (describes(&statuses[k], 0, i, arrays[i].length) && holds(arrays[i], i, arrays[i].length)));
            }
        OK(MPI_Request_free(&requests[4]));
        OK(MPI_Request_free(&requests[5]));
    }
}

/* The data is there once the status says so, and the wait afterwards does not write it again. */
static void status_before_the_wait(void) {
    FOR_EACH_LENGTH(n) {
        if (rank == 0) {
            send_new(n, 1, 0);
            continue;
        }
        Array room = new_room(own, n);
        MPI_Request request;
        MPI_Status status;
        OK(MPI_Irecv(room.at, n, MPI_INT, 0, 0, pair, &request));
        for (int done = 0; !done;) OK(MPI_Request_get_status(request, &done, &status));
        EXPECT(describes(&status, 0, 0, n) && holds(room, 1, n));
        fill(room, 2);
        OK(MPI_Wait(&request, &status));
        EXPECT(describes(&status, 0, 0, n) && holds(room, 2, n));
    }
}

static void persistent_runs(void) {
    FOR_EACH_LENGTH(n) {
        Array array = new_room(own, n);
        MPI_Request request;
        OK(rank == 0 ? MPI_Send_init(array.at, n, MPI_INT, 1, 0, pair, &request) : MPI_Recv_init(array.at, n, MPI_INT, 0, 0, pair, &request));
        OK(MPI_Wait(&request, MPI_STATUS_IGNORE));
        for (int run = 0; run < 3; run++) {
            if (rank == 0) fill(array, run);
            OK(MPI_Start(&request));
            for (int done = 0; !done;) OK(MPI_Test(&request, &done, MPI_STATUS_IGNORE));
            EXPECT(holds(array, run, n));
        }
        OK(MPI_Request_free(&request));
    }
}

/* Every run of a buffered send ends before the first is received. */
static void persistent_runs_ahead(void) {
    enum { RUNS = 3 };
    MPI_Request request;
    if (rank == 0) {
        Array array = new_room(own, LONG);
        OK(MPI_Bsend_init(array.at, LONG, MPI_INT, 1, 0, pair, &request));
        for (int run = 0; run < RUNS; run++) {
            fill(array, run);
            OK(MPI_Start(&request));
            OK(MPI_Wait(&request, MPI_STATUS_IGNORE));
        }
        OK(MPI_Request_free(&request));
    }
    MPI_Barrier(pair);
    for (int run = 0; run < RUNS && rank == 1; run++) expect_next(LONG, run, 0);
}

/* A persistent receive ends while the call that reports it is running: by a cancel, or by a message that comes late. */
static void persistent_ends_during_the_call(void) {
    Array room = new_room(own, LONG);
    MPI_Request request = MPI_REQUEST_NULL;
    MPI_Status status;
    if (rank == 1) OK(MPI_Recv_init(room.at, LONG, MPI_INT, 0, 0, pair, &request));
    for (int run = 0; run < 8; run++) {
        const int family = run / 2, cancels = run % 2;
        int index = -1, cancelled;
        if (rank == 1) OK(MPI_Start(&request));
        if (rank == 1 && cancels) OK(MPI_Cancel(&request));
        MPI_Barrier(pair);
        if (rank == 0 && !cancels) send_new(LONG, run, 0);
        if (rank == 0) continue;
        for (int done = 0; !done;) EXPECT((done = complete_some(family, 1, &request, &index, &status)) != MPI_UNDEFINED);
        MPI_Test_cancelled(&status, &cancelled);
        EXPECT(index == 0 && (cancels ? cancelled : describes(&status, 0, 0, LONG) && holds(room, run, LONG)));
    }
    if (rank == 1) OK(MPI_Request_free(&request));
}

static void exchanges(void) {
    FOR_EACH_LENGTH(n) {
        Array out = new_array(own, n, rank), in = new_room(own, n);
        MPI_Status status;
        OK(MPI_Sendrecv(out.at, n, MPI_INT, !rank, 1, in.at, n, MPI_INT, !rank, 1, pair, &status));
        EXPECT(describes(&status, !rank, 1, n) && holds(in, !rank, n));
        /* Only rank 1 replaces, so it may get a placeholder into the buffer that it sends from. */
        OK(rank ? MPI_Sendrecv_replace(in.at, n, MPI_INT, 0, 2, 0, 2, pair, &status) : MPI_Sendrecv(in.at, n, MPI_INT, 1, 2, out.at, n, MPI_INT, 1, 2, pair, &status));
        EXPECT(describes(&status, !rank, 2, n) && holds(rank ? in : out, rank, n));
        OK(MPI_Sendrecv(out.at, n, MPI_INT, rank, 3, (in = new_room(!own, n)).at, n, MPI_INT, rank, 3, pair, MPI_STATUS_IGNORE));
        OK(MPI_Sendrecv(out.at, n, MPI_INT, MPI_PROC_NULL, 4, in.at, n, MPI_INT, MPI_PROC_NULL, 4, pair, &status));
        EXPECT(describes(&status, MPI_PROC_NULL, MPI_ANY_TAG, 0) && holds(in, rank, n));
#ifdef HAS_MPI_4_CALLS
        MPI_Request request;
        OK(MPI_Isendrecv(out.at, n, MPI_INT, !rank, 5, in.at, n, MPI_INT, !rank, 5, pair, &request));
        OK(MPI_Wait(&request, &status));
        EXPECT(holds(in, !rank, n) && (n < LONG || describes(&status, !rank, 5, n)));
        OK(MPI_Isendrecv_replace(in.at, n, MPI_INT, !rank, 6, !rank, 6, pair, &request));
        OK(MPI_Wait(&request, MPI_STATUS_IGNORE));
        EXPECT(holds(in, rank, n));
#endif
    }
}

static void truncation(void) {
    const int rooms[] = {TINY, SHORT, LONG - 1};
    for (int probed = 0; probed < 2; probed++)
        for (int i = 0; i < LENGTH(rooms); i++) {
            if (rank == 0) {
                send_new(LONG, 1, 0), send_new(TINY, 2, 0);
                continue;
            }
            Array room = new_room(own, rooms[i]), next = new_room(own, TINY);
            MPI_Request requests[2];
            MPI_Status statuses[2];
            if (probed) {
                OK(MPI_Probe(0, 0, pair, MPI_STATUS_IGNORE));
                EXPECT(class_of(MPI_Recv(room.at, rooms[i], MPI_INT, 0, 0, pair, MPI_STATUS_IGNORE)) == MPI_ERR_TRUNCATE);
                expect_next(TINY, 2, 0);
                continue;
            }
            OK(MPI_Irecv(room.at, rooms[i], MPI_INT, 0, 0, pair, &requests[0]));
            OK(MPI_Irecv(next.at, TINY, MPI_INT, 0, 0, pair, &requests[1]));
            /* With threads, Open MPI 4's own MPI_Waitall hangs on a request that has already failed. */
            if (rooms[i] == TINY) EXPECT(class_of(MPI_Wait(&requests[0], MPI_STATUS_IGNORE)) == MPI_ERR_TRUNCATE);
            else EXPECT(class_of(MPI_Waitall(2, requests, statuses)) == MPI_ERR_IN_STATUS && class_of(statuses[0].MPI_ERROR) == MPI_ERR_TRUNCATE);
            OK(MPI_Wait(&requests[1], MPI_STATUS_IGNORE));
            int *values = read_array(room);
            EXPECT(values[rooms[i]] == UNWRITTEN && holds(next, 2, TINY));
            free(values);
        }
}

static void cancels_and_frees(void) {
    FOR_EACH_LENGTH(n) {
        Array room = new_room(own, n);
        MPI_Request request;
        MPI_Status status;
        int cancelled;
        OK(MPI_Irecv(room.at, n, MPI_INT, !rank, 50, pair, &request));
        OK(MPI_Cancel(&request));
        OK(MPI_Wait(&request, &status));
        MPI_Test_cancelled(&status, &cancelled);
        EXPECT(cancelled && holds(room, 0, 0));
        if (rank == 0) request = isend_new(n, 3, 1), MPI_Request_free(&request);
        else expect_next(n, 3, 1);
        MPI_Barrier(pair);
    }
}

/* The receiver waits inside a call that the layer does not see, which cannot end before the send has. */
static void receiver_in_another_call(void) {
    Array array = new_array(own, LONG, rank ? UNWRITTEN : 1);
    MPI_Request request = MPI_REQUEST_NULL;
    MPI_Comm other;
    if (rank == 1) OK(MPI_Irecv(array.at, LONG, MPI_INT, 0, 0, pair, &request));
    MPI_Barrier(pair);
    if (rank == 0) OK(MPI_Send(array.at, LONG, MPI_INT, 1, 0, pair));
    if (rank == 0) fill(array, 2);
    MPI_Comm_split(pair, 0, 0, &other);
    OK(MPI_Wait(&request, MPI_STATUS_IGNORE));
    EXPECT(holds(array, rank ? 1 : 2, LONG));
    MPI_Comm_free(&other);
}

/* A program may free the datatype and the communicator of a receive that is pending. */
static void freed_handles(void) {
    MPI_Comm comm;
    MPI_Datatype type;
    MPI_Request request;
    Array array = new_array(own, LONG, rank ? UNWRITTEN : 1);
    MPI_Comm_dup(pair, &comm);
    MPI_Type_contiguous(LONG / 2, MPI_INT, &type);
    MPI_Type_commit(&type);
    OK(rank ? MPI_Irecv(array.at, 2, type, 0, 0, comm, &request) : MPI_Isend(array.at, 2, type, 1, 0, comm, &request));
    MPI_Type_free(&type), MPI_Comm_free(&comm);
    MPI_Type_vector(2, 1, 5, MPI_INT, &type);
    OK(MPI_Wait(&request, MPI_STATUS_IGNORE));
    EXPECT(holds(array, 1, LONG));
    MPI_Type_free(&type);
}

static int count_deletion(MPI_Datatype type, int key, void *count, void *extra) { return (void)type, (void)key, (void)extra, ++*(int *)count, MPI_SUCCESS; }

/* The sender frees its requests and never waits. What the layer keeps for a send shows in the life of its datatype. */
static void freed_sends_do_not_pile_up(void) {
    enum { MESSAGES = 8 };
    static int deleted;
    int key;
    deleted = 0;
    MPI_Type_create_keyval(MPI_TYPE_NULL_COPY_FN, count_deletion, &key, NULL);
    for (int i = 0; i < MESSAGES; i++) {
        MPI_Datatype type;
        MPI_Request request;
        MPI_Type_contiguous(SHORT, MPI_INT, &type);
        MPI_Type_commit(&type);
        MPI_Type_set_attr(type, key, &deleted);
        if (rank == 0) OK(MPI_Issend(new_array(own, SHORT, i).at, 1, type, 1, 0, pair, &request) ?: MPI_Request_free(&request));
        MPI_Type_free(&type);
        OWN(Barrier)(pair);
        if (rank == 1) expect_next(SHORT, i, 0);
        OWN(Barrier)(pair);
    }
    EXPECT(own == HOST || deleted >= MESSAGES / 2);
    MPI_Type_free_keyval(&key);
}

DELETE_CALLBACK(free_type, MPI_Type_free(value))

/* The MPI uses the handles again. */
static void handles_that_end_in_callbacks(void) {
    for (int n = LONG; n < LONG + 3; n++) {
        MPI_Datatype type;
        MPI_Request request;
        Array array = new_array(own, n, rank ? UNWRITTEN : 1);
        MPI_Type_contiguous(n, MPI_INT, &type);
        MPI_Type_commit(&type);
        OK(rank ? MPI_Irecv(array.at, 1, type, 0, 0, pair, &request) : MPI_Isend(array.at, 1, type, 1, 0, pair, &request));
        call_back(pair, wait_for_request, &request);
        call_back(pair, free_type, &type);
        EXPECT(holds(array, 1, n));
    }
}

/* The placeholder's usual length would end inside a double of this datatype. */
static void mixed_elements(void) {
    enum { ELEMENTS = LONG / 5 };
    MPI_Datatype fields, element;
    MPI_Type_create_struct(2, (int[]){2, 1}, (MPI_Aint[]){0, 16}, (MPI_Datatype[]){MPI_DOUBLE, MPI_INT}, &fields);
    MPI_Type_create_resized(fields, 0, rank ? 24 : 20, &element);
    MPI_Type_commit(&element);
    Array array = new_array(own, 6 * ELEMENTS, rank ? UNWRITTEN : 1);
    OK(rank ? MPI_Recv(array.at, ELEMENTS, element, 0, 0, pair, MPI_STATUS_IGNORE) : MPI_Send(array.at, ELEMENTS, element, 1, 0, pair));
    int *values = read_array(array);
    for (int i = 0; rank && i < array.length; i++) EXPECT(values[i] == (i % 6 == 5 ? UNWRITTEN : value_at(1, i / 6 * 5 + i % 6)));
    free(values), MPI_Type_free(&fields), MPI_Type_free(&element);
}

static void partitions(void) {
#ifdef HAS_MPI_4_CALLS
    enum { PARTS = 4, N = PARTS * 100 };
    /* Open MPI's first partitioned message needs every rank of the world. */
    if (size > 2) return;
    Array array = new_room(own, N);
    MPI_Request request;
    OK(rank ? MPI_Precv_init(array.at, PARTS, N / PARTS, MPI_INT, 0, 0, pair, MPI_INFO_NULL, &request)
            : MPI_Psend_init(array.at, PARTS, N / PARTS, MPI_INT, 1, 0, pair, MPI_INFO_NULL, &request));
    for (int run = 0; run < 2; run++) {
        OK(MPI_Start(&request));
        if (rank == 0) fill(array, run), MPI_Pready(3, request), MPI_Pready_range(0, 1, request), MPI_Pready_list(1, (int[]){2}, request);
        for (int arrived = rank == 0; !arrived;) OK(MPI_Parrived(request, 1, &arrived));
        int *values = read_array(array);
        EXPECT(values[N / PARTS] == value_at(run, N / PARTS));
        free(values);
        OK(MPI_Wait(&request, MPI_STATUS_IGNORE));
        EXPECT(holds(array, run, N));
    }
    OK(MPI_Request_free(&request));
#endif
}

static void large_counts(void) {
#if MPI_VERSION >= 4
    FOR_EACH_LENGTH(n) {
        Array out = new_array(own, n, rank), in = new_room(own, n);
        MPI_Request requests[2];
        MPI_Status statuses[2];
        MPI_Message message;
        OK(MPI_Sendrecv_c(out.at, n, MPI_INT, !rank, 0, in.at, n, MPI_INT, !rank, 0, pair, statuses));
        EXPECT(holds(in, !rank, n));
        OK(MPI_Issend_c(in.at, n, MPI_INT, !rank, 0, pair, &requests[0]));
        OK(MPI_Mprobe(!rank, 0, pair, &message, statuses));
        OK(MPI_Imrecv_c((out = new_room(own, n)).at, n, MPI_INT, &message, &requests[1]));
        for (int done = 0; !done;) OK(MPI_Request_get_status_all(2, requests, &done, statuses));
        EXPECT(holds(out, rank, n));
        OK(MPI_Waitall(2, requests, statuses));
        OK(rank ? MPI_Recv_c((in = new_room(own, n)).at, n, MPI_INT, 0, 0, pair, statuses) : MPI_Send_c(out.at, n, MPI_INT, 1, 0, pair));
        EXPECT(holds(in, !rank, n));
    }
#endif
}

/* One message of over 2 GiB in each way that the layer has. */
static void beyond_an_int(void) {
    enum { CHUNK = 1 << 20, CHUNKS = 513, N = CHUNK * CHUNKS };
    MPI_Datatype chunk;
    MPI_Status status;
    MPI_Type_contiguous(CHUNK, MPI_INT, &chunk);
    MPI_Type_commit(&chunk);
    Array array = {NULL, N, DEVICE};
    CU(cuMemAlloc_v2, &array.at, (N + GUARD_INTS) * sizeof(int), 0, 0);
    fill(array, rank);
    OK(rank ? MPI_Recv(array.at, CHUNKS, chunk, 0, 0, pair, &status) : MPI_Send(array.at, CHUNKS, chunk, 1, 0, pair));
    EXPECT(holds(array, 0, N) && (rank == 0 || describes(&status, 0, 0, N)));
    fill(array, rank);
    OK(MPI_Sendrecv_replace(array.at, CHUNKS, chunk, !rank, 0, !rank, 0, pair, &status));
    EXPECT(holds(array, !rank, N) && describes(&status, !rank, 0, N));
#if MPI_VERSION >= 4
    OK(MPI_Bcast_c(array.at, (MPI_Count)N * sizeof(int), MPI_BYTE, 0, pair));
    EXPECT(holds(array, 1, N));
    fill(array, rank);
    OK((rank ? MPI_Recv_c(array.at, (MPI_Count)N * sizeof(int), MPI_BYTE, 0, 0, pair, &status) : MPI_Send_c(array.at, (MPI_Count)N * sizeof(int), MPI_BYTE, 1, 0, pair)));
    EXPECT(holds(array, 0, N));
#endif
    MPI_Type_free(&chunk);
}

/* Every rank takes part, and on several nodes only some messages can be direct. */
static void ring(void) {
    MPI_Comm reversed;
    MPI_Comm_split(WORLD, 0, -rank, &reversed);
    int place = size - 1 - rank, from = (place + size - 1) % size;
    FOR_EACH_LENGTH(n) {
        Array in = new_room(DEVICE, n);
        MPI_Status status;
        MPI_Sendrecv(new_array(DEVICE, n, place).at, n, MPI_INT, (place + 1) % size, 0, in.at, n, MPI_INT, MPI_ANY_SOURCE, 0, reversed, &status);
        EXPECT(describes(&status, from, 0, n) && holds(in, from, n));
    }
    MPI_Comm_free(&reversed);
}

/* Nothing but MPI_Finalize completes these receives. There are more of them than the layer advances in one turn. */
enum { LAST_MESSAGES = 20 };

static void leave_receives_to_finalize(Array rooms[LAST_MESSAGES]) {
    MPI_Request request;
    for (int i = 0; i < LAST_MESSAGES && rank == 1; i++) {
        OK(MPI_Irecv((rooms[i] = new_room(HOST, LONG)).at, LONG, MPI_INT, 0, 0, pair, &request));
        OK(MPI_Request_free(&request));
    }
    OWN(Barrier)(pair);
    for (int i = 0; i < LAST_MESSAGES && rank == 0; i++) OK(MPI_Send(new_array(DEVICE, LONG, i).at, LONG, MPI_INT, 1, 0, pair));
    OWN(Barrier)(pair);
}

/* One thread's probes take messages out of the MPI's queue while the other receives. */
static void *exchange_often(void *tag_and_more) {
    const int tag = (intptr_t)tag_and_more;
    use_gpu();
    for (int i = 0; i < 10; i++, forget_arrays()) {
        const int n = i % 2 ? LONG : TINY;
        Array in = new_room(i / 2 % 2, n);
        MPI_Request request;
        MPI_Status status;
        OK(MPI_Isend(new_array(DEVICE, n, tag + i).at, n, MPI_INT, !rank, tag, pair, &request));
        if (tag) OK(MPI_Probe(!rank, tag, pair, &status));
        EXPECT(!tag || describes(&status, !rank, tag, n));
        OK(MPI_Recv(in.at, n, MPI_INT, !rank, tag, pair, MPI_STATUS_IGNORE));
        OK(MPI_Wait(&request, MPI_STATUS_IGNORE));
        EXPECT(holds(in, tag + i, n));
    }
    return NULL;
}

static void threads(void) {
    pthread_t thread;
    strcpy(context, "threads");
    pthread_create(&thread, NULL, exchange_often, (void *)1);
    exchange_often(0);
    pthread_join(thread, NULL);
}

#define CHECK(name) {#name, name}
static const struct {
    const char *name;
    void (*run)(void);
} checks[] = {CHECK(send_modes), CHECK(order_and_wildcards), CHECK(probes), CHECK(wait_families), CHECK(status_before_the_wait),
              CHECK(persistent_runs), CHECK(persistent_runs_ahead), CHECK(persistent_ends_during_the_call), CHECK(exchanges), CHECK(truncation),
              CHECK(cancels_and_frees), CHECK(receiver_in_another_call), CHECK(freed_handles), CHECK(handles_that_end_in_callbacks),
              CHECK(freed_sends_do_not_pile_up), CHECK(mixed_elements), CHECK(partitions), CHECK(large_counts)};

static void run_checks(int from, int to) {
    for (int i = 0; i < LENGTH(checks); i++) {
        snprintf(context, sizeof context, "%s, from memory %d to %d", checks[i].name, from, to);
        own = rank ? to : from;
        checks[i].run();
        MPI_Barrier(pair);
        forget_arrays();
    }
}

/* More messages wait than the buffer has units, so those of the checks go through the sidecar. */
static void with_a_full_bounce_buffer(void) {
    enum { WAITING = 66 };
    MPI_Request requests[WAITING];
    MPI_Comm other;
    int *memory;
    MPI_Comm_dup(pair, &other);
    CU(cuMemAlloc_v2, &memory, WAITING * (LONG + GUARD_INTS) * sizeof(int), 0, 0);
    for (int i = 0; i < WAITING && rank == 0; i++) {
        const Array a = {memory + i * (LONG + GUARD_INTS), LONG, DEVICE};
        fill(a, i);
        OK(MPI_Isend(a.at, LONG, MPI_INT, 1, i, other, &requests[i]));
    }
    run_checks(DEVICE, DEVICE);
    for (int i = WAITING - 1; i >= 0 && rank == 1; i--, forget_arrays()) {
        const Array room = new_room(i % 2, LONG);
        OK(MPI_Recv(room.at, LONG, MPI_INT, 0, i, other, MPI_STATUS_IGNORE));
        EXPECT(holds(room, i, LONG));
    }
    if (rank == 0) OK(MPI_Waitall(WAITING, requests, (MPI_Status[WAITING]){0}));
    MPI_Comm_free(&other);
}

int main(int argc, char **argv) {
    static char for_buffered_sends[1 << 20];
    const char *mode = argc > 1 ? argv[1] : "";
    start(strcmp(mode, "threads") == 0 ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE);
    MPI_Buffer_attach(for_buffered_sends, sizeof for_buffered_sends);
    MPI_Comm_split(WORLD, rank < 2 && strcmp(mode, "ring") != 0 ? 0 : MPI_UNDEFINED, 0, &pair);
    if (pair != MPI_COMM_NULL) MPI_Comm_set_errhandler(pair, MPI_ERRORS_RETURN);
    /* MPICH gives the error of an MPI_Waitall to these. */
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN), MPI_Comm_set_errhandler(MPI_COMM_SELF, MPI_ERRORS_RETURN);
    if (pair != MPI_COMM_NULL) {
        /* From a device to a rank that has not used one comes first. Once it has, under MPS it maps the sender's bounce buffer. */
        run_checks(DEVICE, HOST), run_checks(HOST, HOST), run_checks(HOST, DEVICE), run_checks(DEVICE, DEVICE), run_checks(DEVICE, HOST);
        with_a_full_bounce_buffer();
    }
    if (strcmp(mode, "threads") == 0 && pair != MPI_COMM_NULL) threads();
    if (strcmp(mode, "huge") == 0 && pair != MPI_COMM_NULL) strcpy(context, "beyond an int"), beyond_an_int();
    strcpy(context, "ring");
    ring();
    strcpy(context, "receives left to MPI_Finalize");
    Array rooms[LAST_MESSAGES];
    if (pair != MPI_COMM_NULL) leave_receives_to_finalize(rooms);
    OK(MPI_Finalize());
    for (int i = 0; i < LAST_MESSAGES && pair != MPI_COMM_NULL && rank == 1; i++) EXPECT(holds(rooms[i], i, LONG));
    printf("rank %d passed\n", rank);
    return 0;
}
