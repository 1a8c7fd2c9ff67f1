package topology

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/reference"
)

func TestFillDims(t *testing.T) {
	for _, c := range []struct {
		ranks       int
		given, want []int
	}{
		{6, []int{0, 0}, []int{3, 2}}, {7, []int{0, 0}, []int{7, 1}}, {6, []int{0, 3, 0}, []int{2, 3, 1}},
		{72, []int{0, 0}, []int{9, 8}}, {16, []int{0, 0, 0}, []int{4, 2, 2}}, {1, nil, nil}, {12, []int{3, 4}, []int{3, 4}},
		{1024, []int{0, 0, 0}, []int{16, 8, 8}}, {2095133040, make([]int, 4), []int{221, 216, 210, 209}},
	} {
		require.NoError(t, FillDims(c.ranks, c.given))
		assert.Equal(t, c.want, c.given)
	}
	for _, dims := range [][]int{{0, 3, 0}, {-1, 0}, {1, 1}, {}} {
		given := slices.Clone(dims)
		require.Error(t, FillDims(7, given))
		assert.Equal(t, dims, given)
	}
}

// blocksAt gives block i of a side the address base+i.
func blocksAt(base uintptr, count int) (blocks []Block) {
	for i := range count {
		blocks = append(blocks, Block{base + uintptr(i), 1, new(collectives.Byte.Type())})
	}
	return blocks
}

// origins matches every rank's messages in order, and returns by rank where each received block comes from.
func origins(t *testing.T, ranks []*Topology) [][]reference.Origin {
	const send, recv = 1 << 20, 2 << 20
	sent, all := map[[2]int][]int{}, make([][]reference.Origin, len(ranks))
	for _, verb := range []collectives.Verb{collectives.Sends, collectives.Receives} {
		for rank, own := range ranks {
			transfers, err := own.Exchange(nil, [2][]Block{blocksAt(send, len(own.Destinations)), blocksAt(recv, len(own.Sources))}, len(ranks))
			require.NoError(t, err)
			all[rank] = slices.Repeat([]reference.Origin{{Rank: collectives.ProcNull}}, len(own.Sources))
			for _, x := range transfers {
				switch peer := int(x.Message.Peer); {
				case x.Message.Verb != verb:
				case verb == collectives.Sends:
					sent[[2]int{rank, peer}] = append(sent[[2]int{rank, peer}], int(x.Buffer.Addr-send))
				default:
					edge := [2]int{peer, rank}
					all[rank][x.Buffer.Addr-recv], sent[edge] = reference.Origin{Rank: peer, Block: sent[edge][0]}, sent[edge][1:]
				}
			}
		}
	}
	return all
}

func TestEveryBlockOfAGridComesFromTheOppositeSide(t *testing.T) {
	for shape := range 27 * 8 {
		dims, periods := []int{1 + shape%3, 1 + shape/3%3, 1 + shape/9%3}, []bool{shape/27&1 != 0, shape/27&2 != 0, shape/27&4 != 0}
		grid, err := NewGrid(dims, periods, 27)
		require.NoError(t, err)
		var ranks []*Topology
		for rank := range grid.Size() {
			ranks = append(ranks, grid.Of(rank))
		}
		for rank, got := range origins(t, ranks) {
			for block, want := range reference.GridOrigins(dims, periods, rank) {
				if want.Rank == collectives.ProcNull {
					want.Block = 0
				}
				require.Equal(t, want, got[block], "%v %v, block %d of rank %d", dims, periods, block, rank)
			}
		}
	}
}

func TestRepeatedEdgesPairUpInOrderAndMissingOnesAreFound(t *testing.T) {
	sources, destinations := [][]int{{1, 0, 2}, {0, 2, 0}, {}}, [][]int{{1, 0, 1}, {0}, {1, 0}}
	ranks, checksums := make([]*Topology, 3), make([]uint64, 3)
	for rank := range ranks {
		var err error
		ranks[rank], err = Graph(sources[rank], destinations[rank], 3)
		require.NoError(t, err)
		checksums[rank] = ranks[rank].Checksum(rank)
	}
	require.NoError(t, GraphsAgree(checksums))
	for rank, got := range origins(t, ranks)[:2] {
		assert.Equal(t, reference.GraphOrigins(sources[rank], destinations, rank), got)
	}
	ranks[1].Sources = []int{0, 2, 2}
	checksums[1] = ranks[1].Checksum(1)
	require.ErrorContains(t, GraphsAgree(checksums), "disagree on an edge")
}

func TestCoordinatesShiftsAndSubgrids(t *testing.T) {
	grid, err := NewGrid([]int{2, 3, 4}, []bool{false, true, false}, 30)
	require.NoError(t, err)
	coords, err := grid.Coords(17)
	require.NoError(t, err)
	assert.Equal(t, []int{1, 1, 1}, coords)
	rank, err := grid.Rank([]int{1, -5, 1})
	require.NoError(t, err)
	assert.Equal(t, 17, rank)
	_, err = grid.Rank([]int{2, 0, 0})
	require.ErrorContains(t, err, "not periodic")
	source, destination, err := grid.Shift(17, 2, -2)
	require.NoError(t, err)
	assert.Equal(t, []int{19, collectives.ProcNull}, []int{source, destination})
	sub, color, err := grid.Sub(17, []bool{false, true, false})
	require.NoError(t, err)
	assert.Equal(t, []any{&Grid{[]int{3}, []bool{true}}, 5}, []any{sub, color})
	_, err = NewGrid([]int{2, 3, 4}, make([]bool, 3), 23)
	require.ErrorContains(t, err, "needs more than")
}

func TestOverlappingBlocksAreRefused(t *testing.T) {
	ring := (&Grid{[]int{1}, []bool{true}}).Of(0)
	_, err := ring.Exchange(nil, [2][]Block{blocksAt(4096, 2), blocksAt(4097, 2)}, 1)
	require.ErrorContains(t, err, "overlap")
}
