package hostpath

// One-shot (direct): every rank shows a chunk of its input, and computes that chunk of its own output from the inputs of
// all ranks, as the collective's plan says. It serves every collective.
//
// Cost: one step for each chunk. A rank copies its input once, and reads each block that its output depends on: for an
// all-reduce of n bytes among p ranks, pn bytes.

import (
	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/shm"
)

// oneShot computes a chunk of the output. `input` returns the address of that chunk of a block of another rank.
func (s *collectiveState) oneShot(c *collective, offset, bytes uint64, input func(rank int, index uint64) uintptr) {
	for i := 0; i < len(c.plan) && c.blocks[collectives.Recv] > 0; i++ {
		step := &c.plan[i]
		from := s.from[:len(step.From)]
		for j, block := range step.From {
			if index := uint64(block.Index); block.Rank == s.path.rank {
				from[j] = c.addrs[collectives.Send] + uintptr(index*c.length+offset)
			} else {
				from[j] = input(block.Rank, index)
			}
		}
		s.to[0] = c.addrs[collectives.Recv] + uintptr(uint64(step.To[0].Index)*c.length+offset)
		if step.Action == collectives.Combine {
			c.combiner.Combine(from, s.to[:1], bytes)
		} else if s.to[0] != from[0] {
			shm.MoveBlock(s.to[0], from[0], bytes)
		}
	}
}

// allreduceInOneStep is oneShot for the commonest call, whose plan is to combine the inputs in rank order.
func (s *collectiveState) allreduceInOneStep(c *collective) {
	for rank := range s.from {
		s.from[rank] = s.lastChunk(rank, c.inline)
	}
	s.from[s.path.rank], s.to[0] = c.addrs[collectives.Send], c.addrs[collectives.Recv]
	c.combiner.Combine(s.from, s.to[:1], c.length)
}
