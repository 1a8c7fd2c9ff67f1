package client

import (
	"time"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/internal/hostpath"
	"github.com/commsvc/commsvc/internal/layout"
	"github.com/commsvc/commsvc/internal/wire"
	"github.com/commsvc/commsvc/shm"
	"github.com/commsvc/commsvc/streams"
)

// hostOwner is a rank as its host path sees it.
type hostOwner struct{ c *Comm }

func (o hostOwner) Timeout() time.Duration                 { return o.c.history.Timeout().Limit }
func (o hostOwner) CheckInterrupt()                        { o.c.queue.CheckInterrupt() }
func (o hostOwner) Fail(cause *fault.Error)                { o.c.queue.Fail(cause) }
func (o hostOwner) Strike(label string)                    { o.c.queue.Strike(label) }
func (o hostOwner) Report(label string) error              { return o.c.queue.Report(label) }
func (o hostOwner) Await(r *hostpath.Request) error        { return o.c.submit.AwaitHandedOver(r) }
func (o hostOwner) RingSidecar()                           { o.c.member.Ring() }
func (o hostOwner) OnHost(addr uintptr, bytes uint64) bool { return o.c.p.heap.OnHost(addr, bytes) }
func (o hostOwner) Frees() uint64                          { return o.c.p.frees.Load() }

func (o hostOwner) HandOver(r *hostpath.Request) bool {
	c := o.c
	w, _ := c.submit.NewWork(streams.Blocking{})
	op := w.Add()
	if op.Sequence, op.Pairing, op.IsRun = r.Sequence, r.Pairing, r.IsRun(); r.Collective != nil {
		op.Call, op.Buffers[0].Buffer, op.Buffers[1].Buffer = r.Collective.Call, *r.Collective.Buffers[0], *r.Collective.Buffers[1]
	} else {
		op.Message, op.Buffers[r.Verb.Side()].Buffer = r.Message, r.Buffer()
	}
	if err := op.Inspect(&c.p.heap, &w.On); err != nil {
		c.queue.Fail(fault.From(err, fault.Arg))
		return false
	}
	request := w.HandOver()
	r.Submission = request
	return request != nil
}

func (o hostOwner) Share(addr uintptr, bytes uint64) (_ layout.PeerBuffer, shared bool) {
	c := o.c
	memory, err := c.p.heap.Inspect(addr, bytes)
	if err != nil || c.options.forceStaging {
		return layout.PeerBuffer{}, false
	}
	export, err := c.export(&memory)
	return layout.PeerBuffer{Region: export.Region, Offset: uint64(addr - memory.Start)}, err == nil && export.Refusal == ""
}

func (o hostOwner) Map(rank int, region uint32) (*shm.Segment, error) {
	request := &wire.Borrow{Member: o.c.member.ID, Rank: int32(rank), Region: region}
	reply, err := o.c.call(&wire.Request{Body: &wire.Request_Borrow{Borrow: request}})
	if err != nil {
		return nil, err
	}
	if reply.GetFailure() != nil {
		return nil, reply.GetFailure().Err()
	}
	defer wire.CloseFD(reply.FD)
	return shm.Map(reply.FD, reply.GetBorrowedOffset(), reply.GetBorrowedBytes())
}

// Tables holds the counts and displacements of a v collective.
type Tables = hostpath.Tables

// Repeat does a blocking collective, if the same call was made a moment ago and can take the host path. Otherwise it
// has no effect that the caller need know of. Only a v collective needs tables.
func (c *Comm) Repeat(call *collectives.Call, send, recv uintptr, tables *Tables) (done bool, _ error) {
	return c.host.Repeat(call, send, recv, tables)
}

// PlainEnd is a send or a receive of a built-in datatype, as the program has passed it. The calls that take one skip the
// making of Work, and have no effect unless its arguments are right and it is eligible for the host path.
type PlainEnd struct {
	Verb      collectives.Verb
	Peer, Tag int32
	Type      collectives.Datatype
	Addr      uintptr
	Count     uint64
}

// check returns the size of an element, or 0 if anything is wrong or unusual.
func (e *PlainEnd) check(size int) (elementBytes uint64) {
	const plausible = 1 << 40
	least := int32(0)
	if e.Verb == collectives.Receives {
		least = min(collectives.AnySource, collectives.AnyTag)
	}
	if e.Verb > collectives.Receives || e.Count >= plausible || e.Peer < least || int(e.Peer) >= size || e.Tag < least || !e.Type.Known() {
		return 0
	}
	return e.Type.Size()
}

// describe goes field by field, because building an end to copy is slower.
func (e *PlainEnd) describe(end *hostpath.End, elementBytes uint64) {
	end.Addr, end.Verb, end.Peer, end.Tag, end.Type, end.Bytes = e.Addr, e.Verb, e.Peer, e.Tag, e.Type, e.Count*elementBytes
}

// PassPlain does a blocking call, and reports whether it has. The status, which must be zero, then has the error.
func (c *Comm) PassPlain(e *PlainEnd, status *Status) (done bool) {
	var end hostpath.End
	elementBytes := e.check(c.size)
	e.describe(&end, elementBytes)
	if done = elementBytes != 0 && c.submit.PassOnHost(&end, elementBytes, status); done || !end.Eligible {
		return done
	}
	*status = c.passSlowly(End{Verb: e.Verb, Peer: e.Peer, Tag: e.Tag, Addr: e.Addr, Count: e.Count, Type: e.Type.Type()}, (*Work).Submit)
	return true
}

// StartPlain starts a request in memory that is new or has been recycled, and reports whether it has. A send that is done
// at once leaves that memory as it is.
func (c *Comm) StartPlain(e *PlainEnd, request *Request) (started bool, _ error) {
	elementBytes := e.check(c.size)
	if elementBytes == 0 {
		return false, nil
	}
	if e.Verb == collectives.Sends {
		var end hostpath.End
		e.describe(&end, elementBytes)
		if done, err := c.host.SendAtOnce(&end); done {
			return true, err
		}
	}
	e.describe(c.submit.BlankEnd(request, elementBytes), elementBytes)
	return c.submit.StartOnHost(request)
}

// Pass is Messages and Run for one blocking end, and is quicker. The status may be nil.
func (c *Comm) Pass(e *End, status *Status) error {
	var s Status
	plain := PlainEnd{Verb: e.Verb, Peer: e.Peer, Tag: e.Tag, Type: e.Type.Base, Addr: e.Addr, Count: e.Count}
	if e.Type.Base.Check() != nil || !e.Type.Contiguous() || e.Type.Bytes != e.Type.Base.Size() || !c.PassPlain(&plain, &s) {
		s = c.passSlowly(*e, (*Work).Run)
	}
	if status != nil {
		*status = s
	}
	return s.Err
}

func (c *Comm) passSlowly(e End, run func(*Work) error) Status {
	status := EmptyStatus()
	w, err := c.Messages(streams.Blocking{}, e)
	if err == nil {
		w.OnStatus = func(s Status) { status = s }
		err = run(w)
	}
	status.Err = err
	return status
}
