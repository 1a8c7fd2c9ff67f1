package hostpath

import (
	"github.com/commsvc/commsvc/internal/layout"
	"github.com/commsvc/commsvc/shm"
)

// mostMappings bounds a cache of peerMappings. A mapping of memory that its owner has freed holds no pages, but it does hold
// address space.
const mostMappings = 4 * layout.MostHostRanks

// peerMappings caches the mappings of regions that peers have shared. The zero value is empty.
type peerMappings struct {
	mappings map[peerRegion]*peerMapping
	releases uint64
	// evicted is set whenever a mapping is closed.
	evicted bool
}

type peerRegion struct {
	rank   int
	region uint32
}

type peerMapping struct {
	*shm.Segment
	// foundAt is the number of releases when the mapping was last found.
	foundAt uint64
}

// find returns the address of a peer's buffer. The address is valid until the next release.
func (m *peerMappings) find(owner Owner, rank int, place layout.PeerBuffer, bytes uint64) (uintptr, error) {
	key := peerRegion{rank, place.Region}
	mapping := m.mappings[key]
	if mapping == nil {
		if len(m.mappings) >= mostMappings || shm.Spare() == 0 {
			m.closeReleased()
		}
		segment, err := owner.Map(rank, place.Region)
		if err != nil {
			return 0, err
		}
		if m.mappings == nil {
			m.mappings = map[peerRegion]*peerMapping{}
		}
		mapping = &peerMapping{Segment: segment}
		m.mappings[key] = mapping
	}
	mapping.foundAt = m.releases
	return shm.AddressOf(mapping.Bytes()[place.Offset:][:bytes]), nil
}

// release says that no address which find has returned is in use any more.
func (m *peerMappings) release() { m.releases++ }

func (m *peerMappings) closeReleased() {
	for key, mapping := range m.mappings {
		if mapping.foundAt != m.releases {
			mapping.Close()
			delete(m.mappings, key)
			m.evicted = true
		}
	}
}

func (m *peerMappings) closeAll() {
	m.release()
	m.closeReleased()
}
