package layout

import (
	"sync/atomic"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/shm"
)

const (
	// MostHostRanks is the size of the largest communicator that has a HostArea.
	MostHostRanks = 64
	// ChunkBytes is how much of its data a rank can show the others in one step of a collective.
	ChunkBytes = 256 << 10
	// InlineBytes is how much data fits the cache line of a StepHeader's State.
	InlineBytes = 32
)

// HostArea is the part of a CommSegment through which the ranks move host memory without the sidecar. Package hostpath
// has the protocols. The slices are empty in a large communicator, or where address space is short.
type HostArea struct {
	Ranks  []HostRank
	chunks [][2][ChunkBytes]byte
	rings  []EagerRing
}

func hostAreaBytes(ranks int) uint64 {
	return uint64(ranks * (2*ChunkBytes + shm.SizeOf[HostRank]() + ranks*shm.SizeOf[EagerRing]()))
}

func hostAreaIn(data []byte, ranks int) (a HostArea) {
	a.chunks, data = shm.Elements[[2][ChunkBytes]byte](data)[:ranks], data[ranks*2*ChunkBytes:]
	a.Ranks, data = shm.Elements[HostRank](data)[:ranks], data[ranks*shm.SizeOf[HostRank]():]
	a.rings = shm.Elements[EagerRing](data)[:ranks*ranks]
	return a
}

// Ring returns the ring that carries one rank's messages to another.
func (a *HostArea) Ring(from, to int) *EagerRing { return &a.rings[to*len(a.Ranks)+from] }

// swaps reports whether the ranks swap their buffers between steps, which only a pair can. A core writes a cache line
// several times faster if it was the last to read it. So each rank of a pair writes the chunk buffer that it has read in
// the last step, and the StepHeader that it has read in the step before that.
func (a *HostArea) swaps() bool { return len(a.Ranks) == 2 }

// Header returns a rank's header for a step. Steps are numbered through all of a communicator's collectives, and
// only those that succeed count. Nobody uses a header any longer once all ranks have come to the next step.
func (a *HostArea) Header(rank int, step uint64) *StepHeader {
	if a.swaps() {
		rank ^= int(step >> 1 & 1)
	}
	return &a.Ranks[rank].Headers[step&1]
}

// LastStep returns the latest step that a rank has Reached, as far as the headers still tell.
func (a *HostArea) LastStep(rank int) (latest uint64) {
	for turn := range uint64(4) {
		header := a.Header(rank, turn)
		if state := header.State.Load(); state%Phases == Reached && a.Header(rank, state/Phases) == header {
			latest = max(latest, state/Phases)
		}
	}
	return latest
}

// Chunk returns the address at which a rank shows its data in a step. Inline data has at most InlineBytes.
func (a *HostArea) Chunk(rank int, step uint64, inline bool) uintptr {
	if inline {
		return shm.AddressOf(a.Header(rank, step).Inline[:])
	}
	return shm.AddressOf(a.chunkBuffer(rank, step))
}

// ChunkWords returns the rank's chunk buffer for a step, as a table.
func (a *HostArea) ChunkWords(rank int, step uint64) []uint64 {
	return shm.Elements[uint64](a.chunkBuffer(rank, step))
}

func (a *HostArea) chunkBuffer(rank int, step uint64) []byte {
	if a.swaps() {
		return a.chunks[rank^int(step&1)][0][:]
	}
	return a.chunks[rank][step&1][:]
}

// HostRank is what one rank shows the others. Its groups of fields are two cache lines apart, because processors fetch
// lines in pairs.
type HostRank struct {
	// Headers alternate between steps, so that nobody still reads the header that is being written.
	Headers [2]StepHeader

	// LastSubmitted is the sequence number of the last collective that the rank has given to the sidecar.
	LastSubmitted atomic.Uint64
	// In a chain all-reduce, Added counts the chunks that have the rank's input, and Taken those whose result it has copied.
	Added, Taken atomic.Uint64
	_            [104]byte

	// Senders has a bit for each rank whose EagerRing to this rank is in use.
	Senders atomic.Uint64
	// Process is set once, before the rank's first operation. Readers has a bit for each rank that has found, in a
	// collective, that it can read this process.
	Process Process
	Readers atomic.Uint64
	// The sidecar sets these three. Left: the rank has left. PoolFull: the sidecar could not keep another of the rank's small
	// sends. Draining: the sidecar has an unmatched receive or a probe for which it takes from the rank's rings.
	Left, PoolFull, Draining atomic.Bool
	_                        [12]byte
	// Doorbell is nudged by whoever has changed something that a message of this rank may wait for.
	Doorbell shm.Flag

	// Pending says that the rank has unfinished requests, and Deferring that some are collectives. Pollers counts its
	// threads that are advancing the others.
	Pending, Deferring atomic.Bool
	Pollers            atomic.Int32
	_                  [52]byte
	// ProgressDoorbell wakes the rank's progress thread.
	ProgressDoorbell shm.Flag
}

// Alert makes sure that the rank soon looks at its requests, even if the program makes no call.
func (r *HostRank) Alert() {
	if r.Doorbell.Nudge(); r.Pending.Load() && r.Pollers.Load() == 0 {
		r.ProgressDoorbell.Ring()
	}
}

// Process lets peers read a rank's memory by cross-memory attach. In another PID namespace, the PID names another
// process, so a peer first checks that it finds the random Token at TokenAddr.
type Process struct {
	PID              int64
	Token, TokenAddr uint64
}

// StepHeader is a rank's part in one step of a collective. Its State publishes the other fields, and the rank's chunk. A
// short collective uses only the first cache line.
type StepHeader struct {
	State atomic.Uint64
	Shape Shape
	// Shared says that the rank shows no chunk, because the others can map its Buffers, which are by side.
	Shared bool
	// Mapped says that the others have mapped those before, and that the rank still has every mapping which it had then.
	Mapped bool
	// Length is the bytes of a block. Where blocks vary, it is the length of the rank's longest input block, and the Checksums
	// of all ranks add up to 0 if they agree on every length. In an offer to the sidecar, it is the call's Count.
	Length, Checksum uint64
	Inline           [InlineBytes]byte // in place of the chunk buffer, if the data fits
	Buffers          [2]PeerBuffer
	_                [32]byte
}

// Shape is the essence of a call without its Count, in one word.
type Shape uint32

// AsIfVarying is a bit that no Kind has. It marks a plain collective that takes the steps of a v collective.
const AsIfVarying Shape = 1 << 7

// ShapeOf needs a call that has passed Check, on a communicator with a HostArea. The low byte of each field then tells its
// values apart.
func ShapeOf(c collectives.Call) Shape {
	c = c.Essence()
	return Shape(uint8(c.Kind)) | Shape(uint8(c.Type))<<8 | Shape(uint8(c.Op))<<16 | Shape(uint8(c.Root))<<24
}

// Call undoes ShapeOf.
func (s Shape) Call() collectives.Call {
	op := collectives.Sum&^0xff | collectives.Op(uint8(s>>16))
	return collectives.Call{Kind: collectives.Kind(uint8(s)), Type: collectives.Datatype(uint8(s >> 8)), Op: op, Root: int32(s >> 24)}.Essence()
}

// PeerBuffer is a place in a region that a rank has shared with the sidecar. Region 0 is none.
type PeerBuffer struct {
	Offset uint64
	Region uint32
}

// A StepHeader's State is a number times Phases, plus one of these phases.
const (
	Offered     = iota + 1 // the first step of a collective; the number names the collective
	Withdrawing            // the same, but the rank has lost patience, and is checking whether it may withdraw
	Reached                // a later step; the number is the step's
	Phases
)
