package client

import (
	"cmp"
	"errors"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/client/operation"
	"github.com/commsvc/commsvc/internal/hostpath"
	"github.com/commsvc/commsvc/streams"
)

// Collective checks a collective call.
func (c *Comm) Collective(call collectives.Call, arguments collectives.Arguments, stream streams.Stream) (*Work, error) {
	w, err := c.submit.NewWork(stream)
	o := w.Add()
	if w.On.Blocking() && arguments.Views == [2]*collectives.Type{} && (arguments.Type.Base == 0 || call.Type.Check() == nil && arguments.Type == call.Type.Type()) {
		w.Given = hostpath.Given{Call: call, Addrs: arguments.Addrs, Tables: hostpath.Tables{Counts: arguments.Counts, Displs: arguments.Displs}}
	}
	if err == nil {
		o.Call = call
		err = o.Call.Resolve(&arguments, c.rank, c.size, [2]*collectives.Buffer{&o.Buffers[0].Buffer, &o.Buffers[1].Buffer})
	}
	if err == nil {
		err = cmp.Or(c.inspect(o, w), o.SetFactor(arguments.Factor, &c.p.heap, &w.On))
	}
	if err != nil {
		return nil, c.history.Refuse(call.Kind.String(), err)
	}
	if arguments.Function != nil {
		err = c.prepareUserReduction(call.Kind.String(), o)
	}
	return w, err
}

// Issue makes a collective call that has nothing but a Call and two pointers. A bcast passes its buffer as both.
func (c *Comm) Issue(call collectives.Call, send, recv uintptr, stream streams.Stream) error {
	if stream == streams.Stream(streams.Blocking{}) {
		if done, err := c.Repeat(&call, send, recv, nil); done {
			return err
		}
	}
	w, err := c.Collective(call, collectives.Arguments{Addrs: [2]uintptr{send, recv}}, stream)
	if err != nil {
		return err
	}
	return w.Run()
}

// End is a rank's end of a message: a send, a receive or a probe.
type End struct {
	Verb      collectives.Verb
	Peer, Tag int32
	Addr      uintptr
	Count     uint64
	Type      collectives.Type
}

// Messages checks one end of a message, or the send and then the receive of a sendrecv.
func (c *Comm) Messages(stream streams.Stream, ends ...End) (*Work, error) {
	w, err := c.submit.NewWork(stream)
	for i := 0; i < len(ends) && err == nil; i++ {
		err = c.addEnd(w, &ends[i])
	}
	if err == nil && len(w.Ops) == 2 && collectives.Overlap(&w.Ops[0].Buffers[collectives.Send].Buffer, &w.Ops[1].Buffers[collectives.Recv].Buffer) {
		err = errors.New("send and recv overlap: pass separate buffers")
	}
	switch {
	case err != nil && len(ends) > 1:
		err = c.history.Refuse("sendrecv", err)
	case err != nil:
		err = c.history.Refuse(ends[0].Verb.String(), err)
	case w.On.Capture.Active():
		err = w.CheckRecordable()
	}
	if err != nil {
		return nil, err
	}
	return w, nil
}

// addEnd adds the operation of an end to work, unless its peer is the null one.
func (c *Comm) addEnd(w *Work, e *End) error {
	o := w.Add()
	o.Message.Verb, o.Message.Peer, o.Message.Tag, o.ElementBytes = e.Verb, e.Peer, e.Tag, e.Type.Bytes
	if err := o.Message.Resolve(e.Addr, e.Count, &e.Type, c.size, &o.Buffers[e.Verb.Side()].Buffer); err != nil {
		return err
	}
	if e.Peer != collectives.ProcNull {
		return c.inspect(o, w)
	}
	if w.Ops = w.Ops[:len(w.Ops)-1]; e.Verb.Side() == collectives.Recv {
		w.Status.Source = collectives.ProcNull
	}
	return nil
}

// leavesNode reports whether an operation of a communicator that spans nodes may involve another node.
func (c *Comm) leavesNode(o *operation.Operation) bool {
	peer := o.Message.Peer
	return !o.IsMessage() || peer < 0 || c.nodes.homes[peer] != c.nodes.homes[c.rank]
}
