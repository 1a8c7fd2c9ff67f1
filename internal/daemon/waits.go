package daemon

import (
	"cmp"
	"slices"
	"time"

	"github.com/commsvc/commsvc/collectives"
)

// wait is an operation that a rank's stream has reached, and that other ranks hold up. It is a copy,
// so any goroutine may read it.
type wait struct {
	member *member
	label  string
	stream uint64
	// It has lasted from `since` at least until `seen`.
	since, seen time.Time
	// awaited says that a stream or a caller is held until it ends, which a bare request is not.
	awaited bool
	// holdsStream says that its stream has been held in it for long enough to be suspect.
	holdsStream bool
	holdup
}

// holdup is the ranks that keep an operation from finishing.
type holdup struct {
	absent ranks // have not called it, or not started their recording
	late   ranks // have called it, but their streams have not got there
	stuck  ranks // owe a copy of a staged buffer
	silent ranks // are on other nodes, and nothing recent is known of them
	// crossing says that the operation waits for another node, whatever is known of its ranks.
	crossing bool
	// anyone says that it is a receive or a probe that any rank could end.
	anyone bool
	// lateOn has the stream of each late rank.
	lateOn []uint64
}

func (h holdup) exists() bool {
	return h.anyone || h.crossing || len(h.absent)+len(h.late)+len(h.stuck) > 0
}

// holdupOf finds nobody for a part that only waits for its turn.
func holdupOf(p *part) (h holdup) {
	var others []*part
	c := p.member.watch.c
	switch {
	case p.unmatched() && p.Message.Peer == collectives.AnySource:
		h.anyone = true
	case p.awaitsSignal(), p.unmatched():
		h.absent = ranks{int(p.Message.Peer)}
	case p.message != nil:
		others = []*part{p.message.sender, p.message.receiver}
		if g := p.message; g.far != nil && g.kept == nil && (!g.far.ready || !g.far.pulled && g.sender != nil) {
			h.late, h.lateOn = ranks{int(map[bool]int32{true: p.Message.Peer, false: g.sent.Peer}[g.sender != nil])}, []uint64{0}
		}
	case p.IsMessage() && p.operation != nil:
		others = p.operation.parts
	case p.operation != nil:
		others = p.operation.parts
		for rank, m := range c.members {
			if m.far != nil {
				h.add(rank, m.far.current(), p.Sequence, p.recorded())
			} else if others[m.place] == nil {
				h.absent = append(h.absent, rank)
			}
		}
	}
	h.crossing = p.operation != nil && p.operation.crossing != nil || p.message != nil && p.message.far != nil && p.message.kept == nil
	for _, other := range others {
		switch {
		case other == nil:
		case other.owesErrand():
			h.stuck = slices.Compact(append(h.stuck, other.member.rank))
		case !other.readyFor(p.piece()):
			h.late, h.lateOn = append(h.late, other.member.rank), append(h.lateOn, other.Stream)
		}
	}
	return h
}

// mostWaits is how many of one rank's waits are told.
const mostWaits = 8

// waits returns who waits for whom: by rank, those waits that a check has seen, awaited and old ones first.
// Only the communicator's goroutine may call it.
func (c *communicator) waits() (waits []wait) {
	for _, m := range c.local {
		var seen []*part
		for _, p := range m.parts {
			if !p.waitingSince.IsZero() {
				seen = append(seen, p)
			}
		}
		slices.SortFunc(seen, func(a, b *part) int {
			return cmp.Or(a.casualness()-b.casualness(), a.waitingSince.Compare(b.waitingSince), cmp.Compare(a.Sequence, b.Sequence))
		})
		for i, end := 0, len(waits)+mostWaits; i < len(seen) && len(waits) < end; i++ {
			if w := waitOf(seen[i]); w.exists() {
				waits = append(waits, w)
			}
		}
	}
	return waits
}

func waitOf(p *part) wait {
	return wait{
		member: p.member, label: p.Label(), stream: p.Stream, since: p.waitingSince, seen: p.member.watch.c.checked,
		awaited: p.casualness() == 0, holdsStream: p.handoff.flags.HoldsStream.Load() && p.clock.elapsed >= suspectWait, holdup: holdupOf(p),
	}
}

// casualness is 0 if something is held until the part ends, and otherwise 1.
func (p *part) casualness() int {
	if p.handoff.flags.CurrentWait() != 0 {
		return 0
	}
	return 1
}
