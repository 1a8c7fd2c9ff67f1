package hostpath

import (
	"sync/atomic"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/layout"
)

// State is how far a Request has come. Only a thread that holds Path.mu changes it, so a request is claimed by the path,
// handed over to the sidecar, or cancelled, and never two of these.
//
//	Posted -> Claimed -> Done or Failed
//	Posted -> Done, Cancelled, Failed or HandedOver
//
// A host buffer is ready as soon as its request is posted. A request retires when its owner has read its final state.
type State uint32

// The states. Those from Done on are final, and the path then no longer touches the request or its buffer.
const (
	Posted  State = iota // and not yet matched
	Claimed              // matched, so that only the path can finish it
	Done
	Cancelled
	Failed     // with the communicator
	HandedOver // to the sidecar, by Owner.HandOver
)

// End is a send or a receive, whose Message has passed Check.
type End struct {
	collectives.Message
	Addr uintptr
	// WithGaps is the buffer at Addr, unless that is dense. Such an end must be Eligible.
	WithGaps *collectives.Buffer
	// Sequence is the operation's number among the rank's messages or its collectives, which the path sets. A run of a persistent operation
	// comes with the Sequence and the Pairing that it was recorded with.
	Sequence uint64
	Pairing  uint32
	// Eligible says that path.Choose has chosen this path for the end. Its peer may still be on another node.
	Eligible bool
	// Blocks says that the caller will do nothing but wait for this end.
	Blocks bool

	call  uint64        // as in a Summary
	after uint64        // as in a turn
	entry *layout.Entry // in the flight recorder
}

// Label names the operation, for errors.
func (e *End) Label() string { return e.Message.Label(e.Sequence) }

// Buffer describes the end's buffer, for the sidecar.
func (e *End) Buffer() collectives.Buffer {
	if e.WithGaps != nil {
		return *e.WithGaps
	}
	return collectives.Buffer{Addr: e.Addr, Extent: e.Bytes, Blocks: collectives.Uniform(1, e.Bytes)}
}

// Request is an End or a Collective in flight. The caller provides its memory, and sets one of those two. The memory can be
// used again once the state is final.
type Request struct {
	End
	Collective *Collective
	// Found is the message that a Done receive has got. Its Peer is the sender.
	Found collectives.Message
	// Submission is for Owner.HandOver to set.
	Submission any

	// state is stored atomically once the request is in a queue, so that State needs no lock.
	state uint32
	transfer
	queue      *queue
	prev, next *Request
}

// transfer is the progress of a request's data.
type transfer struct {
	method   method
	position uint64  // of its envelope
	start    uint64  // of its data, in the ring's Data or Pipeline
	source   uintptr // of its data, where the receiver reads the sender's buffer
	moved    uint64
	// examined is set for a receive once it has been held against all envelopes that were there before it, and for a
	// send once the progress thread has seen it wait.
	examined bool
}

// method is the way in which a request's data moves.
type method uint8

const (
	undecided    method = iota
	eager               // through the ring's Data
	pipelined           // through the ring's Pipeline
	mappedRead          // the receiver reads memory that its process has mapped
	crossMemRead        // the receiver reads by cross-memory attach
)

// State returns the request's state. If that is final, the other fields are too.
func (r *Request) State() State { return State(atomic.LoadUint32(&r.state)) }

func (r *Request) setState(s State) { atomic.StoreUint32(&r.state, uint32(s)) }

// Label names the operation, for errors.
func (r *Request) Label() string {
	if r.Collective != nil {
		return labelOf(r.Collective.Call, r.Sequence)
	}
	return r.End.Label()
}

// IsRun reports whether the request is a run of a persistent operation.
func (r *Request) IsRun() bool { return r.Pairing != 0 || r.Collective != nil && r.Collective.IsRun }

// Over reports whether the state is final.
func (r *Request) Over() bool { return r.State() >= Done }

func (r *Request) receives() bool { return r.Verb == collectives.Receives }

// partner returns the other end of a send, or of a receive that has been matched.
func (r *Request) partner() int {
	if r.receives() {
		return int(r.Found.Peer)
	}
	return int(r.Peer)
}

// queue is a first-in, first-out list of requests. A request is in at most one.
type queue struct {
	first, last *Request
	length      int
}

func (q *queue) push(r *Request) {
	if r.queue, r.prev, r.next = q, q.last, nil; q.last == nil {
		q.first = r
	} else {
		q.last.next = r
	}
	q.last = r
	q.length++
}

func (q *queue) remove(r *Request) {
	if r.prev == nil {
		q.first = r.next
	} else {
		r.prev.next = r.next
	}
	if r.next == nil {
		q.last = r.prev
	} else {
		r.next.prev = r.prev
	}
	r.queue = nil
	q.length--
}

// all yields the requests in order. The loop may remove the request that it has been given.
func (q *queue) all(yield func(*Request) bool) {
	for r := q.first; r != nil; {
		next := r.next
		if !yield(r) {
			return
		}
		r = next
	}
}
