package nodes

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
	"github.com/commsvc/commsvc/tests/harness"
)

// From four nodes on, small operations are relayed, and not every node is another's neighbour.
//
//suite:passes sidecar
func TestRandomProgramsOnSevenNodes(t *testing.T) {
	harness.NeedGPU(t)
	harness.NewSandbox(t).WithNodes(7).RunRanks(8, func(r *harness.Rank) {
		harness.RandomProgram(r, []scratch.Memory{scratch.Host, scratch.Device, scratch.Managed}, harness.EveryOrder)
	})
}

// With host memory on a CUDA stream, the copy threads finish them.
func TestEveryReductionAcrossNodes(t *testing.T) {
	t.Parallel()
	for _, p := range []harness.Path{{Memory: scratch.Host, Order: scratch.Blocking}, {Memory: scratch.Host, Order: scratch.CUDAStream}, {Memory: scratch.Device, Order: scratch.Blocking}} {
		t.Run(fmt.Sprint(p.Memory, "_", p.Order), func(t *testing.T) {
			harness.NeedGPU(t)
			harness.NewSandbox(t, harness.ViaSidecar).WithNodes(2).RunRanks(3, func(r *harness.Rank) {
				c, stream := r.Join("reductions"), r.NewStream(p.Order)
				for _, datatype := range collectives.Datatypes() {
					for _, op := range datatype.Ops() {
						x := r.Prepare(collectives.Call{Kind: collectives.Allreduce, Type: datatype, Op: op, Count: 301}, p.Memory, 1)
						r.OK(x.Finish(c, stream))
						x.Check()
						x.Free()
					}
				}
			})
		})
	}
}

func TestCopyThreadsApplyFactorsOnce(t *testing.T) {
	const count = 1 << 20
	harness.NewSandbox(t).WithNodes(2).RunRanks(3, func(r *harness.Rank) {
		b := r.Alloc(scratch.Host, bytes.Repeat([]byte{1}, count))
		call := collectives.Call{Kind: collectives.Allreduce, Type: collectives.Uint8, Op: collectives.PremulSum, Count: count}
		arguments := collectives.Arguments{Addrs: [2]uintptr{b.Addr, b.Addr}, Factor: collectives.Factor{Value: float64(2 + r.Me)}}
		w, err := r.Join("factors").Collective(call, arguments, streams.Blocking{})
		r.OK(err)
		r.OK(w.Run())
		r.Same(bytes.Repeat([]byte{2 + 3 + 4}, count), r.Read(b, count), call)
	})
}

// The hole is in the middle, where only a copy thread finds it.
func TestBadMemoryAcrossNodesIsAnError(t *testing.T) {
	const length = 2 << 20
	for name, protection := range map[string]int{"input": unix.PROT_NONE, "output": unix.PROT_READ} {
		t.Run(name, func(t *testing.T) {
			harness.NewSandbox(t).WithNodes(2).RunRanks(2, func(r *harness.Rank) {
				c, b := r.Join("hole"), r.Alloc(scratch.Host, make([]byte, length))
				if r.Me == 0 {
					_, _, errno := unix.Syscall(unix.SYS_MPROTECT, b.Addr+length/2, uintptr(os.Getpagesize()), uintptr(protection))
					require.Zero(r, errno)
				}
				err := c.Issue(harness.SumOf(length/4), b.Addr, b.Addr, streams.Blocking{})
				if r.Me == 1 && err == nil {
					err = c.Issue(harness.BarrierCall, 0, 0, streams.Blocking{})
				}
				r.Fails(err, []fault.Code{fault.Arg, fault.Aborted}[r.Me], "cannot be accessed")
			})
		})
	}
}

// The last rank's node has the most to unload, so the abort gets there first.
//
//suite:passes race sidecar
func TestAbortDoesNotUndoTheCollectiveBeforeIt(t *testing.T) {
	harness.NewSandbox(t).WithNodes(2).RunRanks(4, func(r *harness.Rank) {
		for round := range 16 {
			c := r.Join(fmt.Sprint("last words ", round))
			x := r.Prepare(harness.SumOf([]uint64{200_000, 2}[round%2]), scratch.Host, 1)
			r.OK(x.Finish(c, streams.Blocking{}))
			if r.Me == 0 {
				c.Abort()
			}
			x.Check()
			r.Fails(c.Issue(harness.BarrierCall, 0, 0, streams.Blocking{}), fault.Aborted)
			r.OK(c.Free())
			x.Free()
		}
	})
}

