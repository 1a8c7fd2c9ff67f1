package main

// #include "shim.h"
import "C"

import (
	"fmt"
	"slices"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/collectives/topology"
	"github.com/commsvc/commsvc/internal/client"
	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/streams"
)

//export goNeighborhood
func goNeighborhood(how C.shim_how, name *C.char, send, recv C.shim_neighbor_side) C.int {
	return submit(how, func(c *client.Comm, stream streams.Stream) (*client.Work, error) {
		var blocks [2][]topology.Block
		var room [2][topology.FewNeighbors]topology.Block
		t, err := c.Topology(), error(nil)
		if t == nil {
			err = topology.ErrNone
		}
		for side, a := range [2]*C.shim_neighbor_side{&send, &recv} {
			if err == nil {
				blocks[side], err = readBlocks(a, collectives.Side(side), t.Peers(collectives.Side(side)), room[side][:0])
			}
		}
		if err != nil {
			return nil, fault.New(fault.Arg, "%v, %s: %v", c, C.GoString(name), err)
		}
		return c.Neighborhood(C.GoString(name), blocks, stream)
	})
}

// readBlocks returns a block for each of the peers on one side of a call. It uses `room`, which is zeroed, if they fit.
func readBlocks(a *C.shim_neighbor_side, side collectives.Side, peers []int, room []topology.Block) ([]topology.Block, error) {
	const farthest = 1 << 50
	n, base := len(peers), uintptr(a.buf)
	listed, general := a.form >= C.SHIM_BLOCKS_V, a.form == C.SHIM_BLOCKS_W
	counts, displs, datatypes := arrayAt[uint64](a.counts, n), arrayAt[int64](a.displs, n), arrayAt[C.int](a.types, n)
	switch {
	case n == 0:
		return nil, nil
	case base == collectives.InPlace:
		return nil, fmt.Errorf("%v cannot be COMMSVC_IN_PLACE", side)
	case listed && counts == nil:
		return nil, fmt.Errorf("the counts of %v are NULL", side)
	case general && (displs == nil || datatypes == nil):
		return nil, fmt.Errorf("the displacements or the types of %v are NULL", side)
	}
	blocks := slices.Grow(room, n)[:n]
	next := uint64(0) // the element after the previous block
	for i := range blocks {
		b, datatype := &blocks[i], a.datatype
		if b.Count = uint64(a.count); listed {
			b.Count = counts[i]
		}
		start := next
		if next += min(b.Count, farthest); peers[i] == collectives.ProcNull {
			continue
		}
		// An empty block needs no type of its own.
		if general {
			if datatype = datatypes[i]; b.Count == 0 {
				datatype = C.COMMSVC_BYTE
			}
		}
		var err error
		if b.Type, err = sharedType(datatype); err != nil {
			return nil, err
		}
		switch {
		case general:
			b.Addr = base + uintptr(displs[i])
			continue
		case a.form == C.SHIM_ONE_BLOCK || b.Count == 0 || base == 0:
			start = 0
		case displs != nil:
			start = uint64(displs[i])
		}
		if start > farthest/max(b.Type.Extent, 1) {
			return nil, fmt.Errorf("block %d of %v starts beyond any buffer: was a number negative?", i, side)
		}
		b.Addr = base + uintptr(start*b.Type.Extent)
	}
	return blocks, nil
}
