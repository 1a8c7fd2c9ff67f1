package client

import (
	"slices"
	"strings"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/wire"
)

// The ways of a buffer, and the processors, with the values of commsvc.h.
const (
	PathDirect = 1
	PathStaged = 2
	OnCPU      = 1
	OnGPU      = 2
)

// Path is commsvc_path_t.
type Path struct {
	Buffers   [2]int // by side
	Processor int
	Reason    string
}

// path returns what is known of a posted operation before it runs.
func (o *operation) path() (p Path) {
	var reasons []string
	for side := range o.buffers {
		switch b := &o.buffers[side]; {
		case b.whyStaged != "":
			p.Buffers[side] = PathStaged
			if side == 0 || b.whyStaged != o.buffers[0].whyStaged {
				reasons = append(reasons, o.bufferName(collectives.Side(side))+" is staged because "+b.whyStaged)
			}
		case b.Extent > 0:
			p.Buffers[side] = PathDirect
		}
	}
	p.Reason = strings.Join(reasons, "; ")
	return p
}

// LastPath describes the operation that was started or recorded last.
func (c *Comm) LastPath() Path {
	c.p.mu.Lock()
	defer c.p.mu.Unlock()
	o := c.last
	if o == nil {
		return c.lastPath
	}
	p := o.path()
	if !o.handoff.retired {
		o.readOutcome()
	}
	switch {
	case !o.ran:
	case o.outcome.OnGPU:
		p.Processor = OnGPU
	default:
		p.Processor = OnCPU
		if p.Reason == "" && slices.ContainsFunc(o.buffers[:], func(b buffer) bool { return !b.OnHost() }) {
			p.Reason = "the CPU ran it, because another buffer of the operation is host memory, is staged, or is on a GPU that has no peer access"
			if o.pairs() {
				p.Reason += "; or because the message was kept until its receiver was ready"
			}
		}
	}
	return p
}

// readOutcome copies the outcome from the slot, if there is one yet.
func (o *operation) readOutcome() {
	h := o.handoff
	if o.ran = o.slot.State.Load() == wire.Finished || h.recording != nil && h.flags.Runs.Load() > 0; o.ran {
		o.outcome = o.slot.Outcome
	}
}

// shortPath is the Path of an operation at the desks, with what Stats says of it.
type shortPath struct {
	Path
	stagedName, stagedWhy string
}

const whyShortcut = "it is host memory, and it is small, or is a message, or not every rank's is from commsvc_alloc"

// deskReasons holds a Reason for each name of a buffer, so that a call need not build one.
var deskReasons = func() map[string]string {
	reasons := map[string]string{}
	for _, name := range []string{"send", "recv", "buf", "the buffer"} {
		reasons[name] = name + " is staged because " + whyShortcut
	}
	return reasons
}()

// pathAtDesks returns the path of an operation whose data goes through the board.
func (o *operation) pathAtDesks() (p shortPath) {
	p.Processor = OnCPU
	for _, side := range [2]collectives.Side{collectives.Recv, collectives.Send} {
		if o.buffers[side].Extent > 0 {
			p.stagedName, p.stagedWhy = o.bufferName(side), whyShortcut
			p.Buffers[side], p.Reason = PathStaged, deskReasons[p.stagedName]
		}
	}
	return p
}

// direct returns the path of the same buffers if they are used as they are.
func (p shortPath) direct() shortPath {
	for side := range p.Buffers {
		p.Buffers[side] = min(p.Buffers[side], PathDirect)
	}
	return shortPath{Path: Path{Buffers: p.Buffers, Processor: p.Processor}}
}