// A stand-in says that UCX takes device memory, which the fake driver lets the CPU touch.
func TestUCXIsHandedDeviceMemory(t *testing.T) {
	harness.NeedGPU(t)
	s := harness.NewSandbox(t, "COMMSVC_GPU_DIRECT=on", harness.ViaSidecar).WithNodes(3)
	if !harness.InRank() && harness.RealGPU && !strings.Contains(s.MustRun(harness.NeedTool(t, "ucx_info"), "-d"), "cuda_copy") {
		harness.Missing(t, "a UCX with CUDA")
	}
	if !harness.InRank() && !harness.RealGPU {
		standIn := s.Build([]string{"cc", "-shared", "-fPIC", "-D_GNU_SOURCE"}, []string{"tests/programs/ucx_with_cuda.c"},
			[]string{"-Wl,--no-as-needed", ucxToLink(), "-Wl,-rpath," + filepath.Dir(harness.UCX), "-ldl"})
		s.Env = append(s.Env, "COMMSVC_UCX="+standIn, "FAKE_CUDA_OPEN_MEMORY=1", "UCX_MODULES=none", "UCX_MEM_EVENTS=n")
	}
	s.RunRanks(4, func(r *harness.Rank) { harness.RandomProgram(r, []scratch.Memory{scratch.Device}, harness.EveryOrder) })
	assert.Contains(t, s.Log(), "device_memory=true")
}

func ucxToLink() string {
	if harness.UCX == "" {
		return "-l:libucp.so.0"
	}
	return harness.UCX
}

func TestJoinsAcrossNodesFailWithTheReason(t *testing.T) {
	harness.NewSandbox(t).WithNodes(2).RunRanks(2, func(r *harness.Rank) {
		join := func(name string, rank, size int, seconds float64, rendezvous string) error {
			r.Barrier(name)
			_, err := r.Process.Join(name, rank, size, client.Config{Timeout: seconds, Device: client.NoDevice, Rendezvous: rendezvous})
			return err
		}
		at := r.Sandbox.Rendezvous()
		r.Fails(join("sizes", r.Me, 2+r.Me, 0, at), fault.Mismatch, "disagree on the size")
		r.Fails(join("twice", 0, 2, 0, at), fault.Mismatch, "rank 0 has joined twice")

		// The one that has become the host waits on.
		waits := make(chan error)
		go func() { waits <- join("secrets", r.Me, 2, 0, fmt.Sprint("the secret of rank ", r.Me, "@", at)) }()
		go func() { r.Await("refused"); r.Process.AbortJoins("secrets") }()
		if err := <-waits; fault.CodeOf(err) != fault.Aborted {
			r.Fails(err, fault.Mismatch, "different secrets")
			r.Signal("refused")
		}

		if r.Barrier("alone"); r.Me == 0 {
			_, err := r.Process.Join("alone", 1, 4, r.Config(0.5))
			r.Fails(err, fault.Timeout, "ranks 0, 2, 3 did not join")
			listener, err := net.Listen("tcp", strings.Replace(at, ":19400", ":19401", 1))
			r.OK(err)
			_, err = r.Process.Join("taken", 1, 4, client.Config{Timeout: 0.5, Device: client.NoDevice, Rendezvous: listener.Addr().String()})
			r.Fails(err, fault.Timeout, "did not join")
		}
	})
}

