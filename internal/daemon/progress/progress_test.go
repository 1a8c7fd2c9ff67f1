package progress_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/daemon/progress"
	"github.com/commsvc/commsvc/internal/daemon/session"
	"github.com/commsvc/commsvc/internal/layout"
	"github.com/commsvc/commsvc/tests/fakeranks"
)

var (
	sum, message, isDone, settle = fakeranks.Sum, fakeranks.Message, fakeranks.IsDone, fakeranks.Settle
)

const sends, receives = collectives.Sends, collectives.Receives

func newPair(t testing.TB) (n *fakeranks.Node, a, b *fakeranks.Rank) {
	n = fakeranks.NewNode(t, 2, nil)
	n.Ranks[0].Memory[0], n.Ranks[1].Memory[0] = 3, 4
	return n, n.Ranks[0], n.Ranks[1]
}

func TestCollectiveRunsOnceEveryStreamIsReady(t *testing.T) {
	n, a, b := newPair(t)
	first, second := a.Call(sum(1)), b.Post(sum(1))
	settle(n)
	require.False(t, isDone(first))
	require.EqualValues(t, 3, a.Memory[0])
	second.Ready.Store(layout.All)
	settle(n)
	assert.True(t, isDone(first) && isDone(second))
	assert.Equal(t, []byte{7, 7}, []byte{a.Memory[0], b.Memory[0]})
}

func TestRecordingIsPolledOnlyIfAGPUMayStartIt(t *testing.T) {
	n, a, _ := newPair(t)
	a.Record(sum(1))
	settle(n)
	assert.False(t, n.Polls())
	a.Mailbox.GPUStarts.Store(true)
	assert.True(t, n.Polls())
}

func TestMessagesWhoseSlotsFormALoopAreRefused(t *testing.T) {
	for pairing, reason := range []string{"slot 0 is not free", "its slots form a loop"} {
		n, a, _ := newPair(t)
		d := message(sends, 1, 1)
		if d.Next, d.Pairing = 1, uint32(pairing); pairing == 0 {
			a.Post(d)
		} else {
			a.Record(d)
		}
		settle(n)
		assert.Contains(t, a.Failure(), reason)
	}
}

// isAdmitted reports whether the sidecar has matched the run of a recorded receive in a rank's first slots, and forgets that it has.
func isAdmitted(r *fakeranks.Rank, slot uint32) bool {
	partner := &r.Mailbox.Slot(slot).Partner
	defer partner.Clear()
	_, _, matched := partner.Get()
	return matched
}

func recordMessage(from, to *fakeranks.Rank, pairing uint32) (startSend, startReceive func() *layout.Slot) {
	send, receive := message(sends, 1, 1), message(receives, 0, 1)
	send.Pairing, receive.Pairing = pairing, pairing
	return from.Record(send), to.Record(receive)
}

func TestEnqueuedRunsAreAdmittedOneAtATime(t *testing.T) {
	n, a, b := newPair(t)
	send, receive := recordMessage(a, b, 1)
	settle(n)
	for _, r := range n.Ranks {
		r.Mailbox.Slot(0).Enqueued.Store(2)
		r.Mailbox.Doorbell(0).Store(1)
	}
	for run := range byte(2) {
		settle(n)
		require.True(t, isAdmitted(b, 0))
		require.EqualValues(t, run, b.Mailbox.Slot(0).Runs.Load(), "no run goes ahead of its stream")
		a.Memory[0] = 10 + run
		first, second := send(), receive()
		settle(n)
		require.True(t, isDone(first) && isDone(second))
		require.Equal(t, 10+run, b.Memory[0])
	}
	assert.False(t, isAdmitted(b, 0))
	assert.Zero(t, b.Mailbox.Slot(0).Enqueued.Load())
}

func TestReplayAdmitsTheNextRecordingOfItsGraphUnlessThatHasRun(t *testing.T) {
	n, a, b := newPair(t)
	send, receive := recordMessage(a, b, 1)
	laterSend, laterReceive := recordMessage(a, b, 2)
	a.Mailbox.Slot(1).Follows.Store(1)
	b.Mailbox.Slot(1).Follows.Store(1)
	settle(n)
	run := func(starts ...func() *layout.Slot) {
		slots := []*layout.Slot{starts[0](), starts[1]()}
		settle(n)
		require.True(t, isDone(slots[0]) && isDone(slots[1]))
	}
	run(send, receive)
	require.True(t, isAdmitted(b, 1))
	run(laterSend, laterReceive)
	require.False(t, isAdmitted(b, 1))

	// On another branch of the graph, it can be the first to run. The next replay may never come.
	run(laterSend, laterReceive)
	require.True(t, isAdmitted(b, 1))
	run(send, receive)
	assert.False(t, isAdmitted(b, 1))
	b.Mailbox.Posted.Push(layout.Drop | 1)
	settle(n)
	assert.True(t, b.Mailbox.Slot(1).Dropped.Load())
}

