package staging

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/client/operation"
	"github.com/commsvc/commsvc/internal/cuda"
	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/internal/layout"
	"github.com/commsvc/commsvc/ipc"
	"github.com/commsvc/commsvc/shm"
)

func newStager(t *testing.T) *Stager {
	pool := NewMailboxes()
	mailbox, err := pool.Get()
	require.NoError(t, err)
	t.Cleanup(func() { pool.Put(mailbox, false) })
	workspaces := NewWorkspaces(func(uintptr) {})
	workspaces.allocator = &fakeGPU{}
	return New(Config{
		Mailbox: mailbox, Workspaces: workspaces, Rank: 1, Ranks: 2,
		Export: func(*ipc.Memory) (ipc.Export, error) { return ipc.Export{Region: 7}, nil },
	})
}

var (
	onCUDA    = operation.Stream{ID: 3, Context: 1, ContextID: 1}
	hostMem   = cuda.Allocation{}
	plainMem  = cuda.Allocation{Context: 1, Allocator: cuda.Plain, Exportable: true}
	pooledMem = cuda.Allocation{Context: 1, Allocator: cuda.Pooled}
)

// sendOf makes the batch a lone send. No test here copies device memory, so that needs no driver.
func sendOf(batch operation.Batch, memory cuda.Allocation, addr uintptr, bytes uint64) *operation.Batch {
	o := &operation.Operation{}
	o.Message = collectives.Message{Verb: collectives.Sends, Bytes: bytes, Type: collectives.Byte}
	b := &o.Buffers[collectives.Send]
	b.Addr, b.Extent, b.Blocks, b.Allocation = addr, bytes, collectives.Uniform(1, bytes), memory
	batch.Ops, batch.Alone = []*operation.Operation{o}, true
	return &batch
}

// The GPU is full, so no buffer gets a workspace.
func TestRoutesThroughTheHost(t *testing.T) {
	s := newStager(t)
	for name, row := range map[string]struct {
		batch  operation.Batch
		memory cuda.Allocation
		bytes  uint64
		want   layout.Route
	}{
		"cudaMalloc":                   {operation.Batch{On: onCUDA}, plainMem, 100, layout.Direct},
		"small host":                   {operation.Batch{}, hostMem, 100, layout.Staged},
		"large host":                   {operation.Batch{}, hostMem, 1 << 20, layout.Bounced},
		"host on a CUDA stream":        {operation.Batch{On: onCUDA}, hostMem, 100, layout.Bounced},
		"recorded host":                {operation.Batch{Recorded: true}, hostMem, 100, layout.Bounced},
		"small device":                 {operation.Batch{On: onCUDA}, pooledMem, 100, layout.Staged},
		"large device":                 {operation.Batch{On: onCUDA}, pooledMem, 1 << 30, layout.Pipelined},
		"large device, blocking":       {operation.Batch{}, pooledMem, 8 << 20, layout.Bounced},
		"large device in a request":    {operation.Batch{On: onCUDA, IsRequest: true}, pooledMem, 8 << 20, layout.Staged},
		"huge device in a request":     {operation.Batch{On: onCUDA, IsRequest: true}, pooledMem, 1 << 30, layout.Bounced},
		"large device that's recorded": {operation.Batch{Recorded: true}, pooledMem, 8 << 20, layout.Staged},
		"huge device that's recorded":  {operation.Batch{Recorded: true}, pooledMem, 1 << 30, layout.Pipelined},
	} {
		batch := sendOf(row.batch, row.memory, 1<<20, row.bytes)
		require.NoError(t, s.Share(batch))
		assert.Equal(t, row.want != layout.Direct, batch.NeedsStaging, name)
		require.True(t, s.Lease(batch), name)
		assert.Equal(t, row.want, batch.Ops[0].Places[collectives.Send].Route, name)
		assert.Equal(t, row.want == layout.Pipelined, batch.Pieces.Count() > 1, name)
		s.Return(batch)
		assert.Zero(t, s.arena.top(), name)
	}
}

