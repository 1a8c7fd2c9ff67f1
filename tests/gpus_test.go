package tests

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/scratch"
)

// newNode returns a site whose fake driver has that many GPUs, and leaves a trace. Unless `env` says otherwise,
// peer access is used at any distance.
func newNode(t *testing.T, gpus int, env ...string) *site {
	needFakeGPU(t)
	s := newSite(t, append([]string{"NCCL_P2P_LEVEL=SYS", viaSidecar, fmt.Sprint("FAKE_CUDA_DEVICES=", gpus)}, env...)...)
	s.env = append(s.env, "FAKE_CUDA_TRACE="+s.dir+"/trace")
	return s
}

func (s *site) fileText(name string) string {
	data, err := os.ReadFile(filepath.Join(s.dir, name))
	if !os.IsNotExist(err) {
		require.NoError(s.t, err)
	}
	return string(data)
}

// traffic sums up a part of the fake driver's trace.
type traffic struct {
	kernels, opened, closed int
	crossed                 uint64
	gpus                    map[int]bool
	streams                 map[uint64]bool
}

func trafficOf(trace string) traffic {
	t := traffic{gpus: map[int]bool{}, streams: map[uint64]bool{}}
	t.opened, t.closed = strings.Count(trace, "open "), strings.Count(trace, "close ")
	for line := range strings.Lines(trace) {
		var gpu int
		var stream, crossed uint64
		if _, err := fmt.Sscanf(line, "kernel %d %d %d", &gpu, &stream, &crossed); err == nil {
			t.kernels, t.crossed, t.gpus[gpu], t.streams[stream] = t.kernels+1, t.crossed+crossed, true, true
		}
	}
	return t
}

// observe returns the traffic of all ranks' f.
func (r *rank) observe(name string, f func()) traffic {
	start := len(r.site.fileText("trace"))
	r.meet(name + " begins")
	f()
	r.meet(name + " ends")
	defer r.meet(name + " is read")
	return trafficOf(r.site.fileText("trace")[start:])
}

// longBlock is enough bytes for eight GPUs to take a slice each.
const longBlock = 1 << 20

func longCall(kind collectives.Kind) collectives.Call {
	return collectives.Call{Kind: kind, Count: longBlock / 8, Type: collectives.Float64, Op: collectives.Sum, Root: 1}
}

// sumOnOwnGPUs runs a long all-reduce among ranks that each have a GPU, and returns its traffic.
func sumOnOwnGPUs(s *site, ranks int) traffic {
	s.runRanks(ranks, func(r *rank) {
		r.ordinal = r.me
		x := r.prepare(longCall(collectives.Allreduce), scratch.Device, 1)
		r.ok(x.finish(r.join("sum"), r.stream(scratch.CUDAStream)))
		x.check()
	})
	return trafficOf(s.fileText("trace"))
}

func TestGPUsRunRandomPrograms(t *testing.T) {
	for _, c := range []struct{ gpus, ranks, peerGroup int }{
		{2, 2, 2}, {2, 5, 2}, {4, 4, 4}, {8, 8, 8},
		{2, 2, 1}, {4, 4, 1}, {8, 8, 1}, {4, 4, 2},
	} {
		t.Run(fmt.Sprintf("%d_ranks_on_%d_GPUs_in_groups_of_%d", c.ranks, c.gpus, c.peerGroup), func(t *testing.T) {
			s := newNode(t, c.gpus, fmt.Sprint("FAKE_CUDA_PEER_GROUP=", c.peerGroup))
			s.runRanks(c.ranks, func(r *rank) {
				r.ordinal = r.me % c.gpus
				randomProgram(r, []scratch.Memory{scratch.Device}, everyOrder)
			})
			crossed := trafficOf(s.fileText("trace")).crossed
			assert.Equal(t, c.peerGroup == c.gpus, crossed > 0, "%d bytes crossed links", crossed)
			eventually(t, "every peer's mapping is closed", func() bool {
				all := trafficOf(s.fileText("trace"))
				return all.opened == all.closed
			})
		})
	}
}

// In a reduction or a broadcast, a byte goes to the GPU that has its slice, and one comes from there.
// In the others it goes straight to its destination.
func TestGPUsCrossLinksAtMostTwice(t *testing.T) {
	for _, n := range []int{2, 4, 8} {
		t.Run(fmt.Sprint(n), func(t *testing.T) {
			newNode(t, n).runRanks(n, func(r *rank) {
				r.ordinal = r.me
				c, s := r.join("links"), r.stream(scratch.CUDAStream)
				// Of each block that is read or written, all slices but one are on other GPUs.
				sliced := func(blocks int) int { return blocks * longBlock / n * (n - 1) }
				bcastGPUs := n
				if n == 2 {
					bcastGPUs = 1 // it is one copy
				}
				for _, want := range []struct {
					kind          collectives.Kind
					gpus, crossed int
				}{
					{collectives.Allreduce, n, sliced(2 * n)},
					{collectives.Reduce, n, sliced(n + 1)},
					{collectives.ReduceScatter, n, sliced(n*n + n)},
					{collectives.Bcast, bcastGPUs, sliced(n)},
					{collectives.Allgather, n, n * (n - 1) * longBlock},
					{collectives.Alltoall, n, n * (n - 1) * longBlock},
					{collectives.Gather, n, (n - 1) * longBlock},
					{collectives.Scatter, 1, (n - 1) * longBlock},
				} {
					x := r.prepare(longCall(want.kind), scratch.Device, 1)
					for round := range 2 {
						got := r.observe(fmt.Sprint(want.kind, round), func() { r.ok(x.finish(c, s)) })
						require.EqualValues(r, want.crossed, got.crossed, want.kind)
						require.Len(r, got.gpus, want.gpus, want.kind)
						require.Equal(r, want.gpus, got.kernels, "%v is one launch on each GPU", want.kind)
						require.Equal(r, round == 0, got.opened > 0, "%v maps its buffers once", want.kind)
					}
					x.check()
					x.free()
				}
			})
		})
	}
}

