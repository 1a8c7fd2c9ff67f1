package faults

import (
	"errors"
	"fmt"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/client"
	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/internal/hostpath"
	"github.com/commsvc/commsvc/internal/scratch"
	"github.com/commsvc/commsvc/shm"
	"github.com/commsvc/commsvc/streams"
	"github.com/commsvc/commsvc/tests/harness"
)

//suite:passes sidecar two-nodes warm
func TestPeerLeavesMessagesUnmatched(t *testing.T) {
	harness.RunCases(t, []harness.Path{harness.HostPaths[0], harness.MainPaths[0]}, 2, departedPeerFailsWhatWaitsForIt, requestsToADepartedPeerCanBeCancelled)
}

//suite:passes sidecar two-nodes warm
func TestMessageTimeouts(t *testing.T) {
	harness.RunCases(t, harness.HostPaths[1:], 2, timeoutsNameWhoIsMissing)
}

//suite:passes race sidecar warm
func TestAbortWithRequestsInFlight(t *testing.T) {
	harness.RunCases(t, harness.MainPaths, 2, abortReleasesEverything)
}

//suite:passes two-nodes
func TestProbeAfterTheSenderHasLeft(t *testing.T) {
	harness.RunCases(t, harness.HostPaths[1:], 2, slowProbeFindsADepartedRanksMessage)
}

func TestCallThatFillsItsStreamReturnsItsError(t *testing.T) {
	harness.NeedFakeGPU(t)
	harness.RunCases(t, []harness.Path{{Memory: scratch.Managed, Order: scratch.CUDAStream}}, 2, receiveIsTruncated, waitIsTruncated, waitIsAborted)
}

const fillingElements = 4096

// fillingReceive is staged, and its strides take a copy for each element. So its call fills the stream behind its own wait.
func fillingReceive(tc *harness.Case) client.End {
	const extent = 7
	pair, err := collectives.Byte.Type().Vector(2, 1, 2, 1)
	tc.OK(err)
	end := tc.RecvBuffer(fillingElements*extent).From(1, 0)
	end.Count = fillingElements
	end.Type, err = pair.Resized(0, extent)
	tc.OK(err)
	return end
}

func sendTooMuch(tc *harness.Case) { tc.OK(tc.Finish(tc.SendBuffer(1, 2*fillingElements+1).To(0, 0))) }

func receiveIsTruncated(tc *harness.Case) {
	if tc.Me == 1 {
		sendTooMuch(tc)
		return
	}
	tc.Fails(tc.Work(fillingReceive(tc)).Run(), fault.Truncate)
	tc.OK(tc.Comm.Err())
}

// waitWhile has rank 1 strike while rank 0 is in a wait that fills its stream. That call shows no sign of having blocked, so
// rank 1 can only pause.
func waitWhile(tc *harness.Case, strike harness.CaseFunc, want fault.Code) {
	if tc.Me == 1 {
		tc.Barrier("waits")
		time.Sleep(300 * time.Millisecond)
		strike(tc)
		return
	}
	request := tc.Start(fillingReceive(tc))
	tc.Barrier("waits")
	tc.Fails(tc.WaitOnStream(request), want)
}

func waitIsTruncated(tc *harness.Case) {
	waitWhile(tc, sendTooMuch, fault.Truncate)
	tc.OK(tc.Comm.Err())
}

func waitIsAborted(tc *harness.Case) {
	waitWhile(tc, func(tc *harness.Case) { tc.Comm.Abort() }, fault.Aborted)
}

func departedPeerFailsWhatWaitsForIt(tc *harness.Case) {
	b := tc.RecvBuffer(harness.NotEager)
	for i, c := range []struct {
		wait func(*harness.Case) error
		says string
	}{
		{func(tc *harness.Case) error { return tc.Finish(b.From(1, 4)) }, "recv #1 (from rank 1, tag 4)"},
		{func(tc *harness.Case) error { return tc.Finish(b.To(1, 4)) }, "send #1 (to rank 1, tag 4)"},
		{func(tc *harness.Case) error { return tc.Probe(collectives.Probes, 1, harness.AnyTag).Err }, "probe #1 (from rank 1, any tag)"},
		{func(tc *harness.Case) error { _, err := tc.Complete(tc.Start(b.From(1, 4))); return err }, "recv #1"},
		{func(tc *harness.Case) error { _, err := tc.Complete(tc.Start(b.To(1, 4))); return err }, "send #1"},
		{func(tc *harness.Case) error {
			_, _, err := tc.Process.WaitAny([]*client.Request{tc.Start(b.From(1, 4)), nil, tc.Start(tc.RecvBuffer(1).From(1, 5))})
			return err
		}, "recv #"},
	} {
		own := tc.WithComm(tc.Join(fmt.Sprint("deserted ", i)))
		if tc.Me == 0 {
			tc.Fails(c.wait(own), fault.PeerLost, "rank 1 (pid ", "without matching rank 0's "+c.says)
		}
		own.Free()
	}
}

