package collectives

import "strconv"

// Distance says what lies between two GPUs of a node. The levels and their names are those of NCCL_P2P_LEVEL.
// As a limit on peer access, the zero value is the default.
type Distance uint32

// The distances, from the nearest on.
const (
	SameGPU Distance = iota + 1
	NVLink
	OneSwitch
	Switches
	HostBridge // within a NUMA node
	System
)

var distanceNames = map[string]Distance{
	"loc": SameGPU, "nvl": NVLink, "nvb": NVLink, "c2c": NVLink, "pix": OneSwitch,
	"pxb": Switches, "p2c": Switches, "pxn": Switches, "phb": HostBridge, "sys": System,
}

// ParseDistance reads a level's name in lower case, or its number from older releases of NCCL.
func ParseDistance(word string) (_ Distance, ok bool) {
	if number, err := strconv.ParseUint(word, 10, 32); err == nil {
		return []Distance{SameGPU, OneSwitch, Switches, HostBridge, System}[min(number, 4)], true
	}
	d, ok := distanceNames[word]
	return d, ok
}

// PeerLimit returns how far apart the GPUs of a communicator may be for one to access the other's memory. `wishes`
// has the limit of each of its ranks on the node.
//
// Through a CPU's host bridge peer access is often slow, and some chipsets lose its data. As in NCCL, the default
// therefore stops short of one, except for a pair on an AMD CPU.
func PeerLimit(wishes []Distance, onAMD bool) Distance {
	limit, usual := System, Switches
	if onAMD && len(wishes) <= 2 {
		usual = System
	}
	for _, wish := range wishes {
		if wish == 0 {
			wish = usual
		}
		limit = min(limit, wish)
	}
	return limit
}
