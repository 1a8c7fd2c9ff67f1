package hostpath

// The v collectives, whose blocks each have their own length, and a long alltoall, as a one-shot: every rank shows a chunk of
// each input block that another rank needs, and computes that chunk of its own output. A rank with long blocks shows only where they are,
// if all its peers can read its memory. Should a read still fail, as of pinned memory it may, the blocks are shown after all.
//
// Cost: one step for each chunk of the longest block that is shown, and one more if any rank's memory is read directly.
//
// The two ends of each block must agree on its length. Comparing all ranks' tables would take p² reads on each of p ranks.
// Instead every rank adds up a hash of each block that it gives, less a hash of each that it takes, and the ranks' sums
// must cancel. The hash is one-to-one, so a single difference always shows. The sidecar then says what it is.

import (
	"slices"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/collectives/path"
	"github.com/commsvc/commsvc/internal/layout"
	"github.com/commsvc/commsvc/shm"
)

// Tables holds the counts and displacements of a v collective as the program has passed them, by side. A rank may pass
// anything for those that it does not use.
type Tables struct{ Counts, Displs [2][]uint64 }

// used returns a copy of the tables that a call reads.
func (t *Tables) used(g *Given, rank, size int) (used Tables) {
	for side := collectives.Send; side <= collectives.Recv; side++ {
		inPlace := g.Call.Kind == collectives.Alltoallv && side == collectives.Send && g.Addrs[side] == collectives.InPlace
		if g.Call.Listed(side, rank, size) && !inPlace {
			used.Counts[side], used.Displs[side] = slices.Clone(t.Counts[side]), slices.Clone(t.Displs[side])
		}
	}
	return used
}

// within reports whether other tables have the same values wherever these have any.
func (t *Tables) within(other *Tables) bool {
	for side, counts := range t.Counts {
		if counts != nil && (!slices.Equal(counts, other.Counts[side]) || !slices.Equal(t.Displs[side], other.Displs[side])) {
			return false
		}
	}
	return true
}

// varying is what a prepared v collective has besides.
type varying struct {
	tables  [2]collectives.Blocks // by side
	extents [2]uint64             // likewise
	// shown lists the input blocks that other ranks read. The longest of those has so many bytes.
	shown    []int
	longest  uint64
	checksum uint64
	// attachedBy is what the rank's Readers was when the call was prepared.
	attachedBy uint64
}

// reader is a rank that reads one of this rank's input blocks.
type reader struct{ rank, block int }

// readersOf lists who reads a rank's input, in the order of its blocks.
func readersOf(call collectives.Call, rank, size int) (readers []reader) {
	for _, step := range call.Plan(size) {
		for i, from := range step.From {
			destinations := step.To
			if step.Action == collectives.Exchange {
				destinations = step.To[i : i+1]
			}
			for j := 0; j < len(destinations) && from.Rank == rank; j++ {
				readers = append(readers, reader{destinations[j].Rank, from.Index})
			}
		}
	}
	slices.SortFunc(readers, func(a, b reader) int { return a.block - b.block })
	return readers
}

// blockHash is one-to-one in the length. It is the finalizer of SplitMix64.
func blockHash(from, to int, bytes uint64) uint64 {
	x := bytes<<12 ^ uint64(from*layout.MostHostRanks+to)
	x = (x ^ x>>30) * 0xbf58476d1ce4e5b9
	x = (x ^ x>>27) * 0x94d049bb133111eb
	return x ^ x>>31
}

func (s *collectiveState) prepareVarying(c *collective, buffers [2]*collectives.Buffer, readers []reader) {
	p, v := s.path, &c.varying
	in, out := buffers[collectives.Send], buffers[collectives.Recv]
	v.tables, c.call.Count, c.chunk = [2]collectives.Blocks{in.Blocks, out.Blocks}, 0, layout.ChunkBytes/c.widest&^63
	if out.Blocks.Count == 0 {
		c.plan = nil // the output stays in place
	}
	for _, r := range readers {
		bytes := in.Blocks.At(r.block).Bytes
		if r.rank != p.rank || c.plan != nil {
			v.checksum += blockHash(p.rank, r.rank, bytes)
		}
		if r.rank != p.rank && (len(v.shown) == 0 || v.shown[len(v.shown)-1] != r.block) {
			v.shown, v.longest = append(v.shown, r.block), max(v.longest, bytes)
		}
	}
	for _, step := range c.plan {
		for _, from := range step.From {
			v.checksum -= blockHash(from.Rank, p.rank, out.Blocks.At(step.To[0].Index).Bytes)
		}
	}
	inBytes, longestIn, _ := in.Blocks.Measure()
	outBytes, longestOut, _ := out.Blocks.Measure()
	c.bytes, c.length, v.attachedBy = max(inBytes, outBytes), max(longestIn, longestOut), p.self.Readers.Load()
	v.extents = [2]uint64{in.Extent, out.Extent}

	// In place, an all-to-all overwrites input that the others are still reading. A reduction needs its operands mapped.
	switch {
	case v.longest < p.leastInPlace(c.call.Kind):
		c.route.Why = path.HostSmall
	case c.call.Kind.Wide(collectives.Send) && c.call.Kind.Wide(collectives.Recv) && in.Addr == out.Addr:
		c.route.Why = path.HostInPlace
	case c.call.Kind.Reduces() || p.alwaysStages:
		c.route.Why = path.HostVaryingReduction
	default:
		c.route.Why = path.HostPrivate
		if c.peerBuffers[collectives.Send], c.shared = p.owner.Share(in.Addr, in.Extent); !c.shared && v.attachedBy|1<<p.rank == p.local {
			c.peerBuffers[collectives.Send], c.shared = layout.PeerBuffer{Offset: uint64(in.Addr)}, true
		}
	}
}

