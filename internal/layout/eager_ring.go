package layout

import (
	"encoding/binary"
	"sync/atomic"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/shm"
)

// The capacities of an EagerRing.
const (
	RingEnvelopes = 128
	RingBytes     = 4 * collectives.EagerBytes
	PipelineBytes = 128 << 10
)

// EagerRing holds the host-path sends from one rank to another, in order, until they are matched. It is thus also the
// receiver's queue of unexpected messages. The receiver takes envelopes in any order, and the sidecar takes them when the
// receiver's receives are there. Package hostpath has the protocol.
//
// Positions count envelopes or bytes from the start, and never wrap. Groups of fields with different writers are two
// cache lines apart.
type EagerRing struct {
	ringState
	// Data holds eager messages. Pipeline carries the longer ones, once they have been matched.
	Data     [RingBytes]byte
	Pipeline [PipelineBytes]byte
}

// ringState is the part of an EagerRing that must start as zeros.
type ringState struct {
	// Written is the position up to which Data is in place, while an envelope is Streaming. Produced is the same for
	// the Pipeline.
	Written, Produced atomic.Uint64
	_                 [112]byte

	// Consumed is the position up to which the receiver has read the Pipeline. Pulled counts the bytes that it has read
	// straight from the sender's memory, which tells the sender that it is alive.
	Consumed, Pulled atomic.Uint64
	_                [112]byte

	// Diverted counts the sends that the sender has given to the sidecar. Drained counts the other messages that the sidecar
	// has, or is about to take. Matched counts those of both kinds that no longer await a receive.
	Diverted, Drained, Matched atomic.Uint64
	_                          [104]byte

	// claims has, for each envelope, twice the number of times that it has been released, plus 1 while it is being read.
	// They lie apart from the envelopes so that the receiver usually holds their cache lines.
	claims    [RingEnvelopes]atomic.Uint64
	Envelopes [RingEnvelopes]Envelope
}

// Backlogged reports whether the sidecar may have an unmatched message that comes before any envelope seen so far.
func (r *EagerRing) Backlogged() bool {
	matched := r.Matched.Load()
	return r.Diverted.Load()+r.Drained.Load() != matched
}

// Envelope is one message. Its stamp publishes the other fields.
type Envelope struct {
	stamp atomic.Uint64
	MessageHeader
	// Inline has the data of an eager message that fits, or the Rendezvous of a proposed one.
	Inline [24]byte
}

// MessageHeader describes the message of an Envelope.
type MessageHeader struct {
	Start uint64 // in Data
	Bytes uint64
	// After is the low half of what Diverted was when the message was sent.
	After uint32
	// Pairing is as in a Description.
	Pairing uint32
	Tag     int32
	Type    collectives.Datatype
}

// Rendezvous says where the data of a proposed message is.
type Rendezvous struct {
	// Sequence is the low half of the send's number, by which the sidecar recognises a send that is Diverted.
	Sequence uint32
	// Shared is the buffer's place in a region, if the receiver can map it.
	Shared PeerBuffer
	// Addr is the buffer's address in the sender's process, or 0 if the sender would rather use the Pipeline.
	// Once the message is Requested, it is a position in the Pipeline.
	Addr uint64
}

// Rendezvous returns what SetRendezvous has written.
func (e *Envelope) Rendezvous() Rendezvous {
	order, b := binary.NativeEndian, &e.Inline
	return Rendezvous{order.Uint32(b[0:]), PeerBuffer{Region: order.Uint32(b[4:]), Offset: order.Uint64(b[8:])}, order.Uint64(b[16:])}
}

// SetRendezvous fills in Inline.
func (e *Envelope) SetRendezvous(r Rendezvous) {
	order, b := binary.NativeEndian, &e.Inline
	order.PutUint32(b[0:], r.Sequence)
	order.PutUint32(b[4:], r.Shared.Region)
	order.PutUint64(b[8:], r.Shared.Offset)
	order.PutUint64(b[16:], r.Addr)
}

// EnvelopeState is the state of an Envelope.
type EnvelopeState uint64

