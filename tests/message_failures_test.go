package tests

import (
	"fmt"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/client"
	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/internal/scratch"
	"github.com/commsvc/commsvc/shm"
	"github.com/commsvc/commsvc/streams"
)

func TestPeerLeavesMessagesUnmatched(t *testing.T) {
	play(t, []path{hostPaths[0], mainPaths[0]}, 2, departedPeerFailsWhatWaitsForIt, requestsToADepartedPeerCanBeCancelled)
}

func TestMessageTimeouts(t *testing.T) {
	play(t, hostPaths[1:], 2, timeoutsNameWhoIsMissing)
}

func TestAbortWithRequestsInFlight(t *testing.T) {
	play(t, mainPaths, 2, abortReleasesEverything)
}

func TestProbeAfterTheSenderHasLeft(t *testing.T) {
	play(t, hostPaths[1:], 2, slowProbeFindsADepartedRanksMessage)
}

func departedPeerFailsWhatWaitsForIt(v *scene) {
	b := v.room(notEager)
	for i, c := range []struct {
		wait func(*scene) error
		says string
	}{
		{func(v *scene) error { return v.finish(b.from(1, 4)) }, "recv #1 (from rank 1, tag 4)"},
		{func(v *scene) error { return v.finish(b.to(1, 4)) }, "send #1 (to rank 1, tag 4)"},
		{func(v *scene) error { return v.look(collectives.Probes, 1, anyTag).Err }, "probe #1 (from rank 1, any tag)"},
		{func(v *scene) error { _, err := v.complete(v.start(b.from(1, 4))); return err }, "recv #1"},
		{func(v *scene) error { _, err := v.complete(v.start(b.to(1, 4))); return err }, "send #1"},
	} {
		own := v.in(v.join(fmt.Sprint("deserted ", i)))
		if v.me == 0 {
			v.fails(c.wait(own), fault.PeerLost, "rank 1 (pid ", "without matching rank 0's "+c.says)
		}
		own.leave()
	}
}

// letTheSidecarLook gives the sidecar the time to fail a communicator, were it going to.
func (v *scene) letTheSidecarLook() {
	time.Sleep(shm.Tick)
	v.ok(v.look(collectives.Peeks, anySource, anyTag).Err)
}

func requestsToADepartedPeerCanBeCancelled(v *scene) {
	if v.me == 1 {
		v.leave()
		v.signal("left")
		return
	}
	out, in := v.letter(1, notEager), v.room(10)
	requests := []*client.Request{v.start(in.from(1, 0)), v.start(out.to(1, 0))}
	v.await("left")
	v.letTheSidecarLook()
	for _, request := range requests {
		v.ok(request.Cancel())
	}
	for _, status := range v.wait(requests...) {
		require.True(v, status.Cancelled)
	}
}

// The held stream stands for a thread that loses its core in the middle of the call.
func slowProbeFindsADepartedRanksMessage(v *scene) {
	if v.me == 1 {
		v.ok(v.finish(v.letter(1, 10).to(0, 0)))
		v.leave()
		v.signal("left")
		return
	}
	v.await("left")
	release := v.hold(v.s)
	probe := v.start(lookFor(collectives.Probes, 1, 0))
	v.letTheSidecarLook()
	release()
	require.Equal(v, received(1, 0, 10), v.wait(probe)[0])
}

// The cases wait at the same time, each on its own communicator and stream.
func timeoutsNameWhoIsMissing(v *scene) {
	b := v.room(notEager)
	cases := []struct {
		end  client.End
		says []string
	}{
		{b.from(1, 4), []string{"rank 0's recv #1 (from rank 1, tag 4) timed out after 3s", "rank 1 never called a send that fits"}},
		{b.to(1, 4), []string{"rank 0's send #1 (to rank 1, tag 4)", "rank 1 never called a receive that fits"}},
		{b.from(anySource, anyTag), []string{"(from any rank, any tag)", "no rank has sent a message that fits"}},
		{lookFor(collectives.Probes, 1, 4), []string{"probe #1", "rank 1 never called a send that fits"}},
		{b.from(1, 9), []string{"rank 1 called it, but the stream has not got there"}},
	}
	var all []*scene
	for i := range cases {
		c, err := v.process.Join(fmt.Sprint("slow ", i), v.me, v.n, v.config([]float64{3, 0}[v.me]))
		v.ok(err)
		all = append(all, v.in(c).by(v.path))
	}
	release := func() {}
	if last := all[len(all)-1]; v.me == 1 {
		release = last.hold(last.s)
		last.call(b.to(0, 9))
	}
	if v.meet("held"); v.me == 0 {
		for i, c := range cases {
			all[i].call(c.end)
		}
	}
	for i, c := range cases {
		eventually(v.T, "the timeout", func() bool { return all[i].c.Err() != nil })
		v.fails(all[i].c.Err(), fault.Timeout, c.says...)
		all[i].c.Abort()
	}
	release()
	for _, own := range all {
		own.leave()
	}
}

