package client

// list holds hand-offs in order. Its links are in them, so it allocates nothing. The zero value is empty.
type list struct {
	first, last *handoff
	length      int
}

// place is where a hand-off is in a list, if in any.
type place struct {
	list          *list
	before, after *handoff
}

// push moves a hand-off to the end of the list.
func (l *list) push(h *handoff) {
	h.unlist()
	if h.place = (place{list: l, before: l.last}); l.last == nil {
		l.first = h
	} else {
		l.last.place.after = h
	}
	l.last = h
	l.length++
}

func (h *handoff) unlist() {
	l, before, after := h.place.list, h.place.before, h.place.after
	if l == nil {
		return
	}
	if before == nil {
		l.first = after
	} else {
		before.place.after = after
	}
	if after == nil {
		l.last = before
	} else {
		after.place.before = before
	}
	l.length--
	h.place = place{}
}

// each reports whether it has yielded the whole list. The loop may remove the one that it has.
func (l *list) each(yield func(*handoff) bool) bool {
	for h := l.first; h != nil; {
		next := h.place.after
		if !yield(h) {
			return false
		}
		h = next
	}
	return true
}
