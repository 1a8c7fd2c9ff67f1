package hostpath

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/internal/layout"
	"github.com/commsvc/commsvc/shm"
)

const (
	sends, receives   = collectives.Sends, collectives.Receives
	anySource, anyTag = collectives.AnySource, collectives.AnyTag
	long              = 2*layout.PipelineBytes + 9
)

// transports has a way to make two ranks move long messages by each method.
var transports = map[string]struct {
	setUp  func(w *world)
	method method
}{
	"one process":    {func(*world) {}, mappedRead},
	"attach":         {func(w *world) { w.separate(true) }, crossMemRead},
	"attach refused": {func(w *world) { w.separate(false) }, pipelined},
}

// Every rank starts a batch of sends and receives at random, of which some go to the sidecar, and then waits for all. Each
// receive must get the message that collectives.Matcher gives it.
func TestMatchingIsTheSidecars(t *testing.T) {
	const size, batches = 3, 60
	lengths, data := []int{0, 8, 24, 25, 8, 1000, 9000, 8, collectives.EagerBytes, long}, pattern(long+1000, 0)
	for name, transport := range transports {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, size)
			transport.setUp(w)
			w.run(func(r *rank) {
				own, buffers := rand.New(rand.NewPCG(1, uint64(r.rank))), make([]byte, 0, 4<<20)
				for batch := range batches {
					var calls []*call
					want, rare := map[*call]plannedMessage{}, []int{0, 4, 50}[batch%3]
					buffers = buffers[:0]
					for _, p := range planBatch(batch, size, r.rank, lengths, own) {
						c := r.newCall(sends, p.to, p.tag, data[p.seed:][:p.length])
						if p.receives {
							buffers = append(buffers, make([]byte, p.length)...)
							c = r.newCall(receives, p.from, p.askedTag, buffers[len(buffers)-p.length:])
							want[c] = p.plannedMessage
						}
						if calls = append(calls, c); rare > 0 && own.IntN(rare) == 0 || !r.Start(&c.Request) {
							c.submit()
						}
						if own.IntN(8) == 0 {
							r.Test(&c.Request)
						}
					}
					for _, c := range calls {
						if found, m := c.wait(), want[c]; c.receives() {
							assert.Equal(t, [3]int{m.from, m.tag, m.length}, [3]int{int(found.Peer), int(found.Tag), int(found.Bytes)})
							assert.True(t, bytes.Equal(data[m.seed:][:m.length], c.data), "batch %d: %+v", batch, m)
						}
					}
				}
				assert.NotZero(t, r.Stats().Finished)
			})
		})
	}
}

type plannedMessage struct{ from, to, tag, length, seed int }

type plannedCall struct {
	plannedMessage
	receives bool
	askedTag int
}

// planBatch returns a rank's calls. All ranks make up the same messages.
func planBatch(batch, size, rank int, lengths []int, own *rand.Rand) (calls []plannedCall) {
	shared := rand.New(rand.NewPCG(2, uint64(batch)))
	var matcher collectives.Matcher[plannedMessage, int]
	var outgoing, incoming []plannedCall
	if batch%20 == 19 {
		lengths = lengths[:5] // and more messages than a ring holds
	}
	for range map[bool]int{true: 1500, false: 30}[batch%20 == 19] {
		m := plannedMessage{shared.IntN(size), shared.IntN(size), shared.IntN(3), lengths[shared.IntN(len(lengths))], shared.IntN(1000)}
		if m.from == rank {
			outgoing = append(outgoing, plannedCall{plannedMessage: m})
		}
		if m.to == rank {
			offer := &collectives.Offer[plannedMessage]{Pattern: collectives.Pattern{Source: int32(m.from), Tag: int32(m.tag)}, Value: m}
			matcher.Offer(offer)
		}
	}
	for !matcher.Empty() {
		tag := own.IntN(4) - 1
		want := &collectives.Want[int]{Pattern: collectives.Pattern{Source: int32(own.IntN(size)), Tag: int32(tag)}}
		matcher.Want(want)
		if m, _, ok := matcher.Match(); ok {
			incoming = append(incoming, plannedCall{m, true, tag})
		} else {
			matcher.Retract(want)
		}
	}
	for len(outgoing)+len(incoming) > 0 {
		from := &outgoing
		if own.IntN(len(outgoing)+len(incoming)) < len(incoming) {
			from = &incoming
		}
		calls, *from = append(calls, (*from)[0]), (*from)[1:]
	}
	return calls
}

