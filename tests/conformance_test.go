package tests

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/client"
	"github.com/commsvc/commsvc/internal/reference"
	"github.com/commsvc/commsvc/internal/scratch"
	"github.com/commsvc/commsvc/streams"
)

// seed is 1 unless COMMSVC_TEST_SEED says otherwise.
func seed() uint64 {
	n, _ := strconv.ParseUint(os.Getenv("COMMSVC_TEST_SEED"), 10, 64)
	return max(n, 1)
}

func pick[T any](rng *rand.Rand, options []T) T { return options[rng.IntN(len(options))] }

func randomCall(rng *rand.Rand, size int) collectives.Call {
	call := collectives.Call{Kind: pick(rng, collectives.Kinds()), Type: pick(rng, collectives.Datatypes()), Root: rng.Int32N(int32(size))}
	call.Op = pick(rng, call.Type.Ops())
	piece := collectives.PieceBytes / call.Widest(size) / call.Type.Size()
	switch rng.IntN(24) {
	case 0:
	case 1:
		call.Count = piece - 40 + rng.Uint64N(80)
	case 2:
		call.Count = piece + rng.Uint64N(piece*3/2)
	default:
		call.Count = 1 + rng.Uint64N(1<<rng.IntN(14))
	}
	return call
}

// form is how a rank passes its buffers.
type form int

const (
	separate form = iota
	inPlace       // with COMMSVC_IN_PLACE
	aliased       // with the address that it stands for; NCCL's form of reduce_scatter
)

// trial is one rank's part in one call, in buffers with guard bytes around them.
type trial struct {
	label      string
	call       collectives.Call
	send, recv uintptr
	buffers    []*scratch.Buffer
	want       [][]byte // all of each buffer
}

// place allocates `data` at an odd offset, and returns its address and the part of `want` for it.
func (t *trial) place(r *rank, rng *rand.Rand, memory scratch.Memory, data []byte) (uintptr, []byte) {
	offset := pick(rng, []int{0, 0, 16, 4, 8, rng.IntN(64)})
	image := slices.Concat(bytes.Repeat([]byte{0xa5}, offset), data, bytes.Repeat([]byte{0x5a}, 32))
	b := r.alloc(memory, image)
	t.buffers, t.want = append(t.buffers, b), append(t.want, image)
	return b.Addr + uintptr(offset), image[offset:][:len(data)]
}

func newTrial(r *rank, rng *rand.Rand, call collectives.Call, f form, memories [2]scratch.Memory, dataSeed uint64) *trial {
	t := &trial{call: call, label: fmt.Sprintf("%+v, form %d, %v", call, f, memories)}
	input, output := reference.Example(call, r.me, r.n, dataSeed, r.site.homes(r.n)...)
	junk := bytes.Repeat([]byte{0xee}, len(output))
	own := r.me * int(call.BlockBytes())
	var result []byte
	switch {
	case f == separate || len(input) == 0 || len(output) == 0:
		t.send, _ = t.place(r, rng, memories[0], input)
		t.recv, result = t.place(r, rng, memories[1], junk)
	case len(output) > len(input): // the gathers
		copy(junk[own:], input)
		t.recv, result = t.place(r, rng, memories[1], junk)
		t.send = map[form]uintptr{inPlace: collectives.InPlace, aliased: t.recv + uintptr(own)}[f]
	case call.Kind == collectives.Scatter:
		t.send, _ = t.place(r, rng, memories[0], input)
		t.recv = map[form]uintptr{inPlace: collectives.InPlace, aliased: t.send + uintptr(own)}[f]
	case call.Kind == collectives.ReduceScatter && f == aliased:
		t.send, result = t.place(r, rng, memories[0], input)
		t.recv, result = t.send+uintptr(own), result[own:]
	default:
		t.recv, result = t.place(r, rng, memories[1], input)
		t.send = map[form]uintptr{inPlace: collectives.InPlace, aliased: t.recv}[f]
	}
	copy(result, output)
	return t
}

// runTrials issues the trials on one stream without a pause, and then checks every byte.
func runTrials(r *rank, c *client.Comm, s streams.Stream, trials []*trial) {
	for _, t := range trials {
		require.NoError(r, c.Issue(t.call, t.send, t.recv, s), t.label)
	}
	r.ok(r.synchronize(s))
	for _, t := range trials {
		t.check(r)
	}
}

// check also frees the buffers.
func (t *trial) check(r *rank) {
	for i, b := range t.buffers {
		r.same(t.want[i], r.read(b, len(t.want[i])), t.label)
		r.ok(b.Free())
	}
}

