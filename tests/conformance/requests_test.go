package conformance

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/client"
	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/tests/harness"
)

//suite:passes race two-nodes
func TestRequests(t *testing.T) {
	harness.RunCases(t, harness.AllPaths, 2, progressNeedsNoCall, cancelledCallsLeaveNoTrace, cancelRacesWithTheMatch, waitanyTakesWhatHasFinished,
		truncationGoesToTheWaiter, freeCompletesRequests)
}

// No call before it has loaded the device path's kernel, and a load would block until the held stream goes on.
func TestFirstCallsComeWhileAStreamIsHeld(t *testing.T) {
	harness.RunCases(t, harness.QueuedPaths, 2, cancelBeforeTheStreamGetsThere)
}

//suite:passes warm
func TestRequestsOnStreams(t *testing.T) {
	harness.RunCases(t, harness.QueuedPaths, 2, requestWaitsForItsStreamButDoesNotHoldIt, anotherStreamWaits, cancelBeforeTheStreamGetsThere,
		cancelBetweenTheMatchAndTheTransfer)
}

// Rank 1's plain calls finish while rank 0 makes none.
func progressNeedsNoCall(tc *harness.Case) {
	out, in, sum := tc.SendBuffer(tc.Me, harness.TwoPieces), tc.RecvBuffer(harness.TwoPieces), tc.Prepare(harness.SumOf(50_000), tc.Memory, 1)
	if tc.Me == 0 {
		requests := []*client.Request{tc.Start(out.To(1, 0)), tc.Detach(tc.WorkOf(sum)), tc.Start(in.From(1, 0))}
		tc.Await("finished")
		require.Equal(tc, []client.Status{client.EmptyStatus(), client.EmptyStatus(), harness.Received(1, 0, harness.TwoPieces)}, tc.Wait(requests...))
	} else {
		tc.Call(out.SyncTo(0, 0))
		tc.Call(in.From(0, 0))
		tc.OK(sum.Finish(tc.Comm, tc.Stream))
		tc.Signal("finished")
	}
	in.RequireData(harness.RandomBytes(tc.Peer, harness.TwoPieces))
	sum.Check()
}

func cancelledCallsLeaveNoTrace(tc *harness.Case) {
	unsent, out, unused, in := tc.SendBuffer(1, harness.NotEager), tc.SendBuffer(2, 100), tc.RecvBuffer(harness.NotEager), tc.RecvBuffer(harness.NotEager)
	requests := []*client.Request{tc.Start(unsent.To(tc.Peer, 1)), tc.Start(out.SyncTo(tc.Peer, 1)), tc.Start(unused.From(tc.Peer, 2))}
	for _, request := range requests {
		tc.OK(request.Cancel())
		tc.OK(request.Cancel())
	}
	for _, status := range tc.Wait(requests...) {
		require.Equal(tc, client.Status{Source: harness.AnySource, Tag: harness.AnyTag, Cancelled: true}, status)
	}
	tc.Barrier("cancelled")
	tc.OK(tc.Finish(out.To(tc.Peer, 2), in.From(tc.Peer, harness.AnyTag)))
	in.RequireData(harness.RandomBytes(2, 100))
	unused.RequireData(nil)
}

// Whether the cancel or the match wins, the message arrives exactly once.
func cancelRacesWithTheMatch(tc *harness.Case) {
	for round := range 10 {
		length := []int{100, harness.NotEager}[round%2]
		out, in := tc.SendBuffer(round, length), tc.RecvBuffer(length)
		end := []client.End{out.To(1, 0), in.From(0, 0)}[tc.Me]
		tc.OK(tc.Comm.Issue(harness.BarrierCall, 0, 0, tc.Stream))
		request := tc.Start(end)
		tc.OK(request.Cancel())
		if tc.Wait(request)[0].Cancelled {
			in.RequireData(nil)
			tc.OK(tc.Finish(end))
		}
		if tc.Me == 1 {
			in.RequireData(harness.RandomBytes(round, length))
		}
	}
	tc.Barrier("done")
	require.False(tc, tc.Probe(collectives.Peeks, harness.AnySource, harness.AnyTag).Found())
}

func waitanyTakesWhatHasFinished(tc *harness.Case) {
	order, ack := []int{2, 0, 3, 1}, tc.RecvBuffer(0)
	if tc.Me == 1 {
		for _, i := range order {
			tc.OK(tc.Finish(tc.SendBuffer(i, 10+i).To(0, i)))
			tc.OK(tc.Finish(ack.From(0, 0)))
		}
		return
	}
	outputs := []harness.Buffer{tc.RecvBuffer(20), tc.RecvBuffer(20), tc.RecvBuffer(20), tc.RecvBuffer(20)}
	var requests []*client.Request
	for i, in := range outputs {
		requests = append(requests, tc.Start(in.From(1, i)))
	}
	for _, want := range order {
		index, status, err := tc.Process.WaitAny(requests)
		tc.OK(err)
		require.Equal(tc, want, index)
		require.Equal(tc, harness.Received(1, want, 10+want), status)
		outputs[want].RequireData(harness.RandomBytes(want, 10+want))
		requests[want] = nil
		tc.Call(ack.To(1, 0))
	}
}

