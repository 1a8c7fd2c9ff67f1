package daemon

import (
	"slices"

	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/internal/wire"
)

// A shrink is a formation with a place for each rank of its parent. It is complete when every place is
// filled, or is that of a rank that is out. The server's lock guards it all.

var errLeftOut = fault.New(fault.Timeout, "the other ranks have gone on without it, because it gave up a shrink or came too late for one")

// shrink puts a member in the place of one that its process has in another communicator.
func (s *Server) shrink(old, m *member) *fault.Error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if old == nil || old.communicator == nil {
		return fault.New(fault.Arg, "the sidecar refuses a malformed shrink")
	}
	if old.out {
		return errLeftOut
	}
	parent := old.communicator
	f := parent.shrinkingLocked()
	if f.members[old.rank] != nil {
		return fault.New(fault.Arg, "another thread is shrinking it already")
	}
	m.rank = old.rank
	f.members[m.rank], m.formation = m, f
	parent.spread.voteLocked(ranks{m.rank}, nil)
	if s.advanceShrinkLocked(parent); m.formation != nil {
		s.timeJoinLocked(m)
	}
	return nil
}

func (c *communicator) shrinkingLocked() *formation {
	if c.shrinking == nil {
		c.shrinking = &formation{shrinks: c, members: make([]*member, len(c.members))}
	}
	return c.shrinking
}

// exclude lets a communicator's shrinks go on without a rank that every node learns is gone.
func (s *Server) exclude(parent *communicator, rank int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.excludeLocked(parent, rank)
}

func (s *Server) excludeLocked(parent *communicator, out ...int) {
	for _, rank := range out {
		parent.members[rank].out = true
	}
	s.advanceShrinkLocked(parent)
}

// stopAwaitingLocked is excludeLocked for what only this node knows.
func (s *Server) stopAwaitingLocked(parent *communicator, out ranks) {
	parent.spread.voteLocked(nil, out)
	s.excludeLocked(parent, out...)
}

func (s *Server) advanceShrinkLocked(parent *communicator) {
	f := parent.shrinking
	if f == nil || len(f.missing()) > 0 {
		return
	}
	// Other nodes cannot tell whether a rank had called before it went out.
	survivors := ranksWhere(len(f.members), func(rank int) bool {
		return f.members[rank] != nil && (parent.spread == nil || !parent.members[rank].out)
	})
	if len(survivors) == 0 || parent.members[survivors[0]].far == nil {
		s.decideLocked(parent, survivors)
	}
}

// decideLocked ends the shrink, and starts the survivors' communicator if some are here.
func (s *Server) decideLocked(parent *communicator, survivors ranks) {
	f, spread := parent.shrinkingLocked(), parent.spread
	parent.shrinking = nil
	if spread != nil {
		number := len(spread.decisions)
		spread.decisions = append(spread.decisions, numbersOf(survivors))
		spread.tellAllLocked(&wire.Note{Body: &wire.Note_Decision{Decision: &wire.Decision{Shrinks: uint32(number), Survivors: numbersOf(survivors)}}})
		f.placement = spread.shrunk(number, numbersOf(survivors))
	}
	called, here := f.members, false
	f.members = nil
	for rank, m := range called {
		if m != nil && m.far != nil {
			m = nil
		}
		switch _, survives := slices.BinarySearch(survivors, rank); {
		case !survives:
			if parent.members[rank].out = true; m != nil {
				m.endJoinLocked()
				m.session.answer(m.joinRequest, errLeftOut)
			}
		// Other nodes count on a rank of this one even if it has gone since it called.
		case m != nil || f.placement != nil:
			if here = here || parent.members[rank].far == nil; m != nil {
				m.rank = len(f.members)
			}
			f.members, f.survivors = append(f.members, m), append(f.survivors, int32(rank))
		}
	}
	if here {
		s.startLocked(f)
	}
}

// quitShrinkLocked takes out a member that has died or given up while it waited.
func (s *Server) quitShrinkLocked(m *member) {
	f := m.formation
	f.members[m.rank] = nil
	m.endJoinLocked()
	s.stopAwaitingLocked(f.shrinks, ranks{m.rank})
}
