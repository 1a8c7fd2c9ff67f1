package client

import (
	"fmt"
	"os"
)

// GoEnv returns the Env of a Go program whose sidecar is the given commsvc program.
func GoEnv(command string) Env {
	return Env{
		Goroutines:  true,
		Getenv:      os.Getenv,
		Environ:     os.Environ,
		Print:       func(line string) { fmt.Fprintln(os.Stderr, line) },
		Interrupted: func() bool { return false },
		Command:     func() (string, error) { return command, nil },
	}
}
