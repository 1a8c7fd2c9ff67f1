package commsvc

import (
	"slices"
	"sync"
)

// keeper holds the slices of one communicator's operations, which the client knows only by address.
type keeper struct {
	mu   sync.Mutex
	held []*hold
}

type hold struct {
	buffers [2]Buffer
	// It lasts until so many operations have retired. That is not known while its call or request is open.
	until uint64
	known bool
}

// keepers has those that hold something. A closed communicator's stays if a stream never passed its operation.
var keepers sync.Map

// hold returns nil if the buffers are not Go's.
func (c *Comm) hold(buffers [2]Buffer) *hold {
	if buffers[0].pointer == nil && buffers[1].pointer == nil {
		return nil
	}
	k, h := &c.keeper, &hold{buffers: buffers}
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.held = append(k.held, h); len(k.held) == 1 {
		keepers.Store(k, nil)
	}
	return h
}

// release ends a hold: now, or with `onStream` once the plain calls and waits so far have retired.
func (c *Comm) release(h *hold, onStream bool) {
	if h == nil {
		return
	}
	stats := c.client.Stats()
	c.keeper.mu.Lock()
	if h.known = true; onStream {
		h.until = stats.Issued
	}
	c.keeper.mu.Unlock()
	c.keeper.drop(stats.Retired)
}

func (c *Comm) tidy() { c.keeper.drop(c.client.Stats().Retired) }

func (k *keeper) drop(retired uint64) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.held = slices.DeleteFunc(k.held, func(h *hold) bool { return h.known && h.until <= retired }); len(k.held) == 0 {
		keepers.Delete(k)
	}
}
