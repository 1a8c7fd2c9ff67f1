package tests

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestSignalsStayThePrograms(t *testing.T) {
	if raceEnabled {
		t.Skip("that build links the library into the program, so it cannot tell whose code has faulted")
	}
	needGPU(t)
	s := newSite(t)
	program := s.compile(languages["c99"], "tests/programs/signals.c")
	output := s.launch(2, "env", "GOGC=1", program)
	assertEachRank(t, output, 2, "rank %d passed")
	assert.NotContains(t, output, "warning")
	assert.EqualError(t, s.command("sh", "-c", `ulimit -c 0; exec "$0" crash`, program).Run(), "signal: segmentation fault")
}
