package client

import (
	"cmp"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"sync"
	"time"

	"github.com/commsvc/commsvc/internal/client/operation"
	"github.com/commsvc/commsvc/internal/client/submit"
	"github.com/commsvc/commsvc/internal/cuda"
	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/internal/layout"
	"github.com/commsvc/commsvc/shm"
	"github.com/commsvc/commsvc/streams"
)

// maxParts bounds the memory for a persistent operation's marks.
const maxParts = 1 << 24

// DevicePersistent is commsvc_device_persistent_t.
type DevicePersistent struct {
	Idle, Ready, Doorbell, Done, Error, Overdue, Marks uintptr
	Timeout                                            time.Duration
}

// DeviceWindow is commsvc_device_win_t.
type DeviceWindow struct {
	Ranges, Signals, Error, Overdue uintptr
	Timeout                         time.Duration
}

// deviceState is what the device handles of one persistent operation or window hold.
type deviceState struct {
	parts    uint64
	contexts map[cuda.Context]*contextState
	pinned   uintptr
}

type contextState struct {
	memory  uintptr // the marks, or the table of ranges
	imports []uintptr
}

func (s *contextState) close() (err error) {
	// First, because it waits for the context's kernels.
	if s.memory != 0 {
		err = cuda.Free(s.memory)
	}
	for _, addr := range s.imports {
		err = cmp.Or(err, cuda.CloseImport(addr))
	}
	return err
}

// open returns the current context's memory, which the first time gets what `content` returns.
func (d *deviceState) open(ctx cuda.Context, content func(*contextState) ([]uint64, error)) (uintptr, error) {
	if s := d.contexts[ctx]; s != nil {
		return s.memory, nil
	}
	s := &contextState{}
	words, err := content(s)
	bytes := uint64(8 * len(words))
	if err == nil {
		s.memory, err = cuda.Alloc(bytes)
	}
	if err == nil {
		q := &streams.Inline{}
		q.Copy(ctx, shm.AddressOf(words), s.memory, cuda.DenseBox(bytes), false)
		err = q.Flush()
		runtime.KeepAlive(words)
	}
	if err != nil {
		_ = s.close()
		return 0, err
	}
	if d.contexts == nil {
		d.contexts = map[cuda.Context]*contextState{}
	}
	d.contexts[ctx] = s
	return s.memory, nil
}

// close waits as cudaFree does, if there is any handle.
func (d *deviceState) close() (err error) {
	var last cuda.Context
	for ctx, s := range d.contexts {
		last, err = ctx, cmp.Or(err, ctx.Do(s.close))
	}
	if d.pinned != 0 {
		err = cmp.Or(err, last.Do(func() error { return cuda.Unpin(d.pinned) }))
	}
	if *d = (deviceState{}); err != nil {
		return fault.New(fault.CUDA, "cannot give back what its device handle holds: %v", err)
	}
	return nil
}

// giveToKernels runs `prepare` in the thread's context, with what turns the address of one of the recording's flags into the
// GPU's. Then the recording counts as one that kernels use.
func giveToKernels(r *submit.Recording, call string, prepare func(ctx cuda.Context, shift uintptr) error) error {
	rank, ctx := r.Rank(), cuda.CurrentContext()
	if ctx == 0 {
		return rank.History.Refuse(call, errors.New("this thread has no CUDA context: call cudaSetDevice first"))
	}
	shift, err := r.PinFlags(ctx, 0)
	if err == nil {
		err = ctx.Do(func() error { return prepare(ctx, shift) })
	}
	if err != nil {
		cause := fault.From(err, fault.CUDA)
		return fault.New(cause.Code, "%v, %s: %s", rank.History, call, cause.Text)
	}
	r.GiveToKernels()
	return nil
}

