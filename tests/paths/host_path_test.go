package paths

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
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
	"github.com/commsvc/commsvc/internal/layout"
	"github.com/commsvc/commsvc/internal/observe"
	"github.com/commsvc/commsvc/internal/scratch"
	"github.com/commsvc/commsvc/shm"
	"github.com/commsvc/commsvc/streams"
	"github.com/commsvc/commsvc/tests/harness"
)

// Lengths on both sides of each change of method: inline, one chunk, slices, several chunks and peer mappings.
func TestSharedMemoryCollectives(t *testing.T) {
	for _, n := range []int{2, 5} {
		for name, memories := range map[string][]scratch.Memory{"private": {scratch.Host}, "shared": {harness.SharedHost}, "mixed": {harness.SharedHost, harness.SharedHost, scratch.Host}} {
			t.Run(fmt.Sprint(name, n), func(t *testing.T) {
				harness.NewSandbox(t, harness.WithFastPaths).RunRanks(n, func(r *harness.Rank) {
					c, rng := r.Join("host path"), rand.New(rand.NewPCG(harness.Seed(), uint64(r.Me)))
					for _, kind := range collectives.Kinds() {
						call := collectives.Call{Kind: kind, Type: collectives.Float32, Op: collectives.Sum, Root: 1}
						for _, call.Count = range []uint64{0, 1, 8, 9, 17, 257, 1024, 3000, 4096, 4099, layout.ChunkBytes/4 + 7} {
							for _, f := range []harness.Form{harness.Separate, harness.InPlace, harness.Aliased} {
								sides := [2]scratch.Memory{harness.Pick(rng, memories), harness.Pick(rng, memories)}
								harness.RunTrials(r, c, harness.Blocking, []*harness.Trial{harness.NewTrial(r, rng, call, f, sides, call.Count)})
							}
						}
					}
				})
			})
		}
	}
}

// The output is written past the caches, and the last piece is too short to give every rank a slice.
func TestLongestSharedMemoryAllreduces(t *testing.T) {
	for _, n := range []int{2, 3} {
		t.Run(fmt.Sprint(n), func(t *testing.T) {
			harness.NewSandbox(t, harness.WithFastPaths).RunRanks(n, func(r *harness.Rank) {
				c := r.Join("longest")
				for _, memory := range []scratch.Memory{scratch.Host, harness.SharedHost} {
					x := r.Prepare(harness.SumOf(12<<20/4+3), memory, 1)
					r.OK(x.Issue(c, harness.Blocking))
					x.Check()
					x.Free()
				}
			})
		})
	}
}

// mappedFloats is so long that two ranks read each other's buffers for an all-reduce.
const mappedFloats = 65 << 10

// To map a peer's buffer takes a descriptor for a moment.
func TestRankThatCannotMapItsPeersStillGetsTheSum(t *testing.T) {
	harness.NewSandbox(t, harness.WithFastPaths).RunRanks(2, func(r *harness.Rank) {
		c := r.Join("no descriptors")
		x := r.Prepare(harness.SumOf(mappedFloats), harness.SharedHost, 1)
		var limit unix.Rlimit
		if r.OK(unix.Getrlimit(unix.RLIMIT_NOFILE, &limit)); r.Me == 1 {
			r.OK(unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: 3, Max: limit.Max}))
		}
		err := x.Issue(c, harness.Blocking)
		r.OK(unix.Setrlimit(unix.RLIMIT_NOFILE, &limit))
		r.OK(err)
		x.Check()
	})
}

