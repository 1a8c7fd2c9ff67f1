package collectives

import (
	"iter"
	"slices"
)

// Pattern is a source and a tag. In a receive, either may be a wildcard.
type Pattern struct{ Source, Tag int32 }

// Offer is a send, as a Matcher holds it.
type Offer[S any] struct {
	Pattern
	Value S
	ready bool
	// Both are indexed as tags is: its places among its source's sends, and among the sends that a
	// receive from any source can take.
	inOrder, atFront [2]link[*Offer[S]]
}

// anyNeighborTag takes the place of AnyTag for the messages of neighborhood collectives. No receive has it.
const anyNeighborTag = NeighborTag + 1

// tags returns the two tags with which a receive can ask for the offer.
func (o *Offer[S]) tags() [2]int32 {
	if o.Tag == NeighborTag {
		return [2]int32{NeighborTag, anyNeighborTag}
	}
	return [2]int32{o.Tag, AnyTag}
}

// Want is a receive, as a Matcher holds it.
type Want[R any] struct {
	Pattern
	Value  R
	number uint64
	link   link[*Want[R]]
	// blocked lists the patterns to review when it goes, since it comes first for their sends.
	blocked []Pattern
}

// Matcher pairs the messages to one rank with that rank's receives. Both are added in call order.
//
// A pair matches when the receive is the first that fits the send, and the send is the first of its
// source that fits the receive. A receive from any source also needs the send to be ready: one
// whose stream has not reached it may be waiting for this very receive.
//
// Nothing is searched for, so the cost does not grow with the number of waiting messages. The zero
// value is ready.
type Matcher[S, R any] struct {
	// Under a source, offers has all its sends. Under AnySource, it has each source's first if that
	// is ready, and sources take turns.
	offers queues[*Offer[S]]
	wants  queues[*Want[R]]
	wanted uint64
	// open lists the patterns that may have a pair.
	open   []Pattern
	isOpen map[Pattern]bool
}

func (m *Matcher[S, R]) init() {
	if m.offers == nil {
		m.offers, m.wants, m.isOpen = queues[*Offer[S]]{}, queues[*Want[R]]{}, map[Pattern]bool{}
	}
}

// Offer adds a send that is not ready.
func (m *Matcher[S, R]) Offer(o *Offer[S]) {
	m.init()
	for i, tag := range o.tags() {
		m.offers.push(Pattern{o.Source, tag}, &o.inOrder[i], o)
		m.review(Pattern{o.Source, tag})
	}
}

// TakeExpected is a quick way for a send that has yet to be offered. If the send would match at once, and with a receive
// that names its source, TakeExpected removes and returns that receive. Otherwise it changes nothing.
func (m *Matcher[S, R]) TakeExpected(o *Offer[S]) (receive R, ok bool) {
	if len(m.wants) == 0 || m.offers[Pattern{o.Source, AnyTag}] != nil {
		return receive, false
	}
	w := m.firstWant(o)
	if w == nil || w.Source == AnySource {
		return receive, false
	}
	m.Retract(w)
	return w.Value, true
}

// Ready says that a send's stream has reached it. The send may have been matched.
func (m *Matcher[S, R]) Ready(o *Offer[S]) {
	o.ready = true
	m.promote(o)
}

// Want adds a receive.
func (m *Matcher[S, R]) Want(w *Want[R]) {
	m.init()
	m.wanted++
	w.number = m.wanted
	m.wants.push(w.Pattern, &w.link, w)
	m.review(w.Pattern)
}

// Withdraw removes a send, and reports whether it was still unmatched.
func (m *Matcher[S, R]) Withdraw(o *Offer[S]) bool {
	if !o.inOrder[0].queued() {
		return false
	}
	for i, tag := range o.tags() {
		m.offers.remove(Pattern{o.Source, tag}, &o.inOrder[i])
		m.offers.remove(Pattern{AnySource, tag}, &o.atFront[i])
		m.review(Pattern{o.Source, tag})
	}
	m.promote(o)
	return true
}

// Retract removes a receive, and reports whether it was still unmatched.
func (m *Matcher[S, R]) Retract(w *Want[R]) bool {
	queued := w.link.queued()
	m.wants.remove(w.Pattern, &w.link)
	for _, p := range w.blocked {
		m.review(p)
	}
	w.blocked = nil
	m.review(w.Pattern)
	return queued
}

// promote shows the first sends of o's queues to receives from any source.
func (m *Matcher[S, R]) promote(o *Offer[S]) {
	for i, tag := range o.tags() {
		if first := m.offers.first(Pattern{o.Source, tag}); first != nil && first.ready && !first.atFront[i].queued() {
			m.offers.push(Pattern{AnySource, tag}, &first.atFront[i], first)
			m.review(Pattern{AnySource, tag})
		}
	}
}

func (m *Matcher[S, R]) review(p Pattern) {
	if m.wants[p] != nil && m.offers[p] != nil && !m.isOpen[p] {
		m.open, m.isOpen[p] = append(m.open, p), true
	}
}

// Match removes and returns a pair that matches. After any change, call it until there is none.
func (m *Matcher[S, R]) Match() (send S, receive R, ok bool) {
	// From the end, because the latest change is the likeliest to have made a pair.
	for i, p := range slices.Backward(m.open) {
		m.open = m.open[:i]
		delete(m.isOpen, p)
		w := m.wants.first(p)
		if w == nil {
			continue
		}
		if o := m.find(p, w); o != nil {
			m.Withdraw(o)
			m.Retract(w)
			return o.Value, w.Value, true
		}
		for o := range m.offers.all(p) {
			blocker := m.firstWant(o)
			if blocker.blocked = append(blocker.blocked, p); p.Source != AnySource {
				break
			}
		}
	}
	return send, receive, false
}

// Probe returns a ready send that a new receive would take.
func (m *Matcher[S, R]) Probe(p Pattern) (send S, ok bool) {
	if o := m.find(p, nil); o != nil && o.ready {
		return o.Value, true
	}
	return send, false
}

// find returns a send that the pattern can take, and for which w is the first receive that fits.
func (m *Matcher[S, R]) find(p Pattern, w *Want[R]) *Offer[S] {
	for o := range m.offers.all(p) {
		if m.firstWant(o) == w {
			return o
		}
		if p.Source != AnySource {
			break
		}
	}
	return nil
}

func (m *Matcher[S, R]) firstWant(o *Offer[S]) (first *Want[R]) {
	for _, source := range [2]int32{o.Source, AnySource} {
		for _, tag := range o.tags() {
			if w := m.wants.first(Pattern{source, tag}); w != nil && (first == nil || w.number < first.number) {
				first = w
			}
		}
	}
	return first
}

// Empty reports whether it holds no send and no receive.
func (m *Matcher[S, R]) Empty() bool { return len(m.offers) == 0 && len(m.wants) == 0 }

// Unmatched returns the sends of one source: the program's own in order, and then those of neighborhood collectives.
func (m *Matcher[S, R]) Unmatched(source int32) iter.Seq[*Offer[S]] {
	return func(yield func(*Offer[S]) bool) {
		for _, tag := range [2]int32{AnyTag, NeighborTag} {
			for o := range m.offers.all(Pattern{source, tag}) {
				if !yield(o) {
					return
				}
			}
		}
	}
}
