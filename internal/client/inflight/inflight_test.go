package inflight

import (
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/client/history"
	"github.com/commsvc/commsvc/internal/client/inflight/failure"
	"github.com/commsvc/commsvc/internal/client/operation"
	"github.com/commsvc/commsvc/internal/client/program"
	"github.com/commsvc/commsvc/internal/client/staging"
	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/internal/layout"
	"github.com/commsvc/commsvc/shm"
)

// In these tests, the test itself plays the sidecar and the streams, by setting the flags.

type fakeSidecar struct{ gone atomic.Bool }

func (*fakeSidecar) Ring()                                                            {}
func (*fakeSidecar) Fail(*fault.Error)                                                {}
func (s *fakeSidecar) Gone() bool                                                     { return s.gone.Load() }
func (*fakeSidecar) Probe()                                                           {}
func (*fakeSidecar) CheckOverdue(time.Duration, bool, operation.Timeout) *fault.Error { return nil }
func (*fakeSidecar) Leave() func() *fault.Error                                       { return func() *fault.Error { return nil } }

type fakeMover struct {
	touches atomic.Bool
	onStop  func()
}

func (*fakeMover) Posted(*operation.Operation)         {}
func (*fakeMover) Retired(*operation.Operation)        {}
func (m *fakeMover) Touches(*operation.Operation) bool { return m.touches.Load() }
func (m *fakeMover) Stop(*fault.Error) {
	if m.onStop != nil {
		m.onStop()
	}
}

type rank struct {
	*Queue
	t       *testing.T
	sidecar fakeSidecar
	mover   fakeMover
	closed  atomic.Bool
}

func newTracker() *Tracker {
	env := program.GoEnv("")
	env.Print = func(string) {}
	return NewTracker(&env)
}

var members atomic.Uint64

func newRank(t *testing.T, tracker *Tracker, number int, localRanks ...int32) *rank {
	mailbox, err := staging.NewMailboxes().Get()
	require.NoError(t, err)
	r := &rank{t: t}
	r.Queue = tracker.NewQueue(Config{
		Member: members.Add(1), Sidecar: &r.sidecar, Mailbox: mailbox.Mailbox, Policy: failure.Hold,
		History: history.New(number, "test", operation.Timeout{Limit: time.Minute}), Close: func(bool) { r.closed.Store(true) },
	})
	r.Join(Membership{LocalRanks: localRanks, Movers: []Mover{&r.mover}})
	return r
}

type call struct {
	Submission
	recycled atomic.Bool
}

func (*call) Collect()   {}
func (c *call) Recycle() { c.recycled.Store(true) }

var (
	cudaStream = operation.Stream{ID: 3, Context: 1}
	errLost    = fault.New(fault.PeerLost, "rank 1 died")
)

// prepare returns a barrier that has yet to be posted.
func (r *rank) prepare(batch operation.Batch) *call {
	c := &call{}
	c.Batch = batch
	c.Ops, c.Pieces = []*operation.Operation{{}}, collectives.Whole(1)
	c.Ops[0].Call.Kind = collectives.Barrier
	c.Init(r.Queue, c, program.NoThread)
	return c
}

// post makes a whole call, up to its look for an error.
func (r *rank) post(batch operation.Batch) *call {
	c := r.prepare(batch)
	require.NoError(r.t, c.Post(nil, nil, nil))
	require.NoError(r.t, c.Err())
	return c
}

func (c *call) isReleased() bool { return c.Flags.Done.Load() == layout.All }

func (c *call) finish() {
	c.Flags.Ready.Store(layout.All)
	c.Flags.State.Store(layout.Finished)
	c.Flags.Done.Store(layout.All)
	c.Flags.Passed.Store(1)
}

func TestSubmissionRetiresOnlyWhenReadyDoneAndPassed(t *testing.T) {
	r := newRank(t, newTracker(), 0)
	for last := range 3 {
		c := r.post(operation.Batch{On: cudaStream})
		c.Release()
		flags := []*shm.Flag{&c.Flags.Ready, &c.Flags.Done, &c.Flags.Passed}
		for i, flag := range flags {
			if i != last {
				flag.Store(layout.All)
			}
		}
		require.EqualValues(t, last, r.Stats().Retired)
		require.False(t, c.recycled.Load() || r.tracker.WhileNoStreamWaits(false, func() {}))
		flags[last].Store(layout.All)
		require.EqualValues(t, last+1, r.Stats().Retired)
		require.True(t, c.recycled.Load() && r.tracker.WhileNoStreamWaits(false, func() {}))
	}
	require.NoError(t, r.Free(func() {}, false))
	assert.True(t, r.closed.Load())
	assert.ErrorIs(t, r.Enter(), ErrFreed)
}

