package devicepath

import (
	"sync"

	"github.com/commsvc/commsvc/internal/cuda"
	"github.com/commsvc/commsvc/internal/devicepath/worklist"
	"github.com/commsvc/commsvc/internal/layout"
	"github.com/commsvc/commsvc/shm"
	"github.com/commsvc/commsvc/streams"
)

// Steps says which of a submission's writes and waits its kernel takes. The others are the stream's own.
type Steps uint8

// The choices.
const (
	// Announcement is Ready, and what follows it in the first half.
	Announcement Steps = iota
	// FirstHalf is all of that half, whose wait must be one that is over at once.
	FirstHalf
	// AroundList is all that come with the list, in one launch. With the second half, that kernel is the stream's only wait.
	AroundList
	// All also takes those that have no list, in launches of one thread. It is for a recorded second half under MPS, and for the body of a
	// conditional graph node, which can hold no stream's write or wait.
	All
)

// QueueConfig describes the steps of a submission that go on a stream together.
type QueueConfig struct {
	Stream *streams.Enqueued
	Table  *Table
	Steps  Steps
	// List is nil unless the steps begin with the first half, and the submission has a list of the Table.
	List       *List
	Flags      *layout.Slot
	Operations int
	// Heartbeat is a pinned word that the process advances while it runs.
	Heartbeat uintptr
}

// Queue is the streams.Queue of a submission on the device path. It gathers steps into launches of the kernel, and passes
// the rest on to the queue of its stream. Its List becomes nil once that has been launched.
type Queue struct {
	QueueConfig
	launch *worklist.Launch
	// announcing says that Ready is among the launch's steps, and before is their number at the end of the first half, or -1.
	announcing bool
	before     int
}

var spareQueues = sync.Pool{New: func() any { return &Queue{launch: &worklist.Launch{}} }}

// NewQueue returns a queue, which the caller must Close before it closes the stream's.
func NewQueue(config *QueueConfig) *Queue {
	q := spareQueues.Get().(*Queue)
	q.QueueConfig, q.announcing, q.before = *config, false, -1
	return q
}

// Close enqueues what is left. The stream's queue has any error.
func (q *Queue) Close() {
	q.enqueueLaunch()
	q.QueueConfig = QueueConfig{}
	spareQueues.Put(q)
}

// Copy implements streams.Queue.
func (q *Queue) Copy(owner cuda.Context, packed, strided uintptr, box cuda.Box, pack bool) {
	q.enqueueLaunch()
	q.Stream.Copy(owner, packed, strided, box, pack)
}

// Do implements streams.Queue.
func (q *Queue) Do(owner cuda.Context, step func(cuda.Stream) error) {
	q.enqueueLaunch()
	q.Stream.Do(owner, step)
}

// Post implements streams.Queue.
func (q *Queue) Post(f *shm.Flag, value uint32) {
	if q.List != nil && f == &q.Flags.Ready && q.before < 0 {
		// The last three steps of the first half belong to the list's own launch.
		if q.launch.Room() < 3 {
			q.enqueueLaunch()
		}
		// A persistent operation can also be started without the kernel. This tells the sidecar which it is.
		if q.announcing = true; q.List.recorded {
			q.launch.Add(q.List.shared().EnteredAddr(), 1, worklist.WriteAtOnce)
		}
	}
	if !q.gather(f, value, worklist.Write) {
		q.Stream.Post(f, value)
	}
}

// Wait implements streams.Queue.
func (q *Queue) Wait(f *shm.Flag, value uint32) {
	if !q.gather(f, value, worklist.Wait) {
		q.Stream.Wait(f, value)
	}
}

// gather reports whether the kernel takes a step.
func (q *Queue) gather(f *shm.Flag, value uint32, kind worklist.StepKind) bool {
	if q.launch.Room() == 0 {
		q.enqueueLaunch()
	}
	takes := q.Steps == All || q.List != nil && (q.Steps != Announcement || q.announcing)
	if takes {
		q.launch.Add(f.Addr(), value, kind)
	}
	return takes
}

// EndFirstHalf puts the list after the steps so far.
func (q *Queue) EndFirstHalf() {
	if q.List == nil {
		return
	}
	if q.before = q.launch.Steps(); q.Steps <= FirstHalf {
		q.enqueueLaunch()
	}
}

// Flush implements streams.Queue.
func (q *Queue) Flush() error {
	q.enqueueLaunch()
	return q.Stream.Flush()
}

func (q *Queue) enqueueLaunch() {
	launch, l := q.launch, q.List
	if launch.Steps() == 0 {
		return
	}
	defer launch.Reset()
	if launch.SetHeartbeat(q.Heartbeat); l == nil || q.before < 0 {
		q.enqueue(0, 1)
		return
	}
	q.List = nil
	launch.SetList(l.shared(), uint32(l.name.Unit), q.Table.device, q.Operations, q.before, q.Flags.Done.Addr())
	mode := worklist.Runs
	if l.name.Stays {
		mode |= worklist.Stays
	}
	if launch.Steps() > q.before {
		mode |= worklist.Holds
	}
	// The sidecar readies the flags of a recorded submission for its next run, so the stream must not get ahead of it.
	if launch.SetTicket(l.ticket); l.recorded {
		mode |= worklist.NeedsDone
		launch.SetTicket(0)
	}
	if l.twoLaunches {
		launching := &l.shared().Launching
		launching.Add(1)
		defer launching.Add(-1)
		q.enqueue(worklist.Arrives, 1)
	} else {
		mode |= worklist.Arrives
	}
	q.enqueue(mode, l.blocks)
}

func (q *Queue) enqueue(mode worklist.Mode, blocks uint32) {
	q.Stream.Launch(func(ctx cuda.Context, s cuda.Stream) error {
		return q.launch.Enqueue(ctx, s, q.Table.kernel, mode, blocks)
	})
}
