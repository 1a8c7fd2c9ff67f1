package client

import (
	"cmp"
	"encoding/binary"
	"errors"
	"runtime"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/bootstrap/launch"
	"github.com/commsvc/commsvc/internal/client/history"
	"github.com/commsvc/commsvc/internal/client/inflight"
	"github.com/commsvc/commsvc/internal/client/link"
	"github.com/commsvc/commsvc/internal/client/staging"
	"github.com/commsvc/commsvc/internal/client/submit"
	"github.com/commsvc/commsvc/internal/cuda"
	"github.com/commsvc/commsvc/internal/devicepath"
	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/internal/hostpath"
	"github.com/commsvc/commsvc/internal/layout"
	"github.com/commsvc/commsvc/internal/wire"
	"github.com/commsvc/commsvc/shm"
)

// JoinWorld joins the processes that the launcher started.
func (p *Process) JoinWorld() (*Comm, error) {
	world, err := launch.Detect(p.env.Getenv)
	if err != nil {
		return nil, err
	}
	request, err := p.worldJoin(world)
	if err != nil {
		return nil, err
	}
	c, err := p.join(request, world.Rank, world.Size, DefaultConfig())
	if err == nil && request.GetRendezvous() != nil {
		p.replacePublishedSecret(c)
	}
	return c, err
}

// Join joins the communicator with the given name, and waits for its other ranks.
func (p *Process) Join(name string, rank, size int, config Config) (*Comm, error) {
	if name == "" || len(name) > wire.MaxName {
		return nil, fault.New(fault.Arg, "a communicator's name has 1 to %d bytes, not %d", wire.MaxName, len(name))
	}
	rendezvous, err := p.configuredRendezvous(config.Rendezvous)
	if err != nil {
		return nil, err
	}
	return p.join(&wire.Join{Name: []byte(name), Rendezvous: rendezvous}, rank, size, config)
}

var errJoinAborted = fault.New(fault.Aborted, "the join was aborted")

// AbortJoins ends the waiting joins of a name, or all of them if it is empty.
func (p *Process) AbortJoins(name string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if name == "" {
		p.worldAborts++
	}
	for c, joinName := range p.joins {
		if name == "" || name == joinName {
			c.queue.Fail(errJoinAborted)
		}
	}
}

func (p *Process) join(request *wire.Join, rank, size int, config Config) (*Comm, error) {
	if size < 1 || size > collectives.MaxRanks {
		return nil, fault.New(fault.Arg, "a communicator has 1 to %d ranks, not %d", collectives.MaxRanks, size)
	}
	if rank < 0 || rank >= size {
		return nil, fault.New(fault.Arg, "rank %d is not one of the ranks 0 to %d", rank, size-1)
	}
	if err := checkName(config.Name); err != nil {
		return nil, err
	}
	timeout, err := readTimeout(config.Timeout, p.env.Getenv)
	if err != nil {
		return nil, err
	}
	options, err := readSettings(p.env.Getenv)
	if err != nil {
		return nil, err
	}
	gpu, err := configuredGPU(config.Device)
	if err != nil {
		return nil, err
	}
	j := joiner{Comm: &Comm{p: p, options: options, rank: rank, size: size, gpu: gpu, pace: shm.Sleepy}, request: request}
	if !request.GetLaunched() {
		j.name = string(request.GetName())
	}
	j.history = history.New(rank, cmp.Or(config.Name, j.name, wire.World), timeout)
	if err := j.join(); err != nil {
		return nil, err
	}
	// At a join, the program most likely has nothing running.
	if ctx := cuda.CurrentContext(); ctx != 0 && options.fastPaths && options.plainLaunches {
		if id, err := ctx.ID(); err == nil {
			p.device.Load(ctx, id)
		}
	}
	return j.Comm, nil
}

// joiner is a rank while it joins. Its Comm starts with the process, the options, the rank, the size, the GPU and the history.
type joiner struct {
	*Comm
	request *wire.Join
	name    string // empty unless the application has chosen it
	parent  *Comm  // of a derived communicator
	// survivors has, after a shrink, each rank's number in the parent.
	survivors []int32
}

func (j *joiner) shrinks() bool { return j.request.GetShrinks() != 0 }

