package run

import (
	"os"
	"slices"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// DefaultShutdownTimeout is that of torchrun.
	DefaultShutdownTimeout = 30 * time.Second
	// After a rank has failed, the others get this long to report the error and exit by themselves.
	reportTime = time.Second
	// Signals this close together count as one request. timeout(1), for example, signals its child and then its process
	// group.
	repeatTime = 100 * time.Millisecond
	// The processes that a rank leaves behind are not the launcher's children, so the launcher polls for their end.
	pollTime = 20 * time.Millisecond
)

// shutdown is the state of stopping a job. Each timer is nil until it is needed.
type shutdown struct {
	timeout time.Duration // from the first signal to SIGKILL

	requested time.Time      // when the launcher got its first signal to stop
	sent      syscall.Signal // the latest signal to stop that the ranks were sent

	begin, deadline, poll <-chan time.Time
}

// request notes a signal to stop, and reports whether it is the first request, or a deliberate second one.
func (s *shutdown) request(now time.Time) (first, second bool) {
	if s.requested.IsZero() {
		s.requested = now
		return true, false
	}
	return false, now.Sub(s.requested) >= repeatTime
}

// forward acts on a signal that the launcher has received.
func (j *job) forward(s syscall.Signal) {
	switch s {
	case unix.SIGINT, unix.SIGTERM, unix.SIGHUP, unix.SIGQUIT:
		if first, second := j.stop.request(time.Now()); first {
			j.terminate(s)
		} else if second {
			j.kill()
		}
	case unix.SIGUSR1, unix.SIGUSR2:
		j.signalPrograms(s)
	case unix.SIGTSTP:
		// A rank in a session of its own would ignore SIGTSTP.
		j.signalGroups(unix.SIGSTOP)
		_ = unix.Kill(os.Getpid(), unix.SIGSTOP)
	case unix.SIGWINCH:
		j.output.resize()
		j.signalGroups(s)
	default:
		j.signalGroups(s)
	}
}

// stopAfterFailure schedules the ranks' termination. It returns false if they are being stopped already.
func (j *job) stopAfterFailure() bool {
	if j.stop.sent != 0 {
		return false
	}
	j.stop.begin = time.After(reportTime)
	return true
}

// terminate asks the ranks to stop. They get each signal once, since a handler that saves a checkpoint may not be reentrant.
func (j *job) terminate(s syscall.Signal) {
	if j.stop.sent == s || j.stop.sent == unix.SIGKILL {
		return
	}
	if j.stop.sent == 0 {
		j.stop.deadline = time.After(j.stop.timeout)
	}
	j.markStopped(s)
	for pid, r := range j.signalPrograms(s) {
		r.signalled[pid] = true
	}
	j.signalGroups(unix.SIGCONT)
}

func (j *job) kill() {
	j.stop.deadline = nil
	j.markStopped(unix.SIGKILL)
	j.signalGroups(unix.SIGKILL)
}

func (j *job) markStopped(by syscall.Signal) {
	j.stop.sent, j.stop.begin = by, nil
	for _, r := range j.active {
		r.stopped = true
	}
}

// stopOrphans sends SIGTERM to the processes that have outlived a stopped rank, such as a program whose wrapper script
// has exited. They get the rest of the shutdown timeout, and the rank stays active until they are gone.
func (j *job) stopOrphans() {
	groups := listGroups()
	j.stop.poll = nil
	j.active = slices.DeleteFunc(j.active, func(r *rank) bool {
		if !r.exited {
			return false
		}
		if len(groups[r.pid]) == 0 || j.stop.sent == unix.SIGKILL {
			return true
		}
		for _, pid := range groups[r.pid].programs() {
			if !r.signalled[pid] {
				r.signalled[pid] = true
				_ = unix.Kill(pid, unix.SIGTERM)
			}
		}
		j.stop.poll = time.After(pollTime)
		return false
	})
}

// signalPrograms signals the ranks' programs but not their workers, such as data loaders: a program that loses its
// workers fails before it has saved. It returns the rank of each process that it has signalled.
func (j *job) signalPrograms(s syscall.Signal) map[int]*rank {
	groups, signalled := listGroups(), map[int]*rank{}
	for _, r := range j.active {
		pids := groups[r.pid].programs()
		if !r.exited {
			pids = groups[r.pid].throughShells(r.pid)
		}
		for _, pid := range pids {
			signalled[pid] = r
			_ = unix.Kill(pid, s)
		}
	}
	return signalled
}

func (j *job) signalGroups(s syscall.Signal) {
	for _, r := range j.active {
		_ = unix.Kill(-r.pid, s)
	}
}
