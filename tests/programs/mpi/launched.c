/* Uses a launcher for both libraries: commsvc_init comes before MPI_Init, or with an argument after it. */
#include <commsvc_mpi.h>

#include "../check.h"

static void sum_on(commsvc_comm_t comm) {
    int32_t one = 1, sum = 0;
    OK(commsvc_allreduce(&one, &sum, 1, COMMSVC_INT32, COMMSVC_SUM, comm, COMMSVC_BLOCKING));
    EXPECT(sum == size_of(comm) && *rendezvous_of(comm));
}

int main(int argc, char **argv) {
    commsvc_comm_t world, copy;
    int one = 1, sum = 0;
    int early = argc == 1, refused = early && getenv("PMIX_NAMESPACE");
    if (refused) FAILS(commsvc_init(&world), COMMSVC_ERR_SYSTEM, "between MPI_Init and MPI_Finalize");
    else if (early) OK(commsvc_init(&world));
    MPI_Init(&argc, &argv);
    if (!early || refused) OK(commsvc_init(&world));
    sum_on(world);
    OK(commsvc_finalize());
    OK(commsvc_init(&world));
    OK(commsvc_comm_from_mpi(MPI_COMM_WORLD, NULL, &copy));
    sum_on(copy);
    OK(commsvc_comm_free(&copy));
    MPI_Allreduce(&one, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    EXPECT(sum == size_of(world));
    MPI_Finalize();
    return passed(rank_in(world));
}
