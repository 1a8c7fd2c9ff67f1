package submit

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/client/operation"
	"github.com/commsvc/commsvc/internal/client/program"
	"github.com/commsvc/commsvc/internal/client/staging"
	"github.com/commsvc/commsvc/internal/cuda"
	"github.com/commsvc/commsvc/internal/layout"
	"github.com/commsvc/commsvc/shm"
	"github.com/commsvc/commsvc/streams"
)

// transcript is a streams.Queue that writes down its steps.
type transcript struct {
	names map[*shm.Flag]string
	steps []string
}

func (*transcript) Copy(cuda.Context, uintptr, uintptr, cuda.Box, bool) {}
func (*transcript) Do(cuda.Context, func(cuda.Stream) error)            {}
func (*transcript) Flush() error                                        { return nil }
func (q *transcript) Wait(f *shm.Flag, _ uint32)                        { q.steps = append(q.steps, "wait "+q.names[f]) }
func (q *transcript) Post(f *shm.Flag, value uint32) {
	q.steps = append(q.steps, fmt.Sprintf("%s=%d", q.names[f], min(value, 1)))
}

func TestOneShotOmitsTheStepsOfARecording(t *testing.T) {
	mailbox, err := staging.NewMailboxes().Get()
	require.NoError(t, err)
	defer mailbox.Close()
	f := mailbox.Slot(0)
	names := map[*shm.Flag]string{
		&f.Ready: "ready", &f.Done: "done", &f.Passed: "passed", &f.Doorbell: "doorbell", &f.Starting: "starting", &f.Waiting: "waiting",
	}
	for _, row := range []struct {
		recorded, showsWait bool
		want                string
	}{
		{false, false, "ready=1, wait done, passed=1"},
		{false, true, "ready=1, waiting=1, wait done, passed=1"},
		{true, false, "wait passed, passed=0, ready=1, doorbell=1, wait done, done=0, passed=1"},
		{true, true, "starting=1, wait passed, starting=0, passed=0, ready=1, doorbell=1, waiting=1, wait done, waiting=0, done=0, passed=1"},
	} {
		s, q := &submission{rank: &Rank{Stager: staging.New(staging.Config{Mailbox: mailbox})}}, &transcript{names: names}
		s.Batch = operation.Batch{Ops: []*operation.Operation{{Slot: f}}, Flags: f, Pieces: collectives.Whole(1), Recorded: row.recorded}
		s.firstHalf(q, row.showsWait)
		s.secondHalf(q, row.showsWait)
		assert.Equal(t, row.want, strings.Join(q.steps, ", "))
	}
}

func TestFirstRecordingForAGPUWakesTheSidecar(t *testing.T) {
	mailbox, err := staging.NewMailboxes().Get()
	require.NoError(t, err)
	defer mailbox.Close()
	var doorbell shm.Flag
	s := &submission{rank: &Rank{Stager: staging.New(staging.Config{Mailbox: mailbox}), Doorbell: &doorbell}}
	for _, s.Recorded = range []bool{false, true, true} {
		s.askForPolling()
		assert.Equal(t, s.Recorded, mailbox.GPUStarts.Load())
	}
	assert.EqualValues(t, 1, doorbell.Load())
}

func TestPlainCallsInARowShareASubmission(t *testing.T) {
	env := program.GoEnv("")
	a, b, stream := &Rank{Env: &env}, &Rank{Env: &env}, &streams.Host{}
	work := func(r *Rank, on streams.Stream, operations int) *Work {
		w, err := r.NewWork(on)
		require.NoError(t, err)
		for range operations {
			w.Add()
		}
		return w
	}
	request := work(a, stream, 1)
	request.Detach()
	works := []*Work{work(a, stream, 2), work(a, stream, 0), work(a, stream, 1), request, work(a, stream, 1), work(b, stream, 1), work(b, streams.Blocking{}, 1)}
	var lengths []int
	for _, s := range fuse(works, nil) {
		lengths = append(lengths, len(s.Ops))
	}
	assert.Equal(t, []int{3, 1, 1, 1, 1}, lengths)
	assert.Same(t, works[0].submission, works[2].submission)
}

func TestRequestsAreTakenAllOrNone(t *testing.T) {
	first, second := new(Work).Detach(), new(Work).Detach()
	first.unstarted.Store(false)
	assert.ErrorIs(t, take([]*Request{first, nil, second}, 0), errUnstarted)
	assert.ErrorIs(t, take([]*Request{first, first}, 0), errTaken)
	assert.NoError(t, take([]*Request{first}, 0))
}

func TestZeroRequestIsAFinishedSend(t *testing.T) {
	var r Request
	assert.ErrorIs(t, take([]*Request{&r}, 1), errOtherCapture)
	assert.NoError(t, r.Cancel())
	done, status, err := Test(&r)
	assert.True(t, done && status == operation.EmptyStatus() && err == nil)
	assert.ErrorIs(t, take([]*Request{&r}, 0), errTaken)
}

func TestDiscardedRequestCountsAsCancelled(t *testing.T) {
	var g Group
	w := &Work{Ops: []*operation.Operation{{Description: layout.Description{}}}}
	r := w.Detach()
	require.NoError(t, g.Add(w))
	g.Discard()
	done, status, err := Test(r)
	assert.True(t, done && status.Cancelled && err == nil)
}
