package main

// #include "shim.h"
import "C"

import (
	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/client"
	"github.com/commsvc/commsvc/internal/fault"
)

//export goTypeSize
func goTypeSize(datatype C.int, out *C.size_t) C.int {
	return guard(func() error {
		if out == nil {
			return errNull("size")
		}
		t := collectives.Datatype(datatype)
		if err := t.Check(); err != nil {
			return fault.From(err, fault.Arg)
		}
		*out = C.size_t(t.Size())
		return nil
	})
}

//export goCollective
func goCollective(kind C.int, send, recv C.uintptr_t, count C.size_t, datatype, op, root C.int, comm, stream C.uintptr_t) C.int {
	return withComm(comm, func(c *client.Comm) error {
		s, err := streamOf(stream)
		if err != nil {
			return err
		}
		return c.Issue(collectives.Call{
			Kind: collectives.Kind(kind), Count: uint64(count),
			Type: collectives.Datatype(datatype), Op: collectives.Op(op), Root: int32(root),
		}, uintptr(send), uintptr(recv), s)
	})
}
