package client

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/collectives/topology"
	"github.com/commsvc/commsvc/internal/client/history"
	"github.com/commsvc/commsvc/internal/cuda"
	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/internal/layout"
	"github.com/commsvc/commsvc/internal/wire"
	"github.com/commsvc/commsvc/shm"
	"github.com/commsvc/commsvc/streams"
)

// Undefined is the color, or the way to split, of a rank that wants no communicator.
const Undefined = -32766

// The ways to split, with the values of commsvc.h.
const (
	SplitNode = iota + 1
	SplitDevice
)

// splitRequest is what a rank asks for when communicators are derived: Count ranks in the one with its Color.
type splitRequest struct {
	Color      [16]byte
	Key, Count int32
	Checksum   uint64 // of a topology
	Spare      uint64 // the number of the freed communicator that the rank offers to a dup, or 0
	// If the rank has no room for them, Refused is the error's code, and Why the start of its text.
	Refused fault.Code
	Why     [108]byte
}

// Deliver is given the communicators that a call has made, before Run or Group.End returns. It may
// run on any thread.
type Deliver func([]*Comm)

// Dup returns the work of making a communicator of the same ranks.
func (c *Comm) Dup(deliver Deliver) (*Work, error) {
	return c.derive(collectives.Dup, splitRequest{Count: 1}, withTopology(func(int) *topology.Topology { return c.topology }, deliver))
}

// Split returns the work of making a communicator for each color.
func (c *Comm) Split(color, key int32, deliver Deliver) (*Work, error) {
	if color < 0 && color != Undefined {
		return nil, c.history.Refuse("split", fmt.Errorf("color %d is neither 0 or more, nor COMMSVC_UNDEFINED", color))
	}
	mine := splitRequest{Key: key}
	if binary.LittleEndian.PutUint32(mine.Color[:], uint32(color)); color != Undefined {
		mine.Count = 1
	}
	return c.derive(collectives.Split, mine, deliver)
}

// SplitBy is Split with the rank's node or GPU as the color.
func (c *Comm) SplitBy(by, key int32, deliver Deliver) (*Work, error) {
	switch by {
	case Undefined:
		return c.Split(Undefined, key, deliver)
	case SplitNode:
		return c.Split(c.nodes.homeOf(c.rank), key, deliver)
	case SplitDevice:
	default:
		return nil, c.history.Refuse("split", fmt.Errorf("%d is not COMMSVC_SPLIT_NODE, COMMSVC_SPLIT_DEVICE or COMMSVC_UNDEFINED", by))
	}
	gpu, err := c.gpu, error(nil)
	if ctx := cuda.CurrentContext(); gpu == nil && ctx != 0 {
		gpu, err = gpuOf(ctx)
	}
	if err != nil {
		return nil, fault.New(fault.CUDA, "%v, split: %v", c, err)
	}
	if gpu == nil {
		return c.Split(Undefined, key, deliver)
	}
	return c.derive(collectives.Split, splitRequest{Color: cuda.UUID(gpu), Key: key, Count: 1}, deliver)
}

func gpuOf(ctx cuda.Context) ([]byte, error) {
	device, err := ctx.Device()
	if err != nil {
		return nil, err
	}
	uuid, err := device.UUID()
	return uuid[:], err
}

// CreateEndpoints returns the work of making a communicator in which this rank has `count` ranks.
func (c *Comm) CreateEndpoints(count int32, deliver Deliver) (*Work, error) {
	if count < 0 || count > collectives.MaxRanks {
		return nil, c.history.Refuse("create_endpoints", fmt.Errorf("count %d is not 0 to %d", count, collectives.MaxRanks))
	}
	return c.derive(collectives.CreateEndpoints, splitRequest{Count: count}, deliver)
}

