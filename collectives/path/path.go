// Package path chooses who moves the data of an operation, and whether a buffer is staged. Both are pure functions from
// facts to a choice and its reason, by a table. A new path is a new row.
package path

import "math/bits"

// Path is who moves the data of an operation.
type Path uint8

// The paths.
const (
	// Sidecar can run any operation. A fast path falls back to it whenever the ranks do not all come with the same call.
	Sidecar Path = iota
	// Host is the ranks' own threads, through shared memory.
	Host
	// Device is kernels on the ranks' own streams.
	Device
)

// Facts is a set of facts about a call, as one rank knows them.
type Facts uint32

// The facts, from the most general to the most particular.
const (
	FastPathsOn Facts = 1 << iota
	OneNode
	PartlyLocalOrEager
	NoStream
	HostMemory
	PackableOnHost
	RegularOperation
	OwnThread
	HostAreaOpen
	OnCUDAStream
	PlainLaunches
	BehindNoGate
	SharedDeviceMemory
	KernelOperation
)

// lacking says, in the order of the facts, what it means that a fact does not hold.
var lacking = [...]string{
	"COMMSVC_EXECUTOR is sidecar",
	"its data may go between nodes",
	"it may involve another node, and is neither a short message with a named peer nor a short blocking all-reduce or barrier",
	"it is on a stream",
	"a buffer is not host memory",
	"it is a collective with a long buffer that has gaps",
	"it is one-sided, makes a window, makes a communicator within a group, or has a pre-multiplied or user-defined operator",
	"it is an endpoint's collective in a group or a request, so its peers may have no threads of their own",
	"its communicator has no shared memory for the host path",
	"it is not on a CUDA stream",
	"CUDA_LAUNCH_BLOCKING is set, or compute-sanitizer is watching",
	"it follows a pending NCCL message, where a kernel would keep the program from loading its own",
	"a buffer is not device memory of its stream's context that other processes can map",
	"it is one-sided or a fence, has its factor in memory, or is a collective of over 128 ranks",
}

// table has a row for each path, with the facts that it needs. The first row that applies wins.
var table = [...]struct {
	path  Path
	needs Facts
}{
	{Host, FastPathsOn | PartlyLocalOrEager | NoStream | HostMemory | PackableOnHost | RegularOperation | OwnThread | HostAreaOpen},
	{Device, FastPathsOn | OneNode | OnCUDAStream | PlainLaunches | BehindNoGate | SharedDeviceMemory | KernelOperation},
	{Sidecar, 0},
}

// Choose returns the path of a call. Unless that is the table's first, the reason is what stands in the way of the row
// before it that comes closest.
func Choose(facts Facts) (_ Path, reason string) {
	closest := ^Facts(0)
	for _, row := range table {
		missing := row.needs &^ facts
		if missing == 0 {
			return row.path, reason
		}
		if bits.OnesCount32(uint32(missing)) < bits.OnesCount32(uint32(closest)) {
			closest, reason = missing, lacking[bits.TrailingZeros32(uint32(missing))]
		}
	}
	return Sidecar, reason
}

// If returns the facts if the condition holds, and otherwise none.
func (f Facts) If(holds bool) Facts {
	if holds {
		return f
	}
	return 0
}
