package tests

import (
	"fmt"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/client"
	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/internal/scratch"
)

func TestSmallDeviceBuffersGoThroughTheCPU(t *testing.T) {
	needGPU(t)
	newSite(t, withShortcuts).runRanks(2, func(r *rank) {
		s := r.stream(scratch.CUDAStream)
		c := r.join("small")
		// A stream that is not idle must not wait for the kernel to load.
		x := r.prepare(sumOf(1000), scratch.Device, 1)
		release := r.hold(s)
		r.ok(x.issue(c, s))
		require.Equal(r, [2]int{client.PathDirect, client.PathDirect}, c.LastPath().Buffers)
		release()
		r.ok(r.synchronize(s))
		x.check()

		r.allreduce(c, scratch.Device, s)
		require.Equal(r, client.Path{
			Buffers: [2]int{client.PathStaged, client.PathStaged}, Processor: client.OnCPU,
			Reason: "send is staged because it is small, so the CPU is quicker than another turn on the GPU",
		}, c.LastPath())

		// More copies than one launch takes.
		v := &scene{rank: r, c: c, s: s}
		var group []*exchange
		var works []*client.Work
		for i := range 150 {
			group = append(group, r.prepare(sumOf(uint64(1+i*9)), scratch.Device, uint64(i)))
			works = append(works, v.workOf(group[i]))
		}
		r.ok(v.settle(v.together(works...)))
		for _, x := range group {
			x.check()
		}
		require.EqualValues(r, 151, c.Stats().OnCPU)
	})
}

// underMPS is on the real GPU only within `commsvc run --mps`.
func underMPS(t *testing.T) *site {
	if needGPU(t); realGPU && os.Getenv("CUDA_MPS_PIPE_DIRECTORY") == "" {
		skip(t, "it needs MPS (make test-gpu runs it apart)")
	}
	s := newSite(t, withShortcuts, "FAKE_CUDA_MPS=1")
	s.env = append(s.env, "FAKE_CUDA_TRACE="+s.dir+"/trace")
	return s
}

func TestRandomProgramsUnderMPS(t *testing.T) {
	for name, orders := range map[string][]scratch.Order{"cuda": {scratch.CUDAStream}, "mixed": everyOrder} {
		t.Run(name, func(t *testing.T) {
			underMPS(t).runRanks(3, func(r *rank) {
				stats := randomProgram(r, []scratch.Memory{scratch.Device}, orders)
				require.Zero(r, stats.Staged, stats.Reason)
			})
		})
	}
}

// Each step adds to the last one's result, so a kernel that ran early, late or twice shows.
func TestKernelsAreLaunchedEarlyUnderMPS(t *testing.T) {
	s := underMPS(t)
	s.runRanks(2, func(r *rank) {
		stream := r.stream(scratch.CUDAStream)
		c, steps := r.join("early"), 41
		r.allreduce(c, scratch.Device, stream)
		for _, count := range []int{1, 20_000} {
			call := collectives.Call{Kind: collectives.Allreduce, Count: uint64(count), Type: collectives.Uint8, Op: collectives.Sum}
			b, term, want := r.alloc(scratch.Device, make([]byte, count)), r.alloc(scratch.Device, noise(1, count)), noise(1, count)
			for i := range want {
				want[i] *= byte(steps)
			}
			// The first kernels give up, because rank 1's stream is held.
			release := r.hold(stream)
			for range steps {
				r.ok(c.Issue(call, []uintptr{b.Addr, term.Addr}[r.me], b.Addr, stream))
			}
			time.Sleep(time.Duration(r.me) * 100 * time.Millisecond)
			release()
			r.ok(r.synchronize(stream))
			r.same(want, r.read(b, count), count)
		}
		require.EqualValues(r, 1+2*steps, c.Stats().OnGPU)
	})
	if !realGPU {
		assert.Contains(t, s.fileText("trace"), "early")
	}
}

func TestFailuresEndAVigilUnderMPS(t *testing.T) {
	underMPS(t).runRanks(2, func(r *rank) {
		s := r.stream(scratch.CUDAStream)
		first, second := r.join("first"), r.join("second")
		r.allreduce(first, scratch.Device, s)
		x, behind := r.prepare(sumOf(1000), scratch.Device, 1), r.prepare(sumOf(1000), scratch.Device, 2)
		// Rank 1 skips the first, so only the failure ends it; and garbage must not reach it in the second.
		if r.me == 0 {
			r.ok(x.issue(first, s))
		}
		r.ok(behind.issue(second, s))
		if r.meet("issued"); r.me == 0 {
			first.Abort()
		}
		r.fails(r.synchronize(s), fault.Aborted)
		r.same(make([]byte, len(behind.want)), r.read(behind.recv, len(behind.want)), "the output")

		c := r.join("mismatched")
		r.fails(r.prepare(sumOf(uint64(10+r.me)), scratch.Device, 1).finish(c, s), fault.Mismatch, "count")
	})
}

