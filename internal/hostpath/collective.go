package hostpath

import (
	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/collectives/path"
	"github.com/commsvc/commsvc/internal/engine"
	"github.com/commsvc/commsvc/internal/layout"
	"github.com/commsvc/commsvc/shm"
)

// Given is a collective on a built-in datatype as the program has called it, before any check.
type Given struct {
	Call   collectives.Call
	Addrs  [2]uintptr // by side
	Tables Tables
}

func (g *Given) is(call *collectives.Call, send, recv uintptr) bool {
	return g.Addrs[collectives.Send] == send && g.Addrs[collectives.Recv] == recv && sameCall(&g.Call, call)
}

// sameCall is ==, but several times quicker on fields that have just been written.
func sameCall(a, b *collectives.Call) bool {
	return a.Count == b.Count && a.Kind == b.Kind && a.Type == b.Type && a.Op == b.Op && a.Root == b.Root
}

// collectiveState is what a rank keeps between collectives. Path.collecting guards it.
type collectiveState struct {
	steps
	// recent holds the last few calls, so that a loop need not check and prepare its calls again.
	recent [4]collective
	oldest int
	plans  map[collectives.Call]*plan // by Kind and Root
	// from and to have room for the operands of a reduction.
	from, to []uintptr

	mappings peerMappings
	// mappedByAll has regions of this rank's that every peer has mapped.
	mappedByAll map[uint32]bool
	// buffers has every rank's buffers, by side, during a zero-copy collective.
	buffers [][2]uintptr
	// During a v collective, these have each rank's StepHeader.Length, and the place of its block for this rank.
	longest []uint64
	places  []layout.PeerBuffer
	// tried has a bit for each rank that tryAttach has tried.
	tried uint64
}

// plan is a rank's part of the plan of a collective.
type plan struct {
	// steps write the rank's output. readers, in the order of their blocks, read its input.
	steps   []collectives.Step
	readers []reader
}

// collective is a call that has been checked and prepared.
type collective struct {
	given  Given // zero if the call is not to be repeated
	call   collectives.Call
	shape  layout.Shape
	addrs  [2]uintptr // by side
	blocks [2]uint64  // likewise
	length uint64     // of a block, or of the longest
	bytes  uint64     // of the longer buffer
	chunk  uint64     // the bytes of each block that one step takes
	widest uint64     // the most blocks in any rank's input

	copies denseCopies
	// resolved has the buffers, if the ranks span nodes.
	resolved *[2]collectives.Buffer

	varies      bool // it takes the steps of a v collective
	inline      bool // all data fits the headers
	oneStep     bool // a one-shot all-reduce whose inputs are all in the first step
	twoShot     bool
	chained     bool // in place of the two-shot
	nonTemporal bool // the output is written past the caches
	// shared says that the peers can map the buffers. That holds as long as Owner.Frees returns `frees`.
	shared      bool
	peerBuffers [2]layout.PeerBuffer
	frees       uint64

	plan     []collectives.Step
	combiner engine.Combiner
	route    Route
	varying
}

// Collective is a call that has been resolved, and whose buffers are host memory that passes TakesShape.
type Collective struct {
	Call    collectives.Call
	Buffers [2]*collectives.Buffer // by side
	// Given is zero unless Repeat may be given this call.
	Given Given
	// IsRun says that this is a run of a persistent collective, whose Request has the recording's Sequence.
	IsRun bool
}

func (c *Collective) route() Route {
	return Route{Kind: c.Call.Kind, Has: [2]bool{c.Buffers[collectives.Send].Extent > 0, c.Buffers[collectives.Recv].Extent > 0}}
}

func labelOf(call collectives.Call, sequence uint64) string {
	return (&layout.Description{Call: call, Sequence: sequence}).Label()
}

// Repeat runs a blocking collective, if Run was given the same call a moment ago. Unless it is done, the call has had no
// effect that the caller need know of. Only a v collective needs tables.
func (p *Path) Repeat(call *collectives.Call, send, recv uintptr, tables *Tables) (done bool, _ error) {
	if call.Kind == 0 || !p.collecting.TryLock() {
		return false, nil
	}
	defer p.collecting.Unlock()
	s := &p.collectives
	for i := range s.recent {
		if c := &s.recent[i]; c.given.is(call, send, recv) && !p.deferring.Load() && p.mayCollect(nil) && p.stillHolds(c, tables) {
			return p.runBlocking(c)
		}
	}
	return false, nil
}

// stillHolds reports whether preparing a call again would give the same result.
func (p *Path) stillHolds(c *collective, tables *Tables) bool {
	if c.call.Kind.Varies() && (tables == nil || !c.given.Tables.within(tables)) || c.longest >= leastDirectBlock && c.attachedBy != p.self.Readers.Load() {
		return false
	}
	return !c.shared || c.frees == p.owner.Frees()
}

