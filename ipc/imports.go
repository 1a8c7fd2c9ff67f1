package ipc

import (
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/commsvc/commsvc/internal/cuda"
	"github.com/commsvc/commsvc/shm"
)

var importedBytes atomic.Int64

// ImportedBytes returns how much device memory of other processes this one holds.
func ImportedBytes() uint64 { return uint64(importedBytes.Load()) }

// Region is memory of another process, mapped into this one. It is closed at its last Release.
type Region struct {
	Addr    uintptr
	Size    uint64
	Context cuda.Context // 0 for host memory

	holders atomic.Int32
	close   func()
}

// Release gives up one hold on the region.
func (r *Region) Release() {
	if r.holders.Add(-1) == 0 {
		r.close()
	}
}

// ImportDevice maps an offered allocation into ctx. It takes the driver's word for the size.
func ImportDevice(ctx cuda.Context, offer Offer) (*Region, error) {
	r := &Region{Size: offer.Size, Context: ctx}
	err := ctx.Do(func() (err error) {
		if r.Addr, err = cuda.Import(offer.Handle); err != nil {
			return err
		}
		mapped, err := cuda.MappedBytes(r.Addr)
		if err == nil && mapped < offer.Size {
			err = fmt.Errorf("the allocation has %d bytes, not %d", mapped, offer.Size)
		}
		if err != nil {
			_ = cuda.CloseImport(r.Addr)
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	importedBytes.Add(int64(r.Size))
	r.close = func() {
		_ = ctx.Do(func() error { return cuda.CloseImport(r.Addr) })
		importedBytes.Add(-int64(r.Size))
	}
	return r, nil
}

// ImportSegment maps a sealed segment. The caller keeps fd.
func ImportSegment(fd, size int) (*Region, error) {
	segment, err := shm.Map(fd, size)
	if err != nil {
		return nil, err
	}
	return &Region{Addr: segment.Addr(), Size: uint64(size), close: segment.Close}, nil
}

// Imports holds the regions that one process has shared, by the numbers that it gave them.
type Imports struct {
	mu      sync.Mutex
	regions map[uint32]*Region
}

// Add takes over a new region, in place of any with the same number.
func (t *Imports) Add(id uint32, r *Region) {
	r.holders.Add(1)
	t.Remove(id)
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.regions == nil {
		t.regions = map[uint32]*Region{}
	}
	t.regions[id] = r
}

// Remove forgets a region. Those who hold it can go on using it.
func (t *Imports) Remove(id uint32) {
	t.mu.Lock()
	r := t.regions[id]
	delete(t.regions, id)
	t.mu.Unlock()
	if r != nil {
		r.Release()
	}
}

// Hold returns a region for the caller to Release, after checking that the range lies within it.
func (t *Imports) Hold(id uint32, offset, bytes uint64) (*Region, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	r := t.regions[id]
	if r == nil {
		return nil, fmt.Errorf("region %d is not shared: was the buffer freed before its operation ran?", id)
	}
	if offset > r.Size || bytes > r.Size-offset {
		return nil, fmt.Errorf("%d bytes at offset %d do not fit a region of %d", bytes, offset, r.Size)
	}
	r.holders.Add(1)
	return r, nil
}

// Close removes every region.
func (t *Imports) Close() {
	t.mu.Lock()
	regions := t.regions
	t.regions = nil
	t.mu.Unlock()
	for _, r := range regions {
		r.Release()
	}
}