// An eager envelope keeps its state, and belongs to whoever wins Claim. A proposed envelope belongs to whoever wins Decide,
// and that party then calls Release; for a Diverted envelope, the sidecar does.
const (
	Unwritten EnvelopeState = iota
	Whole                   // eager, and all its data is in place
	Streaming               // eager; its data has room, and is being written
	Proposed                // rendezvous: the data stays in the sender's buffer until a receive matches
	Accepted                // a receive has matched it
	Requested               // the receiver asks the sender to write the data into the Pipeline
	Pulled                  // the receiver has read the sender's buffer itself
	Diverted                // the sender gives the send to the sidecar, where it keeps this envelope's place in the order
	Withdrawn               // the sender has cancelled it, or has failed

	envelopeStates = 16
)

// At returns the envelope at a position, and its state. The state is also Unwritten once the envelope has been reused.
func (r *EagerRing) At(position uint64) (*Envelope, EnvelopeState) {
	e := &r.Envelopes[position%RingEnvelopes]
	if stamp := e.stamp.Load(); stamp/envelopeStates == position {
		return e, EnvelopeState(stamp % envelopeStates)
	}
	return e, Unwritten
}

// AddressAt returns an address in the cache line of the envelope at a position.
func (r *EagerRing) AddressAt(position uint64) uintptr {
	return shm.AddressOf(r.Envelopes[position%RingEnvelopes].Inline[:])
}

// Stamp publishes the envelope at a position.
func (r *EagerRing) Stamp(position uint64, state EnvelopeState) {
	shm.Publish(&r.Envelopes[position%RingEnvelopes].stamp, position*envelopeStates+uint64(state))
}

// Decide changes an envelope's state, and reports whether that still was `from`.
func (r *EagerRing) Decide(position uint64, from, to EnvelopeState) bool {
	return r.Envelopes[position%RingEnvelopes].stamp.CompareAndSwap(position*envelopeStates+uint64(from), position*envelopeStates+uint64(to))
}

func unclaimed(position uint64) uint64 { return position / RingEnvelopes * 2 }

// Claim takes an eager envelope, and reports whether nobody had. The sender leaves it alone until Release.
func (r *EagerRing) Claim(position uint64) bool {
	return r.claims[position%RingEnvelopes].CompareAndSwap(unclaimed(position), unclaimed(position)+1)
}

// ClaimAndRelease is both at once, for a caller that has already copied the message.
func (r *EagerRing) ClaimAndRelease(position uint64) bool {
	return r.claims[position%RingEnvelopes].CompareAndSwap(unclaimed(position), unclaimed(position)+2)
}

// Release lets the sender reuse an envelope and its Data.
func (r *EagerRing) Release(position uint64) {
	r.claims[position%RingEnvelopes].Store(unclaimed(position) + 2)
}

// Claimed reports whether an envelope has been taken. If not, all that was read of it before this call is valid.
func (r *EagerRing) Claimed(position uint64) bool {
	return r.claims[position%RingEnvelopes].Load() > unclaimed(position)
}

// Released reports whether an envelope may be reused.
func (r *EagerRing) Released(position uint64) bool {
	return r.claims[position%RingEnvelopes].Load() >= unclaimed(position)+2
}

// SkipClaimed returns the first position from a given one that is not Claimed. It may stop short of that while envelopes
// are being taken meanwhile, but it always ends, whatever a rank has written.
func (r *EagerRing) SkipClaimed(position uint64) uint64 {
	for range 4 * RingEnvelopes {
		claim := r.claims[position%RingEnvelopes].Load()
		if claim <= unclaimed(position) {
			break
		}
		// Envelopes are reused in order. So if this one has been through later laps, all before those are gone.
		if laps := (claim - unclaimed(position)) / 2; laps > 2 {
			position += (laps - 2) * RingEnvelopes
		}
		position++
	}
	return position
}

// Stretch returns the address of a position in a circular buffer, and how many of `bytes` lie there in a row.
func Stretch(buffer []byte, position, bytes uint64) (uintptr, uint64) {
	at := position & uint64(len(buffer)-1)
	return shm.AddressOf(buffer[at:]), min(bytes, uint64(len(buffer))-at)
}