// join waits for the communicator to form, and completes the Comm.
func (j *joiner) join() (err error) {
	c, p := j.Comm, j.p
	if c.mailbox, err = p.mailboxes.Get(); err != nil {
		return fault.From(err, fault.System)
	}
	c.member = p.connector.NewMember()
	c.openQueue()
	if j.parent == nil || j.shrinks() {
		// Spares count against the limits, and this join has no checkRoom.
		p.spares.release(everySpare)
		defer p.listJoin(c, j.name)()
	}
	j.describe()
	for err = j.enrol(); errors.Is(err, link.ErrRetired); err = j.enrol() {
		c.member.Abandon()
	}
	if err != nil {
		return j.giveUp(fault.From(err, fault.System))
	}
	return nil
}

// giveUp gives back what the rank holds, and returns the join's error.
func (j *joiner) giveUp(cause *fault.Error) error {
	j.queue.Fail(cause)
	j.queue.Leave(false)
	return fault.New(cause.Code, "rank %d cannot join %s: %s", j.rank, wire.Title(j.Name()), cause.Text)
}

func (c *Comm) openQueue() {
	c.queue = c.p.tracker.NewQueue(inflight.Config{
		Member: c.member.ID, Sidecar: c.member, Mailbox: c.mailbox.Mailbox, History: c.history,
		Policy: c.options.onFailure, HoldTimeout: c.options.holdTimeout, Close: c.close, Keep: func() bool { return c.p.spares.keep(c) },
	})
}

// listJoin lets AbortJoins end a join, until `unlist` is called.
func (p *Process) listJoin(c *Comm, name string) (unlist func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.joins[c] = name
	return func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		delete(p.joins, c)
	}
}

// describe fills in what the request says of the rank.
func (j *joiner) describe() {
	r, timeout := j.request, j.history.Timeout()
	r.Member, r.Rank, r.Size, r.Title = j.member.ID, int32(j.rank), int32(j.size), []byte(j.Name())
	r.TimeoutNs, r.Warns, r.PeerLimit = int64(timeout.Limit), timeout.Warns, uint32(j.options.peerLimit)
	r.Cpus, r.Quota = cpus()
	r.MailboxOffset, r.SpareBytes = j.mailbox.Extent.Offset, shm.Spare()
}

// cpus returns the fields of a Join that say where the rank can run.
func cpus() (mask []byte, quota uint32) {
	var set [1]unix.CPUSet
	_ = unix.SchedGetaffinity(0, &set[0])
	mask, _ = binary.Append(nil, binary.LittleEndian, set)
	// Go's runtime follows the cgroup's quota.
	if procs := runtime.GOMAXPROCS(0); procs < runtime.NumCPU() {
		quota = uint32(procs)
	}
	return mask, quota
}

// configuredGPU returns the UUID of the GPU with the given ordinal, or nil for NoDevice.
func configuredGPU(ordinal int) ([]byte, error) {
	if ordinal == NoDevice {
		return nil, nil
	}
	var uuid cuda.UUID
	err := cuda.Init()
	if err == nil {
		uuid, err = cuda.UUIDAt(ordinal)
	}
	if err != nil {
		return nil, fault.New(fault.Arg, "the configured device %d is not a GPU of this process: %v", ordinal, err)
	}
	return uuid[:], nil
}

// attach gives the rank its link to the sidecar.
func (j *joiner) attach() error {
	if j.parent == nil {
		return j.member.Connect(j.history.Timeout().Limit, func(time.Duration) error {
			if j.queue.CheckInterrupt(); j.queue.Cause() != nil {
				return j.queue.Cause()
			}
			return nil
		})
	}
	if err := j.parent.queue.Enter(); err != nil {
		return err
	}
	defer j.parent.queue.Exit()
	j.member.Inherit(j.parent.member)
	return nil
}

// checkJoin is checkCall for a join, which a rank of a failed parent may never make.
func (j *joiner) checkJoin(waited time.Duration) {
	if j.parent != nil && !j.shrinks() && j.parent.queue.Cause() != nil {
		j.queue.Fail(j.parent.queue.Cause())
	}
	j.checkCall(waited)
}

