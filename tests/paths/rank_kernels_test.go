package paths

import (
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/client"
	"github.com/commsvc/commsvc/internal/layout"
	"github.com/commsvc/commsvc/internal/scratch"
	"github.com/commsvc/commsvc/shm"
	"github.com/commsvc/commsvc/streams"
	"github.com/commsvc/commsvc/tests/harness"
)

var onDevice = harness.Path{Memory: scratch.Device, Order: scratch.CUDAStream}

func newDeviceSandbox(t *testing.T, env ...string) *harness.Sandbox {
	harness.NeedGPU(t)
	s := harness.NewSandbox(t, append(env, harness.WithFastPaths, harness.Patient)...)
	s.Env = append(s.Env, "FAKE_CUDA_TRACE="+s.Dir+"/trace", "FAKE_CUDA_PAUSE="+s.Dir+"/pause")
	return s
}

// warmCase returns a case on a new communicator, whose device buffers the peers have mapped.
func warmCase(r *harness.Rank) *harness.Case {
	r.WarmUp()
	tc := &harness.Case{Rank: r, Path: onDevice, Comm: r.Join("warm"), Stream: r.NewStream(scratch.CUDAStream), Peer: (r.Me + 1) % r.N}
	// The sidecar's advice on how to launch comes with the first operations.
	for range 2 {
		r.AwaitDevicePath(tc.Comm, tc.Stream, r.Alloc(scratch.Device, []byte{0}).Addr)
	}
	return tc
}

// requireDevicePath checks that the ranks' kernels have run all of f's operations. A real GPU's kernel leaves one to the sidecar
// if that is kept from its core for 2 ms, so there most of them is enough.
func requireDevicePath(tc *harness.Case, name string, f func()) harness.Traffic {
	before := tc.Comm.Stats()
	traffic := tc.Observe(name, f)
	after := tc.Comm.Stats()
	ran, byRanks := after.OnGPU+after.OnCPU-before.OnGPU-before.OnCPU, after.ByRanks-before.ByRanks
	if harness.RealGPU {
		require.GreaterOrEqual(tc, 2*byRanks, ran, name)
		return traffic
	}
	require.Equal(tc, ran, byRanks, name)
	require.Zero(tc, traffic.Kernels, "the sidecar launches nothing for %s", name)
	return traffic
}

func randomCollectives(tc *harness.Case) {
	rng, own := rand.New(rand.NewPCG(harness.Seed(), uint64(tc.N))), rand.New(rand.NewPCG(harness.Seed(), uint64(100+tc.Me)))
	batches := 8
	if harness.RealGPU {
		batches = 50
	}
	for range batches {
		trials := make([]*harness.Trial, 6)
		for i := range trials {
			form := harness.Pick(own, []harness.Form{harness.Separate, harness.InPlace, harness.Aliased})
			trials[i] = harness.NewTrial(tc.Rank, own, harness.RandomCall(rng, tc.N), form, [2]scratch.Memory{scratch.Device, scratch.Device}, rng.Uint64())
		}
		harness.RunTrials(tc.Rank, tc.Comm, tc.Stream, trials)
	}
}

// A block that fills the GPU takes two launches, and one that does not, several blocks of one.
func longCollectives(tc *harness.Case) {
	for _, count := range []uint64{50_001, 600_001} {
		for _, kind := range []collectives.Kind{collectives.Allreduce, collectives.Alltoall, collectives.Scan, collectives.Allgather} {
			x := tc.Prepare(collectives.Call{Kind: kind, Count: count, Type: collectives.Float32, Op: collectives.Sum}, scratch.Device, count)
			tc.OK(x.Finish(tc.Comm, tc.Stream))
			x.Check()
			x.Free()
		}
	}
}

func groupOfCollectives(tc *harness.Case) {
	var calls []*harness.PreparedCall
	var works []*client.Work
	for i := range 64 {
		call := collectives.Call{Kind: collectives.Allreduce, Count: uint64(1 + 9*i), Type: collectives.Int16, Op: collectives.Max}
		if i%2 == 0 {
			call = harness.SumOf(call.Count)
		}
		calls = append(calls, tc.Prepare(call, scratch.Device, uint64(i)))
		works = append(works, tc.WorkOf(calls[i]))
	}
	tc.OK(tc.Settle(tc.Group(works...)))
	for _, x := range calls {
		x.Check()
	}
}

