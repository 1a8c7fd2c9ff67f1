package cuda

// #include "driver.h"
// #include "kernels/program.h"
// #include "kernels/rank.h"
import "C"

import (
	"time"
	"unsafe"
)

// FerryLoad is the copies of one launch of the ferry; see kernels/rank.cu. None may write what
// another touches. The zero value is empty.
type FerryLoad struct{ c C.ferry_load }

// Add appends a copy, or reports that there is no room for it.
func (l *FerryLoad) Add(to, from uintptr, bytes uint64) bool {
	const blockBytes = C.PROGRAM_THREADS * C.PROGRAM_CHUNK
	if l.c.count == C.FERRY_COPIES {
		return false
	}
	l.c.copies[l.c.count] = C.struct_ferry_copy{to: C.uint64_t(to), from: C.uint64_t(from), bytes: C.uint64_t(bytes)}
	l.c.count++
	l.c.blocks_each = max(l.c.blocks_each, C.uint32_t((bytes+blockBytes-1)/blockBytes))
	return true
}

// Empty reports whether there is no copy.
func (l *FerryLoad) Empty() bool { return l.c.count == 0 }

// Ferry enqueues the copies, and empties the load. cgo demands that the object around it holds no Go pointer.
func (s Stream) Ferry(k Kernel, l *FerryLoad) error {
	l.c.blocks_each = max(l.c.blocks_each, 1)
	err := s.launch(k, uint64(l.c.count*l.c.blocks_each)*C.PROGRAM_THREADS, unsafe.Pointer(&l.c))
	l.c.count, l.c.blocks_each = 0, 0
	return err
}

// Vigil is a hand-off by a kernel. It lights the Beacon and sets Ready to All; waits for an answer in
// the beacon, or for Done to be All; and sets Passed to 1. It traps if Pulse stands still for Patience.
// The zero Vigil does nothing.
type Vigil struct {
	Beacon
	Ready, Done, Passed, Pulse uintptr
	All                        uint32
	Patience                   time.Duration
}

// KeepVigil enqueues a Vigil.
func (s Stream) KeepVigil(k Kernel, v Vigil) error {
	argument := C.vigil{
		beacon: C.uint64_t(v.Addr), ticket: C.uint64_t(v.Ticket), patience: C.uint64_t(v.Patience), all: C.uint32_t(v.All),
		ready: C.uint64_t(v.Ready), done: C.uint64_t(v.Done), passed: C.uint64_t(v.Passed), pulse: C.uint64_t(v.Pulse),
	}
	return check("cuLaunchKernel", C.driver_launch(C.handle(k), 1, 1, C.handle(s), unsafe.Pointer(&argument)))
}

// Linger enqueues a brief wait for `done` to be `all`, if `last` is set by then. With no flags it does nothing.
func (s Stream) Linger(k Kernel, last, done uintptr, all uint32) error {
	argument := C.lingering{last: C.uint64_t(last), done: C.uint64_t(done), all: C.uint32_t(all)}
	return check("cuLaunchKernel", C.driver_launch(C.handle(k), 1, 1, C.handle(s), unsafe.Pointer(&argument)))
}
