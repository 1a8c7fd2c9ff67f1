package progress

import (
	"errors"
	"math/bits"
	"slices"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/internal/hostpath"
	"github.com/commsvc/commsvc/internal/layout"
)

// On the host path, the sidecar is a proxy for each rank of another node. It forwards what local ranks write into the eager
// rings to that rank, and writes what comes back into the rings from it. So a short host message needs no slot at either end.
//
// A message from another node goes to the sidecar's own matching instead if it is of any other kind, if its ring is full, or if a
// receive or a probe waits for it here. The sidecar then first takes back what is in the ring, which keeps the order.

// proxy is the state of the forwarding.
type proxy struct {
	// remote has the ranks of other nodes, if the communicator has a host path.
	remote []*Member
	// rung is the doorbell's value at the last look at the rings, and due asks for another look all the same.
	rung    uint32
	due     bool
	scratch []byte
}

// feed is the ring from a remote rank to a local one.
type feed struct {
	hostpath.Feed
	// receives counts the unmatched receives at the sidecar that name the ring's source.
	receives int
}

func (ms *Messages) openProxy() {
	for _, m := range ms.roster.Members {
		if ranks := ms.segment.Host.Ranks; len(ranks) > 0 && m.Session == nil {
			// That makes a sender ring the sidecar after each message, and propose none.
			ranks[m.Rank].Draining.Store(true)
			ms.proxy.remote = append(ms.proxy.remote, m)
		}
	}
}

// ---- To other nodes ----

// forwardRings sends on what the ranks have written since the last poll. Messages that come meanwhile share the network's message.
func (ms *Messages) forwardRings() (progress bool, _ *fault.Error) {
	const mostLooks = 16
	p := &ms.proxy
	for looks := 0; len(p.remote) > 0 && looks < mostLooks; looks++ {
		rung := ms.segment.Doorbell.Load()
		if rung == p.rung && !p.due {
			break
		}
		p.rung, p.due = rung, false
		for _, to := range p.remote {
			forwarded, err := ms.forwardTo(to)
			if progress = progress || forwarded; err != nil {
				return true, err
			}
		}
	}
	return progress, nil
}

func (ms *Messages) forwardTo(to *Member) (progress bool, err *fault.Error) {
	for senders := ms.segment.Host.Ranks[to.Rank].Senders.Load(); senders != 0 && err == nil; senders &= senders - 1 {
		rank := bits.TrailingZeros64(senders)
		if rank >= len(ms.roster.Members) {
			break
		}
		if from := ms.roster.Members[rank]; from.Session != nil && !from.Departed {
			ms.drainOf(from, to).Each(func(drained hostpath.Drained) bool {
				progress, err = true, ms.passDrained(from, to, drained)
				return err == nil
			})
		}
	}
	return progress, err
}

// ---- From other nodes ----

// feedOf returns nil unless a ring leads from a remote rank to a local one.
func (ms *Messages) feedOf(from, to *Member) *feed {
	if from.Session != nil || to.ring.shared == nil {
		return nil
	}
	if to.ring.feeds == nil {
		to.ring.feeds = make([]*feed, len(ms.roster.Members))
	}
	if to.ring.feeds[from.Rank] == nil {
		to.ring.feeds[from.Rank] = &feed{Feed: hostpath.NewFeed(&ms.segment.Host, from.Rank, to.Rank)}
	}
	return to.ring.feeds[from.Rank]
}

// Deposit writes a whole eager message from another node into its receiver's ring, and reports whether it has.
func (ms *Messages) Deposit(from, to *Member, m *hostpath.Drained) bool {
	f := ms.feedOf(from, to)
	if f == nil || f.receives+to.inbox.wildcards > 0 {
		return false
	}
	return !slices.ContainsFunc(to.inbox.probes, func(p *Part) bool { return mayComeFrom(p.Message.Peer, from.Rank) }) && f.Put(m)
}

func mayComeFrom(source int32, rank int) bool {
	return source == collectives.AnySource || int(source) == rank
}

// OfferRemote is Offer for any other message from another node.
func (ms *Messages) OfferRemote(msg *Message) *fault.Error {
	if f := ms.feedOf(msg.From, msg.To); f != nil {
		if err := ms.takeBackOne(f, msg.From, msg.To); err != nil {
			return err
		}
		f.Divert()
		defer f.Alert()
	}
	return ms.Offer(msg, false)
}

// takeBack comes before a receive or a probe at the sidecar looks for a message from a source, which may be any.
func (ms *Messages) takeBack(to *Member, source int32) (err *fault.Error) {
	for rank, f := range to.ring.feeds {
		if f != nil && err == nil && mayComeFrom(source, rank) {
			err = ms.takeBackOne(f, ms.roster.Members[rank], to)
		}
	}
	return err
}

// takeBackOne makes kept messages of all that is in a ring. Their sender has had its room back already.
func (ms *Messages) takeBackOne(f *feed, from, to *Member) *fault.Error {
	const mostBytes = layout.RingBytes + layout.RingEnvelopes*uint64(len(layout.Envelope{}.Inline))
	var bytes uint64
	for m := range f.TakeBack {
		if bytes += m.Message.Bytes; m.Message.Check(len(ms.roster.Members)) != nil || !m.Message.Eager() || bytes > mostBytes {
			return to.misdescribed(errors.New("a message in its ring has changed"))
		}
		if err := ms.Offer(&Message{Sent: m.Message, From: from, To: to, Pairing: m.Pairing, Kept: m.Data}, true); err != nil {
			return err
		}
	}
	return nil
}
