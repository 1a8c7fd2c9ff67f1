package client

import (
	"cmp"
	"errors"
	"slices"
	"sync"

	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/shm"
	"github.com/commsvc/commsvc/streams"
)

// Persistent is a group that has been recorded.
type Persistent struct {
	p *Process
	// handoffs has one for each communicator.
	handoffs []*handoff

	mu     sync.Mutex // held through each call
	freed  bool
	device deviceState
}

// Record ends the group by recording its work.
func (g *Group) Record(p *Process) (*Persistent, error) {
	ps := &Persistent{p: p}
	for _, w := range g.works {
		err := w.checkRecordable()
		if w.request != nil || w.OnStatus != nil || w.sequel != nil {
			err = w.comm.refuse("group_record", errors.New("only plain operations without a status can be recorded"))
		}
		if err != nil {
			g.Discard()
			return nil, err
		}
		i := slices.IndexFunc(ps.handoffs, func(h *handoff) bool { return h.comm == w.comm })
		if i >= 0 {
			ps.handoffs[i].ops = append(ps.handoffs[i].ops, w.ops...)
		} else if len(w.ops) > 0 {
			ps.handoffs = append(ps.handoffs, newRecording(w.comm, w.ops...))
		}
	}
	for i, h := range ps.handoffs {
		if err := h.record(); err != nil {
			ps.handoffs = ps.handoffs[:i]
			ps.letGo()
			return nil, err
		}
	}
	return ps, nil
}

func newRecording(c *Comm, ops ...*operation) *handoff {
	return &handoff{comm: c, ops: ops, on: target{stream: streams.Blocking{}}, recording: &recording{handle: true}}
}

func (h *handoff) record() error {
	if err := h.comm.enter(); err != nil {
		return err
	}
	defer h.comm.exit()
	return h.post(true, nil)
}

var errPersistentFreed = fault.New(fault.Arg, "the persistent operation has been freed")

// use runs the body of a call, with the mailboxes mapped.
func (ps *Persistent) use(body func() error) error {
	ps.mu.Lock()
	defer ps.mu.Unlock()
	if ps.freed {
		return errPersistentFreed
	}
	for _, h := range ps.handoffs {
		if err := h.comm.enter(); err != nil {
			return err
		}
		defer h.comm.exit()
	}
	return body()
}

// Start starts a run.
func (ps *Persistent) Start(stream streams.Stream) error { return ps.takeOn(stream, false) }

// Wait makes a stream, or the caller, wait for the run.
func (ps *Persistent) Wait(stream streams.Stream) error { return ps.takeOn(stream, true) }

func (ps *Persistent) takeOn(stream streams.Stream, waits bool) error {
	on, err := targetOf(stream)
	if err != nil {
		return refusal(err)
	}
	return ps.use(func() error { return ps.take(on, waits) })
}

// take does a start or a wait for every communicator.
func (ps *Persistent) take(on target, waits bool) (first error) {
	var g *graph
	if on.capture.Active() {
		if g, first = ps.p.graphOf(on); first != nil {
			return first
		}
	}
	for _, h := range ps.handoffs {
		if needed, err := h.checkStep(on, waits); !needed {
			return err
		}
	}
	for _, h := range ps.handoffs {
		if waits && on.onCUDA() && g == nil {
			h.awaitHostSteps()
			h.holdBack(h.firstWait())
		}
	}
	for _, h := range ps.handoffs {
		first = cmp.Or(first, h.take(on, g, waits))
	}
	return first
}

// awaitHostSteps is awaitAnnouncement for a persistent operation.
func (h *handoff) awaitHostSteps() {
	c := h.comm
	for backoff := (shm.Backoff{Polled: true}); slices.ContainsFunc(h.ops, (*operation).stagesDevice); backoff.Pause() {
		c.p.mu.Lock()
		h.passStepsLocked()
		over := c.failure != nil || !slices.ContainsFunc(h.recording.steps, func(s step) bool { return !s.on.onCUDA() })
		c.p.mu.Unlock()
		if over {
			return
		}
		if backoff.Ticked() {
			c.checkInterrupt()
		}
	}
}

// checkStep reports whether a start or a wait is to be taken.
func (h *handoff) checkStep(on target, waits bool) (needed bool, _ error) {
	c, r := h.comm, h.recording
	c.p.mu.Lock()
	if earlier := c.p.untoldLocked(on.id); earlier != nil && !waits {
		c.failBehindLocked(earlier)
	}
	f, started, capture, checked := c.failure, r.started, r.capture, !r.kernels
	if f != nil && !waits {
		f.strikeLocked(h.ops[0].Label())
		c.p.tellCallerLocked(on, c.p.currentThread())
	}
	c.p.mu.Unlock()
	switch {
	case f != nil && !waits:
		return false, f.report()
	case !checked:
		return true, nil
	case started && !waits:
		return false, c.refuse("persistent_start", errors.New("its previous start has not been waited for"))
	case started && capture != on.capture.ID:
		return false, c.refuse("persistent_wait", errors.New("a start and its wait must be in the same capture, or both outside any"))
	}
	return started == waits, nil
}

