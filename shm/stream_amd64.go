package shm

import "sync/atomic"

// Stream is Move for ranges that do not overlap, with stores that go past the caches. They need not
// fetch the lines that they overwrite. Meanwhile it fetches as many bytes at `ahead`, which may be any address.
func Stream(to, from, ahead uintptr, bytes uint64) {
	head := min(uint64(-to%line), bytes)
	lines := (bytes - head) / line
	if Move(to, from, head); lines > 0 {
		streamLines(to+uintptr(head), from+uintptr(head), ahead, lines)
	}
	done := head + lines*line
	Move(to+uintptr(done), from+uintptr(done), bytes-done)
}

// streamLines needs at least one line, and `to` at the start of one.
func streamLines(to, from, ahead uintptr, lines uint64)

// Publish is word.Store, for a word in a segment that shares its cache line with the data that it publishes. Store's locked
// instruction starts only once the data has been written, so a polling reader can take the line in between. A plain store
// leaves with the data, and x86 keeps it behind all earlier stores. A fence then keeps later loads behind it.
//
//go:noescape
func Publish(word *atomic.Uint64, value uint64)

// Prefetch begins to fetch a cache line, so that a later load from it need not wait.
func Prefetch(addr uintptr)

// PrefetchForWrite begins to take a cache line from the other cores, so that a later store to it need not wait.
func PrefetchForWrite(addr uintptr)

// Relax comes between two looks at a cache line that another core is about to write. A reader that does not pause often takes
// the line back in the middle of the writer's stores, and the line then crosses twice more.
func Relax()

// ShortSpin is how many calls of Relax make a spin of a few microseconds.
const ShortSpin = 128

// vendor returns the first four letters of the processor's maker.
func vendor() uint32

// spoilPays is true for "AuthenticAMD". On Intel's processors Spoil makes a long message 10 to 20% slower.
var spoilPays = vendor() == 'A'|'u'<<8|'t'<<16|'h'<<24
