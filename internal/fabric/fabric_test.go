package fabric

import (
	"bytes"
	"crypto/rand"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/wire"
	"github.com/commsvc/commsvc/shm"
)

const patience = time.Minute

// openNets returns nodes on loopback, each with its own idea of the key. The first is node 0, and all others
// think that they are node 1.
func openNets(t *testing.T, keys ...string) (nets []*Net) {
	const tools = "../../build/tools/lib/" + libraryName
	if _, err := os.Stat(tools); err == nil && os.Getenv("COMMSVC_UCX") == "" {
		t.Setenv("COMMSVC_UCX", tools)
	}
	Configure()
	if _, err := Load(); err != nil {
		require.Empty(t, os.Getenv("COMMSVC_TEST_STRICT"), err.Text)
		t.Skip(err.Text)
	}
	for range keys {
		n, err := Open("lo")
		require.Nil(t, err)
		nets = append(nets, n)
	}
	for i, n := range nets {
		require.NoError(t, n.Start(min(i, 1), [][]byte{nets[0].Address(), nets[max(i, 1)].Address()}, []byte(keys[i]), patience))
	}
	return nets
}

func openPort(t *testing.T, n *Net) *Port {
	p := n.Port(7, func() {})
	t.Cleanup(p.Close)
	return p
}

func await(t *testing.T, p *Port, count int) (events []Event) {
	for start := time.Now(); len(events) < count; time.Sleep(time.Millisecond) {
		require.Less(t, time.Since(start), patience)
		news, _ := p.Poll(nil)
		events = append(events, news...)
	}
	p.Rest()
	return events
}

func post(t *testing.T, from *Port, text []byte) {
	require.NoError(t, from.Post(0, from.id, len(text), func(room []byte) { copy(room, text) }))
}

func TestNothingWithoutTheSealIsActedOn(t *testing.T) {
	nets := openNets(t, "right", "right", "wrong")
	home, friend, stranger := openPort(t, nets[0]), openPort(t, nets[1]), openPort(t, nets[2])
	space, err := nets[2].HostSpace(1 << 20)
	require.NoError(t, err)
	defer space.Release()
	post(t, stranger, []byte("forged"))
	stranger.Send(0, wire.Label{}, space, collectives.Span{Bytes: 8}, false, nil)
	stranger.Send(0, wire.Label{}, space, collectives.Span{Bytes: 64 << 10}, false, nil)
	stranger.Send(0, wire.Label{}, space, collectives.Span{Bytes: 1 << 20}, true, nil)
	// The last ends only when the other side has dropped it.
	await(t, stranger, 3)
	assert.Empty(t, nets[0].spaces.spare)

	post(t, friend, []byte("true"))
	assert.Equal(t, []Event{{Kind: Letter, Node: 1, Letter: []byte("true")}}, await(t, home, 1))
}

func TestParcelsReachTheirPlaceByEveryWay(t *testing.T) {
	nets := openNets(t, "key", "key")
	home, from := openPort(t, nets[0]), openPort(t, nets[1])
	source, err := nets[1].HostSpace(MostUnpaced)
	require.NoError(t, err)
	defer source.Release()
	const offset = 64
	target, err := nets[0].HostSpace(offset + MostUnpaced + 1)
	require.NoError(t, err)
	defer target.Release()
	sent := hostBytes(source.Addr, MostUnpaced)
	_, _ = rand.Read(sent)

	for _, way := range []string{"paced", "expected", "early"} {
		home.Landing = func(_ int, label *wire.Label, length uint64) (*Space, uint64) {
			if assert.Equal(t, label.Chunk, length); way == "early" {
				return nil, 0
			}
			return target, offset
		}
		for _, length := range []uint64{1, 4 << 10, 512 << 10, MostUnpaced} {
			got := hostBytes(target.Addr, offset+length+1)
			clear(got)
			from.Send(0, wire.Label{Chunk: length}, source, collectives.Span{Bytes: length}, way == "paced", nil)
			later, err := home.Fetch(await(t, home, 1)[0].Parcel, target, offset, nil)
			if require.NoError(t, err); later {
				await(t, home, 1)
			}
			await(t, from, 1)
			assert.True(t, bytes.Equal(slices.Concat(make([]byte, offset), sent[:length], []byte{0}), got), "%s, %d bytes", way, length)
		}
	}
}

func TestLettersKeepTheirOrderAndWaitForTheirPort(t *testing.T) {
	nets := openNets(t, "key", "key")
	from := openPort(t, nets[1])
	lengths := []int{MostUnpaced, 1, 300 << 10, 0, 9000, 2}
	for _, length := range lengths {
		post(t, from, make([]byte, length))
	}
	eventually := func() bool {
		nets[0].mu.Lock()
		defer nets[0].mu.Unlock()
		return nets[0].links[1].delivered == uint64(len(lengths))
	}
	require.Eventually(t, eventually, patience, time.Millisecond)
	for i, e := range await(t, openPort(t, nets[0]), len(lengths)) {
		assert.Len(t, e.Letter, lengths[i])
	}
}

func TestSharedSpacesAreBoundedAndOutliveTheirPort(t *testing.T) {
	const half = 1 << 20
	area := collectives.Span{Offset: half, Bytes: 2 * classOf(0, half).withMargins()}
	segment, err := shm.Create("test", int(area.End()))
	require.NoError(t, err)
	p := openNets(t, "key", "key")[0].Port(7, func() {})
	first, second := p.SharedSpace(segment, area, half), p.SharedSpace(segment, area, half-1)
	assert.Nil(t, p.SharedSpace(segment, area, 1))
	first.Release()
	assert.Same(t, first, p.SharedSpace(segment, area, half))
	first.Release()

	segment.Bytes()[second.Offset] = 7
	segment.Close()
	p.Close()
	assert.Equal(t, []byte{7}, hostBytes(second.Addr, 1))
	second.Release()
	assert.Zero(t, p.commons.addr)
}
