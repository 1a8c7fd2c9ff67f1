package client

import (
	"slices"

	"golang.org/x/sys/unix"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/cuda"
	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/ipc"
	"github.com/commsvc/commsvc/streams"
)

// graph is a capture that holds steps of ours, until its graph can never run again. Its fields are
// guarded by p.mu.
type graph struct {
	watch    cuda.GraphWatch
	handoffs []*handoff
	scratch  map[scratchKey]*scratch
}

// scratch is staging memory that the plain calls on one stream of a graph use in turn.
type scratch struct {
	ipc.Lease
	users int
}

type scratchKey struct {
	comm   *Comm
	stream streams.Stream
	thread int // of a default stream
	side   collectives.Side
}

// graphOf returns the graph that a capturing stream builds.
func (p *Process) graphOf(on target) (*graph, error) {
	p.watching.Lock()
	defer p.watching.Unlock()
	p.mu.Lock()
	g := p.graphs[on.capture.ID]
	p.mu.Unlock()
	if g != nil {
		return g, nil
	}
	g = &graph{scratch: map[scratchKey]*scratch{}}
	if err := on.context.Do(func() (err error) { g.watch, err = on.capture.Watch(); return err }); err != nil {
		return nil, fault.New(fault.CUDA, "cannot watch the graph that is being captured: %v", err)
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.graphs[on.capture.ID] = g
	p.monitorLocked()
	return g, nil
}

func (g *graph) holdLocked(h *handoff, capturer thread) {
	h.thread = capturer
	// The list only has to find most repeats, and a persistent operation's wait follows its start.
	if !slices.Contains(g.handoffs[max(len(g.handoffs)-8, 0):], h) {
		g.handoffs = append(g.handoffs, h)
		h.recording.graphs++
		h.recording.uncounted = true
	}
}

// forgetGraphsLocked lets go of the hand-offs of the graphs that are gone.
func (p *Process) forgetGraphsLocked() {
	for id, g := range p.graphs {
		if !g.watch.Gone() {
			continue
		}
		delete(p.graphs, id)
		for _, h := range g.handoffs {
			r := h.recording
			if r.graphs--; r.capture == id {
				r.started, r.capture = false, 0
			}
			h.comm.retireIfOverLocked(h)
		}
	}
}

// scratchLocked returns at least so much scratch for one side of a captured call, or nil.
func (h *handoff) scratchLocked(side collectives.Side, bytes uint64) *scratch {
	key := scratchKey{comm: h.comm, stream: h.on.stream, side: side}
	if cuda.Stream(h.on.stream.(streams.CUDA)).IsDefault() {
		key.thread = unix.Gettid()
	}
	s := h.graph.scratch[key]
	if s == nil || s.users == 0 || s.Bytes < bytes {
		// Doubling bounds what calls of rising sizes take in all.
		if s != nil && s.users > 0 {
			bytes = max(bytes, min(2*s.Bytes, collectives.PieceBytes))
		}
		lease, ok := h.comm.takeArenaLocked(bytes, recordedMirrorLimit)
		if !ok {
			return nil
		}
		s = &scratch{Lease: lease}
		h.graph.scratch[key] = s
	}
	s.users++
	return s
}
