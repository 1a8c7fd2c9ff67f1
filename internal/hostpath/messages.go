package hostpath

// Messages keep one order although each may take this path or the sidecar, by three rules:
//
//   - A rank's unmatched receives are all here or all at the sidecar. Those here are handed over before the sidecar gets another.
//     But a receive at the sidecar that names a remote source concerns only the others from that source.
//   - A send is in its ring by the time that Start returns. Before the sidecar gets a send, the rank hands over its unmatched
//     proposals to the same peer, and the sidecar drains the eager messages before them.
//   - While the sidecar has an unmatched message from a source, receives that could take it go to the sidecar.

import (
	"time"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/layout"
	"github.com/commsvc/commsvc/shm"
)

const (
	// roomPatience is how long a send waits for room in its ring, before it goes to the sidecar.
	roomPatience = time.Millisecond
	// mostPosted bounds the receives on the path, which searches them in order. The sidecar has an index.
	mostPosted = 1024
)

// messageState is what a rank has of messages. Path.mu guards it.
type messageState struct {
	// posted has the unmatched receives, incoming the claimed receives, and outgoing the sends that wait for their receivers.
	posted, incoming, outgoing queue
	matching
	outbound []outbound // by destination
	inbound  []inbound  // by source
	buffers  hostBuffers
	mappings peerMappings
	// activity changes with each call and each advance, so that the progress thread can tell whether the rank is away.
	activity uint64
	// pending repeats the shared flag of that name, and progressing says that the progress thread exists.
	pending, progressing bool
	// shown has, by side, the request that the flight recorder shows as waiting.
	shown [2]*Request
}

func (m *messageState) idle() bool { return m.posted.length+m.incoming.length+m.outgoing.length == 0 }

// isLocal reports whether a peer, which may be any source, is certain to be on this node.
func (p *Path) isLocal(peer int32) bool { return p.allLocal || peer >= 0 && p.local>>peer&1 != 0 }

// isRemote reports whether it is certain not to be.
func (p *Path) isRemote(peer int32) bool { return peer >= 0 && !p.isLocal(peer) }

// CrossesNodes reports whether the path takes a send, a receive or a probe even if its peer is on another node. A receive
// with room for a long message is better off at the sidecar, which can then answer the sender without waiting for the rank.
func CrossesNodes(m *collectives.Message) bool {
	return m.Peer >= 0 && m.Bytes <= collectives.EagerBytes && m.Verb != collectives.SendsSynchronously
}

func (p *Path) reaches(m *collectives.Message) bool { return p.isLocal(m.Peer) || CrossesNodes(m) }

// ReceivesAtSidecar reports whether receives from a source must go to the sidecar, because an earlier one there has not Retired.
func (p *Path) ReceivesAtSidecar(source int32) bool {
	return p.sidecarReceives.Load() != 0 || p.remoteReceives != nil && p.receivesFrom(source).Load() != 0
}

// SendAtOnce does a send that is eager and finds room. Unless the end Blocks or is Eligible, it must also be short, and from a
// buffer that the path has seen. Otherwise it has no effect. It is Start without a Request.
func (p *Path) SendAtOnce(e *End) (done bool, err error) {
	if !e.Eager() {
		return false, nil
	}
	p.mu.Lock()
	if !e.Blocks {
		p.activity++
	}
	result := declined
	// A short message is copied before it is published, so a buffer that has gone faults in time, and needs no probe.
	known := e.Bytes <= eagerStretch && p.buffers.knows(e)
	if p.Usable() && (known || e.Eligible || e.Blocks && p.admitsLocked(e)) {
		result = p.sendEagerLocked(e)
	}
	if p.mu.Unlock(); result == torn {
		err = p.owner.Report(e.Label())
	}
	return result == sent || result == torn, err
}

// Start begins a send or a receive, which it may hand over at once. It returns false, with no effect, if the end is not
// Eligible, which it finds out unless that is set; or in place of handing over an end that Blocks.
func (p *Path) Start(r *Request) (started bool) {
	r.state, r.transfer = uint32(Posted), transfer{}
	p.mu.Lock()
	if r.Eligible = r.Eligible || p.admitsLocked(&r.End); !r.Eligible {
		p.mu.Unlock()
		return false
	}
	result := p.startLocked(r)
	if result == full {
		p.mu.Unlock()
		p.progressUntil(roomPatience, 1<<r.Peer, func() bool {
			result = p.startLocked(r)
			return result != full
		})
		p.mu.Lock()
	}
	if started = result != full && result != declined; !started && !r.Blocks {
		started = true
		p.yieldLocked(&r.Message)
		p.numberLocked(&r.End)
		p.handOverLocked(r)
	}
	p.mu.Unlock()
	return started
}

// outcome is the result of an attempt to start a request.
type outcome uint8

const (
	declined outcome = iota // it must go to the sidecar
	full                    // its ring has no room yet
	sent                    // an eager send is in its ring
	torn                    // a part of the buffer could not be read, and the communicator has failed
	queued
)

