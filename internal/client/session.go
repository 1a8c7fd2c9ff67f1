package client

import (
	"fmt"
	"sync"
	"time"

	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/internal/wire"
	"github.com/commsvc/commsvc/ipc"
	"github.com/commsvc/commsvc/shm"
)

const (
	// A sidecar that leaves a ping unanswered for this long is frozen.
	pingLimit = 2 * time.Second
	// exitLag is how long a sidecar may outlive its socket, where the kernel cannot report its exit.
	exitLag = 500 * time.Millisecond
)

// session is the process's connection to one sidecar. It lasts as long as its communicators.
type session struct {
	p       *Process
	conn    *wire.Conn
	path    string // of the socket
	exports ipc.Exports
	// gone is closed when the sidecar can no longer touch this process's memory.
	gone       chan struct{}
	closed     chan struct{}
	probing    sync.Map // the limits of the probes under way
	unkillable sync.Once

	// Guarded by p.mu.
	members  int
	retired  bool                 // the sidecar, which takes no more joins
	siblings map[uint64]*siblings // by the sidecar's communicator number

	mu      sync.Mutex
	lastID  uint64
	waiting map[uint64]chan answer
}

// answer is a reply with its descriptor, which the receiver must close.
type answer struct {
	*wire.Reply
	fd int
}

func newSession(p *Process, conn *wire.Conn, path string) *session {
	s := &session{
		p: p, conn: conn, path: path,
		gone: make(chan struct{}), closed: make(chan struct{}),
		siblings: map[uint64]*siblings{}, waiting: map[uint64]chan answer{},
	}
	s.exports.Heap = &p.heap
	s.exports.Withdraw = func(region uint32) {
		_ = conn.Send(&wire.Request{Body: &wire.Request_Unshare{Unshare: &wire.Unshare{Region: region}}}, wire.NoFD)
	}
	s.closeOnFork(true)
	go s.listen()
	return s
}

// closeOnFork keeps a child from holding the connection open, where the sidecar cannot watch the process itself.
func (s *session) closeOnFork(closes bool) {
	if tell := s.p.env.CloseOnFork; tell != nil {
		tell(s.conn.FD(), closes)
	}
}

// listen delivers what the sidecar says. It makes no driver call, so nothing can block it.
func (s *session) listen() {
	for {
		a := answer{Reply: &wire.Reply{}}
		var err error
		if a.fd, err = s.conn.Receive(a.Reply); err != nil {
			break
		}
		s.deliver(a)
	}
	select {
	case <-s.closed:
	default:
		// First, since the application may exit as soon as it has the error.
		wire.Sweep(s.path)
	}
	s.lose(fault.New(fault.Sidecar, "the sidecar (pid %d) has died or was stopped; join again to start a new one", s.conn.PID))

	var lag <-chan time.Time
	if s.conn.Exited() == nil {
		lag = time.After(exitLag)
	}
	select {
	case <-s.conn.Exited():
	case <-lag:
	case <-s.closed:
	}
	close(s.gone)
}

func (s *session) isGone() bool {
	select {
	case <-s.gone:
		return true
	default:
		return false
	}
}

func (s *session) deliver(a answer) {
	if a.GetId() == 0 || a.GetRetired() {
		s.takeNews(a.Reply)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if reply := s.waiting[a.GetId()]; reply != nil {
		delete(s.waiting, a.GetId())
		reply <- a
	} else {
		wire.CloseFD(a.fd)
	}
}

func (s *session) takeNews(news *wire.Reply) {
	p := s.p
	p.mu.Lock()
	defer p.mu.Unlock()
	switch c := p.comms[news.GetMember()]; {
	case news.GetRetired():
		if s.retired = true; p.session == s {
			p.session = nil
		}
	case c == nil || c.session != s:
	case news.GetFailure() != nil:
		c.failLocked(news.GetFailure().Err())
	case news.GetTruncated():
		c.takeTruncationsLocked()
	case news.GetWarning() != "":
		c.warn(news.GetWarning())
	}
}

// lose fails every communicator of the session. The next join gets a new session.
func (s *session) lose(err *fault.Error) {
	s.p.mu.Lock()
	defer s.p.mu.Unlock()
	if s.p.session == s {
		s.p.session = nil
	}
	var lost []*Comm
	for _, c := range s.p.comms {
		// A join that a retired sidecar has not answered is made again.
		if c.session == s && (!s.retired || c.joined || c.parent != nil) {
			lost = append(lost, c)
		}
	}
	s.p.failAllLocked(lost, err, nil)
}

// ask sends a request. The caller must call forget when it no longer waits for the reply.
func (s *session) ask(request *wire.Request, fd int) (reply <-chan answer, forget func()) {
	replies := make(chan answer, 1)
	s.mu.Lock()
	s.lastID++
	request.Id = s.lastID
	s.waiting[request.GetId()] = replies
	s.mu.Unlock()
	if err := s.conn.Send(request, fd); err != nil {
		s.lose(fault.New(fault.Sidecar, "the sidecar (pid %d) cannot be reached: %v", s.conn.PID, err))
	}
	return replies, func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		delete(s.waiting, request.GetId())
		if len(replies) > 0 {
			wire.CloseFD((<-replies).fd)
		}
	}
}

// askWithin sends a request that has no descriptor either way, and reports whether the sidecar has
// answered or ended within the limit. It counts ticks, so time that this process spends stopped
// is not held against the sidecar.
func (s *session) askWithin(request *wire.Request, limit time.Duration) bool {
	reply, forget := s.ask(request, wire.NoFD)
	defer forget()
	for range limit / shm.Tick {
		select {
		case <-reply:
			return true
		case <-s.gone:
			return true
		case <-time.After(shm.Tick):
		}
	}
	return false
}

// probe finds out, in the background, whether the sidecar is frozen, and kills it if so. Only its
// exit makes it safe to release the operations that it has claimed.
func (s *session) probe(limit time.Duration) {
	if _, probing := s.probing.LoadOrStore(limit, true); probing {
		return
	}
	go func() {
		defer s.probing.Delete(limit)
		if s.askWithin(&wire.Request{Body: &wire.Request_Ping{Ping: &wire.Ping{}}}, limit) {
			return
		}
		s.lose(fault.New(fault.Timeout, "the sidecar (pid %d) is frozen; join again to start a new one", s.conn.PID))
		if err := s.conn.Kill(); err != nil {
			s.unkillable.Do(func() {
				s.p.env.Print(fmt.Sprintf("commsvc: cannot kill the frozen sidecar (%v); "+
					"streams whose buffers it is using stay blocked until it resumes or exits", err))
			})
		}
	}()
}

// detachLocked ends one communicator's use of the session, and the session with the last.
func (s *session) detachLocked() {
	if s.members--; s.members > 0 {
		return
	}
	if s.p.session == s {
		s.p.session = nil
	}
	close(s.closed)
	s.exports.Close()
	s.closeOnFork(false)
	s.conn.Close()
}