func TestSourcesTakeTurns(t *testing.T) {
	w := newWorld(t, 3)
	for i := range 6 {
		w.ranks[1+i/3].start(sends, 0, i, nil)
	}
	var calls []*call
	for range 6 {
		calls = append(calls, w.ranks[0].start(receives, anySource, anyTag, nil))
	}
	var tags []int32
	for _, c := range calls {
		tags = append(tags, c.wait().Tag)
		require.Equal(t, Done, c.State())
	}
	require.Equal(t, []int32{0, 3, 1, 4, 2, 5}, tags)
}

func TestRequestsFinishWithoutCalls(t *testing.T) {
	for name, transport := range transports {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, 2)
			transport.setUp(w)
			send, receive := w.ranks[0].start(sends, 1, 0, pattern(long, 1)), w.ranks[1].start(receives, 0, 0, make([]byte, long))
			require.Eventually(t, func() bool { return send.State() == Done && receive.State() == Done }, time.Minute, time.Millisecond)
			require.Equal(t, transport.method, receive.method)
			require.True(t, bytes.Equal(send.data, receive.data))
		})
	}
}

func TestBlockingSenderSharesTheCopyingIfItHasNothingElseToDo(t *testing.T) {
	for exchanges, want := range map[bool]method{false: pipelined, true: crossMemRead} {
		w := newWorld(t, 2)
		w.separate(true)
		sender, data := w.ranks[0], pattern(long, 1)
		sender.pace, sender.keepsCore = shm.Roomy, true
		if exchanges {
			defer sender.Cancel(&sender.start(receives, 1, 0, nil).Request)
		}
		send, receive := sender.newCall(sends, 1, 0, data), w.ranks[1].start(receives, 0, 0, make([]byte, long))
		send.Blocks = true
		require.True(t, sender.Start(&send.Request))
		w.run(func(r *rank) { []*call{send, receive}[r.rank].wait() })
		require.Equal(t, want, receive.method)
		require.True(t, bytes.Equal(data, receive.data))
	}
}

// The messages of two sources alternate, and each source has more than one system call takes.
func TestMessagesThatAreReadTogetherReachTheirOwnBuffers(t *testing.T) {
	w := newWorld(t, 3)
	w.separate(true)
	var sent, received []*call
	for i := range 3 * mostBatched {
		length := collectives.EagerBytes + 1 + 999*i
		sent = append(sent, w.ranks[1+i%2].start(sends, 0, 0, pattern(length, i)))
		received = append(received, w.ranks[0].start(receives, 1+i%2, 0, make([]byte, length+1)))
	}
	w.ranks[0].Test(&received[0].Request)
	require.True(t, received[2].Over(), "one poll reads several")
	for i, receive := range received {
		receive.wait()
		sent[i].wait()
		require.Equal(t, crossMemRead, receive.method)
		require.True(t, bytes.Equal(append(sent[i].data, 0), receive.data), i)
	}
}

func TestBadBufferAmongMessagesThatAreReadTogetherFailsItsOwnRank(t *testing.T) {
	const length = collectives.EagerBytes + 1
	w := newWorld(t, 2)
	w.separate(true)
	bad := w.alloc(length)
	require.NoError(t, unix.Mprotect(bad, unix.PROT_READ))
	var received []*call
	for _, buffer := range [][]byte{make([]byte, length), bad} {
		w.ranks[0].start(sends, 1, 0, pattern(length, 0))
		received = append(received, w.ranks[1].start(receives, 0, 0, buffer))
	}
	for i, want := range []State{Done, Failed} {
		received[i].wait()
		require.Equal(t, want, received[i].State())
	}
	require.True(t, bytes.Equal(pattern(length, 0), received[0].data))
	require.ErrorContains(t, w.ranks[1].Report("recv"), "cannot be accessed")
}

func TestSenderReusesABufferThatItsProcessHasRead(t *testing.T) {
	newWorld(t, 2).run(func(r *rank) {
		data := make([]byte, long)
		for round := range 3 {
			if r.rank == 0 {
				copy(data, pattern(long, round))
			}
			r.start([]collectives.Verb{sends, receives}[r.rank], 1-r.rank, 0, data).wait()
			assert.True(t, bytes.Equal(pattern(long, round), data))
		}
	})
}

func TestAllocatedMemoryNeedsNoAttach(t *testing.T) {
	w := newWorld(t, 2)
	w.separate(false)
	data := w.alloc(long + 5)[5:]
	copy(data, pattern(long, 1))
	send, receive := w.ranks[0].start(sends, 1, 0, data), w.ranks[1].start(receives, 0, 0, make([]byte, long))
	receive.wait()
	send.wait()
	require.True(t, bytes.Equal(data, receive.data))
	require.True(t, w.ranks[0].Stats().Last.Direct && w.ranks[1].Stats().Last.Direct)
}

