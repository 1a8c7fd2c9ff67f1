package hostpath

// Zero-copy: if every rank's buffers are from commsvc_alloc, the ranks map and read each other's buffers, and need no
// chunk buffers. No rank writes another's memory, so a rank that fails can have its buffers back at once.
//
// Cost: that of one-shot or two-shot without the copy of the input, plus one step at the end. A buffer's first use takes
// one more, in which the ranks learn whether all could map it.

import (
	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/collectives/path"
	"github.com/commsvc/commsvc/internal/layout"
	"github.com/commsvc/commsvc/shm"
)

const (
	// directSlice is how much a rank reduces in one step, straight into its output.
	directSlice = 256 << 10
	// From leastBuffered, not even half of the data stays in the caches. A rank then reduces into its chunk buffer, a
	// bufferedSlice at a time, which leaves room in the second-level cache for the next inputs.
	leastBuffered = 12 << 20
	bufferedSlice = 32 << 10
)

// share returns where the peers can read the collective's buffers, if they can read all that they need.
func (p *Path) share(c *collective, buffers [2]*collectives.Buffer) (places [2]layout.PeerBuffer, shared bool) {
	kind := c.call.Kind
	// In place, a result replaces input that the others are still reading, except in these.
	safe := kind == collectives.Allreduce || kind == collectives.Allgather || kind == collectives.Gather
	if c.route.Why = path.HostSmall; c.length < p.leastInPlace(kind) {
		return places, false
	}
	if c.route.Why = path.HostInPlace; !safe && collectives.Overlap(buffers[collectives.Send], buffers[collectives.Recv]) {
		return places, false
	}
	c.route.Why = path.HostPrivate
	for side, b := range buffers {
		if b.Extent == 0 || collectives.Side(side) == collectives.Recv && kind != collectives.Allreduce {
			continue
		}
		if places[side], shared = p.owner.Share(b.Addr, b.Extent); !shared {
			return places, false
		}
	}
	c.route.Why = path.HostPeerPrivate
	return places, true
}

// countSharers returns how many ranks have offered their buffers in the step in which they agreed.
func (s *collectiveState) countSharers(c *collective) (count int) {
	for rank := 0; rank < s.path.size && c.length >= leastZeroCopy; rank++ {
		if s.lastHeader(rank).Shared {
			count++
		}
	}
	return count
}

// isMapped gives the rank's StepHeader.Mapped.
func (s *collectiveState) isMapped(c *collective) bool {
	for _, place := range c.peerBuffers {
		if place.Region != 0 && !s.mappedByAll[place.Region] {
			return false
		}
	}
	return !s.mappings.evicted
}

// mapBuffers reports whether every rank has mapped its peers' buffers. They must know that before any of them writes its
// output, which in place is the input that a staged run would need.
func (s *collectiveState) mapBuffers(c *collective) bool {
	all := func(holds func(*layout.StepHeader) bool) bool {
		for rank := range s.path.size {
			if !holds(s.lastHeader(rank)) {
				return false
			}
		}
		return true
	}
	mapped := func(h *layout.StepHeader) bool { return h.Mapped }
	err := s.findBuffers(c)
	if all(mapped) {
		return true
	}
	header := s.nextHeader(s.path.rank)
	header.Shared, header.Mapped, s.mappings.evicted = err == nil, !s.mappings.evicted, false
	if !s.barrier() {
		return false
	}
	if !all(mapped) || len(s.mappedByAll) >= mostMappings {
		clear(s.mappedByAll)
	}
	if !all(func(h *layout.StepHeader) bool { return h.Shared }) {
		c.route.Why, c.given = path.HostUnmapped, Given{}
		return false
	}
	for _, place := range c.peerBuffers {
		s.mappedByAll[place.Region] = true
	}
	return true
}

// findBuffers fills in s.buffers.
func (s *collectiveState) findBuffers(c *collective) (err error) {
	p := s.path
	s.mappings.release()
	for rank := range p.size {
		s.buffers[rank] = c.addrs
		for side, place := range s.lastHeader(rank).Buffers {
			if rank != p.rank && place.Region != 0 && err == nil {
				s.buffers[rank][side], err = s.mappings.find(p.owner, rank, place, c.length*c.widest)
			}
		}
	}
	return err
}

// runZeroCopy ends with a step that holds every rank until its buffers have been read.
func (s *collectiveState) runZeroCopy(c *collective) {
	if c.call.Kind == collectives.Allreduce {
		s.twoShotZeroCopy(c)
	} else {
		c.touchOutput(0, c.length)
		s.oneShot(c, 0, c.length, func(rank int, index uint64) uintptr {
			return s.buffers[rank][collectives.Send] + uintptr(index*c.length)
		})
	}
	s.barrier()
}

// twoShotZeroCopy goes chunk by chunk, so that a slice is still in its rank's cache when the others come for it.
func (s *collectiveState) twoShotZeroCopy(c *collective) {
	p := s.path
	chunk := directSlice * uint64(p.size)
	// Buffering lets even the rank's own slice be written past the caches. It takes more steps, which shared cores
	// cannot afford.
	buffered := c.length >= leastBuffered && p.pace == shm.Roomy
	if buffered {
		chunk = bufferedSlice * uint64(p.size)
	}
	for offset := uint64(0); offset < c.length && s.failure == nil; offset += chunk {
		bytes := min(chunk, c.length-offset)
		own := p.slice(p.rank, bytes)
		for rank := range s.from {
			s.from[rank] = s.buffers[rank][collectives.Send] + uintptr(offset+own.Offset)
		}
		if s.to[0] = c.addrs[collectives.Recv] + uintptr(offset+own.Offset); buffered {
			s.to[0] = s.nextChunk(false)
		}
		if c.combiner.Combine(s.from, s.to[:1], own.Bytes); buffered {
			c.deliver(offset+own.Offset, s.to[0], own.Bytes, s.from[p.rank]+uintptr(chunk))
		}
		for i, going := 1, s.barrier(); going && i < p.size; i++ {
			rank := (p.rank + i) % p.size
			its := p.slice(rank, bytes)
			from := s.buffers[rank][collectives.Recv] + uintptr(offset+its.Offset)
			if buffered {
				from = s.lastChunk(rank, false)
			}
			c.deliver(offset+its.Offset, from, its.Bytes, s.from[rank]+uintptr(chunk))
		}
	}
}
