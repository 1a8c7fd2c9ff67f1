package daemon

import (
	"github.com/commsvc/commsvc/internal/daemon/membership"
	"github.com/commsvc/commsvc/internal/daemon/progress"
	"github.com/commsvc/commsvc/internal/daemon/session"
	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/internal/wire"
)

// client passes the requests of one process to the packages that they concern. It has a goroutine of its own.
type client struct {
	*session.Session
	server  *Server
	members map[uint64]*membership.Member
}

// serve returns when the process has gone, and all that it shared is given up.
func (c *client) serve() {
	defer c.Close()
	for greeted := c.Greet(func() int { return c.server.connections(c.PID) }, c.server.isRetired); greeted; {
		request, fd, err := c.Receive()
		if err != nil {
			break
		}
		c.handle(request, fd)
		wire.CloseFD(fd)
	}
	for _, m := range c.members {
		c.server.registry.Leave(m, 0, true)
	}
}

func (c *client) handle(request *wire.Request, fd int) {
	id, server := request.GetId(), c.server
	switch body := request.GetBody().(type) {
	case *wire.Request_Ping:
		c.Send(&wire.Reply{Id: id, Status: server.status()}, wire.NoFD)
	case *wire.Request_Join:
		if err := c.join(id, body.Join, fd); err != nil {
			c.Answer(id, err)
		}
	case *wire.Request_Leave:
		c.leave(id, body.Leave.GetMember())
	case *wire.Request_Renew:
		c.Answer(id, server.registry.Renew(c.members[body.Renew.GetMember()], body.Renew.GetTitle()))
	case *wire.Request_CheckRoom:
		c.Answer(id, session.CheckRoom(len(c.members), int(body.CheckRoom.GetMembers())))
	case *wire.Request_Wake:
		if comm := c.communicatorOf(body.Wake.GetMember()); comm != nil {
			comm.Wake()
		}
	case *wire.Request_Configure:
		c.Answer(id, c.configure(body.Configure))
	case *wire.Request_Borrow:
		if !c.lend(id, body.Borrow) {
			c.Answer(id, fault.New(fault.PeerLost, "rank %d no longer shares its buffer", body.Borrow.GetRank()))
		}
	case *wire.Request_Observe:
		c.observe(id, body.Observe.GetTrace())
	case *wire.Request_OpenGpu:
		c.AnswerLater(id, wire.NoFD, func(int) *fault.Error {
			_, err := server.gpus.Open(body.OpenGpu.GetUuid())
			return err
		})
	case *wire.Request_Share:
		c.AnswerLater(id, fd, func(fd int) *fault.Error {
			err := c.Regions.Share(body.Share, fd)
			if err != nil && err.Code == fault.CUDA {
				server.checkGPUs()
			}
			return err
		})
	case *wire.Request_Unshare:
		c.AnswerLater(id, wire.NoFD, func(int) *fault.Error {
			if region := body.Unshare.GetRegion(); region != 0 {
				c.Regions.Withdraw(region)
			} else {
				c.Regions.Device.AwaitUnmaps()
			}
			return nil
		})
	case *wire.Request_OpenTable:
		c.AnswerLater(id, fd, func(fd int) *fault.Error { return c.Regions.OpenTable(body.OpenTable, fd) })
	case *wire.Request_Mapped:
		c.Regions.Device.Mapped(body.Mapped)
	default:
		c.Answer(id, fault.New(fault.Unsupported, "the sidecar does not know this request: upgrade it"))
	}
}

func (c *client) join(request uint64, join *wire.Join, fd int) *fault.Error {
	if c.members[join.GetMember()] != nil {
		return membership.Malformed(join)
	}
	check := session.CheckRoom
	// The ranks of a derived communicator have checked for room, and a refusal now would fail its parent.
	if join.GetParent() != 0 {
		check = session.CheckMembers
	}
	if err := check(len(c.members), 1); err != nil {
		return err
	}
	m, err := membership.NewMember(c.Session, request, join, fd)
	if err != nil {
		return err
	}
	parent, shrinks := c.members[join.GetParentMember()], c.members[join.GetShrinks()]
	c.members[m.ID] = m
	return c.server.registry.Join(m, join, parent, shrinks)
}

func (c *client) leave(request, member uint64) {
	m := c.members[member]
	if m == nil {
		c.Answer(request, nil)
		return
	}
	delete(c.members, member)
	c.server.registry.Leave(m, request, false)
}

func (c *client) configure(request *wire.Configure) *fault.Error {
	m := c.members[request.GetMember()]
	if m == nil {
		return fault.New(fault.Arg, "the sidecar refuses a malformed timeout or name")
	}
	return m.Configure(request.GetTimeoutNs(), request.GetWarns(), request.GetTitle())
}

// communicatorOf returns the communicator of one of the process's members, or nil.
func (c *client) communicatorOf(member uint64) *progress.Communicator {
	return c.server.registry.Communicator(c.members[member])
}

// lend answers a request for a peer's host memory, or reports that there is no such memory.
func (c *client) lend(request uint64, borrow *wire.Borrow) bool {
	comm := c.communicatorOf(borrow.GetMember())
	if comm == nil || uint(borrow.GetRank()) >= uint(len(comm.Members)) || comm.Members[borrow.GetRank()].Session == nil {
		return false
	}
	extent, ok := comm.Members[borrow.GetRank()].Session.Regions.Lend(borrow.GetRegion())
	if ok {
		defer extent.Close()
		c.Send(&wire.Reply{Id: request, BorrowedOffset: extent.Offset, BorrowedBytes: extent.Bytes}, extent.FD())
	}
	return ok
}

func (c *client) observe(request uint64, trace bool) {
	c.server.markObserver(c.Session)
	fd, err := c.server.monitor.AddObserver(trace)
	if err != nil {
		c.Answer(request, err)
		return
	}
	c.Send(&wire.Reply{Id: request}, fd)
	wire.CloseFD(fd)
}
