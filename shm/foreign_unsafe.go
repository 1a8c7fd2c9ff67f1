package shm

import (
	"fmt"
	"runtime/debug"
	"unsafe"

	"golang.org/x/sys/unix"
)

// line is the size of a cache line.
const line = 64

// foreign returns memory that the application owns.
func foreign(addr uintptr, bytes uint64) []byte {
	return unsafe.Slice(*(**byte)(unsafe.Pointer(&addr)), bytes)
}

// BytesAt returns mapped memory that is not Go's, and that cannot fault.
func BytesAt(addr uintptr, bytes uint64) []byte { return foreign(addr, bytes) }

// faultOf turns what has been recovered from a memory fault into an error.
func faultOf(cause any) error {
	if fault, ok := cause.(interface{ Addr() uintptr }); ok {
		return fmt.Errorf("the memory at %#x cannot be accessed", fault.Addr())
	}
	return fmt.Errorf("the memory cannot be accessed: %v", cause)
}

// Copy copies between a segment and the application's memory. A bad address is an error, not a crash.
func Copy(to, from uintptr, bytes uint64) error { return CopyRows(to, from, bytes, 1, 0, 0) }

// CopyRows is Copy for `rows` rows, which start the given numbers of bytes apart.
func CopyRows(to, from uintptr, bytes, rows, toPitch, fromPitch uint64) error {
	return Guard(func() { MoveRows(to, from, bytes, rows, toPitch, fromPitch) })
}

// MoveRows is CopyRows within a Guard. A row of one number, as in a grid's column, is worth no call.
func MoveRows(to, from uintptr, bytes, rows, toPitch, fromPitch uint64) {
	switch bytes {
	case 2:
		moveElements[[2]byte](to, from, rows, toPitch, fromPitch)
	case 4:
		moveElements[[4]byte](to, from, rows, toPitch, fromPitch)
	case 8:
		moveElements[[8]byte](to, from, rows, toPitch, fromPitch)
	case 16:
		moveElements[[16]byte](to, from, rows, toPitch, fromPitch)
	default:
		for row := range rows {
			Move(to+uintptr(row*toPitch), from+uintptr(row*fromPitch), bytes)
		}
	}
}

// MoveOne is Move for the bytes of a T, and takes no call.
//
//go:norace
func MoveOne[T any](to, from uintptr) { **(**T)(unsafe.Pointer(&to)) = **(**T)(unsafe.Pointer(&from)) }

//go:norace
func moveElements[T any](to, from uintptr, count, toPitch, fromPitch uint64) {
	out, in := unsafe.Pointer(byteAt(to)), unsafe.Pointer(byteAt(from))
	for i := range count {
		*(*T)(unsafe.Add(out, i*toPitch)) = *(*T)(unsafe.Add(in, i*fromPitch))
	}
}

// Guard runs f, and returns an error if that meets a bad address in Move or Touch.
func Guard(f func()) (err error) {
	previous, returned := debug.SetPanicOnFault(true), false
	defer func() {
		if debug.SetPanicOnFault(previous); !returned {
			err = faultOf(recover())
		}
	}()
	f()
	returned = true
	return nil
}

// Move is Copy within a Guard. The race detector does not see it, because other processes order these accesses, and
// the detector would blame a correct Go program for them.
func Move(to, from uintptr, bytes uint64) { memmove(to, from, uintptr(bytes)) }

// MoveBlock is Move for ranges that may be long. Go's own copy goes past the caches from 1 MiB on many processors, and drops its
// source from them, although both ranges would fit and are about to be read.
func MoveBlock(to, from uintptr, bytes uint64) {
	const piece, mostCached = 512 << 10, 4 << 20
	for forward := uint64(to-from) >= bytes; forward && bytes > piece && bytes <= mostCached; bytes -= piece {
		Move(to, from, piece)
		to, from = to+piece, from+piece
	}
	Move(to, from, bytes)
}

//go:linkname memmove runtime.memmove
func memmove(to, from, bytes uintptr)

// Put is Move from Go's own memory.
func Put(to uintptr, data []byte) { copy(foreign(to, uint64(len(data))), data) }

// Range is some memory of any process, laid out as an iovec.
type Range struct{ Addr, Bytes uintptr }

// CopyFromProcess copies from another process's memory by cross-memory attach, which needs the right to ptrace that
// process. The goroutine keeps its processor meanwhile, as it does in Move.
func CopyFromProcess(pid int, to, from uintptr, bytes uint64) error {
	return CopyRangesFromProcess(pid, []Range{{to, uintptr(bytes)}}, []Range{{from, uintptr(bytes)}})
}

// CopyRangesFromProcess is CopyFromProcess for several pairs of ranges, in one system call.
func CopyRangesFromProcess(pid int, to, from []Range) error {
	copied, _, errno := unix.RawSyscall6(unix.SYS_PROCESS_VM_READV, uintptr(pid),
		uintptr(unsafe.Pointer(&to[0])), uintptr(len(to)), uintptr(unsafe.Pointer(&from[0])), uintptr(len(from)), 0)
	if errno != 0 {
		return errno
	}
	for _, r := range to {
		copied -= r.Bytes
	}
	if copied != 0 {
		return unix.EFAULT
	}
	return nil
}

// Spoil writes to each cache line of a range that has just been read and is of no further use. On AMD's
// processors, another core then overwrites it several times faster than lines that this one has only read. Elsewhere
// Spoil does nothing.
func Spoil(addr uintptr, bytes uint64) {
	data := foreign(addr, bytes)
	for i := int(-addr % line); i < len(data) && spoilPays; i += line {
		data[i] = 0
	}
}

// Touch reads a byte of every page of a range, and if asked writes it back, within a Guard. C code,
// whose faults cannot be caught, may then use the range.
//
//go:norace
func Touch(addr uintptr, bytes uint64, write bool) {
	const page = 4096
	for at, end := addr, addr+uintptr(bytes); at < end; at = (at + page) &^ (page - 1) {
		if b := byteAt(at); write {
			copyByte(b, b)
		} else {
			readBytes(b, b)
		}
	}
}

func byteAt(addr uintptr) *byte { return *(**byte)(unsafe.Pointer(&addr)) }

// The compiler would drop the accesses of these two functions if it inlined them.
//
//go:norace
//go:noinline
func readBytes(a, b *byte) byte { return *a | *b } //nolint:unparam // the result keeps the loads

//go:norace
//go:noinline
func copyByte(to, from *byte) { *to = *from }

// Probe returns an error if either end of a range of the application's memory cannot be read.
func Probe(addr uintptr, bytes uint64) error {
	// Earlier work on a stream may still be writing the bytes. Their values do not matter here.
	return Guard(func() { readBytes(&foreign(addr, bytes)[0], &foreign(addr, bytes)[bytes-1]) })
}
