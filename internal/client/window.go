package client

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/client/inflight"
	"github.com/commsvc/commsvc/internal/client/operation"
	"github.com/commsvc/commsvc/internal/client/submit"
	"github.com/commsvc/commsvc/internal/cuda"
	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/internal/layout"
	"github.com/commsvc/commsvc/shm"
	"github.com/commsvc/commsvc/streams"
)

// Window is a rank's view of a window.
type Window struct {
	signals layout.SignalTable
	comm    *Comm
	// id is never used again in the communicator, and index is that of the signals in its segment.
	id       uint32
	index    int32
	exposure *submit.Recording // the rank's range, as the sidecar knows it
	ranges   []windowRange     // by rank

	mu     sync.Mutex
	freed  bool
	device deviceState
}

// windowRange is what a rank tells the others of its range.
type windowRange struct {
	Addr, Bytes uint64
	Index       int32 // of the window
	Allocator   cuda.Allocator
	// These are for kernels. If Exported, the range is at Offset in the allocation of Handle.
	Exported bool
	Context  cuda.Context
	Offset   uint64
	Handle   cuda.IPCHandle
}

// Comm returns the window's communicator.
func (w *Window) Comm() *Comm { return w.comm }

var errWindows = fmt.Errorf("a communicator has at most %d windows at a time", collectives.MaxWindows)

// windowTable deals out the indices of a communicator's windows.
type windowTable struct {
	mu     sync.Mutex
	inUse  [collectives.MaxWindows]bool
	lastID uint32
}

func (t *windowTable) isFull() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return !slices.Contains(t.inUse[:], false)
}

// add gives a window its index, its id and its signals.
func (t *windowTable) add(w *Window) (err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	index := slices.Index(t.inUse[:], false)
	if index < 0 {
		return fault.From(errWindows, fault.Arg)
	}
	if w.signals, err = w.comm.segment.SignalTable(index); err != nil {
		return err
	}
	t.lastID++
	t.inUse[index], w.index, w.id = true, int32(index), t.lastID
	return nil
}

func (t *windowTable) remove(w *Window) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.inUse[w.index] = false
}

// CreateWindow returns the work of making a window. `deliver` gets it before Run or Group.End returns.
func (c *Comm) CreateWindow(addr uintptr, bytes uint64, deliver func(*Window)) (*Work, error) {
	o := &operation.Operation{}
	o.Message = collectives.Message{Verb: collectives.Exposes, Peer: int32(c.rank)}
	err := o.Message.Resolve(addr, bytes, new(collectives.Byte.Type()), c.size, &o.Buffers[collectives.Send].Buffer)
	// The range is both read and written.
	if o.Buffers[collectives.Recv] = o.Buffers[collectives.Send]; err == nil {
		err = o.Inspect(&c.p.heap, &operation.Stream{})
	}
	if err == nil && c.windows.isFull() {
		err = errWindows
	}
	if err != nil {
		return nil, c.history.Refuse("win_create", err)
	}

	w := &Window{comm: c, ranges: make([]windowRange, c.size)}
	call := collectives.Call{Kind: collectives.CreateWindow, Type: collectives.Byte, Count: uint64(shm.SizeOf[windowRange]())}
	work, err := c.Collective(call, collectives.Arguments{Addrs: [2]uintptr{collectives.InPlace, shm.AddressOf(w.ranges)}}, streams.Blocking{})
	if err != nil {
		return nil, err
	}
	// The sidecar knows every range by the time that any rank returns.
	work.Prelude = func() { w.expose(o) }
	work.Sequel = func(err error) error {
		if err == nil {
			err = w.checkRanges()
		}
		if err == nil {
			c.history.SetLast(o.Summary(nil))
			deliver(w)
		} else if w.exposure != nil {
			w.withdraw()
		}
		return err
	}
	return work, nil
}

// expose records the operation that stands for the rank's range. If it cannot, the communicator has failed or is freed.
func (w *Window) expose(o *operation.Operation) {
	c := w.comm
	if c.queue.Enter() != nil {
		return
	}
	defer c.queue.Exit()
	if c.queue.Cause() != nil {
		return
	}
	if err := c.windows.add(w); err != nil {
		c.queue.Fail(fault.From(err, fault.System))
		return
	}
	o.Message.Tag, o.Access.Window = w.index, w.id
	// No rank signals this one before it has heard from it.
	clear(w.signals.Of(c.rank, c.size))

	b := &o.Buffers[collectives.Recv]
	mine := windowRange{Addr: uint64(b.Addr), Bytes: b.Extent, Index: w.index, Allocator: b.Allocator, Context: b.Context}
	if b.Allocator == cuda.Plain && b.Exportable && !c.options.forceStaging {
		mine.Offset = uint64(b.Addr - b.Start)
		mine.Exported = b.Context.Do(func() (err error) { mine.Handle, err = cuda.Export(b.Start); return err }) == nil
	}
	w.ranges[c.rank] = mine
	w.exposure, _ = c.submit.Record(o)
}

