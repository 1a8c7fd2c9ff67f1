package monitor

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/commsvc/commsvc/internal/observe"
)

// mostEvents bounds what a trace holds for a reader that lags, to some tens of MiB.
const mostEvents = 1 << 17

// Moment is a time since the sidecar's start. It is 0 for what happened while no trace ran.
type Moment time.Duration

func now() Moment { return Moment(time.Since(started)) }

// Operation is one rank's part in an operation, for a trace.
type Operation struct {
	Rank            int
	Name, Detail    string
	Sequence, Bytes uint64
	Path            Path
	// The rank Called it, the rank's stream Reached it, and then the streams of all its ranks had.
	Called, Reached, AllReached Moment
	// OnlyWaited says that the operation ended as soon as it could, so AllReached is the time of its end.
	OnlyWaited bool
}

// Tracing reports whether a trace is running.
func (w *Watch) Tracing() bool { return w.monitor.Tracing() }

// Now reads the clock only while a trace is running.
func (w *Watch) Now() Moment {
	if !w.Tracing() {
		return 0
	}
	return now()
}

// Finished adds an operation to the trace, if one is running.
func (w *Watch) Finished(o Operation) {
	if t := w.monitor.tracer.Load(); t != nil {
		e := t.eventOf(observe.Operation, w, &o)
		if e.Path, e.AllReady = observe.Paths[o.Path], e.End; !o.OnlyWaited {
			e.AllReady = max(e.Start, t.since(o.AllReached))
		}
		t.add(e)
	}
}

// tracer collects the events of the one trace that is running.
type tracer struct {
	start Moment
	// ending asks the communicators for their unfinished operations.
	ending atomic.Bool

	mu    sync.Mutex
	batch observe.Batch
}

func (t *tracer) since(m Moment) time.Duration { return time.Duration(max(m-t.start, 0)) }

func (t *tracer) now() time.Duration { return t.since(now()) }

func (t *tracer) add(e observe.Event) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if len(t.batch.Events) < mostEvents || e.Kind == observe.Member || e.Kind == observe.Failure {
		t.batch.Events = append(t.batch.Events, e)
	} else {
		t.batch.Dropped++
	}
}

// take exchanges the events so far for the memory of a batch that has been sent.
func (t *tracer) take(spent observe.Batch) (batch observe.Batch) {
	t.mu.Lock()
	defer t.mu.Unlock()
	batch, t.batch = t.batch, observe.Batch{Events: spent.Events[:0]}
	return batch
}

func (t *tracer) eventOf(kind observe.EventKind, w *Watch, o *Operation) observe.Event {
	return observe.Event{
		Kind: kind, Communicator: w.id.Load(), Rank: o.Rank, Name: o.Name, Detail: o.Detail, Sequence: o.Sequence, Bytes: o.Bytes,
		Called: t.since(o.Called), Start: t.since(o.Reached), End: t.now(),
	}
}

// addUnfinishedLocked belongs to the communicator's goroutine. It tells of each communicator only once.
func (t *tracer) addUnfinishedLocked(w *Watch) {
	t.sampleLocked(w)
	for rank, a := range w.localLocked {
		if a.sample.closed {
			continue
		}
		a.sample.closed = true
		for _, o := range w.subject.Unfinished(rank) {
			t.add(t.eventOf(observe.Unfinished, w, &o))
		}
		for i := range a.sample.calls {
			t.endSighting(w, rank, &a.sample.calls[i])
		}
	}
}

// sampleAll samples the flight recorders of every communicator.
func (m *Monitor) sampleAll(t *tracer) {
	watches, _ := m.current()
	for _, w := range watches {
		w.mu.Lock()
		t.sampleLocked(w)
		w.mu.Unlock()
	}
}