// enrol makes the join at one sidecar.
func (j *joiner) enrol() error {
	if err := j.attach(); err != nil {
		return err
	}
	if j.gpu != nil {
		// If the sidecar cannot open the GPU, the rank's buffers will be staged, with the reason.
		open := &wire.Request{Body: &wire.Request_OpenGpu{OpenGpu: &wire.OpenGPU{Uuid: j.gpu}}}
		if _, err := j.member.Call(open, wire.NoFD, j.checkJoin); err != nil {
			return err
		}
	}
	reply, err := j.member.CallAt(j.pace, &wire.Request{Body: &wire.Request_Join{Join: j.request}}, j.mailbox.Extent.FD(), j.checkJoin)
	if err != nil {
		return err
	}
	defer wire.CloseFD(reply.FD)
	joined, rank, size := reply.GetJoined(), j.rank, j.size
	if j.survivors = joined.GetSurvivors(); j.shrinks() {
		rank, size = slices.Index(j.survivors, int32(rank)), len(j.survivors)
	}
	switch {
	case reply.GetRetired():
		return link.ErrRetired
	case reply.GetFailure() != nil:
		return reply.GetFailure().Err()
	case rank < 0:
		return fault.New(fault.Sidecar, "the sidecar cannot shrink a communicator: upgrade it")
	case reply.FD == wire.NoFD:
		return shm.NameLimit(unix.EMFILE)
	}
	shape := layout.CommShape{Ranks: size, HostArea: joined.GetHostArea(), SharedWorkspace: joined.GetSharedWorkspace()}
	if j.segment, err = shape.Map(shm.Open(reply.FD, joined.GetSegmentOffset(), shape.Bytes())); err != nil {
		return err
	}
	j.rank, j.size, j.number, j.localRanks, j.nodes = rank, size, joined.GetCommunicator(), joined.GetLocalRanks(), nodesOf(joined, j.parent)
	j.history.SetRank(rank)
	j.member.Joined(j.segment.CommHeader, time.Duration(joined.GetNodeTimeoutNs()))
	j.assemble(min(shm.Pace(joined.GetPace()), shm.Sleepy), int(joined.GetCores()))
	return nil
}

// assemble makes the parts of a rank that has joined. The pace is that of a wait for other ranks, which share so many cores.
func (c *Comm) assemble(pace shm.Pace, cores int) {
	r := &c.submit
	stagerConfig := staging.Config{
		Mailbox: c.mailbox, Workspaces: c.p.workspaces, Rank: c.rank, Ranks: c.size, Forced: c.options.forceStaging, Export: c.export,
	}
	r.Env, r.Tracker, r.Queue, r.History, r.Host, r.Doorbell = &c.p.env, c.p.tracker, c.queue, c.history, &c.host, c.member
	if r.FastPaths = c.options.fastPaths; c.nodes.spans() {
		r.LeavesNode = c.leavesNode
	}
	if r.FastPaths {
		stagerConfig.LeavesNode = r.LeavesNode
	}
	// Between nodes, the pace counts the sidecar too.
	if r.Stager, c.pace = staging.New(stagerConfig), pace; pace == shm.Sleepy || c.nodes.spans() {
		r.Pace = pace
	}
	r.HasEndpoints, c.cores = len(c.localRanks) > 1, cores
	c.host.Open(hostpath.Config{
		Owner: hostOwner{c}, Rank: c.rank, Segment: c.segment, Recorder: &c.mailbox.FlightRecorder, Sequences: &c.history.Sequences,
		Pace: pace, Cores: cores, Homes: c.nodes.homes, SharesProcess: r.HasEndpoints, Disabled: !r.FastPaths, AlwaysStages: c.options.forceStaging,
	})
	r.Tables, r.PlainLaunches = c.p.device, c.options.plainLaunches
	r.Device = devicepath.New(devicepath.Config{
		Peers: c.member.Peers(), Communicator: c.number, Ranks: c.size, Advice: &c.mailbox.DeviceAdvice,
		Call: func(request *wire.Request, fd int) (*wire.Reply, error) {
			reply, err := c.member.Call(request, fd, c.checkCall)
			return reply.Reply, err
		},
	})
	copyThread := staging.NewCopyThread(c.queue, c.member, c.mailbox, c.segment.Segment.Addr(), r.Pace)
	c.queue.Join(inflight.Membership{
		Communicator: inflight.Communicator{Link: c.member.LinkID(), Number: c.number}, LocalRanks: c.localRanks,
		Stager: r.Stager, Movers: []inflight.Mover{submit.HostMover(&c.host), submit.DeviceMover(r.Device), copyThread},
	})
}
