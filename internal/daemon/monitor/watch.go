package monitor

import (
	"log/slog"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/internal/layout"
	"github.com/commsvc/commsvc/internal/observe"
)

// Path is how the sidecar has run an operation. It is an index of observe.Paths.
type Path int

// The paths.
const (
	OnGPU Path = iota
	OnCPU
	Staged
	DevicePath
)

// Tallies counts by Path what the sidecar has run for a rank.
type Tallies [DevicePath + 1]layout.Tally

// RankState is a rank's work at the sidecar, at one moment.
type RankState struct {
	Finished Tallies
	InFlight int
	Pending  []observe.Pending // the first few of those in flight
}

// Source is a communicator, as its Watch sees it.
type Source interface {
	// Name and Wake may be called from any goroutine, and the others only from the communicator's.
	Name() string
	Wake()
	// RankState and Unfinished describe a rank of this node, and RemoteRanks all the others.
	RankState(rank int) RankState
	Unfinished(rank int) []Operation
	RemoteRanks() []observe.Rank
	// Deadlock tells of a cycle of waits that holds up the communicator, or is empty.
	Deadlock() string
}

// Subject describes a communicator that is about to run.
type Subject struct {
	Source
	// ID and Parent are those that the ranks were given at their joins.
	ID, Parent uint64
	Ranks      []Rank
	HostPath   *layout.HostArea
	Reuse      *layout.Reuse
	Log        *slog.Logger // the sidecar's
}

// Rank is a member of a Subject. On this node it has a flight recorder, and otherwise it has its node's name.
type Rank struct {
	PID      int
	Recorder *layout.FlightRecorder
	Node     string
}

// Scope says whose ranks an observer wants to see.
type Scope = uint32

// The scopes. They are bits, so that requests add up.
const (
	Nobody   Scope = 0
	ThisNode Scope = 1
	AllNodes Scope = 3
)

// Watch is what other goroutines may know of a communicator. Its exported methods, except for Renew and Log, belong to the
// communicator's goroutine.
type Watch struct {
	monitor *Monitor
	subject Subject
	job     uint64
	asked   atomic.Uint32 // a Scope
	// id is the ID that observers see. It and the log change with each Renew.
	id  atomic.Uint64
	log atomic.Pointer[slog.Logger]

	mu       sync.Mutex
	formed   time.Time
	accounts []account // by rank
	// updated is closed, and replaced, when the accounts have been brought up to date.
	updated           chan struct{}
	failure, deadlock string
	ended             bool
}

// account is what is known of one rank.
type account struct {
	pid int
	// recorder is in the rank's mailbox, or is a copy once the rank has left.
	recorder *layout.FlightRecorder
	left     bool
	state    RankState     // as of the last update
	remote   *observe.Rank // all that there is of a rank on another node
	sample   sample
}

// Watch starts to keep track of a communicator.
func (m *Monitor) Watch(s Subject) *Watch {
	w := &Watch{monitor: m, subject: s, job: s.ID, accounts: make([]account, len(s.Ranks)), updated: make(chan struct{})}
	for rank, r := range s.Ranks {
		if w.accounts[rank] = (account{pid: r.PID, recorder: r.Recorder}); r.Recorder == nil {
			w.accounts[rank].remote = &observe.Rank{
				Rank: rank, Node: r.Node, State: observe.Unknown, Totals: observe.Totals{}, Pending: []observe.Pending{}, LastCalls: []string{},
			}
		}
	}
	w.begin(s.ID)
	m.add(w)
	return w
}

// Renew shows the communicator as a new one, which has reused it. Some rank must not have left.
func (w *Watch) Renew(id uint64) {
	old := w.id.Load()
	w.begin(id)
	w.Log().Info("formed", "ranks", len(w.accounts), "reuses", old)
}

func (w *Watch) begin(id uint64) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.id.Store(id)
	w.log.Store(w.subject.Log.With("communicator", id, "name", w.subject.Name()))
	w.formed = time.Now()
	for _, a := range w.localLocked {
		a.sample = sample{}
	}
	// A trace samples the flight recorders, so it could not tell which calls came before a renewal.
	if w.monitor.Tracing() {
		w.subject.Reuse.Forbid(0)
	}
}

// Log returns the log that names the communicator.
func (w *Watch) Log() *slog.Logger { return w.log.Load() }

// localLocked yields the ranks of this node, with their accounts.
func (w *Watch) localLocked(yield func(int, *account) bool) {
	for rank := range w.accounts {
		if a := &w.accounts[rank]; a.remote == nil && !yield(rank, a) {
			return
		}
	}
}

// ask returns a channel that is closed once the accounts are up to date.
func (w *Watch) ask(scope Scope) <-chan struct{} {
	w.mu.Lock()
	defer w.mu.Unlock()
	if !w.ended {
		w.asked.Or(scope)
		w.subject.Wake()
	}
	return w.updated
}

// Asked returns what observers have asked for since the last Update.
func (w *Watch) Asked() Scope { return w.asked.Load() }

// Update brings the accounts up to date, which answers all who have asked.
func (w *Watch) Update() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.asked.Store(Nobody)
	w.updateLocalLocked()
	for _, r := range w.subject.RemoteRanks() {
		w.accounts[r.Rank].remote = &r
	}
	w.deadlock = fault.Plain(w.subject.Deadlock())
	if t := w.monitor.tracer.Load(); t != nil && t.ending.Load() {
		t.addUnfinishedLocked(w)
	}
	close(w.updated)
	w.updated = make(chan struct{})
}

