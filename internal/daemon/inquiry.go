package daemon

import (
	"encoding/json"
	"slices"
	"time"

	"github.com/commsvc/commsvc/internal/observe"
	"github.com/commsvc/commsvc/internal/wire"
)

const (
	// inquiryPatience is how long the answers of other nodes are awaited, and standingLasts how long they count.
	inquiryPatience, standingLasts = 300 * time.Millisecond, 2 * time.Second
	// mostStanding bounds each list of a rank's unfinished collectives.
	mostStanding = 64
)

// Nodes do not tell each other how far their ranks are. One asks all when it has a slow wait to explain, or a watcher.

// inquiries are those that are under way, by their numbers.
type inquiries struct {
	last uint64
	// One is for a timeout or a warning, and one for a report.
	forWaits, forWatch inquiry
}

// inquiry is none while its number is 0.
type inquiry struct {
	number     uint64
	at         time.Time
	unanswered int
}

// standing is what a rank's node has last told of it.
type standing struct {
	*wire.Standing
	at     time.Time
	report observe.Rank
}

// informed reports whether the other nodes have answered an inquiry, or have had their time. That ends it.
// If there is none, it makes one.
func (s *spread) informed(q *inquiry) bool {
	if q.number == 0 {
		s.inquiries.last++
		*q = inquiry{number: s.inquiries.last, at: time.Now()}
		for node, lost := range s.lost {
			if node != s.me && !lost {
				q.unanswered++
				s.tell(node, &wire.Note{Body: &wire.Note_Inquiry{Inquiry: q.number}})
			}
		}
	}
	if q.unanswered > 0 && time.Since(q.at) < inquiryPatience {
		return false
	}
	*q = inquiry{}
	return true
}

func (m *member) standing() *wire.Standing {
	st := &wire.Standing{Rank: int32(m.rank), Collectives: m.collectives}
	for _, p := range m.parts {
		switch {
		case p.IsMessage():
		case p.readyFor(p.piece()) && !p.owesErrand():
			st.Ready = append(st.Ready, p.Sequence)
		default:
			st.Late = append(st.Late, p.Sequence)
		}
	}
	for _, list := range []*[]uint64{&st.Ready, &st.Late} {
		slices.Sort(*list)
		*list = (*list)[:min(len(*list), mostStanding)]
	}
	return st
}

func (c *communicator) answerInquiry(node int, number uint64) {
	answer, described := &wire.Standings{Inquiry: number}, c.watch.describeNow()
	for _, m := range c.local {
		st := m.standing()
		st.Report, _ = json.Marshal(described.Ranks[m.rank])
		answer.Ranks = append(answer.Ranks, st)
	}
	c.spread.tell(node, &wire.Note{Body: &wire.Note_Standings{Standings: answer}})
}

func (c *communicator) takeStandings(node int, answer *wire.Standings) error {
	for _, st := range answer.GetRanks() {
		m, err := c.memberOn(node, st.GetRank())
		if err != nil {
			return err
		}
		if m.far.standing = (standing{Standing: st, at: time.Now()}); !m.departed {
			m.collectives = st.GetCollectives()
		}
		if err := json.Unmarshal(st.GetReport(), &m.far.standing.report); err != nil {
			return err
		}
		m.far.standing.report.MakePlain()
	}
	for _, q := range []*inquiry{&c.spread.inquiries.forWaits, &c.spread.inquiries.forWatch} {
		if q.number == answer.GetInquiry() {
			q.unanswered--
		}
	}
	return nil
}

// add puts a rank that keeps a collective from finishing into its list. A nil standing is none that counts.
func (h *holdup) add(rank int, st *wire.Standing, sequence uint64, recorded bool) {
	switch {
	case st == nil:
		h.silent = append(h.silent, rank)
	case slices.Contains(st.GetLate(), sequence):
		h.late, h.lateOn = append(h.late, rank), append(h.lateOn, 0)
	case !slices.Contains(st.GetReady(), sequence) && (recorded || st.GetCollectives() < sequence):
		h.absent = append(h.absent, rank)
	}
}

func (f *farRank) current() *wire.Standing {
	if time.Since(f.standing.at) > standingLasts {
		return nil
	}
	return f.standing.Standing
}

// describeFar returns a report of a member on another node. That node knows nothing of the ranks on a third, so
// it is here that its collectives get their reasons. `standings` has every rank's.
func describeFar(m *member, standings []*wire.Standing) observe.Rank {
	r := m.far.standing.report
	r.Rank, r.Node, r.Pending = m.rank, m.far.name, slices.Clone(r.Pending)
	switch {
	case m.far.gone:
		r.State, r.InFlight, r.Pending = observe.Left, 0, nil
	case m.far.current() == nil:
		r.State, r.InFlight, r.Pending = observe.Unknown, 0, nil
	}
	for i := range r.Pending {
		var h holdup
		if p := &r.Pending[i]; p.Collective != 0 {
			for rank, st := range standings {
				h.add(rank, st, p.Collective, false)
			}
			if len(h.absent)+len(h.late) > 0 {
				awaited, reason := h.briefly()
				p.WaitsFor, p.Reason, r.State = someOf(awaited), reason, observe.Waiting
			}
		}
	}
	if r.Totals == nil {
		r.Totals = observe.Totals{}
	}
	r.Pending, r.LastCalls = append([]observe.Pending{}, r.Pending...), append([]string{}, r.LastCalls...)
	return r
}

// describeFarRanksLocked fills in the accounts of other nodes' ranks.
func (w *watch) describeFarRanksLocked() {
	c := w.c
	if c.spread == nil {
		return
	}
	standings := make([]*wire.Standing, len(c.members))
	for rank, m := range c.members {
		if m.far == nil {
			standings[rank] = m.standing()
		} else {
			standings[rank] = m.far.current()
		}
	}
	for rank, m := range c.members {
		if m.far != nil {
			w.accounts[rank].far = new(describeFar(m, standings))
		}
	}
}
