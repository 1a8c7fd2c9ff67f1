package harness

import (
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

	"github.com/commsvc/commsvc/internal/cuda"
	"github.com/commsvc/commsvc/internal/wire"
)

// Sandbox is a folder with a sidecar of its own, which is stopped and checked when the test ends.
type Sandbox struct {
	T   *testing.T
	Dir string
	Env []string
	// Nodes is how many sidecars its ranks are shared out among, as far as there are enough.
	Nodes      int
	suffix     string // of one of their sockets
	namespaced bool   // each has a network namespace
	// Wrapper, if set, is the command that runs each rank.
	Wrapper []string
	// Lifetime lets the programs of a long run outlast the usual guard.
	Lifetime time.Duration
}

func InRank() bool { return os.Getenv("SUITE_RANK") != "" }

// The variables of whatever launched the tests must not reach their ranks.
var foreignVariable = regexp.MustCompile(`^(COMMSVC_[^T]|COMMSVC_TIMEOUT|NCCL_|OMPI_|PMIX?_|SLURM_|TORCHELASTIC_|RANK=|WORLD_SIZE=|MASTER_)`)

// QuickUCX saves each sidecar of a job on several nodes a third of a second. The tests of lost nodes go without it.
const QuickUCX = "UCX_MEM_EVENTS=n"

// ViaSidecar is the setting for tests of what the fast paths would bypass.
const ViaSidecar = "COMMSVC_EXECUTOR=sidecar"

func NewSandbox(t *testing.T, env ...string) *Sandbox {
	nodes := CountFromEnv(t, "COMMSVC_TEST_NODES", 1)
	if InRank() {
		return &Sandbox{T: t, Dir: os.Getenv("SUITE_DIR"), Nodes: nodes}
	}
	// Looking at these files also tells `go test` that a result in its cache depends on them.
	for _, built := range []string{Command(), filepath.Join(Root, "build/lib/libcommsvc.so.1")} {
		_, err := os.Stat(built)
		require.NoError(t, err, "run `make test-programs` first")
	}
	t.Parallel()
	// Short, for the socket's sake.
	dir, err := os.MkdirTemp("/tmp", "commsvc-test-")
	require.NoError(t, err)
	s := &Sandbox{T: t, Dir: dir, Nodes: nodes}
	s.Env = append(slices.DeleteFunc(os.Environ(), foreignVariable.MatchString),
		"SUITE_DIR="+dir, "COMMSVC_SOCKET="+s.Socket(), "COMMSVC_LOG="+dir+"/log", "COMMSVC_TIMEOUT="+Timeout,
		"COMMSVC_INTERFACE=lo", "COMMSVC_NODE_TIMEOUT="+Timeout, "COMMSVC_UCX="+UCX, "COMMSVC_DRAIN=0s", "GORACE=atexit_sleep_ms=0 log_path="+dir+"/race")
	s.Env = append(s.Env, "COMMSVC_EXECUTOR="+os.Getenv("COMMSVC_TEST_EXECUTOR"))
	if !RealGPU {
		s.Env = append(s.Env, "LD_LIBRARY_PATH="+FakeCUDA, QuickUCX)
	}
	if os.Getenv("COMMSVC_TEST_EXECUTOR") == "sidecar" {
		s.Env = append(s.Env, CrowdedGPU)
	}
	if RaceEnabled {
		s.Env = append(s.Env, "SUITE_RACE=1", "COMMSVC_COMMAND="+Command())
	}
	s.Env = append(s.Env, env...)
	t.Cleanup(s.close)
	return s.WithNodes(nodes)
}

func (s *Sandbox) Socket() string { return s.Dir + "/socket" + s.suffix }

func (s *Sandbox) close() {
	defer func() { _ = os.RemoveAll(s.Dir) }()
	var stopping sync.WaitGroup
	for node := range s.Nodes {
		if conn, err := wire.Dial(s.Node(node).Socket()); err == nil {
			stopping.Go(func() {
				defer conn.Close()
				_ = syscall.Kill(conn.PID, syscall.SIGTERM)
				if !assert.Eventually(s.T, func() bool { return !Alive(conn.PID) }, WaitLimit, 10*time.Millisecond, "the sidecar stops") {
					_ = conn.Kill()
				}
			})
		}
	}
	stopping.Wait()
	log, _ := os.ReadFile(s.Dir + "/log")
	assert.NotContains(s.T, string(log), "panic")
	if s.T.Failed() {
		s.T.Logf("the sidecar's log:\n%s", log)
	}
	races, _ := filepath.Glob(s.Dir + "/race.*")
	for _, path := range races {
		report, _ := os.ReadFile(path)
		s.T.Errorf("%s", report)
	}
}

