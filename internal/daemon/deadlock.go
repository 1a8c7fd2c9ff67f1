package daemon

import (
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/commsvc/commsvc/internal/fault"
)

// A wait that has lasted this long is searched for a deadlock.
const suspectWait = 2 * time.Second

// checkDeadlock returns an error if one of the communicator's waits is in a cycle that nothing can break. That needs no
// timeout. `longest` is the time of its longest wait.
func (c *communicator) checkDeadlock(longest time.Duration) *fault.Error {
	if longest < suspectWait || c.checked.Sub(c.searched) < suspectWait/4 {
		return nil
	}
	c.searched = c.checked
	found := c.server.stalls.search(true, c.waits())
	for _, l := range found {
		if l.member.watch.c == c && found.certain() {
			return fault.New(fault.Timeout, "%s can never end: rank %d called it, but the stream cannot get there. %v", l.label, l.awaits.rank, found)
		}
	}
	return nil
}

// stalls holds every communicator's slow waits, so that a cycle can be followed from one to another.
type stalls struct {
	mu    sync.Mutex
	waits map[*communicator][]wait
}

// stallsOutlive keeps a failed communicator's waits for the rest of its cycle, which times out a moment later.
const stallsOutlive = time.Second

func (s *stalls) publish(c *communicator, waits []wait) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.waits == nil {
		s.waits = map[*communicator][]wait{}
	}
	if s.waits[c] = waits; len(waits) == 0 {
		delete(s.waits, c)
	}
}

// link is a wait for a rank, which is itself held in the next link's wait.
type link struct {
	*wait
	awaits *member
	// behind says that the rank has made its call, which lies behind that wait on one stream.
	behind bool
}

// cycle is links of which the last leads to the first.
type cycle []link

// certain reports whether no further call can break the cycle. Its waits were seen at different times, so they must
// also have had a moment in common.
func (y cycle) certain() bool {
	return !slices.ContainsFunc(y, func(l link) bool {
		return !l.behind || !l.holdsStream || slices.ContainsFunc(y, func(other link) bool { return other.since.After(l.seen) })
	})
}

func (y cycle) String() string {
	const mostTold = 6
	text := "This is a deadlock: "
	if slices.ContainsFunc(y, func(l link) bool { return !l.behind }) {
		text = "This is a deadlock, unless a thread can still make a missing call: "
	}
	var told []string
	for _, l := range y[:min(len(y), mostTold)] {
		told = append(told, fmt.Sprintf("%v of %s waits in %s for rank %d", l.member, l.member.title(), l.label, l.awaits.rank))
	}
	if len(y) > mostTold {
		told = append(told, fmt.Sprintf("and so on, through %d waits in all", len(y)))
	}
	return text + strings.Join(told, "; ")
}

// cycleThrough returns a cycle that one of the waits is in or is held up by, or nil.
func (s *stalls) cycleThrough(starts ...wait) cycle { return s.search(false, starts) }

// search is cycleThrough. With `onStreams` it follows only calls that lie behind a wait on their stream.
func (s *stalls) search(onStreams bool, starts []wait) cycle {
	search := search{onStreams: onStreams, held: map[*session][]*wait{}, place: map[*wait]int{}}
	s.mu.Lock()
	for _, waits := range s.waits {
		for i := range waits {
			if w := &waits[i]; w.awaited && (w.holdsStream || !onStreams) {
				search.held[w.member.session] = append(search.held[w.member.session], w)
			}
		}
	}
	s.mu.Unlock()
	for i := range starts {
		if found := search.from(&starts[i]); found != nil {
			return found
		}
	}
	return nil
}

// search goes depth first.
type search struct {
	onStreams bool
	held      map[*session][]*wait
	path      cycle
	place     map[*wait]int // 1 plus its index in the path, or deadEnd
}

const deadEnd = -1

func (s *search) from(w *wait) cycle {
	switch at := s.place[w]; {
	case at == deadEnd:
		return nil
	case at > 0:
		return s.path[at-1:]
	}
	s.place[w] = len(s.path) + 1
	peers, absent := w.member.communicator.members, w.absent
	if s.onStreams {
		absent = nil
	} else if w.anyone && len(peers) == 2 {
		absent = ranks{1 - w.member.rank}
	}
	for i, rank := range slices.Concat(w.late, absent) {
		l := link{w, peers[rank], i < len(w.late)}
		for _, next := range s.held[l.awaits.session] {
			// Where a process has several ranks, only a rank's own wait is taken to keep it from calling.
			if l.behind && (next.stream == 0 || next.stream != w.lateOn[i]) || !l.behind && l.awaits.hasSiblings && next.member != l.awaits {
				continue
			}
			s.path = append(s.path, l)
			if found := s.from(next); found != nil {
				return found
			}
			s.path = s.path[:len(s.path)-1]
		}
	}
	s.place[w] = deadEnd
	return nil
}
