package tests

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/client"
	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/internal/scratch"
)

// signalEnd is an end of a message that has no data.
func signalEnd(verb collectives.Verb, peer int) client.End {
	return client.End{Verb: verb, Peer: int32(peer), Type: collectives.Byte.Type()}
}

func pass(c *client.Comm, end client.End) error {
	return c.Pass(&end, nil)
}

// signalWarnings makes the rank's process signal "warned" when it prints a warning.
func (r *rank) signalWarnings() {
	env := client.GoEnv(command())
	env.Print = func(line string) {
		if fmt.Println(line); strings.HasPrefix(line, "commsvc warning: ") {
			r.signal("warned")
		}
	}
	r.process = client.NewProcess(env)
}

func TestSlowWaitWarnsOnce(t *testing.T) {
	outputs := newSite(t).runRanks(3, func(r *rank) {
		r.signalWarnings()
		c, s := r.join("slow"), r.stream(scratch.HostStream)
		if r.me == 2 {
			r.await("warned")
			time.Sleep(500 * time.Millisecond)
		}
		for range 3 {
			r.ok(c.Issue(barrier, 0, 0, s))
		}
		if r.me < 2 {
			r.meetAmong(2, "called")
			r.ok(c.SetTimeout(6))
			r.await("warned")
			r.ok(c.SetTimeout(client.NoTimeout))
		}
		r.ok(r.synchronize(s))
	})
	all := strings.Join(outputs, "")
	assert.Equal(t, 1, strings.Count(all, "commsvc warning: "), all)
	assert.Regexp(t, `commsvc warning: rank [01] of "slow": barrier #1 has waited [\d.]+s of 6s: rank 2 never called it\n`, all)
}

func TestSlowJoinWarns(t *testing.T) {
	outputs := newSite(t).runRanks(1, func(r *rank) {
		r.signalWarnings()
		_, err := r.process.Join("lonely", 0, 3, client.Config{Timeout: 2, Device: client.NoDevice})
		r.fails(err, fault.Timeout)
		r.await("warned")
	})
	assert.Contains(t, outputs[0], `rank 0 of "lonely": the join has waited 1s of 2s for ranks 1, 2`)
}

func TestTimeoutChangesForAWaitThatHasBegun(t *testing.T) {
	outputs := newSite(t).runRanks(2, func(r *rank) {
		c := r.join("standing")
		if r.me == 1 {
			r.await("over")
			return
		}
		defer r.signal("over")
		r.ok(c.SetTimeout(0.2))
		r.ok(c.SetTimeout(client.NoTimeout))
		result := make(chan error)
		go func() { result <- pass(c, signalEnd(collectives.Receives, 1)) }()
		time.Sleep(time.Second)
		r.ok(c.Err())
		r.ok(c.SetTimeout(0.001))
		r.fails(<-result, fault.Timeout, "after 1ms", "rank 1 never called a send")
		r.fails(c.SetTimeout(-3), fault.Arg)
	})
	assert.NotContains(t, outputs[0], "deadlock")
}

func TestDeadlockOfBlockingCalls(t *testing.T) {
	newSite(t).runRanks(3, func(r *rank) {
		c := r.join("ring")
		time.AfterFunc(time.Second, func() {
			r.meet("waiting")
			time.Sleep(time.Second)
			assert.NoError(r, c.SetTimeout(0.5))
		})
		r.fails(pass(c, signalEnd(collectives.Receives, (r.me+1)%3)), fault.Timeout,
			"This is a deadlock, unless", "rank 0 (pid", "rank 1 (pid", "rank 2 (pid", "for rank 0", "for rank 1", "for rank 2")
		r.meet("waiting")
	})
}

// No timeout is needed to see that each rank's second call lies behind its first.
func TestDeadlockAcrossCommunicators(t *testing.T) {
	onEach(t, []path{mainPaths[0], hostPaths[1]}, 2, func(r *rank, p path) {
		comms, s := []*client.Comm{r.join("left"), r.join("unnamed")}, r.stream(p.order)
		r.ok(comms[1].SetName("\x1b[2Jright\n"))
		for i := range comms {
			r.ok(comms[i].SetTimeout(client.NoTimeout))
			r.ok(comms[(r.me+i)%2].Issue(barrier, 0, 0, s))
		}
		err := r.synchronize(s)
		r.fails(err, fault.Timeout, "This is a deadlock: ",
			`of "left" waits in barrier #1 for rank 1`, `of "\x1b[2Jright\n" waits in barrier #1 for rank 0`)
		require.NotContains(r, err.Error(), "\x1b")
		r.meet("seen")
	})
}

func TestChainOfWaitsIsNoDeadlock(t *testing.T) {
	newSite(t).runRanks(3, func(r *rank) {
		c := r.join("chain")
		if r.me < 2 {
			r.ok(c.SetTimeout(1))
			err := pass(c, signalEnd(collectives.Receives, r.me+1))
			r.fails(err, fault.Timeout)
			require.NotContains(r, err.Error(), "deadlock")
		}
		r.meet("over")
	})
}
