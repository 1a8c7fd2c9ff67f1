/* A rank whose standard streams are closed, and whose limit of open files is low. The argument says whether they are
 * closed "before" the library is loaded, or "after". */
#include "job.h"

#include <fcntl.h>
#include <sys/resource.h>

enum { KEPT_OUTPUT = 50, OPEN_FILES = 200, COUNT = 1 << 16 };

static void close_standard_streams(void) {
    for (int fd = 0; fd < 3; fd++) close(fd);
}

/* Failures go to the kept copy of standard output, since descriptor 1 is under test. */
static void expect(bool condition, const char *what) {
    if (!condition) dprintf(KEPT_OUTPUT, "not true: %s\n%s\n", what, commsvc_last_error()), _exit(1);
}

static void expect_still_closed(const char *when) {
    /* A thread of the library may be holding a placeholder for a moment, which cannot be read or written. */
    for (int fd = 0; fd < 3; fd++)
        for (int flags, tries = 0; (flags = fcntl(fd, F_GETFL)) >= 0; usleep(1000)) expect(flags & O_PATH && ++tries < 60000, when);
}

int main(int argc, char *argv[]) {
    struct rlimit limit;
    getrlimit(RLIMIT_NOFILE, &limit);
    if (argc == 2) {
        dup2(STDOUT_FILENO, KEPT_OUTPUT);
        limit.rlim_cur = OPEN_FILES;
        setrlimit(RLIMIT_NOFILE, &limit);
        if (!strcmp(argv[1], "before")) close_standard_streams();
        execl(argv[0], argv[0], argv[1], "again", (char *)NULL);
        return 1;
    }
    if (!strcmp(argv[1], "after")) close_standard_streams();
    expect_still_closed("0 to 2 are closed after loading");
    expect(limit.rlim_cur == OPEN_FILES, "loading keeps the limit of open files");

    int32_t *in, *out;
    expect(!commsvc_init(&world), "init");
    expect(!commsvc_alloc(COUNT * sizeof *in, COMMSVC_MEMORY_HOST, (void **)&in), "alloc");
    expect(!commsvc_alloc(COUNT * sizeof *out, COMMSVC_MEMORY_HOST, (void **)&out), "alloc");
    for (int i = 0; i < COUNT; i++) in[i] = 1;
    printf("This line must not reach a buffer.\n");
    fprintf(stderr, "Nor must this one.\n");
    fflush(stdout);
    expect(!commsvc_allreduce(in, out, COUNT, COMMSVC_INT32, COMMSVC_SUM, world, COMMSVC_BLOCKING), "allreduce");
    for (int i = 0; i < COUNT; i++) expect(out[i] == 2, "the sum is 2");
    expect_still_closed("0 to 2 are closed after an operation");
    getrlimit(RLIMIT_NOFILE, &limit);
    expect(limit.rlim_cur == OPEN_FILES, "an operation keeps the limit of open files");

    dup2(KEPT_OUTPUT, STDOUT_FILENO);
    return passed(rank_in(world));
}
