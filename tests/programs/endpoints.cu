// Sixteen endpoints in each process, with more streams than the driver has hardware queues. Between
// calls they launch kernels for the first time and free memory, both of which block while any
// stream of the process waits. Nothing is synchronised before the end.
//
//   program threads|groups plain|pooled
#include <cuda_runtime.h>
#include <pthread.h>

#include <array>
#include <atomic>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "check.h"

static void cuda(cudaError_t code, int line) {
    if (code != cudaSuccess) printf("%s:%d: %s\n", __FILE__, line, cudaGetErrorString(code)), exit(1);
}
#define CUDA(call) cuda(call, __LINE__)

constexpr int local = 16, grid = 32, block = 256;
// Elements in a buffer: within the eager limit, and more than a staged piece.
constexpr unsigned few = 1 << 10, many = 3 << 19;

enum Kind { ALLREDUCE, SENDRECV, ALLGATHER, REQUESTS, REDUCE_SCATTER, BCAST, ALLTOALL, KINDS };
static const char *const names[] = {"allreduce", "sendrecv", "allgather", "isend and irecv", "reduce_scatter", "bcast", "alltoall"};

struct Phase {
    unsigned number;
    Kind kind;
    unsigned count;
    bool hazards;  // without them, threads run far ahead of their streams and fill the queues
};
constexpr int phase_count = 2 * 2 * KINDS;

// Every input and result is blocks of evenly rising numbers.
struct Pattern {
    unsigned length, first, step, block_length, block_step;
    __device__ unsigned at(unsigned i) const { return first + i % block_length * step + i / block_length * block_step; }
};
constexpr unsigned rank_step = 1000003, phase_step = 7919;

template <int Variant>
__global__ void fill(unsigned *data, Pattern pattern) {
    for (unsigned i = blockIdx.x * blockDim.x + threadIdx.x; i < pattern.length; i += grid * block) data[i] = pattern.at(i);
}

__global__ void count_right(const unsigned *data, Pattern pattern, unsigned *total) {
    unsigned right = 0;
    for (unsigned i = blockIdx.x * blockDim.x + threadIdx.x; i < pattern.length; i += grid * block) right += data[i] == pattern.at(i);
    if (right) atomicAdd(total, right);
}

using Fill = void (*)(unsigned *, Pattern);
template <int... Variants>
static std::array<Fill, sizeof...(Variants)> fills(std::integer_sequence<int, Variants...>) {
    return {fill<Variants>...};
}

// Gives a kernel that has never been launched, or the same one each time.
static Fill fill_kernel(bool fresh) {
    static const auto all = fills(std::make_integer_sequence<int, 1 + local * phase_count / 2>());
    static std::atomic<int> used{0};
    return all.at(fresh ? ++used : 0);
}

static bool grouped, pooled;
static pthread_barrier_t all_threads;

struct Endpoint {
    commsvc_comm_t comm;
    unsigned rank, size;
    cudaStream_t stream;
    unsigned *in, *out, *right;
    commsvc_request_t requests[2];