// A rank remembers which buffers are host memory, but not past their end.
func TestUnmappedBufferIsRefusedAfterUse(t *testing.T) {
	harness.NewSandbox(t, harness.WithFastPaths).RunRanks(1, func(r *harness.Rank) {
		c, b := r.Join("unmapped"), r.Alloc(scratch.Host, make([]byte, 8))
		send := client.End{Verb: collectives.Sends, Addr: b.Addr, Count: 8, Type: collectives.Byte.Type()}
		receive := send
		receive.Verb = collectives.Receives
		r.OK(c.Pass(&send, nil))
		r.OK(c.Pass(&receive, nil))
		r.OK(c.Pass(&send, nil))
		r.OK(c.Issue(harness.SumOf(2), b.Addr, b.Addr, harness.Blocking))

		page := uintptr(os.Getpagesize())
		protect := func(protection uintptr) {
			_, _, errno := unix.Syscall(unix.SYS_MPROTECT, b.Addr&^(page-1), page, protection)
			require.Zero(r, errno)
		}
		protect(unix.PROT_NONE)
		require.False(r, c.PassPlain(&client.PlainEnd{Verb: collectives.Sends, Addr: b.Addr, Count: 8, Type: collectives.Byte}, &client.Status{}))
		r.Fails(c.Pass(&send, nil), fault.Arg, "live host or device memory")
		r.Fails(c.Pass(&receive, nil), fault.Arg, "live host or device memory")
		r.Fails(c.Issue(harness.SumOf(2), b.Addr, b.Addr, harness.Blocking), fault.Arg, "live host or device memory")
		protect(unix.PROT_READ | unix.PROT_WRITE)
		r.OK(c.Pass(&receive, nil))
	})
}

func TestFreedPeerMappingsHoldNoPages(t *testing.T) {
	harness.NewSandbox(t, harness.WithFastPaths).RunRanks(2, func(r *harness.Rank) {
		c := r.Join("mappings")
		for round := range 200 {
			x := r.Prepare(harness.SumOf(mappedFloats), harness.SharedHost, uint64(round))
			r.OK(x.Issue(c, harness.Blocking))
			x.Check()
			require.Equal(r, client.Path{Buffers: [2]int{client.PathDirect, client.PathDirect}, Processor: client.OnCPU}, c.LastPath())
			x.Free()
		}
		r.Barrier("freed")
		status, err := os.ReadFile("/proc/self/status")
		r.OK(err)
		_, rest, _ := strings.Cut(string(status), "RssShmem:")
		kib, err := strconv.Atoi(strings.Fields(rest)[0])
		r.OK(err)
		require.Less(r, kib, 8<<10)
	})
}

// One rank has nobody to wait for, so nothing sends its calls to the sidecar.
//
//suite:passes quick
func TestHostPathNeedsNoSidecar(t *testing.T) {
	harness.NewSandbox(t, harness.WithFastPaths).RunRanks(1, func(r *harness.Rank) {
		tc, sidecar := r.HostCase("alone", 0), r.Sandbox.SidecarPID()
		r.OK(syscall.Kill(sidecar, syscall.SIGSTOP))
		defer func() { r.OK(syscall.Kill(sidecar, syscall.SIGCONT)) }()
		r.Allreduce(tc.Comm, scratch.Host, harness.Blocking)
		for _, length := range []int{0, 24, 25, collectives.EagerBytes, harness.TwoPieces} {
			in := tc.RecvBuffer(length)
			tc.Call(tc.SendBuffer(1, length).To(0, 3), in.From(harness.AnySource, harness.AnyTag))
			in.RequireData(harness.RandomBytes(1, length))
		}
		require.EqualValues(r, 11, tc.Comm.Stats().OnCPU)
	})
}

