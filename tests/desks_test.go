package tests

import (
	"fmt"
	"math/rand/v2"
	"os"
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
	"github.com/commsvc/commsvc/internal/scratch"
	"github.com/commsvc/commsvc/internal/wire"
	"github.com/commsvc/commsvc/shm"
	"github.com/commsvc/commsvc/streams"
)

const withShortcuts = "COMMSVC_EXECUTOR=auto"

var blocking streams.Stream = streams.Blocking{}

func (r *rank) hostScene(name string, seconds float64) *scene {
	return &scene{rank: r, path: hostPaths[0], c: r.joinWithin(name, seconds), s: blocking, peer: (r.me + 1) % r.n}
}

// Lengths on both sides of each change of method: inline, one round, slices, pieces and loans.
func TestCollectivesAtTheDesks(t *testing.T) {
	for _, n := range []int{2, 5} {
		for name, memories := range map[string][]scratch.Memory{"private": {scratch.Host}, "lent": {lendable}, "mixed": {lendable, lendable, scratch.Host}} {
			t.Run(fmt.Sprint(name, n), func(t *testing.T) {
				newSite(t, withShortcuts).runRanks(n, func(r *rank) {
					c, rng := r.join("desks"), rand.New(rand.NewPCG(seed(), uint64(r.me)))
					for _, kind := range collectives.Kinds() {
						call := collectives.Call{Kind: kind, Type: collectives.Float32, Op: collectives.Sum, Root: 1}
						for _, call.Count = range []uint64{0, 1, 8, 9, 17, 257, 1024, 3000, 4096, 4099, wire.PadBytes/4 + 7} {
							for _, f := range []form{separate, inPlace, aliased} {
								sides := [2]scratch.Memory{pick(rng, memories), pick(rng, memories)}
								runTrials(r, c, blocking, []*trial{newTrial(r, rng, call, f, sides, call.Count)})
							}
						}
					}
				})
			})
		}
	}
}

// The output is written past the caches, and the last piece is too short to give every rank a slice.
func TestLongestAllreducesAtTheDesks(t *testing.T) {
	for _, n := range []int{2, 3} {
		t.Run(fmt.Sprint(n), func(t *testing.T) {
			newSite(t, withShortcuts).runRanks(n, func(r *rank) {
				c := r.join("longest")
				for _, memory := range []scratch.Memory{scratch.Host, lendable} {
					x := r.prepare(sumOf(12<<20/4+3), memory, 1)
					r.ok(x.issue(c, blocking))
					x.check()
					x.free()
				}
			})
		})
	}
}

// A rank remembers which buffers are host memory, but not past their end.
func TestUnmappedBufferIsRefusedAfterUse(t *testing.T) {
	newSite(t, withShortcuts).runRanks(1, func(r *rank) {
		c, b := r.join("unmapped"), r.alloc(scratch.Host, make([]byte, 8))
		send := client.End{Verb: collectives.Sends, Addr: b.Addr, Count: 8, Type: collectives.Byte.Type()}
		receive := send
		receive.Verb = collectives.Receives
		r.ok(c.Pass(&send, nil))
		r.ok(c.Pass(&receive, nil))
		r.ok(c.Pass(&send, nil))
		r.ok(c.Issue(sumOf(2), b.Addr, b.Addr, blocking))

		page := uintptr(os.Getpagesize())
		protect := func(protection uintptr) {
			_, _, errno := unix.Syscall(unix.SYS_MPROTECT, b.Addr&^(page-1), page, protection)
			require.Zero(r, errno)
		}
		protect(unix.PROT_NONE)
		require.False(r, c.SendAtOnce(b.Addr, 8, collectives.Byte, 0, 0))
		r.fails(c.Pass(&send, nil), fault.Arg, "live host or device memory")
		r.fails(c.Pass(&receive, nil), fault.Arg, "live host or device memory")
		r.fails(c.Issue(sumOf(2), b.Addr, b.Addr, blocking), fault.Arg, "live host or device memory")
		protect(unix.PROT_READ | unix.PROT_WRITE)
		r.ok(c.Pass(&receive, nil))
	})
}

