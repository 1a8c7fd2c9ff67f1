// The device path's kernel, which runs on a rank's own stream. Package worklist describes the protocol.
//
// Block 0 speaks for the launch: it reads the list, announces the stream's arrival, claims entries and reports them.
// The other blocks only help to move data, in rounds that block 0 calls. A GPU starts blocks in order, so none of them
// can keep block 0 out.
//
// Moving data takes nearly all of a thread's registers, and a spilled one costs a trip to memory. So whatever lasts from
// one round to the next is in shared memory, and the parts of a round are functions that the compiler must keep apart.
//
// `make generate` compiles this file to worklist.ptx.
#include <stddef.h>

#include "list_steps.h"

// The tests compile the kernel for the CPU, with their own definitions of these.
#ifndef LIST_KERNEL
#define LIST_KERNEL(name) extern "C" __global__ void __launch_bounds__(LIST_THREADS, 2) name(const __grid_constant__ list_launch p)
#define REACH(address, bytes) (address)

// These are lighter than __threadfence, which also puts earlier stores before later loads.
#define ORDER(scope) asm volatile("fence.acq_rel." #scope ";" ::: "memory")

INLINE uint32_t load_acquiring(uint64_t address) {
    uint32_t word;
    asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(word) : "l"(address) : "memory");
    return word;
}

// Reads 16 bytes in one access. Two loads from a sector of host memory would make their round trips in turn.
INLINE Chunk load_shared_chunk(uint64_t address) {
    Chunk c;
    asm volatile("ld.volatile.global.v2.u64 {%0, %1}, [%2];" : "=l"(c.low), "=l"(c.high) : "l"(address) : "memory");
    return c;
}

INLINE uint64_t raise_acquiring(uint64_t address, uint64_t value) {
    asm volatile("atom.acquire.sys.max.u64 %0, [%1], %0;" : "+l"(value) : "l"(address) : "memory");
    return value;
}
#endif

// How long a kernel waits for the sidecar to see its submission, or for the other ends of a sliced entry, before it
// leaves the work to the sidecar. It is about a time slice.
constexpr uint64_t PATIENCE = 2000000;
// A stream that waits gives up its turn on the GPU. The sidecar's "done" comes far sooner than the next turn would.
constexpr uint64_t LINGERING = 150000;
// A wait ends in an error if its process has not run for so long. To return would let the stream go on without a result.
constexpr uint64_t LONGEST_SUSPENSION = 3600 * 1000000000ull;
// Host memory is slow to read, so of so many polls of device memory only one looks there too.
constexpr uint32_t HOST_POLLS = 16;

template <class T> INLINE volatile T &word_at(uint64_t address) { return shared_word<T>(REACH(address, sizeof(T))); }
#define HEADER(T, member) word_at<T>(p.header + offsetof(list_header, member))
#define CONTROL(T, member) word_at<T>(p.control + offsetof(list_control, member))

INLINE void raise_word(uint64_t address, uint64_t value) { atomicMax_system((unsigned long long *)REACH(address, 8), (unsigned long long)value); }

// Bounds a spin: it may go on only while the rank's process shows signs of life. It starts as zeros.
struct Watchdog {
    uint64_t since;
    uint32_t heartbeat;

    __device__ __forceinline__ void check(const list_launch &p) {
        uint64_t now = nanoseconds();
        if (!since) since = now;
        if (now - since < LONGEST_SUSPENSION) return;
        uint32_t before = heartbeat;
        heartbeat = word_at<uint32_t>(p.heartbeat);
        if (heartbeat == before) __trap();
        since = now;
    }
};

// A block's copy of the list, and how far the block has got with it.
struct List {
    uint64_t words[LIST_WORDS];
    uint16_t entries[LIST_OPERATIONS];  // where each begins
    uint32_t length, count;             // of the words and the entries that have been read
    uint32_t ran, ran_whole;            // the entries that this launch has run a slice or all of, and all of
    uint32_t round;                     // the latest that has been called
    uint32_t polls;
    uint64_t ticket;
    uint64_t waiting_since;
    Watchdog watchdog;
    list_launch launch;  // only the kernel itself can read its argument quickly
    bool closed;

