package tests

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestThreadSanitizerIsQuiet(t *testing.T) {
	if raceEnabled {
		t.Skip("a program cannot have Go's race detector too")
	}
	s := newSite(t)
	program := s.compile([]string{"cc", "-g", "-O1", "-fsanitize=thread"}, "tests/programs/checkers.c")
	s.pass(2, program)
	s.pass(2, "env", viaSidecar, program)
	output, _ := s.run(program, "careless")
	assert.Regexp(t, `SUMMARY: ThreadSanitizer: data race \S*checkers.c`, output)
}

func TestValgrindIsQuiet(t *testing.T) {
	if raceEnabled || os.Getenv("COMMSVC_TEST_SLOW") == "" {
		t.Skip("it is slow: set COMMSVC_TEST_SLOW")
	}
	valgrind, s := needTool(t, "valgrind"), newSite(t)
	program := s.compile([]string{"cc", "-g", "-O1"}, "tests/programs/checkers.c")
	options := []string{"-q", "--error-exitcode=9", "--leak-check=full", "--suppressions=" + filepath.Join(root, "packaging/valgrind.supp"), program}
	s.pass(2, valgrind, options...)
	s.pass(2, "env", append([]string{viaSidecar, valgrind}, options...)...)
	output, status := s.run(valgrind, append(options, "careless")...)
	assert.Equal(t, 9, status)
	assert.Regexp(t, `Invalid write of size 4\n.*careless`, output)
}
