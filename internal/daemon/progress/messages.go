package progress

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/internal/layout"
)

// Messages matches sends with receives and probes, and decides when their data moves. An eager send whose receive is
// not ready is kept: it is copied into the sidecar's memory, where it counts against its sender's pool, and finishes.
type Messages struct {
	roster  *Roster
	runner  *Runner
	segment *layout.CommSegment

	peeks     []*Part    // to be answered at the end of the next poll
	postponed []*Message // eager sends that it is too early to keep
	proxy     proxy
}

func (ms *Messages) init(roster *Roster, runner *Runner, segment *layout.CommSegment) {
	*ms = Messages{roster: roster, runner: runner, segment: segment}
	ms.openRings()
	ms.openProxy()
}

// Message lasts from its send until its data has arrived.
type Message struct {
	// Sent is the sender's end, with the sender as its Peer.
	Sent     collectives.Message
	From, To *Member
	Pairing  uint32
	// Sender is nil once the data is kept, and Receiver until there is a match. An end on another node is nil too.
	Sender, Receiver *Part
	Remote           RemoteEnd // set if one end is on another node
	Kept             []byte    // not nil while the message counts against its sender's pool
	Matched          bool
	// Busy says that the Operation is moving the data, or that the message is over.
	Busy      bool
	Operation Operation

	offer  collectives.Offer[*Message]
	queued bool      // for room in the pool
	keepAt time.Time // until when keeping it has been postponed
}

// Moving returns how many bytes the message's current operation moves.
func (msg *Message) Moving() uint64 {
	if msg.Sender != nil && msg.Kept != nil {
		return msg.Sent.Bytes
	}
	return min(msg.Sent.Bytes, msg.Receiver.Message.Bytes)
}

type matcher = collectives.Matcher[*Message, *Part]

// inbox holds the messages to one member, and its receives and probes, until they match.
type inbox struct {
	plain matcher
	// recorded is indexed by Pairing. So the runs of a recorded message meet only each other, in order.
	recorded map[uint32]*matcher
	probes   []*Part // those that wait
	// localReceives counts the unmatched receives that may take a message from this node, and wildcards those from any source.
	localReceives, wildcards int
}

func (b *inbox) matcher(pairing uint32) *matcher {
	if pairing == 0 {
		return &b.plain
	}
	if b.recorded == nil {
		b.recorded = map[uint32]*matcher{}
	}
	if b.recorded[pairing] == nil {
		b.recorded[pairing] = &matcher{}
	}
	return b.recorded[pairing]
}

// mayBeLocal reports whether a receive or a probe may find a message from this node.
func (ms *Messages) mayBeLocal(p *Part) bool {
	return p.Message.Peer == collectives.AnySource || ms.roster.Members[p.Message.Peer].Remote == nil
}

// countReceive notes that a receive has begun to wait for its match, or with -1 that it has ceased to.
func (ms *Messages) countReceive(p *Part, more int) {
	if ms.mayBeLocal(p) {
		p.Member.inbox.localReceives += more
	}
	if source := p.Message.Peer; source == collectives.AnySource {
		p.Member.inbox.wildcards += more
	} else if f := ms.feedOf(ms.roster.Members[source], p.Member); f != nil {
		f.receives += more
	}
}

// awaitsLocal reports whether a member waits here for a message that may come from this node.
func (ms *Messages) awaitsLocal(m *Member) bool {
	return m.inbox.localReceives > 0 || slices.ContainsFunc(m.inbox.probes, ms.mayBeLocal)
}

// answer gives a probe the message that it finds now, if any.
func (b *inbox) answer(probe *Part) bool {
	msg, found := b.plain.Probe(patternOf(&probe.Message))
	if found {
		probe.outcome.Found = msg.Sent
	}
	return found
}

func patternOf(m *collectives.Message) collectives.Pattern {
	return collectives.Pattern{Source: m.Peer, Tag: m.Tag}
}

// add takes a new send or receive. A probe acts only when it is reached.
func (ms *Messages) add(p *Part) *fault.Error {
	switch p.Message.Verb {
	case collectives.Probes, collectives.Peeks:
		return nil
	case collectives.Receives:
		err := ms.takeBack(p.Member, p.Message.Peer)
		if err == nil && p.Message.Peer == collectives.AnySource {
			err = ms.drainForWildcard(p.Member)
		}
		if err != nil {
			return err
		}
		p.want.Pattern, p.want.Value = patternOf(&p.Message), p
		p.Member.inbox.matcher(p.Pairing).Want(&p.want)
		ms.countReceive(p, 1)
		return ms.match(p.Member, p.Pairing)
	}
	msg := &Message{Sent: p.Message, From: p.Member, To: ms.roster.Members[p.Message.Peer], Pairing: p.Pairing, Sender: p}
	p.message, msg.Sent.Peer = msg, int32(p.Member.Rank)
	if err := ms.drainBefore(msg); err != nil {
		return err
	}
	if msg.To.Remote != nil {
		msg.To.Remote.Send(msg)
		return nil
	}
	return ms.Offer(msg, false)
}

