/* The ways in which a program may complete its requests. */
#ifndef COMPLETION_H
#define COMPLETION_H
#include "arrays.h"

/* One call of a family, which gives the indices that it has completed. */
static int complete_some(int family, int count, MPI_Request requests[], int indices[], MPI_Status statuses[]) {
    int done = 1;
    switch (family) {
    case 0: OK(MPI_Waitany(count, requests, indices, statuses)); return 1;
    case 1: OK(MPI_Testany(count, requests, indices, &done, statuses)); return done;
    case 2: OK(MPI_Waitsome(count, requests, &done, indices, statuses)); return done;
    case 3: OK(MPI_Testsome(count, requests, &done, indices, statuses)); return done;
    }
    for (int i = 0; i < count; i++) indices[i] = i;
    OK(MPI_Testall(count, requests, &done, statuses));
    return done ? count : 0;
}

/* As tail calls, these return into the MPI, like the calls that it makes itself. */
#define DELETE_CALLBACK(name, ...) \
    __attribute__((optimize("O2"))) static int name(MPI_Comm comm, int key, void *value, void *extra) { return (void)comm, (void)key, (void)extra, __VA_ARGS__; }
DELETE_CALLBACK(wait_for_request, MPI_Wait(value, MPI_STATUS_IGNORE))

static void call_back(MPI_Comm comm, MPI_Comm_delete_attr_function *callback, void *value) {
    int key;
    MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, callback, &key, NULL);
    MPI_Comm_set_attr(comm, key, value);
    OK(MPI_Comm_delete_attr(comm, key));
    MPI_Comm_free_keyval(&key);
}

#endif
