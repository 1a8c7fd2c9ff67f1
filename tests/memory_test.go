package tests

import (
	"bytes"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/commsvc/commsvc/internal/client"
	"github.com/commsvc/commsvc/internal/cuda"
	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/internal/reference"
	"github.com/commsvc/commsvc/internal/scratch"
)

func TestViewsIntoOneAllocation(t *testing.T) {
	needGPU(t)
	newSite(t, viaSidecar).runRanks(2, func(r *rank) {
		c, s, call := r.join("views"), r.stream(scratch.CUDAStream), sumOf(333)
		var image, want []byte
		var offsets []uintptr
		for view := range 4 {
			input, output := reference.Example(call, r.me, r.n, uint64(view), r.site.homes(r.n)...)
			gap := bytes.Repeat([]byte{0x77}, 1+view)
			offsets = append(offsets, uintptr(len(image)+len(gap)))
			image, want = slices.Concat(image, gap, input), slices.Concat(want, gap, output)
		}
		b := r.alloc(scratch.Device, append(image, 0x77))
		for _, offset := range offsets {
			r.ok(c.Issue(call, b.Addr+offset, b.Addr+offset, s))
		}
		r.ok(r.synchronize(s))
		r.same(append(want, 0x77), r.read(b, len(want)+1), "the allocation")
		require.EqualValues(r, r.n*(len(image)+1), r.site.status().GetImportedBytes(), "one import for each rank")
		r.meet("counted")
	})
}

func TestFreedAddressComesBack(t *testing.T) {
	needGPU(t)
	newSite(t, viaSidecar).runRanks(2, func(r *rank) {
		c, s := r.join("reuse"), r.stream(scratch.CUDAStream)
		rounds, seen := 1000, map[uintptr]bool{}
		if testing.Short() {
			rounds = 100
		}
		for round := range rounds {
			// Small ones share a block of the driver's, and large ones have their own.
			const large = 600_000
			count := uint64(100 + round%7)
			if round%10 == 0 {
				count = large
			}
			x := r.prepare(sumOf(count), scratch.Device, uint64(round))
			seen[x.send.Addr] = true
			r.ok(x.finish(c, s))
			x.check()
			require.Less(r, r.site.status().GetImportedBytes(), uint64(r.n*3*4*large))
			x.free()
		}
		require.Less(r, len(seen), rounds/2, "addresses were reused")
		require.EqualValues(r, rounds, c.Stats().OnGPU, c.Stats().Reason)
		eventually(r.T, "the sidecar lets go, with no further call", func() bool { return r.site.status().GetImportedBytes() == 0 })
	})
}

func TestKilledRanksMemoryIsLetGo(t *testing.T) {
	needGPU(t)
	newSite(t).runRanks(2, func(r *rank) {
		c := r.join("killed")
		r.allreduce(c, []scratch.Memory{scratch.Host, scratch.Device}[r.me], r.stream(scratch.Blocking))
		require.NotZero(r, r.site.status().GetImportedBytes())
		if r.meet("done"); r.me == 1 {
			r.die()
		}
		eventually(r.T, "the sidecar lets go", func() bool { return r.site.status().GetImportedBytes() == 0 })
	})
}

// The ranks call one GPU by different ordinals, and the sidecar's starter cannot see it.
func TestGPUsAreMatchedByUUID(t *testing.T) {
	needGPU(t)
	visible := []string{"1", "2", "3,2"}
	if realGPU {
		visible = []string{"", "0", "0"}
	}
	newSite(t, viaSidecar).runRanks(3, func(r *rank) {
		if r.me == 0 {
			c, err := r.process.Join("starter", 0, 1, client.DefaultConfig())
			r.ok(err)
			r.signal("started")
			r.await("finished")
			r.ok(c.Free())
			return
		}
		r.await("started")
		defer r.signal("finished")
		r.ordinal = strings.Count(visible[r.me], ",")
		c, err := r.process.Join("users", r.me-1, 2, client.DefaultConfig())
		r.ok(err)
		r.allreduce(c, scratch.Device, r.stream(scratch.CUDAStream))
		require.EqualValues(r, 1, c.Stats().OnGPU, c.Stats().Reason)
		uuid, err := cuda.UUIDAt(r.ordinal)
		r.ok(err)
		require.Equal(r, [][]byte{uuid[:]}, r.site.status().GetGpus(), "only that GPU is open")
	}, func(rank int) []string { return []string{"CUDA_VISIBLE_DEVICES=" + visible[rank]} })
}

func TestSidecarOpensAGPUOnlyWhenAsked(t *testing.T) {
	needGPU(t)
	newSite(t).runRanks(1, func(r *rank) {
		r.allreduce(r.join("host"), scratch.Host, r.stream(scratch.CUDAStream))
		require.Empty(r, r.site.status().GetGpus())
		_, err := r.process.Join("wrong", 0, 1, client.Config{Device: 99})
		r.fails(err, fault.Arg, "device 99")
		_, err = r.process.Join("configured", 0, 1, client.Config{Device: 0})
		r.ok(err)
		require.Len(r, r.site.status().GetGpus(), 1)
	})
}

func TestStagingGivesItsReason(t *testing.T) {
	needGPU(t)
	newSite(t, viaSidecar).runRanks(4, func(r *rank) {
		c := r.join("reasons")
		r.allreduce(c, []scratch.Memory{scratch.Host, scratch.Managed, scratch.Device, scratch.Device}[r.me], r.stream(scratch.CUDAStream))
		require.Equal(r, []string{
			"send was staged because it is host memory, and not from commsvc_alloc", "send was staged because it is managed memory",
			"send was staged because COMMSVC_STAGING is always", "",
		}[r.me], c.Stats().Reason)
		require.EqualValues(r, 1, c.Stats().OnCPU)
	}, func(rank int) []string {
		return []string{"COMMSVC_STAGING=" + []string{"", "", "always", "auto"}[rank]}
	})
}

func TestSidecarWithoutAContextStages(t *testing.T) {
	needGPU(t)
	s := newSite(t, viaSidecar)
	// Only a sidecar that is started by hand keeps CUDA_VISIBLE_DEVICES.
	s.serve("CUDA_VISIBLE_DEVICES=")
	s.runRanks(2, func(r *rank) {
		c := r.join("blind")
		r.allreduce(c, scratch.Device, r.stream(scratch.CUDAStream))
		require.Contains(r, c.Stats().Reason, "the sidecar cannot open GPU-")
	})
}

func TestNothingIsLeftAfterFree(t *testing.T) {
	count := func(r *rank) (descriptors, segments int) {
		fds, err := os.ReadDir("/proc/self/fd")
		r.ok(err)
		maps, err := os.ReadFile("/proc/self/maps")
		r.ok(err)
		for _, label := range []string{"mailbox", "window", "board"} {
			segments += bytes.Count(maps, []byte("commsvc-"+label))
		}
		return len(fds), segments
	}
	onEach(t, []path{hostPaths[1], mainPaths[1]}, 2, func(r *rank, p path) {
		s, x := r.stream(p.order), r.prepare(sumOf(10), p.memory, 1)
		var descriptors, segments int
		for round := range 20 {
			c := r.join("again")
			r.ok(x.finish(c, s))
			r.ok(c.Free())
			if round == 0 {
				descriptors, segments = count(r)
			}
		}
		eventually(r.T, "nothing has piled up", func() bool {
			d, s := count(r)
			// Pinned segments stay, to be used again.
			return d <= descriptors && s <= segments && (s == 0 || p.order == scratch.CUDAStream)
		})
	})
}
