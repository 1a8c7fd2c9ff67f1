package submit

import (
	"cmp"
	"slices"
	"sync/atomic"

	"github.com/commsvc/commsvc/internal/client/inflight"
	"github.com/commsvc/commsvc/internal/client/inflight/failure"
	"github.com/commsvc/commsvc/internal/client/operation"
	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/shm"
)

// Request stands for work that holds back neither its stream nor its caller. The zero Request is a send that the host path
// has done at once.
type Request struct {
	// work is nil if the request has started on the host path at once.
	work *Work
	// parts has the operations, if they have started on the host path of rank.
	parts []hostPart
	rank  *Rank
	// unstarted is set until the request's group has ended.
	unstarted atomic.Bool
	// taken is set while a call waits for the request or tests it, and for good once that call has completed it.
	taken atomic.Bool
}

func (r *Request) onHost() bool { return r.work == nil || len(r.parts) > 0 }

// Detach makes the work an `i` form. The request can be used once the work has started.
func (w *Work) Detach() *Request { return w.DetachAs(&Request{}) }

// DetachAs is Detach with a request that is new or has been recycled.
func (w *Work) DetachAs(r *Request) *Request {
	w.request, r.work = r, w
	r.unstarted.Store(true)
	return r
}

var (
	errUnstarted    = fault.New(fault.Arg, "the request has not started, because its group has not ended")
	errOtherCapture = fault.New(fault.Arg, "a request and its wait must be on streams of the same capture, or both outside any")
	errTaken        = fault.New(fault.Arg, "the request is given twice, or another call is waiting for it or has completed it")
)

// take reserves the requests that are not nil: all, or none. Their waiter must be in the capture that each was made in, or 0.
func take(requests []*Request, capture uint64) error {
	for i, r := range requests {
		var err error
		switch {
		case r == nil:
		case r.unstarted.Load():
			err = errUnstarted
		case capture != 0 && r.onHost(), r.posted() != nil && r.work.On.Capture.ID != capture:
			err = errOtherCapture
		case !r.taken.CompareAndSwap(false, true):
			err = errTaken
		}
		if err != nil {
			giveUp(requests[:i])
			return err
		}
	}
	return nil
}

func giveUp(requests []*Request) {
	for _, r := range requests {
		if r != nil {
			r.taken.Store(false)
		}
	}
}

// posted returns the submission of a request, which may be nil; or nil if it was never posted as a whole.
func (r *Request) posted() *submission {
	if r == nil || r.work == nil || r.work.submission == nil || r.work.submission.refusal != nil {
		return nil
	}
	return r.work.submission
}

// submissions yields what the sidecar has of a request, which may be nil.
func (r *Request) submissions(yield func(*submission) bool) {
	if s := r.posted(); s != nil {
		yield(s)
		return
	}
	for i := 0; r != nil && i < len(r.parts); i++ {
		if other := r.parts[i].handedOver(); other != nil && !yield(other.posted()) {
			return
		}
	}
}

// complete gives the status of a request that is done, or nil.
func (r *Request) complete(status *operation.Status) {
	if *status = operation.EmptyStatus(); r == nil {
		return
	}
	if s := r.posted(); s != nil {
		s.Collect()
	}
	if r.work != nil {
		*status = r.work.result()
	}
	for i := range r.parts {
		r.parts[i].report(r.rank, status)
	}
}

// Collect implements inflight.Owner. If another waiter does the second half, it waits for that.
func (s *submission) Collect() {
	_ = shm.Wait{}.Until(func() bool {
		over, attached := s.Request().AttachCaller()
		if attached {
			s.finishInline(nil)
			s.rank.Queue.Exit()
			over, _ = s.Request().AttachCaller()
		}
		return over
	})
}

// Wait makes a stream, or the caller, wait for requests, of which any may be nil. If it has completed them it returns the
// first error, and gives each a status unless `statuses` is nil, though those say little unless it has blocked.
func Wait(tracker *inflight.Tracker, requests []*Request, statuses []operation.Status, waiter *operation.Stream) (completed bool, err error) {
	if err := take(requests, waiter.Capture.ID); err != nil {
		return false, err
	}
	if !waiter.Blocking() {
		return true, waitOnStream(tracker, requests, waiter)
	}
	succeeded := true
	for _, r := range requests {
		succeeded = r.awaitHost() && succeeded
	}
	if succeeded && statuses == nil {
		return true, nil
	}
	if err := awaitSidecar(requests); err != nil {
		giveUp(requests)
		return false, err
	}
	var ignored operation.Status
	for i, r := range requests {
		status := &ignored
		if statuses != nil {
			status = &statuses[i]
		}
		if r.complete(status); err == nil {
			err = status.Err
		}
	}
	return true, err
}

