package daemon

import (
	"time"

	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/internal/wire"
)

// warnings is what keeps a communicator to one for each stall.
type warnings struct {
	at       time.Time // of the last, which covers every wait that had begun
	sequence uint64    // the last collective that had one
}

// isNews reports whether no warning has covered a waiting part.
func (w *warnings) isNews(p *part) bool {
	return p.clock.since.After(w.at) && (p.IsMessage() || p.recorded() || p.Sequence != w.sequence)
}

func (p *part) isSlow() bool {
	t := p.member.terms.Load()
	return t.warns && p.clock.elapsed >= fault.SlowAfter(t.timeout)
}

// warnOf has the rank of a slow part print who is missing.
func (c *communicator) warnOf(p *part) {
	m := p.member
	if c.warnings.at = c.checked; !p.IsMessage() {
		c.warnings.sequence = p.Sequence
	}
	m.warn(fault.Waited(p.Label(), p.clock.elapsed, m.timeout()) + ": " + c.explainWait(p, c.server.stalls.cycleThrough(waitOf(p))))
	c.log.Warn("a slow wait", "rank", m.rank, "operation", p.Label())
}

// warn has the member print a line.
func (m *member) warn(text string) {
	m.session.send(&wire.Reply{Member: m.id, Warning: wire.Printable(text)}, wire.NoFD)
}
