package shm

import (
	"sync"
	"time"
)

// LongestStep is the longest gap between two readings of a Stopwatch that counts in full.
const LongestStep = 5 * Tick

// Stopwatch measures the time in which its process runs, so that a job which is suspended for longer
// than a timeout goes on when it is continued. It starts at its first reading, and must be read about
// once in each Tick: a gap longer than LongestStep is taken for a suspension, and counts as one Tick.
// The zero value is ready.
type Stopwatch struct{ last, elapsed time.Duration }

// Elapsed returns the running time since the first call.
func (s *Stopwatch) Elapsed() time.Duration { return s.elapsedAt(now()) }

func (s *Stopwatch) elapsedAt(at time.Duration) time.Duration {
	switch step := at - s.last; {
	case s.last == 0:
	case step > LongestStep:
		s.elapsed += Tick
	default:
		s.elapsed += step
	}
	s.last = at
	return s.elapsed
}

// AfterRunning is time.AfterFunc for time in which the process runs. Once stop has returned, f is not running and
// never will. f must not call stop.
func AfterRunning(limit time.Duration, f func()) (stop func()) {
	var mu sync.Mutex
	var watch Stopwatch
	var timer *time.Timer
	mu.Lock()
	defer mu.Unlock()
	watch.Elapsed()
	stopped := false
	timer = time.AfterFunc(min(limit, Tick), func() {
		mu.Lock()
		defer mu.Unlock()
		switch left := limit - watch.Elapsed(); {
		case stopped:
		case left > 0:
			timer.Reset(min(left, Tick))
		default:
			f()
		}
	})
	return func() {
		mu.Lock()
		defer mu.Unlock()
		stopped = true
		timer.Stop()
	}
}

// The epoch lies in the past so that now never returns 0.
var epoch = time.Now().Add(-time.Second)

func now() time.Duration { return time.Since(epoch) }
