// Copies, fills, and writes of and waits for a word. Each looks its addresses up again when it runs, so
// that a graph which uses memory that has gone breaks its context.
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "fake.h"

namespace {

struct MemOp {
    uint32_t operation;
    uint64_t address, value;
    uint32_t flags;
    uint64_t reserved[2];
};

struct CopySide {
    size_t x, y, z, level;
    unsigned memory_type;
    uintptr_t host, device, array, reserved;
    size_t pitch, height;
};

struct Copy3D {
    CopySide from, to;
    size_t width, height, depth;
};

// One end of a transfer.
struct End {
    uintptr_t address;
    size_t bytes;
    Context *ctx = current_context();
    Range at_first = resolve(address, bytes);

    bool pageable() const { return !at_first.known; }
    bool overruns() const { return at_first.known && !at_first.bytes; }

    // Where the CPU reaches it now, or null.
    char *reach() const {
        char *found = pageable() ? (char *)address : resolve(address, bytes).bytes;
        if (!found) ctx->error = ILLEGAL_ADDRESS;
        return found;
    }
};

Result transfer(Stream *stream, End to, End from, std::function<void(char *, const char *)> move) {
    if (to.overruns() || from.overruns()) return INVALID_VALUE;
    return (to.pageable() || from.pageable() ? enqueue_and_wait : enqueue)(stream, [=] {
        char *out = to.reach(), *in = from.reach();
        if (out && in) move(out, in);
    });
}

enum Comparison { CU_STREAM_WAIT_VALUE_GEQ, CU_STREAM_WAIT_VALUE_EQ, CU_STREAM_WAIT_VALUE_AND };

enum Operation { CU_STREAM_MEM_OP_WAIT_VALUE_32 = 1, CU_STREAM_MEM_OP_WRITE_VALUE_32 = 2 };

bool holds(uint32_t comparison, uint32_t word, uint32_t value) {
    return comparison == CU_STREAM_WAIT_VALUE_GEQ ? int32_t(word - value) >= 0 : comparison == CU_STREAM_WAIT_VALUE_EQ ? word == value : word & value;
}

}  // namespace

API cuMemcpyAsync(uintptr_t to, uintptr_t from, size_t bytes, Stream *stream) {
    return transfer(stream, {to, bytes}, {from, bytes}, [=](char *out, const char *in) { memmove(out, in, bytes); });
}

API cuMemcpy3DAsync_v2(const Copy3D *copy, Stream *stream) {
    enum { CU_MEMORYTYPE_UNIFIED = 4 };
    Copy3D c = *copy;
    for (const CopySide &side : {c.from, c.to})
        if (side.memory_type != CU_MEMORYTYPE_UNIFIED || side.pitch < c.width || side.pitch > INT32_MAX || side.height < c.height)
            return INVALID_VALUE;
    auto row = [](const CopySide &side, size_t y, size_t z) { return (z * side.height + y) * side.pitch; };
    auto end = [&](const CopySide &side) { return End{side.device, row(side, c.height - 1, c.depth - 1) + c.width}; };
    return transfer(stream, end(c.to), end(c.from), [=](char *out, const char *in) {
        for (size_t z = 0; z < c.depth; z++)
            for (size_t y = 0; y < c.height; y++) memmove(out + row(c.to, y, z), in + row(c.from, y, z), c.width);
    });
}

API cuMemsetD32Async(uintptr_t address, unsigned value, size_t count, Stream *stream) {
    End to = {address, count * 4};
    if (!to.at_first.bytes || address % 4) return INVALID_VALUE;
    return enqueue(stream, [=] {
        if (char *out = to.reach()) std::fill_n((unsigned *)out, count, value);
    });
}

API cuStreamBatchMemOp_v2(Stream *stream, unsigned count, const MemOp *ops, unsigned) {
    if (count == 0 || count >= 256) return INVALID_VALUE;
    note_memory_operation(stream);
    trace("memory-operations");
    for (unsigned i = 0; i < count; i++) {
        MemOp op = ops[i];
        End word = {op.address, 4};
        bool valid = op.operation == CU_STREAM_MEM_OP_WAIT_VALUE_32 ? op.flags <= CU_STREAM_WAIT_VALUE_AND : op.operation == CU_STREAM_MEM_OP_WRITE_VALUE_32 && !op.flags;
        if (!valid || !word.at_first.bytes || op.address % 4) return INVALID_VALUE;
        Result refused = enqueue(stream, [=] {
            auto *flag = (std::atomic<uint32_t> *)word.reach();
            if (!flag) return;
            if (op.operation == CU_STREAM_MEM_OP_WRITE_VALUE_32) return flag->store((uint32_t)op.value);
            for (unsigned nap = 10; !holds(op.flags, *flag, (uint32_t)op.value) && !word.ctx->error; nap += 10)
                usleep(std::min(nap, 1000u));
        });
        if (refused) return refused;
    }
    return SUCCESS;
}

static Result one_operation(Stream *stream, Operation operation, uintptr_t address, uint32_t value, unsigned flags) {
    MemOp op = {};
    op.operation = operation, op.address = address, op.value = value, op.flags = flags;
    return cuStreamBatchMemOp_v2(stream, 1, &op, 0);
}

API cuStreamWaitValue32_v2(Stream *stream, uintptr_t address, uint32_t value, unsigned flags) {
    return one_operation(stream, CU_STREAM_MEM_OP_WAIT_VALUE_32, address, value, flags);
}

API cuStreamWriteValue32_v2(Stream *stream, uintptr_t address, uint32_t value, unsigned flags) {
    return one_operation(stream, CU_STREAM_MEM_OP_WRITE_VALUE_32, address, value, flags);
}

API cuMemcpyPeer(uintptr_t to, Context *, uintptr_t from, Context *, size_t bytes) { return cuMemcpyAsync(to, from, bytes, nullptr); }