func TestOnlySeveralNodesNeedUCX(t *testing.T) {
	harness.NewSandbox(t, "COMMSVC_UCX=/nowhere/libucp.so.0").WithNodes(2).RunRanks(3, func(r *harness.Rank) {
		_, err := r.Process.Join("across", r.Me, r.N, r.Config(0))
		r.Fails(err, fault.Unsupported, "apt install libucx0", "/nowhere/libucp.so.0")
		if r.Me > 0 {
			c, err := r.Process.Join("within", r.Me-1, 2, r.Config(0))
			r.OK(err)
			r.Allreduce(c, scratch.Host, streams.Blocking{})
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
	harness.NewSandbox(t).WithNodes(2).RunRanks(2, func(r *harness.Rank) {
		keeper, err := r.Process.Join("keeps the sidecar", 0, 1, r.Config(0))
		r.OK(err)
		pid := r.Sandbox.SidecarPID()
		require.Empty(r, listens(pid))
		r.Barrier("started")

		if r.Me == 1 {
			for _, words := range []string{"", "GET / HTTP/1.0\r\n\r\n", "\xff\xff\xff\xff\x7f", "\x02\x0a\x00"} {
				var stranger net.Conn
				harness.Eventually(r.T, "the rendezvous", func() bool { stranger, err = net.Dial("tcp", r.Sandbox.Rendezvous()); return err == nil })
				_, _ = io.WriteString(stranger, words)
				r.OK(stranger.(*net.TCPConn).CloseWrite())
				said, _ := io.ReadAll(stranger)
				assert.Less(r, len(said), 64, "it gets a greeting and nothing else")
			}
		}
		c := r.Join("job")
		r.Allreduce(c, scratch.Host, streams.Blocking{})
		ports := listens(pid)
		require.NotEmpty(r, ports)
		for _, address := range ports {
			assert.True(r, strings.HasPrefix(address, "0100007F:"), "%s is UCX's, on the chosen interface", address)
			port, err := strconv.ParseUint(strings.TrimPrefix(address, "0100007F:"), 16, 16)
			r.OK(err)
			stranger, err := net.Dial("tcp", fmt.Sprint("127.0.0.1:", port))
			r.OK(err)
			// UCX alone would take this for the start of a peer's message, and wait for the rest.
			const magic, longMessage = "\x78\x56\x34\x12\xbe\xba\xfe\xca", "\x00\x00\x04\x00\x00"
			_, err = io.WriteString(stranger, magic+longMessage+"and so on")
			r.OK(err)
			r.OK(stranger.SetDeadline(time.Now().Add(30 * time.Second)))
			said, err := io.ReadAll(stranger)
			assert.Empty(r, said)
			assert.NotErrorIs(r, err, os.ErrDeadlineExceeded, "whoever has no password is turned away")
			r.OK(stranger.Close())
		}
		r.Allreduce(c, scratch.Host, streams.Blocking{})
		r.OK(c.Free())
		harness.Eventually(r.T, "the sidecar stops listening", func() bool { return len(listens(pid)) == 0 })
		r.OK(keeper.Free())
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
	harness.NeedGPU(t)
	s := harness.NewSandbox(t, "COMMSVC_TCP_THREADS=4").WithNodes(2)
	s.RunRanks(3, func(r *harness.Rank) {
		c, rng := r.Join("threads"), rand.New(rand.NewPCG(harness.Seed(), uint64(r.Me)))
		memory := []scratch.Memory{scratch.Host, scratch.Host, scratch.Device}[r.Me]
		for _, kind := range collectives.Kinds() {
			call := collectives.Call{Kind: kind, Type: collectives.Int64, Op: collectives.Sum, Root: 2}
			call.Count = collectives.PieceBytes/8/call.Widest(r.N) + 7
			harness.RunTrials(r, c, streams.Blocking{}, []*harness.Trial{harness.NewTrial(r, rng, call, harness.Separate, [2]scratch.Memory{memory, memory}, 1)})
		}
	})
	assert.Contains(t, s.Log(), "tcp_threads=4")
}

// Rank 1 is alone on the last node. The timeout is far longer than the default of COMMSVC_NODE_TIMEOUT.
func TestSurvivorsOfALostNodeShrink(t *testing.T) {
	t.Parallel()
	for name, loss := range map[string]struct {
		inject func(r *harness.Rank)
		says   string
		own    fault.Code
	}{
		"dead": {func(r *harness.Rank) { r.OK(syscall.Kill(r.Sandbox.SidecarPID(), syscall.SIGKILL)) }, "", fault.Sidecar},
		"frozen": {func(r *harness.Rank) {
			pid := r.Sandbox.SidecarPID()
			r.Cleanup(func() { _ = syscall.Kill(pid, syscall.SIGKILL) })
			r.OK(syscall.Kill(pid, syscall.SIGSTOP))
		}, "", fault.Timeout},
		"cut off": {func(r *harness.Rank) {
			r.OK(exec.Command(harness.Network, "cut", filepath.Base(r.Sandbox.Dir), "2").Run())
		}, "node2 (10.77.0.3), the node of rank 1,", fault.PeerLost},
	} {
		onThreads(t, name, func(t *testing.T, threads string) {
			s := harness.NewSandbox(t, "COMMSVC_NODE_TIMEOUT=", threads).WithNodes(3)
			if s.Env = slices.DeleteFunc(s.Env, func(entry string) bool { return entry == harness.QuickUCX }); name == "cut off" {
				s.InNamespaces()
			}
			// Ubuntu 24.04 has this release, which needs more to give up a send than later ones do.
			if old := filepath.Join(harness.Root, "build/tools/old/lib/libucp.so.0"); strings.HasSuffix(t.Name(), "frozen_0") && !harness.RealGPU {
				if _, err := os.Stat(old); err != nil {
					harness.Missing(t, "UCX 1.16")
				}
				s.Env = append(s.Env, "COMMSVC_UCX="+old)
			}
			outputs := s.RunRanks(5, func(r *harness.Rank) {
				c := r.Join("job")
				x := r.Prepare(harness.SumOf(1<<20), scratch.Host, 1)
				r.OK(x.Finish(c, streams.Blocking{}))
				if r.Barrier("ready"); r.Me == 1 {
					loss.inject(r)
					r.Signal("injected")
				}
				r.Await("injected")
				start := time.Now()
				err := x.Finish(c, streams.Blocking{})
				fmt.Println("the error took", time.Since(start).Round(10*time.Millisecond))
				if r.Me == 1 {
					r.Fails(err, loss.own)
					r.Await("shrunk")
					return
				}
				r.Fails(err, fault.PeerLost, "the node of rank 1, is lost", loss.says)
				smaller, survivors, err := c.Shrink()
				r.OK(err)
				require.Equal(r, []int32{0, 2, 3, 4}, survivors)
				r.Allreduce(smaller, scratch.Host, streams.Blocking{})
				r.OK(smaller.Free())
				r.Signal("shrunk")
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
	harness.NewSandbox(t).WithNodes(3).RunRanks(3, func(r *harness.Rank) {
		c, data := r.Join("job"), r.Alloc(scratch.Host, []byte{byte(r.Me)})
		pass := func(verb collectives.Verb, peer int) {
			end := harness.EmptyMessage(verb, peer)
			end.Addr, end.Count = data.Addr, 1
			w, err := c.Messages(streams.Blocking{}, end)
			r.OK(err)
			r.OK(w.Run())
		}
		if r.Me == 1 {
			pid := r.Sandbox.SidecarPID()
			pass(collectives.Sends, 0)
			r.OK(c.Free())
			r.Await("heard 0")
			r.Await("heard 2")
			r.OK(syscall.Kill(pid, syscall.SIGKILL))
			r.Signal("gone")
			return
		}
		harness.Eventually(r.T, "the news", func() bool { return r.Sandbox.Top().Communicators[0].Ranks[1].State == observe.Left })
		r.Signal(fmt.Sprint("heard ", r.Me))
		r.Await("gone")
		time.Sleep(300 * time.Millisecond)
		if r.Me == 0 {
			pass(collectives.Receives, 1)
			pass(collectives.Sends, 2)
		} else {
			pass(collectives.Receives, 0)
		}
		assert.Equal(r, []byte{1}, r.Read(data, 1))
		r.OK(c.Free())
	})
}

//suite:passes race
func TestTopShowsEveryNodesRanks(t *testing.T) {
	harness.NewSandbox(t).WithNodes(3).RunRanks(4, func(r *harness.Rank) {
		c := r.Join("job")
		if r.Me == 1 {
			r.Await("seen")
		}
		if r.Me != 0 {
			r.Allreduce(c, scratch.Host, streams.Blocking{})
			return
		}
		s := r.NewStream(scratch.HostStream)
		x := r.Prepare(harness.SumOf(1000), scratch.Host, 1)
		r.OK(x.Issue(c, s))
		var ranks []observe.Rank
		harness.Eventually(r.T, "all wait for rank 1", func() bool {
			ranks = r.Sandbox.Top().Communicators[0].Ranks
			return !slices.ContainsFunc([]int{0, 2, 3}, func(rank int) bool {
				return len(ranks[rank].Pending) != 1 || !slices.Equal(ranks[rank].Pending[0].WaitsFor, []int{1})
			})
		})
		host, _ := os.Hostname()
		assert.Equal(r, []string{"", host, host, host}, []string{ranks[0].Node, ranks[1].Node, ranks[2].Node, ranks[3].Node})
		assert.Equal(r, []string{observe.Idle, observe.Waiting}, []string{ranks[1].State, ranks[2].State})
		assert.Equal(r, "rank 1: not called", ranks[3].Pending[0].Reason)
		assert.Contains(r, r.Sandbox.TopText(), fmt.Sprintf("%d on %s", ranks[2].PID, host))
		r.Signal("seen")
		r.OK(r.Synchronize(s))
	})
}
