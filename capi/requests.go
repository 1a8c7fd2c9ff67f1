package main

// #include "shim.h"
import "C"

import (
	"slices"
	"sync/atomic"

	"github.com/commsvc/commsvc/internal/client"
	"github.com/commsvc/commsvc/internal/fault"
)

// requestsOf returns an array of handles, and their requests: nil for COMMSVC_REQUEST_NULL. It uses `room` if they fit.
func requestsOf(first *C.uintptr_t, count C.int, room []*client.Request) ([]C.uintptr_t, []*client.Request, error) {
	if count < 0 {
		return nil, nil, fault.New(fault.Arg, "count %d is negative", count)
	}
	if first == nil && count > 0 {
		return nil, nil, errNull("the pointer to the request")
	}
	if int(count) > len(room) {
		room = make([]*client.Request, count)
	}
	handles, found := array(first, int(count)), room[:count]
	for i, handle := range handles {
		if handle == 0 {
			continue
		}
		r := requests.get(uintptr(handle))
		if r == nil {
			return nil, nil, errNoRequest(handle)
		}
		found[i] = &r.Request
	}
	return handles, found, nil
}

func errNoRequest(handle C.uintptr_t) error {
	return fault.New(fault.Arg, "%#x is not a request, or it has been completed", handle)
}

func completed(handle *C.uintptr_t) {
	if *handle != 0 {
		requests.remove(uintptr(*handle))
	}
	*handle = 0
}

//export goWait
func goWait(count C.int, first *C.uintptr_t, out *C.commsvc_status_t, handle C.uintptr_t) (code C.int) {
	defer catch(&code)
	var room [fewRequests]*client.Request
	handles, found, err := requestsOf(first, count, room[:])
	if err != nil {
		return setError(err)
	}
	stream, err := streamOf(handle)
	if err != nil {
		return setError(err)
	}
	if out != nil && handle != blocking {
		return setError(errStatusOfStream)
	}
	var statuses []client.Status
	if out != nil {
		const few = 8
		statuses = slices.Grow(make([]client.Status, 0, few), int(count))[:count]
	}
	done, err := process.WaitInto(found, statuses, stream)
	for i := 0; done && i < len(handles); i++ {
		if completed(&handles[i]); out != nil {
			giveStatus(&array(out, len(statuses))[i], statuses[i])
		}
	}
	return codeOf(err)
}

// With more than fewRequests, a waitany checks its whole array only if none is done.
const fewRequests = 64

// lastDone is where the last search ended. The next search starts there, so draining an array takes linear time.
var lastDone atomic.Int64

// findDone returns the index of a request that is done. It gives up at an invalid handle.
func findDone(handles []C.uintptr_t) (index int, found bool) {
	start := int(lastDone.Load())
	for step := range handles {
		i := (start + step) % len(handles)
		if handles[i] == 0 {
			continue
		}
		if r := requests.get(uintptr(handles[i])); r == nil {
			break
		} else if process.IsDone(&r.Request) {
			lastDone.Store(int64(i))
			return i, true
		}
	}
	return 0, false
}

//export goWaitAny
func goWaitAny(count C.int, first *C.uintptr_t, out *C.int, status *C.commsvc_status_t) C.int {
	return guard(func() error {
		skipped := 0
		if first != nil && count > fewRequests {
			all := array(first, int(count))
			if i, found := findDone(all); found {
				first, count, skipped = &all[i], 1, i
			}
		}
		var room [fewRequests]*client.Request
		handles, found, err := requestsOf(first, count, room[:])
		if err == nil {
			err = give(out, "index", client.Undefined)
		}
		if err != nil {
			return err
		}
		index, result, err := process.WaitAny(found)
		if giveStatus(status, result); index >= 0 {
			*out = C.int(skipped + index)
			completed(&handles[index])
		}
		return err
	})
}

//export goTest
func goTest(handle *C.uintptr_t, out *C.int, status *C.commsvc_status_t) C.int {
	return guard(func() error {
		var room [1]*client.Request
		_, found, err := requestsOf(handle, 1, room[:])
		if err == nil {
			err = give(out, "done", 0)
		}
		if err != nil {
			return err
		}
		done, result, err := process.Test(found[0])
		if done {
			*out = 1
			giveStatus(status, result)
			completed(handle)
		}
		return err
	})
}

//export goCancel
func goCancel(handle C.uintptr_t) C.int {
	return guard(func() error {
		if handle == 0 {
			return errNull("the request")
		}
		r := requests.pin(uintptr(handle))
		if r == nil {
			return errNoRequest(handle)
		}
		return r.Cancel()
	})
}
