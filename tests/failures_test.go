package tests

import (
	"fmt"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/client"
	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/internal/scratch"
	"github.com/commsvc/commsvc/shm"
	"github.com/commsvc/commsvc/streams"
)

func TestMismatch(t *testing.T) {
	onEach(t, mainPaths, 3, func(r *rank, p path) {
		s := r.stream(p.order)
		for i, odd := range []struct {
			change func(*collectives.Call)
			says   []string
		}{
			{func(c *collectives.Call) { c.Count = 12 }, []string{"count", "rank 2 has 12", " has 10,"}},
			{func(c *collectives.Call) { c.Count = 0 }, []string{"count", "rank 2 has 0", " has 10,"}},
			{func(c *collectives.Call) { c.Type = collectives.Int32 }, []string{"datatype", "rank 2 has int32", " has float32,"}},
			{func(c *collectives.Call) { c.Op = collectives.Max }, []string{"operator", "rank 2 has max", " has sum,"}},
			{func(c *collectives.Call) { c.Root = 1 }, []string{"root", "rank 2 has 1", " has 0,"}},
			{func(c *collectives.Call) { c.Kind = collectives.Barrier }, []string{"collective", "rank 2 has barrier", " has reduce,"}},
		} {
			c := r.join(fmt.Sprint("mismatch ", i))
			r.allreduce(c, p.memory, s)
			r.meet(fmt.Sprint("summed ", i)) // a failure waits only so long for a node that is still ending that
			call := collectives.Call{Kind: collectives.Reduce, Count: 10, Type: collectives.Float32, Op: collectives.Sum}
			if r.me == 2 {
				odd.change(&call)
			}
			x := r.prepare(call, p.memory, 1)
			r.fails(x.finish(c, s), fault.Mismatch, append(odd.says, "#2")...)
			r.same(x.input, r.read(x.send, len(x.input)), "the input")
			r.fails(c.Err(), fault.Mismatch)
			r.fails(c.Issue(barrier, 0, 0, s), fault.Mismatch)
			r.ok(c.Free())
		}
	})
}

func TestFailureIsPrintedOnce(t *testing.T) {
	outputs := newSite(t).runRanks(2, func(r *rank) {
		c, s := r.join("once"), r.stream(scratch.HostStream)
		for range 3 {
			_ = r.prepare(sumOf(uint64(1+r.me)), scratch.Host, 1).issue(c, s)
		}
		r.fails(c.Synchronize(), fault.Mismatch)
		r.fails(c.Err(), fault.Mismatch)
	})
	for rank, output := range outputs {
		assert.Equal(t, 1, strings.Count(output, "commsvc: "), output)
		assert.Contains(t, output, fmt.Sprintf(`commsvc: rank %d of "once", allreduce #1: `, rank))
	}
}

func TestWrongArgumentChangesNothing(t *testing.T) {
	onEach(t, mainPaths, 2, func(r *rank, p path) {
		c, s := r.join("arguments"), r.stream(p.order)
		x := r.prepare(sumOf(100), p.memory, 1)
		if r.me == 0 {
			r.fails(c.Issue(sumOf(50), x.send.Addr, x.send.Addr+4, s), fault.Arg, "overlap")
			r.fails(c.Issue(sumOf(50), 0, x.recv.Addr, s), fault.Arg, "send is NULL")
			r.fails(c.Issue(sumOf(50), x.send.Addr, 4096, s), fault.Arg, "recv (0x1000) is not")
			if p.memory != scratch.Host {
				r.fails(c.Issue(sumOf(1<<20), collectives.InPlace, x.recv.Addr, s), fault.Arg, "allocation ends after 400")
			}
		}
		r.ok(x.finish(c, s))
		x.check()
		require.EqualValues(r, 1, c.Stats().Issued)
	})
}

// Reading a buffer proves nothing about writing it, so this is found only when the result arrives.
func TestReadOnlyOutput(t *testing.T) {
	onEach(t, append([]path{mainPaths[2]}, hostPaths...), 1, func(r *rank, p path) {
		segment, err := shm.Create("read-only", 4096)
		r.ok(err)
		r.ok(unix.Mprotect(segment.Bytes(), unix.PROT_READ))
		x := r.prepare(sumOf(10), scratch.Host, 1)
		x.recv = &scratch.Buffer{Addr: segment.Addr()}
		r.fails(x.finish(r.join("fault"), r.stream(p.order)), fault.Arg, "cannot be accessed")
	})
}

