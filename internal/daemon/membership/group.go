package membership

import (
	"errors"
	"net"
	"slices"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/daemon/internode"
	"github.com/commsvc/commsvc/internal/daemon/progress"
	"github.com/commsvc/commsvc/internal/daemon/session"
	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/internal/layout"
	"github.com/commsvc/commsvc/internal/wire"
	"github.com/commsvc/commsvc/shm"
)

// lineup is the ranks of a communicator that is about to start.
type lineup struct {
	members   []*Member            // by rank; nil for a rank that is not here
	placement *internode.Placement // nil if all ranks are on this node
	// met says that the placement comes from the communicator's own rendezvous.
	met bool
	// The communicator from which this one is derived: as its ranks name it, and as the first of them is a member of it.
	parentID uint64
	parent   *group
	// survivors has each rank's old number, after a shrink.
	survivors fault.Ranks
}

// local returns the members that are here.
func (l *lineup) local() []*Member {
	return slices.DeleteFunc(slices.Clone(l.members), func(m *Member) bool { return m == nil })
}

// group is a communicator that has formed.
type group struct {
	lineup
	registry  *Registry
	id        uint64
	comm      *progress.Communicator
	store     *segmentStore
	shape     layout.CommShape
	ranksPace shm.Pace
	shrinks   shrinker
}

func (r *Registry) refuseLocked(members []*Member, cause *fault.Error) {
	r.sidecar.Log.Warn("a join failed", "error", cause.Text)
	for _, m := range members {
		if m != nil {
			m.refuseLocked(cause)
		}
	}
}

// startLocked starts a communicator's goroutine. After an error, its members are still waiting.
func (r *Registry) startLocked(l *lineup) *fault.Error {
	local := l.local()
	g := &group{lineup: *l, registry: r, store: r.stores.retain(l.parent, local), shape: shapeOf(l, local)}
	g.parent = nil // so that a chain of dups does not keep all its links
	segment, err := g.shape.Map(g.store.Take(g.shape.Bytes()))
	if err == nil && l.placement != nil && !l.placement.Retain() {
		segment.Close()
		err = errors.New("has closed the job's links, because its other communicators have ended")
	}
	if err != nil {
		r.stores.release(g.store)
		return fault.New(fault.System, "the sidecar %v", err)
	}
	g.id = r.lastID.Add(1)
	r.groups++

	var ownPace shm.Pace
	g.ranksPace, ownPace = paces(local, r.sidecar.Processes(), l.placement != nil)
	peerLimits := make([]collectives.Distance, len(local))
	for i, m := range local {
		m.stopWaitingLocked()
		m.group, peerLimits[i] = g, m.peerLimit
	}
	g.comm = progress.New(&r.sidecar.Sidecar, progress.Config{
		ID: g.id, Parent: l.parentID, Members: l.roster(), Segment: segment, Executor: r.sidecar.NewExecutor(peerLimits), Pace: ownPace,
	})
	g.shrinks = shrinker{group: g, voters: soleVoter{}, out: make([]bool, len(l.members))}
	if l.placement == nil {
		g.Formed()
		r.running.Go(func() { g.end(g.comm.Run()) })
		return nil
	}
	network := internode.Attach(g.comm, l.placement, g)
	g.shrinks.voters = network
	r.running.Go(func() {
		network.Open(g.survivors != nil)
		orderly := g.comm.Run()
		network.Close()
		g.end(orderly)
	})
	return nil
}

// roster returns the members by rank, with new ones for the ranks that are not here.
func (l *lineup) roster() []*progress.Member {
	all := make([]*progress.Member, len(l.members))
	for rank, m := range l.members {
		if m != nil {
			all[rank] = m.Member
		} else {
			all[rank] = &progress.Member{Rank: rank}
		}
		if l.placement != nil {
			all[rank].Node = l.placement.NodeName(rank)
		}
	}
	return all
}

// Formed answers the members' joins.
func (g *group) Formed() {
	local, extent := g.local(), g.comm.Segment.Extent
	ranksIn, cores := map[*session.Session][]int32{}, uint32(coresOf(local))
	for _, m := range local {
		ranksIn[m.Session] = append(ranksIn[m.Session], int32(m.Rank))
	}
	for _, m := range local {
		joined := &wire.Joined{
			Communicator: g.id, LocalRanks: ranksIn[m.Session], Pace: uint32(g.ranksPace), Cores: cores, Survivors: g.survivors.Int32s(),
			SegmentOffset: extent.Offset, HostArea: g.shape.HostArea, SharedWorkspace: g.shape.SharedWorkspace,
		}
		if p := g.placement; p != nil {
			joined.Homes, joined.NodeTimeoutNs = p.Homes, int64(p.NodeTimeout)
			for i := 0; i < len(p.Nodes) && g.met; i++ {
				joined.Secret, joined.Hosts = p.Secret, append(joined.Hosts, net.ParseIP(p.Nodes[i].GetHost()))
			}
		}
		m.Session.Send(&wire.Reply{Id: m.request, Joined: joined}, extent.FD())
	}
}

// end follows the communicator's run. Unless all members have left in good order, some process may still use the segment.
func (g *group) end(orderly bool) {
	if orderly {
		g.comm.Segment.Extent.Purge()
	}
	// The lock keeps the segment mapped while Leave rings its doorbell.
	r := g.registry
	r.mu.Lock()
	defer r.mu.Unlock()
	g.comm.Segment.Close()
	r.stores.release(g.store)
	r.groups--
}
