// Package tests runs real processes against a real sidecar. `make test` builds what it needs.
//
// A test's ranks are copies of this test program, which run that one test: runRanks starts them in
// the parent, and runs the body in each child.
package tests

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/commsvc/commsvc/internal/wire"
)

// patience bounds every wait of the tests. It is a guard against hangs, not a measure of speed.
const patience = 2 * time.Minute

var (
	root, _  = filepath.Abs("..")
	realGPU  = os.Getenv("COMMSVC_TEST_GPU") == "real"
	fakeCUDA = filepath.Join(root, "build/test/fakecuda")
	timeout  = cmp.Or(os.Getenv("COMMSVC_TEST_TIMEOUT"), "60")
	skipped  sync.Map
)

func TestMain(m *testing.M) {
	if _, err := os.Stat(command()); err != nil {
		fmt.Println("These tests need the built programs: run `make test`.")
		os.Exit(1)
	}
	status := m.Run()
	for name, reason := range skipped.Range {
		fmt.Printf("skipped %s: %s\n", name, reason)
	}
	os.Exit(status)
}

func command() string {
	if raceEnabled {
		return filepath.Join(root, "build/test/race/commsvc")
	}
	return filepath.Join(root, "build/bin/commsvc")
}

func skip(t *testing.T, reason string) {
	skipped.Store(t.Name(), reason)
	t.Skip(reason)
}

// missing skips a test for lack of a tool, which CI does not allow.
func missing(t *testing.T, what string) {
	if os.Getenv("COMMSVC_TEST_STRICT") != "" {
		t.Fatalf("%s is missing", what)
	}
	skip(t, what+" is missing")
}

func needTool(t *testing.T, candidates ...string) string {
	for _, name := range candidates {
		if path, err := exec.LookPath(name); err == nil {
			return path
		}
	}
	missing(t, candidates[len(candidates)-1])
	return ""
}

func needGPU(t *testing.T) {
	if _, err := os.Stat(fakeCUDA + "/libcuda.so.1"); err != nil && !realGPU {
		missing(t, "the fake driver, which needs a C++ compiler,")
	}
}

func needRealGPU(t *testing.T) {
	if !realGPU {
		skip(t, "it needs the real GPU (make test-gpu)")
	}
}

func needFakeGPU(t *testing.T) {
	if needGPU(t); realGPU {
		skip(t, "it needs the fake driver (make test)")
	}
}

// site is a folder with a sidecar of its own, which is stopped and checked when the test ends.
type site struct {
	t   *testing.T
	dir string
	env []string
	// nodes is how many sidecars its ranks are shared out among, as far as there are enough.
	nodes  int
	suffix string // of one of their sockets
	apart  bool   // each has a network namespace
	// wrapper, if set, is the command that runs each rank.
	wrapper []string
	// lifetime lets the programs of a long run outlast the usual guard.
	lifetime time.Duration
}

func inRank() bool { return os.Getenv("SUITE_RANK") != "" }

// The variables of whatever launched the tests must not reach their ranks.
var foreignVariable = regexp.MustCompile(`^(COMMSVC_[^T]|COMMSVC_TIMEOUT|NCCL_|OMPI_|PMIX?_|SLURM_|TORCHELASTIC_|RANK=|WORLD_SIZE=|MASTER_)`)

// quickUCX saves each sidecar of a job on several nodes a third of a second. The tests of lost nodes go without it.
const quickUCX = "UCX_MEM_EVENTS=n"

// viaSidecar is the setting for tests of what the shortcuts would bypass.
const viaSidecar = "COMMSVC_EXECUTOR=sidecar"

func newSite(t *testing.T, env ...string) *site {
	nodes := countFromEnv(t, "COMMSVC_TEST_NODES", 1)
	if inRank() {
		return &site{t: t, dir: os.Getenv("SUITE_DIR"), nodes: nodes}
	}
	t.Parallel()
	// Short, for the socket's sake.
	dir, err := os.MkdirTemp("/tmp", "commsvc-test-")
	require.NoError(t, err)
	s := &site{t: t, dir: dir, nodes: nodes}
	s.env = append(slices.DeleteFunc(os.Environ(), foreignVariable.MatchString),
		"SUITE_DIR="+dir, "COMMSVC_SOCKET="+s.socket(), "COMMSVC_LOG="+dir+"/log", "COMMSVC_TIMEOUT="+timeout,
		"COMMSVC_INTERFACE=lo", "COMMSVC_NODE_TIMEOUT="+timeout, "COMMSVC_UCX="+ucx, "COMMSVC_DRAIN=0s", "GORACE=atexit_sleep_ms=0 log_path="+dir+"/race")
	s.env = append(s.env, "COMMSVC_EXECUTOR="+os.Getenv("COMMSVC_TEST_EXECUTOR"))
	if !realGPU {
		s.env = append(s.env, "LD_LIBRARY_PATH="+fakeCUDA, quickUCX)
	}
	if raceEnabled {
		s.env = append(s.env, "SUITE_RACE=1", "COMMSVC_COMMAND="+command())
	}
	s.env = append(s.env, env...)
	t.Cleanup(s.close)
	return s.on(nodes)
}

func (s *site) socket() string { return s.dir + "/socket" + s.suffix }

