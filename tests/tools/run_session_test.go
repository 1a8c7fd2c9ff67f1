package tools

import (
	"io"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/commsvc/commsvc/tests/harness"
)

// The rank shows its session. Rank 1 then echoes a line, and both count their interrupts until they are told to end.
const sessionProgram = `
import os, signal, sys, time
interrupts = []
say = lambda line: os.write(1, f"{line}\n".encode())
signal.signal(signal.SIGINT, lambda *_: interrupts.append(say("interrupted")))
assert os.getpgid(0) == os.getpid()
assert open("/proc/self/stat").read().rsplit(")", 1)[1].split()[4] == "0", "it has a controlling terminal"
say(f"session {os.getsid(0)}")
if os.environ["RANK"] == "1":
    say(f"read {sys.stdin.readline()!r}")
while not os.path.exists(os.environ["SUITE_DIR"] + "/end"):
    time.sleep(0.01)
say(f"interrupts: {len(interrupts)}")
`

func TestRunUnderAControllingTerminal(t *testing.T) {
	const job = `"$0" run -n 2 "$1" -c "$2"`
	for name, row := range map[string]struct {
		script, read string
		sessions     int
	}{
		"from a shell":            {"trap : INT; " + job + "; echo over", `'typed\n'`, 1},
		"with job control":        {"set -m; " + job + "; echo over", `'typed\n'`, 1},
		"with other input":        {"trap : INT; " + job + " </dev/null; echo over", "''", 1},
		"as the session's leader": {"exec " + job, `'typed\n'`, 2},
	} {
		t.Run(name, func(t *testing.T) {
			s := harness.NewSandbox(t)
			cmd := s.Command("sh", "-c", row.script, harness.Command(), harness.NeedTool(t, "python3"), sessionProgram)
			cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true, Setctty: true}
			j := watch(s, true, cmd)
			j.await("session ", 2)
			j.say("typed")
			j.await("read "+row.read, 1)
			_, err := io.WriteString(j.input, "\x03") // Ctrl-C
			require.NoError(t, err)
			j.await("interrupted", 2)
			touch(s, "end")
			j.status()
			assert.Equal(t, 2, strings.Count(j.output(), "interrupts: 1\n"), j.output())
			assert.Len(t, slices.Compact(regexp.MustCompile(`session \d+`).FindAllString(j.output(), -1)), row.sessions, j.output())
		})
	}
}

func TestRanksShareASessionWithoutATerminal(t *testing.T) {
	s := harness.NewSandbox(t)
	cmd := s.Command(harness.Command(), shellJob(3, `cut -d ' ' -f 6 /proc/self/stat`)...)
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	output, err := cmd.Output()
	require.NoError(t, err)
	assert.Equal(t, slices.Repeat([]string{strconv.Itoa(cmd.Process.Pid)}, 3), harness.SortedLines(string(output)))
}