func TestRankThatStaysAwayHandsOverAndSleeps(t *testing.T) {
	r := newWorld(t, 2).ranks[0]
	r.patience = time.Millisecond
	send, receive := r.start(collectives.SendsSynchronously, 1, 0, nil), r.start(receives, 1, 0, nil)
	r.progressThread.Wait()
	require.Equal(t, []State{HandedOver, HandedOver}, []State{send.State(), receive.State()})
	require.Equal(t, []uint64{1, 2}, []uint64{send.Sequence, receive.Sequence})
}

func TestSmallSendsNeedNoReceiver(t *testing.T) {
	w := newWorld(t, 2)
	const count = 2 + layout.RingBytes/collectives.EagerBytes
	var calls []*call
	for i := range count {
		calls = append(calls, w.ranks[0].start(sends, 1, 0, pattern(collectives.EagerBytes, i)))
	}
	for _, c := range calls {
		c.wait()
	}
	for _, send := range calls {
		c := w.ranks[1].start(receives, 0, 0, make([]byte, collectives.EagerBytes))
		c.wait()
		require.True(t, bytes.Equal(send.data, c.data))
	}
}

func TestSidecarExplainsWhatDoesNotFit(t *testing.T) {
	w := newWorld(t, 2)
	for name, change := range map[string]func(*call){"too short": func(c *call) { c.Bytes = 4 }, "other type": func(c *call) { c.Type = collectives.Float32 }} {
		send, receive := w.ranks[0].newCall(sends, 1, 0, pattern(8, 0)), w.ranks[1].newCall(receives, 0, 0, make([]byte, 8))
		send.Type = collectives.Int32
		change(receive)
		require.True(t, w.ranks[0].Start(&send.Request) && w.ranks[1].Start(&receive.Request))
		require.EqualValues(t, 8, receive.wait().Bytes)
		require.Equal(t, HandedOver, receive.State(), name)
	}
}

func TestCancelWinsOnlyBeforeAMatch(t *testing.T) {
	w := newWorld(t, 2)
	sender, receiver := w.ranks[0], w.ranks[1]
	for range layout.RingEnvelopes + 1 {
		receive := receiver.start(receives, 0, 0, nil)
		receiver.Cancel(&receive.Request)
		send := sender.start(collectives.SendsSynchronously, 1, 0, nil)
		sender.Cancel(&send.Request)
		require.Equal(t, []State{Cancelled, Cancelled}, []State{send.State(), receive.State()})
	}
	send, receive := sender.start(collectives.SendsSynchronously, 1, 7, nil), receiver.start(receives, 0, anyTag, nil)
	receiver.Cancel(&receive.Request)
	sender.Cancel(&send.Request)
	require.EqualValues(t, 7, receive.wait().Tag)
	send.wait()
	require.Equal(t, []State{Done, Done}, []State{send.State(), receive.State()})
}

func TestProbeFindsWhatAReceiveWouldTake(t *testing.T) {
	w := newWorld(t, 2)
	sender, receiver := w.ranks[0], w.ranks[1]
	peek := func(tag int32) string {
		found, done := receiver.Probe(collectives.Message{Verb: collectives.Peeks, Peer: anySource, Tag: tag})
		return fmt.Sprint(done, found.Tag, found.Bytes)
	}
	require.Equal(t, "true 0 0", peek(anyTag))
	first, second := sender.start(sends, 1, 1, make([]byte, 5)), sender.start(sends, 1, 2, make([]byte, long))
	require.Equal(t, []string{"true 1 5", "true 2 262153", "true 0 0"}, []string{peek(anyTag), peek(2), peek(3)})
	receiver.start(receives, 0, 1, first.data)
	require.Equal(t, "true 2 262153", peek(anyTag))
	sender.newCall(sends, 1, 3, nil).submit()
	require.Equal(t, HandedOver, second.State())
	require.Equal(t, "false 0 0", peek(3))
}

// The receiver has read the buffer only after the sender's program has got it back.
func TestReadOfAFailedSendersBufferIsNoResult(t *testing.T) {
	w := newWorld(t, 2)
	sender, receiver := w.ranks[0], w.ranks[1]
	send, receive := sender.start(sends, 1, 0, pattern(long, 0)), receiver.newCall(receives, 0, 0, make([]byte, long))
	receive.Blocks, receiver.timeout, receiver.patience = true, time.Millisecond, time.Millisecond
	require.True(t, receiver.Start(&receive.Request))
	receiver.mu.Lock()
	require.True(t, receiver.matchLocked())
	receiver.mu.Unlock()
	sender.Stop(fault.New(fault.Aborted, "given up"))
	send.wait()
	receive.wait()
	require.Equal(t, []State{Failed, Failed}, []State{send.State(), receive.State()})
	require.ErrorContains(t, receiver.failure.Load(), "rank 0 called it, but has stopped in the middle")
}

