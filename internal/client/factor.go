package client

// The factor of a pre-multiplied sum may lie in memory that the stream has yet to write. The first half of the
// hand-off then copies it into the operation's slot, where the sidecar reads it once the rank is ready.

import (
	"fmt"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/cuda"
	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/shm"
	"github.com/commsvc/commsvc/streams"
)

func (o *operation) takeFactor(c *Comm, factor collectives.Factor, on target) (err error) {
	if o.Factor = factor.Value; factor.Addr == 0 || !o.Call.Kind.Reduces() {
		return nil
	}
	o.FactorInSlot, o.factorAddr = true, factor.Addr
	memory, err := c.p.inspectMemory(factor.Addr, o.Call.Type.FactorType().Size(), on)
	if o.factorContext = memory.Context; err != nil {
		return fmt.Errorf("the factor (%#x) %w", factor.Addr, err)
	}
	return nil
}

func (o *operation) slotFactorAddr() uintptr { return shm.AddressOf(o.slot.Factor[:]) }

// pinFactor needs the context of a CUDA stream to be current.
func (o *operation) pinFactor() error {
	h := o.handoff
	if !o.FactorInSlot || !h.on.onCUDA() && h.recording == nil {
		return nil
	}
	pin := func() error {
		_, err := h.comm.mailbox.pin(h.on.contextID, o.slotFactorAddr(), 1)
		return err
	}
	var err error
	if h.on.onCUDA() {
		err = pin()
	} else if o.factorContext != 0 {
		err = o.factorContext.Do(pin)
	}
	if err != nil {
		return fault.New(fault.CUDA, "cannot pin memory for the factor: %v", err)
	}
	return nil
}

func (o *operation) stageFactor(q streams.Queue) {
	if o.FactorInSlot {
		bytes := o.Call.Type.FactorType().Size()
		q.Copy(o.factorContext, o.slotFactorAddr(), o.factorAddr, cuda.Box{Run: bytes, Rows: 1, Pitch: bytes, Planes: 1, Slab: bytes}, true)
	}
}
