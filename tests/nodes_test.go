package tests

import (
	"bytes"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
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
	"github.com/commsvc/commsvc/internal/observe"
	"github.com/commsvc/commsvc/internal/scratch"
	"github.com/commsvc/commsvc/streams"
)

// From four nodes on, small operations are relayed, and not every node is another's neighbour.
func TestRandomProgramsOnSevenNodes(t *testing.T) {
	needGPU(t)
	newSite(t).on(7).runRanks(8, func(r *rank) {
		randomProgram(r, []scratch.Memory{scratch.Host, scratch.Device, scratch.Managed}, everyOrder)
	})
}

// With host memory on a CUDA stream, the couriers finish them.
func TestEveryReductionAcrossNodes(t *testing.T) {
	t.Parallel()
	for _, p := range []path{{scratch.Host, scratch.Blocking}, {scratch.Host, scratch.CUDAStream}, {scratch.Device, scratch.Blocking}} {
		t.Run(fmt.Sprint(p.memory, "_", p.order), func(t *testing.T) {
			needGPU(t)
			newSite(t, viaSidecar).on(2).runRanks(3, func(r *rank) {
				c, stream := r.join("reductions"), r.stream(p.order)
				for _, datatype := range collectives.Datatypes() {
					for _, op := range datatype.Ops() {
						x := r.prepare(collectives.Call{Kind: collectives.Allreduce, Type: datatype, Op: op, Count: 301}, p.memory, 1)
						r.ok(x.finish(c, stream))
						x.check()
						x.free()
					}
				}
			})
		})
	}
}

func TestCouriersApplyFactorsOnce(t *testing.T) {
	const count = 1 << 20
	newSite(t).on(2).runRanks(3, func(r *rank) {
		b := r.alloc(scratch.Host, bytes.Repeat([]byte{1}, count))
		call := collectives.Call{Kind: collectives.Allreduce, Type: collectives.Uint8, Op: collectives.PremulSum, Count: count}
		arguments := collectives.Arguments{Addrs: [2]uintptr{b.Addr, b.Addr}, Factor: collectives.Factor{Value: float64(2 + r.me)}}
		w, err := r.join("factors").Collective(call, arguments, streams.Blocking{})
		r.ok(err)
		r.ok(w.Run())
		r.same(bytes.Repeat([]byte{2 + 3 + 4}, count), r.read(b, count), call)
	})
}

// The hole is in the middle, where only a courier finds it.
func TestBadMemoryAcrossNodesIsAnError(t *testing.T) {
	const length = 2 << 20
	for name, protection := range map[string]int{"input": unix.PROT_NONE, "output": unix.PROT_READ} {
		t.Run(name, func(t *testing.T) {
			newSite(t).on(2).runRanks(2, func(r *rank) {
				c, b := r.join("hole"), r.alloc(scratch.Host, make([]byte, length))
				if r.me == 0 {
					_, _, errno := unix.Syscall(unix.SYS_MPROTECT, b.Addr+length/2, uintptr(os.Getpagesize()), uintptr(protection))
					require.Zero(r, errno)
				}
				err := c.Issue(sumOf(length/4), b.Addr, b.Addr, streams.Blocking{})
				if r.me == 1 && err == nil {
					err = c.Issue(barrier, 0, 0, streams.Blocking{})
				}
				r.fails(err, []fault.Code{fault.Arg, fault.Aborted}[r.me], "cannot be accessed")
			})
		})
	}
}

// The last rank's node has the most to unload, so the abort gets there first.
func TestAbortDoesNotUndoTheCollectiveBeforeIt(t *testing.T) {
	newSite(t).on(2).runRanks(4, func(r *rank) {
		for round := range 10 {
			c := r.join(fmt.Sprint("last words ", round))
			x := r.prepare(sumOf(200_000), scratch.Host, 1)
			r.ok(x.finish(c, streams.Blocking{}))
			if r.me == 0 {
				c.Abort()
			}
			x.check()
			r.fails(c.Issue(barrier, 0, 0, streams.Blocking{}), fault.Aborted)
			r.ok(c.Free())
			x.free()
		}
	})
}

