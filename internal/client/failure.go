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
	// earlier is set if the communicator has failed only because one of its operations lay behind that failure.
	earlier *failure
	// operation names the first operation that it struck, if any.
	operation string
	// returned says that some call has returned it, and returnedTo lists the threads of those calls.
	returned   bool
	returnedTo []thread
	// accepted says that the program has aborted or freed the communicator, and so expects no result.
	accepted bool
	print    func() // prints it once, and returns when that is done
}

// knownTo reports whether a thread needs no telling. The ranks that one process has in a communicator fail
// together, so it is enough to have heard from one of them.
func (f *failure) knownTo(t thread) bool {
	if f.accepted || slices.Contains(f.returnedTo, t) {
		return true
	}
	s := f.comm.siblings
	return s != nil && f.sticky() && slices.Contains(s.failureReturnedTo, t)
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

// report returns the failure, which may be nil, for the calling thread to see.
func (f *failure) report() error {
	if f == nil {
		return nil
	}
	p := f.comm.p
	p.mu.Lock()
	f.returnToLocked(p.currentThread())
	err, printOnce := f.errorLocked(), f.print
	p.mu.Unlock()
	if printOnce != nil {
		printOnce()
	}
	return err
}

// returnToLocked notes that a call of the thread returns the failure, and releases the streams on which that
// thread has enqueued the failed work.
func (f *failure) returnToLocked(t thread) {
	// The text of each error includes that of the earlier one.
	for g := f; g != nil; g = g.earlier {
		if g.returned = true; g.comm.truncation == g {
			g.comm.truncation = nil
		}
		if t == noThread || slices.Contains(g.returnedTo, t) {
			continue
		}
		g.returnedTo = append(g.returnedTo, t)
		if s := g.comm.siblings; s != nil && g.sticky() {
			s.failureReturnedTo = append(s.failureReturnedTo, t)
		}
	}
	f.comm.p.tellLocked(func(s *streamFailure) bool { return s.thread == t && s.knownTo(t) })
}

// Err returns the communicator's sticky error, or else a truncation, without waiting.
func (c *Comm) Err() error {
	c.p.mu.Lock()
	f := cmp.Or(c.failure, c.truncationForLocked(c.p.currentThread()))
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
		c.failure.accepted = true
		c.p.tellLocked(func(s *streamFailure) bool { return s.comm == c })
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

func (c *Comm) failLocked(cause *fault.Error) { c.p.failAllLocked([]*Comm{c}, cause, nil) }

// failBehindLocked fails a communicator whose operation would take the garbage of an earlier failure for input.
func (c *Comm) failBehindLocked(earlier *failure) {
	c.p.failAllLocked([]*Comm{c}, earlier.consequenceLocked(), earlier)
}

// untoldLocked returns a sticky failure on the stream of which the program has not been told, or nil.
func (p *Process) untoldLocked(stream uint64) *failure {
	for _, id := range [2]uint64{stream, everyStream} {
		for _, s := range p.streamFailures[id] {
			if overlaps(id, stream) && !s.told && s.sticky() {
				return s.failure
			}
		}
	}
	return nil
}

// forgetLocked drops the stream failures that match.
func (p *Process) forgetLocked(match func(*streamFailure) bool) {
	for stream, failures := range p.streamFailures {
		if p.streamFailures[stream] = slices.DeleteFunc(failures, match); len(p.streamFailures[stream]) == 0 {
			delete(p.streamFailures, stream)
		}
	}
}
