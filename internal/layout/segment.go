package layout

import (
	"sync/atomic"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/shm"
)

// CommSegment is one process's view of the extent that the sidecar shares with all ranks of a communicator. That
// has a page for its head, then its optional parts, and then a signal table for the Counters of each window.
type CommSegment struct {
	*CommHeader
	Host HostArea
	// SharedWorkspace is the range that holds workspaces which copy threads load and unload themselves. It may be empty.
	SharedWorkspace collectives.Span
	// Segment maps all but the signalTables.
	Segment *shm.Segment
	Extent  shm.Extent

	ranks        int
	signalTables map[int]*shm.Segment // by window, once they are in use
}

// CommHeader is the start of a CommSegment.
type CommHeader struct {
	// Doorbell is rung by a rank whose CPU has changed its Mailbox.
	Doorbell shm.Flag
	// Parked is odd while the sidecar sleeps where the Doorbell does not reach it. Whoever rings then also sends a
	// Wake, once for each value.
	Parked atomic.Uint32
	_      [60]byte
	// StepDoorbell is nudged by a rank that has changed its StepHeader.
	StepDoorbell shm.Flag
	// AwaitsRun says that the sidecar has a run of a recorded collective which some ranks have yet to start there. The
	// sidecar nudges the StepDoorbell when it sets that.
	AwaitsRun atomic.Bool
	_         [60]byte
	Answer    Answer
	// Pulse is advanced by the sidecar, many times a second, while some operation makes progress.
	Pulse atomic.Uint32
	Reuse Reuse
}

// Counter is one signal from one rank to another. Each word has one writer, because a GPU's atomics
// do not exclude a CPU's. commsvc_device.cuh knows this layout.
type Counter struct {
	SentBySidecar, SentByKernels, TakenBySidecar, TakenByKernels atomic.Uint32
}

// Has reports whether at least `count` signals have been sent and not taken.
func (c *Counter) Has(count uint32) bool {
	taken := c.TakenBySidecar.Load() + c.TakenByKernels.Load()
	return int32(c.SentBySidecar.Load()+c.SentByKernels.Load()-taken) >= int32(count)
}

// SignalTableBytes returns the size of a signal table, in whole pages, so that each can be pinned on its own.
func SignalTableBytes(ranks int) uint64 {
	return shm.WholePages(uint64(ranks * ranks * shm.SizeOf[[collectives.Signals]Counter]()))
}

const workspaceBytes = 64 << 20

// CommShape says which of the parts that only gain speed a communicator segment has.
type CommShape struct {
	Ranks                     int
	HostArea, SharedWorkspace bool
}

// MappedBytes returns the size of all but the signalTables.
func (l CommShape) MappedBytes() uint64 { return l.sharedWorkspace().End() }

// Bytes returns the size of the extent.
func (l CommShape) Bytes() uint64 {
	return l.MappedBytes() + collectives.MaxWindows*SignalTableBytes(l.Ranks)
}

func (l CommShape) sharedWorkspace() (span collectives.Span) {
	if span.Offset = shm.WholePages(1); l.HostArea {
		span.Offset += shm.WholePages(hostAreaBytes(l.Ranks))
	}
	if l.SharedWorkspace {
		span.Bytes = workspaceBytes
	}
	return span
}

// Map takes what shm.Open or Store.Take returns, and takes over the extent.
func (l CommShape) Map(extent shm.Extent, err error) (*CommSegment, error) {
	if err != nil {
		return nil, err
	}
	segment, err := extent.Map(0, l.MappedBytes())
	if err != nil {
		extent.Close()
		return nil, err
	}
	b := &CommSegment{CommHeader: shm.View[CommHeader](segment), SharedWorkspace: l.sharedWorkspace(), Segment: segment, Extent: extent, ranks: l.Ranks}
	if l.HostArea {
		b.Host = hostAreaIn(segment.Bytes()[shm.WholePages(1):], l.Ranks)
	}
	return b, nil
}

// SignalTable has a window's counters: for each target in turn, by source and signal.
type SignalTable [][collectives.Signals]Counter

// SignalTable maps that of the window with this index, which then lasts as long as the communicator segment. One goroutine at a time may call it.
func (b *CommSegment) SignalTable(window int) (SignalTable, error) {
	if b.signalTables[window] == nil {
		segment, err := b.Extent.Map(b.SharedWorkspace.End()+uint64(window)*SignalTableBytes(b.ranks), SignalTableBytes(b.ranks))
		if err != nil {
			return nil, &MapError{err}
		}
		if b.signalTables == nil {
			b.signalTables = map[int]*shm.Segment{}
		}
		b.signalTables[window] = segment
	}
	return shm.Elements[[collectives.Signals]Counter](b.signalTables[window].Bytes()), nil
}

// Of returns the counters of one target, by source and signal.
func (p SignalTable) Of(target, ranks int) SignalTable { return p[target*ranks:][:ranks] }

// Close unmaps the communicator segment.
func (b *CommSegment) Close() {
	for _, table := range b.signalTables {
		table.Close()
	}
	b.Segment.Close()
	b.Extent.Close()
}
