package main

// #include "shim.h"
import "C"

import (
	"math"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/fault"
)

var types = newHandles[collectives.Type](firstMade, 2).within(math.MaxInt32)

// firstMade starts the numbers of the datatypes and operators that programs make. Those are apart from each other's and
// from the built-in ones, so that swapped arguments are caught.
const firstMade = 1 << 16

func typeOf(handle C.int) (collectives.Type, error) {
	if builtIn := collectives.Datatype(handle); handle < firstMade {
		if err := builtIn.Check(); err != nil {
			return collectives.Type{}, fault.From(err, fault.Arg)
		}
		return builtIn.Type(), nil
	}
	if t := types.get(uintptr(handle)); t != nil {
		return *t, nil
	}
	if t := typeInFunction(handle); t != nil {
		return *t, nil
	}
	return collectives.Type{}, fault.New(fault.Arg, "%d is not a datatype, or it has been freed", handle)
}

var builtInTypes = func() map[C.int]*collectives.Type {
	all := map[C.int]*collectives.Type{}
	for _, t := range collectives.Datatypes() {
		all[C.int(t)] = new(t.Type())
	}
	return all
}()

// sharedType is typeOf without a copy. The Type must not be changed.
func sharedType(handle C.int) (*collectives.Type, error) {
	if t := builtInTypes[handle]; t != nil {
		return t, nil
	}
	if t := types.get(uintptr(handle)); t != nil {
		return t, nil
	}
	t, err := typeOf(handle)
	return &t, err
}

// readType is typeOf into a zeroed Type. It is quicker for a built-in datatype, whose layout it does not copy.
func readType(t *collectives.Type, handle C.int) (err error) {
	if builtIn := collectives.Datatype(handle); handle < firstMade && builtIn.Check() == nil {
		t.Base, t.Bytes, t.Extent = builtIn, builtIn.Size(), builtIn.Size()
	} else {
		*t, err = typeOf(handle)
	}
	return err
}

//export goTypeMeasure
func goTypeMeasure(datatype C.int, extent C.int, out *C.size_t) C.int {
	return guard(func() error {
		t, err := typeOf(datatype)
		switch {
		case out == nil:
			return errNull([]string{"size", "extent"}[extent])
		case err != nil:
			return err
		}
		*out = C.size_t([]uint64{t.Bytes, t.Extent}[extent])
		return nil
	})
}

//export goTypeFree
func goTypeFree(handle *C.int) C.int {
	return guard(func() error { return freeMade(types, handle, "datatype") })
}

func freeMade[T any](table *handles[T], handle *C.int, name string) error {
	if handle == nil {
		return errNull("the pointer to the " + name)
	}
	if !table.remove(uintptr(*handle)) {
		return fault.New(fault.Arg, "%s %d is built in, was never made, or has been freed", name, *handle)
	}
	*handle = 0
	return nil
}
