package observe

import (
	"fmt"
	"log/slog"
	"strconv"
	"strings"
	"unicode/utf8"
)

// Plain returns valid UTF-8 that shows as itself, on one line. Whatever else the text has becomes an
// escape such as \x1b or \u202e. Applying it twice changes nothing more.
func Plain(text string) string {
	var plain strings.Builder
	for text != "" {
		r, size := utf8.DecodeRuneInString(text)
		switch {
		case r == utf8.RuneError && size == 1:
			fmt.Fprintf(&plain, `\x%02x`, text[0])
		case strconv.IsPrint(r):
			plain.WriteRune(r)
		default:
			plain.WriteString(strings.Trim(strconv.QuoteRune(r), "'"))
		}
		text = text[size:]
	}
	return plain.String()
}

// PlainAttr is a ReplaceAttr for package slog, whose JSON lets some control characters through.
func PlainAttr(_ []string, a slog.Attr) slog.Attr {
	if kind := a.Value.Kind(); kind == slog.KindString || kind == slog.KindAny && a.Key != slog.LevelKey {
		a.Value = slog.StringValue(Plain(a.Value.String()))
	}
	return a
}