// offerVarying fills in the rank's header and chunk for the first step.
func (s *collectiveState) offerVarying(c *collective) {
	v, header := &c.varying, s.nextHeader(s.path.rank)
	header.Shape, header.Length, header.Checksum, header.Shared = c.shape, v.longest, v.checksum, c.shared
	if c.shared {
		header.Buffers = c.peerBuffers
		offsets := s.path.area.ChunkWords(s.path.rank, s.count)
		for _, block := range v.shown {
			offsets[block] = v.tables[collectives.Send].At(block).Offset
		}
	} else {
		s.showVarying(c, 0)
	}
	// A buffer that has gone since the call was prepared must fault before the offer.
	for side, extent := range c.extents {
		if extent > 0 {
			shm.Touch(c.addrs[side]+uintptr(extent-1), 1, false)
		}
	}
}

// place returns where the blocks of a rank lie in its chunk buffer, given the length of its longest.
func (c *collective) place(longest uint64) (stride uint64, inline bool) {
	return min(longest, c.chunk), longest*c.widest <= layout.InlineBytes
}

// showVarying copies a chunk of each block that others read into the rank's chunk buffer.
func (s *collectiveState) showVarying(c *collective, offset uint64) {
	stride, inline := c.place(c.longest)
	chunk := s.nextChunk(inline)
	for _, block := range c.shown {
		part := c.tables[collectives.Send].At(block).Within(collectives.Span{Offset: offset, Bytes: c.chunk})
		shm.Move(chunk+uintptr(uint64(block)*stride), c.addrs[collectives.Send]+uintptr(part.Offset), part.Bytes)
	}
}

// runVarying follows the step in which the ranks have agreed on the call. It returns false if they disagree on a length.
func (s *collectiveState) runVarying(c *collective) (agreed bool) {
	p := s.path
	var checksum, direct uint64
	for rank := range p.size {
		longest, sum, shared := c.longest, c.checksum, c.shared
		if rank != p.rank {
			header := s.lastHeader(rank)
			longest, sum, shared = header.Length, header.Checksum, header.Shared
		}
		if checksum, s.longest[rank] = checksum+sum, longest; shared {
			direct |= 1 << rank
		} else if longest >= leastDirectBlock && rank != p.rank {
			s.tryAttach(rank)
		}
	}
	if checksum != 0 {
		return false
	}
	if direct == 0 {
		s.moveChunks(c, p.local, 1<<p.rank)
	} else {
		s.runDirect(c, direct)
	}
	return true
}

// runDirect is for a call in which the ranks in a mask have shown only where their blocks are.
func (s *collectiveState) runDirect(c *collective, direct uint64) {
	p, own := s.path, uint64(1)<<s.path.rank
	s.locateDirectBlocks(c, direct&^own)
	// The chunks come first, since a rank that is in place must show all its input before other blocks overwrite it.
	s.moveChunks(c, p.local&^direct, 0)
	if c.route.Direct = c.shared; s.failure != nil {
		return
	}
	// This barrier holds each rank until its input has been read, and tells all whether some read has failed. The rank's own
	// block holds up no peer.
	s.nextHeader(p.rank).Shared = s.readDirectBlocks(c, direct&^own)
	s.arrive()
	if err := shm.Guard(func() { s.computeVarying(c, collectives.Span{Bytes: c.length}, own) }); err != nil {
		s.failure = copyFailure(err)
	}
	retry := false
	for rank, going := 0, s.awaitArrivals(); going && rank < p.size; rank++ {
		retry = retry || !s.lastHeader(rank).Shared
	}
	if retry {
		if c.shared {
			c.route.Direct, c.shared = false, false // also when the call is repeated
			s.showVarying(c, 0)
		}
		if s.barrier() {
			s.moveChunks(c, direct, 0)
		}
	}
}

