package fabric

// #include <stddef.h>
// #include <stdint.h>
import "C"

import (
	"runtime/cgo"
	"unsafe"
)

// This has a file of its own, because one that exports a function can define none in C.
//
//export ucxLanding
func ucxLanding(owner C.uintptr_t, h *C.uint64_t, length C.size_t) C.uintptr_t {
	return C.uintptr_t(cgo.Handle(owner).Value().(listener).landing((*header)(unsafe.Pointer(h)), uint64(length)))
}
