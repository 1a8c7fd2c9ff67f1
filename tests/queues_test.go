package tests

import (
	"encoding/binary"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/client"
	"github.com/commsvc/commsvc/internal/scratch"
	"github.com/commsvc/commsvc/internal/wire"
)

func TestPoolPushesBack(t *testing.T) {
	play(t, []path{hostPaths[0], mainPaths[0]}, 2, sendsWaitWhenThePoolIsFull)
}

func TestLongQueues(t *testing.T) {
	play(t, hostPaths[:1], 2, queueIsReceivedInReverse)
}

func TestEverySlotInUse(t *testing.T) {
	if testing.Short() {
		t.Skip("it cannot be shortened, and under the race detector filling the slots can outlast the timeout")
	}
	play(t, hostPaths[:1], 2, callsWaitForASlot)
}

// element returns the same end for element i of the buffer, which has elements of the given length.
func element(e client.End, i, length int) client.End {
	e.Addr, e.Count = e.Addr+uintptr(i*length), uint64(length)
	return e
}

func sendsWaitWhenThePoolIsFull(v *scene) {
	const length = collectives.EagerBytes
	const fit, extra = 64 << 20 / length, 3
	// Message i starts i bytes into the letter.
	data := noise(1, length+fit+extra)
	if v.me == 1 {
		in := v.room(length)
		receive := func(i int) {
			v.ok(v.finish(in.from(0, i)))
			in.holds(data[i:][:length])
		}
		v.await("full")
		receive(fit + extra - 1)
		v.signal("passed the queue")
		v.await("still full")
		receive(0)
		v.await("one more fits")
		for i := 1; i < fit+extra-1; i++ {
			receive(i)
		}
		return
	}

	out := v.parcel(data, len(data))
	var sends []*client.Request
	for i := range fit + extra {
		if i == fit {
			v.wait(sends...)
			sends = nil
		}
		send := out.to(1, i)
		send.Addr, send.Count = send.Addr+uintptr(i), length
		sends = append(sends, v.start(send))
	}
	v.signal("full")
	v.wait(sends[2])
	v.await("passed the queue")
	v.pending(sends[0])
	v.signal("still full")
	v.wait(sends[0])
	v.pending(sends[1])
	v.signal("one more fits")
	v.wait(sends[1])
}

// A search of the queue for each receive would outlast any timeout.
func queueIsReceivedInReverse(v *scene) {
	const word, batch = 4, 1000
	messages := 1_000_000
	if testing.Short() {
		messages = 20_000
	}
	var data []byte
	for i := range messages {
		data = binary.LittleEndian.AppendUint32(data, uint32(i))
	}
	each := func(end func(i int) client.End) {
		for first := 0; first < messages; first += batch {
			works := make([]*client.Work, batch)
			for i := range works {
				var err error
				if works[i], err = v.c.Messages(v.s, end(first+i)); err != nil {
					v.ok(err)
				}
			}
			v.ok(v.together(works...))
		}
	}
	if v.me == 0 {
		out := v.parcel(data, len(data))
		each(func(i int) client.End { return element(out.to(1, i), i, word) })
		v.ok(v.c.Synchronize())
		v.signal("queued")
		return
	}
	in := v.room(len(data))
	v.await("queued")
	each(func(i int) client.End {
		tag := messages - 1 - i
		return element(in.from([]int{0, anySource}[i%2], tag), tag, word)
	})
	in.holds(data)
}

// directRoom is room in host memory that the sidecar maps.
func (v *scene) directRoom(length int) parcel {
	image := guarded(nil, length)
	addr, err := v.process.Alloc(uint64(len(image)), client.HostMemory)
	v.ok(err)
	p := parcel{v, &scratch.Buffer{Addr: addr}, length}
	v.ok(p.buffer.Write(0, image))
	return p
}

func callsWaitForASlot(v *scene) {
	const messages = wire.Slots + 100
	if v.me == 1 {
		out := v.letter(1, messages)
		v.await("full")
		for i := range messages {
			v.call(element(out.to(0, 0), i, 1))
		}
		return
	}
	// Staged, each receive would be a round trip to the courier, which takes long on a busy machine.
	in := v.directRoom(messages)
	var receives []*client.Request
	for i := range messages {
		if i == wire.Slots {
			v.signal("full")
		}
		receives = append(receives, v.start(element(in.from(1, 0), i, 1)))
	}
	statuses := v.wait(receives...)
	require.Equal(v, []client.Status{received(1, 0, 1)}, slices.Compact(statuses))
	in.holds(noise(1, messages))
}