// waitForSidecarScan gives the sidecar the time to fail a communicator, were it going to.
func waitForSidecarScan(tc *harness.Case) {
	time.Sleep(shm.Tick)
	tc.OK(tc.Probe(collectives.Peeks, harness.AnySource, harness.AnyTag).Err)
}

func requestsToADepartedPeerCanBeCancelled(tc *harness.Case) {
	if tc.Me == 1 {
		tc.Free()
		tc.Signal("left")
		return
	}
	out, in := tc.SendBuffer(1, harness.NotEager), tc.RecvBuffer(10)
	requests := []*client.Request{tc.Start(in.From(1, 0)), tc.Start(out.To(1, 0))}
	tc.Await("left")
	waitForSidecarScan(tc)
	// A wait for any of them goes on while one can still be matched.
	own, late := tc.Start(tc.RecvBuffer(10).From(0, 1)), tc.SendBuffer(1, 10).To(0, 1)
	sent := make(chan error)
	time.AfterFunc(hostpath.Patience+4*shm.Tick, func() { sent <- tc.WithPath(tc.Path).Finish(late) })
	index, _, err := tc.Process.WaitAny(append(requests[:2:2], own))
	tc.OK(errors.Join(err, <-sent))
	require.Equal(tc, 2, index)
	for _, request := range requests {
		tc.OK(request.Cancel())
	}
	for _, status := range tc.Wait(requests...) {
		require.True(tc, status.Cancelled)
	}
}

// The held stream stands for a thread that loses its core in the middle of the call.
func slowProbeFindsADepartedRanksMessage(tc *harness.Case) {
	if tc.Me == 1 {
		tc.OK(tc.Finish(tc.SendBuffer(1, 10).To(0, 0)))
		tc.Free()
		tc.Signal("left")
		return
	}
	tc.Await("left")
	release := tc.Hold(tc.Stream)
	probe := tc.Start(harness.ProbeOf(collectives.Probes, 1, 0))
	waitForSidecarScan(tc)
	release()
	require.Equal(tc, harness.Received(1, 0, 10), tc.Wait(probe)[0])
}

// The cases wait at the same time, each on its own communicator and stream.
func timeoutsNameWhoIsMissing(tc *harness.Case) {
	b := tc.RecvBuffer(harness.NotEager)
	cases := []struct {
		end  client.End
		says []string
	}{
		{b.From(1, 4), []string{"rank 0's recv #1 (from rank 1, tag 4) timed out after 3s", "rank 1 never called a send that fits"}},
		{b.To(1, 4), []string{"rank 0's send #1 (to rank 1, tag 4)", "rank 1 never called a receive that fits"}},
		{b.From(harness.AnySource, harness.AnyTag), []string{"(from any rank, any tag)", "no rank has sent a message that fits"}},
		{harness.ProbeOf(collectives.Probes, 1, 4), []string{"probe #1", "rank 1 never called a send that fits"}},
		{b.From(1, 9), []string{"rank 1 called it, but the stream has not got there"}},
	}
	var all []*harness.Case
	for i := range cases {
		c, err := tc.Process.Join(fmt.Sprint("slow ", i), tc.Me, tc.N, tc.Config([]float64{3, 0}[tc.Me]))
		tc.OK(err)
		all = append(all, tc.WithComm(c).WithPath(tc.Path))
	}
	release := func() {}
	if last := all[len(all)-1]; tc.Me == 1 {
		release = last.Hold(last.Stream)
		last.Call(b.To(0, 9))
	}
	if tc.Barrier("held"); tc.Me == 0 {
		for i, c := range cases {
			all[i].Call(c.end)
		}
	}
	for i, c := range cases {
		harness.Eventually(tc.T, "the timeout", func() bool { return all[i].Comm.Err() != nil })
		tc.Fails(all[i].Comm.Err(), fault.Timeout, c.says...)
		all[i].Comm.Abort()
	}
	release()
	for _, own := range all {
		own.Free()
	}
}

