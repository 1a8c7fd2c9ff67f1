// Package membership forms communicators from the joins of their ranks, shrinks them, and ends memberships.
//
// A Member is at any time in one of three states:
//
//	waiting  in a formation (a join by name, join.go) or in a shrink (shrink.go), with a timer for its timeout
//	running  in a group, whose goroutine in package progress owns the member's mailbox (group.go)
//	neither  its join has failed; it has been told, and has yet to leave
//
// The Registry's lock guards all of this. Under it, the package may send to sessions and to other nodes, neither of which
// blocks, and may take the locks of package monitor. It never waits for a communicator's goroutine.
package membership

import (
	"cmp"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/daemon/progress"
	"github.com/commsvc/commsvc/internal/daemon/session"
	"github.com/commsvc/commsvc/internal/engine"
	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/internal/observe"
	"github.com/commsvc/commsvc/internal/wire"
)

// Sidecar is what the registry needs of the sidecar. Its functions must not take a lock.
type Sidecar struct {
	progress.Sidecar
	NewExecutor func(peerLimits []collectives.Distance) *engine.Executor
	// Processes counts the sidecar's clients.
	Processes func() int
}

// Registry has the communicators of a sidecar, from the first join of each until its goroutine ends.
type Registry struct {
	sidecar *Sidecar
	running sync.WaitGroup
	lastID  atomic.Uint64

	mu      sync.Mutex
	forming map[joinName]*formation
	stores  segmentStores
	groups  int
	retired bool
}

// New returns an empty registry.
func New(sidecar *Sidecar) *Registry {
	return &Registry{sidecar: sidecar, forming: map[joinName]*formation{}, stores: segmentStores{}}
}

// Join enters a new member into the communicator that its Join names. The member is answered once that has formed or
// failed, unless there is an error now. `parent` and `shrinks` are the members of the same process that the Join refers
// to, or nil.
func (r *Registry) Join(m *Member, join *wire.Join, parent, shrinks *Member) *fault.Error {
	r.mu.Lock()
	defer r.mu.Unlock()
	switch {
	case join.GetShrinks() == 0:
		return r.joinLocked(m, join, parent)
	case shrinks == nil || shrinks.group == nil:
		return fault.New(fault.Arg, "the sidecar refuses a malformed shrink")
	}
	return shrinks.group.shrinks.enterLocked(m, shrinks.Rank)
}

// Leave ends a membership in any state, and answers the request. `lost` says that the member's process has gone instead.
func (r *Registry) Leave(m *Member, request uint64, lost bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	departure := progress.Departure{Member: m.Member, Request: request, Lost: lost}
	if m.group != nil {
		m.group.comm.Depart(departure)
		m.group.shrinks.excludeLocked(m.Rank)
		return
	}
	if m.waitsIn != nil {
		m.waitsIn.quitLocked(m, lost)
	}
	departure.Complete()
}

// Renew follows a member into the communicator that reuses its old one. Nothing has been posted to the old one, so only
// what observers see changes: the name, and with the renewal of rank 0 the ID.
func (r *Registry) Renew(m *Member, title []byte) *fault.Error {
	comm := r.Communicator(m)
	if comm == nil {
		return fault.New(fault.Arg, "the sidecar refuses a malformed renewal")
	}
	err := m.Configure(int64(m.Terms().Timeout), m.Terms().Warns, title)
	if err == nil && m.Rank == 0 {
		comm.Watch.Renew(r.lastID.Add(1))
	}
	return err
}

// Communicator returns a member's communicator, or nil. The caller may wake it, and read its ranks' sessions.
func (r *Registry) Communicator(m *Member) *progress.Communicator {
	r.mu.Lock()
	defer r.mu.Unlock()
	if m == nil || m.group == nil {
		return nil
	}
	return m.group.comm
}

// Retire sends all joins by name to the next sidecar, now and from now on. Communicators can still be derived and shrunk.
func (r *Registry) Retire() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.retired = true
	for name, f := range r.forming {
		if name.parent == 0 {
			f.dissolveLocked(session.ErrRetired)
		}
	}
}

// Count returns the number of communicators that are running.
func (r *Registry) Count() int {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.groups
}

// Wait returns when no communicator and no rendezvous is running.
func (r *Registry) Wait() { r.running.Wait() }

// Joins describes the communicators that some ranks have yet to join.
func (r *Registry) Joins() []observe.Join {
	r.mu.Lock()
	defer r.mu.Unlock()
	joins := []observe.Join{}
	for _, f := range r.forming {
		missing := f.missingLocked()
		joins = append(joins, observe.Join{
			Name: fault.Plain(f.first.Terms().Name), Size: len(f.members), Missing: missing, Reason: fmt.Sprint(missing, " not joined yet"),
		})
	}
	slices.SortFunc(joins, func(a, b observe.Join) int { return cmp.Compare(a.Name, b.Name) })
	return joins
}
