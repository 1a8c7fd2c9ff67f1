package main

import (
	"sync"
	"sync/atomic"

	"github.com/commsvc/commsvc/internal/client"
)

// request is what a handle of a request stands for.
type request struct {
	client.Request
	// handle is the handle while the entry is in use. While it is free, it is the last handle with the bit `vacant` set.
	handle atomic.Uintptr
	// pinned says that a thread which has not reserved the request may be using it, so the entry must not be used again.
	pinned atomic.Bool
}

const vacant = 1

// requestTable is like handles, but takes no lock and allocates nothing, unless many requests are in flight.
type requestTable struct {
	slots [requestSlots]atomic.Pointer[request]
	// spread counts the requests whose first slot was taken.
	spread atomic.Uintptr

	mu     sync.RWMutex
	others map[uintptr]*request
}

// A handle is firstRequest plus requestStep times a number, so it never equals a communicator's or a stream's. The number
// is a count of uses times 2*requestSlots, plus the slot, or plus requestSlots for those in no slot.
const firstRequest, requestStep, requestSlots = 0x7e90000008, 16, 1024

var requests = requestTable{others: map[uintptr]*request{}}

func handleOf(uses, slot uintptr) uintptr {
	return firstRequest + (uses*2*requestSlots+slot)*requestStep
}

func (t *requestTable) slotOf(handle uintptr) *atomic.Pointer[request] {
	return &t.slots[(handle-firstRequest)/requestStep%requestSlots]
}

// add returns a new entry with its handle. The caller must start its request, or remove it. A loop keeps each
// handle in the same place, so that `place` picks an entry that is free and in the cache.
func (t *requestTable) add(place uintptr) (*request, uintptr) {
	if r, handle := t.take(place / 8 % requestSlots); r != nil {
		return r, handle
	}
	number := t.spread.Add(1)
	if r, handle := t.take(number % requestSlots); r != nil {
		return r, handle
	}
	r, handle := &request{}, handleOf(number, requestSlots)
	r.handle.Store(handle)
	t.mu.Lock()
	defer t.mu.Unlock()
	t.others[handle] = r
	return r, handle
}

func (t *requestTable) take(slot uintptr) (*request, uintptr) {
	r := t.slots[slot].Load()
	if r == nil {
		t.slots[slot].CompareAndSwap(nil, freeEntry(handleOf(0, slot)))
		r = t.slots[slot].Load()
	}
	last := r.handle.Load()
	handle := last&^vacant + 2*requestSlots*requestStep
	if last&vacant == 0 || !r.handle.CompareAndSwap(last, handle) {
		return nil, 0
	}
	// Only the thread that has taken an entry replaces it, so that no other's handle goes with it.
	if r.pinned.Load() {
		t.slots[slot].Store(freeEntry(handle))
		return nil, 0
	}
	r.Recycle()
	return r, handle
}

func freeEntry(lastHandle uintptr) *request {
	r := &request{}
	r.handle.Store(lastHandle | vacant)
	return r
}

// get returns nil for a handle that is not live.
func (t *requestTable) get(handle uintptr) *request {
	if r := t.slotOf(handle).Load(); r != nil && r.handle.Load() == handle && handle&vacant == 0 {
		return r
	}
	t.mu.RLock()
	defer t.mu.RUnlock()
	return t.others[handle]
}

// pin is get for a call that another thread's wait may overlap. Either the entry's next user sees the pin, or this sees
// the handle gone.
func (t *requestTable) pin(handle uintptr) *request {
	if r := t.get(handle); r != nil {
		r.pinned.Store(true)
	}
	return t.get(handle)
}

// abandon is remove for a request whose start has failed, and of which some operations may still be in flight.
func (t *requestTable) abandon(handle uintptr) {
	t.pin(handle)
	t.remove(handle)
}

// remove is for a request that has been completed, or of which nothing is in flight.
func (t *requestTable) remove(handle uintptr) {
	if r := t.slotOf(handle).Load(); r != nil && r.handle.Load() == handle {
		r.handle.Store(handle | vacant)
		return
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	delete(t.others, handle)
}
