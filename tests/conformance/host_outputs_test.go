package conformance

import (
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/commsvc/commsvc/internal/client"
	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/internal/scratch"
	"github.com/commsvc/commsvc/shm"
	"github.com/commsvc/commsvc/tests/harness"
)

// A small request on the host leaves its output to its waiter, but a CUDA stream cannot copy that.
//
//suite:passes race two-nodes
func TestCUDAStreamWaitsForAHostRequest(t *testing.T) {
	harness.RunCases(t, []harness.Path{{Memory: scratch.Host, Order: scratch.CUDAStream}}, 2, streamForwardsAShortMessage, streamsAreReleasedInAnyOrder,
		streamWaitsForManyRequests, streamGetsATruncationAndACancel, streamGetsAnAbort, streamGetsAFailedCopy)
}

func onHostStream(tc *harness.Case) *harness.Case {
	return tc.WithStream(tc.NewStream(scratch.HostStream))
}

func streamForwardsAShortMessage(tc *harness.Case) {
	for round, starter := range []*harness.Case{onHostStream(tc), tc.WithStream(harness.Blocking)} {
		out, in, back := tc.SendBuffer(round, 100), tc.RecvBuffer(1000), tc.RecvBuffer(1000)
		if tc.Me == 1 {
			tc.Barrier("waits")
			tc.OK(tc.Finish(out.To(0, 0)))
			tc.OK(tc.Finish(back.From(0, 0)))
			back.RequireData(harness.RandomBytes(round, 100))
			continue
		}
		tc.OK(tc.WaitOnStream(starter.Start(in.From(1, 0))))
		start := in.To(1, 0)
		start.Count = 100
		tc.Call(start)
		tc.Barrier("waits")
		tc.OK(tc.Synchronize(tc.Stream))
		in.RequireData(harness.RandomBytes(round, 100))
	}
}

func streamsAreReleasedInAnyOrder(tc *harness.Case) {
	first, second, starter := tc.RecvBuffer(100), tc.RecvBuffer(100), onHostStream(tc)
	tc.OK(tc.WaitOnStream(starter.Start(first.From(tc.Peer, 1))))
	tc.OK(tc.WithStream(tc.SecondStream).WaitOnStream(starter.Start(second.From(tc.Peer, 2))))
	starter.Call(tc.SendBuffer(2, 100).To(tc.Peer, 2))
	tc.OK(tc.Synchronize(tc.SecondStream))
	second.RequireData(harness.RandomBytes(2, 100))
	starter.Call(tc.SendBuffer(1, 100).To(tc.Peer, 1))
	tc.OK(tc.Synchronize(tc.Stream))
	first.RequireData(harness.RandomBytes(1, 100))
}

// They are more than may keep their outputs in staging memory.
func streamWaitsForManyRequests(tc *harness.Case) {
	starter, sum := onHostStream(tc), tc.Prepare(harness.SumOf(100), tc.Memory, 1)
	outputs, requests := make([]harness.Buffer, 1100), []*client.Request{starter.Detach(starter.WorkOf(sum))}
	for i := range outputs {
		outputs[i] = tc.RecvBuffer(16)
		requests = append(requests, starter.Start(outputs[i].From(tc.Peer, 0)))
	}
	for i := range outputs {
		starter.Call(tc.SendBuffer(i, 8).To(tc.Peer, 0))
	}
	tc.OK(tc.Settle(tc.WaitOnStream(requests...)))
	for i, in := range outputs {
		in.RequireData(harness.RandomBytes(i, 8))
	}
	sum.Check()
}

func streamGetsATruncationAndACancel(tc *harness.Case) {
	cut, unused, starter := tc.RecvBuffer(40), tc.RecvBuffer(40), onHostStream(tc)
	cancelled := starter.Start(unused.From(tc.Peer, 1))
	tc.OK(cancelled.Cancel())
	tc.OK(tc.WaitOnStream(cancelled, starter.Start(cut.From(tc.Peer, 0))))
	tc.Barrier("waits")
	starter.Call(tc.SendBuffer(1, 100).To(tc.Peer, 0))
	tc.Fails(tc.Synchronize(tc.Stream), fault.Truncate)
	cut.RequireData(harness.RandomBytes(1, 40))
	unused.RequireData(nil)
}

func streamGetsAnAbort(tc *harness.Case) {
	in := tc.RecvBuffer(100)
	tc.OK(tc.WaitOnStream(onHostStream(tc).Start(in.From(tc.Peer, 0))))
	if tc.Barrier("waits"); tc.Me == 1 {
		tc.Comm.Abort()
	}
	tc.Fails(tc.Synchronize(tc.Stream), fault.Aborted)
	in.RequireData(nil)
}

func streamGetsAFailedCopy(tc *harness.Case) {
	if tc.Me == 1 {
		tc.Barrier("waits")
		_ = tc.Finish(tc.SendBuffer(1, 100).To(0, 0))
		tc.Barrier("failed")
		return
	}
	page, err := unix.Mmap(-1, 0, 100, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	tc.OK(err)
	end := tc.RecvBuffer(100).From(1, 0)
	end.Addr = shm.AddressOf(page)
	tc.OK(tc.WaitOnStream(onHostStream(tc).Start(end)))
	tc.OK(unix.Mprotect(page, unix.PROT_READ))
	tc.Barrier("waits")
	tc.Fails(tc.Synchronize(tc.Stream), fault.Arg, "cannot copy a buffer")
	tc.Barrier("failed")
	require.NoError(tc, unix.Munmap(page))
}
