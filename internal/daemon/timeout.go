package daemon

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/shm"
)

// checkWaits returns an error if a rank waits for one that has left, or has waited for longer than
// its own timeout, or is in a deadlock. A part's clock starts when something begins to wait for it, and again with each piece.
func (c *communicator) checkWaits() *fault.Error {
	// A failure is due anyway. One of a later operation would cut short the reprieve of an earlier one.
	if c.spread != nil && c.spread.reprieve.failure != nil {
		return nil
	}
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
	if c.spread != nil {
		c.spread.sendCredits()
	}
	if err := c.deserterOfOthers(); err != nil {
		return err
	}
	if c.advanced {
		c.advanced = false
		c.board.Pulse.Add(1)
	}

	var overdue, slowest *part
	var longest time.Duration
	stalled := false
	for _, m := range c.local {
		if len(m.parts) == 0 {
			continue
		}
		timeout, now := m.timeout(), m.runningTime.now(m.mailbox)
		for _, p := range m.parts {
			if peer := c.deserter(p); peer != nil {
				return peer.deserted(p)
			}
			stalled = c.timeWait(p, now) || stalled
			waited := p.clock.elapsed
			if waited == 0 {
				continue
			}
			longest = max(longest, waited)
			if timeout != 0 && waited >= timeout && p.outwaits(overdue) && holdupOf(p).exists() {
				overdue = p
			}
			if p.isSlow() && c.warnings.isNews(p) && p.outwaits(slowest) && holdupOf(p).exists() {
				slowest = p
			}
		}
	}
	if stalled || c.stalled {
		c.server.stalls.publish(c, c.waits())
	}
	c.stalled = stalled
	if err := c.checkDeadlock(longest); err != nil {
		return err
	}
	if s := c.spread; s != nil {
		// It takes the other nodes to say who is missing.
		if overdue == nil && slowest == nil {
			s.inquiries.forWaits = inquiry{}
		} else if !s.informed(&s.inquiries.forWaits) {
			return nil
		}
	}
	if overdue != nil {
		return c.timedOut(overdue)
	}
	if slowest != nil {
		c.warnOf(slowest)
	}
	return nil
}

func (c *communicator) timedOut(p *part) *fault.Error {
	label := p.Label()
	if p.IsMessage() {
		label = fmt.Sprintf("rank %d's %s", p.member.rank, label)
	}
	return fault.New(fault.Timeout, "%s timed out after %v: %s", label, p.member.timeout(), c.explainWait(p, c.server.stalls.cycleThrough(waitOf(p))))
}

func (m *member) deserted(p *part) *fault.Error {
	if p.IsMessage() {
		return fault.New(fault.PeerLost, "%v exited or freed the communicator without matching rank %d's %s", m, p.member.rank, p.Label())
	}
	return fault.New(fault.PeerLost, "%v exited or freed the communicator without calling %s", m, p.Label())
}

// outwaits reports whether p has waited for longer than another part, which may be nil.
func (p *part) outwaits(other *part) bool {
	return other == nil || cmp.Or(p.clock.since.Compare(other.clock.since), p.member.rank-other.member.rank, cmp.Compare(p.Sequence, other.Sequence)) < 0
}

func (p *part) unmatched() bool {
	return p.IsMessage() && p.Message.Verb != collectives.Peeks && !p.Message.Verb.OneSided() && p.operation == nil && !p.outcome.Cancelled &&
		(p.message == nil || p.message.receiver == nil && (p.message.far == nil || !p.message.far.matched))
}

func (p *part) awaitsSignal() bool { return p.Message.Verb == collectives.AwaitsSignal && p.reached() }

// deserter returns a departed rank without which a part cannot finish, or nil. A request
// that nobody waits for may still be cancelled, and a probe has not looked until it is reached.
func (c *communicator) deserter(p *part) *member {
	if left := c.left; left != nil && !p.IsMessage() {
		if left.far == nil && p.operation.parts[left.place] == nil || left.far != nil && p.Sequence > left.collectives {
			return left
		}
	}
	if !p.handoff.flags.Awaited.Load() || p.Message.Verb == collectives.Probes && !p.reached() {
		return nil
	}
	return c.departedPeer(p)
}

// departedPeer returns the rank that a message or a wait for a signal needs, if that has left; or nil.
func (c *communicator) departedPeer(p *part) *member {
	if c.left == nil || !p.unmatched() && !p.awaitsSignal() || p.Message.Peer < 0 || !c.members[p.Message.Peer].departed {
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

// explainWait names the ranks that a part waits for, and the deadlock or else the likely reasons.
func (c *communicator) explainWait(p *part, deadlock cycle) string {
	var reasons []string
	h := holdupOf(p)
	slices.Sort(h.late)
	switch {
	case p.awaitsSignal():
		reasons = []string{fmt.Sprintf("%v has not signalled often enough", h.absent)}
	case p.unmatched() && p.recorded():
		reasons = []string{fmt.Sprintf("%v has not run the %s that fits, which must be recorded too, as its number %d with this peer and tag",
			h.absent, [...]string{"receive", "send"}[p.Message.Verb.Side()], p.Pairing)}
	case h.anyone:
		reasons = []string{"no rank has sent a message that fits"}
	case p.unmatched():
		reasons = []string{fmt.Sprintf("%v never called a %s that fits", h.absent, [...]string{"receive", "send"}[p.Message.Verb.Side()])}
	default:
		reasons = c.explainAbsence(h.absent, p.Sequence)
	}
	if slices.ContainsFunc(h.absent, func(rank int) bool { return rank != p.member.rank && c.members[rank].hasSiblings }) {
		reasons = append(reasons, "ranks in one process need a thread each, or one thread must make their calls inside a group")
	}

	switch {
	case len(h.late) > 0 && deadlock != nil:
		reasons = append(reasons, fmt.Sprintf("%v called it, but the stream has not got there", h.late))
	case len(h.late) > 0:
		reasons = append(reasons, fault.Late(h.late))
	case len(h.stuck) > 0:
		reasons = append(reasons, fmt.Sprintf("%v did not copy its staged buffer: the process is stopped, or the copy is held up. %s", h.stuck, fault.Hazards))
	}
	if len(h.silent) > 0 {
		reasons = append(reasons, fmt.Sprintf("the sidecar of %v does not answer: it is frozen or inside a long operation, or the link is cut", h.silent))
	} else if len(reasons) == 0 && h.crossing {
		reasons = []string{"it has been called, but its data has not crossed the network: that is too slow, or a rank on another node is stopped"}
	}
	if deadlock != nil {
		return fmt.Sprintf("%s. %v", strings.Join(reasons, "; "), deadlock)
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
