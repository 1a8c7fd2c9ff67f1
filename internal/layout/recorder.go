package layout

import (
	"fmt"
	"strings"

	"github.com/commsvc/commsvc/collectives"
)

// RecordedCalls is how many of a rank's calls its FlightRecorder remembers.
const RecordedCalls = 16

// FlightRecorder is a rank's account of its own calls, which covers those that never reach the sidecar.
//
// The rank writes it with plain stores, so it costs a call next to nothing. A reader may thus see an
// Entry half written, and must use what it reads only for display.
type FlightRecorder struct {
	_ [128]byte // apart from what the sidecar polls
	// HostPath counts the calls that have finished there.
	HostPath Tally
	callRecord
	// Earlier is the part of HostPath that belongs to the freed communicators which this one has reused.
	Earlier Tally
}

// callRecord is the part of a FlightRecorder that each communicator starts afresh.
type callRecord struct {
	// Called counts the entries ever written to Calls.
	Called uint64
	// Collective and Messages, which is by side, hold the calls that wait on the host path now.
	Collective Entry
	Messages   [2]Entry
	Calls      [RecordedCalls]Entry
}

// Tally counts operations, and the bytes of the longer buffer of each.
type Tally struct{ Operations, Bytes uint64 }

// Add counts one.
func (t *Tally) Add(bytes uint64) {
	t.Operations++
	t.Bytes += bytes
}

// Way is where a call has gone.
type Way uint32

// The ways.
const (
	OnHostPath Way = iota
	ToSidecar
	Recorded
)

// Entry is one call.
type Entry struct {
	Sequence, Bytes uint64
	// what is a Kind, or minus a Verb, or 0 for no call.
	what      int32
	Peer, Tag int32
	Way       Way
}

// SetCollective fills in the entry. It goes field by field, because building one to copy is slower.
func (e *Entry) SetCollective(kind collectives.Kind, sequence, bytes uint64) {
	e.Sequence, e.Bytes, e.what = sequence, bytes, int32(kind)
}

// SetMessage is SetCollective for a message.
func (e *Entry) SetMessage(m *collectives.Message, sequence, bytes uint64) {
	e.Sequence, e.Bytes, e.Peer, e.Tag, e.what = sequence, bytes, m.Peer, m.Tag, -int32(m.Verb)
}

// Clear makes the entry no call.
func (e *Entry) Clear() { e.what = 0 }

// Empty reports whether it is none.
func (e *Entry) Empty() bool { return e.what == 0 }

// Name returns the call's function.
func (e *Entry) Name() string {
	if e.what < 0 {
		return collectives.Verb(-e.what).String()
	}
	return collectives.Kind(e.what).String()
}

// Label names the call as errors do.
func (e *Entry) Label() string {
	if e.what < 0 {
		return collectives.Message{Verb: collectives.Verb(-e.what), Peer: e.Peer, Tag: e.Tag}.Label(e.Sequence)
	}
	return fmt.Sprintf("%s #%d", e.Name(), e.Sequence)
}

// Enter returns the entry of a new call, to fill in.
func (l *FlightRecorder) Enter(way Way) *Entry {
	e := &l.Calls[l.Called%RecordedCalls]
	e.Way = way
	l.Called++
	return e
}

// Last describes up to n of the latest calls, oldest first.
func (l *FlightRecorder) Last(n int) []string {
	called := l.Called
	calls := make([]string, min(called, uint64(n), RecordedCalls))
	for i := range calls {
		e := l.Calls[(called-uint64(len(calls)-i))%RecordedCalls]
		if calls[i] = e.Label(); e.Bytes > 0 {
			calls[i] += fmt.Sprintf(" of %d B", e.Bytes)
		}
		if e.Way == Recorded {
			calls[i] += " recorded"
		}
	}
	return calls
}

// History is Last as one phrase.
func (l *FlightRecorder) History(n int) string { return strings.Join(l.Last(n), "; ") }
