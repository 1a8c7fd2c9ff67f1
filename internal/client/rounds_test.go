package client

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/commsvc/commsvc/internal/fault"
)

// A frozen rank may thaw after its peer has given up, and read buffers that have been reused since.
func TestRankThatGivesUpLetsNobodyPassItsRounds(t *testing.T) {
	c := &Comm{p: NewProcess(GoEnv("")), size: 2, failure: &failure{cause: fault.New(fault.Aborted, "given up")}}
	c.terms.Store(&terms{})
	c.broken.Store(true)
	c.desks.open(newBoard(t, c.size))

	r := rounds{comm: c}
	for range 2 {
		require.False(t, r.next())
		for i := range c.desks.of(0).Cells {
			require.Zero(t, c.desks.of(0).Cells[i].Mark.Load())
		}
	}
}
