package shm

import (
	"errors"
	"fmt"
	"os"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/commsvc/commsvc/internal/stdfd"
)

// With these seals no process can resize a file, which would turn another's access into SIGBUS.
const seals = unix.F_SEAL_SHRINK | unix.F_SEAL_GROW | unix.F_SEAL_SEAL

// file is a sealed memfd. It has no name in any file system, does not count against /dev/shm, and
// vanishes with its last user. Only the pages that have been touched take memory.
type file struct {
	fd      int
	id      fileID
	extents int // guarded by files
}

type fileID struct {
	device, inode uint64
	bytes         int64
}

// files has this process's one descriptor for each file, however many extents of it are open.
var files = struct {
	sync.Mutex
	open map[fileID]*file
}{open: map[fileID]*file{}}

// Extent is a range of a file of shared memory, which starts on a page. It costs no address space
// until a part of it is mapped.
type Extent struct {
	file          *file
	Offset, Bytes uint64
}

// Open returns an extent that another process has made, after checking that no access to it can
// fault. The caller keeps fd.
func Open(fd int, offset, bytes uint64) (Extent, error) {
	got, err := unix.FcntlInt(uintptr(fd), unix.F_GET_SEALS, 0)
	if err != nil || got&seals != seals {
		return Extent{}, errors.New("the descriptor is not sealed shared memory")
	}
	// Huge pages can run out, and then an access is SIGBUS too.
	var system unix.Statfs_t
	if unix.Fstatfs(fd, &system) == nil && uint32(system.Type) == unix.HUGETLBFS_MAGIC {
		return Extent{}, errors.New("the segment has huge pages")
	}
	var stat unix.Stat_t
	if err := unix.Fstat(fd, &stat); err != nil {
		return Extent{}, err
	}
	if size := uint64(stat.Size); offset > size || bytes > size-offset {
		return Extent{}, fmt.Errorf("the segment has %d bytes, not %d from offset %d", size, bytes, offset)
	}

	defer stdfd.Reserve()()
	files.Lock()
	defer files.Unlock()
	id := fileID{uint64(stat.Dev), stat.Ino, stat.Size} //nolint:unconvert // its type depends on the architecture
	f := files.open[id]
	if f == nil {
		own, err := unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
		if err != nil {
			return Extent{}, fmt.Errorf("cannot keep shared memory open: %w", NameLimit(err))
		}
		f = &file{fd: own, id: id}
		files.open[id] = f
	}
	f.extents++
	return Extent{f, offset, bytes}, nil
}

// newFile returns the whole of a new, zeroed file. The label shows in /proc.
func newFile(label string, bytes uint64) (Extent, error) {
	if limit := limitOn(unix.RLIMIT_FSIZE); bytes > limit {
		return Extent{}, fmt.Errorf("%d bytes of shared memory exceed the file size limit of %d (ulimit -f)", bytes, limit)
	}
	release := stdfd.Reserve()
	fd, err := unix.MemfdCreate("commsvc-"+label, unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if release(); err != nil {
		return Extent{}, fmt.Errorf("cannot create shared memory: %w", NameLimit(err))
	}
	defer func() { _ = unix.Close(fd) }()
	if err = unix.Ftruncate(fd, int64(bytes)); err == nil {
		_, err = unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, seals)
	}
	if err != nil {
		return Extent{}, fmt.Errorf("cannot create %d bytes of shared memory: %w", bytes, err)
	}
	return Open(fd, 0, bytes)
}

// FD returns the descriptor of the extent's file, to pass to another process with its Offset.
func (e Extent) FD() int { return e.file.fd }

// part returns a range of the extent, which must be closed too.
func (e Extent) part(offset, bytes uint64) Extent {
	files.Lock()
	defer files.Unlock()
	e.file.extents++
	return Extent{e.file, e.Offset + offset, bytes}
}

// Purge gives back the extent's pages. Other processes that still map it then read zeros.
func (e Extent) Purge() {
	_ = unix.Fallocate(e.file.fd, unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, int64(e.Offset), int64(WholePages(e.Bytes)))
}

// Close gives up the extent, and its file with the last one.
func (e Extent) Close() {
	files.Lock()
	defer files.Unlock()
	if e.file.extents--; e.file.extents == 0 {
		delete(files.open, e.file.id)
		_ = unix.Close(e.file.fd)
	}
}

// WholePages rounds a length up.
func WholePages(bytes uint64) uint64 {
	page := uint64(os.Getpagesize())
	return (bytes + page - 1) / page * page
}

// storeFileBytes is the size of a Store's files, which holds some 50,000 mailboxes.
const storeFileBytes = 16 << 40

// Store deals out zeroed extents of a few large files, so that thousands take one descriptor. Whoever is
// given one can map the others too. No range is dealt out twice, so a stale mapping never shows newer data.
type Store struct {
	Label string

	mu   sync.Mutex
	file *file // the latest, which may have been closed since
	used uint64
}

// Take returns a new extent, which the caller should Purge before Close.
func (s *Store) Take(bytes uint64) (Extent, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if e, ok := s.takeFromLatest(bytes); ok {
		return e, nil
	}
	e, err := newFile(s.Label, max(bytes, min(storeFileBytes, limitOn(unix.RLIMIT_FSIZE))))
	if err == nil {
		s.file, s.used, e.Bytes = e.file, WholePages(bytes), bytes
	}
	return e, err
}

func (s *Store) takeFromLatest(bytes uint64) (_ Extent, ok bool) {
	files.Lock()
	defer files.Unlock()
	if s.file == nil || s.file.extents == 0 || s.used+bytes > uint64(s.file.id.bytes) {
		return Extent{}, false
	}
	e := Extent{s.file, s.used, bytes}
	s.file.extents++
	s.used += WholePages(bytes)
	return e, true
}