// blockOnPeer starts requests and a group that rank 1 never matches, and checks that all end with the error.
func blockOnPeer(tc *harness.Case, code fault.Code, phrase string) {
	out, outputs := tc.SendBuffer(1, harness.NotEager), []harness.Buffer{tc.RecvBuffer(100), tc.RecvBuffer(harness.NotEager), tc.RecvBuffer(100), tc.RecvBuffer(harness.NotEager)}
	sums := []*harness.PreparedCall{tc.Prepare(harness.SumOf(100), tc.Memory, 1), tc.Prepare(harness.SumOf(100), tc.Memory, 2)}
	blocked := []*client.Request{tc.Start(out.To(1, 0)), tc.Detach(tc.WorkOf(sums[0]))}
	tested, first, awaited := tc.Start(outputs[0].From(harness.AnySource, 1)), tc.Start(outputs[1].From(1, 2)), tc.Start(outputs[2].From(1, 3))
	err := tc.Group(tc.Work(outputs[3].From(1, 4)), tc.WorkOf(sums[1]), tc.Work(out.SyncTo(1, 5)))
	waiter := tc.WithStream(tc.SecondStream)
	tc.Fails(waiter.Settle(waiter.WaitOnStream(awaited)), code, phrase)
	tc.Fails(tc.Settle(err), code, phrase)

	statuses, _ := tc.Complete(blocked...)
	require.Len(tc, statuses, len(blocked))
	for _, status := range statuses {
		tc.Fails(status.Err, code, phrase)
	}
	index, _, err := tc.Process.WaitAny([]*client.Request{nil, first})
	require.Equal(tc, 1, index)
	tc.Fails(err, code, phrase)
	tc.OK(tested.Cancel())
	done, _, err := tc.Process.Test(tested)
	require.True(tc, done)
	tc.Fails(err, code, phrase)
}

// awaitBlockedPeer is rank 1's side of blockOnPeer. The send that it finds is the last call.
func awaitBlockedPeer(tc *harness.Case) {
	require.Equal(tc, harness.Received(0, 5, harness.NotEager), tc.Probe(collectives.Probes, 0, 5))
}

func abortReleasesEverything(tc *harness.Case) {
	if tc.Me == 0 {
		blockOnPeer(tc, fault.Aborted, "rank 1 (pid ")
	} else {
		awaitBlockedPeer(tc)
		tc.Comm.Abort()
	}
}

// Direct buffers, mirrored ones and carried ones.
var blockedPaths = []harness.Path{harness.MainPaths[0], harness.MainPaths[1], harness.HostPaths[0]}

// blockUntil has rank 1, which needs no GPU, cause the failure once rank 0 is blocked.
func blockUntil(t *testing.T, code fault.Code, phrase string, cause func(*harness.Rank)) {
	harness.ForEachPath(t, blockedPaths, 2, func(r *harness.Rank, p harness.Path) {
		tc := &harness.Case{Rank: r, Path: p, Comm: r.Join("blocked")}
		if r.Me == 1 {
			awaitBlockedPeer(tc)
			cause(r)
			return
		}
		tc.Stream, tc.SecondStream = r.NewStream(p.Order), r.NewStream(p.Order)
		blockOnPeer(tc, code, phrase)
		tc.Free()
	})
}

//suite:passes race sidecar warm
func TestPeerIsKilledWithRequestsInFlight(t *testing.T) {
	blockUntil(t, fault.PeerLost, "rank 1 (pid ", (*harness.Rank).Die)
}

//suite:passes race
func TestSidecarIsKilledWithRequestsInFlight(t *testing.T) {
	blockUntil(t, fault.Sidecar, "the sidecar (pid ", func(r *harness.Rank) { r.OK(syscall.Kill(r.Sandbox.SidecarPID(), syscall.SIGKILL)) })
}

// The sender exits without freeing its communicator. The sidecar is stopped meanwhile, so the
// messages are still in the sender's mailbox when it has gone.
//
//suite:passes sidecar two-nodes warm
func TestMessagesOutliveTheirSender(t *testing.T) {
	const messages, length = 200, 1000
	harness.NewSandbox(t).RunRanks(2, func(r *harness.Rank) {
		tc := &harness.Case{Rank: r, Path: harness.Path{Memory: scratch.Host}, Comm: r.Join("farewell"), Stream: streams.Blocking{}}
		// The first message's tag is the sender's pid.
		if b := tc.RecvBuffer(0); r.Me == 0 {
			tc.Call(b.SyncTo(1, os.Getpid()))
			out := tc.SendBuffer(1, messages*length)
			tc.Await("stopped")
			for i := range messages {
				tc.Call(harness.Element(out.To(1, i), i, length))
			}
			return
		}
		sender, sidecar := tc.Wait(tc.Start(tc.RecvBuffer(0).From(0, harness.AnyTag)))[0].Tag, r.Sandbox.SidecarPID()
		r.OK(syscall.Kill(sidecar, syscall.SIGSTOP))
		r.Cleanup(func() { _ = syscall.Kill(sidecar, syscall.SIGCONT) })
		tc.Signal("stopped")
		harness.Eventually(r.T, "the sender exits", func() bool { return !harness.Alive(sender) })
		r.OK(syscall.Kill(sidecar, syscall.SIGCONT))
		in := tc.RecvBuffer(messages * length)
		for i := messages - 1; i >= 0; i-- {
			tc.Call(harness.Element(in.From(0, i), i, length))
		}
		in.RequireData(harness.RandomBytes(1, messages*length))
		tc.Free()
	})
}