func TestOnlySoManyHostOutputsAwaitTheirWaiters(t *testing.T) {
	s := newStager(t)
	receive := func(handedOver bool) *operation.Batch {
		batch := sendOf(operation.Batch{IsRequest: true}, hostMem, 1<<20, 8)
		o := batch.Ops[0]
		o.Message.Verb, o.Buffers[0], o.Buffers[1], o.HandedOver = collectives.Receives, o.Buffers[1], o.Buffers[0], handedOver
		require.NoError(t, s.Share(batch))
		require.True(t, s.Lease(batch))
		require.Equal(t, batch.StagesHostOutput, o.Places[collectives.Recv].Route == layout.Staged)
		return batch
	}
	assert.False(t, receive(true).StagesHostOutput, "it would keep later receives from the host path")
	s.LeavesNode = func(*operation.Operation) bool { return true }
	first, staged := receive(true), 1
	for receive(false).StagesHostOutput {
		staged++
	}
	assert.Less(t, staged, layout.Slots/16)
	s.Return(first)
	assert.True(t, receive(false).StagesHostOutput)
}

func TestSmallDeviceBufferIsStagedOnlyIfItLeavesTheNode(t *testing.T) {
	s := newStager(t)
	s.LeavesNode = func(o *operation.Operation) bool { return o.Message.Peer == 1 }
	for _, row := range []struct {
		peer   int32
		bytes  uint64
		staged bool
	}{{1, smallBytes, true}, {1, smallBytes + 1, false}, {0, 100, false}} {
		batch := sendOf(operation.Batch{On: onCUDA}, plainMem, 1<<20, row.bytes)
		batch.Ops[0].Message.Peer = row.peer
		require.NoError(t, s.Share(batch))
		assert.Equal(t, row.staged, batch.NeedsStaging, "%+v", row)
	}
}

func TestScratchIsSharedInTurnAndGoesWithItsLastUser(t *testing.T) {
	a, key := &newStager(t).arena, sequenceKey{capture: 1}
	first, second := a.takeScratch(key, collectives.Send, 1000), a.takeScratch(key, collectives.Send, 500)
	assert.Same(t, first, second)
	others := []*scratch{a.takeScratch(key, collectives.Recv, 500), a.takeScratch(sequenceKey{capture: 2}, collectives.Send, 500)}
	assert.NotContains(t, others, first)
	for _, s := range append(others, first, second) {
		s.Release()
	}
	assert.Zero(t, a.top())
	assert.Empty(t, a.scratch)
}

// copyOwner is the rank of a copy thread, and its sidecar's doorbell.
type copyOwner struct{ rung, exited chan struct{} }

func (copyOwner) Retain()           {}
func (o copyOwner) Exit()           { close(o.exited) }
func (copyOwner) Fail(*fault.Error) {}
func (o copyOwner) Ring()           { o.rung <- struct{}{} }

func TestCopyThreadServesRequestsUntilItIsStopped(t *testing.T) {
	s, data := newStager(t), []byte("0123456789")
	batch := sendOf(operation.Batch{On: onCUDA}, hostMem, shm.AddressOf(data), 10)
	require.NoError(t, s.Share(batch))
	require.True(t, s.Lease(batch))
	require.NoError(t, s.Map(batch))
	o, owner := batch.Ops[0], copyOwner{make(chan struct{}), make(chan struct{})}
	thread, request := NewCopyThread(owner, owner, s.Mailbox, 0, shm.Wary), &s.Mailbox.CopyRequest
	ask := func(piece collectives.Span) {
		request.Copies[collectives.Send] = layout.Copy{Piece: piece, Inbound: true}
		request.Asked.Ring()
	}
	bounced := func() string {
		got := make([]byte, 3)
		require.NoError(t, shm.Copy(shm.AddressOf(got), o.Buffers[collectives.Send].Staging.Addr, 3))
		return string(got)
	}
	thread.Posted(o)
	ask(collectives.Span{Offset: 2, Bytes: 3})
	<-owner.rung
	assert.Equal(t, "234", bounced())

	// The stop comes when the thread may have seen the request, and has yet to begin the copy.
	thread.mu.Lock()
	ask(collectives.Span{Offset: 5, Bytes: 3})
	thread.Stop(nil)
	thread.mu.Unlock()
	<-owner.exited
	assert.False(t, thread.Touches(o))
	assert.Equal(t, "234", bounced())
	assert.Equal(t, "0123456789", string(data))
}
