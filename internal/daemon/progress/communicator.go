package progress

import (
	"cmp"
	"log/slog"
	"runtime/debug"
	"time"

	"github.com/commsvc/commsvc/internal/daemon/diagnose"
	"github.com/commsvc/commsvc/internal/daemon/monitor"
	"github.com/commsvc/commsvc/internal/engine"
	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/internal/layout"
	"github.com/commsvc/commsvc/internal/wire"
	"github.com/commsvc/commsvc/shm"
)

// Sidecar is what all communicators of a sidecar share.
type Sidecar struct {
	Log     *slog.Logger
	Monitor *monitor.Monitor
	Graph   *diagnose.Graph
	// Stopping reports whether the sidecar has ended its sessions in order to exit.
	Stopping func() bool
	// CheckGPUs is called before any rank learns of a CUDA error.
	CheckGPUs func()
}

// Config describes a communicator that has formed.
type Config struct {
	ID, Parent uint64
	Members    []*Member // by rank
	Segment    *layout.CommSegment
	Executor   *engine.Executor
	Pace       shm.Pace
}

// Communicator runs the operations of one group of ranks. It has the event loop, and ends the group's life.
type Communicator struct {
	Roster
	Doorbell
	// Network may be replaced before Run.
	Network  Network
	Segment  *layout.CommSegment
	Runner   Runner
	Messages Messages
	Windows  Windows
	Watch    *monitor.Watch

	sidecar    *Sidecar
	intake     intake
	watchdog   watchdog
	departures departures
	// used says that some rank has posted something.
	used, failed bool
	// dueFailure was found in the middle of other work.
	dueFailure *fault.Error
}

// New takes over the members, their mailboxes and the executor.
func New(sidecar *Sidecar, config Config) *Communicator {
	c := &Communicator{Roster: newRoster(config.Members), Doorbell: newDoorbell(config.Segment.CommHeader), Segment: config.Segment, sidecar: sidecar}
	alone := oneNode{&c.Runner}
	c.Network = Network{alone, alone, alone}
	c.Runner.init(&c.Roster, &config, &c.Messages)
	c.Messages.init(&c.Roster, &c.Runner, c.Segment)
	c.Windows = Windows{roster: &c.Roster, runner: &c.Runner, segment: c.Segment}
	c.intake = intake{roster: &c.Roster, messages: &c.Messages, windows: &c.Windows, offers: &c.Runner.offers}
	c.intake.gatherer = gatherer{roster: &c.Roster, network: &c.Network, spare: &c.Runner.spare, header: c.Segment.CommHeader}
	c.watchdog = watchdog{id: config.ID, roster: &c.Roster, network: &c.Network, graph: sidecar.Graph, pulse: &c.Segment.Pulse}
	c.departures.announced = make(chan Departure, len(c.Local))
	c.Watch = sidecar.Monitor.Watch(subjectOf(c, config))
	for _, m := range c.Local {
		m.watch = c.Watch
	}
	return c
}

// Run returns when every member has departed, and no other node needs this node. It reports whether all members have
// left in good order, so that no process uses the segment any more.
func (c *Communicator) Run() (orderly bool) {
	c.Watch.Log().Info("formed", "ranks", len(c.Members))
	defer c.Runner.executor.Close()
	defer c.Watch.End()
	defer c.windUp()
	backoff := shm.Backoff{Pace: c.Runner.backoff.Pace, Park: c.park, ParkAfter: parkAfter, BeforeSleep: c.Network.Rest}
	for c.present > 0 || c.Network.Lingers() && !c.sidecar.Stopping() {
		rung := c.Segment.Doorbell.Load()
		if c.Step() {
			backoff.Reset()
			continue
		}
		var limit time.Duration
		// Many communicators never need the sidecar for an operation, and should not keep a core busy with its polls.
		if backoff.Polled, limit = c.idleness(); c.used || backoff.Polled || len(c.Local) < len(c.Members) {
			c.Segment.Doorbell.Pause(rung, &backoff, limit)
		} else {
			c.park(rung, limit)
		}
	}
	return !c.departures.anyLost
}

// Step is one turn of Run. It does all that can be done now, and reports whether that was anything.
func (c *Communicator) Step() (progress bool) {
	progress = c.takeDepartures()
	progress = c.pollNetwork() || progress
	if !c.failed {
		progress = c.pollRanks() || progress
	}
	if scope := c.Watch.Asked(); scope == monitor.ThisNode || scope == monitor.AllNodes && c.Network.Informed(ForObservers) {
		c.Watch.Update()
	}
	progress = c.completeDepartures() || progress
	c.Network.Flush()
	c.watchdog.advanced = c.watchdog.advanced || progress
	return progress
}

