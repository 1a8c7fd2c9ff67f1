package tests

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/client"
	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/internal/scratch"
)

func TestMessages(t *testing.T) {
	play(t, allPaths, 2, lengthsDoNotOvertake, wildcardsTakeTheFirstThatFits, messagesToSelf, nullPeer,
		shortMessageChangesOnlyItsBytes, truncationConcernsOneReceive, eagerSendNeedsNoReceiver, facesOfAnArray)
}

func TestMessagesInStreamOrder(t *testing.T) {
	play(t, queuedPaths, 2, callOrderHoldsAcrossStreams, anySourceSkipsUnreachedSends, ssendWaitsForTheReceiversStream, echoWithoutSynchronizing)
}

func lengthsDoNotOvertake(v *scene) {
	lengths := []int{notEager, 1, 0, collectives.EagerBytes, 300_000, 7}
	var buffers []parcel
	for i, length := range lengths {
		if v.me == 0 {
			buffers = append(buffers, v.letter(i, length))
		} else {
			buffers = append(buffers, v.room(300_000))
		}
	}
	if v.me == 0 {
		var sends []*client.Request
		for _, b := range buffers {
			sends = append(sends, v.start(b.to(1, 3)))
		}
		v.signal("sent")
		v.wait(sends...)
	} else {
		v.await("sent")
		for _, b := range buffers {
			v.call(b.from(0, 3))
		}
		v.ok(v.synchronize(v.s))
	}
	for i, b := range buffers {
		b.holds(noise(i, lengths[i]))
	}
}

func wildcardsTakeTheFirstThatFits(v *scene) {
	tags := []int{5, 6, 5, 7, 6}
	for i, tag := range tags {
		v.ok(v.finish(v.letter(i, 10+i).to(v.peer, tag)))
	}
	for _, c := range []struct{ source, tag, takes int }{
		{v.peer, 6, 1}, {anySource, 7, 3}, {v.peer, anyTag, 0}, {anySource, anyTag, 2}, {anySource, 6, 4},
	} {
		in, want := v.room(20), received(v.peer, tags[c.takes], 10+c.takes)
		require.Equal(v, want, v.look(collectives.Probes, c.source, c.tag))
		require.Equal(v, want, v.look(collectives.Peeks, c.source, c.tag))
		require.Equal(v, want, v.wait(v.start(in.from(c.source, c.tag)))[0])
		in.holds(noise(c.takes, 10+c.takes))
	}
	require.Equal(v, client.EmptyStatus(), v.look(collectives.Peeks, anySource, anyTag))
}

func messagesToSelf(v *scene) {
	short, long := v.letter(1, 100), v.letter(2, twoPieces)
	first, second := v.room(100), v.room(twoPieces)
	v.call(short.to(v.me, 0))
	v.call(first.from(v.me, 0))
	v.ok(v.finish(long.to(v.me, 0), second.from(anySource, 0)))
	first.holds(noise(1, 100))
	second.holds(noise(2, twoPieces))
}

// The ranks shift along a line, whose ends have no neighbour.
func nullPeer(v *scene) {
	out, in := v.letter(1, notEager), v.room(notEager)
	dest, source := []int{1, collectives.ProcNull}[v.me], []int{collectives.ProcNull, 0}[v.me]
	v.ok(v.finish(out.syncTo(collectives.ProcNull, 0)))
	require.Zero(v, v.c.Stats().Issued)
	status := v.wait(v.start(out.to(dest, 4), in.from(source, 4)))[0]
	if v.me == 0 {
		require.Equal(v, client.Status{Source: collectives.ProcNull, Tag: anyTag}, status)
		in.holds(nil)
	} else {
		require.Equal(v, received(0, 4, notEager), status)
		in.holds(noise(1, notEager))
	}
}

// A longer message has just been through the same staging memory.
func shortMessageChangesOnlyItsBytes(v *scene) {
	for _, room := range []int{1000, 200_000} {
		for _, length := range []int{room, 33, 0} {
			in := v.room(room)
			v.ok(v.finish(v.letter(room+v.me, length).to(v.peer, 0), in.from(v.peer, 0)))
			in.holds(noise(room+v.peer, length))
		}
	}
}

func truncationConcernsOneReceive(v *scene) {
	for _, c := range []struct{ length, room int }{{10, 0}, {100, 99}, {notEager, 50}} {
		out, cut, whole := v.letter(1, c.length), v.room(c.room), v.room(c.length)
		if v.me == 0 {
			v.call(out.to(1, 8))
			v.ok(v.finish(out.to(1, 8)))
			continue
		}
		err := v.work(cut.from(0, 8)).Run()
		v.call(whole.from(0, 8))
		v.fails(v.settle(err), fault.Truncate, "from rank 0", "tag 8", fmt.Sprintf("has %d bytes, but the buffer only %d", c.length, c.room))
		v.ok(v.synchronize(v.s))
		v.ok(v.c.Err())
		cut.holds(noise(1, c.room))
		whole.holds(noise(1, c.length))
	}
}

