package internode

import (
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/commsvc/commsvc/internal/daemon/progress"
	"github.com/commsvc/commsvc/internal/fabric"
	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/internal/wire"
)

// Packets for a node gather in a draft, and go as one control message at the end of the poll. A lazy packet does not
// make the draft go: it waits for company, or for the watchdog's next check.

// draft is the next control message to a node.
type draft struct {
	packets []byte
	credits []wire.Packet // one for each rank, and not yet among the packets
	// These say that the node is in the list of that name.
	due, lazy bool
}

const (
	// fullDraft is the length at which a draft goes at once.
	fullDraft = 256 << 10
	// mostDrafted is the longest payload that is copied into a draft, which takes less time than a message of its own.
	mostDrafted = 16 << 10
)

// send adds a packet to the control message that a node gets at the end of this poll.
func (p *peers) send(node int, packet wire.Packet, payload []byte) {
	d := &p.drafts[node]
	switch d.packets = wire.AppendPacket(d.packets, packet, len(payload)); {
	case len(payload) > mostDrafted || len(d.packets) > fullDraft:
		p.flush(node, payload)
	case !d.due:
		d.due, p.due = true, append(p.due, node)
		fallthrough
	default:
		d.packets = append(d.packets, payload...)
	}
}

func (p *peers) sendLazily(node int, packet wire.Packet) {
	d := p.lazyDraft(node)
	if d.packets = wire.AppendPacket(d.packets, packet, 0); len(d.packets) > fullDraft {
		p.flush(node, nil)
	}
}

func (p *peers) lazyDraft(node int) *draft {
	d := &p.drafts[node]
	if !d.lazy {
		d.lazy, p.lazy = true, append(p.lazy, node)
	}
	return d
}

// credit gives back the room of an eager message from a rank on a node. That is lazy, unless much room has gathered.
func (p *peers) credit(node int, rank int32, bytes uint64) {
	d := p.lazyDraft(node)
	i := slices.IndexFunc(d.credits, func(c wire.Packet) bool { return c.Rank == rank })
	if i < 0 {
		i, d.credits = len(d.credits), append(d.credits, wire.Packet{Kind: wire.PacketCredit, Rank: rank})
	}
	c := &d.credits[i]
	if c.ID, c.Sent.Bytes = c.ID+1, c.Sent.Bytes+bytes; c.Sent.Bytes >= progress.PoolBytes/16 {
		p.flush(node, nil)
	}
}

// Flush implements progress.Links.
func (p *peers) Flush() {
	for _, node := range p.due {
		if p.drafts[node].due = false; len(p.drafts[node].packets) > 0 {
			p.flush(node, nil)
		}
	}
	p.due = p.due[:0]
}

func (p *peers) flushLazy() {
	for _, node := range p.lazy {
		p.drafts[node].lazy = false
		p.flush(node, nil)
	}
	p.lazy = p.lazy[:0]
}

// flush sends a node's draft, and then the payload of its last packet if that is not in the draft.
func (p *peers) flush(node int, payload []byte) {
	d := &p.drafts[node]
	if len(payload) == 0 {
		for _, credit := range d.credits {
			d.packets = wire.AppendPacket(d.packets, credit, 0)
		}
		d.credits = d.credits[:0]
	}
	if len(d.packets) == 0 {
		return
	}
	if err := p.port.SendControl(p.inCluster(node), p.placement.id, d.packets, payload); err != nil {
		p.comm.FailSoon(fault.From(err, fault.System))
	}
	d.packets = d.packets[:0]
}

// tell is send for a note.
func (p *peers) tell(node int, note *wire.Note) {
	payload, _ := proto.Marshal(note)
	p.send(node, wire.Packet{Kind: wire.PacketNote}, payload)
}

func (p *peers) tellNeighbours(note *wire.Note) {
	for _, node := range p.neighbours {
		p.tell(node, note)
	}
}

// post sends a note to a communicator on a node of the cluster, ahead of any draft. Any goroutine may call it. Without
// memory for the message, the other node goes on at its timeout.
func (p *peers) post(node int, to fabric.CommID, note *wire.Note) {
	payload, _ := proto.Marshal(note)
	_ = p.port.SendControl(node, to, wire.AppendPacket(nil, wire.Packet{Kind: wire.PacketNote}, len(payload)), payload)
}
