package link

import (
	"errors"
	"sync/atomic"
	"time"

	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/internal/layout"
	"github.com/commsvc/commsvc/internal/wire"
	"github.com/commsvc/commsvc/shm"
)

// TellLimit bounds the wait for the answer to a request that the sidecar can as well read later.
const TellLimit = time.Second

// ErrRetired says that a join must be made again, at the next sidecar.
var ErrRetired = errors.New("the sidecar has retired")

// Member is one rank's use of a link.
type Member struct {
	// ID names the rank to the sidecar, and to the Handler.
	ID        uint64
	connector *Connector
	replaced  bool // a sidecar, for its limits
	// header is set once the rank has joined.
	header atomic.Pointer[layout.CommHeader]
	// woken is the last value of the header's Parked for which the rank has sent a Wake.
	woken atomic.Uint32

	// Guarded by mu. Only the joining thread changes the link.
	link        *link
	mayRejoin   bool
	failure     *fault.Error
	nodeTimeout time.Duration // 0 unless the communicator spans nodes
	pulse       pulse
}

// NewMember returns a member that has no link yet.
func (c *Connector) NewMember() *Member {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.lastMember++
	return &Member{ID: c.lastMember, connector: c}
}

// Connect gives the member the current link, and first connects to the sidecar if there is none. The timeout is the
// communicator's, or 0. `check` is called once in each shm.Tick, and its error ends the attempt.
func (m *Member) Connect(timeout time.Duration, check func(time.Duration) error) error {
	c := m.connector
	if _, err := shm.Receive(shm.Wait{OnTick: check}, c.turn); err != nil {
		return err
	}
	defer func() { c.turn <- struct{}{} }()

	c.mu.Lock()
	defer c.mu.Unlock()
	if c.current == nil {
		d := dialer{env: c.env, timeout: timeout, check: check, replaced: &m.replaced}
		c.mu.Unlock()
		conn, err := d.connect()
		if c.mu.Lock(); err != nil {
			return err
		}
		c.openLocked(conn, d.path)
	}
	m.link, m.mayRejoin, c.current.members[m.ID] = c.current, true, m
	m.link.joins++
	return nil
}

// Inherit gives the member the link of its communicator's parent, which must not be detached meanwhile.
func (m *Member) Inherit(parent *Member) {
	m.connector.mu.Lock()
	defer m.connector.mu.Unlock()
	m.link, parent.link.members[m.ID] = parent.link, m
	m.link.joins++
}

// Joined says that the member's communicator has formed. The header must stay mapped until Detach.
func (m *Member) Joined(header *layout.CommHeader, nodeTimeout time.Duration) {
	m.connector.mu.Lock()
	defer m.connector.mu.Unlock()
	m.mayRejoin, m.nodeTimeout = false, nodeTimeout
	m.header.Store(header)
}

// LinkID returns a value that is equal for the members of one link.
func (m *Member) LinkID() any { return m.link }

// Detach ends the member's use of its link, if it has one. The link closes with its last member.
func (m *Member) Detach() {
	m.connector.mu.Lock()
	defer m.connector.mu.Unlock()
	if l := m.link; l != nil {
		if delete(l.members, m.ID); len(l.members) == 0 {
			l.closeLocked()
		}
	}
}

// Abandon follows ErrRetired. The member can then Connect again.
func (m *Member) Abandon() {
	_ = m.link.conn.Send(m.leaveRequest(), wire.NoFD)
	m.Detach()
	m.connector.mu.Lock()
	defer m.connector.mu.Unlock()
	m.link = nil
}

func (m *Member) leaveRequest() *wire.Request {
	return &wire.Request{Body: &wire.Request_Leave{Leave: &wire.Leave{Member: m.ID}}}
}

// Leave ends the membership, and returns the wait for the sidecar's answer. Unless that returns an error, the sidecar will
// not touch the rank's mailbox again.
func (m *Member) Leave() (await func() *fault.Error) {
	if m.link == nil {
		return func() *fault.Error { return nil }
	}
	call := m.link.send(nil, m.leaveRequest(), wire.NoFD)
	return func() *fault.Error {
		if call.confirm(shm.Wait{Limit: TellLimit}) == nil {
			return nil
		}
		return fault.New(fault.Timeout, "the sidecar (pid %d) did not answer when the rank left", m.link.conn.PID)
	}
}

