package commsvc_test

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"sync"
	"testing"
	"time"
	"weak"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	commsvc "github.com/commsvc/commsvc/bindings/go"
)

const (
	ranks    = 3
	patience = time.Minute // a guard against hangs
)

var now = commsvc.Blocking

// TestMain gives the tests a sidecar of their own, which leaves when it is idle.
func TestMain(m *testing.M) {
	if inDeviceTest {
		os.Exit(m.Run())
	}
	command, _ := filepath.Abs("../../build/bin/commsvc")
	dir, err := os.MkdirTemp("/tmp", "commsvc-test-")
	if _, missing := exec.LookPath(command); missing != nil || err != nil {
		fmt.Println("These tests need a temporary folder and the built command: run `make test`.")
		os.Exit(1)
	}
	_ = os.Setenv("COMMSVC_COMMAND", command)
	_ = os.Setenv("COMMSVC_SOCKET", dir+"/socket")
	status := m.Run()
	_ = os.RemoveAll(dir)
	os.Exit(status)
}

// together runs a goroutine for each rank of a new communicator.
func together(t *testing.T, body func(c *commsvc.Comm, rank int)) {
	var all sync.WaitGroup
	for rank := range ranks {
		all.Go(func() {
			c, err := commsvc.Join(t.Name(), rank, ranks, commsvc.WithTimeout(patience))
			if assert.NoError(t, err) {
				defer func() { assert.NoError(t, c.Close()) }()
				assert.Equal(t, []int{rank, ranks}, []int{c.Rank(), c.Size()})
				body(c, rank)
			}
		})
	}
	all.Wait()
}

func TestCollectives(t *testing.T) {
	together(t, func(c *commsvc.Comm, rank int) {
		one, all := commsvc.Slice([]int{rank + 1}), commsvc.Slice([]int{10 * rank, 10*rank + 1, 10*rank + 2})
		for _, on := range []commsvc.Stream{now, commsvc.NewHostStream()} {
			// `want` has each rank's result, whose buffer starts as -1.
			gives := func(call func(recv commsvc.Buffer) commsvc.Call, want ...[]int) {
				got := slices.Repeat([]int{-1}, len(want[rank]))
				assert.NoError(t, call(commsvc.Slice(got)).Run(on))
				assert.NoError(t, on.Synchronize())
				assert.Equal(t, want[rank], got)
			}
			type buffer = commsvc.Buffer
			n := func(values ...int) []int { return values }
			gives(func(r buffer) commsvc.Call { return c.Reduce(one, r, commsvc.Prod, 1) }, []int{}, n(6), n(-1))
			gives(func(r buffer) commsvc.Call { return c.Allreduce(one, r, commsvc.Max) }, n(3), n(3), n(3))
			gives(func(r buffer) commsvc.Call { return c.Allreduce(commsvc.InPlace, r, commsvc.Sum) }, n(-3), n(-3), n(-3))
			gives(func(r buffer) commsvc.Call { return c.Scan(one, r, commsvc.Sum) }, n(1), n(3), n(6))
			gives(func(r buffer) commsvc.Call { return c.Exscan(one, r, commsvc.Sum) }, n(-1), n(1), n(3))
			gives(func(r buffer) commsvc.Call { return c.Exscan(commsvc.InPlace, r, commsvc.Sum) }, n(-1), n(-1), n(-2))
			gives(func(r buffer) commsvc.Call { return c.ReduceScatter(all, r, commsvc.Sum) }, n(30), n(33), n(36))
			gives(func(r buffer) commsvc.Call { return c.Gather(one, r, 2) }, []int{}, n(-1), n(1, 2, 3))
			gives(func(r buffer) commsvc.Call { return c.Scatter(all, r, 1) }, n(10), n(11), n(12))
			gives(func(r buffer) commsvc.Call { return c.Allgather(one, r) }, n(1, 2, 3), n(1, 2, 3), n(1, 2, 3))
			gives(func(r buffer) commsvc.Call { return c.Alltoall(all, r) }, n(0, 10, 20), n(1, 11, 21), n(2, 12, 22))
			assert.NoError(t, c.Barrier().Run(on))
		}
		text, blocks := []byte{byte('a' + rank)}, []int32{1, 2, 3}
		assert.NoError(t, commsvc.Run(now, c.Bcast(commsvc.Slice(text), 2), c.ReduceScatter(commsvc.InPlace, commsvc.Slice(blocks), commsvc.Sum)))
		assert.Equal(t, "c", string(text))
		assert.EqualValues(t, 3*(rank+1), blocks[0])
		assert.EqualValues(t, 26, c.Stats().Issued)
	})
}

