package daemon

import (
	"fmt"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/internal/wire"
	"github.com/commsvc/commsvc/ipc"
)

// backlog bounds the replies, and the slow requests, that can wait for one client. Each of its members may have
// news at the same moment.
const backlog = 3 * mostMembers

// session is one client process.
type session struct {
	server  *Server
	number  uint64
	conn    *wire.Conn
	imports ipc.Imports
	outbox  chan outgoing
	// slow runs the requests that call the driver, in order, while pings and joins go on.
	slow chan func()
	// These two belong to that goroutine.
	shares     shares
	assemblies map[uint32]*ipc.Assembly
	// members belongs to the goroutine of serve.
	members map[uint64]*member
	// who names the process, from its greeting on.
	who string
	// keptBytes is what its pools cost.
	keptBytes atomic.Int64
	// watches says that it has come only to observe.
	watches atomic.Bool

	mu              sync.Mutex
	greeted, closed bool
}

type outgoing struct {
	reply *wire.Reply
	fd    int
}

func newSession(server *Server, conn *wire.Conn) *session {
	return &session{
		server: server, conn: conn, members: map[uint64]*member{}, assemblies: map[uint32]*ipc.Assembly{},
		outbox: make(chan outgoing, backlog), slow: make(chan func(), backlog),
	}
}

// serve returns when the client has gone and all that it shared is given up.
func (s *session) serve() {
	var helpers sync.WaitGroup
	helpers.Go(func() {
		for out := range s.outbox {
			// The client may have gone with its Leave still unread, so an error must not end the input.
			_ = s.conn.Send(out.reply, out.fd)
			wire.CloseFD(out.fd)
		}
	})
	helpers.Go(func() {
		for task := range s.slow {
			task()
		}
	})

	for greeted := s.greet(); greeted; {
		var request wire.Request
		fd, err := s.conn.Receive(&request)
		if err != nil {
			break
		}
		s.handle(&request, fd)
		wire.CloseFD(fd)
	}

	for _, m := range s.members {
		s.server.depart(departure{member: m, lost: true})
	}
	s.conn.Close()
	s.silence()
	close(s.outbox)
	close(s.slow)
	helpers.Wait()
	for region := range s.assemblies {
		s.unshare(region)
	}
	s.imports.Close()
}

// silence drops all that is sent from now on.
func (s *session) silence() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.closed = true
}

func (s *session) greet() bool {
	var request wire.Request
	fd, err := s.conn.ReceiveWithin(&request, greetingLimit)
	wire.CloseFD(fd)
	if err != nil {
		return false
	}
	reply := &wire.Reply{Id: request.GetId()}
	if version := request.GetHello().GetVersion(); version != wire.Version {
		older := map[bool]string{true: "library", false: "sidecar"}[version < wire.Version]
		reply.Failure = wire.NewFailure(fault.New(fault.Sidecar,
			"the library speaks protocol %d and the sidecar %d: upgrade the %s", version, wire.Version, older))
	} else if err := s.checkConnections(); err != nil {
		reply.Failure = wire.NewFailure(err)
	}
	switch own := int(request.GetHello().GetPid()); {
	case s.conn.PID == 0:
		s.who = fmt.Sprintf("pid %d in another container", own)
	case own != 0 && own != s.conn.PID:
		s.who = fmt.Sprintf("pid %d, or %d in its container", s.conn.PID, own)
	default:
		s.who = fmt.Sprintf("pid %d", s.conn.PID)
	}
	// Under the lock, because the news of a retirement must not come before the greeting.
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.greeted = !s.server.isRetired(); !s.greeted {
		return false
	}
	return s.conn.Send(reply, wire.NoFD) == nil && reply.GetFailure() == nil
}

func (s *session) handle(request *wire.Request, fd int) {
	id := request.GetId()
	switch body := request.GetBody().(type) {
	case *wire.Request_Ping:
		s.send(&wire.Reply{Id: id, Status: s.server.status()}, wire.NoFD)
	case *wire.Request_Join:
		if err := s.join(id, body.Join, fd); err != nil {
			s.answer(id, err)
		}
	case *wire.Request_Observe:
		if err := s.observe(id, body.Observe.GetTrace()); err != nil {
			s.answer(id, err)
		}
	case *wire.Request_Leave:
		m := s.members[body.Leave.GetMember()]
		if m == nil {
			s.answer(id, nil)
			return
		}
		delete(s.members, m.id)
		s.server.depart(departure{member: m, request: id})
	case *wire.Request_CheckRoom:
		s.answer(id, s.checkRoom(int(body.CheckRoom.GetMembers())))
	case *wire.Request_Wake:
		if c := s.communicatorOf(body.Wake.GetMember()); c != nil {
			c.wake()
		}
	case *wire.Request_Configure:
		s.answer(id, s.members[body.Configure.GetMember()].configure(body.Configure.GetTimeoutNs(), body.Configure.GetWarns(), body.Configure.GetTitle()))
	case *wire.Request_Borrow:
		if !s.lend(id, body.Borrow) {
			s.answer(id, fault.New(fault.PeerLost, "rank %d no longer shares its buffer", body.Borrow.GetRank()))
		}
	case *wire.Request_OpenGpu:
		s.slow <- func() {
			_, err := s.server.gpus.open(body.OpenGpu.GetUuid())
			s.answer(id, err)
		}
	case *wire.Request_Share:
		fd := duplicate(fd)
		s.slow <- func() {
			defer wire.CloseFD(fd)
			err := s.shares.add(body.Share.GetRegion(), body.Share.GetSize())
			if err == nil {
				err = s.share(body.Share, fd)
			}
			if err != nil {
				s.unshare(body.Share.GetRegion())
			}
			if err != nil && err.Code == fault.CUDA {
				s.server.checkGPUs()
			}
			s.answer(id, err)
		}
	case *wire.Request_Unshare:
		s.slow <- func() {
			s.unshare(body.Unshare.GetRegion())
			s.answer(id, nil)
		}
	default:
		s.answer(id, fault.New(fault.Unsupported, "the sidecar does not know this request: upgrade it"))
	}
}

// communicatorOf returns that of one of the session's members, or nil.
func (s *session) communicatorOf(member uint64) *communicator {
	s.server.mu.Lock()
	defer s.server.mu.Unlock()
	if m := s.members[member]; m != nil {
		return m.communicator
	}
	return nil
}

// answer replies to a request, unless it wants no reply.
func (s *session) answer(request uint64, err *fault.Error) {
	if request == 0 {
		return
	}
	reply := &wire.Reply{Id: request, Retired: err == errRetired}
	if err != nil {
		reply.Failure = wire.NewFailure(err)
	}
	s.send(reply, wire.NoFD)
}

// send queues a message with a copy of fd. It never blocks: a client that does not read is dropped.
func (s *session) send(reply *wire.Reply, fd int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed || !s.greeted {
		return
	}
	fd = duplicate(fd)
	select {
	case s.outbox <- outgoing{reply, fd}:
	default:
		wire.CloseFD(fd)
		s.conn.Close()
	}
}

// duplicate returns NoFD for NoFD and on failure, which whoever needs the descriptor reports.
func duplicate(fd int) int {
	if fd != wire.NoFD {
		fd, _ = unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
	}
	return fd
}