// take puts a start or a wait on a stream, which captures it into g unless that is nil.
func (h *handoff) take(on target, g *graph, waits bool) error {
	c, p, r := h.comm, h.comm.p, h.recording
	p.mu.Lock()
	r.started, r.capture = !waits, on.capture.ID
	s, follows := step{on: on, thread: p.currentThread(), waits: waits}, false
	if g != nil {
		g.holdLocked(h, s.thread)
	} else {
		s, follows = h.addStepLocked(s)
	}
	watched := r.blind()
	steps := func(q streams.Queue) {
		if follows {
			q.Wait(&h.flags.Turn, s.turn-1)
		}
		if waits {
			h.endRun(q, true)
		} else {
			h.startRun(q, watched)
		}
		if g == nil {
			q.Post(&h.flags.Turn, s.turn)
		}
	}
	if stream, ok := on.stream.(*streams.Host); ok {
		// Under p.mu, so that the order of tickets is the order of the stream.
		c.enqueueLocked(stream, func() { h.takeInline(s, follows || watched, steps) })
	}
	p.mu.Unlock()

	if on.blocking() {
		h.takeInline(s, follows || watched, steps)
	} else if on.onCUDA() {
		if err := on.context.Do(func() error { return h.enqueue(on, steps) }); err != nil {
			h.abandon(s, fault.From(err, fault.CUDA))
		}
	}
	if !waits {
		p.announcements.Ring()
	}

	p.mu.Lock()
	f := c.failure
	if f != nil && (r.abandoned || !h.succeededLocked(s.run)) {
		f.strikeLocked(h.ops[0].Label())
		h.tellLocked()
	} else {
		f = nil
	}
	p.mu.Unlock()
	return f.report()
}

// addStepLocked numbers a step, and reports whether its stream must wait for the previous one's.
func (h *handoff) addStepLocked(s step) (_ step, follows bool) {
	p, r := h.comm.p, h.recording
	follows = !h.passStepsLocked() && r.steps[len(r.steps)-1].on.id != s.on.id
	if r.turn++; !s.waits {
		r.starts++
	} else {
		h.comm.stats.Issued++
		s.mark = h.comm.stats.Issued
	}
	p.tickets++
	s.ticket, s.turn, s.run = p.tickets, r.turn, r.starts
	if r.steps = append(r.steps, s); h.stopped {
		h.strikeStepLocked(s)
	}
	return s, follows
}

// takeInline takes a step on the calling goroutine. `polled` says that a GPU may set its flags.
func (h *handoff) takeInline(s step, polled bool, steps func(streams.Queue)) {
	c := h.comm
	q := &streams.Inline{Bell: c.bell, Polled: polled}
	if s.on.blocking() {
		q.OnTick = func() {
			c.checkInterrupt()
			c.p.mu.Lock()
			defer c.p.mu.Unlock()
			h.tellLocked()
			// Then it can only be waiting for another stream.
			if h.stopped && int32(h.flags.Turn.Load()+1-s.turn) < 0 {
				q.Quit(c.failure.cause)
			}
		}
	}
	steps(q)
	if err := q.Flush(); err != nil {
		if h.abandon(s, copyFailure(err)); !s.on.blocking() {
			h.awaitTelling()
		}
	}
}

// abandon fails a step that could not be taken.
func (h *handoff) abandon(s step, cause *fault.Error) {
	c := h.comm
	c.p.mu.Lock()
	defer c.p.mu.Unlock()
	c.failLocked(cause)
	h.recording.abandoned = true
	c.failure.strikeStreamLocked(h, h.ops[0], s.on.id, s.thread)
	c.failure.spreadLocked(s.on.id, s.ticket)
	h.abandonStepsLocked(func(other step) bool { return other.turn == s.turn })
}

// Test waits for the run if that has finished.
func (ps *Persistent) Test() (done bool, err error) {
	err = ps.use(func() error {
		ps.p.mu.Lock()
		done = !slices.ContainsFunc(ps.handoffs, func(h *handoff) bool { return !h.ranLocked() })
		var held *failure
		for _, h := range ps.handoffs {
			if h.isHeldLocked() {
				held = h.comm.failure
			}
		}
		ps.p.mu.Unlock()
		if !done {
			// A held stream would keep it from ever being done.
			return held.report()
		}
		return ps.take(target{stream: streams.Blocking{}}, true)
	})
	return done, err
}

// ranLocked reports whether a wait would need nothing more from any stream of this rank, or any other rank's call.
func (h *handoff) ranLocked() bool {
	r := h.recording
	if r.started && r.capture != 0 {
		return true // and the wait is refused
	}
	return h.passStepsLocked() && (!r.started && !r.kernels || h.flags.Done.Load() >= h.firstWait())
}

// Free gives up the handle, and reports whether it has.
func (ps *Persistent) Free() (freed bool, err error) {
	ps.mu.Lock()
	defer ps.mu.Unlock()
	if ps.freed {
		return false, errPersistentFreed
	}
	ps.p.mu.Lock()
	i := slices.IndexFunc(ps.handoffs, func(h *handoff) bool {
		return h.recording.started && !h.recording.kernels && h.comm.failure == nil && !h.comm.freed
	})
	ps.p.mu.Unlock()
	if i >= 0 {
		return false, ps.handoffs[i].comm.refuse("persistent_free", errors.New("its last start has not been waited for"))
	}
	ps.freed, err = true, ps.device.close()
	ps.letGo()
	return true, err
}

func (ps *Persistent) letGo() {
	ps.p.mu.Lock()
	defer ps.p.mu.Unlock()
	for _, h := range ps.handoffs {
		h.letGoLocked()
	}
}

// letGoLocked ends the hold of a recorded hand-off's handles.
func (h *handoff) letGoLocked() {
	h.recording.handle, h.recording.kernels = false, false
	h.comm.retireIfOverLocked(h)
}