func TestFailureHoldsAStreamUnlessReleaseIsChosen(t *testing.T) {
	t.Setenv("COMMSVC_HOLD_TIMEOUT", "off")
	for _, action := range []commsvc.OnFailure{commsvc.Hold, commsvc.Release} {
		c, err := commsvc.Join(t.Name(), 0, 1)
		require.NoError(t, err)
		assert.ErrorIs(t, c.SetOnFailure(0), commsvc.ErrArg)
		require.NoError(t, c.SetOnFailure(action))
		stream, consumed := commsvc.NewHostStream(), make(chan struct{})
		require.NoError(t, c.Recv(commsvc.Slice([]int{0}), 0, 0).Run(stream))
		require.NoError(t, stream.Enqueue(func() { close(consumed) }))
		require.NoError(t, c.SetTimeout(time.Millisecond))
		require.Eventually(t, func() bool { return c.Err() != nil }, patience, time.Millisecond)
		if action == commsvc.Release {
			<-consumed
		} else {
			select {
			case <-consumed:
				t.Error("a poll has released the stream")
			case <-time.After(50 * time.Millisecond):
			}
		}
		assert.ErrorIs(t, stream.Synchronize(), commsvc.ErrTimeout)
		<-consumed
		assert.NoError(t, c.Close())
	}
}

func TestVaryingCollectives(t *testing.T) {
	together(t, func(c *commsvc.Comm, rank int) {
		type buffer = commsvc.Buffer
		n := func(values ...int) []int { return values }
		// `want` has each rank's result, whose buffer starts as -1.
		gives := func(call func(recv buffer) commsvc.Call, want ...[]int) {
			got := slices.Repeat([]int{-1}, len(want[rank]))
			assert.NoError(t, call(commsvc.Slice(got)).Run(now))
			assert.Equal(t, want[rank], got)
		}
		own, all, inPlace := commsvc.Slice(slices.Repeat([]int{rank}, rank)), commsvc.Slice(n(1, 2, 3, 4)), commsvc.InPlace
		packed, spread := commsvc.Blocks{Counts: n(0, 1, 2)}, commsvc.Blocks{Counts: n(0, 1, 2), Displs: n(9, 3, 0)}
		// Each rank sends 1 element to rank 1 and 2 to rank 2.
		arriving := commsvc.Blocks{Counts: n(rank, rank, rank)}
		gives(func(r buffer) commsvc.Call { return c.Gatherv(own, r, spread, 1) }, []int{}, n(2, 2, -1, 1), n(-1))
		gives(func(r buffer) commsvc.Call {
			return c.Gatherv([]buffer{own, inPlace, own}[rank], r, []commsvc.Blocks{{}, packed, {}}[rank], 1)
		}, []int{}, n(-1, 2, 2), []int{})
		gives(func(r buffer) commsvc.Call { return c.Scatterv(all, spread, r, 2) }, []int{}, n(4), n(1, 2))
		gives(func(r buffer) commsvc.Call { return c.Scatterv(all, packed, []buffer{r, r, inPlace}[rank], 2) }, []int{}, n(1), n(-1))
		gives(func(r buffer) commsvc.Call { return c.Allgatherv(own, r, packed) }, n(1, 2, 2), n(1, 2, 2), n(1, 2, 2))
		gives(func(r buffer) commsvc.Call { return c.Alltoallv(all, spread, r, arriving) }, []int{}, n(4, 4, 4), n(1, 2, 1, 2, 1, 2))
		gives(func(r buffer) commsvc.Call { return c.ReduceScatterv(all, r, packed.Counts, commsvc.Sum) }, []int{}, n(3), n(6, 9))
		gives(func(r buffer) commsvc.Call { return c.ReduceScatterv(inPlace, r, packed.Counts, commsvc.Sum) }, n(-1, -1, -1), n(-3, -1, -1), n(-3, -3, -1))

		gathered, swapped := n(rank, rank, rank), n(rank, rank, rank)
		assert.NoError(t, commsvc.Run(now, c.Allgatherv(inPlace, commsvc.Slice(gathered), packed),
			c.Alltoallv(inPlace, commsvc.Blocks{}, commsvc.Slice(swapped), commsvc.Blocks{Counts: n(1, 1, 1)})))
		assert.Equal(t, [][]int{{1, 2, 2}, {0, 1, 2}}, [][]int{gathered, swapped})
	})
}

