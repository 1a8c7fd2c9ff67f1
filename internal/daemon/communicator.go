package daemon

import (
	"log/slog"
	"runtime/debug"
	"slices"
	"time"

	"github.com/commsvc/commsvc/internal/engine"
	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/internal/wire"
	"github.com/commsvc/commsvc/shm"
)

// idleSleep bounds a sleep with nothing pending, in case a client has tampered with the bell.
const idleSleep = 5 * time.Second

// communicator runs the operations of one group of ranks, on one goroutine. That goroutine is the
// only one that touches their buffers, so whenever it is not running a piece, nothing is.
type communicator struct {
	log        *slog.Logger
	members    []*member // by rank
	bell       *shm.Flag
	departures chan departure

	present  int
	left     *member // the first to leave in good order
	failed   bool
	pending  []*operation // by sequence number
	executor *engine.Executor
	buffers  [][2]engine.Buffer
	running  shm.Backoff // paces the wait for a kernel
	checked  time.Time   // for timeouts
}

func newCommunicator(members []*member, board *shm.Segment, executor *engine.Executor, log *slog.Logger) *communicator {
	c := &communicator{
		log: log, members: members, present: len(members), bell: &shm.View[wire.Board](board).Bell,
		departures: make(chan departure, len(members)), buffers: make([][2]engine.Buffer, len(members)),
		running: shm.Backoff{Polled: true}, executor: executor,
	}
	c.executor.Pause = c.running.Pause
	return c
}

// announce may be called from any goroutine, once for each member.
func (c *communicator) announce(d departure) {
	c.departures <- d
	c.bell.Ring()
	c.bell.Wake()
}

// run returns when every member has departed.
func (c *communicator) run() {
	c.log.Info("formed", "ranks", len(c.members))
	defer c.executor.Close()
	var backoff shm.Backoff
	for c.present > 0 {
		rung := c.bell.Load()
		progress := c.takeDepartures()
		if !c.failed && c.poll() {
			progress = true
		}
		if progress {
			backoff.Reset()
			continue
		}
		limit := idleSleep
		if len(c.pending) > 0 {
			limit = shm.Tick
		}
		// Until all ranks have called, what must happen next rings the bell. After that, it may be a
		// GPU's write.
		backoff.Polled = len(c.pending) > 0 && c.pending[0].arrived == len(c.members)
		c.bell.Pause(rung, &backoff, limit)
	}
}

func (c *communicator) takeDepartures() (progress bool) {
	for len(c.departures) > 0 {
		d := <-c.departures
		c.checkNote(d.member)
		switch {
		case d.lost && !d.mailbox.Exiting.Load():
			c.fail(fault.New(fault.PeerLost, "%v was killed, or exited with an error", d.member))
		case d.open > 0:
			c.fail(fault.New(fault.PeerLost, "%v exited with operations in flight", d.member))
		case c.left == nil:
			c.left = d.member
		}
		d.departed = true
		c.present--
		d.complete()
		progress = true
	}
	return progress
}

// checkNote fails the communicator if a member has given up on it.
func (c *communicator) checkNote(m *member) {
	note := m.mailbox.Failure.Get()
	if note == nil {
		return
	}
	code := fault.Aborted
	if note.Code == fault.Timeout || note.Code == fault.PeerLost {
		code = note.Code
	}
	c.fail(fault.New(code, "%v gave up: %s", m, note.Text))
}

// poll does all that can be done now, and reports whether that was anything.
func (c *communicator) poll() (progress bool) {
	defer func() {
		if cause := recover(); cause != nil {
			c.log.Error("panic", "cause", cause, "stack", string(debug.Stack()))
			c.fail(fault.New(fault.Internal, "a bug in the sidecar: %v", cause))
		}
	}()
	for _, m := range c.members {
		if m.departed {
			continue
		}
		for c.checkNote(m); !c.failed; progress = true {
			slot, ok := m.mailbox.Posted.Pop(&m.head)
			if !ok {
				break
			}
			c.fail(c.admit(m, slot))
		}
	}
	if c.left != nil && len(c.pending) > 0 {
		c.fail(fault.New(fault.PeerLost, "%v exited or freed the communicator without calling %v", c.left, c.pending[0]))
	}

	// Operations on different streams can become ready in any order.
	for i := 0; i < len(c.pending) && c.pending[i].arrived == len(c.members); i++ {
		o := c.pending[i]
		if !o.ready() || !o.claim() {
			continue
		}
		progress = true
		if err := c.runPiece(o); err != nil {
			c.fail(err)
		} else if o.piece == o.pieces.Count() {
			c.pending = slices.Delete(c.pending, i, i+1)
			i--
		}
	}
	c.checkTimeouts()
	return progress
}

// fail stops the communicator for good, unless err is nil. It releases no stream: each rank does
// that itself, once it has recorded the error.
func (c *communicator) fail(err *fault.Error) {
	if err == nil || c.failed {
		return
	}
	c.failed = true
	if len(c.pending) > 0 {
		c.log.Warn("failed", "error", err.Text)
	}
	for _, o := range c.pending {
		o.unclaim()
		o.releaseRegions()
	}
	c.pending = nil
	for _, m := range c.members {
		if !m.departed {
			m.session.send(&wire.Reply{Member: m.id, Failure: wire.NewFailure(err)}, wire.NoFD)
		}
	}
}