func eagerSendNeedsNoReceiver(v *scene) {
	const length = collectives.EagerBytes
	if v.me == 0 {
		out := v.room(length)
		for i := range 3 {
			v.ok(out.buffer.Write(parcelGuard, noise(i, length)))
			v.ok(v.finish(out.to(1, i)))
		}
		v.leave()
		v.signal("left")
		return
	}
	v.await("left")
	for i := 2; i >= 0; i-- {
		in := v.room(length)
		require.Equal(v, received(0, i, length), v.look(collectives.Probes, 0, i))
		v.ok(v.finish(in.from(0, i)))
		in.holds(noise(i, length))
	}
}

// Each inner face of an array goes to the opposite boundary of the peer's; then only half of it does.
func facesOfAnArray(v *scene) {
	const nx, ny, nz, word = 12, 9, 7, 4
	const length = nx * ny * nz * word
	out, theirs := v.letter(v.me, length), noise(v.peer, length)
	for axis, step := range []int{word, nx * word, nx * ny * word} {
		size := [3]int{nx - 2, ny - 2, nz - 2}
		const source = (1 + nx + nx*ny) * word
		target := source + size[axis]*step
		size[axis] = 1
		plane, err := collectives.Byte.Type().Vector(uint64(size[1]), uint64(size[0]*word), nx, word)
		v.ok(err)
		face, err := plane.Vector(uint64(size[2]), 1, nx*ny, word)
		v.ok(err)
		var places []int
		for i := range size[0] * size[1] * size[2] {
			places = append(places, (i%size[0]+i/size[0]%size[1]*nx+i/size[0]/size[1]*nx*ny)*word)
		}

		in, packed, half := v.room(length), v.room(len(places)*word), v.room(length)
		shaped := func(e client.End, offset int) client.End {
			e.Addr, e.Count, e.Type = e.Addr+uintptr(offset), 1, face
			return e
		}
		start := packed.to(v.peer, 0)
		start.Count = uint64(len(places) / 2 * word)
		v.call(shaped(out.to(v.peer, 0), source), shaped(in.from(v.peer, 0), target))
		v.call(shaped(out.to(v.peer, 0), source), packed.from(v.peer, 0))
		v.ok(v.finish(start, shaped(half.from(v.peer, 0), target)))

		wantIn, wantHalf, wantPacked, mine := unwritten(length), unwritten(length), []byte{}, noise(v.me, length)
		for i, at := range places {
			wantPacked = append(wantPacked, theirs[source+at:][:word]...)
			if copy(wantIn[target+at:], theirs[source+at:][:word]); i < len(places)/2 {
				copy(wantHalf[target+at:], mine[source+at:][:word])
			}
		}
		in.holds(wantIn)
		packed.holds(wantPacked)
		half.holds(wantHalf)
	}
}

// The first send, and the first receive, are on a stream that gets there last.
func callOrderHoldsAcrossStreams(v *scene) {
	early, late := v.letter(1, 100), v.letter(2, 100)
	first, second := early.to(1, 0), late.to(1, 0)
	if v.me == 1 {
		early, late = v.room(100), v.room(100)
		first, second = early.from(0, 0), late.from(0, anyTag)
	}
	release := v.hold(v.s)
	v.call(first)
	v.ok(v.on(v.second).finish(second))
	v.meet("the second has arrived")
	release()
	v.ok(v.synchronize(v.s))
	early.holds(noise(1, 100))
	late.holds(noise(2, 100))
}

// Rank 0's send to itself is called first, but is behind the receive on its stream.
func anySourceSkipsUnreachedSends(v *scene) {
	out, first, second := v.letter(v.me, 100), v.room(100), v.room(100)
	if v.me == 1 {
		v.await("called")
		v.ok(v.finish(out.to(0, 0)))
		return
	}
	v.call(first.from(anySource, 0))
	v.call(out.to(0, 0))
	v.call(second.from(anySource, 0))
	v.signal("called")
	v.ok(v.synchronize(v.s))
	first.holds(noise(1, 100))
	second.holds(noise(0, 100))
}

func ssendWaitsForTheReceiversStream(v *scene) {
	out, in := v.letter(1, 10), v.room(10)
	if v.me == 0 {
		send := v.start(out.syncTo(1, 0))
		v.await("called")
		// Its answer shows that the sidecar has seen both calls.
		v.look(collectives.Peeks, anySource, anyTag)
		v.pending(send)
		v.signal("looked")
		v.wait(send)
		return
	}
	release := v.hold(v.s)
	v.call(in.from(0, 0))
	v.signal("called")
	v.await("looked")
	release()
	v.ok(v.synchronize(v.s))
	in.holds(noise(1, 10))
}

// Each send forwards what the receive before it has brought, and all are called before any runs.
func echoWithoutSynchronizing(v *scene) {
	const hops = 10
	for _, length := range []int{100, notEager} {
		buffers := []parcel{v.letter(v.me, length)}
		for range hops {
			buffers = append(buffers, v.room(length))
		}
		release := v.hold(v.s)
		for i := range hops {
			if v.me == 0 {
				v.call(buffers[i].to(1, i))
			}
			if v.call(buffers[i+1].from(v.peer, i)); v.me == 1 {
				v.call(buffers[i+1].to(0, i))
			}
		}
		v.meet(fmt.Sprint("called ", length))
		release()
		v.ok(v.synchronize(v.s))
		buffers[hops].holds(noise(0, length))
	}
}

