package submit

import (
	"cmp"
	"slices"
	"sync"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/client/inflight"
	"github.com/commsvc/commsvc/internal/client/operation"
	"github.com/commsvc/commsvc/internal/client/program"
	"github.com/commsvc/commsvc/internal/hostpath"
	"github.com/commsvc/commsvc/shm"
)

// hostPart is an operation of a request that has started on the host path. If that hands it over, its Submission is a
// Request at the sidecar.
type hostPart struct {
	hostpath.Request
	elementBytes uint64
	// collective is kept for the part's next Collective.
	collective *hostpath.Collective
}

// handedOver returns the request that has taken the part's place, or nil.
func (p *hostPart) handedOver() *Request {
	if p.State() != hostpath.HandedOver {
		return nil
	}
	return p.Submission.(*Request)
}

// spareRequests has the memory for calls that block.
var spareRequests = sync.Pool{New: func() any { return &Request{} }}

// reset gives a request that is not in use so many parts on a rank's host path, which the caller must fill in.
func (r *Request) reset(rank *Rank, parts int) {
	if r.rank = rank; cap(r.parts) < parts {
		r.parts = make([]hostPart, parts)
	}
	r.parts = r.parts[:parts]
}

// BlankEnd readies a request that is new or has been recycled for StartOnHost, and returns the end to fill in.
func (r *Rank) BlankEnd(request *Request, elementBytes uint64) *hostpath.End {
	request.reset(r, 1)
	p := &request.parts[0]
	p.Collective, p.WithGaps, p.elementBytes, p.Pairing, p.Eligible, p.Blocks = nil, nil, elementBytes, 0, false, false
	return &p.End
}

// StartOnHost begins a send or a receive as a request, if the host path takes it. Otherwise it has no effect.
func (r *Rank) StartOnHost(request *Request) (started bool, _ error) {
	p := &request.parts[0]
	if p.Verb == collectives.Receives {
		r.retireReceives(p.Peer)
	}
	if started = r.Host.Start(&p.Request); started && p.State() == hostpath.Failed {
		return true, request.hostErr()
	}
	return started, nil
}

// Recycle makes a request that has been completed, or never started, as good as new.
func (r *Request) Recycle() {
	parts := r.parts
	// The sidecar has had at most a copy of work that has started on the host path.
	if r.work != nil && len(parts) > 0 {
		spareWork.Put(r.work)
	}
	for i := range parts {
		parts[i].Submission = nil
	}
	*r = Request{}
	r.parts = parts[:0]
}

// retireReceives retires the receives that the sidecar has finished, which would send a new one from a source there too.
func (r *Rank) retireReceives(source int32) {
	if r.Host.ReceivesAtSidecar(source) {
		r.Queue.RetireOldest()
	}
}

// hostErr returns the error of a request that has failed on the host path so far.
func (r *Request) hostErr() error {
	for i := range r.parts {
		if p := &r.parts[i]; p.State() == hostpath.Failed {
			return r.rank.Queue.Report(p.Label())
		}
	}
	return nil
}

// PassOnHost does a blocking send or receive, if the host path takes it. Otherwise it has no effect, and an end that is
// Eligible must go to the sidecar. The status must be zero or empty.
func (r *Rank) PassOnHost(e *hostpath.End, elementBytes uint64, status *operation.Status) (done bool) {
	var err error
	if e.Blocks, status.Source, status.Tag = true, collectives.AnySource, collectives.AnyTag; e.Verb == collectives.Receives {
		var found collectives.Message
		if done, err = r.Host.ReceiveAtOnce(e, &found); done && err == nil {
			setFound(status, &found, elementBytes)
		}
	} else {
		done, err = r.Host.SendAtOnce(e)
	}
	if status.Err = err; done {
		return true
	}
	request := spareRequests.Get().(*Request)
	*r.BlankEnd(request, elementBytes) = *e
	if done, _ = r.StartOnHost(request); done {
		request.block(status)
	}
	e.Eligible = request.parts[0].Eligible
	spareRequests.Put(request)
	return done
}

