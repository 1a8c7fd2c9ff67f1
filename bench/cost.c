/* Measures what a rank costs: its time to join, its memory, and the sidecar's time and memory. */
#define _GNU_SOURCE
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>

#include "sides/join_commsvc.h"

static double resident_kib(int pid) {
    char path[64], line[256];
    double kib = 0;
    snprintf(path, sizeof path, "/proc/%d/status", pid);
    FILE *file = fopen(path, "r");
    while (file && fgets(line, sizeof line, file)) sscanf(line, "VmRSS: %lf", &kib);
    if (!file || fclose(file)) fail("cannot read a process's status");
    return kib;
}

static double cpu_micros(int pid) {
    clockid_t clock;
    struct timespec t;
    if (clock_getcpuclockid(pid, &clock) || clock_gettime(clock, &t)) fail("cannot read the sidecar's clock");
    return (double)t.tv_sec * 1e6 + (double)t.tv_nsec / 1e3;
}

static int pid_behind(const char *path) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    struct ucred peer;
    socklen_t length = sizeof peer;
    strncpy(address.sun_path, path, sizeof address.sun_path - 1);
    int fd = socket(AF_UNIX, SOCK_SEQPACKET, 0);
    if (connect(fd, (struct sockaddr *)&address, sizeof address) || getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &length))
        fail("cannot reach the sidecar");
    close(fd);
    return peer.pid;
}

static double time_join_alone(const char *name) {
    commsvc_comm_t comm;
    double start = micros();
    ok(commsvc_comm_join(name, 0, 1, NULL, &comm));
    double time = micros() - start;
    ok(commsvc_comm_free(&comm));
    return time;
}

/* As requests, so that the sidecar runs them. They come in bursts, so that it has little time to poll. */
static void allreduce_steps(size_t bytes, int steps) {
    enum { BURST = 64 };
    static float *in, *out;
    commsvc_request_t requests[BURST];
    if (!in) ok(commsvc_alloc(bytes * (1 + BURST), COMMSVC_MEMORY_HOST, (void **)&in));
    for (out = in + bytes / sizeof *in, *in = (float)rank; steps > 0; steps -= BURST) {
        for (size_t i = 0; i < BURST; i++)
            ok(commsvc_iallreduce(in, out + i * bytes / sizeof *in, bytes / sizeof *in, COMMSVC_FLOAT32, COMMSVC_SUM, world,
                                  COMMSVC_BLOCKING, &requests[i]));
        ok(commsvc_waitall(BURST, requests, NULL, COMMSVC_BLOCKING));
        if (*out != (float)(ranks * (ranks - 1) / 2)) fail("WRONG RESULT");
    }
}

int main(void) {
    enum { STEPS = 640 };
    char socket_path[100];
    rank = atoi(getenv("RANK"));
    ranks = atoi(getenv("WORLD_SIZE"));
    join_team();
    /* A sidecar of its own, which is not running yet. */
    snprintf(socket_path, sizeof socket_path, "%s.socket", getenv("BENCH_TEAM"));
    setenv("COMMSVC_SOCKET", socket_path, 1);
    meet();
    int sidecar = 0;
    double empty = 0;
    if (rank == 0) {
        report("join_starting_the_sidecar", 0, time_join_alone("first"));
        report("join", 0, time_join_alone("second"));
        empty = resident_kib(sidecar = pid_behind(socket_path));
    }
    /* The others must not take the cores meanwhile. */
    if (rank == 0) team->note[0] = 1;
    while (!*(volatile char *)team->note) usleep(100000);
    ok(commsvc_init(&world));
    report("idle_rank_kib", 0, most(resident_kib(getpid())));
    allreduce_steps(256, STEPS);
    double before = rank == 0 ? cpu_micros(sidecar) : 0;
    allreduce_steps(256, STEPS);
    if (rank == 0) {
        report("sidecar_cpu_a_rank_and_operation", 256, (cpu_micros(sidecar) - before) / STEPS / ranks);
        report("sidecar_kib_a_rank", 0, (resident_kib(sidecar) - empty) / ranks);
    }
    ok(commsvc_barrier(world, COMMSVC_BLOCKING));
    close_side();
}