func sumsTo[T commsvc.Element](t *testing.T, c *commsvc.Comm, value, want T) {
	values := []T{value, value}
	assert.NoError(t, c.Allreduce(commsvc.InPlace, commsvc.Slice(values), commsvc.Sum).Run(now))
	assert.Equal(t, []T{want, want}, values)
}

func TestElementTypes(t *testing.T) {
	together(t, func(c *commsvc.Comm, rank int) {
		sumsTo[int8](t, c, 100, 44)
		sumsTo[uint16](t, c, 200, 600)
		sumsTo[uint](t, c, 1<<31, 3<<31)
		sumsTo(t, c, time.Second, 3*time.Second)
		sumsTo[float32](t, c, 0.5, 1.5)
		sumsTo(t, c, 0.5, 1.5)
		sumsTo[complex64](t, c, 1+2i, 3+6i)
		sumsTo(t, c, rank == 1, true)
		sumsTo[commsvc.Float16](t, c, 0x3c00, 0x4200)
		sumsTo[commsvc.BFloat16](t, c, 0x3f80, 0x4040)
	})
}

func TestMessages(t *testing.T) {
	together(t, func(c *commsvc.Comm, rank int) {
		right, left := (rank+1)%ranks, (rank+ranks-1)%ranks
		// Too long to leave without a receiver.
		out, in := slices.Repeat([]int{rank}, 100_000), make([]int, 100_000)
		assert.NoError(t, commsvc.Run(now, c.Send(commsvc.Slice(out), right, 0), c.Recv(commsvc.Slice(in), left, 0)))
		assert.True(t, slices.Equal(slices.Repeat([]int{left}, len(in)), in))

		assert.NoError(t, c.Send(commsvc.Slice(out[:2]), right, 7).Run(now))
		status, err := c.Probe(commsvc.AnySource, 7)
		assert.NoError(t, err)
		assert.Equal(t, commsvc.Status{Source: left, Tag: 7, Count: 2}, status)
		request, err := c.Recv(commsvc.Slice(in[:1]), left, commsvc.AnyTag).Start(now)
		assert.NoError(t, err)
		status, err = request.Wait()
		assert.ErrorIs(t, err, commsvc.ErrTruncate)
		assert.Equal(t, commsvc.Status{Source: left, Tag: 7, Count: 1}, status)
		_, err = request.Wait()
		assert.ErrorIs(t, err, commsvc.ErrArg)

		request, _ = c.Ssend(commsvc.Slice(out[:1]), rank, 9).Start(now)
		done, _, err := request.Test()
		assert.True(t, !done && err == nil)
		assert.NoError(t, c.Recv(commsvc.Slice(in), rank, 9).Run(now))
		_, err = request.Wait()
		assert.NoError(t, err)

		request, _ = c.Recv(commsvc.Slice(in), left, 8).Start(now)
		done, _, err = request.Test()
		assert.True(t, !done && err == nil)
		assert.NoError(t, request.Cancel())
		assert.Eventually(t, func() bool { done, status, err = request.Test(); return done }, patience, time.Millisecond)
		assert.True(t, status.Cancelled && err == nil)
		assert.NoError(t, c.Barrier().Run(now))
	})
}

