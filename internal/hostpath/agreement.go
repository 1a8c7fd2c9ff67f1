package hostpath

// The first step of a collective also decides whether it runs here, and all ranks must decide alike. It does if every rank
// sees every other's header Offered, twice. A rank that has waited too long first shows Withdrawing, and withdraws only
// if it then still finds a rank that has not offered. That rank's offer comes later, so whoever sees the offer also sees
// the Withdrawing at its second look.
//
// The runs of persistent collectives are outside the call order, and the ranks may start them in different orders. A rank
// withdraws a run, by the same rule, as soon as some peer has come to anything else. The sidecar then matches them.

import (
	"github.com/commsvc/commsvc/internal/layout"
	"github.com/commsvc/commsvc/shm"
)

// turn is a collective's place among the rank's others.
type turn struct {
	sequence uint64
	// A run of a persistent collective has its recording's sequence number. It was started after the collective numbered `after`.
	isRun bool
	after uint64
}

// runBit sets the numbers of runs apart from sequence numbers. A header still has the state of two steps ago, which may be
// an earlier run's, so a run's number also has the step, modulo runSteps.
const runBit, runSteps = 1 << 60, 4

// numberOf returns the number under which the ranks offer a collective in the next step.
func (s *steps) numberOf(t turn) uint64 {
	if t.isRun {
		return runBit + t.sequence*runSteps + s.count%runSteps
	}
	return t.sequence
}

// agree reports whether every rank runs the collective here. Otherwise none does. The rank's header has been filled in.
func (s *steps) agree(c *collective, t turn) bool {
	p, number := s.path, s.numberOf(t)
	offered := number*layout.Phases + layout.Offered
	// The rank does not read its header back, since that would take the cache line from the others.
	s.publish(number, layout.Offered)
	backoff, alertAt, longestSleep := p.backoff(), firstAlert, shm.Tick
	if t.isRun {
		longestSleep = shortestNap // a peer that offers something else wakes nobody
	}
	for looks, peer := min(p.size-1, 2), 0; looks > 0; {
		if peer == p.size {
			looks, peer = looks-1, 0
			continue
		}
		header := s.nextHeader(peer)
		if peer == p.rank {
			peer++
			continue
		}
		if p.pace.Sees(&header.State, offered) {
			if header.Shape != c.shape || header.Length != c.length && !c.varies {
				return s.withdraw(t)
			}
			// A peer whose call differs may have withdrawn it meanwhile, and be writing its next.
			if header.State.Load() == offered {
				peer++
			}
			continue
		}
		hopeless := func() bool { return p.peer(peer).Left.Load() || p.stopped() || s.isElsewhere(peer, t) }
		seen := p.stepDoorbell.Await(func() bool { return header.State.Load() == offered || hopeless() || p.hurried() }, &backoff, longestSleep)
		if !seen && backoff.Waited() > alertAt {
			alertAt *= 2
			p.alertDeferring()
		}
		switch {
		case !seen && backoff.Waited() > p.patience, seen && (t.isRun || p.hurried()) && header.State.Load() != offered:
			if s.mayWithdraw(number, peer, &backoff) {
				return s.withdraw(t)
			}
			looks, peer = min(p.size-1, 2), 0
		// A peer that has run this collective here may have submitted the next, so its header is read last.
		case seen && !t.isRun && header.State.Load() != offered && hopeless() && header.State.Load() != offered:
			return s.withdraw(t)
		}
	}
	s.count++
	return true
}

// isElsewhere reports whether a peer has given a collective to the sidecar. For a run, it is only a sign that the peer will
// not offer that soon.
func (s *steps) isElsewhere(peer int, t turn) bool {
	submitted := s.path.peer(peer).LastSubmitted.Load()
	if !t.isRun {
		return submitted >= t.sequence
	}
	switch state := s.nextHeader(peer).State.Load(); {
	case submitted > t.after || s.path.awaitsRun.Load():
		return true
	case state%layout.Phases != layout.Offered:
		return false
	case state/layout.Phases < runBit:
		return state/layout.Phases > t.after
	default:
		return state/layout.Phases%runSteps == s.count%runSteps && state/layout.Phases != s.numberOf(t)
	}
}

// mayWithdraw is false if every rank has offered, because one of them may have seen that and gone on. But once the
// communicator has failed, a peer that is Withdrawing may be so for ever.
func (s *steps) mayWithdraw(number uint64, awaited int, backoff *shm.Backoff) bool {
	p := s.path
	s.publish(number, layout.Withdrawing)
	for peer := range p.size {
		if state := s.nextHeader(peer).State.Load(); state/layout.Phases != number || state%layout.Phases == layout.Reached {
			return true
		}
	}
	s.publish(number, layout.Offered)
	stalled := func() bool { return s.nextHeader(awaited).State.Load() != number*layout.Phases+layout.Offered }
	if cause := p.checkStall(awaited, backoff, stalled); cause != nil {
		p.owner.Fail(cause)
		return stalled()
	}
	return false
}

// withdraw takes back the rank's offer, and returns false.
func (s *steps) withdraw(t turn) bool {
	s.nextHeader(s.path.rank).State.Store(0)
	s.divert(t)
	return false
}

// divert sends all ranks to the sidecar. For a run, the sidecar does that once it has this rank's part.
func (s *steps) divert(t turn) {
	if !t.isRun {
		s.path.showSubmitted(t.sequence)
	}
}
