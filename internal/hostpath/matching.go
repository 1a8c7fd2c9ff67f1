package hostpath

// Matching follows the rule of collectives.Matcher: a receive and a send match when the receive is the first that fits the
// send, and the send is the first of its source that fits the receive. Sources take turns at a receive from any source.
// Unmatched sends stay in their rings, so the sidecar can take over at any moment, with the same result. A wait first tries
// the plainest case of that rule, in eager.go: the oldest receive, and the oldest send of its source.
//
// Cost: each receive is held against each unmatched envelope of its sources at most once.

import (
	"math/bits"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/layout"
)

// matching is the state of the search among posted receives.
type matching struct {
	// named has a bit for each source that a posted receive names, and wildcards counts the receives from any source.
	named     uint64
	wildcards int
	// unexamined says that some receive has been posted since the last search.
	unexamined bool
	// turn is the source that a receive from any source looks at first.
	turn int
}

// inbound is what a receiver knows of its ring from one peer.
type inbound struct {
	ring *layout.EagerRing
	// The envelopes before head have been taken, those before tail have arrived, and those before `examined` fit no receive
	// that has been examined.
	head, examined, tail uint64
	// receives counts the posted receives that name this source.
	receives int
	// requested is the position in the pipeline of the next message that is requested.
	requested uint64
	attach    attach
	// inline keeps a short message while its envelope is released.
	inline [len(layout.Envelope{}.Inline)]byte
}

// refresh notes the envelopes that have arrived.
func (in *inbound) refresh() {
	if in.ring.Claimed(in.head) {
		in.head = in.ring.SkipClaimed(in.head)
		in.tail = max(in.tail, in.head)
	}
	for {
		if _, state := in.ring.At(in.tail); state == layout.Unwritten {
			return
		}
		in.tail++
	}
}

func (p *Path) postReceiveLocked(r *Request) outcome {
	if p.posted.length == mostPosted || p.ReceivesAtSidecar(r.Peer) || r.Peer != collectives.AnySource && p.inbound[r.Peer].ring.Backlogged() {
		return declined
	}
	if r.Peer == collectives.AnySource {
		p.wildcards++
	} else {
		p.inbound[r.Peer].receives++
		p.named |= 1 << r.Peer
	}
	p.numberLocked(&r.End)
	p.enqueueLocked(&p.posted, r)
	p.unexamined = true
	return queued
}

func (p *Path) unpostLocked(r *Request) {
	if p.posted.remove(r); r.Peer == collectives.AnySource {
		p.wildcards--
	} else if p.inbound[r.Peer].receives--; p.inbound[r.Peer].receives == 0 {
		p.named &^= 1 << r.Peer
	}
}

// claimLocked notes that a receive has been matched, and has still to get its data.
func (p *Path) claimLocked(r *Request) {
	p.unpostLocked(r)
	p.incoming.push(r)
	r.setState(Claimed)
}

// arrivals is a look at the rings of some sources. Each mask has a bit for each source.
type arrivals struct {
	// waiting marks the sources with envelopes that have not been taken, and fresh those with some that are unexamined.
	waiting, fresh uint64
	// left marks those that will send no more, and backlogged those of which the sidecar has an unmatched message.
	left, backlogged uint64
}

func (p *Path) lookLocked(sources uint64) (a arrivals) {
	for ; sources != 0; sources &= sources - 1 {
		source, bit := bits.TrailingZeros64(sources), sources&-sources
		in := &p.inbound[source]
		// Whatever a rank has sent is in its ring by the time that it has left, so this is read first.
		if p.peer(source).Left.Load() {
			a.left |= bit
		}
		if in.refresh(); in.head < in.tail {
			if a.waiting |= bit; in.examined < in.tail {
				a.fresh |= bit
			}
		}
		if in.ring.Backlogged() {
			a.backlogged |= bit
		}
	}
	return a
}

func (p *Path) sourcesOf(peer int32) uint64 {
	if peer == collectives.AnySource {
		return p.self.Senders.Load() & p.local
	}
	return 1 << peer
}

// matchLocked gives the posted receives the messages that have arrived, or hands the receives over if the sidecar must.
func (p *Path) matchLocked() (progress bool) {
	sources := p.named
	if p.wildcards > 0 {
		sources |= p.sourcesOf(collectives.AnySource)
	}
	a := p.lookLocked(sources)
	needsSidecar, posted := a.backlogged != 0, p.posted.length
	if a.fresh != 0 || a.waiting != 0 && p.unexamined {
		// Envelopes that arrive meanwhile lie beyond the tails, so no receive can overtake an earlier one.
		for r := p.posted.first; r != nil && a.waiting != 0 && !needsSidecar; {
			next := r.next
			needsSidecar, r = !p.searchLocked(r, &a.waiting), next
		}
		for ; a.fresh != 0; a.fresh &= a.fresh - 1 {
			in := &p.inbound[bits.TrailingZeros64(a.fresh)]
			in.examined = in.tail
		}
	}
	if p.unexamined = false; needsSidecar || a.left&p.named != 0 {
		p.handOverReceivesLocked(collectives.AnySource)
	}
	return p.posted.length < posted
}

