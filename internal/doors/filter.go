package doors

import (
	"encoding/binary"
	"fmt"
	"math"
	"net/netip"
	"slices"

	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"
)

const (
	// ipHeader is where a socket's filter finds it: Linux's SKF_NET_OFF.
	ipHeader = 1<<32 - 0x100000
	// mostWords bounds the 32-bit words of each family's addresses. A filter must fit net.core.optmem_max,
	// which is 20 KiB on many systems.
	mostWords = 192
)

type family struct {
	version uint32
	source  uint32 // the offset of that address in the IP header
	words   int
}

var ipv4, ipv6 = family{4, 12, 1}, family{6, 8, 4}

var keep, drop = bpf.RetConstant{Val: math.MaxUint32}, bpf.RetConstant{}

// attachFilter has a socket, and the connections that it accepts from now on, take packets from the hosts alone.
func attachFilter(fd int, hosts []netip.Addr) error {
	raw, err := bpf.Assemble(slices.Concat(ipv4.filter(hosts), ipv6.filter(hosts), []bpf.Instruction{drop}))
	if err != nil {
		return err
	}
	program := make([]unix.SockFilter, len(raw))
	for i, r := range raw {
		program[i] = unix.SockFilter{Code: r.Op, Jt: r.Jt, Jf: r.Jf, K: r.K}
	}
	if err := unix.SetsockoptSockFprog(fd, unix.SOL_SOCKET, unix.SO_ATTACH_FILTER, &unix.SockFprog{Len: uint16(len(program)), Filter: &program[0]}); err != nil {
		return fmt.Errorf("attaching a socket filter: %w", err)
	}
	return nil
}

// filter returns code that decides on the family's packets, and falls through for others.
func (f family) filter(hosts []netip.Addr) []bpf.Instruction {
	networks, bits := f.networks(hosts)
	var code []bpf.Instruction
	for i := range f.words {
		code = append(code,
			bpf.LoadAbsolute{Off: ipHeader + f.source + 4*uint32(i), Size: 4},
			bpf.ALUOpConstant{Op: bpf.ALUOpAnd, Val: ^(uint32(math.MaxUint32) >> max(bits-32*i, 0))},
			bpf.StoreScratch{Src: bpf.RegA, N: i})
	}
	for _, network := range networks {
		for i := range f.words {
			code = append(code,
				bpf.LoadScratch{Dst: bpf.RegA, N: i},
				bpf.JumpIf{Cond: bpf.JumpEqual, Val: binary.BigEndian.Uint32(network.AsSlice()[4*i:]), SkipFalse: uint8(2*(f.words-i) - 1)})
		}
		code = append(code, keep)
	}
	code = append(code, drop)
	return append([]bpf.Instruction{
		bpf.LoadAbsolute{Off: ipHeader, Size: 1},
		bpf.ALUOpConstant{Op: bpf.ALUOpShiftRight, Val: 4},
		bpf.JumpIf{Cond: bpf.JumpEqual, Val: f.version, SkipTrue: 1},
		bpf.Jump{Skip: uint32(len(code))},
	}, code...)
}

// networks returns the family's hosts, or if those are too many, their networks at the longest prefix that leaves few enough.
func (f family) networks(hosts []netip.Addr) (networks []netip.Addr, bits int) {
	for _, host := range hosts {
		if host = host.Unmap(); host.BitLen() == 32*f.words {
			networks = append(networks, host)
		}
	}
	slices.SortFunc(networks, netip.Addr.Compare)
	for bits = 32 * f.words; ; bits-- {
		for i, address := range networks {
			networks[i] = netip.PrefixFrom(address, bits).Masked().Addr()
		}
		if networks = slices.Compact(networks); len(networks)*f.words <= mostWords {
			return networks, bits
		}
	}
}
