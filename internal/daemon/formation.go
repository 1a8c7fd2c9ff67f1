package daemon

import (
	"cmp"
	"fmt"
	"time"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/internal/wire"
	"github.com/commsvc/commsvc/shm"
)

type groupName struct {
	name     string
	launched bool
	parent   uint64
}

// formation is a communicator that some ranks have yet to join.
type formation struct {
	name    groupName
	members []*member // by rank
	first   *member
	arrived int
	warned  bool
	// For a shrink: the parent, and at the end the old number of each rank.
	shrinks   *communicator
	survivors []int32
}

func (s *session) join(request uint64, join *wire.Join, fd int) *fault.Error {
	rank, size := int(join.GetRank()), int(join.GetSize())
	if size > collectives.MaxRanks || rank < 0 || rank >= size || len(join.GetName()) > wire.MaxName || s.members[join.GetMember()] != nil {
		return fault.New(fault.Arg, "the sidecar refuses a malformed join, as rank %d of %d", rank, size)
	}
	m := &member{session: s, id: join.GetMember(), rank: rank, joinRequest: request, cpus: join.GetCpus(), quota: int(join.GetQuota())}
	if err := cmp.Or(s.checkMembers(), m.configure(join.GetTimeoutNs(), join.GetTitle())); err != nil {
		return err
	}
	segment, err := shm.Map(fd, shm.SizeOf[wire.Mailbox]())
	if err != nil {
		return fault.New(fault.System, "the sidecar cannot map the rank's mailbox: %v", err)
	}
	m.segment, m.mailbox = segment, shm.View[wire.Mailbox](segment)
	old := s.members[join.GetShrinks()]
	if s.members[m.id] = m; join.GetShrinks() != 0 {
		return s.server.shrink(old, m)
	}
	return s.server.gather(groupName{string(join.GetName()), join.GetLaunched(), join.GetParent()}, m, size)
}

// gather adds a member to the formation of that name, and starts the communicator if it is the last.
func (s *Server) gather(name groupName, m *member, size int) *fault.Error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.isRetired() && name.parent == 0 {
		return errRetired
	}
	f := s.forming[name]
	if f == nil {
		f = &formation{name: name, members: make([]*member, size), first: m}
		s.forming[name] = f
	}
	var conflict *fault.Error
	if size != len(f.members) {
		conflict = fault.New(fault.Mismatch, "the ranks disagree on the size: %v has %d, %v has %d", f.first, len(f.members), m, size)
	} else if rival := f.members[m.rank]; rival != nil {
		conflict = fault.New(fault.Mismatch, "rank %d has joined twice, from %s and %s: is another job using the name?",
			m.rank, rival.session.who, m.session.who)
	}
	if conflict != nil {
		s.dissolveLocked(f, conflict)
		return conflict
	}

	f.members[m.rank], m.formation = m, f
	if f.arrived++; f.arrived == size {
		s.startLocked(f)
	} else {
		s.timeJoinLocked(m)
	}
	return nil
}

// timeJoinLocked starts the clock of a member that must wait for others.
func (s *Server) timeJoinLocked(m *member) {
	timeout := m.timeout()
	if timeout == 0 {
		return
	}
	after := func(wait time.Duration, act func(*formation)) *time.Timer {
		return time.AfterFunc(wait, func() {
			s.mu.Lock()
			defer s.mu.Unlock()
			if m.formation != nil {
				act(m.formation)
			}
		})
	}
	slow := min(timeout/2, slowWait)
	m.joinTimers = []*time.Timer{
		after(slow, func(f *formation) {
			if !f.warned {
				what := map[bool]string{false: "join", true: "shrink"}[f.shrinks != nil]
				m.warn(fmt.Sprintf("the %s has waited %v of %v for %v", what, slow, timeout, f.missing()))
			}
			f.warned = true
		}),
		after(timeout, func(f *formation) {
			if f.shrinks != nil {
				s.excludeLocked(f.shrinks, f.missing()...)
				return
			}
			s.dissolveLocked(f, fault.New(fault.Timeout, "%v did not join within %v; "+
				"ranks must give the same name and reach the same sidecar (see COMMSVC_SOCKET)", f.missing(), timeout))
		}),
	}
}

func (m *member) endJoinLocked() {
	for _, timer := range m.joinTimers {
		timer.Stop()
	}
	m.formation, m.joinTimers = nil, nil
}

// endLocked frees the formation's name, and returns the members that it had.
func (s *Server) endLocked(f *formation) []*member {
	if f.shrinks == nil {
		delete(s.forming, f.name)
	}
	var present []*member
	for _, m := range f.members {
		if m == nil {
			continue
		}
		m.endJoinLocked()
		present = append(present, m)
	}
	return present
}

func (s *Server) dissolveLocked(f *formation, cause *fault.Error) {
	s.log.Warn("a join failed", "error", cause.Text)
	for _, m := range s.endLocked(f) {
		m.session.answer(m.joinRequest, cause)
	}
}

func (s *Server) startLocked(f *formation) {
	board, err := shm.Create("board", wire.BoardBytes(len(f.members)))
	if err != nil {
		s.dissolveLocked(f, fault.New(fault.System, "the sidecar %v", err))
		return
	}
	s.lastNumber++
	s.communicators++
	ranksPace, ownPace := paces(f.members, len(s.sessions))
	c := newCommunicator(s.endLocked(f), board, s.gpus.newExecutor(), ownPace, s.log.With("communicator", s.lastNumber))
	c.server, c.number = s, s.lastNumber
	s.observeLocked(c, f.name.parent)
	local := map[*session][]int32{}
	for _, m := range c.members {
		local[m.session] = append(local[m.session], int32(m.rank))
	}
	for _, m := range c.members {
		m.communicator, m.hasSiblings = c, len(local[m.session]) > 1
		joined := &wire.Joined{Communicator: s.lastNumber, LocalRanks: local[m.session], Pace: uint32(ranksPace), Survivors: f.survivors}
		m.session.send(&wire.Reply{Id: m.joinRequest, Joined: joined}, board.FD())
	}
	s.running.Go(func() {
		c.run()
		// Under the lock, because depart rings the board's bell.
		s.mu.Lock()
		defer s.mu.Unlock()
		board.Close()
		s.communicators--
	})
}

// depart ends a membership, at whatever stage it is.
func (s *Server) depart(d departure) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if d.communicator != nil {
		d.communicator.announce(d)
		s.excludeLocked(d.communicator, d.rank)
		return
	}
	if d.formation != nil && d.formation.shrinks != nil {
		s.quitShrinkLocked(d.member)
	} else if d.formation != nil {
		cause := fault.New(fault.Aborted, "%v gave up the join", d.member)
		if d.lost {
			cause = fault.New(fault.PeerLost, "%v exited during the join", d.member)
		}
		s.dissolveLocked(d.formation, cause)
	}
	d.complete()
}
