package submit

import (
	"slices"

	"github.com/commsvc/commsvc/collectives/path"
	"github.com/commsvc/commsvc/internal/client/inflight"
	"github.com/commsvc/commsvc/internal/client/operation"
	"github.com/commsvc/commsvc/internal/cuda"
	"github.com/commsvc/commsvc/internal/devicepath"
	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/internal/layout"
	"github.com/commsvc/commsvc/shm"
	"github.com/commsvc/commsvc/streams"
)

// takeList puts a submission whose buffers have their routes on the device path, if that is its path.
func (s *submission) takeList() {
	r, ctx, contextID := s.rank, s.On.Context, s.On.ContextID
	// A persistent operation has no stream yet, so its buffers' context counts.
	if s.Recorded && !s.On.IsCUDA() {
		if ctx = s.firstContext(); ctx != 0 {
			contextID, _ = ctx.ID()
		}
	}
	if chosen, _ := path.Choose(s.deviceFacts(ctx)); chosen != path.Device {
		return
	}
	// A barrier alone is no reason to load the kernel, or to have the sidecar open the GPU.
	table, hasData := r.Tables.Table(contextID), s.firstContext() != 0
	switch {
	case table != nil || !hasData || s.On.Capture.Active():
	case s.On.IsCUDA():
		table = r.Tables.Load(ctx, contextID, cuda.Stream(s.On.CUDA))
	default:
		table = r.Tables.Load(ctx, contextID)
	}
	if table != nil && r.Device.Knows(table, hasData) {
		r.mapIfIdle(&s.On)
		s.list = r.Device.Take(table, &s.Batch)
	}
}

// mapIfIdle comes before an operation is started on a stream.
func (r *Rank) mapIfIdle(on *operation.Stream) {
	if on.IsCUDA() && !on.Capture.Active() {
		r.Tables.MapIfIdle(on.Context, cuda.Stream(on.CUDA))
	}
}

// firstContext returns that of the submission's first device buffer, or 0.
func (s *submission) firstContext() cuda.Context {
	for _, o := range s.Ops {
		for side := range o.Buffers {
			if b := &o.Buffers[side]; b.Extent > 0 && b.Context != 0 {
				return b.Context
			}
		}
	}
	return 0
}

// deviceFacts describes a submission for a kernel in a context, which may be 0.
func (s *submission) deviceFacts(ctx cuda.Context) path.Facts {
	r := s.rank
	if ctx == 0 {
		return 0
	}
	shared, moves := true, true
	for _, o := range s.Ops {
		for side := range o.Buffers {
			b := &o.Buffers[side]
			shared = shared && (b.Extent == 0 || b.Context == ctx && o.Places[side].Route == layout.Direct)
		}
		moves = moves && !o.FactorInSlot && (o.IsTwoSided() || !o.IsMessage() && !o.Call.Kind.Fences() && r.Device.Ranks <= devicepath.MostRanks)
	}
	return path.OnCUDAStream | path.FastPathsOn.If(r.FastPaths) | path.PlainLaunches.If(r.PlainLaunches) |
		path.BehindNoGate.If(!s.On.IsCUDA() || cuda.Stream(s.On.CUDA).Gating() != cuda.BehindGate) |
		path.OneNode.If(r.LeavesNode == nil || !slices.ContainsFunc(s.Ops, r.LeavesNode)) |
		path.SharedDeviceMemory.If(shared) | path.KernelOperation.If(moves)
}

// halves says which halves of a submission are put on a stream together.
type halves uint8

const (
	firstHalf halves = 1 << iota
	secondHalf
	// afterLastRun says that the stream gets to a first half only after the submission's last run, so its wait for that is over at once.
	afterLastRun
	bothHalves = firstHalf | secondHalf
)

// hasListFor reports whether a first half on a stream launches the submission's list.
func (s *submission) hasListFor(on *operation.Stream) bool {
	return on.IsCUDA() && s.list.Table() != nil && s.list.Table() == s.rank.Tables.Table(on.ContextID)
}

// kernelSteps says which steps of a submission that has a list are for kernels.
func (s *submission) kernelSteps(on *operation.Stream, which halves) devicepath.Steps {
	spins := s.rank.Device.Spins(&s.list, which == bothHalves)
	switch {
	// A first half alone may wait for another stream, which the many blocks of a list's launch must not do. For a request, whose
	// second half has few steps, a kernel is no quicker.
	case which == firstHalf, which == secondHalf && !s.Recorded,
		!spins && which&afterLastRun == 0, cuda.Stream(on.CUDA).Gating() != cuda.Ungated:
		return devicepath.Announcement
	case !spins:
		return devicepath.FirstHalf
	case which == secondHalf:
		return devicepath.All
	}
	return devicepath.AroundList
}

// deviceQueue returns the queue through which steps reach a stream if the device path's kernel takes any, or else nil.
func (s *submission) deviceQueue(stream *streams.Enqueued, on *operation.Stream, which halves) (*devicepath.Queue, error) {
	r := s.rank
	config := devicepath.QueueConfig{Stream: stream, Flags: s.Flags, Operations: len(s.Ops)}
	if s.hasListFor(on) {
		if config.Steps = s.kernelSteps(on, which); which&firstHalf != 0 {
			config.Table, config.List = s.list.Table(), &s.list
		} else if config.Steps == devicepath.All {
			config.Table = s.list.Table()
		}
	}
	if table, _ := r.tableOfConditional(on); table != nil {
		config.Table, config.Steps = table, devicepath.All
	}
	if config.Table == nil {
		return nil, nil
	}
	config.Heartbeat = shm.AddressOfWord(&r.Stager.Mailbox.Heartbeat)
	if _, err := r.Stager.Mailbox.Pin(on.Context, on.ContextID, config.Heartbeat, 1); err != nil {
		return nil, err
	}
	return devicepath.NewQueue(&config), nil
}

var errConditional = fault.New(fault.Unsupported, "the stream is capturing the body of a conditional graph node, where only the library's "+
	"kernel can wait, and that cannot be loaded while operations are pending: choose the GPU before joining, or make one call before capturing")

// tableOfConditional returns the table whose kernel takes all steps on a stream, if that captures the body of a conditional node.
func (r *Rank) tableOfConditional(on *operation.Stream) (*devicepath.Table, error) {
	graph, err := r.Tracker.GraphOf(on)
	if graph == nil || !graph.InConditionalNode {
		return nil, err
	}
	if table := r.Tables.Load(on.Context, on.ContextID); table != nil {
		return table, nil
	}
	return nil, errConditional
}

// DeviceMover returns the device path as the rank's queue sees it.
func DeviceMover(p *devicepath.Path) inflight.Mover { return deviceMover{p} }

type deviceMover struct{ *devicepath.Path }

// Stop ignores a rank's leaving in good order, after which its peers' operations go on.
func (m deviceMover) Stop(cause *fault.Error) {
	if cause != inflight.ErrFreed {
		m.Path.Stop()
	}
}
