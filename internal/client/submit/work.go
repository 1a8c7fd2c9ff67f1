// Package submit starts the calls that have been checked, and waits for them. It puts the two halves of each submission on
// their streams, whatever kind those are, and keeps package inflight informed.
//
//	work.go        a call, and the choice of its path
//	hostpath.go    the calls that take the host path
//	devicepath.go  the submissions that take the device path
//	group.go       the order in which a group's submissions take their steps
//	submission.go  how steps reach each kind of stream
//	steps.go       the steps themselves
//	requests.go    waits for requests
//	persistent.go  starts and waits of persistent operations
//	persistent_host.go  those of them that take the host path
//	synchronize.go the wait for a stream
//
// Rank.order and the host path's locks may be held while blocked. They come before the locks of other packages.
package submit

import (
	"slices"
	"sync"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/collectives/path"
	"github.com/commsvc/commsvc/internal/client/history"
	"github.com/commsvc/commsvc/internal/client/inflight"
	"github.com/commsvc/commsvc/internal/client/operation"
	"github.com/commsvc/commsvc/internal/client/program"
	"github.com/commsvc/commsvc/internal/client/staging"
	"github.com/commsvc/commsvc/internal/devicepath"
	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/internal/hostpath"
	"github.com/commsvc/commsvc/shm"
	"github.com/commsvc/commsvc/streams"
)

// Rank is what it takes to submit the operations of a rank that has joined. Its fields are constant.
type Rank struct {
	Env      *program.Env
	Tracker  *inflight.Tracker
	Queue    *inflight.Queue
	History  *history.History
	Stager   *staging.Stager
	Host     *hostpath.Path
	Device   *devicepath.Path
	Tables   *devicepath.Process
	Doorbell streams.Doorbell
	// Pace is that of a wait for the sidecar.
	Pace shm.Pace
	// FastPaths says that the user's settings allow them.
	FastPaths bool
	// PlainLaunches says that no debugging aid makes a launch wait, or checks its kernel.
	PlainLaunches bool
	// HasEndpoints says that the process has other ranks of the communicator.
	HasEndpoints bool
	// LeavesNode reports whether an operation's data may go to or come from another node. It is nil if all ranks are on one.
	LeavesNode func(*operation.Operation) bool

	// order has a lock for each CUDA stream, though streams may share one.
	order [32]sync.Mutex
}

// Work is a call that has been checked, and has not started. Run it, or add it to a Group.
type Work struct {
	// Ops is empty if the call's only peer is the null one.
	Ops []*operation.Operation
	On  operation.Stream
	// Pending has some operations of the call before this one in its group.
	Pending []*operation.Operation
	// Status holds what is known without the operations.
	Status operation.Status
	// OnStatus, if set, is given the status of a blocking call before Run or Group.End returns.
	OnStatus func(operation.Status)
	// These go around a blocking call, if they are set. Prelude comes before anything in its group starts. Sequel is
	// given the call's error, and returns the final one.
	Prelude func()
	Sequel  func(error) error
	// Given is the call as it was made, if the host path may be asked to repeat it.
	Given hostpath.Given

	rank       *Rank
	request    *Request
	submission *submission // once its group has ended

	// room has the operations that the work has had in any of its uses, so that they are recycled too. Ops is its start.
	room []*operation.Operation
	// next is the following work that shares its submission.
	next *Work
}

// mostRoom bounds what recycled work keeps. A halo exchange with all 26 neighbors of a cell fits.
const mostRoom = 64

var spareWork = sync.Pool{New: func() any { return &Work{} }}

// NewWork returns a call on a stream that has no operations yet.
func (r *Rank) NewWork(stream streams.Stream) (w *Work, err error) {
	w = spareWork.Get().(*Work)
	room := w.room
	if len(room) > mostRoom {
		room = nil
	}
	*w = Work{}
	w.rank, w.Status, w.room = r, operation.EmptyStatus(), room
	if next, inGroup := stream.(*groupStream); inGroup {
		const mostPending = 2 // each costs a search for every buffer of this call
		w.Pending = next.previous.Ops[:min(len(next.previous.Ops), mostPending)]
		if next.isUnchanged() {
			w.On = next.previous.On
			return w, nil
		}
		stream = next.CUDA
	}
	w.On, err = operation.Identify(stream)
	return w, err
}

