package inflight

import (
	"slices"

	"github.com/commsvc/commsvc/internal/client/operation"
	"github.com/commsvc/commsvc/internal/client/program"
	"github.com/commsvc/commsvc/internal/cuda"
	"github.com/commsvc/commsvc/internal/fault"
)

// Graph is a capture that holds steps of submissions. It keeps them until its graph can never run again.
type Graph struct {
	// InConditionalNode says that the graph is the body of one, which can hold kernels but no stream's writes or waits.
	InConditionalNode bool

	watch       cuda.GraphWatch
	submissions []*Submission
	// last has the latest call that has been captured for each rank.
	last map[*Queue]*Submission
}

// GraphOf returns the graph that a stream is capturing, or nil if it is not.
func (t *Tracker) GraphOf(on *operation.Stream) (*Graph, error) {
	if !on.Capture.Active() {
		return nil, nil
	}
	t.addingGraph.Lock()
	defer t.addingGraph.Unlock()
	t.mu.Lock()
	g := t.graphs[on.Capture.ID]
	t.mu.Unlock()
	if g != nil {
		return g, nil
	}
	g = &Graph{last: map[*Queue]*Submission{}}
	err := on.Context.Do(func() (err error) {
		g.InConditionalNode = on.Capture.InConditionalNode()
		g.watch, err = on.Capture.Watch()
		return err
	})
	if err != nil {
		return nil, fault.New(fault.CUDA, "cannot watch the graph that is being captured: %v", err)
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.graphs[on.Capture.ID] = g
	t.startMonitorLocked()
	return g, nil
}

func (g *Graph) holdLocked(s *Submission, capturer program.Thread) {
	s.thread = capturer
	// The list only has to find most repeats, and a persistent operation's wait follows its start.
	if !slices.Contains(g.submissions[max(len(g.submissions)-8, 0):], s) {
		g.submissions = append(g.submissions, s)
		s.recording.graphs++
		s.recording.uncounted = true
	}
}

// linkLocked sets the Follows of a call that is being captured, if that is on the device path.
func (g *Graph) linkLocked(s *Submission) {
	if before := g.last[s.queue]; before != nil && s.Ops[0].List.Table != 0 {
		s.Flags.Follows.Store(before.Ops[0].Index + 1)
	}
	g.last[s.queue] = s
}

// forgetGraphsLocked lets go of the submissions of the graphs that are gone.
func (t *Tracker) forgetGraphsLocked() {
	for id, g := range t.graphs {
		if !g.watch.Gone() {
			continue
		}
		delete(t.graphs, id)
		for _, s := range g.submissions {
			r := s.recording
			if r.graphs--; r.capture == id {
				r.started, r.capture = false, 0
			}
			s.tryRetireLocked()
		}
	}
}