// The sidecar's cursor is far behind, since the receiver has taken many laps of messages itself.
func TestDrainCatchesUp(t *testing.T) {
	w := newWorld(t, 2)
	for tag := range 10*layout.RingEnvelopes + 3 {
		w.ranks[0].start(sends, 1, tag, nil)
		if receive := w.ranks[1].newCall(receives, 0, anyTag, nil); tag > 0 {
			require.True(t, w.ranks[1].Start(&receive.Request))
			require.EqualValues(t, tag-1, receive.wait().Tag)
		}
	}
	require.EqualValues(t, 10*layout.RingEnvelopes+2, w.ranks[1].newCall(receives, 0, anyTag, nil).submit().wait().Tag)
}

func TestReceiveAtOnceTakesOnlyTheNextMessageAndOnlyAlone(t *testing.T) {
	w := newWorld(t, 2)
	receiver := w.ranks[1]
	atOnce := func(tag int) []byte {
		var found collectives.Message
		c := receiver.newCall(receives, 0, tag, make([]byte, 100))
		done, err := receiver.ReceiveAtOnce(&c.End, &found)
		if require.NoError(t, err); !done {
			return nil
		}
		return c.data[:found.Bytes]
	}
	for tag, length := range []int{8, 100, 7, 101} {
		w.ranks[0].start(sends, 1, tag, pattern(length, tag))
	}
	require.Nil(t, atOnce(1))
	require.Equal(t, [][]byte{pattern(8, 0), pattern(100, 1)}, [][]byte{atOnce(0), atOnce(anyTag)})
	earlier := receiver.start(receives, 0, anyTag, make([]byte, 8))
	require.Nil(t, atOnce(2))
	require.EqualValues(t, 2, earlier.wait().Tag)
	require.Nil(t, atOnce(3))
}

func TestSendAtOnceDeclinesAKnownBufferThatHasGone(t *testing.T) {
	w := newWorld(t, 2)
	sender, page := w.ranks[0], w.alloc(os.Getpagesize())
	for tag, length := range []int{8, 100} {
		sender.start(sends, 1, tag, page[:length])
		for _, protection := range []int{unix.PROT_NONE, unix.PROT_READ} {
			require.NoError(t, unix.Mprotect(page, protection))
			done, err := sender.SendAtOnce(&sender.newCall(sends, 1, 10*protection+tag, page[:length]).End)
			require.NoError(t, err)
			require.Equal(t, protection == unix.PROT_READ, done)
		}
		for _, want := range []int{tag, 10*unix.PROT_READ + tag} {
			require.EqualValues(t, want, w.ranks[1].start(receives, 0, anyTag, make([]byte, length)).wait().Tag)
		}
	}
}

func TestReceiveInOrderFailsFromABufferThatCannotBeWritten(t *testing.T) {
	for _, length := range []int{8, 100} {
		w := newWorld(t, 2)
		page := w.alloc(os.Getpagesize())
		require.NoError(t, unix.Mprotect(page, unix.PROT_READ))
		var calls []*call
		for _, buffer := range [][]byte{make([]byte, length), page, make([]byte, length)} {
			w.ranks[0].start(sends, 1, 0, pattern(length, 0))
			calls = append(calls, w.ranks[1].start(receives, 0, 0, buffer))
		}
		for i, want := range []State{Done, Failed, Failed} {
			calls[i].wait()
			require.Equal(t, want, calls[i].State())
		}
		require.Equal(t, pattern(length, 0), calls[0].data)
		require.ErrorContains(t, w.ranks[1].Report("recv"), "cannot be accessed")
	}
}

func TestExchangeAllocatesNothing(t *testing.T) {
	r := newWorld(t, 1).ranks[0]
	for _, length := range []int{8, 4096, long} {
		send, receive := r.newCall(sends, 0, 0, make([]byte, length)), r.newCall(receives, 0, 0, make([]byte, length))
		require.Zero(t, testing.AllocsPerRun(100, func() {
			if r.Start(&receive.Request) && r.Start(&send.Request) {
				r.Wait(&send.Request)
				r.Wait(&receive.Request)
			}
		}))
		require.Equal(t, Done, receive.State())
	}
}

// One rank exchanges with itself, so this is the path's own work for a message, with no cache misses.
func BenchmarkExchange(b *testing.B) {
	r := newWorld(b, 1).ranks[0]
	r.pace = shm.Roomy
	send, receive := r.newCall(sends, 0, 0, make([]byte, 8)), r.newCall(receives, 0, 0, make([]byte, 8))
	for b.Loop() {
		r.Start(&receive.Request)
		r.Start(&send.Request)
		r.Wait(&receive.Request)
	}
}