func TestGPUsLeaveShortJobsToFew(t *testing.T) {
	newNode(t, 4).runRanks(4, func(r *rank) {
		r.ordinal = r.me
		c, s := r.join("short"), r.stream(scratch.CUDAStream)
		for i, kib := range []uint64{200, 300, 400} {
			x := r.prepare(sumOf(kib<<10/4), scratch.Device, 1)
			got := r.observe(fmt.Sprint(kib, " KiB"), func() { r.ok(x.finish(c, s)) })
			x.check()
			require.Len(r, got.gpus, i+1)
		}
	})
}

func TestGPUsWithPartialPeerAccess(t *testing.T) {
	newNode(t, 4, "FAKE_CUDA_PEER_GROUP=2").runRanks(2, func(r *rank) {
		c := r.join("partial")
		for _, other := range []int{1, 2} {
			r.ordinal, r.opened = r.me*other, nil
			x, s := r.prepare(longCall(collectives.Allreduce), scratch.Device, 1), r.stream(scratch.CUDAStream)
			got := r.observe(fmt.Sprint("GPU ", other), func() { r.ok(x.finish(c, s)) })
			x.check()
			require.Equal(r, other == 1, got.kernels > 0, "GPUs 0 and %d", other)
		}
	})
}

func TestGPUsFallBackWhenMappingFails(t *testing.T) {
	s := newNode(t, 2, "FAKE_CUDA_NO_PEER_MAPPING=1")
	assert.Zero(t, sumOnOwnGPUs(s, 2).kernels)
	assert.Equal(t, 1, strings.Count(s.fileText("log"), "CUDA_ERROR_TOO_MANY_PEERS"))
}

func TestGPUsTopologyIsLogged(t *testing.T) {
	withNVML := "LD_LIBRARY_PATH=" + fakeCUDA + ":" + filepath.Join(root, "build/test/fakenvml")
	for name, c := range map[string]struct {
		env    []string
		peers  bool
		logged map[string]int // among the three pairs
	}{
		"no_NVML":       {nil, true, map[string]int{`msg="peer access"`: 3, "link=unknown": 3}},
		"NVML_fails":    {[]string{withNVML, "FAKE_NVML_NO_INIT=1"}, true, map[string]int{"link=unknown": 3}},
		"NVML":          {[]string{withNVML}, true, map[string]int{"link=NVLink": 1, "between NUMA nodes": 2}},
		"NVML_denies":   {[]string{withNVML, "FAKE_NVML_NO_PEERS=1"}, false, map[string]int{"NVML reports": 3}},
		"driver_denies": {[]string{withNVML, "FAKE_CUDA_PEER_GROUP=2"}, false, map[string]int{"driver offers none": 2}},
		"host_bridge":   {[]string{withNVML, "NCCL_P2P_LEVEL="}, false, map[string]int{"peer access is not used": 1}},
		"unknown_link":  {[]string{"NCCL_P2P_LEVEL="}, false, map[string]int{"peer access is not used": 1}},
	} {
		t.Run(name, func(t *testing.T) {
			s := newNode(t, 3, c.env...)
			assert.Equal(t, c.peers, sumOnOwnGPUs(s, 3).kernels > 0)
			for phrase, times := range c.logged {
				assert.Equal(t, times, strings.Count(s.fileText("log"), phrase), phrase)
			}
		})
	}
}

// GPUs 0 and 1 have an NVLink. One rank's setting is enough, and counts only for its own communicator.
func TestGPUsHonourNCCLsSettings(t *testing.T) {
	s := newNode(t, 2, "LD_LIBRARY_PATH="+fakeCUDA+":"+filepath.Join(root, "build/test/fakenvml"), "NCCL_P2P_LEVEL=")
	s.runRanks(2, func(r *rank) {
		r.ordinal = r.me
		for i, c := range []struct {
			name, value string
			peers       bool
		}{
			{"NCCL_P2P_DISABLE", " 1\r", false}, {"NCCL_P2P_DISABLE", "0", true}, {"NCCL_P2P_LEVEL", "LOC", false}, {"NCCL_P2P_LEVEL", "nvl", true},
		} {
			if r.me == 1 {
				require.NoError(r, os.Setenv(c.name, c.value))
			}
			comm, x := r.join(fmt.Sprint(i)), r.prepare(longCall(collectives.Allreduce), scratch.Device, 1)
			got := r.observe(fmt.Sprint(i), func() { r.ok(x.finish(comm, r.stream(scratch.CUDAStream))) })
			x.check()
			require.Equal(r, c.peers, got.crossed > 0, c)
		}
	})
}

// This is how one real GPU runs the code for several.
func TestSliceByRank(t *testing.T) {
	for _, n := range []int{2, 3, 8} {
		t.Run(fmt.Sprint(n), func(t *testing.T) {
			needGPU(t)
			s := newSite(t, viaSidecar, "COMMSVC_SLICE_BY_RANK=1")
			s.env = append(s.env, "FAKE_CUDA_TRACE="+s.dir+"/trace")
			s.runRanks(n, func(r *rank) { randomProgram(r, []scratch.Memory{scratch.Device}, everyOrder) })
			assert.Contains(t, s.fileText("log"), "slice_by_rank=true")
			if !realGPU {
				streams := len(trafficOf(s.fileText("trace")).streams)
				assert.True(t, n <= streams && streams <= 2*n, "%d: each rank has one for short kernels, and perhaps one for long", streams)
			}
		})
	}
}
