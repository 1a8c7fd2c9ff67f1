package client

import (
	"slices"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/internal/wire"
	"github.com/commsvc/commsvc/shm"
)

// post describes an operation to the sidecar, which gives it its place in the call order. It needs
// c.order. `then`, if set, runs under p.mu at that moment.
func (o *operation) post(then func()) error {
	c := o.comm
	err := o.chooseRoutes()
	if err == nil {
		err = o.reserve()
	}
	if err == nil && o.staging != nil {
		err = o.openWindow()
	}
	return c.commit(o, err, then)
}

// reserve takes a slot, and the stream's staging if the operation needs it. While earlier
// operations hold them all, it waits: they finish, fail or time out.
func (o *operation) reserve() error {
	c := o.comm
	needsStaging := o.stages(wire.StreamLane) || o.stages(wire.HelperLane)
	available := func() bool {
		return len(c.freeSlots) > 0 && (!needsStaging || c.stagings[o.stream] != nil || len(c.stagings) < maxWindows)
	}
	backoff := shm.Backoff{Polled: true}
	c.p.mu.Lock()
	defer c.p.mu.Unlock()
	for !available() {
		if c.failure != nil {
			return c.failure.cause
		}
		c.p.mu.Unlock()
		backoff.Pause()
		if backoff.Ticked() {
			c.checkInterrupt()
			if c.timeout != 0 && backoff.Waited() > c.timeout+grace {
				c.fail(fault.New(fault.Timeout, "too many operations are in flight, and none has finished in %v", c.timeout))
			}
		}
		c.p.mu.Lock()
		c.retireLocked()
	}
	last := len(c.freeSlots) - 1
	o.index, c.freeSlots = c.freeSlots[last], c.freeSlots[:last]
	o.slot = &c.mailbox.Slots[o.index]
	if needsStaging {
		o.staging = c.holdStagingLocked(o.stream)
	}
	return nil
}

// commit publishes a prepared operation. If the preparation failed, or the communicator or stream
// has, it gives back what was reserved and returns the communicator's error, so that no other rank
// is left waiting.
func (c *Comm) commit(o *operation, err error, then func()) error {
	p := c.p
	p.mu.Lock()
	o.sequence = c.stats.Issued + 1
	earlier := p.unseenLocked(o.stream)
	switch {
	case c.freed:
		c.giveBackLocked(o)
		p.mu.Unlock()
		return errFreed
	case err != nil:
		c.failLocked(fault.From(err, fault.System))
	case earlier != nil:
		c.failLocked(earlier.consequenceLocked())
	}
	if f := c.failure; f != nil {
		c.giveBackLocked(o)
		f.strikeLocked(o.String())
		p.mu.Unlock()
		return f.report()
	}

	o.fillSlot()
	p.tickets++
	o.ticket, c.stats.Issued = p.tickets, o.sequence
	c.countStagingLocked(o)
	c.inflight = append(c.inflight, o)
	c.mailbox.Posted.Push(o.index)
	if then != nil {
		then()
	}
	p.monitorLocked()
	p.mu.Unlock()
	c.bell.Ring()
	return nil
}

func (o *operation) fillSlot() {
	s := o.slot
	s.Description = wire.Description{
		Sequence: o.sequence, Call: o.call,
		Places: [2]wire.Place{o.buffers[collectives.Send].place, o.buffers[collectives.Recv].place},
	}
	s.State.Store(wire.Posted)
	for _, f := range []*shm.Flag{&s.Ready[wire.StreamLane], &s.Ready[wire.HelperLane], &s.Done, &s.Drained, &s.Passed} {
		f.Store(0)
	}
	if !o.stages(wire.HelperLane) {
		s.Ready[wire.HelperLane].Store(wire.All)
	}
}

func (c *Comm) countStagingLocked(o *operation) {
	for side := range o.buffers {
		if b := &o.buffers[side]; b.staged() {
			c.stats.Staged++
			c.stagedName, c.stagedWhy = o.call.BufferName(collectives.Side(side)), b.whyStaged
			return
		}
	}
}

// overLocked reports whether nothing will touch the operation's slot or buffers again.
func (o *operation) overLocked() bool { return o.slot.Passed.Load() != 0 || o.orphaned && o.released }

// retireLocked takes back the resources of every operation that is over.
func (c *Comm) retireLocked() { c.inflight = slices.DeleteFunc(c.inflight, c.retireIfOverLocked) }

// retireOldestLocked stops at the first that is not, which makes it cheap enough for every call.
func (c *Comm) retireOldestLocked() {
	n := 0
	for n < len(c.inflight) && c.retireIfOverLocked(c.inflight[n]) {
		n++
	}
	c.inflight = slices.Delete(c.inflight, 0, n)
}

func (c *Comm) retireIfOverLocked(o *operation) bool {
	if !o.overLocked() {
		return false
	}
	switch {
	case o.spoiled:
	case o.slot.OnGPU.Load():
		c.stats.OnGPU++
	default:
		c.stats.OnCPU++
	}
	c.giveBackLocked(o)
	return true
}

func (c *Comm) giveBackLocked(o *operation) {
	if o.slot != nil && !o.orphaned {
		c.freeSlots = append(c.freeSlots, o.index)
	}
	c.tainted = c.tainted || o.orphaned
	if o.staging != nil {
		c.dropStagingLocked(o)
	}
}