// A stand-in says that UCX takes device memory, which the fake driver lets the CPU touch.
func TestUCXIsHandedDeviceMemory(t *testing.T) {
	needGPU(t)
	s := newSite(t, "COMMSVC_GPU_DIRECT=on", viaSidecar).on(3)
	if !inRank() && !realGPU {
		standIn := s.build([]string{"cc", "-shared", "-fPIC", "-D_GNU_SOURCE"}, []string{"tests/programs/ucx_with_cuda.c"},
			[]string{"-Wl,--no-as-needed", ucxToLink(), "-Wl,-rpath," + filepath.Dir(ucx), "-ldl"})
		s.env = append(s.env, "COMMSVC_UCX="+standIn, "FAKE_CUDA_OPEN_MEMORY=1", "UCX_MODULES=none", "UCX_MEM_EVENTS=n")
	}
	s.runRanks(4, func(r *rank) { randomProgram(r, []scratch.Memory{scratch.Device}, everyOrder) })
	assert.Contains(t, s.log(), "device_memory=true")
}

func ucxToLink() string {
	if ucx == "" {
		return "-l:libucp.so.0"
	}
	return ucx
}

func TestJoinsAcrossNodesFailWithTheReason(t *testing.T) {
	newSite(t).on(2).runRanks(2, func(r *rank) {
		join := func(name string, rank, size int, seconds float64, rendezvous string) error {
			r.meet(name)
			_, err := r.process.Join(name, rank, size, client.Config{Timeout: seconds, Device: client.NoDevice, Rendezvous: rendezvous})
			return err
		}
		at := r.site.rendezvous()
		r.fails(join("sizes", r.me, 2+r.me, 0, at), fault.Mismatch, "disagree on the size")
		r.fails(join("twice", 0, 2, 0, at), fault.Mismatch, "rank 0 has joined twice")

		// The one that has become the host waits on.
		waits := make(chan error)
		go func() { waits <- join("secrets", r.me, 2, 0, fmt.Sprint("the secret of rank ", r.me, "@", at)) }()
		go func() { r.await("refused"); r.process.AbortJoins("secrets") }()
		if err := <-waits; fault.CodeOf(err) != fault.Aborted {
			r.fails(err, fault.Mismatch, "different secrets")
			r.signal("refused")
		}

		if r.meet("alone"); r.me == 0 {
			_, err := r.process.Join("alone", 1, 4, r.config(0.5))
			r.fails(err, fault.Timeout, "ranks 0, 2, 3 did not join")
			listener, err := net.Listen("tcp", strings.Replace(at, ":19400", ":19401", 1))
			r.ok(err)
			_, err = r.process.Join("taken", 1, 4, client.Config{Timeout: 0.5, Device: client.NoDevice, Rendezvous: listener.Addr().String()})
			r.fails(err, fault.Timeout, "did not join")
		}
	})
}

func TestOnlySeveralNodesNeedUCX(t *testing.T) {
	newSite(t, "COMMSVC_UCX=/nowhere/libucp.so.0").on(2).runRanks(3, func(r *rank) {
		_, err := r.process.Join("across", r.me, r.n, r.config(0))
		r.fails(err, fault.Unsupported, "apt install libucx0", "/nowhere/libucp.so.0")
		if r.me > 0 {
			c, err := r.process.Join("within", r.me-1, 2, r.config(0))
			r.ok(err)
			r.allreduce(c, scratch.Host, streams.Blocking{})
			assert.Nil(r, c.Homes())
		}
	})
}

// listens returns the TCP addresses at which a process listens.
func listens(pid int) (addresses []string) {
	sockets := strings.Join(slices.Collect(func(yield func(string) bool) {
		links, _ := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", pid))
		for _, link := range links {
			if target, _ := os.Readlink(link); !yield(target) {
				return
			}
		}
	}), " ")
	for _, table := range []string{"tcp", "tcp6"} {
		text, _ := os.ReadFile(fmt.Sprintf("/proc/%d/net/%s", pid, table))
		for line := range strings.Lines(string(text)) {
			if f := strings.Fields(line); len(f) > 9 && f[3] == "0A" && strings.Contains(sockets, "socket:["+f[9]+"]") {
				addresses = append(addresses, f[1])
			}
		}
	}
	return addresses
}

