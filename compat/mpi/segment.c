/* Anonymous memory that the ranks of a node share. Rank 0 makes it, and the others open it through /proc. */
#include "layer.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

typedef struct {
    char path[48];
    dev_t device;
    ino_t inode;
} Name;

/* To exceed the limit on files would raise a signal. */
static int create(size_t bytes, Name *name) {
    struct rlimit limit;
    struct stat file;
    const int fd = getrlimit(RLIMIT_FSIZE, &limit) || limit.rlim_cur < bytes ? -1 : memfd_create("commsvc-mpi", MFD_CLOEXEC);
    if (fd < 0 || ftruncate(fd, bytes) || fstat(fd, &file)) return fd;
    snprintf(name->path, sizeof name->path, "/proc/%d/fd/%d", getpid(), fd);
    name->device = file.st_dev, name->inode = file.st_ino;
    return fd;
}

/* In another namespace of processes the path means another file. */
static void *map(size_t bytes, const Name *name) {
    struct stat file;
    const int fd = stat(name->path, &file) || file.st_dev != name->device || file.st_ino != name->inode ? -1 : open(name->path, O_RDWR | O_CLOEXEC);
    if (fd < 0) return MAP_FAILED;
    void *at = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    close(fd);
    return at;
}

int share_segment(MPI_Comm node, size_t bytes, void **segment) {
    Name name = {0};
    int rank = 0;
    PMPI_Comm_rank(node, &rank);
    const int fd = rank == 0 ? create(bytes, &name) : -1;
    int result = NEXT(Bcast)(&name, sizeof name, MPI_BYTE, 0, node);
    void *at = map(bytes, &name);
    int shared = at != MAP_FAILED;
    result = result ?: NEXT(Allreduce)(MPI_IN_PLACE, &shared, 1, MPI_INT, MPI_LAND, node);
    if (fd >= 0) close(fd);
    if (at != MAP_FAILED && !shared) munmap(at, bytes);
    *segment = shared ? at : NULL;
    return result;
}
