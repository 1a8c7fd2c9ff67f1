package hostpath

// A nonblocking collective gets its number at once, and is then deferred. The rank's deferred collectives run in order, as
// blocking ones do, on the first thread that needs them: one that waits for them or calls a later collective, or else a
// goroutine. That goroutine starts at once for a long collective, at a test, when a peer is waiting, or after a few
// milliseconds. A run of a persistent collective is deferred in the same way, but keeps the number of its recording.

import (
	"time"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/shm"
)

const (
	mostDeferred = 1024
	// leastOverlapped is the length from which a collective takes long enough to be worth waking a thread for.
	leastOverlapped = 256 << 10
)

// StartCollective begins a request whose Collective is set, and for which path.Choose has chosen this path. It may hand the
// request over at once.
func (p *Path) StartCollective(r *Request) {
	// Across nodes the sidecar has it at once, since no remote rank could alert this one.
	if r.state = uint32(Posted); p.allLocal && p.tryDefer(r) {
		return
	}
	p.LockCollectives()
	defer p.UnlockCollectives()
	p.mu.Lock()
	defer p.mu.Unlock()
	p.numberCollectiveLocked(r)
	p.handOverLocked(r)
}

func (p *Path) numberCollectiveLocked(r *Request) (bytes uint64) {
	c := r.Collective
	in, _, _ := c.Buffers[collectives.Send].Blocks.Measure()
	out, _, _ := c.Buffers[collectives.Recv].Blocks.Measure()
	if c.IsRun {
		r.after = p.sequences.Collectives.Load()
	} else if r.Sequence = p.sequences.Collectives.Add(1); p.open.Load() {
		route := c.route()
		r.call = p.recordCollectiveLocked(&route, r.Sequence, max(in, out))
	}
	return max(in, out)
}

func (p *Path) tryDefer(r *Request) (deferred bool) {
	// The goroutine has the lock for a moment before and after its work.
	var locked bool
	_ = shm.Wait{}.Until(func() bool {
		passing := p.inBackground.Load()
		locked = p.collecting.TryLock()
		if p.mu.Lock(); locked || p.runningDeferred || !passing {
			return true
		}
		p.mu.Unlock()
		return false
	})
	if locked {
		defer p.collecting.Unlock()
	}
	defer p.mu.Unlock()
	if !locked && !p.runningDeferred || p.deferred.length == mostDeferred || !p.mayCollect(r.Collective) {
		return false
	}
	bytes := p.numberCollectiveLocked(r)
	if p.enqueueLocked(&p.deferred, r); p.deferred.length == 1 {
		p.showDeferring(true)
	}
	if !p.pending {
		p.showPendingLocked()
	}
	if bytes >= leastOverlapped {
		p.runInBackground()
	}
	return true
}

func (p *Path) showDeferring(deferring bool) {
	p.deferring.Store(deferring)
	p.self.Deferring.Store(deferring)
}

// alertDeferring wakes the progress threads of the peers that have deferred a collective.
func (p *Path) alertDeferring() {
	for rank := range p.size {
		if peer := p.peer(rank); rank != p.rank && peer.Deferring.Load() {
			peer.ProgressDoorbell.Ring()
		}
	}
}

// runInBackground starts the goroutine, unless it exists. The caller holds p.mu, or is the progress thread.
func (p *Path) runInBackground() {
	if !p.open.Load() || p.inBackground.Swap(true) {
		return
	}
	p.progressThread.Go(func() {
		defer p.inBackground.Store(false)
		if p.collecting.TryLock() {
			defer p.collecting.Unlock()
			p.runDeferred(nil)
		}
	})
}

// awaitCollecting takes p.collecting, unless a request is over first. It reports whether it has the lock.
func (p *Path) awaitCollecting(r *Request) (locked bool) {
	wait := shm.Wait{Pace: p.pace, OnTick: func(waited time.Duration) error {
		// Before that, the thread that has the lock may yet hand over, after which an interrupt need not fail the communicator.
		if waited > 2*p.patience {
			p.owner.CheckInterrupt()
		}
		return nil
	}}
	_ = wait.Until(func() bool {
		if r != nil && r.Over() {
			return true
		}
		locked = p.collecting.TryLock()
		return locked
	})
	return locked
}

// runDeferred runs the deferred collectives, up to a given one or else all. The caller holds p.collecting.
func (p *Path) runDeferred(last *Request) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for onPath := true; p.deferred.length > 0 && (last == nil || !last.Over() || !onPath); {
		r, s := p.deferred.first, &p.collectives
		p.runningDeferred = true
		// Once one has gone to the sidecar, the rest follow it, or each would wait out its own patience.
		if onPath = onPath && p.Usable() && !p.hurried(); !onPath {
			p.handOverLocked(r)
			continue
		}
		r.setState(Claimed)
		p.mu.Unlock()
		c := s.prepare(r.Collective)
		done := s.execute(c, turn{r.Sequence, r.IsRun(), r.after})
		p.mu.Lock()
		switch onPath = done; {
		case s.failure != nil:
			p.finishLocked(r, Failed)
		case done && r.IsRun():
			p.recorder.HostPath.Add(c.bytes)
			p.finishLocked(r, Done)
		case done:
			p.countLocked(&c.route, r.call, c.bytes)
			p.finishLocked(r, Done)
		default:
			p.handOverLocked(r)
		}
	}
	p.runningDeferred = false
}

// hurried reports whether a thread waits to give the sidecar a collective, which the deferred ones must precede.
func (p *Path) hurried() bool { return p.submitters.Load() > 0 }

// LockCollectives keeps collectives off the path while the owner numbers one for the sidecar. It first waits for a collective
// that has begun, and hands over those that are deferred.
func (p *Path) LockCollectives() {
	if !p.deferring.Load() {
		if p.collecting.Lock(); !p.deferring.Load() {
			return
		}
		p.collecting.Unlock()
	}
	p.submitters.Add(1)
	defer p.submitters.Add(-1)
	p.mu.Lock()
	if p.deferred.length > 0 { // and so the segment is still mapped
		p.stepDoorbell.Nudge()
	}
	p.mu.Unlock()
	p.awaitCollecting(nil)
	p.runDeferred(nil)
}

// UnlockCollectives follows Posted.
func (p *Path) UnlockCollectives() { p.collecting.Unlock() }

// settleDeferred hands over the deferred collectives that have not begun, and finishes any that has.
func (p *Path) settleDeferred() {
	if p.deferring.Load() {
		p.LockCollectives()
		p.UnlockCollectives()
	}
}