// Each step passes on what the last has brought, so a kernel that ran early, late or twice shows. The messages are not eager,
// since the sidecar keeps one of those if its receiver is late.
func ringOfMessages(tc *harness.Case) {
	const steps = 10
	left := (tc.Me + tc.N - 1) % tc.N
	buffers := [2]harness.Buffer{tc.SendBuffer(tc.Me, harness.NotEager), tc.RecvBuffer(harness.NotEager)}
	for i := range steps {
		tc.Call(buffers[i%2].To(tc.Peer, i), buffers[1-i%2].From(left, harness.AnyTag))
	}
	tc.OK(tc.Synchronize(tc.Stream))
	buffers[0].RequireData(harness.RandomBytes((tc.Me+steps*(tc.N-1))%tc.N, harness.NotEager))
}

func requests(tc *harness.Case) {
	left := (tc.Me + tc.N - 1) % tc.N
	out, in, sum := tc.SendBuffer(tc.Me, harness.NotEager), tc.RecvBuffer(harness.NotEager), tc.Prepare(harness.SumOf(1000), scratch.Device, 1)
	statuses := tc.Wait(tc.Start(in.From(left, 3)), tc.Detach(tc.WorkOf(sum)), tc.Start(out.To(tc.Peer, 3)))
	require.Equal(tc, harness.Received(left, 3, harness.NotEager), statuses[0])
	in.RequireData(harness.RandomBytes(left, harness.NotEager))
	sum.Check()
}

// A persistent operation takes the device path when it is started on a CUDA stream, and otherwise goes to the sidecar.
func persistentOperation(tc *harness.Case) {
	const count, runs = 5000, 6
	total, term := tc.Alloc(scratch.Device, make([]byte, count)), tc.Alloc(scratch.Device, harness.RandomBytes(1, count))
	addend := []*scratch.Buffer{total, term, tc.Alloc(scratch.Device, make([]byte, count))}[min(tc.Me, 2)]
	call := collectives.Call{Kind: collectives.Allreduce, Count: count, Type: collectives.Uint8, Op: collectives.Sum}
	w, err := tc.Comm.Collective(call, collectives.Arguments{Addrs: [2]uintptr{addend.Addr, total.Addr}}, harness.Blocking)
	tc.OK(err)
	var group client.Group
	tc.OK(group.Add(w))
	persistent, err := group.Record()
	tc.OK(err)
	run := func(on streams.Stream, times int) {
		for range times {
			tc.OK(persistent.Start(on))
			tc.OK(persistent.Wait(on))
		}
		tc.OK(tc.Synchronize(on))
	}
	requireDevicePath(tc, "a persistent operation", func() { run(tc.Stream, runs) })
	run([]streams.Stream{tc.Stream, harness.Blocking}[tc.Me%2], 1)
	traffic := requireDevicePath(tc, "the same again", func() { run(tc.Stream, runs) })
	if slices.Contains(tc.Sandbox.Env, "FAKE_CUDA_MPS=1") {
		require.Zero(tc, traffic.MemoryOperations, "under MPS kernels take every step")
	}
	want := harness.RandomBytes(1, count)
	for i := range want {
		want[i] *= 2*runs + 1
	}
	tc.Same(want, tc.Read(total, count), "the total")
	_, err = persistent.Free()
	tc.OK(err)
}

// The sidecar has planned the enqueued run for the library's kernel, but a kernel of the program's comes first. Here the CPU takes its steps.
func TestProgramsKernelStartsAheadOfAnEnqueuedStart(t *testing.T) {
	newDeviceSandbox(t, "CUDA_DEVICE_MAX_CONNECTIONS=32").RunRanks(2, func(r *harness.Rank) {
		tc := warmCase(r)
		x := tc.Prepare(harness.SumOf(1000), scratch.Device, 1)
		var group client.Group
		tc.OK(group.Add(tc.WorkOf(x)))
		persistent, err := group.Record()
		tc.OK(err)
		release := tc.Hold(tc.Stream)
		tc.OK(persistent.Start(tc.Stream))
		tc.OK(persistent.Wait(tc.Stream))
		var handle client.DevicePersistent
		tc.OK(r.GPU().Context.Do(func() (err error) {
			handle, err = persistent.Device(1)
			return err
		}))
		time.Sleep(100 * time.Millisecond)
		tc.Barrier("planned")
		store := func(addr uintptr, value uint32) { shm.Put(addr, binary.NativeEndian.AppendUint32(nil, value)) }
		store(handle.Idle, 0)
		store(handle.Ready, layout.All)
		store(handle.Doorbell, 1)
		harness.Eventually(r.T, "the run ends", func() bool { return shm.BytesAt(handle.Done, 1)[0] != 0 })
		x.Check()
		store(handle.Done, 0)
		store(handle.Idle, 1)
		requireDevicePath(tc, "the enqueued run", func() {
			release()
			tc.OK(tc.Synchronize(tc.Stream))
		})
		x.Check()
		_, err = persistent.Free()
		tc.OK(err)
	})
}

