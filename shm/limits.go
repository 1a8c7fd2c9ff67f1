package shm

import (
	"errors"
	"fmt"
	"math"
	"os"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/commsvc/commsvc/internal/stdfd"
)

// Go's runtime ends the process if it cannot map a heap arena or start a thread. So segments stop short
// of the process's limits, and new communicators stop earlier than the operations of those that exist.
var (
	lastReserve  = reserve{bytes: 256 << 20, eighthsOfMappings: 1}
	firstReserve = reserve{bytes: 384 << 20, eighthsOfMappings: 2}
)

// reserve is what is left of the address space, and of the number of mappings, to all but segments.
type reserve struct {
	bytes             uint64
	eighthsOfMappings int64
}

// mapped adds up this process's segments.
var mapped struct{ count, bytes atomic.Int64 }

var mostMappings = sync.OnceValue(func() int64 { return int64(firstNumberIn("/proc/sys/vm/max_map_count")) })

// firstNumberIn returns 0 if the file cannot be read.
func firstNumberIn(path string) (number uint64) {
	defer stdfd.Reserve()()
	text, _ := os.ReadFile(path)
	_, _ = fmt.Sscan(string(text), &number)
	return number
}

func usedAddressSpace() uint64 { return firstNumberIn("/proc/self/statm") * uint64(os.Getpagesize()) }

func limitOn(resource int) uint64 {
	limit := unix.Rlimit{Cur: unix.RLIM_INFINITY}
	_ = unix.Getrlimit(resource, &limit)
	return limit.Cur
}

func checkRoom(mappings int, bytes uint64, keep reserve) error {
	if most := mostMappings(); most != 0 && mapped.count.Load()+int64(mappings) > most-most/8*keep.eighthsOfMappings {
		return fmt.Errorf("it is near the limit of %d mappings (vm.max_map_count)", most)
	}
	limit := limitOn(unix.RLIMIT_AS)
	if limit != unix.RLIM_INFINITY && usedAddressSpace()+bytes+keep.bytes > limit {
		return fmt.Errorf("it is near its address space limit of %d MiB (ulimit -v)", limit>>20)
	}
	return nil
}

// CheckRoom returns an error that names a limit, unless the process has ample room for new segments of
// so many bytes in all.
func CheckRoom(segments int, bytes uint64) error {
	// A new file takes two descriptors for a moment, and so does one that arrives.
	defer stdfd.Reserve()()
	var fds [2]int
	if err := unix.Pipe2(fds[:], unix.O_CLOEXEC); err != nil {
		return NameLimit(err)
	}
	_, _ = unix.Close(fds[0]), unix.Close(fds[1])
	return checkRoom(segments, bytes, firstReserve)
}

// Spare returns how much address space the process can spend on segments that only gain speed.
func Spare() uint64 {
	limit := limitOn(unix.RLIMIT_AS)
	if limit == unix.RLIM_INFINITY {
		return math.MaxUint64
	}
	used := usedAddressSpace() + firstReserve.bytes
	return uint64(max(0, min(int64(limit/4)-mapped.bytes.Load(), (int64(limit)-int64(used))/2)))
}

// NameLimit explains the error of a call that makes a descriptor.
func NameLimit(err error) error {
	if errors.Is(err, unix.EMFILE) {
		return fmt.Errorf("it has reached its limit of %d descriptors (ulimit -n)", limitOn(unix.RLIMIT_NOFILE))
	}
	return err
}
