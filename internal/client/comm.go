package client

import (
	"cmp"
	"sync"
	"sync/atomic"
	"time"

	"github.com/commsvc/commsvc/collectives/topology"
	"github.com/commsvc/commsvc/internal/client/history"
	"github.com/commsvc/commsvc/internal/client/inflight"
	"github.com/commsvc/commsvc/internal/client/link"
	"github.com/commsvc/commsvc/internal/client/staging"
	"github.com/commsvc/commsvc/internal/client/submit"
	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/internal/hostpath"
	"github.com/commsvc/commsvc/internal/layout"
	"github.com/commsvc/commsvc/internal/wire"
	"github.com/commsvc/commsvc/shm"
)

// Comm is the handle of one rank of a communicator. Its fields are constant once the rank has joined.
type Comm struct {
	p          *Process
	options    options
	rank, size int
	gpu        []byte // the configured GPU's UUID, or nil
	number     uint64 // the sidecar's, for the communicator
	nodes      nodes
	localRanks []int32  // those in this process
	pace       shm.Pace // of a wait for other ranks
	cores      int      // that the ranks of this node share
	derived    bool
	dupOf      uint64 // the parent's member, if this is a dup that may become a spare
	topology   *topology.Topology

	member  *link.Member
	mailbox *staging.Mailbox
	segment *layout.CommSegment
	history *history.History
	queue   *inflight.Queue
	host    hostpath.Path
	submit  submit.Rank

	windows windowTable
	shrunk  atomic.Bool // Shrink has been called, which the sidecar remembers
	// configuring keeps changes of the name and the timeout in order on their way to the sidecar.
	configuring sync.Mutex
}

// Rank returns this rank's number.
func (c *Comm) Rank() int { return c.rank }

// Size returns the number of ranks.
func (c *Comm) Size() int { return c.size }

// String names the rank, for errors.
func (c *Comm) String() string { return c.history.String() }

// Name returns this rank's name for the communicator.
func (c *Comm) Name() string { return c.history.Name() }

// SetName changes the name.
func (c *Comm) SetName(name string) error {
	if err := checkName(name); err != nil {
		return err
	}
	return c.configure(func() { c.history.SetName(name) })
}

func checkName(name string) error {
	if len(name) > wire.MaxName {
		return fault.New(fault.Arg, "a communicator's name has at most %d bytes, not %d", wire.MaxName, len(name))
	}
	return nil
}

// Timeout returns the seconds that a wait may last, or NoTimeout.
func (c *Comm) Timeout() float64 { return cmp.Or(c.history.Timeout().Limit.Seconds(), NoTimeout) }

// SetTimeout takes what Config.Timeout does. It holds for the waits that have begun, too.
func (c *Comm) SetTimeout(seconds float64) error {
	timeout, err := readTimeout(seconds, c.p.env.Getenv)
	if err != nil {
		return err
	}
	return c.configure(func() { c.history.SetTimeout(timeout) })
}

// configure makes a change, and tells the sidecar. A sidecar that is slow to answer still reads it later.
func (c *Comm) configure(change func()) error {
	if err := c.queue.Enter(); err != nil {
		return err
	}
	defer c.queue.Exit()
	c.configuring.Lock()
	defer c.configuring.Unlock()
	change()
	timeout := c.history.Timeout()
	request := &wire.Configure{Member: c.member.ID, TimeoutNs: int64(timeout.Limit), Warns: timeout.Warns, Title: []byte(c.Name())}
	c.member.Tell(&wire.Request{Body: &wire.Request_Configure{Configure: request}})
	return nil
}

// OnFailure returns what the rank's failed operations do with their streams.
func (c *Comm) OnFailure() OnFailure { return c.queue.Policy() }

// SetOnFailure changes that, also for the streams that are held.
func (c *Comm) SetOnFailure(action OnFailure) { c.queue.SetPolicy(action) }

// SetQuietAborts chooses whether the rank prints nothing when an abort ends its operations.
func (c *Comm) SetQuietAborts(quiet bool) { c.history.QuietAborts.Store(quiet) }

// Stats returns what the rank's operations have done so far.
func (c *Comm) Stats() Stats { return c.history.WithHost(c.queue.Stats(), c.host.Stats()) }

// LastPath describes the operation that was started or recorded last.
func (c *Comm) LastPath() Path { return c.history.LastPath(c.host.Stats().Last) }

// Err returns the communicator's sticky error, or else a truncation, without waiting.
func (c *Comm) Err() error { return c.queue.Err() }

// Abort fails the communicator on every rank.
func (c *Comm) Abort() { c.queue.Abort() }

// Synchronize waits until their streams have passed the rank's operations so far, and returns the communicator's error if
// that has cost an operation.
func (c *Comm) Synchronize() error {
	c.host.SettleAll()
	return c.queue.Synchronize()
}

// Free waits for the rank's operations, and leaves. It returns the error of a failed operation if no call has yet.
func (c *Comm) Free() error {
	c.host.SettleAll()
	err := c.queue.Free(func() {
		c.host.Close()
		c.p.spares.release(func(s *spare) bool { return s.dupOf == c.member.ID || !c.derived })
	}, c.derived)
	if !c.p.connector.Connected() {
		c.p.device.AwaitUnmapping()
	}
	return err
}

// close gives back what the rank holds, once its queue has no more use for it.
func (c *Comm) close(tainted bool) {
	c.member.Detach()
	c.p.mailboxes.Put(c.mailbox, tainted)
	if c.segment != nil {
		c.segment.Close()
		c.host.Unmap()
		c.submit.Device.Close(tainted)
	}
}

// call sends a request and waits for the reply, for as long as the communicator has not failed.
func (c *Comm) call(request *wire.Request) (link.Answer, error) {
	return c.member.Call(request, wire.NoFD, c.checkCall)
}

// checkCall is called once in each shm.Tick of a wait for the sidecar's reply.
func (c *Comm) checkCall(waited time.Duration) {
	c.mailbox.Heartbeat.Add(1)
	c.queue.CheckOverdue(waited)
}
