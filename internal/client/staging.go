package client

import (
	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/internal/wire"
	"github.com/commsvc/commsvc/ipc"
	"github.com/commsvc/commsvc/streams"
)

// maxWindows bounds a rank's staging memory at 256 MiB.
const maxWindows = 256 << 20 / wire.WindowBytes

// staging is what a rank needs to stage operations on one stream. The stream runs them one after
// another, so any number in flight can share it.
type staging struct {
	// Guarded by c.order, and constant once set.
	window *ipc.Segment
	region uint32
	// helper runs the HelperLane.
	helper streams.Host

	// Guarded by p.mu.
	users    int
	orphaned bool
}

func (c *Comm) holdStagingLocked(stream streamKey) *staging {
	if c.stagings[stream] == nil {
		c.stagings[stream] = &staging{}
	}
	c.stagings[stream].users++
	return c.stagings[stream]
}

func (c *Comm) dropStagingLocked(o *operation) {
	s := o.staging
	s.orphaned = s.orphaned || o.orphaned
	if s.users--; s.users > 0 {
		return
	}
	delete(c.stagings, o.stream)
	// A broken stream may still hold copies for the window, so that one is never reused or unmapped.
	if s.window != nil && !s.orphaned {
		c.p.windows.Put(s.window)
	}
}

// openWindow makes the stream's window known to all who will use it, and places the operation's
// staged buffers in it.
func (o *operation) openWindow() (err error) {
	s := o.staging
	if s.window == nil {
		if s.window, err = o.comm.p.windows.Get(); err != nil {
			return err
		}
		if s.region, err = o.comm.shareWindow(s.window); err != nil {
			return err
		}
	}
	if ctx := o.stagesDevice(); ctx != 0 {
		if err := ctx.Do(func() error { _, err := s.window.Pin(); return err }); err != nil {
			return fault.New(fault.CUDA, "cannot pin memory for staging: %v", err)
		}
	}
	for side := range o.buffers {
		if b := &o.buffers[side]; b.staged() {
			b.place = wire.Place{Region: s.region, Offset: uint64(side) * collectives.PieceBytes, Staged: 1}
		}
	}
	return nil
}

// shareWindow returns the region by which the sidecar knows a window.
func (c *Comm) shareWindow(window *ipc.Segment) (uint32, error) {
	c.p.mu.Lock()
	region := c.session.windows[window]
	c.p.mu.Unlock()
	if region != 0 {
		return region, nil
	}
	region = c.session.exports.NewRegion()
	reply, err := c.call(&wire.Request{Body: &wire.Request_ShareWindow{ShareWindow: &wire.ShareWindow{Region: region}}}, window.FD())
	if err != nil {
		c.session.exports.Withdraw(region)
		return 0, err
	}
	if reply.GetFailure() != nil {
		return 0, reply.GetFailure().Err()
	}
	c.p.mu.Lock()
	defer c.p.mu.Unlock()
	c.session.windows[window] = region
	return region, nil
}

// stage copies a piece of one side between the buffer and the window, if that is the lane's job.
func (o *operation) stage(q streams.Queue, lane int, side collectives.Side, offset, length uint64) {
	b := &o.buffers[side]
	if !b.staged() || b.lane != lane {
		return
	}
	block := o.call.BlockBytes()
	if length == block {
		// The piece is the whole buffer, which has the same layout in the window.
		block, length = b.Bytes, b.Bytes
	}
	window := o.staging.window.Addr() + uintptr(b.place.Offset)
	for at := offset; at < b.Bytes; at += block {
		if side == collectives.Send {
			q.Copy(b.Context, window, b.Addr+uintptr(at), length)
		} else {
			q.Copy(b.Context, b.Addr+uintptr(at), window, length)
		}
		window += uintptr(length)
	}
}
