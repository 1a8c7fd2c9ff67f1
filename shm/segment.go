// Package shm provides memory that processes share, and ways to wait on it.
//
// Like every Go package outside bindings/go, it is not a public interface.
package shm

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/commsvc/commsvc/internal/stdfd"
)

// With these seals no process can resize a segment, which would turn another's access into SIGBUS.
const seals = unix.F_SEAL_SHRINK | unix.F_SEAL_GROW | unix.F_SEAL_SEAL

// Segment is a mapping of anonymous shared memory. It has no name in any file system, does not
// count against /dev/shm, and vanishes with its last user.
type Segment struct {
	fd   int // -1 in a process that only maps it
	data []byte
}

// Create returns a zeroed, sealed segment. The label shows in /proc.
func Create(label string, size int) (*Segment, error) {
	defer stdfd.Reserve()()
	fd, err := unix.MemfdCreate("commsvc-"+label, unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return nil, fmt.Errorf("cannot create shared memory: %w", err)
	}
	if err = unix.Ftruncate(fd, int64(size)); err == nil {
		_, err = unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, seals)
	}
	var s *Segment
	if err == nil {
		s, err = Map(fd, size)
	}
	if err != nil {
		_ = unix.Close(fd)
		return nil, fmt.Errorf("cannot create %d bytes of shared memory: %w", size, err)
	}
	s.fd = fd
	return s, nil
}

// Map maps a segment that another process created, after checking that it is sealed at the given
// size. The caller keeps fd.
func Map(fd, size int) (*Segment, error) {
	got, err := unix.FcntlInt(uintptr(fd), unix.F_GET_SEALS, 0)
	if err != nil || got&seals != seals {
		return nil, errors.New("the descriptor is not sealed shared memory")
	}
	// Huge pages can run out, and then an access is SIGBUS too.
	var system unix.Statfs_t
	if unix.Fstatfs(fd, &system) == nil && uint32(system.Type) == unix.HUGETLBFS_MAGIC {
		return nil, errors.New("the segment has huge pages")
	}
	var stat unix.Stat_t
	if err := unix.Fstat(fd, &stat); err != nil {
		return nil, err
	}
	if stat.Size != int64(size) {
		return nil, fmt.Errorf("the segment has %d bytes, not %d", stat.Size, size)
	}
	data, err := unix.Mmap(fd, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		return nil, fmt.Errorf("cannot map shared memory: %w", err)
	}
	// A forked child cannot use the library, so it should not hold the pages either.
	_ = unix.Madvise(data, unix.MADV_DONTFORK)
	// Most of a segment is never touched, and a core dump would fill it in.
	_ = unix.Madvise(data, unix.MADV_DONTDUMP)
	return &Segment{fd: -1, data: data}, nil
}

// FD returns the descriptor of a segment from Create, to pass to another process.
func (s *Segment) FD() int { return s.fd }

// Bytes returns the segment's memory.
func (s *Segment) Bytes() []byte { return s.data }

// Purge gives back the pages of a segment from Create, even if other processes still map it.
func (s *Segment) Purge() {
	_ = unix.Fallocate(s.fd, unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, 0, int64(len(s.data)+os.Getpagesize()))
}

// Close unmaps the segment. Nothing in this process may use its memory afterwards.
func (s *Segment) Close() {
	_ = unix.Munmap(s.data)
	if s.fd >= 0 {
		_ = unix.Close(s.fd)
	}
}
