package client

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/cuda"
	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/internal/wire"
	"github.com/commsvc/commsvc/ipc"
	"github.com/commsvc/commsvc/shm"
)

// The kinds of memory, with the values of commsvc.h.
const (
	HostMemory = iota + 1
	DeviceMemory
)

// maxAlloc is beyond any machine's memory, and so catches a negative length.
const maxAlloc = 1 << 50

// Alloc returns memory that can be used directly.
func (p *Process) Alloc(bytes uint64, kind int) (addr uintptr, err error) {
	ctx := cuda.Context(0)
	if kind == DeviceMemory {
		ctx = cuda.CurrentContext()
	}
	switch {
	case kind != HostMemory && kind != DeviceMemory:
		return 0, fault.New(fault.Arg, "%d is not COMMSVC_MEMORY_HOST or COMMSVC_MEMORY_DEVICE", kind)
	case bytes > maxAlloc:
		return 0, fault.New(fault.Arg, "%d bytes are more than any memory: was the number negative?", bytes)
	case kind == DeviceMemory && ctx == 0:
		return 0, fault.New(fault.Arg, "this thread has no CUDA context to allocate from: call cudaSetDevice first")
	case bytes == 0:
		return 0, nil
	case kind == HostMemory:
		if addr, err = p.heap.AllocHost(int(bytes)); err != nil {
			return 0, fault.From(err, fault.System)
		}
	default:
		if addr, err = p.heap.AllocDevice(ctx, bytes); err != nil {
			return 0, fault.New(fault.CUDA, "cannot allocate %d bytes of device memory: %v", bytes, err)
		}
	}
	return addr, nil
}

// Free frees memory from Alloc.
func (p *Process) Free(addr uintptr) error {
	if addr == 0 {
		return nil
	}
	p.frees.Add(1)
	if err := p.heap.Free(addr); errors.Is(err, ipc.ErrNotAllocated) {
		return fault.New(fault.Arg, "cannot free %#x: %v", addr, err)
	} else if err != nil {
		return fault.From(err, fault.CUDA)
	}
	for _, s := range p.sessions() {
		s.exports.SweepRange(addr, addr+1)
	}
	return nil
}

func (p *Process) sessions() (all []*session) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, c := range p.comms {
		if c.joined && !slices.Contains(all, c.session) {
			all = append(all, c.session)
		}
	}
	return all
}

// Trim returns when no sidecar holds memory that this process has freed.
func (p *Process) Trim() error {
	for _, s := range p.sessions() {
		if err := s.trim(); err != nil {
			return err
		}
	}
	return nil
}

func (s *session) trim() error {
	s.exports.Sweep()
	reply, forget := s.ask(&wire.Request{Body: &wire.Request_Unshare{Unshare: &wire.Unshare{}}}, wire.NoFD)
	defer forget()
	for range stuckLimit / shm.Tick {
		select {
		case <-reply:
			return nil
		case <-s.gone:
			return nil
		case <-time.After(shm.Tick):
			if s.p.env.Interrupted() {
				return errInterrupted
			}
		}
	}
	return fault.New(fault.Timeout, "the sidecar (pid %d) has not let go of freed memory in %v", s.conn.PID, stuckLimit)
}

// Register shares a range now, and notes that it keeps its pages.
func (c *Comm) Register(addr uintptr, bytes uint64) error {
	if err := c.enter(); err != nil {
		return err
	}
	defer c.exit()
	if bytes > 0 {
		if addr == 0 || bytes > maxAlloc {
			return c.refuse("register", fmt.Errorf("%d bytes at %#x are not a buffer", bytes, addr))
		}
		m, err := c.p.heap.Inspect(addr, bytes)
		if err != nil {
			return c.refuse("register", fmt.Errorf("the buffer (%#x) %w", addr, err))
		}
		if !c.forceStaging {
			if _, err := c.session.exports.Share(m, c.offer); err != nil {
				return err
			}
		}
	}
	c.p.mu.Lock()
	defer c.p.mu.Unlock()
	c.registered = append(c.registered, collectives.Span{Offset: uint64(addr), Bytes: bytes})
	return nil
}

// Deregister undoes the latest Register of an address.
func (c *Comm) Deregister(addr uintptr) error {
	c.p.mu.Lock()
	defer c.p.mu.Unlock()
	for i, s := range slices.Backward(c.registered) {
		if s.Offset == uint64(addr) {
			c.registered = slices.Delete(c.registered, i, i+1)
			return nil
		}
	}
	return c.refuse("deregister", fmt.Errorf("%#x is not the start of a registered range", addr))
}

func (c *Comm) isRegistered(b collectives.Buffer) bool {
	c.p.mu.Lock()
	defer c.p.mu.Unlock()
	return slices.ContainsFunc(c.registered, func(s collectives.Span) bool {
		return s.Offset <= uint64(b.Addr) && uint64(b.Addr)+b.Extent <= s.End()
	})
}