func randomProgram(r *rank, memories []scratch.Memory, orders []scratch.Order) client.Stats {
	shared, own := rand.New(rand.NewPCG(seed(), uint64(r.n))), rand.New(rand.NewPCG(seed(), uint64(1000*r.n+r.me)))
	var choices []streams.Stream
	for _, order := range orders {
		choices = append(choices, r.stream(order))
	}
	c := r.join("random")
	batches := 12
	if testing.Short() {
		batches = 5
	} else if realGPU {
		batches = 30
	}
	for range batches {
		trials := make([]*trial, 1+shared.IntN(6))
		for i := range trials {
			sides := [2]scratch.Memory{pick(own, memories), pick(own, memories)}
			trials[i] = newTrial(r, own, randomCall(shared, r.n), pick(own, []form{separate, separate, inPlace, aliased}), sides, shared.Uint64())
		}
		time.Sleep(time.Duration(own.IntN(3000)) * time.Microsecond)
		runTrials(r, c, pick(own, choices), trials)
	}
	stats := c.Stats()
	require.Equal(r, stats.Issued, stats.Retired)
	require.Equal(r, stats.Issued, stats.OnGPU+stats.OnCPU)
	r.ok(c.Free())
	return stats
}

var everyOrder = []scratch.Order{scratch.Blocking, scratch.HostStream, scratch.CUDAStream, scratch.CUDAStream}

// Each rank picks its own memory, offsets, in-place form, stream and delay.
func TestRandomPrograms(t *testing.T) {
	for _, n := range []int{1, 2, 3, 5, 8} {
		t.Run(fmt.Sprintf("host_without_a_driver_%d", n), func(t *testing.T) {
			newSite(t, "LD_LIBRARY_PATH=").runRanks(n, func(r *rank) {
				randomProgram(r, []scratch.Memory{scratch.Host}, everyOrder[:2])
			})
		})
		t.Run(fmt.Sprintf("device_%d", n), func(t *testing.T) {
			needGPU(t)
			newSite(t).runRanks(n, func(r *rank) {
				stats := randomProgram(r, []scratch.Memory{scratch.Device}, everyOrder)
				if stats.Staged > 0 {
					require.Contains(r, stats.Reason, "it is small")
					require.NotEqual(r, "sidecar", os.Getenv("COMMSVC_EXECUTOR"))
				}
				require.NotZero(r, stats.OnGPU)
			})
		})
		t.Run(fmt.Sprintf("mixed_%d", n), func(t *testing.T) {
			needGPU(t)
			newSite(t).runRanks(n, func(r *rank) {
				randomProgram(r, []scratch.Memory{scratch.Host, scratch.Device, scratch.Device, scratch.Managed}, everyOrder)
			})
		})
	}
}

func TestRanksOnDifferentGPUs(t *testing.T) {
	needFakeGPU(t)
	newSite(t).runRanks(5, func(r *rank) {
		r.ordinal = r.me % 3
		randomProgram(r, []scratch.Memory{scratch.Device}, everyOrder)
		require.Len(r, r.site.status().GetGpus(), 3)
	})
}

// Every cell of the table of collectives, forms, memories and streams.
func TestEveryFormOnEveryPath(t *testing.T) {
	onEach(t, allPaths, 3, func(r *rank, p path) {
		c, s, rng := r.join("forms"), r.stream(p.order), rand.New(rand.NewPCG(seed(), uint64(r.me)))
		for _, kind := range collectives.Kinds() {
			call := collectives.Call{Kind: kind, Type: collectives.Float32, Op: collectives.Sum, Root: 2}
			// One piece, and then a second that is short.
			for _, call.Count = range []uint64{1001, collectives.PieceBytes/4/call.Widest(r.n) + 7} {
				if testing.Short() && call.Count > 1001 && kind != collectives.Alltoall {
					continue
				}
				var trials []*trial
				for _, f := range []form{separate, inPlace, aliased} {
					trials = append(trials, newTrial(r, rng, call, f, [2]scratch.Memory{p.memory, p.memory}, uint64(f)))
				}
				runTrials(r, c, s, trials)
			}
		}
		r.ok(c.Free())
	})
}

func TestCountsBeyond32Bits(t *testing.T) {
	needRealGPU(t)
	newSite(t).runRanks(2, func(r *rank) {
		const count = 1<<32 + 4099
		b, err := r.gpu().Alloc(scratch.Device, count)
		r.ok(err)
		places := []uint64{0, 1<<31 - 8, 1<<32 - 8, count - 16}
		for i, at := range places {
			r.ok(b.Write(at, bytes.Repeat([]byte{byte(i + 1 + r.me)}, 16)))
		}
		c, s := r.join("long"), r.stream(scratch.CUDAStream)
		call := collectives.Call{Kind: collectives.Allreduce, Count: count, Type: collectives.Uint8, Op: collectives.Sum}
		r.ok(c.Issue(call, collectives.InPlace, b.Addr, s))
		r.ok(r.synchronize(s))
		for i, at := range places {
			got := make([]byte, 16)
			r.ok(b.Read(at, got))
			r.same(bytes.Repeat([]byte{byte(2*i + 3)}, 16), got, at)
		}
	})
}
