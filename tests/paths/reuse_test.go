package paths

import (
	"fmt"
	"math/rand/v2"
	"os"
	"regexp"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/client"
	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/internal/observe"
	"github.com/commsvc/commsvc/internal/scratch"
	"github.com/commsvc/commsvc/tests/harness"
)

func dupOf(parent *harness.Case) *harness.Case {
	return parent.WithComm(parent.Derived(parent.Comm.Dup)[0])
}

func barrierOn(tc *harness.Case) error {
	return tc.Comm.Issue(harness.BarrierCall, 0, 0, harness.Blocking)
}

// redup uses a dup and frees it. It returns the next dup, and whether that has reused the first, which a slow rank can prevent.
func redup(parent *harness.Case, use func(*harness.Case)) (next *harness.Case, reused bool) {
	old := dupOf(parent)
	use(old)
	parent.OK(barrierOn(parent))
	parent.OK(old.Comm.Free())
	next = dupOf(parent)
	// The sidecar answers this after it has read all earlier requests.
	parent.OK(parent.Process.Trim())
	parent.OK(barrierOn(parent))
	return next, regexp.MustCompile("name=" + next.Comm.Name() + ` ranks=\d+ reuses=`).MatchString(parent.Sandbox.Log())
}

func reusedDup(parent *harness.Case, use func(*harness.Case)) (next *harness.Case) {
	harness.Eventually(parent.T, "a dup is reused", func() (reused bool) {
		if next, reused = redup(parent, use); !reused {
			parent.OK(next.Comm.Free())
		}
		return reused
	})
	return next
}

//suite:passes race
func TestReusedDupHasNothingOfTheFreedOne(t *testing.T) {
	harness.NewSandbox(t, harness.WithFastPaths).RunRanks(3, func(r *harness.Rank) {
		world, previous := r.HostCase("parent", 0), (r.Me+2)%3
		var before observe.Report
		tc := reusedDup(world, func(old *harness.Case) {
			r.OK(old.Comm.SetName("old"))
			old.Comm.SetOnFailure(client.Release)
			r.Allreduce(old.Comm, scratch.Host, harness.Blocking)
			old.Call(old.SendBuffer(1, 100).To(old.Peer, 1))
			old.Call(old.SendBuffer(2, 100).To(old.Peer, 2)) // never received
			old.Call(old.RecvBuffer(100).From(previous, 1))
			r.OK(barrierOn(old))
			before = r.Sandbox.Top()
		})
		require.Zero(r, tc.Comm.Stats())
		require.Equal(r, client.Hold, tc.Comm.OnFailure())
		var after observe.Report
		harness.Eventually(r.T, "earlier dups have left", func() bool {
			after = r.Sandbox.Top()
			return len(after.Communicators) == 2
		})
		old, shown := before.Communicators[len(before.Communicators)-1], after.Communicators[1]
		require.Equal(r, tc.Comm.Name(), shown.Name)
		require.Greater(r, shown.ID, old.ID)
		require.Less(r, shown.AgeSeconds, after.UptimeSeconds-before.UptimeSeconds)
		require.Empty(r, shown.Totals)
		require.Empty(r, shown.Ranks[r.Me].LastCalls)
		require.GreaterOrEqual(r, after.Totals.Sum().Operations, after.Communicators[0].Totals.Sum().Operations+old.Totals.Sum().Operations)
		r.Barrier("seen")

		// The host path, and then the sidecar.
		for seed, stream := range []scratch.Order{scratch.Blocking, scratch.HostStream} {
			on, got := tc.WithStream(r.NewStream(stream)), tc.RecvBuffer(100)
			on.Call(on.SendBuffer(10+seed, 100).To(tc.Peer, 3))
			r.OK(on.Finish(got.From(harness.AnySource, harness.AnyTag)))
			got.RequireData(harness.RandomBytes(10+seed, 100))
			r.Allreduce(tc.Comm, scratch.Host, on.Stream)
		}
		r.Barrier("used")
		r.Fails(r.Prepare(harness.SumOf(uint64(1+r.Me)), scratch.Host, 1).Finish(tc.Comm, harness.Blocking), fault.Mismatch, "#3", tc.Comm.Name())
	})
}

func TestSomeDupsAreNeverReused(t *testing.T) {
	harness.NewSandbox(t, harness.WithFastPaths).RunRanks(2, func(r *harness.Rank) {
		world := r.HostCase("parent", 0)
		for i, use := range []func(*harness.Case){
			func(old *harness.Case) { r.Allreduce(old.Comm, scratch.Host, r.NewStream(scratch.HostStream)) },
			func(old *harness.Case) { r.OK(r.Shrink(old.Comm, 0, 1).Free()) },
			func(old *harness.Case) { r.OK(old.Comm.SetTimeout(1000)) },
			func(old *harness.Case) {
				if r.Me == 1 {
					old.Comm.Abort()
				}
			},
		} {
			for range 5 {
				next, reused := redup(world, use)
				require.False(r, reused, i)
				r.OK(barrierOn(next))
			}
		}
	})
}

func TestAbortOfAFreedDupDoesNotReachTheNext(t *testing.T) {
	harness.NewSandbox(t, harness.WithFastPaths).RunRanks(2, func(r *harness.Rank) {
		world := r.HostCase("parent", 0)
		for range 20 {
			tc := dupOf(world)
			r.OK(barrierOn(tc))
			r.OK(barrierOn(world))
			r.OK(tc.Comm.Free())
			tc.Comm.Abort()
		}
	})
}

