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

// Guard runs f, and returns an error if that meets a bad address in Move or Touch.
func Guard(f func()) (err error) {
	defer catchFault(debug.SetPanicOnFault(true), &err)
	f()
	return nil
}

// Move is Copy within a Guard.
func Move(to, from uintptr, bytes uint64) { copy(foreign(to, bytes), foreign(from, bytes)) }

// Touch reads a byte of every page of a range, and if asked writes it back, within a Guard. C code,
// whose faults cannot be caught, may then use the range.
//
//go:norace
func Touch(addr uintptr, bytes uint64, write bool) {
	const page = 4096
	for at, end := addr, addr+uintptr(bytes); at < end; at = (at + page) &^ (page - 1) {
		if b := &foreign(at, 1)[0]; write {
			put(b, get(b))
		} else {
			get(b)
		}
	}
}

// The compiler would drop these accesses if it saw them together.
//
//go:norace
//go:noinline
func get(b *byte) byte { return *b }

//go:norace
//go:noinline
func put(b *byte, value byte) { *b = value }

// Probe returns an error if either end of a range of the application's memory cannot be read.
func Probe(addr uintptr, bytes uint64) (err error) {
	defer catchFault(debug.SetPanicOnFault(true), &err)
	// Earlier work on a stream may still be writing the bytes. Their values do not matter here.
	get(&foreign(addr, bytes)[0])
	get(&foreign(addr, bytes)[bytes-1])
	return nil
}