// The ranks leave as soon as their own streams are done, which can be before the sidecar knows.
func TestExitRightAfterAKernelUnderMPS(t *testing.T) {
	s := underMPS(t)
	s.runRanks(3, func(r *rank) {
		stream := r.stream(scratch.CUDAStream)
		for round := range 20 {
			c := r.join(fmt.Sprint("brief", round))
			r.allreduce(c, scratch.Device, stream)
			r.ok(c.Free())
		}
	})
	assert.NotContains(t, s.fileText("log"), "failed")
}

func TestMessagesUnderMPS(t *testing.T) {
	s := underMPS(t)
	s.runRanks(2, func(r *rank) {
		r.gpu()
		r.perform(path{scratch.Device, scratch.CUDAStream}, lengthsDoNotOvertake, wildcardsTakeTheFirstThatFits, messagesToSelf,
			shortMessageChangesOnlyItsBytes, truncationConcernsOneReceive, eagerSendNeedsNoReceiver, facesOfAnArray, callOrderHoldsAcrossStreams,
			anySourceSkipsUnreachedSends, ssendWaitsForTheReceiversStream, echoWithoutSynchronizing, groupRunsInAnyOrder, groupOutgrowsTheDriversQueue)
	})
}

func TestConvoysUnderMPS(t *testing.T) {
	s := underMPS(t)
	s.runRanks(3, func(r *rank) {
		r.gpu()
		r.perform(path{scratch.Device, scratch.CUDAStream}, lettersGoRoundARing, groupsNeedNotMatch, messageWaitsForNoThirdRank)
	})
	if !realGPU {
		assert.Contains(t, s.fileText("trace"), "early")
	}
}

// Each step passes on what the last has brought, beside a collective, and all are enqueued before any can run.
func lettersGoRoundARing(v *scene) {
	const steps = 20
	left := (v.me + v.n - 1) % v.n
	for _, length := range []int{100, 1<<20 + 1} {
		buffers, sum := [2]parcel{v.letter(v.me, length), v.room(length)}, v.prepare(sumOf(100), v.memory, 1)
		release := v.hold(v.s)
		for i := range steps {
			works := []*client.Work{v.work(buffers[i%2].to(v.peer, i), buffers[1-i%2].from(left, anyTag))}
			if i%3 == 0 {
				works = append(works, v.workOf(sum))
			}
			v.ok(v.together(works...))
		}
		v.meet(fmt.Sprint("issued ", length))
		release()
		v.ok(v.synchronize(v.s))
		buffers[0].holds(noise((v.me+steps*(v.n-1))%v.n, length))
		sum.check()
	}
}

func groupsNeedNotMatch(v *scene) {
	for apart := range v.n + 1 {
		first, second := v.prepare(sumOf(100), v.memory, 1), v.prepare(sumOf(5000), v.memory, 2)
		if v.me == apart {
			v.ok(first.issue(v.c, v.s))
			v.ok(second.issue(v.c, v.s))
		} else {
			v.ok(v.together(v.workOf(first), v.workOf(second)))
		}
		v.ok(v.synchronize(v.s))
		first.check()
		second.check()
	}
}

// Rank 1 takes from 0 and gives to 2, whose stream goes on only once 0 has finished.
func messageWaitsForNoThirdRank(v *scene) {
	out, in := v.letter(v.me, notEager), v.room(notEager)
	release := v.hold(v.s)
	v.call([][]client.End{{out.to(1, 0)}, {out.to(2, 0), in.from(0, 0)}, {in.from(1, 0)}}[v.me]...)
	if v.meet("issued"); v.me == 2 {
		v.await("finished 0")
	}
	release()
	v.ok(v.synchronize(v.s))
	if v.signal(fmt.Sprint("finished ", v.me)); v.me > 0 {
		in.holds(noise(v.me-1, notEager))
	}
}

// Rank 0 passes on what it never gets. The kernel for that is launched, and slow, when the rank aborts.
func TestEarlyKernelTakesNoGarbageUnderMPS(t *testing.T) {
	s := underMPS(t)
	s.env = append(s.env, "FAKE_CUDA_LAUNCH_MS=500")
	s.runRanks(2, func(r *rank) {
		v := &scene{rank: r, path: path{scratch.Device, scratch.CUDAStream}, s: r.stream(scratch.CUDAStream), c: r.join("relay")}
		b := v.letter(r.me, 100)
		r.allreduce(v.c, v.memory, v.s)
		if v.call(b.from(1-r.me, 0)); r.me == 0 {
			v.call(b.to(1, 0))
		}
		if r.meet("issued"); r.me == 0 {
			time.Sleep(100 * time.Millisecond)
			v.c.Abort()
		}
		r.fails(r.synchronize(v.s), fault.Aborted)
		b.holds(noise(r.me, 100))
	})
}
