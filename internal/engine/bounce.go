package engine

import (
	"errors"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/cuda"
)

const bounceBytes = 8 << 20

// bounce is pinned host memory through which the CPU reaches device buffers. A step needs it when
// its blocks are spread over several GPUs, or over a GPU and the host.
type bounce struct {
	addr     uintptr
	free     func()
	pinnedBy cuda.Context
	from, to []uintptr
}

func (b *bounce) close() {
	if b.pinnedBy != 0 {
		_ = b.pinnedBy.Do(func() error { return cuda.Unpin(b.addr) })
	}
	if b.free != nil {
		b.free()
	}
}

// runBounced runs the bound step on the CPU, as much at a time as fits the bounce memory.
func (e *Executor) runBounced(action collectives.Action, r reduction, bytes uint64) error {
	if e.bounce.addr == 0 {
		e.bounce.addr, e.bounce.free = allocHost(bounceBytes)
	}
	// A cell for each source, and two for results.
	cell := bounceBytes / uint64(len(e.step.from)+2) &^ 63
	for offset := uint64(0); offset < bytes; offset += cell {
		if err := e.bouncePart(action, r, uintptr(cell), uintptr(offset), min(cell, bytes-offset)); err != nil {
			return err
		}
	}
	return nil
}

func (e *Executor) bouncePart(action collectives.Action, r reduction, cell, offset uintptr, bytes uint64) error {
	s, b := &e.step, &e.bounce
	b.from, b.to = b.from[:0], b.to[:0]
	for i, addr := range s.from {
		local := addr + offset
		if s.fromOn[i] != 0 {
			local = b.addr + uintptr(i)*cell
			if err := e.copy(s.fromOn[i], local, addr+offset, bytes); err != nil {
				return err
			}
		}
		b.from = append(b.from, local)
	}

	// Only an exchange gives its destinations different data.
	result := func(i int) uintptr {
		if action != collectives.Exchange {
			i = 0
		}
		return b.addr + uintptr(len(s.from)+i)*cell
	}
	for i, addr := range s.to {
		local := addr + offset
		if s.toOn[i] != 0 {
			local = result(i)
		}
		if len(b.to) == 0 || b.to[len(b.to)-1] != local || action == collectives.Exchange {
			b.to = append(b.to, local)
		}
	}
	runOnCPU(action, r, b.from, b.to, bytes)

	for i, addr := range s.to {
		if s.toOn[i] != 0 {
			if err := e.copy(s.toOn[i], addr+offset, result(i), bytes); err != nil {
				return err
			}
		}
	}
	return nil
}

// copy moves bytes between a GPU and the bounce memory, and waits for them.
func (e *Executor) copy(ctx cuda.Context, to, from uintptr, bytes uint64) error {
	return e.on(ctx, func(g *gpu) error {
		if e.bounce.pinnedBy == 0 {
			if _, err := cuda.Pin(e.bounce.addr, bounceBytes); err != nil {
				return err
			}
			e.bounce.pinnedBy = ctx
		}
		return errors.Join(g.stream.Copy(to, from, bytes), e.drain(g))
	})
}
