package client

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/commsvc/commsvc/internal/wire"
	"github.com/commsvc/commsvc/shm"
)

func TestSidecarThatIsBusyWithOtherOperationsIsNotStuck(t *testing.T) {
	board, err := shm.Create("board", wire.BoardBytes(1))
	require.NoError(t, err)
	defer board.Close()
	c := &Comm{p: NewProcess(GoEnv("")), session: &session{conn: &wire.Conn{Peer: &wire.Peer{}}}, board: board}
	c.setName("busy")
	c.terms.Store(&terms{timeout: time.Second})
	c.session.probing.Store(pingLimit, true) // as if a ping were under way
	require.NoError(t, c.open())
	defer c.segment.Discard()

	checkLater := func() {
		c.pulse.since = c.pulse.since.Add(-2 * stuckLimit)
		c.checkOverdue(time.Hour, true)
	}
	for range 3 {
		shm.View[wire.Board](board).Pulse.Add(1)
		checkLater()
		require.NoError(t, c.Err())
	}
	checkLater()
	require.ErrorContains(t, c.Err(), "has made no progress for 2m0s")
}
