package planner

import (
	"errors"
	"time"

	"github.com/commsvc/commsvc/internal/devicepath/worklist"
	"github.com/commsvc/commsvc/internal/layout"
)

// List is the sidecar's view of a submission's work list, during one run. The zero List is none.
type List struct {
	table  *Table
	shared worklist.List
	unit   uint32
	ticket uint64
	stays  bool

	// The sidecar reads nothing back from the shared words but the entries' marks, since their rank can overwrite them.
	length    int
	entries   []uint16 // where each begins
	flags     worklist.Flags
	undecided int  // the operations that may yet be offered
	changed   bool // since it was last published
	closedAt  time.Time
	forgone   bool
}

var errList = errors.New("its work list does not lie in a table")

// Open checks what a submission of so many operations says of its list. The caller must Release the list.
func (l *List) Open(p *Process, named layout.WorkList, operations int) error {
	t := (*p.tables.Load())[named.Table]
	unit, units := uint32(named.Unit), uint32(named.Units)
	if t == nil || units > worklist.MostUnits || unit+units > worklist.Units || operations > int(units)*worklist.UnitOperations || !t.hold() {
		return errList
	}
	shared := t.lists.List(unit, units)
	*l = List{
		table: t, shared: shared, unit: unit, ticket: shared.Ticket.Load(), stays: named.Stays,
		length: 1, entries: l.entries[:0], undecided: operations,
	}
	return nil
}

// Exists reports whether the submission has a list.
func (l *List) Exists() bool { return l.table != nil }

func (l *List) publish() {
	if l.changed = false; l.undecided == 0 {
		l.flags |= worklist.Complete
	}
	l.shared.Publish(l.length, l.flags)
}

// Close keeps the list's kernel from beginning anything more.
func (l *List) Close() {
	if l.closedAt.IsZero() {
		l.shared.Close(worklist.BySidecar)
		l.closedAt = time.Now()
	}
}

// Forgo is for a run that turns out to have no kernel.
func (l *List) Forgo() {
	l.Close()
	l.forgone = true
}

// left reports whether the kernel has left, and all its marks have come. The kernel spares itself a fence between those.
func (l *List) left() bool {
	ran, left := l.shared.Left()
	for i := 0; i < len(l.entries) && ran > 0; i++ {
		if l.shared.Ran(int(l.entries[i])) {
			ran--
		}
	}
	return left && ran == 0
}

// out reports whether the kernel will never touch a buffer, or mark an entry.
func (l *List) out() bool {
	return l.left() || !l.closedAt.IsZero() && time.Since(l.closedAt) >= worklist.Settling && !l.shared.Entered()
}

// Finish is for a submission whose operations have all finished. It reports whether the kernel has left, if there is one,
// and then readies the list for another run and releases it. Until then the submission is not done.
func (l *List) Finish() bool {
	if !l.Exists() {
		return true
	}
	if !l.left() && !l.forgone {
		if l.stays || l.undecided > 0 {
			l.Close()
		}
		return false
	}
	clear(l.shared.Words[:l.length])
	l.shared.Rearm()
	l.Release()
	return true
}

// Entered reports whether the list's kernel has started.
func (l *List) Entered() bool { return l.shared.Entered() }

// Abandon closes and releases the list of a submission that will never be done, if it has one.
func (l *List) Abandon() {
	if l.Exists() {
		l.Close()
		l.Release()
	}
}

// Release ends the sidecar's use of the list, if there is one.
func (l *List) Release() {
	if l.table != nil {
		l.table.release()
		l.table = nil
	}
}
