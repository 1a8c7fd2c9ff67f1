package daemon

import (
	"github.com/commsvc/commsvc/internal/cuda"
	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/internal/wire"
	"github.com/commsvc/commsvc/ipc"
)

// share imports memory that the client offers.
func (s *session) share(share *wire.Share, fd int) *fault.Error {
	offer := ipc.Offer{Region: share.GetRegion(), Size: share.GetSize(), FD: fd, Offset: share.GetOffset(), PieceBytes: share.GetPieceBytes()}
	whole := offer.PieceBytes == 0 && fd == wire.NoFD
	if whole && len(share.GetHandle()) != len(offer.Handle) {
		return fault.New(fault.Internal, "an IPC handle has %d bytes", len(share.GetHandle()))
	}
	copy(offer.Handle[:], share.GetHandle())

	var region *ipc.Region
	var err error
	if !whole && offer.PieceBytes == 0 {
		region, err = ipc.ImportHost(offer)
	} else if ctx, refusal := s.server.gpus.open(share.GetUuid()); refusal != nil {
		return refusal
	} else if whole {
		region, err = ipc.ImportDevice(ctx, offer)
	} else {
		region, err = s.assemble(ctx, offer)
	}
	if err != nil {
		return fault.New(fault.CUDA, "the sidecar cannot import it: %v", err)
	}
	if region != nil {
		s.imports.Add(offer.Region, region)
	}
	return nil
}

// assemble maps a piece of virtual memory, and returns the region if that completes it.
func (s *session) assemble(ctx cuda.Context, offer ipc.Offer) (region *ipc.Region, err error) {
	a := s.assemblies[offer.Region]
	if a == nil {
		if a, err = ipc.Assemble(ctx, offer.Size); err != nil {
			return nil, err
		}
		s.assemblies[offer.Region] = a
	}
	if region, err = a.Add(offer); err != nil {
		s.unshare(offer.Region)
	} else if region != nil {
		delete(s.assemblies, offer.Region)
	}
	return region, err
}

func (s *session) unshare(region uint32) {
	if a := s.assemblies[region]; a != nil {
		a.Close()
		delete(s.assemblies, region)
	}
	s.imports.Remove(region)
	s.shares.remove(region)
}

// lend answers a request for a peer's host memory, or reports that there is none.
func (s *session) lend(request uint64, borrow *wire.Borrow) bool {
	var peers []*member
	if c := s.communicatorOf(borrow.GetMember()); c != nil {
		peers = c.members
	}
	if uint(borrow.GetRank()) >= uint(len(peers)) || peers[borrow.GetRank()].far != nil {
		return false
	}
	region, err := peers[borrow.GetRank()].session.imports.Hold(borrow.GetRegion(), 0, 0)
	if err != nil {
		return false
	}
	defer region.Release()
	if region.Context == 0 {
		s.send(&wire.Reply{Id: request, BorrowedOffset: region.Segment.Offset(), BorrowedBytes: region.Size}, region.Segment.FD())
	}
	return region.Context == 0
}