func truncationGoesToTheWaiter(tc *harness.Case) {
	out, cut, whole := tc.SendBuffer(1, 100), tc.RecvBuffer(40), tc.RecvBuffer(100)
	for range 4 {
		tc.Call(out.To(tc.Peer, 0))
	}
	statuses, err := tc.Complete(tc.Start(cut.From(tc.Peer, 0)), tc.Start(whole.From(tc.Peer, 0)))
	tc.Fails(err, fault.Truncate)
	tc.Fails(statuses[0].Err, fault.Truncate)
	require.EqualValues(tc, 40, statuses[0].Count)
	require.Equal(tc, harness.Received(tc.Peer, 0, 100), statuses[1])
	tc.OK(tc.Comm.Synchronize())

	// A stream's wait gets it, whether or not the receive has finished by then.
	for _, finished := range []bool{false, true} {
		request, waiter := tc.Start(cut.From(tc.Peer, 0)), tc.WithStream(tc.SecondStream)
		if finished {
			tc.OK(tc.Comm.Synchronize())
		}
		tc.Fails(waiter.Settle(waiter.WaitOnStream(request)), fault.Truncate)
		tc.OK(tc.Synchronize(tc.Stream))
		tc.OK(tc.Comm.Err())
	}
	cut.RequireData(harness.RandomBytes(1, 40))
	whole.RequireData(harness.RandomBytes(1, 100))
}

func freeCompletesRequests(tc *harness.Case) {
	out, in := tc.SendBuffer(tc.Me, harness.NotEager), tc.RecvBuffer(harness.NotEager)
	request := tc.Start(out.To(tc.Peer, 0), in.From(tc.Peer, 0))
	tc.Free()
	done, status, err := tc.Process.Test(request)
	tc.OK(err)
	require.True(tc, done)
	require.Equal(tc, harness.Received(tc.Peer, 0, harness.NotEager), status)
	in.RequireData(harness.RandomBytes(tc.Peer, harness.NotEager))
}

func requestWaitsForItsStreamButDoesNotHoldIt(tc *harness.Case) {
	out, in := tc.SendBuffer(tc.Me, harness.NotEager), tc.RecvBuffer(harness.NotEager)
	release := tc.Hold(tc.Stream)
	send := tc.Start(out.To(tc.Peer, 0))
	tc.Barrier("called")
	require.False(tc, tc.Probe(collectives.Peeks, harness.AnySource, harness.AnyTag).Found())
	tc.Barrier("looked")
	release()
	tc.OK(tc.Synchronize(tc.Stream))
	tc.RequirePending(send)
	tc.Barrier("passed")
	tc.Wait(send, tc.Start(in.From(tc.Peer, 0)))
	in.RequireData(harness.RandomBytes(tc.Peer, harness.NotEager))
}

// Rank 0's second stream sends back what the first receives.
func anotherStreamWaits(tc *harness.Case) {
	out, in := tc.SendBuffer(1, harness.NotEager), tc.RecvBuffer(harness.NotEager)
	if tc.Me == 1 {
		tc.Await("called")
		require.False(tc, tc.Probe(collectives.Peeks, harness.AnySource, harness.AnyTag).Found())
		tc.Call(out.To(0, 0))
		tc.OK(tc.Finish(in.From(0, 0)))
	} else {
		waiter := tc.WithStream(tc.SecondStream)
		tc.OK(waiter.WaitOnStream(tc.Start(in.From(1, 0))))
		waiter.Call(in.To(1, 0))
		tc.OK(tc.Synchronize(tc.Stream))
		tc.Signal("called")
		tc.OK(tc.Synchronize(tc.SecondStream))
	}
	in.RequireData(harness.RandomBytes(1, harness.NotEager))
}

// The send that was called next no longer waits its turn.
func cancelBeforeTheStreamGetsThere(tc *harness.Case) {
	unsent, out, in := tc.SendBuffer(1, 100), tc.SendBuffer(2, 100), tc.RecvBuffer(100)
	release := tc.Hold(tc.Stream)
	request := tc.Start(unsent.To(tc.Me, 0))
	other := tc.WithStream(tc.SecondStream)
	other.Call(out.To(tc.Me, 0))
	other.Call(in.From(harness.AnySource, 0))
	tc.OK(request.Cancel())
	tc.OK(tc.Synchronize(tc.SecondStream))
	release()
	require.True(tc, tc.Wait(request)[0].Cancelled)
	in.RequireData(harness.RandomBytes(2, 100))
}

// The receiver's held stream keeps the matched message from moving, while both ranks try to cancel it.
func cancelBetweenTheMatchAndTheTransfer(tc *harness.Case) {
	out, in := tc.SendBuffer(1, harness.NotEager), tc.RecvBuffer(harness.NotEager)
	// The answer to a peek shows that the sidecar has seen this rank's earlier calls.
	seenByTheSidecar := func(step string) {
		tc.OK(tc.Probe(collectives.Peeks, harness.AnySource, harness.AnyTag).Err)
		tc.Barrier(step)
	}
	release := func() {}
	if tc.Me == 1 {
		release = tc.Hold(tc.Stream)
	}
	request := tc.Start([]client.End{out.To(1, 0), in.From(0, 0)}[tc.Me])
	seenByTheSidecar("matched")
	tc.OK(request.Cancel())
	seenByTheSidecar("cancelled")
	release()
	require.False(tc, tc.Wait(request)[0].Cancelled)
	if tc.Me == 1 {
		in.RequireData(harness.RandomBytes(1, harness.NotEager))
	}
}
