package devicepath

import (
	"slices"
	"sync"
	"sync/atomic"

	"github.com/commsvc/commsvc/internal/client/operation"
	"github.com/commsvc/commsvc/internal/devicepath/worklist"
	"github.com/commsvc/commsvc/internal/layout"
	"github.com/commsvc/commsvc/internal/wire"
)

// Config describes a rank that has joined.
type Config struct {
	Peers *Peers
	// Communicator is the sidecar's number for it.
	Communicator uint64
	Ranks        int
	Advice       *layout.DeviceAdvice
	// Call sends the sidecar a request with a descriptor, and waits for the reply.
	Call func(*wire.Request, int) (*wire.Reply, error)
}

// Path is one rank's use of the device path. It is one of the movers of the rank's queue.
type Path struct {
	Config
	// open is the last table that the sidecar has been seen to know.
	open atomic.Pointer[Table]

	mu    sync.Mutex
	lists map[layout.WorkList]List // those of the submissions in flight
	// unfinished holds the lists of retired submissions that a kernel or the sidecar may still touch.
	unfinished []List
	stopped    bool
	closed     closedLists
	planSizes  []*planSize // by kind
}

// New returns a path with nothing in flight.
func New(config Config) *Path { return &Path{Config: config} }

// List is a submission's work list. The zero List is none.
type List struct {
	table    *Table
	name     layout.WorkList
	ticket   uint64
	recorded bool
	grid
}

// Table returns the list's table, or nil.
func (l *List) Table() *Table { return l.table }

func (l *List) shared() worklist.List {
	return l.table.lists.List(uint32(l.name.Unit), uint32(l.name.Units))
}

// Knows reports whether the sidecar has been given a table. If not, and with `tell`, it first gives it the table.
func (p *Path) Knows(t *Table, tell bool) bool {
	if p.open.Load() == t {
		return true
	}
	known := p.Peers.open(t, tell, p.Call)
	if known {
		p.open.Store(t)
	}
	return known
}

// Take gives a submission that is about to be posted a list of a table that the sidecar Knows, unless there is no room. If
// the submission is not posted after all, the caller must Return the list.
func (p *Path) Take(t *Table, b *operation.Batch) List {
	p.Peers.process.unmapper.yield()
	p.mu.Lock()
	defer p.mu.Unlock()
	load := p.measure(b.Ops)
	units := unitsFor(len(b.Ops), load.words)
	if units == 0 {
		return List{}
	}
	unit, ticket, ok := t.take(units, p.Communicator)
	if !ok {
		return List{}
	}
	// Only a stream that waits for the submission may be held by its kernel. A persistent operation has no stream yet.
	stays := !b.IsRequest && b.On.IsCUDA() && p.Advice.Stay.Load()
	l := List{t, layout.WorkList{Table: t.id, Unit: uint16(unit), Units: uint8(units), Stays: stays}, ticket, b.Recorded, t.gridFor(load, p.Ranks, stays)}
	if b.Ops[0].List = l.name; p.lists == nil {
		p.lists = map[layout.WorkList]List{}
	}
	p.lists[l.name] = l
	return l
}

// Return undoes Take.
func (p *Path) Return(l *List) {
	p.mu.Lock()
	defer p.mu.Unlock()
	delete(p.lists, l.name)
	l.giveBack()
}

func (l *List) giveBack() { l.table.giveBack(uint32(l.name.Unit), uint32(l.name.Units)) }

// finished reports whether the sidecar has readied the list for another use, which it does last of all by raising the ticket.
func (l *List) finished() bool { return l.shared().Ticket.Load() != l.ticket }

// clearAndGiveBack is for a list that the sidecar has let go of, but may have left in the middle of a run.
func (l *List) clearAndGiveBack() {
	clear(l.shared().Words)
	l.shared().Reset()
	l.giveBack()
}

// Spins reports whether a kernel had better take a submission's waits, which are all in the list's own launch if it is `whole`. A stream's
// own writes and waits cost microseconds, but a kernel that waits keeps other processes from their turn on the GPU, the sidecar among them.
func (p *Path) Spins(l *List, whole bool) bool {
	return l.table.mps || whole && l.name.Stays && p.Advice.Warm.Load()
}

// Posted implements inflight.Mover.
func (p *Path) Posted(*operation.Operation) {}

// Retired implements inflight.Mover.
func (p *Path) Retired(o *operation.Operation) {
	if o.List.Table == 0 {
		return
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.unfinished = append(p.unfinished, p.lists[o.List])
	if delete(p.lists, o.List); p.stopped {
		return
	}
	// A truncation can let a rank go on before the sidecar has finished with the list.
	p.unfinished = slices.DeleteFunc(p.unfinished, func(l List) bool {
		switch {
		case l.recorded:
			l.clearAndGiveBack()
		case l.finished():
			l.giveBack()
		default:
			return false
		}
		return true
	})
}

// Stop is for a communicator that has failed. It closes every list of the communicator: first this process's, which keeps the sidecar
// from offering any more of the rank's operations, and then those of the peers, whose kernels may write the rank's buffers.
func (p *Path) Stop() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.stopped {
		return
	}
	if p.stopped = true; len(p.lists) == 0 {
		return
	}
	for t := range p.Peers.process.eachTable {
		p.closed.closeAll(t.lists, nil, p.Communicator)
	}
	for _, peer := range p.Peers.tables() {
		p.closed.closeAll(peer.lists, peer, p.Communicator)
	}
}

// Touches implements inflight.Mover.
func (p *Path) Touches(o *operation.Operation) bool {
	if o.List.Table == 0 {
		return false
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	return !p.closed.allOut()
}

// Close gives back the lists of a rank that has left, unless the sidecar has not said that it has let go of them.
func (p *Path) Close(tainted bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, l := range p.unfinished {
		if _, left := l.shared().Left(); !tainted && (left || l.recorded || l.finished()) {
			l.clearAndGiveBack()
		}
	}
	p.unfinished = nil
}