// Add gives the work another operation, which is blank.
func (w *Work) Add() *operation.Operation {
	n := len(w.Ops)
	if n == len(w.room) {
		w.room = append(w.room, &operation.Operation{})
	} else {
		*w.room[n] = operation.Operation{}
	}
	w.Ops = w.room[:n+1]
	return w.room[n]
}

// Blocks reports whether the caller will wait for the work.
func (w *Work) Blocks() bool { return w.On.Blocking() && w.request == nil }

// Run starts the work on its own, and waits for it if it blocks. The work must not be used again.
func (w *Work) Run() error {
	if chosen, _ := path.Choose(w.facts(true)); chosen == path.Host {
		if done, err := w.runOnHost(); done {
			return err
		}
	}
	return w.Submit()
}

// Submit is Run without the host path.
func (w *Work) Submit() error { return run([]*Work{w}) }

// facts describes a call, for the choice of its path. `alone` says that it is in no group.
func (w *Work) facts(alone bool) path.Facts {
	return w.rank.facts(w.Ops)&^path.RegularOperation.If(w.Sequel != nil && !alone || w.Prelude != nil) |
		path.NoStream.If(w.On.Blocking()) | path.PartlyLocalOrEager.If(alone && w.Blocks() && len(w.Ops) == 1 && maySpanNodes(w.Ops[0])) |
		path.OwnThread.If(!w.rank.HasEndpoints || alone && w.Blocks() || len(w.Ops) > 0 && w.Ops[0].IsMessage())
}

func maySpanNodes(o *operation.Operation) bool {
	return hostpath.SpansNodes(&o.Call) && o.Buffers[collectives.Send].Layout.Dense() && o.Buffers[collectives.Recv].Layout.Dense()
}

// facts returns those that do not depend on how the operations are called.
func (r *Rank) facts(ops []*operation.Operation) path.Facts {
	every := (path.HostMemory | path.PackableOnHost | path.RegularOperation).If(len(ops) > 0)
	for _, o := range ops {
		every &= path.HostMemory.If(o.Buffers[collectives.Send].OnHost() && o.Buffers[collectives.Recv].OnHost()) |
			path.PackableOnHost.If(o.IsMessage() || hostpath.TakesShape(&o.Buffers[collectives.Send].Buffer) && hostpath.TakesShape(&o.Buffers[collectives.Recv].Buffer)) |
			path.RegularOperation.If(isRegular(o))
	}
	return every | path.FastPathsOn.If(r.FastPaths) | path.HostAreaOpen.If(r.Host.Usable()) |
		path.PartlyLocalOrEager.If(r.LeavesNode == nil || slices.ContainsFunc(ops, r.isLocalOrEager))
}

func (r *Rank) isLocalOrEager(o *operation.Operation) bool {
	return !r.LeavesNode(o) || o.IsMessage() && hostpath.CrossesNodes(&o.Message)
}

func isRegular(o *operation.Operation) bool {
	if o.IsMessage() {
		return o.IsTwoSided()
	}
	return o.Call.Kind.Derives() || o.Call.Kind <= collectives.ReduceScatterv && (!o.Call.Kind.Reduces() || o.Call.Op != collectives.PremulSum)
}

// result returns the status of work whose submission has retired or failed, or that had none.
func (w *Work) result() operation.Status {
	status := w.Status
	if w.submission == nil {
		return status
	}
	// A send that returns early may still be in flight.
	if status.Err = w.submission.err(); status.Err != nil || w.submission.Buffered {
		return status
	}
	for _, o := range w.Ops {
		if !o.IsMessage() {
			continue
		}
		o.Report(&status)
		if cause := o.Truncation(); cause != nil {
			status.Err = fault.New(cause.Code, "%v, %s: %s", w.rank.History, o.Label(), cause.Text)
		}
	}
	return status
}