// Two threads that share a stream can enqueue their waits in another order than they have posted in.
func TestStreamWaitsUntilItsEarlierSubmissionHasRetiredToo(t *testing.T) {
	tracker := newTracker()
	earlier := newRank(t, tracker, 0).post(operation.Batch{On: cudaStream})
	later := newRank(t, tracker, 0).post(operation.Batch{On: cudaStream})
	later.finish()
	assert.False(t, tracker.WhileNoStreamWaits(false, func() {}))
	earlier.finish()
	assert.True(t, tracker.WhileNoStreamWaits(false, func() {}))
}

func TestStreamMayWaitUntilItReachesItsRequest(t *testing.T) {
	tracker := newTracker()
	request := newRank(t, tracker, 0).post(operation.Batch{On: cudaStream, IsRequest: true})
	assert.False(t, tracker.WhileNoStreamWaits(false, func() {}))
	request.Flags.Ready.Store(layout.All)
	assert.True(t, tracker.WhileNoStreamWaits(false, func() {}))
}

func TestErrorNamesTheOperationWhileAMoverStops(t *testing.T) {
	r := newRank(t, newTracker(), 0)
	c := r.post(operation.Batch{On: cudaStream})
	r.mover.touches.Store(true)
	r.Fail(errLost)
	assert.ErrorContains(t, r.Err(), ", "+c.Ops[0].Label()+":")
	r.mover.touches.Store(false)
	r.Abort()
}

func TestFailedStreamIsReleasedOnlyWhenToldAndUnused(t *testing.T) {
	for name, user := range map[string]struct{ begin, end func(*rank, *call) }{
		"the sidecar":      {func(_ *rank, c *call) { c.Flags.State.Store(layout.Claimed) }, func(_ *rank, c *call) { c.Flags.State.Store(layout.Posted) }},
		"a sidecar's exit": {func(_ *rank, c *call) { c.Flags.State.Store(layout.Claimed) }, func(r *rank, _ *call) { r.sidecar.gone.Store(true) }},
		"a mover":          {func(r *rank, _ *call) { r.mover.touches.Store(true) }, func(r *rank, _ *call) { r.mover.touches.Store(false) }},
	} {
		r := newRank(t, newTracker(), 0)
		c := r.post(operation.Batch{On: cudaStream})
		user.begin(r, c)
		r.Abort()
		require.False(t, c.isReleased(), name)
		user.end(r, c)
		require.Eventually(t, c.isReleased, 10*time.Second, time.Millisecond, name)
	}

	r := newRank(t, newTracker(), 0)
	c := r.post(operation.Batch{On: cudaStream})
	r.Fail(errLost)
	require.Equal(t, layout.Cancelled, c.Flags.State.Load())
	require.Error(t, r.Err())
	require.False(t, c.isReleased(), "a poll releases nothing")
	finished, err := r.tracker.Synchronize(cudaStream.ID, func(shm.Wait) error { return nil })
	require.True(t, finished && c.isReleased())
	require.ErrorContains(t, err, "barrier #1: rank 1 died")
}

func TestWhatIsBehindAFailureIsCancelledBeforeTheRelease(t *testing.T) {
	tracker := newTracker()
	first, second, apart := newRank(t, tracker, 0), newRank(t, tracker, 0), newRank(t, tracker, 0)
	first.SetPolicy(failure.Release)
	failed, behind := first.post(operation.Batch{On: cudaStream}), second.post(operation.Batch{On: cudaStream})
	apart.post(operation.Batch{On: operation.Stream{ID: 5, Context: 1}})
	stops := 0
	second.mover.onStop = func() {
		stops++
		assert.Equal(t, layout.Cancelled, behind.Flags.State.Load())
		assert.False(t, failed.isReleased())
	}
	first.Fail(errLost)
	assert.Equal(t, 1, stops)
	assert.True(t, failed.isReleased())
	assert.ErrorContains(t, second.Err(), "an earlier operation on its stream failed")
	assert.NoError(t, apart.Err())
}