// The sidecar counts what it runs, so its totals tell what has taken the host path. A rank that a busy machine holds up
// hands its requests over, so some of the rounds may not.
func TestRequestsGroupsAndPersistentOperationsTakeTheHostPath(t *testing.T) {
	const rounds, length = 30, 3 * collectives.EagerBytes
	harness.NewSandbox(t, harness.WithFastPaths).RunRanks(2, func(r *harness.Rank) {
		tc := r.HostCase("forms", 0)
		out, in, sum := tc.SendBuffer(r.Me, length), tc.RecvBuffer(length), r.Prepare(harness.SumOf(10), scratch.Host, 1)
		group := func() *client.Group {
			var g client.Group
			for _, end := range []client.End{in.From(tc.Peer, 0), out.To(tc.Peer, 0)} {
				w, err := tc.Comm.Messages(harness.Blocking, end)
				r.OK(err)
				r.OK(g.Add(w))
			}
			return &g
		}
		persistent, err := group().Record()
		r.OK(err)
		exchange := func(start, wait streams.Stream) {
			r.OK(persistent.Start(start))
			r.OK(persistent.Wait(wait))
		}
		forms := map[string]func(){
			"requests": func() { tc.Wait(tc.Start(in.From(harness.AnySource, harness.AnyTag)), tc.Start(out.To(tc.Peer, 0))) },
			"probe": func() {
				send := tc.Start(out.To(tc.Peer, 0))
				tc.Probe(collectives.Probes, tc.Peer, 0)
				tc.Wait(tc.Start(in.From(tc.Peer, 0)), send)
			},
			"group":      func() { r.OK(group().End()) },
			"persistent": func() { exchange(harness.Blocking, harness.Blocking) },
		}
		check := func(form func()) {
			shm.Put(in.Addr(), harness.Unwritten(length))
			form()
			in.RequireData(harness.RandomBytes(tc.Peer, length))
		}
		onHostPath := func() uint64 {
			r.Barrier(fmt.Sprint("counted ", tc.Comm.Stats().Issued))
			return r.Sandbox.Top().Totals[observe.HostShortcut].Operations
		}
		for _, name := range slices.Sorted(maps.Keys(forms)) {
			before := onHostPath()
			for range rounds {
				check(forms[name])
			}
			require.Greater(r, onHostPath()-before, uint64(2*rounds), name)
		}
		before := onHostPath()
		for range rounds {
			w, err := tc.Comm.Collective(sum.Call, collectives.Arguments{Addrs: [2]uintptr{sum.Send.Addr, sum.Recv.Addr}}, harness.Blocking)
			r.OK(err)
			request := w.Detach()
			r.OK(w.Run())
			tc.Wait(request)
		}
		sum.Check()
		require.Greater(r, onHostPath()-before, uint64(rounds), "iallreduce")

		// Rank 1 leaves the host path in the middle of a run, and rank 0's runs still meet its own.
		stream := r.NewStream(scratch.HostStream)
		for round := range 4 {
			check(func() {
				ways := [2][2]streams.Stream{{harness.Blocking, harness.Blocking}, {stream, stream}}
				if round == 0 {
					ways[1][0] = harness.Blocking
				}
				exchange(ways[r.Me][0], ways[r.Me][1])
				r.OK(r.Synchronize(stream))
			})
		}
		_, err = persistent.Free()
		r.OK(err)
	})
}

// The ranks first run in step. Then each starts the operations in an order of its own, around a plain collective, and in the
// end one of them uses a stream.
func TestPersistentCollectivesTakeTheHostPathAndMeetInAnyOrder(t *testing.T) {
	const rounds = 40
	harness.NewSandbox(t, harness.WithFastPaths).RunRanks(3, func(r *harness.Rank) {
		c, own, stream := r.Join("runs"), rand.New(rand.NewPCG(harness.Seed(), uint64(r.Me))), r.NewStream(scratch.HostStream)
		var sums []*harness.PreparedCall
		var handles []*client.Persistent
		for i, count := range []uint64{2, 2, 100_000} {
			var g client.Group
			x := r.Prepare(harness.SumOf(count), scratch.Host, uint64(i))
			w, err := c.Collective(x.Call, collectives.Arguments{Addrs: [2]uintptr{x.Send.Addr, x.Recv.Addr}}, harness.Blocking)
			r.OK(err)
			r.OK(g.Add(w))
			handle, err := g.Record()
			r.OK(err)
			sums, handles = append(sums, x), append(handles, handle)
		}
		round := func(order []int, plainAt int, on streams.Stream) {
			for place, i := range order {
				if shm.Put(sums[i].Recv.Addr, harness.Unwritten(int(sums[i].Call.BlockBytes()))); place == plainAt {
					r.Allreduce(c, scratch.Host, harness.Blocking)
				}
				r.OK(handles[i].Start(on))
			}
			for _, i := range order {
				r.OK(handles[i].Wait(on))
			}
			r.OK(r.Synchronize(stream))
			for _, x := range sums {
				x.Check()
			}
		}
		for range rounds {
			round([]int{0, 1, 2}, -1, harness.Blocking)
		}
		r.Barrier("counted")
		require.Greater(r, r.Sandbox.Top().Totals[observe.HostShortcut].Operations, uint64(rounds*len(sums)*r.N/2))
		for i := range 2 * rounds {
			on := harness.Blocking
			if r.Me == 1 && i >= 3*rounds/2 {
				on = stream
			}
			round(own.Perm(len(sums)), own.IntN(len(sums)), on)
		}
		for _, handle := range handles {
			_, err := handle.Free()
			r.OK(err)
		}
	})
}

