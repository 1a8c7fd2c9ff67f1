/* Joining an MPI, for every benchmark. Its errors end the job. */
#define OMPI_SKIP_MPICXX
#include <mpi.h>

#include "../team.h"

static inline void open_side(void) {
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    join_team();
}

static inline void close_side(void) { MPI_Finalize(); }
