package shm

import (
	"fmt"
	"runtime/debug"
	"unsafe"
)

// foreign returns memory that the application owns.
func foreign(addr uintptr, bytes uint64) []byte {
	return unsafe.Slice(*(**byte)(unsafe.Pointer(&addr)), bytes)
}

// catchFault turns a memory fault into an error. It takes the goroutine's previous setting.
func catchFault(previous bool, err *error) {
	debug.SetPanicOnFault(previous)
	switch cause := recover().(type) {
	case nil:
	case interface{ Addr() uintptr }:
		*err = fmt.Errorf("the memory at %#x cannot be accessed", cause.Addr())
	default:
		*err = fmt.Errorf("the memory cannot be accessed: %v", cause)
	}
}

// Copy copies between a segment and the application's memory. A bad address is an error, not a crash.
func Copy(to, from uintptr, bytes uint64) error { return CopyRows(to, from, bytes, 1, 0, 0) }

// CopyRows is Copy for `rows` rows, which start the given numbers of bytes apart.
func CopyRows(to, from uintptr, bytes, rows, toPitch, fromPitch uint64) (err error) {
	defer catchFault(debug.SetPanicOnFault(true), &err)
	for row := range rows {
		copy(foreign(to+uintptr(row*toPitch), bytes), foreign(from+uintptr(row*fromPitch), bytes))
	}
	return nil
}

// Probe returns an error if either end of a range of the application's memory cannot be read.
func Probe(addr uintptr, bytes uint64) (err error) {
	defer catchFault(debug.SetPanicOnFault(true), &err)
	touch(foreign(addr, bytes))
	return nil
}

// Earlier work on a stream may still be writing the bytes. Their values do not matter here.
//
//go:norace
//go:noinline
func touch(b []byte) byte { return b[0] + b[len(b)-1] }
