package hostpath

// From which lengths the peers read a rank's input where it lies.
//
// That saves a copy, but leaves the input in the readers' caches. A program writes its input anew before each call, and each of its
// stores must then take a line back from another core. For data that fits a core's own cache, this costs more than a copy of whole lines
// into shared memory. The lengths here are where the two ways meet in the _rewritten rows of bench/host.c.

import (
	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/shm"
)

const (
	// leastZeroCopy and leastDirectBlock are the least that leastInPlace gives, the second for a v collective, and for an alltoall to run as one.
	leastZeroCopy, leastDirectBlock = 16 << 10, 256 << 10
	// leastMappedEager is for an eager send from commsvc_alloc memory, during an exchange.
	leastMappedEager = 32 << 10
)

// leastInPlace returns the length for a collective's block. It is the same on all ranks.
func (p *Path) leastInPlace(kind collectives.Kind) uint64 {
	switch {
	// The readers of these copy all the time, so the chunks that the others show meanwhile cost little.
	case kind == collectives.Gatherv || kind == collectives.Allgatherv:
		return 4 << 20
	case kind == collectives.Scatterv:
		return 2 * leastDirectBlock
	case kind.Varies():
		return leastDirectBlock
	case kind == collectives.Allreduce && (p.size == 2 || p.pace != shm.Roomy):
		return directSlice + 1
	}
	return leastZeroCopy
}

// proposesEagerLocked reports whether an eager send had better wait in its buffer. In an exchange the rank waits for its peer anyway, and both
// have copying to do. Cross-memory attach would cost more than it saves.
func (p *Path) proposesEagerLocked(r *Request) bool {
	if r.Bytes < leastMappedEager || r.Blocks || p.posted.length == 0 || p.stages(&r.End) || !p.isLocal(r.Peer) {
		return false
	}
	_, shared := p.shareIfLong(&r.End)
	return shared
}
