package hostpath

// Any thread that waits or tests advances all of its rank's requests. While the program makes no such call, the rank's
// progress thread does: a goroutine that exists only while requests are in use. It sleeps, and looks up every few
// milliseconds, or as soon as a waiting peer alerts it. Once the rank has stayed away for long, the thread hands the
// unmatched requests over to the sidecar, and ends.

import (
	"math/bits"
	"time"

	"github.com/commsvc/commsvc/shm"
)

const (
	// A wait alerts the peers that it depends on after firstAlert without progress, and then at doubling intervals.
	firstAlert = 50 * time.Microsecond
	// The progress thread's naps grow from the shortest to the longest, since each look interrupts a rank that has the core. They
	// start over when it finds that the rank has just left requests unattended.
	shortestNap, longestNap = 4 * time.Millisecond, 16 * time.Millisecond
	// linger is how long the progress thread keeps polling for a transfer that is under way.
	linger = 200 * time.Microsecond
	// pollsPerLock is how often a spinning wait polls before it lets the rank's other threads in.
	pollsPerLock = 8
)

// pollLocked advances every request as far as it can go now, and reports whether any has got further. If none has, it
// tries again, up to a number of times.
func (p *Path) pollLocked(tries int) (progress bool) {
	if p.idle() {
		return false
	}
	// The failure is read first, so that a message which had arrived before it is still delivered.
	stopped := p.stopped()
	err := shm.Guard(func() {
		for ; tries > 0 && !progress; tries-- {
			progress = p.posted.length > 0 && p.matchLocked()
			progress = p.outgoing.length > 0 && p.advanceOutgoingLocked() || progress
			progress = p.incoming.length > 0 && p.advanceIncomingLocked() || progress
		}
	})
	if err != nil {
		p.owner.Fail(copyFailure(err))
	}
	if stopped || err != nil {
		p.failAllLocked()
		progress = true
	}
	if progress {
		p.activity++
	}
	return progress
}

func (p *Path) triesPerLock() int {
	if p.pace == shm.Roomy {
		return pollsPerLock
	}
	return 1
}

// progressUntil polls until a condition holds, and reports whether that was within the limit. It calls `holds` with the
// lock held. `awaited` has a bit for each peer that the condition depends on, besides those of the rank's transfers.
func (p *Path) progressUntil(limit time.Duration, awaited uint64, holds func() bool) (held bool) {
	p.mu.Lock()
	if p.pollLocked(1); holds() {
		p.mu.Unlock()
		return true
	}
	p.self.Pollers.Add(1)
	p.mu.Unlock()

	tries := p.triesPerLock()
	poll := func() bool {
		p.mu.Lock()
		progress := p.pollLocked(tries)
		held = holds()
		p.mu.Unlock()
		return progress || held
	}
	idle, alertAt := p.backoff(), firstAlert
	var waited shm.Stopwatch
	for left := limit; left > 0; left = limit - waited.Elapsed() {
		progress := p.self.Doorbell.Await(poll, &idle, min(alertAt, left, shm.Tick))
		if held {
			break
		}
		if progress {
			idle.Reset()
			alertAt = firstAlert
		} else if idle.Waited() >= alertAt {
			alertAt *= 2
			p.alertPeers(awaited)
		}
	}
	p.self.Pollers.Add(-1)
	return held
}

// alertPeers is for a wait that has stalled. It also lets the tools see what the rank waits for.
func (p *Path) alertPeers(peers uint64) {
	p.mu.Lock()
	for _, q := range [...]*queue{&p.incoming, &p.outgoing} {
		for r := range q.all {
			peers |= 1 << r.partner()
		}
	}
	p.showWaitingLocked()
	p.mu.Unlock()
	for ; peers != 0; peers &= peers - 1 {
		p.peer(bits.TrailingZeros64(peers)).Alert()
	}
}

// showWaitingLocked puts the oldest send and the oldest receive into the flight recorder.
func (p *Path) showWaitingLocked() {
	for _, r := range [...]*Request{p.outgoing.first, p.incoming.first, p.posted.first} {
		if r != nil && p.shown[r.Verb.Side()] == nil {
			p.shown[r.Verb.Side()] = r
			p.recorder.Messages[r.Verb.Side()].SetMessage(&r.Message, r.Sequence, r.Bytes)
		}
	}
}

func (p *Path) enqueueLocked(q *queue, r *Request) {
	if q.push(r); !p.used.Load() {
		p.used.Store(true)
	}
}

// showPendingLocked is for a call that leaves a request unfinished.
func (p *Path) showPendingLocked() {
	p.pending = true
	if p.self.Pending.Store(true); !p.progressing {
		p.progressing = true
		p.progressThread.Go(p.runProgressThread)
	}
}

func (p *Path) runProgressThread() {
	var away shm.Stopwatch
	var activity uint64
	doorbell := &p.self.ProgressDoorbell
	timer := time.NewTimer(shortestNap)
	defer timer.Stop()
	for nap, needed, ended := shortestNap, true, false; !ended; {
		// Stop and Close wake the thread after their change.
		rung := doorbell.Load()
		switch {
		case !p.Usable():
		case needed:
			doorbell.Sleep(rung, nap)
		default:
			// No peer can end this sleep. But after each sleep on a futex, Go's runtime wakes its own threads dozens of times,
			// which takes a core from a rank that is busy with its own calls.
			timer.Reset(nap)
			select {
			case <-timer.C:
			case <-p.wakeups:
			}
		}
		needed, nap = doorbell.Load() != rung, min(2*nap, longestNap)
		if p.deferring.Load() {
			p.runInBackground()
		}
		if !p.Usable() {
			p.mu.Lock()
		} else if !p.mu.TryLock() {
			continue // a thread of the program is polling
		}
		unattended := p.pending && p.self.Pollers.Load() == 0
		p.handOverSmallSendsLocked()
		p.serveLocked()
		if needed = needed || p.activity == activity; p.activity != activity {
			if activity, away = p.activity, (shm.Stopwatch{}); unattended {
				nap = shortestNap
			}
		} else if ended = p.idle() && p.deferred.length == 0; away.Elapsed() >= p.patience {
			p.handOverAllLocked()
		}
		if !p.Usable() {
			p.pollLocked(1) // which fails the requests of a failed communicator
			ended = true
		}
		p.showWaitingLocked()
		p.progressing = !ended
		p.mu.Unlock()
	}
}

// handOverSmallSendsLocked keeps the promise that a small send needs no receiver. If such a send has found no room for its
// data, and has waited since the last call, the sidecar keeps it.
func (p *Path) handOverSmallSendsLocked() {
	var peers uint64
	for r := range p.outgoing.all {
		if r.Eager() && r.State() == Posted && r.examined {
			peers |= 1 << r.Peer
		}
		r.examined = true
	}
	for ; peers != 0; peers &= peers - 1 {
		p.handOverSendsLocked(int32(bits.TrailingZeros64(peers)))
	}
}

// serveLocked advances the requests, until no transfer is under way or a thread of the program takes over. It lets go of
// the lock while it waits for a peer.
func (p *Path) serveLocked() {
	for moving := true; moving && p.self.Pollers.Load() == 0; {
		before := p.activity
		p.mu.Unlock()
		settled := p.progressUntil(linger, 0, func() bool { return !p.transferringLocked() || p.self.Pollers.Load() > 1 })
		p.mu.Lock()
		moving = !settled && p.activity != before
	}
}

func (p *Path) transferringLocked() bool {
	for r := range p.outgoing.all {
		if r.method == pipelined {
			return true
		}
	}
	return p.incoming.length > 0
}
