// Package shm provides memory that processes share, and ways to wait on it.
//
// Like every Go package outside bindings/go, it is not a public interface.
package shm

import (
	"fmt"

	"golang.org/x/sys/unix"
)

// Segment is a mapping of an Extent.
type Segment struct {
	extent Extent
	data   []byte
}

// Create returns a zeroed segment with a file of its own. The label shows in /proc.
func Create(label string, size int) (*Segment, error) {
	return mapWhole(newFile(label, uint64(size)))
}

// Create returns a zeroed segment, which the caller should Purge before Close.
func (s *Store) Create(bytes uint64) (*Segment, error) { return mapWhole(s.Take(bytes)) }

// Map maps all that Open would return.
func Map(fd int, offset, bytes uint64) (*Segment, error) { return mapWhole(Open(fd, offset, bytes)) }

func mapWhole(e Extent, err error) (*Segment, error) {
	if err != nil {
		return nil, err
	}
	defer e.Close()
	return e.Map(0, e.Bytes)
}

// OnMap is told of each new mapping. Set it before the first.
var OnMap = func(uintptr, uint64) {}

// Map maps a range of the extent that starts on a page.
func (e Extent) Map(offset, bytes uint64) (*Segment, error) {
	if err := checkRoom(1, bytes, lastReserve); err != nil {
		return nil, fmt.Errorf("cannot map %d bytes of shared memory: %w", bytes, err)
	}
	data, err := unix.Mmap(e.FD(), int64(e.Offset+offset), int(bytes), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		return nil, fmt.Errorf("cannot map %d bytes of shared memory: %w", bytes, err)
	}
	// A forked child cannot use the library, so it should not hold the pages either.
	_ = unix.Madvise(data, unix.MADV_DONTFORK)
	// Most of a segment is never touched, and a core dump would fill it in.
	_ = unix.Madvise(data, unix.MADV_DONTDUMP)
	OnMap(AddressOf(data), bytes)
	mapped.count.Add(1)
	mapped.bytes.Add(int64(bytes))
	return &Segment{e.part(offset, bytes), data}, nil
}

// FD returns the descriptor of the segment's file, to pass to another process.
func (s *Segment) FD() int { return s.extent.FD() }

// Offset returns where in that file the segment starts.
func (s *Segment) Offset() uint64 { return s.extent.Offset }

// Extent returns what the segment maps, for the caller to Close. It outlasts the segment.
func (s *Segment) Extent() Extent { return s.extent.part(0, s.extent.Bytes) }

// Bytes returns the segment's memory.
func (s *Segment) Bytes() []byte { return s.data }

// Purge gives back the segment's pages, even if other processes still map it.
func (s *Segment) Purge() { s.extent.Purge() }

// Close unmaps the segment. Nothing in this process may use its memory afterwards.
func (s *Segment) Close() {
	_ = unix.Munmap(s.data)
	mapped.count.Add(-1)
	mapped.bytes.Add(-int64(len(s.data)))
	s.extent.Close()
}
