package progress

import (
	"cmp"
	"slices"
	"time"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/daemon/monitor"
	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/internal/layout"
	"github.com/commsvc/commsvc/internal/observe"
)

// shownPending is how many of each rank's pending operations a report has.
const shownPending = 4

// reporter describes a communicator to package monitor.
type reporter struct{ c *Communicator }

func subjectOf(c *Communicator, config Config) monitor.Subject {
	s := monitor.Subject{
		Source: reporter{c}, ID: config.ID, Parent: config.Parent, Ranks: make([]monitor.Rank, len(c.Members)),
		HostPath: &c.Segment.Host, Reuse: &c.Segment.Reuse, Log: c.sidecar.Log,
	}
	for rank, m := range c.Members {
		if s.Ranks[rank].Node = m.Node; m.Session != nil {
			s.Ranks[rank] = monitor.Rank{PID: m.Session.PID, Recorder: &m.Mailbox.FlightRecorder}
		}
	}
	return s
}

func (r reporter) Name() string                { return r.c.name() }
func (r reporter) Wake()                       { r.c.ringLoudly() }
func (r reporter) RemoteRanks() []observe.Rank { return r.c.Network.RemoteRanks() }

func (r reporter) Deadlock() string {
	if w := &r.c.watchdog; w.stalled {
		if cycle := w.graph.CycleThrough(w.waits()...); cycle != nil {
			return cycle.String()
		}
	}
	return ""
}

func (r reporter) RankState(rank int) monitor.RankState {
	m := r.c.Members[rank]
	state := monitor.RankState{Finished: m.finished, InFlight: len(m.parts)}
	for _, p := range oldestParts(m) {
		awaited, reason := r.whyPending(p)
		shown := observe.Pending{Operation: p.Label(), Bytes: bytesOf(p), WaitsFor: monitor.WaitsFor(awaited), Reason: reason}
		if !p.IsMessage() && p.Reached() && p.operation.Transfer != nil {
			shown.Collective = p.Sequence
		}
		if p.clock.Started() {
			shown.WaitedSeconds = time.Since(p.clock.ReadySince).Seconds()
		}
		state.Pending = append(state.Pending, shown)
	}
	return state
}

// oldestParts returns a member's first few parts, beginning with those that a stream has reached.
func oldestParts(m *Member) (oldest []*Part) {
	for _, p := range m.parts {
		at, _ := slices.BinarySearchFunc(oldest, p, func(a, b *Part) int {
			return cmp.Or(trueFirst(a.Reached(), b.Reached()), cmp.Compare(a.Sequence, b.Sequence), cmp.Compare(a.index, b.index))
		})
		oldest = slices.Insert(oldest, at, p)
		oldest = oldest[:min(len(oldest), shownPending)]
	}
	return oldest
}

func (r reporter) whyPending(p *Part) (awaited fault.Ranks, reason string) {
	if !p.Reached() {
		return nil, "its own stream has not got there"
	}
	holdup := r.c.holdupOf(p)
	return holdup.Brief(p.Member.Rank, len(r.c.Members))
}

func (r reporter) Unfinished(rank int) (all []monitor.Operation) {
	for _, p := range r.c.Members[rank].parts {
		o := traceOf(p)
		if !p.Reached() {
			o.Reached = o.Called
		}
		_, reason := r.whyPending(p)
		o.Detail = p.Label() + ": " + reason
		all = append(all, o)
	}
	return all
}

// tally counts a part that has finished, and adds it to the trace if one is running.
func tally(p *Part) {
	if p.outcome.Cancelled || p.Message.Verb == collectives.Peeks {
		return
	}
	m := p.Member
	if m.finished[pathOf(p)].Add(bytesOf(p)); !m.watch.Tracing() {
		return
	}
	traced, o := traceOf(p), p.operation
	// A part that moves no data only waits. So does the receive of a kept message, which arrives as soon as it can.
	if traced.OnlyWaited = o == nil || o.message != nil && o.message.Sender == nil; !traced.OnlyWaited {
		traced.AllReached = lastReached(o)
	}
	m.watch.Finished(traced)
}

func lastReached(o *Operation) monitor.Moment {
	if o.allReached == 0 {
		for p := range o.Present {
			if p.submission != nil {
				o.allReached = max(o.allReached, p.submission.reachedAt)
			}
		}
	}
	return o.allReached
}

func traceOf(p *Part) monitor.Operation {
	o := monitor.Operation{
		Rank: p.Member.Rank, Sequence: p.Sequence, Bytes: bytesOf(p), Path: pathOf(p), Called: p.submission.calledAt, Reached: p.submission.reachedAt,
	}
	if p.IsMessage() {
		o.Name, o.Detail = p.Message.Verb.String(), p.Label()
	} else {
		o.Name = p.Call.Kind.String()
	}
	return o
}

func pathOf(p *Part) monitor.Path {
	switch {
	case p.Places[0].Route > layout.Direct || p.Places[1].Route > layout.Direct:
		return monitor.Staged
	case p.outcome.ByRanks:
		return monitor.DevicePath
	case p.outcome.OnGPU:
		return monitor.OnGPU
	}
	return monitor.OnCPU
}

// bytesOf returns the length of a part's longer buffer, or of a received message.
func bytesOf(p *Part) uint64 {
	if p.Message.Verb == collectives.Receives && p.outcome.Found.Verb != 0 {
		return min(p.Message.Bytes, p.outcome.Found.Bytes)
	}
	in, _, _ := p.Buffers[collectives.Send].Blocks.Measure()
	out, _, _ := p.Buffers[collectives.Recv].Blocks.Measure()
	return max(in, out)
}
