// Package link connects a process to its sidecar. It finds or starts the sidecar, carries requests and their replies,
// passes on the sidecar's news and its loss, shares memory with it, rings its doorbell, and probes it when it is overdue.
//
// Each rank is a Member of one link. A process mostly has one link, but keeps an old one for as long as that has members.
//
// Connector.mu guards all the state of the package. It is never held during a wait or a call of the Handler, so a
// Handler may call any method that does not wait.
package link

import (
	"errors"
	"sync"
	"time"

	"github.com/commsvc/commsvc/internal/client/program"
	"github.com/commsvc/commsvc/internal/devicepath"
	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/internal/wire"
	"github.com/commsvc/commsvc/ipc"
	"github.com/commsvc/commsvc/shm"
)

// exitLag is how long a sidecar may outlive its socket, where the kernel cannot report its exit.
const exitLag = 500 * time.Millisecond

// Handler is given what the sidecar says unasked, by Member.ID. Its methods must not block, nor call the driver.
type Handler interface {
	// Failed fails communicators in one step. When a link is lost, they are all of its members.
	Failed(members []uint64, cause *fault.Error)
	// Truncated says that some receives of a member have been.
	Truncated(member uint64)
	Warned(member uint64, text string)
}

// Connector makes and keeps the links of a process.
type Connector struct {
	env     *program.Env
	heap    *ipc.Heap
	device  *devicepath.Process
	handler Handler
	// turn holds a token unless some thread is looking for the sidecar.
	turn chan struct{}

	mu         sync.Mutex
	current    *link // the link that new communicators use, or nil
	links      map[*link]bool
	lastMember uint64
}

// NewConnector returns a connector without a link.
func NewConnector(env *program.Env, heap *ipc.Heap, device *devicepath.Process, handler Handler) *Connector {
	c := &Connector{env: env, heap: heap, device: device, handler: handler, turn: make(chan struct{}, 1), links: map[*link]bool{}}
	c.turn <- struct{}{}
	return c
}

// link is the connection to one sidecar. It lasts as long as it has members.
type link struct {
	*Connector
	conn       *wire.Conn
	path       string // of the socket
	exports    ipc.Exports
	peers      *devicepath.Peers
	closed     chan struct{}
	probing    sync.Map // the limits of the probes under way
	unkillable sync.Once
	// receiving is held from reading a message until it has been delivered. It guards ended, and comes before mu.
	receiving sync.Mutex
	ended     bool

	// Guarded by mu.
	members     map[uint64]*Member
	retired     bool // the sidecar takes no more joins
	gone        bool // the sidecar can no longer touch this process's memory
	lastRequest uint64
	pending     map[uint64]pending // by request
	// joins counts all members so far. The sidecar has said, at roomAt, that it has room for them up to roomFor.
	joins, roomFor int
	roomAt         time.Time
}

// Answer is a reply with its descriptor, which the receiver must close.
type Answer struct {
	*wire.Reply
	FD  int
	err error
}

// pending is a request that waits for its answer. If it has a member, that member's failure ends the wait.
type pending struct {
	member *Member
	answer chan Answer
}

// errGone answers the requests that a sidecar has left behind.
var errGone = fault.New(fault.Sidecar, "the sidecar has ended")

// openLocked makes a new connection the current link.
func (c *Connector) openLocked(conn *wire.Conn, path string) {
	l := &link{Connector: c, conn: conn, path: path, closed: make(chan struct{}), members: map[uint64]*Member{}, pending: map[uint64]pending{}}
	l.exports.Heap = c.heap
	l.exports.Withdraw = func(region uint32) {
		_ = conn.Send(&wire.Request{Body: &wire.Request_Unshare{Unshare: &wire.Unshare{Region: region}}}, wire.NoFD)
	}
	l.peers = c.device.NewPeers(func(request *wire.Request) { _ = conn.Send(request, wire.NoFD) })
	l.closeOnFork(true)
	c.current, c.links[l] = l, true
	go l.listen()
}

func (l *link) closeLocked() {
	l.takeNoJoinsLocked()
	delete(l.links, l)
	close(l.closed)
	l.exports.Close()
	l.peers.Close()
	l.closeOnFork(false)
	l.conn.Close()
}

func (l *link) takeNoJoinsLocked() {
	if l.current == l {
		l.current = nil
	}
}

// closeOnFork keeps a child from holding the connection open, where the sidecar cannot watch the process itself.
func (l *link) closeOnFork(closes bool) {
	if tell := l.env.CloseOnFork; tell != nil {
		tell(l.conn.FD(), closes)
	}
}

