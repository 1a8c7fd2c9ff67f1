// Package hostpath moves host memory among the ranks of one node without the sidecar. The ranks' own threads copy and
// reduce, through the communicator's layout.HostArea.
//
// The path is a cache in front of the sidecar. An operation that finds its peers at the sidecar, finds anything amiss, or
// waits for long, goes there too. So the sidecar still explains every mismatch, and every timeout of an operation whose
// data has not begun to move. An operation has the same sequence number on both paths.
//
// Eager messages also reach other nodes through the rings, where the sidecar acts as a proxy for each remote rank. It
// drains the rings to that rank, and feeds the rings from it.
//
//	collective.go     prepares a collective and picks its algorithm
//	agreement.go      the first step of a collective, which decides whether it runs here
//	steps.go          the barriers between its steps
//	one_shot.go       any collective: every rank computes its own output from all inputs
//	two_shot.go       all-reduce as a reduce-scatter and an all-gather
//	chain.go          all-reduce as a pipeline through the ranks, where many share a core
//	zero_copy.go      one-shot and two-shot on the ranks' own buffers, if all are from commsvc_alloc
//	varying.go        the v collectives
//	thresholds.go     from which lengths peers read a buffer in place
//	gaps.go           dense copies of a collective's buffers that have gaps
//	internode.go      short all-reduces and barriers whose ranks span nodes
//	deferred.go       nonblocking and persistent collectives
//
//	request.go        an operation in flight, and its states
//	messages.go       what the rank can do with requests, and their order with those at the sidecar
//	matching.go       which receive gets which message; probes
//	eager.go          short messages, through the ring
//	rendezvous.go     long and synchronous messages, through the ring's pipeline
//	single_copy.go    long messages, straight from the sender's buffer
//	copies.go         between a rank's buffer and a ring
//	progress.go       waiting, and the progress thread
//	drain.go          the sidecar's end of a ring that it reads
//	feed.go           its end of a ring that it writes, for a rank of another node
//
// Path.collecting comes before Path.mu, and a Path calls its Owner while it holds either. So the owner must hold no lock
// that those calls take when it calls the Path, except for Posted, Retired, Stop and Unmap, which take none.
package hostpath

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/internal/layout"
	"github.com/commsvc/commsvc/shm"
)

// Owner is the rank that a Path works for.
type Owner interface {
	// Timeout returns how long a wait may last, or 0 for no limit.
	Timeout() time.Duration
	// CheckInterrupt fails the communicator if the calling thread's wait should end.
	CheckInterrupt()
	// Fail fails the communicator, unless it has failed already. Either way, Path.Stop has been called when it returns.
	Fail(cause *fault.Error)
	// Strike notes that the communicator's failure has cost the operation with this label. The program is not told.
	Strike(label string)
	// Report is Strike, and returns the error for the calling thread to see.
	Report(label string) error
	// HandOver posts a request to the sidecar under its own number, and reports whether it could. Any thread may call it, so it
	// must not take an error.
	HandOver(*Request) bool
	// Await waits for a request that has been handed over or has failed, as a blocking call does, and returns its error.
	Await(*Request) error
	// RingSidecar wakes the sidecar.
	RingSidecar()

	// OnHost reports whether a range is host memory.
	OnHost(addr uintptr, bytes uint64) bool
	// Share returns where the other ranks find a range, if they can map it.
	Share(addr uintptr, bytes uint64) (_ layout.PeerBuffer, shared bool)
	// Frees returns a number that changes whenever an answer of Share may have.
	Frees() uint64
	// Map maps a region that a peer has shared.
	Map(rank int, region uint32) (*shm.Segment, error)
}

// Sequences holds the last sequence numbers of a rank's operations, on any path.
type Sequences struct {
	// Collectives changes only on the path, or between LockCollectives and UnlockCollectives.
	Collectives atomic.Uint64
	Messages    atomic.Uint64
}

// Total returns how many operations have been numbered.
func (s *Sequences) Total() uint64 { return s.Collectives.Load() + s.Messages.Load() }

