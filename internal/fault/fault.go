// Package fault defines the errors that reach users: a code from commsvc.h and a sentence.
package fault

import (
	"errors"
	"fmt"
	"strconv"
	"strings"
)

// Code is an error code of the C interface.
type Code int32

// The codes, with the values of commsvc.h.
const (
	Success Code = iota
	Arg
	Mismatch
	PeerLost
	Timeout
	Aborted
	Interrupted
	Forked
	Sidecar
	CUDA
	System
	Unsupported
	Internal
	Truncate
)

// Error is a failure with its code.
type Error struct {
	Code Code
	Text string
}

func (e *Error) Error() string { return e.Text }

// New formats an Error.
func New(code Code, format string, args ...any) *Error {
	return &Error{Code: code, Text: fmt.Sprintf(format, args...)}
}

// From returns err's Error if it has one, and otherwise gives err the code.
func From(err error, code Code) *Error {
	if known, ok := errors.AsType[*Error](err); ok {
		return known
	}
	return &Error{Code: code, Text: err.Error()}
}

// CodeOf returns the code that a C caller gets for err.
func CodeOf(err error) Code {
	if err == nil {
		return Success
	}
	return From(err, Internal).Code
}

// Plain returns text with an escape for each character that a terminal or a log might act on.
func Plain(text string) string {
	var plain strings.Builder
	for _, r := range text {
		if quoted := strconv.QuoteRune(r); strconv.IsPrint(r) {
			plain.WriteRune(r)
		} else {
			plain.WriteString(quoted[1 : len(quoted)-1])
		}
	}
	return plain.String()
}