func TestMismatchFailsEveryRankAndSetsNoDone(t *testing.T) {
	n, a, b := newPair(t)
	first, second := a.Call(sum(1)), b.Call(sum(2))
	settle(n)
	assert.Contains(t, a.Failure(), "in operation #1 the ranks disagree on the count")
	assert.Equal(t, a.Failure(), b.Failure())
	assert.False(t, isDone(first) || isDone(second))
}

// The owner cancels its slot after the sidecar has matched the operation, and before the sidecar claims it.
func TestCancelledSlotIsNeverTouched(t *testing.T) {
	n, a, b := newPair(t)
	first, second := a.Call(sum(1)), b.Post(sum(1))
	settle(n)
	require.True(t, second.State.CompareAndSwap(layout.Posted, layout.Cancelled))
	second.Ready.Store(layout.All)
	settle(n)
	assert.Equal(t, []byte{3, 4}, []byte{a.Memory[0], b.Memory[0]})
	assert.Equal(t, layout.Posted, first.State.Load(), "the other part has been given back")
}

func TestSlotIsNotClaimedWhileACopyThreadWorks(t *testing.T) {
	n, a, b := newPair(t)
	bounced := message(receives, 0, collectives.EagerBytes+1)
	bounced.Places[collectives.Recv] = layout.Place{Route: layout.Bounced}
	send, receive := a.Call(message(sends, 1, collectives.EagerBytes+1)), b.Call(bounced)
	settle(n)
	request := &b.Mailbox.CopyRequest
	require.EqualValues(t, 1, request.Asked.Load())
	require.EqualValues(t, collectives.EagerBytes+1, request.Copies[collectives.Recv].Piece.Bytes)
	require.Equal(t, layout.Posted, receive.State.Load())
	request.Served.Store(1)
	settle(n)
	assert.True(t, isDone(send) && isDone(receive))
}

// Rank 1's copy thread is at work on its receives, whose senders have finished. The all-reduce is in the queue behind those.
func TestWaitInTheQueueOfACopyThreadTimesOutOnlyIfThatStops(t *testing.T) {
	const receivesInQueue = 8
	n, a, b := newPair(t)
	bounced := layout.Place{Route: layout.Bounced}
	receive, allreduce := message(receives, 0, 1), sum(1)
	receive.Places[collectives.Recv], allreduce.Places = bounced, [2]layout.Place{bounced, bounced}
	for range receivesInQueue {
		a.Call(message(sends, 1, 1))
		b.Call(receive).ResetWait(true)
		settle(n)
	}
	a.Call(sum(1))
	b.Call(allreduce).ResetWait(true)
	settle(n)
	for request := &b.Mailbox.CopyRequest; request.Asked.Load() < receivesInQueue; n.Age(2 * time.Hour) {
		request.Served.Store(request.Asked.Load())
		settle(n)
		require.Empty(t, a.Failure())
	}
	for range 3 {
		n.Age(2 * time.Hour)
	}
	assert.Contains(t, a.Failure(), "allreduce #1 timed out after 1h0m0s: rank 1 did not copy its staged buffer")
}

func TestEagerSendOutlivesItsSender(t *testing.T) {
	n, a, b := newPair(t)
	send := a.Call(message(sends, 1, 1))
	settle(n)
	require.True(t, isDone(send))
	require.Positive(t, a.Session.EagerBytes())
	a.Memory[0] = 0
	n.Depart(progress.Departure{Member: a.Member, Request: 9})
	settle(n)
	require.EqualValues(t, 9, a.Replies()[0].GetId())

	receive := b.Call(message(receives, collectives.AnySource, 8))
	settle(n)
	assert.True(t, isDone(receive))
	assert.EqualValues(t, 3, b.Memory[0])
	assert.EqualValues(t, 1, receive.Outcome.Found.Bytes)
	assert.Zero(t, a.Session.EagerBytes())
}

