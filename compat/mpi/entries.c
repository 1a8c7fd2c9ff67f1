/* The functions that the layer takes over. Ranks may mix the two forms of one, so both are. */
#include "layer.h"

#define NUMBERS(array) {array, sizeof *(array)}

#define ENTRY(name) MPI_##name
#define NEXT(name) PMPI_##name
#define COUNT int
#define DISPL int
#include "entries.h"

#if MPI_VERSION >= 4
#define ENTRY(name) MPI_##name##_c
#define NEXT(name) PMPI_##name##_c
#define COUNT MPI_Count
#define DISPL MPI_Aint
#include "entries.h"
#endif

int MPI_Barrier(MPI_Comm mpi) {
    Call c = {.name = __func__, .kind = BARRIER, .mpi = mpi};
    return taken(&c) ? c.result : passed(&c, PMPI_Barrier(mpi));
}
