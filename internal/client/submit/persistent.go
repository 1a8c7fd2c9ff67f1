package submit

import (
	"cmp"
	"errors"
	"slices"
	"time"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/client/inflight"
	"github.com/commsvc/commsvc/internal/client/operation"
	"github.com/commsvc/commsvc/internal/client/program"
	"github.com/commsvc/commsvc/internal/client/staging"
	"github.com/commsvc/commsvc/shm"
	"github.com/commsvc/commsvc/streams"
)

// Recording is a submission that the program keeps a handle of: one rank's part of a persistent operation, or a window's range.
type Recording struct {
	submission
	host hostRuns
}

// Rank returns the recording's rank.
func (r *Recording) Rank() *Rank { return r.rank }

// Record posts operations that run only when they are started.
func (r *Rank) Record(ops ...*operation.Operation) (*Recording, error) {
	if err := r.Queue.Enter(); err != nil {
		return nil, err
	}
	defer r.Queue.Exit()
	recording := &Recording{submission: submission{rank: r}}
	recording.Ops, recording.Recorded, recording.Alone = ops, true, true
	recording.Init(r.Queue, recording, program.NoThread)
	if err := recording.post(nil); err != nil {
		return nil, err
	}
	return recording, nil
}

// CheckRecordable returns an error unless the work's operations can run any number of times.
func (w *Work) CheckRecordable() error {
	for _, o := range w.Ops {
		if m := &o.Message; m.Verb == collectives.Receives && (m.Peer == collectives.AnySource || m.Tag == collectives.AnyTag) {
			return w.rank.History.Refuse(o.Name(), errors.New("a recorded receive is matched once, so it needs a source and a tag"))
		}
	}
	return nil
}

// Persistent is a group that has been recorded. It has a recording for each rank. One call at a time may use it.
type Persistent []*Recording

// Record ends the group by recording its work.
func (g *Group) Record() (p Persistent, _ error) {
	var ranks []*Rank
	ops := map[*Rank][]*operation.Operation{}
	for _, w := range g.works {
		err := w.CheckRecordable()
		if w.request != nil || w.OnStatus != nil || w.Sequel != nil {
			err = w.rank.History.Refuse("group_record", errors.New("only plain operations without a status can be recorded"))
		}
		if err != nil {
			g.Discard()
			return nil, err
		}
		if len(ops[w.rank]) == 0 && len(w.Ops) > 0 {
			ranks = append(ranks, w.rank)
		}
		ops[w.rank] = append(ops[w.rank], w.Ops...)
	}
	g.empty()
	for _, r := range ranks {
		recording, err := r.Record(ops[r]...)
		if err != nil {
			p.LetGo()
			return nil, err
		}
		p = append(p, recording)
	}
	return p, nil
}

// Use runs the body of a call, with the ranks' mailboxes mapped.
func (p Persistent) Use(body func() error) error {
	if len(p) == 0 {
		return body()
	}
	if err := p[0].rank.Queue.Enter(); err != nil {
		return err
	}
	defer p[0].rank.Queue.Exit()
	return p[1:].Use(body)
}

// Take puts a start, or a wait, on a stream. It must be called within Use.
func (p Persistent) Take(on *operation.Stream, waits bool) (first error) {
	if len(p) == 0 {
		return nil
	}
	if done, err := p.takeOnHost(on, waits); done {
		return err
	}
	graph, err := p[0].rank.Tracker.GraphOf(on)
	if err == nil {
		_, err = p[0].rank.tableOfConditional(on)
	}
	if err != nil {
		return err
	}
	for _, r := range p {
		if needed, err := r.Persistent().Check(on, waits); !needed {
			return err
		}
	}
	if !waits {
		p[0].rank.mapIfIdle(on)
	}
	for _, r := range p {
		if waits && on.IsCUDA() && graph == nil {
			r.Persistent().AwaitHostSteps()
			r.HoldBack(0)
		}
	}
	for _, r := range p {
		first = cmp.Or(first, r.take(inflight.Step{On: *on, Waits: waits, Launches: !waits && r.hasListFor(on)}, graph))
		r.host.proven = r.host.proven || waits && first == nil
	}
	return first
}

// take puts a step on its stream, which captures it into the graph unless that is nil.
func (r *Recording) take(step inflight.Step, graph *inflight.Graph) error {
	r.Persistent().Begin(&step, graph, func() {
		if step.On.Host != nil {
			// Enqueued as it is numbered, so that the order of the turns is the order of the stream.
			numbered := step
			r.enqueueOnHost(step.On.Host, func() { r.takeInline(numbered) })
		}
	})
	if step.On.Blocking() {
		r.takeInline(step)
	} else if step.On.IsCUDA() {
		which := firstHalf
		if step.Waits {
			which = secondHalf
		} else if !step.Follows && !step.Replayable {
			which |= afterLastRun
		}
		if err := r.enqueueOnCUDA(&step.On, which, func(q streams.Queue) { r.takeTurn(q, &step) }); err != nil {
			r.Persistent().Abandon(&step, err)
		}
	}
	return r.Persistent().End(&step)
}

// takeTurn is a half of the submission, in its turn among the starts and waits on other streams.
func (r *Recording) takeTurn(q streams.Queue, step *inflight.Step) {
	if step.Follows {
		q.Wait(&r.Flags.Turn, step.Turn-1)
	}
	if step.Waits {
		r.secondHalf(q, true)
	} else {
		r.firstHalf(q, step.Replayable)
	}
	if !step.On.Capture.Active() {
		q.Post(&r.Flags.Turn, step.Turn)
	}
}

// takeInline takes a step on the calling goroutine.
func (r *Recording) takeInline(step inflight.Step) {
	// In these cases a GPU may set the flags.
	wait := shm.Wait{Polled: step.Follows || step.Replayable}
	if step.On.Blocking() {
		wait.OnTick = func(time.Duration) error { return r.Persistent().CheckBlocked(&step) }
	}
	q := r.inline(wait)
	r.takeTurn(q, &step)
	if err := q.Flush(); err != nil {
		if r.Persistent().Abandon(&step, staging.CopyFailure(err)); !step.On.Blocking() {
			r.AwaitTelling()
		}
	}
}

// Test waits for the run if that has finished. It must be called within Use.
func (p Persistent) Test() (done bool, err error) {
	if !slices.ContainsFunc(p, func(r *Recording) bool { return !r.hasRun() }) {
		return true, p.Take(&operation.Stream{}, true)
	}
	for i := 0; i < len(p) && err == nil; i++ {
		err = p[i].Persistent().HeldErr()
	}
	return false, err
}

// CheckWaited returns an error if the last start has not been waited for.
func (p Persistent) CheckWaited() error {
	for _, r := range p {
		if r.Persistent().NeedsWait() || r.host.started && r.rank.Queue.Cause() == nil && !r.rank.Queue.Freed() {
			return r.rank.History.Refuse("persistent_free", errors.New("its last start has not been waited for"))
		}
	}
	return nil
}

// LetGo gives up the handle.
func (p Persistent) LetGo() {
	for _, r := range p {
		if r.host.started {
			r.host.request.settle() // it has failed, but the host path may not have noticed
		}
		r.LetGo()
	}
}