// postBacklog makes more calls than one poll takes in.
func postBacklog(t *testing.T, r *fakeranks.Rank, d layout.Description) (slots []*layout.Slot) {
	require.NoError(t, r.Mailbox.GrowSlots(true))
	for range 500 {
		slots = append(slots, r.Call(d))
	}
	return slots
}

func TestFirstOperationsFinishBeforeABacklogIsTakenIn(t *testing.T) {
	n, a, b := newPair(t)
	slots := postBacklog(t, a, sum(1))
	postBacklog(t, b, sum(1))
	n.Step()
	require.True(t, isDone(slots[0]))
	require.False(t, isDone(slots[len(slots)-1]))
	settle(n)
	assert.True(t, isDone(slots[len(slots)-1]))
}

func TestLastSendOfABacklogIsNotMissed(t *testing.T) {
	for _, verb := range []collectives.Verb{collectives.Peeks, receives} {
		n, a, b := newPair(t)
		postBacklog(t, a, message(sends, 1, 1))
		last, wanted := message(sends, 1, 2), message(verb, 0, 0)
		last.Message.Tag, wanted.Message.Tag = 1, 1
		if a.Call(last); verb == receives {
			wanted.Message.Bytes = 2
			for index := range uint32(501) {
				a.Mailbox.Slot(index).Description.Places[collectives.Send] = layout.Place{Route: layout.Staged}
			}
			n.Depart(progress.Departure{Member: a.Member})
		}
		slot := b.Call(wanted)
		settle(n)
		require.Empty(t, b.Failure())
		assert.EqualValues(t, 2, slot.Outcome.Found.Bytes, verb)
	}
}

func TestPoolsOfAProcessShareALimit(t *testing.T) {
	n, a, b := newPair(t)
	a.Session.ChargeEager(0, session.MostEagerBytes-1) // as if by its other communicators
	first, second := a.Call(message(sends, 1, 8)), a.Call(message(sends, 1, 8))
	settle(n)
	require.True(t, isDone(first))
	require.False(t, isDone(second))
	require.True(t, n.Segment.Host.Ranks[0].PoolFull.Load())
	for range 2 {
		b.Call(message(receives, 0, 8))
		settle(n)
		require.True(t, isDone(second))
	}
	assert.False(t, n.Segment.Host.Ranks[0].PoolFull.Load())
	assert.EqualValues(t, session.MostEagerBytes-1, a.Session.EagerBytes())
}

// Sends whose receivers wait on another node are forced into a full pool, by any amount.
func TestRingIsDrainedIntoAFullPoolUnlessItsSenderIgnoresThat(t *testing.T) {
	n, a, b := newPair(t)
	n.Messages.Reserve(&progress.Message{From: a.Member, Sent: collectives.Message{Bytes: 3 * progress.PoolBytes}}, true)
	ring, sent := n.Segment.Host.Ring(0, 1), uint64(0)
	sendByRing := func(tag int32) {
		ring.Envelopes[sent%layout.RingEnvelopes].MessageHeader = layout.MessageHeader{Bytes: collectives.EagerBytes, Tag: tag, Type: collectives.Byte}
		ring.Stamp(sent, layout.Whole)
		n.Segment.Host.Ranks[1].Senders.Store(1)
		sent++
		settle(n)
	}
	first := b.Call(message(receives, 0, collectives.EagerBytes))
	sendByRing(0)
	require.Empty(t, b.Failure())
	require.True(t, isDone(first))

	b.Call(message(receives, 0, 1))
	for range progress.PoolBytes / collectives.EagerBytes {
		sendByRing(1)
	}
	assert.Contains(t, b.Failure(), "a small send is beyond its limits")
}

func TestOnlyAnUnmatchedReceiveIsCancelled(t *testing.T) {
	n, a, b := newPair(t)
	send := a.Post(message(sends, 1, 1))
	matched, unmatched := b.Call(message(receives, 0, 1)), b.Call(message(receives, 0, 1))
	settle(n)
	b.Mailbox.Posted.Push(layout.Cancel)
	b.Mailbox.Posted.Push(layout.Cancel | 1)
	settle(n)
	require.True(t, isDone(unmatched) && unmatched.Outcome.Cancelled)
	send.Ready.Store(layout.All)
	settle(n)
	assert.True(t, isDone(matched) && !matched.Outcome.Cancelled)
}