// moveChunks moves the blocks of the ranks in a mask, whose first chunks have been shown. `own` is the rank's bit if it is to
// move its own block too.
func (s *collectiveState) moveChunks(c *collective, ranks, own uint64) {
	p := s.path
	var longest uint64
	for rank := range p.size {
		longest = max(longest, s.longest[rank]*(ranks>>rank&1))
	}
	sources := ranks&^(1<<p.rank) | own
	for offset := uint64(0); ; {
		if longest-offset <= c.chunk {
			// The rank's own block may be longer than any that is shown.
			s.computeVarying(c, collectives.Span{Offset: offset, Bytes: c.length}, sources)
			return
		}
		s.computeVarying(c, collectives.Span{Offset: offset, Bytes: c.chunk}, sources)
		if offset += c.chunk; ranks>>p.rank&1 != 0 {
			s.showVarying(c, offset)
		}
		if !s.barrier() {
			return
		}
	}
}

// computeVarying computes a piece of each output block that comes from the ranks in a mask.
func (s *collectiveState) computeVarying(c *collective, piece collectives.Span, sources uint64) {
	for i := range c.plan {
		step := &c.plan[i]
		part := c.tables[collectives.Recv].At(step.To[0].Index).Within(piece)
		if part.Bytes == 0 || sources>>step.From[0].Rank&1 == 0 {
			continue
		}
		from := s.from[:len(step.From)]
		for j, block := range step.From {
			if block.Rank == s.path.rank {
				from[j] = c.addrs[collectives.Send] + uintptr(c.tables[collectives.Send].At(block.Index).Offset+piece.Offset)
			} else {
				stride, inline := c.place(s.longest[block.Rank])
				from[j] = s.lastChunk(block.Rank, inline) + uintptr(uint64(block.Index)*stride)
			}
		}
		if s.to[0] = c.addrs[collectives.Recv] + uintptr(part.Offset); step.Action == collectives.Combine {
			// A bad address could not be caught in the reduction, which is C code.
			shm.Touch(from[s.path.rank], part.Bytes, false)
			shm.Touch(s.to[0], part.Bytes, true)
			c.combiner.Combine(from, s.to[:1], part.Bytes)
		} else if s.to[0] != from[0] {
			shm.MoveBlock(s.to[0], from[0], part.Bytes)
		}
	}
}

// tryAttach finds out, once, whether this rank can read a peer's memory. If so, the peer can rely on that from its next call.
func (s *collectiveState) tryAttach(rank int) {
	if peer := s.path.peer(rank); s.tried>>rank&1 == 0 {
		if s.tried |= 1 << rank; canAttach(&peer.Process) {
			peer.Readers.Or(1 << s.path.rank)
		}
	}
}

// locateDirectBlocks notes where the ranks in a mask have their blocks for this rank, before later steps overwrite that.
func (s *collectiveState) locateDirectBlocks(c *collective, ranks uint64) {
	for i := 0; i < len(c.plan) && ranks != 0; i++ {
		if block := c.plan[i].From[0]; ranks>>block.Rank&1 != 0 {
			s.places[block.Rank] = s.lastHeader(block.Rank).Buffers[collectives.Send]
			s.places[block.Rank].Offset += s.path.area.ChunkWords(block.Rank, s.count-1)[block.Index]
		}
	}
}

// readDirectBlocks copies those blocks straight from the ranks' inputs, and reports whether it could.
func (s *collectiveState) readDirectBlocks(c *collective, ranks uint64) bool {
	s.mappings.release()
	for i := range c.plan {
		// Ranks begin with different sources, so that they do not all contend for one process's page tables.
		step := &c.plan[(i+s.path.rank)%len(c.plan)]
		rank, to := step.From[0].Rank, c.tables[collectives.Recv].At(step.To[0].Index)
		if ranks>>rank&1 != 0 && to.Bytes > 0 && s.read(c.addrs[collectives.Recv]+uintptr(to.Offset), rank, to.Bytes) != nil {
			return false
		}
	}
	return true
}

func (s *collectiveState) read(to uintptr, rank int, bytes uint64) (err error) {
	place := s.places[rank]
	if place.Region != 0 {
		from, err := s.mappings.find(s.path.owner, rank, place, bytes)
		if err == nil {
			shm.MoveBlock(to, from, bytes)
		}
		return err
	}
	for moved := uint64(0); moved < bytes && err == nil; moved += pullChunk {
		err = shm.CopyFromProcess(int(s.path.peer(rank).Process.PID), to+uintptr(moved), uintptr(place.Offset+moved), min(bytes-moved, pullChunk))
	}
	return err
}
