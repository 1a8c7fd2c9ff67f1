package main

// #include "shim.h"
import "C"

import (
	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/client"
	"github.com/commsvc/commsvc/internal/cuda"
	"github.com/commsvc/commsvc/internal/fault"
)

//export goAlloc
func goAlloc(bytes C.size_t, kind C.int, out *C.uintptr_t) C.int {
	return guard(func() error {
		if out == nil {
			return errNull("buf")
		}
		addr, err := process.Alloc(uint64(bytes), int(kind))
		if *out = C.uintptr_t(addr); err == nil && kind == client.HostMemory {
			C.sanitizer_mark_shared(*out, bytes, true)
		}
		return err
	})
}

//export goFree
func goFree(addr C.uintptr_t) C.int {
	return guard(func() error { return process.Free(uintptr(addr)) })
}

//export goMemoryKind
func goMemoryKind(addr C.uintptr_t, kind *C.int) C.int {
	return guard(func() error {
		if kind == nil {
			return errNull("kind")
		}
		*kind = client.HostMemory
		if _, onDevice := cuda.Lookup(uintptr(addr)); onDevice {
			*kind = client.DeviceMemory
		}
		return nil
	})
}

//export goRegister
func goRegister(addr C.uintptr_t, bytes C.size_t, comm C.uintptr_t) C.int {
	return withComm(comm, func(c *client.Comm) error { return c.Register(uintptr(addr), uint64(bytes)) })
}

//export goDeregister
func goDeregister(addr, comm C.uintptr_t) C.int {
	return withComm(comm, func(c *client.Comm) error { return c.Deregister(uintptr(addr)) })
}

//export goTrim
func goTrim() C.int { return guard(process.Trim) }

//export goCommLastPath
func goCommLastPath(comm C.uintptr_t, out *C.commsvc_path_t) C.int {
	return withComm(comm, func(c *client.Comm) error {
		if out == nil {
			return errNull("path")
		}
		if out.size < C.sizeof_commsvc_path_t {
			return fault.New(fault.Arg, "path->size is %d: set it to sizeof(commsvc_path_t)", out.size)
		}
		p := c.LastPath()
		*out = C.commsvc_path_t{
			size: out.size, send: C.int(p.Buffers[collectives.Send]), recv: C.int(p.Buffers[collectives.Recv]), processor: C.int(p.Processor),
		}
		giveText(out.reason[:], p.Reason)
		return nil
	})
}
