package cuda

// #include "driver.h"
import "C"

import (
	"sync"
	"sync/atomic"
)

// Allocator is where device memory has come from.
type Allocator uint8

// The allocators.
const (
	Plain   Allocator = iota + 1 // cudaMalloc
	Managed                      // cudaMallocManaged
	Pooled                       // cudaMallocAsync
	Virtual                      // cuMemMap
)

// Allocation describes the device or managed memory around an address. Of virtual memory, it is one
// mapped piece.
type Allocation struct {
	Start      uintptr
	Size       uint64
	ID         uint64  // never reused in this process, though addresses are; new at each mapping
	Context    Context // 0 for Pooled and Virtual
	Ordinal    int
	Allocator  Allocator
	Exportable bool // by Export, or if Virtual by ExportPiece
}

// End returns the address after the last byte.
func (a *Allocation) End() uintptr { return a.Start + uintptr(a.Size) }

// Lookup returns the allocation that holds addr, or false for host memory, pinned or not. It needs
// no context, and works where there is no driver.
func Lookup(addr uintptr) (Allocation, bool) {
	if Load() != nil {
		return Allocation{}, false
	}
	id := uint64(C.driver_buffer_id(C.handle(addr)))
	if id == 0 {
		return Allocation{}, false
	}
	memo := &described[id%uint64(len(described))]
	if a := memo.Load(); a != nil && a.ID == id && addr >= a.Start && addr < a.End() {
		return *a, true
	}
	a, found := describe(addr)
	if found && (a.Allocator == Plain || a.Allocator == Virtual) {
		memo.Store(new(a))
	}
	return a, found
}

// described remembers allocations by their ids, since asking for that alone is quicker.
var described [1024]atomic.Pointer[Allocation]

func describe(addr uintptr) (Allocation, bool) {
	var info C.pointer_info
	if C.driver_pointer_info(C.handle(addr), &info) != 0 || info.memory_type != C.CU_MEMORYTYPE_DEVICE && info.managed == 0 {
		return Allocation{}, false
	}
	a := Allocation{
		Start: uintptr(info.start), Size: uint64(info.size), ID: uint64(info.buffer_id),
		Context: Context(info.context), Ordinal: int(info.ordinal),
	}
	switch {
	case info.managed != 0:
		a.Allocator = Managed
	case info.pool != 0:
		a.Allocator = Pooled
	case info.context == 0:
		a.Allocator, a.Exportable = Virtual, info.handle_types&fileDescriptor != 0
		a.Start, a.Size = uintptr(info.mapping_start), uint64(info.mapping_size)
	default:
		a.Allocator, a.Exportable = Plain, info.exportable != 0
	}
	return a, true
}

// MappedBytes returns how many bytes are mapped from addr to the end of its allocation.
func MappedBytes(addr uintptr) (uint64, error) {
	var base C.handle
	var size C.size_t
	if err := check("cuMemGetAddressRange", C.drv_cuMemGetAddressRange_v2(&base, &size, C.handle(addr))); err != nil {
		return 0, err
	}
	return uint64(base) + uint64(size) - uint64(addr), nil
}

// Alloc allocates device memory.
func Alloc(bytes uint64) (uintptr, error) {
	var addr C.handle
	err := check("cuMemAlloc", C.drv_cuMemAlloc_v2(&addr, C.size_t(bytes)))
	return uintptr(addr), err
}

// AllocManaged allocates managed memory.
func AllocManaged(bytes uint64) (uintptr, error) {
	var addr C.handle
	err := check("cuMemAllocManaged", C.drv_cuMemAllocManaged(&addr, C.size_t(bytes), C.CU_MEM_ATTACH_GLOBAL))
	return uintptr(addr), err
}

// Free frees memory from Alloc or AllocManaged. It blocks while any stream of the process waits.
func Free(addr uintptr) error { return check("cuMemFree", C.drv_cuMemFree_v2(C.handle(addr))) }

// Pin makes host memory reachable from every context, unless it already is, and returns its address
// on the device. It asks the driver each time, because destroying a context undoes its pinning.
func Pin(addr uintptr, bytes int) (uintptr, error) {
	device, _, err := PinAnew(addr, bytes)
	return device, err
}

// PinAnew is Pin, and reports whether it is the current context that has pinned the memory, just now.
func PinAnew(addr uintptr, bytes int) (_ uintptr, anew bool, _ error) {
	const portableAndMapped = C.CU_MEMHOSTREGISTER_PORTABLE | C.CU_MEMHOSTREGISTER_DEVICEMAP
	var device C.handle
	code := C.drv_cuMemHostGetDevicePointer_v2(&device, C.handle(addr), 0)
	if anew = code == C.CUDA_ERROR_INVALID_VALUE; anew {
		registered := C.drv_cuMemHostRegister_v2(C.handle(addr), C.size_t(bytes), portableAndMapped)
		if err := check("cuMemHostRegister", registered); err != nil {
			return 0, false, err
		}
		code = C.drv_cuMemHostGetDevicePointer_v2(&device, C.handle(addr), 0)
	}
	return uintptr(device), anew, check("cuMemHostGetDevicePointer", code)
}

// Unpin undoes Pin. It blocks while any stream of the process waits.
func Unpin(addr uintptr) error {
	return check("cuMemHostUnregister", C.drv_cuMemHostUnregister(C.handle(addr)))
}

// IPCHandle lets another process map an allocation.
type IPCHandle [64]byte

// Export returns the handle of the allocation that starts at addr.
func Export(addr uintptr) (IPCHandle, error) {
	var raw C.ipc_handle
	err := check("cuIpcGetMemHandle", C.drv_cuIpcGetMemHandle(&raw, C.handle(addr)))
	var h IPCHandle
	for i, b := range raw.bytes {
		h[i] = byte(b)
	}
	return h, err
}

// importing lets threads open a handle in turn. The driver refuses two that open it at once.
var importing sync.Mutex

// Import maps another process's allocation. It stays allocated until CloseImport, even if its owner
// frees it or dies. In a context on another GPU than the allocation's, it enables peer access.
func Import(h IPCHandle) (uintptr, error) {
	importing.Lock()
	defer importing.Unlock()
	var raw C.ipc_handle
	for i, b := range h {
		raw.bytes[i] = C.uchar(b)
	}
	var addr C.handle
	err := check("cuIpcOpenMemHandle", C.drv_cuIpcOpenMemHandle_v2(&addr, raw, C.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS))
	return uintptr(addr), err
}

// CloseImport undoes Import.
func CloseImport(addr uintptr) error {
	return check("cuIpcCloseMemHandle", C.drv_cuIpcCloseMemHandle(C.handle(addr)))
}
