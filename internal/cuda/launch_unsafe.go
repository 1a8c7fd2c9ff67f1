package cuda

// #include "driver.h"
// #include "kernels/program.h"
// #include "kernels/strided.h"
import "C"

import "unsafe"

const (
	prefetchBytes = 2 << 20 // more in the cache pushes out what has been prefetched
	narrowBlocks  = 256

	// A GPU starts all of a kernel's blocks before any of a later one with the same priority, even under MPS.
	// So long work goes in slices that read and write this much, and others' kernels get in between.
	sliceBytes = 1 << 30
	// sliceThreads is that for a strided copy, whose time goes by its words.
	sliceThreads = sliceBytes / (2 * C.PROGRAM_CHUNK)
)

func divideUp(a, b uint64) uint64 { return (a + b - 1) / b }

// Launch enqueues k with a copy of p. cgo demands that the object around p holds no Go pointer.
func (s Stream) Launch(k Kernel, p *Program) error {
	tiles, slices := divideUp(p.longest, C.PROGRAM_TILE), uint64(1)
	blocks, ahead := min(tiles, narrowBlocks), uint64(narrowBlocks)
	if !p.narrow {
		slices = max(divideUp(p.moved, sliceBytes), 1)
		tiles = divideUp(tiles, slices)
		blocks, ahead = tiles, prefetchBytes/max(p.sources, 1)/C.PROGRAM_TILE
	}
	if tiles <= narrowBlocks || p.busy && !p.narrow {
		ahead = 0
	}
	p.c.ahead = C.uint32_t(ahead * C.PROGRAM_TILE)
	for slice := range slices {
		p.c.start, p.c.end = C.uint64_t(slice*tiles*C.PROGRAM_TILE), C.uint64_t((slice+1)*tiles*C.PROGRAM_TILE)
		if err := s.launch(k, blocks*C.PROGRAM_THREADS, unsafe.Pointer(&p.c)); err != nil {
			return err
		}
	}
	return nil
}

// StridedSide is one end of a StridedCopy.
type StridedSide struct {
	Addr, Offset, Run uint64
	Count, Stride     [C.STRIDED_DIMS]uint64
}

func (side *StridedSide) skip(bytes uint64) {
	if side.Count[0] == 0 {
		side.Addr += bytes
	} else {
		side.Offset += bytes
	}
}

// StridedCopy has the memory layout of strided_copy in kernels/strided.h.
type StridedCopy struct {
	From, To StridedSide
	Bytes    uint64
	Word     uint32
}

// StridedWords is the size of a StridedCopy in words of 64 bits.
const StridedWords = C.sizeof_strided_copy / 8

// This compiles only if the sizes agree.
var _ [C.sizeof_strided_copy]byte = [unsafe.Sizeof(StridedCopy{})]byte{}

// LaunchStrided enqueues k with c, which must not be empty.
func (s Stream) LaunchStrided(k Kernel, c StridedCopy) (err error) {
	for left := c.Bytes; left > 0 && err == nil; left -= c.Bytes {
		c.Bytes = min(left, sliceThreads*uint64(c.Word))
		err = s.launch(k, c.Bytes/uint64(c.Word), unsafe.Pointer(&c))
		c.From.skip(c.Bytes)
		c.To.skip(c.Bytes)
	}
	return err
}

func (s Stream) launch(k Kernel, threads uint64, argument unsafe.Pointer) error {
	blocks := max(1, divideUp(threads, C.PROGRAM_THREADS))
	return s.LaunchGrid(0, k, uint32(blocks), C.PROGRAM_THREADS, argument)
}

// LaunchGrid enqueues a kernel with a copy of its one argument. cgo demands that the object around that holds no Go pointer.
// Unless ctx is 0, it does so within ctx.Do, in one call of C.
func (s Stream) LaunchGrid(ctx Context, k Kernel, blocks, threads uint32, argument unsafe.Pointer) error {
	return check("cuLaunchKernel", C.driver_launch(C.handle(ctx), C.handle(k), C.uint(blocks), C.uint(threads), C.handle(s), argument))
}
