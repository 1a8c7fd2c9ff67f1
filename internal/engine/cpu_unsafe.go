package engine

// #cgo CFLAGS: -std=c11
// #include <stdlib.h>
// #include "cpu.h"
import "C"

import (
	"unsafe"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/collectives/schedule"
	"github.com/commsvc/commsvc/internal/cuda"
	"github.com/commsvc/commsvc/internal/engine/floatmode"
)

// cpuFormat returns the number by which cpu.c knows a format, or -1.
func cpuFormat(name string) int {
	text := C.CString(name)
	defer C.free(unsafe.Pointer(text))
	return int(C.cpu_format(text))
}

// runOnCPU runs one step on host addresses.
func runOnCPU(action collectives.Action, r reduction, from, to []uintptr, bytes uint64) {
	sources, destinations := (*C.uintptr_t)(unsafe.Pointer(&from[0])), (*C.uintptr_t)(unsafe.Pointer(&to[0]))
	switch action {
	case collectives.Combine:
		factors := (*C.double)(unsafe.SliceData(r.factors))
		C.cpu_combine(C.int(r.cpu), C.int(r.op), factors, sources, C.int(len(from)), destinations, C.int(len(to)), C.size_t(bytes))
	case collectives.Copy:
		C.cpu_copy(*sources, destinations, C.int(len(to)), C.size_t(bytes))
	case collectives.Exchange:
		C.cpu_exchange(sources, destinations, C.size_t(bytes))
	}
}

// Combiner is the CPU's kernel for one call, for a caller that follows a plan by itself.
type Combiner struct {
	format, op C.int
	short      shortSum
}

// CombinerOf returns the Combiner of a call, which must have passed Check and must not be a pre-multiplied sum.
func CombinerOf(call collectives.Call) Combiner {
	r := reductionOf(&Job{Call: call})
	return Combiner{C.int(r.cpu), C.int(r.op), shortSumOf(r)}
}

// CombinesInPairs reports whether a reduction gives the same bits if each block in turn is combined with the result so far.
func CombinesInPairs(call collectives.Call) bool {
	return schedule.PartialSize(call) == call.Type.Size() && call.Op != collectives.Avg && call.Op != collectives.WrappedAvg
}

// Combine reduces the blocks at `from`, in order, into every block at `to`.
func (c *Combiner) Combine(from, to []uintptr, bytes uint64) {
	if bytes <= shortSumBytes && len(to) == 1 && c.short != nil && floatmode.Usual() {
		c.short(from, to[0], bytes)
		return
	}
	C.cpu_combine(c.format, c.op, nil, (*C.uintptr_t)(unsafe.Pointer(&from[0])), C.int(len(from)),
		(*C.uintptr_t)(unsafe.Pointer(&to[0])), C.int(len(to)), C.size_t(bytes))
}

// copyStrided runs a copy between host addresses.
func copyStrided(c cuda.StridedCopy) { C.cpu_copy_strided((*C.strided_copy)(unsafe.Pointer(&c))) }

// allocHost returns memory that the Go runtime neither moves nor frees.
func allocHost(bytes int) (addr uintptr, free func()) {
	p := C.malloc(C.size_t(bytes))
	return uintptr(p), func() { C.free(p) }
}
