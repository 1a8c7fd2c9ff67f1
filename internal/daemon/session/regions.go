package session

import (
	"github.com/commsvc/commsvc/internal/cuda"
	"github.com/commsvc/commsvc/internal/devicepath/planner"
	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/internal/wire"
	"github.com/commsvc/commsvc/ipc"
	"github.com/commsvc/commsvc/shm"
)

// GPUs opens the GPU that a region is on.
type GPUs interface {
	Open(uuid []byte) (cuda.Context, *fault.Error)
}

// Regions is the memory that a process has shared, by the numbers that the process gave it. Share and Withdraw belong
// to the tasks of Session.AnswerLater, and they are the only ways in and out. Any goroutine may call Hold and Lend.
type Regions struct {
	// Device has the process's tables of work lists, and its mappings of its peers' memory.
	Device *planner.Process

	gpus       GPUs
	imports    ipc.Imports
	quota      regionQuota
	assemblies map[uint32]*assembly // the regions of virtual memory of which some pieces have yet to come
}

type assembly struct {
	*ipc.Assembly
	forPeers *planner.Memory
}

// Hold returns a region for the caller to Release, after checking that a range lies within it.
func (r *Regions) Hold(region uint32, offset, bytes uint64) (*ipc.Region, error) {
	return r.imports.Hold(region, offset, bytes)
}

// Lend returns the file's range behind a region of host memory, for the caller to Close. That does not hold the region: a peer
// may be done with it, and its owner may have freed and trimmed it, before the thread that answered the peer runs again.
func (r *Regions) Lend(region uint32) (_ shm.Extent, ok bool) {
	held, err := r.Hold(region, 0, 0)
	if err != nil {
		return shm.Extent{}, false
	}
	defer held.Release()
	if held.Segment == nil {
		return shm.Extent{}, false
	}
	return held.Segment.Extent(), true
}

// Share imports a region, or a piece of one. After an error, nothing of the region is left.
func (r *Regions) Share(share *wire.Share, fd int) *fault.Error {
	var region *ipc.Region
	err := r.quota.add(share.GetRegion(), share.GetSize())
	if err == nil {
		region, err = r.importRegion(share, fd)
	}
	if err != nil {
		r.Withdraw(share.GetRegion())
	} else if region != nil {
		r.imports.Add(share.GetRegion(), region)
	}
	return err
}

// Withdraw forgets a region. It is unmapped once no operation holds it.
func (r *Regions) Withdraw(region uint32) {
	if a := r.assemblies[region]; a != nil {
		if a.Close(); a.forPeers != nil {
			a.forPeers.Withdraw()
		}
		delete(r.assemblies, region)
	}
	r.imports.Remove(region)
	r.quota.remove(region)
}

func (r *Regions) close() {
	for region := range r.quota.sizes {
		r.Withdraw(region)
	}
	r.Device.Close()
}

// OpenTable maps a table of work lists.
func (r *Regions) OpenTable(table *wire.OpenTable, fd int) *fault.Error {
	ctx, refusal := r.gpus.Open(table.GetUuid())
	if refusal != nil {
		return refusal
	}
	if err := r.Device.OpenTable(table, fd, ctx); err != nil {
		return fault.From(err, fault.System)
	}
	return nil
}

// importRegion returns nil for a piece of virtual memory that does not complete its region.
func (r *Regions) importRegion(share *wire.Share, fd int) (region *ipc.Region, _ *fault.Error) {
	offer := ipc.Offer{Region: share.GetRegion(), Size: share.GetSize(), FD: fd, Offset: share.GetOffset(), PieceBytes: share.GetPieceBytes()}
	byHandle := offer.PieceBytes == 0 && fd == wire.NoFD
	if byHandle && len(share.GetHandle()) != len(offer.Handle) {
		return nil, fault.New(fault.Internal, "an IPC handle has %d bytes", len(share.GetHandle()))
	}
	copy(offer.Handle[:], share.GetHandle())

	var err error
	if !byHandle && offer.PieceBytes == 0 {
		region, err = ipc.ImportHost(offer)
	} else if ctx, refusal := r.gpus.Open(share.GetUuid()); refusal != nil {
		return nil, refusal
	} else if byHandle {
		if region, err = ipc.ImportDevice(ctx, offer); err == nil {
			region.PeerMappings = r.Device.Shared(nil, share, fd, ctx)
		}
	} else {
		region, err = r.assemble(ctx, offer, share)
	}
	if err != nil {
		return nil, fault.New(fault.CUDA, "the sidecar cannot import it: %v", err)
	}
	return region, nil
}

// assemble maps a piece of virtual memory, and returns the region if the piece completes it.
func (r *Regions) assemble(ctx cuda.Context, offer ipc.Offer, share *wire.Share) (region *ipc.Region, err error) {
	a := r.assemblies[offer.Region]
	if a == nil {
		a = &assembly{}
		if a.Assembly, err = ipc.Assemble(ctx, offer.Size); err != nil {
			return nil, err
		}
		if r.assemblies == nil {
			r.assemblies = map[uint32]*assembly{}
		}
		r.assemblies[offer.Region] = a
	}
	a.forPeers = r.Device.Shared(a.forPeers, share, offer.FD, ctx)
	if region, err = a.Add(offer); region != nil {
		region.PeerMappings = a.forPeers
		delete(r.assemblies, offer.Region)
	}
	return region, err
}
