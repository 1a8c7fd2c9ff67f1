package tests

import (
	"fmt"
	"math/rand/v2"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/commsvc/commsvc/internal/client"
	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/streams"
)

// An abort, or the sidecar's death, comes at a random moment of a run of operations on two
// communicators. Every wait must end, and whatever is reported as a success must be right.
func TestFaultsAtRandomMoments(t *testing.T) {
	needGPU(t)
	newSite(t).runRanks(3, func(r *rank) {
		shared, own := rand.New(rand.NewPCG(seed(), 0)), rand.New(rand.NewPCG(seed(), uint64(1+r.me)))
		queues := map[path]streams.Stream{}
		for _, p := range allPaths {
			queues[p] = r.stream(p.order)
		}
		rounds := 40
		if testing.Short() {
			rounds = 10
		}
		for round := range rounds {
			r.meet(fmt.Sprint("round ", round, " "))
			comms := []*client.Comm{r.join("even"), r.join("odd")}
			p, culprit, kill := pick(own, allPaths), shared.IntN(r.n), shared.IntN(10) == 0
			var run []*exchange
			for range 6 {
				run = append(run, r.prepare(sumOf(1<<shared.IntN(22)), p.memory, shared.Uint64()))
			}
			r.meet(fmt.Sprint("prepared ", round, " "))

			struck := make(chan struct{})
			sidecar := r.site.sidecarPID()
			r.meet(fmt.Sprint("aimed ", round, " "))
			time.AfterFunc(time.Duration(own.IntN(1<<own.IntN(17)))*time.Microsecond, func() {
				defer close(struck)
				if r.me == culprit && kill {
					assert.NoError(r, syscall.Kill(sidecar, syscall.SIGKILL))
				} else if r.me == culprit {
					comms[round%2].Abort()
				}
			})
			var failure error
			accepted := 0
			for ; accepted < len(run); accepted++ {
				if failure = run[accepted].issue(comms[accepted%2], queues[p]); failure != nil {
					// The other ranks may be waiting in the next call, which this one will not make.
					comms[0].Abort()
					comms[1].Abort()
					break
				}
			}
			if err := r.synchronize(queues[p]); err == nil {
				for _, x := range run[:accepted] {
					x.check()
				}
			} else {
				failure = err
			}
			require.Contains(r, r.site.orLost(fault.Success, fault.Aborted, fault.Sidecar), fault.CodeOf(failure), "%v", failure)

			<-struck
			if r.me == culprit && kill {
				eventually(r.T, "the sidecar is gone", func() bool { return !alive(sidecar) })
			}
			for _, c := range comms {
				r.ok(c.Free())
			}
			for _, x := range run {
				x.free()
			}
		}
	})
}
