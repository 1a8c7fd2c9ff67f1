package progress

import (
	"errors"
	"fmt"
	"slices"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/internal/layout"
	"github.com/commsvc/commsvc/shm"
)

// recording is a submission that runs whenever it becomes ready, as in a graph or a persistent operation. Each run is
// admitted like a new submission, so between runs a recording holds no memory of its rank, and a freed buffer is caught.
//
// A run that is sure to come is admitted early, so that its kernel finds its work list written and need not wait for the sidecar. That is
// known of a persistent operation whose start has been enqueued, and of a graph's submissions once the replay has reached an earlier one.
type recording struct {
	first uint32
	flags *layout.Slot
	runs  uint32 // that have ended
	// run is the one that has been admitted, if any.
	run *Submission
	// follower is the next in the same graph, and replays counts the runs of the one before that have been reached.
	follower          *recording
	replays           uint32
	dropping, dropped bool
}

func (r *recording) isDue() bool {
	enqueued := r.flags.Enqueued.Load()
	return !r.dropped && (enqueued != 0 && int32(enqueued-r.runs) > 0 || r.replays == r.runs+1)
}

// doorbellGroup holds the recordings that share a doorbell, so that a poll need not read the flags of each.
type doorbellGroup struct {
	flag       *shm.Flag
	recordings []*recording
}

// doorbellOf returns the index of a slot's group in m.doorbells, or -1.
func (m *Member) doorbellOf(slot uint32) int {
	flag := m.Mailbox.Doorbell(slot)
	return slices.IndexFunc(m.doorbells, func(d *doorbellGroup) bool { return d.flag == flag })
}

// recordingIn returns the recording whose first slot that is, or nil.
func (m *Member) recordingIn(slot uint32) *recording {
	if slot >= m.Mailbox.SlotCount() {
		return nil
	}
	if i := m.doorbellOf(slot); i >= 0 {
		if j := slices.IndexFunc(m.doorbells[i].recordings, func(r *recording) bool { return r.first == slot }); j >= 0 {
			return m.doorbells[i].recordings[j]
		}
	}
	return nil
}

// record gives the operations of a new recording their places in the call order.
func (in *intake) record(m *Member, first uint32) *fault.Error {
	for next, length := first+1, uint32(0); next != 0; length++ {
		switch slots := m.Mailbox.SlotCount(); {
		case next > slots:
			return m.misdescribed(fmt.Errorf("there is no slot %d", next-1))
		case length == slots:
			return m.misdescribed(errors.New("its slots form a loop"))
		}
		d := m.Mailbox.Slot(next - 1).Description
		if err := m.count(&d); err != nil {
			return m.misdescribed(err)
		}
		if d.Message.Verb == collectives.Exposes {
			return in.windows.expose(m, next-1, &d)
		}
		next = d.Next
	}
	if m.recordingIn(first) != nil {
		return m.misdescribed(fmt.Errorf("slot %d is not free", first))
	}
	i := m.doorbellOf(first)
	if i < 0 {
		i, m.doorbells = len(m.doorbells), append(m.doorbells, &doorbellGroup{flag: m.Mailbox.Doorbell(first)})
	}
	d, r := m.doorbells[i], &recording{first: first, flags: m.Mailbox.Slot(first)}
	if before := m.recordingIn(r.flags.Follows.Load() - 1); before != nil {
		before.follower = r
	}
	d.recordings = append(d.recordings, r)
	// The doorbell may have rung for this recording, and been answered, before its entry was seen.
	return in.advance(m, r)
}

func (in *intake) answerDoorbell(m *Member, d *doorbellGroup) *fault.Error {
	// The flag is cleared first, so that a ring for a recording that the loop has passed is not lost.
	d.flag.Store(0)
	for _, r := range d.recordings {
		if err := in.advance(m, r); err != nil {
			return err
		}
	}
	return nil
}

// advance admits a recording's next run if that is ready or due, and notes when its stream has reached it.
func (in *intake) advance(m *Member, r *recording) *fault.Error {
	ready := r.flags.Ready.Load() != 0
	if r.run == nil && (ready || r.isDue()) {
		r.run = m.newSubmission(r)
		r.run.early = !ready
		if err := in.admit(r.run, r.first); err != nil {
			return err
		}
	}
	if !ready || r.run.reached {
		return nil
	}
	// One of the program's kernels can start a persistent operation ahead of the start that has been enqueued.
	if r.run.early && r.run.list.Exists() && !r.run.list.Entered() {
		r.run.list.Forgo()
	}
	if f := r.follower; f != nil {
		f.replays, m.due = r.runs+1, append(m.due, f)
	}
	return in.reach(r.run)
}

// admitDue comes a poll after its recordings have become due, so that it does not delay the run that a kernel is waiting for.
func (in *intake) admitDue(m *Member) (err *fault.Error) {
	count := len(m.due)
	for i := 0; i < count && err == nil; i++ {
		if r := m.due[i]; r.isDue() {
			err = in.advance(m, r)
		}
	}
	m.due = slices.Delete(m.due, 0, count)
	return err
}

// endRun readies a recording for its next run, and lets the waiter go on.
func (m *Member) endRun(r *recording) {
	r.run, r.runs = nil, r.runs+1
	r.flags.Runs.Add(1)
	// A number that stayed would seem to lie ahead again after 2^31 runs.
	r.flags.Enqueued.CompareAndSwap(r.runs, 0)
	r.flags.Ready.Store(0)
	if r.flags.Done.Store(layout.All); r.dropping {
		m.drop(r.first)
	} else if r.isDue() {
		m.due = append(m.due, r)
	}
}

// drop forgets the recording or the window in a slot, once it is not in use.
func (m *Member) drop(slot uint32) {
	if slot >= m.Mailbox.SlotCount() || m.dropWindow(slot) {
		return
	}
	r := m.recordingIn(slot)
	if r == nil {
		return
	}
	// A start that nobody waits for may not have been seen yet.
	r.dropping = r.run != nil || r.flags.Ready.Load() != 0
	r.dropped = !r.dropping
	if r.flags.Dropped.Store(r.dropped); r.dropping {
		return
	}
	// The slices are replaced and not changed, because answerDoorbell and collect may be going through them.
	i := m.doorbellOf(slot)
	d := m.doorbells[i]
	d.recordings = slices.DeleteFunc(slices.Clone(d.recordings), func(other *recording) bool { return other == r })
	if len(d.recordings) == 0 {
		m.doorbells = slices.Concat(m.doorbells[:i], m.doorbells[i+1:])
	}
}
