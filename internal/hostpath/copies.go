package hostpath

// A message is in its packed form while it is in a ring. So a buffer with gaps is packed and unpacked by the copies that it
// takes anyway. Everything here needs a shm.Guard.

import (
	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/layout"
	"github.com/commsvc/commsvc/internal/pack"
	"github.com/commsvc/commsvc/shm"
)

// leastSpoiled is the length from which shm.Spoil pays.
const leastSpoiled = 1 << 10

// read copies a part of the buffer's packed form out of the buffer.
func (e *End) read(offset, bytes uint64, to uintptr) {
	if e.WithGaps == nil {
		shm.Move(to, e.Addr+uintptr(offset), bytes)
	} else {
		pack.Copy{Shape: &e.WithGaps.Shape, Addr: e.Addr, Part: collectives.Span{Offset: offset, Bytes: bytes}, Packed: to}.Move()
	}
}

// write copies a part of the buffer's packed form into the buffer.
func (e *End) write(offset, bytes uint64, from uintptr) {
	if e.WithGaps == nil {
		shm.Move(e.Addr+uintptr(offset), from, bytes)
	} else {
		pack.Copy{Shape: &e.WithGaps.Shape, Addr: e.Addr, Part: collectives.Span{Offset: offset, Bytes: bytes}, Packed: from, Unpacks: true}.Move()
	}
}

// copyIn is read into a circular buffer, at a position.
func (e *End) copyIn(offset, bytes uint64, buffer []byte, position uint64) {
	for moved := uint64(0); moved < bytes; {
		to, n := layout.Stretch(buffer, position+moved, bytes-moved)
		e.read(offset+moved, n, to)
		moved += n
	}
}

// copyOut is write from a circular buffer, whose contents it may spoil.
func (e *End) copyOut(offset, bytes uint64, buffer []byte, position uint64) {
	for moved := uint64(0); moved < bytes; {
		from, n := layout.Stretch(buffer, position+moved, min(bytes-moved, pipelineChunk))
		e.write(offset+moved, n, from)
		if moved += n; n >= leastSpoiled {
			shm.Spoil(from, n)
		}
	}
}
