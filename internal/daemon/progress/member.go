package progress

import (
	"fmt"
	"sync/atomic"
	"time"

	"github.com/commsvc/commsvc/internal/daemon/diagnose"
	"github.com/commsvc/commsvc/internal/daemon/monitor"
	"github.com/commsvc/commsvc/internal/daemon/session"
	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/internal/layout"
	"github.com/commsvc/commsvc/internal/wire"
)

// Roster is the members of a communicator.
type Roster struct {
	Members []*Member // by rank
	Local   []*Member // those of this node, by Place
	// FirstLeft is the first member to have left in good order, of this node if any has; or nil.
	FirstLeft *Member

	present int // the local members that have not departed
}

func newRoster(members []*Member) Roster {
	r := Roster{Members: members}
	ranksIn := map[*session.Session]int{}
	for _, m := range members {
		if m.Session != nil {
			m.Place, r.Local = len(r.Local), append(r.Local, m)
			ranksIn[m.Session]++
		}
	}
	for _, m := range r.Local {
		m.Identity = diagnose.Identity{Process: m.Session.ID, Member: m.ID, HasSiblings: ranksIn[m.Session] > 1}
	}
	r.present = len(r.Local)
	return r
}

// name is what the first rank of this node calls the communicator, in a form that is safe to show.
func (r *Roster) name() string {
	if len(r.Local) == 0 {
		return ""
	}
	return fault.Plain(r.Local[0].Terms().Name)
}

// Member is one rank of a communicator. A rank of this node has a Session and a Mailbox, and any other has a Remote.
type Member struct {
	Rank    int
	Session *session.Session
	ID      uint64 // the name that the process has for the member
	Mailbox *layout.Mailbox
	Remote  RemoteRank
	// Process names the rank's process, if that is known. Node names its node, if the communicator spans nodes.
	Process, Node string
	Identity      diagnose.Identity // zero while it is unknown

	Place       int    // among the members of this node
	Collectives uint64 // the sequence number of its last collective
	Departed    bool

	terms       atomic.Pointer[Terms]
	runningTime diagnose.RunningTime
	leaving     bool
	keptLast    bool // its last eager send from device memory was kept
	ring        eagerRingState
	watch       *monitor.Watch
	finished    monitor.Tallies
	traffic
}

// traffic is what a member has in flight.
type traffic struct {
	head       uint32  // in Mailbox.Posted
	parts      []*Part // in no order
	bySlot     []*Part
	streams    []stream
	finishing  []*Submission // those whose parts have all finished, until their kernels have left
	doorbells  []*doorbellGroup
	due        []*recording       // those whose next run may be sure to come
	windows    map[uint32]*window // by Access.Window
	copyThread copyThread
	inbox      inbox
	pool       pool
	spare      spares
}

// Terms is what a rank can change after its join.
type Terms struct {
	Timeout time.Duration // 0 for none
	Warns   bool          // of a slow wait
	Name    string        // of the communicator
}

// Configure sets the member's Terms.
func (m *Member) Configure(timeout int64, warns bool, name []byte) *fault.Error {
	if timeout < 0 || len(name) > wire.MaxName {
		return fault.New(fault.Arg, "the sidecar refuses a malformed timeout or name")
	}
	m.terms.Store(&Terms{time.Duration(timeout), warns, string(name)})
	return nil
}

// Terms returns what Configure was last given.
func (m *Member) Terms() *Terms { return m.terms.Load() }

// RunningTime returns the time for which both the rank's process and the sidecar have run since the first call.
func (m *Member) RunningTime() time.Duration { return m.runningTime.Now(m.Mailbox.Heartbeat.Load()) }

// Warn has the rank print a line.
func (m *Member) Warn(text string) {
	m.Session.Send(&wire.Reply{Member: m.ID, Warning: wire.Printable(text)}, wire.NoFD)
}

func (m *Member) String() string {
	switch {
	case m.Node == "":
		return fmt.Sprintf("rank %d (%s)", m.Rank, m.Process)
	case m.Process == "":
		return fmt.Sprintf("rank %d (on %s)", m.Rank, m.Node)
	}
	return fmt.Sprintf("rank %d (%s, on %s)", m.Rank, m.Process, m.Node)
}

// abortError returns the failure of a member that has given up on the communicator, or nil.
func (m *Member) abortError() *fault.Error {
	note := m.Mailbox.Failure.Get()
	if note == nil {
		return nil
	}
	code := fault.Aborted
	switch note.Code {
	case fault.Timeout, fault.PeerLost:
		code = note.Code
	case fault.Sidecar: // which only other nodes can hear of
		code = fault.PeerLost
	}
	return fault.New(code, "%v gave up: %s", m, note.Text)
}

// abandon lets go of all that the member has in flight, once the executor has stopped for good.
func (m *Member) abandon() {
	for _, p := range m.parts {
		p.unclaim()
		p.releaseRegions()
	}
	m.closeWindows()
	m.traffic = traffic{}
}
