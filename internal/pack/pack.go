// Package pack copies between a buffer of any datatype and its packed form: by the CPU on the host, and by a kernel
// on a GPU. It also applies user-defined operators, to packed blocks.
//
// Nothing here but Load blocks while a CUDA stream of the process waits. Until the kernel is loaded, the driver's own
// copies take its place. Memory is pinned and allocated, which never blocks; it is uploaded in the order of the stream
// that needs it; and it is reused, never freed.
package pack

import (
	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/collectives/typemap"
	"github.com/commsvc/commsvc/internal/cuda"
	"github.com/commsvc/commsvc/shm"
	"github.com/commsvc/commsvc/streams"
)

// Copy is a copy between a Part of a buffer's packed form, which lies at Packed, and the buffer itself.
type Copy struct {
	Shape   *collectives.Shape
	Addr    uintptr // of the buffer's lowest byte
	Part    collectives.Span
	Packed  uintptr
	Unpacks bool
}

// OnHost does the copy between two ranges of host memory. A bad address is an error, not a crash.
func (c Copy) OnHost() error { return shm.Guard(c.Move) }

// Move is OnHost within a shm.Guard.
func (c Copy) Move() {
	packed := c.Packed
	c.Shape.Layout.EachRows(c.Part, func(rows collectives.Rows) {
		switch first := c.Addr + uintptr(rows.At); {
		case c.Shape.Map != nil:
			moveMapped(c.Shape.Map, rows, first, packed, c.Unpacks)
		case c.Unpacks:
			shm.MoveRows(first+uintptr(rows.Offset), packed, rows.Bytes, rows.Count, rows.Pitch, rows.Bytes)
		default:
			shm.MoveRows(packed, first+uintptr(rows.Offset), rows.Bytes, rows.Count, rows.Bytes, rows.Pitch)
		}
		packed += uintptr(rows.Count * rows.Bytes)
	})
}

func moveMapped(m *typemap.Map, rows collectives.Rows, base, packed uintptr, unpacks bool) {
	for range rows.Count {
		for at, bytes := range m.Runs(rows.Offset, rows.End()) {
			to, from := packed, base+uintptr(at)
			if unpacks {
				to, from = from, to
			}
			switch bytes {
			case 4:
				shm.MoveOne[[4]byte](to, from)
			case 8:
				shm.MoveOne[[8]byte](to, from)
			default:
				shm.Move(to, from, bytes)
			}
			packed += uintptr(bytes)
		}
		base += uintptr(rows.Pitch)
	}
}

// AddTo makes the copy a step of a queue. `owner` is the buffer's context, or 0 for host memory.
func (c Copy) AddTo(q streams.Queue, owner cuda.Context) {
	q.Do(owner, func(stream cuda.Stream) error {
		if owner == 0 {
			return c.OnHost()
		}
		return c.Enqueue(stream, owner)
	})
}

// Enqueue puts the copy on a stream, whose context must be current. The buffer is device memory of `owner`, and the
// packed form is device memory or pinned. The caller keeps the Shape's Map alive until the stream has passed the copy.
func (c Copy) Enqueue(stream cuda.Stream, owner cuda.Context) error {
	if c.Part.Bytes == 0 {
		return nil
	}
	// The driver's copies also reach the memory of other GPUs, which a kernel may not.
	if !c.Shape.Layout.Dense() && owner == cuda.CurrentContext() {
		if g, err := stateOf(owner); err != nil {
			return err
		} else if packed, reached := g.reach(c.Packed); reached && g.loaded() {
			return c.launch(stream, g, packed)
		}
	}
	packed := c.Packed
	for at, box := range c.Shape.Boxes(c.Part) {
		if err := stream.CopyBox(packed, c.Addr+uintptr(at), cuda.Box(box), !c.Unpacks); err != nil {
			return err
		}
		packed += uintptr(box.Bytes())
	}
	return nil
}

// widestWord is the most that a thread of the kernel moves.
const widestWord = 16

func (c Copy) launch(stream cuda.Stream, g *contextState, packed uintptr) error {
	layout := &c.Shape.Layout
	argument := cuda.PackCopy{Packed: uint64(packed), Bytes: c.Part.Bytes}
	argument.Buffer = cuda.StridedSide{Addr: uint64(c.Addr), Offset: c.Part.Offset, Run: layout.Run}
	bits := widestWord | uint64(c.Addr|packed) | c.Part.Offset | c.Part.Bytes | layout.Run
	for i, d := range layout.Dims {
		argument.Buffer.Count[i], argument.Buffer.Stride[i], bits = d.Count, d.Stride, bits|d.Stride
	}
	if m := c.Shape.Map; m != nil {
		entries, err := g.upload(m, stream)
		if err != nil {
			return err
		}
		argument.Entries, argument.Runs, bits = uint64(entries), uint32(m.Count()), bits|m.Bits
	}
	if argument.Word = uint32(bits & -bits); c.Unpacks {
		argument.Unpacks = 1
	}
	return stream.LaunchPack(cuda.Kernel(g.kernel.Load()), argument)
}