// Device returns the handle for kernels in the thread's context.
func (ps *Persistent) Device(parts uint64) (d DevicePersistent, err error) {
	err = ps.use(func() error {
		switch known := ps.device.parts; {
		case parts < 1 || parts > maxParts:
			return fault.New(fault.Arg, "a persistent operation has 1 to %d parts, not %d", maxParts, parts)
		case known != 0 && known != parts:
			return fault.New(fault.Arg, "the persistent operation has been given %d parts before, not %d", known, parts)
		case len(ps.recordings) > 1:
			return fault.New(fault.Unsupported, "kernels cannot start a persistent operation that has several communicators: record one for each")
		case len(ps.recordings) == 0:
			ps.device.parts = parts
			return nil
		}
		r := ps.recordings[0]
		if err := r.BarHostPath(); err != nil {
			return err
		}
		return giveToKernels(r, "persistent_device", func(ctx cuda.Context, shift uintptr) (err error) {
			if i := slices.IndexFunc(r.Ops, (*operation.Operation).StagesDevice); i >= 0 {
				summary := r.Ops[i].Summary(nil)
				return fault.New(fault.Unsupported, "a kernel cannot stage memory, and in %s %s", r.Ops[i].Label(), cmp.Or(summary.Path().Reason, "the factor is read from memory"))
			}
			// The marks are 2 + parts words of 32 bits.
			d.Marks, err = ps.device.open(ctx, func(*contextState) ([]uint64, error) { return make([]uint64, (parts+3)/2), nil })
			if err != nil {
				return err
			}
			f := r.Flags
			d.Idle, d.Ready, d.Done = f.Passed.Addr()+shift, f.Ready.Addr()+shift, f.Done.Addr()+shift
			d.Error, d.Overdue = f.Error.Addr()+shift, f.Overdue.Addr()+shift
			d.Doorbell, d.Timeout = r.Rank().Stager.Mailbox.Doorbell(r.Ops[0].Index).Addr()+shift, r.Rank().History.Timeout().Limit
			ps.device.parts = parts
			return nil
		})
	})
	return d, err
}

// Device returns the handle for kernels in the thread's context.
func (w *Window) Device() (d DeviceWindow, err error) {
	c, f := w.comm, w.exposure.Flags
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.freed {
		return d, errWindowFreed
	}
	if c.nodes.spans() {
		return d, fault.New(fault.Unsupported, "%v, win_device: kernels reach a window only within a node, and this one spans several: "+
			"use the calls on a stream, or a window of a communicator split by COMMSVC_SPLIT_NODE", c)
	}
	if err := c.queue.Enter(); err != nil {
		return d, err
	}
	defer c.queue.Exit()
	err = giveToKernels(w.exposure, "win_device", func(ctx cuda.Context, shift uintptr) (err error) {
		if d.Ranges, err = w.device.open(ctx, func(s *contextState) ([]uint64, error) { return w.reachAll(ctx, s) }); err != nil {
			return err
		}
		signals := shm.AddressOf(w.signals)
		if d.Signals, err = cuda.Pin(signals, int(layout.SignalTableBytes(c.size))); err != nil {
			return err
		}
		w.device.pinned = signals
		d.Error, d.Overdue, d.Timeout = f.Error.Addr()+shift, f.Overdue.Addr()+shift, c.history.Timeout().Limit
		return nil
	})
	return d, err
}

var importing sync.Mutex

// importForKernels lets a process's endpoints map one range in turn. The driver refuses two that open it at once.
func importForKernels(handle cuda.IPCHandle) (uintptr, error) {
	importing.Lock()
	defer importing.Unlock()
	return cuda.Import(handle)
}

// reachAll returns each range's address in the current context, and its length.
func (w *Window) reachAll(ctx cuda.Context, s *contextState) (table []uint64, err error) {
	for rank, r := range w.ranges {
		addr, local := uintptr(r.Addr), w.comm.isLocal(int32(rank))
		switch {
		case r.Bytes == 0, local && r.Context == ctx:
		case r.Context == 0:
			err = errors.New("it is host memory")
		case local && r.Allocator == cuda.Plain:
			err = r.Context.Reach()
		case local || !r.Exported:
			err = errors.New("it is not cudaMalloc or commsvc_alloc memory that can be shared")
		default:
			if addr, err = importForKernels(r.Handle); err == nil {
				s.imports, addr = append(s.imports, addr), addr+uintptr(r.Offset)
			}
		}
		if err != nil {
			return nil, fault.From(fmt.Errorf("kernels cannot reach rank %d's range: %w", rank, err), fault.Unsupported)
		}
		table = append(table, uint64(addr), r.Bytes)
	}
	return table, nil
}
