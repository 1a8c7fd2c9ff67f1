package submit

import (
	"cmp"
	"sync"

	"github.com/commsvc/commsvc/internal/client/inflight"
	"github.com/commsvc/commsvc/internal/client/operation"
	"github.com/commsvc/commsvc/internal/client/staging"
	"github.com/commsvc/commsvc/internal/cuda"
	"github.com/commsvc/commsvc/internal/devicepath"
	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/internal/layout"
	"github.com/commsvc/commsvc/shm"
	"github.com/commsvc/commsvc/streams"
)

// submission is an inflight.Submission with what only its own call needs to know.
type submission struct {
	inflight.Submission
	rank *Rank
	// work is the first of the calls that have made the submission, or nil for a persistent operation.
	work    *Work
	refusal error // why it was not posted
	entered bool  // its queue, which the call must exit
	// needsWait says that the second half of a plain call is still to be done.
	needsWait bool
	// list is set if it is on the device path.
	list devicepath.List
}

var spareSubmissions = sync.Pool{New: func() any { return &submission{} }}

// Recycle implements inflight.Owner.
func (s *submission) Recycle() {
	for w := s.work; w != nil; {
		next := w.next
		spareWork.Put(w)
		w = next
	}
	spareSubmissions.Put(s)
}

// err returns the error of a call that has enqueued the submission's wait, or has waited for it.
func (s *submission) err() error {
	if s.refusal != nil {
		return s.refusal
	}
	return s.Err()
}

// post shares or stages the buffers, and posts the submission. `then` is as in inflight.Submission.Post.
func (s *submission) post(then func()) error {
	r := s.rank
	graph, err := r.Tracker.GraphOf(&s.On)
	if err == nil {
		err = r.Stager.Share(&s.Batch)
	}
	if err == nil && s.NeedsStaging {
		if err = s.Reserve(); err == nil {
			err = r.Stager.Map(&s.Batch)
		}
	}
	if err == nil {
		s.takeList()
	}
	if s.orderAfterHost() {
		defer r.Host.UnlockCollectives()
	}
	if err = s.Post(err, graph, then); err != nil && s.list.Table() != nil {
		r.Device.Return(&s.list)
	}
	s.needsWait = err == nil && !s.IsRequest && !s.Buffered
	return err
}

// start posts the submission, and does its first half or enqueues that.
func (s *submission) start() {
	if s.refusal = s.rank.Queue.Enter(); s.refusal != nil {
		return
	}
	switch s.entered = true; {
	case s.On.IsCUDA():
		s.startOnCUDA()
	case s.On.Host != nil:
		// Enqueued as it is posted, so that the order of posting is the order of the stream.
		s.refusal = s.post(func() { s.enqueueOnHost(s.On.Host, s.startInline) })
	default:
		if s.refusal = s.post(nil); s.refusal == nil {
			s.startInline()
		}
	}
}

// startOnCUDA also enqueues the second half, if nothing has to come in between.
func (s *submission) startOnCUDA() {
	// The sidecar expects a stream to reach submissions in the order in which they were posted.
	order := &s.rank.order[uint64(s.On.ID)>>1%uint64(len(s.rank.order))]
	order.Lock()
	defer order.Unlock()
	if _, err := s.rank.tableOfConditional(&s.On); err != nil {
		s.refusal = s.rank.History.Refuse(s.Ops[0].Name(), err)
		return
	}
	if s.refusal = s.post(nil); s.refusal != nil {
		return
	}
	which := firstHalf
	if s.Alone && s.needsWait && (s.Recorded || !s.DependsOnProcess()) {
		which, s.needsWait = bothHalves, false
		s.Flags.HoldsStream.Store(true)
	}
	err := s.enqueueOnCUDA(&s.On, which, func(q streams.Queue) {
		if s.firstHalf(q, s.IsRequest); which == bothHalves {
			s.secondHalf(q, false)
		} else {
			s.announce(q, 0)
		}
	})
	if err != nil {
		s.Orphan(err)
	} else if which == bothHalves {
		s.rank.Stager.PassOn(&s.Batch, &s.On)
	}
}

