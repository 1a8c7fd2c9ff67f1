package progress

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/daemon/diagnose"
	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/internal/wire"
)

// This file takes the snapshots on which package diagnose works.

func causeOf(p *Part) diagnose.Cause {
	switch verb := p.Message.Verb; {
	case verb == collectives.AwaitsSignal && p.Reached():
		return diagnose.Signal
	case !p.IsMessage() || verb == collectives.Peeks || verb.OneSided() || p.operation != nil || p.outcome.Cancelled:
	case p.message == nil || !p.message.Matched:
		return diagnose.Match
	}
	return diagnose.Peers
}

// holdupOf finds who keeps a part from finishing.
func (r *Roster) holdupOf(p *Part) diagnose.Holdup {
	h, msg := diagnose.Holdup{Cause: causeOf(p), Side: p.Message.Verb.Side(), Pairing: p.Pairing}, p.message
	awaitsRemoteEnd := msg != nil && msg.Remote != nil && msg.Kept == nil
	h.Internode = awaitsRemoteEnd || p.operation != nil && p.operation.Transfer != nil
	var others []*Part
	switch {
	case h.Cause == diagnose.Match && p.Message.Peer == collectives.AnySource:
		h.AnySource = true
	case h.Cause != diagnose.Peers:
		h.Absent = fault.Ranks{int(p.Message.Peer)}
	case msg != nil:
		if others = []*Part{msg.Sender, msg.Receiver}; !awaitsRemoteEnd {
			break
		}
		if stream, late := msg.Remote.Late(); late {
			h.Late = []diagnose.LateRank{{Rank: msg.From.Rank + msg.To.Rank - p.Member.Rank, Stream: stream}}
		}
	case p.operation != nil:
		if others = p.operation.Parts; !p.IsMessage() {
			r.addMissing(&h, p)
		}
	}
	// The operation that has the copy thread may be one that no running rank waits for.
	if o := p.operation; o != nil && o.queuedFor != nil && o.queuedFor.borrower != nil {
		for other := range o.queuedFor.borrower.Present {
			if owesCopy(other) {
				h.Stuck = slices.Compact(append(h.Stuck, other.Member.Rank))
			}
		}
	}
	for _, other := range others {
		switch {
		case other == nil:
		case owesCopy(other):
			h.Stuck = slices.Compact(append(h.Stuck, other.Member.Rank))
		case !other.readyFor(p.piece()):
			h.Late = append(h.Late, diagnose.LateRank{Rank: other.Member.Rank, Stream: other.lateStream()})
		case p.operation != nil && p.operation.offered && other.Member.runningTime.Stopped():
			h.Stopped = slices.Compact(append(h.Stopped, other.Member.Rank))
		}
	}
	return h
}

// lateStream returns the stream that has yet to reach a part, or 0. A graph need not be replayed on the stream that has captured it.
func (p *Part) lateStream() uint64 {
	if p.recorded() {
		return 0
	}
	return p.Stream
}

// addMissing adds the ranks that have no part on this node in p's collective, if they hold it up.
func (r *Roster) addMissing(h *diagnose.Holdup, p *Part) {
	for rank, m := range r.Members {
		if m.Remote != nil {
			status, _ := m.Remote.Status(p.clock.ReadySince)
			h.AddByStatus(rank, status, p.Sequence, p.recorded())
		} else if p.operation.Parts[m.Place] == nil {
			h.AddAbsent(rank, m.Collectives, p.Sequence)
		}
	}
}

// mostWaits is how many of one rank's waits are published.
const mostWaits = 8

// waits returns, by rank, the waits that a check has seen. The awaited and the old ones come first.
func (w *watchdog) waits() (waits []diagnose.Wait) {
	group := w.roster.group()
	for _, m := range w.roster.Local {
		seen := slices.DeleteFunc(slices.Clone(m.parts), func(p *Part) bool { return !p.clock.Started() })
		slices.SortFunc(seen, func(a, b *Part) int {
			return cmp.Or(trueFirst(isAwaited(a), isAwaited(b)), a.clock.ReadySince.Compare(b.clock.ReadySince), cmp.Compare(a.Sequence, b.Sequence))
		})
		for i, end := 0, len(waits)+mostWaits; i < len(seen) && len(waits) < end; i++ {
			if wait := w.waitOf(seen[i], group); wait.Exists() {
				waits = append(waits, wait)
			}
		}
	}
	return waits
}

// group returns who the ranks are, as far as this node knows.
func (r *Roster) group() *diagnose.Group {
	g := &diagnose.Group{Size: len(r.Members), Ranks: make(map[int]diagnose.Identity, len(r.Members))}
	for rank, m := range r.Members {
		g.Ranks[rank] = m.Identity
	}
	return g
}

func (w *watchdog) waitOf(p *Part, group *diagnose.Group) diagnose.Wait {
	m := p.Member
	wait := diagnose.Wait{
		Group: group, Rank: m.Rank, Waiter: fmt.Sprintf("%v of %s", m, wire.Title(m.Terms().Name)), Label: p.Label(),
		Stream: p.Stream, Since: p.clock.ReadySince, Seen: w.checked, Awaited: isAwaited(p),
		HoldsStream: p.submission.flags.HoldsStream.Load() && p.clock.Elapsed >= diagnose.SuspectAfter, Holdup: w.roster.holdupOf(p),
	}
	// That a rank of another node is late is known only as of that node's answer.
	for _, late := range wait.Late {
		if remote := w.roster.Members[late.Rank].Remote; remote != nil {
			if _, asOf := remote.Status(wait.Since); asOf.Before(wait.Seen) {
				wait.Seen = asOf
			}
		}
	}
	return wait
}

// isAwaited reports whether a stream or a caller is held until the part ends.
func isAwaited(p *Part) bool { return p.submission.flags.CurrentWait() != 0 }

// trueFirst is a comparison for sorting.
func trueFirst(a, b bool) int {
	switch {
	case a == b:
		return 0
	case a:
		return -1
	}
	return 1
}

// mostInStatus bounds each list of a rank's unfinished collectives.
const mostInStatus = 64

// Status tells how far a member of this node is with its collectives.
func (m *Member) Status() *wire.RankStatus {
	status := &wire.RankStatus{
		Rank: int32(m.Rank), Collectives: m.Collectives, Late: map[uint64]uint64{},
		Process: m.Identity.Process, Member: m.Identity.Member, HasSiblings: m.Identity.HasSiblings,
	}
	parts := slices.DeleteFunc(slices.Clone(m.parts), (*Part).IsMessage)
	slices.SortFunc(parts, func(a, b *Part) int { return cmp.Compare(a.Sequence, b.Sequence) })
	for _, p := range parts {
		switch isReady := p.readyFor(p.piece()) && !owesCopy(p); {
		case isReady && len(status.GetReady()) < mostInStatus:
			status.Ready = append(status.Ready, p.Sequence)
		case isReady || len(status.GetLate()) == mostInStatus:
		case p.Reached():
			status.Late[p.Sequence] = 0
		default:
			status.Late[p.Sequence] = p.Stream
		}
	}
	return status
}