    __device__ __forceinline__ Entry entry(uint32_t i) { return {words + entries[i]}; }
    __device__ __forceinline__ bool has(uint64_t flag) const { return words[0] & flag; }
};
extern "C" {
__shared__ List list;
}

// Orders this thread's accesses, and those that it has seen, for every GPU that takes part.
INLINE void fence() {
    if (list.has(LIST_REMOTE))
        ORDER(sys);
    else
        ORDER(gpu);
}

template <class Holds> INLINE void wait_while_alive(const list_launch &p, Holds holds) {
    for (Watchdog watchdog = {}; !holds();) watchdog.check(p);
}

INLINE bool has_reached(flag_step step) { return (int32_t)(word_at<uint32_t>(step.address) - step.value) >= 0; }

// Takes some of the launch's steps in order.
INLINE void take_steps(const list_launch &p, uint32_t first, uint32_t end) {
    bool wrote = false;
#pragma unroll 1
    for (uint32_t i = first; i < end; i++) {
        flag_step step = p.steps[i];
        if (step.kind == STEP_WAIT) {
            wait_while_alive(p, [&] { return has_reached(step); });
            continue;
        }
        // Whoever sees this flag goes on to read the earlier ones.
        if (wrote && step.kind == STEP_WRITE) __threadfence_system();
        word_at<uint32_t>(step.address) = step.value;
        wrote = true;
    }
}

// Finds the entries among the words that have just come.
INLINE void index_entries() {
    if (threadIdx.x == 0)
        for (; list.length < LIST_LENGTH(list.words[0]); list.length += list.entry(list.count++).length())
            list.entries[list.count] = (uint16_t)list.length;
    __syncthreads();
}

// Reads the header, and the list's words from a position on, in one round trip to the host.
//
// The loads are not ordered, so a word may be older than the length in the first. But the sidecar writes each word once,
// into zeros, so only one that was 0 needs a second look.
INLINE void read_list(const list_launch &p, uint32_t known) {
    if (threadIdx.x == blockDim.x - 1) {
        // This load covers `entered`, which the same thread has written, so it cannot overtake that write.
        Chunk header = load_shared_chunk(REACH(p.header, sizeof(Chunk)));
        list.closed = header.low >> 32;
        list.ticket = header.high;
    }
    for (uint32_t i = threadIdx.x; i < p.capacity; i += blockDim.x)
        if (i == 0 || i >= known) list.words[i] = word_at<uint64_t>(p.words + 8 * i) ^ (i ? ~0ull : 0);
    __syncthreads();
    for (uint32_t i = known + threadIdx.x; i < LIST_LENGTH(list.words[0]); i += blockDim.x) {
        if (~list.words[i]) continue;
        __threadfence_system();
        list.words[i] = ~word_at<uint64_t>(p.words + 8 * i);
    }
    __syncthreads();
    index_entries();
}

extern "C" __device__ __noinline__ void read_list_again() {
    __syncthreads();
    read_list(list.launch, list.length);
}

// Reports, alike to the whole block, whether the launch has waited for long enough.
INLINE bool out_of_patience() {
    if (threadIdx.x == 0 && !list.waiting_since) list.waiting_since = nanoseconds();
    return __syncthreads_or(threadIdx.x == 0 && nanoseconds() - list.waiting_since > PATIENCE);
}

// This store lets peers touch the rank's buffers, which the stream's earlier kernels have finished with. The fence that
// follows puts it before the loads of their arrivals, so of two ends that come at once, at least one sees the other.
INLINE void announce(const list_launch &p, uint64_t ticket) { CONTROL(uint64_t, arrived) = ticket; }