func TestFreedLoansHoldNoPages(t *testing.T) {
	newSite(t, withShortcuts).runRanks(2, func(r *rank) {
		c := r.join("loans")
		for round := range 200 {
			x := r.prepare(sumOf(64<<10), lendable, uint64(round))
			r.ok(x.issue(c, blocking))
			x.check()
			require.Equal(r, client.Path{Buffers: [2]int{client.PathDirect, client.PathDirect}, Processor: client.OnCPU}, c.LastPath())
			x.free()
		}
		r.meet("freed")
		status, err := os.ReadFile("/proc/self/status")
		r.ok(err)
		_, rest, _ := strings.Cut(string(status), "RssShmem:")
		kib, err := strconv.Atoi(strings.Fields(rest)[0])
		r.ok(err)
		require.Less(r, kib, 8<<10)
	})
}

// One rank has nobody to wait for, so nothing sends its calls to the sidecar.
func TestShortcutsNeedNoSidecar(t *testing.T) {
	newSite(t, withShortcuts).runRanks(1, func(r *rank) {
		v, sidecar := r.hostScene("alone", 0), r.site.sidecarPID()
		r.ok(syscall.Kill(sidecar, syscall.SIGSTOP))
		defer func() { r.ok(syscall.Kill(sidecar, syscall.SIGCONT)) }()
		r.allreduce(v.c, scratch.Host, blocking)
		for _, length := range []int{0, 24, 25, collectives.EagerBytes, twoPieces} {
			in := v.room(length)
			v.call(v.letter(1, length).to(0, 3), in.from(anySource, anyTag))
			in.holds(noise(1, length))
		}
		require.EqualValues(r, 11, v.c.Stats().OnCPU)
	})
}

// The last rank comes just as the others lose patience.
func TestRanksAgreeOnGoingToTheSidecar(t *testing.T) {
	newSite(t, withShortcuts).runRanks(3, func(r *rank) {
		c := r.join("late")
		for round := range 16 {
			x := r.prepare(sumOf(1+40_000*uint64(round%2)), scratch.Host, uint64(round))
			if r.ok(c.Issue(barrier, 0, 0, blocking)); r.me == round%r.n {
				time.Sleep(time.Duration(244+round) * time.Millisecond)
			}
			r.ok(x.issue(c, blocking))
			x.check()
		}
	})
}

// Sends and receives take the chute or the sidecar at random, and the messages still keep their order.
func TestChutesAndTheSidecarKeepOneOrder(t *testing.T) {
	newSite(t, withShortcuts).runRanks(3, func(r *rank) {
		const longest = wire.ChuteBytes + 9
		messages := 3000
		if testing.Short() {
			messages = 500
		}
		v, own := r.hostScene("order", 0), rand.New(rand.NewPCG(seed(), uint64(r.me)))
		data := noise(1, longest+messages)
		lengthOf := func(i int) int {
			return []int{0, 8, 24, 25, 1000, 9000, 8, 8, collectives.EagerBytes, 100, longest}[i*i%23%11]
		}
		if r.me > 0 {
			out := v.parcel(data, len(data))
			var requests []*client.Request
			for i := range messages {
				send := out.to(0, i)
				if send.Addr, send.Count = send.Addr+uintptr(i), uint64(lengthOf(i)); own.IntN(20) == 0 {
					requests = append(requests, v.start(send))
				} else {
					r.ok(v.c.Pass(&send, nil))
				}
			}
			v.wait(requests...)
			return
		}
		in, next := v.room(longest), make([]int, r.n)
		for range 2 * messages {
			receive := in.from(anySource, anyTag)
			if source := 1 + own.IntN(2); next[source] < messages && own.IntN(2) == 0 {
				receive = in.from(source, pick(own, []int{anyTag, next[source]}))
			}
			var s client.Status
			switch own.IntN(20) {
			case 0:
				s = v.wait(v.start(receive))[0]
			case 1:
				v.look(collectives.Peeks, anySource, anyTag)
				fallthrough
			default:
				r.ok(v.c.Pass(&receive, &s))
			}
			require.Equal(r, received(s.Source, next[s.Source], lengthOf(next[s.Source])), s)
			r.same(data[s.Tag:][:s.Bytes], r.read(in.buffer, parcelGuard+int(s.Bytes))[parcelGuard:], s)
			next[s.Source]++
		}
	})
}

