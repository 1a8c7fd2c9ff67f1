package layout

import (
	"math/bits"
	"sync/atomic"
)

// Reuse lets the ranks of a communicator agree, without the sidecar, on whether its segment and mailboxes serve another
// communicator once all have freed it. It counts each rank's free, and then the renewal, through all those communicators.
type Reuse struct{ word atomic.Uint64 }

const reuseForbidden = 1 << 63

// Free counts a rank that no longer touches the segment. It returns the count at which all ranks have come, and whether this
// is the last. The count is 0 if reuse is forbidden.
func (r *Reuse) Free(ranks int) (full uint64, last bool) {
	count := r.word.Add(1)
	if count&reuseForbidden != 0 {
		return 0, false
	}
	full = count - count%uint64(ranks+1) + uint64(ranks)
	return full, count == full
}

// Renew follows the Free of every rank. It has the same result for all of them, which is false if Forbid has come first.
func (r *Reuse) Renew(full uint64) (renewed bool) {
	return r.word.CompareAndSwap(full, full+1) || r.word.Load()&^reuseForbidden > full
}

// Forbid prevents any further renewal. It reports whether that is too late for the one that follows a Free.
func (r *Reuse) Forbid(full uint64) (renewed bool) {
	return r.word.Or(reuseForbidden)&^reuseForbidden > full
}

// mostRingsCleared bounds the time that Clear takes.
const mostRingsCleared = 256

// Clear makes an area that nobody uses as good as new, unless a new one would cost less. The buffers keep their data, which
// nothing publishes any more.
func (a *HostArea) Clear() (cleared bool) {
	used := 0
	for to := range a.Ranks {
		used += bits.OnesCount64(a.Ranks[to].Senders.Load())
	}
	if used > mostRingsCleared {
		return false
	}
	for to := range a.Ranks {
		for from := range a.Ranks {
			if a.Ranks[to].Senders.Load()>>from&1 != 0 {
				a.Ring(from, to).ringState = ringState{}
			}
		}
	}
	clear(a.Ranks)
	return true
}

// Renew readies a mailbox in which nothing has been posted for the communicator that reuses it.
func (m *Mailbox) Renew() {
	m.FlightRecorder.callRecord, m.FlightRecorder.Earlier = callRecord{}, m.FlightRecorder.HostPath
	m.Exiting.Store(false)
}
