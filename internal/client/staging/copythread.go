package staging

import (
	"sync"
	"sync/atomic"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/client/operation"
	"github.com/commsvc/commsvc/internal/engine"
	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/internal/layout"
	"github.com/commsvc/commsvc/shm"
	"github.com/commsvc/commsvc/streams"
)

// Rank is what a CopyThread needs of its rank.
type Rank interface {
	// Retain keeps the mailbox and the communicator's segment mapped until Exit. It takes no lock.
	Retain()
	Exit()
	Fail(cause *fault.Error)
}

// CopyThread is the goroutine that copies a rank's bounced buffers whenever the sidecar asks, so that they make progress
// while the application makes no call. It runs only while there are such buffers. It is an inflight.Mover.
type CopyThread struct {
	rank    Rank
	sidecar streams.Doorbell
	mailbox *Mailbox
	segment uintptr // the address of the communicator's
	pace    shm.Pace
	stopped atomic.Bool

	mu      sync.Mutex
	running bool
	bounced map[uint32]*operation.Operation // the operations in flight that have a bounced buffer, by slot
	copying *operation.Operation
}

// NewCopyThread returns an idle copy thread.
func NewCopyThread(rank Rank, sidecar streams.Doorbell, mailbox *Mailbox, segment uintptr, pace shm.Pace) *CopyThread {
	return &CopyThread{rank: rank, sidecar: sidecar, mailbox: mailbox, segment: segment, pace: pace, bounced: map[uint32]*operation.Operation{}}
}

// Posted starts the goroutine if the operation needs it.
func (t *CopyThread) Posted(o *operation.Operation) {
	if !o.Uses(layout.Bounced) {
		return
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.bounced[o.Index] = o; !t.running {
		t.running = true
		t.rank.Retain()
		go t.run()
	}
}

// Retired forgets the operation.
func (t *CopyThread) Retired(o *operation.Operation) {
	if o.Uses(layout.Bounced) {
		t.mu.Lock()
		defer t.mu.Unlock()
		delete(t.bounced, o.Index)
	}
}

// Stop keeps any further copy from beginning, and ends the goroutine.
func (t *CopyThread) Stop(*fault.Error) {
	if !t.stopped.Swap(true) {
		t.mailbox.CopyRequest.Asked.Ring()
	}
}

// Touches reports whether a buffer of the operation is being copied.
func (t *CopyThread) Touches(o *operation.Operation) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.copying == o
}

// run ends only when it has been idle for a tick, so that a loop of calls keeps one goroutine.
func (t *CopyThread) run() {
	defer t.rank.Exit()
	request := &t.mailbox.CopyRequest
	backoff := shm.Backoff{Pace: t.pace}
	backoff.Park = backoff.Nap
	for {
		switch asked := request.Asked.Load(); {
		case t.stopped.Load():
			return
		case asked == request.Served.Load():
			if request.Asked.Pause(asked, &backoff, shm.Tick); backoff.Ticked() && !t.isNeeded() {
				return
			}
		case t.copy(collectives.Send, request.Copies[collectives.Send]) && t.copy(collectives.Recv, request.Copies[collectives.Recv]):
			request.Served.Store(asked)
			t.sidecar.Ring()
			backoff.Reset()
		default:
			return
		}
	}
}

func (t *CopyThread) isNeeded() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.running = len(t.bounced) > 0
	return t.running
}

// copy does one side of the sidecar's request, and reports whether the thread goes on.
func (t *CopyThread) copy(side collectives.Side, job layout.Copy) bool {
	if job.Piece.Bytes == 0 {
		return true
	}
	// Whoever calls Stop and then Touches either finds this copy, or has kept it from beginning.
	t.mu.Lock()
	o := t.bounced[job.Slot]
	if t.stopped.Load() {
		t.mu.Unlock()
		return false
	}
	t.copying = o
	t.mu.Unlock()

	var err error
	if job.Cells[0] != 0 {
		err = shm.Guard(func() { t.copyCells(o, &o.Buffers[side], job) })
	} else {
		q := &streams.Inline{}
		copyPiece(q, t.mailbox, o, side, job.Piece, job.Inbound)
		err = q.Flush()
	}

	t.mu.Lock()
	t.copying = nil
	t.mu.Unlock()
	if err != nil {
		t.rank.Fail(CopyFailure(err))
	}
	return err == nil
}

// copyCells loads or unloads a shared workspace in the communicator's segment. It needs a shm.Guard.
func (t *CopyThread) copyCells(o *operation.Operation, b *operation.Buffer, job layout.Copy) {
	piece := b.Blocks.At(0).Within(job.Piece)
	own := []uintptr{b.Addr + uintptr(piece.Offset)}
	cells := []uintptr{t.segment + uintptr(job.Cells[0]), t.segment + uintptr(job.Cells[1])}
	switch {
	case job.Inbound:
		shm.Move(cells[0], own[0], piece.Bytes)
	case job.Cells[1] == 0:
		shm.Move(own[0], cells[0], piece.Bytes)
	default:
		call := o.Call
		if call.Op == collectives.PremulSum {
			call.Op = collectives.Sum
		}
		shm.Touch(own[0], piece.Bytes, true)
		combiner := engine.CombinerOf(call)
		combiner.Combine(cells, own, piece.Bytes)
	}
}
