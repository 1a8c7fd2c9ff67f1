package daemon

import (
	"errors"
	"slices"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/cuda"
	"github.com/commsvc/commsvc/internal/engine"
	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/internal/wire"
)

const (
	// mostEarly is how many kernels may be launched ahead of their ranks.
	mostEarly = 4
	// longestRest bounds the operations that are launched late after an early kernel has given up.
	longestRest = 256
)

// gated holds the collectives of which every rank has a beacon. Their kernels release the ranks' streams
// by themselves, and are launched early while that pays.
type gated struct {
	upcoming []*operation // in call order, until they are launched early or reached
	due      []*operation // reached, and not launched
	launched []*operation // and claimed
	// rest counts down the operations to launch late. It doubles while kernels give up.
	rest, lastRest int
	beacons        []cuda.Beacon
}

// gating is an operation's state among those.
type gating struct {
	gated, late, launched bool
	job                   engine.Gated
	verdict               cuda.Verdict
}

func (p *part) holdBeacon() (err error) {
	b := p.Beacon
	if b.Region == 0 {
		return nil
	}
	if p.IsMessage() || p.recorded() || b.Offset%cuda.BeaconBytes != 0 {
		return errors.New("it cannot have this beacon")
	}
	p.regions[beaconRegion], err = p.member.session.imports.Hold(b.Region, uint64(b.Offset), cuda.BeaconBytes)
	return err
}

// noteCalled takes a collective that every rank has now called.
func (g *gated) noteCalled(o *operation) {
	first := o.first.regions[beaconRegion]
	for _, p := range o.parts {
		r := p.regions[beaconRegion]
		if r == nil || r.Context == 0 || first == nil || r.Context != first.Context || o.call.Kind.Fences() ||
			p.uses(wire.Relayed) || p.uses(wire.Carried) {
			return
		}
		o.late = o.late || !p.Beacon.Early
	}
	o.gated, g.upcoming = true, append(g.upcoming, o)
}

// runGated ends and launches what it can.
func (c *communicator) runGated() (progress bool, failure *fault.Error) {
	g := &c.gated
	g.launched = slices.DeleteFunc(g.launched, func(o *operation) (over bool) {
		if o.verdict == cuda.Pending {
			var err error
			if o.verdict, err = c.executor.Verdict(o.job); err != nil {
				failure = o.cannotRun(err)
			}
		}
		over = c.conclude(o)
		progress = progress || over
		return over
	})
	for len(g.due) > 0 && failure == nil && g.due[0].claim() {
		o := g.due[0]
		g.due, progress = slices.Delete(g.due, 0, 1), true
		if failure = c.launch(o, false); !o.launched {
			o.gated = false
			c.activate(o)
		}
	}
	for len(g.upcoming) > 0 && failure == nil {
		switch o := g.upcoming[0]; {
		case o.launched || o.awaited == 0:
			g.upcoming[0], g.upcoming = nil, g.upcoming[1:]
		case o.late || len(g.launched) >= mostEarly:
			return progress, nil
		case g.rest > 0:
			g.rest, o.late = g.rest-1, true
		case o.claim():
			failure, o.late, progress = c.launch(o, true), true, true
		default:
			o.late = true
		}
	}
	return progress, failure
}

// launch starts a claimed operation, or else gives it back.
func (c *communicator) launch(o *operation, early bool) *fault.Error {
	g := &c.gated
	g.beacons = g.beacons[:0]
	for _, p := range o.parts {
		g.beacons = append(g.beacons, cuda.Beacon{Addr: p.regions[beaconRegion].Addr + uintptr(p.Beacon.Offset), Ticket: p.Beacon.Ticket})
	}
	o.pieces = collectives.Whole(o.longest())
	var err error
	pass := engine.Pass{Context: o.first.regions[beaconRegion].Context, Beacons: g.beacons, Early: early}
	if o.job, o.launched, err = c.executor.StartGated(c.jobOf(o), pass); err != nil {
		return o.cannotRun(err)
	}
	if o.launched {
		o.verdict, g.launched = cuda.Pending, append(g.launched, o)
	} else {
		o.unclaim()
	}
	return nil
}

// conclude acts on a launched operation's verdict, and reports whether the launch is over.
func (c *communicator) conclude(o *operation) bool {
	g := &c.gated
	switch {
	case o.verdict == cuda.GaveUp:
		if g.rest == 0 {
			g.lastRest = min(2*g.lastRest+2, longestRest)
			g.rest = g.lastRest
		}
		o.unclaim()
		if o.launched = false; o.awaited == 0 {
			g.due = append(g.due, o)
		}
	// A rank's "ready" can arrive here later than in its beacon, and must not be taken for the next operation's.
	case o.verdict == cuda.Ran && o.awaited == 0:
		if g.rest == 0 {
			g.lastRest -= min(g.lastRest, 1)
		}
		for _, p := range o.parts {
			p.outcome.OnGPU = true
			p.finish()
		}
	default:
		return false
	}
	return true
}
