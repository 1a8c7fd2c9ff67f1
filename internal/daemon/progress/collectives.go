package progress

import (
	"fmt"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/internal/layout"
	"github.com/commsvc/commsvc/internal/wire"
)

// gatherer brings together the parts that this node's ranks have in each collective, and checks that they agree.
type gatherer struct {
	roster  *Roster
	network *Network
	spare   *spareOperations
	open    map[uint64]*Operation // the collectives that some ranks have yet to call, by sequence number
	// openRuns counts those that are recorded. The header shows the ranks on the host path whether there are any.
	openRuns int
	header   *layout.CommHeader
}

// add puts a rank's part into its collective.
func (g *gatherer) add(p *Part) *fault.Error {
	o := g.open[p.Sequence]
	if o == nil {
		if g.open == nil {
			g.open = map[uint64]*Operation{}
		}
		o = g.spare.newCollective(p, len(g.roster.Local))
		g.open[p.Sequence] = o
	}
	if o.Parts[p.Member.Place] != nil {
		return p.Member.misdescribed(fmt.Errorf("two are numbered %d", p.Sequence))
	}
	o.Parts[p.Member.Place], p.operation = p, o
	if o.absent--; o.absent == 0 {
		delete(g.open, p.Sequence)
	}
	switch {
	case !o.First.isRun() || len(o.Parts) == 1:
	case p == o.First:
		g.countRuns(1)
	case o.absent == 0:
		g.countRuns(-1)
	}
	var err error
	if p != o.First {
		err = Agree(LabelOf(o.First), LabelOf(p))
	} else if failure := g.network.FirstCalled(o); failure != nil {
		return failure
	}
	if err == nil && o.absent == 0 {
		err = g.network.AllCalled(o)
	}
	return Mismatch(p.Sequence, err)
}

func (g *gatherer) countRuns(more int) {
	g.openRuns += more
	g.header.AwaitsRun.Store(g.openRuns > 0)
	g.header.StepDoorbell.Nudge()
}

// reach notes that one more rank's stream has reached a collective.
func (g *gatherer) reach(o *Operation) {
	if o.awaited--; o.awaited == 0 {
		g.network.AllReached(o)
	}
}

// LabelOf returns what all ranks of a collective must agree on.
func LabelOf(p *Part) wire.Label {
	l := wire.Label{Flow: wire.Flow{Number: p.Sequence, Owner: wire.Collective}, Rank: int32(p.Member.Rank), Call: p.Call, Window: p.Access.Window}
	if p.recorded() {
		l.Run = p.submission.recording.runs
	}
	if p.isRun() {
		l.Recorded = 1
	}
	return l
}

// Agree returns an error unless two ranks have called the same collective.
func Agree(a, b wire.Label) error {
	if err := collectives.Agree(int(a.Rank), a.Call, int(b.Rank), b.Call); err != nil {
		return err
	}
	switch {
	case a.Window != b.Window:
		return fmt.Errorf("the ranks disagree on the window: rank %d has number %d, rank %d has number %d", a.Rank, a.Window, b.Rank, b.Window)
	case a.Recorded < b.Recorded:
		return Agree(b, a)
	case a.Recorded > b.Recorded:
		return fmt.Errorf("rank %d has recorded it, in a graph or as a persistent operation, and rank %d has not", a.Rank, b.Rank)
	}
	return nil
}

// Mismatch returns the failure for a disagreement on a collective, or nil if err is.
func Mismatch(sequence uint64, err error) *fault.Error {
	if err == nil {
		return nil
	}
	return fault.New(fault.Mismatch, "in operation #%d %v", sequence, err)
}
