/* commsvc_mpi.h, as C99 and as C++17. */
#include <commsvc_mpi.h>

#include "../check.h"

static int rank, size;

static void ranks_keep_their_order(void) {
    MPI_Comm reversed;
    commsvc_comm_t comm;
    commsvc_stream_t stream;
    char name[COMMSVC_MAX_NAME];
    int32_t first = rank;
    MPI_Comm_split(MPI_COMM_WORLD, 0, -rank, &reversed);
    MPI_Comm_set_name(reversed, "reversed");
    OK(commsvc_comm_from_mpi(reversed, NULL, &comm));
    MPI_Comm_free(&reversed);
    OK(commsvc_comm_get_name(comm, name, sizeof name));
    EXPECT(rank_in(comm) == size - 1 - rank && size_of(comm) == size && strcmp(name, "reversed") == 0);
    OK(commsvc_stream_create(&stream));
    OK(commsvc_bcast(&first, 1, COMMSVC_INT32, 0, comm, stream));
    OK(commsvc_stream_destroy(&stream));
    EXPECT(first == size - 1);
    OK(commsvc_comm_free(&comm));
}

static void refusals(void) {
    MPI_Comm half, inter;
    commsvc_comm_t comm;
    commsvc_config_t config = COMMSVC_CONFIG_INIT;
    FAILS(commsvc_comm_from_mpi(MPI_COMM_NULL, NULL, &comm), COMMSVC_ERR_ARG, "MPI_COMM_NULL");
    FAILS(commsvc_comm_from_mpi(MPI_COMM_WORLD, NULL, NULL), COMMSVC_ERR_ARG, "NULL");
    if (rank == 1) config.size = 1;
    FAILS(commsvc_comm_from_mpi(MPI_COMM_WORLD, &config, &comm), COMMSVC_ERR_ARG, rank == 1 ? "size" : "rank 1 of the MPI");
    EXPECT(comm == COMMSVC_COMM_NULL);

    MPI_Comm_split(MPI_COMM_WORLD, rank % 2, 0, &half);
    MPI_Intercomm_create(half, 0, MPI_COMM_WORLD, 1 - rank % 2, 0, &inter);
    FAILS(commsvc_comm_from_mpi(inter, NULL, &comm), COMMSVC_ERR_UNSUPPORTED, "intercommunicator");
    MPI_Comm_free(&inter);
    MPI_Comm_free(&half);
}

static void progress(commsvc_comm_t comm) {
    MPI_Request request = MPI_REQUEST_NULL;
    int value = rank;
    OK(commsvc_set_progress_hook(commsvc_mpi_progress, NULL));
    /* If the layer is preloaded, this must leave the hook as it is. */
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == 0) MPI_Irecv(&value, 1, MPI_INT, 1, 0, MPI_COMM_WORLD, &request);
    if (rank == 1) MPI_Ssend(&value, 1, MPI_INT, 0, 0, MPI_COMM_WORLD);
    OK(commsvc_barrier(comm, COMMSVC_BLOCKING));
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    EXPECT(value == (rank ? rank : 1));
}

int main(int argc, char **argv) {
    commsvc_comm_t world;
    FAILS(commsvc_comm_from_mpi(MPI_COMM_WORLD, NULL, &world), COMMSVC_ERR_ARG, "MPI_Init");
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    ranks_keep_their_order();
    refusals();
    OK(commsvc_comm_from_mpi(MPI_COMM_WORLD, NULL, &world));
    progress(world);
    MPI_Finalize();
    OK(commsvc_barrier(world, COMMSVC_BLOCKING));
    OK(commsvc_comm_free(&world));
    printf("rank %d passed\n", rank);
    return 0;
}
