package tools

import (
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/commsvc/commsvc/tests/harness"
)

// watchedJob is a `commsvc run` whose output a test follows as it comes.
type watchedJob struct {
	*exec.Cmd
	t     *testing.T
	input io.WriteCloser
	ended chan struct{}

	mu   sync.Mutex
	text []byte
}

// watchJob starts `commsvc run` on pipes, or on a terminal of 80 columns.
func watchJob(s *harness.Sandbox, terminal bool, args ...string) *watchedJob {
	return watch(s, terminal, s.Command(harness.Command(), append([]string{"run"}, args...)...))
}

func watch(s *harness.Sandbox, terminal bool, cmd *exec.Cmd) *watchedJob {
	j := &watchedJob{Cmd: cmd, t: s.T, ended: make(chan struct{})}
	output, end, err := os.Pipe()
	require.NoError(s.T, err)
	if terminal {
		_, _ = output.Close(), end.Close()
		output, end = openTerminal(s.T)
		j.Stdin, j.input = end, output
	} else {
		j.input, err = j.StdinPipe()
		require.NoError(s.T, err)
	}
	j.Stdout, j.Stderr = end, end
	require.NoError(s.T, j.Start())
	require.NoError(s.T, end.Close())
	go func() {
		defer close(j.ended)
		_, _ = io.Copy(j, output)
		_ = output.Close()
	}()
	return j
}

func openTerminal(t *testing.T) (master, slave *os.File) {
	master, err := os.OpenFile("/dev/ptmx", os.O_RDWR|unix.O_NOCTTY, 0)
	require.NoError(t, err)
	fd := int(master.Fd())
	require.NoError(t, unix.IoctlSetPointerInt(fd, unix.TIOCSPTLCK, 0))
	require.NoError(t, unix.IoctlSetWinsize(fd, unix.TIOCSWINSZ, &unix.Winsize{Row: 24, Col: 80}))
	number, err := unix.IoctlGetInt(fd, unix.TIOCGPTN)
	require.NoError(t, err)
	slave, err = os.OpenFile(fmt.Sprint("/dev/pts/", number), os.O_RDWR|unix.O_NOCTTY, 0)
	require.NoError(t, err)
	return master, slave
}

func (j *watchedJob) Write(text []byte) (int, error) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.text = append(j.text, text...)
	return len(text), nil
}

func (j *watchedJob) output() string {
	j.mu.Lock()
	defer j.mu.Unlock()
	return strings.ReplaceAll(string(j.text), "\r\n", "\n")
}

func (j *watchedJob) await(text string, times int) {
	j.t.Helper()
	for deadline := time.Now().Add(harness.WaitLimit); strings.Count(j.output(), text) < times; time.Sleep(5 * time.Millisecond) {
		require.True(j.t, time.Now().Before(deadline), "%q has not come %d times:\n%s", text, times, j.output())
	}
}

func (j *watchedJob) signal(s syscall.Signal) { require.NoError(j.t, j.Process.Signal(s)) }

func (j *watchedJob) say(line string) {
	_, err := io.WriteString(j.input, line+"\n")
	require.NoError(j.t, err)
}

func (j *watchedJob) status() int {
	_ = j.Wait()
	<-j.ended
	return j.ProcessState.ExitCode()
}

func touch(s *harness.Sandbox, name string) {
	require.NoError(s.T, os.WriteFile(filepath.Join(s.Dir, name), nil, 0o600))
}

// trainer has a data loader, which any signal would end. On a signal it saves, which takes until the file "disk" is there.
const trainer = `
import os, signal, subprocess, sys, time
loader = subprocess.Popen(["sleep", "1000"])
def save(number, _):
    print("saving on", signal.Signals(number).name)
    while not os.path.exists(os.environ["SUITE_DIR"] + "/disk"):
        time.sleep(0.01)
    print("saved" if loader.poll() is None else "the loader has died")
    number == signal.SIGUSR1 or sys.exit(0)
for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
    signal.signal(number, save)
print("training", loader.pid)
while True:
    time.sleep(0.01)
`

