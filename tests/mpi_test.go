package tests

import (
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var openMPI = []string{
	"OMPI_ALLOW_RUN_AS_ROOT=1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1",
	// Every rank is local, but Open MPI 4 and 5 each refuse to start unless they find ssh or a stand-in.
	"OMPI_MCA_plm_rsh_agent=false", "PRTE_MCA_plm_ssh_agent=false",
	// conda's mpicc names a compiler that is not installed with it.
	"OMPI_CC=cc",
	"OMPI_MCA_pml=ob1", "OMPI_MCA_btl=self,vader", "OMPI_MCA_mpi_yield_when_idle=1",
	// Where Open MPI 4 and 5 fetch a long message in one copy, a truncated one overruns its buffer.
	"OMPI_MCA_btl_self_flags=send", "OMPI_MCA_btl_vader_single_copy_mechanism=none", "OMPI_MCA_smsc=^cma,knem,xpmem",
}

func comparisonSources(adapter string) (sources []string) {
	for _, name := range []string{"program", "buffers", "requests", "messages", "collectives", adapter} {
		sources = append(sources, "tests/programs/compare/"+name+".c")
	}
	return sources
}

// comparison is a run of tests/programs/compare.
type comparison struct {
	ranks, steps int
	seed         uint64
}

func (p comparison) args(s *site) []string {
	return []string{s.dir, strconv.FormatUint(p.seed, 10), strconv.Itoa(p.steps)}
}

// logs returns the lines of each rank, as far as it got.
func (p comparison) logs(s *site) [][]string {
	logs := make([][]string, p.ranks)
	for rank := range logs {
		text, _ := os.ReadFile(fmt.Sprintf("%s/%d.log", s.dir, rank))
		logs[rank] = strings.Split(string(text), "\n")
	}
	return logs
}

// assertSameLog shows the step in which two logs part.
func assertSameLog(t *testing.T, rank int, want, got []string) {
	for i := range min(len(want), len(got)) {
		if want[i] == got[i] {
			continue
		}
		step, _, _ := strings.Cut(want[i], ":")
		of := func(log []string) string {
			return strings.Join(slices.DeleteFunc(slices.Clone(log), func(line string) bool { return !strings.HasPrefix(line, step+":") }), "\n")
		}
		t.Errorf("rank %d, line %d: MPI has %q, commsvc %q\nMPI:\n%s\ncommsvc:\n%s", rank, i+1, want[i], got[i], of(want), of(got))
		return
	}
	assert.Len(t, got, len(want), "rank %d", rank)
}

// The same seeded programs run on Open MPI and on commsvc, and every rank must log the same.
func TestSameAsMPI(t *testing.T) {
	mpirun := needTool(t, "mpirun.openmpi", "mpirun")
	flags := []string{"-std=c11", "-O2", "-Wshadow"}
	// The MPI adapter has no use for streams.
	onMPI := newSite(t, openMPI...).build(append([]string{"mpicc", "-Wno-unused-parameter"}, flags...), comparisonSources("on_mpi"), nil)
	t.Run("ranks", func(t *testing.T) {
		onCommsvc := newSite(t).compile(append([]string{"cc"}, flags...), comparisonSources("on_commsvc")...)
		counts := []int{1, 2, 3, 5, 8}
		if testing.Short() {
			counts = []int{3}
		}
		for _, n := range counts {
			t.Run(strconv.Itoa(n), func(t *testing.T) {
				s := newSite(t, openMPI...)
				p := comparison{ranks: n, steps: 160, seed: 100*seed() + uint64(n)}
				s.env = append(s.env, "TMPDIR="+s.dir)
				s.mustRun(mpirun, append([]string{"--oversubscribe", "--bind-to", "none", "-n", strconv.Itoa(n), onMPI}, p.args(s)...)...)
				want := p.logs(s)
				for _, log := range want {
					require.Contains(t, log, fmt.Sprintf("step %d: the end", p.steps))
				}
				memories := []string{"mixed"}
				if n == 2 && !realGPU {
					memories = append(memories, "host", "device", "managed")
				}
				for _, memory := range memories {
					t.Run(memory+" processes", func(t *testing.T) { p.compare(t, want, onCommsvc, memory, n, 0) })
					t.Run(memory+" endpoints", func(t *testing.T) { p.compare(t, want, onCommsvc, memory, 1, n) })
				}
			})
		}
	})
}

func (p comparison) compare(t *testing.T, want [][]string, program, memory string, processes, endpoints int) {
	if memory != "host" {
		needGPU(t)
	}
	s := newSite(t)
	output, status := s.run(command(), slices.Concat(
		[]string{"run", "-n", strconv.Itoa(processes), program}, p.args(s), []string{memory, strconv.Itoa(endpoints)})...)
	assert.Zero(t, status, output)
	for rank, got := range p.logs(s) {
		assertSameLog(t, rank, want[rank], got)
	}
}
