package wire

import (
	"errors"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/shm"
)

// PacketKind says what a Packet tells, and which of its fields count.
type PacketKind uint32

// The kinds. Those of a point-to-point message have the ID that the sender's node has given the message.
const (
	// PacketNote has a Note as its payload. All that is not frequent takes that form.
	PacketNote PacketKind = iota
	// PacketEnvelope says that a rank has called a send. It has all fields, and the Peer of Sent is the sender.
	PacketEnvelope
	// PacketEagerData has an eager send's data as its payload, and the sender as the Peer of Sent.
	PacketEagerData
	// PacketRequestToSend says that the sender's stream has reached a send, which waits for its receive.
	PacketRequestToSend
	// PacketMatched says that a receive has matched the send.
	PacketMatched
	// PacketClearToSend says that the receive's stream has reached it too, and takes the Bytes of Sent.
	PacketClearToSend
	// PacketCancel asks to take a send back, and has one of the next two as its answer.
	PacketCancel
	PacketCancelGranted
	PacketCancelRefused
	// PacketCredit gives Rank's pool back the room of ID eager messages, which have the Bytes of Sent together.
	PacketCredit
	// PacketWholeMessage is the envelope of an eager send from the host path, with the data as its payload.
	PacketWholeMessage
)

// Packet is one item of a control message between sidecars. It is sent as its bytes in memory, followed by its payload
// and by padding to a multiple of 8 bytes, except after the last payload.
type Packet struct {
	Kind         PacketKind
	payloadBytes uint32
	ID           uint64
	Sent         collectives.Message
	Stream       uint64 // of the send in an envelope, and of the receive in a PacketMatched; for finding deadlocks
	Rank         int32  // the receiver, in an envelope
	Pairing      uint32
}

func padded(bytes int) int { return (bytes + 7) &^ 7 }

// AppendPacket adds a packet to a control message. The caller must add a payload of so many bytes.
func AppendPacket(message []byte, p Packet, payloadBytes int) []byte {
	at := padded(len(message))
	message = append(message, make([]byte, at+shm.SizeOf[Packet]()-len(message))...)
	p.payloadBytes = uint32(payloadBytes)
	shm.Elements[Packet](message[at:])[0] = p
	return message
}

// NextPacket splits the first packet off a control message.
func NextPacket(message []byte) (p Packet, payload, rest []byte, _ error) {
	if len(message) < shm.SizeOf[Packet]() {
		return p, nil, nil, errors.New("a packet is cut short")
	}
	p, rest = shm.Elements[Packet](message)[0], message[shm.SizeOf[Packet]():]
	if uint64(p.payloadBytes) > uint64(len(rest)) {
		return p, nil, nil, errors.New("a payload is cut short")
	}
	return p, rest[:p.payloadBytes], rest[min(padded(int(p.payloadBytes)), len(rest)):], nil
}
