package shm

import (
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

// Pace says how much a waiter may use its core, given who else needs one.
type Pace uint8

// The paces.
const (
	Wary      Pace = iota // nothing is known
	Roomy                 // everyone has a core
	Crowded               // the awaited may need this very core
	Throttled             // and a quota charges for yielding too
	Sleepy                // the wait is for a network, and whoever serves that needs the core
)

// Waking a sleeper costs tens of microseconds, so a wait that may end soon only spins or yields. A GPU
// wakes nobody, and a round of its time slices takes milliseconds.
var paces = [...]struct{ spinFor, yieldFor, yieldForPolled time.Duration }{
	Wary:      {2 * time.Microsecond, 200 * time.Microsecond, 5 * time.Millisecond},
	Roomy:     {5 * time.Microsecond, time.Millisecond, 5 * time.Millisecond},
	Crowded:   {0, time.Millisecond, 5 * time.Millisecond},
	Throttled: {0, 20 * time.Microsecond, 200 * time.Microsecond},
	Sleepy:    {0, 0, 200 * time.Microsecond},
}

const (
	// A poller naps for this fraction of the time that it has waited, within the two bounds. That
	// adds little to any wait, and a long one costs almost no CPU.
	napFraction = 256
	minNap      = 20 * time.Microsecond
	maxNap      = 5 * time.Millisecond
)

// Tick is how often a long wait looks up, to see whether it should end.
const Tick = 100 * time.Millisecond

var hook atomic.Pointer[func() bool]

// SetHook makes every wait call f between its steps. Where f returns true, it has work of its own on
// the waiting thread, which then sleeps only briefly.
func SetHook(f func() bool) { hook.Store(&f) }

// Backoff paces the steps of a Wait, or of an idle event loop: it spins, then yields the core, then sleeps. The zero
// value is ready.
type Backoff struct {
	// Polled says that the awaited event wakes no sleeper, as when a GPU writes a flag.
	Polled bool
	Pace   Pace
	// KeepsProcessor says that no other goroutine needs to run meanwhile. Otherwise Go's runtime, seeing
	// a yield as a long system call, keeps waking its own threads to take over.
	KeepsProcessor bool
	// BeforeSleep, if set, is called whenever the wait is about to.
	BeforeSleep func()
	// Park, if set, is a sleep that holds no thread, for a goroutine of which there may be thousands. It takes the
	// futex's place once the wait has lasted ParkAfter, unless that is 0, or if too many threads sleep already.
	Park      func(seen uint32, limit time.Duration)
	ParkAfter time.Duration
	watch     Stopwatch
	ticks     time.Duration
	yielded   time.Duration // how long it had waited at its last yield
}

// Reset begins a new wait.
func (b *Backoff) Reset() { b.watch, b.ticks, b.yielded = Stopwatch{}, 0, 0 }

// Waited returns the time for which the process has run since the wait's first pause.
func (b *Backoff) Waited() time.Duration { return b.watch.Elapsed() }

// Ticked reports whether the wait has entered another Tick since the last call.
func (b *Backoff) Ticked() bool {
	before := b.ticks
	b.ticks = b.Waited() / Tick
	return b.ticks > before
}

// Nap is a Park that nothing wakes. It lasts for a small part of the time that has been waited.
func (b *Backoff) Nap(_ uint32, limit time.Duration) {
	time.Sleep(min(limit, time.Millisecond+b.Waited()/16))
}

// Pause takes the next step of a Polled wait for something other than a Flag.
func (b *Backoff) Pause() { b.pause(maxNap) }

func (b *Backoff) pause(limit time.Duration) {
	if nap := b.next(limit); nap > 0 {
		// time.Sleep would round a short nap up to a millisecond.
		timeout := unix.NsecToTimespec(int64(nap))
		_ = unix.Nanosleep(&timeout, nil)
	}
}

// next spins or yields and returns 0, or returns how long the caller should sleep.
func (b *Backoff) next(limit time.Duration) time.Duration {
	waited, pace := b.Waited(), &paces[b.Pace]
	// If everyone has a core, a yield is only a precaution, and delays the waiter's next look.
	if waited < pace.spinFor || b.Pace == Roomy && waited < min(b.yielded+pace.spinFor, pace.yieldFor) {
		return 0
	}
	b.yielded = waited
	if f := hook.Load(); f != nil && (*f)() {
		limit = min(limit, minNap)
	}
	switch {
	case (waited < pace.yieldFor || b.Polled && waited < pace.yieldForPolled) && b.yield(b.watch.last):
		return 0
	case b.Polled:
		limit = min(max(waited/napFraction, minNap), maxNap, limit)
	}
	if b.BeforeSleep != nil {
		b.BeforeSleep()
	}
	return limit
}

// A process that computes keeps a yielded core for its whole time slice, while a sleeper that is woken
// gets it back at once. So where yields often take that long, waits sleep instead for a while.
const (
	slowYield  = time.Millisecond
	often      = 8 // yields
	longestShy = 100 * time.Millisecond
)

var shy struct {
	until atomic.Int64
	// suspicion counts down the yields after a slow one.
	suspicion atomic.Int32
}

// yield reports whether it has.
func (b *Backoff) yield(start time.Duration) bool {
	if start < time.Duration(shy.until.Load()) {
		return false
	}
	if b.KeepsProcessor {
		_, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0)
	} else {
		_, _, _ = unix.Syscall(unix.SYS_SCHED_YIELD, 0, 0, 0)
	}
	if took := now() - start; took > slowYield && shy.suspicion.Swap(often) > 0 {
		shy.until.Store(int64(start + min(20*took, longestShy)))
	} else if took <= slowYield && shy.suspicion.Load() > 0 {
		shy.suspicion.Add(-1)
	}
	return true
}