// The last rank comes just as the others give up on the host path.
func TestRanksAgreeOnGoingToTheSidecar(t *testing.T) {
	harness.NewSandbox(t, harness.WithFastPaths).RunRanks(3, func(r *harness.Rank) {
		c := r.Join("late")
		for round := range 16 {
			x := r.Prepare(harness.SumOf(1+40_000*uint64(round%2)), scratch.Host, uint64(round))
			if r.OK(c.Issue(harness.BarrierCall, 0, 0, harness.Blocking)); r.Me == round%r.N {
				time.Sleep(time.Duration(244+round) * time.Millisecond)
			}
			r.OK(x.Issue(c, harness.Blocking))
			x.Check()
		}
	})
}

// Sends and receives take the eager ring or the sidecar at random, and the messages still keep their order.
//
//suite:passes two-nodes
func TestEagerRingsAndTheSidecarKeepOneOrder(t *testing.T) {
	harness.NewSandbox(t, harness.WithFastPaths).RunRanks(3, func(r *harness.Rank) {
		const longest = layout.RingBytes + 9
		messages := 3000
		if testing.Short() {
			messages = 500
		}
		tc, own := r.HostCase("order", 0), rand.New(rand.NewPCG(harness.Seed(), uint64(r.Me)))
		data := harness.RandomBytes(1, longest+messages)
		lengthOf := func(i int) int {
			return []int{0, 8, 24, 25, 1000, 9000, 8, 8, collectives.EagerBytes, 100, longest}[i*i%23%11]
		}
		if r.Me > 0 {
			out := tc.NewBuffer(data, len(data))
			var requests []*client.Request
			for i := range messages {
				send := out.To(0, i)
				if send.Addr, send.Count = send.Addr+uintptr(i), uint64(lengthOf(i)); own.IntN(20) == 0 {
					requests = append(requests, tc.Start(send))
				} else {
					r.OK(tc.Comm.Pass(&send, nil))
				}
			}
			tc.Wait(requests...)
			return
		}
		in, next := tc.RecvBuffer(longest), make([]int, r.N)
		for range 2 * messages {
			receive := in.From(harness.AnySource, harness.AnyTag)
			if source := 1 + own.IntN(2); next[source] < messages && own.IntN(2) == 0 {
				receive = in.From(source, harness.Pick(own, []int{harness.AnyTag, next[source]}))
			}
			var s client.Status
			switch own.IntN(20) {
			case 0:
				s = tc.Wait(tc.Start(receive))[0]
			case 1:
				tc.Probe(collectives.Peeks, harness.AnySource, harness.AnyTag)
				fallthrough
			default:
				r.OK(tc.Comm.Pass(&receive, &s))
			}
			require.Equal(r, harness.Received(s.Source, next[s.Source], lengthOf(next[s.Source])), s)
			r.Same(data[s.Tag:][:s.Bytes], r.Read(in.Allocation, harness.GuardBytes+int(s.Bytes))[harness.GuardBytes:], s)
			next[s.Source]++
		}
	})
}

