package daemon

import (
	"slices"

	"github.com/commsvc/commsvc/internal/fault"
)

// A shrink is a formation with a place for each rank of its parent. It is complete when every place is
// filled, or is that of a rank that is out. The server's lock guards it all.

// shrink puts a member in the place of one that its process has in another communicator.
func (s *Server) shrink(old, m *member) *fault.Error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if old == nil || old.communicator == nil {
		return fault.New(fault.Arg, "the sidecar refuses a malformed shrink")
	}
	if old.out {
		return fault.New(fault.Timeout, "the other ranks have gone on without it, because it gave up a shrink or came too late for one")
	}
	parent := old.communicator
	if parent.shrinking == nil {
		parent.shrinking = &formation{shrinks: parent, members: make([]*member, len(parent.members))}
	}
	f := parent.shrinking
	if f.members[old.rank] != nil {
		return fault.New(fault.Arg, "another thread is shrinking it already")
	}
	m.rank = old.rank
	f.members[m.rank], m.formation = m, f
	if s.advanceShrinkLocked(parent); m.formation != nil {
		s.timeJoinLocked(m)
	}
	return nil
}

// missing returns the ranks that a formation waits for.
func (f *formation) missing() ranks {
	return ranksWhere(len(f.members), func(rank int) bool {
		return f.members[rank] == nil && (f.shrinks == nil || !f.shrinks.members[rank].out)
	})
}

// excludeLocked lets a communicator's shrinks go on without some of its ranks.
func (s *Server) excludeLocked(parent *communicator, out ...int) {
	for _, rank := range out {
		parent.members[rank].out = true
	}
	s.advanceShrinkLocked(parent)
}

func (s *Server) advanceShrinkLocked(parent *communicator) {
	f := parent.shrinking
	if f == nil || len(f.missing()) > 0 {
		return
	}
	parent.shrinking = nil
	f.members = slices.DeleteFunc(f.members, func(m *member) bool { return m == nil })
	for rank, m := range f.members {
		f.survivors, m.rank = append(f.survivors, int32(m.rank)), rank
	}
	if len(f.members) > 0 {
		s.startLocked(f)
	}
}

// quitShrinkLocked takes out a member that has died or given up while it waited.
func (s *Server) quitShrinkLocked(m *member) {
	f := m.formation
	f.members[m.rank] = nil
	m.endJoinLocked()
	s.excludeLocked(f.shrinks, m.rank)
}
