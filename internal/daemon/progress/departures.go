package progress

import (
	"cmp"
	"slices"

	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/internal/layout"
)

// Departure is the end of a membership: by a Leave request, or Lost with its process.
type Departure struct {
	*Member
	Request uint64
	Lost    bool
}

// Complete lets go of the member's mailbox, and then tells the client so.
func (d Departure) Complete() {
	d.Mailbox.Close()
	d.Session.Answer(d.Request, nil)
}

type departures struct {
	announced chan Departure
	// leaving holds those that wait for their member's eager sends.
	leaving []Departure
	anyLost bool
}

// Depart hands a departure to the communicator's goroutine, which completes it. It may be called once for each member.
func (c *Communicator) Depart(d Departure) {
	c.departures.announced <- d
	c.ringLoudly()
}

func (c *Communicator) takeDepartures() (progress bool) {
	for len(c.departures.announced) > 0 {
		d := <-c.departures.announced
		c.Fail(d.abortError())
		if d.Lost && d.Node != "" && c.sidecar.Stopping() {
			c.Fail(fault.New(fault.PeerLost, "the sidecar of %v was stopped", d.Member))
		} else if d.Lost && !d.Mailbox.Exiting.Load() {
			c.Fail(fault.New(fault.PeerLost, "%v was killed, or exited with an error", d.Member))
		}
		c.departures.anyLost = c.departures.anyLost || d.Lost
		d.leaving, c.departures.leaving, progress = true, append(c.departures.leaving, d), true
		c.Messages.admitToPool(d.Member)
	}
	return progress
}

// completeDepartures follows a poll. A member stays until the eager sends that have returned to it are out of its mailbox.
func (c *Communicator) completeDepartures() (progress bool) {
	c.departures.leaving = slices.DeleteFunc(c.departures.leaving, func(d Departure) bool {
		if c.Fail(d.strandedWork()); len(d.parts) > 0 {
			return false
		}
		if c.FirstLeft == nil || c.FirstLeft.Remote != nil {
			c.FirstLeft = d.Member
		}
		c.Network.Left(d.Member)
		d.Departed, d.doorbells, progress = true, nil, true
		c.present--
		c.Messages.dropInbox(d.Member)
		c.Messages.closeRings(d.Member)
		d.closeWindows()
		d.dropFinishing()
		c.Watch.Left(d.Rank, d.finished)
		d.Complete()
		return true
	})
	return progress
}

// strandedWork returns the failure of a leaving member that has work which cannot end without it, or nil.
func (m *Member) strandedWork() *fault.Error {
	for _, p := range m.parts {
		if !p.Message.Eager() || !p.Reached() || p.uses(layout.Direct) || p.uses(layout.Bounced) {
			return fault.New(fault.PeerLost, "%v exited with operations in flight, such as %s", m, p.Label())
		}
	}
	for _, w := range m.windows {
		if w.users > 0 {
			return fault.New(fault.PeerLost, "%v exited or freed the communicator while its window was being accessed", m)
		}
	}
	return nil
}

// RemoteLeft notes that a member on another node has gone, after calling so many collectives.
func (c *Communicator) RemoteLeft(m *Member, collectives uint64) {
	m.Departed, m.Collectives, c.FirstLeft = true, collectives, cmp.Or(c.FirstLeft, m)
	c.Messages.closeRings(m)
}

// NeverCalled returns the failure of a collective that a departed member has not called.
func (m *Member) NeverCalled(d *layout.Description) *fault.Error {
	return fault.New(fault.PeerLost, "%v exited or freed the communicator without calling %s", m, d.Label())
}
