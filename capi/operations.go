package main

// #include "shim.h"
import "C"

import (
	"sync"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/client"
	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/shm"
	"github.com/commsvc/commsvc/streams"
)

// submit is the body of every operation. It calls `check` to validate the arguments and build the work, and then runs
// that work or adds it to the thread's group.
func submit(how C.shim_how, check func(*client.Comm, streams.Stream) (*client.Work, error)) C.int {
	return submitOn(commOf, how, check)
}

// submitOn is submit for any kind of handle.
func submitOn[T any](find func(C.uintptr_t) (*T, error), how C.shim_how, check func(*T, streams.Stream) (*client.Work, error)) C.int {
	return guard(func() error {
		if how.detached != 0 {
			if how.request == nil {
				return errNull("request")
			}
			*how.request = 0
		}
		c, err := find(how.handle)
		if err != nil {
			return err
		}
		stream, err := streamOf(how.stream)
		if err != nil {
			return err
		}
		var group *client.Group
		if how.group != 0 {
			group = groups.get(uintptr(how.group))
			stream = group.Stream(stream)
		}
		w, err := check(c, stream)
		if err != nil {
			return err
		}

		if how.detached == 0 {
			return start(w, group)
		}
		entry, handle := requests.add(shm.AddressOf(array(how.request, 1)))
		w.DetachAs(&entry.Request)
		if err = start(w, group); err != nil {
			requests.abandon(handle)
		} else {
			*how.request = C.uintptr_t(handle)
		}
		return err
	})
}

// start runs work, or adds it to a group unless that is nil.
func start(w *client.Work, group *client.Group) error {
	if group == nil {
		return w.Run()
	}
	return group.Add(w)
}

// aloneWithoutStream returns the communicator if the call names no stream and is outside a group. Otherwise it returns nil.
func aloneWithoutStream(how *C.shim_how) *client.Comm {
	if how.stream != blocking || how.group != 0 {
		return nil
	}
	return comms.get(uintptr(how.handle))
}

// The arguments of collectives and messages come by address, because copies would slow the shortest calls.
//
//export goCollective
func goCollective(how *C.shim_how, a *C.shim_collective) (code C.int) {
	defer catch(&code)
	var call collectives.Call
	call.Kind, call.Count, call.Root = collectives.Kind(a.kind), uint64(a.count), int32(a.root)
	call.Type, call.Op = collectives.Datatype(a.datatype), collectives.Op(a.op)
	if c := aloneWithoutStream(how); c != nil && how.detached == 0 {
		var tables *client.Tables
		if call.Kind.Varies() {
			tables = &client.Tables{}
			for side := range tables.Counts {
				tables.Counts[side], tables.Displs[side] = arrayAt[uint64](a.counts[side], c.Size()), arrayAt[uint64](a.displs[side], c.Size())
			}
		}
		if done, err := c.Repeat(&call, uintptr(a.send), uintptr(a.recv), tables); done {
			return codeOf(err)
		}
	}
	return submit(*how, func(c *client.Comm, stream streams.Stream) (_ *client.Work, err error) {
		arguments := collectives.Arguments{Addrs: [2]uintptr{uintptr(a.send), uintptr(a.recv)}}
		for side := range arguments.Counts {
			arguments.Counts[side], arguments.Displs[side] = arrayAt[uint64](a.counts[side], c.Size()), arrayAt[uint64](a.displs[side], c.Size())
		}
		if call.Kind != collectives.Barrier {
			arguments.Type, err = typeOf(a.datatype)
		}
		if err == nil {
			err = readOp(&call.Op, &arguments, a.op, a.datatype)
		}
		if err != nil {
			return nil, fault.New(fault.Arg, "%v, %v: %v", c, call.Kind, err)
		}
		return c.Collective(call, arguments, stream)
	})
}

var errStatusOfStream = fault.New(fault.Arg, "status must be NULL unless the call blocks: use COMMSVC_BLOCKING, or a request")

// readEnd fills in a blank End.
func readEnd(end *client.End, e *C.shim_end, datatype C.int) error {
	end.Verb, end.Peer, end.Tag, end.Addr, end.Count = collectives.Verb(e.verb), int32(e.peer), int32(e.tag), uintptr(e.buf), uint64(e.count)
	return readType(&end.Type, datatype)
}

