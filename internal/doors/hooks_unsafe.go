package doors

// #cgo CFLAGS: -std=c11
// #cgo LDFLAGS: -ldl
// #include "hooks.h"
import "C"

import (
	"encoding/binary"
	"net/netip"
	"unsafe"

	"golang.org/x/sys/unix"
)

func hooked() bool { return C.doors_hooked() != 0 }

func addGuards(count int) { C.doors_add_guards(C.int(count)) }

func addUnproven(fd, count int) { C.doors_add_unproven(C.int(fd), C.int(count)) }

//export doorsListens
func doorsListens(fd C.int) { listens(int(fd)) }

//export doorsAccepted
func doorsAccepted(listener, fd C.int) { accepted(int(listener), int(fd)) }

//export doorsConnects
func doorsConnects(fd C.int, peer unsafe.Pointer, length C.int) {
	raw := C.GoBytes(peer, length)
	var ip netip.Addr
	switch {
	case len(raw) >= unix.SizeofSockaddrInet4 && binary.NativeEndian.Uint16(raw) == unix.AF_INET:
		ip = netip.AddrFrom4([4]byte(raw[4:]))
	case len(raw) >= unix.SizeofSockaddrInet6 && binary.NativeEndian.Uint16(raw) == unix.AF_INET6:
		ip = netip.AddrFrom16([16]byte(raw[8:]))
	default:
		return
	}
	connects(int(fd), netip.AddrPortFrom(ip, binary.BigEndian.Uint16(raw[2:])))
}

//export doorsSends
func doorsSends(fd C.int) C.int { return C.int(sends(int(fd))) }

//export doorsReceives
func doorsReceives(fd C.int) C.int { return C.int(receives(int(fd))) }
