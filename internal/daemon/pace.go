package daemon

import (
	"math/big"
	"math/bits"
	"runtime"

	"github.com/commsvc/commsvc/shm"
)

// paces says how a communicator's ranks should wait for each other, and the sidecar for them. A launcher
// may bind each rank to one core, so what counts is the cores of all. The node's other processes count
// too, since the communicator may be a part of a larger job.
func paces(members []*member, processes int) (ranks, sidecar shm.Pace) {
	var union big.Int
	busy, cores := max(len(members), processes), 0
	for _, m := range members {
		if m.quota != 0 && m.quota < busy {
			return shm.Throttled, shm.Throttled
		}
		union.Or(&union, new(big.Int).SetBytes(m.cpus))
	}
	for _, word := range union.Bits() {
		cores += bits.OnesCount(uint(word))
	}
	switch {
	case cores < len(members) || busy > runtime.NumCPU():
		return shm.Crowded, shm.Crowded
	case busy == runtime.NumCPU():
		return shm.Roomy, shm.Crowded
	}
	return shm.Roomy, shm.Roomy
}

// spareCores returns how many are left when each process has one. The sidecar's GOMAXPROCS says nothing of that.
func (s *Server) spareCores(f *formation) int {
	s.mu.Lock()
	defer s.mu.Unlock()
	cores := runtime.NumCPU()
	for _, m := range f.members {
		if m != nil && m.quota != 0 {
			cores = min(cores, m.quota)
		}
	}
	return cores - len(s.sessions)
}
