package layers

import (
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/commsvc/commsvc/tests/harness"
)

// onCommsvc gives commsvc the short collectives too.
const onCommsvc = "COMMSVC_MPI_ALL_COLLECTIVES=1"

// oneQueue puts the layer's copies behind the legacy default stream on the fake driver too.
const oneQueue = "CUDA_DEVICE_MAX_CONNECTIONS=1"

// withHooks returns what to preload. It must come before the sandbox's program is built.
func withHooks(s harness.MPISandbox, layer string) string {
	hooks := s.Dir + "/hooks.so"
	s.MustRun("mv", s.Build(s.Compiler(), []string{"tests/programs/mpi/hooks.c"}, []string{"-shared", "-fPIC", "-ldl"}), hooks)
	return layer + ":" + hooks
}

func TestMPILayerTakesDeviceBuffers(t *testing.T) {
	t.Parallel()
	for name, mpi := range harness.MPIs {
		run := func(check string, body func(harness.MPISandbox, string)) {
			t.Run(name+" "+check, func(t *testing.T) {
				harness.NeedGPU(t)
				s := mpi.NewSandbox(t)
				body(s, s.BuildLayer())
			})
		}
		run("messages", func(s harness.MPISandbox, layer string) {
			program := s.Program("messages")
			assert.Regexp(s.T, `rank 0: .* [1-9]\d* device sends were direct, [1-9]\d* staged`, s.MustPass(layer, "env", "COMMSVC_MPI_REPORT=1", program))
			s.Ranks = 2
			s.MustPass(layer, program, "threads")
			if os.Getenv("COMMSVC_TEST_SLOW") != "" {
				s.MustPass(layer, program, "huge")
			}
		})
		run("first placeholder", func(s harness.MPISandbox, layer string) {
			program := s.Program("first_placeholder")
			s.Ranks = 2
			for way := range 12 {
				s.MustPass(layer, program, strconv.Itoa(way))
			}
			for _, way := range []string{"0", "3", "6"} {
				s.MustPass(layer, program, way, "threads")
				s.MustPass(layer, program, way, "persistent")
			}
		})
		run("races", func(s harness.MPISandbox, layer string) {
			s.Ranks = 2
			if output := s.MustPass(withHooks(s, layer), s.Program("races")); name == "Open MPI" {
				assert.Contains(s.T, output, "the handle was used again")
			}
		})
		run("host bounce", func(s harness.MPISandbox, layer string) {
			s.Ranks = 2
			hooked, program := withHooks(s, layer), s.Program("host_bounce")
			s.MustPass(layer, program)
			s.MustPass(hooked, "env", "UNSHARED=1", program, "unshared")
		})
		run("short reads", func(s harness.MPISandbox, layer string) {
			s.Ranks = 2
			s.MustPass(layer, "env", oneQueue, s.Program("short_reads"))
		})
		run("datatypes", func(s harness.MPISandbox, layer string) {
			assert.Contains(s.T, s.MustPass(layer, s.Program("datatypes"), s.Dir), "commsvc: MPI_Win_create: an MPI window cannot be device memory")
		})
		run("enqueue", func(s harness.MPISandbox, layer string) { s.MustPass(layer, s.Program("enqueue")) })
		run("choice", func(s harness.MPISandbox, layer string) { s.MustPass(layer, s.Program("choice")) })
	}
}

// Under MPS short copies are made in another way, and long messages go through bounce buffers.
//
//suite:passes mps
func TestMPIMessagesUnderMPS(t *testing.T) {
	t.Parallel()
	for name, mpi := range harness.MPIs {
		t.Run(name, func(t *testing.T) {
			harness.NeedMPS(t)
			s := mpi.NewSandbox(t)
			s.Ranks, s.Env = 2, append(s.Env, "FAKE_CUDA_MPS=1")
			layer := s.BuildLayer()
			s.MustPass(layer, "env", oneQueue, s.Program("bounce"))
			s.MustPass(layer, "env", oneQueue, s.Program("short_reads"))
			messages := s.Program("messages")
			s.MustPass(layer, messages)
			s.MustPass(layer, messages, "threads")
		})
	}
}

func TestMPIMessagesBetweenGPUsAreBounced(t *testing.T) {
	harness.NeedFakeGPU(t)
	s := harness.MPIs["Open MPI"].NewSandbox(t)
	s.Ranks, s.Env = 2, append(s.Env, "FAKE_CUDA_DEVICES=2", oneQueue)
	layer, program := s.BuildLayer(), s.Program("bounce")
	s.MustPass(layer, program, "a GPU each")
	assert.Contains(t, s.MustPass(layer, program, "a GPU each", "a fault"), "the message is lost, because CUDA has failed in its sender")
}

