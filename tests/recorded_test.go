package tests

import (
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/commsvc/commsvc/internal/wire"
)

// serveStatus tells whoever connects what the sidecar holds. Programs ask with sidecar(), in job.h.
func (s *site) serveStatus() {
	listener, err := net.Listen("unix", s.dir+"/status")
	require.NoError(s.t, err)
	var serving sync.WaitGroup
	s.t.Cleanup(func() {
		_ = listener.Close()
		serving.Wait()
	})
	answer := func(conn net.Conn) {
		defer func() { _ = conn.Close() }()
		status, pid := s.status(), s.sidecarPID()
		maps, _ := os.ReadFile(fmt.Sprintf("/proc/%d/maps", pid))
		_, _ = fmt.Fprintln(conn, pid, status.GetCommunicators(), status.GetImportedBytes(), strings.Count(string(maps), "commsvc-memory"))
	}
	serving.Go(func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			answer(conn)
		}
	})
}

var c11 = []string{"cc", "-std=c11", "-O1", "-Wshadow"}

// passChecks runs a program of many checks: those named, or all.
func (s *site) passChecks(n int, name string, checks ...string) {
	needGPU(s.t)
	s.serveStatus()
	s.pass(n, s.compile(c11, "tests/programs/"+name+".c"), checks...)
}

func TestAnyMemory(t *testing.T)            { newSite(t, viaSidecar).passChecks(3, "memory") }
func TestAnyStream(t *testing.T)            { newSite(t).passChecks(2, "streams") }
func TestGraphs(t *testing.T)               { newSite(t).passChecks(3, "graphs") }
func TestPersistentOperations(t *testing.T) { newSite(t).passChecks(3, "persistent") }
func TestWindows(t *testing.T)              { newSite(t).passChecks(3, "windows") }

func TestFailuresReleaseRecordedOperations(t *testing.T) {
	newSite(t).passChecks(2, "recorded_failures")
}

func TestSlicesOfOneCard(t *testing.T) {
	needFakeGPU(t)
	newSite(t, "FAKE_CUDA_DEVICES=2", "FAKE_CUDA_PEER_GROUP=1", "FAKE_CUDA_NO_IPC=1").passChecks(2, "slices")
}

// compileCUDA builds a program that has kernels: with nvcc, or else as C++ on the fake runtime.
func (s *site) compileCUDA(source string) string {
	if needGPU(s.t); realGPU {
		return s.compile(append(slices.Clone(nvcc), "-lineinfo"), source)
	}
	s.env = append(s.env, "FAKE_CUDA_OPEN_MEMORY=1")
	return s.build(onFakeRuntime, []string{source}, fakeRuntimeLinks())
}

var onFakeRuntime = []string{"c++", "-std=c++17", "-O1", "-fno-strict-aliasing", "-D__CUDACC__", "-I", filepath.Join(root, "tests/fakecuda/runtime"), "-x", "c++"}

func fakeRuntimeLinks() []string { return append(commsvcLinks(), "-L", fakeCUDA, "-l:libcuda.so.1") }

func TestFirstLaunchWhileAnOperationIsPending(t *testing.T) {
	s := newSite(t, driverDefaults...)
	s.pass(2, s.compileCUDA("tests/programs/first_launch.cu"))
}

func TestLaunchBlocking(t *testing.T) {
	s := newSite(t, "CUDA_LAUNCH_BLOCKING=1")
	s.passChecks(2, "streams", "each_kind", "one_communicator_on_several_streams")
	s.pass(2, s.compileCUDA("tests/programs/first_launch.cu"))
}

func TestCallsFromKernels(t *testing.T) {
	s := newSite(t, "CUDA_MODULE_LOADING=EAGER")
	s.pass(2, s.compileCUDA("tests/programs/kernels.cu"))
}

// The fake driver checks every address of a kernel itself.
func TestSidecarKernelsStayInBounds(t *testing.T) {
	needFakeGPU(t)
	newSite(t, viaSidecar).passChecks(2, "formats")
}

const sanitizerIsContent = "ERROR SUMMARY: 0 errors"

// sanitizeSidecar starts the site's sidecar under compute-sanitizer. It returns what runs two ranks under that too.
func (s *site) sanitizeSidecar() (launch func(program ...string) string) {
	t, sanitizer := s.t, needTool(s.t, "/usr/local/cuda/bin/compute-sanitizer", "compute-sanitizer")
	s.env = append(s.env, "CUDA_MODULE_LOADING=EAGER")
	// The library asks the driver questions to which an error is an answer.
	memcheck := []string{"--tool", "memcheck", "--report-api-errors", "no", "--error-exitcode", "9"}

	var report strings.Builder
	sidecar := s.command(sanitizer, append(memcheck, command(), "serve")...)
	sidecar.Stdout, sidecar.Stderr = &report, &report
	require.NoError(t, sidecar.Start())
	eventually(t, "the sidecar listens", func() bool {
		conn, err := wire.Dial(s.socket())
		if err == nil {
			conn.Close()
		}
		return err == nil
	})
	pid := s.sidecarPID()
	t.Cleanup(func() {
		assert.NoError(t, syscall.Kill(pid, syscall.SIGTERM))
		assert.NoError(t, sidecar.Wait())
		assert.Contains(t, report.String(), sanitizerIsContent)
	})
	return func(program ...string) string {
		output := s.launch(2, sanitizer, slices.Concat(memcheck, program)...)
		assert.Equal(t, 2, strings.Count(output, sanitizerIsContent), output)
		return output
	}
}

func TestComputeSanitizerFindsNothing(t *testing.T) {
	needRealGPU(t)
	s := newSite(t)
	sanitized := s.sanitizeSidecar()
	s.env = append(s.env, viaSidecar)
	s.passChecks(2, "formats")
	s.env = append(s.env, withShortcuts)
	sanitized(s.compile(languages["c99"], "tests/programs/device.c"))
	// The sanitizer may run a process's kernels one at a time, so endpoints could not wait for each other.
	assertEachRank(t, sanitized(s.compileCUDA("tests/programs/kernels.cu"), "processes"), 2, "rank %d passed")
}

func TestComputeSanitizerFindsNothingUnderMPS(t *testing.T) {
	needRealGPU(t)
	s := underMPS(t)
	s.sanitizeSidecar()(s.compile(languages["c99"], "tests/programs/device.c"))
}