func warmJob(r *harness.Rank) {
	tc := warmCase(r)
	for i, work := range []func(*harness.Case){randomCollectives, longCollectives, groupOfCollectives, ringOfMessages, requests} {
		requireDevicePath(tc, fmt.Sprint("workload ", i), func() { work(tc) })
	}
	persistentOperation(tc)
}

//suite:passes race quick
func TestWarmJobLaunchesNothingFromTheSidecar(t *testing.T) { newDeviceSandbox(t).RunRanks(3, warmJob) }

//suite:passes mps quick-mps
func TestWarmJobLaunchesNothingFromTheSidecarUnderMPS(t *testing.T) {
	s := harness.UnderMPS(t)
	s.Env = append(s.Env, harness.Patient)
	s.RunRanks(3, warmJob)
}

// One GPU can run the protocol for several, if its ranks run at once.
//
//suite:passes mps quick-mps
func TestSlicesOfRanksUnderMPS(t *testing.T) {
	s := harness.UnderMPS(t)
	s.Env = append(s.Env, harness.Patient, "COMMSVC_SLICE_BY_RANK=1")
	s.RunRanks(3, warmJob)
}

// No GPU's kernel moves more over its links than a ring would.
func TestRanksOnSeveralGPUsRunASliceEach(t *testing.T) {
	const n = 4
	harness.NeedFakeGPU(t)
	newDeviceSandbox(t, "NCCL_P2P_LEVEL=SYS").RunRanks(n, func(r *harness.Rank) {
		r.Ordinal = r.Me
		tc := warmCase(r)
		for i, work := range []func(*harness.Case){randomCollectives, groupOfCollectives, ringOfMessages} {
			requireDevicePath(tc, fmt.Sprint("workload ", i), func() { work(tc) })
		}
		for _, want := range []struct {
			kind    collectives.Kind
			crossed uint64
		}{{collectives.Allreduce, 2 * (n - 1) * longBlock / n}, {collectives.Allgather, (n - 1) * longBlock}} {
			x := r.Prepare(longCall(want.kind), scratch.Device, 1)
			// A kernel writes its line of the trace when its stream has passed.
			got := r.Observe(want.kind.String(), func() { r.OK(x.Finish(tc.Comm, tc.Stream)) })
			x.Check()
			require.Equal(r, map[int]uint64{0: want.crossed, 1: want.crossed, 2: want.crossed, 3: want.crossed}, got.ByRanks, want.kind)
		}
		// A request's kernel cannot wait for its peers, and these links carry no atomics, so the sidecar runs it.
		requests(tc)
	})
}

// One thread drives endpoints on two GPUs. The kernel of one loses patience, so the sidecar runs its slice, and only that.
func TestSidecarRunsTheSliceThatAKernelLeaves(t *testing.T) {
	harness.NeedFakeGPU(t)
	s := harness.NewGPUNode(t, 2, harness.WithFastPaths, "FAKE_CUDA_SLOW_CLOCK=100")
	s.RunRanks(1, func(r *harness.Rank) {
		parent := &harness.Case{Rank: r, Comm: r.Join("parent"), Stream: harness.Blocking}
		endpoints := parent.Derived(func(d client.Deliver) (*client.Work, error) { return parent.Comm.CreateEndpoints(2, d) })
		var on [2]streams.Stream
		var buffers [2]*scratch.Buffer
		for i := range endpoints {
			r.Ordinal, r.OpenedGPU = i, nil
			on[i], buffers[i] = r.NewStream(scratch.CUDAStream), r.Alloc(scratch.Device, make([]byte, longBlock))
		}
		// In place, a slice that ran twice would show.
		double := func(late bool) {
			var works []*client.Work
			for i, c := range endpoints {
				r.OK(buffers[i].Write(0, harness.RandomBytes(1, longBlock)))
				call := collectives.Call{Kind: collectives.Allreduce, Count: longBlock, Type: collectives.Uint8, Op: collectives.Sum}
				w, err := c.Collective(call, collectives.Arguments{Addrs: [2]uintptr{buffers[i].Addr, buffers[i].Addr}}, on[i])
				r.OK(err)
				works = append(works, w)
			}
			release := func() {}
			if late {
				release = r.Hold(on[1])
			}
			if r.OK(parent.Group(works...)); late {
				time.Sleep(time.Second)
			}
			release()
			want := harness.RandomBytes(1, longBlock)
			for i := range want {
				want[i] *= 2
			}
			for i := range endpoints {
				r.OK(r.Synchronize(on[i]))
				r.Same(want, r.Read(buffers[i], longBlock), i)
			}
		}
		harness.Eventually(r.T, "the device path", func() bool { double(false); return endpoints[0].Stats().ByRanks > 0 })
		got := r.Observe("late", func() { double(true) })
		require.Equal(r, map[int]uint64{1: longBlock}, got.ByRanks)
		require.EqualValues(r, longBlock, got.Crossed)
	})
}

