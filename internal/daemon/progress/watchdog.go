package progress

import (
	"cmp"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/daemon/diagnose"
	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/shm"
)

// watchdog sees to it that no wait is silent or endless. It advances the clocks of the parts, warns of a slow wait, and
// fails a wait that is overdue, is for a rank that has left, or is in a certain deadlock.
type watchdog struct {
	id      uint64 // the communicator's
	roster  *Roster
	network *Network
	graph   *diagnose.Graph
	pulse   *atomic.Uint32

	checked   time.Time
	checkCost time.Duration
	searched  time.Time // for a deadlock
	advanced  bool      // some operation has, since the last check
	stalled   bool      // the graph has waits of this communicator
	// A stall has only one warning. That covers every wait which has begun, and all ranks' parts in one collective.
	warnedAt       time.Time
	warnedSequence uint64
}

// findings is what a check has seen. Each part is the longest waiting of its kind, or nil.
type findings struct {
	overdue, slow *Part
	longest       time.Duration
	anySlow       bool
	stalled       bool // some part has been ready, and made no progress, since the previous check
}

// check is called in every poll, and mostly returns at once.
func (w *watchdog) check(g *gatherer) *fault.Error {
	// A failure is due anyway, and that of a later operation would cut short the time that an earlier one has been given.
	if w.network.DueFailure() != nil {
		return nil
	}
	if left := w.roster.FirstLeft; left != nil {
		if o := g.open[left.Collectives+1]; o != nil {
			return left.NeverCalled(&o.First.Description)
		}
	}
	// With very many parts a check is slow, and must leave most of the time to the operations.
	if time.Since(w.checked) < max(shm.Tick/2, 10*w.checkCost) {
		return nil
	}
	w.checked = time.Now()
	defer func() { w.checkCost = time.Since(w.checked) }()
	if w.advanced {
		w.advanced = false
		w.pulse.Add(1)
	}
	if err := w.network.Check(); err != nil {
		return err
	}
	found, err := w.timeParts()
	if err != nil {
		return err
	}
	if found.stalled || w.stalled {
		w.graph.Publish(w.id, w.waits(), time.Second+10*w.checkCost)
	}
	w.network.Probe(found.longest, found.anySlow)
	if w.stalled = found.stalled; found.longest >= diagnose.SuspectAfter && w.checked.Sub(w.searched) >= diagnose.SuspectAfter/4 {
		w.searched = w.checked
		if err := w.graph.CertainDeadlock(w.waits()); err != nil {
			return err
		}
	}
	switch {
	case found.overdue == nil && found.slow == nil:
		w.network.Forget(ForWatchdog)
	case !w.network.Informed(ForWatchdog): // it takes the other nodes to say who is missing
	case found.overdue != nil:
		return w.timedOut(found.overdue)
	default:
		w.warnOf(found.slow)
	}
	return nil
}

// timeParts advances the clock of every part. It returns an error if one needs a rank that has left.
func (w *watchdog) timeParts() (found findings, _ *fault.Error) {
	for _, m := range w.roster.Local {
		thread := &m.copyThread
		thread.moving, thread.checked = thread.asked != thread.checked, thread.asked
	}
	for _, m := range w.roster.Local {
		if len(m.parts) == 0 {
			continue
		}
		terms, running := m.Terms(), m.RunningTime()
		for _, p := range m.parts {
			if err := w.roster.desertion(p); err != nil {
				return found, err
			}
			// A queue for a copy thread is timed only while it stands still.
			if o := p.operation; !p.readyFor(p.piece()) || o != nil && o.queuedFor != nil && o.queuedFor.moving {
				p.clock = diagnose.WaitClock{}
				continue
			}
			found.stalled = found.stalled || p.clock.Started()
			p.clock.Tick(w.currentWait(p), w.checked, running)
			waited := p.clock.Elapsed
			found.longest = max(found.longest, waited)
			if terms.Timeout != 0 && waited >= terms.Timeout && w.outwaits(p, found.overdue) {
				found.overdue = p
			}
			isSlow := waited > 0 && waited >= fault.SlowAfter(terms.Timeout)
			if found.anySlow = found.anySlow || isSlow; isSlow && terms.Warns && w.isNews(p) && w.outwaits(p, found.slow) {
				found.slow = p
			}
		}
	}
	return found, nil
}

// currentWait is that of the part's slot. A loop of tests counts as a wait if the peer has left, since it has no other end.
func (w *watchdog) currentWait(p *Part) uint32 {
	flags := p.submission.flags
	wait := flags.CurrentWait()
	if wait == 0 && flags.Polled.Load() && w.roster.departedPeer(p) != nil {
		return 1
	}
	return wait
}

// outwaits reports whether ranks hold p up, and have done so for longer than another part, which may be nil.
func (w *watchdog) outwaits(p, other *Part) bool {
	if other != nil && cmp.Or(p.clock.WaitSince.Compare(other.clock.WaitSince), p.Member.Rank-other.Member.Rank, cmp.Compare(p.Sequence, other.Sequence)) >= 0 {
		return false
	}
	holdup := w.roster.holdupOf(p)
	return holdup.Exists()
}

// isNews reports whether no warning has covered a waiting part.
func (w *watchdog) isNews(p *Part) bool {
	return p.clock.WaitSince.After(w.warnedAt) && (p.IsMessage() || p.isRun() || p.Sequence != w.warnedSequence)
}

func (w *watchdog) explain(p *Part) string {
	wait := w.waitOf(p, w.roster.group())
	return wait.Explain(w.graph.CycleThrough(wait))
}

// warnOf has the rank of a slow part print who is missing.
func (w *watchdog) warnOf(p *Part) {
	if w.warnedAt = w.checked; !p.IsMessage() {
		w.warnedSequence = p.Sequence
	}
	p.Member.Warn(fault.Waited(p.Label(), p.clock.Elapsed, p.Member.Terms().Timeout) + ": " + w.explain(p))
	p.Member.watch.Log().Warn("a slow wait", "rank", p.Member.Rank, "operation", p.Label())
}

func (w *watchdog) timedOut(p *Part) *fault.Error {
	label := p.Label()
	if p.IsMessage() {
		label = fmt.Sprintf("rank %d's %s", p.Member.Rank, label)
	}
	return fault.New(fault.Timeout, "%s timed out after %v: %s", label, p.Member.Terms().Timeout, w.explain(p))
}

// desertion returns an error if a part cannot finish without a rank that has departed. A request that nobody waits for
// may still be cancelled, unless its own rank is leaving. A probe has not looked until it is reached.
func (r *Roster) desertion(p *Part) *fault.Error {
	switch left := r.FirstLeft; {
	case left == nil:
	case !p.IsMessage():
		if left.Remote == nil && p.operation.Parts[left.Place] == nil || left.Remote != nil && p.Sequence > left.Collectives {
			return left.NeverCalled(&p.Description)
		}
	case r.departedPeer(p) == nil || p.Message.Verb == collectives.Probes && !p.Reached():
	case p.submission.flags.Awaited.Load() || p.Member.leaving:
		return fault.New(fault.PeerLost, "%v exited or freed the communicator without matching rank %d's %s", r.departedPeer(p), p.Member.Rank, p.Label())
	default:
		p.submission.flags.PeerLeft.Store(true)
	}
	return nil
}

// departedPeer returns the rank that a message or a wait for a signal needs, if that rank has left; or nil.
func (r *Roster) departedPeer(p *Part) *Member {
	if causeOf(p) == diagnose.Peers || p.Message.Peer < 0 || !r.Members[p.Message.Peer].Departed {
		return nil
	}
	return r.Members[p.Message.Peer]
}
