// How jacobi.cu cuts its grid into a box for each rank.
#pragma once
#include "backend.cuh"

constexpr int cells = 30;  // along each axis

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

// A layer of inner cells across an axis: rows of cells, and a stack of those.
inline commsvc_datatype_t face_type(const Box &box, int axis) {
    int along = axis == 0 ? 1 : 0, across = axis == 2 ? 1 : 2;
    commsvc_datatype_t row, face;
    check(commsvc_type_vector(box.length[along], 1, box.stride[along], COMMSVC_FLOAT32, &row));
    check(commsvc_type_hvector(box.length[across], 1, box.stride[across] * sizeof(float), row, &face));
    check(commsvc_type_free(&row));
    return face;
}