// There are more messages than the eager ring holds, and the sidecar takes some.
//
//suite:passes two-nodes
func TestSendsAtOnceKeepTheirOrder(t *testing.T) {
	harness.NewSandbox(t, harness.WithFastPaths).RunRanks(2, func(r *harness.Rank) {
		const messages, longest = 5 * layout.RingEnvelopes, 512
		tc, data := r.HostCase("once", 0), harness.RandomBytes(1, longest+messages)
		lengthOf := func(i int) int { return []int{8, 24, 25, longest}[i%4] }
		if r.Me == 0 {
			in := tc.RecvBuffer(longest)
			for i := range messages {
				var s client.Status
				if receive := in.From(1, harness.AnyTag); i%100 == 99 {
					s = tc.Wait(tc.Start(receive))[0]
				} else {
					r.OK(tc.Comm.Pass(&receive, &s))
				}
				require.Equal(r, harness.Received(1, i, lengthOf(i)), s)
				r.Same(data[i:][:s.Bytes], r.Read(in.Allocation, harness.GuardBytes+int(s.Bytes))[harness.GuardBytes:], s)
			}
			return
		}
		send, atOnce := tc.NewBuffer(data, longest).To(0, 0), 0
		for i := range messages {
			send.Count, send.Tag = uint64(lengthOf(i)), int32(i)
			shm.Put(send.Addr, data[i:][:send.Count])
			plain := client.PlainEnd{Verb: collectives.Sends, Type: collectives.Byte, Tag: send.Tag, Addr: send.Addr, Count: send.Count}
			var status client.Status
			for _, wrong := range [][3]int32{{0, 0, 0}, {int32(collectives.Byte), 2, 0}, {int32(collectives.Byte), -1, 0}, {int32(collectives.Byte), 0, -1}} {
				refused := plain
				refused.Type, refused.Peer, refused.Tag = collectives.Datatype(wrong[0]), wrong[1], wrong[2]
				require.False(r, tc.Comm.PassPlain(&refused, &status))
			}
			if tc.Comm.PassPlain(&plain, &status) {
				r.OK(status.Err)
				atOnce++
			} else {
				r.OK(tc.Comm.Pass(&send, nil))
			}
		}
		require.Positive(r, atOnce)
	})
}

// The hole is in the middle, where only the copying finds it.
func TestBadMemoryOnTheHostPathIsAnError(t *testing.T) {
	const length = 4 * layout.ChunkBytes
	for name, protection := range map[string]int{"input": unix.PROT_NONE, "output": unix.PROT_READ} {
		t.Run(name, func(t *testing.T) {
			harness.NewSandbox(t, harness.WithFastPaths).RunRanks(2, func(r *harness.Rank) {
				b := r.Alloc(scratch.Host, make([]byte, length))
				if r.Me == 0 {
					_, _, errno := unix.Syscall(unix.SYS_MPROTECT, b.Addr+length/2, uintptr(os.Getpagesize()), uintptr(protection))
					require.Zero(r, errno)
				}
				want := []fault.Code{fault.Arg, fault.Aborted}[r.Me]
				r.Fails(r.Join("collective").Issue(harness.SumOf(length/4), b.Addr, b.Addr, harness.Blocking), want, "cannot be accessed")

				end := client.End{Verb: collectives.Receives, Peer: int32(1 - r.Me), Addr: b.Addr, Count: length, Type: collectives.Byte.Type()}
				if (name == "input") == (r.Me == 0) {
					end.Verb = collectives.Sends
				}
				r.Fails(r.Join("message").Pass(&end, nil), want, "cannot be accessed")
			})
		})
	}
}

