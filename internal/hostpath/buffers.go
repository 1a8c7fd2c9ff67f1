package hostpath

import (
	"math/bits"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/shm"
)

// hostBuffers remembers buffers that were found to be host memory, since asking the driver takes longer than a short
// message does. It is a direct-mapped cache, with room for a window of messages that each have their own buffer.
type hostBuffers struct {
	known *[1 << hostBufferBits]collectives.Span
}

const hostBufferBits = 8

// entry counts the address in units of about the buffer's length, so that neighboring buffers do not collide.
func (b *hostBuffers) entry(e *End) *collectives.Span {
	const goldenRatio = 0x9e3779b97f4a7c15 // spreads consecutive numbers evenly
	return &b.known[uint64(e.Addr)>>(bits.Len64(e.Bytes>>1)&63)*goldenRatio>>(64-hostBufferBits)]
}

// knows reports whether an end's buffer was host memory. It may have been freed since, and its address given to a GPU. An
// access then faults.
func (b *hostBuffers) knows(e *End) bool {
	return b.known != nil && *b.entry(e) == collectives.Span{Offset: uint64(e.Addr), Bytes: e.Bytes}
}

// onHost reports whether an end's buffer is host memory.
func (b *hostBuffers) onHost(owner Owner, e *End) bool {
	if b.knows(e) && shm.Probe(e.Addr, e.Bytes) == nil {
		return true
	}
	if b.known == nil {
		b.known = new([1 << hostBufferBits]collectives.Span)
	}
	entry := b.entry(e)
	if *entry = (collectives.Span{}); !owner.OnHost(e.Addr, e.Bytes) {
		return false
	}
	*entry = collectives.Span{Offset: uint64(e.Addr), Bytes: e.Bytes}
	return true
}