func (s *site) close() {
	defer func() { _ = os.RemoveAll(s.dir) }()
	var stopping sync.WaitGroup
	for node := range s.nodes {
		if conn, err := wire.Dial(s.node(node).socket()); err == nil {
			stopping.Go(func() {
				defer conn.Close()
				_ = syscall.Kill(conn.PID, syscall.SIGTERM)
				if !assert.Eventually(s.t, func() bool { return !alive(conn.PID) }, patience, 10*time.Millisecond, "the sidecar stops") {
					_ = conn.Kill()
				}
			})
		}
	}
	stopping.Wait()
	log, _ := os.ReadFile(s.dir + "/log")
	assert.NotContains(s.t, string(log), "panic")
	if s.t.Failed() {
		s.t.Logf("the sidecar's log:\n%s", log)
	}
	races, _ := filepath.Glob(s.dir + "/race.*")
	for _, path := range races {
		report, _ := os.ReadFile(path)
		s.t.Errorf("%s", report)
	}
}

// state returns the letter of a process's state, or "" if there is no such process.
func state(pid int) string {
	stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
	if err != nil {
		return ""
	}
	return strings.Fields(string(stat[bytes.LastIndexByte(stat, ')')+1:]))[0]
}

func alive(pid int) bool { return state(pid) != "" && state(pid) != "Z" }

func eventually(t *testing.T, what string, condition func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patience); !condition(); time.Sleep(5 * time.Millisecond) {
		require.True(t, time.Now().Before(deadline), "timed out: %s", what)
	}
}

// peer is a bare connection to the sidecar, for asking its status and for misbehaving.
type peer struct {
	*wire.Conn
	t *testing.T
}

func (s *site) dial() *peer {
	conn, err := wire.Dial(s.socket())
	require.NoError(s.t, err)
	return &peer{conn, s.t}
}

func (s *site) greet() *peer {
	p := s.dial()
	p.ask(&wire.Request{Body: &wire.Request_Hello{Hello: &wire.Hello{Version: wire.Version}}}, wire.NoFD)
	return p
}

func (p *peer) ask(request *wire.Request, fd int) *wire.Reply {
	request.Id = 1
	require.NoError(p.t, p.Send(request, fd))
	return p.next()
}

func (p *peer) next() *wire.Reply {
	var reply wire.Reply
	fd, err := p.ReceiveWithin(&reply, patience)
	require.NoError(p.t, err)
	wire.CloseFD(fd)
	return &reply
}

func (s *site) status() *wire.Status {
	p := s.greet()
	defer p.Close()
	return p.ask(&wire.Request{Body: &wire.Request_Ping{Ping: &wire.Ping{}}}, wire.NoFD).GetStatus()
}

func (s *site) sidecarPID() int {
	p := s.dial()
	defer p.Close()
	return p.PID
}

// command prepares a program to run at the site.
func (s *site) command(name string, args ...string) *exec.Cmd {
	ctx, cancel := context.WithTimeout(context.Background(), max(2*patience, s.lifetime))
	s.t.Cleanup(cancel)
	cmd := exec.CommandContext(ctx, name, args...)
	cmd.Env, cmd.WaitDelay = slices.Clone(s.env), time.Second
	return cmd
}

// run returns a program's output and exit status.
func (s *site) run(name string, args ...string) (string, int) {
	if s.nodes > 1 && s.suffix == "" && filepath.Base(name) == "commsvc" && args[0] == "run" && slices.Contains(args, "-n") && !slices.Contains(args, "--nodes") {
		name, args = filepath.Join(root, "tests/on-nodes"), slices.Concat([]string{strconv.Itoa(s.nodes), name}, args)
	}
	cmd := s.command(name, args...)
	output, err := cmd.CombinedOutput()
	require.NotNil(s.t, cmd.ProcessState, "%v", err)
	return string(output), cmd.ProcessState.ExitCode()
}

func (s *site) mustRun(name string, args ...string) string {
	output, status := s.run(name, args...)
	require.Zero(s.t, status, "%s %v:\n%s", name, args, output)
	return output
}

// rankCommand prepares a copy of this program that runs the site's test as a rank.
func (s *site) rankCommand(rank int) *exec.Cmd {
	pattern := "^" + strings.ReplaceAll(regexp.QuoteMeta(s.t.Name()), "/", "$/^") + "$"
	words := slices.Concat(s.wrapper, []string{os.Args[0], "-test.run", pattern, fmt.Sprintf("-test.short=%v", testing.Short())})
	cmd := s.command(words[0], words[1:]...)
	cmd.Env = append(cmd.Env, fmt.Sprintf("SUITE_RANK=%d", rank))
	return cmd
}

// runRanks runs body in n processes, and returns what each printed. A rank may end by r.die.
// `env`, if given, adds to a rank's environment.
func (s *site) runRanks(n int, body func(*rank), env ...func(rank int) []string) []string {
	if inRank() {
		number, _ := strconv.Atoi(os.Getenv("SUITE_RANK"))
		r := newRank(s.homeOf(number), number, n)
		body(r)
		r.process.Exiting()
		// What follows in the test is the parent's.
		s.t.SkipNow()
	}
	outputs := make([]string, n)
	var ranks sync.WaitGroup
	for i := range n {
		cmd := s.homeOf(i).rankCommand(i)
		for _, more := range env {
			cmd.Env = append(cmd.Env, more(i)...)
		}
		ranks.Go(func() {
			output, err := cmd.CombinedOutput()
			outputs[i] = string(output)
			if !strings.HasSuffix(outputs[i], lastWords) {
				assert.NoError(s.t, err, "rank %d:\n%s", i, output)
				assert.Contains(s.t, outputs[i], firstWords, "rank %d ran", i)
			}
		})
	}
	ranks.Wait()
	return outputs
}
