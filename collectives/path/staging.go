package path

// BufferFacts is a set of facts about one buffer of an operation that goes to the sidecar.
type BufferFacts uint16

// The facts about a buffer.
const (
	StagingForced     BufferFacts = 1 << iota // by the user's setting
	Irregular                                 // only its own process has the type map
	UserReduction                             // the result of a user-defined operator
	StridedCollective                         // the buffer of a collective has gaps
	StridedAccumulate                         // so has that of an accumulate
	Remappable                                // unregistered virtual memory, in an operation that is recorded
	Shifted                                   // an input that the result, in place, would overwrite at other offsets
	Private                                   // no other process can map the memory
	SmallInternode                            // a small device buffer of a plain call whose data goes to another node
	OnHost
	OneSided // a window's range, or the buffer of an access
)

const whyForced = "COMMSVC_STAGING is always"

// stagingReasons has a row for each fact that makes a buffer staged. The first row that applies gives the reason.
var stagingReasons = [...]struct {
	fact BufferFacts
	why  string
}{
	{StagingForced, whyForced},
	{UserReduction, "a user-defined operator computes it"},
	{Irregular, "its datatype is irregular, so it is packed"},
	{StridedCollective, "it is strided, in a collective"},
	{StridedAccumulate, "it is strided, in an accumulate"},
	{Remappable, "it is virtual memory that is not registered, and its pages could be remapped after it is recorded"},
	{Shifted, "the result, in place, is longer than the first block"},
	{Private, ""}, // the allocator knows why
	{SmallInternode, "it is small and goes to another node, so its own stream copies it sooner than the sidecar would get a turn on the GPU"},
}

// WhyStaged returns why a buffer is staged, or "" if it is offered to the sidecar as it is. `whyPrivate` explains Private.
func (f BufferFacts) WhyStaged(whyPrivate string) string {
	for i := range stagingReasons {
		switch row := &stagingReasons[i]; {
		case f&row.fact == 0:
		case row.fact == Private:
			return whyPrivate
		default:
			return row.why
		}
	}
	return ""
}

// StagesOnDevice reports whether a staged buffer is best copied into a workspace on its GPU, and not into host memory.
//
// A window's range is accessed without a call of its rank, so only the copy thread can stage it. That thread has been seen
// to stall while the rank's own accesses waited to be copied into a workspace.
func (f BufferFacts) StagesOnDevice() bool {
	return f&(OnHost|StagingForced|SmallInternode|OneSided) == 0
}

// WhyCPU is the reason for which the sidecar's CPU has run an operation that has device buffers.
type WhyCPU uint8

// The reasons.
const (
	NoDataMoved WhyCPU = iota
	PeerInHostMemory
	NoPeerAccess
	TooManyRanks
	MessageKept
	Internode
)

// String returns "" for NoDataMoved, and for a reason that only a later sidecar knows.
func (w WhyCPU) String() string {
	return map[WhyCPU]string{
		PeerInHostMemory: "another buffer of the operation reached the sidecar in host memory",
		NoPeerAccess:     "the GPUs of its buffers cannot reach each other's memory",
		TooManyRanks:     "the addresses of so many ranks do not fit a kernel's launch",
		MessageKept:      "the message was kept in host memory until its receiver was ready",
		Internode:        "its data went between nodes",
	}[w]
}

// WhyCopied is the reason for which the host path has copied a buffer through the communicator's segment.
type WhyCopied uint8

// The reasons.
const (
	HostMessage WhyCopied = iota
	HostSmall
	HostInPlace
	HostPrivate
	HostPeerPrivate
	HostUnmapped
	HostVaryingReduction
	HostGaps
	HostInternode
	HostForced
)

func (w WhyCopied) String() string {
	return [...]string{
		HostMessage:          "it is host memory in a message, and a ring in shared memory was the quickest way that the kernel allows",
		HostSmall:            "it is host memory, and so small that a copy is quicker than reading it in place",
		HostInPlace:          "it is host memory, and the result, in place, would replace it while other ranks read it",
		HostPrivate:          "it is host memory, and a buffer of the call is not from commsvc_alloc",
		HostPeerPrivate:      "it is host memory, and another rank has had to copy its own",
		HostUnmapped:         "it is host memory, and a rank could not map another's buffer",
		HostVaryingReduction: "it is host memory in a reduce_scatterv",
		HostGaps:             "it is host memory, and a buffer of the collective has gaps",
		HostInternode:        "it is host memory, which the sidecar exchanges with other nodes",
		HostForced:           whyForced,
	}[w]
}