// await does the second half on the waiter: it enqueues that, or for a blocking waiter does it now.
func (s *submission) await() {
	if !s.IsRequest {
		s.Flags.HoldsStream.Store(true)
	}
	switch waiter := s.Waiter(); {
	case waiter.IsCUDA():
		steps := func(q streams.Queue) { s.secondHalf(q, s.IsRequest) }
		if s.StagesHostOutput {
			s.deliverInBackground()
			steps = s.awaitDelivery
		}
		if err := s.enqueueOnCUDA(waiter, secondHalf, steps); err != nil {
			s.Orphan(err)
		} else {
			s.rank.Stager.PassOn(&s.Batch, waiter)
		}
	case waiter.Host != nil:
		s.enqueueOnHost(waiter.Host, func() { s.finishInline(nil) })
		s.rank.Stager.PassOn(&s.Batch, waiter)
	default:
		s.finishInline(s.rank.Queue.FailOnInterrupt)
	}
}

// deliverInBackground copies a request's outputs into host memory once it is done, and then sets Delivered.
func (s *submission) deliverInBackground() {
	queue := s.rank.Queue
	queue.Retain()
	s.Retain()
	s.Flags.Delivered.Store(0)
	go func() {
		defer queue.Exit()
		defer s.Release()
		// A program may have a thousand such waits at once.
		var backoff shm.Backoff
		for backoff.Park = backoff.Nap; s.Flags.Done.Load() != layout.All; {
			s.Flags.Done.Pause(0, &backoff, shm.Tick)
		}
		q := s.inline(shm.Wait{})
		s.UnlessOrphaned(func() { s.takePieces(q) })
		if err := q.Flush(); err != nil {
			s.Fail(staging.CopyFailure(err))
			s.AwaitTelling()
		}
		s.Flags.Delivered.Store(1)
	}()
}

// enqueueOnCUDA puts steps on a CUDA stream. All are enqueued on the caller's thread: while a stream waits, the driver can
// block any other thread's call behind the application's.
func (s *submission) enqueueOnCUDA(on *operation.Stream, which halves, steps func(streams.Queue)) *fault.Error {
	s.rank.Tracker.AdmitWait()
	shift, err := s.PinFlags(on.Context, on.ContextID)
	if err == nil {
		var kernel *devicepath.Queue
		stream := on.CUDA.Enqueue(on.Context, shift)
		if kernel, err = s.deviceQueue(stream, on, which); kernel != nil {
			steps(kernel)
			kernel.Close()
		} else if err == nil {
			steps(stream)
		}
		err = cmp.Or(err, stream.Close())
	}
	if err != nil {
		return fault.New(fault.CUDA, "cannot enqueue on its stream: %v", err)
	}
	return nil
}

// PinFlags comes before a GPU takes any step of the submission. It returns what turns the address of a flag into the GPU's.
func (s *submission) PinFlags(ctx cuda.Context, contextID uint64) (shift uintptr, _ error) {
	s.askForPolling()
	return s.rank.Stager.Mailbox.Pin(ctx, contextID, s.Flags.Ready.Addr(), 1)
}

// askForPolling has the sidecar watch for a GPU's starts of recorded submissions. It watches any other from its posting.
func (s *submission) askForPolling() {
	// The sidecar reads the flag at each poll, so a write at each start would take its cache line away.
	if asked := &s.rank.Stager.Mailbox.GPUStarts; s.Recorded && !asked.Load() {
		asked.Store(true)
		s.rank.Doorbell.Ring()
	}
}

// enqueueOnHost runs f on a host stream, and keeps the submission and its mailbox until then.
func (s *submission) enqueueOnHost(stream *streams.Host, f func()) {
	queue := s.rank.Queue
	queue.Retain()
	s.Retain()
	stream.Enqueue(func() {
		defer queue.Exit()
		defer s.Release()
		f()
	})
}

// inline returns the queue that takes steps on the calling goroutine.
func (s *submission) inline(wait shm.Wait) *streams.Inline {
	return &streams.Inline{Doorbell: s.rank.Doorbell, Waits: wait}
}

func (s *submission) startInline() {
	q := s.inline(shm.Wait{})
	if s.firstHalf(q, false); s.StagesDevice() {
		s.announce(q, 0)
	}
	if err := q.Flush(); err != nil {
		s.Fail(staging.CopyFailure(err))
		s.Flags.Ready.Store(layout.All)
	}
}

func (s *submission) finishInline(onTick shm.OnTick) {
	q := s.inline(shm.Wait{Pace: s.rank.Pace, OnTick: onTick})
	s.secondHalf(q, s.IsRequest)
	if err := q.Flush(); err != nil {
		s.Fail(staging.CopyFailure(err))
		s.AwaitTelling()
		s.Flags.Passed.Store(1)
	}
	s.Retire()
}
