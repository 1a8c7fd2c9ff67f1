// Package include lets Go's build cache see the header. That looks only at a package's own folder, so those whose
// C code includes the header import this.
package include

import _ "embed" // for the header

// Header is commsvc.h.
//
//go:embed commsvc.h
var Header string