    void open() {
        rank = rank_in(comm);
        size = size_of(comm);
        CUDA(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
        for (unsigned **buffer : {&in, &out})
            CUDA(pooled ? cudaMallocAsync((void **)buffer, many * sizeof(unsigned), stream) : cudaMalloc(buffer, many * sizeof(unsigned)));
        CUDA(cudaMalloc(&right, phase_count * sizeof(unsigned)));
        CUDA(cudaMemsetAsync(right, 0, phase_count * sizeof(unsigned), stream));
    }

    // With a thread each, a ring through several processes is a cycle that no library can break: an
    // endpoint that waits for the next process holds up its sibling, for which another process waits.
    // So there sendrecv stays within the process, and requests are all made before the first wait.
    unsigned neighbour(const Phase &p, int step) const {
        unsigned ring = p.kind == SENDRECV && !grouped ? local : size;
        return rank / ring * ring + (rank + ring + step) % ring;
    }

    unsigned root(const Phase &p) const { return p.number % size; }

    Pattern input(const Phase &p, unsigned of) const { return {p.count, p.number * phase_step + of * rank_step, 1, p.count, 0}; }

    Pattern result(const Phase &p) const {
        unsigned part = p.count / size, first = input(p, 0).first, sum = size * first + size * (size - 1) / 2 * rank_step;
        switch (p.kind) {
        case ALLREDUCE: return {p.count, sum, size, p.count, 0};
        case REDUCE_SCATTER: return {part, sum + size * rank * part, size, part, 0};
        case ALLGATHER: return {p.count, first, 1, part, rank_step};
        case ALLTOALL: return {p.count, first + rank * part, 1, part, rank_step};
        case BCAST: return input(p, root(p));
        default: return input(p, neighbour(p, -1));
        }
    }

    void produce(const Phase &p) {
        free_something(p);
        Fill kernel = fill_kernel(p.hazards);
        kernel<<<grid, block, 0, stream>>>(p.kind == BCAST ? out : in, input(p, rank));
        CUDA(cudaGetLastError());
    }

    void communicate(const Phase &p) {
        const commsvc_datatype_t type = COMMSVC_UINT32;
        const int next = neighbour(p, 1), previous = neighbour(p, -1);
        switch (p.kind) {
        case ALLREDUCE: OK(commsvc_allreduce(in, out, p.count, type, COMMSVC_SUM, comm, stream)); break;
        case REDUCE_SCATTER: OK(commsvc_reduce_scatter(in, out, p.count / size, type, COMMSVC_SUM, comm, stream)); break;
        case ALLGATHER: OK(commsvc_allgather(in, out, p.count / size, type, comm, stream)); break;
        case ALLTOALL: OK(commsvc_alltoall(in, out, p.count / size, type, comm, stream)); break;
        case BCAST: OK(commsvc_bcast(out, p.count, type, root(p), comm, stream)); break;
        case SENDRECV: OK(commsvc_sendrecv(in, p.count, next, 0, out, p.count, type, previous, 0, comm, nullptr, stream)); break;
        default:
            OK(commsvc_isend(in, p.count, type, next, 1, comm, stream, &requests[0]));
            OK(commsvc_irecv(out, p.count, type, previous, 1, comm, stream, &requests[1]));
        }
    }

    void consume(const Phase &p) {
        if (p.kind == REQUESTS) {
            if (!grouped && size > local) pthread_barrier_wait(&all_threads);
            free_something(p);
            OK(commsvc_waitall(2, requests, nullptr, stream));
        }
        count_right<<<grid, block, 0, stream>>>(out, result(p), right + p.number);
        CUDA(cudaGetLastError());
    }

    static void free_something(const Phase &p) {
        if (!p.hazards) return;
        void *scratch;
        CUDA(cudaMalloc(&scratch, 4 << 20));
        CUDA(cudaFree(scratch));
    }
};

static std::vector<Phase> phases() {
    std::vector<Phase> all;
    for (bool hazards : {true, false})
        for (unsigned count : {few, many})
            for (int kind = 0; kind < KINDS; kind++) all.push_back({unsigned(all.size()), Kind(kind), count, hazards});
    return all;
}

// Runs every phase for some endpoints: all of the process's in groups, or else one.
static void drive(Endpoint *begin, Endpoint *end) {
    for (const Phase &p : phases()) {
        if (begin->rank % local == 0)
            printf("endpoint %u, phase %u: %s of %u%s\n", begin->rank, p.number, names[p.kind], p.count, p.hazards ? ", with hazards" : "");
        for (Endpoint *e = begin; e < end; e++) e->produce(p);
        if (grouped) OK(commsvc_group_start());
        for (Endpoint *e = begin; e < end; e++) e->communicate(p);
        if (grouped) OK(commsvc_group_end());
        for (Endpoint *e = begin; e < end; e++) e->consume(p);
    }
}

static void check(const Endpoint &e) {
    unsigned right[phase_count];
    CUDA(cudaMemcpy(right, e.right, sizeof right, cudaMemcpyDeviceToHost));
    for (const Phase &p : phases())
        if (right[p.number] != e.result(p).length)
            printf("endpoint %u, phase %u: %u of %u are right\n", e.rank, p.number, right[p.number], e.result(p).length), exit(1);
}

int main(int argc, char *argv[]) {
    setvbuf(stdout, nullptr, _IOLBF, 0);
    EXPECT(argc == 3);
    grouped = std::string(argv[1]) == "groups";
    pooled = std::string(argv[2]) == "pooled";
    commsvc_comm_t world, comms[local];
    Endpoint endpoints[local];
    printf("joining\n");
    CUDA(cudaFree(nullptr));
    OK(commsvc_init(&world));
    OK(commsvc_comm_create_endpoints(world, local, comms));
    for (int i = 0; i < local; i++) {
        endpoints[i].comm = comms[i];
        endpoints[i].open();
    }

    if (grouped) {
        drive(endpoints, endpoints + local);
    } else {
        EXPECT(pthread_barrier_init(&all_threads, nullptr, local) == 0);
        std::vector<std::thread> threads;
        for (Endpoint &e : endpoints) threads.emplace_back(drive, &e, &e + 1);
        for (std::thread &thread : threads) thread.join();
    }

    printf("synchronising\n");
    for (Endpoint &e : endpoints) OK(commsvc_stream_synchronize(e.stream));
    printf("checking and leaving\n");
    for (Endpoint &e : endpoints) {
        check(e);
        OK(commsvc_comm_free(&e.comm));
    }
    return passed(rank_in(world));
}
