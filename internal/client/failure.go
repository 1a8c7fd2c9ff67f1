package client

import (
	"cmp"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/internal/wire"
)

// failure is a communicator's sticky error. Apart from the first two, its fields are guarded by p.mu.
type failure struct {
	comm  *Comm
	cause *fault.Error
	// operation names the first operation that it struck, if any.
	operation string
	// seen says that some call has returned it. Until then it spreads along streams.
	seen  bool
	print func() // prints it once, and returns when that is done
}

func (f *failure) errorLocked() *fault.Error {
	where := fmt.Sprintf("rank %d of %s", f.comm.rank, f.comm.label)
	if f.operation != "" {
		where += ", " + f.operation
	}
	return fault.New(f.cause.Code, "%s: %s", where, f.cause.Text)
}

// strikeLocked records that the failure has cost an operation.
func (f *failure) strikeLocked(operation string) {
	if f.operation != "" {
		return
	}
	f.operation = operation
	line := "commsvc: " + f.errorLocked().Text
	f.print = sync.OnceFunc(func() { f.comm.p.env.Print(line) })
	// A blocked standard error must not hold up the release of streams.
	go f.print()
}

// report returns the failure for the application to see.
func (f *failure) report() error {
	f.comm.p.mu.Lock()
	f.seen = true
	err, printOnce := f.errorLocked(), f.print
	f.comm.p.mu.Unlock()
	if printOnce != nil {
		printOnce()
	}
	return err
}

// Err returns the communicator's sticky error, without waiting.
func (c *Comm) Err() error {
	c.p.mu.Lock()
	f := c.failure
	c.p.mu.Unlock()
	if f == nil {
		return nil
	}
	return f.report()
}

// Abort fails the communicator on every rank.
func (c *Comm) Abort() {
	c.p.mu.Lock()
	defer c.p.mu.Unlock()
	if c.p.comms[c.member] == c {
		c.failLocked(fault.New(fault.Aborted, "the application aborted the communicator"))
		c.failure.seen = true
	}
}

var errInterrupted = fault.New(fault.Interrupted, "the wait was interrupted")

func (c *Comm) checkInterrupt() {
	if c.p.env.Interrupted() {
		c.fail(errInterrupted)
	}
}

// checkpoint returns the reason to stop waiting, if there is one.
func (c *Comm) checkpoint() error {
	c.checkInterrupt()
	select {
	case <-c.failed:
		return c.failure.cause
	default:
		return nil
	}
}

func (c *Comm) fail(cause *fault.Error) {
	c.p.mu.Lock()
	defer c.p.mu.Unlock()
	c.failLocked(cause)
}

func (c *Comm) failLocked(cause *fault.Error) { c.p.failAllLocked([]*Comm{c}, cause) }

// failAllLocked fails those of the communicators that have not failed yet: it records the cause,
// tells the sidecar, and releases their operations.
func (p *Process) failAllLocked(comms []*Comm, cause *fault.Error) {
	comms = slices.DeleteFunc(comms, func(c *Comm) bool { return c.failure != nil || p.comms[c.member] != c })
	for _, c := range comms {
		c.failure = &failure{comm: c, cause: cause}
		close(c.failed)
		c.mailbox.Failure.Set(cause)
		if c.bell != nil {
			c.bell.Ring()
		}
	}
	// Every operation is cancelled before any is released, so that none can start behind another.
	var ended []*operation
	for _, c := range comms {
		cancelled, held := c.cancelLocked(false)
		ended = append(ended, cancelled...)
		if held {
			c.users++
			go c.releaseWhenSafe()
		}
	}
	p.releaseLocked(ended)
}