func TestMPILayer(t *testing.T) {
	t.Parallel()
	for name, mpi := range harness.MPIs {
		t.Run(name, func(t *testing.T) {
			builder := mpi.NewSandbox(t)
			layer, collectives := builder.BuildLayer(), builder.Program("collectives")
			for _, memory := range []string{"host", "device", "mixed"} {
				t.Run("collectives "+memory, func(t *testing.T) {
					if memory != "host" {
						harness.NeedGPU(t)
					}
					mpi.NewSandbox(t).MustPass(layer, "env", onCommsvc, collectives, memory)
				})
			}
			t.Run("behaviour", func(t *testing.T) {
				s := mpi.NewSandbox(t)
				output := s.MustPass(layer, "env", onCommsvc, s.Program("behaviour"))
				assert.Contains(t, output, "commsvc: MPI_Bcast: the root is not a rank")
				assert.Regexp(t, `MPI_Allreduce: .*the careless one.*disagree on the count`, output)
				assert.NotContains(t, output, "collectives ran")
			})
			t.Run("limit", func(t *testing.T) {
				if name != "Open MPI" {
					t.Skip("one MPI is enough for thousands of joins")
				}
				harness.NeedGPU(t)
				output := mpi.NewSandbox(t).MustPass(layer, "env", onCommsvc, collectives, "mixed", "at the limit")
				assert.Regexp(t, `commsvc warning: the MPI runs the collectives .* at most 4096 communicators`, output)
				assert.Equal(t, 1, strings.Count(output, "commsvc warning"), output)
			})
			t.Run("a rank without it", func(t *testing.T) {
				s := mpi.NewSandbox(t)
				_, status := s.Start(layer, "sh", "-c", `[ "$OMPI_COMM_WORLD_RANK$PMI_RANK" = 1 ] && unset LD_PRELOAD; exec "$@"`, "sh",
					s.Program("late"), s.Dir+"/errors", "waits in MPI_Init")
				assert.NotZero(t, status)
				assert.Contains(t, s.MustRun("cat", s.Dir+"/errors"), "seems to lack libcommsvc_mpi.so")
			})
			t.Run("slow wait", func(t *testing.T) {
				if os.Getenv("COMMSVC_TEST_SLOW") == "" {
					t.Skip("it takes 30 s: set COMMSVC_TEST_SLOW")
				}
				s := mpi.NewSandbox(t)
				s.MustPass(layer, "env", "COMMSVC_TIMEOUT=", onCommsvc, s.Program("late"), s.Dir+"/errors", "has waited 30s: rank 1 never called it")
			})
			t.Run("settings", func(t *testing.T) { mpiSettings(t, mpi.NewSandbox(t), layer) })
			for language, preload := range map[string]string{"c99": layer, "c++17": ""} {
				t.Run("header "+language, func(t *testing.T) {
					s := mpi.NewSandbox(t)
					// The MPIs' old C++ bindings would need their own library.
					compiler := slices.Concat(s.Compiler(), []string{"-DOMPI_SKIP_MPICXX", "-DMPICH_SKIP_MPICXX"}, harness.Languages[language][1:])
					s.MustPass(preload, s.Compile(compiler, "tests/programs/mpi/header.c"))
				})
			}
		})
	}
}

func mpiSettings(t *testing.T, s harness.MPISandbox, layer string) {
	program := s.Program("one_sum")
	output := s.MustPass(layer, "env", onCommsvc, "COMMSVC_MPI_REPORT=Yes\r", program, "host")
	harness.AssertEachRank(t, output, s.Ranks, "commsvc: rank %d: 1 collectives ran on commsvc, 0 on the MPI")

	for setting, complaint := range map[string]string{
		"COMMSVC_LIBRARY=/missing": "set COMMSVC_LIBRARY",
		"COMMSVC_MPI_REPORT=2":     `COMMSVC_MPI_REPORT is "2"`,
		"COMMSVC_TIMEOUT=soon":     "MPI_Init: COMMSVC_TIMEOUT",
	} {
		// A launcher may lose the last words of a job that aborts.
		log := s.Dir + "/errors"
		_, status := s.Start(layer, "env", setting, "sh", "-c", `exec "$0" host 2>>"$1"`, program, log)
		assert.NotZero(t, status)
		assert.Contains(t, s.MustRun("cat", log), complaint)
	}
}

func TestMPILayerRefusesAnotherMPI(t *testing.T) {
	s := harness.MPIs["MPICH"].NewSandbox(t)
	s.Env = append(s.Env, "OMPI_CC=cc")
	layer := harness.MPISandbox{Sandbox: s.Sandbox, MPI: harness.MPIs["Open MPI"]}.BuildLayer()
	output, status := s.Run("env", "LD_PRELOAD="+layer, s.Program("one_sum"), "host")
	assert.Equal(t, 1, status)
	assert.Contains(t, output, "built for another MPI")
}
