package tests

import (
	"fmt"
	"math/rand/v2"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/client"
	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/internal/scratch"
	"github.com/commsvc/commsvc/streams"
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

func TestRanksInOneProcessNeedNoSidecarKernel(t *testing.T) {
	needGPU(t)
	for _, driver := range []string{"threads", "groups"} {
		t.Run(driver, func(t *testing.T) {
			newSite(t, withShortcuts).runRanks(1, func(r *rank) {
				const n = 3
				v := &scene{rank: r, c: r.join("parent"), s: blocking}
				endpoints := v.derived(func(d client.Deliver) (*client.Work, error) { return v.c.CreateEndpoints(n, d) })
				shared := r.stream(scratch.CUDAStream)
				on := []streams.Stream{shared, r.stream(scratch.CUDAStream), shared}
				// issue has every rank make its call.
				issue := func(calls [n]collectives.Call, addrs [n][2]uintptr) (errs [n]error) {
					var works [n]*client.Work
					for i := range n {
						var err error
						works[i], err = endpoints[i].Collective(calls[i], collectives.Arguments{Addrs: addrs[i]}, on[i])
						r.ok(err)
					}
					if driver == "groups" {
						errs[0] = v.together(works[:]...)
					} else {
						inThreads(n, func(i int) { errs[i] = works[i].Run() })
					}
					return errs
				}

				rng := rand.New(rand.NewPCG(seed(), 0))
				for range 60 {
					call, dataSeed := randomCall(rng, n), rng.Uint64()
					var trials [n]*trial
					var addrs [n][2]uintptr
					for i := range n {
						as := *r
						as.me, as.n = i, n
						trials[i] = newTrial(&as, rng, call, pick(rng, []form{separate, inPlace, aliased}), [2]scratch.Memory{scratch.Device, scratch.Device}, dataSeed)
						addrs[i] = [2]uintptr{trials[i].send, trials[i].recv}
					}
					require.Zero(r, issue([n]collectives.Call{call, call, call}, addrs))
					for i, t := range trials {
						r.ok(r.synchronize(on[i]))
						t.check(r)
					}
				}
				stats := endpoints[1].Stats()
				require.Equal(r, [2]uint64{60, 60}, [2]uint64{stats.Issued, stats.Retired})
				// Threads go to the sidecar if they are kept apart for long.
				if driver == "groups" {
					require.Empty(r, r.site.status().GetGpus())
					require.EqualValues(r, 60, stats.OnGPU)
				}

				b := r.alloc(scratch.Device, make([]byte, 300))
				issue([n]collectives.Call{sumOf(2), sumOf(2), sumOf(3)}, [n][2]uintptr{{b.Addr, b.Addr}, {b.Addr + 100, b.Addr + 100}, {b.Addr + 200, b.Addr + 200}})
				_ = r.synchronize(on[0])
				eventually(r.T, "the mismatch", func() bool { return endpoints[0].Err() != nil })
				r.fails(endpoints[0].Err(), fault.Mismatch, "disagree on the count")
			})
		})
	}
}