//suite:passes quick
func TestEndpointsTakeTheDevicePath(t *testing.T) {
	const n = 3
	newDeviceSandbox(t).RunRanks(1, func(r *harness.Rank) {
		r.WarmUp()
		tc := &harness.Case{Rank: r, Comm: r.Join("parent"), Stream: harness.Blocking}
		endpoints := tc.Derived(func(d client.Deliver) (*client.Work, error) { return tc.Comm.CreateEndpoints(n, d) })
		shared := r.NewStream(scratch.CUDAStream)
		on := []streams.Stream{shared, r.NewStream(scratch.CUDAStream), shared}
		requireDevicePath(tc.WithComm(endpoints[1]), "endpoints", func() {
			for step := range uint64(20) {
				var sums [n]*harness.PreparedCall
				var works []*client.Work
				for i, c := range endpoints {
					sums[i] = r.PrepareAs(i, n, harness.SumOf(1+999*step), scratch.Device, step)
					works = append(works, tc.WithComm(c).WithStream(on[i]).WorkOf(sums[i]))
				}
				r.OK(tc.Group(works...))
				for i, x := range sums {
					r.OK(r.Synchronize(on[i]))
					x.Check()
				}
			}
		})
	})
}

// Short blocks of many ranks are much traffic, but work for one thread block. The next call's blocks use the same work lists.
func TestNarrowCallOfManyRanksLeavesItsListsClean(t *testing.T) {
	harness.NeedFakeGPU(t)
	newDeviceSandbox(t, "FAKE_CUDA_HEAD_START_MS=50").RunRanks(1, func(r *harness.Rank) {
		r.WarmUp()
		tc := &harness.Case{Rank: r, Comm: r.Join("parent"), Stream: r.NewStream(scratch.CUDAStream)}
		for _, size := range []struct{ ranks, bytes int }{{17, 16_000}, {4, 30_000}} {
			endpoints := tc.WithStream(harness.Blocking).Derived(func(d client.Deliver) (*client.Work, error) {
				return tc.Comm.CreateEndpoints(int32(size.ranks), d)
			})
			call := collectives.Call{Kind: collectives.Allreduce, Count: uint64(size.bytes), Type: collectives.Uint8, Op: collectives.Sum}
			var sums []*harness.PreparedCall
			var works []*client.Work
			for i, c := range endpoints {
				sums = append(sums, r.PrepareAs(i, size.ranks, call, scratch.Device, 1))
				works = append(works, tc.WithComm(c).WorkOf(sums[i]))
			}
			requireDevicePath(tc.WithComm(endpoints[0]), fmt.Sprint(size), func() { r.OK(tc.Settle(tc.Group(works...))) })
			for i, x := range sums {
				x.Check()
				r.OK(endpoints[i].Synchronize())
			}
		}
	})
}

// A small send does not wait for its receiver's stream, although the kernels have been offered the message.
func TestEagerSendIsRecalledFromALateReceiver(t *testing.T) {
	newDeviceSandbox(t).RunRanks(2, func(r *harness.Rank) {
		tc := warmCase(r)
		b := tc.SendBuffer(r.Me, 100)
		if r.Me == 1 {
			release := r.Hold(tc.Stream)
			tc.Call(b.From(0, 0))
			r.Signal("posted")
			r.Await("overwritten")
			release()
			r.OK(r.Synchronize(tc.Stream))
			b.RequireData(harness.RandomBytes(0, 100))
			return
		}
		r.Await("posted")
		r.OK(tc.Finish(b.To(1, 0)))
		r.OK(b.Allocation.Write(harness.GuardBytes, make([]byte, 100)))
		r.Signal("overwritten")
	})
}