// derive gathers every rank's request. Each then works out its new ranks, and joins as those under a
// name that only this call can have.
func (c *Comm) derive(kind collectives.Kind, mine splitRequest, deliver Deliver) (*Work, error) {
	refusal := c.checkRoom(int(mine.Count))
	if refusal != nil && c.p.spares.release(everySpare) {
		refusal = c.checkRoom(int(mine.Count))
	}
	var offered *spare
	reuses := kind == collectives.Dup && c.options.fastPaths && !c.nodes.spans() && len(c.localRanks) == 1
	if refusal != nil {
		mine.Refused = refusal.Code
		copy(mine.Why[:], refusal.Text)
	} else if reuses {
		if offered = c.p.spares.offer(c); offered != nil {
			mine.Spare = offered.number
		}
	}
	requests := make([]splitRequest, c.size)
	requests[c.rank] = mine
	call := collectives.Call{Kind: kind, Type: collectives.Byte, Count: uint64(shm.SizeOf[splitRequest]())}
	w, err := c.Collective(call, collectives.Arguments{Addrs: [2]uintptr{collectives.InPlace, shm.AddressOf(requests)}}, streams.Blocking{})
	if err != nil {
		return nil, err
	}
	w.Sequel = func(err error) error {
		// If all ranks have offered the same spare, none of the checks below can fail.
		renews := c.p.spares.settle(offered, err == nil && !slices.ContainsFunc(requests, func(w splitRequest) bool { return w != mine }))
		if err != nil {
			return err
		}
		if rank := slices.IndexFunc(requests, func(w splitRequest) bool { return w.Refused != fault.Success }); rank >= 0 {
			why := wire.Printable(unix.ByteSliceToString(requests[rank].Why[:]))
			return fault.New(requests[rank].Refused, "%v, %v: rank %d has no room for another communicator: %s", c, kind, rank, why)
		}
		if err := agreeOnTopology(kind, requests); err != nil {
			return fault.New(fault.Mismatch, "%v, %v: %v", c, kind, err)
		}
		first, size, homes := c.placeAmong(requests)
		if size > collectives.MaxRanks {
			return c.history.Refuse(kind.String(), fmt.Errorf("the ranks ask for %d in all, but a communicator has at most %d", size, collectives.MaxRanks))
		}
		sequence := w.Ops[0].Sequence
		children, joiners := make([]*Comm, mine.Count), make([]*joiner, mine.Count)
		name := binary.LittleEndian.AppendUint64(mine.Color[:], sequence)
		for i := range children {
			request := &wire.Join{Name: name, Parent: c.number, ParentMember: c.member.ID, Homes: homes}
			joiners[i] = c.child(first+i, size, fmt.Sprintf("/%v#%d", kind, sequence), request)
			if children[i] = joiners[i].Comm; kind == collectives.CreateEndpoints {
				children[i].gpu = nil
			} else if reuses {
				children[i].dupOf = c.member.ID
			}
		}
		if renews {
			err = joiners[0].renew(offered.Comm)
		} else {
			err = c.joinAll(joiners)
		}
		if err == nil {
			deliver(children)
		}
		return err
	}
	return w, nil
}

// checkRoom returns the limit that more members would exceed, in this process or in its sidecar. Every rank hears of
// that before any joins, so the parent stays usable. The collective that follows reports any other trouble.
func (c *Comm) checkRoom(members int) *fault.Error {
	if members == 0 || c.queue.Enter() != nil {
		return nil
	}
	defer c.queue.Exit()
	if err := shm.CheckRoom(2*members, uint64(members)*layout.MailboxHeadBytes); err != nil {
		return fault.From(err, fault.System)
	}
	return c.member.CheckRoom(members, c.checkCall)
}

// Shrink makes a communicator of the ranks that have not died, left, or stayed away for the timeout. It
// needs no operation, so works after a failure. It also returns each new rank's number in c.
func (c *Comm) Shrink() (_ *Comm, survivors []int32, err error) {
	c.shrunk.Store(true)
	child := c.child(c.rank, c.size, "/shrink", &wire.Join{Shrinks: c.member.ID})
	if c.queue.WhileTelling(func() { err = child.join() }); err != nil {
		return nil, nil, err
	}
	return child.Comm, child.survivors, nil
}

// placeAmong returns the rank's first new number and the size of its new communicator; and the nodes of
// that one's ranks, unless the parent has only one.
func (c *Comm) placeAmong(requests []splitRequest) (first, size int, homes []int32) {
	var members []int
	for rank, w := range requests {
		if w.Color == requests[c.rank].Color {
			members = append(members, rank)
		}
	}
	slices.SortStableFunc(members, func(a, b int) int { return cmp.Compare(requests[a].Key, requests[b].Key) })
	for _, rank := range members {
		if rank == c.rank {
			first = size
		}
		if size += int(requests[rank].Count); c.nodes.spans() {
			homes = append(homes, slices.Repeat(c.nodes.homes[rank:rank+1], int(requests[rank].Count))...)
		}
	}
	return first, size, homes
}

// child returns a rank of a derived communicator, which has yet to join. Its name is the parent's with a suffix.
func (c *Comm) child(rank, size int, suffix string, request *wire.Join) *joiner {
	name := c.Name()
	name = name[:min(len(name), wire.MaxName-len(suffix))] + suffix
	child := &Comm{p: c.p, options: c.options, rank: rank, size: size, gpu: c.gpu, history: history.New(rank, name, c.history.Timeout())}
	child.options.onFailure, child.pace, child.derived = c.OnFailure(), c.pace, true
	child.SetQuietAborts(c.history.QuietAborts.Load())
	return &joiner{Comm: child, request: request, parent: c}
}

// joinAll joins all or none. A failure fails the parent, which ends the other ranks' joins.
func (c *Comm) joinAll(children []*joiner) error {
	errs := make([]error, len(children))
	join := func(i int) {
		if errs[i] = children[i].join(); errs[i] != nil {
			c.queue.Fail(fault.From(errs[i], fault.System))
		}
	}
	// The calling thread makes one of the joins, and so notices an interrupt.
	var joins sync.WaitGroup
	for i := range children {
		if i+1 < len(children) {
			joins.Go(func() { join(i) })
		} else {
			join(i)
		}
	}
	joins.Wait()
	err := cmp.Or(errs...)
	for i, child := range children {
		if err != nil && errs[i] == nil {
			child.Abort()
			_ = child.Free()
		}
	}
	return err
}