// startOnHost starts operations for which the host path has been chosen. Only those that are recorded have their numbers.
func (r *Request) startOnHost(rank *Rank, ops []*operation.Operation) {
	r.reset(rank, len(ops))
	for i, o := range ops {
		p := &r.parts[i]
		if p.End, p.Collective, p.elementBytes = endOf(o), nil, o.ElementBytes; !o.IsMessage() {
			if p.collective == nil {
				p.collective = &hostpath.Collective{}
			}
			p.Collective, *p.collective = p.collective, hostpath.Collective{Call: o.Call, Buffers: buffersOf(o), IsRun: o.Sequence != 0}
			rank.Host.StartCollective(&p.Request)
			continue
		}
		if p.Verb == collectives.Receives {
			rank.retireReceives(p.Peer)
		}
		rank.Host.Start(&p.Request)
	}
}

func endOf(o *operation.Operation) hostpath.End {
	b := &o.Buffers[o.Message.Verb.Side()].Buffer
	end := hostpath.End{Message: o.Message, Addr: b.Addr, Sequence: o.Sequence, Pairing: o.Pairing, Eligible: true}
	if !b.Layout.Dense() {
		end.WithGaps = b
	}
	return end
}

func buffersOf(o *operation.Operation) [2]*collectives.Buffer {
	return [2]*collectives.Buffer{&o.Buffers[collectives.Send].Buffer, &o.Buffers[collectives.Recv].Buffer}
}

// awaitHost returns when the host path has finished or handed over all parts of a request, which may be nil. It reports
// whether all are Done, so that completing the request would only give its status.
func (r *Request) awaitHost() (succeeded bool) {
	if r == nil {
		return true
	}
	succeeded = r.onHost()
	for i := range r.parts {
		p := &r.parts[i]
		if !p.Over() {
			r.rank.Host.Wait(&p.Request)
		}
		succeeded = succeeded && p.State() == hostpath.Done
	}
	return succeeded
}

// settle finishes or hands over all parts of a request, which may be nil, without waiting for any peer's call.
func (r *Request) settle() {
	for i := 0; r != nil && i < len(r.parts); i++ {
		r.rank.Host.Settle(&r.parts[i].Request)
	}
}

// awaitAnyOnHost waits until one of some requests is done, and reports whether one is. Otherwise the host path has none of
// them left.
func awaitAnyOnHost(requests []*Request, anyDone func() bool) bool {
	// If all are lone messages of one rank, its host path can sleep until one is over.
	var rank *Rank
	onHost, alike := false, true
	for _, r := range requests {
		if r != nil {
			rank, onHost = cmp.Or(rank, r.rank), onHost || len(r.parts) > 0
			alike = alike && r.rank == rank && len(r.parts) == 1 && r.parts[0].Collective == nil && !r.parts[0].Over()
		}
	}
	anyOver := func() bool {
		return slices.ContainsFunc(requests, func(r *Request) bool { return r != nil && r.parts[0].Over() })
	}
	if !onHost {
		return false
	}
	if (!alike || rank.Host.WaitUntil(anyOver)) && (shm.Wait{Limit: hostpath.Patience}).Until(anyDone) == nil {
		return true
	}
	for _, r := range requests {
		r.settle()
	}
	return false
}

// block is the wait of a blocking call, which an interrupt fails.
func (r *Request) block(status *operation.Status) {
	if !r.awaitHost() {
		for s := range r.submissions {
			for s.Request().Await(s.rank.Pace) != nil {
				r.rank.Queue.Fail(program.ErrInterrupted)
			}
		}
	}
	r.complete(status)
}

// report completes a part whose state is final, and adds what has become of it to a status.
func (p *hostPart) report(rank *Rank, s *operation.Status) {
	switch p.State() {
	case hostpath.Cancelled:
		s.Cancelled = true
	case hostpath.Failed:
		s.Err = cmp.Or(s.Err, rank.Queue.Report(p.Label()))
	case hostpath.HandedOver:
		var its operation.Status
		p.handedOver().complete(&its)
		if s.Cancelled, s.Err = s.Cancelled || its.Cancelled, cmp.Or(s.Err, its.Err); its.Found() {
			s.Source, s.Tag, s.Type, s.Bytes, s.Count = its.Source, its.Tag, its.Type, its.Bytes, its.Bytes/max(p.elementBytes, 1)
		}
	default:
		if p.Verb == collectives.Receives && p.Tag != collectives.NeighborTag {
			setFound(s, &p.Found, p.elementBytes)
		}
	}
}

