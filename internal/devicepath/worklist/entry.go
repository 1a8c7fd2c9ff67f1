package worklist

// #include "../../cuda/kernels/worklist.h"
import "C"

import "sync/atomic"

// Flags describe a whole list.
type Flags uint64

// The flags.
const (
	Complete Flags = C.LIST_COMPLETE // no entry will be added
	Remote   Flags = C.LIST_REMOTE   // some entry has an end on another GPU
)

// Write puts words at a position. The kernel may load them at any time, so each must be written only once.
func (l List) Write(position int, words []uint64) {
	for i, word := range words {
		l.Words[position+i] = ^word
	}
}

// Publish shows the kernel the list's first words. This store comes after theirs, and the kernel rereads any that it
// has loaded too early.
func (l List) Publish(length int, flags Flags) {
	atomic.StoreUint64(&l.Words[0], uint64(length)|uint64(flags))
}

// Entry is the start of an entry. Its Ends follow, then its factors, and then its steps.
type Entry struct {
	Words, Ends, OwnEnd int
	// Sliced says that each end runs a part, and Ordered that the steps must take effect in order for each element.
	Sliced, Ordered bool
	// Format is 1 plus the number of a reduction's format, or 0 for copies.
	Format, Op, Factors int
}

// EntryWords returns the length of an entry whose factors and steps take so many words.
func EntryWords(ends, code int) int { return C.ENTRY_ENDS + ends*C.END_WORDS + code }

// Append adds the entry's first words to a slice.
func (e *Entry) Append(words []uint64) []uint64 {
	flags := 0
	if e.Sliced {
		flags |= C.ENTRY_SLICED
	}
	if e.Ordered {
		flags |= C.ENTRY_ORDERED
	}
	return append(words, C.ENTRY_OFFERED, pack(e.Words, e.Ends, e.OwnEnd, flags), pack(e.Format, e.Op, e.Factors, 0))
}

func pack(a, b, c, d int) uint64 { return uint64(a) | uint64(b)<<16 | uint64(c)<<32 | uint64(d)<<48 }

// AppendEnd adds an end, whose table's device memory the list's kernel finds at `device`.
func AppendEnd(words []uint64, device uintptr, unit uint32, operation int, ticket uint64) []uint64 {
	return append(words, uint64(device+ArrivedAt(unit)), uint64(device+ProgressAt(unit, operation)), ticket)
}

// Ran reports whether the list's own kernel has run the entry at a position, or its slice of that.
func (l List) Ran(entry int) bool {
	return atomic.LoadUint64(&l.Words[entry+C.ENTRY_STATE]) == C.ENTRY_RAN
}
