package client

import (
	"encoding/binary"
	"fmt"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/collectives/topology"
	"github.com/commsvc/commsvc/streams"
)

// Topology returns the rank's neighbors, or nil.
func (c *Comm) Topology() *topology.Topology { return c.topology }

// CreateGrid returns the work of making a Cartesian grid of the first ranks.
func (c *Comm) CreateGrid(dims []int, periods []bool, deliver Deliver) (*Work, error) {
	grid, err := topology.NewGrid(dims, periods, c.size)
	if err != nil {
		return nil, c.history.Refuse(collectives.CartCreate.String(), err)
	}
	mine := splitRequest{Checksum: grid.Checksum()}
	if c.rank < grid.Size() {
		mine.Count = 1
	}
	return c.derive(collectives.CartCreate, mine, withTopology(grid.Of, deliver))
}

// CreateSubgrid returns the work of splitting a grid, which the communicator must be, into grids of some dimensions.
func (c *Comm) CreateSubgrid(remain []bool, deliver Deliver) (*Work, error) {
	grid, color, err := c.topology.Grid.Sub(c.rank, remain)
	if err != nil {
		return nil, c.history.Refuse(collectives.CartSub.String(), err)
	}
	mine := splitRequest{Count: 1, Checksum: grid.Checksum(remain...)}
	binary.LittleEndian.PutUint32(mine.Color[:], uint32(color))
	return c.derive(collectives.CartSub, mine, withTopology(grid.Of, deliver))
}

// CreateGraph returns the work of making a distributed graph of the same ranks.
func (c *Comm) CreateGraph(sources, destinations []int, deliver Deliver) (*Work, error) {
	own, err := topology.Graph(sources, destinations, c.size)
	if err != nil {
		return nil, c.history.Refuse(collectives.GraphCreate.String(), err)
	}
	mine := splitRequest{Count: 1, Checksum: own.Checksum(c.rank)}
	return c.derive(collectives.GraphCreate, mine, withTopology(func(int) *topology.Topology { return own }, deliver))
}

// withTopology gives new communicators the topology of their ranks, before anything else can see them.
func withTopology(of func(rank int) *topology.Topology, deliver Deliver) Deliver {
	return func(made []*Comm) {
		for _, child := range made {
			child.topology = of(child.rank)
		}
		deliver(made)
	}
}

// agreeOnTopology compares what the ranks have asked for, in a call that derives communicators.
func agreeOnTopology(kind collectives.Kind, requests []splitRequest) error {
	checksums := make([]uint64, len(requests))
	for rank := range requests {
		checksums[rank] = requests[rank].Checksum
	}
	if kind == collectives.GraphCreate {
		return topology.GraphsAgree(checksums)
	}
	return topology.GridsAgree(checksums)
}

// Neighborhood checks a neighborhood collective, whose blocks are given by side. The communicator must have a topology.
func (c *Comm) Neighborhood(name string, blocks [2][]topology.Block, stream streams.Stream) (*Work, error) {
	w, err := c.submit.NewWork(stream)
	transfers := make([]topology.Transfer, 0, 2*topology.FewNeighbors)
	if err == nil {
		transfers, err = c.topology.Exchange(transfers, blocks, c.size)
	}
	for i := 0; i < len(transfers) && err == nil; i++ {
		t, o := &transfers[i], w.Add()
		o.Message, o.Buffers[t.Message.Verb.Side()].Buffer = t.Message, t.Buffer
		if err = c.inspect(o, w); err != nil {
			err = fmt.Errorf("block %d of %v: %w", t.Block, t.Message.Verb.Side(), err)
		}
	}
	if err != nil {
		return nil, c.history.Refuse(name, err)
	}
	return w, nil
}
