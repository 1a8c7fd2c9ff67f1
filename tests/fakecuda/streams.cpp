// Streams, with the hazards that were measured on the driver:
//
// - Streams share a few hardware queues, and a wait holds up every stream on its queue.
// - A queue has a limited depth, and then blocks the thread that enqueues.
// - Freeing, unpinning, loading a module and a kernel's first launch wait for every stream.
// - A copy with pageable memory blocks its caller.
#include <signal.h>
#include <unistd.h>

#include <condition_variable>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <set>
#include <thread>
#include <utility>

#include "fake.h"

struct Stream {
    Context *ctx;
    uint64_t id;
    int queue;
    uint64_t enqueued = 0, finished = 0;
    bool capturing = false;
};

namespace {

constexpr size_t queue_depth = 1024;

struct Queue {
    std::deque<std::pair<Stream *, std::function<void()>>> work;
    std::condition_variable filled;
    uint64_t enqueued = 0, finished = 0;
    bool started = false;
};

// Never destroyed, because the queues' threads outlive main.
struct State {
    std::mutex lock;
    std::condition_variable advanced;
    Queue queues[32];
    std::set<Stream *> streams;
    std::map<Context *, Stream *> legacy;
    uint64_t last_id = 0;
} &state = *new State;

using Lock = std::unique_lock<std::mutex>;

void serve(Queue *queue) {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, nullptr);
    Lock lock(state.lock);
    for (;;) {
        queue->filled.wait(lock, [&] { return !queue->work.empty(); });
        auto [stream, work] = std::move(queue->work.front());
        lock.unlock();
        if (!stream->ctx->error) work();
        lock.lock();
        queue->work.pop_front();
        queue->finished++;
        stream->finished++;
        state.advanced.notify_all();
    }
}

// These two need the lock.
Stream *create(Context *ctx) {
    uint64_t id = ++state.last_id;
    int queues = std::min(std::max(setting("CUDA_DEVICE_MAX_CONNECTIONS", 8), 1), 32);
    return *state.streams.insert(new Stream{ctx, id, int(id % queues)}).first;
}

Result lookup(Stream *&stream) {
    if (!initialized()) return NOT_INITIALIZED;
    if ((uintptr_t)stream > 2) return state.streams.count(stream) ? SUCCESS : INVALID_HANDLE;
    Context *ctx = current_context();
    if (!ctx) return INVALID_CONTEXT;
    static thread_local std::map<Context *, Stream *> per_thread;
    Stream *&standing = (uintptr_t)stream == 2 ? per_thread[ctx] : state.legacy[ctx];
    stream = standing = standing ? standing : create(ctx);
    return SUCCESS;
}

#define NEED_STREAM(stream)    \
    Lock lock(state.lock);     \
    if (Result refused = lookup(stream)) return refused

struct MemOp {
    uint32_t operation;
    uint64_t address, value;
    uint32_t flags;
    uint64_t unused[2];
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

}  // namespace

Result enqueue(Stream *stream, std::function<void()> work) {
    NEED_CONTEXT();
    NEED_STREAM(stream);
    if (stream->ctx != ctx || stream->capturing) return INVALID_HANDLE;
    Queue &queue = state.queues[stream->queue];
    state.advanced.wait(lock, [&] { return queue.work.size() < queue_depth; });
    queue.work.emplace_back(stream, std::move(work));
    queue.enqueued++;
    stream->enqueued++;
    queue.filled.notify_one();
    if (!std::exchange(queue.started, true)) std::thread(serve, &queue).detach();
    return SUCCESS;
}

void wait_for_all_streams() {
    Lock lock(state.lock);
    for (Queue &queue : state.queues)
        state.advanced.wait(lock, [&, goal = queue.enqueued] { return queue.finished >= goal; });
}

API cuStreamCreate(Stream **stream, unsigned) {
    NEED_CONTEXT();
    Lock lock(state.lock);
    *stream = create(ctx);
    return SUCCESS;
}

API cuStreamDestroy_v2(Stream *stream) {
    NEED_STREAM(stream);
    state.streams.erase(stream);
    if (stream->finished == stream->enqueued) delete stream;
    return SUCCESS;
}