// Run runs a blocking collective for which path.Choose has chosen this path. Unless it is done, the call must go to the sidecar.
// Otherwise Run sets its sequence number.
func (p *Path) Run(c *Collective, sequence *uint64) (done bool, err error) {
	if p.deferring.Load() || p.inBackground.Load() {
		p.awaitCollecting(nil)
	} else if !p.collecting.TryLock() {
		return false, nil
	}
	defer p.collecting.Unlock()
	if p.deferring.Load() {
		p.runDeferred(nil)
	}
	if !p.mayCollect(c) {
		return false, nil
	}
	next := p.sequences.Collectives.Load() + 1
	if done, err = p.runBlocking(p.collectives.prepare(c)); done {
		*sequence = next
	}
	return done, err
}

// mayCollect reports whether the rank's next collective can take the path. That is nil if it has done so before.
func (p *Path) mayCollect(c *Collective) bool {
	// In place, a result that shifts would overwrite the input of a later chunk.
	if c != nil && c.Call.Kind.Varies() && c.Call.Shifts(c.Buffers[0], c.Buffers[1]) {
		return false
	}
	// The rank may have withdrawn it already.
	return p.Usable() && p.self.LastSubmitted.Load() <= p.sequences.Collectives.Load()
}

// runBlocking gives a collective the next number if it is done.
func (p *Path) runBlocking(c *collective) (done bool, err error) {
	sequence := p.sequences.Collectives.Load() + 1
	if !p.allLocal {
		return p.runAcrossNodes(c, sequence)
	}
	done = p.collectives.execute(c, turn{sequence: sequence})
	if p.collectives.failure != nil {
		done, err = true, p.owner.Report(labelOf(c.call, sequence))
	}
	if done {
		p.sequences.Collectives.Store(sequence)
		p.mu.Lock()
		p.countLocked(&c.route, p.recordCollectiveLocked(&c.route, sequence, c.bytes), c.bytes)
		p.mu.Unlock()
	}
	return done, err
}

func (s *collectiveState) prepare(resolved *Collective) *collective {
	p, call, buffers, given := s.path, resolved.Call, resolved.Buffers, &resolved.Given
	s.oldest = (s.oldest + 1) % len(s.recent)
	c := &s.recent[s.oldest]
	*c = collective{call: call.Essence(), shape: layout.ShapeOf(call), length: call.BlockBytes(), combiner: engine.CombinerOf(call), route: resolved.route()}
	buffers = c.copies.replace(buffers)
	for side, b := range buffers {
		if b.Extent > 0 {
			c.addrs[side], c.blocks[side] = b.Addr, uint64(b.Blocks.Count)
		}
	}
	if !p.allLocal {
		c.given.Call, c.given.Addrs, c.bytes, c.route.Why = given.Call, given.Addrs, c.length, path.HostInternode
		c.resolved = &[2]collectives.Buffer{*buffers[0], *buffers[1]}
		return c
	}
	c.widest = max(1, c.call.Blocks(collectives.Send, int(c.call.Root), p.size))
	plan := s.planFor(c.call)
	// Every block of an alltoall has one reader, which had better read a long one where it lies.
	if c.varies = call.Kind.Varies(); call.Kind == collectives.Alltoall && c.length >= leastDirectBlock {
		c.varies, c.shape = true, c.shape|layout.AsIfVarying
	}
	if c.plan, c.frees = plan.steps, p.owner.Frees(); c.varies {
		if s.prepareVarying(c, buffers, plan.readers); given.Call.Kind != 0 {
			c.given = Given{given.Call, given.Addrs, given.Tables.used(given, p.rank, p.size)}
		}
		return c
	}
	c.bytes = c.length * max(c.blocks[0], c.blocks[1])
	c.chunk = min(c.length, layout.ChunkBytes/c.widest&^63)
	c.inline = c.length*c.widest <= layout.InlineBytes
	if c.twoShot = c.call.Kind == collectives.Allreduce && p.twoShotPays(c.length); c.twoShot {
		c.chunk, c.chained = evenChunk(c.length), p.chainPays(c)
	}
	c.oneStep = c.call.Kind == collectives.Allreduce && !c.twoShot && c.length > 0 && c.length < leastZeroCopy
	c.nonTemporal = p.outgrowsCaches(c)
	// A repeat skips the check of the buffers. That is safe where the offer touches all of them that are not ours.
	if c.peerBuffers, c.shared = p.share(c, buffers); c.length == c.chunk || c.shared {
		c.given.Call, c.given.Addrs = given.Call, given.Addrs
	}
	return c
}

func (s *collectiveState) planFor(call collectives.Call) *plan {
	p, shape := s.path, collectives.Call{Kind: call.Kind, Root: call.Root}
	if known := s.plans[shape]; known != nil {
		return known
	}
	if s.plans == nil {
		s.plans, s.buffers, s.longest = map[collectives.Call]*plan{}, make([][2]uintptr, p.size), make([]uint64, p.size)
		s.mappedByAll = map[uint32]bool{}
		s.from, s.to, s.places = make([]uintptr, p.size), make([]uintptr, p.size), make([]layout.PeerBuffer, p.size)
	}
	own := &plan{steps: shape.PlanFor(p.rank, p.size)}
	if shape.Kind.Varies() || shape.Kind == collectives.Alltoall {
		own.readers = readersOf(shape, p.rank, p.size)
	}
	s.plans[shape] = own
	return own
}

