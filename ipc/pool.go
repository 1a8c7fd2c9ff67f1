package ipc

import (
	"sync"

	"github.com/commsvc/commsvc/internal/cuda"
	"github.com/commsvc/commsvc/shm"
)

// Segment is shared memory that a GPU can be given access to, a chunk at a time.
type Segment struct {
	*shm.Segment
	mu     sync.Mutex
	pinned bool
	pins   map[uintptr]pin // by chunk
}

// pin lasts as long as the context that made it.
type pin struct {
	contextID uint64
	shift     uintptr
}

// Pin makes the chunks that hold a range reachable from the current context, whose id is given or 0.
// It returns what to add to an address in the last of them, to get the one that the GPU uses.
//
// All calls for one part of the segment must give the same size of chunk, and no copy may span two.
func (s *Segment) Pin(contextID uint64, addr uintptr, bytes, chunk uint64) (shift uintptr, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.pinned = true
	for at := addr - (addr-s.Addr())%uintptr(chunk); at < addr+uintptr(bytes) && err == nil; at += uintptr(chunk) {
		if known := s.pins[at]; contextID != 0 && known.contextID == contextID {
			shift = known.shift
			continue
		}
		var anew bool
		shift, anew, err = cuda.PinAnew(at, int(chunk))
		if shift -= at; anew && err == nil {
			s.pins[at] = pin{contextID, shift}
		}
	}
	return shift, err
}

// Discard gives up a segment that nothing uses, or will again. A pinned one stays mapped, because
// unpinning blocks for as long as any stream of the process waits.
func (s *Segment) Discard() {
	if !s.pinned {
		s.Close()
	}
}

// Pool makes segments of one size, and reuses those that have been pinned.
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
	return &Segment{Segment: s, pins: map[uintptr]pin{}}, nil
}

// Put takes back a segment that no stream and no other process will touch.
func (p *Pool) Put(s *Segment) {
	if s.Discard(); !s.pinned {
		return
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.idle = append(p.idle, s)
}
