package path

import (
	"math/bits"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestChoose(t *testing.T) {
	const host = FastPathsOn | PartlyLocalOrEager | NoStream | HostMemory | PackableOnHost | RegularOperation | OwnThread | HostAreaOpen
	const device = FastPathsOn | OneNode | PartlyLocalOrEager | OnCUDAStream | PlainLaunches | BehindNoGate | SharedDeviceMemory | KernelOperation
	for _, row := range []struct {
		facts  Facts
		path   Path
		reason string
	}{
		{host, Host, ""},
		{host &^ FastPathsOn &^ HostAreaOpen, Sidecar, "COMMSVC_EXECUTOR is sidecar"},
		{host &^ PartlyLocalOrEager, Sidecar, "it may involve another node, and is neither a short message with a named peer nor a short blocking all-reduce or barrier"},
		{host &^ NoStream, Sidecar, "it is on a stream"},
		{host &^ HostMemory, Sidecar, "a buffer is not host memory"},
		{host &^ PackableOnHost, Sidecar, "it is a collective with a long buffer that has gaps"},
		{host &^ RegularOperation, Sidecar, "it is one-sided, makes a window, makes a communicator within a group, or has a pre-multiplied or user-defined operator"},
		{host &^ OwnThread, Sidecar, "it is an endpoint's collective in a group or a request, so its peers may have no threads of their own"},
		{host &^ HostAreaOpen, Sidecar, "its communicator has no shared memory for the host path"},
		{device, Device, "it is on a stream"},
		{device &^ OneNode, Sidecar, "its data may go between nodes"},
		{device &^ PlainLaunches, Sidecar, "CUDA_LAUNCH_BLOCKING is set, or compute-sanitizer is watching"},
		{device &^ BehindNoGate, Sidecar, "it follows a pending NCCL message, where a kernel would keep the program from loading its own"},
		{device &^ SharedDeviceMemory, Sidecar, "a buffer is not device memory of its stream's context that other processes can map"},
		{device &^ KernelOperation, Sidecar, "it is one-sided or a fence, has its factor in memory, or is a collective of over 128 ranks"},
		{0, Sidecar, "COMMSVC_EXECUTOR is sidecar"},
	} {
		path, reason := Choose(row.facts)
		assert.Equal(t, row.path, path, "%b", row.facts)
		assert.Equal(t, row.reason, reason, "%b", row.facts)
	}
}

func TestEveryNeededFactHasAReason(t *testing.T) {
	for _, row := range table {
		assert.LessOrEqual(t, bits.Len32(uint32(row.needs)), len(lacking))
	}
}

func TestWhyStaged(t *testing.T) {
	for _, row := range []struct {
		facts    BufferFacts
		why      string
		onDevice bool
	}{
		{Private, "private", true},
		{Private | OnHost, "private", false},
		{Private | StagingForced, "COMMSVC_STAGING is always", false},
		{Private | StridedCollective, "strided, in a collective", true},
		{Private | OneSided, "private", false},
		{StridedAccumulate | OneSided, "strided, in an accumulate", false},
		{Remappable, "not registered", true},
		{Shifted, "longer than the first block", true},
		{SmallInternode, "small and goes to another node", false},
		{SmallInternode | Private, "private", false},
	} {
		assert.Contains(t, row.facts.WhyStaged("private"), row.why, "%b", row.facts)
		assert.Equal(t, row.onDevice, row.facts.StagesOnDevice(), "%b", row.facts)
	}
	assert.Empty(t, BufferFacts(0).WhyStaged(""))
	assert.Empty(t, (OnHost | OneSided).WhyStaged(""))
}

func TestAReasonNamesOneCause(t *testing.T) {
	var reasons []string
	for _, row := range stagingReasons {
		reasons = append(reasons, row.why)
	}
	for why := range Internode + 1 {
		reasons = append(reasons, why.String())
	}
	for why := range HostForced + 1 {
		reasons = append(reasons, why.String())
	}
	for _, reason := range reasons {
		assert.NotContains(t, reason, " or ")
	}
}
