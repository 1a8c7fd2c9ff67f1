package daemon

import (
	"slices"
	"time"

	"github.com/commsvc/commsvc/internal/cuda"
	"github.com/commsvc/commsvc/internal/engine"
	"github.com/commsvc/commsvc/internal/fault"
)

const (
	// mostEarly is how many convoys may be launched ahead of their ranks.
	mostEarly = 4
	// longestRest bounds the convoys that are launched late after an early kernel has given up.
	longestRest = 256
)

// gated holds the convoys, and launches them early while that pays.
type gated struct {
	upcoming []*convoy // in the order in which they formed, until it is too late to launch them early
	boarding []*convoy // not launched, and reached by all their streams or, if they are loose, by one
	launched []*convoy // and claimed
	// rest counts down the convoys to launch late. It doubles while kernels give up.
	rest, lastRest int
	beacons        []cuda.Beacon
}

// flight is a convoy's state among those.
type flight struct {
	late, boarding, launched, over bool
	job                            engine.Gated
	verdict                        cuda.Verdict
}

// add takes a new convoy, or nil.
func (g *gated) add(v *convoy) {
	if v != nil {
		g.upcoming = append(g.upcoming, v)
		g.review(v)
	}
}

// review follows a change that may have made a convoy one of the boarding.
func (g *gated) review(v *convoy) {
	if !v.boarding && !v.launched && (v.awaited == 0 || !v.since.IsZero()) {
		v.boarding, g.boarding = true, append(g.boarding, v)
	}
}

func (g *gated) busy() bool { return len(g.launched)+len(g.boarding) > 0 }

// runGated ends and launches what it can.
func (c *communicator) runGated() (progress bool, failure *fault.Error) {
	g := &c.gated
	g.launched = slices.DeleteFunc(g.launched, func(v *convoy) (over bool) {
		if v.verdict == cuda.Pending {
			var err error
			if v.verdict, err = c.executor.Verdict(v.job); err != nil {
				failure = v.operations[0].cannotRun(err)
			}
		}
		over = c.conclude(v)
		progress = progress || over
		return over
	})
	g.boarding = slices.DeleteFunc(g.boarding, func(v *convoy) bool {
		switch {
		case v.launched || v.over:
		case failure != nil:
			return false
		case v.awaited == 0 && v.claim():
			if failure = c.launch(v, false); !v.launched {
				c.disband(v)
			}
		case v.awaited > 0 && time.Since(v.since) > neighbourPatience:
			c.disband(v)
		default:
			return false
		}
		v.boarding, progress = false, true
		return true
	})
	for len(g.upcoming) > 0 && failure == nil {
		switch v := g.upcoming[0]; {
		case v.launched || v.over || v.awaited == 0:
			g.upcoming[0], g.upcoming = nil, g.upcoming[1:]
		case v.late || len(g.launched) >= mostEarly:
			return progress, nil
		case g.rest > 0:
			g.rest, v.late = g.rest-1, true
		case v.claim():
			failure, v.late, progress = c.launch(v, true), true, true
		default:
			v.late = true
		}
	}
	return progress, failure
}

// launch starts a claimed convoy, or else gives it back.
func (c *communicator) launch(v *convoy, early bool) *fault.Error {
	g := &c.gated
	g.beacons = g.beacons[:0]
	for _, h := range v.handoffs {
		b := &h.parts[0].Beacon
		g.beacons = append(g.beacons, cuda.Beacon{Addr: h.beacons().Addr + uintptr(b.Offset), Ticket: b.Ticket})
	}
	jobs := func(yield func(engine.Job) bool) {
		for _, o := range v.operations {
			if !yield(c.jobOf(o)) {
				return
			}
		}
	}
	var err error
	if v.job, v.launched, err = c.executor.StartGated(jobs, engine.Pass{Context: v.handoffs[0].beacons().Context, Beacons: g.beacons, Early: early}); err != nil {
		return v.operations[0].cannotRun(err)
	}
	if v.launched {
		v.verdict, g.launched = cuda.Pending, append(g.launched, v)
	} else {
		v.unclaim()
	}
	return nil
}

// conclude acts on a launched convoy's verdict, and reports whether the launch is over.
func (c *communicator) conclude(v *convoy) bool {
	g := &c.gated
	switch {
	case v.verdict == cuda.GaveUp:
		if g.rest == 0 {
			g.lastRest = min(2*g.lastRest+2, longestRest)
			g.rest = g.lastRest
		}
		v.unclaim()
		v.launched = false
		g.review(v)
	// A rank's "ready" can arrive here later than in its beacon, and must not be taken for the next operation's.
	case v.verdict == cuda.Ran && v.awaited == 0:
		if g.rest == 0 {
			g.lastRest -= min(g.lastRest, 1)
		}
		for _, o := range v.operations {
			for _, p := range o.parts {
				p.outcome.OnGPU = true
				p.finish()
			}
			if o.message != nil {
				c.moved(o)
			}
		}
	default:
		return false
	}
	return true
}
