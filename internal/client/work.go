package client

import (
	"errors"
	"fmt"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/cuda"
	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/streams"
)

// Work is a call that has been checked, and has not started. Run it, or add it to a Group.
type Work struct {
	comm    *Comm
	ops     []*operation // none if its only peer is the null one
	on      target
	request *Request
	handoff *handoff // once its group has ended
	// status holds what is known without the operations.
	status Status
	// OnStatus, if set, is given the status of a blocking call before Run or Group.End returns.
	OnStatus func(Status)
	// Around a blocking call, if they are set: prelude comes before anything in its group starts, and
	// sequel is given its error, and returns the final one.
	prelude func()
	sequel  func(error) error
}

// target is a stream, as it was when a call named it.
type target struct {
	stream streams.Stream
	// id tells streams apart. It is 0 for a blocking call, which is a stream of its own.
	id      uint64
	context cuda.Context // of a CUDA stream
	capture cuda.Capture
}

// everyStream is the id of a capturing stream, since its graph can be launched on any CUDA stream.
const everyStream = ^uint64(0)

func isCUDA(id uint64) bool { return id&1 != 0 }

// overlaps reports whether two ids may stand for one stream.
func overlaps(a, b uint64) bool {
	return a == b || isCUDA(a) && isCUDA(b) && (a == everyStream || b == everyStream)
}

func (t target) blocking() bool { return t.id == 0 }

func (t target) onCUDA() bool { return t.context != 0 }

func targetOf(stream streams.Stream) (t target, err error) {
	t.stream = stream
	switch s := stream.(type) {
	case *streams.Host:
		t.id = s.ID() << 1
	case streams.CUDA:
		if t.context, err = s.Context(); err != nil {
			return t, err
		}
		err = t.context.Do(func() (err error) {
			t.id, t.capture, err = s.Identify()
			return err
		})
		if t.id = t.id<<1 | 1; t.capture.Active() {
			t.id = everyStream
		}
	}
	return t, err
}

// Collective checks a collective call.
func (c *Comm) Collective(call collectives.Call, arguments collectives.Arguments, stream streams.Stream) (*Work, error) {
	o := &operation{}
	var buffers [2]collectives.Buffer
	o.Factor = arguments.Factor
	on, err := targetOf(stream)
	if err == nil {
		o.Call, buffers, err = call.Resolve(arguments, c.rank, c.size)
	}
	if err == nil {
		err = o.inspect(c, buffers, on)
	}
	if err != nil {
		return nil, c.refuse(call.Kind.String(), err)
	}
	return c.newWork([]*operation{o}, EmptyStatus(), on)
}

// Issue makes a collective call that has nothing but a Call and two pointers. A bcast passes its
// buffer as both.
func (c *Comm) Issue(call collectives.Call, send, recv uintptr, stream streams.Stream) error {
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
	name, status := ends[0].Verb.String(), EmptyStatus()
	if len(ends) > 1 {
		name = "sendrecv"
	}
	on, err := targetOf(stream)
	if err != nil {
		return nil, c.refuse(name, err)
	}
	var ops []*operation
	for _, e := range ends {
		switch o, err := c.resolve(e, on); {
		case err != nil:
			return nil, c.refuse(name, err)
		case o != nil:
			ops = append(ops, o)
		case e.Verb.Side() == collectives.Recv:
			status.Source = collectives.ProcNull
		}
	}
	if len(ops) == 2 && collectives.Overlap(ops[0].buffers[collectives.Send].Buffer, ops[1].buffers[collectives.Recv].Buffer) {
		return nil, c.refuse(name, errors.New("send and recv overlap: pass separate buffers"))
	}
	return c.newWork(ops, status, on)
}

// resolve returns the operation of an end, or nil if its peer is the null one.
func (c *Comm) resolve(e End, on target) (_ *operation, err error) {
	o := &operation{elementBytes: e.Type.Bytes}
	var buffers [2]collectives.Buffer
	message := collectives.Message{Verb: e.Verb, Peer: e.Peer, Tag: e.Tag}
	if o.Message, buffers[e.Verb.Side()], err = message.Resolve(e.Addr, e.Count, e.Type, c.size); err != nil || e.Peer == collectives.ProcNull {
		return nil, err
	}
	return o, o.inspect(c, buffers, on)
}

func (c *Comm) newWork(ops []*operation, status Status, on target) (*Work, error) {
	w := &Work{comm: c, ops: ops, on: on, status: status}
	if on.capture.Active() {
		if err := w.checkRecordable(); err != nil {
			return nil, err
		}
	}
	c.siblings.noteThread()
	return w, nil
}

// refuse returns the error of a call that has changed nothing.
func (c *Comm) refuse(name string, err error) error {
	return refusal(fmt.Errorf("%v, %s: %w", c, name, err))
}

func refusal(err error) error { return fault.From(err, fault.Arg) }

// Blocks reports whether the caller will wait for the work.
func (w *Work) Blocks() bool { return w.on.blocking() && w.request == nil }

// Run starts the work on its own, and waits for it if it blocks.
func (w *Work) Run() error { return run([]*Work{w}) }

// result returns the status of work whose hand-off has retired or failed, or that had none.
func (w *Work) result() Status {
	s := w.status
	if w.handoff == nil {
		return s
	}
	if s.Err = w.handoff.err(); s.Err != nil {
		return s
	}
	for _, o := range w.ops {
		// A send that returns early may still be in flight.
		if o.IsMessage() && !w.handoff.buffered {
			o.report(&s)
			if cause := o.truncation(); cause != nil {
				s.Err = fault.New(cause.Code, "%v, %s: %s", w.comm, o.Label(), cause.Text)
			}
		}
	}
	return s
}
