package tests

import (
	"os"
	"os/exec"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/commsvc/commsvc/internal/client"
	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/internal/scratch"
	"github.com/commsvc/commsvc/internal/wire"
	"github.com/commsvc/commsvc/streams"
)

func (r *rank) shrink(c *client.Comm, want ...int32) *client.Comm {
	r.Helper()
	smaller, survivors, err := c.Shrink()
	r.ok(err)
	require.Equal(r, want, survivors)
	require.EqualValues(r, c.Rank(), want[smaller.Rank()])
	return smaller
}

// Process 3 is the spare, and takes the place of rank 1.
func TestSurvivorsShrinkAndAReplacementJoins(t *testing.T) {
	onEach(t, []path{mainPaths[0], hostPaths[0]}, 4, func(r *rank, p path) {
		s, me := r.stream(p.order), []int{0, 1, 2, 1}[r.me]
		join := func() *client.Comm {
			c, err := r.process.Join("job", me, 3, client.DefaultConfig())
			r.ok(err)
			r.allreduce(c, p.memory, s)
			return c
		}
		if r.me == 3 {
			r.await("lost")
		} else {
			c := join()
			if r.meetAmong(3, "joined"); r.me == 1 {
				r.die()
			}
			r.fails(r.prepareAs(me, 3, sumOf(10), p.memory, 1).finish(c, s), fault.PeerLost)
			r.signal("lost")
			smaller := r.shrink(c, 0, 2)
			r.ok(c.Free())
			r.allreduce(smaller, p.memory, s)
			r.ok(smaller.Free())
		}
		join()
	})
}

func TestShrinkGoesOnWithoutThoseWhoStayAwayOrGiveUp(t *testing.T) {
	newSite(t).runRanks(3, func(r *rank) {
		c := r.join("stragglers")
		switch r.me {
		case 0:
			r.await("gave up")
			r.ok(c.SetTimeout(0.3))
			r.allreduce(r.shrink(c, 0), scratch.Host, streams.Blocking{})
			r.shrink(c, 0)
			r.signal("shrunk")
		case 1:
			result := make(chan error, 1)
			go func() {
				_, _, err := c.Shrink()
				result <- err
			}()
			eventually(r.T, "the abort", func() bool { r.process.AbortJoins(""); return len(result) > 0 })
			r.fails(<-result, fault.Aborted)
			r.signal("gave up")
		case 2:
			r.await("shrunk")
			_, _, err := c.Shrink()
			r.fails(err, fault.Timeout, "gone on without it")
		}
		r.meet("over")
	})
}

func TestKilledRankGivesBackItsMemory(t *testing.T) {
	needGPU(t)
	newSite(t, viaSidecar).runRanks(2, func(r *rank) {
		c := r.join("victim")
		x := r.prepare(sumOf(1<<20), []scratch.Memory{scratch.Host, scratch.Device}[r.me], 1)
		r.ok(x.finish(c, streams.Blocking{}))
		require.NotZero(r, r.site.status().GetImportedBytes())
		if r.meet("shared"); r.me == 1 {
			r.die()
		}
		eventually(r.T, "the import goes, though a survivor stays", func() bool { return r.site.status().GetImportedBytes() == 0 })
	})
}

func TestChildDoesNotKeepARankAlive(t *testing.T) {
	newSite(t).runRanks(2, func(r *rank) {
		c := r.join("parent")
		if r.me == 0 {
			r.fails(c.Issue(barrier, 0, 0, streams.Blocking{}), fault.PeerLost, "rank 1", "was killed")
			r.signal("seen")
			return
		}
		// As after a fork, the child has the rank's connection.
		child := exec.Command("sh", "-c", `while [ -d "$0" -a ! -e "$0/event seen" ]; do sleep 0.1; done`, r.site.dir)
		for fd := 3; fd < 100; fd++ {
			if kind, err := syscall.GetsockoptInt(fd, syscall.SOL_SOCKET, syscall.SO_TYPE); err == nil && kind == syscall.SOCK_SEQPACKET {
				child.ExtraFiles = append(child.ExtraFiles, os.NewFile(uintptr(fd), "connection"))
			}
		}
		require.Len(r, child.ExtraFiles, 1)
		r.ok(child.Start())
		r.die()
	})
}

func TestKilledSidecarLeavesNoFiles(t *testing.T) {
	newSite(t).runRanks(1, func(r *rank) {
		kill := func() {
			pid := r.site.sidecarPID()
			r.ok(syscall.Kill(pid, syscall.SIGKILL))
			eventually(r.T, "it dies", func() bool { return !alive(pid) })
		}
		// With no rank to see it, the next sidecar replaces them.
		r.ok(r.join("first").Free())
		kill()
		c := r.join("second")
		kill()
		eventually(r.T, "the rank learns", func() bool { return c.Err() != nil })
		eventually(r.T, "the files go", func() bool { return len(r.site.leftovers()) == 0 })
	})
}

