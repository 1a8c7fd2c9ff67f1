package topology

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/commsvc/commsvc/collectives"
)

// Block is what a rank sends to one neighbor, or receives from it: Count elements at an address.
type Block struct {
	Addr  uintptr
	Count uint64
	Type  *collectives.Type
}

// Transfer is one end of a message of a neighborhood collective.
type Transfer struct {
	Message collectives.Message
	Buffer  collectives.Buffer
	Block   int // its index on its side
}

// FewNeighbors is how many a rank has in a grid of three dimensions. Up to that, a call is checked without allocating.
const FewNeighbors = 6

// Exchange checks a neighborhood collective, whose blocks are given by collectives.Side, and appends its messages in
// the order in which they must be posted: the sends, and then the receives. An empty block has a message too, so that
// the two ends of a block are always compared. A block whose neighbor is collectives.ProcNull has none, and is ignored.
func (t *Topology) Exchange(transfers []Transfer, blocks [2][]Block, size int) ([]Transfer, error) {
	transfers = slices.Grow(transfers, len(t.Destinations)+len(t.Sources))
	for _, verb := range [2]collectives.Verb{collectives.Sends, collectives.Receives} {
		side := verb.Side()
		peers := t.Peers(side)
		if len(blocks[side]) != len(peers) {
			return nil, fmt.Errorf("%v has %d blocks for %d neighbors", side, len(blocks[side]), len(peers))
		}
		for i := range peers {
			// What goes to the rank before arrives from that rank's rank after. Where both neighbors in a dimension are one
			// rank, only the order tells its two messages apart, so each pair of receives is swapped.
			if t.Grid != nil && side == collectives.Recv {
				i ^= 1
			}
			if peers[i] == collectives.ProcNull {
				continue
			}
			transfers = append(transfers, Transfer{Message: collectives.Message{Verb: verb, Peer: int32(peers[i]), Tag: collectives.NeighborTag}, Block: i})
			b, added := &blocks[side][i], &transfers[len(transfers)-1]
			if err := added.Message.ResolveAnyTag(b.Addr, b.Count, b.Type, size, &added.Buffer); err != nil {
				return nil, fmt.Errorf("block %d of %v: %w", i, side, err)
			}
		}
	}
	return transfers, checkOverlap(transfers)
}

// Peers returns the neighbors that the blocks of a side belong to.
func (t *Topology) Peers(side collectives.Side) []int {
	if side == collectives.Send {
		return t.Destinations
	}
	return t.Sources
}

// ErrNone is the error of a communicator that has no topology.
var ErrNone = errors.New("it has no topology: make a Cartesian or a distributed graph communicator from it")

// ErrNoGrid is the error of a communicator that is not Cartesian.
var ErrNoGrid = errors.New("it has no Cartesian topology")

// checkOverlap refuses a block that is written, and that collectives.Overlap finds in another.
func checkOverlap(transfers []Transfer) error {
	sorted := make([]int, 0, 2*FewNeighbors)
	for i := range transfers {
		if transfers[i].Buffer.Extent > 0 {
			sorted = append(sorted, i)
		}
	}
	slices.SortFunc(sorted, func(a, b int) int { return cmp.Compare(transfers[a].Buffer.Addr, transfers[b].Buffer.Addr) })
	for i, first := range sorted {
		for _, second := range sorted[i+1:] {
			a, b := &transfers[first], &transfers[second]
			if b.Buffer.Addr >= a.Buffer.Addr+uintptr(a.Buffer.Extent) {
				break
			}
			in, out := a, b
			if out.Message.Verb == collectives.Sends {
				in, out = b, a
			}
			if out.Message.Verb == collectives.Receives && collectives.Overlap(&in.Buffer, &out.Buffer) {
				return fmt.Errorf("block %d of %v and block %d of %v overlap", a.Block, a.Message.Verb.Side(), b.Block, b.Message.Verb.Side())
			}
		}
	}
	return nil
}