func TestSidecarListensOnlyForAJobAndIgnoresStrangers(t *testing.T) {
	newSite(t).on(2).runRanks(2, func(r *rank) {
		keeper, err := r.process.Join("keeps the sidecar", 0, 1, r.config(0))
		r.ok(err)
		pid := r.site.sidecarPID()
		require.Empty(r, listens(pid))
		r.meet("started")

		if r.me == 1 {
			for _, words := range []string{"", "GET / HTTP/1.0\r\n\r\n", "\xff\xff\xff\xff\x7f", "\x02\x0a\x00"} {
				var stranger net.Conn
				eventually(r.T, "the rendezvous", func() bool { stranger, err = net.Dial("tcp", r.site.rendezvous()); return err == nil })
				_, _ = io.WriteString(stranger, words)
				r.ok(stranger.(*net.TCPConn).CloseWrite())
				said, _ := io.ReadAll(stranger)
				assert.Less(r, len(said), 64, "it gets a greeting and nothing else")
			}
		}
		c := r.join("job")
		r.allreduce(c, scratch.Host, streams.Blocking{})
		ports := listens(pid)
		require.NotEmpty(r, ports)
		for _, address := range ports {
			assert.True(r, strings.HasPrefix(address, "0100007F:"), "%s is UCX's, on the chosen interface", address)
			port, err := strconv.ParseUint(strings.TrimPrefix(address, "0100007F:"), 16, 16)
			r.ok(err)
			stranger, err := net.Dial("tcp", fmt.Sprint("127.0.0.1:", port))
			r.ok(err)
			// UCX alone would take this for the start of a peer's message, and wait for the rest.
			const magic, longMessage = "\x78\x56\x34\x12\xbe\xba\xfe\xca", "\x00\x00\x04\x00\x00"
			_, err = io.WriteString(stranger, magic+longMessage+"and so on")
			r.ok(err)
			r.ok(stranger.SetDeadline(time.Now().Add(30 * time.Second)))
			said, err := io.ReadAll(stranger)
			assert.Empty(r, said)
			assert.NotErrorIs(r, err, os.ErrDeadlineExceeded, "whoever has no password is turned away")
			r.ok(stranger.Close())
		}
		r.allreduce(c, scratch.Host, streams.Blocking{})
		r.ok(c.Free())
		eventually(r.T, "it stops listening", func() bool { return len(listens(pid)) == 0 })
		r.ok(keeper.Free())
	})
}

// onThreads runs a test without threads for TCP, and with them.
func onThreads(t *testing.T, name string, test func(t *testing.T, setting string)) {
	for _, count := range []string{"0", "2"} {
		t.Run(name+" "+count, func(t *testing.T) { test(t, "COMMSVC_TCP_THREADS="+count) })
	}
}

// Two nodes cut their chunks more finely for the threads.
func TestLongCollectivesOnThreadsForTCP(t *testing.T) {
	needGPU(t)
	s := newSite(t, "COMMSVC_TCP_THREADS=4").on(2)
	s.runRanks(3, func(r *rank) {
		c, rng := r.join("threads"), rand.New(rand.NewPCG(seed(), uint64(r.me)))
		memory := []scratch.Memory{scratch.Host, scratch.Host, scratch.Device}[r.me]
		for _, kind := range collectives.Kinds() {
			call := collectives.Call{Kind: kind, Type: collectives.Int64, Op: collectives.Sum, Root: 2}
			call.Count = collectives.PieceBytes/8/call.Widest(r.n) + 7
			runTrials(r, c, streams.Blocking{}, []*trial{newTrial(r, rng, call, separate, [2]scratch.Memory{memory, memory}, 1)})
		}
	})
	assert.Contains(t, s.log(), "tcp_threads=4")
}

