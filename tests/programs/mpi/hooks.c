/* Preloaded after the layer, this lets a test stop a thread between the layer's code and the MPI's. It also refuses the layer its
 * shared memory, if $UNSHARED is set. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <mpi.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

void (*_Atomic before_probe)(void), (*_Atomic before_recv)(void), (*_Atomic after_waitall)(void);

#define NEXT(name) ((__typeof__(name) *)dlsym(RTLD_NEXT, #name))

/* A hook runs once. */
static void run(void (*_Atomic *hook)(void)) {
    void (*function)(void) = atomic_exchange(hook, NULL);
    if (function) function();
}

int PMPI_Probe(int source, int tag, MPI_Comm comm, MPI_Status *status) {
    run(&before_probe);
    return NEXT(PMPI_Probe)(source, tag, comm, status);
}

int PMPI_Recv(void *buf, int count, MPI_Datatype type, int source, int tag, MPI_Comm comm, MPI_Status *status) {
    run(&before_recv);
    return NEXT(PMPI_Recv)(buf, count, type, source, tag, comm, status);
}

int PMPI_Waitall(int count, MPI_Request requests[], MPI_Status *statuses) {
    const int result = NEXT(PMPI_Waitall)(count, requests, statuses);
    run(&after_waitall);
    return result;
}

int memfd_create(const char *name, unsigned flags) { return getenv("UNSHARED") && strcmp(name, "commsvc-mpi") == 0 ? -1 : NEXT(memfd_create)(name, flags); }
