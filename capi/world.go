package main

// #include "shim.h"
import "C"

import (
	"sync"

	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/shm"
)

// worldState counts the calls of commsvc_init, so that libraries in one program can each make one.
type worldState struct {
	// joining is held through commsvc_init, and mu only briefly.
	joining, mu sync.Mutex
	handle      C.uintptr_t
	inits       int
}

var world worldState

// forget notes that a handle, which may be the world's, has been freed directly.
func (w *worldState) forget(handle C.uintptr_t) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.handle == handle {
		w.handle = 0
	}
}

// share counts one more user of the world, if there is one.
func (w *worldState) share() C.uintptr_t {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.handle != 0 {
		w.inits++
	}
	return w.handle
}

//export goInit
func goInit(out *C.uintptr_t) C.int {
	return guard(func() error {
		if out == nil {
			return errNull("world")
		}
		world.joining.Lock()
		defer world.joining.Unlock()
		if *out = world.share(); *out != 0 {
			return nil
		}
		c, err := process.JoinWorld()
		if err != nil {
			return err
		}
		*out = C.uintptr_t(comms.add(c))
		world.mu.Lock()
		defer world.mu.Unlock()
		world.handle, world.inits = *out, 1
		return nil
	})
}

//export goFinalize
func goFinalize() C.int {
	return guard(func() error {
		world.mu.Lock()
		inits, handle := world.inits, world.handle
		if world.inits = max(inits-1, 0); world.inits == 0 {
			world.handle = 0
		}
		world.mu.Unlock()
		switch {
		case inits == 0:
			return fault.New(fault.Arg, "commsvc_finalize has no commsvc_init to undo")
		case inits == 1 && handle != 0:
			return free(handle)
		}
		return nil
	})
}

//export goEnableHooks
func goEnableHooks() { shm.SetHook(func() bool { return C.shim_progress() != 0 }) }

//export goExiting
func goExiting() C.bool { return C.bool(process.Exiting()) }