func TestSlicesLastAsLongAsTheirOperations(t *testing.T) {
	together(t, func(c *commsvc.Comm, _ int) {
		stream, gate := commsvc.NewHostStream(), make(chan struct{})
		assert.NoError(t, stream.Enqueue(func() { <-gate }))
		var inputs []weak.Pointer[int]
		var sums [2][1000]int
		for i := range sums {
			input := slices.Repeat([]int{5}, 1000)
			inputs = append(inputs, weak.Make(&input[0]))
			call := c.Allreduce(commsvc.Slice(input), commsvc.Slice(sums[i][:]), commsvc.Sum)
			if i == 0 {
				assert.NoError(t, call.Run(stream))
			} else if request, err := call.Start(stream); assert.NoError(t, err) {
				assert.NoError(t, request.WaitOn(stream))
			}
		}
		alive := func() []bool { runtime.GC(); return []bool{inputs[0].Value() != nil, inputs[1].Value() != nil} }
		assert.Equal(t, []bool{true, true}, alive())
		close(gate)
		assert.NoError(t, stream.Synchronize())
		assert.NoError(t, c.Synchronize())
		assert.Equal(t, []int{15, 15}, []int{sums[0][999], sums[1][999]})
		assert.Equal(t, []bool{false, false}, alive())
	})
}

func TestCommunicators(t *testing.T) {
	together(t, func(c *commsvc.Comm, rank int) {
		pair, err := c.Split([]int{5, commsvc.Undefined, 5}[rank], -rank)
		if assert.NoError(t, err); rank == 1 {
			assert.Nil(t, pair)
		} else {
			assert.Equal(t, []int{1 - rank/2, 2}, []int{pair.Rank(), pair.Size()})
			assert.NoError(t, pair.Close())
		}

		endpoints, err := c.CreateEndpoints(rank)
		assert.NoError(t, err)
		var calls []commsvc.Call
		sums := slices.Repeat([]int{1}, rank)
		for i, e := range endpoints {
			calls = append(calls, e.Allreduce(commsvc.InPlace, commsvc.Slice(sums[i:i+1]), commsvc.Sum))
			defer func() { assert.NoError(t, e.Close()) }()
		}
		assert.NoError(t, commsvc.Run(now, calls...))
		assert.Equal(t, slices.Repeat([]int{3}, rank), sums)
	})
}

func TestFailures(t *testing.T) {
	together(t, func(c *commsvc.Comm, rank int) {
		doomed, _ := c.Dup()
		assert.ErrorIs(t, doomed.Bcast(commsvc.Slice(make([]int, 1+rank)), 0).Run(now), commsvc.ErrMismatch)
		assert.ErrorContains(t, doomed.Err(), "disagree on the count")
		assert.NoError(t, doomed.Close())

		if doomed, _ = c.Dup(); rank == 0 {
			assert.NoError(t, c.Barrier().Run(now))
			ctx, cancel := context.WithTimeout(t.Context(), time.Millisecond)
			defer cancel()
			defer context.AfterFunc(ctx, doomed.Abort)()
			assert.ErrorIs(t, doomed.Barrier().Run(now), commsvc.ErrAborted)
		} else {
			assert.NoError(t, c.Barrier().Run(now))
		}
		assert.NoError(t, c.Barrier().Run(now))
		assert.NoError(t, doomed.Close())
	})
	_, err := commsvc.Join("lonely", 0, 2, commsvc.WithTimeout(50*time.Millisecond))
	assert.ErrorIs(t, err, commsvc.ErrTimeout)
	for _, wrong := range []commsvc.JoinOption{commsvc.WithTimeout(-2), commsvc.WithDevice(-2), commsvc.WithRendezvous("@")} {
		_, err = commsvc.Join("wrong", 0, 2, wrong)
		assert.ErrorIs(t, err, commsvc.ErrArg)
	}
}

