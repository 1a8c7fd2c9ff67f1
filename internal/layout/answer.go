package layout

import (
	"math"
	"sync/atomic"
)

// Answer is how the sidecar ends a short collective across nodes, which this node's ranks have offered on the host path.
// Each such collective is either answered or withdrawn, for all of those ranks alike.
type Answer struct {
	// decision is twice the number of the latest collective that has been decided, plus 1 if it was withdrawn.
	decision atomic.Uint64
	// Given is the number of the latest that has been answered. A rank goes on only once this has its number, so a slower rank
	// still finds it here after a quicker one has withdrawn the next collective.
	Given atomic.Uint64
	// Inline has the result, if that fits.
	Inline [InlineBytes]byte
	_      [16]byte
}

// Decided reports whether a collective can no longer be answered.
func (a *Answer) Decided(sequence uint64) bool { return a.decision.Load() >= 2*sequence }

// Give publishes the result of a collective, and reports whether that was before any rank had withdrawn it.
func (a *Answer) Give(sequence uint64) bool {
	before := a.decision.Load()
	// Only the withdrawal of this collective can come in between, since every rank waits for it.
	if before >= 2*sequence || !a.decision.CompareAndSwap(before, 2*sequence) {
		return false
	}
	a.Given.Store(sequence)
	return true
}

// Withdraw is for a rank. It returns false if the collective has been answered.
func (a *Answer) Withdraw(sequence uint64) bool {
	for {
		switch before := a.decision.Load(); {
		case a.Given.Load() == sequence:
			return false
		case before == 2*sequence:
			a.Given.Store(sequence)
			return false
		case before > 2*sequence || a.decision.CompareAndSwap(before, 2*sequence+1):
			return a.Given.Load() != sequence
		}
	}
}

// Refuse is Withdraw for the sidecar, which must not loop on what a rank can write.
func (a *Answer) Refuse(sequence uint64) {
	if before := a.decision.Load(); before < 2*sequence {
		a.decision.CompareAndSwap(before, 2*sequence+1)
	}
}

// Close is for the sidecar, and withdraws every collective that it has not answered, now and later.
func (a *Answer) Close() { a.decision.Store(math.MaxUint64) }
