package observe

import "time"

// Batch is a stretch of a trace.
type Batch struct {
	Events []Event
	// Dropped counts the events for which there was no room.
	Dropped uint64
}

// EventKind says what an Event tells of.
type EventKind int

// The kinds.
const (
	Member     EventKind = iota + 1 // a rank exists; Name is its communicator's
	Operation                       // it has finished at the sidecar
	Unfinished                      // it was pending when the trace ended or its communicator failed
	Shortcuts                       // Operations finished between two looks at the rank's ledger
	Wait                            // one call was at the host shortcut at several such looks
	Failure                         // of the communicator
)

// Event is something that a rank has done. Its times count from the start of the trace, and are 0
// for what came before that.
type Event struct {
	Kind         EventKind `json:"k"`
	Communicator uint64    `json:"c"`
	Rank         int       `json:"r"`
	PID          int       `json:"i,omitempty"`
	Name         string    `json:"n,omitempty"`
	Detail       string    `json:"d,omitempty"`
	Path         string    `json:"p,omitempty"`
	Sequence     uint64    `json:"s,omitempty"`
	Operations   uint64    `json:"o,omitempty"`
	Bytes        uint64    `json:"b,omitempty"`
	// An Operation was Called, its stream reached it at Start, and the last rank's at AllReady.
	Called   time.Duration `json:"t0,omitempty"`
	Start    time.Duration `json:"t1,omitempty"`
	AllReady time.Duration `json:"t2,omitempty"`
	End      time.Duration `json:"t3,omitempty"`
}
