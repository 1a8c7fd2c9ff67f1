// Package doors keeps other machines from the TCP ports that a library opens. UCX needs that: it acts on what
// arrives before the sidecar can check it, and has no setting for whom it hears.
package doors

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"strconv"
	"sync"

	"golang.org/x/sys/unix"
)

// opening is held while a port is opened, since a library's ports are known only by being new.
var opening sync.Mutex

// Listen opens a TCP port that Guard leaves alone. A process that uses Guard opens all its own ports this way.
func Listen(address string) (net.Listener, error) {
	opening.Lock()
	defer opening.Unlock()
	return net.Listen("tcp", address)
}

// Guard calls open, and has the kernel drop what comes to the ports that it opened, unless it is from one of the
// hosts. It also ends the connections that those ports have had so far. So nobody may have been told of them yet,
// and the library must not read or close a connection until Guard returns. After an error they may be open to all.
func Guard(hosts []netip.Addr, open func()) error {
	opening.Lock()
	defer opening.Unlock()
	before, err := sockets()
	if open(); err != nil {
		return err
	}
	after, err := sockets()
	guarded := map[netip.AddrPort]bool{}
	for inode, s := range after {
		if _, old := before[inode]; s.listens && !old {
			guarded[s.address] = true
			err = errors.Join(err, attachFilter(s.fd, hosts))
			turnAway(s.fd)
		}
	}
	// The library accepts on a thread of its own.
	after, lateErr := sockets()
	for _, s := range after {
		if !s.listens && guarded[s.address] {
			silence(s.fd)
		}
	}
	return errors.Join(err, lateErr)
}

type socket struct {
	fd      int
	address netip.AddrPort // its own
	listens bool
}

// sockets returns this process's TCP sockets, by inode.
func sockets() (map[uint64]socket, error) {
	files, err := os.ReadDir("/proc/self/fd")
	if err != nil {
		return nil, fmt.Errorf("listing the sockets: %w", err)
	}
	found := map[uint64]socket{}
	for _, file := range files {
		fd, _ := strconv.Atoi(file.Name())
		var before, after unix.Stat_t
		if unix.Fstat(fd, &before) != nil {
			continue
		}
		// Another thread may give the number to another socket meanwhile.
		if s, ok := describe(fd); ok && unix.Fstat(fd, &after) == nil && after.Ino == before.Ino {
			found[after.Ino] = s
		}
	}
	return found, nil
}

func describe(fd int) (_ socket, isTCP bool) {
	if protocol, err := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_PROTOCOL); err != nil || protocol != unix.IPPROTO_TCP {
		return socket{}, false
	}
	listens, _ := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_ACCEPTCONN)
	name, _ := unix.Getsockname(fd)
	switch name := name.(type) {
	case *unix.SockaddrInet4:
		return socket{fd, netip.AddrPortFrom(netip.AddrFrom4(name.Addr), uint16(name.Port)), listens != 0}, true
	case *unix.SockaddrInet6:
		return socket{fd, netip.AddrPortFrom(netip.AddrFrom16(name.Addr), uint16(name.Port)), listens != 0}, true
	}
	return socket{}, false
}

// turnAway closes the connections that wait to be accepted. The listener must not block.
func turnAway(listener int) {
	for {
		fd, _, err := unix.Accept4(listener, unix.SOCK_CLOEXEC)
		if err == nil {
			_ = unix.Close(fd)
		} else if !errors.Is(err, unix.ECONNABORTED) {
			return
		}
	}
}

// silence leaves the owner of a connection nothing to read but its end.
func silence(fd int) {
	_ = unix.Shutdown(fd, unix.SHUT_RDWR)
	for waste := make([]byte, 64<<10); ; {
		if n, _, _ := unix.Recvfrom(fd, waste, unix.MSG_DONTWAIT); n <= 0 {
			return
		}
	}
}
