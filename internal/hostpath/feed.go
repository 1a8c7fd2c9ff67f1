package hostpath

import (
	"runtime"

	"github.com/commsvc/commsvc/internal/layout"
	"github.com/commsvc/commsvc/shm"
)

// Feed is the sidecar's end of the ring from a rank of another node. The sidecar writes that rank's eager messages, and the
// receiver takes them as it does a local sender's. A rank can write anything into a ring, which then harms only its own messages.
type Feed struct {
	out   outbound
	drain Drain
	// backlog counts the source's messages that await a receive at the sidecar.
	backlog int
}

// NewFeed returns the sidecar's end of the ring from a remote rank to a local one.
func NewFeed(area *layout.HostArea, from, to int) Feed {
	return Feed{out: outbound{ring: area.Ring(from, to)}, drain: NewDrain(area, from, to)}
}

// Put writes a message into the ring, and reports whether it has. It refuses if there is no room, or while the sidecar has a
// backlog. So the sidecar never keeps more than one ring's worth of messages that it has taken back.
func (f *Feed) Put(m *Drained) bool {
	room := roomFor(m.Message.Bytes)
	if !f.out.fits(room) {
		f.out.reclaim(f.out.tail)
	}
	if f.backlog > 0 || !f.out.fits(room) {
		return false
	}
	f.out.put(&End{Message: m.Message, Addr: shm.AddressOf(m.Data), Pairing: m.Pairing}, f.drain.receiver)
	runtime.KeepAlive(m.Data)
	f.out.written += room
	f.drain.receiver.Doorbell.Nudge()
	f.out.prefetchNext(room)
	return true
}

// TakeBack yields the messages that the receiver has not taken, which join the backlog. The sidecar must check each.
func (f *Feed) TakeBack(yield func(Drained) bool) {
	for f.drain.head < f.out.tail {
		m, ok := f.drain.Next()
		if !ok {
			return
		}
		f.drain.head++ // past the envelope that has been taken
		if f.backlog++; !yield(m) {
			return
		}
	}
}

// Divert follows TakeBack, and adds a message that is not in the ring to the backlog.
func (f *Feed) Divert() {
	f.backlog++
	f.out.ring.Drained.Add(1)
}

// Matched takes a message out of the backlog.
func (f *Feed) Matched() {
	f.backlog--
	f.drain.Matched()
}

// Alert has the receiver give its receives to the sidecar, if there is a backlog.
func (f *Feed) Alert() {
	if f.backlog > 0 {
		f.drain.receiver.Alert()
	}
}