// Config describes a rank that has joined.
type Config struct {
	Owner     Owner
	Rank      int
	Segment   *layout.CommSegment
	Recorder  *layout.FlightRecorder
	Sequences *Sequences
	Pace      shm.Pace
	// Cores is how many the ranks share, or 0 if that is unknown. It and the Pace are the same for all ranks.
	Cores int
	// Homes has a number for each rank's node, or is nil if all are on one.
	Homes []int32
	// SharesProcess says that other ranks of the communicator are in this process.
	SharesProcess bool
	// Disabled makes the rank give all operations to the sidecar. Its peers must still be told of them.
	Disabled bool
	// AlwaysStages keeps the ranks from reading this one's buffers, and this one from reading theirs.
	AlwaysStages bool
}

// Path is one rank's side of the host path. Until Open, and in a communicator without a HostArea, it takes no operation.
type Path struct {
	owner        Owner
	rank, size   int
	segment      *layout.CommSegment
	area         layout.HostArea
	self         *layout.HostRank
	stepDoorbell *shm.Flag
	awaitsRun    *atomic.Bool
	recorder     *layout.FlightRecorder
	sequences    *Sequences
	pace         shm.Pace
	cores        int
	keepsCore    bool
	alwaysStages bool
	patience     time.Duration
	// local has a bit for each rank on this node, and allLocal says that there is no other.
	local    uint64
	allLocal bool

	// open is true from Open to Close, if the path may be used.
	open    atomic.Bool
	failure atomic.Pointer[fault.Error]
	// sidecarReceives counts the rank's receives and probes at the sidecar, except those that name a remote source.
	// remoteReceives counts those, by source.
	sidecarReceives atomic.Int32
	remoteReceives  []atomic.Int32
	// used says that a request has ever waited on the path.
	used           atomic.Bool
	progressThread sync.WaitGroup
	wakeups        chan struct{}

	// collecting is held through a collective, and while the owner numbers one for the sidecar.
	collecting  sync.Mutex
	collectives collectiveState
	// deferring says that there are deferred collectives, and inBackground that a goroutine is there to run them.
	deferring, inBackground atomic.Bool
	// submitters counts the threads that wait for those in LockCollectives.
	submitters atomic.Int32

	// mu is held while data is copied, but never during a wait for a peer.
	mu sync.Mutex
	messageState
	deferred queue
	// runningDeferred says that the holder of collecting is at work on that queue.
	runningDeferred bool
	stats           Stats
}

// Patience is how long an operation waits for a peer to come, before it goes to the sidecar.
const Patience = 250 * time.Millisecond

// Open readies the path, once the rank has joined.
func (p *Path) Open(c Config) {
	p.owner, p.rank, p.recorder, p.sequences, p.pace, p.cores = c.Owner, c.Rank, c.Recorder, c.Sequences, c.Pace, c.Cores
	p.area, p.size, p.stepDoorbell, p.awaitsRun = c.Segment.Host, len(c.Segment.Host.Ranks), &c.Segment.StepDoorbell, &c.Segment.AwaitsRun
	p.segment, p.keepsCore, p.alwaysStages, p.allLocal, p.patience = c.Segment, !c.SharesProcess, c.AlwaysStages, c.Homes == nil, Patience
	if p.size == 0 {
		return
	}
	p.self, p.collectives.path, p.wakeups = p.peer(p.rank), p, make(chan struct{}, 1)
	p.self.Process = thisProcess()
	if p.outbound, p.inbound = make([]outbound, p.size), make([]inbound, p.size); !p.allLocal {
		p.remoteReceives = make([]atomic.Int32, p.size)
	}
	for rank := range p.size {
		p.outbound[rank].ring, p.inbound[rank].ring = p.area.Ring(p.rank, rank), p.area.Ring(rank, p.rank)
		if p.allLocal || c.Homes[rank] == c.Homes[p.rank] {
			p.local |= 1 << rank
		}
	}
	p.open.Store(!c.Disabled)
}

// Usable reports whether the path may take operations.
func (p *Path) Usable() bool { return p.open.Load() && p.failure.Load() == nil }

