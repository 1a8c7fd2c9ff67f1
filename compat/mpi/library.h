/* libcommsvc, loaded at its first use: launchers and shells get this layer preloaded too, and must not
 * get a Go runtime with it. */
#ifndef LIBRARY_H
#define LIBRARY_H
#include <commsvc.h>
#include <stdbool.h>

#define LIBRARY_FUNCTIONS(F)                                                                                 \
    F(last_error) F(set_last_error) F(set_progress_hook) F(get_progress_hook)                                \
    F(memory_kind) F(type_hvector) F(type_free) F(rendezvous_create) F(sendrecv) F(comm_set_timeout)         \
    F(comm_join) F(comm_set_name) F(comm_free) F(group_start) F(group_end) F(group_discard) F(group_depth)   \
    F(barrier) F(bcast) F(reduce) F(allreduce) F(scan) F(exscan) F(reduce_scatter) F(reduce_scatterv)        \
    F(gather) F(gatherv) F(scatter) F(scatterv) F(allgather) F(allgatherv) F(alltoall) F(alltoallv)

#define LIBRARY_FIELD(name) __typeof__(commsvc_##name) *name;
extern struct Library {
    LIBRARY_FUNCTIONS(LIBRARY_FIELD)
} library;

/* Returns NULL, or why the library cannot be loaded. */
const char *load_library(void);

/* For commsvc_mpi.h. */
#define commsvc_set_last_error library.set_last_error
#define commsvc_rendezvous_create library.rendezvous_create
#define commsvc_comm_join library.comm_join
#define commsvc_comm_set_name library.comm_set_name
#define commsvc_comm_free library.comm_free
#include <commsvc_mpi.h>

#endif
