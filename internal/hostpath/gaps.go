package hostpath

// A collective whose buffer has gaps runs on a dense copy of that buffer, which has its blocks at their packed offsets.
//
// Cost: that of the dense collective, and one more copy of each such buffer.

import (
	"slices"
	"sync"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/collectives/path"
	"github.com/commsvc/commsvc/internal/pack"
	"github.com/commsvc/commsvc/shm"
)

// mostPacked bounds a dense copy. The sidecar takes a longer buffer piece by piece.
const mostPacked = 4 << 20

// TakesShape reports whether a collective on the path can have a buffer.
func TakesShape(b *collectives.Buffer) bool {
	if b.Layout.Dense() {
		return true
	}
	_, _, end := b.Blocks.Measure()
	return end <= mostPacked
}

// denseCopy stands in for a buffer with gaps during one collective.
type denseCopy struct {
	collectives.Buffer
	of     *collectives.Buffer
	memory []byte
}

var spareCopies = sync.Pool{New: func() any { return &denseCopy{} }}

// denseCopies has, by side, a copy or nil.
type denseCopies [2]*denseCopy

// replace returns a call's buffers, with a new copy in the place of each that has gaps.
func (all *denseCopies) replace(buffers [2]*collectives.Buffer) [2]*collectives.Buffer {
	for side, b := range buffers {
		if b.Extent == 0 || b.Layout.Dense() {
			continue
		}
		d := spareCopies.Get().(*denseCopy)
		_, _, d.Extent = b.Blocks.Measure()
		d.memory = slices.Grow(d.memory[:0], int(d.Extent))[:d.Extent]
		d.of, d.Addr, d.Blocks = b, shm.AddressOf(d.memory), b.Blocks
		all[side], buffers[side] = d, &d.Buffer
	}
	return buffers
}

// move packs the input or unpacks the output, if that has a copy. It needs a shm.Guard.
func (all *denseCopies) move(side collectives.Side) {
	if all[side] != nil {
		all[side].move(side)
	}
}

func (d *denseCopy) move(side collectives.Side) {
	for i := range d.Blocks.Count {
		part := d.Blocks.At(i)
		pack.Copy{Shape: &d.of.Shape, Addr: d.of.Addr, Part: part, Packed: d.Addr + uintptr(part.Offset), Unpacks: side == collectives.Recv}.Move()
	}
}

// release ends the use of the copies, and notes them in the call's route.
func (all *denseCopies) release(route *Route) {
	for side, d := range all {
		if d != nil {
			route.Direct, route.Why = false, path.HostGaps
			d.of, all[side] = nil, nil
			spareCopies.Put(d)
		}
	}
}