func (p *Path) startLocked(r *Request) (result outcome) {
	switch p.activity++; {
	case !p.Usable() || !p.reaches(&r.Message):
		return declined
	case r.receives():
		result = p.postReceiveLocked(r)
	case !r.Eager() || p.proposesEagerLocked(r):
		result = p.proposeLocked(r)
	default:
		// Without room for its data, a send that must not block takes only an envelope.
		if result = p.sendEagerLocked(&r.End); result == full && !r.Blocks {
			result = p.proposeLocked(r)
		}
	}
	switch {
	case result == sent:
		r.state = uint32(Done)
	case result == torn:
		r.state = uint32(Failed)
	case result == queued && !r.Blocks && !p.pending:
		p.showPendingLocked()
	}
	return result
}

// admitsLocked reports whether an end is eligible.
func (p *Path) admitsLocked(e *End) bool {
	return p.Usable() && p.reaches(&e.Message) && (e.Bytes == 0 || p.buffers.onHost(p.owner, e))
}

// Wait returns when the request's state is final.
func (p *Path) Wait(r *Request) {
	if r.Over() {
		return
	}
	if r.Collective != nil {
		if p.awaitCollecting(r) {
			defer p.collecting.Unlock()
			p.runDeferred(r)
		}
		return
	}
	// Mostly the message is there, or a moment away.
	if p.mu.Lock(); p.posted.first == r {
		p.receiveInOrderLocked()
	}
	for tries := p.triesPerLock(); tries > 0 && !r.Over(); tries-- {
		p.pollLocked(1)
	}
	if p.mu.Unlock(); r.Over() {
		return
	}
	var stall stallClock
	for limit := p.patience; !p.progressUntil(limit, 0, r.Over); limit = shm.Tick {
		p.watchClaimed(&stall, func() *Request {
			if r.State() == Posted {
				p.yieldLocked(&r.Message)
			}
			return r
		})
	}
}

// WaitUntil advances the rank's messages until a condition on their states holds, and reports whether that was before the
// path's patience ran out. The condition must take no lock.
func (p *Path) WaitUntil(holds func() bool) bool { return p.progressUntil(p.patience, 0, holds) }

// stallClock times a wait for a claimed request. It starts again whenever data moves through that request's ring.
type stallClock struct {
	shm.Backoff
	activity uint64
}

// watchClaimed fails the communicator if the awaited request has been claimed, and its peer has stopped. It calls
// `awaited` with the lock held.
func (p *Path) watchClaimed(clock *stallClock, awaited func() *Request) {
	p.mu.Lock()
	r := awaited()
	if r == nil || r.State() != Claimed {
		p.mu.Unlock()
		return
	}
	peer := r.partner()
	ring := p.outbound[peer].ring
	if r.receives() {
		ring = p.inbound[peer].ring
	}
	p.self.Pollers.Add(1) // which keeps the segment mapped
	defer p.self.Pollers.Add(-1)
	p.mu.Unlock()
	if activity := activityOf(ring); activity != clock.activity {
		*clock = stallClock{activity: activity}
	}
	stalled := func() bool {
		p.mu.Lock()
		defer p.mu.Unlock()
		p.pollLocked(1)
		return awaited() == r && !r.Over() && activityOf(ring) == clock.activity
	}
	if cause := p.checkStall(peer, &clock.Backoff, stalled); cause != nil {
		p.owner.Fail(cause)
	}
}

func activityOf(ring *layout.EagerRing) uint64 {
	return ring.Written.Load() + ring.Produced.Load() + ring.Consumed.Load() + ring.Pulled.Load()
}

// Test advances the rank's requests without waiting, and reports whether this one's state is final.
func (p *Path) Test(r *Request) bool {
	if !r.Over() {
		p.mu.Lock()
		p.activity++
		switch p.pollLocked(1); {
		case r.Collective != nil:
			p.runInBackground()
		// A loop of tests has no timeout. The peer may have done its part and left since the first poll.
		case r.State() == Claimed && p.peer(r.partner()).Left.Load() && !p.pollLocked(1):
			p.owner.Fail(leftInTheMiddle(r.partner()))
		}
		p.mu.Unlock()
	}
	return r.Over()
}