func TestPeerIsKilled(t *testing.T) {
	onEach(t, mainPaths, 3, func(r *rank, p path) {
		c, s := r.join("doomed"), r.stream(p.order)
		r.allreduce(c, p.memory, s)
		x := r.prepare(sumOf(3<<20), p.memory, 1)
		if r.meet("ready"); r.me == 1 {
			time.Sleep(100 * time.Millisecond)
			r.die()
		}
		r.fails(x.finish(c, s), fault.PeerLost, "allreduce #2", "rank 1 (pid ")
		r.ok(c.Free())

		survivors, err := r.process.Join("survivors", r.me/2, 2, r.config(0))
		r.ok(err)
		r.allreduce(survivors, p.memory, s)
	})
}

func TestPeerFreesWithoutCalling(t *testing.T) {
	newSite(t).runRanks(2, func(r *rank) {
		c := r.join("early")
		r.ok(c.Issue(barrier, 0, 0, streams.Blocking{}))
		if r.me == 1 {
			r.ok(c.Free())
			r.signal("left")
			return
		}
		r.await("left")
		r.ok(c.Err())
		r.fails(c.Issue(barrier, 0, 0, streams.Blocking{}), fault.PeerLost, "rank 1", "without calling barrier #2")
	})
}

func TestSidecarIsKilled(t *testing.T) {
	onEach(t, mainPaths, 3, func(r *rank, p path) {
		c, s := r.join("orphans"), r.stream(p.order)
		r.allreduce(c, p.memory, s)
		x := r.prepare(sumOf(1000), p.memory, 1)
		if r.meet("ready"); r.me == 0 {
			time.Sleep(100 * time.Millisecond)
			r.ok(syscall.Kill(r.site.sidecarPID(), syscall.SIGKILL))
			eventually(r.T, "an idle rank learns too", func() bool { return c.Err() != nil })
		}
		r.fails(x.finish(c, s), fault.Sidecar, "allreduce #2", "the sidecar (pid ")
		r.ok(c.Free())
		r.allreduce(r.join("orphans"), p.memory, s)
	})
}

func TestSidecarIsFrozen(t *testing.T) {
	onEach(t, []path{mainPaths[0], hostPaths[0]}, 1, func(r *rank, p path) {
		r.Setenv("COMMSVC_EXECUTOR", "sidecar")
		s, x := r.stream(p.order), r.prepare(sumOf(1000), p.memory, 1)
		r.ok(x.finish(r.join("warm"), s))
		c, frozen := r.joinWithin("frozen", 0.5), r.site.sidecarPID()
		r.ok(syscall.Kill(frozen, syscall.SIGSTOP))
		eventually(r.T, "it stops", func() bool { return state(frozen) == "T" })
		r.fails(x.finish(c, s), fault.Timeout, "frozen")
		eventually(r.T, "it is killed", func() bool { return !alive(frozen) })
		r.ok(c.Free())
		r.allreduce(r.join("thawed"), p.memory, s)
	})
}

func TestTimeoutNamesWhoIsMissing(t *testing.T) {
	onEach(t, []path{mainPaths[0], hostPaths[1]}, 3, func(r *rank, p path) {
		s := r.stream(p.order)
		// Only rank 0 is impatient, and it calls last.
		r.ok(r.join("gathering").Free())
		c, err := r.process.Join("slow", r.me, r.n, r.config([]float64{3, 0, client.NoTimeout}[r.me]))
		r.ok(err)
		switch r.me {
		case 0:
			r.await("held")
			r.ok(c.Issue(barrier, 0, 0, s))
		case 1:
			defer r.hold(s)()
			r.ok(c.Issue(barrier, 0, 0, s))
			r.signal("held")
		}
		eventually(r.T, "the timeout", func() bool { return c.Err() != nil })
		r.fails(c.Err(), fault.Timeout, "barrier #1 timed out after 3s", "rank 2 never called it", "rank 1 called it, but the stream has not got there")
		r.meet("seen")
	})
}

func TestClockStartsAtFirstReady(t *testing.T) {
	newSite(t).runRanks(1, func(r *rank) {
		c, s := r.joinWithin("patient", 0.2), r.stream(scratch.HostStream)
		release := r.hold(s)
		r.ok(c.Issue(barrier, 0, 0, s))
		time.Sleep(time.Second)
		release()
		r.ok(r.synchronize(s))
	})
}