API cuStreamGetCtx(Stream *stream, Context **ctx) {
    NEED_STREAM(stream);
    *ctx = stream->ctx;
    return SUCCESS;
}

API cuStreamGetId(Stream *stream, unsigned long long *id) {
    NEED_STREAM(stream);
    *id = stream->id;
    return SUCCESS;
}

// A capture records nothing here. It only shows as one.
API cuStreamBeginCapture_v2(Stream *stream, int) {
    NEED_STREAM(stream);
    stream->capturing = true;
    return SUCCESS;
}

API cuStreamEndCapture(Stream *stream, void **graph) {
    NEED_STREAM(stream);
    stream->capturing = false;
    *graph = nullptr;
    return SUCCESS;
}

API cuStreamIsCapturing(Stream *stream, int *status) {
    NEED_STREAM(stream);
    *status = stream->capturing;
    return SUCCESS;
}

API cuStreamQuery(Stream *stream) {
    NEED_STREAM(stream);
    return stream->finished < stream->enqueued ? NOT_READY : stream->ctx->error.load();
}

API cuStreamSynchronize(Stream *stream) {
    NEED_STREAM(stream);
    state.advanced.wait(lock, [&, goal = stream->enqueued] { return stream->finished >= goal; });
    return stream->ctx->error;
}

API cuLaunchHostFunc(Stream *stream, void (*fn)(void *), void *arg) {
    return enqueue(stream, [=] { fn(arg); });
}

API cuMemcpyAsync(uintptr_t to, uintptr_t from, size_t bytes, Stream *stream) {
    Range target = resolve(to, bytes), source = resolve(from, bytes);
    if ((target.known && !target.bytes) || (source.known && !source.bytes)) return INVALID_VALUE;
    char *out = target.known ? target.bytes : (char *)to, *in = source.known ? source.bytes : (char *)from;
    if (Result refused = enqueue(stream, [=] { memmove(out, in, bytes); })) return refused;
    return target.known && source.known ? SUCCESS : cuStreamSynchronize(stream);
}

API cuMemcpy3DAsync_v2(const Copy3D *copy, Stream *stream) {
    enum { UNIFIED = 4 };
    Copy3D c = *copy;
    bool pageable = false;
    for (CopySide *side : {&c.from, &c.to}) {
        if (side->memory_type != UNIFIED || side->pitch < c.width || side->pitch > INT32_MAX || side->height < c.height)
            return INVALID_VALUE;
        Range range = resolve(side->device, ((c.depth - 1) * side->height + c.height - 1) * side->pitch + c.width);
        if (range.known && !range.bytes) return INVALID_VALUE;
        if (range.known) side->device = (uintptr_t)range.bytes;
        pageable |= !range.known;
    }
    auto row = [](const CopySide &side, size_t y, size_t z) { return (char *)side.device + (z * side.height + y) * side.pitch; };
    Result refused = enqueue(stream, [=] {
        for (size_t z = 0; z < c.depth; z++)
            for (size_t y = 0; y < c.height; y++) memmove(row(c.to, y, z), row(c.from, y, z), c.width);
    });
    return refused || !pageable ? refused : cuStreamSynchronize(stream);
}

API cuStreamBatchMemOp_v2(Stream *stream, unsigned count, const MemOp *ops, unsigned) {
    enum { WAIT = 1, WRITE = 2 };
    if (count == 0 || count >= 256) return INVALID_VALUE;
    for (const MemOp *op = ops; op < ops + count; op++) {
        auto *flag = (std::atomic<uint32_t> *)resolve(op->address, 4).bytes;
        uint32_t value = (uint32_t)op->value;
        if (!flag || op->address % 4 || op->flags || (op->operation != WAIT && op->operation != WRITE))
            return INVALID_VALUE;
        Context *ctx = current_context();
        auto wait = [=] {
            for (unsigned nap = 10; int32_t(*flag - value) < 0 && !ctx->error; nap = std::min(nap + 10, 1000u)) usleep(nap);
        };
        Result result = op->operation == WAIT ? enqueue(stream, wait) : enqueue(stream, [=] { *flag = value; });
        if (result) return result;
    }
    return SUCCESS;
}
