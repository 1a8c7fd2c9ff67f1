package internode

import (
	"errors"
	"fmt"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/daemon/progress"
	"github.com/commsvc/commsvc/internal/hostpath"
	"github.com/commsvc/commsvc/internal/wire"
)

// messageSet has the messages between this node and others whose data has yet to leave or to arrive.
//
// A message is matched on its receiver's node, which gets an envelope when the send is called. An eager send's data
// follows when the sender's stream gets there, mostly in the same control message. It counts against the sender's pool
// until the receiver's node gives a credit. A message from the host path has its envelope and its data in one packet.
// Any other send has a request to send, a clear to send, and then a transfer.
type messageSet struct {
	*peers
	transfers *transfers
	byFlow    map[wire.Flow]*remoteEnd
	// sentTo has, by Place and by node, whether a member has ever sent a message there.
	sentTo [][]bool
}

// remoteEnd is what one end of a message knows of the other.
type remoteEnd struct {
	*progress.Message
	set  *messageSet
	flow wire.Flow
	node int
	// What the two nodes have told each other: the sender's stream is there; the message is matched; and the
	// receiver's stream is there too, and takes so many bytes.
	requested, matched, cleared bool
	cancelling                  bool
	bytes                       uint64
	stream                      uint64 // the other end's
}

func (ms *messageSet) add(msg *progress.Message, flow wire.Flow, node int, stream uint64) {
	e := &remoteEnd{Message: msg, set: ms, flow: flow, node: node, stream: stream}
	msg.Remote, ms.byFlow[flow] = e, e
}

func (e *remoteEnd) isOutgoing() bool { return int(e.flow.Owner) == e.set.me }

func (e *remoteEnd) tell(kind wire.PacketKind, sent collectives.Message, payload []byte) {
	e.set.send(e.node, wire.Packet{Kind: kind, ID: e.flow.Number, Sent: sent}, payload)
}

func (e *remoteEnd) Advance() {
	if e.isOutgoing() {
		e.advanceSend()
	} else {
		e.advanceReceive()
	}
}

func (e *remoteEnd) Release() {
	if e.isOutgoing() {
		e.sendEagerData(e.Kept)
	} else if delete(e.set.byFlow, e.flow); e.Kept != nil {
		e.set.credit(e.node, e.Sent.Peer, e.Sent.Bytes)
	}
}

func (e *remoteEnd) Late() (stream uint64, late bool) {
	return e.stream, !e.requested || !e.cleared && e.isOutgoing()
}

// take acts on a packet, and returns what is wrong with it.
func (ms *messageSet) take(node int, p *wire.Packet, payload []byte) error {
	switch p.Kind {
	case wire.PacketEnvelope:
		return ms.takeEnvelope(node, p)
	case wire.PacketEagerData:
		return ms.takeEagerData(node, p, payload)
	case wire.PacketWholeMessage:
		return ms.takeWhole(node, p, payload)
	case wire.PacketRequestToSend:
		if e := ms.byFlow[flowOf(node, p.ID)]; e != nil {
			e.requested = true
			ms.comm.FailSoon(ms.comm.Messages.Ready(e.Message))
		}
	case wire.PacketMatched, wire.PacketClearToSend:
		return ms.takeMatch(p)
	case wire.PacketCancel:
		ms.takeCancel(node, p.ID)
	case wire.PacketCancelGranted, wire.PacketCancelRefused:
		ms.endCancel(p.ID, p.Kind == wire.PacketCancelGranted)
	case wire.PacketCredit:
		m, err := ms.memberOn(ms.me, p.Rank)
		if err != nil || m.Remote != nil || !ms.comm.Messages.Credit(m, p.ID, p.Sent.Bytes) {
			return errors.New("it gives back room that was not taken")
		}
	default:
		return fmt.Errorf("there is no packet of kind %d", p.Kind)
	}
	return nil
}

// ---- The sender's node ----

// route returns the receiver's node, and notes that the sender has sent there.
func (ms *messageSet) route(from, to *progress.Member) (node int) {
	node, sentTo := ms.nodes.Of[to.Rank], &ms.sentTo[from.Place]
	if *sentTo == nil {
		*sentTo = make([]bool, ms.nodes.Count())
	}
	(*sentTo)[node] = true
	return node
}