// cancelLocked returns the operations of a failed communicator that can be released now, and
// reports whether the sidecar holds any other.
func (c *Comm) cancelLocked(sidecarGone bool) (ended []*operation, held bool) {
	for _, o := range c.inflight {
		state := &o.slot.State
		switch {
		case o.released:
			continue
		case state.CompareAndSwap(wire.Posted, wire.Cancelled), sidecarGone && state.CompareAndSwap(wire.Claimed, wire.Cancelled):
			o.spoiled = true
		case state.Load() != wire.Finished:
			held = true
			continue
		}
		// A finished one is released here too, in case the sidecar died before it could.
		o.released = true
		ended = append(ended, o)
	}
	return ended, held
}

// releaseLocked lets the operations' streams go on, after it has made sure that the errors of the
// spoiled ones cannot be missed.
func (p *Process) releaseLocked(ended []*operation) {
	poisoned := map[streamKey]bool{}
	for _, o := range ended {
		if o.spoiled {
			o.recordFailureLocked()
		}
	}
	// Behind any of them, and the first on each stream has the most behind it.
	slices.SortFunc(ended, func(a, b *operation) int { return cmp.Compare(a.ticket, b.ticket) })
	for _, o := range ended {
		if o.spoiled && !poisoned[o.stream] {
			poisoned[o.stream] = true
			p.failBehindLocked(o)
		}
	}
	for _, o := range ended {
		o.slot.Done.Store(wire.All)
	}
}

func (o *operation) recordFailureLocked() {
	p, f := o.comm.p, o.comm.failure
	f.strikeLocked(o.String())
	if !o.blocking() && !slices.Contains(p.streamFailures[o.stream], f) {
		p.streamFailures[o.stream] = append(p.streamFailures[o.stream], f)
	}
}

// failBehindLocked fails the communicators that have an operation behind o on its stream, which
// would otherwise take o's garbage for input.
func (p *Process) failBehindLocked(o *operation) {
	var behind []*Comm
	for _, c := range p.comms {
		if slices.ContainsFunc(c.inflight, func(x *operation) bool { return x.stream == o.stream && x.ticket > o.ticket }) {
			behind = append(behind, c)
		}
	}
	p.failAllLocked(behind, o.comm.failure.consequenceLocked())
}

// consequenceLocked returns the cause for which an operation behind the failure fails.
func (f *failure) consequenceLocked() *fault.Error {
	return fault.New(f.cause.Code, "an earlier operation on its stream failed: %v", f.errorLocked())
}

// unseenLocked returns a failure on the stream that no call has returned yet, or nil.
func (p *Process) unseenLocked(stream streamKey) *failure {
	for _, f := range p.streamFailures[stream] {
		if !f.seen {
			return f
		}
	}
	return nil
}

// forgetLocked takes a freed communicator's failure off every stream.
func (p *Process) forgetLocked(f *failure) {
	for stream, failures := range p.streamFailures {
		if p.streamFailures[stream] = slices.DeleteFunc(failures, func(x *failure) bool { return x == f }); len(p.streamFailures[stream]) == 0 {
			delete(p.streamFailures, stream)
		}
	}
}

// spoil fails an operation, and its communicator, for a reason on this side. The sidecar may have
// finished it already.
func (o *operation) spoil(cause *fault.Error) {
	c := o.comm
	c.p.mu.Lock()
	defer c.p.mu.Unlock()
	c.failLocked(cause)
	o.spoiled = true
	o.recordFailureLocked()
	c.p.failBehindLocked(o)
}

// releaseWhenSafe releases the operations that the sidecar had claimed when the communicator
// failed, as soon as it has let go of them or has exited.
func (c *Comm) releaseWhenSafe() {
	defer c.exit()
	start := time.Now()
	for held := true; held; {
		gone := false
		select {
		case <-c.session.gone:
			gone = true
		case <-time.After(time.Millisecond + time.Since(start)/100):
		}
		if time.Since(start) > grace {
			c.session.probe()
		}
		c.p.mu.Lock()
		var ended []*operation
		ended, held = c.cancelLocked(gone)
		c.p.releaseLocked(ended)
		c.p.mu.Unlock()
	}
}