func TestAbortFromAnotherThread(t *testing.T) {
	onEach(t, mainPaths, 2, func(r *rank, p path) {
		c, s := r.join("aborted"), r.stream(p.order)
		if r.me == 0 {
			x := r.prepare(sumOf(1000), p.memory, 1)
			time.AfterFunc(200*time.Millisecond, c.Abort)
			r.fails(x.finish(c, s), fault.Aborted, "allreduce #1")
		} else {
			eventually(r.T, "the peer learns", func() bool { return c.Err() != nil })
			r.fails(c.Err(), fault.Aborted, "rank 0 (pid ")
		}
		r.ok(c.Free())
		r.allreduce(r.join("aborted"), p.memory, s)
	})
}

// The second communicator would reduce the first one's garbage.
func TestFailureSpreadsAlongAStream(t *testing.T) {
	onEach(t, queuedPaths, 2, func(r *rank, p path) {
		first, behind, later, apart := r.join("first"), r.join("behind"), r.join("later"), r.join("apart")
		s, x := r.stream(p.order), r.prepare(sumOf(1000), p.memory, 1)
		if r.me == 0 {
			first.SetReleaseAtOnce(true)
			behind.SetReleaseAtOnce(true)
			r.ok(x.issue(first, s))
			r.ok(x.issue(behind, s))
			r.signal("enqueued")
			eventually(r.T, "both are released", func() bool { return behind.Stats().Retired == 1 })
			// A poll is no telling, so the stream is still poisoned.
			r.fails(first.Err(), fault.Aborted)
			r.fails(x.issue(later, s), fault.Aborted, "an earlier operation on its stream failed")
			r.fails(r.synchronize(s), fault.Aborted, `"first", allreduce #1`)
			r.ok(r.synchronize(s))
		} else {
			r.ok(x.issue(behind, s))
			r.await("enqueued")
			first.Abort()
			r.fails(r.synchronize(s), fault.Aborted, "an earlier operation on its stream failed")
		}
		r.fails(behind.Err(), fault.Aborted, "an earlier operation on its stream failed")
		r.allreduce(apart, p.memory, s)
	})
}

func TestFreeReturnsAnErrorThatNobodyHasSeen(t *testing.T) {
	newSite(t).runRanks(2, func(r *rank) {
		c := r.join("unseen")
		x, s := r.prepare(sumOf(uint64(1+r.me)), scratch.Host, 1), r.stream(scratch.HostStream)
		// The second call can itself return the error.
		if r.me == 1 {
			r.await("issued")
			r.fails(x.finish(c, s), fault.Mismatch)
			return
		}
		r.ok(x.issue(c, s))
		r.signal("issued")
		r.fails(c.Free(), fault.Mismatch)
		r.fails(c.Free(), fault.Arg)
	})
}

// The abort comes while the sidecar's kernel runs, so the stream must wait for the kernel.
func TestAbortDoesNotReleaseABufferInUse(t *testing.T) {
	needFakeGPU(t)
	newSite(t, viaSidecar, "FAKE_CUDA_LAUNCH_MS=700").runRanks(1, func(r *rank) {
		c, s, x := r.join("busy"), r.stream(scratch.CUDAStream), r.prepare(sumOf(1000), scratch.Device, 1)
		r.ok(x.issue(c, s))
		time.Sleep(300 * time.Millisecond)
		c.Abort()
		if r.synchronize(s) == nil {
			x.check()
		}
		blank := make([]byte, len(x.want))
		r.ok(x.recv.Write(0, blank))
		time.Sleep(time.Second)
		r.same(blank, r.read(x.recv, len(blank)), "the buffer after its release")
	})
}

func TestSidecarDiesHoldingAnOperation(t *testing.T) {
	needFakeGPU(t)
	for name, signal := range map[string]syscall.Signal{"killed": syscall.SIGKILL, "frozen": syscall.SIGSTOP} {
		t.Run(name, func(t *testing.T) {
			newSite(t, viaSidecar, "FAKE_CUDA_LAUNCH_MS=600000").runRanks(1, func(r *rank) {
				c, s, x := r.join("held"), r.stream(scratch.CUDAStream), r.prepare(sumOf(1000), scratch.Device, 1)
				sidecar := r.site.sidecarPID()
				r.ok(x.issue(c, s))
				time.Sleep(500 * time.Millisecond)
				r.ok(syscall.Kill(sidecar, signal))
				c.Abort()
				require.Error(r, r.synchronize(s))
				if signal == syscall.SIGSTOP && alive(sidecar) {
					// It had not claimed the operation yet.
					r.ok(syscall.Kill(sidecar, syscall.SIGKILL))
				}
				r.same(make([]byte, len(x.want)), r.read(x.recv, len(x.want)), "the output")
			})
		})
	}
}
