package engine

import (
	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/cuda"
)

const widestWord = 16

func ends(message *Job) (from, to *Buffer) {
	return &message.Buffers[0][collectives.Send], &message.Buffers[1][collectives.Recv]
}

// isStrided reports whether a job is a message that no plain copy can move.
func isStrided(job *Job) bool {
	if job.Call.Kind != collectives.Bcast || len(job.Buffers) != 2 {
		return false
	}
	from, to := ends(job)
	return from.Addr != 0 && to.Addr != 0 && (!from.Layout.Dense() || !to.Layout.Dense())
}

// stridedCopyOf returns the copy of a strided message. If the message is in parts, all of it is the sender's.
func stridedCopyOf(message *Job) cuda.StridedCopy {
	if message.Part.Rank > 0 {
		return cuda.StridedCopy{}
	}
	from, to := ends(message)
	in := from.Blocks.At(0)
	return cuda.StridedCopy{From: sideOf(from, in.Offset), To: sideOf(to, to.Blocks.At(0).Offset), Bytes: in.Bytes}
}

func (e *Executor) startStrided(message *Job) (Processor, error) {
	from, to := ends(message)
	in, out, c := from.Blocks.At(0), to.Blocks.At(0), stridedCopyOf(message)
	if c.Bytes == 0 {
		return CPU, nil
	}
	if from.Context == 0 && to.Context == 0 {
		copyStrided(c)
		return CPU, nil
	}
	if e.findStreams(message) {
		if delta, ok := e.shift(to, from.Context); ok {
			c.To.Addr += uint64(delta)
			return GPU, e.enqueue(e.streams[0], func(g *gpu) error { return g.launchStrided(c) })
		}
	}
	for done := uint64(0); done < in.Bytes; done += bounceBytes {
		piece := collectives.Span{Offset: done, Bytes: bounceBytes}
		if err := e.repack(from, in.Within(piece), true); err != nil {
			return CPU, err
		}
		if err := e.repack(to, out.Within(piece), false); err != nil {
			return CPU, err
		}
	}
	return CPU, nil
}

// sideOf describes a buffer from an offset in its packed form on.
func sideOf(b *Buffer, offset uint64) cuda.StridedSide {
	if b.Layout.Dense() {
		return cuda.StridedSide{Addr: uint64(b.Addr) + offset}
	}
	side := cuda.StridedSide{Addr: uint64(b.Addr), Offset: offset, Run: b.Layout.Run}
	for i, d := range b.Layout.Dims[:b.Layout.Depth()] {
		side.Count[i], side.Stride[i] = d.Count, d.Stride
	}
	return side
}

// wordOf returns the widest word that is aligned on both sides and never straddles two runs.
func wordOf(c cuda.StridedCopy) uint32 {
	all := widestWord | c.Bytes
	for _, side := range []cuda.StridedSide{c.From, c.To} {
		all |= side.Addr | side.Offset | side.Run
		for _, stride := range side.Stride {
			all |= stride
		}
	}
	return uint32(all & -all)
}

func (g *gpu) launchStrided(c cuda.StridedCopy) error {
	c.Word = wordOf(c)
	return g.stream.LaunchStrided(g.kernels[stridedMover], c)
}

// repack moves a part of a buffer's packed form into the bounce memory if `pack` is set, and
// otherwise out of it, and waits for that.
func (e *Executor) repack(b *Buffer, part collectives.Span, pack bool) error {
	packed := e.bounce.start()
	if b.Context == 0 {
		from, to := cuda.StridedSide{Addr: uint64(packed)}, sideOf(b, part.Offset)
		if pack {
			from, to = to, from
		}
		copyStrided(cuda.StridedCopy{From: from, To: to, Bytes: part.Bytes})
		return nil
	}
	err := e.withBounce(b.Context, func(s cuda.Stream) error {
		for at, box := range b.Layout.Boxes(part) {
			if err := s.CopyBox(packed, b.Addr+uintptr(at), cuda.Box(box), pack); err != nil {
				return err
			}
			packed += uintptr(box.Bytes())
		}
		return nil
	})
	if err != nil {
		return err
	}
	return e.drain()
}
