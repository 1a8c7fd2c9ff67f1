package progress

import (
	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/daemon/session"
)

// The bounds of one rank's pool on one communicator.
const (
	PoolBytes    = 64 << 20
	poolMessages = 1 << 21
)

// pool accounts for the eager messages that sidecars keep for a sender. Those that do not fit stay in the sender's
// memory, and their sends wait. The pools of one process also share a limit.
type pool struct {
	bytes    uint64
	messages int
	overflow []*Message // in the order in which they asked for room
	// overdraft is the room that messages from the sender's eager rings have taken since the pool was last not full.
	overdraft uint64
}

// poolHasRoom reports whether the member's pool can take a message of some length. An empty pool ignores the limit of
// the process, because only a release from this very pool would look at its overflow again.
func (m *Member) poolHasRoom(bytes uint64) bool {
	p := &m.pool
	return p.messages < poolMessages && p.bytes+bytes <= PoolBytes && (p.messages == 0 || m.Session.EagerBytes() < session.MostEagerBytes)
}

// mayKeep is always true for a sender that is leaving, whose mailbox bounds what it can add.
func mayKeep(msg *Message) bool { return msg.From.leaving || msg.From.poolHasRoom(msg.Sent.Bytes) }

// chargePool counts messages against the member's pool, or with negative numbers gives their room back.
func (m *Member) chargePool(messages int, bytes int64) {
	m.pool.messages, m.pool.bytes = m.pool.messages+messages, m.pool.bytes+uint64(bytes)
	m.Session.ChargeEager(messages, bytes)
	full := !m.poolHasRoom(collectives.EagerBytes)
	if m.ring.setFull(full); !full {
		m.pool.overdraft = 0
	}
}

// emptyPool gives back all that a member has kept, when nobody can receive it any more.
func (m *Member) emptyPool() {
	m.Session.ChargeEager(-m.pool.messages, -int64(m.pool.bytes))
	m.pool = pool{}
}

// Reserve gives an eager send room in its pool, and reports whether it has. Without room, and unless it is forced, it
// queues the message for a later Move instead.
func (ms *Messages) Reserve(msg *Message, force bool) bool {
	if pool := &msg.From.pool; !force && !mayKeep(msg) {
		if !msg.queued {
			msg.queued, pool.overflow = true, append(pool.overflow, msg)
		}
		return false
	}
	msg.From.chargePool(1, int64(msg.Sent.Bytes))
	return true
}

// Keep starts to copy a send that has its room into the sidecar's memory.
func (ms *Messages) Keep(msg *Message) {
	msg.Kept = make([]byte, msg.Sent.Bytes)
	ms.start(msg, msg.Sender, nil)
}

// release gives back the room of a message that is over on this node, if it had any.
func (ms *Messages) release(msg *Message) {
	if msg.Remote != nil {
		msg.Remote.Release()
		return
	}
	if msg.From.Remote != nil { // it was in a ring
		return
	}
	if msg.Kept != nil {
		msg.Kept = nil
		msg.From.chargePool(-1, -int64(msg.Sent.Bytes))
	}
	ms.admitToPool(msg.From)
}

// Credit gives back the room of a member's messages that another node has delivered, unless the member has not taken so much.
func (ms *Messages) Credit(m *Member, messages, bytes uint64) bool {
	if messages > uint64(m.pool.messages) || bytes > m.pool.bytes {
		return false
	}
	m.chargePool(-int(messages), -int64(bytes))
	ms.admitToPool(m)
	return true
}

// admitToPool keeps the queued messages that now fit, and forgets those that have gone another way.
func (ms *Messages) admitToPool(m *Member) {
	for pool := &m.pool; len(pool.overflow) > 0; {
		msg := pool.overflow[0]
		if !msg.Busy && msg.Sender != nil && !mayKeep(msg) {
			return
		}
		pool.overflow[0], pool.overflow, msg.queued = nil, pool.overflow[1:], false
		ms.Move(msg)
	}
}