// Close refuses all later operations, and returns when no thread uses the path. Requests that were started after the last
// SettleAll are finished or handed over.
func (p *Path) Close() {
	if !p.open.Swap(false) {
		return
	}
	p.mu.Lock()
	p.wake()
	p.mu.Unlock()
	p.LockCollectives()
	p.UnlockCollectives()
	p.SettleAll()
	p.progressThread.Wait()
	_ = shm.Wait{}.Until(func() bool { return p.self.Pollers.Load() == 0 })
}

// Unmap gives up the mappings of peers' memory. It follows Close.
func (p *Path) Unmap() {
	p.collectives.mappings.closeAll()
	p.mappings.closeAll()
}

// Posted tells the peers of an operation that the sidecar is about to see, so that they look for it there. A recorded
// message is left out, since the sidecar itself tells them of each run, as it does for a recorded collective.
func (p *Path) Posted(d *layout.Description) {
	switch m := &d.Message; {
	case p.size == 0 || m.Verb.OneSided():
	case !d.IsMessage():
		if !d.IsRun {
			p.showSubmitted(d.Sequence)
		}
	case m.Verb.Side() == collectives.Recv:
		p.receivesFrom(m.Peer).Add(1)
	default:
		receiver := p.peer(int(m.Peer))
		p.outbound[m.Peer].ring.Diverted.Add(1)
		if receiver.Senders.Load()>>p.rank&1 == 0 {
			receiver.Senders.Or(1 << p.rank)
		}
		receiver.Alert()
	}
}

// Retired follows Posted, once the operation is over.
func (p *Path) Retired(d *layout.Description) {
	if verb := d.Message.Verb; p.size > 0 && d.IsMessage() && !verb.OneSided() && verb.Side() == collectives.Recv {
		p.receivesFrom(d.Message.Peer).Add(-1)
	}
}

// receivesFrom returns the count that has the receives from a source, which may be any.
func (p *Path) receivesFrom(source int32) *atomic.Int32 {
	if p.isRemote(source) {
		return &p.remoteReceives[source]
	}
	return &p.sidecarReceives
}

// Touches is false, because the path never uses the buffers of an operation that the sidecar has.
func (*Path) Touches(*layout.Description) bool { return false }

// Stop fails the operations on the path, because the communicator has failed. Each waiting call then returns the error.
func (p *Path) Stop(cause *fault.Error) {
	if p.failure.CompareAndSwap(nil, cause) && p.size > 0 {
		p.stepDoorbell.Nudge()
		p.wake()
	}
}

// wake ends the sleep of the rank's threads that wait for messages.
func (p *Path) wake() {
	p.self.Doorbell.Nudge()
	p.self.ProgressDoorbell.Ring()
	select {
	case p.wakeups <- struct{}{}:
	default:
	}
}

func (p *Path) showSubmitted(sequence uint64) {
	p.self.LastSubmitted.Store(sequence)
	p.stepDoorbell.Nudge()
}

func (p *Path) peer(rank int) *layout.HostRank { return &p.area.Ranks[rank] }

func (p *Path) stopped() bool { return p.failure.Load() != nil }

func (p *Path) backoff() shm.Backoff { return shm.Backoff{Pace: p.pace, KeepsProcessor: p.keepsCore} }

// checkStall is for a wait in the middle of an operation, which can no longer go to the sidecar. It returns the
// reason to stop waiting, if there is one. `stalled` looks at the peer's progress once more, since a peer that has left may
// have done its part after the caller's last look.
func (p *Path) checkStall(peer int, backoff *shm.Backoff, stalled func() bool) *fault.Error {
	if backoff.Ticked() {
		p.owner.CheckInterrupt()
		if p.peer(peer).Left.Load() && stalled() {
			return leftInTheMiddle(peer)
		}
		if timeout := p.owner.Timeout(); timeout != 0 && backoff.Waited() > timeout && stalled() {
			return fault.New(fault.Timeout, "it timed out after %v: rank %d called it, but has stopped in the middle", timeout, peer)
		}
	}
	return p.failure.Load()
}

func leftInTheMiddle(peer int) *fault.Error {
	return fault.New(fault.PeerLost, "rank %d exited or freed the communicator in the middle of it", peer)
}

func copyFailure(err error) *fault.Error {
	return fault.New(fault.Arg, "cannot copy a buffer: %v", err)
}
