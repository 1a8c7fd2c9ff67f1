package collectives

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestPeerLimit(t *testing.T) {
	for _, c := range []struct {
		wishes []Distance
		onAMD  bool
		want   Distance
	}{
		{[]Distance{0, 0}, false, Switches},
		{[]Distance{0, 0}, true, System},
		{[]Distance{0, 0, 0}, true, Switches},
		{[]Distance{System, System, System}, false, System},
		{[]Distance{System, 0}, false, Switches},
		{[]Distance{0, SameGPU}, true, SameGPU},
	} {
		assert.Equal(t, c.want, PeerLimit(c.wishes, c.onAMD), c)
	}
}

func TestParseDistance(t *testing.T) {
	for word, want := range map[string]Distance{
		"loc": SameGPU, "0": SameGPU, "nvl": NVLink, "1": OneSwitch, "pxb": Switches, "3": HostBridge, "sys": System, "9": System,
		"-1": 0, "far": 0,
	} {
		got, ok := ParseDistance(word)
		assert.Equal(t, want, got, word)
		assert.Equal(t, want != 0, ok, word)
	}
}
