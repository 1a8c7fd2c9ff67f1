package submit

// These are all the steps of a submission. They are the same on every kind of stream, and use only constant values, so a
// graph can replay them. A submission that runs once omits those that ready it for another run, which are in brackets:
//
//	first half   [wait for Passed; clear it]; stage inputs; set Ready; [ring the slot's Doorbell]
//	second half  wait for Done; stage outputs; [clear Done]; set Passed
//
// A wait is *shown* where it does not follow from Ready. A flag then tells the sidecar that the operation's clock runs, and
// lets the monitor see a wait that the application itself has made endless.

import (
	"slices"

	"github.com/commsvc/commsvc/internal/client/operation"
	"github.com/commsvc/commsvc/internal/devicepath"
	"github.com/commsvc/commsvc/internal/layout"
	"github.com/commsvc/commsvc/streams"
)

func (s *submission) firstHalf(q streams.Queue, showsWait bool) {
	f := s.Flags
	if s.Recorded {
		if showsWait {
			q.Post(&f.Starting, 1)
		}
		if q.Wait(&f.Passed, 1); showsWait {
			q.Post(&f.Starting, 0)
		}
		q.Post(&f.Passed, 0)
	}
	if s.offerPiece(q, 0); s.Recorded {
		q.Post(s.rank.Stager.Mailbox.Doorbell(s.Ops[0].Index), 1)
	}
	// On the device path, the kernel that sets Ready goes on to move data.
	if kernel, ok := q.(*devicepath.Queue); ok {
		kernel.EndFirstHalf()
	}
}

func (s *submission) secondHalf(q streams.Queue, showsWait bool) {
	f := s.Flags
	if showsWait && (s.Recorded || f.Done.Load() != layout.All) {
		q.Post(&f.Waiting, 1)
	}
	if s.takePieces(q); s.Recorded {
		if showsWait {
			q.Post(&f.Waiting, 0)
		}
		q.Post(&f.Done, 0)
	}
	q.Post(&f.Passed, 1)
}

// awaitDelivery is the second half on a CUDA stream that cannot stage the outputs itself.
func (s *submission) awaitDelivery(q streams.Queue) {
	q.Post(&s.Flags.Waiting, 1)
	q.Wait(&s.Flags.Delivered, 1)
	q.Post(&s.Flags.Passed, 1)
}

func (s *submission) offerPiece(q streams.Queue, k uint32) {
	s.rank.Stager.CopyIn(q, &s.Batch, k)
	q.Post(&s.Flags.Ready, s.Through(k))
}

// takePieces waits for each piece and stages its outputs. In a pipeline it also offers the pieces after the first.
func (s *submission) takePieces(q streams.Queue) {
	for k := range s.Pieces.Count() {
		if k > 0 {
			if s.offerPiece(q, k); !s.Recorded {
				s.announce(q, k)
				s.HoldBack(k)
			}
		}
		q.Wait(&s.Flags.Done, s.Through(k))
		// A recorded submission is cancelled for its later runs, though this run may have succeeded.
		if s.NeedsStaging && !s.Recorded && slices.ContainsFunc(s.Ops, isCancelled) {
			// The sidecar may still be using another buffer of the submission.
			q.Wait(&s.Flags.Done, layout.All)
			return
		}
		s.rank.Stager.CopyOut(q, &s.Batch, k)
	}
}

func isCancelled(o *operation.Operation) bool { return o.Slot.State.Load() == layout.Cancelled }

// announce tells the process's other endpoints that the steps up to piece k's Ready need no further driver call.
func (s *submission) announce(q streams.Queue, k uint32) {
	_ = q.Flush() // the queue keeps its error
	s.Announced(k)
}
