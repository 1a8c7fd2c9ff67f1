// Jacobi iteration for Poisson's equation on a 3-D grid that is cut into a box for each rank. Halo
// exchanges, kernels and all-reduces go onto one stream, and the loop never waits for it. The faces
// travel straight from the array, described by vector types.
//
//   nvcc -Iinclude examples/jacobi.cu -Lbuild/lib -lcommsvc -Xlinker -rpath=$PWD/build/lib -o build/jacobi
//   build/bin/commsvc run -n 8 build/jacobi
//
// Without CUDA, `c++ -x c++` builds the same solver on a host stream.
#include <cmath>
#include <cstdio>
#include <utility>
#include <vector>

#include "backend.cuh"

constexpr int cells = 30, steps = 40;  // cells along each axis

// One rank's part of the grid, stored with a layer of halo cells around it.
struct Box {
    int start[3], length[3], stride[3], below[3], above[3];
    int inner = 1, stored = 1;

    // Spreads the prime factors of `size` over the axes.
    Box(int rank, int size) {
        int parts[3] = {1, 1, 1};
        for (int factor = 2, axis = 0; size > 1; factor++)
            for (; size % factor == 0; size /= factor) parts[axis++ % 3] *= factor;
        for (int axis = 0, apart = 1; axis < 3; apart *= parts[axis++]) {
            int place = rank / apart % parts[axis];
            start[axis] = cells * place / parts[axis];
            length[axis] = cells * (place + 1) / parts[axis] - start[axis];
            below[axis] = place > 0 ? rank - apart : COMMSVC_PROC_NULL;
            above[axis] = place < parts[axis] - 1 ? rank + apart : COMMSVC_PROC_NULL;
            stride[axis] = stored;
            stored *= length[axis] + 2;
            inner *= length[axis];
        }
    }

    // Where inner cell i is stored, and its number in the whole grid.
    BOTH int offset(int i) const { return x(i) + 1 + (y(i) + 1) * stride[1] + (z(i) + 1) * stride[2]; }
    BOTH int global(int i) const { return start[0] + x(i) + cells * (start[1] + y(i) + cells * (start[2] + z(i))); }
    BOTH int x(int i) const { return i % length[0]; }
    BOTH int y(int i) const { return i / length[0] % length[1]; }
    BOTH int z(int i) const { return i / length[0] / length[1]; }
};

struct Relax {
    Box box;
    const float *old;
    float *next, *change;

    IN_LOOP void operator()(int i) const {
        int at = box.offset(i);
        float sum = box.global(i) % 17;  // the source term
        for (int stride : box.stride) sum += old[at - stride] + old[at + stride];
        next[at] = sum / 6;
        raise_to(change, fabsf(next[at] - old[at]));
    }
};

// A layer of inner cells across an axis: rows of cells, and a stack of those.
static commsvc_datatype_t face_type(const Box &box, int axis) {
    int along = axis == 0 ? 1 : 0, across = axis == 2 ? 1 : 2;
    commsvc_datatype_t row, face;
    check(commsvc_type_vector(box.length[along], 1, box.stride[along], COMMSVC_FLOAT32, &row));
    check(commsvc_type_hvector(box.length[across], 1, box.stride[across] * sizeof(float), row, &face));
    check(commsvc_type_free(&row));
    return face;
}

// The group makes the twelve messages one hand-off, in which their order does not matter.
static void exchange_halos(const Box &box, const commsvc_datatype_t faces[3], float *grid, commsvc_comm_t comm,
                           commsvc_stream_t stream) {
    check(commsvc_group_start());
    for (int axis = 0; axis < 3; axis++) {
        int layer = box.stride[axis];
        float *first = grid + box.offset(0), *last = first + (box.length[axis] - 1) * layer;
        check(commsvc_send(first, 1, faces[axis], box.below[axis], 0, comm, stream));
        check(commsvc_send(last, 1, faces[axis], box.above[axis], 0, comm, stream));
        check(commsvc_recv(first - layer, 1, faces[axis], box.below[axis], 0, comm, nullptr, stream));
        check(commsvc_recv(last + layer, 1, faces[axis], box.above[axis], 0, comm, nullptr, stream));
    }
    check(commsvc_group_end());
}

struct Solution {
    std::vector<float> grid, changes;  // the greatest change of any cell, at each step
};

static Solution solve(const Box &box, commsvc_comm_t comm, commsvc_stream_t stream) {
    commsvc_datatype_t faces[3] = {face_type(box, 0), face_type(box, 1), face_type(box, 2)};
    float *old = zeros(box.stored, stream), *next = zeros(box.stored, stream), *changes = zeros(steps, stream);
    for (int step = 0; step < steps; step++) {
        exchange_halos(box, faces, old, comm, stream);
        for_each(box.inner, Relax{box, old, next, changes + step}, stream);
        check(commsvc_allreduce(COMMSVC_IN_PLACE, changes + step, 1, COMMSVC_FLOAT32, COMMSVC_MAX, comm, stream));
        std::swap(old, next);
    }
    check(commsvc_stream_synchronize(stream));

    Solution solution = {to_host(old, box.stored), to_host(changes, steps)};
    for (float *array : {old, next, changes}) release(array);
    for (commsvc_datatype_t &face : faces) check(commsvc_type_free(&face));
    return solution;
}

int main() try {
    commsvc_comm_t world, alone;
    int rank, size;
    check(commsvc_init(&world));
    check(commsvc_comm_rank(world, &rank));
    check(commsvc_comm_size(world, &size));
    check(commsvc_comm_split(world, rank, 0, &alone));
    commsvc_stream_t stream = new_stream(rank);

    // One rank alone does the same arithmetic, so it must get the same bits.
    const Box box(rank, size), whole(0, 1);
    Solution part = solve(box, world, stream), reference = solve(whole, alone, stream);
    bool right = part.changes == reference.changes && part.changes.back() < part.changes.front();
    for (int i = 0; i < box.inner; i++) right &= part.grid[box.offset(i)] == reference.grid[whole.offset(box.global(i))];
    printf("rank %d of %d: %s, last change %g\n", rank, size, right ? "right" : "WRONG", part.changes.back());

    check(commsvc_comm_free(&alone));
    check(commsvc_finalize());
    return right ? 0 : 1;
} catch (const std::exception &error) {
    fprintf(stderr, "%s\n", error.what());
    return 1;
}
