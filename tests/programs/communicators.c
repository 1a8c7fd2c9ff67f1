/* Names, splits by what ranks share, and endpoints that one thread drives. Run with three ranks. */
#include "check.h"

enum { N = 3, ENDPOINTS = 5 };
static const commsvc_stream_t now = COMMSVC_BLOCKING;
static const commsvc_datatype_t T = COMMSVC_INT32;
static commsvc_comm_t world;
static int rank;

static const char *name_of(commsvc_comm_t comm) {
    static char name[COMMSVC_MAX_NAME];
    OK(commsvc_comm_get_name(comm, name, sizeof name));
    return name;
}

static void names(void) {
    commsvc_comm_t comm;
    char text[COMMSVC_MAX_NAME + 1] = {0};
    OK(commsvc_comm_dup(world, &comm));
    EXPECT(strcmp(name_of(world), "world") == 0);
    EXPECT(strstr(name_of(comm), "world") && strcmp(name_of(comm), "world") != 0);
    FAILS(commsvc_comm_get_name(world, text, 5), COMMSVC_ERR_ARG, "");
    OK(commsvc_comm_get_name(world, text, 6));
    FAILS(commsvc_comm_get_name(world, NULL, 6), COMMSVC_ERR_ARG, "NULL");
    FAILS(commsvc_comm_set_name(comm, NULL), COMMSVC_ERR_ARG, "NULL");
    memset(text, 'n', COMMSVC_MAX_NAME);
    FAILS(commsvc_comm_set_name(comm, text), COMMSVC_ERR_ARG, "255");
    OK(commsvc_comm_set_name(comm, text + 1));
    EXPECT(strcmp(name_of(comm), text + 1) == 0);

    /* Each rank has its own, and a failure stays away from the parent. */
    const char *mine = rank == 0 ? "halo" : "edge";
    OK(commsvc_comm_set_name(comm, mine));
    FAILS(commsvc_bcast(text, 1, COMMSVC_BYTE, rank, comm, now), COMMSVC_ERR_MISMATCH, mine);
    OK(commsvc_comm_free(&comm));
    OK(commsvc_barrier(world, now));
}

static void split_by_type(void) {
    commsvc_comm_t comm;
    OK(commsvc_comm_split_type(world, COMMSVC_SPLIT_NODE, -rank, &comm));
    const int here = atoi(getenv("LOCAL_WORLD_SIZE")), place = atoi(getenv("LOCAL_RANK")), first = rank - place;
    EXPECT(size_of(comm) == here && rank_in(comm) == here - 1 - place && !*rendezvous_of(comm));
    OK(commsvc_comm_free(&comm));
    OK(commsvc_comm_split_type(world, rank == 1 ? COMMSVC_UNDEFINED : COMMSVC_SPLIT_NODE, 0, &comm));
    const int without = first <= 1 && 1 < first + here;
    EXPECT(rank == 1 ? comm == COMMSVC_COMM_NULL : size_of(comm) == here - without && rank_in(comm) == place - (without && rank > 1));
    if (comm) OK(commsvc_comm_free(&comm));
    comm = world;
    OK(commsvc_comm_split_type(world, COMMSVC_SPLIT_DEVICE, 0, &comm));
    EXPECT(comm == COMMSVC_COMM_NULL);
}

static void child_outlives_parent(void) {
    commsvc_comm_t parent, child;
    OK(commsvc_comm_dup(world, &parent));
    OK(commsvc_comm_dup(parent, &child));
    OK(commsvc_barrier(world, now));
    OK(commsvc_comm_abort(parent));
    OK(commsvc_comm_free(&parent));
    OK(commsvc_barrier(child, now));
    OK(commsvc_comm_free(&child));
}

static void one_thread_drives_endpoints(commsvc_stream_t stream) {
    const int counts[N] = {3, 0, 2}, firsts[N] = {0, 3, 3}, count = counts[rank];
    commsvc_comm_t all[3], halves[3];
    int32_t ids[3], sums[3], left[3], half_sums[3];
    OK(commsvc_comm_create_endpoints(world, count, count ? all : NULL));
    OK(commsvc_group_start());
    for (int i = 0; i < count; i++) {
        ids[i] = rank_in(all[i]);
        EXPECT(ids[i] == firsts[rank] + i && size_of(all[i]) == ENDPOINTS);
        OK(commsvc_allreduce(&ids[i], &sums[i], 1, T, COMMSVC_SUM, all[i], stream));
        OK(commsvc_ssend(&ids[i], 1, T, (ids[i] + 1) % ENDPOINTS, 0, all[i], stream));
        OK(commsvc_recv(&left[i], 1, T, COMMSVC_ANY_SOURCE, 0, all[i], NULL, stream));
        OK(commsvc_comm_split(all[i], ids[i] % 2, -ids[i], &halves[i]));
    }
    OK(commsvc_group_end());

    /* Each goes while its siblings stay. */
    for (int i = 0; i < count; i++) {
        OK(commsvc_comm_free(&all[i]));
        EXPECT(sums[i] == 10 && left[i] == (ids[i] + ENDPOINTS - 1) % ENDPOINTS);
    }
    OK(commsvc_group_start());
    for (int i = 0; i < count; i++) OK(commsvc_allreduce(&ids[i], &half_sums[i], 1, T, COMMSVC_SUM, halves[i], stream));
    OK(commsvc_group_end());
    for (int i = count - 1; i >= 0; i--) {
        EXPECT(size_of(halves[i]) == 3 - ids[i] % 2 && rank_in(halves[i]) == (ENDPOINTS - 1 - ids[i]) / 2);
        OK(commsvc_comm_free(&halves[i]));
        EXPECT(half_sums[i] == (ids[i] % 2 ? 4 : 6));
    }
}

static void siblings_go_on_after_a_free(void) {
    commsvc_comm_t all[3];
    int32_t got = -1, value = 8;
    OK(commsvc_comm_create_endpoints(world, rank == 2 ? 3 : 0, all));
    if (rank != 2) return;
    OK(commsvc_comm_free(&all[1]));
    OK(commsvc_send(&value, 1, T, 2, 0, all[0], now));
    OK(commsvc_comm_free(&all[0]));
    OK(commsvc_recv(&got, 1, T, 0, 0, all[2], NULL, now));
    EXPECT(got == value);
    OK(commsvc_comm_free(&all[2]));
}

int main(void) {
    commsvc_stream_t stream;
    OK(commsvc_init(&world));
    OK(commsvc_stream_create(&stream));
    rank = rank_in(world);
    names();
    split_by_type();
    child_outlives_parent();
    one_thread_drives_endpoints(now);
    one_thread_drives_endpoints(stream);
    siblings_go_on_after_a_free();
    OK(commsvc_comm_create_endpoints(world, 0, NULL));
    OK(commsvc_stream_destroy(&stream));
    return passed(rank);
}
