package pack

import (
	"runtime"

	"golang.org/x/sys/unix"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/shm"
)

// Combiner computes the result of a user-defined reduction from the pieces of its inputs. It folds from the left, in
// rank order, so every rank that has the same inputs makes the same calls. One goroutine at a time may use it.
type Combiner struct {
	*collectives.Reduction
	result uintptr // the address of the buffer's lowest byte
	// split has, by index, the elements that a piece has ended or begun in.
	split map[uint64]*splitElement
	// operands are where the function finds its two arrays.
	operands [2][]byte
}

// splitElement collects an element of each input, one after another.
type splitElement struct {
	data    []byte
	arrived uint64 // of each
}

const (
	// batchBytes bounds the memory of each operand, unless one element is longer, so that both stay in the cache.
	batchBytes = 128 << 10
	// mostHeapBytes bounds an operand on Go's heap, where a lack of memory ends the process. A longer one may be mostly
	// gaps, of any length, so it is mapped and takes only the pages that are touched.
	mostHeapBytes = 64 << 20
	// operandAlignment suits any C type.
	operandAlignment = 64
)

// NewCombiner returns the Combiner for a buffer that has a Reduction.
func NewCombiner(b *collectives.Buffer) *Combiner {
	return &Combiner{Reduction: b.Reduction, result: b.Addr}
}

// Take is given the same piece of each input, packed, one after another. It writes the elements of the result that are
// then complete. Each byte of the inputs must come once in each run of the operation.
func (c *Combiner) Take(packed uintptr, piece collectives.Span) error {
	size := c.Element.Bytes
	for at := piece.Offset; at < piece.End() && c.Inputs > 0; {
		from, index, skip := packed+uintptr(at-piece.Offset), at/size, at%size
		var err error
		if count := min((piece.End()-at)/size, max(batchBytes/max(c.Element.Extent, size), 1)); skip == 0 && count > 0 {
			err, at = c.fold(from, piece.Bytes, index, count), at+count*size
		} else {
			part := collectives.Span{Offset: skip, Bytes: min(size-skip, piece.End()-at)}
			err, at = c.collect(from, piece.Bytes, index, part), at+part.Bytes
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// collect takes a part of one element, whose inputs lie `stride` bytes apart.
func (c *Combiner) collect(from uintptr, stride, index uint64, part collectives.Span) error {
	size, e := c.Element.Bytes, c.split[index]
	if e == nil {
		if e = (&splitElement{data: make([]byte, uint64(c.Inputs)*size)}); c.split == nil {
			c.split = map[uint64]*splitElement{}
		}
		c.split[index] = e
	}
	inputs := shm.AddressOf(e.data)
	defer runtime.KeepAlive(e)
	if err := shm.CopyRows(inputs+uintptr(part.Offset), from, part.Bytes, uint64(c.Inputs), size, stride); err != nil {
		return err
	}
	if e.arrived += part.Bytes; e.arrived < size {
		return nil
	}
	delete(c.split, index)
	return c.fold(inputs, size, index, 1)
}

// fold computes `count` elements of the result from `index` on, whose inputs lie `stride` bytes apart.
func (c *Combiner) fold(from uintptr, stride, index, count uint64) error {
	array, err := c.Element.Array(count)
	if err != nil {
		return err
	}
	// The function finds the elements as the datatype lays them out, from an aligned address. If it assigns whole
	// structs, it also touches the parts of their extents that hold no data.
	lowest := min(array.Lower, array.TrueLower)
	need := int(max(array.Lower+int64(array.Extent), array.TrueLower+int64(array.TrueExtent()))-lowest) + operandAlignment
	var operands [2]uintptr
	for i := range operands {
		room := c.operands[i]
		if need > mostHeapBytes {
			if room, err = unix.Mmap(-1, 0, need, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_NORESERVE); err != nil {
				return fault.New(fault.System, "cannot map the %d bytes that an operand of the user-defined operator spans: %v", need, err)
			}
			defer func() { _ = unix.Munmap(room) }()
		} else if len(room) < need {
			room = make([]byte, need)
			c.operands[i] = room
		}
		start := shm.AddressOf(room)
		operands[i] = start + (uintptr(lowest)-start)%operandAlignment + uintptr(array.TrueLower-lowest)
	}
	defer runtime.KeepAlive(c)
	whole := collectives.Span{Bytes: array.Bytes}
	total, next := operands[0], operands[1]
	for input := range uint64(c.Inputs) {
		Copy{&array.Shape, next, whole, from + uintptr(input*stride), true}.Move()
		if input > 0 {
			if err := c.Function(total-uintptr(array.TrueLower), next-uintptr(array.TrueLower), count); err != nil {
				return err
			}
		}
		total, next = next, total
	}
	result := c.result + uintptr(index*c.Element.Extent)
	return shm.Guard(func() {
		for at, bytes := range array.Runs(whole) {
			shm.Move(result+uintptr(at), total+uintptr(at), bytes)
		}
	})
}
