package progress

import (
	"errors"
	"math/bits"
	"time"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/internal/hostpath"
	"github.com/commsvc/commsvc/internal/layout"
	"github.com/commsvc/commsvc/shm"
)

// On the host path, ranks send to each other through eager rings in the communicator's segment. While a rank has an
// unmatched receive or a probe at the sidecar that may take such a message, the sidecar drains the rings to that rank, and matches
// their messages like any other. It takes no more than it needs, so that the rank's next receive can use the host path again.

// eagerRingState is what the sidecar knows of a member's part in the host path.
type eagerRingState struct {
	shared *layout.HostRank // nil if the communicator has no host path
	// drains has the rings to the member, by source, once any is in use.
	drains []hostpath.Drain
	// feeds has those from other nodes that are in use, by source.
	feeds    []*feed
	draining bool // repeats the shared flag
	// peekHeldSince is when a peek of the member was first held back.
	peekHeldSince time.Time
}

// setFull keeps a rank from its rings, whose messages the sidecar must take whether or not the pool has room.
func (s *eagerRingState) setFull(full bool) {
	if s.shared != nil && s.shared.PoolFull.Load() != full {
		s.shared.PoolFull.Store(full)
	}
}

// setDraining comes before a look at the rings, so that a sender either rings the sidecar or has its message found.
func (s *eagerRingState) setDraining(draining bool) {
	if s.draining != draining {
		s.draining = draining
		s.shared.Draining.Store(draining)
	}
}

func (ms *Messages) openRings() {
	for _, m := range ms.roster.Local {
		if ranks := ms.segment.Host.Ranks; len(ranks) > 0 {
			m.ring = eagerRingState{shared: &ranks[m.Rank]}
		}
	}
}

func (ms *Messages) drainOf(from, to *Member) *hostpath.Drain {
	if to.ring.drains == nil {
		to.ring.drains = make([]hostpath.Drain, len(ms.roster.Members))
		for source := range to.ring.drains {
			if to.ring.drains[source] = hostpath.NewDrain(&ms.segment.Host, source, to.Rank); to.Session == nil {
				to.ring.drains[source].ToRemote(&ms.proxy.scratch)
			}
		}
	}
	return &to.ring.drains[from.Rank]
}

// drainRings takes messages for the members that wait for some here.
func (ms *Messages) drainRings() (progress bool, err *fault.Error) {
	for _, to := range ms.roster.Local {
		if to.ring.shared == nil {
			continue
		}
		to.ring.setDraining(ms.awaitsLocal(to))
		for lap := 0; lap < layout.RingEnvelopes && to.ring.draining; lap++ {
			took, err := ms.drainOneEach(to, collectives.AnySource, func(*hostpath.Drain) bool { return ms.awaitsLocal(to) })
			if progress = progress || took; err != nil {
				return true, err
			} else if !took {
				break
			}
			to.ring.setDraining(ms.awaitsLocal(to))
		}
	}
	return progress, nil
}

// drainOneEach takes the next message from the ring of a source, or of every source, for which a condition holds.
func (ms *Messages) drainOneEach(to *Member, source int32, wanted func(*hostpath.Drain) bool) (took bool, err *fault.Error) {
	if to.ring.shared == nil || to.Departed {
		return false, nil
	}
	senders, members := to.ring.shared.Senders.Load(), ms.roster.Members
	if source != collectives.AnySource {
		senders &= 1 << source
	}
	for ; senders != 0 && err == nil; senders &= senders - 1 {
		rank := bits.TrailingZeros64(senders)
		if rank >= len(members) || members[rank].Remote != nil {
			continue
		}
		if drain := ms.drainOf(members[rank], to); wanted(drain) {
			if drained, ok := drain.Next(); ok {
				took, err = true, ms.passDrained(members[rank], to, drained)
			}
		}
	}
	return took, err
}

// drainForWildcard comes before a receive from any source, so that the sources whose messages are in rings get their turn.
func (ms *Messages) drainForWildcard(to *Member) *fault.Error {
	_, err := ms.drainOneEach(to, collectives.AnySource, func(d *hostpath.Drain) bool { return !d.Backlogged() })
	return err
}

// drainForPeek takes messages until the peek has its answer. It reports whether the answer is final. That is not so while a
// sender is about to post a message that it had proposed in its ring, unless the sender takes too long.
func (ms *Messages) drainForPeek(peek *Part) (final bool, err *fault.Error) {
	to, blocked := peek.Member, false
	err = ms.takeBack(to, peek.Message.Peer)
	for lap, took := 0, true; lap <= layout.RingEnvelopes && took && err == nil; lap++ {
		if to.inbox.answer(peek) {
			to.ring.peekHeldSince = time.Time{}
			return true, nil
		}
		took, err = ms.drainOneEach(to, peek.Message.Peer, func(*hostpath.Drain) bool { return true })
	}
	for source := range to.ring.drains {
		blocked = blocked || to.ring.drains[source].Blocked() && mayComeFrom(peek.Message.Peer, source)
	}
	switch since := &to.ring.peekHeldSince; {
	case !blocked:
		*since = time.Time{}
	case since.IsZero():
		*since = time.Now()
	}
	return !blocked || time.Since(to.ring.peekHeldSince) > shm.Tick, err
}

// passDrained makes a kept message of what was in a ring, or forwards it to its receiver's node.
func (ms *Messages) passDrained(from, to *Member, drained hostpath.Drained) *fault.Error {
	sent := drained.Message
	if to.Departed {
		return nil
	}
	err := sent.Check(len(ms.roster.Members))
	// A sender that heeds PoolFull overdraws by no more than its rings hold, which is less than a pool.
	if from.pool.overdraft += max(sent.Bytes, PoolBytes/poolMessages); !sent.Eager() || from.pool.overdraft > PoolBytes {
		err = errors.New("a small send is beyond its limits")
	}
	if err != nil {
		return from.misdescribed(err)
	}
	if from.chargePool(1, int64(sent.Bytes)); to.Remote != nil {
		to.Remote.Forward(from, to, &drained)
		return nil
	}
	return ms.Offer(&Message{Sent: sent, From: from, To: to, Pairing: drained.Pairing, Kept: drained.Data}, true)
}

// drainBefore offers the messages in a ring that come before a posted send.
func (ms *Messages) drainBefore(msg *Message) (err *fault.Error) {
	if msg.From.ring.shared == nil || msg.To.Departed {
		return nil
	}
	keep := func(drained hostpath.Drained) bool {
		err = ms.passDrained(msg.From, msg.To, drained)
		return err == nil
	}
	// Later messages in the ring may have been waiting for this send.
	ms.proxy.due = ms.proxy.due || msg.To.Remote != nil
	if drain := ms.drainOf(msg.From, msg.To); msg.Sender.recorded() {
		drain.AdmitRun(msg.Pairing, keep)
	} else {
		drain.Admit(msg.Sender.Sequence, keep)
	}
	return err
}

// noteMatched tells the ring that a message no longer awaits a match at the sidecar.
func (ms *Messages) noteMatched(msg *Message) {
	if f := ms.feedOf(msg.From, msg.To); f != nil {
		f.Matched()
	} else if msg.From.ring.shared != nil {
		ms.drainOf(msg.From, msg.To).Matched()
	}
}

// closeRings sends whoever waits on the host path for a departed member to the sidecar.
func (ms *Messages) closeRings(m *Member) {
	if len(ms.segment.Host.Ranks) > 0 {
		hostpath.ShowLeft(ms.segment, m.Rank)
	}
}