// There are more than the chute holds, and the sidecar takes some.
func TestSendsAtOnceKeepTheirOrder(t *testing.T) {
	newSite(t, withShortcuts).runRanks(2, func(r *rank) {
		const messages, longest = 5 * wire.ChuteLetters, 512
		v, data := r.hostScene("once", 0), noise(1, longest+messages)
		lengthOf := func(i int) int { return []int{8, 24, 25, longest}[i%4] }
		if r.me == 0 {
			in := v.room(longest)
			for i := range messages {
				var s client.Status
				if receive := in.from(1, anyTag); i%100 == 99 {
					s = v.wait(v.start(receive))[0]
				} else {
					r.ok(v.c.Pass(&receive, &s))
				}
				require.Equal(r, received(1, i, lengthOf(i)), s)
				r.same(data[i:][:s.Bytes], r.read(in.buffer, parcelGuard+int(s.Bytes))[parcelGuard:], s)
			}
			return
		}
		send, atOnce := v.parcel(data, longest).to(0, 0), 0
		for i := range messages {
			send.Count, send.Tag = uint64(lengthOf(i)), int32(i)
			shm.Put(send.Addr, data[i:][:send.Count])
			for _, wrong := range [][3]int32{{0, 0, 0}, {int32(collectives.Byte), 2, 0}, {int32(collectives.Byte), -1, 0}, {int32(collectives.Byte), 0, -1}} {
				require.False(r, v.c.SendAtOnce(send.Addr, send.Count, collectives.Datatype(wrong[0]), wrong[1], wrong[2]))
			}
			if v.c.SendAtOnce(send.Addr, send.Count, collectives.Byte, 0, send.Tag) {
				atOnce++
			} else {
				r.ok(v.c.Pass(&send, nil))
			}
		}
		require.Positive(r, atOnce)
	})
}

// The hole is in the middle, where only the copying finds it.
func TestBadMemoryAtTheDesksIsAnError(t *testing.T) {
	const length = 4 * wire.PadBytes
	for name, protection := range map[string]int{"input": unix.PROT_NONE, "output": unix.PROT_READ} {
		t.Run(name, func(t *testing.T) {
			newSite(t, withShortcuts).runRanks(2, func(r *rank) {
				b := r.alloc(scratch.Host, make([]byte, length))
				if r.me == 0 {
					_, _, errno := unix.Syscall(unix.SYS_MPROTECT, b.Addr+length/2, uintptr(os.Getpagesize()), uintptr(protection))
					require.Zero(r, errno)
				}
				want := []fault.Code{fault.Arg, fault.Aborted}[r.me]
				r.fails(r.join("collective").Issue(sumOf(length/4), b.Addr, b.Addr, blocking), want, "cannot be accessed")

				end := client.End{Verb: collectives.Receives, Peer: int32(1 - r.me), Addr: b.Addr, Count: length, Type: collectives.Byte.Type()}
				if (name == "input") == (r.me == 0) {
					end.Verb = collectives.Sends
				}
				r.fails(r.join("message").Pass(&end, nil), want, "cannot be accessed")
			})
		})
	}
}

// Rank 1 stops, or dies, at some point in a run of long operations.
func TestPeerStopsAtTheDesks(t *testing.T) {
	for name, signal := range map[string]syscall.Signal{"killed": syscall.SIGKILL, "frozen": syscall.SIGSTOP} {
		for _, what := range []string{"allreduce", "sendrecv"} {
			t.Run(name+"_"+what, func(t *testing.T) {
				newSite(t, withShortcuts).runRanks(2, func(r *rank) {
					v := r.hostScene("stopping", 2)
					in, out := v.room(twoPieces), v.letter(1, twoPieces)
					r.signal(fmt.Sprint("pid ", r.me, " ", os.Getpid()))
					if r.meet("ready"); r.me == 1 {
						time.AfterFunc(100*time.Millisecond, func() {
							fmt.Print(lastWords)
							_ = syscall.Kill(os.Getpid(), signal)
						})
					} else {
						defer r.killPeer(1)
					}
					var err error
					for err == nil && what == "allreduce" {
						err = v.c.Issue(sumOf(twoPieces/4), out.addr(), in.addr(), blocking)
					}
					for err == nil {
						err = v.finish(out.to(v.peer, 0), in.from(v.peer, 0))
					}
					r.fails(err, map[string]fault.Code{"killed": fault.PeerLost, "frozen": fault.Timeout}[name], "rank 1")
				})
			})
		}
	}
}

// killPeer ends a rank that has signalled its pid, if it is stopped.
func (r *rank) killPeer(peer int) {
	entries, err := os.ReadDir(r.site.dir)
	r.ok(err)
	for _, entry := range entries {
		text, found := strings.CutPrefix(entry.Name(), fmt.Sprint("event pid ", peer, " "))
		if pid, _ := strconv.Atoi(text); found && state(pid) == "T" {
			r.ok(syscall.Kill(pid, syscall.SIGKILL))
		}
	}
}

