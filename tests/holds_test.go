package tests

import (
	"bufio"
	"fmt"
	"io"
	"maps"
	"math/rand/v2"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestFailuresHoldStreams(t *testing.T) {
	newSite(t, "COMMSVC_HOLD_TIMEOUT=off").passChecks(2, "holds")
}

func TestFailuresHoldStreamsUnderMPS(t *testing.T) {
	s := underMPS(t)
	s.env = append(s.env, "COMMSVC_HOLD_TIMEOUT=off")
	s.passChecks(2, "holds", "failures_hold", "truncations_hold")
}

// The ways of tests/programs/ways.h.
var consumerWays = []string{
	"small", "large", "staged", "staged in pieces", "host memory", "in a group", "request", "graph", "persistent", "message",
	"message request", "host stream", "host stream request", "host stream persistent", "host stream message",
}

// The exit statuses of tests/programs/consumer.c.
const endedByLibrary, consumerCulprit, consumerTold = 1, 10, 11

// consumer is a running tests/programs/consumer.c.
type consumer struct {
	*exec.Cmd
	output *bufio.Reader
}

// startConsumers returns once each rank has had a result.
func (s *site) startConsumers(program, name string, ways []int, timeout string) (ranks []consumer) {
	for rank, way := range ways {
		cmd := s.homeOf(rank).command(program, name, strconv.Itoa(rank), strconv.Itoa(len(ways)), strconv.Itoa(way), timeout, s.rendezvous())
		output, err := cmd.StdoutPipe()
		require.NoError(s.t, err)
		cmd.Stderr = cmd.Stdout
		require.NoError(s.t, cmd.Start())
		ranks = append(ranks, consumer{cmd, bufio.NewReader(output)})
	}
	for _, c := range ranks {
		line, _ := c.output.ReadString('\n')
		// With a short timeout, a rank that is slow to come to its second step is fault enough.
		require.True(s.t, line == "running\n" || timeout != "0" && line != "", "%s: %s", name, line)
	}
	return ranks
}

// end waits for the rank, and returns its exit status and what it has printed. A hang ends with the command's deadline.
func (c consumer) end() (int, string) {
	output, _ := io.ReadAll(c.output)
	_ = c.Wait()
	return c.ProcessState.ExitCode(), string(output)
}

func TestProcessEndsIfNobodyTakesTheError(t *testing.T) {
	needGPU(t)
	s := newSite(t)
	ranks := s.startConsumers(s.compile(c11, "tests/programs/consumer.c"), "job", []int{0, 0}, "0")
	require.NoError(t, ranks[1].Process.Signal(syscall.SIGSTOP))
	eventually(t, "rank 0 waits", func() bool {
		return strings.Contains(s.mustRun(command(), "top", "--once"), "allreduce")
	})
	time.Sleep(300 * time.Millisecond)
	require.NoError(t, ranks[1].Process.Kill())
	ranks[1].end()
	status, output := ranks[0].end()
	assert.Equal(t, endedByLibrary, status, output)
	assert.Regexp(t, `ending the process, because no call has taken this error within 5s.*allreduce #\d+: rank 1 .* was killed`, output)
}

func TestExitWithAnErrorThatNobodyHasTakenFails(t *testing.T) {
	s := newSite(t, "COMMSVC_HOLD_TIMEOUT=off")
	program := s.compile(c11, "tests/programs/untold.c")
	output, status := s.run(program)
	assert.Equal(t, 1, status, output)
	assert.Regexp(t, `ending the process, because it exits without having taken this error.*recv #1`, output)
	assert.Contains(t, output, "buffered output")

	s.env = append(s.env, "COMMSVC_ON_FAILURE= Release\r")
	s.mustRun(program)
}

// consumerFault is a kind of fault among ranks that check nothing.
type consumerFault struct {
	name    string
	weight  int
	signal  syscall.Signal
	sidecar bool // is its target, instead of a rank
}

var consumerFaults = []consumerFault{
	{"a rank is killed", 80, syscall.SIGKILL, false},
	{"a rank aborts", 30, syscall.SIGUSR1, false},
	{"a rank disagrees", 30, syscall.SIGUSR2, false},
	{"a rank leaves early", 15, syscall.SIGHUP, false},
	{"a rank is frozen", 15, syscall.SIGSTOP, false},
	{"the sidecar is killed", 20, syscall.SIGKILL, true},
	{"the sidecar is stopped", 9, syscall.SIGTERM, true},
	{"the sidecar is frozen", 1, syscall.SIGSTOP, true},
}

// Faults strike ranks that check nothing, and only consume their results. Every rank must end, and none may have
// consumed a wrong value. COMMSVC_TEST_FAULTS sets how many.
func TestChaosUnchecked(t *testing.T) {
	needGPU(t)
	t.Parallel()
	faults := countFromEnv(t, "COMMSVC_TEST_FAULTS", len(consumerWays))
	perSite := min(100, (faults+3)/4)
	var mu sync.Mutex
	counts := map[string]int{}
	t.Cleanup(func() {
		for _, what := range slices.Sorted(maps.Keys(counts)) {
			t.Logf("%6d %s", counts[what], what)
		}
	})
	count := func(what string) {
		mu.Lock()
		defer mu.Unlock()
		counts[what]++
	}
	for first := 0; first < faults; first += perSite {
		t.Run(fmt.Sprint("from ", first), func(t *testing.T) {
			s := newSite(t, "COMMSVC_HOLD_TIMEOUT=50ms")
			program, rng := s.compile(c11, "tests/programs/consumer.c"), rand.New(rand.NewPCG(seed(), uint64(first)))
			for round := first; round < min(first+perSite, faults); round++ {
				s.strikeConsumers(program, round, rng, count)
			}
		})
	}
}

func (s *site) strikeConsumers(program string, round int, rng *rand.Rand, count func(string)) {
	var urn []consumerFault
	for _, f := range consumerFaults {
		urn = append(urn, slices.Repeat([]consumerFault{f}, f.weight)...)
	}
	f, way, n := pick(rng, urn), round%len(consumerWays), 2+rng.IntN(2)
	if round < len(consumerFaults)-1 {
		f = consumerFaults[round]
	}
	culprit, timeout := rng.IntN(n), "0"
	// A rank that skips a replay may still make it, so only the timeout finds that, as it does a frozen process.
	recorded := strings.Contains(consumerWays[way], "graph") || strings.Contains(consumerWays[way], "persistent")
	if f.signal == syscall.SIGSTOP || f.signal == syscall.SIGUSR2 && recorded {
		timeout = "0.3"
	}
	now := fmt.Sprintf("in round %d (%s) %s (rank %d of %d)", round, consumerWays[way], f.name, culprit, n)
	ranks := s.startConsumers(program, fmt.Sprint("round ", round), slices.Repeat([]int{way}, n), timeout)
	target := ranks[culprit].Process.Pid
	if f.sidecar {
		target = s.homeOf(culprit).sidecarPID()
	}
	time.Sleep(time.Duration(rng.IntN(1<<rng.IntN(14))) * time.Microsecond)
	require.NoError(s.t, syscall.Kill(target, f.signal), now)

	for rank, c := range ranks {
		if rank == culprit && !f.sidecar {
			continue
		}
		status, output := c.end()
		require.Contains(s.t, []int{endedByLibrary, consumerTold}, status, "%s, rank %d: %s", now, rank, output)
		if timeout == "0" {
			require.NotContains(s.t, output, "timed out", "%s, rank %d: it is an error at once", now, rank)
		}
		if status == endedByLibrary {
			require.Contains(s.t, output, "ending the process", now)
		}
		count(map[int]string{endedByLibrary: "survivors ended by the library", consumerTold: "survivors told by a call that enqueues"}[status])
	}
	if f.signal != syscall.SIGKILL || f.sidecar {
		// With a short timeout the ranks may have ended by themselves, and left a frozen sidecar.
		_ = syscall.Kill(target, syscall.SIGCONT)
	}
	if !f.sidecar {
		status, output := ranks[culprit].end()
		require.Contains(s.t, []int{-1, 0, endedByLibrary, consumerCulprit, consumerTold}, status, "%s, the culprit: %s", now, output)
	} else if f.signal != syscall.SIGSTOP {
		eventually(s.t, "the sidecar is gone", func() bool { return !alive(target) })
	}
	count("faults")
	count("faults: " + f.name)
	count("ways: " + consumerWays[way])
}