// The failure comes between the posting and the call's look for its error, when a full stream may block the call.
func TestFailureDuringACallIsReturnedByIt(t *testing.T) {
	r := newRank(t, newTracker(), 0)
	c := r.prepare(operation.Batch{On: cudaStream})
	require.NoError(t, c.Post(nil, nil, nil))
	r.Fail(errLost)
	assert.True(t, c.isReleased())
	assert.ErrorContains(t, c.Err(), "rank 1 died")
}

func TestAWindowShowsAFailureLast(t *testing.T) {
	r := newRank(t, newTracker(), 0)
	window := r.prepare(operation.Batch{Recorded: true})
	window.Ops[0].Message.Verb = collectives.Exposes
	require.NoError(t, window.Post(nil, nil, nil))
	var later []*call
	for range 2000 {
		later = append(later, r.post(operation.Batch{Recorded: true}))
	}
	go r.Fail(errLost)
	require.NoError(t, shm.Wait{Pace: shm.Roomy, Limit: time.Minute}.Until(func() bool { return window.Flags.Error.Load() != 0 }))
	assert.EqualValues(t, fault.PeerLost, later[len(later)-1].Flags.Error.Load())
	for _, c := range append(later, window) {
		c.LetGo()
	}
}

func TestDeadlineRunsWhileOneObstacleStands(t *testing.T) {
	r := newRank(t, newTracker(), 0)
	c := r.post(operation.Batch{Recorded: true})
	defer c.lock().mu.Unlock()
	f := c.Flags
	for _, step := range []struct {
		change func()
		want   obstacle
	}{
		{func() {}, none},
		{func() { f.Waiting.Store(1) }, unstarted},
		{func() { f.Starting.Store(1) }, previousRun},
		{func() { c.deadline.freeing = true }, unreached},
		{func() { f.Ready.Store(layout.All) }, sidecarOrPeers},
		{func() { f.Runs.Add(1) }, sidecarOrPeers},
		{func() { f.Overdue.Store(1) }, kernelWaits},
	} {
		before := c.deadline.stand
		step.change()
		require.Zero(t, c.checkDeadlineLocked(time.Hour), "the clock starts again")
		require.Equal(t, step.want, c.deadline.stand.obstacle)
		require.True(t, step.want == none || c.deadline.stand != before)
	}
	// Just after a suspension, a kernel's word does not count.
	c.checkDeadlineLocked(0)
	time.Sleep(time.Millisecond)
	assert.Positive(t, c.checkDeadlineLocked(0))
	assert.Zero(t, f.Overdue.Load())
}

func TestNoEndpointWaitsBeforeTheOthersHaveAnnounced(t *testing.T) {
	tracker := newTracker()
	first, second := newRank(t, tracker, 0, 0, 1), newRank(t, tracker, 1, 0, 1)
	mine := first.post(operation.Batch{On: cudaStream})
	mine.Announced(0)
	heldBack := func() bool {
		defer mine.lock().mu.Unlock()
		return posted{mine.Ops[0], &mine.Submission}.needsProcess(layout.All)
	}
	require.True(t, heldBack(), "the other has not called")
	its := second.post(operation.Batch{On: operation.Stream{ID: 5, Context: 1}})
	require.True(t, heldBack(), "the other has a driver call to make")
	its.Announced(0)
	require.False(t, heldBack())
	mine.HoldBack(0)
	mine.finish()
	its.finish()
}

// The other endpoint never calls, as if it were waiting for a message that lies behind the truncated receive.
func TestEndpointDoesNotWaitForAnotherWhileItsStreamIsHeld(t *testing.T) {
	tracker := newTracker()
	r := newRank(t, tracker, 0, 0, 1)
	receive := r.prepare(operation.Batch{On: cudaStream})
	receive.Ops[0].Message = collectives.Message{Verb: collectives.Receives, Bytes: 1}
	require.NoError(t, receive.Post(nil, nil, nil))
	require.NoError(t, receive.Err())
	receive.Flags.Outcome.Found = collectives.Message{Verb: collectives.Sends, Bytes: 2}
	receive.Flags.State.Store(layout.Finished)
	tracker.Truncated(r.member)

	r.post(operation.Batch{On: cudaStream}).HoldBack(0)
	require.False(t, receive.isReleased())
	_, err := tracker.Synchronize(cudaStream.ID, func(shm.Wait) error { return nil })
	require.ErrorContains(t, err, "truncated")
}
