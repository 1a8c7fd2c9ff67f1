package wire

import (
	"sync/atomic"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/shm"
)

const (
	// MostDesks is the size of the largest communicator that has Desks.
	MostDesks = 64
	// PadBytes is how much a rank can show the others in one round.
	PadBytes = 256 << 10
)

// Desks is the part of a board through which blocking calls on host memory reach each other without
// the sidecar. Its slices are empty in a large communicator.
type Desks struct {
	Desks  []Desk
	Pads   [][2][PadBytes]byte // by rank and Cell
	chutes []Chute
}

func desksBytes(ranks int) int {
	if ranks > MostDesks {
		return 0
	}
	return ranks * (2*PadBytes + shm.SizeOf[Desk]() + ranks*shm.SizeOf[Chute]())
}

// DesksOf returns those of a board.
func DesksOf(board *shm.Segment, ranks int) (d Desks) {
	if rest := board.Bytes()[Commons(ranks).End():]; len(rest) > 0 {
		d.Pads, rest = shm.Elements[[2][PadBytes]byte](rest)[:ranks], rest[ranks*2*PadBytes:]
		d.Desks, rest = shm.Elements[Desk](rest)[:ranks], rest[ranks*shm.SizeOf[Desk]():]
		d.chutes = shm.Elements[Chute](rest)
	}
	return d
}

// Chute returns the one from one rank to another.
func (d *Desks) Chute(from, to int) *Chute { return &d.chutes[to*len(d.Desks)+from] }

// Desk is what one rank shows the others. Its groups of fields are two cache lines apart, because
// processors fetch lines in pairs.
type Desk struct {
	// Cells take turns, by the rounds that have succeeded. So nobody still reads the one that is written.
	Cells [2]Cell

	// Posted is the number of the last collective that the rank has taken to the sidecar.
	Posted atomic.Uint64
	_      [120]byte

	// Senders has a bit for each rank that has used its Chute to this one.
	Senders atomic.Uint64
	// Listening counts the rank's receives and probes at the sidecar, which meanwhile empties its Chutes.
	Listening atomic.Int32
	// The sidecar sets these: the rank has left; its pool has no room for what it would put in a Chute.
	Left, Full atomic.Bool
	_          [44]byte
	// Bell is nudged by whoever has changed something that a message of this rank may wait for.
	Bell shm.Flag
}

// Cell is a rank's part in one round of a collective. Its Mark publishes the rest, and its pad.
type Cell struct {
	Mark   atomic.Uint64
	Call   collectives.Call
	Inline [32]byte // instead of the pad, if the data fits
	// Lends says that instead, the others can read the rank's buffers themselves: those in Loans, by side.
	Lends bool
	Loans [2]Loan
	_     [24]byte
}

// Loan is a place in a region that a rank has shared. The zero Loan is none.
type Loan struct {
	Offset uint64
	Region uint32
}

// A Mark is a number times Phases, plus one of these.
//
// A collective is done at the desks if every rank sees every other Offered, twice. A rank that has
// waited too long first shows Wavering, and withdraws only if it then still finds one that has not
// offered. That one's offer comes later, so whoever sees it sees the Wavering at the second look.
const (
	Offered  = iota + 1 // with the collective's sequence number
	Wavering            // likewise
	Reached             // a later round of the collective, with the round's number
	Phases
)
