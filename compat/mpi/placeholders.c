/* The commsvc communicator of this node's ranks, on which direct messages travel, and the placeholders that name them. */
#include "collectives.h"

#include <sys/random.h>

static MPI_Comm node = MPI_COMM_NULL;
static MPI_Group node_group = MPI_GROUP_NULL;
static commsvc_comm_t on_commsvc;
static Placeholder pattern = {.unit = NOT_BOUNCED};

/* A send may be the first call that needs the sidecar, and cannot wait for its receiver to join. So that happens now. */
int start_placeholders(void) {
    int drivers = driver_current_context != NULL, size = 0;
    int result = PMPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &node) ?: PMPI_Comm_group(node, &node_group)
              ?: PMPI_Comm_rank(node, &pattern.sender) ?: PMPI_Comm_size(node, &size) ?: NEXT(Allreduce)(MPI_IN_PLACE, &drivers, 1, MPI_INT, MPI_SUM, node);
    if (result || drivers < size) return result;
    if (getrandom(pattern.key, sizeof pattern.key, 0) != sizeof pattern.key) abort_job("the system gives no random bytes");
    result = PMPI_Comm_set_name(node, "MPI's messages within the node") ?: NEXT(Bcast)(pattern.key, sizeof pattern.key, MPI_BYTE, 0, node)
          ?: join_commsvc(node, "device messages go through the host", &on_commsvc);
    if ((layer.direct = on_commsvc != NULL)) result = result ?: start_bounce_buffers(node, pattern.sender, size) ?: start_probes();
    return result;
}

int stop_placeholders(void) {
    int result = MPI_SUCCESS;
    if (layer.direct) {
        /* After the first barrier every send has been made, and a receive whose request was freed fetches its data. After the
         * second, a send that still waits has been truncated, or was never received. */
        for (int i = 0; i < 2 && !result; i++) result = NEXT(Barrier)(node), finish_arrived_operations();
        cancel_pending_operations();
        stop_probes();
        result = from_commsvc(library.comm_free(&on_commsvc)) ?: result;
        layer.direct = false;
    }
    PMPI_Group_free(&node_group);
    NEXT(Comm_free)(&node);
    return result;
}

bool is_within_node(MPI_Comm comm) {
    MPI_Group group, outside;
    int count = 1;
    if (PMPI_Comm_group(comm, &group)) return false;
    if (!PMPI_Group_difference(group, node_group, &outside)) PMPI_Group_size(outside, &count);
    if (count) PMPI_Group_free(&outside);
    PMPI_Group_free(&group);
    return count == 0;
}

/* MPICH fails a receive that ends within a predefined element. The receiver's datatype has the signature of the
 * sender's, unless the sender's data is packed. */
static bool fits_signature(MPI_Datatype type) {
    MPI_Status status = {0};
    int elements = MPI_UNDEFINED;
    set_status(&status, 0, 0, PLACEHOLDER_BYTES, false);
    return type != MPI_PACKED && !PMPI_Get_elements(&status, type, &elements) && elements != MPI_UNDEFINED;
}

/* A short send is staged if its bounce buffer is full, but a persistent request cannot change its length. A probe may complete the
 * synchronous send of a placeholder, which is a price too high for what a short one gains. */
static bool gains_from_placeholder(const Message *send, const Block *block) {
    enum { QUICKER_STAGED_BYTES = 1 << 10 };
    if (bytes_of(block) > SHORT_BYTES) return is_describable(block);
    return bytes_of(block) > QUICKER_STAGED_BYTES && !send->persistent && send->verb != SYNCHRONOUS;
}

int placeholder_receiver(const Message *send, const Block *block) {
    int inter, size = 0, receiver = MPI_UNDEFINED;
    MPI_Group group;
    if (!layer.direct || !send->device || send->copied || send->verb == BUFFERED || !gains_from_placeholder(send, block) ||
        !fits_signature(send->type) || PMPI_Comm_test_inter(send->comm, &inter) || (inter ? PMPI_Comm_remote_group : PMPI_Comm_group)(send->comm, &group))
        return -1;
    PMPI_Group_size(group, &size);
    if (send->peer >= 0 && send->peer < size) PMPI_Group_translate_ranks(group, 1, &send->peer, node_group, &receiver);
    PMPI_Group_free(&group);
    return receiver == MPI_UNDEFINED ? -1 : receiver;
}

Placeholder new_placeholder(size_t bytes) {
    static atomic_uint serial;
    Placeholder made = pattern;
    made.bytes = bytes, made.tag = serial++ & INT32_MAX;
    return made;
}

bool is_placeholder(const Placeholder *candidate) { return layer.direct && memcmp(candidate->key, pattern.key, sizeof pattern.key) == 0; }

Route direct_route(Verb verb, int peer, int tag) { return (Route){on_commsvc, verb, peer, tag, COMMSVC_BLOCKING, false}; }
