package nodes

import (
	"math/rand/v2"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/observe"
	"github.com/commsvc/commsvc/internal/scratch"
	"github.com/commsvc/commsvc/tests/harness"
)

// A rank that a busy machine holds up makes the others hand over, so only most calls need take the host path.
func TestEveryShortReductionTakesTheHostPathAcrossNodes(t *testing.T) {
	harness.NewSandbox(t, harness.WithFastPaths).WithNodes(3).RunRanks(4, func(r *harness.Rank) {
		c, calls := r.Join("short"), 0
		for _, datatype := range collectives.Datatypes() {
			for _, op := range datatype.Ops() {
				if op == collectives.PremulSum {
					continue
				}
				for _, count := range []uint64{1, 37} {
					x := r.Prepare(collectives.Call{Kind: collectives.Allreduce, Type: datatype, Op: op, Count: count}, scratch.Host, 1)
					r.OK(x.Issue(c, harness.Blocking))
					r.OK(c.Issue(harness.BarrierCall, 0, 0, harness.Blocking))
					x.Check()
					x.Free()
					calls += 2
				}
			}
		}
		r.Barrier("counted")
		require.Greater(r, r.Sandbox.Node(0).Top().Totals[observe.HostShortcut].Operations, uint64(3*calls/4))
		r.Barrier("seen")
	})
}

// Now and then a rank puts its call on a stream and runs ahead, or comes just as the others give up on the host path.
//
//suite:passes race
func TestShortReductionsMoveBetweenThePathsAcrossNodes(t *testing.T) {
	const rounds, roundsPerDelay = 400, 50
	harness.NewSandbox(t, harness.WithFastPaths).WithNodes(2).RunRanks(4, func(r *harness.Rank) {
		c, stream, own := r.Join("mixed"), r.NewStream(scratch.HostStream), rand.New(rand.NewPCG(harness.Seed(), uint64(r.Me)))
		var calls []*harness.PreparedCall
		for round := range rounds {
			calls = append(calls, r.Prepare(harness.SumOf([]uint64{2, 0, 9, collectives.EagerBytes / 4, 2}[round%5]), scratch.Host, uint64(round)))
		}
		for round, x := range calls {
			if turn := round / roundsPerDelay; round%roundsPerDelay == 0 && r.Me == turn%r.N {
				time.Sleep(time.Duration(246+turn) * time.Millisecond)
			}
			if own.IntN(8) == 0 {
				r.OK(x.Issue(c, stream))
			} else {
				r.OK(x.Issue(c, harness.Blocking))
			}
		}
		r.OK(r.Synchronize(stream))
		for _, x := range calls {
			x.Check()
		}
	})
}
