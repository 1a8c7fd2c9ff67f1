// Package client is a rank's side of commsvc. It checks the arguments of calls, joins and derives communicators, and has the
// handles that programs use. Its sub-packages do the rest, each with its own state and lock:
//
//	program    the host program's environment and threads
//	operation  the plain data that all others share
//	link       the connection to the sidecar
//	staging    sharing buffers, or copying those that cannot be shared
//	history    a rank's name, timeout, sequence numbers and statistics
//	inflight   the state machine of every submission, and what a failure does to streams
//	submit     the steps that a call puts on its stream
//
// A package may call those above it in this list while it holds its lock, and never those below.
package client

import (
	"sync"
	"sync/atomic"

	"github.com/commsvc/commsvc/internal/client/history"
	"github.com/commsvc/commsvc/internal/client/inflight"
	"github.com/commsvc/commsvc/internal/client/inflight/failure"
	"github.com/commsvc/commsvc/internal/client/link"
	"github.com/commsvc/commsvc/internal/client/operation"
	"github.com/commsvc/commsvc/internal/client/program"
	"github.com/commsvc/commsvc/internal/client/staging"
	"github.com/commsvc/commsvc/internal/client/submit"
	"github.com/commsvc/commsvc/internal/devicepath"
	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/ipc"
	"github.com/commsvc/commsvc/shm"
	"github.com/commsvc/commsvc/streams"
)

// The types of the sub-packages that the client's users need.
type (
	// Env is how the client reaches the program that hosts it.
	Env = program.Env
	// Work is a call that has been checked, and has not started.
	Work = submit.Work
	// Request stands for work that holds back neither its stream nor its caller.
	Request = submit.Request
	// Status is commsvc_status_t.
	Status = operation.Status
	// Path is commsvc_path_t.
	Path = operation.Path
	// Stats is commsvc_stats_t.
	Stats = history.Stats
	// OnFailure says what a rank's failed operations do with their streams.
	OnFailure = failure.Policy
)

// The values of a Path's fields, and of OnFailure, as in commsvc.h.
const (
	PathDirect    = operation.PathDirect
	PathStaged    = operation.PathStaged
	OnCPU         = operation.OnCPU
	OnGPU         = operation.OnGPU
	Hold          = failure.Hold
	Release       = failure.Release
	HoldUntilFree = failure.HoldUntilFree
)

// GoEnv returns the Env of a Go program whose sidecar is the given commsvc program.
func GoEnv(command string) Env { return program.GoEnv(command) }

// EmptyStatus is that of anything but a receive or a probe.
func EmptyStatus() Status { return operation.EmptyStatus() }

// Process holds what the ranks of one process share.
type Process struct {
	env        Env
	heap       ipc.Heap
	mailboxes  *staging.Mailboxes
	workspaces *staging.Workspaces
	tracker    *inflight.Tracker
	connector  *link.Connector
	device     *devicepath.Process
	spares     spares
	// frees counts the calls of Free, after which an address may stand for other memory.
	frees atomic.Uint64

	mu sync.Mutex
	// joins has the joins that AbortJoins can end, with the names that the application has given them.
	joins       map[*Comm]string
	worldAborts int // how often commsvc_init has been told to stop
	world       *worldRendezvous
}

// NewProcess returns the client for this process. There should be only one.
func NewProcess(env Env) *Process {
	p := &Process{env: env, heap: ipc.Heap{Store: shm.Store{Label: "memory"}}, mailboxes: staging.NewMailboxes(), joins: map[*Comm]string{}}
	p.tracker = inflight.NewTracker(&p.env)
	p.device = devicepath.NewProcess(p.tracker)
	p.connector = link.NewConnector(&p.env, &p.heap, p.device, p.tracker)
	p.workspaces = staging.NewWorkspaces(p.connector.Withdraw)
	return p
}

// Exiting says that the process is about to exit successfully. If it returns false, the program has never been told of a
// failure, and must exit with an error instead.
func (p *Process) Exiting() (succeeds bool) { return p.tracker.Exiting() }

// Synchronize waits for a stream's work, and returns the first error of its operations since the last call. `finished` is
// false if the stream may still have work.
func (p *Process) Synchronize(stream streams.Stream) (finished bool, _ error) {
	return submit.Synchronize(p.tracker, p.device, stream)
}

// Wait makes a stream, or the caller, wait for requests, of which any may be nil. If it has completed them it returns a
// status for each, though that says little unless it has blocked, and the first error.
func (p *Process) Wait(requests []*Request, stream streams.Stream) ([]Status, error) {
	statuses := make([]Status, len(requests))
	completed, err := p.WaitInto(requests, statuses, stream)
	if !completed {
		return nil, err
	}
	return statuses, err
}

// WaitInto is Wait for a caller that has room for the statuses, or passes nil.
func (p *Process) WaitInto(requests []*Request, statuses []Status, stream streams.Stream) (completed bool, _ error) {
	waiter, err := operation.Identify(stream)
	if err != nil {
		return false, fault.From(err, fault.Arg)
	}
	return submit.Wait(p.tracker, requests, statuses, &waiter)
}

// WaitAny blocks until one of the requests is done, and completes it. The index is -1 if it has completed none.
func (p *Process) WaitAny(requests []*Request) (index int, _ Status, _ error) {
	return submit.WaitAny(p.tracker, requests)
}

// IsDone reports whether a wait for the request would return at once.
func (p *Process) IsDone(r *Request) bool { return r.IsDone() }

// Test completes a request, which may be nil, if it is done.
func (p *Process) Test(r *Request) (done bool, _ Status, _ error) { return submit.Test(r) }
