// Times a step: a tiny kernel on each rank's stream, then a float32 all-reduce, or a send and a receive
// around a ring. SIDE is a file of sides/, which does those with one library.
#include <cstring>

#include "device.cuh"
#include SIDE

static Lane<float> *lane;

static void allreduce_steps(size_t bytes, int steps) {
    while (steps--) {
        lane->begin_step();
        allreduce(lane->in, lane->out, bytes / sizeof(float), lane->stream);
    }
    lane->finish();
}

static int left() { return (rank + ranks - 1) % ranks; }

static void ring_steps(size_t bytes, int steps) {
    while (steps--) {
        lane->begin_step();
        sendrecv(lane->in, (rank + 1) % ranks, lane->out, left(), bytes / sizeof(float), lane->stream);
    }
    lane->finish();
}

// The arguments name the workloads.
int main(int argc, char **argv) {
    check(cudaFree(nullptr));
    open_side();
    lane = new Lane<float>(rank);
    for (int i = 1; i < argc; i++) {
        bool ring = strcmp(argv[i], "ring") == 0;
        for (size_t bytes : sizes) {
            double time = measure(ring ? ring_steps : allreduce_steps, bytes, round_micros);
            lane->expect(lane->out, bytes / sizeof(float), ring ? Sum{left(), 1, 0} : Sum{0, ranks, 0});
            report(argv[i], bytes, time);
        }
    }
    close_side();
}
