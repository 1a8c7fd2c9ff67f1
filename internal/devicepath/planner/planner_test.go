package planner

import (
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/cuda"
	"github.com/commsvc/commsvc/internal/devicepath/worklist"
	"github.com/commsvc/commsvc/internal/engine"
	"github.com/commsvc/commsvc/internal/layout"
	"github.com/commsvc/commsvc/internal/wire"
	"github.com/commsvc/commsvc/shm"
)

const (
	theGPU      = cuda.Context(1)
	bufferBytes = 4096
	// inSidecar and inPeer are added to an owner's address.
	inSidecar, inPeer = 1 << 40, 2 << 40
)

// rank stands in for a process and its kernel.
type rank struct {
	*Process
	news   []*wire.Reply
	buffer *Memory
	list   List
	// halves is the table as 32-bit words, of which the kernel writes the first and the fifth.
	halves *[8]uint32
}

type job struct {
	*testing.T
	Planner
	ranks [2]rank
}

func newJob(t *testing.T, gpuBytes uint64) *job {
	j, node := &job{T: t, Planner: Planner{Executor: &engine.Executor{}}}, NewNode()
	node.AddGPU(theGPU, gpuBytes)
	for i := range j.ranks {
		r, handle := &j.ranks[i], make([]byte, len(cuda.IPCHandle{}))
		r.Process = node.NewProcess(func(news *wire.Reply, _ int) { r.news = append(r.news, news) })
		segment, err := shm.Create("work lists", int(worklist.TableBytes))
		require.NoError(t, err)
		t.Cleanup(func() { r.Close(); segment.Close() })
		r.halves = shm.View[[8]uint32](segment)
		require.NoError(t, r.OpenTable(&wire.OpenTable{Table: 1, Handle: handle, Address: uint64(i+1) << 30}, segment.FD(), theGPU))
		r.buffer = r.Shared(nil, &wire.Share{Handle: handle, Size: bufferBytes, Address: uint64(i+1) << 20}, wire.NoFD, theGPU)
	}
	return j
}

// offer submits an in-place all-reduce, and then has the ranks map what they have been asked to.
func (j *job) offer(o *Offer) bool {
	work := engine.Job{Call: collectives.Call{Kind: collectives.Allreduce, Type: collectives.Uint8, Op: collectives.Sum}}
	var ends []End
	for i := range j.ranks {
		r := &j.ranks[i]
		r.list.Release()
		require.NoError(j, r.list.Open(r.Process, layout.WorkList{Table: 1, Units: 1, Stays: true}, 1))
		b := engine.Buffer{Addr: r.buffer.address + inSidecar, Context: theGPU, Blocks: collectives.Uniform(1, bufferBytes)}
		work.Buffers = append(work.Buffers, [2]engine.Buffer{b, b})
		ends = append(ends, End{List: &r.list, Memory: [2]*Memory{r.buffer, r.buffer}, Starts: [2]uintptr{b.Addr, b.Addr}})
	}
	offered := j.Offer(o, &work, ends)
	j.Publish(nil)
	for i := range j.ranks {
		r := &j.ranks[i]
		for _, news := range r.news {
			r.Mapped(&wire.Mapped{Mapping: news.GetMap().GetMapping(), Address: news.GetMap().GetAddress() + inPeer})
		}
		r.news = nil
	}
	return offered
}

func (j *job) warmOffer() *Offer {
	var o Offer
	require.Equal(j, []bool{false, false, true}, []bool{j.offer(&o), j.offer(&o), j.offer(&o)}, "a buffer is mapped at its second use")
	return &o
}

func (r *rank) enter() { r.halves[0] = 1 }

func (r *rank) leave(ran bool) {
	if r.halves[4] = 1; ran {
		r.list.shared.Words[1], r.halves[4] = 2, 2
	}
}

func TestEachListHasItsOwnRanksAddresses(t *testing.T) {
	j := newJob(t, 1<<30)
	j.warmOffer()
	for i, addresses := range [2][]uint64{{1 << 20, 2<<20 + inPeer}, {1<<20 + inPeer, 2 << 20}} {
		l := &j.ranks[i].list
		assert.Equal(t, uint64(l.length)|uint64(worklist.Complete), l.shared.Words[0])
		assert.Equal(t, slices.Repeat([]uint64{^addresses[0], ^addresses[1]}, 2), l.shared.Words[l.length-4:l.length])
	}
}

func TestOfferEndsWhenAnyKernelHasRunIt(t *testing.T) {
	j := newJob(t, 1<<30)
	o := j.warmOffer()
	j.ranks[0].leave(false)
	require.Equal(t, Pending, o.Poll())
	require.False(t, j.ranks[1].list.Finish(), "its kernel has yet to leave")
	j.ranks[1].leave(true)
	require.Equal(t, Ran, o.Poll())
	shared := j.ranks[1].list.shared
	require.True(t, j.ranks[1].list.Finish())
	assert.Equal(t, make([]uint64, worklist.UnitWords), shared.Words)
	assert.EqualValues(t, 1, shared.Ticket.Load())
}

func TestRecallWaitsForAKernelThatHasEntered(t *testing.T) {
	j := newJob(t, 1<<30)
	o := j.warmOffer()
	j.ranks[0].enter()
	o.Recall()
	time.Sleep(worklist.Settling)
	require.Equal(t, Pending, o.Poll())
	j.ranks[0].leave(false)
	require.Equal(t, Returned, o.Poll())
	assert.Nil(t, o.Missing())
}

func TestOnlyTheMissingSliceIsReturned(t *testing.T) {
	j := newJob(t, 1<<30)
	j.Executor.SliceByRank = true
	o := j.warmOffer()
	j.ranks[0].leave(true)
	require.Equal(t, Pending, o.Poll())
	j.ranks[1].leave(false)
	require.Equal(t, Returned, o.Poll())
	assert.Equal(t, []int{1}, o.Missing())
}

func TestNothingIsOfferedToAClosedListOrBeyondTheBudget(t *testing.T) {
	j := newJob(t, 1<<30)
	o := j.warmOffer()
	j.ranks[1].list.shared.Close(worklist.ByRank)
	assert.False(t, j.offer(o))

	j = newJob(t, mappedFraction*bufferBytes)
	for range 4 {
		assert.False(t, j.offer(o))
	}
}

func TestListMustLieInATable(t *testing.T) {
	r := &newJob(t, 1<<30).ranks[0]
	for _, named := range []layout.WorkList{{Table: 2, Units: 1}, {Table: 1}, {Table: 1, Unit: worklist.Units - 1, Units: 2}, {Table: 1, Units: worklist.MostUnits + 1}} {
		assert.ErrorIs(t, r.list.Open(r.Process, named, 1), errList, "%+v", named)
	}
}

// A process asks again if its first request was interrupted, or was that of a communicator which has failed.
func TestTableCanBeOpenedAgain(t *testing.T) {
	j := newJob(t, 1<<30)
	request := &wire.OpenTable{Table: 1, Handle: make([]byte, len(cuda.IPCHandle{})), Address: 1 << 30}
	require.NoError(t, j.ranks[0].OpenTable(request, wire.NoFD, theGPU))
	assert.EqualValues(t, 2, j.ranks[0].node.gpu(theGPU).tables.Load())
	j.warmOffer()

	request.Address++
	assert.Error(t, j.ranks[0].OpenTable(request, wire.NoFD, theGPU), "another table has that number")
}
