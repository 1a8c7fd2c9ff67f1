package nodes

import (
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/client"
	"github.com/commsvc/commsvc/internal/observe"
	"github.com/commsvc/commsvc/shm"
	"github.com/commsvc/commsvc/tests/harness"
)

// A rank that a busy machine holds up hands its requests over, so only most messages need take the host path.
func TestShortMessagesTakeTheHostPathAcrossNodes(t *testing.T) {
	const rounds = 50
	lengths := []int{0, 8, 1000, 20_000, collectives.EagerBytes}
	harness.NewSandbox(t, harness.WithFastPaths).WithNodes(2).RunRanks(2, func(r *harness.Rank) {
		tc := r.HostCase("short", 0)
		for _, length := range lengths {
			out, in := tc.SendBuffer(r.Me, length), tc.RecvBuffer(length)
			for range rounds {
				shm.Put(in.Addr(), harness.Unwritten(length))
				require.Equal(r, harness.Received(tc.Peer, 3, length), tc.Wait(tc.Start(in.From(tc.Peer, harness.AnyTag)), tc.Start(out.To(tc.Peer, 3)))[0])
				in.RequireData(harness.RandomBytes(tc.Peer, length))
			}
		}
		r.Barrier("counted")
		require.Greater(r, r.Sandbox.Node(r.Me).Top().Totals[observe.HostShortcut].Operations, uint64(3*rounds*len(lengths)/2))
		r.Barrier("seen")
	})
}

// Each rank sends bursts to the other, and either end of a message takes the ring or the sidecar at random. Message i has tag i, and
// starts i bytes into the data.
func TestRingsAndSidecarsKeepOneOrderAcrossNodes(t *testing.T) {
	const longest = collectives.EagerBytes + 1
	bursts := 400
	if testing.Short() {
		bursts = 100
	}
	harness.NewSandbox(t, harness.WithFastPaths).WithNodes(2).RunRanks(2, func(r *harness.Rank) {
		const mostInABurst = 200
		tc, common, own := r.HostCase("order", 0), rand.New(rand.NewPCG(harness.Seed(), 2)), rand.New(rand.NewPCG(harness.Seed(), uint64(r.Me)))
		data := harness.RandomBytes(1, longest+bursts*mostInABurst)
		out, in := tc.NewBuffer(data, len(data)), tc.RecvBuffer(mostInABurst*longest)
		for first := 0; bursts > 0; bursts-- {
			lengths, rarely := make([]int, harness.Pick(common, []int{1, 2, 3, 8, 8, mostInABurst})), harness.Pick(common, []int{3, 30, 3000})
			for i := range lengths {
				if lengths[i] = harness.Pick(common, []int{0, 8, 24, 25, 1000, 9000, 8, 8, 20_000}); common.IntN(rarely) == 0 {
					lengths[i] = longest - common.IntN(2)
				}
			}
			var sends, receives []*client.Request
			for len(sends) < len(lengths) || len(receives) < len(lengths) {
				if i := len(sends); i < len(lengths) && own.IntN(2) == 0 {
					send := out.To(tc.Peer, first+i)
					if send.Addr, send.Count = send.Addr+uintptr(first+i), uint64(lengths[i]); own.IntN(rarely) == 0 {
						send.Verb = collectives.SendsSynchronously
					}
					sends = append(sends, tc.Start(send))
				} else if i := len(receives); i < len(lengths) {
					receive := harness.Element(in.From(tc.Peer, harness.Pick(own, []int{harness.AnyTag, first + i})), i, longest)
					switch own.IntN(3 * rarely) {
					case 0:
						receive.Peer = harness.AnySource
					case 1:
						tc.Probe(collectives.Peeks, harness.Pick(own, []int{tc.Peer, harness.AnySource}), harness.AnyTag)
					case 2: // it has room for a long message
					default:
						receive.Count = uint64(lengths[i])
					}
					receives = append(receives, tc.Start(receive))
				}
			}
			statuses := tc.Wait(append(receives, sends...)...)
			for i, length := range lengths {
				require.Equal(r, harness.Received(tc.Peer, first+i, length), statuses[i])
				r.Same(data[first+i:][:length], shm.BytesAt(in.Addr()+uintptr(i*longest), uint64(length)), statuses[i])
			}
			first += len(lengths)
		}
	})
}