// listen delivers what the sidecar says, and then its loss. It makes no driver call, so nothing can block it.
func (l *link) listen() {
	for open := true; open; {
		open = l.conn.AwaitInput() == nil && !l.receive()
	}
	select {
	case <-l.closed:
	default:
		// First, since the application may exit as soon as it has the error.
		wire.Sweep(l.path)
	}
	l.lose(fault.New(fault.Sidecar, "the sidecar (pid %d) has died or was stopped; join again to start a new one", l.conn.PID))

	var lag <-chan time.Time
	if l.conn.Exited() == nil {
		lag = time.After(exitLag)
	}
	select {
	case <-l.conn.Exited():
	case <-lag:
	case <-l.closed:
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.gone = true
	l.endHopelessLocked()
}

// receive delivers what has arrived, and reports whether the input has ended.
func (l *link) receive() (ended bool) {
	l.receiving.Lock()
	defer l.receiving.Unlock()
	for !l.ended {
		reply := &wire.Reply{}
		fd, err := l.conn.TryReceive(reply)
		if errors.Is(err, wire.ErrNoInput) {
			break
		}
		if l.ended = err != nil; !l.ended {
			l.deliver(Answer{Reply: reply, FD: fd})
		}
	}
	return l.ended
}

func (l *link) deliver(a Answer) {
	if a.GetMap() != nil || a.GetUnmap() != 0 {
		l.peers.Take(a.Reply, a.FD)
		return
	}
	l.mu.Lock()
	if a.GetRetired() {
		l.retired = true
		l.takeNoJoinsLocked()
	}
	if p, waits := l.pending[a.GetId()]; waits {
		delete(l.pending, a.GetId())
		p.answer <- a
	} else {
		wire.CloseFD(a.FD)
	}
	isNews := a.GetId() == 0 && !a.GetRetired() && l.members[a.GetMember()] != nil
	l.mu.Unlock()

	switch {
	case !isNews:
	case a.GetFailure() != nil:
		l.handler.Failed([]uint64{a.GetMember()}, a.GetFailure().Err())
	case a.GetTruncated():
		l.handler.Truncated(a.GetMember())
	case a.GetWarning() != "":
		l.handler.Warned(a.GetMember(), a.GetWarning())
	}
}

// lose fails every member of the link. The next join gets a new link.
func (l *link) lose(cause *fault.Error) {
	var lost []uint64
	l.mu.Lock()
	l.takeNoJoinsLocked()
	for id, m := range l.members {
		// A join that a retired sidecar has not answered is made again.
		if !l.retired || !m.mayRejoin {
			lost = append(lost, id)
		}
	}
	l.mu.Unlock()
	l.handler.Failed(lost, cause)
}

// endHopelessLocked answers, with an error, the requests whose member has failed or whose sidecar is gone.
func (l *link) endHopelessLocked() {
	for id, p := range l.pending {
		var err error
		switch m := p.member; {
		case m != nil && m.failure != nil:
			err = m.failure
		case !l.gone:
			continue
		case m != nil && m.mayRejoin && l.retired:
			err = ErrRetired
		default:
			err = errGone
		}
		delete(l.pending, id)
		p.answer <- Answer{FD: wire.NoFD, err: err}
	}
}

// send sends a request, and returns the wait for its answer. The member may be nil.
func (l *link) send(member *Member, request *wire.Request, fd int) call {
	answer := make(chan Answer, 1)
	l.mu.Lock()
	l.lastRequest++
	request.Id = l.lastRequest
	l.pending[request.GetId()] = pending{member, answer}
	l.mu.Unlock()
	l.write(request, fd)
	l.mu.Lock()
	l.endHopelessLocked()
	l.mu.Unlock()
	return call{l, request.GetId(), answer}
}

// write sends a request, or else fails every member.
func (l *link) write(request *wire.Request, fd int) {
	if err := l.conn.Send(request, fd); err != nil {
		l.lose(fault.New(fault.Sidecar, "the sidecar (pid %d) cannot be reached: %v", l.conn.PID, err))
	}
}

// call is a request that has been sent.
type call struct {
	*link
	id     uint64
	answer chan Answer
}

// pollFor is how long a caller may read the socket itself.
const pollFor = time.Millisecond

// poll looks for the answer for a moment. That saves waking first the listener's thread, and then the caller's. The
// caller runs the Handler meanwhile, and so must hold no lock.
func (c call) poll(pace shm.Pace) {
	if pace <= shm.Crowded {
		_ = shm.Wait{Pace: pace, Limit: pollFor}.Until(func() bool { return len(c.answer) > 0 || c.receive() })
	}
}

func (c call) await(wait shm.Wait) (Answer, error) {
	a, err := shm.Receive(wait, c.answer)
	if err == nil {
		return a, a.err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if delete(c.pending, c.id); len(c.answer) > 0 {
		wire.CloseFD((<-c.answer).FD)
	}
	return Answer{}, err
}

// tell sends a request, and is confirm for its answer.
func (l *link) tell(request *wire.Request, wait shm.Wait) error {
	return l.send(nil, request, wire.NoFD).confirm(wait)
}

// confirm is await for an answer that says nothing. It returns nil once the sidecar has answered or is gone.
func (c call) confirm(wait shm.Wait) error {
	if _, err := c.await(wait); !errors.Is(err, errGone) {
		return err
	}
	return nil
}