func TestWarmCallsAllocateNothing(t *testing.T) {
	if raceEnabled {
		t.Skip("under the race detector a sync.Pool drops things on purpose")
	}
	needGPU(t)
	newSite(t, withShortcuts).runRanks(1, func(r *rank) {
		v := r.hostScene("warm", 0)
		s, note := r.stream(scratch.CUDAStream), v.room(100)
		send, receive := note.to(0, 0), note.from(0, 0)
		small, large, host := r.prepare(sumOf(100), scratch.Device, 1), r.prepare(sumOf(100_000), scratch.Device, 1), r.prepare(sumOf(100), scratch.Host, 1)
		longHost := r.prepare(sumOf(100_000), scratch.Host, 1)
		var group client.Group
		for name, call := range map[string]func() error{
			"group": func() error {
				for _, x := range []*exchange{small, large} {
					w, err := v.c.Collective(x.call, collectives.Arguments{Addrs: [2]uintptr{x.send.Addr, x.recv.Addr}}, s)
					if err != nil || group.Add(w) != nil {
						return assert.AnError
					}
				}
				return group.End()
			},
			"small": func() error { return small.issue(v.c, s) }, "large": func() error { return large.issue(v.c, s) },
			"host": func() error { return host.issue(v.c, blocking) }, "long host": func() error { return longHost.issue(v.c, blocking) },
			"message": func() (err error) {
				if err = v.c.Pass(&send, nil); err == nil {
					err = v.c.Pass(&receive, nil)
				}
				return err
			},
		} {
			const calls = 100
			release := r.hold(s)
			for range calls + 2 {
				r.ok(call())
			}
			release()
			r.ok(r.synchronize(s))
			var err error
			require.Zero(r, testing.AllocsPerRun(calls, func() { err = call() }), name)
			r.ok(err)
			r.ok(r.synchronize(s))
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

// Five ranks share one core. Spinning for a time slice at each call would outlast the tests' patience.
func TestCrowdedRanksGoOnAndThenSleep(t *testing.T) {
	newSite(t, withShortcuts).runRanks(5, func(r *rank) {
		var allowed, one unix.CPUSet
		r.ok(unix.SchedGetaffinity(0, &allowed))
		for cpu := 0; one.Count() == 0; cpu++ {
			if allowed.IsSet(cpu) {
				one.Set(cpu)
			}
		}
		threads, err := os.ReadDir("/proc/self/task")
		r.ok(err)
		for _, thread := range threads {
			id, _ := strconv.Atoi(thread.Name())
			_ = unix.SchedSetaffinity(id, &one)
		}
		c, x := r.join("crowded"), r.prepare(sumOf(10), scratch.Host, 1)
		for range 5000 {
			r.ok(x.issue(c, blocking))
		}
		x.check()

		// Rank 0 is idle, and the others wait for it. A tick is a hundredth of a second.
		const idle, ticksInOnePercent = 4 * time.Second, 4
		sidecar := r.site.sidecarPID()
		own, its := cpuTicks(r.T, os.Getpid()), cpuTicks(r.T, sidecar)
		if r.me == 0 {
			time.Sleep(idle)
		}
		r.ok(x.issue(c, blocking))
		require.LessOrEqual(r, cpuTicks(r.T, os.Getpid())-own, ticksInOnePercent)
		require.LessOrEqual(r, cpuTicks(r.T, sidecar)-its, ticksInOnePercent)
	})
}

func TestLargestCommunicatorsWithAndWithoutDesks(t *testing.T) {
	newSite(t, withShortcuts).runRanks(1, func(r *rank) {
		for _, n := range []int{wire.MostDesks, 256} {
			v := r.hostScene(fmt.Sprint("many", n), 0)
			endpoints := v.derived(func(d client.Deliver) (*client.Work, error) { return v.c.CreateEndpoints(int32(n), d) })
			inThreads(n, func(i int) {
				x := r.prepareAs(i, n, collectives.Call{Kind: collectives.Alltoall, Type: collectives.Int32, Count: 3}, scratch.Host, 1)
				r.ok(x.issue(endpoints[i], blocking))
				x.check()
				in := v.room(30)
				v.in(endpoints[i]).call(v.letter(i, 30).to((i+1)%n, 0), in.from(anySource, 0))
				in.holds(noise((i+n-1)%n, 30))
				r.ok(endpoints[i].Free())
			})
		}
	})
}