func (w *Window) checkRanges() error {
	if slices.ContainsFunc(w.ranges, func(r windowRange) bool { return r.Index != w.index }) {
		w.comm.queue.Fail(fault.New(fault.Mismatch, "the ranks have not created and freed their windows in the same order and the same groups"))
		return w.comm.Err()
	}
	return nil
}

// withdraw returns when nothing of the library's touches the rank's range.
func (w *Window) withdraw() {
	w.exposure.Withdraw()
	w.comm.windows.remove(w)
}

var errWindowFreed = fault.New(fault.Arg, "the window has been freed")

// Free returns the work of freeing the window. `freed` is called before Run or Group.End returns.
func (w *Window) Free(freed func()) (*Work, error) {
	work, err := w.collective(collectives.FreeWindow, streams.Blocking{})
	if err != nil {
		return nil, err
	}
	var closing error
	var again bool
	// This rank's operations and kernels have ended by the time that any rank returns.
	work.Prelude = func() {
		// The collective that follows returns the error.
		w.comm.queue.DrainWindow(w.id)
		w.mu.Lock()
		defer w.mu.Unlock()
		again, w.freed, closing = w.freed, true, w.device.close()
	}
	work.Sequel = func(err error) error {
		if again {
			return errWindowFreed
		}
		w.withdraw()
		if freed(); errors.Is(err, inflight.ErrFreed) {
			err = nil
		}
		return cmp.Or(err, closing)
	}
	return work, nil
}

// Fence returns the work of a fence.
func (w *Window) Fence(stream streams.Stream) (*Work, error) {
	return w.collective(collectives.Fence, stream)
}

func (w *Window) collective(kind collectives.Kind, stream streams.Stream) (*Work, error) {
	work, err := w.comm.Collective(collectives.Call{Kind: kind}, collectives.Arguments{}, stream)
	if err == nil {
		work.Ops[0].Access.Window = w.id
	}
	return work, err
}

// Size returns the length of a rank's range.
func (w *Window) Size(rank int) (uint64, error) {
	if rank < 0 || rank >= len(w.ranges) {
		return 0, w.comm.history.Refuse("win_size", fmt.Errorf("rank %d is not one of the ranks 0 to %d", rank, len(w.ranges)-1))
	}
	return w.ranges[rank].Bytes, nil
}

// Access checks a one-sided operation. The Tag of its End is a signal, or collectives.NoSignal.
func (w *Window) Access(e End, access collectives.Access, stream streams.Stream) (*Work, error) {
	c, name := w.comm, e.Verb.String()
	work, err := c.submit.NewWork(stream)
	if err == nil {
		err = c.addEnd(work, &e)
	}
	if access.Window = w.id; err == nil && len(work.Ops) > 0 {
		work.Ops[0].Access = access
		err = w.check(work.Ops[0])
	}
	if err != nil {
		return nil, c.history.Refuse(name, err)
	}
	work.Status = EmptyStatus()
	return work, nil
}

func (w *Window) check(o *operation.Operation) error {
	target := w.ranges[o.Message.Peer]
	if err := o.Access.Check(o.Message, target.Bytes); err != nil || o.Message.Bytes == 0 {
		return err
	}
	accessed := collectives.Buffer{
		Addr: uintptr(target.Addr + o.Access.Offset), Extent: o.Message.Bytes, Blocks: collectives.Uniform(1, o.Message.Bytes),
	}
	if w.comm.isLocal(o.Message.Peer) && collectives.Overlap(&o.Buffers[o.Message.Verb.Side()].Buffer, &accessed) {
		return errors.New("the buffer overlaps the bytes of the window that it accesses")
	}
	return nil
}

// isLocal reports whether a rank is in this process.
func (c *Comm) isLocal(rank int32) bool {
	return int(rank) == c.rank || slices.Contains(c.localRanks, rank)
}
