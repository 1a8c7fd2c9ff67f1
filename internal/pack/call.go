package pack

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/cuda"
	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/streams"
)

// Call is a Copy that the program has asked for, whose two ends may be any memory.
type Call struct {
	Copy
	// Owner is the context of the buffer, and PackedOwner that of the packed form; 0 for host memory.
	Owner, PackedOwner cuda.Context
}

// Request has the arguments of commsvc_pack or commsvc_unpack.
type Request struct {
	Addr    uintptr
	Count   uint64
	Type    collectives.Type
	Packed  uintptr
	Room    uint64 // the bytes at Packed
	Unpacks bool
}

func nameOf(unpacks bool) string { return map[bool]string{false: "pack", true: "unpack"}[unpacks] }

// Check returns the Call, whose Part may be empty. `inspect` returns the context of an argument's memory.
func (r Request) Check(inspect func(name string, addr uintptr, bytes uint64) (cuda.Context, error)) (c Call, _ error) {
	verb := map[bool]collectives.Verb{false: collectives.Sends, true: collectives.Receives}[r.Unpacks]
	message, b := collectives.Message{Verb: verb}, &collectives.Buffer{}
	err := message.Resolve(r.Addr, r.Count, &r.Type, 1, b)
	bytes := message.Bytes
	switch {
	case err != nil || bytes == 0:
	case r.Packed == 0:
		err = errors.New("packed is NULL")
	case r.Room < bytes:
		err = fmt.Errorf("the packed form needs %d bytes, but has %d", bytes, r.Room)
	case collectives.Overlap(b, &collectives.Buffer{Addr: r.Packed, Extent: bytes, Blocks: collectives.Uniform(1, bytes)}):
		err = errors.New("buf and packed overlap")
	default:
		c.Copy = Copy{&b.Shape, b.Addr, collectives.Span{Bytes: bytes}, r.Packed, r.Unpacks}
		if c.Owner, err = inspect("buf", b.Addr, b.Extent); err == nil {
			c.PackedOwner, err = inspect("packed", r.Packed, bytes)
		}
	}
	if err != nil {
		return c, fault.New(fault.Arg, "%s: %v", nameOf(r.Unpacks), err)
	}
	return c, nil
}

// fitsStream reports whether a CUDA stream can do the call without the CPU. It needs a current context.
func (c Call) fitsStream() bool {
	if c.Owner == 0 || c.PackedOwner != 0 {
		return c.Owner != 0
	}
	_, first := cuda.PinnedAddress(c.Packed)
	_, last := cuda.PinnedAddress(c.Packed + uintptr(c.Part.Bytes) - 1)
	return first && last
}

// TryEnqueue puts the call on a stream of a context, unless it needs the CPU. No operation owns the call's Map, so this
// keeps that for as long as the stream needs it.
func (c Call) TryEnqueue(ctx cuda.Context, stream cuda.Stream, capture cuda.Capture) (enqueued bool, _ error) {
	err := ctx.Do(func() error {
		if enqueued = c.fitsStream(); !enqueued {
			return nil
		}
		if err := c.Enqueue(stream, c.Owner); err != nil || c.Shape.Map == nil {
			return err
		}
		g, err := stateOf(ctx)
		if err != nil {
			return err
		}
		return g.keep(c.Shape.Map, stream, capture)
	})
	switch {
	case err != nil:
		err = fault.New(fault.CUDA, "%s: cannot enqueue on its stream: %v", nameOf(c.Unpacks), err)
	case !enqueued && capture.Active():
		err = fault.New(fault.Unsupported, "%s: it cannot be captured, because buf is host memory, or packed is host memory "+
			"that is not pinned", nameOf(c.Unpacks))
	}
	return enqueued, err
}

// Run does the call now, ordered after no stream.
func (c Call) Run() (err error) {
	switch {
	case c.Owner != 0:
		err = c.Owner.Do(func() error {
			if c.fitsStream() || c.Shape.Layout.Dense() {
				return c.now(c.Owner)
			}
			return c.throughBounceBuffer()
		})
	case c.PackedOwner != 0:
		err = c.PackedOwner.Do(c.throughBounceBuffer)
	default:
		err = c.OnHost()
	}
	if err == nil {
		return nil
	}
	code := fault.Arg
	if _, ok := errors.AsType[*cuda.Error](err); ok {
		code = fault.CUDA
	}
	return fault.New(code, "cannot %s a buffer: %v", nameOf(c.Unpacks), err)
}

// RunOrExit is Run for a host stream. The program's call has returned and there is no communicator to fail, so nothing
// but the end of the process could keep the stream from going on without a result.
func (c Call) RunOrExit(printLine func(string)) {
	if err := c.Run(); err != nil {
		printLine(fmt.Sprintf("commsvc: ending the process, because its host stream must not go on without a result: %v", err))
		unix.Exit(1)
	}
}

func (c Copy) now(owner cuda.Context) error {
	var q streams.Inline
	c.AddTo(&q, owner)
	return q.Flush()
}

// throughBounceBuffer does a call of which one end is on the current context's GPU, and the other is not reached by
// the same processor.
func (c Call) throughBounceBuffer() error {
	g, err := stateOf(cuda.CurrentContext())
	if err != nil {
		return err
	}
	bounce, err := g.takeBounceBuffer()
	if err != nil {
		return err
	}
	defer g.returnBounceBuffer(bounce)
	for at := uint64(0); at < c.Part.Bytes && err == nil; at += collectives.PieceBytes {
		part := c.Part.Within(collectives.Span{Offset: at, Bytes: collectives.PieceBytes})
		steps := [2]Copy{
			{c.Shape, c.Addr, part, bounce.addr(), c.Unpacks},
			{&collectives.Shape{}, c.Packed + uintptr(at), collectives.Span{Bytes: part.Bytes}, bounce.addr(), !c.Unpacks},
		}
		owners, first := [2]cuda.Context{c.Owner, c.PackedOwner}, 0
		if c.Unpacks {
			first = 1
		}
		if err = steps[first].now(owners[first]); err == nil {
			err = steps[1-first].now(owners[1-first])
		}
	}
	return err
}

func (g *contextState) takeBounceBuffer() (pinned, error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	last := len(g.spareBounce) - 1
	if last < 0 {
		return newPinned(collectives.PieceBytes)
	}
	bounce := g.spareBounce[last]
	g.spareBounce = g.spareBounce[:last]
	return bounce, nil
}

func (g *contextState) returnBounceBuffer(bounce pinned) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.spareBounce = append(g.spareBounce, bounce)
}
