package progress

import (
	"errors"
	"fmt"
	"slices"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/layout"
	"github.com/commsvc/commsvc/shm"
)

// check validates a new part's description for a communicator of some size, and finds the part's buffers.
func check(p *Part, size int) (err error) {
	switch {
	case !p.IsMessage():
		err = p.Call.Check(size)
	case p.Message.Verb == collectives.Exposes, p.Pairing != 0 && p.Message.Verb > collectives.Receives, (p.Pairing != 0) != (p.isRun() && !p.Message.Verb.OneSided()):
		err = errors.New("it is recorded in one respect and not in another")
	default:
		err = p.Message.Check(size)
	}
	if err == nil && !p.isRun() {
		err = p.Member.count(&p.Description)
	}
	for side := collectives.Send; side <= collectives.Recv && err == nil; side++ {
		if p.Buffers[side].Blocks, err = readBlocks(p, side, size); err == nil {
			err = locate(p, side, size)
		}
	}
	return err
}

// count gives a collective its place in the member's call order. Messages may come out of order, since the host path hands
// them over under the numbers that they have.
func (m *Member) count(d *layout.Description) error {
	if d.IsMessage() {
		return nil
	}
	if d.Sequence <= m.Collectives {
		return fmt.Errorf("it is numbered %d, which is not above %d", d.Sequence, m.Collectives)
	}
	m.Collectives = d.Sequence
	return nil
}

// readBlocks returns where the blocks of one of a part's buffers lie.
func readBlocks(p *Part, side collectives.Side, size int) (collectives.Blocks, error) {
	call, rank := &p.Call, p.Member.Rank
	switch {
	case p.IsMessage() && side == p.Message.Verb.Side():
		return collectives.Uniform(1, p.Message.Bytes), nil
	case p.IsMessage(), p.Places[side].Route == layout.Omitted && call.Omissible(side, rank):
		return collectives.Blocks{}, nil
	case !call.Listed(side, rank, size):
		return collectives.Uniform(int(call.Blocks(side, rank, size)), call.BlockBytes()), nil
	}
	table, err := p.Member.Mailbox.Table(p.Places[side].Table, size)
	if err != nil {
		return collectives.Blocks{}, fmt.Errorf("its table of blocks: %w", err)
	}
	blocks := collectives.Listed(slices.Clone(table))
	return blocks, blocks.Check(call.Type)
}

// locate checks that a buffer lies in memory that its rank has shared, and keeps that memory mapped.
func locate(p *Part, side collectives.Side, size int) (err error) {
	b, place, mailbox := &p.Buffers[side], &p.Places[side], p.Member.Mailbox
	bytes, longest, extent := b.Blocks.Measure()
	switch {
	case bytes == 0:
		place.Route = layout.Absent
		return nil
	case place.Route == layout.Bounced:
		b.Addr, err = mailbox.BounceBuffer(side, bytes)
		return err
	case place.Route == layout.Direct:
		return holdRegion(p, side, extent)
	case place.Route == layout.Pipelined:
		bytes, _, _ = new(b.Blocks.Cut(p.Pieces(longest, size).Span(0))).Measure()
	case place.Route == layout.Staged:
		b.Blocks = b.Blocks.Closed()
	default:
		return fmt.Errorf("%v has %d bytes, but route %d", side, bytes, place.Route)
	}
	data, err := mailbox.Arena(place.Offset, bytes)
	b.Addr = shm.AddressOf(data)
	return err
}

// holdRegion is locate for a Direct buffer whose packed form has some extent.
func holdRegion(p *Part, side collectives.Side, extent uint64) (err error) {
	b, place := &p.Buffers[side], &p.Places[side]
	if p.IsMessage() && !p.Layout.Dense() {
		var bytes uint64
		b.Layout = p.Layout
		clear(b.Layout.Dims[b.Layout.Depth():])
		if bytes, extent, err = b.Layout.Measure(); err != nil || bytes != p.Message.Bytes {
			return fmt.Errorf("its layout does not hold %d bytes", p.Message.Bytes)
		}
	}
	region, err := p.Member.Session.Regions.Hold(place.Region, place.Offset, extent)
	if err != nil {
		return err
	}
	p.regions[side], b.Addr, b.Context, b.Peers = region, region.Addr+uintptr(place.Offset), region.Context, region
	return nil
}
