package fault

import (
	"strconv"
	"testing"
	"unicode/utf8"

	"github.com/stretchr/testify/require"
)

func TestPlainEscapesOnlyWhatWouldNotShow(t *testing.T) {
	for text, want := range map[string]string{
		"größe 模型 'a' \"b\" \\": "größe 模型 'a' \"b\" \\",
		"\x1b[2J\n\t\x00\x7f":   `\x1b[2J\n\t\x00\x7f`,
		"\u009b\u202e\u2028":    `\u009b\u202e\u2028`,
		"\xff\xc3":              `\xff\xc3`,
	} {
		require.Equal(t, want, Plain(text))
	}
}

func FuzzPlain(f *testing.F) {
	f.Add("a\x1b]0;b\a\xe2\x80")
	f.Fuzz(func(t *testing.T, text string) {
		plain := Plain(text)
		require.True(t, utf8.ValidString(plain))
		for _, r := range plain {
			require.True(t, strconv.IsPrint(r), "%q", r)
		}
		require.Equal(t, plain, Plain(plain))
	})
}