//suite:passes race
func TestRankThatHasFreedADupIsMissed(t *testing.T) {
	harness.NewSandbox(t, harness.WithFastPaths).RunRanks(2, func(r *harness.Rank) {
		world := r.HostCase("parent", 0)
		tc := reusedDup(world, func(*harness.Case) {})
		// Meanwhile rank 0 offers the dup for reuse.
		if r.Me == 1 {
			r.Fails(barrierOn(tc), fault.PeerLost, "rank 0", "freed the communicator without calling barrier #1")
		}
		r.OK(tc.Comm.Free())
		r.OK(barrierOn(dupOf(world)))
	})
}

func TestDeathFailsAReusedDupButNotAFreedOne(t *testing.T) {
	harness.NewSandbox(t, harness.WithFastPaths).RunRanks(2, func(r *harness.Rank) {
		world := r.HostCase("parent", 0)
		kept, freed := reusedDup(world, func(*harness.Case) {}), dupOf(world)
		if r.Barrier("made"); r.Me == 0 {
			freed.Call(freed.SendBuffer(1, 8).To(1, 0))
			r.OK(freed.Comm.Free())
			r.Die()
		}
		r.Fails(barrierOn(kept), fault.PeerLost, "was killed")
		freed.Call(freed.RecvBuffer(8).From(0, 0))
		r.Fails(barrierOn(freed), fault.PeerLost, "freed the communicator without calling")
	})
}

// The ranks go on reusing a dup without the sidecar, until they notice its death at whatever point they are.
func TestDupThatIsReusedAsTheSidecarDiesFails(t *testing.T) {
	for range 5 {
		t.Run("", func(t *testing.T) {
			harness.NewSandbox(t, harness.WithFastPaths).RunRanks(2, func(r *harness.Rank) {
				world, sidecar := r.HostCase("parent", 0), r.Sandbox.SidecarPID()
				last := reusedDup(world, func(*harness.Case) {}).Comm
				if r.Barrier("reused"); r.Me == 0 {
					time.AfterFunc(5*time.Millisecond, func() { _ = syscall.Kill(sidecar, syscall.SIGKILL) })
				}
				for deadline := time.Now().Add(time.Minute); time.Now().Before(deadline); {
					next := last
					w, err := world.Comm.Dup(func(made []*client.Comm) { next = made[0] })
					if err == nil {
						err = w.Run()
					}
					if err != nil {
						r.Fails(err, fault.Sidecar)
						break
					}
					_, last = last.Free(), next
				}
				harness.Eventually(r.T, "the last dup has failed", func() bool { return last.Err() != nil })
				r.Fails(last.Err(), fault.Sidecar)
				r.Barrier("failed")
				r.Allreduce(r.Join("again"), scratch.Host, harness.Blocking)
			})
		})
	}
}

func TestFreedDupsLeaveWithTheirParent(t *testing.T) {
	harness.NewSandbox(t, harness.WithFastPaths).RunRanks(1, func(r *harness.Rank) {
		world := r.HostCase("parent", 0)
		child := dupOf(world)
		grandchild, orphan := dupOf(child), dupOf(child)
		for _, tc := range []*harness.Case{dupOf(world), world, grandchild, child, orphan} {
			r.OK(tc.Comm.Free())
		}
		maps, err := os.ReadFile("/proc/self/maps")
		r.OK(err)
		require.NotRegexp(r, "commsvc-(communicator|mailbox)", string(maps))
	})
}

// The ranks free in different orders, and pause for about as long as a freed dup is kept.
//
//suite:passes race
func TestRanksAgreeOnWhichDupIsReused(t *testing.T) {
	harness.NewSandbox(t, harness.WithFastPaths).RunRanks(3, func(r *harness.Rank) {
		world := r.HostCase("parent", 0)
		shared, own := rand.New(rand.NewPCG(1, 0)), rand.New(rand.NewPCG(2, uint64(r.Me)))
		pause := func() {
			if own.IntN(40) == 0 {
				time.Sleep(time.Duration(8000+own.IntN(4000)) * time.Microsecond)
			}
		}
		sent, got := world.RecvBuffer(8), world.RecvBuffer(8)
		for round := range 500 {
			var dups []*harness.Case
			for i := range 1 + shared.IntN(3) {
				pause()
				tc, data := dupOf(world), fmt.Appendf(nil, "%6d %d", round, i)
				if dups = append(dups, tc); shared.IntN(10) == 0 {
					// The other ranks may still be in their dup.
					if r.Me == round%r.N {
						tc.Comm.Abort()
					}
					r.Fails(barrierOn(tc), fault.Aborted)
					continue
				}
				r.OK(sent.Allocation.Write(harness.GuardBytes, data))
				tc.Call(sent.To(tc.Peer, 0))
				tc.Call(harness.EmptyMessage(collectives.Sends, tc.Peer)) // never received
				tc.Call(got.From(harness.AnySource, harness.AnyTag))
				got.RequireData(data)
				r.OK(barrierOn(tc))
			}
			harness.Pick(own, []*rand.Rand{own, rand.New(rand.NewPCG(3, 0))}).Shuffle(len(dups), func(i, j int) { dups[i], dups[j] = dups[j], dups[i] })
			for _, tc := range dups {
				pause()
				r.OK(tc.Comm.Free())
			}
		}
		harness.Eventually(r.T, "every dup has left", func() bool { return r.Sandbox.Status().GetCommunicators() == 1 })
		r.Barrier("counted")
	})
}