// Announces that the stream has got here, and reads the list.
INLINE void arrive(const list_launch &p) {
    if (threadIdx.x == blockDim.x - 1) {
        take_steps(p, 0, p.before);
        HEADER(uint32_t, entered) = 1;
    }
    // Knowing the ticket, a launch need not wait for the host. Whoever closes its list closes those of its peers too.
    if (p.ticket && threadIdx.x == blockDim.x / 2) announce(p, p.ticket), __threadfence();
    // Without a ticket, the steps wait for the list's last run to end.
    if (!p.ticket) __syncthreads();
    read_list(p, 1);
    if (!list.words[0]) {
        while (!list.words[0] && !list.closed && !out_of_patience()) read_list_again();
        if (threadIdx.x == 0) list.waiting_since = 0;
    }
    bool complete = list.has(LIST_COMPLETE), settled = complete && !list.has(LIST_REMOTE);
    if (list.closed || (p.ticket && settled)) return;
    if (threadIdx.x == 0) {
        // The fence also comes before the next look at the list, so a peer that gets an entry which this list still lacks
        // is sure to see the arrival.
        announce(p, list.ticket);
        settled ? __threadfence() : __threadfence_system();
    }
    complete ? __syncthreads() : read_list_again();
}

INLINE bool all_have_arrived(Entry entry) {
    uint64_t missing = 0;
#pragma unroll 4
    for (uint32_t i = 0; i < entry.ends(); i++) missing |= word_at<uint64_t>(entry.end(i)[END_ARRIVED]) ^ entry.end(i)[END_TICKET];
    return !missing;
}

// Claims the entries that this launch can run now, and reports whether there are any.
INLINE bool claim() {
    bool any = false;
    for (uint32_t i = threadIdx.x; i < list.count && !list.closed; i += blockDim.x) {
        Entry entry = list.entry(i);
        if (entry.state() != ENTRY_OFFERED || !all_have_arrived(entry)) continue;
        // Tickets only rise, so a launch that comes after the list's next use loses too.
        uint64_t claimed = 2 * entry.end(0)[END_TICKET];
        if (!entry.has(ENTRY_SLICED) && raise_acquiring(REACH(entry.end(0)[END_PROGRESS], 8), claimed) >= claimed) continue;
        // No load of a buffer may come before those of the arrivals. Within a GPU the claim has seen to that.
        if (entry.has(ENTRY_SLICED) || list.has(LIST_REMOTE)) fence();
        entry.state() = ENTRY_CLAIMED;
        any = true;
    }
    return __syncthreads_or(any);
}

// Reports whether there may be a slice to run later.
INLINE bool expects_slices() {
    bool any = !list.has(LIST_COMPLETE);
    for (uint32_t i = threadIdx.x; i < list.count; i += blockDim.x)
        any |= list.entry(i).has(ENTRY_SLICED) && list.entry(i).state() == ENTRY_OFFERED;
    return __syncthreads_or(any && !list.closed);
}

INLINE void save_copy(const list_launch &p) {
    for (uint32_t i = threadIdx.x; i < list.length; i += blockDim.x) word_at<uint64_t>(p.copy + 8 * i) = list.words[i];
}

INLINE void load_copy(const list_launch &p, uint32_t length) {
    for (uint32_t i = threadIdx.x; i < length; i += blockDim.x) list.words[i] = word_at<uint64_t>(p.copy + 8 * i);
    __syncthreads();
}

// A round is a number, the length of the list or 0 for no work, and whether it is the last.
INLINE uint32_t round_of(uint32_t number, uint32_t length, bool last) { return number << 16 | length << 1 | last; }
INLINE uint32_t number_of(uint32_t round) { return round >> 16; }
INLINE uint32_t length_of(uint32_t round) { return (round & 0xffff) >> 1; }
INLINE bool is_last(uint32_t round) { return round & 1; }

