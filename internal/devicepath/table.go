package devicepath

import (
	"errors"
	"sync"

	"github.com/commsvc/commsvc/internal/cuda"
	"github.com/commsvc/commsvc/internal/cuda/kernels"
	"github.com/commsvc/commsvc/internal/devicepath/worklist"
	"github.com/commsvc/commsvc/ipc"
	"github.com/commsvc/commsvc/shm"
)

// Table is the kernel and the work lists of one CUDA context. It lasts as long as the process, because unpinning and
// freeing block while any stream waits.
type Table struct {
	id        uint32
	context   cuda.Context
	contextID uint64
	gpu       cuda.UUID
	mps       bool
	// processors is the number of the GPU's multiprocessors.
	processors uint32
	kernel     cuda.Kernel
	segment    *shm.Segment
	lists      *worklist.Table
	device     uintptr
	handle     cuda.IPCHandle
	idle       idleProbe

	mu    sync.Mutex
	units ipc.Arena
	// lastTicket is at least any ticket that a free list has had.
	lastTicket uint64
}

// newTable needs the context to be current, and no stream to be waiting.
func newTable(ctx cuda.Context, contextID uint64, id uint32) (_ *Table, err error) {
	gpu, err := ctx.Device()
	if err != nil || !gpu.TakesHostPointers() {
		return nil, errors.Join(err, errors.ErrUnsupported)
	}
	t := &Table{id: id, context: ctx, contextID: contextID, mps: gpu.UnderMPS(), processors: uint32(gpu.Processors())}
	if t.gpu, err = gpu.UUID(); err != nil {
		return nil, err
	}
	module, err := cuda.LoadModule(kernels.WorkListPTX)
	if err != nil {
		return nil, err
	}
	if t.kernel, err = module.Kernel("run_list"); err != nil {
		return nil, err
	}
	if t.segment, err = shm.Create("work lists", int(worklist.TableBytes)); err != nil {
		return nil, err
	}
	t.lists = shm.View[worklist.Table](t.segment)
	if _, err = cuda.Pin(t.segment.Addr(), int(worklist.TableBytes)); err != nil {
		t.segment.Close()
		return nil, err
	}
	if t.device, err = cuda.Alloc(worklist.DeviceBytes); err != nil {
		return nil, err
	}
	if t.handle, err = cuda.Export(t.device); err != nil {
		return nil, err
	}
	if err := t.warmUp(); err != nil {
		return nil, err
	}
	t.idle.refill()
	cuda.WatchExit()
	return t, nil
}

// warmUp zeroes the device memory, and launches the kernel once, since a first launch can block as loading does.
func (t *Table) warmUp() error {
	s, err := cuda.NewUrgentStream()
	if err != nil {
		return err
	}
	zeros := min(worklist.DeviceBytes, worklist.TableBytes)
	return errors.Join(s.Copy(t.device, t.segment.Addr(), zeros), new(worklist.Launch).Enqueue(t.context, s, t.kernel, 0, 1), s.Synchronize(), s.Destroy())
}

// unitBytes is how an ipc.Arena counts a unit.
const unitBytes = 64

// take returns the first of so many free units in a row, and the ticket of their list.
func (t *Table) take(units uint32, communicator uint64) (unit uint32, ticket uint64, ok bool) {
	t.mu.Lock()
	lease, ok := t.units.Take(uint64(units)*unitBytes, worklist.Units*unitBytes)
	t.lastTicket++
	unit, ticket = uint32(lease.Offset/unitBytes), t.lastTicket
	t.mu.Unlock()
	if ok {
		header := &t.lists.Headers[unit]
		if header.Closed() {
			header.Reset()
		}
		header.Ticket.Store(ticket)
		header.Communicator.Store(communicator)
	}
	return unit, ticket, ok
}

// giveBack frees a list whose words are zeros, and that neither a kernel nor the sidecar will touch again.
func (t *Table) giveBack(unit, units uint32) {
	header := &t.lists.Headers[unit]
	header.Communicator.Store(0)
	t.mu.Lock()
	defer t.mu.Unlock()
	t.lastTicket = max(t.lastTicket, header.Ticket.Load())
	t.units.Return(ipc.Lease{Offset: uint64(unit) * unitBytes, Bytes: uint64(units) * unitBytes})
}

// isAlive reports whether the table's context is still there. A reset gives its handle to another.
func (t *Table) isAlive() bool {
	id, err := t.context.ID()
	return err == nil && id == t.contextID
}
