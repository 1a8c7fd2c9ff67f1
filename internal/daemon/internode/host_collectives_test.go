package internode

import (
	"bytes"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/daemon/progress"
	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/internal/hostpath"
	"github.com/commsvc/commsvc/internal/layout"
	"github.com/commsvc/commsvc/shm"
	"github.com/commsvc/commsvc/tests/fakeranks"
)

// offer has some ranks of a node offer the first collective: a sum, to which each adds its number plus 1.
func (c *cluster) offer(node int, count uint64, ranks ...int) {
	segment := c.nodes[node].Segment
	for _, rank := range ranks {
		fill(c.ranks[rank], byte(rank+1))
		copy(shm.BytesAt(hostpath.Offer{Segment: segment, Rank: rank}.Input(count), count), c.ranks[rank].Memory)
		header := segment.Host.Header(rank, 0)
		header.Shape, header.Length = layout.ShapeOf(sum(count).Call), count
		header.State.Store(layout.Phases + layout.Offered)
	}
}

func (c *cluster) requireAnswer(t *testing.T, node int, count uint64, want byte) {
	n := c.nodes[node]
	require.EqualValues(t, 1, n.Segment.Answer.Given.Load())
	result := hostpath.Offer{Segment: n.Segment, Rank: n.Local[0].Rank}.Result(count)
	require.Equal(t, bytes.Repeat([]byte{want}, int(count)), shm.BytesAt(result, count))
	require.Empty(t, c.nets[node].transfers.byFlow)
}

func TestEachNodeChoosesThePathOfAShortSumAlone(t *testing.T) {
	for _, count := range []uint64{1, layout.InlineBytes, layout.InlineBytes + 1, collectives.EagerBytes} {
		c := newCluster(t, 0, 1, 0, 2, 1)
		c.offer(0, count, 0, 2)
		c.offer(1, count, 1)
		fill(c.ranks[3], 4)
		inSlot := c.ranks[3].Call(sum(count))
		c.settle()
		require.Zero(t, c.nodes[0].Segment.Answer.Given.Load())
		c.offer(1, count, 4)
		c.settle()
		c.requireAnswer(t, 0, count, 15)
		c.requireAnswer(t, 1, count, 15)
		require.True(t, isDone(inSlot))
		require.EqualValues(t, count, bytes.Count(c.ranks[3].Memory, []byte{15}))
		assert.EqualValues(t, 1, c.ranks[2].Member.Collectives)
	}
}

// The other node comes after so many of node 0's ranks have handed the sum over.
func TestWithdrawnSumGoesOnInSlotsAndSendsNothingTwice(t *testing.T) {
	for handedOver := range 3 {
		c := newCluster(t, 0, 0, 1)
		c.offer(0, 8, 0, 1)
		c.settle()
		require.True(t, c.nodes[0].Segment.Answer.Withdraw(1))
		var slots []*layout.Slot
		for rank := range 3 {
			if rank == handedOver {
				c.offer(1, 8, 2)
				c.settle()
				c.requireAnswer(t, 1, 8, 6)
			}
			if rank < 2 {
				slots = append(slots, c.ranks[rank].Call(sum(8)))
				c.settle()
			}
		}
		for rank, slot := range slots {
			require.True(t, isDone(slot), c.ranks[rank].Failure())
			assert.Equal(t, 8, bytes.Count(c.ranks[rank].Memory, []byte{6}))
		}
		assert.Zero(t, c.nodes[0].Segment.Answer.Given.Load())
		assert.Equal(t, 2, c.dataMessages)
	}
}

func TestOffersThatDifferOrAreNotShortAreRefused(t *testing.T) {
	for _, counts := range [][2]uint64{{8, 9}, {collectives.EagerBytes + 1, collectives.EagerBytes + 1}} {
		c := newCluster(t, 0, 0, 1)
		c.offer(0, counts[0], 0)
		c.offer(0, counts[1], 1)
		c.settle()
		assert.True(t, c.nodes[0].Segment.Answer.Decided(1) && c.nodes[0].Segment.Answer.Withdraw(1))
		assert.Zero(t, c.dataMessages)
	}
}

func TestOfferThatDiffersFromAnotherNodesFailsBoth(t *testing.T) {
	c := newCluster(t, 0, 1)
	c.offer(0, 8, 0)
	c.offer(1, 9, 1)
	c.settle()
	for node, r := range c.ranks {
		assert.Contains(t, r.Failure(), "in operation #1 the ranks disagree on the count: rank 0 has 8, rank 1 has 9")
		assert.Zero(t, c.nodes[node].Segment.Answer.Given.Load())
	}
}

func TestRankCannotHandOverAnotherCallThanItOffered(t *testing.T) {
	c := newCluster(t, 0, 1)
	c.offer(0, 8, 0)
	c.settle()
	c.ranks[0].Call(sum(4))
	c.settle()
	assert.Contains(t, c.ranks[0].Failure(), "disagree on the count")
}

// Node 0's sidecar hears that the other has finished and failed, between its rank's withdrawal and its hand-over.
func TestFailureDoesNotOvertakeAWithdrawnSumThatHasFinishedElsewhere(t *testing.T) {
	c := newCluster(t, 0, 1)
	c.offer(0, 8, 0)
	c.settle()
	require.True(t, c.nodes[0].Segment.Answer.Withdraw(1))
	c.offer(1, 8, 1)
	fakeranks.Settle(c.nodes[1])
	c.nodes[1].Fail(fault.New(fault.Aborted, "that is all"))
	fakeranks.Settle(c.nodes[0])
	slot := c.ranks[0].Call(sum(8))
	c.settle()
	assert.True(t, isDone(slot))
}

func TestDepartureOfARemoteRankWithdrawsAnOffer(t *testing.T) {
	c := newCluster(t, 0, 1)
	c.offer(0, 8, 0)
	c.nodes[1].Depart(progress.Departure{Member: c.ranks[1].Member})
	c.settle()
	assert.True(t, c.nodes[0].Segment.Answer.Decided(1))
}