func setFound(s *operation.Status, found *collectives.Message, elementBytes uint64) {
	s.Source, s.Tag, s.Type, s.Bytes, s.Count = int(found.Peer), int(found.Tag), found.Type, found.Bytes, found.Bytes/max(elementBytes, 1)
}

// runOnHost is Run for work for which the host path has been chosen. Unless it is done, it has had no effect.
func (w *Work) runOnHost() (done bool, err error) {
	switch o := w.Ops[0]; {
	case o.Message.Verb > collectives.Receives:
		w.rank.retireReceives(o.Message.Peer)
		o.Outcome.Found, done = w.rank.Host.Probe(o.Message)
		o.Report(&w.Status)
	case w.Blocks() && len(w.Ops) == 1 && o.IsMessage() && !o.InNeighborhood() && w.Status == operation.EmptyStatus():
		end := endOf(o)
		done = w.rank.PassOnHost(&end, o.ElementBytes, &w.Status)
		err = w.Status.Err
	case w.Blocks() && !o.IsMessage():
		done, err = w.rank.Host.Run(&hostpath.Collective{Call: o.Call, Buffers: buffersOf(o), Given: w.Given}, &o.Sequence)
		if done && w.Sequel != nil {
			err = w.Sequel(err)
		}
	default:
		return true, runOnHost([]*Work{w})
	}
	if done {
		if w.Status.Err = err; w.OnStatus != nil {
			w.OnStatus(w.Status)
		}
		spareWork.Put(w)
	}
	return done, err
}

// runOnHost is run for calls for which the host path has been chosen, or that have no operation.
func runOnHost(works []*Work) (first error) {
	var room [4]*Request
	requests := room[:0]
	for _, w := range works {
		r := w.request
		if r == nil {
			r = spareRequests.Get().(*Request)
			r.work = w
		}
		r.startOnHost(w.rank, w.Ops)
		requests = append(requests, r)
	}
	for i, w := range works {
		r := requests[i]
		if w.request != nil {
			first = cmp.Or(first, r.hostErr())
			r.unstarted.Store(false)
			continue
		}
		var status operation.Status
		if r.block(&status); w.OnStatus != nil {
			w.OnStatus(status)
		}
		first, r.work = cmp.Or(first, status.Err), nil
		spareRequests.Put(r)
		spareWork.Put(w)
	}
	return first
}

// HandOver posts work whose one operation the host path has numbered and then given up. It takes no error, and returns nil
// if the communicator has failed or been freed.
func (w *Work) HandOver() *Request {
	request := &Request{work: w}
	w.request, w.Ops[0].HandedOver = request, true
	all := fuse([]*Work{w}, nil)
	defer finish(all)
	all[0].Alone = true
	if all[0].start(); all[0].refusal != nil {
		return nil
	}
	return request
}

// AwaitHandedOver implements hostpath.Owner's Await.
func (r *Rank) AwaitHandedOver(part *hostpath.Request) error {
	request := Request{rank: r, parts: []hostPart{{Request: *part}}}
	var status operation.Status
	request.block(&status)
	return status.Err
}

// orderAfterHost makes the host path's operations precede a submission that is about to be posted. If it returns true, the
// caller must call UnlockCollectives after posting.
func (s *submission) orderAfterHost() (locked bool) {
	if s.Ops[0].HandedOver {
		return false
	}
	for _, o := range s.Ops {
		if o.IsMessage() && !s.Recorded {
			s.rank.Host.Yield(&o.Message)
		}
	}
	if locked = slices.ContainsFunc(s.Ops, func(o *operation.Operation) bool { return !o.IsMessage() }); locked {
		s.rank.Host.LockCollectives()
	}
	return locked
}

// HostMover returns the host path as the rank's queue sees it.
func HostMover(p *hostpath.Path) inflight.Mover { return hostMover{p} }

type hostMover struct{ *hostpath.Path }

// isRecordedMessage tells a recorded message from one of its runs.
func isRecordedMessage(o *operation.Operation) bool { return o.Pairing != 0 && !o.HandedOver }

func (m hostMover) Posted(o *operation.Operation) {
	if !isRecordedMessage(o) {
		m.Path.Posted(&o.Description)
	}
}

func (m hostMover) Retired(o *operation.Operation) {
	if !isRecordedMessage(o) {
		m.Path.Retired(&o.Description)
	}
}

func (m hostMover) Touches(o *operation.Operation) bool { return m.Path.Touches(&o.Description) }