func TestSIGTERMDrains(t *testing.T) {
	newSite(t, viaSidecar, "COMMSVC_DRAIN=10m").runRanks(2, func(r *rank) {
		c, s, x := r.join("draining"), r.stream(scratch.HostStream), r.prepare(sumOf(1000), scratch.Host, 1)
		old := r.site.sidecarPID()
		if r.meet("joined"); r.me == 0 {
			r.ok(x.issue(c, s))
			time.AfterFunc(200*time.Millisecond, func() { assert.NoError(r, syscall.Kill(old, syscall.SIGTERM)) })
		} else {
			eventually(r.T, "it gives up the socket", func() bool {
				conn, err := wire.Dial(r.site.socket())
				if err == nil {
					defer conn.Close()
				}
				return err != nil || conn.PID != old
			})
			r.ok(x.issue(c, s))
		}
		// Rank 0 is waiting in this join when the signal comes.
		r.allreduce(r.join("next"), scratch.Host, streams.Blocking{})
		r.ok(r.synchronize(s))
		x.check()
		r.allreduce(r.shrink(c, 0, 1), scratch.Host, s)
		require.NotEqual(r, old, r.site.sidecarPID())
	})
}

func TestDrainEnds(t *testing.T) {
	for name, drain := range map[string]string{"at its limit": "200ms", "with the last communicator": "10m"} {
		t.Run(name, func(t *testing.T) {
			s := newSite(t)
			service := s.serve("COMMSVC_DRAIN=" + drain)
			s.runRanks(1, func(r *rank) {
				c, pid := r.join("lingering"), r.site.sidecarPID()
				r.ok(syscall.Kill(pid, syscall.SIGTERM))
				if drain == "10m" {
					eventually(r.T, "the socket goes", func() bool { return len(r.site.leftovers()) == 0 })
					r.ok(c.Err())
					r.ok(c.Free())
				} else {
					eventually(r.T, "the rank learns", func() bool { return c.Err() != nil })
					r.fails(c.Err(), fault.Sidecar, "was stopped")
				}
				eventually(r.T, "it exits", func() bool { return !alive(pid) })
			})
			require.NoError(t, service.Wait())
			assert.Empty(t, s.leftovers())
		})
	}
}

func TestBrokenContextLeadsToANewSidecar(t *testing.T) {
	needFakeGPU(t)
	s := newSite(t, viaSidecar)
	s.env = append(s.env, "FAKE_CUDA_FAULT="+s.dir+"/fault")
	s.runRanks(2, func(r *rank) {
		c, bystander, stream := r.join("struck"), r.join("bystander"), r.stream(scratch.CUDAStream)
		r.allreduce(c, scratch.Device, stream)
		old := r.site.sidecarPID()
		r.meet("working")
		r.ok(os.WriteFile(s.dir+"/fault", nil, 0o600))
		r.fails(r.prepare(sumOf(1000), scratch.Device, 1).finish(c, stream), fault.CUDA, "could not run allreduce #2", "ILLEGAL_ADDRESS")
		r.ok(c.Free())
		r.meet("failed")
		_ = os.Remove(s.dir + "/fault")

		c = r.join("struck")
		r.allreduce(c, scratch.Device, stream)
		require.EqualValues(r, 1, c.Stats().OnGPU)
		r.allreduce(bystander, scratch.Host, streams.Blocking{})
		r.ok(bystander.Free())
		eventually(r.T, "the old one leaves", func() bool { return !alive(old) })
	})
}

func TestFullGPUIsStagedAndThenUsedAgain(t *testing.T) {
	needFakeGPU(t)
	s := newSite(t, viaSidecar)
	s.serve("FAKE_CUDA_FULL=" + s.dir + "/full")
	s.runRanks(1, func(r *rank) {
		r.ok(os.WriteFile(s.dir+"/full", nil, 0o600))
		c := r.join("full")
		r.allreduce(c, scratch.Device, streams.Blocking{})
		require.Contains(r, c.Stats().Reason, "OUT_OF_MEMORY")
		r.ok(os.Remove(s.dir + "/full"))
		c = r.join("roomy")
		r.allreduce(c, scratch.Device, streams.Blocking{})
		require.EqualValues(r, 1, c.Stats().OnGPU, c.Stats().Reason)
	})
}
