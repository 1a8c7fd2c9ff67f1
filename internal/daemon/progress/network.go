package progress

import (
	"time"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/internal/hostpath"
	"github.com/commsvc/commsvc/internal/observe"
	"github.com/commsvc/commsvc/internal/wire"
)

// Network is the other nodes of a communicator. Only the communicator's goroutine calls it.
type Network struct {
	Links
	Collectives
	Inquirer
}

// Links carries the news between the nodes.
type Links interface {
	// Poll acts on what has arrived, also after a failure, and reports whether that was anything.
	Poll() bool
	// Flush sends what the last poll has left to be sent, and Rest comes before the goroutine sleeps.
	Flush()
	Rest()
	// Busy reports whether the goroutine must wake up for Check even if its ranks are idle.
	Busy() bool
	// Check comes with each of the watchdog's checks.
	Check() *fault.Error
	// Left tells the other nodes that a member has departed.
	Left(m *Member)
	// Lingers reports whether other nodes may still need this node, although all its ranks have departed.
	Lingers() bool
	// DueFailure returns the failure of another node that has been put off for a moment, or nil.
	DueFailure() *fault.Error
	// Abandon tells the other nodes of the communicator's failure, and drops all data that is on its way.
	Abandon(err *fault.Error)
}

// Collectives is told of the three steps by which the ranks of this node come to a collective.
type Collectives interface {
	// FirstCalled may return the failure of a call that differs from another node's.
	FirstCalled(o *Operation) *fault.Error
	// AllCalled may return what the ranks disagree on.
	AllCalled(o *Operation) error
	// AllReached must see to it that the Runner runs the operation.
	AllReached(o *Operation)
}

// Purpose tells apart the inquiries that can be under way at the same time.
type Purpose int

// The purposes.
const (
	ForWatchdog Purpose = iota
	ForObservers
	ForProbe
	Purposes
)

// Inquirer finds out how far the ranks of other nodes are.
type Inquirer interface {
	// Informed starts an inquiry unless one is under way. It ends the inquiry and returns true once the other nodes
	// have answered, or have had their time.
	Informed(Purpose) bool
	// Forget ends an inquiry whose answer is no longer needed.
	Forget(Purpose)
	// Probe takes the length of the longest wait at each check, and whether some wait is slow enough for a warning. It
	// inquires now and then about a long wait, in case that is part of a deadlock.
	Probe(waited time.Duration, slow bool)
	// RemoteRanks describes the ranks of other nodes, as of their last answers.
	RemoteRanks() []observe.Rank
}

// RemoteRank is a Member on another node.
type RemoteRank interface {
	// Send takes a new message to the rank, and gives the message its RemoteEnd.
	Send(msg *Message)
	// Forward takes a whole eager message to the rank. It counts against its sender's pool, and its data is not used after the call.
	Forward(from, to *Member, m *hostpath.Drained)
	// Cancel tries to take back a message that Send was given.
	Cancel(msg *Message)
	// Access runs a put, a get or an accumulate on the rank's window, and ends it with Windows.FinishAccess.
	Access(origin *Part)
	// Status returns how far the rank is, as of a time or later. It returns nil unless that is recent, or else is the
	// answer to the last inquiry and is newer than a wait that began at `since`.
	Status(since time.Time) (_ *wire.RankStatus, asOf time.Time)
}

// RemoteEnd is the end of a Message that is on another node.
type RemoteEnd interface {
	// Advance follows any change at this node's end, while the message's data has yet to leave or to arrive.
	Advance()
	// Release says that this node needs the message no more: a send's data has been copied to Kept, or data that has
	// arrived there has been delivered or never will be.
	Release()
	// Late reports whether the data waits for the stream of the other end, and which stream that is.
	Late() (stream uint64, late bool)
}

// Transfer is the internode side of an Operation. It takes the place of the operation's pieces with steps of its own,
// each of which it hands to Runner.Resume.
type Transfer interface {
	// Bounce returns what the copy thread of the Part at a place copies for one side of the step, if anything.
	Bounce(place int, side collectives.Side) (span collectives.Span, cells [2]uint64, ok bool)
	// StartStep gives the step to the executor, and EndStep follows. The Parts are claimed during both.
	StartStep() error
	EndStep()
}

// oneNode is the Network of a communicator whose ranks are all on this node.
type oneNode struct{ runner *Runner }

func (oneNode) Poll() bool                          { return false }
func (oneNode) Flush()                              {}
func (oneNode) Rest()                               {}
func (oneNode) Busy() bool                          { return false }
func (oneNode) Check() *fault.Error                 { return nil }
func (oneNode) Left(*Member)                        {}
func (oneNode) Lingers() bool                       { return false }
func (oneNode) DueFailure() *fault.Error            { return nil }
func (oneNode) Abandon(*fault.Error)                {}
func (oneNode) Informed(Purpose) bool               { return true }
func (oneNode) Forget(Purpose)                      {}
func (oneNode) Probe(time.Duration, bool)           {}
func (oneNode) RemoteRanks() []observe.Rank         { return nil }
func (oneNode) FirstCalled(*Operation) *fault.Error { return nil }
func (n oneNode) AllReached(o *Operation)           { n.runner.activate(o) }

func (n oneNode) AllCalled(o *Operation) (err error) {
	if o.Call.Kind.Varies() {
		err = o.Call.AgreeOnLengths(len(o.Parts), func(rank int, side collectives.Side) collectives.Blocks {
			return o.Parts[rank].Buffers[side].Blocks
		})
	}
	if err == nil {
		n.runner.offers.offer(o)
	}
	return err
}
