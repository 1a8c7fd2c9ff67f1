package client

import (
	"slices"
	"sync"
	"time"

	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/internal/wire"
)

// Libraries make a dup for each object, and a join costs far more than an allgather. So a rank that frees a dup which has
// only used the host path keeps it for a moment as a spare, and postpones its Leave. The next dup of the same parent offers
// the spare in its allgather. If all ranks offer the same one, the new communicator takes over its membership, its
// mailboxes and its segment. layout.Reuse decides between that renewal and the Leave of any rank.

const (
	// spareLifetime bounds how late the sidecar, and so a peer that still waits for the rank, learns of a free.
	spareLifetime = 10 * time.Millisecond
	mostSpares    = 8
)

// spare is a freed dup that has yet to leave.
type spare struct {
	*Comm
	full    uint64 // the result of layout.Reuse.Free
	expiry  *time.Timer
	offered bool
}

// spares holds those of a process, oldest first. The parent of each has not been freed, so a spare is never the process's
// last rank. The lock comes before those of all sub-packages.
type spares struct {
	mu   sync.Mutex
	list []*spare
}

// keep makes a spare of a freed rank that has posted nothing, and reports whether it has.
func (all *spares) keep(c *Comm) bool {
	all.mu.Lock()
	defer all.mu.Unlock()
	if c.dupOf == 0 || c.shrunk.Load() || len(all.list) >= mostSpares || !c.p.tracker.IsLive(c.dupOf) {
		return false
	}
	full, last := c.segment.Reuse.Free(c.size)
	if full == 0 || last && !c.segment.Host.Clear() {
		return false
	}
	// The end of the process must not fail a communicator that the rank has freed.
	c.mailbox.Exiting.Store(true)
	s := &spare{Comm: c, full: full}
	s.expiry = time.AfterFunc(spareLifetime, func() { all.release(func(other *spare) bool { return other == s }) })
	all.list = append(all.list, s)
	return true
}

// release makes the spares that match leave, except those that a peer has renewed. It reports whether any has left.
func (all *spares) release(match func(*spare) bool) (released bool) {
	all.mu.Lock()
	defer all.mu.Unlock()
	all.list = slices.DeleteFunc(all.list, func(s *spare) bool {
		if !match(s) || s.segment.Reuse.Forbid(s.full) && s.offered {
			return false
		}
		s.expiry.Stop()
		s.queue.Leave(true)
		released = true
		return true
	})
	return released
}

func everySpare(*spare) bool { return true }

// offer returns the latest spare that a dup of the parent could renew, or nil. The caller must settle it.
func (all *spares) offer(parent *Comm) *spare {
	all.mu.Lock()
	defer all.mu.Unlock()
	for _, s := range slices.Backward(all.list) {
		// The sidecar may see an operation before it hears of the renewal, and must not give that another timeout.
		if s.dupOf == parent.member.ID && !s.offered && s.queue.Cause() == nil && s.history.Timeout() == parent.history.Timeout() {
			s.offered = true
			return s
		}
	}
	return nil
}

// settle ends the offer of a spare, which may be nil. It reports whether the spare is renewed, and otherwise makes it leave.
func (all *spares) settle(s *spare, agreed bool) (renewed bool) {
	all.mu.Lock()
	defer all.mu.Unlock()
	i := slices.Index(all.list, s)
	if i < 0 {
		return false
	}
	all.list = slices.Delete(all.list, i, i+1)
	s.expiry.Stop()
	if renewed = agreed && s.segment.Reuse.Renew(s.full); !renewed {
		s.segment.Reuse.Forbid(s.full)
		s.queue.Leave(true)
	}
	return renewed
}

// renew completes the Comm with what a spare has held, in place of a join.
func (j *joiner) renew(old *Comm) error {
	old.history.SetRecorder(nil)
	old.host.Unmap()
	j.member, j.mailbox, j.segment, j.number, j.localRanks, j.nodes = old.member, old.mailbox, old.segment, old.number, old.localRanks, old.nodes
	j.mailbox.Renew()
	// From here on the member's news goes to the new queue. A quicker rank may have failed the new communicator before.
	if j.openQueue(); old.queue.Cause() != nil {
		j.queue.Fail(old.queue.Cause())
	}
	j.member.Renew(&wire.Renew{Member: j.member.ID, Title: []byte(j.Name())})
	j.assemble(old.pace, old.cores)
	if cause := j.queue.Cause(); cause != nil && cause.Code == fault.Sidecar {
		return j.giveUp(cause)
	}
	return nil
}