// Offer puts a new message into its receiver's inbox. `ready` says that the sender's stream has reached it.
func (ms *Messages) Offer(msg *Message, ready bool) *fault.Error {
	matcher := msg.To.inbox.matcher(msg.Pairing)
	msg.offer.Pattern, msg.offer.Value = patternOf(&msg.Sent), msg
	if receiver, ok := matcher.TakeExpected(&msg.offer); ok {
		if err := ms.pair(msg, receiver); err != nil {
			return err
		}
	} else if matcher.Offer(&msg.offer); ready {
		return ms.Ready(msg)
	}
	return ms.match(msg.To, msg.Pairing)
}

// Ready says that the sender's stream has reached a message that has been offered.
func (ms *Messages) Ready(msg *Message) *fault.Error {
	if !msg.Matched {
		msg.To.inbox.matcher(msg.Pairing).Ready(&msg.offer)
		if err := ms.match(msg.To, msg.Pairing); err != nil {
			return err
		}
	}
	ms.Move(msg)
	return nil
}

// Withdraw takes a message that is not matched out of its receiver's inbox.
func (ms *Messages) Withdraw(msg *Message) *fault.Error {
	ms.noteMatched(msg)
	msg.To.inbox.matcher(msg.Pairing).Withdraw(&msg.offer)
	return ms.match(msg.To, msg.Pairing)
}

// reach acts on a send, a receive or a probe that its stream has reached.
func (ms *Messages) reach(p *Part) *fault.Error {
	switch verb := p.Message.Verb; {
	case p.outcome.Cancelled:
		p.finishWithoutData()
	case verb == collectives.Peeks:
		ms.peeks = append(ms.peeks, p)
	case verb == collectives.Probes:
		p.Member.inbox.probes = append(p.Member.inbox.probes, p)
		return cmp.Or(ms.takeBack(p.Member, p.Message.Peer), ms.match(p.Member, p.Pairing))
	case verb != collectives.Receives && p.message.Remote == nil:
		return ms.Ready(p.message)
	case p.message != nil:
		ms.Move(p.message)
	}
	return nil
}

func (ms *Messages) takePeeks() (peeks []*Part) {
	peeks, ms.peeks = ms.peeks, nil
	return peeks
}

// poll follows the intake of every member. It answers the peeks that were taken before that.
func (ms *Messages) poll(peeks []*Part) (progress bool, err *fault.Error) {
	forwarded, err := ms.forwardRings()
	if err == nil {
		progress, err = ms.drainRings()
	}
	if progress = progress || forwarded; err != nil {
		return true, err
	}
	for _, p := range peeks {
		switch final, err := ms.drainForPeek(p); {
		case err != nil:
			return true, err
		case final:
			p.finishWithoutData()
			progress = true
		default:
			ms.peeks = append(ms.peeks, p)
		}
	}
	ms.movePostponed()
	return progress, nil
}

// match pairs all that can be paired in a member's inbox, and then answers the member's probes.
func (ms *Messages) match(to *Member, pairing uint32) *fault.Error {
	inbox, matcher := &to.inbox, to.inbox.matcher(pairing)
	for msg, receiver, ok := matcher.Match(); ok; msg, receiver, ok = matcher.Match() {
		if err := ms.pair(msg, receiver); err != nil {
			return err
		}
	}
	if pairing != 0 && matcher.Empty() {
		delete(inbox.recorded, pairing)
	}
	inbox.probes = slices.DeleteFunc(inbox.probes, func(p *Part) bool {
		found := inbox.answer(p)
		if found {
			p.finishWithoutData()
		}
		return found
	})
	return nil
}

// pair gives a message the receive that it has matched.
func (ms *Messages) pair(msg *Message, p *Part) *fault.Error {
	from, to := msg.From.Rank, msg.To.Rank
	if ms.countReceive(p, -1); !p.Message.Takes(&msg.Sent) {
		return fault.New(fault.Mismatch, "%s", p.Message.Disagreement(msg.Sent, from, to))
	}
	if p.Pairing != 0 && msg.Sent.Bytes > p.Message.Bytes {
		return fault.New(fault.Mismatch, "the ranks disagree on a recorded message with tag %d: rank %d sends %d bytes, rank %d has room for %d",
			msg.Sent.Tag, from, msg.Sent.Bytes, to, p.Message.Bytes)
	}
	msg.Receiver, msg.Matched, p.message, p.outcome.Found = p, true, msg, msg.Sent
	ms.noteMatched(msg)
	if msg.Sender == nil {
		p.slot.Partner.Set(from, layout.NoSlot)
	} else {
		p.slot.Partner.Set(from, msg.Sender.index)
		msg.Sender.slot.Partner.Set(to, p.index)
		ms.offerToRanks(msg)
	}
	ms.Move(msg)
	return nil
}

