package hostpath

import (
	"sync"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/layout"
	"github.com/commsvc/commsvc/shm"
)

// sidecar matches and copies what the ranks give it, on their own threads. It drains their rings as the real one does.
type sidecar struct {
	mu        sync.Mutex
	area      *layout.HostArea
	drains    [][]Drain // by receiver and sender
	matchers  []collectives.Matcher[*message, *submission]
	unmatched [layout.MostHostRanks]int // receives
}

// submission is a send or a receive at the sidecar.
type submission struct {
	layout.Description
	addr  uintptr
	found collectives.Message
	done  chan struct{}
}

type message struct {
	sent   collectives.Message // whose Peer is the sender
	data   []byte
	sender *submission // if that has yet to finish
}

func newSidecar(area *layout.HostArea) *sidecar {
	size := len(area.Ranks)
	s := &sidecar{area: area, drains: make([][]Drain, size), matchers: make([]collectives.Matcher[*message, *submission], size)}
	for to := range size {
		for from := range size {
			s.drains[to] = append(s.drains[to], NewDrain(area, from, to))
		}
	}
	return s
}

func (s *sidecar) post(r *rank, e *End) *submission {
	s.mu.Lock()
	defer s.mu.Unlock()
	sub := &submission{Description: layout.Description{Sequence: e.Sequence, Message: e.Message}, addr: e.Addr, done: make(chan struct{})}
	r.Posted(&sub.Description)
	if e.Verb == collectives.Receives {
		s.matchers[r.rank].Want(&collectives.Want[*submission]{Pattern: collectives.Pattern{Source: e.Peer, Tag: e.Tag}, Value: sub})
		s.unmatched[r.rank]++
		s.match(r.rank)
	} else {
		to := int(e.Peer)
		s.drains[to][r.rank].Admit(e.Sequence, func(m Drained) bool { s.offer(to, &message{sent: m.Message, data: m.Data}); return true })
		m := &message{sent: e.Message, data: make([]byte, e.Bytes), sender: sub}
		shm.Move(shm.AddressOf(m.data), e.Addr, e.Bytes)
		if m.sent.Peer = int32(r.rank); e.Eager() {
			m.sender = nil
			close(sub.done)
		}
		s.offer(to, m)
	}
	s.drainLocked()
	return sub
}

func (s *sidecar) offer(to int, m *message) {
	offer := &collectives.Offer[*message]{Pattern: collectives.Pattern{Source: m.sent.Peer, Tag: m.sent.Tag}, Value: m}
	s.matchers[to].Offer(offer)
	s.matchers[to].Ready(offer)
	s.match(to)
}

func (s *sidecar) match(to int) {
	for m, receive, ok := s.matchers[to].Match(); ok; m, receive, ok = s.matchers[to].Match() {
		s.drains[to][m.sent.Peer].Matched()
		s.unmatched[to]--
		shm.Put(receive.addr, m.data[:min(m.sent.Bytes, receive.Message.Bytes)])
		receive.found = m.sent
		if close(receive.done); m.sender != nil {
			close(m.sender.done)
		}
	}
}

func (s *sidecar) drain() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.drainLocked()
}

func (s *sidecar) drainLocked() {
	for to := range s.drains {
		draining := &s.area.Ranks[to].Draining
		draining.Store(s.unmatched[to] > 0)
		for from := range s.drains[to] {
			for s.unmatched[to] > 0 {
				m, ok := s.drains[to][from].Next()
				if !ok {
					break
				}
				s.offer(to, &message{sent: m.Message, data: m.Data})
			}
		}
		draining.Store(s.unmatched[to] > 0)
	}
}

// call is a request of a test, on whichever path it is.
type call struct {
	Request
	rank *rank
	data []byte
}

func (r *rank) newCall(verb collectives.Verb, peer, tag int, data []byte) *call {
	c := &call{rank: r, data: data}
	c.End = End{Message: collectives.Message{Verb: verb, Peer: int32(peer), Tag: int32(tag), Type: collectives.Byte, Bytes: uint64(len(data))}, Addr: shm.AddressOf(data)}
	return c
}

// start is what a rank does with a call on host memory.
func (r *rank) start(verb collectives.Verb, peer, tag int, data []byte) *call {
	c := r.newCall(verb, peer, tag, data)
	r.Start(&c.Request)
	return c
}

// submit is what a rank does with a call that cannot take the host path.
func (c *call) submit() *call {
	c.rank.Yield(&c.Message)
	c.Sequence = c.rank.numbers.Messages.Add(1)
	c.Submission = c.rank.world.sidecar.post(c.rank, &c.End)
	c.setState(HandedOver)
	return c
}

// wait returns the message that a receive has got.
func (c *call) wait() collectives.Message {
	if c.rank.Wait(&c.Request); c.State() != HandedOver {
		return c.Found
	}
	sub := c.Submission.(*submission)
	<-sub.done
	c.rank.Retired(&sub.Description)
	return sub.found
}
