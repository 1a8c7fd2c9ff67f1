package client

import (
	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/wire"
	"github.com/commsvc/commsvc/shm"
	"github.com/commsvc/commsvc/streams"
)

// courier is the goroutine that copies a rank's carried buffers whenever the sidecar asks, so that
// they make progress while the application makes no call. Its fields are guarded by p.mu.
type courier struct {
	running, dismissed bool
	customers          int      // the operations in flight that have a carried buffer
	inside             *handoff // whose buffer it is copying
}

func (c *Comm) hireCourierLocked() {
	if c.courier.customers++; !c.courier.running {
		c.courier.running = true
		c.users++
		go c.runErrands()
	}
}

// dismissCourier makes the courier of a communicator that has been left end at once.
func (c *Comm) dismissCourier() {
	c.p.mu.Lock()
	defer c.p.mu.Unlock()
	c.courier.dismissed = true
	c.mailbox.Errand.Asked.Ring()
}

// runErrands ends only when it has been idle for a tick, so that a loop of calls keeps one courier.
func (c *Comm) runErrands() {
	defer c.exit()
	errand := &c.mailbox.Errand
	for backoff := (shm.Backoff{}); ; {
		if asked := errand.Asked.Load(); asked != errand.Served.Load() {
			if !c.carry(errand) {
				return
			}
			errand.Served.Store(asked)
			c.bell.Ring()
			backoff.Reset()
		} else if errand.Asked.Pause(asked, &backoff, shm.Tick); backoff.Ticked() && !c.keepCourier() {
			return
		}
	}
}

func (c *Comm) keepCourier() bool {
	c.p.mu.Lock()
	defer c.p.mu.Unlock()
	c.courier.running = c.courier.customers > 0
	return c.courier.running
}

// carry does an errand, unless the communicator has failed.
func (c *Comm) carry(errand *wire.Errand) bool {
	c.p.mu.Lock()
	if c.failure != nil || c.courier.dismissed {
		c.p.mu.Unlock()
		return false
	}
	o, side := c.slots[errand.Slot], collectives.Side(errand.Side)
	c.courier.inside = o.handoff
	c.p.mu.Unlock()

	q := &streams.Inline{}
	o.copyPiece(q, side, errand.Piece, side == collectives.Send)
	err := q.Flush()

	c.p.mu.Lock()
	defer c.p.mu.Unlock()
	c.courier.inside = nil
	if err != nil {
		c.failLocked(copyFailure(err))
	}
	return err == nil
}
