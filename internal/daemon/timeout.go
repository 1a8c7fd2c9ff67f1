package daemon

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/shm"
)

// checkTimeouts fails the communicator if a rank has waited for longer than its own timeout. An
// operation's clock starts when its first rank is ready, and again with each piece.
func (c *communicator) checkTimeouts() {
	if len(c.pending) == 0 || time.Since(c.checked) < shm.Tick/2 {
		return
	}
	c.checked = time.Now()
	for _, o := range c.pending {
		for rank, m := range c.members {
			if !o.isReady(rank) {
				continue
			}
			if o.waitingSince.IsZero() {
				o.waitingSince = c.checked
			}
			if m.timeout != 0 && c.checked.Sub(o.waitingSince) >= m.timeout {
				if absentees := c.explainWait(o); absentees != "" {
					c.fail(fault.New(fault.Timeout, "%v timed out after %v: %s", o, m.timeout, absentees))
					return
				}
			}
		}
	}
}

func (o *operation) isReady(rank int) bool {
	slot := o.parts[rank].slot
	return slot != nil && slot.ReadyFor(o.piece)
}

// explainWait names the ranks that an operation waits for, and the likely reasons. It is empty if
// they have all just become ready.
func (c *communicator) explainWait(o *operation) string {
	var reasons []string
	absent := ranksWhere(len(c.members), func(rank int) bool { return o.parts[rank].slot == nil })
	if len(absent) > 0 {
		reasons = append(reasons, fmt.Sprintf("%v never called it", absent))
	}
	if slices.ContainsFunc(absent, c.sharesProcess) {
		reasons = append(reasons, "ranks in one process need a thread each")
	}
	late := ranksWhere(len(c.members), func(rank int) bool { return o.parts[rank].slot != nil && !o.isReady(rank) })
	if len(late) > 0 {
		reasons = append(reasons, fmt.Sprintf("%v called it, but the stream has not got there: "+
			"it is behind long work, or behind another operation that waits. While a CUDA stream waits, it also holds up "+
			"streams on its hardware queue (set CUDA_DEVICE_MAX_CONNECTIONS=32), cudaFree, and the first launch of a kernel "+
			"(set CUDA_MODULE_LOADING=EAGER)", late))
	}
	return strings.Join(reasons, "; ")
}

func (c *communicator) sharesProcess(rank int) bool {
	return slices.ContainsFunc(c.members, func(m *member) bool {
		return m.rank != rank && m.session == c.members[rank].session
	})
}