// Command prepares a program to run in the sandbox.
func (s *Sandbox) Command(name string, args ...string) *exec.Cmd {
	ctx, cancel := context.WithTimeout(context.Background(), max(2*WaitLimit, s.Lifetime))
	s.T.Cleanup(cancel)
	cmd := exec.CommandContext(ctx, name, args...)
	cmd.Env, cmd.WaitDelay = slices.Clone(s.Env), time.Second
	return cmd
}

// Run returns a program's output and exit status.
func (s *Sandbox) Run(name string, args ...string) (string, int) {
	if s.Nodes > 1 && s.suffix == "" && filepath.Base(name) == "commsvc" && args[0] == "run" && slices.Contains(args, "-n") && !slices.Contains(args, "--nodes") {
		name, args = filepath.Join(Root, "tests/on-nodes"), slices.Concat([]string{strconv.Itoa(s.Nodes), name}, args)
	}
	cmd := s.Command(name, args...)
	output, err := cmd.CombinedOutput()
	require.NotNil(s.T, cmd.ProcessState, "%v", err)
	return string(output), cmd.ProcessState.ExitCode()
}

func (s *Sandbox) MustRun(name string, args ...string) string {
	output, status := s.Run(name, args...)
	require.Zero(s.T, status, "%s %v:\n%s", name, args, output)
	return output
}

// RankCommand prepares a copy of this program that runs the sandbox's test as a rank.
func (s *Sandbox) RankCommand(rank int) *exec.Cmd {
	pattern := "^" + strings.ReplaceAll(regexp.QuoteMeta(s.T.Name()), "/", "$/^") + "$"
	words := slices.Concat(s.Wrapper, []string{os.Args[0], "-test.run", pattern, fmt.Sprintf("-test.short=%v", testing.Short())})
	cmd := s.Command(words[0], words[1:]...)
	cmd.Env = append(cmd.Env, fmt.Sprintf("SUITE_RANK=%d", rank))
	return cmd
}

// RunRanks runs body in n processes, and returns what each printed. A rank may end by r.die.
// `env`, if given, adds to a rank's environment.
func (s *Sandbox) RunRanks(n int, body func(*Rank), env ...func(rank int) []string) []string {
	if InRank() {
		number, _ := strconv.Atoi(os.Getenv("SUITE_RANK"))
		r := newRank(s.NodeOf(number), number, n)
		if os.Getenv(warmVariable) != "" && cuda.Init() == nil {
			r.WarmUp()
		}
		body(r)
		r.Process.Exiting()
		// What follows in the test is the parent's.
		s.T.SkipNow()
	}
	outputs := make([]string, n)
	var ranks sync.WaitGroup
	for i := range n {
		cmd := s.NodeOf(i).RankCommand(i)
		for _, more := range env {
			cmd.Env = append(cmd.Env, more(i)...)
		}
		ranks.Go(func() {
			output, err := cmd.CombinedOutput()
			outputs[i] = string(output)
			if !strings.HasSuffix(outputs[i], DeathMarker) {
				if !assert.NoError(s.T, err, "rank %d:\n%s", i, output) {
					_ = os.WriteFile(s.Dir+failedMarker, nil, 0o600)
				}
				assert.Contains(s.T, outputs[i], startMarker, "rank %d ran", i)
			}
		})
	}
	ranks.Wait()
	return outputs
}

const WithFastPaths = "COMMSVC_EXECUTOR=auto"

// NeedMPS holds on the real GPU only within `commsvc run --mps`. The fake driver needs FAKE_CUDA_MPS=1.
func NeedMPS(t *testing.T) {
	if NeedGPU(t); RealGPU && os.Getenv("CUDA_MPS_PIPE_DIRECTORY") == "" {
		Skip(t, "it needs MPS (make test-gpu runs it apart)")
	}
}

func UnderMPS(t *testing.T) *Sandbox {
	NeedMPS(t)
	s := NewSandbox(t, WithFastPaths, "FAKE_CUDA_MPS=1")
	s.Env = append(s.Env, "FAKE_CUDA_TRACE="+s.Dir+"/trace")
	return s
}

// CrowdedGPU leaves the fake driver no room for a workspace, so device memory is staged through the host.
const CrowdedGPU = "FAKE_CUDA_CROWDED=1"