// Rank 1 stops, or dies, at some point in a run of long operations.
func TestPeerStopsOnTheHostPath(t *testing.T) {
	for name, signal := range map[string]syscall.Signal{"killed": syscall.SIGKILL, "frozen": syscall.SIGSTOP} {
		for _, what := range []string{"allreduce", "sendrecv"} {
			t.Run(name+"_"+what, func(t *testing.T) {
				harness.NewSandbox(t, harness.WithFastPaths).RunRanks(2, func(r *harness.Rank) {
					tc := r.HostCase("stopping", 2)
					in, out := tc.RecvBuffer(harness.TwoPieces), tc.SendBuffer(1, harness.TwoPieces)
					r.Signal(fmt.Sprint("pid ", r.Me, " ", os.Getpid()))
					if r.Barrier("ready"); r.Me == 1 {
						time.AfterFunc(100*time.Millisecond, func() {
							fmt.Print(harness.DeathMarker)
							_ = syscall.Kill(os.Getpid(), signal)
						})
					} else {
						defer killPeer(r, 1)
					}
					var err error
					for err == nil && what == "allreduce" {
						err = tc.Comm.Issue(harness.SumOf(harness.TwoPieces/4), out.Addr(), in.Addr(), harness.Blocking)
					}
					for err == nil {
						err = tc.Finish(out.To(tc.Peer, 0), in.From(tc.Peer, 0))
					}
					r.Fails(err, map[string]fault.Code{"killed": fault.PeerLost, "frozen": fault.Timeout}[name], "rank 1")
				})
			})
		}
	}
}

// killPeer ends a rank that has signalled its pid, if it is stopped.
func killPeer(r *harness.Rank, peer int) {
	entries, err := os.ReadDir(r.Sandbox.Dir)
	r.OK(err)
	for _, entry := range entries {
		text, found := strings.CutPrefix(entry.Name(), fmt.Sprint("event pid ", peer, " "))
		if pid, _ := strconv.Atoi(text); found && harness.ProcessState(pid) == "T" {
			r.OK(syscall.Kill(pid, syscall.SIGKILL))
		}
	}
}

func TestWarmCallsAllocateNothing(t *testing.T) {
	if harness.RaceEnabled {
		t.Skip("under the race detector a sync.Pool drops things on purpose")
	}
	harness.NeedGPU(t)
	harness.NewSandbox(t, harness.WithFastPaths).RunRanks(1, func(r *harness.Rank) {
		tc := r.HostCase("warm", 0)
		s, note := r.NewStream(scratch.CUDAStream), tc.RecvBuffer(100)
		send, receive := note.To(0, 0), note.From(0, 0)
		small, large, host := r.Prepare(harness.SumOf(100), scratch.Device, 1), r.Prepare(harness.SumOf(100_000), scratch.Device, 1), r.Prepare(harness.SumOf(100), scratch.Host, 1)
		longHost := r.Prepare(harness.SumOf(100_000), scratch.Host, 1)
		var group client.Group
		var request client.Request
		strided := tc.RecvBuffer(10 * column.extent)
		ends := []client.End{column.over(tc, strided.From(0, 0), 10), column.over(tc, note.To(0, 0), 5)}
		var requests [2]client.Request
		for name, call := range map[string]func() error{
			"group": func() error {
				for _, x := range []*harness.PreparedCall{small, large} {
					w, err := tc.Comm.Collective(x.Call, collectives.Arguments{Addrs: [2]uintptr{x.Send.Addr, x.Recv.Addr}}, s)
					if err != nil || group.Add(w) != nil {
						return assert.AnError
					}
				}
				return group.End()
			},
			"small": func() error { return small.Issue(tc.Comm, s) }, "large": func() error { return large.Issue(tc.Comm, s) },
			"host": func() error { return host.Issue(tc.Comm, harness.Blocking) }, "long host": func() error { return longHost.Issue(tc.Comm, harness.Blocking) },
			"request": func() error {
				end := client.PlainEnd{Verb: collectives.Receives, Type: collectives.Byte, Addr: receive.Addr, Count: receive.Count}
				started, _ := tc.Comm.StartPlain(&end, &request)
				err := tc.Comm.Pass(&send, nil)
				if completed, _ := r.Process.WaitInto([]*client.Request{&request}, nil, harness.Blocking); !started || !completed {
					return assert.AnError
				}
				request.Recycle()
				return err
			},
			"requests with gaps": func() error {
				for i := range ends {
					w, err := tc.Comm.Messages(harness.Blocking, ends[i])
					if err != nil {
						return err
					}
					requests[i].Recycle()
					if w.DetachAs(&requests[i]); w.Run() != nil {
						return assert.AnError
					}
				}
				_, err := r.Process.WaitInto([]*client.Request{&requests[0], &requests[1]}, nil, harness.Blocking)
				return err
			},
			"message": func() (err error) {
				if err = tc.Comm.Pass(&send, nil); err == nil {
					err = tc.Comm.Pass(&receive, nil)
				}
				return err
			},
		} {
			const calls = 100
			release := r.Hold(s)
			for range calls + 2 {
				r.OK(call())
			}
			release()
			r.OK(r.Synchronize(s))
			var err error
			require.Zero(r, testing.AllocsPerRun(calls, func() { err = call() }), name)
			r.OK(err)
			r.OK(r.Synchronize(s))
		}
	})
}

