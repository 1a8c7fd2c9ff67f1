package daemon

import (
	"errors"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/wire"
)

// A message between nodes is matched on its receiver's, which is told of the send as it is called and as its
// stream gets there. The data of a small one comes with that second note, and counts against its sender's
// pool until the receiver's node gives the room back. That of a long one crosses once the receiver pulls it.

// farEnd is what one end of a message knows of the other, on another node.
type farEnd struct {
	flow wire.Flow
	node int
	// These three are what the two nodes have told each other.
	ready, matched, pulled bool
	bytes                  uint64 // that the receiver takes
	cancelling             bool
}

func (s *spread) keep(g *message, f *farEnd) {
	if s.messages == nil {
		s.messages = map[wire.Flow]*message{}
	}
	g.far, s.messages[f.flow] = f, g
}

// ---- The sender's node ----

func (c *communicator) offer(g *message) {
	s, p := c.spread, g.sender
	node := s.nodes.Of[p.Message.Peer]
	s.keep(g, &farEnd{flow: s.newFlow(), node: node})
	if g.from.correspondents == nil {
		g.from.correspondents = map[int]bool{}
	}
	g.from.correspondents[node] = true
	s.tell(node, &wire.Note{Body: &wire.Note_Offer{Offer: &wire.Offer{
		Id: g.far.flow.Number, Source: g.sent.Peer, Dest: p.Message.Peer, Verb: int32(g.sent.Verb), Type: int32(g.sent.Type),
		Tag: g.sent.Tag, Bytes: g.sent.Bytes, Pairing: p.Pairing,
	}}})
}

func (c *communicator) tellReady(g *message, data []byte) {
	g.far.ready = true
	c.spread.tell(g.far.node, &wire.Note{Body: &wire.Note_Ready{Ready: &wire.Readiness{Id: g.far.flow.Number, Source: g.sent.Peer, Data: data}}})
}

// send is move for a send that its stream has reached.
func (c *communicator) send(g *message) {
	f, p := g.far, g.sender
	if f.cancelling {
		return
	}
	if g.sent.Eager() && f.pulled {
		g.from.keep(g, make([]byte, g.sent.Bytes))
	}
	if g.sent.Eager() && (f.pulled || !c.inboxOf(p).departed && g.from.reserve(g)) {
		c.startMove(g, p, nil)
		return
	}
	if !f.ready {
		c.tellReady(g, nil)
	}
	if f.pulled {
		g.busy = true
		delete(c.spread.messages, f.flow)
		o := &operation{call: collectives.Call{Kind: collectives.Bcast}, parts: []*part{p, nil}, first: p}
		c.hop(f.flow, &hop{o: o, node: f.node, sends: true, bytes: f.bytes, ended: p.finish})
	}
}

// ship follows the keeping of a small send.
func (c *communicator) ship(g *message) {
	c.tellReady(g, g.kept)
	delete(c.spread.messages, g.far.flow)
}

func (c *communicator) takePull(pull *wire.Pull) error {
	g := c.spread.messages[c.spread.ownFlow(pull.GetId())]
	if g == nil {
		return nil
	}
	if pull.GetBytes() > g.sent.Bytes {
		return errors.New("it pulls more than is sent")
	}
	g.far.matched, g.far.pulled, g.far.bytes = true, pull.GetReached(), pull.GetBytes()
	c.move(g)
	return nil
}

// askToCancel leaves the decision to the node that does the matching.
func (c *communicator) askToCancel(g *message) {
	switch f := g.far; {
	case g.busy || f.matched || f.cancelling:
	case c.inboxOf(g.sender).departed:
		c.takeCancellation(&wire.Cancellation{Id: f.flow.Number, Granted: true})
	default:
		f.cancelling = true
		c.spread.tell(f.node, &wire.Note{Body: &wire.Note_Cancel{Cancel: f.flow.Number}})
	}
}

func (c *communicator) takeCancellation(answer *wire.Cancellation) {
	g := c.spread.messages[c.spread.ownFlow(answer.GetId())]
	if g == nil {
		return
	}
	if g.far.cancelling = false; !answer.GetGranted() || g.busy {
		c.move(g)
		return
	}
	g.busy = true // for good, since it may be queued for the pool
	delete(c.spread.messages, g.far.flow)
	g.sender.endCancelled()
}

func (c *communicator) takeCredit(credit *wire.Credit) error {
	m, err := c.memberOn(c.spread.me, credit.GetRank())
	if err != nil || int64(credit.GetMessages()) > int64(m.keptMessages) || credit.GetBytes() > m.keptBytes {
		return errors.New("it gives back room that was not taken")
	}
	m.giveBack(int(credit.GetMessages()), credit.GetBytes())
	c.admitToPool(m)
	return nil
}

// ---- The receiver's node ----

