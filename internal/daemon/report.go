package daemon

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"maps"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/internal/observe"
	"github.com/commsvc/commsvc/ipc"
)

const (
	// updateLimit is how long a report waits for a communicator that is inside an operation.
	updateLimit  = 500 * time.Millisecond
	keptFailures = 8
)

var started = time.Now()

// observatory holds what outlives communicators, and those who watch them. Locks are taken in the
// order Server.mu, watch.mu, observatory.mu, tracer.mu.
type observatory struct {
	tracer atomic.Pointer[tracer]
	watchers

	mu       sync.Mutex
	watches  map[uint64]*watch
	ended    observe.Totals
	failures []observe.Communicator
	failed   map[string]uint64
	metrics  string
}

func (o *observatory) add(w *watch, parent uint64) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.watches == nil {
		o.watches, o.ended, o.failed = map[uint64]*watch{}, observe.Totals{}, map[string]uint64{}
	}
	if p := o.watches[parent]; p != nil {
		w.job = p.job
	}
	o.watches[w.id] = w
}

func (o *observatory) remove(w *watch, totals observe.Totals) {
	o.mu.Lock()
	defer o.mu.Unlock()
	delete(o.watches, w.id)
	o.ended.Merge(totals)
}

// current returns the communicators in the order of their forming, and the totals of all others.
func (o *observatory) current() ([]*watch, observe.Totals) {
	o.mu.Lock()
	defer o.mu.Unlock()
	ended := observe.Totals{}
	ended.Merge(o.ended)
	return slices.SortedFunc(maps.Values(o.watches), func(a, b *watch) int { return cmp.Compare(a.id, b.id) }), ended
}

// updateAll reports for each communicator whether it was too busy to answer.
func updateAll(watches []*watch, abroad bool) (busy []bool) {
	ctx, cancel := context.WithTimeout(context.Background(), updateLimit)
	defer cancel()
	var answers []<-chan struct{}
	for _, w := range watches {
		answers = append(answers, w.ask(abroad))
	}
	for _, answer := range answers {
		select {
		case <-answer:
		case <-ctx.Done():
		}
		select {
		case <-answer:
			busy = append(busy, false)
		default:
			busy = append(busy, true)
		}
	}
	return busy
}

// SetMetrics says where the metrics are served, or why they are not, for reports.
func (s *Server) SetMetrics(state string) {
	s.observatory.mu.Lock()
	defer s.observatory.mu.Unlock()
	s.observatory.metrics = fault.Plain(state)
}

// Report describes the sidecar, without asking other nodes. It waits for no communicator for long.
func (s *Server) Report() *observe.Report { return s.report(false) }

func (s *Server) report(abroad bool) *observe.Report {
	o := &s.observatory
	watches, totals := o.current()
	r := &observe.Report{
		PID: os.Getpid(), ImportedBytes: ipc.ImportedBytes(), Totals: totals,
		Communicators: []observe.Communicator{}, Failed: map[string]uint64{},
	}
	for i, busy := range updateAll(watches, abroad) {
		w := watches[i]
		w.mu.Lock()
		c, ended := w.describeLocked(), w.ended
		w.mu.Unlock()
		if r.Totals.Merge(c.Totals); !ended {
			c.Busy = busy
			r.Communicators = append(r.Communicators, c)
		}
	}
	r.UptimeSeconds = time.Since(started).Seconds()
	lookAtProcesses(r.Communicators)
	r.Processes, r.Joins = s.joins()

	o.mu.Lock()
	defer o.mu.Unlock()
	r.Metrics, r.Failures = o.metrics, append([]observe.Communicator{}, o.failures...)
	maps.Copy(r.Failed, o.failed)
	return r
}

func (s *Server) joins() (processes int, joins []observe.Join) {
	s.mu.Lock()
	defer s.mu.Unlock()
	joins = []observe.Join{}
	for _, f := range s.forming {
		missing := f.missing()
		joins = append(joins, observe.Join{
			Name: fault.Plain(f.first.name()), Size: len(f.members), Missing: missing, Reason: fmt.Sprint(missing, " not joined yet"),
		})
	}
	slices.SortFunc(joins, func(a, b observe.Join) int { return cmp.Compare(a.Name, b.Name) })
	for session := range s.sessions {
		if !session.watches.Load() {
			processes++
		}
	}
	return processes, joins
}

