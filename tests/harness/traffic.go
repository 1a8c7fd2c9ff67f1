package harness

import (
	"fmt"
	"strings"
	"testing"
)

// NewGPUNode returns a sandbox whose fake driver has that many GPUs, and leaves a trace. Unless `env` says otherwise,
// peer access is used at any distance.
func NewGPUNode(t *testing.T, gpus int, env ...string) *Sandbox {
	NeedFakeGPU(t)
	s := NewSandbox(t, append([]string{"NCCL_P2P_LEVEL=SYS", ViaSidecar, fmt.Sprint("FAKE_CUDA_DEVICES=", gpus)}, env...)...)
	s.Env = append(s.Env, "FAKE_CUDA_TRACE="+s.Dir+"/trace")
	return s
}

// Traffic sums up a part of the fake driver's trace.
type Traffic struct {
	Kernels, Opened, Closed int
	// MemoryOperations counts the calls that put a stream's own writes or waits on it, in any process.
	MemoryOperations int
	Crossed          uint64
	Gpus             map[int]bool
	Streams          map[uint64]bool
	// ByRanks is what the device path's kernels on each GPU have moved over links. Kernels, Crossed, Gpus and Streams count only the sidecar's.
	ByRanks map[int]uint64
}

func TrafficOf(trace string) Traffic {
	t := Traffic{Gpus: map[int]bool{}, Streams: map[uint64]bool{}, ByRanks: map[int]uint64{}}
	t.Opened, t.Closed = strings.Count(trace, "open "), strings.Count(trace, "close ")
	t.MemoryOperations = strings.Count(trace, "memory-operations\n")
	for line := range strings.Lines(trace) {
		var gpu int
		var stream, crossed uint64
		if _, err := fmt.Sscanf(line, "kernel %d %d %d", &gpu, &stream, &crossed); err == nil {
			t.Kernels, t.Crossed, t.Gpus[gpu], t.Streams[stream] = t.Kernels+1, t.Crossed+crossed, true, true
		} else if _, err := fmt.Sscanf(line, "rank-kernel %d %d", &gpu, &crossed); err == nil {
			t.ByRanks[gpu] += crossed
		}
	}
	return t
}

// Observe returns the traffic of all ranks' f.
func (r *Rank) Observe(name string, f func()) Traffic {
	start := len(r.Sandbox.FileText("trace"))
	r.Barrier(name + " begins")
	f()
	r.Barrier(name + " ends")
	defer r.Barrier(name + " is read")
	return TrafficOf(r.Sandbox.FileText("trace")[start:])
}
