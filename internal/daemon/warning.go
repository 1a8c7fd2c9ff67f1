package daemon

import (
	"time"

	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/internal/wire"
)

// A wait that has lasted this long is searched for a deadlock, once in each such period.
const suspectWait = 2 * time.Second

// warnings is what keeps a communicator to one for each stall.
type warnings struct {
	at       time.Time // of the last, which covers every wait that had begun
	sequence uint64    // the last collective that had one
	searched time.Time
}

// isNews reports whether no warning has covered a waiting part.
func (w *warnings) isNews(p *part) bool {
	return p.waitingSince.After(w.at) && (p.IsMessage() || p.recorded() || p.Sequence != w.sequence)
}

func (c *communicator) isSlow(p *part) bool {
	timeout := p.member.timeout()
	return timeout != 0 && c.checked.Sub(p.waitingSince) >= fault.SlowAfter(timeout)
}

// warnIfSlow has the rank of a waiting part print who is missing. A wait without a timeout is meant to be
// long, so only a deadlock is news.
func (c *communicator) warnIfSlow(p *part) {
	m, waited := p.member, c.checked.Sub(p.waitingSince)
	slow := c.isSlow(p)
	if !slow && (waited < suspectWait || c.checked.Sub(c.warnings.searched) < suspectWait) {
		return
	}
	c.warnings.searched = c.checked
	found := c.server.stalls.cycleThrough(waitOf(p))
	if !slow && (found == nil || !found.certain()) {
		return
	}
	if c.warnings.at = c.checked; !p.IsMessage() {
		c.warnings.sequence = p.Sequence
	}
	m.warn(fault.Waited(p.Label(), waited, m.timeout()) + ": " + c.explainWait(p, found))
	c.log.Warn("a slow wait", "rank", m.rank, "operation", p.Label())
}

// warn has the member print a line.
func (m *member) warn(text string) {
	m.session.send(&wire.Reply{Member: m.id, Warning: wire.Printable(text)}, wire.NoFD)
}
