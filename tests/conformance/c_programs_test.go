package conformance

import (
	"fmt"
	"strings"
	"testing"

	"github.com/commsvc/commsvc/tests/harness"
)

//suite:passes two-nodes
func TestCPrograms(t *testing.T) {
	for _, program := range []struct {
		command string
		ranks   int
		gpu     bool
	}{
		{"host", 3, false},
		{"arguments", 3, false},
		{"types", 3, false},
		{"messages", 3, false},
		{"groups", 3, false},
		{"communicators", 3, false},
		{"survivors", 3, false},
		{"forgotten_group", 1, false},
		{"forgotten_group cuda", 1, true},
		{"device", 2, true},
		{"split_by_device", 5, true},
		{"opposite_orders", 2, true},
	} {
		for language, compiler := range harness.Languages {
			// The language changes nothing on the GPU, where each process costs a context, or for the race detector.
			if (harness.RealGPU || testing.Short()) && language != "c99" {
				continue
			}
			t.Run(program.command+" "+language, func(t *testing.T) {
				if program.gpu {
					harness.NeedGPU(t)
				}
				s := harness.NewSandbox(t, harness.DriverDefaults...)
				words := strings.Fields(program.command)
				s.Pass(program.ranks, s.Compile(compiler, "tests/programs/"+words[0]+".c"), words[1:]...)
			})
		}
	}
}

//suite:passes race
func TestEndpointsSurviveTheDriversHazards(t *testing.T) {
	harness.NeedRealGPU(t)
	program := harness.NewSandbox(t).Compile(harness.NVCC, "tests/programs/endpoints.cu")
	for _, processes := range []int{1, 2} {
		for _, driver := range []string{"threads", "groups"} {
			for _, memory := range []string{"plain", "pooled"} {
				t.Run(fmt.Sprint(processes, " ", driver, " ", memory), func(t *testing.T) {
					harness.NewSandbox(t, harness.DriverDefaults...).Pass(processes, program, driver, memory)
				})
			}
		}
	}
}

//suite:passes quick
func TestAnyMemory(t *testing.T) { harness.NewSandbox(t, harness.ViaSidecar).PassChecks(3, "memory") }

func TestAnyStream(t *testing.T) { harness.NewSandbox(t).PassChecks(2, "streams") }

//suite:passes quick
func TestGraphs(t *testing.T) { harness.NewSandbox(t).PassChecks(3, "graphs") }

//suite:passes mps
func TestGraphsUnderMPS(t *testing.T) {
	harness.UnderMPS(t).PassChecks(3, "graphs", "calls_that_follow_each_other", "request_on_a_branch", "graph_outlives_its_communicator")
}

//suite:passes mps
func TestPersistentOperationsUnderMPS(t *testing.T) {
	harness.UnderMPS(t).PassChecks(3, "persistent", "every_operation_alone", "mixed_with_graphs", "runs_ahead", "start_holds_back_nothing")
}

// The fake driver takes every graph for such a body, and refuses a stream's wait in one.
//
//suite:passes sidecar mps quick
func TestConditionalGraphNodes(t *testing.T) {
	s := harness.NewSandbox(t, "FAKE_CUDA_CONDITIONAL=1")
	if harness.RealGPU {
		s.Pass(2, s.CompileCUDA("tests/programs/conditional.cu"))
	} else {
		s.PassChecks(2, "graphs", "direct_memory", "request_on_a_branch")
	}
}

//suite:passes race two-nodes quick
func TestPersistentOperations(t *testing.T) { harness.NewSandbox(t).PassChecks(3, "persistent") }

//suite:passes race two-nodes quick
func TestWindows(t *testing.T) { harness.NewSandbox(t).PassChecks(3, "windows") }

//suite:passes sidecar two-nodes quick
func TestGeneralDatatypes(t *testing.T) {
	s := harness.NewSandbox(t)
	s.Env = append(s.Env, "FAKE_CUDA_TRACE="+s.Dir+"/trace")
	// The check of packing alone launches the pack kernel under 100 times, so the operations must have used it too.
	if s.PassChecks(3, "datatypes"); !harness.RealGPU && strings.Count(s.FileText("trace"), "pack\n") < 200 {
		t.Errorf("the pack kernel ran only %d times", strings.Count(s.FileText("trace"), "pack\n"))
	}
}

//suite:passes three-nodes
func TestUserDefinedReductions(t *testing.T) { harness.NewSandbox(t).PassChecks(3, "operators") }

//suite:passes two-nodes mps quick
func TestTopologies(t *testing.T) { harness.NewSandbox(t).PassChecks(4, "topologies") }

func TestFirstLaunchWhileAnOperationIsPending(t *testing.T) {
	s := harness.NewSandbox(t, harness.DriverDefaults...)
	s.Pass(2, s.CompileCUDA("tests/programs/first_launch.cu"))
}

func TestLaunchBlocking(t *testing.T) {
	s := harness.NewSandbox(t, "CUDA_LAUNCH_BLOCKING=1")
	s.PassChecks(2, "streams", "each_kind", "one_communicator_on_several_streams")
	s.Pass(2, s.CompileCUDA("tests/programs/first_launch.cu"))
}

//suite:passes quick
func TestCallsFromKernels(t *testing.T) {
	s := harness.NewSandbox(t, "CUDA_MODULE_LOADING=EAGER")
	s.Pass(2, s.CompileCUDA("tests/programs/kernels.cu"))
}