func cpuTicks(t *testing.T, pid int) int {
	stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
	require.NoError(t, err)
	fields := strings.Fields(string(stat[strings.LastIndexByte(string(stat), ')')+1:]))
	user, _ := strconv.Atoi(fields[11])
	system, _ := strconv.Atoi(fields[12])
	return user + system
}

// Five ranks share one core. Spinning for a time slice at each call would outlast WaitLimit.
func TestOversubscribedRanksProgressAndThenSleep(t *testing.T) {
	harness.NewSandbox(t, harness.WithFastPaths).RunRanks(5, func(r *harness.Rank) {
		var allowed, one unix.CPUSet
		r.OK(unix.SchedGetaffinity(0, &allowed))
		for cpu := 0; one.Count() == 0; cpu++ {
			if allowed.IsSet(cpu) {
				one.Set(cpu)
			}
		}
		threads, err := os.ReadDir("/proc/self/task")
		r.OK(err)
		for _, thread := range threads {
			id, _ := strconv.Atoi(thread.Name())
			_ = unix.SchedSetaffinity(id, &one)
		}
		c, x := r.Join("crowded"), r.Prepare(harness.SumOf(10), scratch.Host, 1)
		for range 5000 {
			r.OK(x.Issue(c, harness.Blocking))
		}
		x.Check()

		// Rank 0 is idle, and the others wait for it. A tick is a hundredth of a second.
		const idle, ticksInOnePercent = 4 * time.Second, 4
		sidecar := r.Sandbox.SidecarPID()
		own, its := cpuTicks(r.T, os.Getpid()), cpuTicks(r.T, sidecar)
		if r.Me == 0 {
			time.Sleep(idle)
		}
		r.OK(x.Issue(c, harness.Blocking))
		require.LessOrEqual(r, cpuTicks(r.T, os.Getpid())-own, ticksInOnePercent)
		require.LessOrEqual(r, cpuTicks(r.T, sidecar)-its, ticksInOnePercent)
	})
}

func TestLargestCommunicatorsOnAndOffTheHostPath(t *testing.T) {
	harness.NewSandbox(t, harness.WithFastPaths).RunRanks(1, func(r *harness.Rank) {
		for _, n := range []int{layout.MostHostRanks, 256} {
			tc := r.HostCase(fmt.Sprint("many", n), 0)
			endpoints := tc.Derived(func(d client.Deliver) (*client.Work, error) { return tc.Comm.CreateEndpoints(int32(n), d) })
			harness.InThreads(n, func(i int) {
				x := r.PrepareAs(i, n, collectives.Call{Kind: collectives.Alltoall, Type: collectives.Int32, Count: 3}, scratch.Host, 1)
				r.OK(x.Issue(endpoints[i], harness.Blocking))
				x.Check()
				in := tc.RecvBuffer(30)
				tc.WithComm(endpoints[i]).Call(tc.SendBuffer(i, 30).To((i+1)%n, 0), in.From(harness.AnySource, 0))
				in.RequireData(harness.RandomBytes((i+n-1)%n, 30))
				r.OK(endpoints[i].Free())
			})
		}
	})
}