func TestWrongArguments(t *testing.T) {
	together(t, func(c *commsvc.Comm, _ int) {
		two, three := commsvc.Slice(make([]int, 2)), commsvc.Slice(make([]int, 3))
		ones := []int{1, 1, 1}
		for complaint, call := range map[string]commsvc.Call{
			"the call is empty":            {},
			"but needs 2":                  c.Allreduce(two, three, commsvc.Sum),
			"but needs 6":                  c.Allgather(two, three),
			"do not divide":                c.Alltoall(two, two),
			"recv is float64":              c.Scan(two, commsvc.Slice(make([]float64, 2)), commsvc.Sum),
			"recv needs a buffer":          c.Allreduce(two, commsvc.Buffer{}, commsvc.Sum),
			"not only InPlace":             c.Bcast(commsvc.InPlace, 0),
			"root 3":                       c.Bcast(two, 3),
			"not an operator":              c.Allreduce(commsvc.InPlace, two, 0),
			"length is -1":                 c.Bcast(commsvc.At[int](uintptr(4096), -1), 0),
			"live host or device memory":   c.Bcast(commsvc.At[int](uintptr(4096), 1), 0),
			"send needs a buffer":          c.Send(commsvc.InPlace, 0, 0),
			"recv has 2 counts":            c.Allgatherv(two, three, commsvc.Blocks{Counts: ones[:2]}),
			"has 1 displacements":          c.Allgatherv(two, three, commsvc.Blocks{Counts: ones, Displs: ones[:1]}),
			"negative count":               c.ReduceScatterv(three, two, []int{1, -1, 1}, commsvc.Sum),
			"but its count is 1":           c.ReduceScatterv(three, two, ones, commsvc.Sum),
			"block 2 has 1 from element 2": c.ReduceScatterv(commsvc.InPlace, two, ones, commsvc.Sum),
			"block 0 has 1 from element 3": c.Allgatherv(commsvc.InPlace, three, commsvc.Blocks{Counts: ones, Displs: []int{3, 0, 1}}),
			"recv cannot be InPlace":       c.Alltoallv(three, commsvc.Blocks{Counts: ones}, commsvc.InPlace, commsvc.Blocks{}),
			"out of range":                 c.Recv(two, 0, 1<<32),
		} {
			err := commsvc.Run(now, c.Barrier(), call)
			assert.ErrorIs(t, err, commsvc.ErrArg)
			assert.ErrorContains(t, err, complaint)
		}
		assert.ErrorContains(t, c.Barrier().Run(commsvc.CUDAStream(5)), "not a CUDA stream")
		assert.ErrorIs(t, now.Enqueue(func() {}), commsvc.ErrArg)
		assert.Zero(t, c.Stats().Issued)
	})
}

func TestClosedCommunicator(t *testing.T) {
	c, err := commsvc.Join(t.Name(), 0, 1, commsvc.WithTimeout(commsvc.NoTimeout), commsvc.JoinOption{})
	require.NoError(t, err)
	require.NoError(t, c.Close())
	assert.ErrorIs(t, c.Barrier().Run(now), commsvc.ErrArg)
	assert.ErrorIs(t, c.Close(), commsvc.ErrArg)
}

func TestTimeoutAndShrink(t *testing.T) {
	together(t, func(c *commsvc.Comm, rank int) {
		if rank == 1 {
			assert.Eventually(t, func() bool { return c.Err() != nil }, patience, time.Millisecond)
			return
		}
		assert.ErrorIs(t, c.SetTimeout(-time.Second), commsvc.ErrArg)
		assert.NoError(t, c.SetTimeout(200*time.Millisecond))
		assert.ErrorIs(t, c.Barrier().Run(now), commsvc.ErrTimeout)
		assert.NoError(t, c.SetTimeout(commsvc.NoTimeout))
		smaller, survivors, err := c.Shrink()
		if assert.NoError(t, err) {
			assert.Equal(t, []int{0, 2}, survivors)
			assert.NoError(t, smaller.Barrier().Run(now))
			assert.NoError(t, smaller.Close())
		}
	})
}
