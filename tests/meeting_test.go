package tests

import (
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/client"
	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/internal/scratch"
	"github.com/commsvc/commsvc/streams"
)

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

// A stream is stuck behind the application's own work. When it goes on, the buffers may be gone.
func TestRanksInOneProcessGiveUpOnAStuckStream(t *testing.T) {
	needGPU(t)
	outputs := newSite(t, withShortcuts).runRanks(1, func(r *rank) {
		const n = 3
		r.signalWarnings()
		on := [n]streams.Stream{r.stream(scratch.CUDAStream), r.stream(scratch.CUDAStream), r.stream(scratch.CUDAStream)}
		v := &scene{rank: r, c: r.join("parent"), s: blocking}
		for _, end := range []struct {
			stuck int
			code  fault.Code
			text  string
		}{
			{0, fault.Aborted, "aborted"}, {2, fault.Aborted, "aborted"},
			{1, fault.Timeout, "allreduce #2 timed out after 1s: rank 1 called it, but the stream has not got there"},
		} {
			endpoints := v.derived(func(d client.Deliver) (*client.Work, error) { return v.c.CreateEndpoints(n, d) })
			var sums [3][n]*exchange
			for step := range sums {
				for i := range n {
					sums[step][i] = r.prepareAs(i, n, sumOf(1000), scratch.Device, uint64(step))
				}
			}
			issue := func(step int) {
				var works []*client.Work
				for i, c := range endpoints {
					works = append(works, v.in(c).on(on[i]).workOf(sums[step][i]))
				}
				r.ok(v.together(works...))
			}
			issue(0)
			for i := range n {
				r.ok(r.synchronize(on[i]))
			}
			release := r.hold(on[end.stuck])
			issue(1)
			issue(2)
			if end.code == fault.Aborted {
				endpoints[1].Abort()
			} else {
				r.ok(endpoints[0].SetTimeout(3))
				r.await("warned")
				r.ok(endpoints[0].SetTimeout(1))
			}
			for i := range n {
				if i != end.stuck {
					r.fails(r.synchronize(on[i]), end.code, end.text)
				}
			}
			release()
			r.fails(r.synchronize(on[end.stuck]), end.code, end.text)
			for i, c := range endpoints {
				sums[0][i].check()
				for _, x := range []*exchange{sums[1][i], sums[2][i]} {
					r.same(make([]byte, len(x.want)), r.read(x.recv, len(x.want)), "an output")
				}
				r.ok(c.Free())
			}
		}
		require.Empty(r, r.site.status().GetGpus())
	})
	assert.Equal(t, 1, strings.Count(outputs[0], "commsvc warning: "), outputs[0])
	assert.Regexp(t, `allreduce #2 has waited [\d.]+s of 3s: rank 1 called it`, outputs[0])
}
