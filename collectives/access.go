package collectives

import "fmt"

const (
	// Signals is how many counters a rank has in a window for each rank.
	Signals = 4
	// NoSignal is the Tag of an access that adds to none.
	NoSignal = -1
	// MaxWindows is how many a communicator can have at a time.
	MaxWindows = 256
	// maxSignalCount keeps the counters' cyclic comparison right.
	maxSignalCount = 1<<31 - 1
)

// Access is what a one-sided operation has besides its Message. The zero Access is none.
type Access struct {
	Window uint32 // counts a communicator's windows from 1, alike on every rank
	Op     Op     // of Accumulates
	Offset uint64 // in the target's range; for AwaitsSignal, the count
}

func (m Message) checkOneSided(size int) error {
	peer := map[bool]string{true: "source", false: "target"}[m.Verb == AwaitsSignal]
	switch {
	case m.Peer < 0 || int(m.Peer) >= size:
		return fmt.Errorf("%s %d is not one of the ranks 0 to %d", peer, m.Peer, size-1)
	case m.Bytes > maxBytes:
		return errHuge
	case m.Verb == Exposes && (m.Tag < 0 || m.Tag >= MaxWindows):
		return fmt.Errorf("a communicator has at most %d windows at a time", MaxWindows)
	case m.Verb == AwaitsSignal || m.Verb != Exposes && m.Tag != NoSignal:
		if err := CheckSignal(m.Tag); err != nil {
			return err
		}
	}
	return m.Type.Check()
}

// CheckSignal returns an error unless there is such a signal.
func CheckSignal(signal int32) error {
	if signal < 0 || signal >= Signals {
		return fmt.Errorf("signal %d is not 0 to %d", signal, Signals-1)
	}
	return nil
}

// Check returns what is wrong with an access whose Message has passed its own Check, if the peer's
// range has this length.
func (a Access) Check(m Message, length uint64) error {
	switch {
	case m.Verb == AwaitsSignal && a.Offset > maxSignalCount:
		return fmt.Errorf("count %d is above %d: was it negative?", a.Offset, maxSignalCount)
	case m.Verb == AwaitsSignal:
		return nil
	case a.Offset > length || m.Bytes > length-a.Offset:
		return fmt.Errorf("%d bytes at offset %d are out of bounds: rank %d's range of the window has %d", m.Bytes, a.Offset, m.Peer, length)
	case m.Verb != Accumulates:
		return nil
	case a.Op == Avg || a.Op == WrappedAvg || a.Op == PremulSum:
		return fmt.Errorf("%v cannot accumulate, because its result depends on all ranks at once", a.Op)
	case m.Bytes%m.Type.Size() != 0:
		return fmt.Errorf("%d bytes are not whole elements of %v", m.Bytes, m.Type)
	}
	return new(a.Call(m)).Check(2)
}

// Call returns the collective between two that moves an access's data. The source is its rank 0; but
// for an accumulate that is the target, which is both read and written.
func (a Access) Call(m Message) Call {
	if m.Verb == Accumulates {
		return Call{Kind: Reduce, Type: m.Type, Op: a.Op}
	}
	return Call{Kind: Bcast}
}
