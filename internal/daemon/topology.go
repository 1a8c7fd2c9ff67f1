package daemon

import (
	"log/slog"
	"maps"
	"sync"
	"sync/atomic"

	"github.com/NVIDIA/go-nvml/pkg/nvml"

	"github.com/commsvc/commsvc/internal/cuda"
)

// Any other NVML call after a failed Init kills the process.
var haveNVML = sync.OnceValue(func() bool { return nvml.Init() == nvml.SUCCESS })

// nvmlDevice returns false where NVML is missing, or does not know the GPU.
func nvmlDevice(uuid cuda.UUID) (nvml.Device, bool) {
	if !haveNVML() {
		return nil, false
	}
	device, status := nvml.DeviceGetHandleByUUID(uuid.String())
	return device, status == nvml.SUCCESS
}

type openGPU struct {
	uuid   cuda.UUID
	device cuda.Device
	ctx    cuda.Context
}

// topology knows which of the open GPUs reach each other's memory. The zero value has none.
type topology struct {
	adding sync.Mutex
	gpus   []openGPU
	// pairs is replaced and never changed, so that no communicator waits while a GPU opens.
	pairs atomic.Pointer[map[[2]cuda.Context]bool]
}

// peers reports whether kernels in either context can reach the other's memory.
func (t *topology) peers(a, b cuda.Context) bool {
	pairs := t.pairs.Load()
	return pairs != nil && (*pairs)[[2]cuda.Context{a, b}]
}

// add surveys and logs the links from a new GPU to the others. The first has none, so a sidecar
// with one GPU does not pay for starting NVML.
func (t *topology) add(gpu openGPU, log *slog.Logger) {
	t.adding.Lock()
	defer t.adding.Unlock()
	pairs := map[[2]cuda.Context]bool{}
	if known := t.pairs.Load(); known != nil {
		maps.Copy(pairs, *known)
	}
	for _, other := range t.gpus {
		link, obstacle := survey(gpu, other)
		if obstacle != "" {
			log.Warn("no peer access: data will go through the host", "gpu", gpu.uuid, "to", other.uuid, "link", link, "reason", obstacle)
			continue
		}
		log.Info("peer access", "gpu", gpu.uuid, "to", other.uuid, "link", link)
		pairs[[2]cuda.Context{gpu.ctx, other.ctx}], pairs[[2]cuda.Context{other.ctx, gpu.ctx}] = true, true
	}
	t.gpus = append(t.gpus, gpu)
	t.pairs.Store(&pairs)
}

// survey names what joins two GPUs, and what stands in the way of peer access, if anything. The
// driver must allow it both ways, and NVML, if it has an answer, must not deny it.
func survey(a, b openGPU) (link, obstacle string) {
	link = "unknown"
	x, knowsA := nvmlDevice(a.uuid)
	y, knowsB := nvmlDevice(b.uuid)
	if knowsA && knowsB {
		link = linkName(x, y)
	}
	switch {
	case !a.device.Reaches(b.device) || !b.device.Reaches(a.device):
		obstacle = "the driver offers none"
	case knowsA && knowsB && (denied(x, y) || denied(y, x)):
		obstacle = "NVML reports that it is unsupported or disabled"
	}
	return link, obstacle
}

func denied(from, to nvml.Device) bool {
	for _, access := range []nvml.GpuP2PCapsIndex{nvml.P2P_CAPS_INDEX_READ, nvml.P2P_CAPS_INDEX_WRITE} {
		answer, status := from.GetP2PStatus(to, access)
		if status == nvml.SUCCESS && answer != nvml.P2P_STATUS_OK && answer != nvml.P2P_STATUS_UNKNOWN {
			return true
		}
	}
	return false
}

var pciePaths = map[nvml.GpuTopologyLevel]string{
	nvml.TOPOLOGY_INTERNAL:   "one board",
	nvml.TOPOLOGY_SINGLE:     "one PCIe switch",
	nvml.TOPOLOGY_MULTIPLE:   "several PCIe switches",
	nvml.TOPOLOGY_HOSTBRIDGE: "one PCIe host bridge",
	nvml.TOPOLOGY_NODE:       "PCIe within a NUMA node",
	nvml.TOPOLOGY_SYSTEM:     "PCIe between NUMA nodes",
}

func linkName(a, b nvml.Device) string {
	if answer, status := a.GetP2PStatus(b, nvml.P2P_CAPS_INDEX_NVLINK); status == nvml.SUCCESS && answer == nvml.P2P_STATUS_OK {
		return "NVLink"
	}
	if level, status := a.GetTopologyCommonAncestor(b); status == nvml.SUCCESS && pciePaths[level] != "" {
		return pciePaths[level]
	}
	return "unknown"
}
