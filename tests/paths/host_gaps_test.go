package paths

import (
	"fmt"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/client"
	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/internal/observe"
	"github.com/commsvc/commsvc/internal/scratch"
	"github.com/commsvc/commsvc/shm"
	"github.com/commsvc/commsvc/tests/harness"
)

// runsAt is an element of a datatype: runs of one length at these offsets, within an extent.
type runsAt struct {
	offsets     []int
	run, extent int
}

var (
	noGaps    = runsAt{[]int{0}, 1, 1}
	column    = runsAt{[]int{0}, 4, 9}
	irregular = runsAt{[]int{9, 0, 3}, 2, 13}
	elements  = []runsAt{noGaps, column, irregular, {[]int{0}, 2, 3}, {[]int{0}, 8, 16}, {[]int{0, 20}, 16, 50}, {[]int{1, 8, 15}, 5, 31}}
)

// spread returns what a buffer of such elements holds, once it has been given a packed form.
func (e runsAt) spread(packed []byte, count int) []byte {
	image := harness.Unwritten(count * e.extent)
	for i, b := range packed {
		run := i / e.run
		image[run/len(e.offsets)*e.extent+e.offsets[run%len(e.offsets)]+i%e.run] = b
	}
	return image
}

func (e runsAt) bytes() int { return len(e.offsets) * e.run }

// over turns an end of bytes into one of so many elements.
func (e runsAt) over(tc *harness.Case, end client.End, count int) client.End {
	runs, err := end.Type.Indexed(len(e.offsets), func(i int) (uint64, int64) { return uint64(e.run), int64(e.offsets[i]) }, 1)
	tc.OK(err)
	end.Type, err = runs.Resized(0, uint64(e.extent))
	tc.OK(err)
	end.Count = uint64(count)
	return end
}

// gappedExchange has a message for the peer, and room for the peer's with an element to spare.
type gappedExchange struct {
	send, receive client.End
	// check also makes the receive's buffer unwritten again.
	check func()
}

func newGappedExchange(tc *harness.Case, from, to runsAt, length int) gappedExchange {
	sent := max(length/from.bytes(), 1)
	length = sent * from.bytes()
	room := length/to.bytes() + 2
	out := tc.NewBuffer(from.spread(harness.RandomBytes(tc.Me, length), sent), sent*from.extent)
	in, want := tc.RecvBuffer(room*to.extent), to.spread(harness.RandomBytes(tc.Peer, length), room)
	return gappedExchange{from.over(tc, out.To(tc.Peer, 0), sent), to.over(tc, in.From(tc.Peer, 0), room), func() {
		in.RequireData(want)
		shm.Put(in.Addr(), harness.Unwritten(len(want)))
	}}
}

// The lengths take the envelope, one stretch of the ring, several, and the pipeline. A rank that a busy machine holds up hands
// its requests over, so only most messages need take the host path.
//
//suite:passes race
func TestMessagesWithGapsTakeTheHostPath(t *testing.T) {
	harness.NewSandbox(t, harness.WithFastPaths).RunRanks(2, func(r *harness.Rank) {
		tc, messages := r.HostCase("gaps", 0), 0
		for i, from := range elements {
			for _, to := range []runsAt{noGaps, elements[(i+1)%len(elements)], from} {
				for _, length := range []int{20, 1000, 30_000, 300_000} {
					x := newGappedExchange(tc, from, to, length)
					tc.Wait(tc.Start(x.receive), tc.Start(x.send))
					x.check()
					for _, end := range [][]client.End{{x.send, x.receive}, {x.receive, x.send}}[r.Me] {
						tc.Call(end)
					}
					x.check()
					messages += 4
				}
			}
		}
		r.Barrier("counted")
		require.Greater(r, r.Sandbox.Top().Totals[observe.HostShortcut].Operations, uint64(messages))
	})
}

//suite:passes race two-nodes
func TestMessagesWithGapsMoveBetweenThePaths(t *testing.T) {
	harness.NewSandbox(t, harness.WithFastPaths).RunRanks(2, func(r *harness.Rank) {
		tc := r.HostCase("gaps", 0)
		onStream := tc.WithStream(r.NewStream(scratch.HostStream))
		for _, e := range []runsAt{column, irregular} {
			for _, length := range []int{1000, 300_000} {
				// A stream's wait hands over rank 0's requests, which nothing has matched yet.
				x, handedOver := newGappedExchange(tc, e, e, length), fmt.Sprint("handed over ", e, length)
				if r.Me == 0 {
					r.OK(onStream.WaitOnStream(tc.Start(x.receive), tc.Start(x.send)))
					r.Barrier(handedOver)
					r.OK(r.Synchronize(onStream.Stream))
				} else {
					r.Barrier(handedOver)
					tc.Call(x.send, x.receive)
				}
				x.check()

				var group client.Group
				r.OK(group.Add(tc.Work(x.send, x.receive)))
				persistent, err := group.Record()
				r.OK(err)
				for run := range 5 {
					r.OK(persistent.Start(harness.Blocking))
					waiter := map[bool]*harness.Case{false: tc, true: onStream}[run == 3 && r.Me == 0].Stream
					r.OK(persistent.Wait(waiter))
					r.OK(r.Synchronize(waiter))
					x.check()
				}
				_, err = persistent.Free()
				r.OK(err)
			}
		}
	})
}

// Each rank has another layout. The longest output does not fit a dense copy, so that call goes to the sidecar.
//
//suite:passes race
func TestCollectivesWithGapsTakeTheHostPath(t *testing.T) {
	const ranks, rounds = 3, 10
	harness.NewSandbox(t, harness.WithFastPaths).RunRanks(ranks, func(r *harness.Rank) {
		tc, e := r.HostCase("gaps", 0), []runsAt{noGaps, column, irregular}[r.Me]
		for _, length := range append(slices.Repeat([]int{12, 120_000}, rounds), 1_440_000) {
			count := length / e.bytes()
			var all []byte
			for rank := range ranks {
				all = append(all, harness.RandomBytes(rank, length)...)
			}
			in, out := tc.NewBuffer(e.spread(all[r.Me*length:][:length], count), count*e.extent), tc.RecvBuffer(ranks*count*e.extent)
			arguments := collectives.Arguments{Addrs: [2]uintptr{in.Addr(), out.Addr()}, Type: e.over(tc, in.To(0, 0), count).Type}
			w, err := tc.Comm.Collective(collectives.Call{Kind: collectives.Allgather, Count: uint64(count)}, arguments, harness.Blocking)
			r.OK(err)
			r.OK(w.Run())
			out.RequireData(e.spread(all, ranks*count))
		}
		r.Barrier("counted")
		require.Greater(r, r.Sandbox.Top().Totals[observe.HostShortcut].Operations, uint64(ranks*rounds))
	})
}

func TestTruncatedMessageWithGapsFillsOnlyItsElements(t *testing.T) {
	harness.NewSandbox(t, harness.WithFastPaths).RunRanks(1, func(r *harness.Rank) {
		tc := r.HostCase("truncated", 0)
		for _, count := range []int{2, collectives.EagerBytes} {
			in, length := tc.RecvBuffer(count*column.extent), count*column.bytes()
			send := tc.Start(tc.SendBuffer(1, length+5).To(0, 0))
			r.Fails(tc.Finish(column.over(tc, in.From(0, 0), count)), fault.Truncate)
			tc.Wait(send)
			in.RequireData(column.spread(harness.RandomBytes(1, length), count))
		}
	})
}
