package daemon

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/shm"
)

// checkWaits returns an error if a rank waits for one that has left, or has waited for longer than
// its own timeout. A part's clock starts when its stream reaches it, and again with each piece.
func (c *communicator) checkWaits() *fault.Error {
	if c.left != nil {
		if o := c.gathering[c.left.collectives+1]; o != nil {
			return c.left.deserted(o.first)
		}
	}
	// With very many parts a check is slow, and must leave most of the time to the operations.
	if time.Since(c.checked) < max(shm.Tick/2, 10*c.checkCost) {
		return nil
	}
	c.checked = time.Now()
	defer func() { c.checkCost = time.Since(c.checked) }()
	for _, m := range c.members {
		var overdue *part
		for _, p := range m.parts {
			if peer := c.deserter(p); peer != nil {
				return peer.deserted(p)
			}
			if c.isOverdue(p) && (overdue == nil || p.waitedLongerThan(overdue)) {
				overdue = p
			}
		}
		if overdue != nil {
			label := overdue.Label()
			if overdue.IsMessage() {
				label = fmt.Sprintf("rank %d's %s", m.rank, label)
			}
			return fault.New(fault.Timeout, "%s timed out after %v: %s", label, m.timeout, c.explainWait(overdue))
		}
	}
	return nil
}

func (m *member) deserted(p *part) *fault.Error {
	if p.IsMessage() {
		return fault.New(fault.PeerLost, "%v exited or freed the communicator without matching rank %d's %s", m, p.member.rank, p.Label())
	}
	return fault.New(fault.PeerLost, "%v exited or freed the communicator without calling %s", m, p.Label())
}

func (p *part) waitedLongerThan(other *part) bool {
	return p.waitingSince.Before(other.waitingSince) || p.waitingSince.Equal(other.waitingSince) && p.Sequence < other.Sequence
}

func (p *part) unmatched() bool {
	return p.IsMessage() && p.Message.Verb != collectives.Peeks && !p.Message.Verb.OneSided() && p.operation == nil && !p.outcome.Cancelled &&
		(p.message == nil || p.message.receiver == nil)
}

func (p *part) awaitsSignal() bool { return p.Message.Verb == collectives.AwaitsSignal && p.reached() }

// deserter returns a departed rank without which a part cannot finish, or nil. A request
// that nobody waits for may still be cancelled, and a probe has not looked until it is reached.
func (c *communicator) deserter(p *part) *member {
	if c.left != nil && !p.IsMessage() && p.operation.parts[c.left.rank] == nil {
		return c.left
	}
	if c.left == nil || !p.unmatched() && !p.awaitsSignal() || p.Message.Peer < 0 || !c.members[p.Message.Peer].departed {
		return nil
	}
	if !p.handoff.flags.Awaited.Load() || p.Message.Verb == collectives.Probes && !p.reached() {
		return nil
	}
	return c.members[p.Message.Peer]
}

func (p *part) piece() uint32 {
	if p.operation == nil {
		return 0
	}
	return p.operation.piece
}

func (c *communicator) isOverdue(p *part) bool {
	if p.member.timeout == 0 || !p.readyFor(p.piece()) {
		return false
	}
	if p.waitingSince.IsZero() {
		p.waitingSince = c.checked
	}
	return c.checked.Sub(p.waitingSince) >= p.member.timeout && c.explainWait(p) != ""
}

// explainWait names the ranks that a part waits for, and the likely reasons. It is empty if the
// part only waits for its turn.
func (c *communicator) explainWait(p *part) string {
	var reasons []string
	var absent, late, stuck ranks
	var others []*part
	switch {
	case p.awaitsSignal():
		reasons = []string{fmt.Sprintf("rank %d has not signalled often enough", p.Message.Peer)}
	case p.unmatched() && p.recorded():
		reasons = []string{fmt.Sprintf("rank %d has not run the %s that fits, which must be recorded too, as its number %d with this peer and tag",
			p.Message.Peer, [...]string{"receive", "send"}[p.Message.Verb.Side()], p.Pairing)}
	case p.unmatched() && p.Message.Peer == collectives.AnySource:
		reasons = []string{"no rank has sent a message that fits"}
	case p.unmatched():
		absent = ranks{int(p.Message.Peer)}
		reasons = []string{fmt.Sprintf("%v never called a %s that fits", absent, [...]string{"receive", "send"}[p.Message.Verb.Side()])}
	case p.message != nil:
		others = []*part{p.message.sender, p.message.receiver}
	case p.operation != nil:
		others = p.operation.parts
		if absent = ranksWhere(len(others), func(rank int) bool { return others[rank] == nil }); len(absent) > 0 {
			reasons = c.explainAbsence(absent, p.Sequence)
		}
	}
	if slices.ContainsFunc(absent, func(rank int) bool { return rank != p.member.rank && c.sharesProcess(rank) }) {
		reasons = append(reasons, "ranks in one process need a thread each, or one thread must make their calls inside a group")
	}

	for _, other := range others {
		switch {
		case other == nil:
		case other.owesErrand():
			stuck = slices.Compact(append(stuck, other.member.rank))
		case !other.readyFor(p.piece()):
			late = slices.Compact(append(late, other.member.rank))
		}
	}
	const hazards = "While a CUDA stream waits, it also holds up streams on its hardware queue (set " +
		"CUDA_DEVICE_MAX_CONNECTIONS=32), cudaFree, and the first launch of a kernel (set CUDA_MODULE_LOADING=EAGER)"
	if len(late) > 0 {
		reasons = append(reasons, fmt.Sprintf("%v called it, but the stream has not got there: "+
			"it is behind long work, or behind another operation that waits. %s", late, hazards))
	} else if len(stuck) > 0 {
		reasons = append(reasons, fmt.Sprintf("%v did not copy its staged buffer: the process is stopped, or the copy is held up. %s", stuck, hazards))
	}
	return strings.Join(reasons, "; ")
}

// explainAbsence tells the ranks that have never called a collective from those that have recorded it.
func (c *communicator) explainAbsence(absent ranks, sequence uint64) (reasons []string) {
	for i, reason := range []string{"never called it", "recorded it, but did not start or replay it"} {
		these := slices.DeleteFunc(slices.Clone(absent), func(rank int) bool { return (c.members[rank].collectives >= sequence) != (i == 1) })
		if len(these) > 0 {
			reasons = append(reasons, fmt.Sprintf("%v %s", these, reason))
		}
	}
	return reasons
}

func (c *communicator) sharesProcess(rank int) bool {
	return slices.ContainsFunc(c.members, func(m *member) bool {
		return m.rank != rank && m.session == c.members[rank].session
	})
}
