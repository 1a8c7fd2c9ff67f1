package executor

import (
	"bytes"
	"fmt"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/cuda"
	"github.com/commsvc/commsvc/internal/engine"
	"github.com/commsvc/commsvc/internal/scratch"
	"github.com/commsvc/commsvc/ipc"
	"github.com/commsvc/commsvc/tests/harness"
)

const (
	arenaBytes = 48 << 20
	onHost     = -1
)

// setup says where a fixture's buffers are. Rank r has its own in devices[r%len(devices)].
type setup struct {
	name        string
	devices     []int // ordinals of GPUs, or onHost
	peers       bool
	sliceByRank bool
}

var (
	processors = []setup{{name: "host", devices: []int{onHost}}, {name: "device", devices: []int{0}}}
	everySetup = slices.Concat(processors, []setup{
		{name: "sliced_by_rank", devices: []int{0}, sliceByRank: true},
		{name: "host_and_device", devices: []int{onHost, 0}},
		{name: "device_and_host", devices: []int{0, onHost}},
		{name: "peers", devices: []int{0, 1, 2}, peers: true},
		{name: "peers_sliced_by_rank", devices: []int{0, 1, 2}, peers: true, sliceByRank: true},
		{name: "no_peers", devices: []int{0, 1, 2}},
	})
)

// fixture drives an executor directly, as the sidecar does, and checks every byte around its buffers.
type fixture struct {
	*harness.Rank
	setup
	executor engine.Executor
	arenas   []*arena
	onlyCPU  bool // no job is expected to run on a GPU
}

// arena is an allocation, with what it is to hold before and after the next check.
type arena struct {
	engine.Buffer
	window        *scratch.Buffer // host memory: the arena itself, or the way to and from its GPU
	before, after []byte
}

// forEachSetup runs a subtest for each setup. A second process owns the device memory, because only
// an import can be mapped for another GPU.
func forEachSetup(t *testing.T, setups []setup, body func(*fixture)) {
	if !harness.InRank() {
		t.Parallel()
	}
	for _, s := range setups {
		t.Run(s.name, func(t *testing.T) {
			if last := slices.Max(s.devices); last > 0 {
				harness.NeedFakeGPU(t)
			} else if last == 0 {
				harness.NeedGPU(t)
			}
			harness.NewSandbox(t).RunRanks(2, func(r *harness.Rank) {
				if r.Me == 1 {
					exportArenas(r, s)
					return
				}
				defer r.Signal("done")
				b := newFixture(r, s)
				defer b.executor.Close()
				body(b)
			})
		})
	}
}

func handleFile(r *harness.Rank, ordinal int) string {
	return fmt.Sprint(r.Sandbox.Dir, "/handle", ordinal)
}

func exportArenas(r *harness.Rank, s setup) {
	for _, ordinal := range s.devices {
		if ordinal == onHost {
			continue
		}
		gpu, err := scratch.OpenGPU(ordinal)
		r.OK(err)
		memory, err := gpu.Alloc(scratch.Device, arenaBytes)
		r.OK(err)
		r.OK(gpu.Context.Do(func() error {
			handle, err := cuda.Export(memory.Addr)
			r.OK(err)
			return os.WriteFile(handleFile(r, ordinal), handle[:], 0o600)
		}))
	}
	r.Signal("exported")
	r.Await("done")
}

func newFixture(r *harness.Rank, s setup) *fixture {
	b := &fixture{Rank: r, setup: s}
	b.executor.SliceByRank, b.executor.Peers = s.sliceByRank, func(_, _ cuda.Context) bool { return s.peers }
	b.executor.Pause = func() { time.Sleep(20 * time.Microsecond) }
	r.Await("exported")
	for _, ordinal := range s.devices {
		window, err := (*scratch.GPU)(nil).Alloc(scratch.Host, arenaBytes)
		r.OK(err)
		a := &arena{Buffer: engine.Buffer{Addr: window.Addr}, window: window}
		b.arenas = append(b.arenas, a)
		if ordinal == onHost {
			continue
		}
		gpu, err := scratch.OpenGPU(ordinal)
		r.OK(err)
		handle, err := os.ReadFile(handleFile(r, ordinal))
		r.OK(err)
		region, err := ipc.ImportDevice(gpu.Context, ipc.Offer{Size: arenaBytes, Handle: cuda.IPCHandle(handle)})
		r.OK(err)
		a.Buffer = engine.Buffer{Addr: region.Addr, Context: region.Context, Peers: region}
	}
	return b
}

func (a *arena) add(data []byte) {
	a.before, a.after = append(a.before, data...), append(a.after, data...)
}

// guard adds guard bytes, up to an offset from a multiple of 64.
func (a *arena) guard(offset int) { a.add(bytes.Repeat([]byte{0xa5}, 64+(-len(a.before)&63)+offset)) }

// placed is a buffer in an arena.
type placed struct {
	*arena
	start, length int
}

// place gives a rank a buffer that holds data, and by default still does after the next check.
func (b *fixture) place(rank, offset int, data []byte) placed {
	a := b.arenas[rank%len(b.arenas)]
	a.guard(offset)
	p := placed{a, len(a.before), len(data)}
	a.add(data)
	return p
}

func (p placed) expect(at uint64, data []byte) { copy(p.after[p.start:][at:p.length], data) }

func (p placed) with(blocks collectives.Blocks) engine.Buffer {
	b := p.Buffer
	b.Addr, b.Blocks = b.Addr+uintptr(p.start), blocks
	return b
}

func (p placed) whole() engine.Buffer { return p.with(collectives.Uniform(1, uint64(p.length))) }

// check starts the jobs, waits once, and compares every arena with what is expected. That ends the
// buffers that were placed.
func (b *fixture) check(what any, jobs ...engine.Job) {
	b.Helper()
	for _, a := range b.arenas {
		a.guard(0)
		require.LessOrEqual(b, len(a.before), arenaBytes)
		b.OK(a.window.Write(0, a.before))
		b.transfer(a, a.Addr, a.window.Addr)
	}
	for _, job := range jobs {
		want := b.processorFor(job)
		processor, err := b.executor.Start(&job)
		require.NoError(b, err, "%v", what)
		require.Equal(b, want, processor, "%v", what)
		clear(job.Buffers)
		clear(job.Factors)
	}
	require.NoError(b, b.executor.Wait(), "%v", what)
	for _, a := range b.arenas {
		b.transfer(a, a.window.Addr, a.Addr)
		b.Same(a.after, b.Read(a.window, len(a.after)), what)
		a.before, a.after = a.before[:0], a.after[:0]
	}
}

// transfer copies between an arena and its window.
func (b *fixture) transfer(a *arena, to, from uintptr) {
	if a.Context == 0 {
		return
	}
	var legacy cuda.Stream
	b.OK(a.Context.Do(func() error {
		b.OK(legacy.Copy(to, from, uint64(len(a.before))))
		return legacy.Synchronize()
	}))
}

func (b *fixture) processorFor(job engine.Job) engine.Processor {
	contexts := map[cuda.Context]bool{}
	for _, sides := range job.Buffers {
		for _, buffer := range sides {
			if buffer.Addr != 0 {
				contexts[buffer.Context] = true
			}
		}
	}
	if b.onlyCPU || len(contexts) == 0 || contexts[0] || len(contexts) > 1 && !b.peers {
		return engine.CPU
	}
	return engine.GPU
}