func watchTrainers(s *harness.Sandbox, words ...string) *watchedJob {
	j := watchJob(s, false, slices.Concat([]string{"-n", "2"}, words, []string{harness.NeedTool(s.T, "python3"), "-c", trainer})...)
	j.await("training", 2)
	return j
}

func (j *watchedJob) assertLoadersHaveEnded() {
	for line := range strings.Lines(j.output()) {
		if pid, ok := strings.CutPrefix(strings.TrimSpace(line), "training "); ok {
			loader, err := strconv.Atoi(pid)
			require.NoError(j.t, err)
			harness.Eventually(j.t, "the loader ends", func() bool { return !harness.Alive(loader) })
		}
	}
}

func TestRunLetsRanksSaveAfterASignal(t *testing.T) {
	s := harness.NewSandbox(t)
	j := watchTrainers(s)
	j.signal(syscall.SIGTERM)
	j.await("saving on SIGTERM", 2)
	time.Sleep(6 * time.Second)
	touch(s, "disk")
	assert.Zero(t, j.status(), j.output())
	assert.Equal(t, 2, strings.Count(j.output(), "saved"), j.output())
	assert.NotContains(t, j.output(), "commsvc run:")
	j.assertLoadersHaveEnded()
}

func TestRunSparesDataLoadersAUserSignal(t *testing.T) {
	s := harness.NewSandbox(t)
	touch(s, "disk")
	j := watchTrainers(s)
	j.signal(syscall.SIGUSR1)
	j.await("saved", 2)
	j.signal(syscall.SIGINT)
	assert.Zero(t, j.status(), j.output())
	assert.Equal(t, 4, strings.Count(j.output(), "saved"), j.output())
}

// Neither wrapper passes the signal on, and both die of it at once.
func TestRunSignalsAndAwaitsAProgramBehindAWrapper(t *testing.T) {
	for name, wrapper := range map[string][]string{
		"shell":  {"sh", "-c", `"$@"; echo the script goes on`, "sh"},
		"python": {"python3", "-c", "import subprocess, sys; subprocess.run(sys.argv[1:])"},
	} {
		t.Run(name, func(t *testing.T) {
			s := harness.NewSandbox(t)
			j := watchTrainers(s, wrapper...)
			j.signal(syscall.SIGTERM)
			j.await("saving on SIGTERM", 2)
			time.Sleep(300 * time.Millisecond)
			touch(s, "disk")
			assert.Equal(t, 128+15, j.status())
			assert.Equal(t, 2, strings.Count(j.output(), "saving"), j.output())
			assert.Equal(t, 2, strings.Count(j.output(), "saved"), j.output())
			assert.NotContains(t, j.output(), "goes on")
			j.assertLoadersHaveEnded()
		})
	}
}

func TestRunKillsOnASecondSignal(t *testing.T) {
	j := watchTrainers(harness.NewSandbox(t), "--shutdown-timeout", "1h")
	j.signal(syscall.SIGINT)
	j.await("saving on SIGINT", 2)
	time.Sleep(200 * time.Millisecond)
	j.signal(syscall.SIGINT)
	assert.Equal(t, 128+9, j.status())
	j.assertLoadersHaveEnded()
}

func TestRunKillsAfterTheShutdownTimeout(t *testing.T) {
	j := watchTrainers(harness.NewSandbox(t), "--shutdown-timeout", "0.2")
	j.signal(syscall.SIGTERM)
	assert.Equal(t, 128+9, j.status())
	assert.Contains(t, j.output(), "ranks 0, 1 are still running 200ms after the signal to stop (--shutdown-timeout)")
	j.assertLoadersHaveEnded()
}