// A block other than 0 waits for the next round, and fetches its work.
extern "C" __device__ __noinline__ void await_round() {
    const list_launch &p = list.launch;
    if (threadIdx.x == 0) {
        uint32_t past = list.round;
        // An acquiring load empties the multiprocessor's cache, which a long wait must not do to other kernels.
        if (p.mode & LIST_STAYS) wait_while_alive(p, [&] { return CONTROL(uint32_t, round) != past; });
        wait_while_alive(p, [&] { return (list.round = load_acquiring(REACH(p.control + offsetof(list_control, round), 4))) != past; });
    }
    __syncthreads();
    load_copy(p, length_of(list.round));
}

// Such a block reports that its results are in place, and returns whether there will be another round.
extern "C" __device__ __noinline__ bool leave_round() {
    const list_launch &p = list.launch;
    uint32_t round = list.round;
    __syncthreads();
    if (threadIdx.x == 0) {
        if (length_of(round)) fence();
        atomicAdd((uint32_t *)&CONTROL(uint32_t, helped), 1);
    }
    return !is_last(round);
}

// Tells the other ends, and the sidecar, of the entries that have just been run.
INLINE void report(const list_launch &p) {
    for (uint32_t i = threadIdx.x; i < list.count; i += blockDim.x) {
        Entry entry = list.entry(i);
        if (entry.state() != ENTRY_CLAIMED) continue;
        // Each of the stores below lets a stream go on, so all results must be visible to its GPU before them.
        fence();
        if (entry.has(ENTRY_SLICED)) {
            // This word is on the rank's own GPU, and the others read it. Not every link carries atomics.
            const uint64_t *own = entry.end(entry.own_end());
            word_at<uint64_t>(own[END_PROGRESS]) = 2 * own[END_TICKET];
        } else {
#pragma unroll 1
            for (uint32_t end = 0; end < entry.ends(); end++) raise_word(entry.end(end)[END_PROGRESS], 2 * entry.end(end)[END_TICKET] + 1);
            atomicAdd(&list.ran_whole, 1);
        }
        // A chained assignment would read this word back from the host.
        word_at<uint64_t>(p.words + 8 * (list.entries[i] + ENTRY_STATE)) = ENTRY_RAN;
        entry.state() = ENTRY_RAN;
        atomicAdd(&list.ran, 1);
    }
    __syncthreads();
}

// Reports whether every operation of the submission is known to have run.
INLINE bool all_have_run(const list_launch &p) {
    if (list.ran_whole == p.operations) return true;
    bool waits = false;
    for (uint32_t i = threadIdx.x; i < list.count; i += blockDim.x) {
        Entry entry = list.entry(i);
        if (!entry.has(ENTRY_SLICED) || entry.state() != ENTRY_RAN) continue;
        uint64_t missing = 0;
#pragma unroll 4
        for (uint32_t end = 0; end < entry.ends(); end++)
            missing |= word_at<uint64_t>(entry.end(end)[END_PROGRESS]) / 2 ^ entry.end(end)[END_TICKET];
        if (!missing) word_at<uint64_t>(entry.end(entry.own_end())[END_PROGRESS]) = 2 * list.ticket + 1;
    }
    for (uint32_t i = threadIdx.x; i < p.operations; i += blockDim.x) waits |= word_at<uint64_t>(p.progress + 8 * i) != 2 * list.ticket + 1;
    return !__syncthreads_or(waits);
}

// Ends the launch's use of buffers. Then it holds the stream if that is its job.
INLINE void leave(const list_launch &p) {
    bool holds = p.mode & LIST_HOLDS, trusts = holds && !(p.mode & LIST_NEEDS_DONE);
    // Once the kernel has left, the list's memory may get another use, unless the stream is still held.
    bool ended = !holds && all_have_run(p);
    if (threadIdx.x == 0) HEADER(uint32_t, left) = 1 + list.ran;
    if (trusts) {
        // The first later step is the wait for "done".
        uint32_t polls = 0;
        wait_while_alive(p, [&] {
            return all_have_run(p) || (++polls % HOST_POLLS == 0 && __syncthreads_or(threadIdx.x == 0 && has_reached(p.steps[p.before])));
        });
    }
    if (threadIdx.x) return;
    if (holds) return take_steps(p, p.before + trusts, p.count);
    for (uint64_t start = ended ? nanoseconds() : 0; ended && !word_at<uint32_t>(p.done) && nanoseconds() - start < LINGERING;) {
    }
}

