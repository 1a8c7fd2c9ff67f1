package tests

import (
	"fmt"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/client"
	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/internal/scratch"
	"github.com/commsvc/commsvc/internal/wire"
)

func TestGroups(t *testing.T) {
	play(t, allPaths, 2, groupRunsInAnyOrder, groupOutgrowsTheDriversQueue)
}

func TestGroupStagesMoreThanTheArena(t *testing.T) {
	play(t, []path{{scratch.Managed, scratch.CUDAStream}}, 1, groupStagesMoreThanTheArena)
}

// With one hardware queue, any stream that waits holds up every copy of its process.
func TestGroupMixesPathsOnOneHardwareQueue(t *testing.T) {
	needGPU(t)
	newSite(t, "CUDA_DEVICE_MAX_CONNECTIONS=1").runRanks(2, func(r *rank) {
		r.gpu()
		r.perform(hostPaths[0], groupMixesPaths)
	})
}

func TestGroupHasALimit(t *testing.T) {
	play(t, hostPaths[:1], 1, groupHasALimit)
}

// Each rank shuffles the same calls, over two communicators and two streams. Every send needs its receive.
func groupRunsInAnyOrder(v *scene) {
	comms := []*client.Comm{v.c, v.join("second")}
	rng := rand.New(rand.NewPCG(seed(), uint64(v.me)))
	for range 3 {
		var works []*client.Work
		var requests []*client.Request
		var checks []func()
		for _, c := range comms {
			somewhere := func() *scene { return pick(rng, []*scene{v, v.on(v.second)}).in(c) }
			sum := v.prepare(sumOf(20_000), v.memory, uint64(len(works)))
			works, checks = append(works, somewhere().workOf(sum)), append(checks, sum.check)
			for tag, length := range []int{0, 100, notEager} {
				number := 2 * len(works)
				out, in := v.letter(number+v.me, length), v.room(length)
				works = append(works, somewhere().work(out.syncTo(v.peer, tag)), somewhere().work(in.from(v.peer, tag)))
				checks = append(checks, func() { in.holds(noise(number+v.peer, length)) })
			}
		}
		rng.Shuffle(len(works), func(i, j int) { works[i], works[j] = works[j], works[i] })
		for _, w := range works[:rng.IntN(4)] {
			requests = append(requests, w.Detach())
		}
		v.ok(v.settle(v.together(works...)))
		v.ok(v.synchronize(v.second))
		v.wait(requests...)
		for _, check := range checks {
			check()
		}
	}
	v.ok(comms[1].Free())
}

// All receives come first, and alternate between two streams, so each is a hand-off of its own.
func groupOutgrowsTheDriversQueue(v *scene) {
	const length = 8
	messages := 600
	if v.order != scratch.CUDAStream {
		messages = 20
	}
	out, in := v.letter(v.me, messages*length), v.room(messages*length)
	var works []*client.Work
	for i := range messages {
		works = append(works, []*scene{v, v.on(v.second)}[i%2].work(element(in.from(v.peer, i), i, length)))
	}
	for i := messages - 1; i >= 0; i-- {
		works = append(works, v.work(element(out.syncTo(v.peer, i), i, length)))
	}
	v.ok(v.settle(v.together(works...)))
	v.ok(v.synchronize(v.second))
	in.holds(noise(v.peer, messages*length))
}

// The receives take all the room for mirrors, so the last of them and every send are carried.
func groupStagesMoreThanTheArena(v *scene) {
	const length = 16 << 20
	const messages = wire.ArenaBytes/length + 2
	data := noise(1, length+messages)
	out := v.parcel(data, len(data))
	var rooms []parcel
	var works []*client.Work
	for i := range messages {
		rooms = append(rooms, v.room(length))
		works = append(works, v.work(rooms[i].from(v.me, i)))
	}
	for i := messages - 1; i >= 0; i-- {
		send := out.to(v.me, i)
		send.Addr, send.Count = send.Addr+uintptr(i), length
		works = append(works, v.work(send))
	}
	v.ok(v.settle(v.together(works...)))
	for i, in := range rooms {
		in.holds(data[i:][:length])
	}
}

// Every rank sends on one path and receives on another.
func groupMixesPaths(v *scene) {
	var all []*scene
	var letters []parcel
	for i, p := range allPaths {
		all = append(all, v.by(p))
		letters = append(letters, all[i].letter(2*i+v.me, notEager))
	}
	for i, sender := range all {
		for _, receiver := range all {
			in := receiver.room(notEager)
			err := v.together(receiver.work(in.from(v.peer, 0)), sender.work(letters[i].to(v.peer, 0)))
			require.NoError(v, sender.settle(receiver.settle(err)), "from %v to %v", sender.path, receiver.path)
			in.holds(noise(2*i+v.peer, notEager))
		}
	}
}

func groupHasALimit(v *scene) {
	const messages = wire.Slots / 2
	out, in := v.letter(1, messages), v.room(messages)
	var group client.Group
	for i := range messages {
		v.ok(group.Add(v.work(element(out.syncTo(0, 0), i, 1), element(in.from(0, 0), i, 1))))
	}
	v.fails(group.Add(v.work(client.End{Verb: collectives.Sends, Type: collectives.Byte.Type()})),
		fault.Arg, fmt.Sprintf("more than %d operations", wire.Slots))
	v.ok(group.End())
	in.holds(noise(1, messages))
}