// Ctrl-C ends the `tee` of `commsvc run ... | tee log` too.
func TestRunOutlivesTheReaderOfItsOutput(t *testing.T) {
	s := harness.NewSandbox(t)
	script := `trap 'echo saving; sleep 0.2; touch "$SUITE_DIR/saved$RANK"; exit' TERM; while :; do echo step; sleep 0.02; done`
	output := s.MustRun("sh", "-c", `{ "$0" run -n 2 sh -c "$1" 2>/dev/null; echo "status $?" >&2; } | head -n 1`, harness.Command(), script)
	assert.Equal(t, "step\nstatus 141\n", output)
	assert.FileExists(t, s.Dir+"/saved0")
	assert.FileExists(t, s.Dir+"/saved1")
}

func TestRunShowsAProgressBarAsItGoes(t *testing.T) {
	s := harness.NewSandbox(t)
	j := watchJob(s, false, "-n", "2", "--tag-output", "sh", "-c", `
		i=0; until [ -e "$SUITE_DIR/seen" ]; do [ $RANK = 0 ] && printf '\r%d%%' $((i += 1)); sleep 0.02; done
		[ $RANK = 0 ] || echo a line`)
	j.await("\r[0] 1%\r[0] 2%\r[0] 3%", 1)
	touch(s, "seen")
	assert.Zero(t, j.status())
	assert.Contains(t, j.output(), "%\n[1] a line\n")
}

func TestRunTagsAndLogsOutput(t *testing.T) {
	s := harness.NewSandbox(t)
	logs := s.Dir + "/the logs/run"
	for range 2 {
		output := s.MustRun(harness.Command(), "run", "-n", "11", "--tag-output", "--log-dir", logs, "sh", "-c", `echo "out $RANK"; echo 'érr %s' >&2`)
		assert.Len(t, harness.SortedLines(output), 22)
		harness.AssertEachRank(t, output, 11, "[%2[1]d] out %[1]d\n")
		harness.AssertEachRank(t, output, 11, "[%2d] érr %%s\n")
	}
	log, err := os.ReadFile(logs + "/rank-10.log")
	require.NoError(t, err)
	assert.Equal(t, strings.Repeat("out 10\nérr %s\n", 2), string(log))

	require.NoError(t, os.Symlink("/dev/full", s.Dir+"/rank-0.log"))
	output := s.MustRun(harness.Command(), "run", "--log-dir", s.Dir, "echo", "kept")
	assert.Contains(t, output, "a log is incomplete")
	assert.Contains(t, output, "kept\n")
}

func TestRunGivesRanksATerminalOfTheRightSize(t *testing.T) {
	j := watchJob(harness.NewSandbox(t), true, "-n", "2", "--tag-output", "sh", "-c", `[ -t 0 ] && [ -t 1 ] && stty size <&2`)
	assert.Zero(t, j.status())
	assert.Equal(t, []string{"[0] 24 76", "[1] 24 76"}, harness.SortedLines(j.output()))
}

// As in torch.distributed.breakpoint(1), the debugger opens /dev/stdin anew, while the other rank waits.
func TestRunLetsAnyRankUseADebugger(t *testing.T) {
	const program = `
import os, pdb, sys, time
done = os.environ["SUITE_DIR"] + "/done"
if os.environ["RANK"] == "1":
    sys.stdin = open("/dev/stdin")
    pdb.set_trace()
    open(done, "w").close()
while not os.path.exists(done):
    time.sleep(0.01)
`
	for name, terminal := range map[string]bool{"terminal": true, "pipe": false} {
		t.Run(name, func(t *testing.T) {
			j := watchJob(harness.NewSandbox(t), terminal, "-n", "2", harness.NeedTool(t, "python3"), "-c", program)
			j.await("(Pdb) ", 1)
			j.say(`p "rank " + os.environ["RANK"]`)
			j.await("'rank 1'", 1)
			j.await("(Pdb) ", 2)
			j.say("c")
			assert.Zero(t, j.status(), j.output())
		})
	}
	t.Run("script", func(t *testing.T) {
		output := harness.NewSandbox(t).MustRun("sh", "-c", `printf 'p 6 * 7\nc\n' | "$0" run -n 2 "$1" -c "$2"`, harness.Command(), harness.NeedTool(t, "python3"), program)
		assert.Contains(t, output, "(Pdb) 42\n")
	})
}