// Cancel takes back a request, unless it has been matched. If it has been handed over, the caller must ask the sidecar.
func (p *Path) Cancel(r *Request) {
	if r.Over() {
		return
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	switch p.pollLocked(1); {
	case r.State() != Posted:
		return
	case r.receives():
		p.unpostLocked(r)
		p.finishLocked(r, Cancelled)
	case p.outbound[r.Peer].ring.Decide(r.position, layout.Proposed, layout.Withdrawn):
		p.outbound[r.Peer].ring.Release(r.position)
		p.finishLocked(r, Cancelled)
	default:
		p.pollLocked(1) // to learn whether the receiver or the sidecar was quicker
	}
	p.self.Doorbell.Nudge()
}

// Yield hands over the requests that come before a message which the owner is about to give to the sidecar.
func (p *Path) Yield(m *collectives.Message) {
	if p.used.Load() && !m.Verb.OneSided() {
		p.mu.Lock()
		defer p.mu.Unlock()
		p.yieldLocked(m)
	}
}

func (p *Path) yieldLocked(m *collectives.Message) {
	switch {
	case m.Verb.Side() == collectives.Send:
		p.handOverSendsLocked(m.Peer)
	case p.posted.length > 0:
		p.pollLocked(1) // what has arrived need not go to the sidecar
		p.handOverReceivesLocked(m.Peer)
	}
}

// Settle is Wait for a caller that must not wait for a peer's call. It hands the request over unless it has been matched.
func (p *Path) Settle(r *Request) {
	if r.Collective != nil {
		p.settleDeferred()
	} else if !p.Test(r) {
		p.Yield(&r.Message)
		p.Wait(r)
	}
}

// SettleAll is Settle for all the rank's requests so far.
func (p *Path) SettleAll() {
	if !p.used.Load() {
		return
	}
	p.settleDeferred()
	// Other threads may retire and reuse the requests, so this looks only at the queues.
	last := p.sequences.Messages.Load()
	var oldest *Request
	settled := func() bool {
		for _, q := range [...]*queue{&p.incoming, &p.outgoing} {
			for oldest = q.first; oldest != nil; oldest = oldest.next {
				if oldest.Sequence <= last {
					return false
				}
			}
		}
		return true
	}
	p.mu.Lock()
	p.pollLocked(1)
	p.handOverAllLocked()
	p.mu.Unlock()
	var stall stallClock
	for !p.progressUntil(shm.Tick, 0, settled) {
		p.watchClaimed(&stall, func() *Request { settled(); return oldest })
	}
}

// handOverLocked gives the sidecar a request that no peer can match on the path any more. If another thread may be
// waiting for the request, the caller must nudge the doorbell.
func (p *Path) handOverLocked(r *Request) {
	if p.stopped() || !p.owner.HandOver(r) {
		p.finishLocked(r, Failed)
	} else {
		p.finishLocked(r, HandedOver)
	}
}

// handOverReceivesLocked hands over the unmatched receives from a source if that is remote, and otherwise all.
func (p *Path) handOverReceivesLocked(source int32) {
	for r := range p.posted.all {
		if r.Peer == source || !p.isRemote(source) {
			p.unpostLocked(r)
			p.handOverLocked(r)
			p.self.Doorbell.Nudge()
		}
	}
}

// handOverSendsLocked hands over the unmatched proposals to a peer, or with AnySource to all peers.
func (p *Path) handOverSendsLocked(peer int32) {
	for r := range p.outgoing.all {
		if r.State() != Posted || peer != r.Peer && peer != collectives.AnySource {
			continue
		}
		ring := p.outbound[r.Peer].ring
		ring.Decide(r.position, layout.Proposed, layout.Diverted)
		if _, state := ring.At(r.position); state == layout.Diverted {
			p.handOverLocked(r)
			p.self.Doorbell.Nudge()
		} else {
			r.setState(Claimed)
		}
	}
}

func (p *Path) handOverAllLocked() {
	p.handOverReceivesLocked(collectives.AnySource)
	p.handOverSendsLocked(collectives.AnySource)
}

// failAllLocked ends every request of a failed communicator.
func (p *Path) failAllLocked() {
	p.handOverReceivesLocked(collectives.AnySource)
	for r := range p.incoming.all {
		p.finishLocked(r, Failed)
	}
	for r := range p.outgoing.all {
		// The program gets its buffer back, so a receiver that is reading it must not trust what it has read.
		ring := p.outbound[r.Peer].ring
		_ = ring.Decide(r.position, layout.Proposed, layout.Withdrawn) || ring.Decide(r.position, layout.Accepted, layout.Withdrawn)
		p.finishLocked(r, Failed)
	}
}

// finishLocked gives a request its final state. Its owner may reuse it at once.
func (p *Path) finishLocked(r *Request, state State) {
	if r.queue != nil {
		r.queue.remove(r)
	}
	if p.deferred.length == 0 && p.deferring.Load() {
		p.showDeferring(false)
	}
	if side := r.Verb.Side(); p.shown[side] == r {
		p.shown[side] = nil
		p.recorder.Messages[side].Clear()
	}
	switch {
	case state == Done && r.Collective == nil:
		p.countMessageLocked(&r.End, r.moved, r.method >= mappedRead)
	case state == Cancelled:
		p.stats.Finished++
	case state == Failed:
		p.owner.Strike(r.Label())
	}
	r.setState(state)
	if p.pending && p.idle() && p.deferred.length == 0 {
		p.pending = false
		p.self.Pending.Store(false)
	}
}
