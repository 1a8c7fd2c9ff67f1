// Package collectives says what each operation means, and does no I/O: which calls are valid,
// which match, how their buffers are laid out, and the plan that computes them.
//
// Like every Go package outside bindings/go, it is not a public interface.
package collectives

import "fmt"

const (
	// MaxRanks is the size of the largest communicator.
	MaxRanks = 1024
	// maxBytes bounds a buffer, so that no offset or piece number overflows.
	maxBytes = 1 << 50
)

// Kind names a collective.
type Kind int32

// The collectives.
const (
	Barrier Kind = iota + 1
	Bcast
	Reduce
	Allreduce
	Allgather
	ReduceScatter
	Gather
	Scatter
	Alltoall
	Scan
	Exscan
	// In these, each block has its own length.
	Gatherv
	Scatterv
	Allgatherv
	Alltoallv
	ReduceScatterv
	// These are allgathers by which ranks agree on new communicators and windows.
	Dup
	Split
	CreateEndpoints
	CreateWindow
	// These are barriers that wait for one-sided accesses too.
	Fence
	FreeWindow
	// These deliver the inputs of a reduction with a user-defined operator.
	UserReduce
	UserAllreduce
	UserReduceScatter
	UserScan
	UserExscan
	UserReduceScatterv
	// These are allgathers by which ranks agree on a communicator with a topology.
	CartCreate
	CartSub
	GraphCreate
)

// Side tells a rank's input from its output.
type Side int

// The two buffers of a call.
const (
	Send Side = iota
	Recv
)

func (s Side) String() string { return [...]string{"send", "recv"}[s] }

// who says which ranks have a buffer.
type who int

const (
	nobody who = iota
	everyone
	rootOnly
	allButRoot
	allButFirst
)

// extent describes one side of a collective. A wide buffer has a block for each rank.
type extent struct {
	who  who
	wide bool
}

var kinds = [...]struct {
	name    string
	sides   [2]extent
	reduces bool
	plan    func(size, root int) []Step
}{
	Barrier:         {"barrier", [2]extent{}, false, planBarrier},
	Bcast:           {"bcast", [2]extent{{rootOnly, false}, {allButRoot, false}}, false, planBcast},
	Reduce:          {"reduce", [2]extent{{everyone, false}, {rootOnly, false}}, true, planReduce},
	Allreduce:       {"allreduce", [2]extent{{everyone, false}, {everyone, false}}, true, planAllreduce},
	Allgather:       {"allgather", [2]extent{{everyone, false}, {everyone, true}}, false, planAllgather},
	ReduceScatter:   {"reduce_scatter", [2]extent{{everyone, true}, {everyone, false}}, true, planReduceScatter},
	Gather:          {"gather", [2]extent{{everyone, false}, {rootOnly, true}}, false, planGather},
	Scatter:         {"scatter", [2]extent{{rootOnly, true}, {everyone, false}}, false, planScatter},
	Alltoall:        {"alltoall", [2]extent{{everyone, true}, {everyone, true}}, false, planAlltoall},
	Scan:            {"scan", [2]extent{{everyone, false}, {everyone, false}}, true, planScan},
	Exscan:          {"exscan", [2]extent{{everyone, false}, {allButFirst, false}}, true, planExscan},
	Gatherv:         {"gatherv", [2]extent{{everyone, false}, {rootOnly, true}}, false, planGather},
	Scatterv:        {"scatterv", [2]extent{{rootOnly, true}, {everyone, false}}, false, planScatter},
	Allgatherv:      {"allgatherv", [2]extent{{everyone, false}, {everyone, true}}, false, planAllgather},
	Alltoallv:       {"alltoallv", [2]extent{{everyone, true}, {everyone, true}}, false, planAlltoall},
	ReduceScatterv:  {"reduce_scatterv", [2]extent{{everyone, true}, {everyone, false}}, true, planReduceScatter},
	Dup:             {"dup", [2]extent{{everyone, false}, {everyone, true}}, false, planAllgather},
	Split:           {"split", [2]extent{{everyone, false}, {everyone, true}}, false, planAllgather},
	CreateEndpoints: {"create_endpoints", [2]extent{{everyone, false}, {everyone, true}}, false, planAllgather},
	CreateWindow:    {"win_create", [2]extent{{everyone, false}, {everyone, true}}, false, planAllgather},
	Fence:           {"win_fence", [2]extent{}, false, planBarrier},
	FreeWindow:      {"win_free", [2]extent{}, false, planBarrier},

	UserReduce:         {"reduce (user op)", [2]extent{{everyone, false}, {rootOnly, true}}, false, planGather},
	UserAllreduce:      {"allreduce (user op)", [2]extent{{everyone, false}, {everyone, true}}, false, planAllgather},
	UserReduceScatter:  {"reduce_scatter (user op)", [2]extent{{everyone, true}, {everyone, true}}, false, planAlltoall},
	UserScan:           {"scan (user op)", [2]extent{{everyone, false}, {everyone, true}}, false, planAllgather},
	UserExscan:         {"exscan (user op)", [2]extent{{everyone, false}, {everyone, true}}, false, planAllgather},
	UserReduceScatterv: {"reduce_scatterv (user op)", [2]extent{{everyone, true}, {everyone, true}}, false, planAlltoall},

	CartCreate:  {"cart_create", [2]extent{{everyone, false}, {everyone, true}}, false, planAllgather},
	CartSub:     {"cart_sub", [2]extent{{everyone, false}, {everyone, true}}, false, planAllgather},
	GraphCreate: {"graph_create", [2]extent{{everyone, false}, {everyone, true}}, false, planAllgather},
}

