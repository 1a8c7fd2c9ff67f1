package tests

import (
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
)

// anMPI says how to use one MPI on this machine alone, as if it knew nothing of CUDA.
type anMPI struct {
	compilers, launchers []string
	options, variables   []string
	ranks                int
}

var mpis = map[string]anMPI{
	"Open MPI": {
		compilers: []string{"mpicc.openmpi", "mpicc"},
		launchers: []string{"mpirun.openmpi", "mpirun"},
		options:   []string{"--oversubscribe", "--bind-to", "none"},
		variables: append([]string{"OMPI_MCA_accelerator=null", "OMPI_MCA_opal_cuda_support=0"}, openMPI...),
		ranks:     3,
	},
	"MPICH": {
		compilers: []string{filepath.Join(root, "build/tools/apart/bin/mpicc"), "mpicc.mpich"},
		launchers: []string{filepath.Join(root, "build/tools/apart/bin/mpiexec.hydra"), "mpiexec.hydra"},
		options:   []string{"-launcher", "fork", "-localhost", "127.0.0.1"},
		variables: []string{"MPICH_CC=cc", "MPIR_CVAR_ENABLE_GPU=0", "UCX_TLS=self,sm", "UCX_MODULES=^cuda", "FI_PROVIDER=tcp", "FI_TCP_IFACE=lo"},
		// It spins, and crawls once ranks outnumber cores.
		ranks: 2,
	},
}

// mpiSite is a site at which programs of one MPI run.
type mpiSite struct {
	*site
	anMPI
}

func (m anMPI) site(t *testing.T) mpiSite {
	if testing.Short() {
		t.Skip("the layer has no Go code for the race detector to watch")
	}
	s := newSite(t, m.variables...)
	s.env = append(s.env, "TMPDIR="+s.dir, "COMMSVC_LIBRARY="+filepath.Join(root, "build/lib/libcommsvc.so.1"))
	return mpiSite{s, m}
}

func (s mpiSite) buildLayer() string {
	library := s.dir + "/libcommsvc_mpi.so"
	s.mustRun(needTool(s.t, "make"), "-C", root, "MPICC="+needTool(s.t, s.compilers...), "MPI_LIBRARY="+library, library)
	return library
}

// compiler records where the MPI's library is, which conda's MPICH does not.
func (s mpiSite) compiler() []string {
	mpicc := needTool(s.t, s.compilers...)
	return []string{mpicc, "-Wl,-rpath," + filepath.Join(mpicc, "../../lib")}
}

func (s mpiSite) program(name string) string {
	return s.build(s.compiler(), []string{"tests/programs/mpi/" + name + ".c"}, []string{"-ldl", "-pthread"})
}

// start preloads the layer into the launcher too, as `commsvc run --mpi` does.
func (s mpiSite) start(layer string, words ...string) (string, int) {
	launcher := []string{"LD_PRELOAD=" + layer, needTool(s.t, s.launchers...), "-n", strconv.Itoa(s.ranks)}
	return s.run("env", slices.Concat(launcher, s.options, words)...)
}

func (s mpiSite) mustPass(layer string, words ...string) string {
	output, status := s.start(layer, words...)
	assert.Zero(s.t, status, output)
	assertEachRank(s.t, output, s.ranks, "rank %d passed")
	return output
}