// goMessages first tries a lone end on the host path, with no Work. Unless that is done, it has had no effect.
//
//export goMessages
func goMessages(how *C.shim_how, first, second *C.shim_end, datatype C.int, status *C.commsvc_status_t) (code C.int) {
	defer catch(&code)
	if c := aloneWithoutStream(how); c != nil && second == nil {
		var end client.PlainEnd
		end.Verb, end.Peer, end.Tag, end.Addr, end.Count = collectives.Verb(first.verb), int32(first.peer), int32(first.tag), uintptr(first.buf), uint64(first.count)
		if end.Type = collectives.Datatype(datatype); how.detached == 0 {
			var result client.Status
			if c.PassPlain(&end, &result) {
				if status != nil {
					giveStatus(status, result)
				}
				return codeOf(result.Err)
			}
		} else if how.request != nil {
			entry, handle := requests.add(shm.AddressOf(array(how.request, 1)))
			started, err := c.StartPlain(&end, &entry.Request)
			if !started || err != nil {
				requests.remove(handle)
				handle = 0
			}
			if *how.request = C.uintptr_t(handle); started {
				return codeOf(err)
			}
		}
	}
	return submit(*how, func(c *client.Comm, stream streams.Stream) (*client.Work, error) {
		var room [2]client.End
		ends, err := room[:1], readEnd(&room[0], first, datatype)
		if err == nil && second != nil {
			ends, err = room[:], readEnd(&room[1], second, datatype)
		}
		if err != nil {
			return nil, err
		}
		w, err := c.Messages(stream, ends...)
		if err != nil || status == nil {
			return w, err
		}
		if !w.Blocks() {
			return nil, errStatusOfStream
		}
		w.OnStatus = func(s client.Status) { giveStatus(status, s) }
		return w, nil
	})
}

//export goProbe
func goProbe(comm C.uintptr_t, verb, source, tag C.int, found *C.int, status *C.commsvc_status_t) C.int {
	return withComm(comm, func(c *client.Comm) error {
		if found == nil {
			return errNull("found")
		}
		w, err := c.Messages(streams.Blocking{}, client.End{Verb: collectives.Verb(verb), Peer: int32(source), Tag: int32(tag)})
		if err != nil {
			return err
		}
		*found = 0
		w.OnStatus = func(s client.Status) {
			*found = flag(s.Found())
			giveStatus(status, s)
		}
		return w.Run()
	})
}

func flag(b bool) C.int {
	if b {
		return 1
	}
	return 0
}

func giveStatus(out *C.commsvc_status_t, s client.Status) {
	if out != nil {
		*out = C.commsvc_status_t{
			source: C.int(s.Source), tag: C.int(s.Tag), error: C.int(fault.CodeOf(s.Err)), cancelled: flag(s.Cancelled),
			_type: C.int(s.Type), count: C.size_t(s.Count), bytes: C.size_t(s.Bytes),
		}
	}
}

// groups holds each thread's open group, whose handle and depth are in the shim.
var groups = newHandles[client.Group](1, 1)

// spareGroups keeps empty groups, which have room for their work.
var spareGroups = sync.Pool{New: func() any { return &client.Group{} }}

//export goGroupOpen
func goGroupOpen() C.uintptr_t { return C.uintptr_t(groups.add(spareGroups.Get().(*client.Group))) }

//export goGroupClose
func goGroupClose(handle C.uintptr_t, discard C.int) C.int {
	return guard(func() error {
		g := groups.get(uintptr(handle))
		if !groups.remove(uintptr(handle)) {
			return fault.New(fault.Arg, "commsvc_group_end has no commsvc_group_start on this thread")
		}
		defer spareGroups.Put(g)
		if discard != 0 {
			g.Discard()
			return nil
		}
		return g.End()
	})
}

// derive is the body of the calls that make `count` communicators. A rank may get none, as in a split with an undefined
// color.
func derive(how C.shim_how, out *C.uintptr_t, count int, check func(*client.Comm, client.Deliver) (*client.Work, error)) C.int {
	return submit(how, func(c *client.Comm, _ streams.Stream) (*client.Work, error) {
		if out == nil && count > 0 {
			return nil, errNull("out")
		}
		var handles []C.uintptr_t
		w, err := check(c, func(made []*client.Comm) {
			for i, child := range made {
				handles[i] = C.uintptr_t(comms.add(child))
			}
		})
		if err == nil {
			handles = array(out, count)
			clear(handles)
		}
		return w, err
	})
}

//export goCommDup
func goCommDup(how C.shim_how, out *C.uintptr_t) C.int {
	return derive(how, out, 1, (*client.Comm).Dup)
}

//export goCommSplit
func goCommSplit(how C.shim_how, color, key C.int, out *C.uintptr_t) C.int {
	return derive(how, out, 1, func(c *client.Comm, deliver client.Deliver) (*client.Work, error) {
		return c.Split(int32(color), int32(key), deliver)
	})
}

//export goCommSplitType
func goCommSplitType(how C.shim_how, by, key C.int, out *C.uintptr_t) C.int {
	return derive(how, out, 1, func(c *client.Comm, deliver client.Deliver) (*client.Work, error) {
		return c.SplitBy(int32(by), int32(key), deliver)
	})
}

//export goCommCreateEndpoints
func goCommCreateEndpoints(how C.shim_how, count C.int, out *C.uintptr_t) C.int {
	return derive(how, out, int(count), func(c *client.Comm, deliver client.Deliver) (*client.Work, error) {
		return c.CreateEndpoints(int32(count), deliver)
	})
}
