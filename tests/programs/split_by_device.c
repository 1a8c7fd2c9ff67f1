/* Ranks take the GPUs in turn, and find those that share theirs. Run with five ranks. */
#include "driver.h"

static void expect_split(commsvc_comm_t parent, int devices) {
    commsvc_comm_t comm;
    int rank = rank_in(parent);
    int32_t first = rank;
    OK(commsvc_comm_split_type(parent, COMMSVC_SPLIT_DEVICE, 0, &comm));
    EXPECT(rank_in(comm) == rank / devices && size_of(comm) == (size_of(parent) - 1 - rank % devices) / devices + 1);
    OK(commsvc_bcast(&first, 1, COMMSVC_INT32, 0, comm, COMMSVC_BLOCKING));
    EXPECT(first == rank % devices);
    OK(commsvc_comm_free(&comm));
}

int main(void) {
    commsvc_comm_t world, configured, comm;
    int devices = device_count(), fewer = (devices + 1) / 2;
    OK(commsvc_init(&world));
    int rank = rank_in(world), size = size_of(world);

    /* A rank with no GPU is left out. */
    if (rank > 0) use_device(0);
    OK(commsvc_comm_split_type(world, COMMSVC_SPLIT_DEVICE, 0, &comm));
    EXPECT(rank > 0 ? size_of(comm) == size - 1 : comm == COMMSVC_COMM_NULL);
    if (comm) OK(commsvc_comm_free(&comm));

    use_device(rank % devices);
    expect_split(world, devices);

    /* The configuration comes before the context. */
    commsvc_config_t config = COMMSVC_CONFIG_INIT;
    config.device = rank % fewer;
    config.rendezvous = rendezvous_of(world);
    OK(commsvc_comm_join("configured", rank, size, &config, &configured));
    expect_split(configured, fewer);
    OK(commsvc_comm_free(&configured));
    return passed(rank);
}
