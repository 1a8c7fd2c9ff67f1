package client

import (
	"errors"
	"fmt"
	"time"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/cuda"
	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/internal/wire"
	"github.com/commsvc/commsvc/ipc"
	"github.com/commsvc/commsvc/streams"
)

// streamKey tells streams apart: a *streams.Host, a cudaStreamID, or for a blocking call, which is
// a stream of its own, the *operation.
type streamKey any

type cudaStreamID uint64

// operation is one rank's part in one collective.
type operation struct {
	comm    *Comm
	call    collectives.Call
	buffers [2]buffer // by side
	stream  streamKey
	context cuda.Context // of a CUDA stream

	// Set before it is posted.
	sequence uint64
	ticket   uint64 // orders the operations of the whole process
	index    uint32 // of slot
	slot     *wire.Slot
	staging  *staging // nil if it stages nothing

	// Guarded by p.mu.
	spoiled      bool // it has failed
	released     bool // the failure of its communicator has dealt with it
	orphaned     bool // its stream is broken, and may never pass it
	waitingSince time.Time
	waitingFor   uint32
}

// buffer is one side of an operation, and the way by which the sidecar gets at it.
type buffer struct {
	collectives.Buffer
	ipc.Memory
	place wire.Place
	// whyStaged is empty if the sidecar uses the buffer itself, or there is none.
	whyStaged string
	lane      int // the one that stages it
}

func (b *buffer) staged() bool { return b.whyStaged != "" }

func (o *operation) String() string { return fmt.Sprintf("%v #%d", o.call.Kind, o.sequence) }

func (o *operation) blocking() bool { return o.stream == streamKey(o) }

// Issue makes a collective call. The pointers are those of the C interface; a bcast passes its
// buffer as both.
func (c *Comm) Issue(call collectives.Call, send, recv uintptr, stream streams.Stream) error {
	if err := c.enter(); err != nil {
		return err
	}
	defer c.exit()
	o := &operation{comm: c, call: call}
	if err := o.inspect(send, recv); err != nil {
		return c.refuse(call, err)
	}
	switch s := stream.(type) {
	case streams.CUDA:
		ctx, err := s.Context()
		if err != nil {
			return c.refuse(call, err)
		}
		o.context = ctx
		if err := ctx.Do(func() error { return o.issueOnCUDA(s) }); err != nil {
			return fault.From(err, fault.CUDA)
		}
		return nil
	case *streams.Host:
		return o.issueOnHost(s)
	}
	return o.issueBlocking()
}

// refuse returns the error of a call that has changed nothing.
func (c *Comm) refuse(call collectives.Call, err error) error {
	code := fault.Arg
	if errors.Is(err, streams.ErrCapturing) {
		code = fault.Unsupported
	}
	return fault.New(code, "rank %d of %s, %v: %v", c.rank, c.label, call.Kind, err)
}

// inspect checks the arguments, and finds out what memory they point to.
func (o *operation) inspect(send, recv uintptr) error {
	c := o.comm
	if err := o.call.Check(c.size); err != nil {
		return err
	}
	ranges, err := o.call.Buffers(send, recv, c.rank, c.size)
	if err != nil {
		return err
	}
	for side, r := range ranges {
		b := &o.buffers[side]
		if b.Buffer = r; r.Bytes == 0 {
			continue
		}
		if b.Memory, err = ipc.Inspect(r.Addr, r.Bytes); err != nil {
			return fmt.Errorf("%s (%#x) %w", o.call.BufferName(collectives.Side(side)), r.Addr, err)
		}
	}
	return nil
}

// chooseRoutes decides for each buffer whether the sidecar uses it directly, or this rank stages it.
// The choice needs no word from other ranks, because the sidecar takes any mix.
func (o *operation) chooseRoutes() error {
	c := o.comm
	for side := range o.buffers {
		switch b := &o.buffers[side]; {
		case b.Bytes == 0:
		case b.OnHost():
			b.whyStaged = "it is host memory"
		case c.forceStaging:
			b.whyStaged = "COMMSVC_STAGING is always"
		default:
			export, err := c.session.exports.Share(b.Memory, c.offer)
			if err != nil {
				return err
			}
			b.whyStaged, b.place = export.Refusal, wire.Place{Region: export.Region, Offset: uint64(b.Addr - b.Start)}
		}
	}
	return nil
}

func (c *Comm) offer(offer ipc.Offer) (refusal string, err error) {
	reply, err := c.call(&wire.Request{Body: &wire.Request_ShareDevice{ShareDevice: &wire.ShareDevice{
		Region: offer.Region, Uuid: offer.GPU[:], Handle: offer.Handle[:], Size: offer.Size,
	}}}, wire.NoFD)
	if err != nil {
		return "", err
	}
	return reply.GetFailure().GetText(), nil
}

// stagesDevice returns the context of a device buffer that is staged, or 0.
func (o *operation) stagesDevice() cuda.Context {
	for side := range o.buffers {
		if b := &o.buffers[side]; b.staged() && !b.OnHost() {
			return b.Context
		}
	}
	return 0
}

// stages reports whether a lane has a buffer to stage.
func (o *operation) stages(lane int) bool {
	for side := range o.buffers {
		if b := &o.buffers[side]; b.staged() && b.lane == lane {
			return true
		}
	}
	return false
}
