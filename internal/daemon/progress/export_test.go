package progress

import (
	"time"
)

// Polls reports whether the goroutine would poll while it is idle.
func (c *Communicator) Polls() bool {
	polled, _ := c.idleness()
	return polled
}

// Age lets the ranks run for a time, and then takes a step in which the watchdog checks.
func (c *Communicator) Age(d time.Duration) {
	for _, m := range c.Local {
		if !m.Departed {
			m.runningTime.Advance(d, m.Mailbox.Heartbeat.Add(1))
		}
	}
	c.watchdog.checked, c.watchdog.searched = time.Time{}, time.Time{}
	c.Step()
}