// way is a path, and whether the call is an `i` form.
type way struct {
	path
	request bool
}

// Long buffers on these are direct, relayed, mirrored, and carried from a GPU and from the host.
var everyRoute = []way{
	{path{scratch.Device, scratch.CUDAStream}, false},
	{path{scratch.Managed, scratch.CUDAStream}, false},
	{path{scratch.Managed, scratch.CUDAStream}, true},
	{path{scratch.Managed, scratch.HostStream}, false},
	{path{scratch.Host, scratch.CUDAStream}, false},
}

// conclude runs work in a way's form, and waits for it.
func (v *scene) conclude(w *client.Work, request bool) error {
	if request {
		return v.settle(v.waitOnStream(v.detach(w)))
	}
	return v.settle(w.Run())
}

func TestLongMessagesBetweenAnyRoutes(t *testing.T) {
	play(t, []path{{scratch.Device, scratch.Blocking}}, 2, longMessagesBetweenAnyRoutes)
}

// The two ends have different numbers of pieces, and the receiver's has gaps in every other case.
func longMessagesBetweenAnyRoutes(v *scene) {
	const row, pitch = 1000, 1024
	rows := []struct{ sent, room int }{{4300, 8500}, {8500, 4300}, {3, 4300}, {4300, 3}}
	const most = 8500 * pitch
	data, blank := noise(1, most), unwritten(most)
	type station struct {
		*scene
		buffer parcel
	}
	var stations []station
	for _, w := range everyRoute {
		s := v.by(w.path)
		stations = append(stations, station{s, s.parcel(data, most)})
	}
	for pair := range len(everyRoute) * len(everyRoute) {
		mine := []int{pair / len(everyRoute), pair % len(everyRoute)}[v.me]
		s, request := stations[mine], everyRoute[mine].request
		for i, n := range rows {
			if testing.Short() && i != pair%len(rows) {
				continue
			}
			if v.me == 0 {
				send := s.buffer.to(1, 0)
				send.Count = uint64(n.sent * row)
				v.ok(s.conclude(s.work(send), request))
				continue
			}
			stride := []int{row, pitch}[(pair+i/2)%2]
			receive, err := s.buffer.from(0, 0), error(nil)
			receive.Count = 1
			receive.Type, err = receive.Type.Vector(uint64(n.room), row, uint64(stride), 1)
			v.ok(err)
			v.ok(s.buffer.buffer.Write(parcelGuard, blank))
			if err := s.conclude(s.work(receive), request); n.sent > n.room {
				v.fails(err, fault.Truncate)
			} else {
				v.ok(err)
			}
			want := unwritten(most)
			for j := range min(n.sent, n.room) {
				copy(want[j*stride:], data[j*row:][:row])
			}
			v.Logf("%+v from %+v: %+v rows, %d bytes apart", everyRoute[mine], everyRoute[pair/len(everyRoute)], n, stride)
			s.buffer.holds(want)
		}
	}
}

func TestMessagesBetweenGPUs(t *testing.T) {
	for name, peerGroup := range map[string]int{"peer_access": 2, "through_the_host": 1} {
		t.Run(name, func(t *testing.T) {
			s := newNode(t, 2, fmt.Sprint("FAKE_CUDA_PEER_GROUP=", peerGroup))
			s.runRanks(2, func(r *rank) {
				r.ordinal = r.me
				r.perform(path{scratch.Device, scratch.CUDAStream}, lengthsDoNotOvertake, shortMessageChangesOnlyItsBytes,
					truncationConcernsOneReceive, eagerSendNeedsNoReceiver, facesOfAnArray, waitOnAnotherGPU, func(v *scene) {
						const length = 2*collectives.PieceBytes + 5
						out, in := v.letter(v.me, length), v.room(length)
						got := v.observe("swap", func() { v.ok(v.finish(out.to(v.peer, 0), in.from(v.peer, 0))) })
						in.holds(noise(v.peer, length))
						require.EqualValues(v, 2*length*(peerGroup-1), got.crossed, "with peer access, each byte crosses once")
					})
			})
		})
	}
}

func waitOnAnotherGPU(v *scene) {
	gpu, err := scratch.OpenGPU(v.peer)
	v.ok(err)
	foreign, err := gpu.NewStream(scratch.CUDAStream)
	v.ok(err)
	for _, v.memory = range []scratch.Memory{scratch.Device, scratch.Managed} {
		out, in := v.letter(v.me, notEager), v.room(notEager)
		there := v.on(foreign)
		v.ok(there.settle(there.waitOnStream(v.start(out.to(v.peer, 0), in.from(v.peer, 0)))))
		in.holds(noise(v.peer, notEager))
	}
}
