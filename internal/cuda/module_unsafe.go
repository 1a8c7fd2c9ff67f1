package cuda

// #include <stdlib.h>
// #include "driver.h"
// #include "kernels/program.h"
// #include "kernels/strided.h"
import "C"

import (
	"math"
	"unsafe"
)

// Module is GPU code that is loaded into a context.
type Module uintptr

// Kernel is a function of a Module that takes a Program or a StridedCopy.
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

// Program is a list of steps for one launch; see kernels/program.h.
type Program struct {
	c       C.program
	longest uint64
}

// Reset empties the program, and sets its operator and its sources' factors, if the kernel takes any.
func (p *Program) Reset(op int32, factors []float64) {
	// With too many factors no step fits, so they are never read.
	factors = factors[:min(len(factors), len(p.c.words))]
	for i, factor := range factors {
		p.c.words[i] = C.uint64_t(math.Float64bits(factor))
	}
	p.c.op, p.c.factors, p.c.length, p.longest = C.int32_t(op), C.uint32_t(len(factors)), C.uint32_t(len(factors)), 0
}

// Add appends a step on blocks of at least one byte, or reports that there is no room for it.
func (p *Program) Add(from, to []uintptr, bytes uint64) bool {
	if int(p.c.length)+2+len(from)+len(to) > len(p.c.words) {
		return false
	}
	words := append(p.c.words[:p.c.length], C.uint64_t(len(from))|C.uint64_t(len(to))<<32, C.uint64_t(bytes))
	for _, addrs := range [][]uintptr{from, to} {
		for _, addr := range addrs {
			words = append(words, C.uint64_t(addr))
		}
	}
	p.c.length, p.longest = C.uint32_t(len(words)), max(p.longest, bytes)
	return true
}

// Launch enqueues k with a copy of p, which must have a step. cgo demands that the object around p
// holds no Go pointer.
func (s Stream) Launch(k Kernel, p *Program) error {
	return s.launch(k, (p.longest+C.PROGRAM_CHUNK-1)/C.PROGRAM_CHUNK, unsafe.Pointer(&p.c))
}

// StridedSide is one end of a StridedCopy.
type StridedSide struct {
	Addr, Offset, Run uint64
	Count, Stride     [C.STRIDED_DIMS]uint64
}

// StridedCopy has the memory layout of strided_copy in kernels/strided.h.
type StridedCopy struct {
	From, To StridedSide
	Bytes    uint64
	Word     uint32
}

// This compiles only if the sizes agree.
var _ [C.sizeof_strided_copy]byte = [unsafe.Sizeof(StridedCopy{})]byte{}

// LaunchStrided enqueues k with c, which must not be empty.
func (s Stream) LaunchStrided(k Kernel, c StridedCopy) error {
	return s.launch(k, c.Bytes/uint64(c.Word), unsafe.Pointer(&c))
}

func (s Stream) launch(k Kernel, threads uint64, argument unsafe.Pointer) error {
	blocks := (threads + C.PROGRAM_THREADS - 1) / C.PROGRAM_THREADS
	return check("cuLaunchKernel", C.driver_launch(C.handle(k), C.uint(blocks), C.PROGRAM_THREADS, C.handle(s), argument))
}
