package shm

import (
	"math"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Operations of futex(2), in the forms that work between processes.
const (
	futexWait = 0
	futexWake = 1
)

// Addr returns the address of the segment's first byte.
func (s *Segment) Addr() uintptr { return uintptr(unsafe.Pointer(&s.data[0])) }

// AddressOf returns where data lies. The caller must keep data alive while the address is in use.
func AddressOf[T any](data []T) uintptr {
	start := unsafe.Pointer(unsafe.SliceData(data))
	if escape.never {
		escape.to = start
	}
	return uintptr(start)
}

// AddressOfWord returns where a word of a segment lies, for a GPU to read.
func AddressOfWord(word *atomic.Uint32) uintptr { return uintptr(unsafe.Pointer(word)) }

// EachLine gives Prefetch or PrefetchForWrite the cache lines of a value in a segment, which must start at one.
func EachLine[T any](value *T, prefetch func(uintptr)) {
	for at := uintptr(0); at < unsafe.Sizeof(*value); at += line {
		prefetch(uintptr(unsafe.Pointer(value)) + at)
	}
}

// escape makes the compiler put data on the heap, where nothing moves.
var escape struct {
	never bool
	to    unsafe.Pointer
}

// Elements returns aligned memory as a slice of T, which must hold no pointers.
func Elements[T any](data []byte) []T {
	return unsafe.Slice((*T)(unsafe.Pointer(unsafe.SliceData(data))), len(data)/SizeOf[T]())
}

// View returns the start of s as a T, which must hold no pointers.
func View[T any](s *Segment) *T {
	return (*T)(unsafe.Pointer(&s.data[:SizeOf[T]()][0]))
}

// SizeOf returns the bytes that a segment needs to hold a T.
func SizeOf[T any]() int {
	var layout *T
	return int(unsafe.Sizeof(*layout))
}

// Addr returns the address of the flag's 32-bit value, for a GPU to write or wait on.
func (f *Flag) Addr() uintptr { return uintptr(unsafe.Pointer(&f.value)) }

// Wake ends the sleep of all that wait on f, in every process.
func (f *Flag) Wake() {
	_, _, _ = unix.RawSyscall(unix.SYS_FUTEX, f.Addr(), futexWake, math.MaxInt32)
}

// sleep returns when the value is not seen, after a Wake, or at the limit; and sometimes earlier.
func (f *Flag) sleep(seen uint32, b *Backoff, limit time.Duration) {
	f.sleepers.Add(1)
	if (b.Pace == Sleepy || b.Pace >= Crowded && b.KeepsProcessor) && b.Waited() < longestDoze && takeSpareProcessor() {
		timeout := unix.NsecToTimespec(int64(min(limit, longestDoze)))
		_, _, _ = unix.RawSyscall6(unix.SYS_FUTEX, f.Addr(), futexWait, uintptr(seen), uintptr(unsafe.Pointer(&timeout)), 0, 0)
		dozers.Add(-1)
	} else {
		timeout := unix.NsecToTimespec(int64(limit))
		_, _, _ = unix.Syscall6(unix.SYS_FUTEX, f.Addr(), futexWait, uintptr(seen), uintptr(unsafe.Pointer(&timeout)), 0, 0)
	}
	f.sleepers.Add(math.MaxUint32)
}