// The first of two launches passes the list on to the second, whose blocks then need not wait.
INLINE void hand_over(const list_launch &p, bool claimed) {
    save_copy(p);
    if (threadIdx.x) return;
    CONTROL(uint32_t, round) = round_of(1, claimed ? list.length : 0, true);
    CONTROL(uint64_t, carried) = (uint64_t)claimed << 32 | list.length;
    CONTROL(uint64_t, ticket) = list.ticket;
}

INLINE bool take_over(const list_launch &p) {
    uint64_t carried = CONTROL(uint64_t, carried);
    if (threadIdx.x == 0) list.ticket = CONTROL(uint64_t, ticket);
    load_copy(p, (uint32_t)carried);
    index_entries();
    return carried >> 32;
}

// Between rounds, block 0 looks at the list again now and then.
INLINE void watch_list(const list_launch &p) {
    if (!__syncthreads_or(threadIdx.x == 0 && (!list.has(LIST_COMPLETE) || ++list.polls % HOST_POLLS == 0))) return;
    if (threadIdx.x == 0) list.watchdog.check(p);
    read_list_again();
}

// Block 0 waits until it has claimed something or has no more to wait for, and then calls a round.
extern "C" __device__ __noinline__ void call_round() {
    const list_launch &p = list.launch;
    bool claimed, last;
    for (;; watch_list(p)) {
        claimed = p.mode & LIST_ARRIVES ? claim() : take_over(p);
        last = !(p.mode & LIST_STAYS) || !expects_slices() || (!(p.mode & LIST_HOLDS) && out_of_patience());
        if (claimed || last) break;
    }
    bool calls = gridDim.x > 1 && (p.mode & LIST_ARRIVES);
    if (calls && claimed) save_copy(p);
    if (threadIdx.x == 0) list.round = round_of(number_of(list.round) + 1, claimed ? list.length : 0, last);
    __syncthreads();
    if (!calls || threadIdx.x) return;
    if (claimed) ORDER(gpu);
    CONTROL(uint32_t, round) = list.round;
}

// Block 0 waits until all results are in place, and reports them. It returns whether there will be another round.
extern "C" __device__ __noinline__ bool end_round() {
    const list_launch &p = list.launch;
    uint32_t round = list.round;
    if (threadIdx.x == 0 && gridDim.x > 1) {
        wait_while_alive(p, [&] { return CONTROL(uint32_t, helped) == number_of(round) * (gridDim.x - 1); });
        if (is_last(round)) CONTROL(uint64_t, round) = 0;  // and `helped`
        // That comes before the list's next use. A report has a fence of its own.
        if (!length_of(round)) ORDER(gpu);
    }
    __syncthreads();
    if (length_of(round)) report(p);
    if (!is_last(round)) watch_list(p);
    return !is_last(round);
}

LIST_KERNEL(run_list) {
    if (!p.header) {
        if (threadIdx.x == 0) take_steps(p, 0, p.count);
        return;
    }
    if (threadIdx.x == blockDim.x / 4) {
        list.length = 1, list.count = list.ran = list.ran_whole = list.round = list.polls = 0;
        list.waiting_since = 0, list.watchdog = {}, list.launch = p;
    }
    blockIdx.x == 0 && (p.mode & LIST_ARRIVES) ? arrive(p) : __syncthreads();
    if (!(p.mode & LIST_RUNS)) return hand_over(p, claim());
    do {
        blockIdx.x ? await_round() : call_round();
        if (length_of(list.round)) run_claimed(list.words, length_of(list.round));
    } while (blockIdx.x ? leave_round() : end_round());
    if (blockIdx.x == 0) leave(list.launch);
}