// describeLocked leaves the processes to lookAtProcesses.
func (w *watch) describeLocked() observe.Communicator {
	c := observe.Communicator{
		ID: w.id, Job: w.job, Name: w.name(), AgeSeconds: time.Since(w.formed).Seconds(),
		Error: w.failure, Deadlock: w.deadlock, Totals: observe.Totals{},
	}
	for rank := range w.accounts {
		a := &w.accounts[rank]
		if a.far != nil {
			c.Ranks = append(c.Ranks, *a.far)
			continue
		}
		r := observe.Rank{Rank: rank, PID: a.pid, Totals: observe.Totals{}, Pending: w.atDesksLocked(rank), LastCalls: a.ledger.Last(lastCalls)}
		r.InFlight, r.Pending = len(r.Pending)+a.inFlight, append(r.Pending, a.pending...)
		for i, tally := range a.finished {
			r.Totals.Add(observe.Paths[i], observe.Count(tally))
		}
		for way, path := range shortcutPaths {
			r.Totals.Add(path, observe.Count(a.ledger.Shortcuts[way]))
		}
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
		c.Totals.Merge(r.Totals)
		c.Ranks = append(c.Ranks, r)
	}
	return c
}

// lookAtProcesses adds what the kernel knows of the ranks.
func lookAtProcesses(all []observe.Communicator) {
	stats := map[int][]byte{}
	for _, c := range all {
		for i := range c.Ranks {
			r := &c.Ranks[i]
			if r.State == observe.Left || r.Node != "" {
				continue
			}
			stat, known := stats[r.PID]
			if !known {
				stat, _ = os.ReadFile(fmt.Sprintf("/proc/%d/stat", r.PID))
				stats[r.PID] = stat
			}
			// It begins "pid (command) state".
			if first, last := bytes.IndexByte(stat, '('), bytes.LastIndexByte(stat, ')'); first >= 0 && last > first && last+2 < len(stat) {
				if r.Command = fault.Plain(string(stat[first+1 : last])); stat[last+2] == 'T' || stat[last+2] == 't' {
					r.State = observe.Stopped
				}
			}
		}
	}
}

var codeNames = map[fault.Code]string{
	fault.Arg: "arg", fault.Mismatch: "mismatch", fault.PeerLost: "peer_lost", fault.Timeout: "timeout", fault.Aborted: "aborted",
	fault.Sidecar: "sidecar", fault.CUDA: "cuda", fault.System: "system", fault.Unsupported: "unsupported", fault.Internal: "internal",
}

// noteFailure belongs to the communicator's goroutine, and comes while its parts are still there.
func (w *watch) noteFailure(err *fault.Error) {
	// The failure may be a bug that has left the parts in no state to be described, and must still be told.
	defer func() {
		if cause := recover(); cause != nil {
			w.c.log.Error("panic", "cause", cause)
		}
	}()
	w.update()
	c, o := w.markFailed(err), w.home
	o.mu.Lock()
	o.failed[cmp.Or(codeNames[err.Code], "other")]++
	o.failures = append(o.failures[max(0, len(o.failures)+1-keptFailures):], c)
	o.mu.Unlock()
	if slices.ContainsFunc(c.Ranks, func(r observe.Rank) bool { return r.InFlight > 0 }) {
		logLastCalls(w.c.log, c.Ranks)
	}
}

func (w *watch) markFailed(err *fault.Error) observe.Communicator {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.failure = fault.Plain(err.Text)
	if t := w.home.tracer.Load(); t != nil {
		t.unfinishedLocked(w)
		t.add(observe.Event{Kind: observe.Failure, Communicator: w.id, Detail: w.failure, End: t.now()})
	}
	return w.describeLocked()
}
