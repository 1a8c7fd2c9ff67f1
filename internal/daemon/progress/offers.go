package progress

import (
	"slices"
	"sync/atomic"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/devicepath/planner"
	"github.com/commsvc/commsvc/internal/layout"
)

// offers gives operations to the ranks' own kernels, which is the device path. An offered operation is claimed by nobody:
// its ranks can give it up at any time, and then stop the kernels themselves. Package worklist has the protocol.
type offers struct {
	*planner.Planner
	runner *Runner
	// returned follows an offer of a message of which no kernel has run anything.
	returned func(*Message)

	// watched holds the offered operations that every stream has reached, or that have been recalled.
	watched []*Operation

	// These only save allocations.
	ends    []planner.End
	polling []*Operation
}

// openList gives a new submission the work list that it names, if any.
func (f *offers) openList(s *Submission) error {
	named := s.parts[0].List
	if named.Table == 0 {
		return nil
	}
	if err := s.list.Open(s.member.Session.Regions.Device, named, len(s.parts)); err != nil {
		return err
	}
	// A persistent operation can be started from a host stream, or by one of the program's kernels.
	if s.recording != nil && !s.early && !s.list.Entered() {
		s.list.Release()
		return nil
	}
	advise(&s.member.Mailbox.DeviceAdvice.Stay, f.ShouldStay(&s.list))
	return nil
}

// advise writes a word only if it changes, since its rank reads it at every call.
func advise(word *atomic.Bool, value bool) {
	if word.Load() != value {
		word.Store(value)
	}
}

// canOffer reports whether a part's data is all in buffers that its stream's kernel could be given.
func canOffer(p *Part) bool {
	for side, region := range p.regions {
		if p.Places[side].Route > layout.Direct || region != nil && region.PeerMappings == nil {
			return false
		}
	}
	return p.submission.list.Exists() && !p.FactorInSlot && !p.Call.Kind.Fences()
}

// offer takes an operation within this node whose ends are all known and agree, and reports whether the kernels have it now.
func (f *offers) offer(o *Operation) bool {
	if slices.ContainsFunc(o.Parts, func(p *Part) bool { return !canOffer(p) }) {
		for _, p := range o.Parts {
			f.Decline(&p.submission.list)
		}
		return false
	}
	f.ends = f.ends[:0]
	for _, p := range o.Parts {
		end := planner.End{List: &p.submission.list, Operation: p.place}
		for side, region := range p.regions {
			if region != nil {
				end.Memory[side], end.Starts[side] = region.PeerMappings.(*planner.Memory), region.Addr
			}
		}
		f.ends = append(f.ends, end)
	}
	f.runner.cutIntoPieces(o)
	o.offered = f.Offer(&o.offer, f.runner.jobOf(o), f.ends)
	for _, p := range o.Parts {
		advise(&p.Member.Mailbox.DeviceAdvice.Warm, o.offered)
	}
	return o.offered
}

// watch takes an offered operation that every stream has reached.
func (f *offers) watch(o *Operation) { f.watched = append(f.watched, o) }

// recall takes back an offered operation that some stream has not reached.
func (f *offers) recall(o *Operation) {
	o.offer.Recall()
	f.watch(o)
}

// poll finishes the operations that the kernels have run, and gives the runner those that they never will.
func (f *offers) poll() (progress bool) {
	f.Publish(nil)
	// Ending an operation can add others.
	f.polling, f.watched = f.watched, f.polling[:0]
	for _, o := range f.polling {
		if f.settle(o) {
			progress = true
		} else {
			f.watched = append(f.watched, o)
		}
	}
	clear(f.polling)
	for _, m := range f.runner.roster.Local {
		if len(m.finishing) > 0 {
			before := len(m.finishing)
			m.finishing = slices.DeleteFunc(m.finishing, (*Submission).tryFinish)
			progress = progress || len(m.finishing) < before
		}
	}
	return progress
}

// settle reports whether the offer is over.
func (f *offers) settle(o *Operation) bool {
	switch o.offer.Poll() {
	case planner.Ran:
		// A stream's Ready can come later than a peer's mark, and must not be taken for that of the slot's next use.
		if !o.ReadyFor(0) || !o.claim() {
			return false
		}
		for _, p := range o.Parts {
			p.outcome.ByRanks, p.outcome.OnGPU = true, p.regions[collectives.Send] != nil || p.regions[collectives.Recv] != nil
		}
		f.runner.endPiece(o)
	case planner.Returned:
		if o.offered, o.missing = false, o.offer.Missing(); o.message != nil && o.missing == nil {
			f.returned(o.message)
		} else {
			f.runner.activate(o)
		}
	default:
		return false
	}
	return true
}

// stop closes every list, so that no kernel begins to use memory that the sidecar is about to let go of.
func (f *offers) stop() {
	f.watched = nil
	for _, m := range f.runner.roster.Local {
		for _, p := range m.parts {
			p.submission.list.Abandon()
		}
		m.dropFinishing()
	}
}

// dropFinishing forgets the submissions of a member that will not wait for them.
func (m *Member) dropFinishing() {
	for _, s := range m.finishing {
		s.list.Abandon()
	}
	m.finishing = nil
}
