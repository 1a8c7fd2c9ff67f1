package shm

import (
	"bytes"
	"math/rand/v2"
	"runtime"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// twoViews maps one segment twice, as two processes would.
func twoViews[T any](t *testing.T) (*T, *T) {
	first, err := Create("test", SizeOf[T]())
	require.NoError(t, err)
	t.Cleanup(first.Close)
	second, err := Map(first.FD(), 0, uint64(SizeOf[T]()))
	require.NoError(t, err)
	t.Cleanup(second.Close)
	assert.Error(t, unix.Ftruncate(first.FD(), 0), "it is sealed")
	return View[T](first), View[T](second)
}

// A lost wake-up would leave one side asleep for an hour.
func TestStoreWakesASleeper(t *testing.T) {
	a, b := twoViews[[2]Flag](t)
	await := func(f *Flag, value uint32) {
		// As if it had been waiting for long, so that it sleeps at once.
		backoff := Backoff{watch: Stopwatch{last: now(), elapsed: time.Second}}
		for seen := f.Load(); seen < value; seen = f.Load() {
			f.Pause(seen, &backoff, time.Hour)
		}
	}
	const rounds = 5000
	done := make(chan struct{})
	go func() {
		defer close(done)
		for i := range uint32(rounds) {
			await(&b[0], i+1)
			b[1].Ring()
		}
	}()
	for i := range uint32(rounds) {
		a[0].Store(i + 1)
		await(&a[1], i+1)
	}
	<-done
	assert.EqualValues(t, rounds, a[1].Load())
}

func TestRingWrapsAround(t *testing.T) {
	const size = 1 << 10
	a, b := twoViews[[1 + size]atomic.Uint32](t)
	writer, reader := Ring{&a[0], a[1:]}, Ring{&b[0], b[1:]}
	head := uint32(1<<32 - 5)
	writer.Tail.Store(head)
	for v := range uint32(size) {
		writer.Push(v)
	}
	for want := range uint32(size) {
		got, ok := reader.Pop(&head)
		require.True(t, ok)
		require.Equal(t, want, got)
	}
	_, ok := reader.Pop(&head)
	assert.False(t, ok)
}

func TestBadAddressesAreErrors(t *testing.T) {
	page := unix.Getpagesize()
	s, err := Create("test", 2*page)
	require.NoError(t, err)
	defer s.Close()
	require.NoError(t, unix.Mprotect(s.Bytes()[page:], unix.PROT_NONE))
	assert.NoError(t, Probe(s.Addr(), uint64(page)))
	assert.Error(t, Probe(s.Addr(), uint64(page)+1))
	assert.Error(t, Probe(8, 1))
	assert.Error(t, Copy(s.Addr()+uintptr(page), s.Addr(), 1))
}

func TestDozersLeaveAProcessor(t *testing.T) {
	taken := 0
	for takeSpareProcessor() {
		taken++
	}
	dozers.Add(int32(-taken))
	assert.Equal(t, runtime.GOMAXPROCS(0)-1, taken)
	assert.Zero(t, dozers.Load())
}

func TestStreamAndSpoilKeepToTheirRanges(t *testing.T) {
	from, to := make([]byte, 6*line), make([]byte, 6*line)
	for i := range from {
		from[i] = byte(i%251 + 1)
	}
	for start := range line + 1 {
		for _, length := range []int{0, 1, line - 1, line, line + 1, 4*line + 7} {
			clear(to)
			want := make([]byte, len(to))
			copy(want[start:], from[3:][:length])
			Stream(AddressOf(to[start:]), AddressOf(from[3:]), 0, uint64(length))
			require.Equal(t, want, to)

			copy(to, from)
			Spoil(AddressOf(to[start:]), uint64(length))
			require.Equal(t, from[:start], to[:start])
			require.Equal(t, from[start+length:], to[start+length:])
		}
	}
}

func TestMoveBlockIsCopy(t *testing.T) {
	const mib = 1 << 20
	before := make([]byte, 3*mib)
	_, _ = rand.NewChaCha8([32]byte{}).Read(before)
	for _, length := range []int{0, mib / 2, mib/2 + 1, mib + 7} {
		for _, at := range [][2]int{{0, mib + 9}, {mib + 9, 0}, {5, 0}, {0, 5}} {
			got, want := bytes.Clone(before), bytes.Clone(before)
			copy(want[at[0]:][:length], want[at[1]:])
			MoveBlock(AddressOf(got[at[0]:]), AddressOf(got[at[1]:]), uint64(length))
			require.True(t, bytes.Equal(want, got), "%d bytes, to and from %v", length, at)
		}
	}
}

func TestFaultInStreamIsAnError(t *testing.T) {
	data, err := unix.Mmap(-1, 0, 4*line, unix.PROT_READ, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	require.NoError(t, err)
	err = Guard(func() { Stream(AddressOf(data), AddressOf(data[2*line:]), 0, 2*line) })
	require.ErrorContains(t, err, "cannot be accessed")
	require.NoError(t, unix.Munmap(data))
}

func TestStoreKeepsItsSegmentsApartInOneFile(t *testing.T) {
	var store Store
	var segments []*Segment
	for i := range 100 {
		s, err := store.Create(uint64(1 + 1000*i))
		require.NoError(t, err)
		require.Zero(t, s.Bytes()[0])
		s.Bytes()[0], s.Bytes()[1000*i] = byte(i), byte(i)
		segments = append(segments, s)
	}
	fd := segments[0].FD()
	for i, s := range segments {
		again, err := Map(s.FD(), s.Offset(), uint64(len(s.Bytes())))
		require.NoError(t, err)
		assert.Equal(t, []int{fd, i, i}, []int{again.FD(), int(again.Bytes()[0]), int(again.Bytes()[1000*i])})
		s.Purge()
		assert.Zero(t, again.Bytes()[1000*i])
		s.Close()
		again.Close()
	}
	assert.Empty(t, files.open)
}
