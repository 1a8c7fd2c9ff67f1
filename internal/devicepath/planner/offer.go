package planner

import "slices"

// Offer is an operation that the ranks' kernels may run. The sidecar must not touch its buffers until Poll lets it.
type Offer struct {
	entries  []entry // one for each list; if it is sliced, one for each end
	sliced   bool
	recalled bool
}

type entry struct {
	list     *List
	position int
}

func (e entry) ran() bool { return e.list.shared.Ran(e.position) }

// Outcome is what has become of an Offer.
type Outcome uint8

// The outcomes.
const (
	Pending Outcome = iota
	// Ran says that the kernels have moved all of its data.
	Ran
	// Returned says that no kernel will do any more of it. The sidecar must run what is Missing.
	Returned
)

// Recall takes the offer back, although not every end's stream has reached it.
func (o *Offer) Recall() {
	o.recalled = true
	for _, e := range o.entries {
		if _, left := e.list.shared.Left(); !left && !e.ran() {
			e.list.Close()
		}
	}
}

// Poll is for an offer that every end's stream has reached, or that has been recalled.
func (o *Offer) Poll() Outcome {
	if o.HasRun() {
		return Ran
	}
	// A kernel that finds its list closed runs nothing, and one that leaves without its slice never runs that. The other
	// ends might wait for ever.
	if !o.recalled && slices.ContainsFunc(o.entries, func(e entry) bool { return e.list.shared.Closed() || o.sliced && e.list.left() && !e.ran() }) {
		o.Recall()
	}
	switch {
	case slices.ContainsFunc(o.entries, func(e entry) bool { return !e.ran() && !e.list.out() }):
		return Pending
	// A mark may have come since the first look.
	case o.HasRun():
		return Ran
	}
	return Returned
}

// HasRun reports whether the kernels have moved all of the operation's data.
func (o *Offer) HasRun() bool {
	if o.sliced {
		return !slices.ContainsFunc(o.entries, func(e entry) bool { return !e.ran() })
	}
	return slices.ContainsFunc(o.entries, entry.ran)
}

// Missing returns the ends whose slices a returned offer still lacks, or nil if no kernel has run any part of it.
func (o *Offer) Missing() (ends []int) {
	if !slices.ContainsFunc(o.entries, entry.ran) {
		return nil
	}
	for end, e := range o.entries {
		if !e.ran() {
			ends = append(ends, end)
		}
	}
	return ends
}
