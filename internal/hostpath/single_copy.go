package hostpath

// Single copy: the receiver of a proposed message reads the sender's buffer itself, and the sender has nothing to do. That
// is a plain copy if the two share a process or the buffer is from commsvc_alloc. Otherwise it is cross-memory attach
// (process_vm_readv), which ptrace rules, seccomp or a PID namespace may refuse. Whatever goes wrong, the message then
// takes the pipeline, where a bad address is the error of the rank that has passed it.
//
// Cost: one round trip and one copy. Cross-memory attach pins each page, and adds a system call, which short messages from
// one source share.

import (
	"math/rand/v2"
	"os"

	"github.com/commsvc/commsvc/internal/layout"
	"github.com/commsvc/commsvc/shm"
)

const (
	// leastSingleCopy is the length from which a single copy is worth setting up.
	leastSingleCopy = 16 << 10
	// mostCached is about the size of a core's own cache.
	mostCached = 2 << 20
	// pullChunk is how much the receiver reads before it attends to its other requests.
	pullChunk = 1 << 20
	// Up to so many messages share a system call, if they are no longer than this in all. Beyond that the call hardly counts.
	mostBatched, mostBatchedBytes = 16, 512 << 10
)

// token tells this process from every other.
var token = []uint64{rand.Uint64()}

func thisProcess() layout.Process {
	return layout.Process{PID: int64(os.Getpid()), Token: token[0], TokenAddr: uint64(shm.AddressOf(token))}
}

// attach says whether cross-memory attach reaches a peer.
type attach uint8

const (
	untried attach = iota
	allowed
	refused
)

// canAttach reports whether this process can read another's memory.
func canAttach(peer *layout.Process) bool {
	found := make([]uint64, 1)
	err := shm.CopyFromProcess(int(peer.PID), shm.AddressOf(found), uintptr(peer.TokenAddr), uint64(shm.SizeOf[uint64]()))
	return err == nil && found[0] == peer.Token
}

func (in *inbound) canAttach(peer *layout.Process) bool {
	if in.attach == untried {
		if in.attach = refused; canAttach(peer) {
			in.attach = allowed
		}
	}
	return in.attach == allowed
}

// stages reports whether an end rules out a single copy.
func (p *Path) stages(e *End) bool { return p.alwaysStages || e.WithGaps != nil }

// shareIfLong is Owner.Share for a send that is worth a single copy.
func (p *Path) shareIfLong(e *End) (_ layout.PeerBuffer, shared bool) {
	if e.Bytes < leastSingleCopy {
		return layout.PeerBuffer{}, false
	}
	return p.owner.Share(e.Addr, e.Bytes)
}

func (p *Path) hasOwnCore() bool { return p.pace == shm.Roomy && p.keepsCore }

// pipelinePays reports whether two overlapped copies beat cross-memory attach, although the sender may have other work. They
// do for data that is not in the caches, if each rank has a core, and this one is not also copying in the other direction.
func (p *Path) pipelinePays() bool {
	return p.hasOwnCore() && p.outgoing.length == 0 && p.incomingOutgrowsCache()
}

func (p *Path) incomingOutgrowsCache() bool {
	var bytes uint64
	for r := p.incoming.first; r != nil && bytes <= mostCached; r = r.next {
		bytes += r.Found.Bytes
	}
	return bytes > mostCached
}

// chooseMethodLocked decides how an accepted message moves.
func (p *Path) chooseMethodLocked(r *Request, in *inbound) {
	source, bytes := int(r.Found.Peer), r.Found.Bytes
	sender := p.peer(source)
	rendezvous := in.ring.Envelopes[r.position%layout.RingEnvelopes].Rendezvous()
	r.source = uintptr(rendezvous.Addr)
	switch {
	case bytes == 0:
		r.method = mappedRead
	case rendezvous.Addr == 0 || p.stages(&r.End):
	case sender.Process.Token == token[0]:
		r.method = mappedRead
	case rendezvous.Shared.Region != 0:
		if p.incoming.length == 1 {
			p.mappings.release()
		}
		var err error
		if r.source, err = p.mappings.find(p.owner, source, rendezvous.Shared, bytes); err == nil {
			r.method = mappedRead
		}
	case bytes < leastSingleCopy && sender.Pollers.Load() > 0, p.pipelinePays() && (bytes > mostCached || sender.Pollers.Load() > 0):
	case in.canAttach(&sender.Process):
		r.method = crossMemRead
	}
	if r.method == undecided {
		p.requestLocked(r, in)
	}
}

// pullLocked reads the next chunk of the sender's buffer, and reports whether that has got the receive any further.
func (p *Path) pullLocked(r *Request, in *inbound) (progress bool) {
	if progress = r.moved < r.Found.Bytes; progress && p.readLocked(r, in) != nil {
		p.requestLocked(r, in)
		return true
	}
	// If the sender has withdrawn the message, it has failed, and this rank is about to hear of that.
	if r.moved < r.Found.Bytes || !in.ring.Decide(r.position, layout.Accepted, layout.Pulled) {
		return progress
	}
	p.peer(int(r.Found.Peer)).Doorbell.Nudge()
	p.finishLocked(r, Done)
	return true
}

func (p *Path) readLocked(r *Request, in *inbound) (err error) {
	// The copy may outlast a peer's patience, and the progress thread could do nothing about that.
	p.self.Pollers.Add(1)
	defer p.self.Pollers.Add(-1)
	to, from, bytes := r.Addr+uintptr(r.moved), r.source+uintptr(r.moved), min(r.Found.Bytes-r.moved, pullChunk)
	switch pid := int(p.peer(int(r.Found.Peer)).Process.PID); {
	case r.method == mappedRead && p.incomingOutgrowsCache():
		err = shm.Copy(to, from, bytes)
	case r.method == mappedRead:
		err = shm.Guard(func() { shm.MoveBlock(to, from, bytes) })
	case p.readBatchLocked(r, in, pid):
		return nil
	default:
		err = shm.CopyFromProcess(pid, to, from, bytes)
	}
	if err == nil {
		r.moved += bytes
		in.ring.Pulled.Add(bytes)
	}
	return err
}

// readBatchLocked reads a whole message together with the next ones from its source, and reports whether it has. After a failure
// they are read one by one, which shows whose fault it is.
func (p *Path) readBatchLocked(first *Request, in *inbound, pid int) bool {
	var batch [mostBatched]*Request
	var to, from [mostBatched]shm.Range
	var count int
	var bytes uint64
	for r := first; r != nil && count < mostBatched; r = r.next {
		if r.Found.Peer != first.Found.Peer {
			continue
		}
		if bytes+r.Found.Bytes > mostBatchedBytes {
			break
		}
		if r.method == undecided {
			p.chooseMethodLocked(r, in)
		}
		if r.method != crossMemRead {
			break
		}
		batch[count], to[count], from[count] = r, shm.Range{Addr: r.Addr, Bytes: uintptr(r.Found.Bytes)}, shm.Range{Addr: r.source, Bytes: uintptr(r.Found.Bytes)}
		count, bytes = count+1, bytes+r.Found.Bytes
	}
	if count < 2 || shm.CopyRangesFromProcess(pid, to[:count], from[:count]) != nil {
		return false
	}
	for _, r := range batch[:count] {
		r.moved = r.Found.Bytes
	}
	in.ring.Pulled.Add(bytes)
	return true
}