// execute offers a collective to the peers, and runs it if they all agree. If it sets s.failure, the communicator has failed.
func (s *collectiveState) execute(c *collective, t turn) (done bool) {
	p, offered, route := s.path, false, &c.route
	p.recorder.Collective.SetCollective(c.call.Kind, t.sequence, c.bytes)
	if p.recorder.Collective.Way = layout.OnHostPath; t.isRun {
		p.recorder.Collective.Way = layout.Recorded
	}
	faulted := shm.Guard(func() {
		if c.copies.move(collectives.Send); c.varies {
			s.offerVarying(c)
		} else {
			s.offer(c)
		}
		switch offered = true; {
		case !s.agree(c, t):
		case c.oneStep:
			done = true
			s.allreduceInOneStep(c)
		case !c.varies:
			done, route.Direct = true, s.run(c)
		case s.runVarying(c):
			done = true
		default:
			s.divert(t)
		}
		if done && s.failure == nil {
			c.copies.move(collectives.Recv)
		}
	})
	if c.copies != (denseCopies{}) {
		c.copies.release(route)
	}
	if faulted != nil {
		// The memory may have been freed, and its address given to a GPU.
		if c.given = (Given{}); offered {
			s.failure = copyFailure(faulted)
		}
	}
	if p.recorder.Collective.Clear(); s.failure != nil {
		p.owner.Fail(s.failure)
	}
	return done
}

// offer fills in the rank's header and chunk for the first step.
func (s *collectiveState) offer(c *collective) {
	header := s.nextHeader(s.path.rank)
	if c.inline { // all blocks in one copy, and the stores to the header's cache line back to back
		c.touchOutput(0, c.length)
		shm.Move(shm.AddressOf(header.Inline[:]), c.addrs[collectives.Send], c.length*c.blocks[collectives.Send])
		header.Shape, header.Length = c.shape, c.length
		return
	}
	if header.Shape, header.Length = c.shape, c.length; c.length >= leastZeroCopy {
		header.Shared, header.Mapped, header.Buffers = c.shared, c.shared && s.isMapped(c), c.peerBuffers
		// Only an all-reduce shares its output. One that has gone since the call was prepared must fault before the offer.
		c.touchOutput(0, 1)
	}
	if !c.shared && !c.chained {
		s.showInput(c, 0)
	}
}

// run follows the step in which the ranks have agreed. It reports whether the data has moved with no extra copy.
func (s *collectiveState) run(c *collective) (direct bool) {
	switch sharers := s.countSharers(c); {
	case sharers == s.path.size && s.mapBuffers(c):
		s.runZeroCopy(c)
		return true
	case s.failure != nil:
		return false
	case c.chained:
		s.runChain(c)
		return false
	case sharers > 0:
		// Those ranks have shown no chunk, so all begin again.
		if s.showInput(c, 0); !s.barrier() {
			return false
		}
	}
	if c.twoShot {
		s.runTwoShot(c)
		return false
	}
	for offset := uint64(0); offset < c.length; {
		bytes := min(c.chunk, c.length-offset)
		s.oneShot(c, offset, bytes, func(rank int, index uint64) uintptr { return s.lastChunk(rank, c.inline) + uintptr(index*bytes) })
		if offset += bytes; offset == c.length {
			break
		}
		if s.showInput(c, offset); !s.barrier() {
			break
		}
	}
	return false
}

// showInput copies the chunk of the input at an offset into the rank's chunk buffer. It also touches the rest of
// what the reduction will use, since that is C code, in which a bad address could not be caught.
func (s *collectiveState) showInput(c *collective, offset uint64) {
	p, bytes := s.path, min(c.chunk, c.length-offset)
	chunk := s.nextChunk(false)
	for i := range c.blocks[collectives.Send] {
		to, from := chunk+uintptr(i*bytes), c.addrs[collectives.Send]+uintptr(i*c.length+offset)
		// No other rank needs this part.
		var own collectives.Span
		switch {
		case c.twoShot:
			own = c.slice(p, p.rank, bytes)
		case c.widest > 1 && int(i) == p.rank:
			own.Bytes = bytes
		}
		if own != (collectives.Span{}) {
			shm.Move(to, from, own.Offset)
			shm.Touch(from+uintptr(own.Offset), own.Bytes, false)
		}
		shm.Move(to+uintptr(own.End()), from+uintptr(own.End()), bytes-own.End())
	}
	if !c.twoShot || offset == 0 {
		c.touchOutput(offset, bytes)
	}
}

func (c *collective) touchOutput(offset, bytes uint64) {
	if c.blocks[collectives.Recv] > 0 {
		shm.Touch(c.addrs[collectives.Recv]+uintptr(offset), bytes, true)
	}
}
