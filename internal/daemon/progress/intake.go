package progress

import (
	"encoding/binary"
	"errors"
	"fmt"
	"slices"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/internal/layout"
	"github.com/commsvc/commsvc/ipc"
	"github.com/commsvc/commsvc/shm"
)

// intake reads the members' mailboxes, and passes each part on by its kind.
type intake struct {
	roster   *Roster
	gatherer gatherer
	messages *Messages
	windows  *Windows
	offers   *offers
}

// partsInAPoll is how many Parts of a member a poll takes in, and then the rest of a submission.
const partsInAPoll = 64

// stream holds the submissions that one stream of a member has yet to reach. The stream reaches them in order, so only
// the first needs watching.
type stream struct {
	id    uint64
	first *Submission
	later []*Submission
}

// collect takes in what a member has posted, and what its streams have reached. Unless it must take `all`, it leaves a
// backlog for later polls. The operations that it takes then finish while they are still in the cache.
func (in *intake) collect(m *Member, all bool) (progress bool, err *fault.Error) {
	// A ring that never empties must not keep the poll from its other work.
	start, enough := m.head, len(m.parts)+partsInAPoll
	for err = m.abortError(); err == nil && m.head-start < layout.MostPosted && (all || len(m.parts) < enough); progress = true {
		entry, ok := m.Mailbox.Posted.Pop(&m.head)
		if !ok {
			break
		}
		err = in.take(m, entry)
	}
	if err == nil && len(m.due) > 0 {
		progress, err = true, in.admitDue(m)
	}
	for _, d := range m.doorbells {
		if err == nil && d.flag.Load() != 0 {
			progress, err = true, in.answerDoorbell(m, d)
		}
	}
	for i := range m.streams {
		for s := &m.streams[i]; err == nil && s.first != nil && s.first.flags.Ready.Load() > 0; progress = true {
			err = in.reach(s.pop())
		}
	}
	if progress {
		m.streams = slices.DeleteFunc(m.streams, func(s stream) bool { return s.first == nil })
	}
	return progress, err
}

func (s *stream) pop() (first *Submission) {
	if first, s.first = s.first, nil; len(s.later) > 0 {
		s.first, s.later[0], s.later = s.later[0], nil, s.later[1:]
	}
	return first
}

// take acts on one entry of a member's ring.
func (in *intake) take(m *Member, entry uint32) *fault.Error {
	switch index, mark := entry&^layout.Marks, entry&layout.Marks; {
	case entry == layout.Grow:
		return m.misdescribed(m.Mailbox.GrowSlots(false))
	case mark == layout.Cancel:
		return in.messages.cancel(m.partIn(index))
	case mark == layout.Record:
		return in.record(m, index)
	case mark == layout.Drop:
		m.drop(index)
		return nil
	default:
		s := m.newSubmission(nil)
		if err := in.admit(s, index); err != nil {
			return err
		}
		m.awaitStream(s)
		return nil
	}
}

func (m *Member) awaitStream(s *Submission) {
	id := s.parts[0].Stream
	if i := slices.IndexFunc(m.streams, func(other stream) bool { return other.id == id }); i >= 0 && id != 0 {
		m.streams[i].later = append(m.streams[i].later, s)
	} else {
		m.streams = append(m.streams, stream{id: id, first: s})
	}
}

// misdescribed returns the failure for an error, or nil, in taking in what a member has posted.
func (m *Member) misdescribed(err error) *fault.Error {
	if err == nil {
		return nil
	}
	if _, ok := errors.AsType[*layout.MapError](err); ok {
		return fault.New(fault.System, "the sidecar has no room for an operation of %v: %v", m, err)
	}
	return fault.New(fault.Arg, "%v described an operation wrongly: %v", m, err)
}

// admit fills a new submission, or a recording's next run, with the checked descriptions in a chain of slots. It then
// matches them with the other ranks'.
func (in *intake) admit(s *Submission, first uint32) *fault.Error {
	m := s.member
	for next := first + 1; next != 0; {
		if next > m.Mailbox.SlotCount() || m.partIn(next-1) != nil {
			return m.misdescribed(fmt.Errorf("slot %d is not free", next-1))
		}
		p := s.addPart(next - 1)
		if next = p.Next; next != 0 && next <= m.Mailbox.SlotCount() {
			m.Mailbox.Slot(next - 1).Prefetch(shm.Prefetch)
		}
		if err := check(p, len(in.roster.Members)); errors.Is(err, ipc.ErrWithdrawn) {
			return fault.New(fault.Arg, "%v has freed or remapped a buffer of %s, which was still to run", m, p.Label())
		} else if err != nil {
			return m.misdescribed(err)
		}
	}
	if err := in.offers.openList(s); err != nil {
		return m.misdescribed(err)
	}
	for _, p := range s.parts {
		var err *fault.Error
		if !p.IsMessage() {
			err = in.gatherer.add(p)
		} else if !p.Message.Verb.OneSided() {
			err = in.messages.add(p)
		}
		if err != nil {
			return err
		}
	}
	in.offers.Publish(&s.list)
	return nil
}

// reach acts on a submission whose stream has set Ready.
func (in *intake) reach(s *Submission) *fault.Error {
	s.reached, s.reachedAt = true, s.member.watch.Now()
	for _, p := range s.parts {
		var err *fault.Error
		switch {
		case p.Message.Verb.OneSided():
			err = in.windows.reach(p)
		case p.IsMessage():
			err = in.messages.reach(p)
		default:
			if err = readFactor(p); err == nil {
				in.gatherer.reach(p.operation)
			}
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// readFactor takes a factor that the rank's stream has copied into the slot.
func readFactor(p *Part) *fault.Error {
	if !p.FactorInSlot || p.Call.Op != collectives.PremulSum || !p.Call.Kind.Reduces() {
		return nil
	}
	var err error
	if p.Factor, err = p.Call.Type.DecodeFactor(binary.LittleEndian.Uint64(p.slot.Factor[:])); err != nil {
		return fault.New(fault.Arg, "in %s of %v: %v", p.Label(), p.Member, err)
	}
	return nil
}
