package tests

import (
	"sync"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/client"
	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/internal/scratch"
	"github.com/commsvc/commsvc/streams"
)

// Calls on these paths leave no wait on a CUDA stream, for which threads could hold each other up.
func TestThreads(t *testing.T) {
	play(t, append([]path{{scratch.Device, scratch.Blocking}, {scratch.Managed, scratch.HostStream}}, hostPaths...), 2,
		threadsShareACommunicator, threadsDeriveTheirOwn, cancelEndsAnotherThreadsWait)
}

func TestEndpointsSendMessages(t *testing.T) {
	play(t, mainPaths, 2, endpointsPassARing)
}

func TestCommunicatorsAreIndependent(t *testing.T) {
	play(t, mainPaths, 2, stalledCommunicatorDelaysNoOther)
}

// The sidecar serves other communicators while one's kernel runs without end.
func TestKernelDelaysNoOtherCommunicator(t *testing.T) {
	needFakeGPU(t)
	newSite(t, "FAKE_CUDA_LAUNCH_MS=600000").runRanks(1, func(r *rank) {
		v := &scene{rank: r, c: r.join("busy"), s: streams.Blocking{}}
		endless := v.detach(v.workOf(r.prepare(sumOf(1000), scratch.Device, 1)))
		for range 20 {
			free := r.join("free")
			r.allreduce(free, scratch.Host, v.s)
			r.ok(free.Free())
		}
		v.pending(endless)
		r.ok(syscall.Kill(r.site.sidecarPID(), syscall.SIGKILL))
		_, err := v.complete(endless)
		r.fails(err, fault.Sidecar)
	})
}

// inThreads runs body in n goroutines at once.
func inThreads(n int, body func(thread int)) {
	var threads sync.WaitGroup
	for i := range n {
		threads.Go(func() { body(i) })
	}
	threads.Wait()
}

func (v *scene) derived(derive func(client.Deliver) (*client.Work, error)) (made []*client.Comm) {
	w, err := derive(func(comms []*client.Comm) { made = comms })
	v.ok(err)
	v.ok(w.Run())
	return made
}

// Each thread has a tag of its own, and takes each form in turn.
func threadsShareACommunicator(v *scene) {
	const rounds = 12
	inThreads(6, func(tag int) {
		own, length := v.by(v.path), []int{100, notEager}[tag%2]
		out, in := v.letter(2*tag+v.me, rounds*length), v.room(rounds*length)
		for i := range rounds {
			send, receive := element(out.to(v.peer, tag), i, length), element(in.from(anySource, tag), i, length)
			switch (i + v.me) % 3 {
			case 0:
				own.call(send, receive)
			case 1:
				v.ok(v.together(own.work(receive), own.work(send)))
			default:
				require.Equal(v, received(v.peer, tag, length), own.wait(own.start(receive), own.start(send))[0])
			}
			v.ok(v.c.Err())
		}
		v.ok(v.c.Synchronize())
		in.holds(noise(2*tag+v.peer, rounds*length))
	})
}

func threadsDeriveTheirOwn(v *scene) {
	parents := make([]*client.Comm, 3)
	for i := range parents {
		parents[i] = v.derived(v.c.Dup)[0]
	}
	inThreads(len(parents), func(thread int) {
		own, parent := v.by(v.path), parents[thread]
		for range 2 {
			child := v.derived(func(d client.Deliver) (*client.Work, error) { return parent.Split(0, int32(-v.me), d) })[0]
			v.ok(parent.Free())
			require.Equal(v, v.peer, child.Rank())
			out, in := v.letter(2*thread+v.me, notEager), v.room(notEager)
			v.ok(own.in(child).finish(out.to(v.me, 0), in.from(v.me, 0)))
			in.holds(noise(2*thread+v.peer, notEager))
			parent = child
		}
		v.ok(parent.Free())
	})
}

func cancelEndsAnotherThreadsWait(v *scene) {
	request := v.start(v.room(10).from(v.me, 0))
	inThreads(2, func(thread int) {
		if thread == 0 {
			require.True(v, v.wait(request)[0].Cancelled)
		} else {
			v.ok(v.look(collectives.Peeks, anySource, anyTag).Err)
			v.ok(request.Cancel())
		}
	})
}

// Rank 0 has more endpoints than hardware queues. A thread each drives them, and then one for all.
func endpointsPassARing(v *scene) {
	count := []int{10, 2}[v.me]
	endpoints := v.derived(func(d client.Deliver) (*client.Work, error) { return v.c.CreateEndpoints(int32(count), d) })
	require.Len(v, endpoints, count)
	size := endpoints[0].Size()
	var all []*scene
	for _, c := range endpoints {
		all = append(all, v.in(c).by(v.path))
	}
	for _, grouped := range []bool{false, true} {
		var works []*client.Work
		var rooms []parcel
		for i, own := range all {
			me := own.c.Rank()
			source := []int{(me + size - 1) % size, anySource}[i%2]
			rooms = append(rooms, v.room(notEager))
			works = append(works, own.work(v.letter(me, notEager).to((me+1)%size, 0), rooms[i].from(source, 0)))
		}
		if grouped {
			v.ok(v.together(works...))
		} else {
			inThreads(count, func(i int) { v.ok(works[i].Run()) })
		}
		for _, own := range all {
			v.ok(v.synchronize(own.s))
		}
		for i, in := range rooms {
			in.holds(noise((endpoints[i].Rank()+size-1)%size, notEager))
		}
	}
	for _, own := range all {
		own.leave()
	}
}

// The stalled one has a collective and a staged message pending, and then fails.
func stalledCommunicatorDelaysNoOther(v *scene) {
	stalled := v.in(v.derived(v.c.Dup)[0]).on(v.second)
	stuck, sum := v.letter(1, twoPieces), v.prepare(sumOf(1000), v.memory, 1)
	var requests []*client.Request
	if v.me == 0 {
		requests = append(requests, stalled.start(stuck.to(1, 0)), stalled.detach(stalled.workOf(sum)))
	}
	for _, aborted := range []bool{false, true} {
		if aborted {
			stalled.c.Abort()
		}
		in := v.room(notEager)
		v.ok(v.finish(v.letter(v.me, notEager).to(v.peer, 0), in.from(anySource, anyTag)))
		in.holds(noise(v.peer, notEager))
		v.allreduce(v.c, v.memory, v.s)
		if !aborted {
			for _, request := range requests {
				v.pending(request)
			}
			v.meet("looked")
		}
	}
	stalled.leave()
}
