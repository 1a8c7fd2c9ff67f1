package tests

import (
	"bytes"
	"fmt"
	"os"
	"slices"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/client"
	"github.com/commsvc/commsvc/internal/cuda"
	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/internal/reference"
	"github.com/commsvc/commsvc/internal/scratch"
	"github.com/commsvc/commsvc/shm"
	"github.com/commsvc/commsvc/streams"
)

const firstWords, lastWords = "the rank starts\n", "the rank dies on purpose\n"

// rank is what a test's body has in each child process. Its helpers fail the test on any error.
type rank struct {
	*testing.T
	site    *site
	me, n   int
	process *client.Process
	ordinal int // of the GPU that it uses
	opened  *scratch.GPU
}

func newRank(s *site, me, n int) *rank {
	fmt.Print(firstWords)
	return &rank{T: s.t, site: s, me: me, n: n, process: client.NewProcess(client.GoEnv(command()))}
}

func (r *rank) ok(err error) {
	r.Helper()
	require.NoError(r, err)
}

// fails checks an error's code, and that it says each of the phrases.
func (r *rank) fails(err error, code fault.Code, phrases ...string) {
	r.Helper()
	require.Equal(r, code, fault.CodeOf(err), "%v", err)
	for _, phrase := range phrases {
		require.ErrorContains(r, err, phrase)
	}
}

func (r *rank) join(name string) *client.Comm { return r.joinWithin(name, 0) }

func (r *rank) joinWithin(name string, seconds float64) *client.Comm {
	r.Helper()
	if seconds != 0 {
		// A short timeout must not be spent on waiting for slow processes to start.
		r.ok(r.join(name + " (gathering)").Free())
	}
	c, err := r.process.Join(name, r.me, r.n, r.config(seconds))
	r.ok(err)
	return c
}

func (r *rank) config(seconds float64) client.Config {
	return client.Config{Timeout: seconds, Device: client.NoDevice, Rendezvous: r.site.rendezvous()}
}

func (r *rank) die() {
	require.False(r, r.Failed())
	fmt.Print(lastWords)
	_ = syscall.Kill(os.Getpid(), syscall.SIGKILL)
	select {}
}

// signal and await order ranks without commsvc.
func (r *rank) signal(event string) { r.ok(os.WriteFile(r.site.dir+"/event "+event, nil, 0o600)) }

func (r *rank) await(event string) {
	eventually(r.T, event, func() bool {
		_, err := os.Stat(r.site.dir + "/event " + event)
		return err == nil
	})
}

func (r *rank) meet(place string) { r.meetAmong(r.n, place) }

// meetAmong is for the first n ranks.
func (r *rank) meetAmong(n int, place string) {
	r.signal(fmt.Sprint(place, r.me))
	for other := range n {
		r.await(fmt.Sprint(place, other))
	}
}

func (r *rank) gpu() *scratch.GPU {
	if r.opened == nil {
		var err error
		r.opened, err = scratch.OpenGPU(r.ordinal)
		r.ok(err)
	}
	return r.opened
}

func (r *rank) stream(order scratch.Order) streams.Stream {
	if order == scratch.CUDAStream {
		r.gpu()
	}
	s, err := r.opened.NewStream(order)
	r.ok(err)
	return s
}

func (r *rank) synchronize(s streams.Stream) error {
	_, err := r.process.Synchronize(s)
	return err
}

// lendable is host memory from commsvc_alloc.
const lendable scratch.Memory = "lendable"

func (r *rank) alloc(memory scratch.Memory, data []byte) *scratch.Buffer {
	if memory == lendable {
		addr, err := r.process.Alloc(uint64(len(data)+1), client.HostMemory)
		r.ok(err)
		b := scratch.Adopt(addr, func() error { return r.process.Free(addr) })
		r.ok(b.Write(0, data))
		return b
	}
	if memory != scratch.Host {
		r.gpu()
	}
	b, err := r.opened.Alloc(memory, uint64(len(data)))
	r.ok(err)
	r.ok(b.Write(0, data))
	return b
}

func (r *rank) read(b *scratch.Buffer, length int) []byte {
	data := make([]byte, length)
	r.ok(b.Read(0, data))
	return data
}

func (r *rank) same(want, got []byte, what any) {
	r.Helper()
	require.Len(r, got, len(want))
	if bytes.Equal(want, got) {
		return
	}
	at := 0
	for want[at] == got[at] {
		at++
	}
	end := min(at+16, len(want))
	r.Fatalf("%+v: from byte %d of %d, want %x, got %x", what, at, len(want), want[at:end], got[at:end])
}