// searchLocked gives a receive the first message that fits it, if there is one. It returns false if only the sidecar can go
// on. It keeps the mask of waiting sources up to date.
func (p *Path) searchLocked(r *Request, waiting *uint64) bool {
	anySource, examined := r.Peer == collectives.AnySource, r.examined
	r.examined = true
	for sources := p.inTurn(r.Peer, *waiting); sources != 0; sources &= sources - 1 {
		source := p.nextInTurn(sources)
		in := &p.inbound[source]
		position := in.head
		if examined {
			position = max(position, in.examined)
		}
		for ; in.find(&r.Message, r.Pairing, &position); position++ {
			switch p.takeLocked(r, source, position) {
			case onlySidecar:
				return false
			case taken:
				if position == in.head {
					in.head++
				}
				if in.head == in.tail {
					*waiting &^= 1 << source
				}
				if anySource {
					p.turn = (source + 1) % layout.MostHostRanks
				}
				return true
			}
		}
	}
	return true
}

// inTurn returns the waiting sources that a receive from a peer may take from, rotated for nextInTurn.
func (p *Path) inTurn(peer int32, waiting uint64) uint64 {
	if peer != collectives.AnySource {
		waiting &= 1 << peer
	}
	return bits.RotateLeft64(waiting, -p.turn)
}

func (p *Path) nextInTurn(rotated uint64) int {
	return (bits.TrailingZeros64(rotated) + p.turn) % layout.MostHostRanks
}

// find advances a position to the next unmatched envelope that fits a receive, and reports whether there is one.
func (in *inbound) find(receive *collectives.Message, pairing uint32, position *uint64) bool {
	for ; *position < in.tail; *position++ {
		e := &in.ring.Envelopes[*position%layout.RingEnvelopes]
		if receive.Selects(e.Tag) && e.Pairing == pairing && !in.ring.Claimed(*position) {
			return true
		}
	}
	return false
}

// attempt is the result of trying to take an envelope.
type attempt uint8

const (
	taken       attempt = iota
	gone                // the sidecar has drained it, or the sender has withdrawn it
	onlySidecar         // only the sidecar can match it, or report what is wrong with it
)

// read describes the message of an envelope that find has returned, and reports whether that can be taken now.
func (in *inbound) read(source int, position uint64, m *collectives.Message) (*layout.Envelope, layout.EnvelopeState, attempt) {
	e, state := in.ring.At(position)
	m.Verb, m.Bytes, m.Type, m.Peer, m.Tag = collectives.Sends, e.Bytes, e.Type, int32(source), e.Tag
	switch {
	// The sidecar counts a message before it claims the envelope, so this covers every envelope that find has skipped.
	case in.ring.Backlogged() || state == layout.Diverted:
		return e, state, onlySidecar
	case state == layout.Withdrawn || in.ring.Claimed(position):
		return e, state, gone
	}
	return e, state, taken
}

func (p *Path) takeLocked(r *Request, source int, position uint64) attempt {
	in := &p.inbound[source]
	for r.position = position; ; {
		envelope, state, result := in.read(source, position, &r.Found)
		switch {
		case result == gone && in.ring.Backlogged():
			return onlySidecar
		case result != taken:
			return result
		case r.Found.Bytes > r.Bytes || !r.Takes(&r.Found):
			return onlySidecar
		case state == layout.Proposed && p.acceptLocked(r, in), state != layout.Proposed && p.takeEagerLocked(r, in, envelope, state):
			return taken
		}
	}
}

// Probe looks for the message that a new receive would take, and for a blocking probe waits for it. `found` is zero if
// there is none. Unless the probe is done, the call has had no effect, and the probe must go to the sidecar.
func (p *Path) Probe(m collectives.Message) (found collectives.Message, done bool) {
	if !p.reaches(&m) {
		return found, false
	}
	result := onlySidecar
	look := func() bool {
		if result = p.probeLocked(&m, &found); result == gone && m.Verb == collectives.Probes {
			return false
		}
		if done = result != onlySidecar; done {
			p.numberLocked(&End{Message: m})
			p.stats.Finished++
		}
		return true
	}
	if p.progressUntil(p.patience, 0, look); result != taken {
		found = collectives.Message{}
	}
	return found, done
}

func (p *Path) probeLocked(m, found *collectives.Message) attempt {
	if p.activity++; !p.Usable() || p.ReceivesAtSidecar(m.Peer) {
		return onlySidecar
	}
	a := p.lookLocked(p.sourcesOf(m.Peer))
	// The posted receives get their share of those envelopes first. Any that arrive later are left for the next look.
	var tails [layout.MostHostRanks]uint64
	for sources := a.waiting; sources != 0; sources &= sources - 1 {
		source := bits.TrailingZeros64(sources)
		tails[source] = p.inbound[source].tail
	}
	if p.pollLocked(1); p.ReceivesAtSidecar(m.Peer) {
		return onlySidecar
	}
	for sources := p.inTurn(m.Peer, a.waiting); sources != 0; sources &= sources - 1 {
		source := p.nextInTurn(sources)
		in := &p.inbound[source]
		for position := in.head; in.find(m, 0, &position) && position < tails[source]; position++ {
			if _, _, result := in.read(source, position, found); result != gone {
				return result
			}
		}
	}
	// The sidecar may have drained the message meanwhile.
	if m.Peer != collectives.AnySource && a.left != 0 || p.lookLocked(p.sourcesOf(m.Peer)).backlogged != 0 {
		return onlySidecar
	}
	return gone
}