func TestRunGivesInputToTheRankThatIsNamed(t *testing.T) {
	output := harness.NewSandbox(t).MustRun("sh", "-c", `echo data | "$0" run -n 2 --stdin 1 sh -c 'echo "$RANK:$(cat)"'`, harness.Command())
	assert.Equal(t, []string{"0:", "1:data"}, harness.SortedLines(output))
}

func TestRunSharesTheCoresOutUnlessTold(t *testing.T) {
	s := harness.NewSandbox(t)
	threads := func(ranks int, env ...string) string {
		job := slices.Concat([]string{"-u", "OMP_NUM_THREADS"}, env, []string{harness.Command()}, shellJob(ranks, `echo "${OMP_NUM_THREADS-unset}"`))
		return harness.SortedLines(s.MustRun("env", job...))[0]
	}
	each, err := strconv.Atoi(threads(2))
	require.NoError(t, err)
	assert.GreaterOrEqual(t, each, 1)
	assert.LessOrEqual(t, each, max(runtime.NumCPU()/2, 1))
	assert.Equal(t, "1", threads(3, "GOMAXPROCS=2"), "as under a quota of two cores")
	assert.Equal(t, "7", threads(2, "OMP_NUM_THREADS=7"))
	assert.Equal(t, "unset", threads(1))
}

// Rank 1 fails, but is slow to exit. Rank 0 exits before it, since it has lost its peer, and rank 2 prints on.
func TestRunEndsWithTheRankThatFailedFirst(t *testing.T) {
	const script = `cd "$SUITE_DIR"; case $RANK in
		0) echo $$ >pid.new; mv pid.new pid; until [ -e failed ]; do sleep 0.01; done
		   echo 'allreduce: rank 1 (pid 17) was killed, or exited with an error' >&2; exit 1;;
		1) until [ -e pid ]; do sleep 0.01; done; read peer <pid
		   echo 'ValueError: a bad batch' >&2; : >failed; while kill -0 $peer 2>/dev/null; do :; done; exit 3;;
		2) trap 'seq 50; exit 9' TERM; while :; do sleep 0.02; done;; esac`
	for name, terminal := range map[string]bool{"terminal": true, "pipe": false} {
		t.Run(name, func(t *testing.T) {
			j := watchJob(harness.NewSandbox(t), terminal, "-n", "3", "sh", "-c", script)
			assert.Equal(t, 3, j.status())
			assert.Regexp(t, "\n50\ncommsvc run: rank 1 failed first: it exited with status 3, after printing:\n    ValueError: a bad batch\n$", j.output())
		})
	}
}

func TestRunSetsNoRankForAProgramThatStartsItsOwn(t *testing.T) {
	s := harness.NewSandbox(t)
	const show = `echo "${RANK-no} ${WORLD_SIZE-no} ${LOCAL_RANK-no} ${TORCHELASTIC_RUN_ID:+id}"`
	require.NoError(t, os.Symlink("/bin/sh", s.Dir+"/mpirun"))
	launcher := filepath.Join(harness.Root, "build/bin/commsvc")
	for line, want := range map[string]string{
		"sh": "0 1 0 id\n", "--nccl sh": "0 1 0 id\n",
		s.Dir + "/mpirun": "no no no \n", "-n 1 " + s.Dir + "/mpirun": "no no no \n",
	} {
		assert.Equal(t, want, s.MustRun(launcher, slices.Concat([]string{"run"}, strings.Fields(line), []string{"-c", show})...), line)
	}
}
