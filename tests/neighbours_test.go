package tests

import (
	"runtime"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/commsvc/commsvc/internal/client"
	"github.com/commsvc/commsvc/internal/scratch"
)

func (r *rank) limitOf(pid, resource int) (limit unix.Rlimit) {
	r.ok(unix.Prlimit(pid, resource, nil, &limit))
	return limit
}

func (r *rank) joinAlone(name string) *client.Comm {
	c, err := r.process.Join(name, 0, 1, client.DefaultConfig())
	r.ok(err)
	return c
}

func TestOneJobsLimitsDoNotReachAnother(t *testing.T) {
	const seconds, bytes = 1000, 1 << 40
	s := newSite(t).on(1)
	outputs := s.runRanks(2, func(r *rank) {
		runtime.LockOSThread()
		if r.me == 0 {
			r.ok(unix.Setrlimit(unix.RLIMIT_CPU, &unix.Rlimit{Cur: seconds, Max: seconds}))
			r.ok(unix.Setrlimit(unix.RLIMIT_AS, &unix.Rlimit{Cur: bytes, Max: r.limitOf(0, unix.RLIMIT_AS).Max}))
			r.ok(unix.SchedSetAttr(0, &unix.SchedAttr{Policy: unix.SCHED_BATCH, Nice: 19}, 0))
			c := r.joinAlone("confined")
			first := r.site.sidecarPID()
			space := r.limitOf(first, unix.RLIMIT_AS)
			require.Equal(r, space.Max, space.Cur, "it has shed the soft limit")
			scheduling, err := unix.SchedGetAttr(first, 0)
			r.ok(err)
			require.EqualValues(r, unix.SCHED_NORMAL, scheduling.Policy)

			r.signal("started")
			r.await("replaced")
			require.NotEqual(r, first, r.site.sidecarPID())
			r.ok(c.Issue(barrier, 0, 0, r.stream(scratch.HostStream)))
			r.ok(c.Free())
			eventually(r.T, "the first sidecar leaves after its job", func() bool { return !alive(first) })
		} else {
			r.await("started")
			c := r.joinAlone("free")
			second := r.site.sidecarPID()
			require.Equal(r, r.limitOf(0, unix.RLIMIT_CPU).Max, r.limitOf(second, unix.RLIMIT_CPU).Cur)
			own, _ := unix.Getpriority(unix.PRIO_PROCESS, 0)
			its, _ := unix.Getpriority(unix.PRIO_PROCESS, second)
			require.Equal(r, own, its)
			r.signal("replaced")
			r.ok(c.Free())
		}
		r.ok(r.join("together").Free())

		// Now each is tighter than the other in some way, and they must still meet.
		if r.me == 1 {
			r.ok(unix.Setrlimit(unix.RLIMIT_FSIZE, &unix.Rlimit{Cur: bytes, Max: bytes}))
			r.ok(unix.Prlimit(r.site.sidecarPID(), unix.RLIMIT_FSIZE, &unix.Rlimit{Cur: bytes, Max: bytes}, nil))
			r.signal("tightened")
		}
		r.await("tightened")
		r.allreduce(r.join("unlike"), scratch.Host, blocking)
	})
	assert.Contains(t, strings.Join(outputs, ""), "has a tighter ulimit -f than this process")
}

func TestServiceKeepsItsLimits(t *testing.T) {
	s := newSite(t).on(1)
	if service := s.serve(); service != nil {
		require.NoError(t, unix.Prlimit(service.Process.Pid, unix.RLIMIT_CPU, &unix.Rlimit{Cur: 1000, Max: 1000}, nil))
	}
	s.runRanks(1, func(r *rank) {
		before := r.site.sidecarPID()
		r.ok(r.joinAlone("served").Free())
		require.Equal(r, before, r.site.sidecarPID())
	})
}

// Rank 0 has begun a join across nodes when another job replaces its sidecar.
func TestJoinAcrossNodesOutlastsAReplacedSidecar(t *testing.T) {
	newSite(t).on(2).runRanks(5, func(r *rank) {
		switch r.me {
		case 0:
			r.ok(unix.Setrlimit(unix.RLIMIT_CPU, &unix.Rlimit{Cur: 1000, Max: 1000}))
		case 2:
			r.await("replaced")
		case 3:
			return
		case 4:
			eventually(r.T, "ranks 0 and 1 have met", func() bool {
				output, _ := r.site.run(command(), "top", "--once", "--interval", "10ms")
				return strings.Contains(output, "rank 2 not joined yet")
			})
			r.ok(r.joinAlone("neighbour").Free())
			require.Contains(r, r.site.log(), "wider limits")
			r.signal("replaced")
			return
		}
		r.n = 3
		r.allreduce(r.join("job"), scratch.Host, blocking)
	})
}
