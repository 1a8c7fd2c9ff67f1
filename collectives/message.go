package collectives

import (
	"errors"
	"fmt"
	"math"
)

// The peers and the tag that are not numbers, with the values of commsvc.h.
const (
	AnySource = -1
	ProcNull  = -2
	AnyTag    = -1
)

// NeighborTag is the tag of the messages that make up a neighborhood collective. No program can pass it, and AnyTag does
// not stand for it. Both ends of such a message must have the same length.
const NeighborTag = math.MinInt32

// EagerBytes is the length of the longest message that can be sent without a receiver.
const EagerBytes = 64 << 10

// Verb says what a rank does with a message, or with a window.
type Verb int32

// The verbs.
const (
	Sends Verb = iota + 1
	SendsSynchronously
	Receives
	Probes
	Peeks // a probe that does not wait
	// These are one-sided. Their Tag is a signal, or NoSignal.
	Puts
	Accumulates
	Gets
	AwaitsSignal
	Exposes // the rank's own range of a window, for as long as that exists; its Tag is the window's index
)

func (v Verb) String() string {
	if v < Sends || v > Exposes {
		return fmt.Sprintf("verb %d", int32(v))
	}
	return [...]string{"send", "ssend", "recv", "probe", "iprobe", "put", "accumulate", "get", "wait_signal", "window"}[v-Sends]
}

// Side returns Send if the verb only reads its buffer, and otherwise Recv.
func (v Verb) Side() Side {
	if v <= SendsSynchronously || v == Puts || v == Accumulates {
		return Send
	}
	return Recv
}

// OneSided reports whether the verb concerns a window, and so matches nothing.
func (v Verb) OneSided() bool { return v >= Puts }

// Message is one end of a message. The zero Message is none.
type Message struct {
	Bytes     uint64 // of the buffer's packed form
	Verb      Verb
	Type      Datatype
	Peer, Tag int32
}

// Check returns what is wrong with m on a communicator of the given size.
func (m *Message) Check(size int) error {
	receives := m.Verb.Side() == Recv
	switch {
	case m.Verb < Sends || m.Verb > Exposes:
		return fmt.Errorf("%v is unknown", m.Verb)
	case m.Verb.OneSided():
		return m.checkOneSided(size)
	case (m.Peer < 0 || int(m.Peer) >= size) && (m.Peer != AnySource || !receives):
		return fmt.Errorf("%s %d is not one of the ranks 0 to %d", [...]string{"dest", "source"}[m.Verb.Side()], m.Peer, size-1)
	case m.Tag < 0 && m.Tag != NeighborTag && (m.Tag != AnyTag || !receives):
		return negativeTag(m.Tag)
	case m.Bytes > maxBytes:
		return errHuge
	case m.Verb >= Probes && m.Bytes != 0:
		return errors.New("a probe has no buffer")
	case m.Verb >= Probes:
		return nil
	}
	return m.Type.Check()
}

func negativeTag(tag int32) error { return fmt.Errorf("tag %d is negative", tag) }

// Resolve checks an end of a message that has `count` elements at an address, and completes it and its zero buffer. It
// takes ProcNull, for which there is no buffer.
func (m *Message) Resolve(addr uintptr, count uint64, t *Type, size int, b *Buffer) error {
	if m.Tag == NeighborTag && !m.Verb.OneSided() {
		return negativeTag(m.Tag)
	}
	return m.ResolveAnyTag(addr, count, t, size, b)
}

// ResolveAnyTag is Resolve for the library's own messages, which may have NeighborTag.
func (m *Message) ResolveAnyTag(addr uintptr, count uint64, t *Type, size int, b *Buffer) error {
	if count > maxBytes/max(t.Bytes, 1) {
		return fmt.Errorf("count %d is larger than any buffer: was it negative?", count)
	}
	m.Type, m.Bytes = t.Base, count*t.Bytes
	if m.Peer == ProcNull {
		somebody := *m
		somebody.Peer = 0
		return somebody.Check(size)
	}
	if err := m.Check(size); err != nil {
		return err
	}
	b.Blocks = Uniform(1, m.Bytes)
	if err := b.place(addr, t, nil, m.Verb.Side()); err != nil {
		return fmt.Errorf("the buffer %w", err)
	}
	return nil
}

// Eager reports whether m is a send that can finish without a receiver.
func (m *Message) Eager() bool { return m.Verb == Sends && m.Bytes <= EagerBytes }

// Selects reports whether a receive asks for a message with this tag.
func (m *Message) Selects(tag int32) bool {
	return m.Tag == tag || m.Tag == AnyTag && tag != NeighborTag
}

// Takes reports whether a receive has the right type for a send, and in a neighborhood collective the right length.
func (m *Message) Takes(send *Message) bool {
	return (m.Type == send.Type || m.Type == Byte || send.Type == Byte || send.Bytes == 0) &&
		(m.Tag != NeighborTag || m.Bytes == send.Bytes)
}

// Disagreement says why a receive of rank `to` does not take a send of rank `from`.
func (m Message) Disagreement(send Message, from, to int) string {
	if m.Tag == NeighborTag {
		return fmt.Sprintf("the ranks disagree on a block of a neighborhood collective: rank %d sends %d of %v, rank %d receives %d of %v",
			from, send.Bytes/send.Type.Size(), send.Type, to, m.Bytes/m.Type.Size(), m.Type)
	}
	return fmt.Sprintf("the ranks disagree on the datatype of a message with tag %d: rank %d sends %v, rank %d receives %v",
		send.Tag, from, send.Type, to, m.Type)
}

// Label names a rank's operation with the given number, for errors.
func (m Message) Label(sequence uint64) string {
	switch {
	case m.Verb == AwaitsSignal:
		return fmt.Sprintf("%v #%d (from rank %d, signal %d)", m.Verb, sequence, m.Peer, m.Tag)
	case m.Verb == Exposes:
		return "a window"
	case m.Verb.OneSided():
		return fmt.Sprintf("%v #%d (at rank %d)", m.Verb, sequence, m.Peer)
	}
	peer, tag := fmt.Sprint("rank ", m.Peer), fmt.Sprint("tag ", m.Tag)
	if m.Peer == AnySource {
		peer = "any rank"
	}
	switch m.Tag {
	case AnyTag:
		tag = "any tag"
	case NeighborTag:
		tag = "in a neighborhood collective"
	}
	return fmt.Sprintf("%v #%d (%s %s, %s)", m.Verb, sequence, [...]string{"to", "from"}[m.Verb.Side()], peer, tag)
}