// Kinds lists the collectives whose blocks have one length.
func Kinds() []Kind { return span(Barrier, Exscan) }

// VaryingKinds lists those in which each block has its own.
func VaryingKinds() []Kind { return span(Gatherv, ReduceScatterv) }

// Varies reports whether each block of k has its own length.
func (k Kind) Varies() bool { return k >= Gatherv && k <= ReduceScatterv || k == UserReduceScatterv }

// Derives reports whether k makes communicators.
func (k Kind) Derives() bool {
	return k >= Dup && k <= CreateEndpoints || k >= CartCreate && k <= GraphCreate
}

// Fences reports whether k waits for one-sided accesses.
func (k Kind) Fences() bool { return k == Fence || k == FreeWindow }

// Bare reports whether k has no data.
func (k Kind) Bare() bool { return k == Barrier || k.Fences() }

func (k Kind) valid() bool { return k >= Barrier && int(k) < len(kinds) }

func (k Kind) String() string {
	if !k.valid() {
		return fmt.Sprintf("collective %d", int32(k))
	}
	return kinds[k].name
}

// Reduces reports whether k takes an operator.
func (k Kind) Reduces() bool { return kinds[k].reduces }

// Rooted reports whether k takes a root.
func (k Kind) Rooted() bool {
	return k.RootOnly(Send) || k.RootOnly(Recv)
}

// RootOnly reports whether only the root has a buffer on a side of k.
func (k Kind) RootOnly(side Side) bool { return kinds[k].sides[side].who == rootOnly }

// Wide reports whether the buffer on a side of k has a block for each rank.
func (k Kind) Wide(side Side) bool { return kinds[k].sides[side].wide }

// Call holds the arguments on which all ranks must agree. Those that Kind does not take are ignored.
// Its other methods need a Call that has passed Check.
type Call struct {
	Count uint64 // elements in one block; if Kind varies, in the one that is alone in its buffer
	Kind  Kind
	Type  Datatype
	Op    Op
	Root  int32
}

// Check returns what is wrong with c on a communicator of the given size.
func (c *Call) Check(size int) error {
	if !c.Kind.valid() {
		return fmt.Errorf("%v is unknown", c.Kind)
	}
	if c.Kind.Bare() {
		return nil
	}
	if err := c.Type.Check(); err != nil {
		return err
	}
	if c.Kind.Reduces() && !c.Op.valid() {
		return fmt.Errorf("%d is not an operator: pass a constant such as COMMSVC_SUM", int32(c.Op))
	}
	if c.Kind.Reduces() && !c.Type.Takes(c.Op) {
		return fmt.Errorf("%v is not defined on %v, which takes %v", c.Op, c.Type, c.Type.Ops())
	}
	if c.Kind.Rooted() && (c.Root < 0 || int(c.Root) >= size) {
		return fmt.Errorf("root %d is not one of the ranks 0 to %d", c.Root, size-1)
	}
	if c.Count > maxBytes/c.Type.Size()/c.Widest(size) {
		return fmt.Errorf("count %d is larger than any buffer: was it negative?", c.Count)
	}
	return nil
}

// BlockBytes returns the length of one block.
func (c *Call) BlockBytes() uint64 {
	if c.Kind.Bare() {
		return 0
	}
	return c.Count * c.Type.Size()
}

// Blocks returns how many blocks a rank's buffer holds: 0, 1 or size.
func (c *Call) Blocks(side Side, rank, size int) uint64 {
	e, isRoot := kinds[c.Kind].sides[side], rank == int(c.Root)
	switch {
	case e.who == nobody, e.who == rootOnly && !isRoot, e.who == allButRoot && isRoot, e.who == allButFirst && rank == 0:
		return 0
	case e.wide:
		return uint64(size)
	}
	return 1
}

// Listed reports whether a rank's buffer has blocks of their own lengths and places.
func (c *Call) Listed(side Side, rank, size int) bool {
	return c.Kind.Varies() && kinds[c.Kind].sides[side].wide && c.Blocks(side, rank, size) > 0
}

// Omissible reports whether a rank may do without a buffer, because its data is in place.
func (c *Call) Omissible(side Side, rank int) bool {
	return (c.Kind == Scatter || c.Kind == Scatterv) && side == Recv && rank == int(c.Root)
}

// Widest returns the most blocks that any buffer of the call holds.
func (c *Call) Widest(size int) uint64 {
	if c.Kind.Wide(Send) || c.Kind.Wide(Recv) {
		return uint64(size)
	}
	return 1
}
