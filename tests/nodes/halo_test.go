package nodes

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/client"
	"github.com/commsvc/commsvc/internal/observe"
	"github.com/commsvc/commsvc/shm"
	"github.com/commsvc/commsvc/tests/harness"
)

// Three ranks share node 1, and each has neighbors on both nodes. A rank that a busy machine holds up hands its requests over, so some
// of the rounds may not keep the host path.
func TestHaloAcrossNodesKeepsTheHostPathWithinEach(t *testing.T) {
	const ranks, rounds = 4, 30
	harness.NewSandbox(t, harness.WithFastPaths).WithNodes(2).RunRanks(ranks, func(r *harness.Rank) {
		tc := r.HostCase("halo", 0)
		onHostPath := func(mark string) uint64 {
			r.Barrier(mark)
			defer r.Barrier("after " + mark)
			return r.Sandbox.Node(1).Top().Totals[observe.HostShortcut].Operations
		}
		for _, length := range []int{100, 3 * collectives.EagerBytes} {
			var ends []client.End
			out, in := tc.SendBuffer(r.Me, length), map[int]harness.Buffer{}
			for step := 1; step < ranks; step++ {
				peer := (r.Me + step) % ranks
				in[peer] = tc.RecvBuffer(length)
				ends = append(ends, in[peer].From(peer, 0), out.To(peer, 0))
			}
			var group client.Group
			for _, end := range ends {
				w, err := tc.Comm.Messages(harness.Blocking, end)
				r.OK(err)
				r.OK(group.Add(w))
			}
			persistent, err := group.Record()
			r.OK(err)
			for form, exchange := range []func(){
				func() {
					var requests []*client.Request
					for _, end := range ends {
						requests = append(requests, tc.Start(end))
					}
					tc.Wait(requests...)
				},
				func() {
					w, err := tc.Comm.Messages(harness.Blocking, ends...)
					r.OK(err)
					r.OK(w.Run())
				},
				func() {
					r.OK(persistent.Start(harness.Blocking))
					r.OK(persistent.Wait(harness.Blocking))
				},
			} {
				name := fmt.Sprint("form ", form, " with ", length)
				before := onHostPath("before " + name)
				for range rounds {
					for _, b := range in {
						shm.Put(b.Addr(), harness.Unwritten(length))
					}
					exchange()
					for peer, b := range in {
						b.RequireData(harness.RandomBytes(peer, length))
					}
				}
				// Within that node, a round has six sends and six receives.
				require.Greater(r, onHostPath(name)-before, uint64(9*rounds), name)
			}
			_, err = persistent.Free()
			r.OK(err)
		}
	})
}