func TestTruncatedReceiveIsLeftToItsRank(t *testing.T) {
	n, a, b := newPair(t)
	a.Call(message(sends, 1, 2))
	receive := b.Call(message(receives, 0, 1))
	settle(n)
	assert.Equal(t, layout.Finished, receive.State.Load())
	assert.False(t, isDone(receive))
	assert.True(t, b.Replies()[0].GetTruncated())
}

func TestWaitForADepartedRankFailsAtOnce(t *testing.T) {
	n, a, b := newPair(t)
	a.Call(sum(1))
	n.Depart(progress.Departure{Member: b.Member})
	settle(n)
	assert.Equal(t, "rank 1 (pid 101) exited or freed the communicator without calling allreduce #1", a.Failure())
}

// The request is neither waited for nor cancelled, and its rank has exited.
func TestLeavingRankDoesNotStayForASendToADepartedRank(t *testing.T) {
	n, a, b := newPair(t)
	n.Depart(progress.Departure{Member: b.Member})
	settle(n)
	staged := message(sends, 1, 8)
	staged.Places[collectives.Send] = layout.Place{Route: layout.Staged}
	request := a.Call(staged)
	request.Awaited.Store(false)
	request.ResetWait(true)
	n.Age(time.Second)
	require.Empty(t, a.Failure())

	a.Mailbox.Exiting.Store(true)
	n.Depart(progress.Departure{Member: a.Member, Lost: true})
	n.Age(time.Second)
	assert.True(t, a.Member.Departed)
	assert.Contains(t, a.Failure(), "rank 1 (pid 101) exited or freed the communicator without matching rank 0's send #1")
}

func TestSlowWaitHasOneWarningAndThenTimesOut(t *testing.T) {
	n, a, _ := newPair(t)
	require.Nil(t, a.Member.Configure(int64(time.Hour), true, nil))
	a.Call(sum(1))
	for range 4 {
		n.Age(19 * time.Minute)
	}
	require.Len(t, a.Replies(), 1)
	assert.Contains(t, a.Replies()[0].GetWarning(), "allreduce #1 has waited 19m0s of 1h0m0s: rank 1 never called it")
	n.Age(19 * time.Minute)
	assert.Equal(t, "allreduce #1 timed out after 1h0m0s: rank 1 never called it", a.Failure())
}

func TestRequestIsTimedOnlyWhileSomethingWaits(t *testing.T) {
	n, a, _ := newPair(t)
	request := a.Call(message(receives, 1, 1))
	request.ResetWait(true)
	for range 3 {
		n.Age(2 * time.Hour)
	}
	request.CallersWait.Store(layout.FirstCallersWait)
	n.Age(2 * time.Hour)
	require.Empty(t, a.Failure())
	n.Age(2 * time.Hour)
	assert.Contains(t, a.Failure(), "rank 1 never called a send that fits")
}

func allreduce(n *fakeranks.Node) {
	for _, r := range n.Ranks {
		r.Call(sum(256))
	}
	n.Step()
}

func TestCollectiveAllocatesNothingForEachRank(t *testing.T) {
	n := fakeranks.NewNode(t, 16, nil)
	assert.LessOrEqual(t, testing.AllocsPerRun(50, func() { allreduce(n) }), 3.0)
	assert.False(t, n.Failed())
}

// The time includes that of writing the descriptions, but no cache miss between processes.
func BenchmarkOperations(b *testing.B) {
	ring := func(n *fakeranks.Node) {
		for rank, r := range n.Ranks {
			r.Call(message(receives, int32((rank+1)%len(n.Ranks)), 256))
			r.Call(message(sends, int32((rank+len(n.Ranks)-1)%len(n.Ranks)), 256))
		}
		n.Step()
	}
	for _, c := range []struct {
		name    string
		perRank int
		run     func(*fakeranks.Node)
	}{{"allreduce", 1, allreduce}, {"ring", 2, ring}} {
		for _, size := range []int{2, 8} {
			b.Run(fmt.Sprint(c.name, "/ranks=", size), func(b *testing.B) {
				n := fakeranks.NewNode(b, size, nil)
				for b.Loop() {
					c.run(n)
				}
				require.False(b, n.Failed())
				b.ReportMetric(float64(b.Elapsed().Nanoseconds())/float64(b.N*size*c.perRank), "ns/part")
			})
		}
	}
}
