package tests

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/client"
	"github.com/commsvc/commsvc/internal/fault"
)

func TestRequests(t *testing.T) {
	play(t, allPaths, 2, progressNeedsNoCall, cancelledCallsLeaveNoTrace, cancelRacesWithTheMatch, waitanyTakesWhatHasFinished,
		truncationGoesToTheWaiter, freeCompletesRequests)
}

func TestRequestsOnStreams(t *testing.T) {
	play(t, queuedPaths, 2, requestWaitsForItsStreamButDoesNotHoldIt, anotherStreamWaits, cancelBeforeTheStreamGetsThere)
}

func (v *scene) pending(request *client.Request) {
	v.Helper()
	done, _, err := v.process.Test(request)
	v.ok(err)
	require.False(v, done, "the request has finished")
}

func (v *scene) workOf(x *exchange) *client.Work {
	w, err := v.c.Collective(x.call, collectives.Arguments{Addrs: [2]uintptr{x.send.Addr, x.recv.Addr}}, v.s)
	v.ok(err)
	return w
}

// Rank 1's plain calls finish while rank 0 makes none.
func progressNeedsNoCall(v *scene) {
	out, in, sum := v.letter(v.me, twoPieces), v.room(twoPieces), v.prepare(sumOf(50_000), v.memory, 1)
	if v.me == 0 {
		requests := []*client.Request{v.start(out.to(1, 0)), v.detach(v.workOf(sum)), v.start(in.from(1, 0))}
		v.await("finished")
		require.Equal(v, []client.Status{client.EmptyStatus(), client.EmptyStatus(), received(1, 0, twoPieces)}, v.wait(requests...))
	} else {
		v.call(out.syncTo(0, 0))
		v.call(in.from(0, 0))
		v.ok(sum.finish(v.c, v.s))
		v.signal("finished")
	}
	in.holds(noise(v.peer, twoPieces))
	sum.check()
}

func cancelledCallsLeaveNoTrace(v *scene) {
	unsent, out, unused, in := v.letter(1, notEager), v.letter(2, 100), v.room(notEager), v.room(notEager)
	requests := []*client.Request{v.start(unsent.to(v.peer, 1)), v.start(out.syncTo(v.peer, 1)), v.start(unused.from(v.peer, 2))}
	for _, request := range requests {
		v.ok(request.Cancel())
		v.ok(request.Cancel())
	}
	for _, status := range v.wait(requests...) {
		require.Equal(v, client.Status{Source: anySource, Tag: anyTag, Cancelled: true}, status)
	}
	v.meet("cancelled")
	v.ok(v.finish(out.to(v.peer, 2), in.from(v.peer, anyTag)))
	in.holds(noise(2, 100))
	unused.holds(nil)
}

// Whichever wins, the message arrives exactly once.
func cancelRacesWithTheMatch(v *scene) {
	for round := range 10 {
		length := []int{100, notEager}[round%2]
		out, in := v.letter(round, length), v.room(length)
		end := []client.End{out.to(1, 0), in.from(0, 0)}[v.me]
		v.ok(v.c.Issue(barrier, 0, 0, v.s))
		request := v.start(end)
		v.ok(request.Cancel())
		if v.wait(request)[0].Cancelled {
			in.holds(nil)
			v.ok(v.finish(end))
		}
		if v.me == 1 {
			in.holds(noise(round, length))
		}
	}
	v.meet("done")
	require.False(v, v.look(collectives.Peeks, anySource, anyTag).Found())
}