// Rank 1 is alone on the last node. The timeout is far longer than the default of COMMSVC_NODE_TIMEOUT.
func TestSurvivorsOfALostNodeShrink(t *testing.T) {
	t.Parallel()
	for name, mishap := range map[string]struct {
		strike func(r *rank)
		says   string
		own    fault.Code
	}{
		"dead": {func(r *rank) { r.ok(syscall.Kill(r.site.sidecarPID(), syscall.SIGKILL)) }, "", fault.Sidecar},
		"frozen": {func(r *rank) {
			pid := r.site.sidecarPID()
			r.Cleanup(func() { _ = syscall.Kill(pid, syscall.SIGKILL) })
			r.ok(syscall.Kill(pid, syscall.SIGSTOP))
		}, "", fault.Timeout},
		"cut off": {func(r *rank) { r.ok(exec.Command(network, "cut", filepath.Base(r.site.dir), "2").Run()) }, "node2 (10.77.0.3), the node of rank 1,", fault.PeerLost},
	} {
		onThreads(t, name, func(t *testing.T, threads string) {
			s := newSite(t, "COMMSVC_NODE_TIMEOUT=", threads).on(3)
			if s.env = slices.DeleteFunc(s.env, func(entry string) bool { return entry == quickUCX }); name == "cut off" {
				s.inNamespaces()
			}
			// Ubuntu 24.04 has this release, which needs more to give up a send than later ones do.
			if old := filepath.Join(root, "build/tools/old/lib/libucp.so.0"); strings.HasSuffix(t.Name(), "frozen_0") && !realGPU {
				if _, err := os.Stat(old); err != nil {
					missing(t, "UCX 1.16")
				}
				s.env = append(s.env, "COMMSVC_UCX="+old)
			}
			outputs := s.runRanks(5, func(r *rank) {
				c := r.join("job")
				x := r.prepare(sumOf(1<<20), scratch.Host, 1)
				r.ok(x.finish(c, streams.Blocking{}))
				if r.meet("ready"); r.me == 1 {
					mishap.strike(r)
					r.signal("struck")
				}
				r.await("struck")
				start := time.Now()
				err := x.finish(c, streams.Blocking{})
				fmt.Println("the error took", time.Since(start).Round(10*time.Millisecond))
				if r.me == 1 {
					r.fails(err, mishap.own)
					r.await("shrunk")
					return
				}
				r.fails(err, fault.PeerLost, "the node of rank 1, is lost", mishap.says)
				smaller, survivors, err := c.Shrink()
				r.ok(err)
				require.Equal(r, []int32{0, 2, 3, 4}, survivors)
				r.allreduce(smaller, scratch.Host, streams.Blocking{})
				r.ok(smaller.Free())
				r.signal("shrunk")
			})
			for _, output := range outputs {
				_, took, _ := strings.Cut(output, "the error took ")
				t.Log(strings.Fields(took + " ?")[0])
			}
		})
	}
}

// As under a batch system, which ends all that runs on a node once its ranks have exited.
func TestNodeWhoseRanksHaveLeftMayGo(t *testing.T) {
	newSite(t).on(3).runRanks(3, func(r *rank) {
		c, data := r.join("job"), r.alloc(scratch.Host, []byte{byte(r.me)})
		pass := func(verb collectives.Verb, peer int) {
			end := signalEnd(verb, peer)
			end.Addr, end.Count = data.Addr, 1
			w, err := c.Messages(streams.Blocking{}, end)
			r.ok(err)
			r.ok(w.Run())
		}
		if r.me == 1 {
			pid := r.site.sidecarPID()
			pass(collectives.Sends, 0)
			r.ok(c.Free())
			r.await("heard 0")
			r.await("heard 2")
			r.ok(syscall.Kill(pid, syscall.SIGKILL))
			r.signal("gone")
			return
		}
		eventually(r.T, "the news", func() bool { return r.site.top().Communicators[0].Ranks[1].State == observe.Left })
		r.signal(fmt.Sprint("heard ", r.me))
		r.await("gone")
		time.Sleep(300 * time.Millisecond)
		if r.me == 0 {
			pass(collectives.Receives, 1)
			pass(collectives.Sends, 2)
		} else {
			pass(collectives.Receives, 0)
		}
		assert.Equal(r, []byte{1}, r.read(data, 1))
		r.ok(c.Free())
	})
}

func TestTopShowsEveryNodesRanks(t *testing.T) {
	newSite(t).on(3).runRanks(4, func(r *rank) {
		c := r.join("job")
		if r.me == 1 {
			r.await("seen")
		}
		if r.me != 0 {
			r.allreduce(c, scratch.Host, streams.Blocking{})
			return
		}
		s := r.stream(scratch.HostStream)
		x := r.prepare(sumOf(1000), scratch.Host, 1)
		r.ok(x.issue(c, s))
		var ranks []observe.Rank
		eventually(r.T, "all wait for rank 1", func() bool {
			ranks = r.site.top().Communicators[0].Ranks
			return !slices.ContainsFunc([]int{0, 2, 3}, func(rank int) bool {
				return len(ranks[rank].Pending) != 1 || !slices.Equal(ranks[rank].Pending[0].WaitsFor, []int{1})
			})
		})
		host, _ := os.Hostname()
		assert.Equal(r, []string{"", host, host, host}, []string{ranks[0].Node, ranks[1].Node, ranks[2].Node, ranks[3].Node})
		assert.Equal(r, []string{observe.Idle, observe.Waiting}, []string{ranks[1].State, ranks[2].State})
		assert.Equal(r, "rank 1: not called", ranks[3].Pending[0].Reason)
		assert.Contains(r, r.site.topText(), fmt.Sprintf("%d on %s", ranks[2].PID, host))
		r.signal("seen")
		r.ok(r.synchronize(s))
	})
}
