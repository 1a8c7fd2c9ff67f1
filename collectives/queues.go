package collectives

import "iter"

// link is a place in a circular list. It lives inside its value, so that queueing allocates nothing.
type link[T any] struct {
	prev, next *link[T]
	value      T
}

func (l *link[T]) queued() bool { return l.next != nil }

// queues holds a first-in, first-out queue for each pattern, by its first link.
type queues[T any] map[Pattern]*link[T]

func (q queues[T]) push(p Pattern, l *link[T], value T) {
	l.value = value
	first := q[p]
	if first == nil {
		q[p], l.prev, l.next = l, l, l
		return
	}
	l.prev, l.next = first.prev, first
	l.prev.next, first.prev = l, l
}

// remove does nothing if l is not queued.
func (q queues[T]) remove(p Pattern, l *link[T]) {
	switch {
	case !l.queued():
		return
	case l.next == l:
		delete(q, p)
	case q[p] == l:
		q[p] = l.next
	}
	l.prev.next, l.next.prev = l.next, l.prev
	l.prev, l.next = nil, nil
}

// first returns the zero value for an empty queue.
func (q queues[T]) first(p Pattern) (value T) {
	if l := q[p]; l != nil {
		return l.value
	}
	return value
}

func (q queues[T]) all(p Pattern) iter.Seq[T] {
	return func(yield func(T) bool) {
		first := q[p]
		for l := first; l != nil && yield(l.value) && l.next != first; {
			l = l.next
		}
	}
}
