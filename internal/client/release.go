package client

import (
	"cmp"
	"slices"
	"time"

	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/internal/wire"
)

// failAllLocked fails those of the communicators that have not failed yet: it records the cause,
// tells the sidecar, and releases their operations.
func (p *Process) failAllLocked(comms []*Comm, cause *fault.Error) {
	comms = withFellowsLocked(slices.DeleteFunc(comms, func(c *Comm) bool { return c.failure != nil || p.comms[c.member] != c }))
	for _, c := range comms {
		c.failure = &failure{comm: c, cause: cause}
		close(c.failed)
		c.broken.Store(true)
		c.mailbox.Failure.Set(cause)
		if c.bell != nil {
			c.bell.Ring()
			c.desks.wake(c.rank)
		}
	}
	// Every operation is cancelled before any is released, so that none can start behind another.
	var ended []*handoff
	for _, c := range comms {
		cancelled, held := c.cancelLocked(false)
		ended = append(ended, cancelled...)
		if held {
			c.users++
			go c.releaseWhenSafe()
		}
		for h := range c.recordingsLocked {
			h.cancelLocked(false)
		}
	}
	for _, c := range comms {
		if c.recorded.length > 0 {
			c.users++
			c.releaseRecordingsLocked(false)
			go c.keepReleasing()
		}
	}
	haltMeetingsLocked(comms)
	p.releaseLocked(ended)
}

// cancelLocked returns the hand-offs of a failed communicator that can be released now, and reports
// whether the sidecar or the courier holds any other.
func (c *Comm) cancelLocked(sidecarGone bool) (ended []*handoff, held bool) {
	ahead := false
	for h := range c.inflightLocked {
		switch {
		case h.released:
		case h.cancelLocked(sidecarGone):
			// A finished one is released here too, in case the sidecar died before it could.
			ended = append(ended, h)
		default:
			held, ahead = true, ahead || h.ops[0].Beacon.Early
		}
	}
	// A kernel that waits for a stream would take what a release lets through. It soon gives up.
	if ahead {
		return nil, true
	}
	for _, h := range ended {
		h.released = true
	}
	return ended, held
}

// cancelLocked takes back what operations it can, and reports whether nothing uses the buffers now.
func (h *handoff) cancelLocked(sidecarGone bool) (free bool) {
	if h.leader != nil {
		return h.leaveMeetingLocked()
	}
	free = h.comm.courier.inside != h
	for _, o := range h.ops {
		state := &o.slot.State
		if state.CompareAndSwap(wire.Posted, wire.Cancelled) || sidecarGone && state.CompareAndSwap(wire.Claimed, wire.Cancelled) {
			h.spoiled = cmp.Or(h.spoiled, o)
		}
		if now := state.Load(); now != wire.Finished && now != wire.Cancelled {
			free = false
		}
	}
	return free
}

// releaseLocked lets the hand-offs' waiters go on, after it has made sure that the errors of the
// spoiled ones cannot be missed.
func (p *Process) releaseLocked(ended []*handoff) {
	for _, h := range ended {
		if h.spoiled != nil {
			h.comm.failure.strikeStreamLocked(h.spoiled, h.waiter.id)
		}
	}
	// Behind any of them, and the first on each stream has the most behind it.
	poisoned := map[uint64]bool{}
	slices.SortFunc(ended, func(a, b *handoff) int { return cmp.Compare(a.waitTicket, b.waitTicket) })
	for _, h := range ended {
		if h.spoiled != nil && !poisoned[h.waiter.id] {
			poisoned[h.waiter.id] = true
			h.comm.failure.spreadLocked(h.waiter.id, h.waitTicket)
		}
	}
	for _, h := range ended {
		h.flags.Done.Store(wire.All)
	}
}

// strikeStreamLocked records that the failure has cost an operation that a stream waits for.
func (f *failure) strikeStreamLocked(o *operation, stream uint64) {
	p := f.comm.p
	if f.strikeLocked(o.Label()); stream != 0 && !slices.Contains(p.streamFailures[stream], f) {
		p.streamFailures[stream] = append(p.streamFailures[stream], f)
	}
}

// spreadLocked fails the communicators that start an operation on a stream after a ticket, which
// would otherwise take garbage for input.
func (f *failure) spreadLocked(stream, ticket uint64) {
	if stream == 0 {
		return
	}
	var behind []*Comm
	for _, c := range f.comm.p.comms {
		if c.failure == nil && c.startsBehindLocked(stream, ticket) {
			behind = append(behind, c)
		}
	}
	f.comm.p.failAllLocked(behind, f.consequenceLocked())
}

func (c *Comm) startsBehindLocked(stream, ticket uint64) bool {
	for h := range c.inflightLocked {
		if overlaps(h.on.id, stream) && h.ticket > ticket && !h.doneLocked() {
			return true
		}
	}
	for h := range c.recordingsLocked {
		h.passStepsLocked()
		if h.recording.blind() && isCUDA(stream) || slices.ContainsFunc(h.recording.steps, func(s step) bool {
			return !s.waits && overlaps(s.on.id, stream) && s.ticket > ticket
		}) {
			return true
		}
	}
	return false
}

// consequenceLocked returns the cause for which an operation behind the failure fails.
func (f *failure) consequenceLocked() *fault.Error {
	return fault.New(f.cause.Code, "an earlier operation on its stream failed: %v", f.errorLocked())
}

// spoil fails a hand-off, and its communicator, for a reason on this side. The sidecar may have
// finished it already.
func (h *handoff) spoil(cause *fault.Error) {
	c := h.comm
	c.p.mu.Lock()
	defer c.p.mu.Unlock()
	c.failLocked(cause)
	h.spoilLocked()
}

// spoilLocked is for a hand-off whose communicator has failed, and whose stream may go on at any time.
func (h *handoff) spoilLocked() {
	c := h.comm
	h.spoiled = cmp.Or(h.spoiled, h.ops[0])
	c.failure.strikeStreamLocked(h.spoiled, h.waiter.id)
	c.failure.spreadLocked(h.waiter.id, h.waitTicket)
}

// orphan fails a hand-off whose stream is broken.
func (h *handoff) orphan(cause *fault.Error) {
	h.spoil(cause)
	h.comm.p.mu.Lock()
	defer h.comm.p.mu.Unlock()
	h.orphaned = true
}

// releaseWhenSafe releases the hand-offs that were held when the communicator
// failed, as soon as the sidecar and the courier have let go of them.
func (c *Comm) releaseWhenSafe() {
	defer c.exit()
	start := time.Now()
	for held := true; held; {
		gone := false
		select {
		case <-c.session.gone:
			gone = true
		case <-time.After(time.Millisecond + time.Since(start)/100):
		}
		if time.Since(start) > grace {
			c.session.probe(pingLimit)
		}
		c.p.mu.Lock()
		var ended []*handoff
		ended, held = c.cancelLocked(gone)
		c.p.releaseLocked(ended)
		c.p.mu.Unlock()
	}
}