// strand starts requests and a group that rank 1 never matches, and checks that all end with the error.
func (v *scene) strand(code fault.Code, phrase string) {
	out, rooms := v.letter(1, notEager), []parcel{v.room(100), v.room(notEager), v.room(100), v.room(notEager)}
	sums := []*exchange{v.prepare(sumOf(100), v.memory, 1), v.prepare(sumOf(100), v.memory, 2)}
	blocked := []*client.Request{v.start(out.to(1, 0)), v.detach(v.workOf(sums[0]))}
	tested, first, awaited := v.start(rooms[0].from(anySource, 1)), v.start(rooms[1].from(1, 2)), v.start(rooms[2].from(1, 3))
	err := v.together(v.work(rooms[3].from(1, 4)), v.workOf(sums[1]), v.work(out.syncTo(1, 5)))
	waiter := v.on(v.second)
	v.fails(waiter.settle(waiter.waitOnStream(awaited)), code, phrase)
	v.fails(v.settle(err), code, phrase)

	statuses, _ := v.complete(blocked...)
	require.Len(v, statuses, len(blocked))
	for _, status := range statuses {
		v.fails(status.Err, code, phrase)
	}
	index, _, err := v.process.WaitAny([]*client.Request{nil, first})
	require.Equal(v, 1, index)
	v.fails(err, code, phrase)
	v.ok(tested.Cancel())
	done, _, err := v.process.Test(tested)
	require.True(v, done)
	v.fails(err, code, phrase)
}

// awaitStranding is rank 1's side of strand. The send that it finds is the last call.
func (v *scene) awaitStranding() {
	require.Equal(v, received(0, 5, notEager), v.look(collectives.Probes, 0, 5))
}

func abortReleasesEverything(v *scene) {
	if v.me == 0 {
		v.strand(fault.Aborted, "rank 1 (pid ")
	} else {
		v.awaitStranding()
		v.c.Abort()
	}
}

// Direct buffers, mirrored ones and carried ones.
var strandedPaths = []path{mainPaths[0], mainPaths[1], hostPaths[0]}

// strandUntil has rank 1, which needs no GPU, cause the failure once rank 0 is stranded.
func strandUntil(t *testing.T, code fault.Code, phrase string, cause func(*rank)) {
	onEach(t, strandedPaths, 2, func(r *rank, p path) {
		v := &scene{rank: r, path: p, c: r.join("stranded")}
		if r.me == 1 {
			v.awaitStranding()
			cause(r)
			return
		}
		v.s, v.second = r.stream(p.order), r.stream(p.order)
		v.strand(code, phrase)
		v.leave()
	})
}

func TestPeerIsKilledWithRequestsInFlight(t *testing.T) {
	strandUntil(t, fault.PeerLost, "rank 1 (pid ", (*rank).die)
}

func TestSidecarIsKilledWithRequestsInFlight(t *testing.T) {
	strandUntil(t, fault.Sidecar, "the sidecar (pid ", func(r *rank) { r.ok(syscall.Kill(r.site.sidecarPID(), syscall.SIGKILL)) })
}

// The sender exits without freeing its communicator. The sidecar is stopped meanwhile, so the
// messages are still in the sender's mailbox when it has gone.
func TestMessagesOutliveTheirSender(t *testing.T) {
	const messages, length = 200, 1000
	newSite(t).runRanks(2, func(r *rank) {
		v := &scene{rank: r, path: path{memory: scratch.Host}, c: r.join("farewell"), s: streams.Blocking{}}
		// The first message's tag is the sender's pid.
		if b := v.room(0); r.me == 0 {
			v.call(b.syncTo(1, os.Getpid()))
			out := v.letter(1, messages*length)
			v.await("stopped")
			for i := range messages {
				v.call(element(out.to(1, i), i, length))
			}
			return
		}
		sender, sidecar := v.wait(v.start(v.room(0).from(0, anyTag)))[0].Tag, r.site.sidecarPID()
		r.ok(syscall.Kill(sidecar, syscall.SIGSTOP))
		r.Cleanup(func() { _ = syscall.Kill(sidecar, syscall.SIGCONT) })
		v.signal("stopped")
		eventually(r.T, "the sender exits", func() bool { return !alive(sender) })
		r.ok(syscall.Kill(sidecar, syscall.SIGCONT))
		in := v.room(messages * length)
		for i := messages - 1; i >= 0; i-- {
			v.call(element(in.from(0, i), i, length))
		}
		in.holds(noise(1, messages*length))
		v.leave()
	})
}