// hold blocks a stream, as slow work would, until release is called.
func (r *rank) hold(s streams.Stream) (release func()) {
	if host, ok := s.(*streams.Host); ok {
		released := make(chan struct{})
		host.Enqueue(func() { <-released })
		return func() { close(released) }
	}
	segment, err := shm.Create("gate", os.Getpagesize())
	r.ok(err)
	r.ok(r.gpu().Context.Do(func() error {
		flag, err := cuda.Pin(segment.Addr(), os.Getpagesize())
		r.ok(err)
		return cuda.Stream(s.(streams.CUDA)).Batch(cuda.WaitAtLeast(flag, 1))
	}))
	release = func() { shm.View[shm.Flag](segment).Store(1) }
	r.Cleanup(release)
	return release
}

var barrier = collectives.Call{Kind: collectives.Barrier}

func sumOf(count uint64) collectives.Call {
	return collectives.Call{Kind: collectives.Allreduce, Count: count, Type: collectives.Float32, Op: collectives.Sum}
}

// exchange is one call with its own buffers and its right answer.
type exchange struct {
	r           *rank
	call        collectives.Call
	input, want []byte
	send, recv  *scratch.Buffer
}

func (r *rank) prepare(call collectives.Call, memory scratch.Memory, seed uint64) *exchange {
	return r.prepareAs(r.me, r.n, call, memory, seed)
}

func (r *rank) prepareAs(me, n int, call collectives.Call, memory scratch.Memory, seed uint64) *exchange {
	return r.prepareOn(r.site.homes(n), me, n, call, memory, seed)
}

func (r *rank) prepareOn(homes []int, me, n int, call collectives.Call, memory scratch.Memory, seed uint64) *exchange {
	input, want := reference.Example(call, me, n, seed, homes...)
	return &exchange{r, call, input, want, r.alloc(memory, input), r.alloc(memory, make([]byte, len(want)))}
}

func (x *exchange) issue(c *client.Comm, s streams.Stream) error {
	return c.Issue(x.call, x.send.Addr, x.recv.Addr, s)
}

// finish issues the call and waits for it, and returns the error of either.
func (x *exchange) finish(c *client.Comm, s streams.Stream) error {
	err := x.issue(c, s)
	if later := x.r.synchronize(s); err == nil {
		return later
	}
	return err
}

func (x *exchange) check() {
	x.r.Helper()
	x.r.same(x.want, x.r.read(x.recv, len(x.want)), x.call)
}

func (x *exchange) free() {
	x.r.ok(x.send.Free())
	x.r.ok(x.recv.Free())
}

// allreduce runs and checks a small sum.
func (r *rank) allreduce(c *client.Comm, memory scratch.Memory, s streams.Stream) {
	r.Helper()
	x := r.prepareOn(c.Homes(), c.Rank(), c.Size(), sumOf(1000), memory, 1)
	r.ok(x.finish(c, s))
	x.check()
}

// path is one way for a rank to take part.
type path struct {
	memory scratch.Memory
	order  scratch.Order
}

var (
	hostPaths = []path{{scratch.Host, scratch.Blocking}, {scratch.Host, scratch.HostStream}}
	allPaths  = append([]path{
		{scratch.Host, scratch.CUDAStream},
		{scratch.Device, scratch.Blocking}, {scratch.Device, scratch.HostStream}, {scratch.Device, scratch.CUDAStream},
		{scratch.Managed, scratch.Blocking}, {scratch.Managed, scratch.HostStream}, {scratch.Managed, scratch.CUDAStream},
	}, hostPaths...)
	// The hand-offs that differ: inline, a worker, a CUDA stream alone, with copies, and with a helper.
	mainPaths = append([]path{
		{scratch.Device, scratch.CUDAStream}, {scratch.Managed, scratch.CUDAStream}, {scratch.Host, scratch.CUDAStream},
	}, hostPaths...)
	queuedPaths = slices.DeleteFunc(slices.Clone(mainPaths), func(p path) bool { return p.order == scratch.Blocking })
)

// onEach runs a subtest for each path, in n ranks.
func onEach(t *testing.T, paths []path, n int, body func(*rank, path)) {
	if !inRank() {
		t.Parallel()
	}
	for _, p := range paths {
		t.Run(fmt.Sprintf("%s_memory_%s_stream", p.memory, p.order), func(t *testing.T) {
			if !slices.Contains(hostPaths, p) {
				needGPU(t)
			}
			newSite(t).runRanks(n, func(r *rank) { body(r, p) })
		})
	}
}
