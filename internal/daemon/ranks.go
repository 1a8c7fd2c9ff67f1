package daemon

import "github.com/commsvc/commsvc/internal/fault"

type ranks = fault.Ranks

func ranksWhere(size int, pick func(rank int) bool) ranks {
	var picked ranks
	for rank := range size {
		if pick(rank) {
			picked = append(picked, rank)
		}
	}
	return picked
}

func numbersOf(r ranks) (numbers []int32) {
	for _, rank := range r {
		numbers = append(numbers, int32(rank))
	}
	return numbers
}