func (ms *messageSet) forward(from, to *progress.Member, m *hostpath.Drained) {
	ms.send(ms.route(from, to), wire.Packet{Kind: wire.PacketWholeMessage, ID: ms.newFlow().Number, Sent: m.Message, Rank: int32(to.Rank), Pairing: m.Pairing}, m.Data)
}

func (ms *messageSet) start(msg *progress.Message) {
	flow, node := ms.newFlow(), ms.route(msg.From, msg.To)
	ms.add(msg, flow, node, 0)
	envelope := wire.Packet{Kind: wire.PacketEnvelope, ID: flow.Number, Sent: msg.Sent, Stream: msg.Sender.Stream, Rank: int32(msg.To.Rank), Pairing: msg.Pairing}
	// An eager send gains nothing by an early match, and its data is mostly a moment behind.
	if msg.Sent.Eager() {
		ms.sendLazily(node, envelope)
	} else {
		ms.send(node, envelope, nil)
	}
}

// advanceSend is for a send that its stream has reached. An eager send that has found no room in its pool goes anyway
// once its receiver waits for it.
func (e *remoteEnd) advanceSend() {
	messages := &e.set.comm.Messages
	switch {
	case e.cancelling:
	case e.Sent.Eager() && (e.cleared || !e.To.Departed) && messages.Reserve(e.Message, e.cleared):
		if data, ok := e.Sender.ClaimHostBytes(); ok {
			e.Busy = true
			e.sendEagerData(data)
			e.Sender.Finish()
		} else {
			messages.Keep(e.Message)
		}
	default:
		if !e.requested {
			e.requested = true
			e.tell(wire.PacketRequestToSend, e.Sent, nil)
		}
		if e.cleared {
			e.Busy = true
			delete(e.set.byFlow, e.flow)
			o := e.Operation.SetEnds(e.Sender, nil)
			e.set.transfers.startOneWay(e.flow, &oneWay{operation: o, node: e.node, sends: true, awaited: true, bytes: e.bytes, ended: e.Sender.Finish})
		}
	}
}

func (e *remoteEnd) sendEagerData(data []byte) {
	delete(e.set.byFlow, e.flow)
	e.tell(wire.PacketEagerData, e.Sent, data)
}

func (ms *messageSet) takeMatch(p *wire.Packet) error {
	e := ms.byFlow[flowOf(ms.me, p.ID)]
	if e == nil {
		return nil
	}
	if p.Sent.Bytes > e.Sent.Bytes {
		return errors.New("it asks for more than is sent")
	}
	e.Matched, e.cleared, e.bytes, e.stream = true, p.Kind == wire.PacketClearToSend, p.Sent.Bytes, p.Stream
	ms.comm.Messages.Move(e.Message)
	return nil
}

// cancel leaves the decision to the node that does the matching.
func (ms *messageSet) cancel(msg *progress.Message) {
	switch e := msg.Remote.(*remoteEnd); {
	case e.cancelling:
	case e.To.Departed:
		ms.endCancel(e.flow.Number, true)
	default:
		e.cancelling = true
		e.tell(wire.PacketCancel, e.Sent, nil)
	}
}

func (ms *messageSet) endCancel(id uint64, granted bool) {
	e := ms.byFlow[flowOf(ms.me, id)]
	if e == nil {
		return
	}
	if e.cancelling = false; !granted || e.Busy {
		ms.comm.Messages.Move(e.Message)
		return
	}
	e.Busy = true // for good, since the message may be queued for the pool
	delete(ms.byFlow, e.flow)
	e.Sender.FinishCancelled()
}

// ---- The receiver's node ----

// endsOf checks an envelope, and returns its sender and its receiver.
func (ms *messageSet) endsOf(node int, p *wire.Packet) (from, to *progress.Member, err error) {
	from, err = ms.memberOn(node, p.Sent.Peer)
	to, notHere := ms.memberOn(ms.me, p.Rank)
	if p.Sent.Verb > collectives.SendsSynchronously {
		return nil, nil, errors.New("its envelope is of no send")
	}
	return from, to, errors.Join(err, notHere, p.Sent.Check(len(ms.ranks)))
}

