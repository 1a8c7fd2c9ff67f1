package monitor

import (
	"log/slog"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/internal/layout"
	"github.com/commsvc/commsvc/internal/observe"
)

// source is a communicator whose rank 0 waits for rank 1, on another node, after five operations.
type source struct{ woken chan struct{} }

func (source) Name() string                { return "test" }
func (s source) Wake()                     { s.woken <- struct{}{} }
func (source) Unfinished(int) []Operation  { return []Operation{{Name: "barrier"}} }
func (source) RemoteRanks() []observe.Rank { return nil }
func (source) Deadlock() string            { return "" }

func (source) RankState(int) RankState {
	return RankState{Finished: Tallies{OnCPU: {Operations: 5}}, InFlight: 1, Pending: []observe.Pending{{WaitsFor: []int{1}}}}
}

func watch(m *Monitor, id, parent uint64) (*Watch, source) {
	s := source{make(chan struct{}, 1)}
	return m.Watch(Subject{
		Source: s, ID: id, Parent: parent, HostPath: &layout.HostArea{}, Reuse: &layout.Reuse{}, Log: slog.New(slog.DiscardHandler),
		Ranks: []Rank{{Recorder: &layout.FlightRecorder{}}, {Node: "there"}},
	}), s
}

func newMonitor() *Monitor { return New(func(r *observe.Report) { r.Processes = 3 }) }

func TestReportAsksTheCommunicator(t *testing.T) {
	m := newMonitor()
	w, s := watch(m, 1, 0)
	go func() {
		<-s.woken
		w.Update()
	}()
	r := m.Report()
	require.Len(t, r.Communicators, 1)
	assert.Equal(t, 3, r.Processes)
	assert.Equal(t, observe.Waiting, r.Communicators[0].Ranks[0].State)
	assert.Equal(t, observe.Unknown, r.Communicators[0].Ranks[1].State)
}

// The communicator ends after a report has asked it, and instead of answering.
func TestCommunicatorThatEndsDuringAReportCountsOnce(t *testing.T) {
	m := newMonitor()
	w, s := watch(m, 1, 0)
	go func() {
		<-s.woken
		w.Left(0, s.RankState(0).Finished)
		w.End()
	}()
	for range 2 {
		r := m.Report()
		assert.Empty(t, r.Communicators)
		assert.EqualValues(t, 5, r.Totals.Sum().Operations)
	}
}

func TestFailureIsKeptAndTraced(t *testing.T) {
	m, trace := newMonitor(), &tracer{}
	parent, _ := watch(m, 1, 0)
	w, _ := watch(m, 2, 1)
	parent.End()
	require.Zero(t, w.Now(), "no clock is read without a trace")
	m.tracer.Store(trace)
	w.Failed(fault.New(fault.Timeout, "too late"))
	w.End()
	r := m.Report()
	assert.Equal(t, map[string]uint64{"timeout": 1}, r.Failed)
	assert.Equal(t, "too late", r.Failures[0].Error)
	assert.EqualValues(t, 1, r.Failures[0].Job)
	var kinds []observe.EventKind
	for _, e := range trace.take(observe.Batch{}).Events {
		kinds = append(kinds, e.Kind)
	}
	assert.Equal(t, []observe.EventKind{observe.Member, observe.Unfinished, observe.Failure}, kinds)
}

func TestTraceForbidsReuse(t *testing.T) {
	m := newMonitor()
	earlier, _ := watch(m, 1, 0)
	reusable := func(w *Watch) bool {
		full, _ := w.subject.Reuse.Free(1)
		return full != 0 && w.subject.Reuse.Renew(full)
	}
	require.True(t, reusable(earlier))
	m.tracer.Store(&tracer{})
	earlier.Renew(2)
	later, _ := watch(m, 3, 0)
	assert.False(t, reusable(earlier))
	assert.False(t, reusable(later))
}
