package worklist

// #include "../../cuda/kernels/worklist.h"
import "C"

import (
	"unsafe"

	"github.com/commsvc/commsvc/internal/cuda"
)

// Threads is the size of the kernel's blocks.
const Threads = C.LIST_THREADS

// Mode says what a launch does.
type Mode uint32

// The modes; see worklist.h.
const (
	Arrives   Mode = C.LIST_ARRIVES
	Runs      Mode = C.LIST_RUNS
	Stays     Mode = C.LIST_STAYS
	Holds     Mode = C.LIST_HOLDS
	NeedsDone Mode = C.LIST_NEEDS_DONE
)

// Launch is the kernel's argument. Without a list, the kernel only takes its steps.
type Launch struct{ c C.list_launch }

// StepKind says what a step does with its pinned flag.
type StepKind uint32

// The kinds. Only a Write is sure to be seen after the launch's earlier ones.
const (
	Write       StepKind = C.STEP_WRITE
	WriteAtOnce StepKind = C.STEP_WRITE_AT_ONCE
	Wait        StepKind = C.STEP_WAIT
)

// Reset empties the launch.
func (l *Launch) Reset() { l.c.header, l.c.count = 0, 0 }

// Steps returns how many steps the launch has.
func (l *Launch) Steps() int { return int(l.c.count) }

// Room returns how many more it can take.
func (l *Launch) Room() int { return C.FLAG_STEPS - l.Steps() }

// Add appends a step.
func (l *Launch) Add(addr uintptr, value uint32, kind StepKind) {
	l.c.steps[l.c.count] = C.flag_step{address: C.uint64_t(addr), value: C.uint32_t(value), kind: C.uint32_t(kind)}
	l.c.count++
}

// SetList gives the launch a list, which comes after `before` of its steps. `device` is the address of the table's device
// memory, and `done` that of the submission's flag.
func (l *Launch) SetList(list List, unit uint32, device uintptr, operations, before int, done uintptr) {
	c := &l.c
	c.header, c.words = C.uint64_t(list.EnteredAddr()), C.uint64_t(uintptr(unsafe.Pointer(&list.Words[0])))
	c.control, c.progress, c.copy = C.uint64_t(device+ArrivedAt(unit)), C.uint64_t(device+ProgressAt(unit, 0)), C.uint64_t(device+copyAt(unit))
	c.capacity, c.operations, c.before, c.done = C.uint32_t(len(list.Words)), C.uint32_t(operations), C.uint32_t(before), C.uint64_t(done)
}

// SetTicket lets the kernel arrive before it has read its list. It takes 0 for a launch that runs again and again.
func (l *Launch) SetTicket(ticket uint64) { l.c.ticket = C.uint64_t(ticket) }

// EnteredAddr returns the address of the word that Entered reads, which is the header's first.
func (h *Header) EnteredAddr() uintptr { return uintptr(unsafe.Pointer(h)) }

// SetHeartbeat names a pinned word that the process advances while it runs. A launch that waits needs one.
func (l *Launch) SetHeartbeat(addr uintptr) { l.c.heartbeat = C.uint64_t(addr) }

// Enqueue launches the kernel on a stream of a context.
func (l *Launch) Enqueue(ctx cuda.Context, s cuda.Stream, k cuda.Kernel, mode Mode, blocks uint32) error {
	threads := uint32(Threads)
	if l.c.mode = C.uint32_t(mode); l.c.header == 0 {
		threads = 1
	}
	return s.LaunchGrid(ctx, k, blocks, threads, unsafe.Pointer(&l.c))
}