func waitanyTakesWhatHasFinished(v *scene) {
	order, ack := []int{2, 0, 3, 1}, v.room(0)
	if v.me == 1 {
		for _, i := range order {
			v.ok(v.finish(v.letter(i, 10+i).to(0, i)))
			v.ok(v.finish(ack.from(0, 0)))
		}
		return
	}
	rooms := []parcel{v.room(20), v.room(20), v.room(20), v.room(20)}
	var requests []*client.Request
	for i, in := range rooms {
		requests = append(requests, v.start(in.from(1, i)))
	}
	for _, want := range order {
		index, status, err := v.process.WaitAny(requests)
		v.ok(err)
		require.Equal(v, want, index)
		require.Equal(v, received(1, want, 10+want), status)
		rooms[want].holds(noise(want, 10+want))
		requests[want] = nil
		v.call(ack.to(1, 0))
	}
}

func truncationGoesToTheWaiter(v *scene) {
	out, cut, whole := v.letter(1, 100), v.room(40), v.room(100)
	for range 4 {
		v.call(out.to(v.peer, 0))
	}
	statuses, err := v.complete(v.start(cut.from(v.peer, 0)), v.start(whole.from(v.peer, 0)))
	v.fails(err, fault.Truncate)
	v.fails(statuses[0].Err, fault.Truncate)
	require.EqualValues(v, 40, statuses[0].Count)
	require.Equal(v, received(v.peer, 0, 100), statuses[1])
	v.ok(v.c.Synchronize())

	// A stream's wait gets it, whether or not the receive has finished by then.
	for _, finished := range []bool{false, true} {
		request, waiter := v.start(cut.from(v.peer, 0)), v.on(v.second)
		if finished {
			v.ok(v.c.Synchronize())
		}
		v.fails(waiter.settle(waiter.waitOnStream(request)), fault.Truncate)
		v.ok(v.synchronize(v.s))
		v.ok(v.c.Err())
	}
	cut.holds(noise(1, 40))
	whole.holds(noise(1, 100))
}

func freeCompletesRequests(v *scene) {
	out, in := v.letter(v.me, notEager), v.room(notEager)
	request := v.start(out.to(v.peer, 0), in.from(v.peer, 0))
	v.leave()
	done, status, err := v.process.Test(request)
	v.ok(err)
	require.True(v, done)
	require.Equal(v, received(v.peer, 0, notEager), status)
	in.holds(noise(v.peer, notEager))
}

func requestWaitsForItsStreamButDoesNotHoldIt(v *scene) {
	out, in := v.letter(v.me, notEager), v.room(notEager)
	release := v.hold(v.s)
	send := v.start(out.to(v.peer, 0))
	v.meet("called")
	require.False(v, v.look(collectives.Peeks, anySource, anyTag).Found())
	v.meet("looked")
	release()
	v.ok(v.synchronize(v.s))
	v.pending(send)
	v.meet("passed")
	v.wait(send, v.start(in.from(v.peer, 0)))
	in.holds(noise(v.peer, notEager))
}

// Rank 0's second stream sends back what the first receives.
func anotherStreamWaits(v *scene) {
	out, in := v.letter(1, notEager), v.room(notEager)
	if v.me == 1 {
		v.await("called")
		require.False(v, v.look(collectives.Peeks, anySource, anyTag).Found())
		v.call(out.to(0, 0))
		v.ok(v.finish(in.from(0, 0)))
	} else {
		waiter := v.on(v.second)
		v.ok(waiter.waitOnStream(v.start(in.from(1, 0))))
		waiter.call(in.to(1, 0))
		v.ok(v.synchronize(v.s))
		v.signal("called")
		v.ok(v.synchronize(v.second))
	}
	in.holds(noise(1, notEager))
}

// The send that was called next no longer waits its turn.
func cancelBeforeTheStreamGetsThere(v *scene) {
	unsent, out, in := v.letter(1, 100), v.letter(2, 100), v.room(100)
	release := v.hold(v.s)
	request := v.start(unsent.to(v.me, 0))
	other := v.on(v.second)
	other.call(out.to(v.me, 0))
	other.call(in.from(anySource, 0))
	v.ok(request.Cancel())
	v.ok(v.synchronize(v.second))
	release()
	require.True(v, v.wait(request)[0].Cancelled)
	in.holds(noise(2, 100))
}
