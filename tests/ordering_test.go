package tests

import (
	"fmt"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/client"
	"github.com/commsvc/commsvc/internal/cuda"
	"github.com/commsvc/commsvc/internal/scratch"
	"github.com/commsvc/commsvc/shm"
	"github.com/commsvc/commsvc/streams"
)

// enqueueCopy is a producer or a consumer on a stream.
func (r *rank) enqueueCopy(p path, s streams.Stream, to, from *scratch.Buffer, bytes int) {
	if host, ok := s.(*streams.Host); ok {
		host.Enqueue(func() { assert.NoError(r, shm.Copy(to.Addr, from.Addr, uint64(bytes))) })
		return
	}
	r.ok(r.gpu().Context.Do(func() error {
		for _, b := range []*scratch.Buffer{to, from} {
			if _, onDevice := cuda.Lookup(b.Addr); !onDevice && p.memory == scratch.Host {
				_, err := cuda.Pin(b.Addr, bytes)
				r.ok(err)
			}
		}
		return cuda.Stream(s.(streams.CUDA)).Copy(to.Addr, from.Addr, uint64(bytes))
	}))
}

// Rank 0's call returns while its producer is held up and before its peer has called.
func TestCallReturnsBeforeProducerAndPeer(t *testing.T) {
	onEach(t, queuedPaths, 2, func(r *rank, p path) {
		c, s := r.join("late"), r.stream(p.order)
		x := r.prepare(sumOf(1<<16), p.memory, 1)
		outer := scratch.Host
		if p.order == scratch.CUDAStream {
			outer = scratch.Device
		}
		source, sink := r.alloc(outer, x.input), r.alloc(outer, make([]byte, len(x.want)))
		r.ok(x.send.Write(0, make([]byte, len(x.input))))
		if r.me == 1 {
			r.await("returned")
		}
		release := r.hold(s)
		r.enqueueCopy(p, s, x.send, source, len(x.input))
		r.ok(x.issue(c, s))
		r.enqueueCopy(p, s, sink, x.recv, len(x.want))
		require.Zero(r, c.Stats().Retired)
		r.signal("returned")
		r.meet("enqueued")
		time.Sleep(50 * time.Millisecond) // time for a wrong implementation to start early
		release()
		r.ok(r.synchronize(s))
		r.same(x.want, r.read(sink, len(x.want)), "the consumer's copy")
	})
}

func TestBarrierWaitsForEveryStream(t *testing.T) {
	onEach(t, []path{mainPaths[0], hostPaths[1]}, 3, func(r *rank, p path) {
		c, s := r.join("barrier"), r.stream(p.order)
		release := func() {}
		if r.me == 1 {
			release = r.hold(s)
		}
		r.ok(c.Issue(barrier, 0, 0, s))
		r.meet("called")
		time.Sleep(100 * time.Millisecond)
		require.Zero(r, c.Stats().Retired)
		r.meet("looked")
		release()
		r.ok(c.Synchronize())
		require.EqualValues(r, 1, c.Stats().Retired)
	})
}

func TestLaterOperationOvertakesOnAnotherStream(t *testing.T) {
	onEach(t, queuedPaths, 2, func(r *rank, p path) {
		c, slow, fast := r.join("overtake"), r.stream(p.order), r.stream(p.order)
		first, second := r.prepare(sumOf(3000), p.memory, 1), r.prepare(sumOf(2000), p.memory, 2)
		release := r.hold(slow)
		r.ok(first.issue(c, slow))
		r.ok(second.finish(c, fast))
		require.Zero(r, c.Stats().Retired)
		release()
		r.ok(r.synchronize(slow))
		first.check()
		second.check()
	})
}

// More operations than the driver queues, with the peer late.
func TestBackPressure(t *testing.T) {
	onEach(t, queuedPaths, 2, func(r *rank, p path) {
		const operations = 2148
		c, s := r.join("many"), r.stream(p.order)
		b := r.alloc(p.memory, []byte{byte(r.me + 1)})
		if r.me == 1 {
			r.await("ahead")
			time.Sleep(200 * time.Millisecond)
		}
		// Rank 1 adds its 2 to rank 0's byte each time.
		call := collectives.Call{Kind: collectives.Reduce, Count: 1, Type: collectives.Uint8, Op: collectives.Sum}
		for i := range operations {
			if i == 100 {
				r.signal("ahead")
			}
			r.ok(c.Issue(call, b.Addr, b.Addr, s))
		}
		r.ok(c.Free())
		r.ok(r.synchronize(s))
		require.Equal(r, []byte{(1 + 2*operations) % 256, 2}[r.me], r.read(b, 1)[0])
	})
}

func TestManyHostStreams(t *testing.T) {
	newSite(t).runRanks(2, func(r *rank) {
		c := r.join("streams")
		if r.me == 1 {
			time.Sleep(200 * time.Millisecond)
		}
		var all []*exchange
		for i := range 50 {
			all = append(all, r.prepare(sumOf(100), scratch.Host, uint64(i)))
			r.ok(all[i].issue(c, r.stream(scratch.HostStream)))
		}
		r.ok(c.Synchronize())
		for _, x := range all {
			x.check()
		}
	})
}

func TestThreadsWithTheirOwnCommunicators(t *testing.T) {
	onEach(t, hostPaths, 2, func(r *rank, p path) {
		var threads sync.WaitGroup
		for i := range 6 {
			threads.Go(func() {
				for range 5 {
					c := r.join(fmt.Sprint("thread ", i))
					for range 10 {
						r.allreduce(c, p.memory, r.stream(p.order))
					}
					r.ok(c.Free())
				}
			})
		}
		threads.Wait()
	})
}

// One process has more ranks than hardware queues, and each frees memory just before its call.
func TestRanksInOneProcess(t *testing.T) {
	onEach(t, queuedPaths[:3], 1, func(r *rank, p path) {
		const ranks = 12
		r.gpu()
		var threads sync.WaitGroup
		for me := range ranks {
			threads.Go(func() {
				c, err := r.process.Join("siblings", me, ranks, client.DefaultConfig())
				r.ok(err)
				s := r.stream(p.order)
				for round, count := range []uint64{100, collectives.PieceBytes/4 + 100, 100} {
					x := r.prepareAs(me, ranks, sumOf(count), p.memory, uint64(round))
					time.Sleep(time.Duration(me) * time.Millisecond)
					r.ok(r.alloc(scratch.Device, []byte{0}).Free())
					r.ok(x.finish(c, s))
					x.check()
					x.free()
				}
				r.ok(c.Free())
			})
		}
		threads.Wait()
	})
}
