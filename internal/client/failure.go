package client

import (
	"cmp"
	"slices"
	"sync"

	"github.com/commsvc/commsvc/internal/fault"
)

// failure is a communicator's sticky error, or a truncation on a stream. Apart from the first two, its fields are guarded by p.mu.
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
	where := f.comm.String()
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
	line := "commsvc: " + f.errorLocked().Text + f.lastCallsLocked()
	f.print = sync.OnceFunc(func() { f.comm.p.env.Print(line) })
	// A blocked standard error must not hold up the release of streams.
	go f.print()
}

func (f *failure) sticky() bool { return f.cause.Code != fault.Truncate }

// report returns the failure, which may be nil, for the application to see.
func (f *failure) report() error {
	if f == nil {
		return nil
	}
	f.comm.p.mu.Lock()
	if f.seen = true; f.comm.truncation == f {
		f.comm.truncation = nil
	}
	err, printOnce := f.errorLocked(), f.print
	f.comm.p.mu.Unlock()
	if printOnce != nil {
		printOnce()
	}
	return err
}

// Err returns the communicator's sticky error, or else a truncation, without waiting.
func (c *Comm) Err() error {
	c.p.mu.Lock()
	c.retireWaitedLocked()
	f := cmp.Or(c.failure, c.truncation)
	c.p.mu.Unlock()
	return f.report()
}

// warn prints a line without waiting for standard error.
func (c *Comm) warn(text string) { go c.p.env.Print("commsvc warning: " + c.String() + ": " + text) }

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

// unseenLocked returns a sticky failure on the stream that no call has returned yet, or nil.
func (p *Process) unseenLocked(stream uint64) *failure {
	for _, id := range [2]uint64{stream, everyStream} {
		for _, f := range p.streamFailures[id] {
			if overlaps(id, stream) && !f.seen && f.sticky() {
				return f
			}
		}
	}
	return nil
}

// forgetLocked takes a freed communicator's failures off every stream.
func (p *Process) forgetLocked(c *Comm) {
	for stream, failures := range p.streamFailures {
		if p.streamFailures[stream] = slices.DeleteFunc(failures, func(f *failure) bool { return f.comm == c }); len(p.streamFailures[stream]) == 0 {
			delete(p.streamFailures, stream)
		}
	}
}

// recordTruncationLocked leaves a retired hand-off's truncation for whoever synchronises its waiter or
// its communicator. A blocking call returns its own. Until one is seen, later ones add nothing.
func (h *handoff) recordTruncationLocked(waiter target) {
	c, p := h.comm, h.comm.p
	for _, o := range h.ops {
		cause := o.truncation()
		if cause == nil || waiter.blocking() {
			continue
		}
		failures := slices.DeleteFunc(p.streamFailures[waiter.id], func(f *failure) bool { return f.seen && !f.sticky() })
		if !slices.ContainsFunc(failures, func(f *failure) bool { return f.comm == c }) {
			f := &failure{comm: c, cause: cause}
			f.strikeLocked(o.Label())
			failures, c.truncation = append(failures, f), cmp.Or(c.truncation, f)
		}
		p.streamFailures[waiter.id] = failures
	}
}
