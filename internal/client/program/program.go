// Package program is the library's view of the program that hosts it: its environment, and its threads.
package program

import (
	"fmt"
	"os"
	"time"

	"github.com/commsvc/commsvc/internal/fault"
)

// Env is how the library reaches its host program. Inside a C program, Go's own environment is a stale copy and Go's
// standard error is not safe to write.
type Env struct {
	Getenv  func(name string) string
	Environ func() []string
	// Print shows the user one line.
	Print func(line string)
	// Interrupted reports whether the calling thread's wait should end.
	Interrupted func() bool
	// Command returns the path of the commsvc program.
	Command func() (string, error)
	// CloseOnFork, if set, says whether the child of a fork should close a descriptor.
	CloseOnFork func(fd int, closes bool)
	// Thread returns the calling thread. It is nil if the callers are goroutines, which move between threads.
	Thread func() Thread
}

// GoEnv returns the Env of a Go program whose sidecar is the given commsvc program.
func GoEnv(command string) Env {
	return Env{
		Getenv:      os.Getenv,
		Environ:     os.Environ,
		Print:       func(line string) { fmt.Fprintln(os.Stderr, line) },
		Interrupted: func() bool { return false },
		Command:     func() (string, error) { return command, nil },
	}
}

// ErrInterrupted is the error of a wait that the program has ended, as by Ctrl-C.
var ErrInterrupted = fault.New(fault.Interrupted, "the wait was interrupted")

// CheckInterrupt is the OnTick of a shm.Wait that the program may interrupt.
func (e *Env) CheckInterrupt(time.Duration) error {
	if e.Interrupted() {
		return ErrInterrupted
	}
	return nil
}

// Thread identifies a thread of the program.
type Thread int

// NoThread stands for any goroutine of a Go program. It is never taken for the thread that has enqueued some work.
const NoThread Thread = 0

// CurrentThread returns the calling thread.
func (e *Env) CurrentThread() Thread {
	if e.Thread == nil {
		return NoThread
	}
	return e.Thread()
}
