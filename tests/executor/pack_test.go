package executor

import (
	"math/rand/v2"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/pack"
	"github.com/commsvc/commsvc/internal/reference"
	"github.com/commsvc/commsvc/internal/scratch"
	"github.com/commsvc/commsvc/tests/harness"
)

// Random parts of random types go both ways, at every alignment: by the driver's copies, and then by the kernel. The
// types are garbage at once, so their tables are reused.
//
//suite:passes quick
func TestPackingOnTheGPU(t *testing.T) {
	const room, beforeLoading, rounds = 1 << 16, 20, 220
	harness.NeedGPU(t)
	s := harness.NewSandbox(t)
	s.Env = append(s.Env, "FAKE_CUDA_TRACE="+s.Dir+"/trace")
	s.RunRanks(1, func(r *harness.Rank) {
		gpu, err := scratch.OpenGPU(0)
		r.OK(err)
		var memory [2]*scratch.Buffer // the buffer, and its packed form
		for i := range memory {
			memory[i], err = gpu.Alloc(scratch.Device, room)
			r.OK(err)
		}
		rng, gapped := rand.New(rand.NewPCG(harness.Seed(), 0)), 0
		for round := range rounds {
			if round == beforeLoading {
				r.OK(gpu.Context.Do(pack.Load))
			}
			if round%50 == 0 {
				runtime.GC()
			}
			element, want := reference.RandomType(rng, 1+rng.IntN(3), []collectives.Datatype{collectives.Int8, collectives.Int32, collectives.Float64}[rng.IntN(3):]...)
			count, origin := 1+rng.IntN(4), int64(room/2+rng.IntN(3)*rng.IntN(9))
			places := want.Array(count)
			if len(places) == 0 || len(places) > room || slices.Min(places) < -origin || slices.Max(places) >= room-origin {
				continue
			}
			b := &collectives.Buffer{}
			err := (&collectives.Message{Verb: collectives.Sends}).Resolve(memory[0].Addr+uintptr(origin), uint64(count), &element, 1, b)
			r.OK(err)
			part := collectives.Span{Bytes: uint64(len(places))}
			if rng.IntN(3) == 0 {
				part = part.Within(collectives.Span{Offset: rng.Uint64N(part.Bytes), Bytes: 1 + rng.Uint64N(part.Bytes)})
			}
			unpacks := reference.Distinct(places) && rng.IntN(2) == 0

			var data [2][]byte
			for i := range data {
				data[i] = reference.Random(rng, collectives.Uint64, room/8)
				r.OK(memory[i].Write(0, data[i]))
			}
			r.OK(pack.Call{
				Copy:  pack.Copy{Shape: &b.Shape, Addr: b.Addr, Part: part, Packed: memory[1].Addr, Unpacks: unpacks},
				Owner: gpu.Context, PackedOwner: gpu.Context,
			}.Run())
			for k, place := range places[part.Offset:part.End()] {
				if unpacks {
					data[0][origin+place] = data[1][k]
				} else {
					data[1][k] = data[0][origin+place]
				}
			}
			for i, got := range [2][]byte{make([]byte, room), make([]byte, room)} {
				r.OK(memory[i].Read(0, got))
				require.True(t, slices.Equal(data[i], got), "round %d: %+v of %d of %+v", round, part, count, element)
			}
			if round >= beforeLoading && !b.Layout.Dense() {
				gapped++
			}
		}
		require.Greater(t, gapped, rounds/2)
		if !harness.RealGPU {
			require.Equal(t, gapped, strings.Count(r.Sandbox.FileText("trace"), "pack\n"), "one launch for each")
		}
	})
}
