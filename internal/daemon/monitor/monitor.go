// Package monitor is what observers see of a sidecar: the reports for `commsvc top` and the metrics, and traces.
//
// Each communicator has a Watch. Observers read the ranks' flight recorders through the Watch themselves. For the
// rest they ask the communicator's goroutine, which answers between two polls by copying plain data into the Watch.
// So that goroutine counts without locks or atomics, and reads the clock only while a trace runs.
//
// Locks are taken in the order observers.mu, Watch.mu, Monitor.mu, tracer.mu.
package monitor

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
)

const (
	// updateLimit is how long a report waits for a communicator that is inside an operation.
	updateLimit  = 500 * time.Millisecond
	keptFailures = 8
)

var started = time.Now()

// Monitor holds the Watches of a sidecar, and what outlives their communicators.
type Monitor struct {
	census    func(*observe.Report)
	tracer    atomic.Pointer[tracer]
	observers observers

	mu       sync.Mutex
	watches  map[uint64]*Watch
	ended    observe.Totals
	failures []observe.Communicator
	failed   map[string]uint64
	metrics  string
}

// New returns a monitor. `census` fills in the fields of a report that belong to no communicator.
func New(census func(*observe.Report)) *Monitor {
	return &Monitor{census: census, watches: map[uint64]*Watch{}, ended: observe.Totals{}, failed: map[string]uint64{}}
}

// SetMetrics says where the metrics are served, or why they are not, for reports.
func (m *Monitor) SetMetrics(state string) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.metrics = fault.Plain(state)
}

// Tracing reports whether a trace is running.
func (m *Monitor) Tracing() bool { return m.tracer.Load() != nil }

func (m *Monitor) add(w *Watch) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if parent := m.watches[w.subject.Parent]; parent != nil {
		w.job = parent.job
	}
	m.watches[w.subject.ID] = w
}

func (m *Monitor) remove(w *Watch, totals observe.Totals) {
	m.mu.Lock()
	defer m.mu.Unlock()
	delete(m.watches, w.subject.ID)
	m.ended.Merge(totals)
}

var codeNames = map[fault.Code]string{
	fault.Arg: "arg", fault.Mismatch: "mismatch", fault.PeerLost: "peer_lost", fault.Timeout: "timeout", fault.Aborted: "aborted",
	fault.Sidecar: "sidecar", fault.CUDA: "cuda", fault.System: "system", fault.Unsupported: "unsupported", fault.Internal: "internal",
}

func (m *Monitor) addFailure(code fault.Code, c observe.Communicator) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.failed[cmp.Or(codeNames[code], "other")]++
	m.failures = append(m.failures[max(0, len(m.failures)+1-keptFailures):], c)
}

// current returns the Watches in the order of their forming, and the totals of the communicators that have ended.
func (m *Monitor) current() ([]*Watch, observe.Totals) {
	m.mu.Lock()
	defer m.mu.Unlock()
	byID := func(a, b *Watch) int { return cmp.Compare(a.id.Load(), b.id.Load()) }
	return slices.SortedFunc(maps.Values(m.watches), byID), maps.Clone(m.ended)
}

// updateAll reports for each communicator whether it was too busy to answer.
func updateAll(watches []*Watch, scope Scope) (busy []bool) {
	ctx, cancel := context.WithTimeout(context.Background(), updateLimit)
	defer cancel()
	var answers []<-chan struct{}
	for _, w := range watches {
		answers = append(answers, w.ask(scope))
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

// Report describes the sidecar, without asking other nodes. It waits for no communicator for long.
func (m *Monitor) Report() *observe.Report { return m.report(ThisNode) }

func (m *Monitor) report(scope Scope) *observe.Report {
	watches, totals := m.current()
	r := &observe.Report{PID: os.Getpid(), Totals: totals, Communicators: []observe.Communicator{}}
	for i, busy := range updateAll(watches, scope) {
		if c, ended := watches[i].describe(r.Totals); !ended {
			c.Busy = busy
			r.Communicators = append(r.Communicators, c)
		}
	}
	r.UptimeSeconds = time.Since(started).Seconds()
	addProcessStates(r.Communicators...)
	m.census(r)

	m.mu.Lock()
	defer m.mu.Unlock()
	r.Metrics, r.Failures, r.Failed = m.metrics, append([]observe.Communicator{}, m.failures...), maps.Clone(m.failed)
	return r
}

// addProcessStates adds what the kernel knows of the ranks of this node.
func addProcessStates(all ...observe.Communicator) {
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
			// The file begins "pid (command) state".
			if first, last := bytes.IndexByte(stat, '('), bytes.LastIndexByte(stat, ')'); first >= 0 && last > first && last+2 < len(stat) {
				if r.Command = fault.Plain(string(stat[first+1 : last])); stat[last+2] == 'T' || stat[last+2] == 't' {
					r.State = observe.Stopped
				}
			}
		}
	}
}
