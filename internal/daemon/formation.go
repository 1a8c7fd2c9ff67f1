package daemon

import (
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
}

func (s *session) join(request uint64, join *wire.Join, fd int) *fault.Error {
	rank, size := int(join.GetRank()), int(join.GetSize())
	if size > collectives.MaxRanks || rank < 0 || rank >= size || join.GetTimeoutNs() < 0 ||
		len(join.GetName()) > wire.MaxName || s.members[join.GetMember()] != nil {
		return fault.New(fault.Arg, "the sidecar refuses a malformed join, as rank %d of %d", rank, size)
	}
	segment, err := shm.Map(fd, shm.SizeOf[wire.Mailbox]())
	if err != nil {
		return fault.New(fault.System, "the sidecar cannot map the rank's mailbox: %v", err)
	}
	m := &member{
		session: s, id: join.GetMember(), rank: rank, timeout: time.Duration(join.GetTimeoutNs()),
		segment: segment, mailbox: shm.View[wire.Mailbox](segment), joinRequest: request,
		cpus: join.GetCpus(), quota: int(join.GetQuota()),
	}
	s.members[m.id] = m
	return s.server.gather(groupName{string(join.GetName()), join.GetLaunched(), join.GetParent()}, m, size)
}

// gather adds a member to the formation of that name, and starts the communicator if it is the last.
func (s *Server) gather(name groupName, m *member, size int) *fault.Error {
	s.mu.Lock()
	defer s.mu.Unlock()
	f := s.forming[name]
	if f == nil {
		f = &formation{name: name, members: make([]*member, size), first: m}
		s.forming[name] = f
	}
	var conflict *fault.Error
	if size != len(f.members) {
		conflict = fault.New(fault.Mismatch, "the ranks disagree on the size: %v has %d, %v has %d", f.first, len(f.members), m, size)
	} else if rival := f.members[m.rank]; rival != nil {
		conflict = fault.New(fault.Mismatch, "rank %d has joined twice, from pid %d and pid %d: is another job using the name?",
			m.rank, rival.session.conn.PID, m.session.conn.PID)
	}
	if conflict != nil {
		s.dissolveLocked(f, conflict)
		return conflict
	}

	f.members[m.rank], m.formation = m, f
	if f.arrived++; f.arrived == size {
		s.startLocked(f)
	} else if m.timeout != 0 {
		m.joinTimer = time.AfterFunc(m.timeout, func() { s.expire(m) })
	}
	return nil
}

func (s *Server) expire(m *member) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if f := m.formation; f != nil {
		missing := ranksWhere(len(f.members), func(rank int) bool { return f.members[rank] == nil })
		s.dissolveLocked(f, fault.New(fault.Timeout, "%v did not join within %v; "+
			"ranks must give the same name and reach the same sidecar (see COMMSVC_SOCKET)", missing, m.timeout))
	}
}

// endLocked frees the formation's name, and returns the members that it had.
func (s *Server) endLocked(f *formation) []*member {
	delete(s.forming, f.name)
	var present []*member
	for _, m := range f.members {
		if m == nil {
			continue
		}
		if m.formation = nil; m.joinTimer != nil {
			m.joinTimer.Stop()
		}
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
	s.observeLocked(c, f.name.parent)
	local := map[*session][]int32{}
	for _, m := range c.members {
		local[m.session] = append(local[m.session], int32(m.rank))
	}
	for _, m := range c.members {
		m.communicator = c
		joined := &wire.Joined{Communicator: s.lastNumber, LocalRanks: local[m.session], Pace: uint32(ranksPace)}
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
		return
	}
	if d.formation != nil {
		cause := fault.New(fault.Aborted, "%v gave up the join", d.member)
		if d.lost {
			cause = fault.New(fault.PeerLost, "%v exited during the join", d.member)
		}
		s.dissolveLocked(d.formation, cause)
	}
	d.complete()
}