// awaitSidecar returns an error if it is interrupted.
func awaitSidecar(requests []*Request) error {
	// Small sends end first, and other requests mostly in order. So this sleeps once rather than once for each.
	for _, smallSends := range [...]bool{false, true} {
		for _, r := range slices.Backward(requests) {
			for s := range r.submissions {
				if s.Ops[len(s.Ops)-1].Message.Eager() != smallSends {
					continue
				}
				if err := s.Request().Await(s.rank.Pace); err != nil {
					return err
				}
			}
		}
	}
	return nil
}

func waitOnStream(tracker *inflight.Tracker, requests []*Request, waiter *operation.Stream) (err error) {
	var all, waited []*submission
	var firstTruncation *failure.Failure
	// A stream can wait only for what the sidecar has.
	for _, r := range requests {
		r.settle()
		all = slices.AppendSeq(all, r.submissions)
	}
	for _, s := range all {
		attached, truncation := s.Request().AttachStream(waiter)
		if firstTruncation = cmp.Or(firstTruncation, truncation); attached {
			defer s.rank.Queue.Exit()
			waited = append(waited, s)
		} else {
			s.Collect()
		}
	}
	awaitAll(waited)
	for _, r := range requests {
		if r == nil {
			continue
		}
		if err = cmp.Or(err, r.hostErr()); r.work != nil && r.work.submission != nil {
			err = cmp.Or(err, r.work.submission.refusal)
		}
		for s := range r.submissions {
			err = cmp.Or(err, s.err())
		}
	}
	return cmp.Or(err, tracker.Report(firstTruncation))
}

// WaitAny blocks until one of the requests is done, and completes it. The index is -1 if it has completed none: after an
// error, or if all are nil.
func WaitAny(tracker *inflight.Tracker, requests []*Request) (index int, status operation.Status, err error) {
	if !slices.ContainsFunc(requests, func(r *Request) bool { return r != nil }) {
		return -1, operation.EmptyStatus(), nil
	}
	if err := take(requests, 0); err != nil {
		return -1, operation.EmptyStatus(), err
	}
	anyDone := func() bool {
		index = slices.IndexFunc(requests, func(r *Request) bool { return r != nil && r.isDone(false) })
		return index >= 0
	}
	if !anyDone() && !awaitAnyOnHost(requests, anyDone) {
		for pending := make([]*inflight.Submission, len(requests)); !anyDone(); {
			for i, r := range requests {
				// Of a request with two submissions, any that is not done will do.
				for s := range r.submissions {
					if pending[i] == nil || !s.Request().IsDone(false) {
						pending[i] = &s.Submission
					}
				}
			}
			if _, err = tracker.AwaitAny(pending); err != nil {
				giveUp(requests)
				return -1, operation.EmptyStatus(), err
			}
		}
	}
	giveUp(requests[:index])
	giveUp(requests[index+1:])
	requests[index].complete(&status)
	return index, status, status.Err
}

// IsDone reports whether a wait for the request would return at once.
func (r *Request) IsDone() bool { return !r.unstarted.Load() && r.isDone(false) }

// isDone advances the host path. `polls` is as in inflight.Request.IsDone.
func (r *Request) isDone(polls bool) bool {
	done := true
	for i := range r.parts {
		done = r.rank.Host.Test(&r.parts[i].Request) && done
	}
	for s := range r.submissions {
		done = s.Request().IsDone(polls) && done
	}
	return done
}

// Test completes a request, which may be nil, if it is done.
func Test(r *Request) (done bool, status operation.Status, _ error) {
	if err := take([]*Request{r}, 0); err != nil {
		return false, operation.EmptyStatus(), err
	}
	if r != nil && !r.isDone(true) {
		r.taken.Store(false)
		return false, operation.EmptyStatus(), nil
	}
	r.complete(&status)
	return true, status, status.Err
}

// Cancel takes back a send or a receive, or asks the sidecar to.
func (r *Request) Cancel() error {
	if r.unstarted.Load() {
		return errUnstarted
	}
	if w := r.work; w != nil && (len(w.Ops) > 1 || len(w.Ops) == 1 && (!w.Ops[0].IsTwoSided() || w.Ops[0].InNeighborhood() || w.On.Capture.Active())) {
		return fault.New(fault.Arg, "only a send or a receive can be cancelled, and not one that has been captured")
	}
	for i := range r.parts {
		r.rank.Host.Cancel(&r.parts[i].Request)
	}
	for s := range r.submissions {
		s.Request().Cancel()
	}
	return nil
}
