package progress

import (
	"github.com/commsvc/commsvc/internal/daemon/monitor"
	"github.com/commsvc/commsvc/internal/devicepath/planner"
	"github.com/commsvc/commsvc/internal/layout"
	"github.com/commsvc/commsvc/internal/wire"
)

// Submission is the Parts that a rank's stream starts, and waits for, together. Once its last Part has finished, the
// Submission and its Parts are reused for the member's next one, so nothing may use them after that poll.
type Submission struct {
	member *Member
	flags  *layout.Slot // the first Part's slot
	parts  []*Part
	open   int // the parts that have not finished
	// recording is set if this is one run of a recording.
	recording *recording
	// early says that such a run has been admitted before its stream reached it.
	early, reached bool
	// list is where the rank's kernel finds the operations that are offered to it.
	list planner.List
	// truncated says that a receive has not fitted its buffer.
	truncated           bool
	calledAt, reachedAt monitor.Moment
}

// finish follows that of the last part.
func (s *Submission) finish() {
	if !s.tryFinish() {
		s.member.finishing = append(s.member.finishing, s)
	}
}

// tryFinish lets the rank's stream go on, unless the submission's kernel has yet to leave.
func (s *Submission) tryFinish() bool {
	if !s.list.Finish() {
		return false
	}
	m := s.member
	switch {
	case s.recording != nil:
		m.endRun(s.recording)
	case !s.truncated:
		s.flags.Done.Store(layout.All)
	// The stream must not take a truncated message for a whole one, so its rank decides when it goes on.
	case !m.Mailbox.Truncated.Swap(true):
		m.Session.Send(&wire.Reply{Member: m.ID, Truncated: true}, wire.NoFD)
	}
	if s.reached {
		m.spare.keep(s)
	}
	return true
}

// mostSpares bounds the Parts that a member keeps for reuse, and thereby its Submissions.
const mostSpares = 4 * partsInAPoll

// spares saves allocating a Submission and its Parts for each call.
type spares struct {
	submissions []*Submission
	parts       []*Part
}

func (s *spares) keep(finished *Submission) {
	if len(s.parts)+len(finished.parts) <= mostSpares && len(s.submissions) < mostSpares {
		s.submissions, s.parts = append(s.submissions, finished), append(s.parts, finished.parts...)
	}
}

// popOrNew takes the last value off a list, or allocates one if there is none.
func popOrNew[T any](list *[]*T) *T {
	last := len(*list) - 1
	if last < 0 {
		return new(T)
	}
	value := (*list)[last]
	*list = (*list)[:last]
	return value
}

func (m *Member) newSubmission(r *recording) *Submission {
	s := popOrNew(&m.spare.submissions)
	*s = Submission{member: m, recording: r, parts: s.parts[:0], list: s.list, calledAt: m.watch.Now()}
	return s
}

// addPart copies the description in a free slot into a new part of the submission.
func (s *Submission) addPart(index uint32) *Part {
	m := s.member
	p := popOrNew(&m.spare.parts)
	*p = Part{}
	p.Member, p.submission, p.index, p.slot, p.position = m, s, index, m.Mailbox.Slot(index), len(m.parts)
	p.Description, p.place = p.slot.Description, len(s.parts)
	if missing := int(index) + 1 - len(m.bySlot); missing > 0 {
		m.bySlot = append(m.bySlot, make([]*Part, missing)...)
	}
	m.bySlot[index], m.parts, s.parts = p, append(m.parts, p), append(s.parts, p)
	s.flags, s.open = s.parts[0].slot, len(s.parts)
	return p
}

// partIn returns the unfinished part in a slot, or nil.
func (m *Member) partIn(slot uint32) *Part {
	if slot >= uint32(len(m.bySlot)) {
		return nil
	}
	return m.bySlot[slot]
}

func (m *Member) removePart(p *Part) {
	last := m.parts[len(m.parts)-1]
	m.parts[p.position], last.position = last, p.position
	m.parts[len(m.parts)-1], m.bySlot[p.index] = nil, nil
	m.parts = m.parts[:len(m.parts)-1]
}
