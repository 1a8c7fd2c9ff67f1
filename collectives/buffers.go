package collectives

import (
	"errors"
	"fmt"
)

// InPlace is the address COMMSVC_IN_PLACE.
const InPlace = ^uintptr(0)

// Buffer is a range of a rank's memory. The zero Buffer is one that the call does not use.
type Buffer struct {
	Addr  uintptr
	Bytes uint64
}

func (b Buffer) end() uintptr { return b.Addr + uintptr(b.Bytes) }

// Buffers turns a rank's pointer arguments into the ranges that it reads and writes, by Side. It
// resolves InPlace, and refuses every overlap but the in-place forms, for which plans are safe.
func (c Call) Buffers(send, recv uintptr, rank, size int) ([2]Buffer, error) {
	block := c.BlockBytes()
	in := Buffer{send, block * c.Blocks(Send, rank, size)}
	out := Buffer{recv, block * c.Blocks(Recv, rank, size)}
	own := uintptr(block) * uintptr(rank)

	// gap is where the in-place input starts, from the start of the output.
	var gap uintptr
	if c.Kind == Allgather || c.Kind == Gather {
		gap = own
	}
	switch {
	case c.Kind == Scatter && in.Bytes > 0 && (recv == InPlace || recv == send+own):
		out = Buffer{}
	case send == InPlace && c.Kind != Scatter && out.Bytes > 0 && recv != InPlace:
		if recv == 0 {
			return [2]Buffer{}, errors.New("recv is NULL")
		}
		in.Addr = recv + gap
	}

	buffers := [2]Buffer{in, out}
	for side, b := range buffers {
		switch {
		case b.Bytes == 0:
			buffers[side] = Buffer{}
		case b.Addr == 0:
			return buffers, fmt.Errorf("%s is NULL", c.BufferName(Side(side)))
		case b.Addr == InPlace:
			return buffers, fmt.Errorf("%s cannot be COMMSVC_IN_PLACE on this rank", c.BufferName(Side(side)))
		case b.end() < b.Addr:
			return buffers, fmt.Errorf("%s runs past the end of memory", c.BufferName(Side(side)))
		}
	}

	in, out = buffers[Send], buffers[Recv]
	overlap := in.Addr < out.end() && out.Addr < in.end()
	inPlace := c.Kind != Scatter && in.Addr == out.Addr+gap || c.Kind == ReduceScatter && out.Addr == in.Addr+own
	if overlap && !inPlace {
		return buffers, fmt.Errorf("send (%d bytes at %#x) and recv (%d bytes at %#x) overlap: "+
			"pass separate buffers, or COMMSVC_IN_PLACE", in.Bytes, in.Addr, out.Bytes, out.Addr)
	}
	return buffers, nil
}

// BufferName returns what the C interface calls a side of c.
func (c Call) BufferName(side Side) string {
	if c.Kind == Bcast {
		return "buf"
	}
	return side.String()
}