// idleness says how the goroutine may sleep. A CPU rings the doorbell when it has done something, but a GPU cannot, so
// some waits are polled.
func (c *Communicator) idleness() (polled bool, limit time.Duration) {
	polled = len(c.Runner.active)+len(c.Runner.offers.watched)+len(c.Messages.postponed)+len(c.Windows.signalWaits) > 0
	timed := c.watchdog.stalled || c.present == 0 || c.Watch.Asked() != monitor.Nobody || c.Network.Busy()
	for _, m := range c.Local {
		polled = polled || len(m.streams)+len(m.finishing) > 0 || len(m.doorbells) > 0 && m.Mailbox.GPUStarts.Load()
		timed = timed || len(m.parts) > 0
	}
	if timed {
		return polled, shm.Tick
	}
	return polled, idleSleep
}

func (c *Communicator) pollNetwork() bool {
	defer c.outliveBug()
	return c.Network.Poll()
}

func (c *Communicator) pollRanks() bool {
	defer c.outliveBug()
	progress, err := c.advance()
	if err == nil {
		err = c.watchdog.check(&c.intake.gatherer)
	}
	c.Fail(cmp.Or(err, c.dueFailure))
	c.used = c.used || progress
	return progress || c.failed
}

func (c *Communicator) advance() (progress bool, _ *fault.Error) {
	// A peek waits for a whole poll, so that it finds every send that returned before the peek was called.
	peeks := c.Messages.takePeeks()
	for _, m := range c.Local {
		if m.Departed {
			continue
		}
		collected, err := c.intake.collect(m, len(peeks) > 0 || m.leaving)
		if progress = progress || collected; err != nil {
			return true, err
		}
	}
	moved, err := c.Messages.poll(peeks)
	if err != nil {
		return true, err
	}
	ran, err := c.Runner.poll()
	if err != nil {
		return true, err
	}
	return c.Windows.deliverSignals() || progress || moved || ran, nil
}

// outliveBug, if it is deferred, turns a panic into the communicator's failure.
func (c *Communicator) outliveBug() {
	if cause := recover(); cause != nil {
		c.Watch.Log().Error("panic", "cause", cause, "stack", string(debug.Stack()))
		c.Fail(fault.New(fault.Internal, "a bug in the sidecar: %v", cause))
	}
}

// Graph returns the sidecar's wait-for graph.
func (c *Communicator) Graph() *diagnose.Graph { return c.sidecar.Graph }

// Failed reports whether the communicator has been stopped.
func (c *Communicator) Failed() bool { return c.failed }

// FailSoon is Fail for code that is in the middle of an operation. The failure takes effect at the end of the poll.
func (c *Communicator) FailSoon(err *fault.Error) { c.dueFailure = cmp.Or(c.dueFailure, err) }

// DueFailure returns the first error that FailSoon has been given, or nil.
func (c *Communicator) DueFailure() *fault.Error { return c.dueFailure }

// Fail stops the communicator for good, unless err is nil. It releases no stream: each rank does that itself, once it
// has recorded the error.
func (c *Communicator) Fail(err *fault.Error) {
	if err == nil || c.failed {
		return
	}
	// If another node has failed, this node's error may be only a consequence.
	c.failed, err = true, cmp.Or(c.Network.DueFailure(), err)
	c.Runner.stop()
	if c.present > 0 {
		c.Watch.Failed(err)
	}
	c.Network.Abandon(err)
	if c.windUp(); err.Code == fault.CUDA {
		c.sidecar.CheckGPUs()
	}
	busy := false
	for _, m := range c.Local {
		busy = busy || len(m.parts) > 0
		if m.abandon(); !m.Departed {
			m.Session.Send(&wire.Reply{Member: m.ID, Failure: wire.NewFailure(err)}, wire.NoFD)
		}
	}
	if busy {
		c.Watch.Log().Warn("failed", "error", err.Text)
	}
	c.intake.gatherer.open, c.Messages.peeks, c.Messages.postponed, c.Windows.signalWaits = nil, nil, nil, nil
}

// windUp gives back what the communicator holds of the sidecar, once it has failed or ended.
func (c *Communicator) windUp() {
	for _, m := range c.Local {
		m.emptyPool()
	}
	// Its waits stay in the graph until they expire, for the sake of the rest of their cycle, which times out a moment later.
	c.watchdog.stalled = false
}
