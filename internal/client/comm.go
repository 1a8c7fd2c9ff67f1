package client

import (
	"sync"
	"time"

	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/internal/wire"
	"github.com/commsvc/commsvc/ipc"
	"github.com/commsvc/commsvc/shm"
)

// leaveLimit bounds the wait for a failed communicator's streams, and Free's wait for the
// sidecar. What is still in use after that is given back later.
const leaveLimit = time.Second

// Comm is one rank of a communicator.
type Comm struct {
	settings
	p          *Process
	member     uint64
	rank, size int
	name       string // empty for the world
	label      string // for messages
	segment    *ipc.Segment
	mailbox    *wire.Mailbox
	failed     chan struct{} // closed once failure is set
	order      sync.Mutex

	// Set under p.mu while joining, and constant afterwards.
	session  *session
	board    *shm.Segment
	bell     *shm.Flag
	siblings *siblings

	// Guarded by p.mu.
	failure   *failure
	inflight  []*operation // in call order
	freeSlots []uint32
	stagings  map[streamKey]*staging
	stats     Stats
	// The buffer that was last staged, and why.
	stagedName, stagedWhy string
	users                 int // the handle, and each goroutine that may still touch the mailbox
	joined                bool
	freed                 bool
	// tainted says that the sidecar or a broken stream may yet write to the mailbox.
	tainted bool
}

// Stats is commsvc_stats_t.
type Stats struct {
	Issued, Retired, OnGPU, OnCPU, Staged uint64
	Reason                                string
}

// open gives a new Comm its mailbox, and makes it known to the process.
func (c *Comm) open() (err error) {
	if c.segment, err = c.p.mailboxes.Get(); err != nil {
		return fault.From(err, fault.System)
	}
	c.mailbox = shm.View[wire.Mailbox](c.segment.Segment)
	c.mailbox.Reset()
	c.failed, c.stagings, c.users = make(chan struct{}), map[streamKey]*staging{}, 1
	for slot := range uint32(wire.Slots) {
		c.freeSlots = append(c.freeSlots, wire.Slots-1-slot)
	}
	c.p.mu.Lock()
	defer c.p.mu.Unlock()
	c.p.members++
	c.member = c.p.members
	c.p.comms[c.member] = c
	return nil
}

// Rank returns this rank's number.
func (c *Comm) Rank() int { return c.rank }

// Size returns the number of ranks.
func (c *Comm) Size() int { return c.size }

// Stats returns what the rank's operations have done so far.
func (c *Comm) Stats() Stats {
	c.p.mu.Lock()
	defer c.p.mu.Unlock()
	c.retireOldestLocked()
	stats := c.stats
	stats.Retired = stats.Issued
	if stats.Staged > 0 {
		stats.Reason = c.stagedName + " was staged because " + c.stagedWhy
	}
	if len(c.inflight) > 0 {
		stats.Retired = c.inflight[0].sequence - 1
	}
	return stats
}

var errFreed = fault.New(fault.Arg, "the communicator has been freed")

// enter keeps the mailbox mapped until exit.
func (c *Comm) enter() error {
	c.p.mu.Lock()
	defer c.p.mu.Unlock()
	if c.freed {
		return errFreed
	}
	c.users++
	return nil
}

func (c *Comm) exit() {
	c.p.mu.Lock()
	defer c.p.mu.Unlock()
	c.users--
	c.retireOldestLocked()
	c.closeIfUnusedLocked()
}

// Free waits for the rank's operations, and leaves. It returns the error of a failed operation if
// no call has yet.
func (c *Comm) Free() error {
	c.p.mu.Lock()
	freed := c.freed
	c.freed = true
	c.p.mu.Unlock()
	if freed {
		return errFreed
	}
	for !c.drain(c.timeout) {
		c.fail(errInterrupted)
	}

	c.p.mu.Lock()
	f := c.failure
	unseen := f != nil && f.operation != "" && !f.seen
	c.p.forgetLocked(f)
	c.p.mu.Unlock()
	c.leave()
	if unseen {
		return f.report()
	}
	return nil
}

// leave tells the sidecar, and gives up the handle's hold on the mailbox.
func (c *Comm) leave() {
	request := &wire.Request{Body: &wire.Request_Leave{Leave: &wire.Leave{Member: c.member}}}
	if c.session != nil && !c.session.askWithin(request, leaveLimit) {
		c.p.mu.Lock()
		c.tainted = true
		c.p.mu.Unlock()
	}
	c.exit()
}

// closeIfUnusedLocked gives back what a freed communicator holds, once nothing uses it.
func (c *Comm) closeIfUnusedLocked() {
	p := c.p
	if c.users > 0 || len(c.inflight) > 0 || p.comms[c.member] != c {
		return
	}
	delete(p.comms, c.member)
	if c.tainted {
		c.segment.Discard()
	} else {
		p.mailboxes.Put(c.segment)
	}
	if c.board != nil {
		c.board.Close()
		c.siblings.leaveLocked(c.session)
	}
	if c.session != nil {
		c.session.detachLocked()
	}
	if len(p.comms) == 0 {
		p.mailboxes.Trim()
		p.windows.Trim()
	}
}