// offerToRanks gives a message that has just been matched to its ends' kernels, if they can have it. They get no truncated
// message, since a stream must not pass that.
func (ms *Messages) offerToRanks(msg *Message) {
	if msg.Busy || msg.Sent.Bytes > msg.Receiver.Message.Bytes || !msg.Sender.submission.list.Exists() && !msg.Receiver.submission.list.Exists() {
		return
	}
	o := msg.Operation.SetEnds(msg.Sender, msg.Receiver)
	if o.message = msg; ms.runner.offers.offer(o) {
		msg.From.keptLast = false
	} else {
		ms.returned(msg)
	}
}

// returned takes back a message that no kernel has moved, or will.
func (ms *Messages) returned(msg *Message) {
	msg.Busy, msg.Sender.operation, msg.Receiver.operation = false, nil, nil
	ms.Move(msg)
}

// Move starts to deliver a message, or to keep it, if either can be done now.
func (ms *Messages) Move(msg *Message) {
	if msg.Busy || msg.Sender != nil && !msg.Sender.Reached() {
		return
	}
	deliverable := msg.Receiver != nil && msg.Receiver.Reached()
	// An eager send waits neither for its receiver, nor for the receiver's copy thread.
	keepable := msg.Sender != nil && msg.Sent.Eager() && !msg.To.Departed
	switch {
	case msg.Remote != nil && (msg.Sender != nil || msg.Kept == nil):
		msg.Remote.Advance()
	case keepable && !deliverable && ms.postpone(msg):
	case msg.Operation.offered && deliverable:
		msg.Busy = true
		ms.runner.offers.watch(&msg.Operation)
	case msg.Operation.offered && keepable:
		msg.Busy = true
		ms.runner.offers.recall(&msg.Operation)
	case keepable && (!deliverable || msg.Receiver.uses(layout.Bounced)) && ms.Reserve(msg, false):
		ms.Keep(msg)
	case deliverable:
		ms.start(msg, msg.Sender, msg.Receiver)
	}
}

// start moves a message's data between two ends. Where one is nil, the kept data takes its place.
func (ms *Messages) start(msg *Message, from, to *Part) {
	o := msg.Operation.SetEnds(from, to)
	o.message, msg.Busy = msg, true
	ms.runner.activate(o)
}

// moved acts on the end of a message's operation, which has either delivered or kept the data.
func (ms *Messages) moved(o *Operation) {
	switch msg, delivered := o.message, o.Parts[1] != nil; {
	case delivered || msg.Remote != nil:
		ms.release(msg)
	case msg.To.Departed:
		msg.To.inbox.matcher(msg.Pairing).Withdraw(&msg.offer)
		ms.release(msg)
	default:
		msg.Sender, msg.Busy = nil, false
		ms.Move(msg)
	}
}

// cancel takes back a send or a receive, unless it is matched, kept or finished. The part may be nil.
func (ms *Messages) cancel(p *Part) *fault.Error {
	switch {
	case p == nil || !p.IsMessage() || p.Message.Verb > collectives.Receives || p.outcome.Cancelled:
	case p.message == nil:
		if p.Member.inbox.matcher(p.Pairing).Retract(&p.want) {
			ms.countReceive(p, -1)
		}
		p.FinishCancelled()
		return ms.match(p.Member, p.Pairing)
	case p.message.Matched || p.message.Busy:
	case p.message.Remote != nil:
		p.message.To.Remote.Cancel(p.message)
	default:
		p.message.Busy = true // for good, since the message may be queued for the pool
		p.FinishCancelled()
		return ms.Withdraw(p.message)
	}
	return nil
}

// dropInbox forgets the kept messages that a departed member will never receive.
func (ms *Messages) dropInbox(to *Member) {
	for _, matcher := range slices.AppendSeq([]*matcher{&to.inbox.plain}, maps.Values(to.inbox.recorded)) {
		for rank := 0; rank < len(ms.roster.Members) && !matcher.Empty(); rank++ {
			for _, offer := range slices.Collect(matcher.Unmatched(int32(rank))) {
				if msg := offer.Value; msg.Sender == nil {
					matcher.Withdraw(offer)
					ms.release(msg)
				}
			}
		}
	}
}
