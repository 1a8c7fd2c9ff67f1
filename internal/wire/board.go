package wire

import (
	"os"
	"sync/atomic"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/shm"
)

// Board is the start of the segment that the sidecar shares with all ranks of a communicator. The
// segment has a panel for this, one for the Counters of each window, its Commons, and then its Desks.
// Only the pages in use take memory.
type Board struct {
	// Bell is rung by a rank whose CPU has changed its Mailbox.
	Bell shm.Flag
	_    [64]byte
	// Round is nudged by a rank that has changed its Desk for a collective.
	Round shm.Flag
	_     [64]byte
	// Pulse is advanced by the sidecar, many times a second, while some operation makes progress.
	Pulse atomic.Uint32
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

// PanelBytes returns the size of a panel, in whole pages, so that each can be pinned on its own.
func PanelBytes(ranks int) int {
	page := os.Getpagesize()
	return (ranks*ranks*shm.SizeOf[[collectives.Signals]Counter]() + page - 1) / page * page
}

// BoardBytes returns the size of the segment.
func BoardBytes(ranks int) int { return int(Commons(ranks).End()) + desksBytes(ranks) }

// Commons returns the part of the segment that holds workspaces which couriers load and unload themselves.
func Commons(ranks int) collectives.Span {
	return collectives.Span{Offset: uint64((1 + collectives.MaxWindows) * PanelBytes(ranks)), Bytes: 64 << 20}
}

// Counters returns those that a target has in the window with this index, by source and signal. The
// targets' follow one another.
func Counters(board *shm.Segment, ranks, window, target int) [][collectives.Signals]Counter {
	panel := board.Bytes()[(1+window)*PanelBytes(ranks):][:PanelBytes(ranks)]
	return shm.Elements[[collectives.Signals]Counter](panel)[target*ranks:][:ranks]
}