func (c *communicator) takeOffer(node int, offer *wire.Offer) error {
	from, err := c.memberOn(node, offer.GetSource())
	to, notHere := c.memberOn(c.spread.me, offer.GetDest())
	sent := collectives.Message{
		Verb: collectives.Verb(offer.GetVerb()), Type: collectives.Datatype(offer.GetType()), Bytes: offer.GetBytes(), Peer: offer.GetSource(), Tag: offer.GetTag(),
	}
	if sent.Verb > collectives.SendsSynchronously {
		return errors.New("it offers what is no send")
	}
	if err := errors.Join(err, notHere, sent.Check(len(c.members))); err != nil || to.departed {
		return err
	}
	g := &message{sent: sent, from: from, to: to, pairing: offer.GetPairing()}
	c.spread.keep(g, &farEnd{flow: wire.Flow{Number: offer.GetId(), Owner: int32(node)}, node: node})
	to.matcher(g.pairing).Offer(g.offered())
	c.spread.fail(c.match(to, g.pairing))
	return nil
}

func (c *communicator) takeReadiness(node int, ready *wire.Readiness) error {
	s, flow := c.spread, wire.Flow{Number: ready.GetId(), Owner: int32(node)}
	g := s.messages[flow]
	if _, err := c.memberOn(node, ready.GetSource()); err != nil {
		return err
	}
	switch data := ready.Data; { //nolint:protogetter // nil tells no data from none
	case g == nil && data != nil: // its receiver has left
		s.credit(ready.GetSource(), uint64(len(data)))
		return nil
	case g == nil:
		return nil
	case data != nil && (!g.sent.Eager() || uint64(len(data)) != g.sent.Bytes):
		return errors.New("its data has the wrong length")
	case data != nil:
		g.kept = data
		delete(s.messages, flow)
	}
	g.far.ready = true
	if g.receiver != nil {
		c.move(g)
		return nil
	}
	g.to.matcher(g.pairing).Ready(&g.offer)
	s.fail(c.match(g.to, g.pairing))
	return nil
}

// receive is move for a message whose data has not come.
func (c *communicator) receive(g *message) {
	s, f, p := c.spread, g.far, g.receiver
	// A small send needs no word unless it has found no room in its pool.
	if p == nil || g.sent.Eager() && !f.ready {
		return
	}
	if !f.matched || !f.pulled && p.reached() {
		f.matched, f.pulled = true, p.reached()
		s.tell(f.node, &wire.Note{Body: &wire.Note_Pull{Pull: &wire.Pull{Id: f.flow.Number, Reached: f.pulled, Bytes: g.moving()}}})
	}
	if f.pulled && f.ready && !g.sent.Eager() {
		g.busy = true
		o := &operation{call: collectives.Call{Kind: collectives.Bcast}, parts: []*part{nil, p}, first: p}
		c.hop(f.flow, &hop{o: o, node: f.node, bytes: g.moving(), ended: func() {
			delete(s.messages, f.flow)
			p.finish()
		}})
	}
}

func (c *communicator) takeCancel(node int, id uint64) {
	s, flow := c.spread, wire.Flow{Number: id, Owner: int32(node)}
	g := s.messages[flow]
	granted := g == nil || g.receiver == nil
	s.tell(node, &wire.Note{Body: &wire.Note_Cancellation{Cancellation: &wire.Cancellation{Id: id, Granted: granted}}})
	if g != nil && granted {
		delete(s.messages, flow)
		g.to.matcher(g.pairing).Withdraw(&g.offer)
		s.fail(c.match(g.to, g.pairing))
	}
}

// forget ends a message from another node that has been delivered, or never will be.
func (s *spread) forget(g *message) {
	if delete(s.messages, g.far.flow); g.kept != nil {
		s.credit(int32(g.from.rank), g.sent.Bytes)
	}
}

// credit goes with the next letter to the sender's node, or alone if there is much of it or none comes soon.
func (s *spread) credit(rank int32, bytes uint64) {
	if s.credits == nil {
		s.credits = map[int32]*wire.Credit{}
	}
	credit := s.credits[rank]
	if credit == nil {
		credit = &wire.Credit{Rank: rank}
		s.credits[rank] = credit
	}
	if credit.Messages, credit.Bytes = credit.GetMessages()+1, credit.GetBytes()+bytes; credit.GetBytes() >= poolBytes/16 {
		s.sendCredit(credit)
	}
}

func (s *spread) sendCredit(credit *wire.Credit) {
	delete(s.credits, credit.GetRank())
	s.tell(s.nodes.Of[credit.GetRank()], &wire.Note{Body: &wire.Note_Credit{Credit: credit}})
}

func (s *spread) sendCredits() {
	for _, credit := range s.credits {
		s.sendCredit(credit)
	}
}

func (s *spread) appendCredits(notes []*wire.Note, node int) []*wire.Note {
	for rank, credit := range s.credits {
		if s.nodes.Of[rank] == node {
			notes = append(notes, &wire.Note{Body: &wire.Note_Credit{Credit: credit}})
			delete(s.credits, rank)
		}
	}
	return notes
}
