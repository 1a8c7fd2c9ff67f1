package collectives

// Nodes says which ranks share a node. Nodes are numbered in the order of their lowest ranks.
type Nodes struct {
	Of    []int   // by rank, its node
	Place []int   // by rank, its index among its node's Ranks
	Ranks [][]int // by node, in order
}

// NodesOf takes for each rank a value that tells its node from the others.
func NodesOf[T comparable](homes []T) Nodes {
	var n Nodes
	numbers := map[T]int{}
	for rank, home := range homes {
		node, known := numbers[home]
		if !known {
			node, numbers[home], n.Ranks = len(n.Ranks), len(n.Ranks), append(n.Ranks, nil)
		}
		n.Of, n.Place = append(n.Of, node), append(n.Place, len(n.Ranks[node]))
		n.Ranks[node] = append(n.Ranks[node], rank)
	}
	return n
}

// Count returns the number of nodes.
func (n Nodes) Count() int { return len(n.Ranks) }

// Runs cuts the ranks wherever the next is on another node.
func (n Nodes) Runs() (runs [][]int) {
	for rank := 0; rank < len(n.Of); rank += len(runs[len(runs)-1]) {
		run := n.Ranks[n.Of[rank]][n.Place[rank]:]
		length := 1
		for length < len(run) && run[length] == rank+length {
			length++
		}
		runs = append(runs, run[:length])
	}
	return runs
}

// Neighbours returns the nodes with which a node exchanges small collectives: those a power of two away.
func (n Nodes) Neighbours(node int) (neighbours []int) {
	count := n.Count()
	powerOfTwo := func(distance int) bool { return distance&(distance-1) == 0 }
	for distance := 1; distance < count; distance++ {
		if powerOfTwo(distance) || powerOfTwo(count-distance) {
			neighbours = append(neighbours, (node+distance)%count)
		}
	}
	return neighbours
}
