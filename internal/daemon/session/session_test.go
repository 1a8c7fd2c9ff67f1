package session

import (
	"io"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"

	"github.com/commsvc/commsvc/internal/devicepath/planner"
	"github.com/commsvc/commsvc/internal/wire"
	"github.com/commsvc/commsvc/ipc"
	"github.com/commsvc/commsvc/shm"
)

// slowConn is a socket whose Send blocks until the test takes the reply. TrySend succeeds unless the socket is full.
type slowConn struct {
	version      uint32
	full, closed bool
	atOnce       []*wire.Reply
	blocked      chan *wire.Reply
}

func (c *slowConn) Send(m proto.Message, _ int) error { c.blocked <- m.(*wire.Reply); return nil }
func (*slowConn) Receive(proto.Message) (int, error)  { return wire.NoFD, io.EOF }
func (c *slowConn) Close()                            { c.closed = true }

func (c *slowConn) TrySend(m proto.Message, _ int) bool {
	if !c.full {
		c.atOnce = append(c.atOnce, m.(*wire.Reply))
	}
	return !c.full
}

func (c *slowConn) ReceiveWithin(m proto.Message, _ time.Duration) (int, error) {
	m.(*wire.Request).Body = &wire.Request_Hello{Hello: &wire.Hello{Version: c.version}}
	return wire.NoFD, nil
}

func greet(version uint32, connections int) (*Session, *slowConn, *wire.Failure) {
	conn := &slowConn{version: version, blocked: make(chan *wire.Reply)}
	s := New(1, 7, conn, nil, planner.NewNode())
	go s.Greet(func() int { return connections }, func() bool { return false })
	return s, conn, (<-conn.blocked).GetFailure()
}

func TestGreetingNamesWhatIsWrong(t *testing.T) {
	_, _, failure := greet(wire.Version-1, 1)
	assert.Contains(t, failure.GetText(), "upgrade the library")
	_, _, failure = greet(wire.Version, mostConnections+1)
	assert.Contains(t, failure.GetText(), "at most 64 connections")
}

// The socket has room again while an earlier reply is still on its way.
func TestReplyDoesNotOvertakeTheBacklog(t *testing.T) {
	s, conn, _ := greet(wire.Version, 1)
	s.Answer(1, nil)
	conn.full = true
	s.Answer(2, nil)
	conn.full = false
	s.Answer(3, nil)
	require.Len(t, conn.atOnce, 1)
	assert.EqualValues(t, 2, (<-conn.blocked).GetId())
	assert.EqualValues(t, 3, (<-conn.blocked).GetId())
	s.Close()
}

func TestClientThatDoesNotReadIsDropped(t *testing.T) {
	s, conn, _ := greet(wire.Version, 1)
	conn.full = true
	for range mostBacklog {
		s.Answer(1, nil)
	}
	require.False(t, conn.closed)
	s.Answer(1, nil)
	assert.True(t, conn.closed)
}

func TestRegionLastsUntilItIsWithdrawn(t *testing.T) {
	memory, err := shm.Create("test", 4096)
	require.NoError(t, err)
	defer memory.Close()
	r := Regions{Device: planner.NewNode().NewProcess(nil)}
	require.ErrorContains(t, r.Share(&wire.Share{Region: 1, Size: 8192}, memory.FD()), "cannot import it")
	require.Zero(t, r.quota.bytes)
	require.Nil(t, r.Share(&wire.Share{Region: 1, Size: 4096}, memory.FD()))
	region, err := r.Hold(1, 4000, 96)
	require.NoError(t, err)
	defer region.Release()
	r.close()
	_, err = r.Hold(1, 0, 0)
	assert.ErrorIs(t, err, ipc.ErrWithdrawn)
}

func TestLentRegionIsUnmappedOnceWithdrawn(t *testing.T) {
	memory, err := shm.Create("lent", 4096)
	require.NoError(t, err)
	memory.Bytes()[0] = 7
	r := Regions{Device: planner.NewNode().NewProcess(nil)}
	require.Nil(t, r.Share(&wire.Share{Region: 1, Size: 4096}, memory.FD()))
	memory.Close()
	extent, ok := r.Lend(1)
	require.True(t, ok)
	defer extent.Close()

	r.Withdraw(1)
	maps, err := os.ReadFile("/proc/self/maps")
	require.NoError(t, err)
	assert.NotContains(t, string(maps), "commsvc-lent")
	_, ok = r.Lend(1)
	assert.False(t, ok)

	borrowed, err := shm.Map(extent.FD(), extent.Offset, extent.Bytes)
	require.NoError(t, err)
	defer borrowed.Close()
	assert.EqualValues(t, 7, borrowed.Bytes()[0])
}

func TestRegionsAreCounted(t *testing.T) {
	var q regionQuota
	for region := range uint32(mostRegions) {
		require.Nil(t, q.add(region, 1))
	}
	require.Nil(t, q.add(0, 2), "another piece of a region")
	require.ErrorContains(t, q.add(mostRegions, 1), "at most 16384 allocations")
	q.remove(0)
	require.ErrorContains(t, q.add(mostRegions, 1<<64-1), "at most 4096 GiB")
	require.Nil(t, q.add(mostRegions, 1))
	require.EqualValues(t, mostRegions, q.bytes)
}
