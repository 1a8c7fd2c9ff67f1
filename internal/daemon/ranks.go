package daemon

import (
	"fmt"
	"strconv"
	"strings"
)

// ranks is a sorted set of ranks, for messages.
type ranks []int

func ranksWhere(size int, pick func(rank int) bool) ranks {
	var picked ranks
	for rank := range size {
		if pick(rank) {
			picked = append(picked, rank)
		}
	}
	return picked
}

// String gives "rank 2", or "ranks 1, 4-9", or the start of a long list.
func (r ranks) String() string {
	const mostRuns = 16
	if len(r) == 1 {
		return fmt.Sprintf("rank %d", r[0])
	}
	var runs []string
	for len(r) > 0 && len(runs) < mostRuns {
		n := 1
		for n < len(r) && r[n] == r[0]+n {
			n++
		}
		if n > 2 {
			runs, r = append(runs, fmt.Sprintf("%d-%d", r[0], r[n-1])), r[n:]
		} else {
			runs, r = append(runs, strconv.Itoa(r[0])), r[1:]
		}
	}
	text := "ranks " + strings.Join(runs, ", ")
	if len(r) > 0 {
		text += fmt.Sprintf(" and %d more", len(r))
	}
	return text
}

func (r ranks) numbers() (numbers []int32) {
	for _, rank := range r {
		numbers = append(numbers, int32(rank))
	}
	return numbers
}
