package client

import (
	"sync"
	"time"

	"github.com/commsvc/commsvc/internal/wire"
	"github.com/commsvc/commsvc/shm"
)

// siblings coordinates the ranks that one process has in one communicator.
//
// While a stream waits, the driver blocks every other stream on its hardware queue, and any thread
// that frees memory or launches a kernel for the first time. If that held up a sibling before it
// had said "ready", the wait would never end. So no rank enqueues a wait until its siblings have
// enqueued their "ready".
type siblings struct {
	communicator uint64
	count        int
	members      int // guarded by p.mu

	mu      sync.Mutex
	changed chan struct{}
	// turns holds, by sequence number and rank, the pieces announced. A turn is removed when all
	// ranks have announced all.
	turns map[uint64]map[int]uint32
}

// siblingsLocked returns the siblings of a new member, or nil if it has none.
func (s *session) siblingsLocked(joined *wire.Joined) *siblings {
	if joined.GetLocalRanks() < 2 {
		return nil
	}
	id := joined.GetCommunicator()
	if s.siblings[id] == nil {
		s.siblings[id] = &siblings{
			communicator: id, count: int(joined.GetLocalRanks()),
			changed: make(chan struct{}), turns: map[uint64]map[int]uint32{},
		}
	}
	s.siblings[id].members++
	return s.siblings[id]
}

func (s *siblings) leaveLocked(session *session) {
	if s == nil {
		return
	}
	if s.members--; s.members == 0 {
		delete(session.siblings, s.communicator)
	}
}

// announce records that a rank needs no further driver call to make its first pieces ready.
func (s *siblings) announce(o *operation, pieces uint32) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.turns[o.sequence] == nil {
		s.turns[o.sequence] = map[int]uint32{}
	}
	s.turns[o.sequence][o.comm.rank] = pieces
	if s.reached(o.sequence, wire.All) {
		delete(s.turns, o.sequence)
	}
	close(s.changed)
	s.changed = make(chan struct{})
}

// reached needs mu, and that some rank has announced the turn.
func (s *siblings) reached(sequence uint64, pieces uint32) bool {
	turn, open := s.turns[sequence]
	for _, announced := range turn {
		if announced < pieces {
			return false
		}
	}
	return !open || len(turn) == s.count
}

// await waits until every sibling has announced as much, or the communicator has failed.
func (s *siblings) await(o *operation, pieces uint32) {
	for {
		s.mu.Lock()
		reached, changed := s.reached(o.sequence, pieces), s.changed
		s.mu.Unlock()
		if reached {
			return
		}
		select {
		case <-changed:
		case <-o.comm.failed:
			return
		case <-time.After(shm.Tick):
			o.comm.checkInterrupt()
		}
	}
}