func (ms *messageSet) takeEnvelope(node int, p *wire.Packet) error {
	from, to, err := ms.endsOf(node, p)
	if err != nil || to.Departed {
		return err
	}
	msg := &progress.Message{Sent: p.Sent, From: from, To: to, Pairing: p.Pairing}
	ms.add(msg, flowOf(node, p.ID), node, p.Stream)
	ms.comm.FailSoon(ms.comm.Messages.OfferRemote(msg))
	return nil
}

var errWrongLength = errors.New("its data has the wrong length")

func (ms *messageSet) takeWhole(node int, p *wire.Packet, data []byte) error {
	from, to, err := ms.endsOf(node, p)
	switch {
	case err != nil:
		return err
	case !p.Sent.Eager() || uint64(len(data)) != p.Sent.Bytes:
		return errWrongLength
	case to.Departed || ms.comm.Messages.Deposit(from, to, &hostpath.Drained{Message: p.Sent, Pairing: p.Pairing, Data: data}):
		ms.credit(node, p.Sent.Peer, p.Sent.Bytes)
		return nil
	}
	if err := ms.takeEnvelope(node, p); err != nil || ms.comm.DueFailure() != nil {
		return err
	}
	return ms.takeEagerData(node, p, data)
}

func (ms *messageSet) takeEagerData(node int, p *wire.Packet, data []byte) error {
	e := ms.byFlow[flowOf(node, p.ID)]
	if e == nil { // its receiver has left
		_, err := ms.memberOn(node, p.Sent.Peer)
		if err == nil {
			ms.credit(node, p.Sent.Peer, uint64(len(data)))
		}
		return err
	}
	if !e.Sent.Eager() || uint64(len(data)) != e.Sent.Bytes {
		return errWrongLength
	}
	delete(ms.byFlow, e.flow)
	if e.requested = true; e.Matched && e.Receiver.Reached() {
		if room, ok := e.Receiver.ClaimHostBytes(); ok {
			copy(room, data)
			e.Busy = true
			e.Receiver.Finish()
			ms.credit(node, e.Sent.Peer, e.Sent.Bytes)
			return nil
		}
	}
	e.Kept = append([]byte{}, data...)
	ms.comm.FailSoon(ms.comm.Messages.Ready(e.Message))
	return nil
}

// advanceReceive is for a message whose data has not come.
func (e *remoteEnd) advanceReceive() {
	p := e.Receiver
	// An eager send needs no answer, unless it has found no room in its pool.
	if p == nil || e.Sent.Eager() && !e.requested {
		return
	}
	if !e.cleared && p.Reached() {
		e.matched, e.cleared = true, true
		e.tell(wire.PacketClearToSend, collectives.Message{Bytes: e.Moving()}, nil)
	} else if !e.matched {
		e.matched = true
		e.set.send(e.node, wire.Packet{Kind: wire.PacketMatched, ID: e.flow.Number, Stream: p.Stream}, nil)
	}
	if e.cleared && e.requested && !e.Sent.Eager() {
		e.Busy = true
		e.set.transfers.startOneWay(e.flow, &oneWay{operation: e.Operation.SetEnds(nil, p), node: e.node, bytes: e.Moving(), ended: func() {
			delete(e.set.byFlow, e.flow)
			p.Finish()
		}})
	}
}

func (ms *messageSet) takeCancel(node int, id uint64) {
	e := ms.byFlow[flowOf(node, id)]
	if e != nil && e.Matched {
		ms.send(node, wire.Packet{Kind: wire.PacketCancelRefused, ID: id}, nil)
		return
	}
	if ms.send(node, wire.Packet{Kind: wire.PacketCancelGranted, ID: id}, nil); e != nil {
		delete(ms.byFlow, e.flow)
		ms.comm.FailSoon(ms.comm.Messages.Withdraw(e.Message))
	}
}