func TestMPILayer(t *testing.T) {
	t.Parallel()
	for name, mpi := range mpis {
		t.Run(name, func(t *testing.T) {
			builder := mpi.site(t)
			layer, collectives := builder.buildLayer(), builder.program("collectives")
			for _, memory := range []string{"host", "device", "mixed"} {
				t.Run("collectives "+memory, func(t *testing.T) {
					if memory != "host" {
						needGPU(t)
					}
					mpi.site(t).mustPass(layer, collectives, memory)
				})
			}
			t.Run("behaviour", func(t *testing.T) {
				s := mpi.site(t)
				output := s.mustPass(layer, s.program("behaviour"))
				assert.Contains(t, output, "commsvc: MPI_Bcast: the root is not a rank")
				assert.Regexp(t, `MPI_Allreduce: .*the careless one.*disagree on the count`, output)
				assert.NotContains(t, output, "collectives ran")
			})
			t.Run("limit", func(t *testing.T) {
				if name != "Open MPI" {
					t.Skip("one MPI is enough for thousands of joins")
				}
				needGPU(t)
				output := mpi.site(t).mustPass(layer, collectives, "mixed", "at the limit")
				assert.Regexp(t, `commsvc warning: the MPI runs the collectives .* at most 4096 communicators`, output)
				assert.Equal(t, 1, strings.Count(output, "commsvc warning"), output)
			})
			t.Run("a rank without it", func(t *testing.T) {
				s := mpi.site(t)
				_, status := s.start(layer, "sh", "-c", `[ "$OMPI_COMM_WORLD_RANK$PMI_RANK" = 1 ] && unset LD_PRELOAD; exec "$@"`, "sh",
					s.program("late"), s.dir+"/errors", "waits in MPI_Init")
				assert.NotZero(t, status)
				assert.Contains(t, s.mustRun("cat", s.dir+"/errors"), "seems to lack libcommsvc_mpi.so")
			})
			t.Run("slow wait", func(t *testing.T) {
				if os.Getenv("COMMSVC_TEST_SLOW") == "" {
					t.Skip("it takes 30 s: set COMMSVC_TEST_SLOW")
				}
				s := mpi.site(t)
				s.mustPass(layer, "env", "COMMSVC_TIMEOUT=", s.program("late"), s.dir+"/errors", "has waited 30s: rank 1 never called it")
			})
			t.Run("settings", func(t *testing.T) { mpiSettings(t, mpi.site(t), layer) })
			for language, preload := range map[string]string{"c99": layer, "c++17": ""} {
				t.Run("header "+language, func(t *testing.T) {
					s := mpi.site(t)
					// The MPIs' old C++ bindings would need their own library.
					compiler := slices.Concat(s.compiler(), []string{"-DOMPI_SKIP_MPICXX", "-DMPICH_SKIP_MPICXX"}, languages[language][1:])
					s.mustPass(preload, s.compile(compiler, "tests/programs/mpi/header.c"))
				})
			}
		})
	}
}

func mpiSettings(t *testing.T, s mpiSite, layer string) {
	program := s.program("one_sum")
	output := s.mustPass(layer, "env", "COMMSVC_MPI_REPORT=Yes\r", program, "host")
	assertEachRank(t, output, s.ranks, "commsvc: rank %d: 1 collectives ran on commsvc, 0 on the MPI")

	for setting, complaint := range map[string]string{
		"COMMSVC_LIBRARY=/missing": "set COMMSVC_LIBRARY",
		"COMMSVC_MPI_REPORT=2":     `COMMSVC_MPI_REPORT is "2"`,
		"COMMSVC_TIMEOUT=soon":     "MPI_Allreduce: COMMSVC_TIMEOUT",
	} {
		// A launcher may lose the last words of a job that aborts.
		log := s.dir + "/errors"
		_, status := s.start(layer, "env", setting, "sh", "-c", `exec "$0" host 2>>"$1"`, program, log)
		assert.NotZero(t, status)
		assert.Contains(t, s.mustRun("cat", log), complaint)
	}
}

func TestMPILayerRefusesAnotherMPI(t *testing.T) {
	s := mpis["MPICH"].site(t)
	s.env = append(s.env, "OMPI_CC=cc")
	layer := mpiSite{s.site, mpis["Open MPI"]}.buildLayer()
	output, status := s.run("env", "LD_PRELOAD="+layer, s.program("one_sum"), "host")
	assert.Equal(t, 1, status)
	assert.Contains(t, output, "built for another MPI")
}
