package ipc

import (
	"slices"
	"sync"

	"github.com/commsvc/commsvc/internal/cuda"
	"github.com/commsvc/commsvc/shm"
)

// Segment is shared memory that a GPU can be given access to.
type Segment struct {
	*shm.Segment
	pinned bool
}

// Pin makes the segment reachable from the current context, and returns its address there.
func (s *Segment) Pin() (uintptr, error) {
	s.pinned = true
	return cuda.Pin(s.Addr(), len(s.Bytes()))
}

// Discard gives up a segment that must not be used again. A pinned one stays mapped.
func (s *Segment) Discard() {
	if !s.pinned {
		s.Close()
	}
}

// Pool reuses segments of one size. It never frees one that has been pinned, because unpinning
// blocks for as long as any stream of the process waits.
type Pool struct {
	Label string
	Size  int

	mu   sync.Mutex
	idle []*Segment
}

// Get returns a segment, with whatever its last user left in it.
func (p *Pool) Get() (*Segment, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if last := len(p.idle) - 1; last >= 0 {
		s := p.idle[last]
		p.idle = p.idle[:last]
		return s, nil
	}
	s, err := shm.Create(p.Label, p.Size)
	if err != nil {
		return nil, err
	}
	return &Segment{Segment: s}, nil
}

// Put takes back a segment that no stream and no other process will touch.
func (p *Pool) Put(s *Segment) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.idle = append(p.idle, s)
}

// Trim frees the idle segments that can be freed.
func (p *Pool) Trim() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.idle = slices.DeleteFunc(p.idle, func(s *Segment) bool {
		s.Discard()
		return !s.pinned
	})
}