// Renew tells the sidecar that the member belongs to a new communicator. That counts as a join, so that CheckRoom keeps
// the process from running far ahead of the sidecar.
func (m *Member) Renew(request *wire.Renew) {
	m.connector.mu.Lock()
	m.link.joins++
	m.connector.mu.Unlock()
	m.link.write(&wire.Request{Body: &wire.Request_Renew{Renew: request}}, wire.NoFD)
}

// Tell sends a request, and reports whether the sidecar has answered or ended within TellLimit.
func (m *Member) Tell(request *wire.Request) bool {
	return m.link.tell(request, shm.Wait{Limit: TellLimit}) == nil
}

// Call sends a request and waits for the reply, until Fail. `onTick` is called once in each shm.Tick meanwhile.
func (m *Member) Call(request *wire.Request, fd int, onTick func(waited time.Duration)) (Answer, error) {
	return m.CallAt(shm.Sleepy, request, fd, onTick)
}

// CallAt is Call for a reply that is due at once. If the pace allows, it polls for a moment. The caller must hold no lock.
func (m *Member) CallAt(pace shm.Pace, request *wire.Request, fd int, onTick func(waited time.Duration)) (Answer, error) {
	call := m.link.send(m, request, fd)
	call.poll(pace)
	return call.await(shm.Wait{OnTick: func(waited time.Duration) error {
		onTick(waited)
		return nil
	}})
}

// roomAhead is for how many more members the sidecar is asked at a time. Its answer counts for a shm.Tick.
const roomAhead = 64

// CheckRoom returns the limit of the sidecar's that so many more members would exceed, or nil. That is also its result
// if the member's communicator has failed.
func (m *Member) CheckRoom(members int, onTick func(waited time.Duration)) *fault.Error {
	l := m.link
	l.mu.Lock()
	joins, known := l.joins, l.joins+members <= l.roomFor && time.Since(l.roomAt) < shm.Tick
	if l.mu.Unlock(); known {
		return nil
	}
	var refusal *fault.Error
	for _, asked := range [...]int{members + roomAhead, members} {
		reply, err := m.Call(&wire.Request{Body: &wire.Request_CheckRoom{CheckRoom: &wire.CheckRoom{Members: uint32(asked)}}}, wire.NoFD, onTick)
		if err != nil {
			return nil //nolint:nilerr // the communicator has failed
		}
		if reply.GetFailure() == nil {
			l.mu.Lock()
			defer l.mu.Unlock()
			l.roomFor, l.roomAt = joins+asked, time.Now()
			return nil
		}
		refusal = reply.GetFailure().Err()
	}
	return refusal
}

// Fail ends the member's calls, now and later, with the failure of its communicator. A reply that has come still counts.
func (m *Member) Fail(cause *fault.Error) {
	m.connector.mu.Lock()
	defer m.connector.mu.Unlock()
	if m.failure = cause; m.link != nil {
		m.link.endHopelessLocked()
	}
}

// Gone reports whether the sidecar can no longer touch this process's memory.
func (m *Member) Gone() bool {
	m.connector.mu.Lock()
	defer m.connector.mu.Unlock()
	return m.link.gone
}

// Ring tells the sidecar that the rank's CPU has changed its mailbox. It never blocks, and does nothing before Joined.
// Either Ring sees that the sidecar has parked, or the sidecar sees the doorbell's new value.
func (m *Member) Ring() {
	header := m.header.Load()
	if header == nil {
		return
	}
	header.Doorbell.Ring()
	if parked := header.Parked.Load(); parked%2 == 1 && m.woken.Swap(parked) != parked {
		m.link.conn.Post(&wire.Request{Body: &wire.Request_Wake{Wake: &wire.Wake{Member: m.ID}}})
	}
}
