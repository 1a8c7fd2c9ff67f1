// Package settings is the one parser of environment variables and flags, for the library, the sidecar and the commands.
//
// A value may come as people really write it: with spaces around it, a carriage return from a file that was saved on
// Windows, quotes that no shell has removed, or in any case. Every error shows the value as it was given.
package settings

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode"

	"github.com/commsvc/commsvc/internal/fault"
)

// Clean removes the white space around a value, and one pair of quotes. text.h does the same for the layers in C.
func Clean(value string) string {
	const byteOrderMark = '\ufeff'
	isBlank := func(r rune) bool { return unicode.IsSpace(r) || r == byteOrderMark }
	text := strings.TrimFunc(value, isBlank)
	if last := len(text) - 1; last > 0 && text[0] == text[last] && (text[0] == '"' || text[0] == '\'') {
		return strings.TrimFunc(text[1:last], isBlank)
	}
	return text
}

// Env reads variables with a function such as os.Getenv. A variable that is blank counts as not set.
type Env func(name string) string

// Text returns a variable's clean value.
func (e Env) Text(name string) string { return Clean(e(name)) }

// Word returns a variable's clean value in lower case.
func (e Env) Word(name string) string { return strings.ToLower(e.Text(name)) }

// Refuse returns the error for a variable whose value is not what `wanted` describes.
func (e Env) Refuse(name, wanted string) *fault.Error {
	return fault.New(fault.Arg, "%s is %q: set it to %s", name, e(name), wanted)
}

// Choice returns the option that a variable names. The first option is the default.
func (e Env) Choice(name string, options ...string) (string, error) {
	word, last := e.Word(name), len(options)-1
	switch {
	case word == "":
		return options[0], nil
	case slices.Contains(options, word):
		return word, nil
	}
	return options[0], e.Refuse(name, strings.Join(options[:last], ", ")+" or "+options[last])
}

// Switch returns whether a variable is on. It is off by default.
func (e Env) Switch(name string) (bool, error) {
	on, ok := ParseSwitch(e(name))
	if !ok && e.Text(name) != "" {
		return false, e.Refuse(name, "on or off")
	}
	return on, nil
}

// Duration returns a variable's time, which must be at least `least`.
func (e Env) Duration(name string, unset, least time.Duration) (time.Duration, error) {
	if e.Text(name) == "" {
		return unset, nil
	}
	d, ok := ParseDuration(e(name))
	if !ok || d < least {
		return unset, e.Refuse(name, fmt.Sprintf("a time of %v or more, such as 30, 30s or 5m", least))
	}
	return d, nil
}

// Timeout returns a variable's time, which must be above zero; or 0 if the variable asks for no limit.
func (e Env) Timeout(name string, unset time.Duration) (time.Duration, error) {
	switch e.Word(name) {
	case "":
		return unset, nil
	case "off", "none", "never":
		return 0, nil
	}
	d, ok := ParseDuration(e(name))
	switch {
	case !ok || d <= 0:
		return unset, e.Refuse(name, "a time above zero, such as 30, 30s or 5m, or to off")
	case d == Longest:
		return 0, nil
	}
	return d, nil
}

// ParseSwitch reads the usual words for on and off.
func ParseSwitch(value string) (on, ok bool) {
	switch strings.ToLower(Clean(value)) {
	case "1", "on", "yes", "true":
		return true, true
	case "0", "off", "no", "false":
		return false, true
	}
	return false, false
}

// ParseInt reads a decimal number. Leading zeros do not make it octal.
func ParseInt(value string) (_ int, ok bool) {
	n, err := strconv.Atoi(Clean(value))
	return n, err == nil
}
