// Package wire defines how a process and its sidecar find each other, and the messages on their socket and between
// sidecars. Package layout has their shared memory.
package wire

import (
	"strconv"
	"time"
)

// Version changes with any incompatible change to a message, or to a structure of package layout.
const Version = 11

const (
	// MaxName is the length of the longest communicator name.
	MaxName = 255
	// LeastNodeTimeout bounds how often sidecars must hear from each other.
	LeastNodeTimeout = 100 * time.Millisecond
)

// World is the first name of the launcher's communicator.
const World = "world"

// Title returns how messages call a communicator. Whatever its name holds, that is plain text.
func Title(name string) string {
	if name == World {
		return "the world"
	}
	return strconv.Quote(name)
}