func (w *Watch) updateLocalLocked() {
	for rank, a := range w.localLocked {
		a.state = w.subject.RankState(rank)
	}
}

// DescribeRanks returns all ranks, of which those of this node are up to date.
func (w *Watch) DescribeRanks() []observe.Rank {
	w.mu.Lock()
	w.updateLocalLocked()
	c := w.describeLocked()
	w.mu.Unlock()
	addProcessStates(c)
	return c.Ranks
}

// Left notes a rank's departure. It must come before the rank's mailbox is unmapped.
func (w *Watch) Left(rank int, finished Tallies) {
	w.mu.Lock()
	defer w.mu.Unlock()
	a := &w.accounts[rank]
	a.recorder, a.left, a.state = new(*a.recorder), true, RankState{Finished: finished}
}

// Failed records the communicator as it is at its failure, and so must come while its operations are still there.
func (w *Watch) Failed(err *fault.Error) {
	// The failure may be a bug that has left the operations in no state to be described, and must still be told.
	defer func() {
		if cause := recover(); cause != nil {
			w.Log().Error("panic", "cause", cause)
		}
	}()
	w.Update()
	c := w.markFailed(err)
	w.monitor.addFailure(err.Code, c)
	if slices.ContainsFunc(c.Ranks, func(r observe.Rank) bool { return r.InFlight > 0 }) {
		logLastCalls(w.Log(), c.Ranks)
	}
}

func (w *Watch) markFailed(err *fault.Error) observe.Communicator {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.failure = fault.Plain(err.Text)
	if t := w.monitor.tracer.Load(); t != nil {
		t.addUnfinishedLocked(w)
		t.add(observe.Event{Kind: observe.Failure, Communicator: w.id.Load(), Detail: w.failure, End: t.now()})
	}
	return w.describeLocked()
}

// End stops watching. It must come before the communicator's segment is unmapped.
func (w *Watch) End() {
	own, all := observe.Totals{}, observe.Totals{}
	w.mu.Lock()
	w.ended = true
	close(w.updated)
	if t := w.monitor.tracer.Load(); t != nil {
		t.sampleLocked(w)
	}
	for _, a := range w.localLocked {
		a.addTotals(own, a.recorder.Earlier)
		a.addTotals(all, layout.Tally{})
	}
	w.mu.Unlock()
	w.monitor.remove(w, all)
	sum := own.Sum()
	w.Log().Info("ended", "operations", sum.Operations, "bytes", sum.Bytes)
}

// addTotals adds what the rank has finished, less a part of what the host path has.
func (a *account) addTotals(to observe.Totals, less layout.Tally) {
	for path, tally := range a.state.Finished {
		to.Add(observe.Paths[path], observe.Count(tally))
	}
	to.Add(observe.HostShortcut, observe.Count(a.recorder.HostPath).Since(observe.Count(less)))
}

// describe also adds to the sidecar's totals, which include the communicators that this one has reused.
func (w *Watch) describe(all observe.Totals) (c observe.Communicator, ended bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, a := range w.localLocked {
		a.addTotals(all, layout.Tally{})
	}
	return w.describeLocked(), w.ended
}

// describeLocked leaves the processes to addProcessStates.
func (w *Watch) describeLocked() observe.Communicator {
	c := observe.Communicator{
		ID: w.id.Load(), Job: w.job, Name: w.subject.Name(), AgeSeconds: time.Since(w.formed).Seconds(),
		Error: w.failure, Deadlock: w.deadlock, Totals: observe.Totals{},
	}
	for rank := range w.accounts {
		a := &w.accounts[rank]
		if a.remote != nil {
			c.Ranks = append(c.Ranks, *a.remote)
			continue
		}
		r := observe.Rank{Rank: rank, PID: a.pid, Totals: observe.Totals{}, Pending: w.onHostPathLocked(rank), LastCalls: a.recorder.Last(layout.RecordedCalls)}
		r.InFlight, r.Pending = len(r.Pending)+a.state.InFlight, append(r.Pending, a.state.Pending...)
		switch {
		case a.left:
			r.State = observe.Left
		case slices.ContainsFunc(r.Pending, func(p observe.Pending) bool { return len(p.WaitsFor) > 0 }):
			r.State = observe.Waiting
		case r.InFlight > 0:
			r.State = observe.Working
		default:
			r.State = observe.Idle
		}
		a.addTotals(r.Totals, a.recorder.Earlier)
		c.Totals.Merge(r.Totals)
		c.Ranks = append(c.Ranks, r)
	}
	return c
}

// WaitsFor returns as many of the awaited ranks as an observe.Pending shows.
func WaitsFor(awaited fault.Ranks) []int {
	return append([]int{}, awaited[:min(len(awaited), observe.MostAwaited)]...)
}

// logLastCalls writes one line for each set of this node's ranks that have made the same calls.
func logLastCalls(log *slog.Logger, all []observe.Rank) {
	const mostLines = 32
	logged := make([]bool, len(all))
	for rank, r := range all {
		logged[rank] = r.Node != ""
	}
	for range mostLines {
		first := slices.Index(logged, false)
		if first < 0 {
			return
		}
		alike := fault.RanksWhere(len(all), func(rank int) bool { return !logged[rank] && slices.Equal(all[rank].LastCalls, all[first].LastCalls) })
		for _, rank := range alike {
			logged[rank] = true
		}
		log.Warn("last calls", "of", alike.String(), "calls", strings.Join(all[first].LastCalls, "; "))
	}
}
