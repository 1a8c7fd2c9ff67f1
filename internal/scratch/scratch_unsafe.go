package scratch

import (
	"runtime"
	"unsafe"
)

// address returns where data lies. Pinning makes data escape to the heap, where nothing moves.
func address(data []byte) uintptr {
	var pinner runtime.Pinner
	defer pinner.Unpin()
	pinner.Pin(unsafe.SliceData(data))
	return uintptr(unsafe.Pointer(unsafe.SliceData(data)))
}
