package monitor

import (
	"fmt"
	"time"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/internal/layout"
	"github.com/commsvc/commsvc/internal/observe"
)

// A call on the host path never reaches the sidecar and reads no clock. All that an observer sees of such calls is in
// the rank's flight recorder, and sampling that is the only way to time them.

// onHostPathLocked describes the calls that a rank has on the host path now.
func (w *Watch) onHostPathLocked(rank int) []observe.Pending {
	pending, a, size := []observe.Pending{}, &w.accounts[rank], len(w.accounts)
	if a.left || len(w.subject.HostPath.Ranks) == 0 {
		return pending
	}
	show := func(e *layout.Entry, isAwaited func(peer int) bool) {
		awaited, reason := fault.RanksWhere(size, isAwaited), "at the host shortcut"
		if len(awaited) > 0 {
			reason = fmt.Sprintf("%v: awaited %s", awaited, reason)
		}
		pending = append(pending, observe.Pending{Operation: e.Label(), Bytes: e.Bytes, Shortcut: true, WaitsFor: WaitsFor(awaited), Reason: reason})
	}
	if e := a.recorder.Collective; !e.Empty() {
		show(&e, func(peer int) bool { return peer != rank && w.lagsLocked(peer, rank, &e) })
	}
	for _, e := range a.recorder.Messages {
		if !e.Empty() {
			show(&e, func(peer int) bool { return peer == int(e.Peer) || e.Peer == collectives.AnySource && peer != rank })
		}
	}
	return pending
}

// lagsLocked reports whether a peer has yet to come to a rank's shared-memory collective, or to its current chunk.
func (w *Watch) lagsLocked(peer, rank int, e *layout.Entry) bool {
	// Every run of a recorded collective has the same number.
	if recorder := w.accounts[peer].recorder; recorder == nil || recorder.Collective.Sequence < e.Sequence || e.Way == layout.Recorded && recorder.Collective != *e {
		return true
	}
	return w.subject.HostPath.LastStep(peer) < w.subject.HostPath.LastStep(rank)
}

// sample is what a trace last saw of a rank's flight recorder.
type sample struct {
	by    *tracer
	at    time.Duration
	name  string
	tally layout.Tally
	calls [3]sighting
	// closed says that the trace has the rank's unfinished operations.
	closed bool
}

// sighting is a call that has been seen on the host path, with the times of the first and last samples that had it.
type sighting struct {
	layout.Entry
	first, last time.Duration
}

func (t *tracer) sampleLocked(w *Watch) {
	now, formed, name := t.now(), Moment(w.formed.Sub(started)), w.subject.Name()
	isFirstRank := true
	for rank, a := range w.localLocked {
		s, fresh := &a.sample, a.sample.by != t
		if fresh {
			if *s = (sample{by: t, at: t.since(formed), tally: a.recorder.Earlier}); formed < t.start {
				s.tally = a.recorder.HostPath
			}
		}
		if fresh || isFirstRank && name != s.name {
			s.name = name
			t.add(observe.Event{Kind: observe.Member, Communicator: w.id.Load(), Rank: rank, PID: a.pid, Name: name})
		}
		tally := a.recorder.HostPath
		// A rank may be between the two stores of a tally, so its bytes wait for its next operation.
		if more := observe.Count(tally).Since(observe.Count(s.tally)); more.Operations > 0 {
			s.tally = tally
			t.add(observe.Event{
				Kind: observe.Shortcuts, Communicator: w.id.Load(), Rank: rank, Path: observe.HostShortcut, Detail: a.recorder.History(1),
				Operations: more.Operations, Bytes: more.Bytes, Start: s.at, End: now,
			})
		}
		for i, e := range [...]layout.Entry{a.recorder.Collective, a.recorder.Messages[0], a.recorder.Messages[1]} {
			if a.left {
				e.Clear()
			}
			if e != s.calls[i].Entry {
				t.endSighting(w, rank, &s.calls[i])
				s.calls[i] = sighting{Entry: e, first: now}
			}
			s.calls[i].last = now
		}
		s.at, isFirstRank = now, false
	}
}

// endSighting adds an event for a call that has been in more than one sample.
func (t *tracer) endSighting(w *Watch, rank int, s *sighting) {
	if !s.Empty() && s.last > s.first {
		t.add(observe.Event{
			Kind: observe.Wait, Communicator: w.id.Load(), Rank: rank, Path: observe.HostShortcut,
			Name: s.Name(), Detail: s.Label(), Sequence: s.Sequence, Bytes: s.Bytes, Start: s.first, End: s.last,
		})
	}
	*s = sighting{}
}
