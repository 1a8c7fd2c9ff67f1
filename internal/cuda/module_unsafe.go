package cuda

// #include <stdlib.h>
// #include "driver.h"
// #include "kernels/program.h"
import "C"

import "unsafe"

// Module is GPU code that is loaded into a context.
type Module uintptr

// Kernel is a function of a Module that takes a Program.
type Kernel uintptr

// LoadModule compiles PTX for the current context's GPU. The driver caches the result on disk.
func LoadModule(ptx string) (Module, error) {
	image := C.CString(ptx)
	defer C.free(unsafe.Pointer(image))
	var m C.handle
	err := check("cuModuleLoadData", C.drv_cuModuleLoadData(&m, unsafe.Pointer(image)))
	return Module(m), err
}

// Kernel returns the function with the given name.
func (m Module) Kernel(name string) (Kernel, error) {
	text := C.CString(name)
	defer C.free(unsafe.Pointer(text))
	var k C.handle
	err := check("cuModuleGetFunction", C.drv_cuModuleGetFunction(&k, C.handle(m), text))
	return Kernel(k), err
}

// MaxOperands is the most blocks that one step of a Program can read and write.
const MaxOperands = C.PROGRAM_WORDS - 1

// Program is a list of steps for one launch; see kernels/program.h.
type Program struct{ c C.program }

// Reset empties the program, and sets the length of its blocks and its operator.
func (p *Program) Reset(bytes uint64, op int32) {
	p.c.bytes, p.c.op, p.c.length = C.uint64_t(bytes), C.int32_t(op), 0
}

// Empty reports whether the program has no step.
func (p *Program) Empty() bool { return p.c.length == 0 }

// Add appends a step, or reports that there is no room for it.
func (p *Program) Add(from, to []uintptr) bool {
	if int(p.c.length)+len(from)+len(to) > MaxOperands {
		return false
	}
	words := append(p.c.words[:p.c.length], C.uint64_t(len(from))|C.uint64_t(len(to))<<32)
	for _, addrs := range [][]uintptr{from, to} {
		for _, addr := range addrs {
			words = append(words, C.uint64_t(addr))
		}
	}
	p.c.length = C.uint32_t(len(words))
	return true
}

// Launch enqueues k with a copy of p.
func (s Stream) Launch(k Kernel, p *Program) error {
	const blockBytes = C.PROGRAM_THREADS * C.PROGRAM_CHUNK
	blocks := (p.c.bytes + blockBytes - 1) / blockBytes
	return check("cuLaunchKernel",
		C.driver_launch(C.handle(k), C.uint(blocks), C.PROGRAM_THREADS, C.handle(s), unsafe.Pointer(&p.c)))
}
