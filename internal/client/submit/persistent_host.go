package submit

// A persistent operation on host memory, whose starts and waits all block, runs on the host path from its second run on. Each
// run is then a request. Its messages carry their Pairing and its collectives their recorded numbers, so they match only the
// runs of their recorded partners, on whichever path those are.

import (
	"cmp"
	"errors"
	"slices"

	"github.com/commsvc/commsvc/collectives/path"
	"github.com/commsvc/commsvc/internal/client/operation"
)

// hostRuns is what a recording has for that.
type hostRuns struct {
	request Request
	// started says that the request has not been waited for.
	started bool
	// proven says that a run has succeeded at the sidecar, which has thus checked the operations against their partners.
	proven bool
	// barred says that a stream, a graph or a kernel has had a part in some run.
	barred bool
	// waiter is the stream that has waited for the request, until the next start.
	waiter operation.StreamID
}

func (r *Recording) startsOnHost() bool {
	if !r.host.proven || r.host.barred || r.rank.HasEndpoints {
		return false
	}
	facts := r.rank.facts(r.Ops) | path.NoStream | path.OwnThread
	if r.rank.LeavesNode != nil {
		// The path hands over at once what it cannot carry. As a request, a short message then needs no copy thread.
		onlyMessages := !slices.ContainsFunc(r.Ops, func(o *operation.Operation) bool { return !o.IsMessage() })
		facts = facts&^path.PartlyLocalOrEager | path.PartlyLocalOrEager.If(onlyMessages)
	}
	chosen, _ := path.Choose(facts)
	return chosen == path.Host
}

// takeOnHost reports whether the host path has dealt with a start or a wait.
func (p Persistent) takeOnHost(on *operation.Stream, waits bool) (done bool, first error) {
	for _, r := range p {
		r.host.barred = r.host.barred || !on.Blocking()
	}
	switch first := p[0]; {
	case first.host.started && waits:
		return true, p.waitOnHost(on)
	case first.host.started && first.rank.Queue.Cause() == nil:
		return true, first.rank.History.Refuse("persistent_start", errors.New("its previous start has not been waited for"))
	case waits:
		return false, nil
	}
	for _, r := range p {
		r.followWaiter(on)
	}
	if slices.ContainsFunc(p, func(r *Recording) bool { return !r.startsOnHost() || r.Persistent().NeedsWait() }) {
		return false, nil
	}
	for _, r := range p {
		r.host.request.startOnHost(r.rank, r.Ops)
		r.host.started, first = true, cmp.Or(first, r.host.request.hostErr())
	}
	return true, first
}

func (p Persistent) waitOnHost(on *operation.Stream) (first error) {
	if on.Capture.Active() {
		return p[0].rank.History.Refuse("persistent_wait", errors.New("a start and its wait must be in the same capture, or both outside any"))
	}
	for _, r := range p {
		r.rank.History.AddIssued(1)
		var status operation.Status
		if r.host.started, r.host.waiter = false, on.ID; on.Blocking() {
			r.host.request.block(&status)
		} else {
			status.Err = waitOnStream(r.rank.Tracker, []*Request{&r.host.request}, on)
		}
		first = cmp.Or(first, status.Err)
	}
	return first
}

// followWaiter makes a start come after the last run on the host path, if another stream has waited for that.
func (r *Recording) followWaiter(on *operation.Stream) {
	if waiter := r.host.waiter; waiter != 0 && waiter != on.ID {
		for s := range r.host.request.submissions {
			s.Collect()
		}
	}
	r.host.waiter = 0
}

// hasRun reports whether a wait would return at once.
func (r *Recording) hasRun() bool {
	if r.host.started {
		return r.host.request.isDone(true)
	}
	return r.Persistent().HasRun()
}

// BarHostPath comes before kernels may start and wait for the recording.
func (r *Recording) BarHostPath() error {
	if r.host.started {
		return r.rank.History.Refuse("persistent_device", errors.New("its last start has not been waited for"))
	}
	r.host.barred = true
	return nil
}
