package client

import (
	"time"

	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/internal/wire"
	"github.com/commsvc/commsvc/shm"
)

const (
	// The sidecar reports timeouts, because it knows who is missing. This is how long after one a
	// rank begins to doubt the sidecar itself.
	grace = time.Second
	// stuckLimit is how much longer a sidecar that answers pings may take, as when it opens a GPU.
	stuckLimit = time.Minute
)

// monitorLocked starts the monitor unless it runs. It ends when nothing is in flight or recorded.
func (p *Process) monitorLocked() {
	if p.monitoring {
		return
	}
	p.monitoring = true
	go func() {
		for busy := true; busy; {
			time.Sleep(shm.Tick)
			var stalls map[*Comm]time.Duration
			stalls, busy = p.inspect()
			for c, stalled := range stalls {
				c.checkOverdue(stalled)
			}
		}
	}()
}

// inspect retires what it can, and returns how long each busy communicator has been stalled.
func (p *Process) inspect() (stalls map[*Comm]time.Duration, busy bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	stalls, now := map[*Comm]time.Duration{}, time.Now()
	p.forgetGraphsLocked()
	for _, c := range p.comms {
		c.retireLocked()
		for h := range c.recordingsLocked {
			if !c.retireIfOverLocked(h) && c.failure == nil {
				stalls[c] = max(stalls[c], h.stalledLocked(now))
				h.checkHeldLocked(now)
			}
		}
		if c.lingers && !c.blindLocked() {
			c.lingers = false
			go c.leave()
		}
		c.closeIfUnusedLocked()
		for h := range c.inflightLocked {
			stalled := h.stalledLocked(now)
			if h.leader != nil {
				h.timeMeetingLocked(stalled)
				stalled = 0
			}
			if stalls[c] = max(stalls[c], stalled); h.vigilLimit != 0 && stalled > h.vigilLimit {
				c.failLocked(fault.New(fault.Timeout, "%s has waited for %v, which is the most that its kernel can", h.ops[0].Label(), h.vigilLimit))
			}
		}
		busy = busy || c.lingers || c.recorded.length > 0
	}
	p.monitoring = busy || len(stalls) > 0 || len(p.graphs) > 0
	return stalls, p.monitoring
}

// stalledLocked returns how long the hand-off has been waiting for the sidecar's next piece.
func (h *handoff) stalledLocked(now time.Time) time.Duration {
	done := h.flags.Done.Load()
	if done == wire.All || h.flags.Ready.Load() <= done {
		h.waitingSince = time.Time{}
		return 0
	}
	if progress := [2]uint32{h.flags.Runs.Load(), done}; h.waitingSince.IsZero() || progress != h.waitingFor {
		h.waitingSince, h.waitingFor = now, progress
	}
	return now.Sub(h.waitingSince)
}

// checkOverdue acts on a wait for the sidecar that has lasted this long.
func (c *Comm) checkOverdue(waited time.Duration) {
	c.p.mu.Lock()
	defer c.p.mu.Unlock()
	switch overdue := c.timeout() != 0 && waited >= c.timeout()+grace; {
	case overdue:
		c.session.probe(pingLimit)
	// The other nodes give up on a frozen sidecar within their limit, and so do its own ranks.
	case c.spans() && waited >= c.nodeTimeout/10:
		c.session.probe(max(c.nodeTimeout/4*3, pingLimit))
		return
	default:
		return
	}
	// An operation may wait its turn behind others for any time.
	still := waited
	if c.board != nil && c.p.comms[c.member] == c {
		still = c.pulse.stillFor(shm.View[wire.Board](c.board).Pulse.Load(), time.Now())
	}
	if waited > c.timeout()+stuckLimit && still > stuckLimit {
		c.failLocked(fault.New(fault.Timeout, "the sidecar (pid %d) answers, but has made no progress for %v: its GPU may be stuck",
			c.session.conn.PID, still.Round(time.Second)))
	}
}

// pulse follows wire.Board's, while some wait is overdue.
type pulse struct {
	count       uint32
	since, seen time.Time
}

// stillFor returns how long the count has been watched without a change.
func (p *pulse) stillFor(count uint32, now time.Time) time.Duration {
	if count != p.count || now.Sub(p.seen) > stuckLimit {
		p.count, p.since = count, now
	}
	p.seen = now
	return now.Sub(p.since)
}
